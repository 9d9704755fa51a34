"""Rows of examples to a Batch of trees."""

from collections.abc import Mapping, Sequence

import numpy as np

from turnpack.batching.collate import lay_out, slots
from turnpack.batching.prefixes.contexts import Branch, branches_of, context_of
from turnpack.batching.slicing import slot_keys
from turnpack.fields import Fields, cut_extras
from turnpack.values import Batch, Example, ExampleArrays, Ints


def lay_out_trees(
    rows: Sequence[Sequence[Example | ExampleArrays]],
    width: int | None,
    pad_id: int,
    align: int,
    per_example: Mapping[str, Ints],
    fields: Fields | None = None,
) -> Batch:
    """Like `lay_out`, but a prefix that several examples of a row have in common is there once.

    The examples are numbered in the order in which they were given, and the first to reach a shared slot owns it.
    """
    trees = [branches_of([context_of(example) for example in row], align) for row in rows]
    tails = [
        [_tail(row[index], shared) for index, shared in sorted(tree)] for row, tree in zip(rows, trees, strict=True)
    ]
    return lay_out_branches(tails, trees, width, pad_id, align, per_example, fields)


def lay_out_branches(
    tails: Sequence[Sequence[Example | ExampleArrays]],
    trees: Sequence[Sequence[Branch]],
    width: int | None,
    pad_id: int,
    align: int,
    per_example: Mapping[str, Ints],
    fields: Fields | None = None,
) -> Batch:
    """Lays out the examples' tails as if they were whole examples, and then moves each to its place in its tree."""
    batch = lay_out(tails, width, pad_id, align, per_example, fields)
    arrays = [batch[name] for name in slot_keys(batch)]
    ends = np.zeros_like(batch["tokens"])
    for row, (tree, own) in enumerate(zip(trees, tails, strict=True)):
        lengths = [len(tail) for tail in own]
        if tree != sorted(tree):
            columns = _columns(tree, lengths, align)
            for array in arrays:
                array[row, : len(columns)] = array[row, columns]
        _link(tree, lengths, align, batch["position_ids"][row], ends[row])
    batch["example_ids"] = batch.pop("segment_ids")
    return batch | {"subtree_end": ends}


def _tail(example: Example | ExampleArrays, shared: int) -> Example | ExampleArrays:
    """The example without its first `shared` tokens."""
    if not shared:
        return example
    extras = cut_extras(example.extras, shared, len(example))
    return ExampleArrays(example.tokens[shared:], example.weights[shared:], extras, example.preference)


def _columns(tree: Sequence[Branch], lengths: Sequence[int], align: int) -> Ints:
    """For each slot of the tree, where it is while the tails are in the examples' order."""
    edges = np.cumsum([0, *(slots(length, align) for length in lengths)])
    return np.concatenate([np.arange(edges[index], edges[index + 1]) for index, _ in tree])


def _link(tree: Sequence[Branch], lengths: Sequence[int], align: int, positions: Ints, ends: Ints) -> None:
    """Adds the shared slots to one row's `positions`, and fills in its `ends`."""
    ends[:] = np.arange(len(ends)) + 1
    path, start, end = np.zeros(0, np.intp), 0, 0  # the latest example's slots, and where they end
    for index, shared in tree:
        ends[path[shared:]] = end
        end = start + lengths[index]
        positions[start:end] += shared
        path = np.append(path[:shared], np.arange(start, end))
        start = slots(end, align)
    ends[path] = end
