"""Joins units that share a prefix into bundles, which are then packed like any other unit."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from turnpack.batching.bin_packing import Packs, Units, offsets_of, ramps
from turnpack.batching.draws import uniform
from turnpack.batching.prefixes import overlap, shared_slots, stem_of, tree_size
from turnpack.batching.table import Table
from turnpack.options import BatchOptions
from turnpack.progress import progress
from turnpack.values import Example, ExampleArrays, Ints

_READ_AT_ONCE = 256  # units

ReadContexts: TypeAlias = Callable[[Ints], Iterator[Ints]]
"""A function that takes the numbers of some contexts, and yields their tokens."""

_WINDOW = 8  # tokens that are kept of each context
_ENDED = -1


def bundlings(table: Table, units: Units, options: BatchOptions) -> Iterator[Units]:
    """Yields a few ways to bundle the units, and last the units as they are. The one that packs best is to be used.

    Bundles as long as a row repeat the fewest prefixes, but shorter ones fill the rows better.
    """
    links = Links.of(table, units, options.align)
    if links.shared.any() or (links.units.slots != units.slots).any():
        for parts in 1, 2, 4:
            yield links.bundled(links.cuts(options.seq_len // parts, options.max_segments))
    yield units


@dataclass(frozen=True, eq=False)
class Links:
    """The distinct units as a chain in depth-first order, in which any stretch can be a bundle.

    A mixture's copies must not meet in a row. So only units that have the same number of copies are bundled, and the
    bundle is then copied as a whole.

    Attributes:
        by_identity: All units, with the copies of each next to one another.
        places: For each link, where its first copy is in `by_identity`.
        copies: For each link, its number of copies.
        shared: For each link, the slots that it saves if it is in a bundle with the link before.
    """

    units: Units
    by_identity: Ints
    places: Ints
    copies: Ints
    shared: Ints

    @classmethod
    def of(cls, table: Table, units: Units, align: int) -> "Links":
        units = _with_shared_prompts(table, units, align)
        identities = np.arange(len(units)) if units.identities is None else units.identities
        by_identity = np.argsort(identities, kind="stable")
        _, places, copies = np.unique(identities[by_identity], return_index=True, return_counts=True)
        order, overlaps = sort_contexts(
            lambda some: map(stem_of, _read(table, units, by_identity[places[some]])), copies
        )
        return cls(units, by_identity, places[order], copies[order], shared_slots(overlaps, align))

    def __len__(self) -> int:
        return len(self.places)

    @functools.cached_property
    def members(self) -> Ints:
        """The unit of each link."""
        return self.by_identity[self.places]

    def take(self, links: Ints, parts: Ints) -> "Links":
        """These links, which rise within each run of equal `parts`. Nothing is shared between two such runs."""
        shared = np.zeros(len(links), np.int64)
        if self.shared.any() and len(follows := np.flatnonzero(parts[1:] == parts[:-1]) + 1):
            between = np.stack([links[follows - 1], links[follows]], 1).ravel() + 1
            shared[follows] = np.minimum.reduceat(np.append(self.shared, 0), between)[::2]
        return replace(self, places=self.places[links], copies=self.copies[links], shared=shared)

    def cuts(self, room: int, max_segments: int | None) -> Ints:
        """The first link of each bundle. A bundle ends with its tree, or when it has no room for the next link."""
        links = np.arange(len(self))
        sizes = self.units.slots[self.members]
        own = np.cumsum(sizes - self.shared)
        roots = np.append(np.flatnonzero(self.shared == 0), len(links))
        stops = np.minimum(np.searchsorted(own, own - sizes + room, "right"), roots[np.cumsum(self.shared == 0)])
        if max_segments:
            counts = np.diff(self.units.examples_of(self.members).offsets)
            held = np.cumsum(counts)
            stops = np.minimum(stops, np.searchsorted(held, held - counts + max_segments, "right"))
        stops, firsts = np.maximum(stops, links + 1), [0]
        while (stop := stops.item(firsts[-1])) < len(links):
            firsts.append(stop)
        return np.array(firsts)

    def bundled(self, firsts: Ints) -> Units:
        """The bundles that begin at these links, each as often as its links have copies."""
        units, links, shared = self.units, self.members, self.shared.copy()
        shared[firsts] = 0
        sizes = units.slots[links].astype(np.int64)
        attention = np.square(sizes, dtype=np.float64) if units.attention is None else units.attention[links]
        copies = self.copies[firsts]
        bundles = np.repeat(np.arange(len(firsts)), copies)
        counts = np.diff(firsts, append=len(links))[bundles]
        places = self.places[np.repeat(firsts[bundles], counts) + ramps(counts)] + np.repeat(ramps(copies), counts)
        examples = units.examples_of(self.by_identity[places])
        return Units(
            slots=np.add.reduceat(sizes - shared, firsts)[bundles],
            examples=Packs(examples.members, examples.offsets[offsets_of(counts)]),
            attention=np.add.reduceat(attention - np.square(shared, dtype=np.float64), firsts)[bundles],
            identities=None if units.identities is None else bundles,
        )


def _with_shared_prompts(table: Table, units: Units, align: int) -> Units:
    """The same units, where a group takes only the slots that it needs as a tree."""
    if units.examples is None:
        return units
    sizes, attention = np.zeros(len(units), np.int64), np.zeros(len(units))
    for unit, group in enumerate(_read(table, units, np.arange(len(units)))):
        sizes[unit], attention[unit] = tree_size(group, align)
    return replace(units, slots=sizes, attention=attention)


def _read(table: Table, units: Units, chosen: Ints) -> Iterator[list[Example | ExampleArrays]]:
    """Yields the examples of each of these units."""
    for start in progress(range(0, len(chosen), _READ_AT_ONCE), "comparing prefixes", unit="blocks"):
        members = [units.members([unit]) for unit in chosen[start : start + _READ_AT_ONCE].tolist()]
        examples = iter(table.read(list(itertools.chain(*members))))
        yield from (list(itertools.islice(examples, len(own))) for own in members)


def sort_contexts(read: ReadContexts, classes: Ints) -> tuple[Ints, Ints]:
    """Returns a depth-first order of the contexts, and in that order each one's overlap with the one before it.

    It is a quicksort for strings that holds only a few tokens of each. Each round compares the contexts that are still
    tied with one pivot among them, and sorts them by where they leave the pivot and by the few tokens that follow. So a
    prefix of any length takes one round.

    Args:
        read: Gives the contexts.
        classes: A number for each context. Each class is sorted on its own, and overlaps with no other.
    """
    order = np.argsort(classes, kind="stable")
    overlaps = np.zeros(len(order), np.int64)
    tied = np.append(False, np.diff(classes[order]) == 0)  # with the context before
    while tied.any():
        places = np.flatnonzero(tied | np.roll(tied, -1))
        follows = tied[places]
        depths, windows = _departures(read, order[places], np.flatnonzero(~follows))
        ranked = np.lexsort((*windows.T[::-1], depths, np.cumsum(~follows)))
        order[places], depths, windows = order[places[ranked]], depths[ranked], windows[ranked]

        alike = (windows[1:] == windows[:-1]) & (windows[1:] != _ENDED) & (depths[1:] == depths[:-1])[:, None]
        further = np.logical_and.accumulate(alike, axis=1).sum(axis=1)[follows[1:]]
        overlaps[places[follows]] = depths[:-1][follows[1:]] + further
        tied[places[follows]] = further == _WINDOW
    return order, overlaps


def _departures(read: ReadContexts, contexts: Ints, firsts: Ints) -> tuple[Ints, Ints]:
    """Each context's overlap with the pivot of its run of ties, and its next tokens. The runs begin at `firsts`."""
    sizes = np.diff(firsts, append=len(contexts))
    pivots = contexts[firsts + (uniform(contexts[firsts], "pivot") * sizes).astype(np.int64)]
    depths, windows = np.zeros(len(contexts), np.int32), np.full((len(contexts), _WINDOW), _ENDED, np.int32)
    tokens = read(contexts)
    for first, size, pivot in zip(firsts, sizes, read(pivots), strict=True):
        for place in range(first, first + size):
            context = next(tokens)
            depths[place] = depth = overlap(context, pivot)
            window = context[depth : depth + _WINDOW]
            windows[place, : len(window)] = window
    return depths, windows
