"""Decontaminate: a step that drops the rows which quote an evaluation set."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import xxhash

from turnpack.errors import DataError, require_count
from turnpack.rows.decontamination.phrases import Phrases, phrases_of
from turnpack.rows.decontamination.texts import conversation_texts, item_texts
from turnpack.rows.makers.reshape import Maker, Reshape
from turnpack.rows.readers.locations import are_texts
from turnpack.rows.readers.open_rows import open_rows
from turnpack.values import Origin

CONTAMINATED = "contaminated"
_AT_ONCE = 128  # conversations, few enough for their letters to stay in the processor's cache
Row = TypeVar("Row", bound=Mapping[str, Any])


@dataclass(frozen=True, init=False)
class Decontaminate:
    """Drops a conversation that shares `n` words in a row with an evaluation set, or holds a shorter question whole.

    Case, spacing and punctuation do not matter. In a script without spaces, each letter counts as a word. As one of
    `prepare`'s steps it counts its rows as `"contaminated"`, and needs no `version`.

    Args:
        data: The evaluation set: texts, or what `source` takes, with rows of any shape. It is read at
            once. `source` describes `split`, `config`, `revision`, `maker`, `columns` and `encoding`.
        n: How many words in a row make a match.
        fields: The columns to compare with, each of which also counts whole where it is shorter than `n` words.
            By default all but system prompts and tools are compared, and only the question counts whole.

    Attributes:
        fingerprint: The same for the same texts and `n`, in any process.

    >>> clean = Decontaminate(["Who wrote Emma?"])
    >>> clean({"text": "Quiz: WHO wrote 'Emma'"}), clean({"text": "Who wrote Ulysses?"})
    (None, {'text': 'Who wrote Ulysses?'})
    """

    n: int
    fingerprint: str
    _phrases: Phrases = field(compare=False, repr=False)
    _origins: Sequence[Origin] = field(compare=False, repr=False)

    def __init__(
        self,
        data: Any = None,
        n: int = 13,
        *,
        fields: str | Sequence[str] | None = None,
        split: Any = None,
        config: str | None = None,
        revision: str | None = None,
        maker: str | Maker | None = None,
        columns: Mapping[str, str] | None = None,
        encoding: str = "utf-8",
    ) -> None:
        require_count("n", n)
        fields = [fields] if isinstance(fields, str) else fields
        if isinstance(data, list | tuple) and all(isinstance(text, str) for text in data) and are_texts(data):
            data = [{"text": text} for text in data]
        rows = _rows(data, maker, columns, split=split, config=config, revision=revision, encoding=encoding)
        origins = _items(rows, fields)
        phrases = phrases_of([text for text, _ in origins], [is_question for _, is_question in origins], int(n))
        if not len(phrases.hashes):
            where = f"in {os.fspath(data)}" if isinstance(data, str | os.PathLike) else "in the evaluation set"
            raise DataError(f"Decontaminate found no words {where}. Check the data and the split.", reason="no rows")
        # The report names the item that matched, so its place is part of what a prepared folder depends on.
        places = [(os.path.basename(origin.file or ""), origin.row, origin.line) for origin in origins.values()]
        fingerprint = xxhash.xxh3_128_hexdigest(json.dumps([int(n), list(origins), places]).encode())
        for own, value in zip(dataclasses.fields(self), (n, fingerprint, phrases, [*origins.values()]), strict=True):
            object.__setattr__(self, own.name, value)

    def __call__(self, conversation: Row | None) -> Row | None:
        if conversation is None:
            return None
        if not isinstance(conversation, Mapping):
            raise TypeError(f"Decontaminate takes a Conversation, but got a {type(conversation).__name__}.")
        return None if self.matches([conversation]) else conversation

    def matches(self, conversations: Sequence[Mapping[str, Any]]) -> dict[int, str]:
        """By its index, what each contaminated conversation shares, and with which item. Many at once are quicker."""
        found = {}
        for start in range(0, len(conversations), _AT_ONCE):
            texts = [conversation_texts(conversation) for conversation in conversations[start : start + _AT_ONCE]]
            for index, (words, text) in sorted(self._phrases.search(texts).items()):
                found[start + index] = f"It shares {words!r:.300} with the evaluation set ({self._origins[text]})."
        return found


def _rows(data: Any, maker: Any, columns: Any, **reading: Any) -> Iterator[tuple[Mapping[str, Any], Origin]]:
    reshape = Reshape(maker, columns)
    for block in open_rows(data, maker=maker, columns=columns, **reading).blocks():
        for index in range(len(block)):
            try:
                record = block.records[index]
                row = {"text": record} if isinstance(record, str) else reshape(block.row(index))
            except DataError as error:
                raise error.at(block.origin(index)) from error.__cause__
            if row is not None:
                yield row, block.origin(index)


def _items(
    rows: Iterator[tuple[Mapping[str, Any], Origin]], fields: Sequence[str] | None
) -> dict[tuple[str, bool], Origin]:
    """Each text, with whether it is a question, and the first row that has it."""
    origins: dict[tuple[str, bool], Origin] = {}
    unseen, names = set(fields or ()), set()
    for row, origin in rows:
        for item in item_texts(row, fields):
            origins.setdefault(item, origin)
        if unseen:
            unseen = {name for name in unseen if not item_texts(row, [name])}
            names |= set(map(str, row))
    if unseen:
        text = f"fields= names {sorted(unseen)}, where no row of the evaluation set has text. It has {sorted(names)}."
        raise DataError(text, reason="missing column")
    return origins
