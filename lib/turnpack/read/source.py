"""Rows as a Grain dataset."""

import bisect
import builtins
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import grain

from turnpack.errors import DataError, OnError
from turnpack.formats.makers import Reshape, copied
from turnpack.ledger import log_once
from turnpack.notes import Note
from turnpack.options import ReadOptions, SourceCall
from turnpack.pipeline import Chain, Transform
from turnpack.read.json_files import CHANGED
from turnpack.read.merged_rows import FAILED, UNMATCHED
from turnpack.read.names import ALL
from turnpack.read.open_rows import is_instance, open_rows
from turnpack.read.row_blocks import Block, Objects, Reader, as_row
from turnpack.signatures import called_with, keywords
from turnpack.streams import NO_THREADS, Stream
from turnpack.values import PlacedRow, element_of

_NOTHING = Chain(())
_PARSED_AT_ONCE = 256  # rows
_ENDLESS = range(sys.maxsize)

_Reorder: TypeAlias = Callable[[grain.MapDataset], grain.MapDataset]


@called_with(SourceCall)
def source(call: SourceCall) -> grain.MapDataset:
    """Gives the rows of `data` as a `grain.MapDataset` of dicts. Each row is parsed when it is asked for.

    An `IterableDataset` is read whole only if you ask for its length, index it or shuffle it. Iterating streams it.
    A skipped row gives `None`, and so does a grouped request that failed or has no result.

    >>> source([{"q": "2+2?", "a": "4"}], columns={"question": "q", "answer": "a"})[0]
    {'question': '2+2?', 'answer': '4'}
    """
    data, on_error = call.data, call.on_error
    reshape = Reshape(call.maker, None if call.group_by else call.columns)
    reading: dict[str, Any] = keywords(call, ReadOptions) | {"group_by": call.group_by}
    reader = open_rows(data, **reading)
    rows = _Rows(reader, reshape, on_error)
    if is_instance(data, "datasets", "IterableDataset", "IterableDatasetDict"):
        return Source(rows, None, Stream(_RowStream(rows)))
    len(rows)  # refuses bad files at once
    if call.split is None and (data is None or isinstance(data, str | os.PathLike | dict)):
        reading["split"] = ALL
        return Source(rows, functools.partial(source, data, on_error=on_error, **reading))
    return Source(rows, None)


class _Dataset(grain.MapDataset):
    """A dataset over `source`. Its maps add up to one chain, which can make many elements as one block.

    Attributes:
        stream: The same elements, read as they come, if the data is streamed.
    """

    def __init__(self, parent: grain.MapDataset, chain: Chain, stream: Stream | None = None) -> None:
        super().__init__(parent)
        self._base, self._chain, self._stream = parent, chain, stream

    def __len__(self) -> int:
        return len(self._base)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        return self.elements_at([index])[0] if self._chain.links else self._base[index]

    def __repr__(self) -> str:
        """A `DataLoader` keeps this in its state, and compares it on resuming."""
        return f"turnpack.source({len(self):,} rows)"

    def elements_at(self, indices: Sequence[int]) -> list[Any]:
        """An index counts on through the epochs, so random functions draw anew in each."""
        return self._chain.over(lambda: (element_of(self._base, index) for index in indices), list(map(int, indices)))

    def map(self, transform: Any) -> "_Dataset":
        base = self._base if self._chain.links else self
        return _Dataset(base, self._chain.then(transform), self._stream and self._stream.map(transform))

    def apply(self, transformations: Any) -> grain.MapDataset:
        dataset = self
        for one in transformations if isinstance(transformations, Sequence) else [transformations]:
            dataset = dataset.map(one) if isinstance(one, Transform) else grain.MapDataset.apply(dataset, one)
        return dataset

    def filter(self, transform: Any) -> "_Dataset":
        return _Dataset(super().filter(transform), _NOTHING, self._stream and self._stream.filter(transform))

    def random_map(self, *args: Any, **kwargs: Any) -> "_Dataset":
        stream = self._stream and self._stream.random_map(*args, **kwargs)
        return _Dataset(super().random_map(*args, **kwargs), _NOTHING, stream)

    def shuffle(self, *args: Any, **kwargs: Any) -> "_Dataset":
        return self._reordered(lambda dataset: grain.MapDataset.shuffle(dataset, *args, **kwargs))

    def repeat(self, num_epochs: int | None = None, **kwargs: Any) -> "_Dataset":
        repeated = functools.partial(grain.MapDataset.repeat, num_epochs=num_epochs, **kwargs)
        return self._reordered(repeated, lambda rows: rows.repeated(num_epochs))

    def slice(self, sl: builtins.slice) -> "_Dataset":
        return self._reordered(functools.partial(grain.MapDataset.slice, sl=sl), lambda rows: rows.sliced(sl))

    def to_iter_dataset(self, read_options: Any = None, *, allow_nones: bool = False) -> grain.IterDataset:
        """Threads only fight over the GIL here, so there are none unless they are asked for."""
        if allow_nones:
            return super().to_iter_dataset(read_options, allow_nones=True)
        if self._stream:
            return self._stream
        if self._chain.is_random or (read_options and read_options.num_threads):  # a draw goes by the index
            return Stream(super().to_iter_dataset(read_options or NO_THREADS))
        return Stream(_in_order(self._base), self._chain)

    def _reordered(
        self, reorder: _Reorder, as_it_comes: Callable[["_RowStream"], "_RowStream | None"] = lambda _: None
    ) -> "_Dataset":
        """The chain stays last, so that it can still make blocks, unless its draws go by the index."""
        base, chain = (self._base, self._chain) if self._chain.links and not self._chain.is_random else (self, _NOTHING)
        if self._stream and isinstance(rows := self._stream.parents[0], _RowStream) and (new := as_it_comes(rows)):
            return _Dataset(_Deferred(base, reorder), chain, self._stream.with_parent(new))
        return _Dataset(reorder(base), chain)


class _Deferred(grain.MapDataset):
    """Reorders its parent only once it is indexed, as Grain would ask for the length at once."""

    def __init__(self, parent: grain.MapDataset, reorder: _Reorder) -> None:
        super().__init__(parent)
        self._reorder = reorder

    @functools.cached_property
    def _reordered(self) -> grain.MapDataset:
        return self._reorder(self.parents[0])

    def __len__(self) -> int:
        return len(self._reordered)

    def __getitem__(self, index: Any) -> Any:
        return self._reordered[index]


class Source(_Dataset):
    """What `source` gives.

    Attributes:
        with_all_splits: Gives the same with the held-out splits, if those may have been left out by default.
    """

    def __init__(
        self, rows: "_Rows", with_all_splits: Callable[[], grain.MapDataset] | None, stream: Stream | None = None
    ) -> None:
        super().__init__(rows, _NOTHING, stream)
        self.with_all_splits = with_all_splits


class _Rows(grain.MapDataset):
    """The rows by their numbers. `MapDataset.source` would walk every leaf of each, to count bytes."""

    def __init__(self, reader: Reader, reshape: Reshape, on_error: OnError) -> None:
        super().__init__()
        self._reader: Reader | None = reader
        self._reshape, self._on_error, self._logged = reshape, on_error, set[str]()

    @functools.cached_property
    def _blocks(self) -> list[Block]:
        if not (blocks := [block for block in self.read() if len(block)]):
            raise DataError("The data has no rows. Check the path and the split.", reason="no rows")
        self._reader = None  # which need not pickle
        return blocks

    def read(self) -> Iterator[Block]:
        return iter(self._blocks) if self._reader is None else self._reader.blocks(lazy=True)

    def __len__(self) -> int:
        return self._blocks[-1].first + len(self._blocks[-1])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        number = int(index) % len(self)
        block = self._blocks[bisect.bisect_right(self._firsts, number) - 1]
        own = number - block.first
        return self.row(block, own, *block.rows(range(own, own + 1)))

    @functools.cached_property
    def _firsts(self) -> list[int]:
        return [block.first for block in self._blocks]

    def row(self, block: Block, index: int, record: Any) -> PlacedRow | None:
        origin = block.origin(index)
        try:
            row = self._reshape(as_row(record))
        except DataError as error:
            if error.reason in (UNMATCHED, FAILED):
                log_once([Note(error.reason, error.args[0])], origin, self._logged)
                return None
            return block.placed(error, index).handle("raise" if error.reason == CHANGED else self._on_error)
        if block.records.are_shared:  # a step that works in place must not change the next epoch's row
            row = copied(row)
        return None if row is None else PlacedRow(row, origin)


def _in_order(dataset: grain.MapDataset) -> grain.IterDataset:
    """Its elements, `None` among them. The state is the next index, however they are read."""
    rows = dataset.parents[0] if isinstance(dataset, Source) else dataset
    if isinstance(rows, _Rows):
        return _RowStream(rows)
    return grain.MapDataset.to_iter_dataset(dataset, NO_THREADS, allow_nones=True)


class _RowStream(grain.IterDataset):
    """The rows in their own order, which are parsed many at a time.

    Args:
        numbers: The rows of an epoch.
        places: Those to give, of the rows of all epochs.
    """

    def __init__(self, rows: _Rows, numbers: range = _ENDLESS, epochs: int = 1, places: range = _ENDLESS) -> None:
        super().__init__()
        self._rows, self._numbers, self._epochs, self._places = rows, numbers, epochs, places
        self._share = slice(None)

    def sliced(self, part: slice) -> "_RowStream | None":
        """`None` unless it is a shard, such as `[rank::world_size]`."""
        is_shard = part.stop is None and (part.start or 0) >= 0 and (part.step is None or part.step > 0)
        return _RowStream(self._rows, self._numbers, self._epochs, self._places[part]) if is_shard else None

    def repeated(self, epochs: int | None) -> "_RowStream | None":
        """`None` if it is repeated already."""
        epochs = sys.maxsize if epochs is None else epochs
        is_first = (self._numbers, self._epochs) == (_ENDLESS, 1)
        return _RowStream(self._rows, self._places, epochs) if is_first and epochs > 0 else None

    def set_slice(self, share: slice, sequential_slice: bool = False) -> None:
        """Grain's `mp_prefetch` gives each worker its share."""
        self._share = share

    def __iter__(self) -> grain.DatasetIterator:
        return _RowIterator(self._rows, self._numbers, self._epochs, self._places[self._share])


class _RowIterator(grain.DatasetIterator):
    """Its state is a count, and it resumes by reading up to there. That is exact even after a shuffle buffer."""

    def __init__(self, rows: _Rows, numbers: range, epochs: int, places: range) -> None:
        super().__init__()
        self._rows, self._numbers, self._epochs, self._places = rows, numbers, epochs, places
        self._next_index = 0
        self._blocks: Iterator[Block] = iter(())
        self._block: Block | None = None
        self._records: Iterator[tuple[int, Any]] = iter(())

    def __next__(self) -> PlacedRow | None:
        index, record = next(self._records, None) or self._read_on()
        self._next_index += 1
        assert self._block is not None
        return self._rows.row(self._block, index, record)

    def get_state(self) -> dict[str, Any]:
        return {"next_index": self._next_index}

    def set_state(self, state: dict[str, Any]) -> None:
        self._next_index, self._records = state["next_index"], iter(())

    def _read_on(self) -> tuple[int, Any]:
        numbers, place = self._numbers, self._places[self._next_index]
        if place >= len(numbers) * self._epochs:
            raise StopIteration
        number, step = numbers[place % len(numbers)], numbers.step * self._places.step
        block, self._block = self._block, None  # after a fault in the reading, the next call starts again
        if block is None or number < block.first:
            self._blocks, block = self._rows.read(), Block(Objects(()))
        while number >= (end := block.first + len(block)):
            if (following := next(self._blocks, None)) is None:  # only now is the length of an epoch known
                self._block, self._numbers = block, range(numbers.start, end, numbers.step)
                return self._read_on()
            block = following
        indices = range(number - block.first, len(block))[:_PARSED_AT_ONCE]
        self._block, self._records = block, zip(indices[::step], block.rows(indices)[::step], strict=True)
        return next(self._records)
