"""prepare: rows to a Corpus, with every row accounted for."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from turnpack.chat.format import ChatFormat, internals_of
from turnpack.chat.history import History
from turnpack.chat.masking.cut import Overlong
from turnpack.chat.masking.weights import TrainOn
from turnpack.chat.tokenize import reference_only
from turnpack.chat.tokenizer.encoder import BackendMismatchError
from turnpack.corpus.build.folder import prepare_folder
from turnpack.corpus.build.shard_maker import ShardMaker
from turnpack.corpus.build.stateful import Watched
from turnpack.corpus.build.steps import Step, parted
from turnpack.corpus.build.workers import Workers, as_workers, shards_of
from turnpack.corpus.corpus import Corpus, announced, fingerprint_of
from turnpack.corpus.report import KINDS_IN_A_SHARD, Report, bounded, combined
from turnpack.corpus.selection import Selection
from turnpack.corpus.shard import Shard
from turnpack.errors import OnError
from turnpack.rows.decontamination.step import Decontaminate
from turnpack.rows.makers.reshape import Maker, Reshape
from turnpack.rows.normalize import Normalize
from turnpack.rows.readers.open_rows import open_rows
from turnpack.rows.readers.reader import Reader
from turnpack.rows.readers.row_blocks import Block


def prepare(
    data: Any,
    chat: ChatFormat,
    *,
    max_len: int | None = None,
    overlong: Overlong = "turns",
    train_on: TrainOn = "assistant",
    history: History = "keep_reasoning",
    steps: Sequence[Step] = (),
    on_error: OnError = "raise",
    out: str | os.PathLike[str] | None = None,
    version: str | None = None,
    workers: int | Workers = 1,
    split: Any = None,
    config: str | None = None,
    revision: str | None = None,
    maker: str | Maker | None = None,
    columns: Mapping[str, str] | None = None,
    roles: Mapping[str, str] | None = None,
    media_folder: str | os.PathLike[str] | None = None,
    allow_urls: bool = False,
    allow_any_path: bool = False,
    encoding: str = "utf-8",
) -> Corpus:
    """Renders, tokenizes and masks all of `data`. `corpus.report` says what became of each row.

    Args:
        data: As for `source`, which also describes `split`, `config`, `revision`, `maker`, `columns` and `encoding`.
            `Normalize` describes `roles`, `media_folder`, `allow_urls` and `allow_any_path`.
        chat: The model's format.
        max_len: The most tokens in an example.
        overlong: Cut a longer one after the last whole answer that fits (`"turns"`), keep its head
            (`"truncate"`), `"drop"` it, or `"raise"`. `"chunk"` cuts plain text into pieces that train all of it,
            and is `"turns"` for the other rows.
        train_on: Every answer (`"assistant"`), those after the last user message (`"last"`), or `"all"` tokens.
        history: Where a template rewrites earlier turns, start a new example wherever an answer would lose
            its reasoning (`"keep_reasoning"`), wherever it or its prompt would change (`"exact"`), or never
            (`"as_rendered"`).
        steps: Your own functions on a Conversation, each giving one, several or `None`. What a step or
            a maker gives must depend on its row alone.
        on_error: `"skip"` counts a bad row by its reason and goes on.
        out: A local folder to write to and map from. An unchanged call opens it at once.
        version: Your name for what your `steps` and `maker` do. Without one, they are run again each time.
        workers: How many processes work, this one included, or `turnpack_adapters.ray.RayWorkers`. The result
            is the same.
    """
    max_len = int(max_len) if isinstance(max_len, np.integer) else max_len
    normalize = Normalize(roles=roles, media_folder=media_folder, allow_urls=allow_urls, allow_any_path=allow_any_path)
    own_steps, screens = parted((steps,) if callable(steps) else steps)
    recipe = ShardMaker(
        chat, Reshape(maker, columns), normalize, own_steps, train_on, history, max_len, overlong, on_error, screens
    )
    run = as_workers(workers)
    if run is not map:
        recipe = _watched(recipe)
    if out is not None and "://" in os.fspath(out):
        raise ValueError(f"out={out!r} is a URL, but shards are memory-mapped. Give a local or mounted folder.")
    reading: dict[str, Any] = {
        "split": split,
        "config": config,
        "revision": revision,
        "maker": maker,
        "columns": columns,
        "encoding": encoding,
    }
    reader = data if isinstance(data, Reader) else open_rows(data, **reading)

    def build(recipe: ShardMaker) -> Corpus:
        if out is None:
            return announced(_in_memory(reader, recipe, run))
        return announced(prepare_folder(Path(out).expanduser().absolute(), reader, recipe, run, version))

    try:
        return build(recipe)
    except BackendMismatchError as error:
        if isinstance(data, Iterator):
            raise RuntimeError(
                "The fast tokenizer failed a check, and this data cannot be read again. Pass a list."
            ) from None
        logging.getLogger("turnpack").warning("%s, so all rows are done again without it.", error)
    return build(dataclasses.replace(recipe, chat=reference_only(chat)))


def _watched(recipe: ShardMaker) -> ShardMaker:
    maker = recipe.reshape.maker
    reshape = dataclasses.replace(recipe.reshape, maker=Watched(maker) if callable(maker) else maker)
    steps = tuple(step if isinstance(step, Decontaminate) else Watched(step) for step in recipe.steps)
    return dataclasses.replace(recipe, reshape=reshape, steps=steps)


def _in_memory(reader: Reader, recipe: ShardMaker, workers: Workers) -> Corpus:
    def one(blocks: Sequence[Block]) -> tuple[Shard, Report]:
        shard, report = recipe(blocks)
        # No worker need send the processor back.
        return dataclasses.replace(shard, pixels=None), bounded(report, KINDS_IN_A_SHARD)

    done = list(workers(one, shards_of(reader.blocks())))
    shards = [dataclasses.replace(shard, pixels=internals_of(recipe.chat).vision) for shard, _ in done if len(shard)]
    fingerprint = fingerprint_of(shards, internals_of(recipe.chat).fingerprint_settings(), recipe.settings())
    accounts = bounded(combined(report for _, report in done))
    sized = [(len(shard), shard) for shard in shards]
    vocabulary = internals_of(recipe.chat).encoder.vocabulary_digest
    return Corpus(Selection(sized, accounts, fingerprint, recipe.chat.pad_id, vocabulary))
