"""Rows that are stored in Arrow: Parquet and Arrow files, `datasets` and DataFrames."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from turnpack.errors import DataError
from turnpack.rows.blocks import BLOCK_ROWS, Block, object_blocks
from turnpack.rows.limits import parse_json

_BLOCK_BYTES = 16 * 2**20
_READ_ROWS = 256


@dataclass(frozen=True)
class Table:
    """Rows in an Arrow table or record batch."""

    table: Any

    @property
    def nbytes(self) -> int:
        return self.table.nbytes

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return _row(self.table.slice(index, 1))

    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(_serialized(self.table))

    def __reduce__(self) -> tuple[Any, ...]:
        return _deserialized, (_serialized(self.table),)  # Arrow would pickle all that a slice was cut from


@dataclass(frozen=True)
class WholeDataset:
    """A `datasets.Dataset` for random access. It pickles as the names of its files."""

    dataset: Any
    nbytes = 0

    @functools.cached_property
    def _arrow(self) -> Any:
        return _as_arrow(self.dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return _row(self._arrow[index])

    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(b"".join(block.digest() for block in dataset_blocks(self.dataset, False)))


def parquet_blocks(stream: IO[bytes], name: str) -> Iterator[Block]:
    return _blocks(_guarded(lambda: pq.ParquetFile(stream).iter_batches(_READ_ROWS), name, "Parquet"), name)


def arrow_blocks(stream: IO[bytes], name: str) -> Iterator[Block]:
    def batches() -> Iterable[Any]:
        has_footer = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if not has_footer:
            return pa.ipc.open_stream(stream)
        file = pa.ipc.open_file(stream)
        return map(file.get_batch, range(file.num_record_batches))

    return _blocks(_guarded(batches, name, "Arrow"), name)


def dataset_blocks(dataset: Any, lazy: bool) -> Iterator[Block]:
    if dataset.format["type"] == "custom":  # `with_transform` makes its rows in Python
        return object_blocks(map(without_nulls, dataset))
    return iter([Block(WholeDataset(dataset))]) if lazy else _blocks(_as_arrow(dataset).iter(BLOCK_ROWS), None)


def frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    """A cell that is a numpy array came through Arrow, and has its nulls. Python lists are as written."""
    names = list(frame.columns)
    for cells, gaps in zip(frame.itertuples(index=False, name=None), frame.isna().to_numpy(), strict=True):
        yield {
            name: None if gap else without_nulls(cell) if isinstance(cell, np.ndarray) else cell
            for name, cell, gap in zip(names, cells, gaps, strict=True)
        }


def without_nulls(value: Any) -> Any:
    """For values whose Arrow types are no longer known: every null in an object is taken as Arrow's."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list | np.ndarray):
        return [without_nulls(inner) for inner in (value.tolist() if isinstance(value, np.ndarray) else value)]
    return value


def _as_arrow(dataset: Any) -> Any:
    return dataset.with_format("arrow")


def _guarded(batches: Any, name: str, kind: str) -> Iterator[Any]:
    try:
        yield from batches()
    except (pa.ArrowException, OSError) as error:
        why = f"{name} is not a whole {kind} file ({error}). Write or download it again."
        raise DataError(why, reason="unreadable file") from None


def _blocks(tables: Iterable[Any], name: str | None) -> Iterator[Block]:
    for table in tables:
        rows = max(1, min(BLOCK_ROWS, len(table) * _BLOCK_BYTES // max(table.nbytes, 1)))
        for start in range(0, len(table), rows):
            yield Block(Table(table.slice(start, rows)), name)


def _row(table: Any) -> dict[str, Any]:
    (row,) = table.to_pylist()
    return {field.name: _as_written(row[field.name], field.type) for field in table.schema}


def _as_written(value: Any, kind: Any) -> Any:
    """Takes out the nulls with which Arrow gives every object the keys of all the others.

    A key that is null in every row has Arrow's null type. Somebody wrote that null, so it stays.
    """
    if isinstance(value, dict) and isinstance(kind, pa.StructType):
        return {
            field.name: _as_written(value[field.name], field.type)
            for field in kind
            if value[field.name] is not None or pa.types.is_null(field.type)
        }
    if isinstance(value, list) and isinstance(kind, pa.MapType):
        return {key: _as_written(inner, kind.item_type) for key, inner in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        inner_kind = kind.value_type
        return [_as_written(inner, inner_kind) for inner in value]
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return parse_json(value, "A JSON cell")
    return value


def _serialized(table: Any) -> bytes:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


def _deserialized(data: bytes) -> Table:
    return Table(pa.ipc.open_stream(data).read_all())
