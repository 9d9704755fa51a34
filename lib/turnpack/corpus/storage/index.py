"""The index: for each column with one number an example, one flat file that covers all the shards.

It holds nothing that the shards do not, so the manifest does not name it, and a corpus opens without it. Its files
are found by a hash of the shards' names, which makes a stale one impossible.
"""

import contextlib
import functools
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from turnpack.corpus.shard import IndexColumn, Shard
from turnpack.corpus.storage.folders.folder import Folder, damaged, stem_of
from turnpack.rows.readers.file_signatures import content_digest

_TYPES: Mapping[IndexColumn, str] = {
    "lengths": "<i4",
    "trained": "<i4",
    "weight_sums": "<f8",
    "row_keys": "<u8",
    "prompt_keys": "<u8",
    "checksums": "<u8",
    "group_places": "<i4",
}


def index_columns(shard: Shard) -> dict[IndexColumn, Any]:
    """Copies, which do not keep the shard alive."""
    columns = {name: shard.index_column(name) for name in _TYPES}
    return {name: np.array(values, _TYPES[name]) for name, values in columns.items() if values is not None}


def index_files(shard_names: Iterable[str], names: Iterable[str]) -> dict[IndexColumn, str]:
    """Those among the `names` that belong to the index of these shards."""
    key = _key(shard_names)
    stems = {f"index-{column}-{key}": column for column in _TYPES}
    return {stems[stem_of(name)]: name for name in names if name.endswith(".bin") and stem_of(name) in stems}


def mapped_array(folder: Folder, name: str, dtype: str, count: int) -> Any:
    """The numbers of a `.bin` file, once they are checked."""
    size = count * np.dtype(dtype).itemsize

    def parse(data: Any) -> Any:
        if data.size != size or (folder.is_local and not folder.is_intact(name)):
            raise damaged(folder, name)
        array = np.frombuffer(data, dtype)
        array.flags.writeable = False
        return array

    try:
        return folder.mapped(name, size, parse)
    except FileNotFoundError:
        raise damaged(folder, name, "it is missing") from None


@dataclass(frozen=True, eq=False)
class StoredIndex:
    """Maps each column when it is first asked for. It pickles as the names of its files."""

    folder: Folder
    files: Mapping[IndexColumn, str]
    examples: int

    def __call__(self, name: IndexColumn) -> Any:
        """`None` if that column is not stored."""
        if name in self.files and name not in self._columns:
            self._columns[name] = mapped_array(self.folder, self.files[name], _TYPES[name], self.examples)
        return self._columns.get(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredIndex, (self.folder, self.files, self.examples)

    @functools.cached_property
    def _columns(self) -> dict[IndexColumn, Any]:
        return {}


class IndexWriter:
    """Gathers the columns of one shard after another in temporary files, so that they need not fit in memory."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._complete = set(_TYPES)

    @staticmethod
    @contextlib.contextmanager
    def temporary() -> Iterator["IndexWriter"]:
        with tempfile.TemporaryDirectory(prefix="turnpack-") as scratch:
            yield IndexWriter(Path(scratch))

    def add(self, columns: Mapping[IndexColumn, Any]) -> None:
        self._complete &= columns.keys()
        for name in self._complete:
            with open(self._scratch / name, "ab") as file:
                file.write(columns[name])

    def checksums(self) -> Iterator[Any]:
        """Those of all the examples so far, in parts."""
        with open(self._scratch / "checksums", "a+b") as file:
            file.seek(0)
            while data := file.read(2**24):
                yield np.frombuffer(data, _TYPES["checksums"])

    def write(self, folder: Folder, shard_names: Iterable[str]) -> Iterator[str]:
        """Stores each column that all the shards have, and gives its file's name."""
        key = _key(shard_names)
        for column in sorted(self._complete):
            folder.announce(stem := f"index-{column}-{key}")
            name = f"{stem}-{content_digest(self._scratch / column)}.bin"
            folder.write(name, self._scratch / column)
            yield name


def _key(shard_names: Iterable[str]) -> str:
    return xxhash.xxh3_64_hexdigest(" ".join(shard_names).encode())
