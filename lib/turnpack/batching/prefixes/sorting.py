"""Sorts contexts so that those with a common prefix are neighbours, while holding only a few tokens of each.

It is a quicksort for strings. Each round compares the contexts that are still tied with one pivot among them, and sorts
them by where they leave the pivot and by the few tokens that follow. So a prefix of any length takes one round.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from turnpack.batching.plan.draws import uniform
from turnpack.batching.prefixes.contexts import overlap
from turnpack.values import Ints

ReadContexts: TypeAlias = Callable[[Ints], Iterator[Ints]]
"""A function that takes the numbers of some contexts, and yields their tokens."""

_WINDOW = 8  # tokens that are kept of each context
_ENDED = -1


def sort_contexts(read: ReadContexts, classes: Ints) -> tuple[Ints, Ints]:
    """Returns a depth-first order of the contexts, and in that order each one's overlap with the one before it.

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
