"""A recipe's sources, split and mixed into its train, validation and test parts, and the folders that hold them.

Under `out` there is a folder for each source, and with `store_plan` one for each part.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import fsspec
import numpy as np
import xxhash

from turnpack.chat.format import ChatFormat
from turnpack.corpus.corpus import Corpus, selection_of
from turnpack.corpus.mix import mix
from turnpack.corpus.preparation.reuse import lacks_media
from turnpack.corpus.split import Splits, kept_together, split
from turnpack.corpus.storage.manifest import Manifest, manifest_if_any
from turnpack.corpus.storage.remote import folder_at
from turnpack.corpus.storage.save import save
from turnpack.corpus.storage.shard_file import StoredShard
from turnpack.errors import DataError
from turnpack.recipe.sections import Arguments
from turnpack.values import Ints

_STAMP = ".turnpack-recipe"


def split_sources(corpora: Mapping[str, Corpus], arguments: Arguments | None) -> list[Splits]:
    """Each source's parts. A chat or a prompt that several sources hold is on one side in all of them."""
    if arguments is None:
        return [Splits(corpus, corpus[:0], corpus[:0]) for corpus in corpora.values()]
    parts = [split(corpus, **arguments) for corpus in corpora.values()]
    if arguments.get("by") is not None or sum(map(bool, corpora.values())) < 2:  # then a side follows from the key
        return parts
    wholes = [selection_of(corpus) for corpus in corpora.values()]
    sides = _agreed(mixed(corpora, {}), np.concatenate(list(map(_sides, corpora.values(), parts))))
    return [
        Splits(*(Corpus(whole.select(np.flatnonzero(own == side))) for side in range(len(Splits._fields))))
        for whole, own in zip(wholes, np.split(sides, np.cumsum(list(map(len, wholes)))[:-1]), strict=True)
    ]


def mixed(corpora: Mapping[str, Corpus], arguments: Arguments) -> Corpus:
    """Without weights each example is there once, and a source that has none keeps its place."""
    if arguments.get("weights") is not None or arguments.get("phases") is not None:
        return mix(corpora, **arguments)
    sizes = {name: len(selection_of(corpus).group_starts) - 1 for name, corpus in corpora.items()}
    if not any(sizes.values()):
        return next(iter(corpora.values()))
    return mix(corpora, **{**arguments, "weights": sizes, "by": "examples"})


def _sides(corpus: Corpus, parts: Sequence[Corpus]) -> Ints:
    """The number of each example's part."""
    places = selection_of(corpus).places
    return np.select([np.isin(places, selection_of(part).places) for part in parts], list(range(len(parts))))


def _agreed(together: Corpus, sides: Ints) -> Ints:
    """Where the sources have put a family on different sides, all of it goes to the first of them."""
    whole, (_, validation, test) = selection_of(together), np.bincount(sides, minlength=3) / len(sides)
    assert whole.source_ids is not None
    _, firsts, families = np.unique(kept_together(whole, validation, test), return_index=True, return_inverse=True)
    is_shared = np.bincount(families, whole.source_ids != whole.source_ids[firsts][families]) > 0
    earliest = sides[firsts]
    np.minimum.at(earliest, families, sides)
    return np.where(is_shared[families], earliest[families], sides)


@dataclass(frozen=True)
class CorpusFolder:
    """A path or a URL that may hold a corpus, and the arguments of its file system."""

    location: str
    options: Mapping[str, Any] | None

    def manifest(self) -> Manifest | None:
        return manifest_if_any(folder_at(self.location, self.options))

    def state(self) -> tuple[str, str] | None:
        """Stays the same as long as `prepare` only opens the corpus. `None` if that would not happen."""
        with contextlib.suppress(DataError):
            if (manifest := self.manifest()) and manifest.call:
                Corpus.open(self.location, storage_options=self.options)
                return manifest.call, manifest.key
        return None

    def stamp(self, corpus: Corpus, model: str, source: str) -> None:
        """Notes that these signatures have given this corpus. One with media depends on further files."""
        stamp = _Stamp(model, source, _identity(corpus))
        if not (corpus.has_media or lacks_media(corpus.report)) and stamp != self._stamp():
            with contextlib.suppress(OSError):  # a folder that is read-only serves as well, only more slowly
                folder_at(self.location, self.options).write(_STAMP, " ".join(stamp).encode())

    def if_stamped(self, model: str | None, source: str | None = None) -> Corpus | None:
        """The corpus, if it is whole, and was made with the model and the source of these signatures."""
        with contextlib.suppress(DataError):
            if (stamp := self._stamp()) and stamp.model == model and source in (None, stamp.source):
                corpus = Corpus.open(self.location, storage_options=self.options)
                return corpus if stamp.corpus == _identity(corpus) else None
        return None

    def copy_of(self, part: Corpus, chat: Callable[[], ChatFormat], *, frozen: bool) -> Corpus:
        """The part as it lies here. It is copied again unless it was copied from the very same shards.

        A fingerprint does not tell, as it stays the same when the source or its media move.
        """
        shards = _shards_digest(part)
        with contextlib.suppress(DataError):  # it is damaged
            if (manifest := self.manifest()) and (frozen or (shards and manifest.call == shards)):
                found = self._open(chat)
                if (found.fingerprint, found.report) == (part.fingerprint, part.report):
                    return found
        save(selection_of(part), folder_at(self.location, self.options), overwrite=True, call=shards)
        return self._open(chat)

    def remove(self) -> None:
        """Deletes the folder if it holds a corpus."""
        with contextlib.suppress(DataError, FileNotFoundError):  # it is not ours, or another rank is deleting it
            if self.manifest():
                files, path = fsspec.url_to_fs(self.location, **(self.options or {}))
                files.rm(path, recursive=True)

    def _open(self, chat: Callable[[], ChatFormat]) -> Corpus:
        """Only media need the model, whose processor they go through."""
        corpus = Corpus.open(self.location, storage_options=self.options)
        return Corpus.open(self.location, chat=chat(), storage_options=self.options) if corpus.has_media else corpus

    def _stamp(self) -> "_Stamp | None":
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError, TypeError, ValueError):
            return _Stamp(*folder_at(self.location, self.options).read(_STAMP).decode().split())
        return None


class _Stamp(NamedTuple):
    model: str
    source: str
    corpus: str


def _identity(corpus: Corpus) -> str:
    return f"{corpus.fingerprint}-{_shards_digest(corpus)}"


def _shards_digest(part: Corpus) -> str | None:
    """A stored shard's name has the checksum of its bytes, origins and paths included. One in memory has no name."""
    shards = selection_of(part).shards
    names = [shard.entry.name for shard in shards if isinstance(shard, StoredShard)]
    return xxhash.xxh3_64_hexdigest(" ".join(names).encode()) if len(names) == len(shards) else None
