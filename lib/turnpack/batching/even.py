"""All examples as a given number of steps, in which every step and every rank has about the same work.

The examples are divided among the steps, those of a step among the ranks, and only then is each rank's share packed.
"""

import bisect
import dataclasses
import heapq
import itertools

import numpy as np

from turnpack.batching.balanced import spread_over
from turnpack.batching.bin_packing import Packs, Units, best_fit, longest_first, offsets_of
from turnpack.batching.bundles import Links
from turnpack.batching.draws import drawn_order
from turnpack.batching.table import Table
from turnpack.errors import explain
from turnpack.options import BatchOptions
from turnpack.values import Floats, Ints

_PRECISION = 2**20  # of the search for the lowest limit on a part's cost


def even_rows(table: Table, units: Units, steps: int, options: BatchOptions) -> tuple[Units, Packs]:
    """New units, and those of each row: step after step, rank after rank, with as many rows for each."""
    count, ranks = len(units), options.world_size
    if count < steps:
        raise ValueError(
            explain("{steps_per_epoch} is more than the {} examples or groups. Lower it.", count, steps_per_epoch=steps)
        )
    units = dataclasses.replace(units, identities=None)
    if options.share_prefixes and options.is_packed:
        links = Links.of(table, units, options.align)
    else:
        links = Links(units, np.arange(count), np.arange(count), np.ones(count, np.int64), np.zeros(count, np.int64))

    step_of = _divided(links, steps, min(ranks, count // steps), options)
    if options.shuffle:
        step_of = drawn_order(steps, f"steps {options.seed}")[step_of]
    links, step_of = _by_part(links, step_of)
    shares = step_of * ranks
    for start, stop in itertools.pairwise(offsets_of(np.bincount(step_of)).tolist()):
        own = links.take(np.arange(start, stop), step_of[start:stop])
        shares[start:stop] += _divided(own, ranks, int(len(own) >= ranks), options)
    bundles, shares = _bundled(links, shares, options)
    return bundles, _packed(bundles, np.bincount(shares, minlength=steps * ranks), options)


def _divided(links: Links, parts: int, least: int, options: BatchOptions) -> Ints:
    """A part for each link, such that each has at `least` so many and the dearest part is as cheap as is found.

    Dealing whole trees repeats no prefix, and dealing single links is the most even. Cutting the chain into stretches
    repeats at most one prefix a part, which suits a few large trees.
    """
    costs = links.units.costs(links.members, options.dense_cost)
    singly = _dealt(costs, parts, least)
    if not links.shared.any():
        return singly
    own = costs - links.shared * (options.dense_cost + links.shared.astype(np.float64))
    trees = np.cumsum(links.shared == 0) - 1
    whole = _dealt(np.add.reduceat(own, np.flatnonzero(links.shared == 0)), parts, 0)[trees]
    ways = whole, _stretches(costs, own, parts, least), singly

    def dearest(way: Ints) -> float:
        bundles, owners = _bundled(links, way, options)
        return np.bincount(owners, bundles.costs(np.arange(len(bundles)), options.dense_cost)).max()

    return min((way for way in ways if np.bincount(way, minlength=parts).min() >= least), key=dearest)


def _dealt(costs: Floats, parts: int, least: int) -> Ints:
    """Gives each cost, the highest first, to the cheapest part. The last go to parts that have fewer than `least`."""
    owners, lacking = np.empty(len(costs), np.int64), parts * least
    loads = [(0.0, 0, part) for part in range(parts)]
    for done, index in enumerate(np.argsort(-costs, kind="stable").tolist()):
        load, held, part = heapq.heappop(loads)
        while held >= least and lacking == len(costs) - done:
            load, held, part = heapq.heappop(loads)
        owners[index] = part
        lacking -= held < least
        heapq.heappush(loads, (load + costs.item(index), held + 1, part))
    return owners


def _stretches(costs: Floats, own: Floats, parts: int, least: int) -> Ints:
    """Cuts a chain into parts. A link has its whole cost at the start of a part, and else only its `own`."""
    sums = np.cumsum(own)

    def stops(limit: float) -> list[int]:
        found = [0]
        for left in reversed(range(parts)):
            start = min(found[-1], len(costs) - 1)
            reach = int(sums.searchsorted(sums[start] - costs[start] + limit, "right"))
            found.append(min(max(reach, found[-1] + least), len(costs) - left * least))
        return found

    step = 2 * costs.sum() / _PRECISION
    lowest = bisect.bisect_left(range(_PRECISION), len(costs), key=lambda number: stops(number * step)[-1])
    return np.repeat(np.arange(parts), np.diff(stops(lowest * step)))


def _by_part(links: Links, parts: Ints) -> tuple[Links, Ints]:
    order = np.argsort(parts, kind="stable")
    return links.take(order, parts[order]), parts[order]


def _bundled(links: Links, parts: Ints, options: BatchOptions) -> tuple[Units, Ints]:
    """The bundles of one part after another, and the part of each."""
    links, parts = _by_part(links, parts)
    firsts = links.cuts(options.seq_len, options.max_segments)
    return links.bundled(firsts), parts[firsts]


def _packed(units: Units, counts: Ints, options: BatchOptions) -> Packs:
    """Packs each run of `counts` units into the same number of rows, which is the lowest that holds every run."""
    (sizes, most), room = units.sizes(options), options.seq_len // options.align
    most, multiple = most if options.is_packed else 1, options.micro_batch_size or 1
    runs = np.split(np.arange(len(units)), np.cumsum(counts)[:-1])
    runs = [run[longest_first(sizes[run], room)] for run in runs]
    tightest = [best_fit(sizes[run], room, most) if len(run) else None for run in runs]
    rows = -(-max(len(packs or ()) for packs in tightest) // multiple) * multiple
    members, held = [], np.zeros((len(runs), rows), np.int64)
    for run, packs, own in zip(runs, tightest, held, strict=True):
        if packs:
            packs = spread_over(rows, sizes[run], room, most) or packs
            members.append(run[packs.members])
            own[: len(packs)] = np.diff(packs.offsets)
    return Packs(np.concatenate(members), offsets_of(held.ravel()))
