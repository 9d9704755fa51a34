"""Prepares into a folder: once for all callers, going on from finished shards, and never from stale ones.

A shard's name begins with a hash of its rows and of the recipe, so a shard that can be used again is found
by name. New shards lie beside the earlier corpus until the manifest is replaced, which is the only commit. A
journal lists what turnpack has begun to write, and nothing else is ever deleted.
"""

import dataclasses
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import filelock
import xxhash

from turnpack.chat.format import internals_of
from turnpack.corpus.build.shard_maker import ShardMaker
from turnpack.corpus.build.workers import Workers, shards_of
from turnpack.corpus.corpus import Corpus, fingerprint_of, open_corpus
from turnpack.corpus.report import KINDS_IN_A_SHARD, Report, bounded, combined
from turnpack.corpus.storage import manifest
from turnpack.corpus.storage.manifest import Manifest, read_manifest
from turnpack.corpus.storage.shard_file import (
    Mapped,
    ShardFile,
    finished_shard,
    has_same_images,
    write_shard,
    write_whole,
)
from turnpack.errors import DataError, RowError
from turnpack.rows.decontamination.step import Decontaminate
from turnpack.rows.readers.reader import Reader
from turnpack.rows.readers.row_blocks import Block

RULES = 2
"""Raise this whenever the same call would give other examples, so that stored ones are made again."""

_LOCK, _JOURNAL = ".turnpack-lock", ".turnpack-journal"
_OWN = re.compile(r"(shard|processor)-\d+-\w{16}(-\w{16}\.arrow|-\w{32}\.partial)?")
_PARTIAL = re.compile(r"manifest\.json-[0-9a-f]{32}\.partial")
_log = logging.getLogger("turnpack")

_Done: TypeAlias = tuple[ShardFile, Report]


def prepare_folder(folder: Path, reader: Reader, recipe: ShardMaker, workers: Workers, version: str | None) -> Corpus:
    reusable = version is not None or not (recipe.steps or callable(recipe.reshape.maker))
    key = _recipe_key(recipe, version)
    call = _digest(key, reader.signature) if reusable and reader.signature else None
    if corpus := _unchanged(folder, call, recipe):
        return corpus
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / _LOCK):
        return _unchanged(folder, call, recipe) or _Build(folder, recipe, key, reusable).run(reader, workers, call)


def _unchanged(folder: Path, call: str | None, recipe: ShardMaker) -> Corpus | None:
    try:
        found = read_manifest(folder)
        if call is None or found.call != call:
            return None
        corpus = open_corpus(folder, found, internals_of(recipe.chat).vision)
        pictured = (Mapped(folder / shard.name, shard, None) for shard in found.shards if shard.images)
        fresh = all(has_same_images(mapped(), mapped.entry.images, mapped.path) for mapped in pictured)
    except DataError as error:
        if error.reason in ("foreign manifest", "newer format"):
            raise
        return None
    return corpus if fresh and not _lacks_images(found.report) else None


@dataclass(frozen=True)
class _Write:
    """The function that workers run: one shard's rows to its file."""

    folder: Path
    recipe: ShardMaker

    def __call__(self, job: tuple[str, Sequence[Block]]) -> _Done:
        shard, report = self.recipe(job[1])
        report = bounded(report, KINDS_IN_A_SHARD)
        return write_shard(shard, report, self.folder, job[0]), report


class _Build:
    """One call's work in a folder whose lock it holds."""

    def __init__(self, folder: Path, recipe: ShardMaker, key: str, reusable: bool) -> None:
        self._folder, self._recipe, self._key, self._reusable = folder, recipe, key, reusable
        journal = folder / _JOURNAL
        self._stems = set(journal.read_text().split()) if journal.exists() else set()
        self._before = read_manifest(folder) if (folder / manifest.NAME).exists() else None
        if self._before:  # a copy of the folder may have left the journal behind
            self._stems |= {_stem(shard.name) for shard in self._before.shards}
        self._finished = {_stem(path.name): path for path in folder.glob("shard-*.arrow")} if reusable else {}
        self._order: list[_Done | None] = []

    def run(self, reader: Reader, workers: Workers, call: str | None) -> Corpus:
        try:
            made, names = self._make(reader, workers, call)
            corpus = open_corpus(self._folder, made, internals_of(self._recipe.chat).vision)
        except BaseException as error:
            if isinstance(error, RowError) or not self._reusable:  # else the next call goes on from these shards
                self._undo()
            raise
        if made.shards:
            made.write(self._folder)
            self._clear(names)
        else:
            self._undo()
        return corpus

    def _make(self, reader: Reader, workers: Workers, call: str | None) -> tuple[Manifest, set[str]]:
        """Writes all but the manifest. Also gives the names to keep, with those of shards that have no example."""
        written = iter(list(workers(_Write(self._folder, self._recipe), self._jobs(reader))))
        done = [found or next(written) for found in self._order]
        shards = tuple(shard for shard, _ in done if shard.examples)
        report, chat = bounded(combined(report for _, report in done)), self._recipe.chat
        mapped = (Mapped(self._folder / shard.name, shard, None)() for shard in shards)
        fingerprint = fingerprint_of(mapped, internals_of(chat).fingerprint_settings(), self._recipe.settings())
        processor = self._save_processor() if any(shard.images for shard in shards) else None
        made = Manifest(
            fingerprint, chat.pad_id, internals_of(chat).encoder.vocabulary_digest, call, processor, shards, report
        )
        return made, {processor or "", *(shard.name for shard, _ in done)}

    def _undo(self) -> None:
        """Takes away what this call has written beside an earlier corpus."""
        if self._before:
            self._clear({self._before.processor or "", *(shard.name for shard in self._before.shards)})

    def _jobs(self, reader: Reader) -> Iterator[tuple[str, Sequence[Block]]]:
        for number, blocks in enumerate(shards_of(reader.blocks())):
            homes = sorted({os.path.abspath(os.path.dirname(block.file or "")) for block in blocks})  # of its images
            rows = [block.digest().hex() for block in blocks]
            has_vision = internals_of(self._recipe.chat).vision is not None
            stem = f"shard-{number:05}-{_digest(self._key, rows, homes if has_vision else None)}"
            self._order.append(found := self._usable(stem))
            if not found:
                self._claim(stem)
                yield stem, blocks

    def _usable(self, stem: str) -> _Done | None:
        if stem not in self._finished:
            return None
        if (found := finished_shard(self._finished[stem])) is None:
            _log.warning(
                "The shard %s is damaged or its images have changed, so it is made again.", self._finished[stem]
            )
            return None
        return None if _lacks_images(found[1]) else found

    def _save_processor(self) -> str | None:
        """The earlier corpus may use the same name, so each file appears there only once it is whole."""
        vision = internals_of(self._recipe.chat).vision
        assert vision is not None
        self._claim(name := f"processor-00000-{self._key}")
        partial = self._folder / f"{name}-{uuid.uuid4().hex}.partial"
        try:
            vision.processor().save_pretrained(partial)
        except (AttributeError, TypeError, ValueError) as error:  # as for one that was put together by hand
            _log.warning("The processor cannot be saved (%r), so Corpus.open will need chat=.", error)
            return None
        for file in list(filter(Path.is_file, partial.rglob("*"))):
            (target := self._folder / name / file.relative_to(partial)).parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
        return name

    def _claim(self, stem: str) -> None:
        self._stems.add(stem)
        with open(self._folder / _JOURNAL, "a") as journal:
            journal.write(f"\n{stem}")

    def _clear(self, keep: set[str]) -> None:
        """Deletes what was written here and the corpus does not need. The corpus is whole even if that fails."""
        try:
            for path in list(self._folder.iterdir()):
                own = _stem(path.name) in self._stems and _OWN.fullmatch(path.name)
                if path.name not in keep and (own or _PARTIAL.fullmatch(path.name)):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            write_whole(self._folder / _JOURNAL, "\n".join(sorted(map(_stem, keep))).encode(), manifest.NAME)
        except OSError as error:
            _log.warning("Files that the corpus does not need may be left in %s: %s", self._folder, error)


def _stem(name: str) -> str:
    return "-".join(name.split("-")[:3])


def _lacks_images(report: Report) -> bool:
    """Rows that were skipped for their images may be good by now."""
    return any(reason in ("missing image", "broken image", "huge image") for reason in [*report.dropped, *report.cut])


def _recipe_key(recipe: ShardMaker, version: str | None) -> str:
    maker = recipe.reshape.maker
    functions = [maker if isinstance(maker, str) else maker is not None, len(recipe.steps), version]
    functions += [step.fingerprint for step in (*recipe.steps, *recipe.screens) if isinstance(step, Decontaminate)]
    normalize = dataclasses.asdict(recipe.normalize)
    normalize["media_folder"] = normalize["media_folder"] and os.path.abspath(
        os.path.expanduser(normalize["media_folder"])
    )
    reading = [recipe.reshape.columns, normalize, recipe.on_error]
    return _digest(
        RULES, internals_of(recipe.chat).reuse_key(recipe.chat.pad_id), recipe.settings(), functions, reading
    )


def _digest(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, default=repr).encode())
