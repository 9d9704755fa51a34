"""Tells whether the image files that a stored shard refers to are still as they were."""

import os

import xxhash

from turnpack.batching.pictures import is_replaced
from turnpack.corpus.shard import Shard
from turnpack.rows.readers.file_signatures import stat_signature
from turnpack.values import Image

_RECENT_NS = 60 * 10**9


def image_stamp(shard: Shard) -> str | None:
    """A checksum of the files' sizes and times, or `None` if the shard has no images."""
    if not shard.has_images:
        return None
    marks = [stat_signature(os.stat(name)) if os.path.exists(name) else None for name in sorted(_image_files(shard))]
    return xxhash.xxh3_64_hexdigest(repr(marks).encode())


def has_same_images(shard: Shard, stamp: str | None, written_ns: int) -> bool:
    """Whether the image files are as they were when the shard was written.

    A file that was new then may have been written again within a tick of the clock, so its bytes are compared too.
    """
    if image_stamp(shard) != stamp:
        return False
    recent = written_ns - _RECENT_NS
    files = _image_files(shard).items()
    return not any(
        os.path.exists(name) and os.stat(name).st_ctime_ns > recent and is_replaced(image) for name, image in files
    )


def _image_files(shard: Shard) -> dict[str, Image]:
    images = (image for entry in shard.metadata for image in entry.images) if shard.has_images else ()
    return {image.picture: image for image in images if isinstance(image.picture, str)}
