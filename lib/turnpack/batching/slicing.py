"""A Batch cut into micro-batches."""

from turnpack.batching.media import joined_keys, per_token_keys
from turnpack.errors import require_count
from turnpack.keys import BATCH_KEYS, EXTRA_MARK, MEDIA_SIZES, extra_keys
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


def slot_keys(batch: Batch) -> list[str]:
    """The arrays that have a value for each slot."""
    declared = [name for name, key in BATCH_KEYS.items() if name in batch and key.axis == "slots"]
    return [*declared, *extra_keys(batch), *per_token_keys(batch)]
