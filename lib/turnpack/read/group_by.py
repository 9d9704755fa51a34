"""`group_by=`: brings the rows of each key together through temporary files, so that memory does not grow."""

import array
import contextlib
import functools
import itertools
import operator
import os
import pickle
import sqlite3
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from turnpack.coerce import is_blank, respelled, spellings
from turnpack.errors import DataError, explain
from turnpack.formats.record import settled
from turnpack.limits import MAX_MESSAGES, listed
from turnpack.progress import progress
from turnpack.read.merged_rows import Chat, Join, merger_for
from turnpack.read.row_blocks import (
    BLOCK_ROWS,
    Block,
    Reader,
    Records,
    as_row,
    each_or_its_fault,
    in_blocks,
    with_progress,
)
from turnpack.values import Origin

FILE = "file"
"""In `group_by=`, the row's file, unless the row has a column of that name."""

_ROWS_TO_FIND_THE_KEY = 10_000
_SAMPLE_GROUPS, _SAMPLE_BYTES = 200, 2**23
_SHOWN = 12  # places of a group's rows in an error
_BY_FIRST_ROW = """
    SELECT key, file, line, row FROM (SELECT key, min(rowid) AS first FROM rows GROUP BY key ORDER BY first)
    CROSS JOIN rows USING (key) ORDER BY first, rows.rowid
"""


class _Group(NamedTuple):
    """The rows of one key as they stand in the source, each pickled. One that cannot be read is a `DataError`."""

    key: str
    places: Sequence[tuple[str | None, int | None]]
    rows: Sequence[bytes]

    def loaded(self) -> list[Any]:
        return list(map(pickle.loads, self.rows))


class _Spill:
    """Pickled groups in a file that has no name, so that nothing is left behind. Forked processes can read it too.

    Attributes:
        edges: Where each group begins, and where the last one ends.
        several: The numbers of the groups that have more than one row.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.edges, self.several = array.array("q", [0]), array.array("q")

    def __getitem__(self, span: slice) -> bytes:
        return os.pread(self._file.fileno(), span.stop - span.start, span.start)

    def add(self, groups: Sequence[_Group]) -> Sequence[int]:
        """Gives the edges of these groups."""
        for group in groups:
            if group.rows[1:]:
                self.several.append(len(self.edges) - 1)
            self.edges.append(self.edges[-1] + self._file.write(pickle.dumps(tuple(group))))
        self._file.flush()
        return self.edges[-len(groups) - 1 :]

    def sample(self) -> list[list[Any]]:
        """The rows of some groups from all over the source, without the groups that have a bad row."""
        numbers = self.several or range(len(self.edges) - 1)
        spans = [slice(*self.edges[number : number + 2]) for number in numbers[:: len(numbers) // _SAMPLE_GROUPS + 1]]
        step = sum(span.stop - span.start for span in spans) // _SAMPLE_BYTES + 1
        groups = (_Group(*pickle.loads(self[span])).loaded() for span in spans[::step])
        return [rows for rows in groups if not any(isinstance(row, DataError) for row in rows)]


@dataclass
class Groups(Records):
    """Merged rows. Group `i` is pickled in `data[edges[i]:edges[i + 1]]`."""

    data: bytes | _Spill
    edges: Sequence[int]
    merge: Join | Chat
    keys: tuple[str, ...]

    def __post_init__(self) -> None:
        self.nbytes = self.edges[-1] - self.edges[0]

    def __len__(self) -> int:
        return len(self.edges) - 1

    def rows(self, indices: range) -> list[Any]:
        return each_or_its_fault(self._merged, indices)

    def members(self, index: int) -> str:
        key, places, _ = self._group(index)
        if not places[1:]:
            return ""
        shown = [
            f"{file}, " * (file != places[0][0]) + f"line {line}" for file, line in places[:_SHOWN] if line is not None
        ] + ["..."] * bool(places[_SHOWN:])
        where = f" ({'; '.join(shown)})" if places[0][1] else ""
        return f" This is merged from the {len(places):,} rows with {key:.200}{where}."

    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(self.data[self.edges[0] : self.edges[-1]] + repr(self.merge).encode())

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the bytes themselves."""
        start = self.edges[0]
        return Groups, (self.data[start : self.edges[-1]], [edge - start for edge in self.edges], self.merge, self.keys)

    def _merged(self, index: int) -> Any:
        rows = self._group(index).loaded()
        fault = next((row for row in rows if isinstance(row, DataError)), None)
        return settled(self.merge(rows), self.keys) if fault is None else fault

    def _group(self, index: int) -> _Group:
        return _Group(*pickle.loads(self.data[self.edges[index] : self.edges[index + 1]]))


def key_names(group_by: str | Sequence[str]) -> tuple[str, ...]:
    names = [group_by] if isinstance(group_by, str) else group_by
    if not isinstance(names, Sequence) or not all(isinstance(name, str) and name for name in names):
        raise TypeError(explain("{group_by} must be the name of a column, such as 'chat_id', or a list of such names."))
    return tuple(names)


def grouped(reader: Reader, names: Sequence[str], columns: Mapping[str, str], *, choose_shape: bool) -> Reader:
    """A row for each key, in the order in which the keys first appear, with the origin of that first row."""
    keys = tuple(names)

    @functools.cache
    def blocks() -> list[Block]:
        spill, parts = _Spill(), []
        for file, groups in itertools.groupby(_sorted(_keyed(reader, names)), lambda group: group.places[0][0]):
            for some in in_blocks(groups, lambda group: sum(map(len, group.rows))):
                lines = array.array("q", [group.places[0][1] or 0 for group in some])
                parts.append((spill.add(some), file, lines if all(lines) else None))
        merge = merger_for(spill.sample(), columns, choose_shape=choose_shape)
        return [Block(Groups(spill, edges, merge, keys), file, lines) for edges, file, lines in parts]

    def read(lazy: bool) -> Iterator[Block]:
        return with_progress(blocks(), sum(map(len, blocks())))

    return Reader(read, lambda: reader.signature and repr([reader.signature, names, columns]))


def _keyed(reader: Reader, names: Sequence[str]) -> Iterator[tuple[str, Origin, Any]]:
    """Each row with its key. A bad row is a group by itself, unless it stands amid a chat's rows, which it spoils."""
    last, is_found = "", False
    bad: list[tuple[Origin, DataError]] = []
    lacking: DataError | None = None
    for origin, row, key in _rows(reader, names):
        if isinstance(row, DataError):
            bad.append((origin, row))
            lacking = lacking or (row if row.reason == "missing key" else None)
            if lacking and not is_found and origin.row >= _ROWS_TO_FIND_THE_KEY:
                raise lacking
        if key or len(bad) > BLOCK_ROWS:
            yield from ((key if key and key == last else f"#{place.row}", place, error) for place, error in bad)
            bad = []
        if key:
            last, is_found = key, True
            yield key, origin, row
    if lacking and not is_found:
        raise lacking
    yield from ((f"#{place.row}", place, error) for place, error in bad)


def _rows(reader: Reader, names: Sequence[str]) -> Iterator[tuple[Origin, Any, str]]:
    with progress(None, "grouping") as bar:
        for block in reader.blocks():
            for index, record in enumerate(block.rows()):
                origin = block.origin(index)
                try:
                    row = as_row(record)
                    yield origin, row, ", ".join(f"{name}={_key(row, name, block.file)!r}" for name in names)
                except DataError as error:
                    yield origin, error.at(origin), ""
            bar.update(len(block))


def _key(row: Mapping[str, Any], name: str, file: str | None) -> str:
    """As text, so that 7 in JSON, 7.0 from pandas and "7" in a CSV file are one key."""
    column = name if name in row else _column(tuple(row), name)
    cell = row[column] if column is not None else file if name == FILE else None
    if is_blank(cell):
        text = explain("{group_by=} names {!r}, which this row lacks or leaves empty. It has {}.", name, listed(row))
        raise DataError(explain("{} Correct the name, or fill that column.", text), reason="missing key")
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


@functools.lru_cache(64)
def _column(columns: tuple[Any, ...], name: str) -> Any:
    """`Chat ID` or `chatId` for `chat_id`."""
    known = spellings([name])
    return next((column for column in columns if respelled(column, known) == name), None)


def _sorted(rows: Iterable[tuple[str, Origin, Any]]) -> Iterator[_Group]:
    """SQLite sorts on disk, in a database that it deletes by itself."""
    files: dict[str | None, int] = {}
    records = (
        (key, files.setdefault(origin.file, len(files)), origin.line, pickle.dumps(row)) for key, origin, row in rows
    )
    try:
        with contextlib.closing(sqlite3.connect("")) as database:
            database.executescript("PRAGMA temp_store=FILE; PRAGMA journal_mode=OFF; PRAGMA cache_size=-32768")
            database.execute("CREATE TABLE rows (key, file, line, row)")
            database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", records)
            database.execute("CREATE INDEX by_key ON rows (key)")
            names = list(files)
            for key, own in itertools.groupby(database.execute(_BY_FIRST_ROW), operator.itemgetter(0)):
                some = list(itertools.islice(own, MAX_MESSAGES + 1))
                places = [(names[file], line) for _, file, line, _ in some]
                if len(some) > MAX_MESSAGES:
                    text = f"Over {MAX_MESSAGES:,} rows have {key:.200}. " + explain(
                        "Set {group_by=} to the column of a chat's id."
                    )
                    yield _Group("", places[:1], [pickle.dumps(DataError(text, reason="too many messages"))])
                else:
                    yield _Group(key, places, [row for *_, row in some])
    except sqlite3.OperationalError as error:
        text = explain(
            "{group_by=} sorts the rows in temporary files, which failed: {}. Set TMPDIR to a folder with room.", error
        )
        raise OSError(text) from None
