"""Examples that start alike share those slots, so that a row holds trees instead of sequences.

Only an example's context is shared, which is its leading slots without loss. So every trained slot has one owner.
`bundles.py` brings such examples into one row, `collate.py` lays them out, and `turnpack.layout` reads the Batch.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from turnpack.values import Example, ExampleArrays, Ints

LEAST_OVERLAP = 32
"""A shorter overlap is not shared. Nearly all chats have one, and it saves too little to decide their rows."""

_Lengths = TypeVar("_Lengths", int, Ints)


class Branch(NamedTuple):
    """The example with the number `example`, whose first `shared` slots are those of the branch before it."""

    example: int
    shared: int


class TreeSize(NamedTuple):
    """The slots that some examples take as a tree, and twice its number of pairs of a query and a key."""

    slots: int
    attention: int


def slots(length: _Lengths, align: int) -> _Lengths:
    """The slots that so many tokens take."""
    return -(-length // align) * align


def context_of(example: Example | ExampleArrays) -> Ints:
    """The tokens of the slots that an example may share: all before the slot that predicts its first trained token.

    An example keeps at least one slot. One with media shares nothing, as the same placeholders stand for other pixels.

    >>> context_of(Example([5, 6, 7, 8], [0, 0, 0, 1])).tolist()
    [5, 6]
    """
    if example.media:
        return example.tokens[:0]
    return example.tokens[: _first_true(example.weights[1:] != 0)]


def overlap(one: Ints, other: Ints) -> int:
    """The length of the common prefix."""
    return _first_true(one[: len(other)] != other[: len(one)])


def shared_slots(overlaps: Ints, align: int) -> Ints:
    """How much of each overlap is shared. Rounding it down keeps every branch a multiple of `align` from its root."""
    return np.where(overlaps < LEAST_OVERLAP, 0, overlaps // align * align)


def branches_of(examples: Sequence[Example | ExampleArrays], align: int) -> list[Branch]:
    """Lays out the trie of their contexts depth first. Wherever there is a choice, the earlier example comes first."""
    contexts = list(map(context_of, examples))
    order = sorted(range(len(contexts)), key=lambda index: contexts[index].tobytes())
    overlaps = np.array([overlap(contexts[a], contexts[b]) for a, b in itertools.pairwise(order)], np.int64)
    # The nodes on the way to the latest context, each as its depth and the branches of each of its subtrees.
    path: list[tuple[int, list[list[Branch]]]] = []
    subtree: list[Branch] = []
    for index, depth in zip(order, [*shared_slots(overlaps, align).tolist(), -1], strict=False):
        subtree = [Branch(index, 0)]
        while path and path[-1][0] > depth:
            fork, siblings = path.pop()
            subtree = _joined([*siblings, subtree], fork)
        if not path or path[-1][0] < depth:
            path.append((depth, []))
        path[-1][1].append(subtree)
    return subtree


def stem_of(examples: Sequence[Example | ExampleArrays]) -> Ints:
    """The context that all of these examples have in common."""
    return functools.reduce(lambda stem, context: stem[: overlap(stem, context)], map(context_of, examples))


def tree_size(examples: Sequence[Example | ExampleArrays], align: int) -> TreeSize:
    size = attention = 0
    for index, shared in branches_of(examples, align):
        length = slots(len(examples[index]), align)
        size += length - shared
        attention += length**2 - shared**2
    return TreeSize(size, attention)


def slots_together(examples: Sequence[Example | ExampleArrays], align: int, share_prefixes: bool) -> int:
    """The slots that these examples take in one row."""
    if share_prefixes:
        return tree_size(examples, align).slots
    return sum([slots(len(example.tokens), align) for example in examples])


def _joined(subtrees: list[list[Branch]], fork: int) -> list[Branch]:
    """One tree of subtrees that have `fork` slots in common. Each begins with its earliest example."""
    tree, *others = sorted(subtrees)
    for first, *rest in others:
        tree += Branch(first.example, fork), *rest
    return tree


def _first_true(flags: np.ndarray) -> int:
    """The index of the first true flag, or else their number."""
    index = int(flags.argmax()) if len(flags) else 0
    return index if len(flags) and flags[index] else len(flags)
