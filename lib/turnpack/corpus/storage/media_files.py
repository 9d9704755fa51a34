"""Tells whether the media files that a stored shard refers to are still as they were."""

import os
from collections.abc import Iterator

import xxhash

from turnpack.corpus.shard import Shard
from turnpack.rows.media.sources import is_replaced, paths_of
from turnpack.rows.readers.file_signatures import stat_signature
from turnpack.values import MediaItem

_RECENT_NS = 60 * 10**9


def media_stamp(shard: Shard) -> str | None:
    """A checksum of the files' sizes and times, or `None` if the shard has no media."""
    if not shard.has_media:
        return None
    paths = sorted({path for item in _items(shard) for path in paths_of(item.source)})
    marks = [stat_signature(os.stat(path)) if os.path.exists(path) else None for path in paths]
    return xxhash.xxh3_64_hexdigest(repr(marks).encode())


def has_same_media(shard: Shard, stamp: str | None, written_ns: int) -> bool:
    """Whether the media files are as they were when the shard was written.

    A file that was new then may have been written again within a tick of the clock, so its bytes are compared too.
    """

    def is_recent(path: str) -> bool:
        return os.path.exists(path) and os.stat(path).st_ctime_ns > written_ns - _RECENT_NS

    if media_stamp(shard) != stamp:
        return False
    distinct = {item.source: item for item in _items(shard) if paths_of(item.source)}.values()
    return not any(is_replaced(item) for item in distinct if any(map(is_recent, paths_of(item.source))))


def _items(shard: Shard) -> Iterator[MediaItem]:
    return (item for entry in (shard.metadata if shard.has_media else ()) for item in entry.media)
