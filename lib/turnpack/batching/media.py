"""The processor's arrays in a Batch."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from turnpack.batching.slicing import image_keys
from turnpack.keys import MEDIA_SIZES, extra_keys, extra_marks, processor_keys
from turnpack.values import Batch


def processor_arrays(batch: Batch) -> Batch:
    """The arrays that a vision-language model takes under the processor's own names."""
    return {name: batch[name] for name in processor_keys(batch)}


def pad_media(batch: Batch, shapes: Mapping[str, tuple[tuple[int, ...], DTypeLike]]) -> Batch:
    """Pads the processor's arrays with zeros to these shapes and dtypes, also in a batch without images.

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
    sizes = dict(zip(image_keys(batch), batch[MEDIA_SIZES].T, strict=True)) if MEDIA_SIZES in batch else {}
    whole = batch | padded | extra_marks(extra_keys(batch), len(batch["tokens"])) | {MEDIA_SIZES: np.zeros(0)}
    none = np.zeros(len(batch["tokens"]), np.int32)
    return whole | {MEDIA_SIZES: np.stack([sizes.get(name, none) for name in image_keys(whole)], axis=1)}
