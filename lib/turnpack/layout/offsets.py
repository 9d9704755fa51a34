"""The borders of a Batch's sequences, as attention kernels take them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from turnpack.values import Ints


@dataclass(frozen=True, eq=False)
class Offsets:
    """The borders of `n` sequences, as two int32 `[n + 1]` arrays that start at 0.

    Attributes:
        real: Counts only the tokens that attention is to see.
        physical: Counts slots, so it ends at the size of the batch.
    """

    real: Ints
    physical: Ints

    @property
    def has_gaps(self) -> bool:
        return bool(self.real[-1] != self.physical[-1])

    @property
    def longest(self) -> int:
        return int(np.diff(self.physical).max())


def dense_offsets(segment_ids: Ints) -> Offsets:
    """Each stretch of padding is a sequence of its own, so there are no gaps.

    >>> dense_offsets(np.array([[1, 1, 1, 2, 2, 0, 0, 0]])).physical
    array([0, 3, 5, 8], dtype=int32)
    """
    borders = np.append(np.flatnonzero(_starts(segment_ids)), segment_ids.size).astype(np.int32)
    return Offsets(borders, borders)


def gapped_offsets(segment_ids: Ints) -> Offsets:
    """Padding is a gap after the example before it, so aligned examples give aligned offsets.

    An empty row counts as one sequence, as a kernel that is given no token can answer with NaN.

    >>> offsets = gapped_offsets(np.array([[1, 1, 1, 0, 2, 2, 0, 0]]))
    >>> offsets.real.tolist(), offsets.physical.tolist()
    ([0, 3, 5], [0, 4, 8])
    """
    seen = (segment_ids > 0) | (segment_ids[:, :1] == 0)
    starts = np.flatnonzero(_starts(segment_ids) & seen)
    lengths = np.add.reduceat(seen.ravel(), starts, dtype=np.int32)
    return Offsets(np.append(0, lengths).cumsum(dtype=np.int32), np.append(starts, seen.size).astype(np.int32))


def sequence_indices(segment_ids: Ints) -> Ints:
    """int32 `[rows, width]`: the number in its row, from 0, of each slot's sequence under `dense_offsets`."""
    return _starts(segment_ids).cumsum(axis=1, dtype=np.int32) - 1


def running_positions(segment_ids: Ints) -> Ints:
    """Positions from 0 in each example that run on through the padding after it."""
    physical = gapped_offsets(segment_ids).physical
    return (np.arange(segment_ids.size) - np.repeat(physical[:-1], np.diff(physical))).reshape(segment_ids.shape)


def _starts(segment_ids: Ints) -> NDArray[np.bool_]:
    return np.diff(segment_ids, axis=1, prepend=-1) != 0
