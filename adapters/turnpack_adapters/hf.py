"""Batches for the causal models of transformers, and packed rows for its Trainer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import turnpack
from turnpack.batching.collate import lay_out
from turnpack.batching.labels import IGNORED, unshifted_labels
from turnpack.batching.media import processor_arrays
from turnpack.batching.offsets import dense_offsets, require_unpacked, sequence_indices
from turnpack.values import Bare, Batch, Example
from turnpack_adapters._tensors import Device, as_batch, tensor, tensors

__all__ = ["PackedRows", "collate_rows", "to_hf"]


def to_hf(
    batch: Batch, device: Device = None, *, total_weight: float | None = None, packed: bool = True
) -> dict[str, Any]:
    """Keyword arguments for a causal model, under which packed examples cannot see each other.

    `labels` are not shifted, as the model shifts them. Weights other than 0 and 1 are refused.

    Args:
        batch: A Batch, or a piece of one.
        device: Where the tensors go.
        total_weight: What the model divides its summed loss by; by default this batch's trained tokens.
        packed: If false, each row holds one example, and the model gets an `attention_mask` in place of
            borders and positions. That suits models that compute their own positions, such as Qwen2-VL.

    >>> from turnpack import Example, collate
    >>> inputs = to_hf(collate([[Example([5, 6, 7], [0, 1, 1]), Example([8, 9], [0, 1])]]))
    >>> inputs["labels"], inputs["position_ids"]
    (tensor([[-100,    6,    7, -100,    9]]), tensor([[0, 1, 2, 0, 1]]))
    """
    batch = as_batch(batch)
    labels = unshifted_labels(batch, "the loss of transformers")
    divisor = (labels != IGNORED).sum() if total_weight is None else total_weight
    return {
        **tensors({"input_ids": batch["tokens"], "labels": labels, **processor_arrays(batch)}, device),
        **(_borders(batch, device) if packed else _padding(batch, device)),
        "use_cache": False,  # with a cache, a model does not look for borders in the positions
        "num_items_in_batch": float(divisor) or 1.0,  # a mean over no token would be NaN
    }


def _borders(batch: Batch, device: Device) -> dict[str, Any]:
    """Eager and SDPA attention read the positions, flash attention the offsets, recurrent layers `seq_idx`."""
    offsets = dense_offsets(batch["segment_ids"])
    cumulative = tensor(offsets.physical, device)
    return {
        "position_ids": tensor(batch["position_ids"], device, "int64"),
        "cu_seq_lens_q": cumulative,
        "cu_seq_lens_k": cumulative,
        "max_length_q": offsets.longest,
        "max_length_k": offsets.longest,
        "seq_idx": tensor(sequence_indices(batch["segment_ids"]), device),
    }


def _padding(batch: Batch, device: Device) -> dict[str, Any]:
    require_unpacked(batch["segment_ids"])
    seen = batch["segment_ids"] > 0
    seen[:, 0] = True  # flash attention needs a token in an empty row too
    return {"attention_mask": tensor(seen, device, "int64")}


@dataclass(frozen=True)
class _Row:
    """Not a dict, as the Trainer strips from those the keys that the model's signature lacks."""

    examples: Sequence[Example | Bare]
    seq_len: int
    pad_id: int


class PackedRows:
    """Offline packs as a dataset for the Trainer, which shuffles and shards them. Use it with `collate_rows`.

    Args:
        examples: A Corpus or a list of Examples.
        seq_len: The width of a row.
        max_segments: The most examples in a row.
    """

    def __init__(self, examples: Iterable[Example], *, seq_len: int, max_segments: int | None = None) -> None:
        self._run = turnpack.batches(
            examples, seq_len=seq_len, global_batch_size=1, shuffle=False, max_segments=max_segments
        )

    def __len__(self) -> int:
        return len(self._run)

    def __getitem__(self, index: int) -> _Row:
        run = self._run
        examples = [example for example in run._supply._read(run._rows(index)[0]) if example is not None]
        return _Row(examples, run._schedule.seq_len, run._pad_id)


def collate_rows(rows: Sequence[_Row]) -> dict[str, Any]:
    """The Trainer's `data_collator` for `PackedRows`."""
    batch = lay_out([row.examples for row in rows], rows[0].seq_len, rows[0].pad_id, align=1)
    inputs = to_hf(batch)
    del inputs["num_items_in_batch"]  # the Trainer counts over all ranks and accumulation steps
    return inputs
