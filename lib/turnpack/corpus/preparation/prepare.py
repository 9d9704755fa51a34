"""prepare: rows to a Corpus, with every row accounted for."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from turnpack.chat.format import internals_of
from turnpack.corpus.corpus import Corpus, finished_corpus
from turnpack.corpus.preparation.reuse import prepare_folder, upgrade_advice
from turnpack.corpus.preparation.shard_maker import ShardMaker
from turnpack.corpus.preparation.workers import Workers, as_workers, forking, is_plain_python, shards_of
from turnpack.corpus.report import bounded, combined
from turnpack.corpus.selection import Selection
from turnpack.corpus.shard import fields_of_shards
from turnpack.corpus.storage.remote import folder_at
from turnpack.errors import FastPathMismatch
from turnpack.options import PrepareCall, ReadOptions
from turnpack.pipeline import checked
from turnpack.read.open_rows import open_rows
from turnpack.read.row_blocks import Reader
from turnpack.signatures import called_with, keywords


@called_with(PrepareCall)
def prepare(call: PrepareCall) -> Corpus:
    """Renders, tokenizes and masks all of `data`. `corpus.report` says what became of each row."""
    shard_maker, run = ShardMaker.of(call), as_workers(call.workers)
    folder = None if call.out is None else folder_at(call.out, call.storage_options)
    reading: dict[str, Any] = keywords(call, ReadOptions) | {"group_by": call.group_by}
    with upgrade_advice(folder, shard_maker):
        reader = call.data if isinstance(call.data, Reader) else open_rows(call.data, **reading)
    if run is not map and not callable(call.workers) and _is_safe_to_fork(shard_maker, reader):
        run = forking(run)

    def build(shard_maker: ShardMaker) -> Corpus:
        if folder is None:
            return finished_corpus(_in_memory(reader, shard_maker, run))
        with upgrade_advice(folder, shard_maker):
            return finished_corpus(prepare_folder(folder, reader, shard_maker, run, call.version))

    if not isinstance(call.data, Iterator):
        return checked(build, shard_maker, "All rows are done again without it")
    try:
        return build(shard_maker)
    except FastPathMismatch as error:
        raise RuntimeError(f"{error}, and this data cannot be read again. Pass a list.") from None


def _is_safe_to_fork(shard_maker: ShardMaker, reader: Reader) -> bool:
    """Whether workers will stay clear of JAX and PyTorch. Rows with a signature come from files, so hold no tensors."""
    chat = internals_of(shard_maker.chat)
    runs_other_code = chat.is_processor or chat.runs_unknown_code or not is_plain_python(shard_maker.functions)
    return not runs_other_code and chat.encoder.survives_fork and reader.signature is not None


def _in_memory(reader: Reader, shard_maker: ShardMaker, workers: Workers) -> Selection:
    chat = internals_of(shard_maker.chat)
    done = list(
        shard_maker.surveyed(
            workers(shard_maker, shards_of(reader.blocks())),
            lambda result: result[1],
        )
    )
    shards = [dataclasses.replace(shard, load_media=chat.media) for shard, _ in done if len(shard)]
    accounts = bounded(combined(report for _, report in done))
    shard_maker.check(accounts)
    return Selection(
        shards,
        accounts=accounts,
        fingerprint=shard_maker.fingerprint(shard.checksums for shard in shards),
        pad_id=shard_maker.chat.pad_id,
        vocabulary=chat.encoder.vocabulary_digest,
        templates=chat.template_sources,
        fields=fields_of_shards((shard.fields, shard.metadata.origin(0)) for shard in shards),
    )
