"""Batches as each of Bridge's two kinds of loader takes them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turnpack import Batch, Batches
from turnpack.batching.dataset import loader_of
from turnpack_adapters.megatron._batch import to_megatron
from turnpack_adapters.megatron._bridge_run import require_packed_reader

_log = logging.getLogger("turnpack")


@dataclass(frozen=True)
class Layout:
    """The arguments of `to_megatron` that all batches of a split share."""

    packed: bool
    align: int
    max_segments: int | None

    def inputs(self, batch: Batch) -> dict[str, Any]:
        if self.packed:
            require_packed_reader()
        return to_megatron(batch, packed=self.packed, align=self.align, max_segments=self.max_segments)


class Stream(Iterator[dict[str, Any]]):
    """This rank's micro-batches from sample `start` on, with the methods by which Bridge saves and restores them."""

    is_save_state_rank_independent = True

    def __init__(self, batches: Batches, layout: Layout, workers: int, start: int) -> None:
        self._iterator, self._layout = batches.iterate(workers=workers), layout
        self._iterator.set_state(self._iterator.get_state() | {"position": start})
        self._unconfirmed, self._balanced = start, loader_of(batches).schedule.packing == "balanced"

    def __next__(self) -> dict[str, Any]:
        if self._unconfirmed:
            _log.warning(
                "The checkpoint has no loader state, so the data goes on from Bridge's count of %d samples. Nothing "
                "confirms that the data, seed and align are those of the earlier run.",
                self._unconfirmed,
            )
            self._unconfirmed = 0
        return self._layout.inputs(next(self._iterator))

    def save_state(self) -> dict[str, Any]:
        return self._iterator.get_state()

    def restore_state(self, state: Mapping[str, Any]) -> None:
        # Unless steps are balanced, that size follows the number of ranks here, and has no bearing on the order.
        size = {} if self._balanced else {"global_batch_size": self.save_state()["global_batch_size"]}
        self._iterator.set_state({**state, **size})
        self._unconfirmed = 0


@dataclass(frozen=True)
class Samples:
    """The samples of all ranks in their order, for Bridge's own sampler to deal."""

    batches: Batches
    layout: Layout
    count: int
    in_one_row: bool

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, place: int) -> list[int]:
        loader = loader_of(self.batches)
        step, slot = divmod(range(self.count)[place], loader.step_size)
        return loader.samples(step, range(slot, slot + 1))[0]

    def collate_fn(self, samples: Sequence[list[int]]) -> dict[str, Any]:
        rows = [[index for sample in samples for index in sample]] if self.in_one_row else samples
        return self.layout.inputs(loader_of(self.batches).batch(rows))
