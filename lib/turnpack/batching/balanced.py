"""Packs that mix long examples with short ones, are drawn anew each epoch, and make steps of even cost.

Lengths are rounded up a little, and the rounded ones are packed once. Best fit would put like lengths together, so they
are spread over a given number of rows instead. An epoch then shuffles the examples of each rounded length among their
seats, which gives them new neighbours in a pack and needs no new plan.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from turnpack.batching.bin_packing import Packs, Units, best_fit, longest_first, offsets_of, ramps
from turnpack.batching.draws import permuted
from turnpack.options import BatchOptions
from turnpack.values import Ints

_SPARE_ROWS = 0.004  # the share of rows, beyond those of best fit, that rounding and mixing may take
_GOLDEN = 0x9E3779B9  # multiples of this, in 32 bits, are spread evenly however many of them are taken

_NEAR_ENOUGH = 0.004  # the search for the fewest rows stops within this share of them
_PATIENCE = 8  # swapping is given up unless so many rounds halve the excess

_DRAWN_TOGETHER = 3000  # units, or up to twice as many. Drawing fewer takes nearly as long.
_BLOCKS_KEPT = 512  # of those, so that an epoch of some two million examples is drawn once in any order of access


class Memo:
    """The latest results of a pure function. It forgets them all when it is full, and when it is pickled."""

    def __init__(self, size: int) -> None:
        self._size, self._results = size, dict[tuple[Any, ...], Any]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self._size,)

    def of(self, arguments: tuple[Any, ...], function: Callable[..., Any]) -> Any:
        if (result := self._results.get(arguments)) is None:
            if len(self._results) >= self._size:
                self._results = {}
            result = self._results[arguments] = function(*arguments)
        return result


@dataclass(frozen=True, eq=False)
class BalancedSamples:
    """The packs of one phase. A seat is a place in a pack, and the seats are numbered from the longest to the shortest.

    Attributes:
        units: What the packs are made of.
        seated: The unit on each seat, before an epoch shuffles them.
        classes: The first seat of each run of equal rounded size, and last the number of seats.
        seats: The seats of each pack.
        by_cost: The packs, from the cheapest to the dearest.
        step_size: Packs in an optimizer step.
        seed: Of the shuffle, if there is one.
    """

    units: Units
    seated: Ints
    classes: Ints
    seats: Packs
    by_cost: Ints
    step_size: int
    seed: str | None

    @property
    def count(self) -> int:
        return len(self.by_cost)

    def chosen(self, epoch: int, index: int, position: int) -> list[int]:
        """The units of a sample of the phase, which has this global sample index. Its neighbours are drawn with it."""
        epoch, offset = (0, 0) if self.seed is None else (epoch, (position - index) % self.step_size)
        first = index - (index + offset) % self._block_size
        block = range(max(first, 0), min(first + self._block_size, self.count))
        packs = self._blocks.of((epoch, block, offset), self._drawn)
        return packs[index - block.start].tolist()

    @functools.cached_property
    def _block_size(self) -> int:
        """A power of two, as the size of a step usually is."""
        return 1 << (_DRAWN_TOGETHER * self.count // len(self.units)).bit_length()

    @functools.cached_property
    def _blocks(self) -> Memo:
        return Memo(_BLOCKS_KEPT)

    def _drawn(self, epoch: int, indices: range, offset: int) -> Packs:
        ranks = self._ranks(np.arange(indices.start, indices.stop), offset, f"packs {self.seed} {epoch}")
        seats = self.seats.take(self.by_cost[ranks])
        number = np.searchsorted(self.classes, seats.members, "right") - 1
        first, size = self.classes[number], self.classes[number + 1] - self.classes[number]
        moved = first + permuted(seats.members - first, size, number, f"seats {self.seed} {epoch}")
        return Packs(self.seated[moved], seats.offsets)

    def _ranks(self, indices: Ints, offset: int, salt: str) -> Ints:
        """The rank by cost of the pack at each index, where index 0 falls on the slot `offset` of a step.

        Each slot of a step draws from its own stratum of cost, so every step has the same blend of dear and cheap
        packs, even one that holds the ends of two epochs.
        """
        slots = np.arange(self.step_size)
        sizes = -((((slots - offset) % self.step_size) - self.count) // self.step_size)
        order = np.argsort((slots + 1) * _GOLDEN % 2**32, kind="stable")
        starts = np.empty_like(sizes)
        starts[order] = np.cumsum(sizes[order]) - sizes[order]
        slot = (indices + offset) % self.step_size
        return starts[slot] + permuted(indices // self.step_size, sizes[slot], slot, salt)


def plan_balanced(units: Units, options: BatchOptions, seed: str | None) -> BalancedSamples:
    (sizes, most), room = units.sizes(options), options.seq_len // options.align
    seated = longest_first(sizes, room)
    exact = sizes[seated].astype(np.int64)
    tightest = len(best_fit(exact, room, most))
    allowed = tightest + round(tightest * _SPARE_ROWS)
    grid = _coarsest_grid(exact, (allowed * room - int(exact.sum())) // 2)
    while len(seats := best_fit(rounded := _rounded(exact, grid), room, most)) > allowed:
        grid //= 2
    seats = mixed_packs(rounded, room, most, allowed) or seats
    costs = np.add.reduceat(units.costs(seated, options.dense_cost)[seats.members], seats.offsets[:-1])
    by_cost = np.argsort(costs, kind="stable")
    return BalancedSamples(units, seated, _runs(rounded), seats, by_cost, options.global_batch_size, seed)


def _runs(values: Ints) -> Ints:
    """Where each run of equal values begins, and last the number of values."""
    return np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1, [len(values)]])


def _rounded(sizes: Ints, grid: int) -> Ints:
    """Each of these falling sizes, raised to the largest one that lies in the same cell of the grid."""
    runs = _runs((sizes - 1) // grid)
    return np.repeat(sizes[runs[:-1]], np.diff(runs))


def _coarsest_grid(sizes: Ints, spare: int) -> int:
    """The largest power of two under which rounding adds no more than `spare` to the sum of the sizes."""
    runs, grid = _runs(sizes), 1
    distinct, counts = sizes[runs[:-1]], np.diff(runs)
    while grid < distinct[0] and (_rounded(distinct, 2 * grid) - distinct) @ counts <= spare:
        grid *= 2
    return grid


def mixed_packs(sizes: Ints, room: int, most: int, allowed: int) -> Packs | None:
    """Packs falling `sizes` into about as few rows as hold them. Gives `None` if that is more than `allowed`."""
    too_few = max(-(-int(sizes.sum()) // room), -(-len(sizes) // most)) - 1
    best = spread_over(allowed, sizes, room, most)
    while best and len(best) - too_few > 1 + len(best) * _NEAR_ENOUGH:
        rows = (too_few + len(best)) // 2
        if fewer := spread_over(rows, sizes, room, most):
            best = fewer
        else:
            too_few = rows
    return best


def spread_over(rows: int, sizes: Ints, room: int, most: int) -> Packs | None:
    """Packs falling `sizes` into so many rows of about equal loads, or gives `None` if it finds no way."""
    return _levelled(_spread(sizes, most, rows), sizes, room)


def _spread(sizes: Ints, most: int, rows: int) -> Packs:
    """Puts each of these falling sizes into the emptiest of `rows` rows that holds fewer than `most`.

    Many are placed at once: the next sizes go to the emptiest rows in turn, for as long as no row that has just been
    given one is still emptier than the next row.
    """
    rows = min(rows, len(sizes))
    keys = np.arange(rows)  # `load * rows + row` for each row that may take more, in rising order
    owners, held, done = np.empty(len(sizes), np.min_scalar_type(rows)), np.zeros(rows, np.int64), 0
    while done < len(sizes):
        reach = min(int(keys.searchsorted(keys[0] + sizes[done] * rows)), len(sizes) - done)
        raised = keys[:reach] + sizes[done : done + reach] * rows
        taken = 1 + int(np.count_nonzero(keys[1:reach] < np.minimum.accumulate(raised[:-1])))
        raised, chosen = raised[:taken], keys[:taken] % rows
        owners[done : done + taken] = chosen
        held[chosen] += 1
        done += taken
        still_open = raised[held[chosen] < most]
        keys = keys[taken - len(still_open) :]
        keys[: len(still_open)] = still_open
        keys[: len(still_open) + keys[len(still_open) :].searchsorted(raised.max())].sort()
    return Packs(np.argsort(owners, kind="stable"), offsets_of(held))


def _levelled(packs: Packs, sizes: Ints, room: int) -> Packs | None:
    """Swaps examples between overfull rows and the emptiest ones until all fit. Gives `None` if they do not."""
    members, loads = packs.members.copy(), np.add.reduceat(sizes[packs.members], packs.offsets[:-1])
    excess: list[int] = []
    while (over := np.flatnonzero(loads > room)).size:
        excess.append(int((loads[over] - room).sum()))
        if len(over) == len(loads) or (len(excess) > _PATIENCE and 2 * excess[-1] > excess[-1 - _PATIENCE]):
            return None
        pairs = min(len(over), len(loads) - len(over))
        full = over[np.argsort(-loads[over], kind="stable")[:pairs]]
        # Each round pairs the rows anew, and from among more of the emptiest.
        emptiest = np.argsort(loads, kind="stable")[: min(pairs * len(excess), len(loads) - len(over))]
        empty = np.roll(emptiest[::-1], len(excess) - 1)[:pairs][::-1]
        given, taken = _best_swaps(Packs(members, packs.offsets), sizes, full, empty, loads[full] - loads[empty])
        moved = sizes[members[given]] - sizes[members[taken]]
        helps = (moved > 0) & (moved < loads[full] - loads[empty])
        given, taken = given[helps], taken[helps]
        members[given], members[taken] = members[taken], members[given]
        loads[full] -= moved * helps
        loads[empty] += moved * helps
    return Packs(members, packs.offsets)


def _best_swaps(packs: Packs, sizes: Ints, full: Ints, empty: Ints, gaps: Ints) -> tuple[Ints, Ints]:
    """For each pair of rows, the places in `members` of the two whose swap comes nearest to closing its gap."""

    def held(rows: Ints) -> tuple[Ints, Ints, Ints]:
        counts = packs.counts(rows)
        places = np.repeat(packs.offsets[rows], counts) + ramps(counts)
        pair = np.repeat(np.arange(len(rows)), counts)
        return places, pair, (pair << 34) + sizes[packs.members[places]]  # sorts by pair, and then by size

    (given, pair, wanted), (taken, _, offered) = held(full), held(empty)
    wanted -= gaps[pair] // 2
    order = np.argsort(offered, kind="stable")
    taken, offered = taken[order], offered[order]
    above = offered.searchsorted(wanted).clip(max=len(offered) - 1)
    below = (above - 1).clip(min=0)
    nearest = np.where(abs(offered[below] - wanted) <= abs(offered[above] - wanted), below, above)
    misses, firsts = abs(offered[nearest] - wanted), pair.searchsorted(np.arange(len(full)))
    ties = np.flatnonzero(misses == np.minimum.reduceat(misses, firsts)[pair])
    best = ties[ties.searchsorted(firsts)]
    return given[best], taken[nearest[best]]
