"""Which examples share a row, from their lengths alone.

What must stay in one row is a unit: an example, a preference group, or examples that share a prefix.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from turnpack.batching.prefixes import slots, tree_size
from turnpack.batching.table import Table
from turnpack.errors import DataError, explain, require_count
from turnpack.options import BatchOptions, require_geometry
from turnpack.values import Floats, Ints


@dataclass(frozen=True, eq=False)
class Packs(Sequence[Ints]):
    """For each pack, the indices of its examples: pack `p` is `members[offsets[p]:offsets[p + 1]]`."""

    members: Ints
    offsets: Ints

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[p] for p in range(len(self))[index]]
        pack = range(len(self))[index]
        return self.members[self.offsets[pack] : self.offsets[pack + 1]]

    def counts(self, packs: Ints) -> Ints:
        return self.offsets[packs + 1] - self.offsets[packs]

    def take(self, packs: Ints) -> "Packs":
        counts = self.counts(packs)
        return Packs(self.members[np.repeat(self.offsets[packs], counts) + ramps(counts)], offsets_of(counts))


def alignment(*, context_parallel: int = 1, tensor_parallel: int = 1, sequence_parallel: bool = False) -> int:
    """The least `align` that lets these parallel sizes split every example. Any multiple serves too.

    Context parallelism cuts a sequence into two chunks a rank; sequence parallelism then cuts each rank's
    share over the tensor-parallel ranks.

    >>> alignment(context_parallel=2, tensor_parallel=4, sequence_parallel=True)
    8
    """
    require_count("context_parallel", context_parallel)
    require_count("tensor_parallel", tensor_parallel)
    context_parallel, tensor_parallel = int(context_parallel), int(tensor_parallel)
    chunks = 2 * context_parallel if context_parallel > 1 else 1
    return math.lcm(chunks, context_parallel * tensor_parallel if sequence_parallel else 1)


def plan_packs(
    lengths: ArrayLike,
    seq_len: int,
    *,
    align: int = 1,
    max_segments: int | None = None,
    identities: ArrayLike | None = None,
) -> Sequence[Ints]:
    """Packs examples into rows of `seq_len` slots by best-fit decreasing, and gives each row's indices.

    Args:
        lengths: Tokens in each example.
        seq_len: Slots in a row.
        align: Each example takes a multiple of this many slots.
        max_segments: The most examples in one row.
        identities: A number for each example. Examples with the same one are copies, and never share a row.

    >>> [pack.tolist() for pack in plan_packs([6, 6, 3, 2, 5], 8)]
    [[0, 3], [1], [4, 2]]
    """
    require_geometry(seq_len, align, max_segments)
    seq_len, align, max_segments = int(seq_len), int(align), int(max_segments or 0)
    sizes = np.asarray(lengths)
    if sizes.ndim != 1 or (sizes.size and sizes.dtype.kind not in "iu"):
        raise ValueError(f"lengths must be a flat list of whole numbers, not {sizes.dtype} {sizes.shape}.")
    if not sizes.size:
        return Packs(np.zeros(0, np.int64), np.zeros(1, np.int64))
    if sizes.min() < 1 or sizes.max() > seq_len:
        bad = int(np.argmax((sizes < 1) | (sizes > seq_len)))
        raise misfit(bad, int(sizes[bad]), seq_len)

    room = seq_len // align
    sizes = sizes.astype(np.intp) if align == 1 else (sizes.astype(np.intp) + align - 1) // align
    if identities is None:
        return best_fit(sizes, room, max_segments or room)
    layers = _layers(np.asarray(identities))
    plans = [best_fit(sizes[layer], room, max_segments or room) for layer in layers]
    members = [layer[plan.members] for layer, plan in zip(layers, plans, strict=True)]
    return Packs(np.concatenate(members), offsets_of(np.concatenate([np.diff(plan.offsets) for plan in plans])))


def misfit(index: int, length: int, seq_len: int) -> DataError:
    """The error for an example that no row can hold."""
    if length < 1:
        return DataError(f"Example {index} has {length} tokens. Leave it out.", reason="empty example")
    return DataError(
        explain(
            "Example {} has {} tokens, more than {seq_len}. Raise {seq_len:name}, or cut the examples with "
            "{prepare.max_len} or Truncate({}).",
            index,
            length,
            seq_len,
            seq_len=seq_len,
            max_len=seq_len,
        ),
        reason="too long",
    )


def _layers(identities: Ints) -> list[Ints]:
    """Deals the examples into as few even groups as keep all copies apart."""
    depth = np.unique(identities, return_counts=True)[1].max()
    together = np.argsort(identities, kind="stable")
    return [together[layer::depth] for layer in range(depth)]


def longest_first(sizes: Ints, room: int) -> Ints:
    # A stable sort of 16-bit keys is a radix sort.
    return np.argsort((room - sizes).astype(np.min_scalar_type(room)), kind="stable")


def best_fit(sizes: Ints, room: int, most: int) -> Packs:
    """Best-fit decreasing, into rows of `room` that hold at `most` so many."""
    order = longest_first(sizes, room)
    first, packs, held, each = np.array(_moves(np.bincount(sizes), room, most)).T
    pack = np.repeat(first, packs) + ramps(packs)
    held, each = np.repeat(held, packs), np.repeat(each, packs)
    offsets = offsets_of(np.bincount(pack, each).astype(np.int64))
    members = np.empty_like(order)
    members[np.repeat(offsets[pack] + held, each) + ramps(each)] = order
    return Packs(members, offsets)


def _moves(histogram: Ints, room: int, most: int) -> list[tuple[int, int, int, int]]:
    """Best-fit decreasing on runs of alike packs, so that the work follows the number of distinct sizes.

    A move `(first, packs, held, each)` gives the next `each` examples to each of `packs` packs, which are
    numbered from `first` and hold `held` examples so far.
    """
    moves = []
    runs: list[tuple[int, int, int, int]] = []  # (free slots, -first, packs, held), tightest first
    opened = 0
    for size in np.flatnonzero(histogram)[::-1].tolist():
        left = int(histogram[size])
        while left:
            tightest = bisect.bisect_left(runs, (size,))
            fresh = tightest == len(runs)
            free, key, packs, held = (room, -opened, left, 0) if fresh else runs.pop(tightest)
            each = min(free // size, most - held, left)
            taken = min(packs, left // each)
            moves.append((-key, taken, held, each))
            left -= taken * each
            if fresh:
                opened += taken
            elif taken < packs:
                bisect.insort(runs, (free, key - taken, packs - taken, held))
            if free > each * size and held + each < most:
                bisect.insort(runs, (free - each * size, key, taken, held + each))
    return moves


def ramps(counts: Ints) -> Ints:
    """`0..c` for each count `c`, end to end."""
    offsets = offsets_of(counts)
    return np.arange(offsets[-1]) - offsets[:-1].repeat(counts)


def offsets_of(counts: Ints) -> Ints:
    """Where each of these stretches begins if they lie end to end, and last their sum."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, out=offsets[1:])
    return offsets


@dataclass(frozen=True, eq=False)
class Units:
    """The things that are packed, out of the examples of one phase.

    Attributes:
        slots: The slots that each unit takes, which is a multiple of `align`.
        examples: The examples of each unit. By default unit `i` is example `first + i` alone.
        attention: For each unit, twice its number of pairs of a query and a key. By default that is `slots` squared.
        identities: For each unit of a mixture, a number that only its copies share.
        first: The first example of the phase.
    """

    slots: Ints
    examples: Packs | None = None
    attention: Floats | None = None
    identities: Ints | None = None
    first: int = 0

    def __len__(self) -> int:
        return len(self.slots)

    def members(self, units: list[int]) -> list[int]:
        """The examples of these units, one unit after another."""
        if self.examples is None:
            return [self.first + unit for unit in units] if self.first else units.copy()
        return [index for unit in units for index in self.examples[unit].tolist()]

    def examples_of(self, units: Ints) -> Packs:
        """The same in arrays, with a pack for each unit."""
        if self.examples is None:
            return Packs(self.first + units, np.arange(len(units) + 1))
        return self.examples.take(units)

    def costs(self, units: Ints, dense_cost: float) -> Floats:
        """The time that each of these takes to train on: `dense_cost * n + n**2` for an example of `n` tokens."""
        size = self.slots[units].astype(np.float64)
        return dense_cost * size + (size * size if self.attention is None else self.attention[units])

    def sizes(self, options: BatchOptions) -> tuple[Ints, int]:
        """Each unit's size in steps of `align`, and the most units in a row, such that a row keeps both limits.

        Where units differ in their number of examples, each is made as large as its share of `max_segments`.
        """
        align, room, max_segments = options.align, options.seq_len // options.align, options.max_segments
        sizes = self.slots if align == 1 else self.slots // align
        if max_segments is None or self.examples is None:
            return sizes, max_segments or room
        counts = np.diff(self.examples.offsets)
        if counts.min() == counts.max():
            return sizes, max_segments // int(counts[0])
        return np.maximum(sizes, -(-counts * room // max_segments)), room


def units_of(table: Table, start: int, stop: int, options: BatchOptions) -> Units:
    """The examples `start:stop` as units, or their groups. Raises `DataError` if no row can hold one of them."""
    lengths, seq_len, align = table.lengths[start:stop], options.seq_len, options.align
    if (unfit := (lengths < 1) | (lengths > seq_len)).any():
        index = start + int(unfit.argmax())
        raise misfit(index, int(table.lengths[index]), seq_len).at(table[index].origin)
    sizes = lengths if align == 1 else slots(lengths.astype(np.int64), align)
    identities = None if table.identities is None else table.identities[start:stop]
    if table.group_places is None:
        return Units(sizes, identities=identities, first=start)

    firsts = np.flatnonzero(table.group_places[start:stop] == 0)
    groups = Packs(np.arange(start, stop), np.append(firsts, stop - start))
    together = np.add.reduceat(sizes, firsts, dtype=np.int64)
    attention = np.add.reduceat(np.square(sizes, dtype=np.float64), firsts)
    for group in np.flatnonzero(together > seq_len).tolist():
        members = groups[group].tolist()
        tree = tree_size(table.read(members), align)
        if tree.slots > seq_len or not options.share_prefixes:
            size = tree.slots if options.share_prefixes else int(together[group])
            raise _long_group(members[0], size, tree.slots, options).at(table[members[0]].origin)
        together[group], attention[group] = tree
    if (largest := int(np.diff(groups.offsets).max())) > (options.max_segments or largest):
        raise ValueError(
            f"A group of {largest} examples stays in one row. "
            + explain("Raise {max_segments}.", max_segments=options.max_segments)
        )
    return Units(together, groups, attention, None if identities is None else identities[firsts])


def _long_group(first: int, size: int, shared_size: int, options: BatchOptions) -> DataError:
    text = explain(
        "The group of example {} takes {} slots with {align}, more than {seq_len}, and a group stays in one row. "
        "Raise {seq_len:name}, or prepare with a lower {max_len}.",
        first,
        size,
        align=options.align,
        seq_len=options.seq_len,
    )
    if shared_size <= options.seq_len:
        text = explain("{} With {share_prefixes} it fits, in {} slots.", text, shared_size, share_prefixes=True)
    return DataError(text, reason="too long")
