"""Texts to ids, and spans of characters to the spans of tokens that touch them."""

import bisect
import functools
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import xxhash
from tokenizers import AddedToken, Tokenizer

from turnpack.chat.fast import PROBES, Fast
from turnpack.values import Ints

Places: TypeAlias = Sequence[tuple[int, int]]

_log = logging.getLogger("turnpack")
_SAMPLE_EVERY = 256
_AT_ONCE = 32  # encodings are large, and few at a time stay in the processor's cache
_DIVIDER = "\ue000turnpack\ue001"  # an added token of our own, in private-use characters


@functools.lru_cache(4)
def encoder_for(description: str, allow_fast: bool) -> "Encoder":
    """Building one takes about a second, and many templates can share it."""
    return Encoder(description, allow_fast)


class Encoder:
    """A private copy of a tokenizer that adds nothing, cuts nothing and pads nothing.

    Attributes:
        caught_out: The fast tokenizer differed on a sample of the data, and is no longer used.
    """

    def __init__(self, description: str, allow_fast: bool) -> None:
        self.description = description
        self._tokenizer = Tokenizer.from_str(description)
        self.added = {token.content: token.special for token in self._tokenizer.get_added_tokens_decoder().values()}
        vocabulary = json.dumps(self._tokenizer.get_vocab(), sort_keys=True)
        self.vocabulary_digest = xxhash.xxh3_128_hexdigest(vocabulary.encode())
        self.caught_out = False
        self._seen = 0
        self._fast = self._checked_fast() if allow_fast else None

    def __reduce__(self) -> tuple[Any, ...]:
        return encoder_for, (self.description, self.is_fast)

    @property
    def is_fast(self) -> bool:
        return self._fast is not None

    def encode(
        self, texts: Sequence[str], literals: Sequence[Places], borders: Ints, counts: Ints
    ) -> tuple[Ints, Ints, Ints, int]:
        """Tokenizes many texts in one call.

        Args:
            literals: For each text, the places at which a special token's spelling is plain text.
            borders: `[spans, 2]`, the start and stop of each span in the characters of its own text.
            counts: The number of spans of each text.

        Returns:
            All ids end to end, each text's offset into them, the spans in the tokens of their own text, and
            the number of texts that the fast tokenizer did.
        """
        edges = [0, *itertools.accumulate(counts.tolist())]

        def slowly(indices: Sequence[int]) -> Iterator[tuple[list[int], list[list[int]]]]:
            groups = (
                [texts[index] for index in indices[at : at + _AT_ONCE]] for at in range(0, len(indices), _AT_ONCE)
            )
            encodings = (
                one for group in groups for one in self._tokenizer.encode_batch(group, add_special_tokens=False)
            )
            for index, encoding in zip(indices, encodings, strict=True):
                own = borders[edges[index] : edges[index + 1]].tolist()
                yield self._located(texts[index], encoding, literals[index], own)

        if (fast := self._fast) is None:
            results = list(slowly(range(len(texts))))
            spans: Ints = np.array([span for _, own in results for span in own], np.int64).reshape(-1, 2)
            return *_joined([ids for ids, _ in results]), spans, 0

        tokens, offsets, spans, exact = fast.encode(texts, borders, counts)
        if any(literals):
            exact &= [not places for places in literals]
        sample = [index for index in range(-self._seen % _SAMPLE_EVERY, len(texts), _SAMPLE_EVERY) if exact[index]]
        self._seen += len(texts)
        for index, (ids, own) in zip(sample, slowly(sample), strict=True):
            quick = tokens[offsets[index] : offsets[index + 1]], spans[edges[index] : edges[index + 1]]
            if ids != quick[0].tolist() or _filled(own) != _filled(quick[1].tolist()):
                _log.warning("fastokens differs from tokenizers on %.60r, so it is no longer used.", texts[index])
                self._fast, self.caught_out = None, True
                return self.encode(texts, literals, borders, counts)

        if others := np.flatnonzero(~exact).tolist():
            parts: list[Any] = [tokens[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]
            for index, (ids, own) in zip(others, slowly(others), strict=True):
                parts[index], spans[edges[index] : edges[index + 1]] = ids, np.reshape(own, (-1, 2))
            tokens, offsets = _joined(parts)
        return tokens, offsets, spans, len(texts) - len(others)

    def _located(
        self, text: str, encoding: Any, literals: Places, borders: Places
    ) -> tuple[list[int], list[list[int]]]:
        ids, place = encoding.ids, encoding.token_to_chars
        if literals:
            ids, places = self._with_literals(text, ids, encoding.offsets, literals)
            place = places.__getitem__
        every = range(len(ids))
        return ids, [
            [
                bisect.bisect_right(every, a, key=lambda t: place(t)[1]),
                bisect.bisect_left(every, b, key=lambda t: place(t)[0]),
            ]
            for a, b in borders
        ]

    def _with_literals(self, text: str, ids: list[int], places: Places, literals: Places) -> tuple[list[int], Places]:
        """Encodes again what lies between the template's own special tokens, wherever it holds a literal."""
        starts = [start for start, _ in literals]

        def holding(start: int, stop: int) -> Places:
            return literals[bisect.bisect_left(starts, start) : bisect.bisect_left(starts, stop)]

        borders = [t for t, (a, b) in enumerate(places) if self.added.get(text[a:b].strip()) and not holding(a, b)]
        tokens: list[tuple[int, tuple[int, int]]] = []
        for before, after in itertools.pairwise([-1, *borders, len(ids)]):
            start, stop = places[before][1] if before >= 0 else 0, places[after][0] if after < len(ids) else len(text)
            if inside := holding(start, stop):
                tokens += self._as_text(text, start, stop, inside)
            else:
                tokens += zip(ids[before + 1 : after], places[before + 1 : after], strict=True)
            tokens += zip(ids[after : after + 1], places[after : after + 1], strict=True)
        return [token for token, _ in tokens], [place for _, place in tokens]

    def _as_text(self, text: str, start: int, stop: int, literals: Places) -> list[tuple[int, tuple[int, int]]]:
        def between(start: int, stop: int) -> list[tuple[int, tuple[int, int]]]:
            lead = _DIVIDER if start else ""  # some tokenizers treat the very start of a text differently
            encoding = self._splitting.encode(lead + text[start:stop], add_special_tokens=False)
            shift = start - len(lead)
            return [(i, (a + shift, b + shift)) for i, (a, b) in zip(encoding.ids, encoding.offsets, strict=True)][
                bool(lead) :
            ]

        tokens = between(start, stop)
        spelled = {self._tokenizer.token_to_id(text[a:b]) for a, b in literals}
        if spelled.isdisjoint(token for token, _ in tokens):
            return tokens
        # The ordinary vocabulary has the token too, as under SentencePiece, so its spelling must be cut in two.
        cuts = [start, *(a + 1 for a, _ in literals), stop]
        return [token for a, b in itertools.pairwise(cuts) for token in between(a, b)]

    @functools.cached_property
    def _splitting(self) -> Any:
        """The tokenizer, reading special tokens' spellings as plain text."""
        tokenizer = Tokenizer.from_str(self.description)
        tokenizer.add_tokens([AddedToken(_DIVIDER, normalized=False)])
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _checked_fast(self) -> Fast | None:
        names = list(self.added)
        texts = [*PROBES, *(f"a{name}b {name}\n{name}{name} ." for name in names[:64] + names[-64:])]
        try:
            fast = Fast(self.description)
            tokens, offsets, _, exact = fast.encode(texts, np.zeros((0, 2), np.int64), np.zeros(len(texts), np.int64))
            for index, encoding in enumerate(self._tokenizer.encode_batch(texts, add_special_tokens=False)):
                if exact[index] and encoding.ids != tokens[offsets[index] : offsets[index + 1]].tolist():
                    raise ValueError(f"it differs on {texts[index]!r}")
        except ValueError as error:
            _log.debug("fastokens is not used for this tokenizer: %s", error)
            return None
        return fast


def _joined(parts: Sequence[Any]) -> tuple[Ints, Ints]:
    arrays = [np.asarray(part, np.int32) for part in parts]
    return np.concatenate([np.zeros(0, np.int32), *arrays]), np.cumsum([0, *map(len, arrays)])


def _filled(spans: list[list[int]]) -> list[list[int]]:
    return [span for span in spans if span[0] < span[1]]
