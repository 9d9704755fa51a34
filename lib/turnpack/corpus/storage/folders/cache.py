"""Files that the processes of one machine share, up to a limit. The least recently used are deleted first."""

import contextlib
import os
import re
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import filelock

from turnpack.corpus.storage.folders.folder import map_file

_DEFAULT_LIMIT = "100GB"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_OWN = re.compile(r"(shard|index|selection|plan)-[\w-]+\.(arrow|bin)")
_SLOTS = 64  # files that can be fetched at once. Each slot has a lock and a partial file.
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Cache:
    """A name must stand for one content, whichever corpus it belongs to.

    Attributes:
        path: A local folder.
        limit: The most bytes that its files take together, not counting those that are still being fetched.
    """

    path: Path
    limit: int

    @staticmethod
    def at(path: str | os.PathLike[str] | None = None, limit: int | str | None = None) -> "Cache":
        """The environment gives what is not given here."""
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "turnpack")
        folder = Path(path or os.environ.get("TURNPACK_CACHE") or usual).expanduser().absolute()
        if limit is None:
            return Cache(
                folder, _bytes("TURNPACK_CACHE_LIMIT", os.environ.get("TURNPACK_CACHE_LIMIT") or _DEFAULT_LIMIT)
            )
        return Cache(folder, _bytes("cache_limit", limit))

    def mapped(self, name: str, write: Callable[[IO[bytes]], None], is_whole: Callable[[Path], bool]) -> Any:
        """The file's mapped bytes. If it is missing or damaged, one process calls `write` while the others wait."""
        if (found := self._found(name, is_whole)) is not None:
            return found
        slot = zlib.crc32(name.encode()) % _SLOTS
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock(f"{slot:02}"):
            if (found := self._found(name, is_whole)) is not None:
                return found
            partial = self.path / f".turnpack-{slot:02}.partial"
            try:
                with open(partial, "w+b") as file:
                    write(file)
                data = map_file(partial)
                self._keep(partial, name, data.size)
                return data
            finally:
                partial.unlink(missing_ok=True)

    def touch(self, name: str) -> None:
        """Marks the file as just used."""
        with contextlib.suppress(OSError):  # it is gone, or another user's
            os.utime(self.path / name)

    def names(self) -> set[str]:
        return set(os.listdir(self.path)) if self.path.is_dir() else set()

    def _found(self, name: str, is_whole: Callable[[Path], bool]) -> Any:
        try:
            found = map_file(self.path / name) if is_whole(self.path / name) else None
        except FileNotFoundError:
            return None
        self.touch(name)
        return found

    def _lock(self, label: str) -> filelock.BaseFileLock:
        return filelock.FileLock(self.path / f".turnpack-{label}.lock")

    def _keep(self, partial: Path, name: str, size: int) -> None:
        """A file over the limit is not kept, and lasts only as long as it is mapped."""
        if size > self.limit:
            return
        with self._lock("all"):
            (self.path / name).unlink(missing_ok=True)
            self._make_room(size)
            partial.replace(self.path / name)

    def _make_room(self, size: int) -> None:
        files = []
        for entry in os.scandir(self.path):
            with contextlib.suppress(FileNotFoundError):
                if _OWN.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
                elif _is_abandoned(entry):
                    os.unlink(entry)
        excess = sum(taken for _, taken, _ in files) + size - self.limit
        for _, taken, path in sorted(files):
            if excess <= 0:
                return
            Path(path).unlink(missing_ok=True)
            excess -= taken


def _is_abandoned(entry: os.DirEntry[str]) -> bool:
    is_partial = entry.name.startswith(".turnpack-") and entry.name.endswith(".partial")
    return is_partial and time.time() - entry.stat().st_mtime > _ABANDONED_SECONDS


def _bytes(name: str, given: object) -> int:
    """
    >>> _bytes("limit", "1.5 GB"), _bytes("limit", "2MiB"), _bytes("limit", 1000)
    (1500000000, 2097152, 1000)
    """
    found = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d+)?) *([kmgt]i?)?b?", str(given).strip().lower())
    if not found:
        raise ValueError(f"{name} is {given!r}, but it must be a number of bytes or a size such as '50GB'.")
    return int(float(found[1]) * _UNITS[found[2] or ""])
