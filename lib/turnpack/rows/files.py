"""Which files a path, glob or folder names, and the blocks of rows in each."""

import contextlib
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from turnpack.errors import DataError
from turnpack.rows.blocks import Block
from turnpack.rows.csv_files import csv_blocks
from turnpack.rows.json_files import document_blocks, has_one_row_a_line, line_blocks
from turnpack.rows.tables import arrow_blocks, parquet_blocks

_KINDS = ("jsonl", "ndjson", "json", "parquet", "pq", "arrow", "feather", "csv", "tsv")
_CODECS = {"gz": "gzip", "bz2": "bz2", "xz": "xz", "zip": "zip", "zst": "zstd", "zstd": "zstd"}
_EXTENSION = re.compile(rf"\.({'|'.join(_KINDS)})(?:\.({'|'.join(_CODECS)}))?$", re.IGNORECASE)
_NOT_DATA = re.compile(r"(^|/)([._]|dataset_infos?\.json$)")
_SPLITS = ("train", "validation", "valid", "val", "dev", "eval", "test")


@dataclass(frozen=True)
class File:
    """A data file. `name` is what errors and origins call it."""

    fs: Any
    path: str
    name: str

    def stamp(self) -> str:
        """Changes whenever the file may have. Unlike the time of modification, `ctime` cannot be set back."""
        if not isinstance(self.fs, LocalFileSystem):
            return f"{self.name} {self.fs.ukey(self.path)}"
        stat = os.stat(self.path)
        return f"{self.name} {self.path} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"

    def blocks(self, expected: Collection[str], lazy: bool) -> Iterator[Block]:
        if not (extension := _EXTENSION.search(self.path.lower())):
            raise DataError(
                f"Cannot tell the format of {self.name}. End its name in one of .{', .'.join(_KINDS)}, "
                f"followed by one of .{', .'.join(_CODECS)} if it is compressed.",
                reason="unknown format",
            )
        kind, codec = extension[1], _CODECS.get(extension[2])
        try:
            yield from self._blocks(kind, codec, expected, lazy)
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise DataError(f"Cannot read {self.name}: {error}.", reason="unreadable file") from None

    def _blocks(self, kind: str, codec: str | None, expected: Collection[str], lazy: bool) -> Iterator[Block]:
        if "json" in kind:
            with self._open(codec) as stream:
                kind = "lines" if has_one_row_a_line(stream, claimed=kind != "json") else "document"
        with self._open(codec) as stream:
            match kind:
                case "lines":
                    in_place = lazy and not codec and isinstance(self.fs, LocalFileSystem)
                    yield from line_blocks(stream, self.name, self.path if in_place else None)
                case "document":
                    yield from document_blocks(stream, self.name)
                case "csv" | "tsv":
                    yield from csv_blocks(stream, self.name, expected)
                case "parquet" | "pq":
                    yield from parquet_blocks(stream, self.name)
                case _:
                    yield from arrow_blocks(stream, self.name)

    @contextlib.contextmanager
    def _open(self, codec: str | None) -> Iterator[IO[bytes]]:
        zstd = codec == "zstd"  # fsspec would need a further package for it
        with self.fs.open(self.path, "rb", compression=None if zstd else codec) as stream:
            yield io.BufferedReader(pa.CompressedInputStream(stream, codec)) if zstd else stream


def is_hub_name(location: str) -> bool:
    shaped = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", location)
    return bool(shaped) and not _EXTENSION.search(location) and not os.path.exists(location)


def find_files(location: str, split: str | None) -> list[File]:
    """The files that `location` names, sorted. A folder with files of several splits gives `train`."""
    fs, path = fsspec.url_to_fs(location)

    def file(found: str) -> File:
        if not isinstance(fs, LocalFileSystem):
            return File(fs, found, fs.unstrip_protocol(found))
        return File(fs, found, found if os.path.isabs(os.path.expanduser(location)) else os.path.relpath(found))

    if fs.isfile(path):
        paths, names = [path], [os.path.basename(path)]
    elif fs.isdir(path):
        inside = {found: found[len(path) :].lstrip("/") for found in sorted(fs.find(path))}
        paths = [p for p, name in inside.items() if _EXTENSION.search(name) and not _NOT_DATA.search(name)]
        names = [inside[found] for found in paths]
        split = split or ("train" if len(_splits_in(names)) > 1 else None)
    else:
        paths = sorted(found for found in fs.glob(path) if fs.isfile(found))
        names = [os.path.basename(found) for found in paths]
    if not paths:
        raise DataError(f"Found no data file at {location}. Check the path.", reason="no such file")
    if split is None or (split == "train" and not _splits_in(names)):
        return [file(found) for found in paths]
    if chosen := [file(found) for found, name in zip(paths, names, strict=True) if _names_split(name, split)]:
        return chosen
    raise DataError(
        f"No file at {location} has the split {split!r} in its name; found {', '.join(names[:8])}. "
        "Change split=, or name the file.",
        reason="no such split",
    )


def _names_split(name: str, split: str) -> bool:
    return bool(re.search(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])", name.lower()))


def _splits_in(names: Sequence[str]) -> set[str]:
    return {split for split in _SPLITS if any(_names_split(name, split) for name in names)}
