"""Encoding by `tokenizers`, which is what the ids are defined by."""

import bisect
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from tokenizers import AddedToken, Tokenizer

Place: TypeAlias = tuple[int, int]
Places: TypeAlias = Sequence[Place]
Token: TypeAlias = tuple[int, Place]

_AT_ONCE = 64  # encodings are large, and few at a time stay in the processor's cache
_DIVIDER = "\ue000turnpack\ue001"  # an added token of our own, in private-use characters


class Reference:
    """A private copy of a tokenizer. `added` has its added tokens, and for each whether it is special."""

    def __init__(self, description: str) -> None:
        self._description = description
        self.tokenizer = Tokenizer.from_str(description)
        added = self.tokenizer.get_added_tokens_decoder()
        self.added = {token.content: token.special for token in added.values()}
        self._plain_specials = {
            number
            for number, token in added.items()
            if token.special and not (token.lstrip or token.single_word or token.normalized)
        }

    def encode(
        self, texts: Sequence[str], literals: Sequence[Places], borders: Iterable[Places]
    ) -> Iterator[tuple[list[int], list[list[int]]]]:
        """For each text its ids, and for each of its borders the tokens that touch it."""
        spans = iter(borders)
        for at in range(0, len(texts), _AT_ONCE):
            some, some_literals = texts[at : at + _AT_ONCE], literals[at : at + _AT_ONCE]
            some_borders = list(itertools.islice(spans, len(some)))
            bound = min((places[0][0] for places in (*some_literals, *map(sorted, some_borders)) if places), default=0)
            head, skip = self._shared_head(some, bound)
            encodings = self.tokenizer.encode_batch([text[skip:] for text in some], add_special_tokens=False)
            for text, encoding, inside, own in zip(some, encodings, some_literals, some_borders, strict=True):
                ids = encoding.ids
                place: Callable[[int], Any] = encoding.token_to_chars
                if inside:
                    moved = [(start - skip, stop - skip) for start, stop in inside]
                    tokens = self._with_literals(text[skip:], list(zip(ids, encoding.offsets, strict=True)), moved)
                    ids, place = [token for token, _ in tokens], [where for _, where in tokens].__getitem__
                touched = (_touching(start - skip, stop - skip, place, len(ids)) for start, stop in own)
                yield head + ids, [[first + len(head), last + len(head)] for first, last in touched]

    def _shared_head(self, texts: Sequence[str], bound: int) -> tuple[list[int], int]:
        """The ids and the length of what all texts have before some special token, such as a system prompt.

        A tokenizer splits at its special tokens before anything else, so what precedes one is encoded alone.
        """
        if len(texts) > 1 and (shared := min(len(os.path.commonprefix(list(texts))), bound)):
            # A token counts only if no longer one could begin there and run on into what differs.
            longest, encoding = max(map(len, self.added), default=0), self.tokenizer.encode(texts[0][:shared])
            for index, (number, (start, stop)) in reversed(
                list(enumerate(zip(encoding.ids, encoding.offsets, strict=True)))
            ):
                if number in self._plain_specials and texts[0][start:stop] in self.added and start + longest <= shared:
                    return encoding.ids[:index], start
        return [], 0

    def _with_literals(self, text: str, tokens: Sequence[Token], literals: Places) -> list[Token]:
        """Encodes again what lies between the template's own special tokens, wherever it holds a literal."""
        starts = [start for start, _ in literals]

        def holding(start: int, stop: int) -> Places:
            return literals[bisect.bisect_left(starts, start) : bisect.bisect_left(starts, stop)]

        own = [t for t, (_, (a, b)) in enumerate(tokens) if self.added.get(text[a:b].strip()) and not holding(a, b)]
        result: list[Token] = []
        for before, after in itertools.pairwise([-1, *own, len(tokens)]):
            start = tokens[before][1][1] if before >= 0 else 0
            stop = tokens[after][1][0] if after < len(tokens) else len(text)
            inside = holding(start, stop)
            result += self._as_text(text, start, stop, inside) if inside else tokens[before + 1 : after]
            result += tokens[after : after + 1]
        return result

    def _as_text(self, text: str, start: int, stop: int, literals: Places) -> list[Token]:
        def between(start: int, stop: int) -> list[Token]:
            lead = _DIVIDER if start else ""  # some tokenizers treat the very start of a text differently
            encoding, shift = self._splitting.encode(lead + text[start:stop]), start - len(lead)
            placed = zip(encoding.ids, encoding.offsets, strict=True)
            return [(number, (a + shift, b + shift)) for number, (a, b) in placed][bool(lead) :]

        tokens = between(start, stop)
        spelled = {self.tokenizer.token_to_id(text[a:b]) for a, b in literals}
        if spelled.isdisjoint(number for number, _ in tokens):
            return tokens
        # It is not special, or the ordinary vocabulary has it too, so its spelling must be cut in two.
        cuts = [start, *(a + 1 for a, _ in literals), stop]
        return [token for a, b in itertools.pairwise(cuts) for token in between(a, b)]

    @functools.cached_property
    def _splitting(self) -> Any:
        """The tokenizer, reading special tokens' spellings as plain text."""
        tokenizer = Tokenizer.from_str(self._description)
        tokenizer.add_tokens([AddedToken(_DIVIDER, normalized=False)])
        tokenizer.encode_special_tokens = True
        return tokenizer


def _touching(start: int, stop: int, place: Callable[[int], Any], count: int) -> Place:
    first = bisect.bisect_left(range(count), (start,), key=place)
    last = bisect.bisect_left(range(count), (stop,), first, key=place)
    while first and place(first - 1)[1] > start:
        first -= 1
    return first, last
