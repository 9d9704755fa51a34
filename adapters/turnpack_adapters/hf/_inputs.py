"""A Batch in the spelling that most causal models of transformers read."""

from typing import Any

from turnpack.batching.labels import IGNORED, unshifted_labels
from turnpack.batching.media import processor_arrays
from turnpack.batching.offsets import dense_offsets, require_unpacked, sequence_indices
from turnpack.batching.prefixes.trees import refuse_trees
from turnpack.values import Batch
from turnpack_adapters._tensors import Device, as_batch, tensor, tensors


def to_hf(
    batch: Batch, device: Device = None, *, total_weight: float | None = None, packed: bool = True
) -> dict[str, Any]:
    """Keyword arguments for a causal model, with the borders between packed examples.

    A model that ignores those lets the examples see each other, with no error. `for_model` checks.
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
    refuse_trees(batch, "to_hf", "convert them with for_model(model)")
    batch = as_batch(batch)
    labels = unshifted_labels(batch, "the loss of transformers")
    divisor = (labels != IGNORED).sum() if total_weight is None else total_weight
    return {
        **tensors({"input_ids": batch["tokens"], "labels": labels, **processor_arrays(batch)}, device),
        **(borders(batch, device) if packed else padding(batch, device)),
        "use_cache": False,  # with a cache, a model does not look for borders in the positions
        "num_items_in_batch": float(divisor) or 1.0,  # a mean over no token would be NaN
    }


def borders(batch: Batch, device: Device) -> dict[str, Any]:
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


def padding(batch: Batch, device: Device) -> dict[str, Any]:
    """The mask for rows of one example each, under which a model computes the positions itself."""
    require_unpacked(batch["segment_ids"])
    seen = batch["segment_ids"] > 0
    seen[:, 0] = True  # flash attention needs a token in an empty row too
    return {"attention_mask": tensor(seen, device, "int64")}
