"""Cuts a Batch along its rows, and stacks rows into one. Each row keeps its own media."""

from collections.abc import Sequence

import numpy as np

from turnpack.errors import require_count
from turnpack.fields import BATCH_KEYS, EXTRA_MARK, MEDIA_SIZES
from turnpack.layout.media import (
    extra_keys,
    extra_marks,
    joined_keys,
    stack_media,
)
from turnpack.values import Batch


def micro_batches(batch: Batch, rows: int) -> list[Batch]:
    """Cuts a Batch into pieces of `rows` rows, each with its own media. The arrays are views.

    >>> from turnpack import Example, collate
    >>> batch = collate([[Example([5, 6], [0, 1])]] * 4)
    >>> [piece["tokens"].shape for piece in micro_batches(batch, 2)]
    [(2, 2), (2, 2)]
    """
    require_count("rows", rows)
    total, rows = len(batch["tokens"]), int(rows)
    if total % rows:
        raise ValueError(f"A batch of {total} rows cannot be cut into pieces of {rows}. Use a divisor of it.")
    return [take_rows(batch, start, start + rows) for start in range(0, total, rows)]


def take_rows(batch: Batch, start: int, stop: int) -> Batch:
    """Rows `start:stop`, with their media. They get no arrays for a kind of media that they do not have."""
    names = joined_keys(batch)
    piece = {name: array[start:stop] for name, array in batch.items() if name not in names}
    if not names:
        return piece
    if not piece[MEDIA_SIZES].any():
        return {name: array for name, array in piece.items() if name != MEDIA_SIZES and not name.startswith(EXTRA_MARK)}
    before, within = batch[MEDIA_SIZES][:start].sum(0), piece[MEDIA_SIZES].sum(0)
    own = {name: batch[name][at : at + n] for name, at, n in zip(names, before, within, strict=True) if n}
    return piece | own | {MEDIA_SIZES: piece[MEDIA_SIZES][:, within > 0]}


def stack_rows(rows: Sequence[Batch]) -> Batch:
    """The Batch of some rows of `pack`. It is Grain's `batch_fn` for rows with media, which cannot simply be stacked.

    >>> from turnpack import Example, pack
    >>> pack([Example([5, 6], [0, 1])] * 4, seq_len=2).batch(4, batch_fn=stack_rows)[0]["tokens"].shape
    (4, 2)
    """
    first = rows[0]
    declared = [name for name, key in BATCH_KEYS.items() if name in first and key.axis == "slots"]
    batch = {name: np.stack([row[name] for row in rows]) for name in [*declared, *extra_keys(first)]}
    if not any(MEDIA_SIZES in row for row in rows):
        return batch
    return batch | stack_media(rows, len(first["tokens"])) | extra_marks(extra_keys(first), len(rows))
