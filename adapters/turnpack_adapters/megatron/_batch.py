"""A Batch as the forward steps of Megatron-Bridge and Megatron-LM read it."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import torch

from turnpack import Batch
from turnpack.layout import (
    Ints,
    Offsets,
    dense_offsets,
    gapped_offsets,
    joined_keys,
    processor_arrays,
    require_honoured,
)
from turnpack.options import require_choice, require_count
from turnpack_adapters._extras import needs
from turnpack_adapters._tensors import Device, as_batch, tensor, tensors

Dialect: TypeAlias = Literal["both", "current", "legacy", "megatron_lm"]


class VisualInputs(SimpleNamespace):
    """The processor's tensors as attributes. Bridge's VLM step replaces them in place, so this is not frozen."""

    def as_model_kwargs(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def normalized_for_model(self) -> dict[str, torch.Tensor]:
        """Bridge's models take the tiles of all images along one axis."""
        return {
            name: value.flatten(0, 1) if name == "pixel_values" and value.ndim == 5 else value
            for name, value in self.as_model_kwargs().items()
        }


def to_megatron(
    batch: Batch,
    *,
    device: Device = None,
    packed: bool | None = None,
    dialect: Dialect = "both",
    align: int | None = None,
    max_segments: int | None = None,
) -> dict[str, Any]:
    """One micro-batch, already shifted. Only `loss_mask` says what is trained; every label is a valid id.

    Preference groups, extras and shared prefixes are refused, and so are media in the dialect `"megatron_lm"`.

    Args:
        batch: A Batch, or a piece of one.
        device: Where the tensors go. Maxima and counts stay on the host.
        packed: Whether to give offsets (THD); by default, if any row holds several examples. For Bridge, the
            rows of a packed batch are joined into one.
        dialect: The spelling of the offsets: Bridge's `"current"` or `"legacy"` one, `"both"` of those, or
            `"megatron_lm"`.
        align: The `align` that the batch was made with, which is checked. With 1, padding becomes a sequence
            of its own; Transformer Engine then sees no gaps, and can use its faster kernels.
        max_segments: The most examples in a row. It fixes the size of the offsets and the maxima, for CUDA graphs.
            A batch with `image_grid_thw` or `video_grid_thw` is exempt, as those models refuse empty sequences.

    >>> from turnpack import Example, collate
    >>> inputs = to_megatron(collate([[Example([5, 6, 7], [0, 1, 1]), Example([8, 9], [0, 1])]], align=4))
    >>> inputs["cu_seqlens_q"].tolist(), inputs["cu_seqlens_q_padded"].tolist()
    ([0, 3, 5], [0, 4, 8])
    """
    require_choice("dialect", dialect, get_args(Dialect))
    batch = as_batch(batch)
    if dialect == "megatron_lm":
        require_honoured(batch, "Megatron-LM", honours={"weights"})
    else:
        require_honoured(batch, "Megatron", honours={"weights", "media"})
    segments = batch["segment_ids"]
    _require_layout(segments, align, max_segments)
    if packed is None:
        packed = bool(segments.max() > 1)
    if not packed:
        _require_unpacked(segments)
        return _inputs(batch, device)
    if dialect == "megatron_lm":
        return _inputs(batch, device) | _megatron_lm(segments, max_segments, device)

    if "image_grid_thw" in batch or "video_grid_thw" in batch:
        max_segments = None
    offsets = dense_offsets(segments) if align == 1 else gapped_offsets(segments)
    # A CUDA graph needs the same keys in every batch, whether or not this one has gaps.
    gaps = align != 1 and (offsets.has_gaps or max_segments is not None)
    size = len(offsets.physical) if max_segments is None else len(segments) * (max_segments + 1) + 1
    longest = offsets.longest if max_segments is None else segments.shape[1]
    joined = joined_keys(batch)
    inputs = _inputs({name: array if name in joined else array.reshape(1, -1) for name, array in batch.items()}, device)
    if dialect != "legacy":
        inputs |= _current(offsets, gaps, size, longest, device)
    if dialect != "current":
        inputs |= _legacy(offsets, gaps, size, longest, device)
    return inputs


def packed_seq_params(inputs: Mapping[str, Any], *, seq_idx: bool = False) -> Any:
    """Megatron-Core's `PackedSeqParams` for what `to_megatron` gave, or `None` if that is not packed.

    Args:
        inputs: A micro-batch in the dialect `"both"` or `"current"`.
        seq_idx: Also number each token's sequence, which hybrid models need.
    """
    with needs("megatron-core"):
        from megatron.core.packed_seq_params import PackedSeqParams

    if "cu_seqlens_q" not in inputs:
        if "cu_seqlens" in inputs:
            raise ValueError("packed_seq_params reads the current spelling. Use dialect='both' or 'current'.")
        return None
    return PackedSeqParams(
        qkv_format="thd",
        **{name: value for name, value in inputs.items() if name.startswith(("cu_seqlens_q", "cu_seqlens_kv"))},
        max_seqlen_q=int(inputs["max_seqlen_q"]),
        max_seqlen_kv=int(inputs["max_seqlen_kv"]),
        pad_between_seqs=inputs["pad_between_seqs"],
        total_tokens=inputs["tokens"].numel() if seq_idx else None,
    )


def _require_layout(segments: Ints, align: int | None, max_segments: int | None) -> None:
    if align is not None:
        require_count("align", align)
        starts = gapped_offsets(segments).physical
        if (starts % align).any():
            raise ValueError(
                f"The batch has a border at slot {starts[starts % align > 0][0]}, which is no multiple of "
                f"align={align}. Give batches() that align, or a multiple of it."
            )
    if max_segments is not None:
        require_count("max_segments", max_segments)
        if segments.max() > max_segments:
            raise ValueError(
                f"A row holds {segments.max()} examples, more than max_segments={max_segments}. Give batches() "
                "the same max_segments."
            )


def _inputs(batch: Batch, device: Device) -> dict[str, Any]:
    arrays = {
        "tokens": batch["tokens"],
        "labels": batch["targets"],
        "loss_mask": batch["loss_weights"],
        "position_ids": batch["position_ids"],
        "padding_mask": batch["segment_ids"] == 0,
    }
    inputs: dict[str, Any] = tensors(arrays, device)
    inputs["input_ids"] = inputs["tokens"]
    if joined_keys(batch):
        inputs["visual_inputs"] = VisualInputs(**tensors(processor_arrays(batch), device))
    if "input_features" in batch:  # Bridge's audio step reads the same kind of object under this name
        inputs["audio_inputs"] = inputs["visual_inputs"]
    return inputs


def _current(offsets: Offsets, gaps: bool, size: int, longest: int, device: Device) -> dict[str, Any]:
    real, most = tensor(_filled(offsets.real, size), device), tensor(longest, None, np.int32)
    keys = {"cu_seqlens_q": real, "cu_seqlens_kv": real, "max_seqlen_q": most, "max_seqlen_kv": most}
    if gaps:
        keys["cu_seqlens_q_padded"] = keys["cu_seqlens_kv_padded"] = tensor(_filled(offsets.physical, size), device)
    return {**keys, "pad_between_seqs": gaps}


def _legacy(offsets: Offsets, gaps: bool, size: int, longest: int, device: Device) -> dict[str, Any]:
    """Bridge cuts these offsets at their `argmin`, which so is their count."""
    keys = {"max_seqlen": tensor([[longest]], None, np.int32)}
    spelled = {"cu_seqlens": offsets.physical} | ({"cu_seqlens_unpadded": offsets.real} if gaps else {})
    for name, values in spelled.items():
        keys[name] = tensor(_filled(values, size, -1)[None], device)
        keys[f"{name}_argmin"] = tensor([[len(values)]], None, np.int64)
    return keys


def _megatron_lm(segments: Ints, max_segments: int | None, device: Device) -> dict[str, Any]:
    """Padding counts as part of a sequence, as Megatron-LM does not always broadcast `cu_seqlens_padded`."""
    rows, width = [gapped_offsets(row[None]) for row in segments], segments.shape[1]
    return {
        "cu_seqlens": tensor([_filled(row.physical, (max_segments or width) + 1) for row in rows], device),
        "max_seqlen": tensor([width if max_segments else row.longest for row in rows], None, np.int32),
    }


def _filled(offsets: Ints, size: int, filler: int | None = None) -> Ints:
    """`offsets` made `size` long with `filler`, or else with empty sequences."""
    return np.pad(offsets, (0, size - len(offsets)), constant_values=offsets[-1] if filler is None else filler)


def _require_unpacked(segment_ids: Ints) -> None:
    if segment_ids.max() > 1:
        raise ValueError(
            f"packed=False, but a row holds {segment_ids.max()} examples, which would see each other. Make the "
            "batches with packing='none', or pass packed=True."
        )
