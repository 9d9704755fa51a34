"""The ways to tell a model where a Batch's examples begin and end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from turnpack import Batch
from turnpack.layout import (
    Ints,
    dense_offsets,
    example_lengths,
    example_slots,
    has_trees,
    owner_ids,
    per_token_keys,
    processor_arrays,
    sequence_indices,
)
from turnpack_adapters._tensors import Device, tensor, tensors
from turnpack_adapters.hf._for_model.attention import Masking

FLASH_ATTENTION_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_TOKEN_KEYS = ("tokens", "targets", "loss_weights", "position_ids")
SLOT_KEYS = (*_TOKEN_KEYS, "segment_ids")
_EMPTY = 8  # slots that are kept of a batch without examples

RopeIndex: TypeAlias = Callable[[Mapping[str, Any]], torch.Tensor]
"""A function that takes a model's inputs with one example a row, and returns its `[axes, rows, width]` positions."""


@dataclass(frozen=True)
class Layout:
    """One way to hand a Batch to a model. Every layout keeps the examples in their order, row by row.

    Attributes:
        rows: Whether to keep the Batch's rows, join them into one, or give each example a row of its own.
        keys: Which of `seq_idx` and flash attention's arguments to pass beside `position_ids`.
        mask: The attention mask to pass beside them, if any.
        axes: The length of the first axis of `position_ids`, for models with multimodal RoPE. It is 3, or 4 if the
            text's positions come first.
    """

    rows: Literal["packed", "joined", "unpacked"]
    keys: tuple[str, ...] = ()
    mask: Masking | None = None
    axes: int | None = None

    def arrange(self, batch: Batch) -> Batch:
        return batch if self.rows == "packed" else joined(batch) if self.rows == "joined" else unpacked(batch)

    def inputs(self, batch: Batch, device: Device, rope_index: RopeIndex | None = None) -> dict[str, Any]:
        """Returns the model's arguments, without labels, for a batch that has been through `arrange`."""
        inputs: dict[str, Any] = tensors({"input_ids": batch["tokens"], **processor_arrays(batch)}, device)
        inputs["use_cache"] = False  # with a cache, a model does not look for borders in the positions
        if self.rows == "unpacked":
            return inputs | _padding(batch, device)
        inputs["position_ids"] = tensor(batch["position_ids"], device, "int64")
        inputs |= self._borders(batch, device)
        if self.axes:
            inputs["position_ids"] = tensor(_positions_by_axis(batch, rope_index)[-self.axes :], device, "int64")
        return inputs

    def without_padding(self, batch: Batch, device: Device) -> dict[str, Any]:
        """The `slots` of an arranged batch that make one row without padding, and the arguments that then change."""
        kept = owner_ids(batch) > 0
        if not kept.any():
            kept[0, :_EMPTY] = True
        return {
            "slots": tensor(np.flatnonzero(kept)[None], device),
            "inputs": self._borders(joined(batch, kept), device),
        }

    def _borders(self, batch: Batch, device: Device) -> dict[str, Any]:
        """Flash attention reads the offsets, and recurrent layers `seq_idx`. Trees have no borders but the mask."""
        borders = {"attention_mask": self.mask(batch, device)} if self.mask else {}
        if has_trees(batch) or not self.keys:
            return borders
        offsets = dense_offsets(batch["segment_ids"])
        cumulative = tensor(offsets.physical, device)
        known = dict(zip(FLASH_ATTENTION_KEYS, (cumulative, cumulative, offsets.longest, offsets.longest), strict=True))
        known["seq_idx"] = tensor(sequence_indices(batch["segment_ids"]), device)
        return borders | {name: known[name] for name in self.keys}


UNPACKED = Layout("unpacked")


def joined(batch: Batch, kept: NDArray[np.bool_] | None = None) -> Batch:
    """Lays all rows end to end in one row. With `kept`, only those slots, which must be whole examples."""
    owners = owner_ids(batch)
    kept = np.ones(owners.shape, bool) if kept is None else kept
    starts = (np.diff(sequence_indices(owners), axis=1, prepend=-1) > 0) & (owners > 0)
    numbers = starts.cumsum(dtype=np.int32).reshape(owners.shape) * (owners > 0)
    arrays = {name: batch[name] for name in (*_TOKEN_KEYS, *per_token_keys(batch))}
    if has_trees(batch):
        ends = np.take_along_axis(kept.cumsum().reshape(kept.shape), batch["subtree_end"] - 1, axis=1)
        arrays |= {"example_ids": numbers, "subtree_end": ends}
    else:
        arrays["segment_ids"] = numbers
    return batch | {name: array[kept][None] for name, array in arrays.items()}


def unpacked(batch: Batch) -> Batch:
    """Gives each example a row of its own. The arrays of media need no change, because the order stays the same."""
    if not has_trees(batch) and batch["segment_ids"].max() < 2:
        return batch
    lengths, slots = example_lengths(batch), example_slots(batch)
    places = np.arange(lengths.max(initial=1)) < (lengths if len(lengths) else np.zeros(1))[:, None]
    arrays = {"segment_ids": places.astype(np.int32)}
    for name in *_TOKEN_KEYS, *per_token_keys(batch):
        arrays[name] = np.zeros(places.shape, batch[name].dtype)
        arrays[name][places] = batch[name].ravel()[slots]
    arrays["tokens"][~places] = batch["targets"][0, -1]  # nothing follows a row's last slot, so this is the pad id
    return _without_trees(batch) | arrays


def roots_only(batch: Batch) -> Batch:
    """The same rows without trees, in which every branch that shares slots has become padding.

    Examples with media share nothing, so they all remain.
    """
    if not has_trees(batch):
        return batch
    ids, offsets = batch["example_ids"], dense_offsets(batch["example_ids"]).physical
    is_root = np.repeat(batch["position_ids"].ravel()[offsets[:-1]] == 0, np.diff(offsets)).reshape(ids.shape)
    return _without_trees(batch) | {"segment_ids": ids * is_root}


def _padding(batch: Batch, device: Device) -> dict[str, Any]:
    """The mask for rows of one example each, under which a model computes the positions itself."""
    seen = batch["segment_ids"] > 0
    seen[:, 0] = True  # flash attention needs a token in an empty row too
    return {"attention_mask": tensor(seen, device, "int64")}


def _without_trees(batch: Batch) -> Batch:
    return {name: array for name, array in batch.items() if name not in ("example_ids", "subtree_end")}


def _positions_by_axis(batch: Batch, rope_index: RopeIndex | None) -> Ints:
    """Returns `[4, rows, width]`: the text's positions, then those that the model gives each example alone."""
    positions = np.repeat(batch["position_ids"][None], 4, axis=0)
    if rope_index and processor_arrays(batch):
        alone = unpacked(batch)
        own = rope_index(UNPACKED.inputs(alone, None)).numpy()
        positions.reshape(4, -1)[-len(own) :, example_slots(batch)] = own[:, alone["segment_ids"] > 0]
    return positions
