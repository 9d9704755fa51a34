"""Batches: a Grain dataset in which step `k` is a pure function of data, settings, seed and `k`."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import grain
import numpy as np

from turnpack.batching.bin_packing import misfit
from turnpack.batching.collate import Geometry, lay_out
from turnpack.batching.prefixes import slots_together
from turnpack.batching.processes import Prefetched
from turnpack.batching.steps import (
    STATE_VERSION,
    Steps,
    identity,
    media_digests,
    plan_steps,
    require_same_run,
    upgraded,
)
from turnpack.batching.table import LazyChain, ListTable, Table, origin_of, table_of
from turnpack.errors import DataError, explain, require_count
from turnpack.options import BatchesCall, BatchOptions
from turnpack.signatures import called_with, keywords
from turnpack.values import Batch, Example, ExampleArrays, Examples, Origin, element_of, examples_in

NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)  # threads only fight over the GIL here


@called_with(BatchesCall)
def batches(call: BatchesCall) -> "Batches":
    """This rank's part of every optimizer step.

    >>> from turnpack import Example
    >>> examples = [Example([1, 2, 3], [0, 1, 1])] * 10
    >>> run = batches(examples, seq_len=8, global_batch_size=2)
    >>> len(run), run[0]["segment_ids"][0]
    (3, array([1, 1, 1, 2, 2, 2, 0, 0], dtype=int32))
    """
    examples = call.examples
    if isinstance(examples, str | os.PathLike | grain.IterDataset):
        raise TypeError(
            f"batches() needs a Corpus, a list of Examples or a grain.MapDataset, but got {examples!r:.100}. "
            "Make a Corpus with prepare() or Corpus.from_examples(), or give a stream to pack()."
        )
    table = LazyChain(examples) if isinstance(examples, grain.MapDataset) else table_of(examples)
    steps = plan_steps(table, BatchOptions(**keywords(call, BatchOptions)), call.store_plan)
    return Batches(table.examples if isinstance(table, LazyChain | ListTable) else examples, table, steps, call.pad_id)


class Batches(grain.MapDataset):
    """The steps of a run on one rank. `batches` makes it, and `self[k]` is the Batch of step `k`.

    A sample is what `global_batch_size` counts, and a position is a global sample index: it counts the samples of the
    whole run, over all ranks and epochs.
    """

    def __init__(
        self,
        examples: Any,
        table: Table | LazyChain,
        steps: Steps,
        pad_id: int | None,
        maps: Sequence[Callable[[grain.MapDataset], grain.MapDataset]] = (),
    ) -> None:
        super().__init__()
        self._examples, self._table, self._steps, self._maps = examples, table, steps, maps
        self._pad_id = int((table.pad_id or 0) if pad_id is None else pad_id)
        self._mapped = maps[-1](Batches(examples, table, steps, pad_id, maps[:-1])) if maps else None

    @property
    def examples(self) -> Any:
        """What `indices` refers to: the Corpus or the lazy chain that `batches` was given, or a list of Examples."""
        return self._examples

    @property
    def options(self) -> BatchOptions:
        """The settings that `batches` was given, as a frozen value."""
        return self._steps.options

    @property
    def samples_per_step(self) -> int:
        """The number of samples in a step over all ranks."""
        return self._steps.size

    @property
    def samples_per_epoch(self) -> int:
        return self._steps.plan.per_epoch

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps in a run of one epoch. In a longer run a step can hold the ends of two epochs."""
        samples, size = self.samples_per_epoch, self.options.global_batch_size
        return samples // size if self.options.drop_remainder else -(-samples // size)

    @property
    def phase_starts(self) -> list[int]:
        """The position at which each phase of a mixture begins. Any other run has one phase."""
        return self._steps.plan.starts[:-1]

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, step: Any) -> Any:
        if isinstance(step, slice):
            return self.slice(step)
        if self._mapped is not None:
            return element_of(self._mapped, self._steps.checked(step))
        return self.collate(self.indices(step))

    def __iter__(self) -> "BatchIterator":
        return self.iterate()

    def __repr__(self) -> str:
        """Names the data and the order, since a Grain `DataLoader` holds its state to this text."""
        whole = identity(self._table, self._steps, self._media_digests, self.samples_per_epoch)
        return f"Batches({', '.join(f'{name}={value!r}' for name, value in whole.items())})"

    def __str__(self) -> str:
        return f"Batches(packing={self.options.packing!r}, steps_per_epoch={self.steps_per_epoch})"

    def iterate(self, state: Mapping[str, Any] | None = None, workers: int = 0) -> "BatchIterator":
        """An iterator with `get_state` and `set_state`, from the start or from a saved state.

        With `workers`, batches are built ahead in that many spawned processes, so a script needs the usual
        `if __name__ == "__main__"` guard. The batches are the same. If a worker dies, the iterator raises a
        `RuntimeError`, and the next call starts new ones and gives the batch that failed.
        """
        iterator = BatchIterator(self, workers)
        if state is not None:
            iterator.set_state(state)
        return iterator

    def state_at(self, position: int) -> dict[str, Any]:
        """What an iterator saves after so many samples."""
        require_count("position", position, 0)
        run = identity(self._table, self._steps, self._media_digests, int(position))
        return {"version": STATE_VERSION, "position": int(position), **run}

    def map(self, transform: Any) -> "Batches":
        """As in Grain, but it gives a `Batches`, which keeps `iterate`, its states and all else."""
        return self._then(functools.partial(grain.MapDataset.map, transform=transform))

    def map_with_index(self, transform: Any) -> "Batches":
        """As `map`. The index is the step."""
        return self._then(functools.partial(grain.MapDataset.map_with_index, transform=transform))

    def random_map(self, transform: Any, *, seed: int | None = None) -> "Batches":
        """As `map`. The draws depend on the seed and the step."""
        return self._then(functools.partial(grain.MapDataset.random_map, transform=transform, seed=seed))

    def to_iter_dataset(self, read_options: Any = None, *, allow_nones: bool = False) -> grain.IterDataset:
        """As in Grain, but with no reader threads unless they are asked for."""
        return super().to_iter_dataset(read_options or NO_THREADS, allow_nones=allow_nones)

    def indices(self, step: int) -> list[list[int]]:
        """For each row of `self[step]`, the indices of its examples, in the order of their segments."""
        rows = self._steps.rows(step)
        return rows if self._steps.redraws else [[index % len(self._table) for index in row] for row in rows]

    def origins(self, step: int) -> list[list[Origin]]:
        """For each row of `self[step]`, where its examples came from, in the order of their segments."""
        table = self._table
        return [
            [origin_of(example, index % len(table)) for index in row for example in examples_in(table[index])]
            for row in self.indices(step)
        ]

    def total_weight(self, step: int) -> float:
        """The sum of a step's `loss_weights` over all ranks: the divisor that makes accumulation exact."""
        if isinstance(self._table, LazyChain):
            raise ValueError(
                "A lazy chain's weights are not known ahead. All-reduce batch['loss_weights'].sum(), or make "
                "a corpus with Corpus.from_examples."
            )
        return float(self._table.weight_sums(self._steps.examples(step)).sum())

    def straggler_ratio(self, ranks: int) -> float:
        """The slowest rank's cost over the mean cost, both summed over the steps of the first epoch. 1 is the best.

        `ranks` must divide the step. An incomplete last step is left out, unless it is the only one.
        """
        return self._steps.straggler_ratio(ranks)

    def sample(self, position: int) -> list[int]:
        """The indices of the examples at a position, for a trainer that deals samples itself. Past the end, none."""
        step, index = divmod(position, self.samples_per_step)
        return self._steps.samples(step, range(index, index + 1))[0].examples if step < len(self) else []

    def collate(self, rows: Sequence[Sequence[int]]) -> Batch:
        """The Batch whose rows hold the examples with these indices, before any `map`."""
        table, options = self._table, self.options
        geometry = Geometry(options.width, self._pad_id, options.align, options.share_prefixes)
        indices = list(itertools.chain.from_iterable(rows))
        if not isinstance(table, LazyChain):
            source_ids = None if table.source_ids is None else table.source_ids[indices]
            return lay_out(table.read(indices), list(map(len, rows)), geometry, table.fields, source_ids)
        elements = zip(indices, table.read(indices), strict=True)
        filled = [_taken_apart(itertools.islice(elements, len(row)), options) for row in rows]
        examples = list(itertools.chain.from_iterable(filled))
        return lay_out(examples, list(map(len, filled)), geometry, None if examples else table.fields)

    def for_rank(self, rank: int, world_size: int) -> "Batches":
        """The same run, as this rank of so many has it."""
        options, micro = self.options, self.options.micro_batch_size or 1
        if options.steps_per_epoch and world_size != options.world_size:
            least = dataclasses.replace(options, rank=rank, world_size=world_size, global_batch_size=world_size * micro)
            return Batches(self._examples, self._table, plan_steps(self._table, least), self._pad_id, self._maps)
        return self._with(options=dataclasses.replace(options, rank=rank, world_size=world_size), chosen_rows=None)

    def only_rows(self, rows: Iterable[int]) -> "Batches":
        """The same run, building only these rows of each batch."""
        own = self._steps.own_rows
        if not (chosen := tuple(own[row] for row in rows)):
            raise ValueError("only_rows needs at least one row.")
        return self._with(chosen_rows=chosen)

    def in_micro_batches(self, rows: int) -> "Batches":
        """A balanced run in which a step is one micro-batch of so many rows on every rank."""
        require_count("rows", rows)
        if self.options.packing != "balanced" or self.options.samples_per_rank % rows:
            raise ValueError(f"Only a balanced run whose steps have a multiple of {rows} rows a rank can be cut so.")
        return self._with(accumulation=self.options.samples_per_rank // int(rows))

    def in_saved_order(self, state: Mapping[str, Any]) -> "Batches":
        """The run with each step's rows in the order of the run that saved `state`, for those who resume by index.

        That differs only for a state of version 1, of a balanced run with more than 256 rows a step or of a lazy chain.
        """
        saved = upgraded(state)
        return self._with(fold_size=int(saved["fold_size"]), redraws=bool(saved["redraws"]))

    @property
    def _element_spec(self) -> Any:
        """What `grain.experimental.get_element_spec` asks a dataset for. A width that varies is `None`."""
        if self._mapped is not None:
            return grain.experimental.get_element_spec(self._mapped)
        rows = len(self._steps.own_rows)
        return spec_of(self.collate([[]]), (rows, self.options.width), self._table.has_media)

    @functools.cached_property
    def _media_digests(self) -> list[str]:
        return media_digests(self._table)

    def _with(self, **changes: Any) -> "Batches":
        steps = dataclasses.replace(self._steps, **changes)
        return Batches(self._examples, self._table, steps, self._pad_id, self._maps)

    def _then(self, last: Callable[[grain.MapDataset], grain.MapDataset]) -> "Batches":
        return Batches(self._examples, self._table, self._steps, self._pad_id, (*self._maps, last))


class BatchIterator(grain.DatasetIterator):
    """Hands out batches in order. Its state counts those handed out, not those that workers hold ready.

    Attributes:
        step: The number of the batch that comes next.
    """

    step: int
    _run: Batches

    def __init__(self, run: Batches, workers: int) -> None:
        super().__init__()
        require_count("workers", workers, 0)
        self._workers, self._open = int(workers), True
        self._ahead: Prefetched | None = None
        self._seek(run, 0)

    def __next__(self) -> Batch:
        if not self._open:
            raise ValueError("This iterator is closed. Call batches.iterate(state) for another.")
        batch = None
        while batch is None:  # as in Grain, a map drops a step by giving `None`
            try:
                if self.step >= len(self._run):
                    raise StopIteration
                self.start_prefetch()
                batch = self._ahead.take() if self._ahead else self._run[self.step]
            except BaseException:
                self._stop()  # a failed step is tried again by the next call, never passed over
                raise
            self.step += 1
            self._position = self._run._steps.position(self.step)
        return batch

    def get_state(self) -> dict[str, Any]:
        """A small JSON value, the same on every rank."""
        return self._run.state_at(self._position)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes to a saved position. Raises `ValueError` if it was saved for other data or settings."""
        if self._run._maps and isinstance(state, Mapping) and state.keys() == {"next_index"}:
            # Grain's own state, which earlier releases saved after a `map`.
            state = self._run.state_at(self._run._steps.position(state["next_index"]))
        run = self._run.in_saved_order(state)
        require_same_run(state, run.state_at(state["position"]))
        self._seek(run, int(state["position"]))

    def start_prefetch(self) -> None:
        if self._open and self._workers and self._ahead is None and self.step < len(self._run):
            self._ahead = Prefetched(self._run.__getitem__, range(self.step, len(self._run)), self._workers)

    def close(self) -> None:
        self._open = False
        self._stop()
        super().close()

    def _seek(self, run: Batches, position: int) -> None:
        """A position falls inside a step when a run that ended on an incomplete step is made longer.

        That step is then served again, and the samples that were already trained on are left out.
        """
        self._stop()
        steps = run._steps
        is_over = steps.end is not None and position >= steps.end
        self.step, self._position = len(run) if is_over else position // steps.size, position
        self._run = run._with(start=position if steps.accumulation == 1 else 0)

    def _stop(self) -> None:
        if self._ahead is not None:
            self._ahead.close()
        self._ahead = None


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """The shape and type of an array, which Grain and `jax.jit(...).lower` take in its place."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]


def spec_of(batch: Batch, shape: tuple[int | None, ...], has_media: bool) -> dict[str, ArraySpec]:
    """That of elements with this batch's keys, and with `shape` in the place of its rows and its width."""
    if has_media:
        raise ValueError(
            "The arrays of images, audio and video differ from batch to batch, so there is no element spec. Give them "
            "fixed shapes with turnpack.layout.pad_media, and compile for a first batch."
        )
    return {name: ArraySpec((*shape, *array.shape[2:]), array.dtype) for name, array in batch.items()}


def _taken_apart(elements: Iterable[tuple[int, Examples]], options: BatchOptions) -> list[Example | ExampleArrays]:
    """The examples of one row of a lazy chain. Nothing has checked them ahead, as a plan does."""
    examples: list[Example | ExampleArrays] = []
    for index, element in elements:
        for example in element:
            if not 0 < len(example) <= options.seq_len:
                raise misfit(index, len(example), options.seq_len).at(example.origin)
        examples += element
    if len(examples) > (options.max_segments or len(examples)):
        text = explain(
            "A row of {} examples exceeds {max_segments}. Raise it, or use pack.",
            len(examples),
            max_segments=options.max_segments,
        )
        raise DataError(text, reason="too long", origin=examples[0].origin)
    if options.packing == "none" and len(examples) > 1:
        size = slots_together(examples, options.align, options.share_prefixes)
        if size > options.seq_len:
            raise DataError(
                explain(
                    "This row gives {} examples, which share a row of the batch and take {} slots, more than "
                    "{seq_len}. Use pack(), {packing} or Corpus.from_examples.",
                    len(examples),
                    size,
                    seq_len=options.seq_len,
                    packing="in_batch",
                ),
                reason="too long",
                origin=examples[0].origin,
            )
    return examples
