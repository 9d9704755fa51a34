"""The processor's arrays in a Batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from turnpack.keys import MEDIA_SIZES, extra_keys, extra_marks, processor_keys
from turnpack.values import Batch, MediaArrays


def processor_arrays(batch: Batch) -> Batch:
    """The arrays that a model takes under the processor's own names."""
    return {name: batch[name] for name in processor_keys(batch)}


def joined_keys(batch: Batch) -> list[str]:
    """The processor's arrays that have no row axis, in the order of the columns of `media_sizes`."""
    if MEDIA_SIZES not in batch:
        return []
    return sorted(set(processor_keys(batch)) - set(per_token_keys(batch)))


def per_token_keys(batch: Batch) -> list[str]:
    """The processor's arrays that are packed with the tokens: int32, and zero on padding."""
    return [name for name in processor_keys(batch) if _is_per_token(name, batch[name], batch["tokens"])]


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
