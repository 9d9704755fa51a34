"""Examples in flat arrays: the same in memory and mapped from a file."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from turnpack.batching.pictures import with_checksums
from turnpack.values import Example, ExampleArrays, Image, Ints, Media, Origin, Picture, Pixels


class Details(NamedTuple):
    """What is known of an example beyond its tokens."""

    row: int
    file: str | None
    line: int | None
    columns: Mapping[str, Any]
    images: Sequence[Image]


@dataclass(frozen=True, eq=False)
class Shard:
    """Example `i` is `tokens[offsets[i]:offsets[i + 1]]`, and likewise for its weights and its turns' ends.

    Attributes:
        trained: For each example, the number of tokens with a weight.
        row_keys: A hash of what its row says, by which `split` chooses a side.
        checksums: A hash of its tokens, weights and images.
        pictured: Whether any example has an image.
        pixels: Makes the images' pixels.
        damaged: For a shard on disk, the error to raise when an example does not match its checksum.
    """

    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]
    offsets: Ints
    ends: Ints
    end_offsets: Ints
    trained: Ints
    weight_sums: NDArray[np.float64]
    row_keys: NDArray[np.uint64]
    checksums: NDArray[np.uint64]
    details: Sequence[Details]
    pictured: bool
    pixels: Callable[[Example], Pixels] | None = None
    damaged: Callable[[], Exception] | None = None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __call__(self) -> "Shard":
        """A corpus holds functions that give shards, so that those on disk are mapped when first needed."""
        return self

    def example(self, index: int, source: str | None = None) -> Example:
        """Its arrays are read-only views."""
        details = self.details[index]
        images = details.images
        bare = self.bare(index, images)
        return Example(
            bare.tokens,
            bare.weights,
            origin=Origin(details.row, details.file, details.line, source, details.columns),
            turn_ends=tuple(self.ends[self.end_offsets[index] : self.end_offsets[index + 1]].tolist()),
            media=Media(images, self.pixels) if images and self.pixels else None,
        )

    def bare(self, index: int, images: Sequence[Image] = ()) -> ExampleArrays:
        start, stop = self.offsets.item(index), self.offsets.item(index + 1)
        tokens, weights = self.tokens[start:stop], self.weights[start:stop]
        if self.damaged and checksum(tokens, weights, images) != self.checksums.item(index):
            raise self.damaged()
        return ExampleArrays(tokens, weights)


class Piece(NamedTuple):
    """Examples end to end, on their way into a shard."""

    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]
    lengths: Ints
    ends: Ints
    end_counts: Ints
    row_keys: Sequence[int]
    details: Sequence[Details]


def make_shard(pieces: Sequence[Piece], pixels: Callable[[Example], Pixels] | None) -> Shard:
    """Every example must have a token, and a first weight of 0."""

    def joined(name: str, dtype: type) -> Any:
        array = np.concatenate([np.zeros(0, dtype), *(np.asarray(getattr(piece, name), dtype) for piece in pieces)])
        array.flags.writeable = False
        return array

    tokens, weights = joined("tokens", np.int32), joined("weights", np.float32)
    offsets = np.append(0, np.cumsum(joined("lengths", np.int64)))
    details = [entry for piece in pieces for entry in piece.details]
    details = [entry._replace(images=with_checksums(entry.images)) if entry.images else entry for entry in details]
    token_view, weight_view = memoryview(tokens), memoryview(weights)
    checksums = [
        checksum(token_view[start:stop], weight_view[start:stop], entry.images)
        for (start, stop), entry in zip(itertools.pairwise(offsets.tolist()), details, strict=True)
    ]
    return Shard(
        tokens,
        weights,
        offsets,
        ends=joined("ends", np.int32),
        end_offsets=np.append(0, np.cumsum(joined("end_counts", np.int64))),
        trained=np.add.reduceat(weights != 0, offsets[:-1], dtype=np.int32),
        weight_sums=np.add.reduceat(weights, offsets[:-1], dtype=np.float64),
        row_keys=joined("row_keys", np.uint64),
        checksums=np.array(checksums, np.uint64),
        details=details,
        pictured=any(entry.images for entry in details),
        pixels=pixels,
    )


def checksum(tokens: Any, weights: Any, images: Sequence[Image]) -> int:
    """Part of the stored format and of every fingerprint, so it must never change."""
    value = xxhash.xxh3_64_intdigest(weights, xxhash.xxh3_64_intdigest(tokens))
    for image in images:
        value = xxhash.xxh3_64_intdigest(picture_key(image.picture), value)
    return value


def picture_key(picture: Picture) -> bytes:
    """An image file counts by its name alone, so that the data may move."""
    return xxhash.xxh3_64_digest(os.fsencode(os.path.basename(picture)) if isinstance(picture, str) else picture)
