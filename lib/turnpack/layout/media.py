"""A Batch's further keys: the user's extras, and the arrays that a processor made of images and clips."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from turnpack.fields import BATCH_KEYS, EXTRA_MARK, MEDIA_SIZES, is_reserved
from turnpack.values import Batch, MediaArrays


def extra_keys(batch: Mapping[str, object]) -> list[str]:
    """The names of a Batch's extras."""
    if MEDIA_SIZES in batch:
        return [name for name in batch if EXTRA_MARK + name in batch]
    return [name for name in batch if not is_reserved(name)]


def without_extras(batch: Batch) -> Batch:
    """The batch without its extras, for a loss that leaves them out on purpose."""
    extras = {prefix + name for name in extra_keys(batch) for prefix in ("", EXTRA_MARK)}
    return {name: array for name, array in batch.items() if name not in extras}


def extra_marks(names: Iterable[str], rows: int) -> dict[str, NDArray[np.int32]]:
    """What a batch with media needs in order to tell these extras from the processor's arrays."""
    return {EXTRA_MARK + name: np.ones(rows, np.int32) for name in names}


def processor_arrays(batch: Batch) -> Batch:
    """The arrays that a processor made, which a model takes as they are."""
    others = {*BATCH_KEYS, *extra_keys(batch)}
    return {name: array for name, array in batch.items() if name not in others and not name.startswith(EXTRA_MARK)}


def joined_keys(batch: Batch) -> list[str]:
    """The processor's arrays that have no row axis, in the order of the columns of `media_sizes`."""
    if MEDIA_SIZES not in batch:
        return []
    return sorted(set(processor_arrays(batch)) - set(per_token_keys(batch)))


def per_token_keys(batch: Batch) -> list[str]:
    """The processor's arrays that are packed with the tokens: int32, and zero on padding."""
    return [name for name in processor_arrays(batch) if _is_per_token(name, batch[name], batch["tokens"])]


def pad_media(batch: Batch, shapes: Mapping[str, tuple[tuple[int, ...], DTypeLike]]) -> Batch:
    """Pads the processor's arrays with zeros to these shapes and dtypes, also in a batch without media.

    `media_sizes` goes on counting only what is real.
    """
    arrays = processor_arrays(batch)
    if unnamed := arrays.keys() - shapes.keys():
        found = {name: arrays[name].shape for name in sorted(unnamed)}
        raise ValueError(f"The batch also has the arrays {found}. Give a fixed shape for each of them.")
    padded = {name: np.zeros(shape, dtype) for name, (shape, dtype) in shapes.items()}
    for name, array in arrays.items():
        room = padded[name].shape
        if array.ndim != len(room) or any(size > most for size, most in zip(array.shape, room, strict=True)):
            raise ValueError(
                f"{name} has the shape {array.shape}, which does not fit into {room}. Give a larger shape, or "
                "lower max_segments."
            )
        padded[name][tuple(map(slice, array.shape))] = array
    sizes = dict(zip(joined_keys(batch), batch[MEDIA_SIZES].T, strict=True)) if MEDIA_SIZES in batch else {}
    whole = batch | padded | extra_marks(extra_keys(batch), len(batch["tokens"])) | {MEDIA_SIZES: np.zeros(0)}
    none = np.zeros(len(batch["tokens"]), np.int32)
    return whole | {MEDIA_SIZES: np.stack([sizes.get(name, none) for name in joined_keys(whole)], axis=1)}


def stack_media(rows: Sequence[Batch], width: int) -> Batch:
    """The processor's arrays for a Batch of these rows, each of which is a row of `pack` or a Batch of one row."""

    def media_of(row: Batch) -> MediaArrays:
        joined = {name: row[name] for name in joined_keys(row)}
        return MediaArrays(joined, {name: row[name].ravel() for name in per_token_keys(row)})

    return media_batch([(number, 0, media_of(row)) for number, row in enumerate(rows)], (len(rows), width))


def media_batch(placed: Sequence[tuple[int, int, MediaArrays]], shape: tuple[int, int]) -> Batch:
    """The processor's arrays for examples that start at the given rows and columns. Each may have other kinds."""
    names = sorted({name for _, _, own in placed for name in own.joined})
    batch = {name: _joined(name, [own.joined[name] for _, _, own in placed if name in own.joined]) for name in names}
    batch |= {name: np.zeros(shape, np.int32) for _, _, own in placed for name in own.per_token}
    batch[MEDIA_SIZES] = np.zeros((shape[0], len(names)), np.int32)
    for row, column, own in placed:
        batch[MEDIA_SIZES][row] += [len(own.joined.get(name, ())) for name in names]
        for name, values in own.per_token.items():
            batch[name][row, column : column + len(values)] = values
    return batch


def _is_per_token(name: str, array: NDArray[Any], tokens: NDArray[Any]) -> bool:
    """A mask of `[clips, frames]` has the tokens' shape only by chance."""
    return array.shape == tokens.shape and array.dtype == np.int32 and not name.endswith("mask")


def _joined(name: str, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Joins along the first axis, padding the others with zeros as processors do for a batch."""
    if len({array.ndim for array in arrays}) > 1:
        shapes = sorted({array.shape for array in arrays})
        raise ValueError(f"The examples' `{name}` have the shapes {shapes}, which cannot be joined. Batch them apart.")
    inner = np.max([array.shape[1:] for array in arrays], axis=0).astype(int)
    joined = np.zeros((sum(map(len, arrays)), *inner), arrays[0].dtype)
    start = 0
    for array in arrays:
        joined[(slice(start, start + len(array)), *map(slice, array.shape[1:]))] = array
        start += len(array)
    return joined
