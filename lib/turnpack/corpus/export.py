"""A Corpus as Megatron-Bridge's packed Parquet."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from turnpack.batching.bin_packing import plan_packs
from turnpack.batching.draws import drawn_order
from turnpack.batching.prefixes import slots
from turnpack.corpus.corpus import Corpus, selection_of
from turnpack.errors import DataError, explain, require_count
from turnpack.layout import require_supervised
from turnpack.progress import progress
from turnpack.values import Example, ExampleArrays, Ints

_SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int64()), "loss_mask": pa.list_(pa.int8()), "seq_start_id": pa.list_(pa.int64())}
)
_SUFFIXES = (".parquet", ".pq")
_OWN_FILES = ("partial", "metadata.partial", "metadata.earlier", "lock")
_GROUP = 500  # packs in a row group, which is what Bridge's reader loads at once


def export(corpus: Corpus, out: Path, *, seq_len: int, pad_seq_to_mult: int = 1, eos_id: int) -> dict[str, Any]:
    """Packs `corpus` into the file `out`, and writes the metadata, which it returns, to `metadata_path(out)`.

    Bridge's reader never feeds an example's last token, so one of `n` tokens takes `n - 1` of the `seq_len` slots.

    Args:
        corpus: Text examples whose weights are all 0 or 1.
        out: A `.parquet` file. It is replaced only once the new one is whole. Two exports to it take turns.
        seq_len: Bridge's `packed_sequence_size`.
        pad_seq_to_mult: Each example takes a multiple of this many slots. Give Bridge the same number.
        eos_id: The tokenizer's EOS, by which Bridge recognises that padding.
    """
    require_count("pad_seq_to_mult", pad_seq_to_mult)
    require_count("eos_id", eos_id, 0)
    require_count("seq_len", seq_len)
    out, seq_len, pad_seq_to_mult = out.expanduser(), int(seq_len), int(pad_seq_to_mult)
    if seq_len % pad_seq_to_mult:
        raise ValueError(
            explain("{pad_seq_to_mult} must divide {seq_len}.", pad_seq_to_mult=pad_seq_to_mult, seq_len=seq_len)
        )
    _require_own_name(out)
    require_supervised(corpus, "packed Parquet")
    if selection_of(corpus).phases:
        raise ValueError("Bridge shuffles an export's packs, which would undo the phases. Export each phase by itself.")
    lengths = corpus.lengths.astype(np.int64) - 1
    if not len(lengths):
        raise DataError("There are no examples to export.", reason="no examples")
    if lengths.max() > seq_len:
        longest = corpus[int(lengths.argmax())]
        text = explain(
            "The example has {} tokens, too many for {seq_len}. Raise it, or prepare shorter ones.",
            len(longest),
            seq_len=seq_len,
        )
        raise DataError(text, reason="too long", origin=longest.origin)

    packs = _mixed_packs(corpus, lengths, seq_len, pad_seq_to_mult)
    metadata = _metadata(-(-lengths // pad_seq_to_mult) * pad_seq_to_mult, packs, seq_len)
    with _replacing(out) as (packs_file, metadata_file):
        _write(corpus, packs, packs_file, pad_seq_to_mult, eos_id)
        metadata_file.write(f"{json.dumps([metadata], indent=2)}\n".encode())
    return metadata


def metadata_path(out: Path) -> Path:
    """Bridge's `packed_metadata_path` for the packs in `out`."""
    return out.with_suffix(".metadata.json")


def _require_own_name(out: Path) -> None:
    if out.suffix not in _SUFFIXES:
        raise ValueError(f"Bridge knows the format by the file's name, so {out.name!r} must end in .parquet.")
    if _holds_other_data(out):
        raise ValueError(f"{out} holds data that is no export, and would be lost. Write to another file.")
    for twin in map(out.with_suffix, _SUFFIXES):
        if twin != out and twin.exists() and not _holds_other_data(twin):
            raise ValueError(f"{metadata_path(out)} belongs to {twin}, and would be lost. Write to another file.")


def _holds_other_data(out: Path) -> bool:
    try:
        return pq.read_schema(out).names != _SCHEMA.names
    except (FileNotFoundError, pa.ArrowInvalid):
        return False


def _mixed_packs(corpus: Corpus, lengths: Ints, seq_len: int, multiple: int) -> list[Ints]:
    """Best fit joins neighbours of one length, and runs from long to short. So both sides of it are shuffled."""
    order, identities = drawn_order(len(lengths), "examples"), selection_of(corpus).identities
    identities = None if identities is None else identities[order]
    plan = plan_packs(lengths[order], seq_len, align=multiple, identities=identities)
    return [np.sort(order[plan[number]]) for number in drawn_order(len(plan), "packs").tolist()]


@contextlib.contextmanager
def _replacing(out: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Files for the packs and their metadata, which take the place of the earlier export once both are written.

    Two files cannot be renamed at once. So the earlier metadata is moved away first, and whichever fits the packs is
    put there last, also after an interrupt. The next export removes what a killed one has left.
    """
    out.parent.mkdir(parents=True, exist_ok=True)
    target = metadata_path(out)
    packs, metadata, earlier, lock = (out.with_name(f".{out.name}.{part}") for part in _OWN_FILES)
    with filelock.FileLock(lock), contextlib.ExitStack() as cleanup:
        for path in packs, metadata, earlier:
            path.unlink(missing_ok=True)
            cleanup.callback(path.unlink, missing_ok=True)
        with open(packs, "wb") as packs_file, open(metadata, "wb") as metadata_file:
            yield packs_file, metadata_file
            for file in packs_file, metadata_file:
                file.flush()
                os.fsync(file.fileno())
        try:
            if target.exists():
                target.replace(earlier)
            packs.replace(out)
            metadata.replace(target)
        except BaseException:
            if (fitting := earlier if packs.exists() else metadata).exists():
                fitting.replace(target)
            raise


def _write(corpus: Corpus, packs: Sequence[Ints], file: IO[bytes], multiple: int, eos_id: int) -> None:
    with pq.ParquetWriter(file, _SCHEMA) as writer:
        for start in progress(range(0, len(packs), _GROUP), "exporting", unit="row groups"):
            rows = [_row(_storable(corpus, pack), multiple, eos_id) for pack in packs[start : start + _GROUP]]
            writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))


def _storable(corpus: Corpus, pack: Ints) -> Sequence[Example | ExampleArrays]:
    indices = pack.tolist()
    examples = selection_of(corpus).read(indices)
    for index, example in zip(indices, examples, strict=True):
        weights = example.weights[1:]
        odd = weights[(weights != 0) & (weights != 1)]
        if example.media or len(odd):
            kind = example.media.items[0].kind if example.media else None
            found, reason = (
                ("an image" if kind == "image" else kind, kind) if kind else (f"the weight {odd[0]:g}", "bad weight")
            )
            raise DataError(
                f"The example has {found}, but packed Parquet holds only tokens and a mask of 0 and 1. Leave it "
                "out, or train through turnpack_adapters.megatron.ChatProvider.",
                reason=reason,
                origin=corpus[index].origin,
            )
    return examples


def _row(examples: Sequence[Example | ExampleArrays], multiple: int, eos_id: int) -> dict[str, Ints]:
    """The ids are stored as they are, but the mask is already shifted."""
    offsets = np.cumsum([0, *(slots(len(example) - 1, multiple) + 1 for example in examples)])
    ids, mask = np.full(offsets[-1], eos_id, np.int64), np.zeros(offsets[-1], np.int8)
    for start, example in zip(offsets[:-1], examples, strict=True):
        ids[start : start + len(example)] = example.tokens
        mask[start : start + len(example) - 1] = example.weights[1:]
    return {"input_ids": ids, "loss_mask": mask, "seq_start_id": offsets[:-1]}


def _metadata(sizes: Ints, packs: Sequence[Ints], seq_len: int) -> dict[str, Any]:
    filled = [int(sizes[pack].sum()) for pack in packs]
    return {
        "dataset_max_seqlen": int(sizes.max()),
        "max_samples_per_bin": max(map(len, packs)),
        "packing_factor": round(len(sizes) / len(packs), 2),
        "packing_efficiency": round(100 * sum(filled) / (len(packs) * seq_len), 2),
        "pack_size": seq_len,
        "min_packed_seqlen": min(filled),
    }
