"""Keeps Python's collector of cycles from running in the middle of a block."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS = 100_000  # more than a block holds at once


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    """Raises the collector's first threshold for a while.

    A block's objects all go when it is done. A collector that meets them before that takes them for long-lived, and
    soon walks the whole heap. Once transformers is imported, that takes a quarter of all the time.
    """
    first, *others = gc.get_threshold()
    if not 0 < first < _OBJECTS:
        yield
        return
    gc.set_threshold(_OBJECTS, *others)
    try:
        yield
    finally:
        gc.set_threshold(first, *others)
