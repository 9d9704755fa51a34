"""Blocks of rows, the `Reader` that gives them, and the sums and slices of it that a split asks for."""

import abc
import dataclasses
import functools
import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import xxhash

from turnpack.coerce import is_image
from turnpack.errors import DataError, RowError, explain
from turnpack.limits import not_utf8, wrong_type
from turnpack.values import Origin

Fault = TypeVar("Fault", bound=RowError)
Item = TypeVar("Item")

BLOCK_ROWS = 1024
BLOCK_BYTES = 2**20


class Records(abc.ABC):
    """Rows in some stored form.

    Attributes:
        are_shared: Whether others hold the very objects that `rows` gives, which must then not be changed.
    """

    are_shared = False
    nbytes = 0

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def rows(self, indices: range) -> list[Any]:
        """A `DataError` stands for one that cannot be read. Many at once are quicker than each by itself."""

    def digest(self) -> bytes:
        """Differs whenever the rows do."""
        pickler = pickle.Pickler(buffer := io.BytesIO(), protocol=5)
        pickler.fast = True  # no memo, so the bytes do not depend on which equal strings are one object
        pickler.dump(self.rows(range(len(self))))
        return xxhash.xxh3_128_digest(buffer.getbuffer())

    def members(self, index: int) -> str:
        """If a row is made of several of the source's, a sentence that says which, with a space before it."""
        return ""


def each_or_its_fault(read: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    rows = []
    for item in items:
        try:
            rows.append(read(item))
        except DataError as error:
            rows.append(error)
    return rows


@dataclass(frozen=True)
class Block:
    """Rows that follow each other in one file.

    Attributes:
        first: The number of the first row in the whole source.
        progress: Roughly what share of the source is read with this block, if that is known. It is for progress bars.
        span: Those of the records that are its rows, if not all are.
    """

    records: Records
    file: str | None = None
    lines: Sequence[int] | None = None
    first: int = 0
    progress: float | None = None
    span: range | None = None

    def __len__(self) -> int:
        return len(self.span or self.records)

    def rows(self, indices: range | None = None) -> list[Any]:
        """All its rows or these. Give each to `as_row`, which raises the fault of one that cannot be read."""
        indices = range(len(self)) if indices is None else indices
        return self.records.rows(self.span[indices.start : indices.stop] if self.span else indices)

    def origin(self, index: int) -> Origin:
        return Origin(self.first + index, self.file, None if self.lines is None else self.lines[index])

    def placed(self, error: Fault, index: int) -> Fault:
        """The error, naming this row unless it names one already. An origin is only a merged row's first place."""
        if error.origin is None and (members := self.records.members(self.span[index] if self.span else index)):
            error.args = (error.args[0] + members,)
        return error.at(self.origin(index))

    def part(self, start: int, stop: int) -> "Block":
        lines, span = self.lines and self.lines[start:stop], (self.span or range(len(self)))[start:stop]
        return Block(self.records, self.file, lines, self.first + start, span=span)

    def digest(self) -> bytes:
        place, span = repr((self.file, self.lines, self.first)), repr(self.span) if self.span else ""
        return xxhash.xxh3_128_digest(place.encode() + self.records.digest() + span.encode())


def as_row(record: Any) -> Mapping[str, Any]:
    """Raises the fault that stands in a row's place: a copy, as raising adds to the one that the records may keep."""
    if type(record) is dict:
        return record
    if isinstance(record, DataError):
        raise DataError(record.args[0], reason=record.reason, index=record.index, origin=record.origin)
    if not isinstance(record, Mapping):
        raise wrong_type("The row", record, 'an object such as {"messages": [...]}')
    return record


@dataclass(frozen=True)
class Objects(Records):
    """Rows that are Python objects already."""

    objects: Sequence[Any]
    nbytes: int = 0
    are_shared = True

    def __len__(self) -> int:
        return len(self.objects)

    def rows(self, indices: range) -> list[Any]:
        return list(self.objects[indices.start : indices.stop])


def undecoded(text: str) -> DataError | None:
    """The error for the first byte that `surrogateescape` has left in the text, if there is one."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return not_utf8(ord(text[error.start]) & 0xFF)
    return None


def in_blocks(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """As many items at a time as fill a block, by their number or by their size."""
    some: list[Item] = []
    size = 0
    for item in items:
        some.append(item)
        size += size_of(item)
        if len(some) == BLOCK_ROWS or size >= BLOCK_BYTES:
            yield some
            some, size = [], 0
    if some:
        yield some


def object_blocks(rows: Iterable[Any], file: str | None = None) -> Iterator[Block]:
    stream = iter(rows)
    for first in stream:
        size = _rough_size(first)
        some = [first, *itertools.islice(stream, min(BLOCK_BYTES // size, BLOCK_ROWS - 1))]
        yield Block(Objects(some, size * len(some)), file)


def with_progress(blocks: Iterable[Block], rows: int) -> Iterator[Block]:
    """Sets the progress of blocks that are known to hold `rows` rows in all."""
    done = 0
    for block in blocks:
        done += len(block)
        yield dataclasses.replace(block, progress=done / max(rows, done, 1))


def as_part(blocks: Iterable[Block], before: float, share: float) -> Iterator[Block]:
    """Sets the progress of blocks that are `share` of a source, and come after the share `before`."""
    for block in blocks:
        yield block if block.progress is None else dataclasses.replace(block, progress=before + share * block.progress)


def _rough_size(value: Any, depth: int = 0) -> int:
    """Enough to keep blocks of images or long traces about as small as blocks of chats."""
    if isinstance(value, dict | list) and depth < 5:
        items = value.values() if isinstance(value, dict) else value
        return 1 + sum(_rough_size(item, depth + 1) for item in itertools.islice(items, 16 if depth > 2 else 256))
    if is_image(value):
        return 1 + 3 * value.width * value.height
    return 1 + len(value) if isinstance(value, str | bytes) else 1


def _unsigned() -> None:
    return None


@dataclass(frozen=True)
class Reader:
    """Opened data.

    Attributes:
        read: Gives the blocks. Its argument asks for blocks that refer to their files, where they can.
        sign: Works out the `signature`.
    """

    read: Callable[[bool], Iterable[Block]]
    sign: Callable[[], str | None] = _unsigned

    @functools.cached_property
    def signature(self) -> str | None:
        """Changes whenever the rows may have; `None` if only reading them can tell."""
        return self.sign()

    def blocks(self, *, lazy: bool = False) -> Iterator[Block]:
        first = 0
        for block in self.read(lazy):
            yield dataclasses.replace(block, first=first)
            first += len(block)

    def between(self, start: int, stop: int, lazy: bool = False) -> Iterator[Block]:
        """The rows `start:stop`, under the numbers that they have here. Reading ends with them."""
        for block in self.blocks(lazy=lazy):
            if kept := range(len(block))[max(start - block.first, 0) : stop - block.first]:
                yield block if len(kept) == len(block) else block.part(kept.start, kept.stop)
            if block.first + len(block) >= stop:
                return


def joined(readers: Sequence[Reader], label: str = "") -> Reader:
    return Reader(functools.partial(_read_each, readers), functools.partial(_sign_each, readers, label))


def _read_each(readers: Sequence[Reader], lazy: bool) -> Iterator[Block]:
    for number, reader in enumerate(readers):
        yield from as_part(reader.read(lazy), number / len(readers), 1 / len(readers))


def _sign_each(readers: Sequence[Reader], label: str) -> str | None:
    signatures = [reader.signature for reader in readers]
    return None if None in signatures else repr([label, signatures])


def as_instructed(split: str | None, open_split: Callable[[str | None], Reader]) -> Reader:
    """`datasets` parses the instruction and rounds its percentages, so the rows are those that it would give."""
    if not split or not {"[", "+"} & set(split):
        return open_split(split)
    parts = [part.strip() for part in split.split("+")]
    return joined([_sliced(part, open_split(part.partition("[")[0])) for part in parts], split)


def _sliced(instruction: str, whole: Reader) -> Reader:
    name, bracket, _ = instruction.partition("[")
    if not bracket:
        return whole

    def read(lazy: bool) -> Iterator[Block]:
        from datasets import ReadInstruction

        rows = sum(map(len, whole.read(True)))
        try:
            (part,) = ReadInstruction.from_spec(instruction).to_absolute({name: rows})
        except (ValueError, AssertionError) as error:
            text = explain(
                "Cannot take {!r}: {} Write {split=} as in 'train[:100]' or 'train[10%:]+test'.", instruction, error
            )
            raise DataError(text, reason="no such split") from None
        return with_progress(whole.between(part.from_, part.to, lazy), part.to - part.from_)

    return Reader(read, whole.sign)
