"""A Batch with shared prefixes, whose rows hold trees."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from turnpack.layout.offsets import dense_offsets
from turnpack.values import Batch, Ints


class Branches(NamedTuple):
    """The branches of all rows laid end to end. Each stretch of padding counts as a branch without ancestors.

    Attributes:
        query_offsets: Where each branch's own slots begin, and last the size of the batch.
        key_indices: For one branch after another, the slots of its ancestors and then its own.
        key_offsets: Where each branch begins in `key_indices`, and last the length of that.
    """

    query_offsets: Ints
    key_indices: Ints
    key_offsets: Ints


def has_trees(batch: Mapping[str, Any]) -> bool:
    """Whether the batch was made with shared prefixes."""
    return "subtree_end" in batch


def require_trees(batch: Mapping[str, Any]) -> None:
    """Raises `ValueError` unless the batch was made with shared prefixes."""
    if not (isinstance(batch, Mapping) and has_trees(batch)):
        raise ValueError(
            "Expected a whole Batch with the key 'subtree_end'. Make the batches with share_prefixes=True."
        )


def find_branches(batch: Batch) -> Branches:
    """The keys of a branch are the slots of its whole example, in the order of their positions."""
    offsets = dense_offsets(batch["example_ids"]).physical
    depths, owners = (batch[name].ravel()[offsets[:-1]].tolist() for name in ("position_ids", "example_ids"))
    path, keys = np.zeros(0, np.int64), []
    for (start, stop), depth, owner in zip(itertools.pairwise(offsets.tolist()), depths, owners, strict=True):
        own = np.arange(start, stop)
        path = np.append(path[:depth], own) if owner else path
        keys.append(path if owner else own)
    return Branches(offsets, np.concatenate(keys), np.cumsum([0, *map(len, keys)], dtype=np.int32))


def as_trees(batch: Batch, depths: Sequence[Sequence[int]]) -> Batch:
    """The batch with its segments as the branches of trees, in depth-first order.

    Args:
        batch: Each segment holds a branch's own tokens.
        depths: For each segment of each row, how many tokens it shares with the example that ends just before it.

    >>> from turnpack import Example, collate
    >>> tree = as_trees(collate([[Example([5, 6, 7], [0, 0, 1]), Example([8, 9], [0, 1])]]), [[0, 1]])
    >>> tree["position_ids"].tolist(), tree["subtree_end"].tolist()
    ([[0, 1, 2, 1, 2]], [[5, 3, 3, 5, 5]])
    """
    owners, positions = batch["segment_ids"], batch["position_ids"].copy()
    ends = np.tile(np.arange(1, owners.shape[1] + 1, dtype=np.int32), (len(owners), 1))
    for row, shared in enumerate(depths):
        borders = dense_offsets(owners[row : row + 1]).physical.tolist()
        branches = [(start, stop) for start, stop in itertools.pairwise(borders) if owners[row, start]]
        path, end = np.zeros(0, np.intp), 0  # the latest example's slots, and where they end
        for (start, stop), depth in zip(branches, shared, strict=True):
            ends[row, path[depth:]] = end
            positions[row, start:stop] += depth
            path, end = np.append(path[:depth], np.arange(start, stop)), stop
        ends[row, path] = end
    rest = {name: array for name, array in batch.items() if name != "segment_ids"}
    return rest | {"position_ids": positions, "example_ids": owners, "subtree_end": ends}
