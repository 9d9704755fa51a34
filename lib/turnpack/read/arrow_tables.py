"""Rows that are stored in Arrow: Parquet and Arrow files, `datasets` and DataFrames."""

import collections
import contextlib
import functools
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from turnpack.errors import DataError
from turnpack.limits import listed, parse_json
from turnpack.read.row_blocks import BLOCK_ROWS, Block, Records, each_or_its_fault, object_blocks, with_progress

_BLOCK_BYTES = 16 * 2**20
_READ_ROWS = 256  # at once, unless they are known to be small
_SMALL_ROW_BYTES = 2**12
_CELL_FAULTS = (pa.ArrowException, ValueError, OverflowError)

_Restore: TypeAlias = Callable[[Any], Any]


@dataclass(frozen=True)
class Sliceable(Records):
    """Rows of which a slice is an Arrow table. A `datasets.Dataset` in that format pickles as its files' names."""

    table: Any

    def __len__(self) -> int:
        return len(self.table)

    def rows(self, indices: range) -> list[Any]:
        table = self.table[indices.start : indices.stop]
        if len(table) == 1:
            return each_or_its_fault(self._only_row, [table])
        with contextlib.suppress(*_CELL_FAULTS):
            return _rows(table)
        # Read one at a time, a bad cell spoils only its own row.
        return each_or_its_fault(self._only_row, (table.slice(index, 1) for index in range(len(table))))

    def _only_row(self, table: Any) -> dict[str, Any]:
        """For one row, converting cell by cell is twice as fast as column by column."""
        try:
            (row,) = table.to_pylist()
        except _CELL_FAULTS as error:
            text = f"Arrow cannot convert a cell of this row ({error}). Correct it, or remove its column."
            raise DataError(text, reason="wrong type") from None
        return _restored(self._restorers, row)

    @functools.cached_property
    def _restorers(self) -> dict[str, _Restore]:
        return _restorers(self.table[:1].schema)


@dataclass(frozen=True)
class Table(Sliceable):
    """Rows in an Arrow table or record batch."""

    nbytes: int = 0

    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(_serialized(self.table))

    def __reduce__(self) -> tuple[Any, ...]:
        return _deserialized, (_serialized(self.table),)  # Arrow would pickle all that a slice was cut from


def parquet_blocks(stream: IO[bytes], name: str) -> Iterator[Block]:
    with _faults(name, "Parquet"):
        file = pq.ParquetFile(stream)
        about = file.metadata
        size = sum(about.row_group(number).total_byte_size for number in range(about.num_row_groups))
        rows = BLOCK_ROWS if size <= about.num_rows * _SMALL_ROW_BYTES else _READ_ROWS
        yield from with_progress(_blocks(file.iter_batches(rows, use_threads=False), name), about.num_rows)


def arrow_blocks(stream: IO[bytes], name: str) -> Iterator[Block]:
    with _faults(name, "Arrow"):
        has_footer, size = stream.read(6) == b"ARROW1", stream.seek(0, io.SEEK_END)
        stream.seek(0)
        if has_footer:
            file = pa.ipc.open_file(stream)
            yield from _blocks(map(file.get_batch, range(file.num_record_batches)), name)
            return
        while not 0 < size <= stream.tell():  # a program that appends to a file begins another stream
            yield from _blocks(pa.ipc.open_stream(stream), name)


def dataset_blocks(dataset: Any, lazy: bool) -> Iterator[Block]:
    if dataset.format["type"] == "custom":  # `with_transform` makes its rows in Python
        return object_blocks(map(_untyped_row, dataset))
    tables = dataset.with_format("arrow")
    return iter([Block(Sliceable(tables))]) if lazy else _blocks(tables.iter(BLOCK_ROWS), None)


def iterable_blocks(dataset: Any, _lazy: bool) -> Iterator[Block]:
    """Without declared features, asking for Arrow would infer types and so change the rows."""
    if dataset.features is None:
        return object_blocks(map(_untyped_row, dataset.with_format(None)))
    return _blocks(dataset.with_format("arrow").iter(_READ_ROWS), None)


def frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    """A cell that is a numpy array came through Arrow, and has its nulls. Python lists are as written."""
    _refuse_repeats(names := list(frame.columns), "The DataFrame")
    for cells, gaps in zip(frame.itertuples(index=False, name=None), frame.isna().to_numpy(), strict=True):
        yield {
            name: None if gap else _without_nulls(cell) if isinstance(cell, np.ndarray) else cell
            for name, cell, gap in zip(names, cells, gaps, strict=True)
        }


def _untyped_row(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _without_nulls(cell) for name, cell in row.items()}


def _without_nulls(value: Any) -> Any:
    """Where Arrow's types are no longer known, every null in an object is taken as Arrow's, but a `default`."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None or key == "default"}
    if isinstance(value, np.ndarray):
        return _without_nulls(value.tolist())
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


@contextlib.contextmanager
def _faults(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        why = f"{name} is not a whole {kind} file ({error}). Write or download it again."
        raise DataError(why, reason="unreadable file") from None


def _blocks(tables: Iterable[Any], name: str | None) -> Iterator[Block]:
    for table in tables:
        _refuse_repeats(table.schema.names, name or "The table")
        size = table.nbytes
        rows = max(1, min(BLOCK_ROWS, len(table) * _BLOCK_BYTES // max(size, 1)))
        for start in range(0, len(table), rows):
            part = table if rows >= len(table) else table.slice(start, rows)
            yield Block(Table(part, size if part is table else part.nbytes), name)


def _refuse_repeats(columns: Sequence[Any], holder: str) -> None:
    if twice := [column for column, count in collections.Counter(columns).items() if count > 1]:
        raise DataError(f"{holder} has two columns named {listed(twice)}. Rename one.", reason="unknown shape")


def _restorers(fields: Iterable[Any]) -> dict[str, _Restore]:
    return {field.name: restore for field in fields if (restore := _restorer(field.type))}


def _restorer(kind: Any) -> _Restore | None:
    """A function from what Arrow gives for this type to what was written, or `None` if the two are the same."""
    if isinstance(kind, pa.JsonType):
        return _json_cell
    if isinstance(kind, pa.StructType):
        nulls = {field.name for field in kind if pa.types.is_null(field.type)}
        return functools.partial(_object, nulls, _restorers(kind))
    if isinstance(kind, pa.MapType):
        return functools.partial(_mapping, _restorer(kind.item_type))
    if pa.types.is_nested(kind) and hasattr(kind, "value_type") and (restore := _restorer(kind.value_type)):
        return functools.partial(_each, restore)
    return None


def _restored(restorers: Mapping[str, _Restore], cells: dict[str, Any]) -> dict[str, Any]:
    for name, restore in restorers.items():
        if cells.get(name) is not None:
            cells[name] = restore(cells[name])
    return cells


def _object(nulls: set[str], restorers: Mapping[str, _Restore], cells: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every object the keys of all the others, as nulls, so those go.

    A key that is null in every row has Arrow's null type. Somebody wrote that null, so it stays.
    """
    return _restored(restorers, {name: cell for name, cell in cells.items() if cell is not None or name in nulls})


def _mapping(restore: _Restore | None, pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    return {key: restore(cell) if restore and cell is not None else cell for key, cell in pairs}


def _each(restore: _Restore, cells: list[Any]) -> list[Any]:
    return [None if cell is None else restore(cell) for cell in cells]


def _rows(table: Any) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for name, column in zip(table.column_names, table.columns, strict=True):
        for row, value in zip(rows, _values(column), strict=True):
            row[name] = value
    return rows


def _values(array: Any) -> list[Any]:
    """The restored cells of an array. Objects and lists are converted whole, which is faster for many rows."""
    if isinstance(array, pa.ChunkedArray):
        return [value for chunk in array.chunks for value in _values(chunk)]
    if (nulls := array.null_count) == len(array):
        return [None] * nulls
    if isinstance(array, pa.StructArray):
        values: list[Any] = _objects(array)
    elif type(array) in (pa.ListArray, pa.LargeListArray):  # a map is a subclass
        offsets = array.offsets.to_pylist()
        first = offsets[0]
        flat = _values(array.values.slice(first, offsets[-1] - first))
        values = [flat[start - first : stop - first] for start, stop in itertools.pairwise(offsets)]
    else:
        restore = _restorer(array.type)
        return _each(restore, array.to_pylist()) if restore else array.to_pylist()
    return [value if valid else None for value, valid in zip(values, _valid(array), strict=True)] if nulls else values


def _objects(array: Any) -> list[dict[str, Any]]:
    """What `_object` gives for each."""
    objects: list[dict[str, Any]] = [{} for _ in range(len(array))]
    if len(set(names := array.type.names)) < len(names):
        raise ValueError("an object has two keys of one name")
    for name, cells in zip(names, array.flatten(), strict=True):
        nulls = 0 if isinstance(cells, pa.NullArray) else cells.null_count
        if nulls < len(objects):
            pairs = zip(objects, _values(cells), strict=True)
            for one, value in itertools.compress(pairs, _valid(cells)) if nulls else pairs:
                one[name] = value
    return objects


def _valid(array: Any) -> list[bool]:
    return array.is_valid().to_pylist()


def _json_cell(text: str) -> Any:
    try:
        return parse_json(text, "A JSON cell")
    except DataError as error:
        if error.reason != "invalid JSON":
            raise
        return text  # `datasets` stores a string unquoted if its own, laxer parser can read it: 007


def _serialized(table: Any) -> bytes:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


def _deserialized(data: bytes) -> Table:
    return Table(pa.ipc.open_stream(data).read_all(), len(data))
