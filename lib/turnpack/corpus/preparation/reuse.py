"""Prepares into a folder: once for all callers, going on from finished shards, and never from stale ones.

A shard's name begins with a hash of its rows and of the options, so a shard that can be used again is found by name.
"""

import collections
import contextlib
import dataclasses
import errno
import json
import logging
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from turnpack.chat.format import internals_of
from turnpack.corpus.preparation.shard_maker import ShardMaker
from turnpack.corpus.preparation.workers import Workers, shards_of
from turnpack.corpus.report import Report, bounded, combined
from turnpack.corpus.selection import Selection
from turnpack.corpus.shard import IndexColumn, LoadMedia
from turnpack.corpus.storage.folder import Folder
from turnpack.corpus.storage.manifest import Manifest, check_bytes, load, manifest_if_any, read_manifest
from turnpack.corpus.storage.media import store_processor
from turnpack.corpus.storage.save import Transaction
from turnpack.corpus.storage.shard_file import ShardSummary, StoredShard, finished_shard, shard_file
from turnpack.errors import DataError, RowError, explain
from turnpack.media.sources import KINDS
from turnpack.read.row_blocks import Block, Reader

RULES = 4
"""Raise this whenever the same call could give other examples or columns.

A folder of other rules is made again, and replaced only if its examples stay the same.
"""

_BAD_MANIFEST = ("foreign manifest", "newer format")
_log = logging.getLogger("turnpack")
OTHER_EXAMPLES = "other examples"
_COMPARED: tuple[IndexColumn, ...] = ("checksums", "row_keys")  # all that a state needs, also that of a split


def prepare_folder(
    folder: Folder, reader: Reader, maker: ShardMaker, workers: Workers, version: str | None
) -> Selection:
    reusable = version is not None or not maker.has_functions
    key = _digest(RULES, maker.reuse_key(), version)
    call = _digest(key, reader.signature) if reusable and reader.signature else None
    if unchanged := _unchanged(folder, call, maker):
        return unchanged
    build = _Build(folder, maker, key, call, reusable)
    try:
        with folder.lock(call):
            return _unchanged(folder, call, maker) or build.run(reader, workers)
    except OSError as error:
        if not (isinstance(error, PermissionError) or error.errno == errno.EROFS):
            raise
        if (stored := whole_corpus(folder, manifest_if_any(folder), internals_of(maker.chat).media)) is None:
            raise
    dataclasses.replace(build, writes=False).check(stored, reader, workers)
    return stored


@contextlib.contextmanager
def upgrade_advice(folder: Folder | None, maker: ShardMaker) -> Iterator[None]:
    """Tells an error about the data what to do with the corpus of another release that the folder holds."""
    try:
        yield
    except RowError as error:
        if folder is not None and error.reason not in _BAD_MANIFEST and _of_other_rules(folder, maker):
            error.args = (
                explain(
                    "{}\n{} is left whole, as this release of turnpack did not prepare it and a run may depend on it. "
                    "To finish that run, use turnpack.Corpus.open({!r}) in place of prepare (in a recipe, `frozen: "
                    "true`). To prepare anew, give another folder as {out=}, or delete this one.",
                    error.args[0],
                    folder,
                    str(folder),
                ),
            )
        raise


def _of_other_rules(folder: Folder, maker: ShardMaker) -> Selection | None:
    manifest = manifest_if_any(folder)
    is_other = manifest and manifest.rules != RULES
    return whole_corpus(folder, manifest, internals_of(maker.chat).media) if is_other else None


def _unchanged(folder: Folder, call: str | None, maker: ShardMaker) -> Selection | None:
    try:
        manifest = read_manifest(folder)
        if call is None or manifest.call != call:
            return None
        selection = load(folder, manifest, internals_of(maker.chat).media)
        check_bytes(folder, manifest)
        fresh = all(isinstance(shard, StoredShard) and shard.has_same_media() for shard in selection.shards)
    except DataError as error:
        if error.reason in _BAD_MANIFEST:
            raise
        return None
    return selection if fresh and not lacks_media(manifest.report) else None


class _Job(NamedTuple):
    """One shard's rows. `finished` names a file that an earlier call made of the same rows."""

    stem: str
    blocks: Sequence[Block]
    finished: str | None


class _Result(NamedTuple):
    """`data` is the file's bytes, if the worker could not store them. `spoilt` names a file that it found unusable."""

    summary: ShardSummary
    data: Any = None
    spoilt: str | None = None


@dataclass(frozen=True)
class _WriteShard:
    """The function that workers run."""

    folder: Folder
    maker: ShardMaker
    writes: bool

    def __call__(self, job: _Job) -> _Result:
        found = finished_shard(self.folder, job.finished) if job.finished else None
        if found and not lacks_media(found.report):
            return _Result(found)
        summary, data = shard_file(*self.maker(job.blocks), job.stem)
        if not self.writes:
            return _Result(summary)
        if self.folder.is_shared:
            self.folder.write(summary.entry.name, data)
        return _Result(summary, None if self.folder.is_shared else data, None if found else job.finished)


@dataclass(frozen=True)
class _Build:
    """One call's work in a folder.

    Attributes:
        key: A hash of the options.
        call: A hash of the options and of the source's state, if that can be known.
        reusable: Whether the shards depend on nothing but their rows and `key`.
        writes: Whether it stores what it makes, for which it must hold the folder's lock.
    """

    folder: Folder
    maker: ShardMaker
    key: str
    call: str | None
    reusable: bool
    writes: bool = True

    def run(self, reader: Reader, workers: Workers) -> Selection:
        with Transaction.begin(self.folder) as transaction:
            try:
                stored = _of_other_rules(self.folder, self.maker)
                with contextlib.closing(self._shards(reader, workers, transaction.finished)) as shards:
                    for shard in compared(shards, stored) if stored else shards:
                        transaction.add(shard)
                manifest = self._manifest(transaction)
                if stored and stored.fingerprint != manifest.fingerprint:
                    # Saved states hold the stored one. Without `rules`, later calls compare and keep it too.
                    manifest = dataclasses.replace(manifest, fingerprint=stored.fingerprint, rules=None)
                self.maker.check(manifest.report)
            except BaseException as error:
                if isinstance(error, RowError) or not self.reusable:  # else the next call goes on from these shards
                    transaction.roll_back()
                raise
            transaction.commit(manifest) if manifest.shards else transaction.roll_back()
        return load(self.folder, manifest, internals_of(self.maker.chat).media)

    def check(self, stored: Selection, reader: Reader, workers: Workers) -> None:
        """Raises `DataError` unless the call gives the examples of a corpus that cannot be replaced."""
        try:
            with Transaction.begin(self.folder) as transaction:
                collections.deque(compared(self._shards(reader, workers, transaction.finished), stored), maxlen=0)
        except DataError as error:
            if error.reason != OTHER_EXAMPLES:
                raise
            text = f"{error} {self.folder} is read-only. " + explain(
                "Give another folder as {out=}, or use Corpus.open on this one."
            )
            raise DataError(text, reason=error.reason) from None

    def _shards(self, reader: Reader, workers: Workers, finished: Mapping[str, str]) -> Generator[ShardSummary]:
        """Closing it stops the workers."""
        jobs = self._jobs(reader, finished if self.reusable else {})
        write = _WriteShard(self.folder, self.maker, self.writes)
        shards = map(self._stored, workers(write, jobs))
        return self.maker.surveyed(shards, lambda shard: shard.report)

    def _jobs(self, reader: Reader, finished: Mapping[str, str]) -> Iterator[_Job]:
        has_processor = internals_of(self.maker.chat).media is not None
        for number, blocks in enumerate(shards_of(reader.blocks())):
            homes = sorted({os.path.abspath(os.path.dirname(block.file or "")) for block in blocks})  # of its media
            rows = [block.digest().hex() for block in blocks]
            stem = f"shard-{number:05}-{_digest(self.key, rows, homes if has_processor else None)}"
            if self.writes:
                self.folder.announce(stem)
            yield _Job(stem, blocks, finished.get(stem))

    def _stored(self, result: _Result) -> ShardSummary:
        if result.spoilt:
            text = "The shard %s/%s is damaged or its media have changed, so it is made again."
            _log.warning(text, self.folder, result.spoilt)
        if result.data is not None:
            self.folder.write(result.summary.entry.name, result.data)
        return result.summary

    def _manifest(self, transaction: Transaction) -> Manifest:
        chat, shards, fields = internals_of(self.maker.chat), transaction.entries(), transaction.fields()
        has_media = any(shard.images for shard in shards)
        return Manifest(
            fingerprint=self.maker.fingerprint(transaction.checksums()),
            pad_id=self.maker.chat.pad_id,
            vocabulary=chat.encoder.vocabulary_digest,
            templates=chat.template_sources,
            rules=RULES,
            call=self.call,
            processor=store_processor(self.folder, chat.media, self.key) if has_media else None,
            shards=shards,
            report=bounded(combined(transaction.reports())),
            fields=fields,
        )


def lacks_media(report: Report) -> bool:
    """Rows that were skipped for their media may be good by now."""
    reasons = {f"{fault} {kind}" for fault in ("missing", "broken", "huge") for kind in KINDS}
    reasons |= {"audio too short", "audio too long", "no frames chosen"}
    return not reasons.isdisjoint([*report.dropped, *report.cut])


def _digest(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, default=repr).encode())


def whole_corpus(folder: Folder, manifest: Manifest | None, load_media: LoadMedia | None) -> Selection | None:
    """The stored corpus, unless there is none or it lacks a file."""
    with contextlib.suppress(DataError):
        return load(folder, manifest, load_media) if manifest else None
    return None


def compared(shards: Iterable[ShardSummary], stored: Selection) -> Iterator[ShardSummary]:
    """Passes the shards on, and raises `DataError` as soon as their examples are not the stored ones."""
    if stored.sources:
        raise DataError("The stored corpus is a mixture, which prepare does not make.", reason=OTHER_EXAMPLES)
    columns, start = {name: stored.index_column(name) for name in _COMPARED}, 0
    for shard in shards:
        count = min(shard.entry.examples, len(stored) - start)
        differs = np.any([shard.columns[n][:count] != own[start : start + count] for n, own in columns.items()], 0)
        if differs.any():
            raise _other_examples(stored, start + int(differs.argmax()))
        if count < shard.entry.examples:
            raise _other_examples(stored, len(stored))
        start += count
        yield shard
    if start < len(stored):
        raise _other_examples(stored, start)


def _other_examples(stored: Selection, index: int) -> DataError:
    where = f"from its example {index:,} on ({stored[index].origin})" if index < len(stored) else "past its last one"
    return DataError(
        f"This call gives other examples than the stored corpus has, {where}. The data or the settings "
        "have changed, or turnpack's rules for them have.",
        reason=OTHER_EXAMPLES,
    )
