"""Which data files a path, a glob, a folder or a zip archive holds. What is passed over is logged."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from turnpack.errors import DataError
from turnpack.rows.limits import listed
from turnpack.rows.readers.files import File
from turnpack.rows.readers.locations import EXTENSION
from turnpack.rows.readers.splits import ALL, has_word, in_split, log_unread, split_of

_Found: TypeAlias = list[tuple[str, File]]
"""Files, each after the part of its path that may name its split."""

_HIDDEN = re.compile(r"(^|/)([._]|~\$|dataset_infos?\.json$)")
_DOTTED = re.compile(r"(^|/)\.")
_OF_TOOLS = re.compile(r"(^|/)(\._|\.[^/]*/|__MACOSX/|__pycache__/|~\$|dataset_infos?\.json$)")
_NO_ROWS = re.compile(
    r"(^|/)\.?[^./]*$|(^|/)(readme|licen[sc]e|requirements)\.txt$"
    r"|\.(md|py|ipynb|sh|toml|ya?ml|cff|lock|crc|png|jpe?g|gif|webp|bmp|tiff?|svg)$",
    re.IGNORECASE,
)
_OFTEN_COPIES = re.compile(r"\.(txt|xlsx)(\.\w+)?$", re.IGNORECASE)
_SHARD = re.compile(r"shard-\d{5,}-[0-9a-f]{16}-([0-9a-f]{16}\.arrow|[0-9a-f]{32}\.partial)")


def find_files(locations: Sequence[str], split: str | None) -> list[File]:
    """The files of each location in turn, sorted by name. A folder or archive with several splits gives `train`."""
    found = [entry for location in locations for entry in _at(location, split)]
    if split is None:
        return [file for _, file in found]
    if all(file.kind == "xlsx" and not split_of(name) and not has_word(name, split) for name, file in found):
        return [dataclasses.replace(file, sheets=split) for _, file in found]
    chosen = in_split(found, split, ", ".join(locations))
    return [dataclasses.replace(file, sheets=ALL) if split == ALL else file for _, file in chosen]


def unpacked(name: str, file: File) -> _Found:
    """The data files of a zip archive. Any other file stands for itself."""
    if not file.name.lower().endswith(".zip"):
        return [(name, file)]
    members = file.members()
    visible = [member for member in members if not _HIDDEN.search(member)]
    if file.kind and len(visible) == 1:  # a compressed file, whatever its member is called
        return [(name, dataclasses.replace(file, member=visible[0]))]
    top = os.path.commonpath([os.path.dirname(member) for member in visible] or [""])
    named = [
        (member.removeprefix(f"{top}/"), dataclasses.replace(file, name=f"{file.name}/{member}", member=member))
        for member in members
    ]
    found = _data_files(named, file.name, _HIDDEN, any_kind=True)
    if file.kind and not found:
        text = f"{file.name} holds {len(visible)} files, none with the ending of a data file. Unpack and rename them."
        raise DataError(text, reason="unreadable file")
    _refuse_copies(found, file.name)
    if any(split_of(inner) for inner, _ in found):
        return found
    return [(f"{name}/{member.member}", member) for _, member in found]


def _at(location: str, split: str | None) -> _Found:
    fs, path = fsspec.url_to_fs(location)
    folder = fs.isdir(path)
    if fs.isfile(path):
        named = files = [(os.path.basename(path), _file(fs, path, location))]
    else:
        base = path.rstrip("/") if folder else os.path.dirname(re.split(r"[*?\[]", path)[0])
        paths = sorted(_paths(fs, base, None if folder else path))
        named = _unprepared([(one[len(base) :].lstrip("/"), _file(fs, one, location)) for one in paths], location)
        # A glob may ask for what a folder hides, but no wildcard means a hidden file.
        hidden = _HIDDEN if folder or os.path.basename(path).startswith("*") else _DOTTED
        files = _data_files(named, location, hidden, any_kind=folder or not EXTENSION.search(path))
        files = _once(files, location)
    if folder:
        _refuse_copies(files, location)
    parts = [(file.name, members) for name, file in files if (members := unpacked(name, file))]
    if not parts:
        seen = f" It has {listed(name for name, _ in named)}, in no known format." if named else ""
        raise DataError(f"Found no data file at {location}.{seen} Check the path.", reason="no such file")
    if folder:
        parts = [(location, [entry for _, members in parts for entry in members])]
    return [entry for where, members in parts for entry in (members if split else in_split(members, None, where))]


def _paths(fs: Any, base: str, pattern: str | None) -> Iterable[str]:
    """The files under `base` that match a glob, or all of them."""
    if not isinstance(fs, LocalFileSystem):
        return filter(fs.isfile, fs.glob(pattern)) if pattern else fs.find(base)
    depth = pattern[len(base) :].strip("/").count("/") if pattern and "**" not in pattern else None
    paths = _walk(base or "/", depth, frozenset())
    return filter(re.compile(glob_translate(pattern)).match, paths) if pattern else paths


def _walk(folder: str, depth: int | None, above: frozenset[str]) -> Iterator[str]:
    """Follows links to folders, which fsspec does not, except those that lead back up."""
    real = os.path.realpath(folder)
    if not os.path.isdir(folder) or any(os.path.commonpath([real, other]) == real for other in above):
        return
    if not os.access(folder, os.R_OK):
        log_unread(os.path.dirname(folder), [os.path.basename(folder)], "such a folder cannot be read")
        return
    for entry in list(os.scandir(folder)):
        if not os.path.isdir(entry):
            yield entry.path
        elif depth != 0:
            yield from _walk(entry.path, depth and depth - 1, above | {real})


def _file(fs: Any, path: str, location: str) -> File:
    if not isinstance(fs, LocalFileSystem):
        return File(fs, path, fs.unstrip_protocol(path))
    return File(fs, path, path if os.path.isabs(os.path.expanduser(location)) else os.path.relpath(path))


def _data_files(named: _Found, where: str, hidden: re.Pattern[str], *, any_kind: bool) -> _Found:
    """With `any_kind`, no ending was asked for, so notes and copies may lie among the data."""
    named = [(name, file) for name, file in named if not (_OF_TOOLS.search(name) and hidden.search(name))]
    known = [
        (name, file) for name, file in named if EXTENSION.search(name) and not (any_kind and _NO_ROWS.search(name))
    ]
    unknown = [name for name, _ in named if not EXTENSION.search(name) and not _NO_ROWS.search(name)]
    log_unread(where, unknown, "that is no known format")
    found = _without(known, [name for name, _ in known if hidden.search(name)], where, "such a name hides a file")
    found = _without(found, [name for name, file in found if file.is_broken_link()], where, "such a link leads nowhere")
    nested = [name for name, file in found if file.member and name.lower().endswith(".zip")]
    found = _without(found, nested, where, "an archive in an archive is not opened")
    if not any_kind:
        return found
    extras = [name for name, file in found if _OFTEN_COPIES.search(name) or not file.kind]
    if len(extras) == len(found):
        extras = [name for name, file in found if file.kind == "txt" and not file.has_tabs()]
    return _without(found, extras, where, "such files are often notes or copies. To read one, give its path")


def _once(found: _Found, where: str) -> _Found:
    """Without the links to files that are there under their own name and in the same split."""
    local = [(name, file.path) for name, file in found if isinstance(file.fs, LocalFileSystem)]
    own = {os.path.realpath(path): name for name, path in reversed(local) if not os.path.islink(path)}
    same = ((name, own.get(os.path.realpath(path), name)) for name, path in local)
    repeats = [name for name, other in same if other != name and split_of(other) == split_of(name)]
    return _without(found, repeats, where, "such a link leads to a file that is read already")


def _without(found: _Found, names: Sequence[str], where: str, why: str) -> _Found:
    log_unread(where, names, why)
    left_out = set(names)
    return [(name, file) for name, file in found if name not in left_out]


def _unprepared(named: _Found, location: str) -> _Found:
    """Without the files of a prepared corpus, which may lie among the data that it was made from."""
    homes = {os.path.dirname(name) for name, _ in named if _SHARD.fullmatch(os.path.basename(name))}
    if not homes:
        return named
    within = "|".join(re.escape(f"{home}/" if home else "") for home in homes)
    others = r"manifest\.json(-\w+\.partial)?|processor-\d+-\w{16}.*/.*|(index|selection|plan)-[\w-]+\.(bin|partial)"
    own = re.compile(rf"({within})({_SHARD.pattern}|{others})")
    rest = [(name, file) for name, file in named if not own.fullmatch(name)]
    if any(EXTENSION.search(name) for name, _ in rest):
        return rest
    text = f"{location} holds a prepared corpus, not rows. Open it with Corpus.open, or give the data it was made from."
    raise DataError(text, reason="no such file")


def _refuse_copies(found: _Found, folder: str) -> None:
    first: dict[str, str] = {}
    for name, _ in found:
        if (other := first.setdefault(EXTENSION.sub("", name), name)) != name:
            raise DataError(
                f"{folder} has both {other} and {name}, which may hold the same rows. Name the files with a glob.",
                reason="unclear folder",
            )
