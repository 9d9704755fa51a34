"""Rows of Examples to a Batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnpack.errors import require_count
from turnpack.values import Batch, Example, Pixels

MEDIA_SIZES = "media_sizes"
"""int32 `[rows, arrays]`: how much of each processor array's first axis a row owns, the arrays by name."""


def collate(rows: Sequence[Sequence[Example]], *, seq_len: int | None = None, pad_id: int = 0, align: int = 1) -> Batch:
    """Lays each row's examples end to end, shifting each on its own so that no target crosses a border.

    Args:
        rows: The examples of each row. A row may be empty.
        seq_len: The width; by default that of the longest row.
        pad_id: The token on padding.
        align: Each example starts at a multiple of this.

    >>> batch = collate([[Example([5, 6, 7], [0, 1, 1]), Example([8, 9], [0, 1])]], seq_len=6)
    >>> batch["targets"], batch["segment_ids"]
    (array([[6, 7, 0, 9, 0, 0]], dtype=int32), array([[1, 1, 1, 2, 2, 0]], dtype=int32))
    """
    require_count("align", align)
    needed = [sum(slots(len(example.tokens), align) for example in row) for row in rows]
    width = max([align, *needed]) if seq_len is None else seq_len
    if max(needed, default=0) > width:
        raise ValueError(
            f"Row {np.argmax(needed)} needs {max(needed)} slots, more than seq_len={width}. "
            "Raise seq_len, or choose the rows with plan_packs."
        )

    size = len(rows) * width
    tokens, targets = np.full(size, pad_id, np.int32), np.full(size, pad_id, np.int32)
    positions, segments = np.zeros(size, np.int32), np.zeros(size, np.int32)
    weights = np.zeros(size, np.float32)
    ramp = np.arange(width, dtype=np.int32)
    pixels = []
    for number, row in enumerate(rows):
        start = number * width
        for segment, example in enumerate(row, 1):
            length = len(example.tokens)
            stop = start + length
            if not length:
                raise ValueError(f"Example {segment - 1} of row {number} has no tokens. Leave it out.")
            tokens[start:stop] = example.tokens
            targets[start : stop - 1] = example.tokens[1:]
            weights[start : stop - 1] = example.weights[1:]
            positions[start:stop] = ramp[:length]
            segments[start:stop] = segment
            if example.media:
                pixels.append((number, start - number * width, example.media.load(example)))
            start += slots(length, align)

    shape = (len(rows), width)
    flat: Batch = {
        "tokens": tokens,
        "targets": targets,
        "loss_weights": weights,
        "position_ids": positions,
        "segment_ids": segments,
    }
    batch = {name: array.reshape(shape) for name, array in flat.items()}
    return batch | _media(pixels, shape) if pixels else batch


def slots(length: int, align: int) -> int:
    return -(-length // align) * align


def _media(placed: Sequence[tuple[int, int, Pixels]], shape: tuple[int, int]) -> Batch:
    """The processor's arrays for examples that start at the given rows and columns."""
    first = placed[0][2]
    names = sorted(first.arrays)
    batch = {name: _joined([pixels.arrays[name] for _, _, pixels in placed]) for name in names}
    batch |= {name: np.zeros(shape, np.int32) for name in first.per_token}
    batch[MEDIA_SIZES] = np.zeros((shape[0], len(names)), np.int32)
    for row, column, pixels in placed:
        batch[MEDIA_SIZES][row] += [len(pixels.arrays[name]) for name in names]
        for name, values in pixels.per_token.items():
            batch[name][row, column : column + len(values)] = values
    return batch


def _joined(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Joins along the first axis, padding the others with zeros as processors do for a batch."""
    inner = np.max([array.shape[1:] for array in arrays], axis=0).astype(int)
    joined = np.zeros((sum(map(len, arrays)), *inner), arrays[0].dtype)
    start = 0
    for array in arrays:
        joined[(slice(start, start + len(array)), *map(slice, array.shape[1:]))] = array
        start += len(array)
    return joined
