"""The examples of any Batch, packed or in trees: their slots, lengths and labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from turnpack.layout.offsets import dense_offsets
from turnpack.layout.trees import find_branches, has_trees
from turnpack.values import Batch, Ints

IGNORED = -100
"""The label that PyTorch's losses pass over."""


def owner_ids(batch: Mapping[str, Any]) -> Ints:
    """For each slot of any Batch, the number in its row of the example that owns it, and 0 on padding."""
    return batch["example_ids" if has_trees(batch) else "segment_ids"]


def example_slots(batch: Batch) -> Ints:
    """The slot of each token of each example of any Batch, counted through its rows laid end to end."""
    filled = owner_ids(batch).ravel() > 0
    slots = find_branches(batch).key_indices if has_trees(batch) else np.arange(len(filled))
    return slots[filled[slots]]


def last_slots(batch: Batch) -> Ints:
    """The last slot of each example of any Batch, which it never shares, counted as in `example_slots`."""
    owners = owner_ids(batch)
    lasts = dense_offsets(owners).physical[1:] - 1
    return lasts[owners.ravel()[lasts] > 0]


def example_lengths(batch: Batch) -> Ints:
    """The tokens of each example of any Batch, with those that it shares, in the order of `last_slots`."""
    return batch["position_ids"].ravel()[last_slots(batch)] + 1


def example_numbers(batch: Batch) -> Ints:
    """In the order of `last_slots`, each example's place among the batch's `origins`. Only trees reorder them.

    >>> from turnpack import Example, batches
    >>> examples = [Example([first] * 40 + [7], [0] * 40 + [1]) for first in (5, 6, 5)]
    >>> run = batches(examples, seq_len=41, global_batch_size=3, packing="in_batch", shuffle=False, share_prefixes=True)
    >>> example_numbers(run[0]).tolist()
    [0, 2, 1]
    """
    owners = owner_ids(batch)
    counts = owners.max(axis=1, keepdims=True)
    return (owners - 1 + counts.cumsum(axis=0) - counts).ravel()[last_slots(batch)]


def unshifted_labels(batch: Batch) -> Ints:
    """The tokens whose prediction has a weight, in their own places, and -100 elsewhere.

    >>> from turnpack import Example, collate
    >>> unshifted_labels(collate([[Example([5, 6, 7], [0, 0, 1]), Example([8, 9], [1, 1])]]))
    array([[-100, -100,    7, -100,    9]], dtype=int32)
    """
    shifted = np.where(batch["loss_weights"] != 0, batch["targets"], IGNORED)
    return np.roll(shifted, 1, axis=1)  # what wraps around is a row's last slot, which is never trained
