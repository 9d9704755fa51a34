"""Data files: their bytes, unpacked and in UTF-8, and the reader that their names choose."""

import codecs
import contextlib
import dataclasses
import io
import itertools
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import IO, Any

from fsspec.compression import compr
from fsspec.implementations.local import LocalFileSystem

from turnpack.errors import DataError, explain
from turnpack.limits import not_utf8
from turnpack.read.json_files import json_blocks
from turnpack.read.names import CODECS, EXTENSION, KINDS
from turnpack.read.row_blocks import Block, as_part
from turnpack.read.text_tables import card_csv_blocks, csv_blocks
from turnpack.stores import files as stores
from turnpack.stores.urls import ServiceError
from turnpack.values import Origin

UTF_8 = "utf-8"
_HEAD_BYTES = 2**16
_BUFFER_BYTES = 2**18  # of a text file. Its reader may look at so many before it takes any


@dataclass(frozen=True)
class Settings:
    """How files are read.

    Attributes:
        expected: The columns that a row may have, in lower case. They show where a table's header is.
        encoding: That of text files.
        separator: The separator of cells, where a Hub card gives it.
        csv_options: A card's further options for `pandas.read_csv`.
    """

    expected: Collection[str]
    encoding: str = UTF_8
    separator: str | None = None
    csv_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class File:
    """A data file.

    Attributes:
        name: What errors and origins call it, which never has the secrets of a URL. Its ending tells the format.
        member: Its name in the archive, if `path` is a zip archive.
        sheets: The split that chooses among a workbook's sheets.
    """

    fs: Any = field(repr=False)
    path: str = field(repr=False)
    name: str
    member: str | None = None
    sheets: str | None = None

    @property
    def kind(self) -> str | None:
        extension = EXTENSION.search(self.name.lower())
        return extension[1] if extension else None

    @property
    def codec(self) -> str | None:
        extension = EXTENSION.search(self.name.lower())
        return CODECS.get(extension[2]) if extension else None

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def members(self) -> list[str]:
        """The files in this zip archive."""
        with _faults(self.name), _stored(self) as stream, zipfile.ZipFile(stream) as archive:
            return sorted(name for name in archive.namelist() if not name.endswith("/"))

    def is_broken_link(self) -> bool:
        return self.is_local and not os.path.exists(self.path)

    def head(self) -> bytes:
        """Its first bytes, unpacked."""
        with _faults(self.name), _archive(self) as archive, _stored(self, archive) as stored:
            return _unpacked(stored, self.codec).read(_HEAD_BYTES)


def file_blocks(files: Iterable[File], settings: Settings, lazy: bool) -> Iterator[Block]:
    """With `lazy`, blocks refer to their file where they can. An archive is opened once for all its members."""
    groups = [list(group) for _, group in itertools.groupby(files, lambda file: file.path)]
    sizes = [max(_local_size(group[0]), 1) for group in groups]  # remote files count alike, which spares requests
    before, total = 0.0, sum(sizes)
    for together, size in zip(groups, sizes, strict=True):
        share = size / total / len(together)
        with _faults(together[0].name), _archive(together[0]) as archive:
            for file in together:
                yield from as_part(_measured_blocks(file, archive, settings, lazy), before, share)
                before += share


def _local_size(file: File) -> int:
    return os.path.getsize(file.path) if file.is_local and os.path.exists(file.path) else 0


def _measured_blocks(file: File, archive: zipfile.ZipFile | None, settings: Settings, lazy: bool) -> Iterator[Block]:
    """Unless its format counts its rows, a file's progress is the position in its stored, maybe compressed, bytes."""
    with _faults(file.name), _stored(file, archive) as stored:
        if archive and file.member:
            size = archive.getinfo(file.member).file_size
        else:
            size = _local_size(file) if file.is_local else stored.raw.size
        for block in _blocks(file, _unpacked(stored, file.codec), settings, lazy):
            if block.progress is None and size:
                block = dataclasses.replace(block, progress=1.0 if stored.closed else min(stored.tell() / size, 1))
            yield block


def _blocks(file: File, stream: IO[bytes], settings: Settings, lazy: bool) -> Iterator[Block]:
    kind, name, expected = file.kind, file.name, settings.expected
    if kind in ("jsonl", "ndjson", "json", "traj"):
        in_place = lazy and file.is_local and not (file.codec or file.member) and settings.encoding == UTF_8
        local = file.path if in_place else None
        return json_blocks(_as_utf8(stream, settings.encoding, name), name, expected, kind, local)
    if kind in ("csv", "tsv", "txt"):
        text = _as_utf8(stream, settings.encoding, name)
        if settings.csv_options:
            return card_csv_blocks(text, name, settings.csv_options)
        return csv_blocks(text, name, expected, kind, settings.separator)
    if kind is None:
        raise DataError(
            f"Cannot tell the format of {name}. Save it as one of .{', .'.join(KINDS)} and end its name "
            f"so, followed by one of .{', .'.join(CODECS)} if it is compressed.",
            reason="unknown format",
        )
    seekable = io.BytesIO(stream.read()) if file.codec or file.member else stream
    if kind == "xlsx":
        from turnpack.read.excel import workbook_blocks

        return workbook_blocks(seekable, name, expected, file.sheets)
    from turnpack.read.arrow_tables import arrow_blocks, parquet_blocks

    return (parquet_blocks if kind in ("parquet", "pq") else arrow_blocks)(seekable, name)


def _stored(file: File, archive: zipfile.ZipFile | None = None) -> AbstractContextManager[Any]:
    """Its bytes, which may be compressed. Without `archive`, those of the whole archive that it is in."""
    if not (archive and file.member):
        return open(file.path, "rb") if file.is_local else stores.opened(file.fs, file.path)
    try:
        return archive.open(file.member)
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise DataError(f"Cannot open {file.name}: {error}. Unpack it.", reason="unreadable file") from None


@contextlib.contextmanager
def _archive(file: File) -> Iterator[zipfile.ZipFile | None]:
    if file.member is None:
        yield None
    else:
        with _stored(file) as stream, zipfile.ZipFile(stream) as archive:
            yield archive


def _unpacked(stored: IO[bytes], codec: str | None) -> IO[bytes]:
    if codec == "zstd":  # fsspec would need a further package
        import pyarrow as pa

        return pa.CompressedInputStream(stored, "zstd")
    return compr[codec](stored, mode="rb") if codec else stored


@contextlib.contextmanager
def _faults(name: str) -> Iterator[None]:
    try:
        yield
    except ServiceError:
        raise
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        text = f"Cannot read {name}: {error}. Check that it is whole, and is what its name says."
        raise DataError(text, reason="unreadable file") from None


def encoding_name(encoding: str | None) -> str:
    """One name for all spellings of an encoding. A byte-order mark is passed over in any case."""
    try:
        "".encode(encoding or UTF_8)
    except (LookupError, TypeError):
        text = explain(
            "{encoding} is unknown. Use one of Python's names, such as 'utf-8', 'cp1252' or 'utf-16'.",
            encoding=encoding,
        )
        raise ValueError(text) from None
    return codecs.lookup(encoding or UTF_8).name.replace("utf-8-sig", UTF_8)


def _as_utf8(stream: Any, encoding: str, name: str) -> io.BufferedReader:
    """UTF-8 is left to the readers, so that a bad byte spoils only its own row."""
    text = io.BufferedReader(stream if encoding == UTF_8 else _Recoded(stream, encoding, name), _BUFFER_BYTES)
    if encoding == UTF_8 and (wide := re.search(b"[\x00\xfe\xff]", text.peek()[:2])):  # no row of it could be read
        raise not_utf8(wide[0][0]).at(Origin(0, name, 1))
    return text


class _Recoded(io.RawIOBase):
    def __init__(self, stream: IO[bytes], encoding: str, name: str) -> None:
        self._texts = codecs.iterdecode(iter(lambda: stream.read(_BUFFER_BYTES), b""), encoding)
        self._encoding, self._name, self._line, self._ready = encoding, name, 1, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._ready.readinto(buffer):
            return count
        try:
            text = next(self._texts, "")
            self._ready = io.BytesIO(text.encode())
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                self._line += error.object[: error.start].count(b"\n")
            why = explain(
                "The file is not in {encoding}: {}. Name the encoding that it was saved in.",
                error,
                encoding=self._encoding,
            )
            raise DataError(why, reason="wrong encoding", origin=Origin(0, self._name, self._line)) from None
        self._line += text.count("\n")
        return self._ready.readinto(buffer)
