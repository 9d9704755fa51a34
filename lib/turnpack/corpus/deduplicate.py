"""A corpus without its repeats. It refers to the examples that it keeps, and copies none."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import overload

import numpy as np
import xxhash
from numpy.typing import NDArray

from turnpack.corpus.corpus import Corpus, selection_of
from turnpack.corpus.repeated_rows import with_repeats_counted
from turnpack.corpus.selection import Selection
from turnpack.values import Ints

_log = logging.getLogger("turnpack")
_ODD = np.uint64(0x9E3779B97F4A7C15)


@overload
def deduplicate(corpus: Corpus) -> Corpus: ...


@overload
def deduplicate(corpus: Mapping[str, Corpus]) -> dict[str, Corpus]: ...


def deduplicate(corpus: Corpus | Mapping[str, Corpus]) -> Corpus | dict[str, Corpus]:
    """Keeps the first of equal examples, or of equal groups. The report counts the others' rows as `"duplicate"`.

    Examples are equal if they train the same: they have the same tokens, weights, extras and media. Given several
    corpora by name, it gives them back by name, each without what an earlier one holds too.

    >>> from turnpack import Example
    >>> twice = Corpus.from_examples([Example([5, 6, 2], [0, 1, 1])] * 2)
    >>> print(deduplicate(twice).report.dropped["duplicate"].first)
    row 1: It repeats row 0.
    """
    if not isinstance(corpus, Mapping):
        return deduplicate({"": corpus})[""]
    if not corpus:
        return {}
    tables = [selection_of(one) for one in corpus.values()]
    starts = np.cumsum([0, *map(len, tables)])
    originals = _originals(tables, starts)

    def original_of(start: int, index: int) -> str:
        number = int(starts.searchsorted(original := originals[start + index], "right")) - 1
        origin = tables[number][original - starts[number]].origin
        return str(origin) if starts[number] == start else f"{list(corpus)[number]}, {origin}"

    kept = np.split(originals == np.arange(len(originals)), starts[1:-1])
    return {
        name: _kept(corpus[name], name, own, functools.partial(original_of, start))
        for name, own, start in zip(corpus, kept, starts.tolist(), strict=False)
    }


def _kept(corpus: Corpus, name: str, kept: NDArray[np.bool_], original_of: Callable[[int], str]) -> Corpus:
    if kept.all():
        return corpus
    where = f" of {name!r}" if name else ""
    _log.warning("%s of the %s examples%s are repeats, and dropped.", f"{(~kept).sum():,}", f"{len(kept):,}", where)
    return Corpus(with_repeats_counted(selection_of(corpus), kept, original_of).select(np.flatnonzero(kept)))


def _originals(tables: Sequence[Selection], starts: Ints) -> Ints:
    """For each example of the tables end to end, the first example that it equals, in the first group that does."""
    keys = np.concatenate([table.index_column("checksums").astype(np.uint64) for table in tables])
    firsts = np.concatenate([start + table.group_starts[:-1] for table, start in zip(tables, starts, strict=False)])
    originals = _first_equal(keys, firsts)
    # A checksum knows a media file by its name alone, so the bytes of those that seem to repeat are compared too.
    repeats = np.flatnonzero(originals != np.arange(len(keys)))
    suspects = np.union1d(repeats, originals[repeats])
    files = np.zeros_like(keys)
    for table, start, own in zip(tables, starts, np.split(suspects, suspects.searchsorted(starts[1:-1])), strict=False):
        files[own] = _file_keys(table, own - start)
    return _first_equal(keys ^ files, firsts) if files.any() else originals


def _first_equal(keys: NDArray[np.uint64], firsts: Ints) -> Ints:
    """`firsts` has the index of each group's first example."""
    sizes = np.diff(firsts, append=len(keys))
    places = np.arange(len(keys)) - np.repeat(firsts, sizes)
    group_keys = np.add.reduceat(keys * _ODD ** places.astype(np.uint64), firsts)
    _, earliest, classes = np.unique(group_keys, return_index=True, return_inverse=True)
    return np.repeat(firsts[earliest[classes]], sizes) + places


def _file_keys(table: Selection, indices: Ints) -> NDArray[np.uint64]:
    """A hash of the bytes of each example's media files, and 0 for an example without media."""
    located = table.locate(indices.tolist())
    found = (shard.metadata[inner].media if shard.has_media else () for shard, inner in located)
    texts = (" ".join(item.checksum or "" for item in media).encode() for media in found)
    return np.fromiter((xxhash.xxh3_64_intdigest(text) if text else 0 for text in texts), np.uint64, len(indices))
