"""Messages and ids to text, and text to ids, without confusing a special token with its spelling.

All text here is *guarded*: where ordinary text spells a special token, `GUARD` stands after its first character.
So a search for the token finds only the real ones.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from turnpack.blocks import Messages
from turnpack.chat.format import ChatFormat, internals_of, with_internals
from turnpack.chat.loading import UnpickledOnUse
from turnpack.chat.renderings import text_of
from turnpack.template.marks import Escaped, escape, strings
from turnpack.tokens.description import Description
from turnpack.tokens.reference import TextBatch

GUARD = "\udfff"  # half of a surrogate pair, which neither a checked message nor a decoder can give

Tools = Sequence[dict[str, Any]] | None


def unguarded(text: str) -> str:
    return text.replace(GUARD, "")


def conversation(messages: Messages, tools: Tools) -> dict[str, Any]:
    return {"messages": list(messages)} | ({} if tools is None else {"tools": tools})


class Codec:
    """One ChatFormat's text.

    Attributes:
        added: The ids of the tokenizer's added tokens.
        special: Finds the tokens whose spelling in a message stays text.
        spellings: Those, by their ids.
        size: The largest id plus one.
    """

    def __init__(self, chat: ChatFormat) -> None:
        self.chat, self._internals = chat, internals_of(chat)
        description = self._internals.encoder.description
        self.added: dict[str, int] = {token["content"]: token["id"] for token in description.added}
        self.special = self._internals.protected_tokens
        self.size = description.vocabulary_size
        self.spellings = {self.added[token]: token for token in self.special.strings if token in self.added}
        self._ids: dict[int, int] = {}
        self._decoder = _decoder(description)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the tokenizer of transformers, which it never uses and which is slow to pickle."""
        return Codec, (with_internals(self.chat, given=UnpickledOnUse((None, None)), media=None),)

    def is_plain(self, messages: Messages, tools: Tools = None) -> bool:
        """Whether they surely spell no special token. Parts may do so together."""
        has_parts = any(type(message["content"]) is not str for message in messages)
        return not has_parts and not self.special.found_in("\n".join(strings([*messages, *(tools or ())])))

    def render(self, messages: Messages, tools: Tools, *, prompt: bool = True, is_plain: bool = False) -> str | None:
        """What `apply_chat_template` gives, or `None` if the template refuses. `is_plain` saves looking."""

        def write(messages: Messages, data: dict[str, Any]) -> str | None:
            return text_of(self.chat, conversation(messages, data.get("tools")), prompt=prompt)

        data = {} if tools is None else {"tools": tools}
        if (text := write(messages, data)) is None:
            return None
        if not (is_plain or self.is_plain(messages, tools)):
            places = escape(Escaped(messages, data, text), self.special, write).places
            text = _guarded(text, (start for start, _ in places))
        bos = self._internals.special_tokens.get("bos_token", "")
        adds_bos = self._internals.is_processor and self._internals.bos_id is not None and not text.startswith(bos)
        return bos + text if adds_bos else text

    def encode(self, text: str, after: str = "") -> list[int]:
        """The ids that the text has after the added token `after`, which may take its first space, or give it one."""
        pieces = (after + text).split(GUARD)
        whole = "".join(pieces)
        guards = itertools.accumulate(map(len, pieces[:-1]))
        literals = [found.span() for at in guards if (found := self.special.pattern.match(whole, at - 1))]
        tokens, _ = self._internals.encoder.encode(TextBatch.of([whole])._replace(literals=[literals]))
        return self.interned(tokens.ids[bool(after) :].tolist())

    def interned(self, ids: Sequence[int]) -> list[int]:
        """With one object for each id, a long prompt takes a fifth of the memory, and is quicker to copy."""
        return list(map(self._ids.setdefault, ids, ids))

    def decode(self, ids: Sequence[int], last: int) -> str:
        """The text that the ids have after the token `last`. They must be in the vocabulary."""
        texts: list[str] = []
        for is_special, run in itertools.groupby(ids, self.spellings.__contains__):
            if is_special:
                texts += map(self.spellings.__getitem__, run)
                continue
            text = self._plain_text(run).removeprefix(self._padding if texts or last in self.spellings else "")
            texts.append(_guarded(text, map(re.Match.start, self.special.pattern.finditer(text))))
        return "".join(texts)

    def _plain_text(self, ids: Iterable[int]) -> str:
        """It is decoded after another token, as some decoders drop the space with which a text begins."""
        return self._decoder.decode([self.added[self._anchor], *ids], skip_special_tokens=False)[len(self._anchor) :]

    @functools.cached_property
    def _anchor(self) -> str:
        return min(self.added, key=lambda token: (not token.isascii(), not token.startswith(("<", "["))))

    @functools.cached_property
    def _padding(self) -> str:
        """The space that SentencePiece puts before each text between two special tokens."""
        return self._plain_text(self.encode("a", self._anchor)).removesuffix("a")


@functools.lru_cache(4)
def _decoder(description: Description) -> Any:
    """It is kept, as each Rollout that is unpickled needs it. A description's own tokenizer has no decoder."""
    tokenizer = description.to_tokenizer()
    bare = dataclasses.replace(description, model='{"type":"BPE","vocab":{},"merges":[]}', loaded=None)
    tokenizer.decoder = bare.to_tokenizer().decoder
    return tokenizer


def _guarded(text: str, starts: Iterable[int]) -> str:
    cuts = [0, *(start + 1 for start in starts), len(text)]
    return GUARD.join(text[start:stop] for start, stop in itertools.pairwise(cuts))
