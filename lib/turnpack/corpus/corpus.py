"""Corpus: examples with known lengths, an account of their rows, and a fingerprint."""

import dataclasses
import functools
import itertools
import logging
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, overload

import numpy as np
import xxhash
from numpy.typing import NDArray

from turnpack.batching.table import Tabulated, checked_element, common_fields, group_places, origin_of
from turnpack.chat.format import ChatFormat, internals_of
from turnpack.chat.loading import unwrap
from turnpack.chat.own_code import describe
from turnpack.corpus.fingerprint import checksum, of_examples
from turnpack.corpus.report import Count, Report, SourceReport, combined, measured
from turnpack.corpus.selection import Selection
from turnpack.corpus.shard import FlatExamples, LoadMedia, Metadata, Shard, make_shard
from turnpack.corpus.storage.manifest import check_bytes, load, read_manifest
from turnpack.corpus.storage.remote import Location, folder_at
from turnpack.corpus.storage.save import save
from turnpack.errors import DROPPED_BY_USER, DataError, require_count
from turnpack.pipeline import elements_at
from turnpack.progress import progress
from turnpack.read.open_rows import is_instance
from turnpack.tokens.description import vocabulary_digest
from turnpack.tokens.truncate import TOO_LONG
from turnpack.values import Example, ExampleArrays, Examples, Floats, Ints, MediaItem

_log = logging.getLogger("turnpack")
_BLOCK = 64  # elements of a lazy chain that are made at once


class Corpus(Tabulated[Selection]):
    """A sequence of Examples. Made by `prepare`, `Corpus.open`, `Corpus.from_examples`, `split` and `mix`."""

    @staticmethod
    def open(
        folder: Location,
        *,
        chat: ChatFormat | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: Location | None = None,
        cache_limit: int | str | None = None,
    ) -> "Corpus":
        """Maps what `prepare(..., out=folder)` or `save` wrote. Raises `DataError` if it is unfinished or damaged.

        Args:
            folder: A local path, or an fsspec URL such as `"s3://bucket/corpus"`.
            chat: It must have the corpus's vocabulary. Media go through its processor, and by default through the one
                that is stored with them.
            storage_options: For a URL, the arguments of its fsspec file system.
            cache: The local folder into which a URL's shards are fetched when they are first needed. By default it
                is `$TURNPACK_CACHE`, or else `~/.cache/turnpack`.
            cache_limit: The most that the cache holds, in bytes or as in `"50GB"`. By default it is
                `$TURNPACK_CACHE_LIMIT`, or else 100 GB.
        """
        place = folder_at(folder, storage_options, cache, cache_limit)
        manifest = read_manifest(place)
        corpus = Corpus(load(place, manifest, internals_of(chat).media if chat else None))
        if chat:
            corpus.check_vocabulary(chat, f"The chat= for {place}")
        check_bytes(place, manifest)
        return corpus

    @staticmethod
    def from_examples(examples: Iterable[Example | Examples | None], *, pad_id: int | None = None) -> "Corpus":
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
            indices = range(len(elements))
            blocks = (elements_at(examples, indices[start : start + _BLOCK]) for start in indices[::_BLOCK])
            elements = itertools.chain.from_iterable(blocks)
        return finished_corpus(_selection_from(progress(elements, "preparing", total=total), pad_id))

    def save(
        self, folder: Location, *, overwrite: bool = False, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        """Writes a copy to a local folder or an fsspec URL. Only `overwrite` lets it replace another corpus there.

        `Corpus.open` gives it back with the same examples, report and fingerprint, and so with the same batches.
        """
        save(self._table, folder_at(folder, storage_options), overwrite)

    def check_vocabulary(self, tokenizer: Any, name: str = "The tokenizer") -> None:
        """Raises `ValueError` if the corpus was prepared with another vocabulary. One from `from_examples` passes.

        Args:
            tokenizer: A `ChatFormat`, or whatever `ChatFormat` takes. It may have gained a pad token since.
            name: What the error calls it.
        """
        own = self._table.vocabulary
        if own is not None and own not in _vocabulary_digests(tokenizer):
            raise ValueError(
                f"{name} has another vocabulary than the corpus was prepared with, so their ids stand for different "
                "tokens. Give the tokenizer that the corpus was made with, or prepare the data with this one."
            )

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """The template that its chats were rendered with, in the form of a tokenizer's `chat_template`.

        It is `None` if there was none, if it is not known, or if the sources of a mixture have different ones.
        """
        templates = self._table.templates or {}
        return dict(templates) if len(templates) > 1 else templates.get("default")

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

    @property
    def trained_tokens(self) -> Ints:
        """The number of tokens with a loss in each example."""
        return self._table.index_column("trained")

    @property
    def weight_sums(self) -> Floats:
        """The loss weight of each example."""
        return self._table.index_column("weight_sums")

    @property
    def has_media(self) -> bool:
        """Whether an example has images, audio or video."""
        return self._table.has_media

    @property
    def has_default_split(self) -> bool:
        """Whether `split` without `by` chose its examples. Earlier releases chose others, as `by="row"` does."""
        return self._table.has_default_split

    @functools.cached_property
    def report(self) -> Report:
        """What became of the rows, and the sizes of the examples."""
        trained = self._table.index_column("trained")
        sources = dict(_source_reports(self._table, trained))
        return dataclasses.replace(measured(self._table.accounts, self.lengths, trained), sources=sources)

    def __len__(self) -> int:
        return len(self._table)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | NDArray[Any]) -> "Corpus": ...

    def __getitem__(self, index: Any) -> "Example | Corpus":
        """One Example. A slice, a list of indices or a mask gives a Corpus of those examples, with no copy."""
        if isinstance(index, slice):
            return Corpus(self._table.select(np.arange(len(self))[index]))
        if not isinstance(index, int) and np.ndim(index):
            return Corpus(self._table.select(_chosen(index, len(self))))
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no example {index} in a corpus of {len(self)}.")
        return self._table[operator.index(index) % len(self)]

    def __repr__(self) -> str:
        return f"Corpus({len(self):,} examples, fingerprint={self.fingerprint!r})"


def selection_of(corpus: Corpus) -> Selection:
    """The shards and choices behind a Corpus, for the library's own use."""
    if not isinstance(corpus, Corpus):
        raise TypeError(f"Expected a Corpus, but got a {type(corpus).__name__}. Use prepare or Corpus.from_examples.")
    return corpus._table


def finished_corpus(selection: Selection) -> Corpus:
    """Refuses an empty corpus, and logs what a corpus lost, whether or not anybody reads its report."""
    accounts = selection.accounts
    if not len(selection):
        advice = f"No example is left. {accounts}" if accounts.rows_read else "The data has no rows. Check the path."
        raise DataError(advice, reason="no examples")
    if accounts.cut or accounts.dropped or any(note.first for note in accounts.notes.values()):
        _log.warning("%s", accounts, extra={"report": True})
    return Corpus(selection)


def _chosen(index: Any, count: int) -> Ints:
    """The examples that a list of indices or a mask stands for."""
    given = np.asarray(index)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise TypeError(f"Choose examples by a flat list of indices or of booleans, not {given.dtype} {given.shape}.")
    if given.dtype == bool:
        if len(given) != count:
            raise IndexError(f"The mask has {len(given)} values, but the corpus has {count} examples. Give one each.")
        return np.flatnonzero(given)
    if len(outside := given[(given < -count) | (given >= count)]):
        raise IndexError(f"There is no example {outside[0]} in a corpus of {count}.")
    return given.astype(np.int64) % max(count, 1)


def _vocabulary_digests(given: Any) -> Iterator[str]:
    """That of a tokenizer, and that which it had before its pad token was added. No text is made of that token."""
    is_format = isinstance(given, ChatFormat)
    tokenizer = given.tokenizer if is_format else unwrap(given)[1]
    description = internals_of(given).encoder.description if is_format else describe(tokenizer)
    yield description.vocabulary_digest
    added = {token["content"]: token["id"] for token in description.added if token["content"] != tokenizer.pad_token}
    yield vocabulary_digest(description.vocabulary() | added)


def _source_reports(table: Selection, trained: Ints) -> Iterator[tuple[str, SourceReport]]:
    if table.source_ids is None:
        return
    losses = np.bincount(table.source_ids, table.index_column("weight_sums"), len(table.sources))
    for number, (name, size) in enumerate(zip(table.sources, table.source_sizes, strict=True)):
        own = table.source_ids == number
        share, passes = float(losses[number] / (losses.sum() or 1)), int(own.sum()) / (size or 1)
        figures = measured(table.source_accounts[number], table.lengths[own], trained[own])
        yield name, SourceReport(**vars(figures), loss_share=share, passes=passes)


class _Copy(ExampleArrays):
    """An example of the element with this `number`. Its arrays are copied, as a generator may fill them again."""

    def __init__(self, example: Example, number: int) -> None:
        extras = {name: values.copy() for name, values in example.extras.items()}
        super().__init__(example.tokens.copy(), example.weights.copy(), extras, example.preference)
        self.weights[:1] = 0
        self.number, self.origin, self.media = number, origin_of(example, number), example.media
        self.turn_ends, self.cut_from = tuple(example.turn_ends), example.cut_from


def _selection_from(elements: Iterable[Example | Examples | None], pad_id: int | None) -> Selection:
    """Each element counts as a row. A group is dropped whole if one of its examples has nothing to train."""
    examples, dropped = [], {}
    for number, element in enumerate(elements):
        own = checked_element(element, number)
        dropped[number] = "nothing to train" if own else DROPPED_BY_USER  # until one of its examples is kept
        examples += [_Copy(example, number) for example in own]
    rows, fields = len(dropped), common_fields(examples)
    starts = np.flatnonzero(group_places(examples) == 0).tolist() if fields.grouped else range(len(examples))
    groups = [examples[start:stop] for start, stop in itertools.pairwise([*starts, len(examples)])]
    groups = [group for group in groups if all(example.weights.any() for example in group)]
    for example in itertools.chain.from_iterable(groups):
        dropped.pop(example.number, None)
    losses = (Report(1, dropped={reason: Count(1, (number,), "")}) for number, reason in dropped.items())
    cuts = (
        Report(cut={TOO_LONG: Count(1, (number,), f"Cut from {example.cut_from:,} tokens to {len(example):,}.")})
        for number, example in {example.number: example for example in examples if example.cut_from}.items()
        if number not in dropped
    )
    accounts = combined([Report(rows - len(dropped)), *losses, *cuts])
    shards = list(_shards(groups))
    return Selection(shards, accounts, of_examples(shard.checksums for shard in shards), pad_id, None, fields=fields)


def _shards(groups: Iterable[Sequence[_Copy]]) -> Iterator[Shard]:
    """One shard, unless the media have different processors."""
    held: list[Sequence[_Copy]] = []
    load_media: LoadMedia | None = None
    for group in groups:
        own = next((example.media.load for example in group if example.media), load_media)
        if load_media and own != load_media:
            yield make_shard([_flat(held)], load_media)
            held = []
        held.append(group)
        load_media = own
    yield make_shard([_flat(held)] if held else [], load_media)


def _flat(groups: Sequence[Sequence[_Copy]]) -> FlatExamples:
    """The examples of a group all get the keys of the first, so that `split` keeps them together."""
    examples = [example for group in groups for example in group]
    firsts = [group[0] for group in groups for _ in group]
    origins = [origin_of(example, example.number) for example in examples]
    are_bare = not any(
        first.turn_ends or first.media for first in firsts
    )  # a chat's prompt cannot be told from its ids
    return FlatExamples(
        tokens=np.concatenate([example.tokens for example in examples]),
        weights=np.concatenate([example.weights for example in examples]),
        lengths=np.array(list(map(len, examples))),
        ends=np.array([end for example in examples for end in example.turn_ends], np.int32),
        end_counts=np.array([len(example.turn_ends) for example in examples]),
        row_keys=[checksum(first.tokens, first.weights, _media(first)) for first in firsts],
        prompt_keys=list(map(_prompt_key, firsts)) if are_bare else None,
        metadata=Metadata(
            row=[origin.row for origin in origins],
            file=[origin.file for origin in origins],
            line=[origin.line for origin in origins],
            columns=[origin.columns for origin in origins],
            media=list(map(_media, examples)),
            cut=[TOO_LONG if example.cut_from else None for example in examples],
            turn_keys=[None] * len(examples),
        ),
        extras=[example.extras for example in examples],
        preferences=[example.preference for example in examples],
    )


def _media(example: _Copy) -> Sequence[MediaItem]:
    return example.media.items if example.media else ()


def _prompt_key(example: _Copy) -> int:
    """The prompt of bare ids is what precedes the first trained token."""
    return xxhash.xxh3_64_intdigest(example.tokens[: (example.weights != 0).argmax()].tobytes())
