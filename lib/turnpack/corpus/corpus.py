"""Corpus: examples with known lengths, an account of their rows, and a fingerprint."""

import dataclasses
import functools
import json
import logging
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sized
from pathlib import Path
from typing import Any, overload

import numpy as np
import xxhash

from turnpack.batching.table import Tabulated, checked, origin_of, table_of
from turnpack.chat.format import ChatFormat, internals_of
from turnpack.chat.vision import Vision
from turnpack.corpus.report import Count, Report, SourceReport, by_source, combined, measured
from turnpack.corpus.selection import Selection
from turnpack.corpus.shard import Details, Piece, Shard, checksum, make_shard
from turnpack.corpus.storage.manifest import Manifest, read_manifest
from turnpack.corpus.storage.shard_file import Mapped
from turnpack.errors import DataError, require_count
from turnpack.progress import progress
from turnpack.rows.readers.open_rows import DROPPED_BY_USER, is_instance
from turnpack.values import Example, Ints, Pixels, element_of

_log = logging.getLogger("turnpack")


class Corpus(Tabulated[Selection]):
    """A sequence of Examples. Made by `prepare`, `Corpus.open`, `Corpus.from_examples`, `split` and `mix`."""

    @staticmethod
    def open(folder: str | os.PathLike[str], *, chat: ChatFormat | None = None) -> "Corpus":
        """Maps what `prepare(..., out=folder)` wrote. Raises `DataError` if it is unfinished or damaged.

        Images go through the processor that is stored with them, or through that of `chat`.
        """
        path = Path(folder).expanduser().absolute()
        return open_corpus(path, read_manifest(path), internals_of(chat).vision if chat else None)

    @staticmethod
    def from_examples(examples: Iterable[Example | None], *, pad_id: int | None = None) -> "Corpus":
        """Runs a lazy chain once, or takes a list. What is `None` or has nothing to train is counted as dropped.

        >>> Corpus.from_examples([Example([5, 6, 2], [0, 1, 1]), None]).report.rows_dropped
        1
        """
        if pad_id is not None:
            require_count("pad_id", pad_id, 0)
            pad_id = int(pad_id)
        elements: Any = examples
        total = len(examples) if isinstance(examples, Sized) else None
        if is_instance(examples, "grain", "MapDataset"):  # by index, as Grain's iterator passes over `None`
            elements = map(functools.partial(element_of, examples), range(len(elements)))
        pieces, reports, pixels = [], [], None
        for index, element in enumerate(progress(elements, "preparing", total=total)):
            example = None if element is None else checked(element, index)
            if example is None or not example.weights[1:].any():
                reason = DROPPED_BY_USER if example is None else "nothing to train"
                reports.append(Report(1, dropped={reason: Count(1, (index,), "")}))
            else:
                pieces.append(_piece(example, index))
                pixels = example.media.load if example.media else pixels
        shard = make_shard(pieces, pixels)
        accounts = combined([Report(len(pieces)), *reports])
        return announced(Corpus(Selection([(len(shard), shard)], accounts, fingerprint_of([shard]), pad_id, None)))

    @property
    def fingerprint(self) -> str:
        """A hash that is the same for the same examples, tokenizer, template and settings, in any process."""
        return self._table.fingerprint

    @property
    def pad_id(self) -> int | None:
        """The tokenizer's pad token, if it is known."""
        return self._table.pad_id

    @property
    def sources(self) -> tuple[str, ...]:
        """For a mixture, the name that each of a Batch's `source_ids` stands for."""
        return self._table.sources

    @property
    def lengths(self) -> Ints:
        """The number of tokens in each example."""
        return self._table.lengths

    @functools.cached_property
    def report(self) -> Report:
        """What became of the rows, and the sizes of the examples."""
        trained = self._table.column(lambda shard: shard.trained)
        sources = dict(_source_reports(self._table, trained))
        return dataclasses.replace(measured(self._table.accounts, self.lengths, trained), sources=sources)

    def __len__(self) -> int:
        return len(self._table)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> "Corpus": ...

    def __getitem__(self, index: int | slice) -> "Example | Corpus":
        if isinstance(index, slice):
            return Corpus(self._table.select(np.arange(len(self))[index]))
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no example {index} in a corpus of {len(self)}.")
        return self._table[operator.index(index) % len(self)]

    def __repr__(self) -> str:
        return f"Corpus({len(self):,} examples, fingerprint={self.fingerprint!r})"


def selection_of(corpus: Corpus) -> Selection:
    """The shards and choices behind a Corpus, for the library's own use."""
    if not isinstance(corpus, Corpus):
        raise TypeError(f"Expected a Corpus, but got a {type(corpus).__name__}. Use prepare or Corpus.from_examples.")
    return table_of(corpus)


def open_corpus(folder: Path, manifest: Manifest, pixels: Callable[[Example], Pixels] | None) -> Corpus:
    manifest.check(folder)
    if pixels is None and any(shard.images for shard in manifest.shards):
        if manifest.processor is None:
            raise ValueError(f"{folder} has images and no stored processor. Open it with chat=.")
        pixels = Vision(functools.partial(_stored_processor, folder / manifest.processor))
    shards = [(shard.examples, Mapped(folder / shard.name, shard, pixels)) for shard in manifest.shards]
    return Corpus(Selection(shards, manifest.report, manifest.fingerprint, manifest.pad_id, manifest.vocabulary))


def fingerprint_of(shards: Iterable[Shard], *settings: Any) -> str:
    """Does not depend on how the examples are cut into shards. Saved states hold it, so it must never change."""
    digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True).encode())
    for shard in shards:
        digest.update(shard.checksums.tobytes())
    return digest.hexdigest()


def announced(corpus: Corpus) -> Corpus:
    """Refuses an empty corpus, and logs what a corpus lost, whether or not anybody reads its report."""
    accounts = selection_of(corpus).accounts
    if not len(corpus):
        advice = f"No example is left. {accounts}" if accounts.rows_read else "The data has no rows. Check the path."
        raise DataError(advice, reason="no examples")
    if accounts.cut or accounts.dropped or any(note.first for note in accounts.notes.values()):
        _log.warning("%s", accounts, extra={"report": True})
    return corpus


def _source_reports(table: Selection, trained: Ints) -> Iterator[tuple[str, SourceReport]]:
    if table.source_ids is None:
        return
    losses = np.bincount(table.source_ids, table.column(lambda shard: shard.weight_sums), len(table.sources))
    for number, (name, size) in enumerate(zip(table.sources, table.source_sizes, strict=True)):
        own = table.source_ids == number
        share, passes = float(losses[number] / (losses.sum() or 1)), int(own.sum()) / (size or 1)
        yield name, by_source(table.source_accounts[number], table.lengths[own], trained[own], share, passes)


@functools.lru_cache(4)
def _stored_processor(folder: Path) -> Any:
    import transformers

    return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)


def _piece(example: Example, index: int) -> Piece:
    tokens, weights = example.tokens.copy(), np.append(np.float32(0), example.weights[1:])
    origin, images = origin_of(example, index), example.media.images if example.media else ()
    details = Details(origin.row, origin.file, origin.line, origin.columns, images)
    ends = np.array(example.turn_ends, np.int32)
    return Piece(
        tokens,
        weights,
        np.array([len(tokens)]),
        ends,
        np.array([len(ends)]),
        [checksum(tokens, weights, images)],
        [details],
    )
