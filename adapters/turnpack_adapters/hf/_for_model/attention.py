"""Attention that costs what the examples cost.

A model of transformers hands a 4D `attention_mask` to its attention function unread. So a `BranchMask` need not hold
any values. It says where the branches lie, and the model's own function is then called for each branch, on the keys of
its example. Grouped keys, soft caps and sinks stay that function's business. In a pack, each example is one branch.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from turnpack import Batch
from turnpack.layout import Ints, dense_offsets, example_slots, find_branches, has_trees
from turnpack_adapters._tensors import Device, tensor
from turnpack_adapters.hf._for_model import kernels
from turnpack_adapters.hf._for_model.deferred import Deferred, must_stay_in_graph, not_compiled
from turnpack_adapters.torch import tree_mask_mod

MaskForm: TypeAlias = Literal["branches", "kernel", "dense", "flex"]
"""A `BranchMask`, one under which a function of `kernels.py` replaces SDPA, a tensor, or a `BlockMask`."""

_QUERIES = 512  # in one call that needs a mask
_BLOCK, _STRIPE = 128, 1024  # slots in a block of FlexAttention, and queries whose mask is held at once


class Reach(NamedTuple):
    """How far back a layer sees, in positions, which in a tree are not slots.

    Attributes:
        window: How many tokens a sliding layer sees, counting the query.
        chunk: The size of the chunks within which a chunked layer attends.
    """

    window: int | None = None
    chunk: int | None = None

    def first_key(self, position: int) -> int:
        if self.chunk:
            return position - position % self.chunk
        return max(position - self.window + 1, 0) if self.window else 0

    def rule(self, ends: torch.Tensor, positions: torch.Tensor) -> Callable[..., torch.Tensor]:
        """Whether a query sees a key, as a `mask_mod` of FlexAttention."""
        sees = tree_mask_mod({"subtree_end": ends, "position_ids": positions}, window=self.window)
        if not self.chunk:
            return sees
        chunks = positions // self.chunk
        return lambda row, head, query, key: sees(row, head, query, key) & (chunks[row, query] == chunks[row, key])


@dataclass(frozen=True)
class Masking:
    """Makes a model's `attention_mask`, under which a token sees the earlier ones of its own example.

    Attributes:
        form: What kind of mask.
        dtype: That of the scores to which it is added.
        reach: The window of the sliding layers, and the chunk of the chunked ones.
        by_layer: Whether to give a dict with a mask for each type of layer, instead of one for all layers.
        strict: Whether reading the values of a `BranchMask` is an error.
    """

    form: MaskForm
    dtype: torch.dtype
    reach: Reach
    by_layer: bool = False
    strict: bool = False

    def __call__(self, batch: Batch, device: Device) -> Any:
        branches = _Branches.of(batch, device)
        if not self.by_layer:
            return self._mask(branches, self.reach)
        reaches = {"full_attention": Reach()}
        if self.reach.window:
            reaches["sliding_attention"] = Reach(window=self.reach.window)
        if self.reach.chunk:
            reaches["chunked_attention"] = Reach(chunk=self.reach.chunk)
        return MaskByLayer({kind: self._mask(branches, reach) for kind, reach in reaches.items()})

    def _mask(self, branches: "_Branches", reach: Reach) -> Any:
        if self.form == "flex":
            return _block_mask(reach.rule(branches.ends, branches.positions), branches.ends)
        if self.form == "dense":
            return _dense_mask(branches, reach, self.dtype, branches.ends.device)
        return _branch_mask(self, branches, reach, branches.ends.new_zeros((), dtype=self.dtype))


@dataclass(frozen=True, eq=False)
class _Branches:
    """The branches of a batch whose rows are laid end to end.

    Attributes:
        ends, positions: The batch's `subtree_end` and `position_ids`.
        uses: For each slot, the number of examples that it is part of.
        query_offsets, key_offsets: Where each branch begins among the slots, and among the gathered keys.
        key_indices: The slots from which the keys are gathered, or `None` if nothing is shared.
        bands: The masks that `_band` has made. All layers use the same ones.
        takers: The names of the attention functions that have been run by branch.
    """

    ends: torch.Tensor
    positions: torch.Tensor
    uses: torch.Tensor
    query_offsets: Ints
    key_offsets: Ints
    key_indices: torch.Tensor | None
    bands: dict[Any, torch.Tensor] = field(default_factory=dict)
    takers: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, batch: Batch, device: Device) -> "_Branches":
        uses = np.bincount(example_slots(batch), minlength=batch["tokens"].size)
        uses += not uses.any()  # a mean over no slot would be NaN
        positions, counts = tensor(batch["position_ids"], device), tensor(uses, device)
        if has_trees(batch):
            queries, indices, keys = find_branches(batch)
            ends, gathered = tensor(batch["subtree_end"], device), tensor(indices, device, np.int64)
            return cls(ends, positions, counts, queries, keys, gathered)
        offsets = dense_offsets(batch["segment_ids"]).physical
        return cls(tensor(sequence_ends(batch["segment_ids"]), device), positions, counts, offsets, offsets, None)

    @property
    def longest(self) -> int:
        return int(np.diff(self.key_offsets).max())

    def gathered(self, keys: torch.Tensor) -> torch.Tensor:
        """For one branch after another, the keys or values of its whole example."""
        return keys if self.key_indices is None else keys.index_select(0, self.key_indices.to(keys.device))

    def offsets(self, device: torch.device) -> dict[str, Any]:
        """The arguments of variable-length flash attention, under the names that transformers gives them."""
        return {
            "cu_seq_lens_q": tensor(self.query_offsets, device),
            "cu_seq_lens_k": tensor(self.key_offsets, device),
            "max_length_q": int(np.diff(self.query_offsets).max()),
            "max_length_k": self.longest,
        }


class BranchMask(Deferred):
    """Stands for an additive `[rows, 1, width, width]` mask, which is made only for code that reads its values.

    Its own shape is `[rows, 1, 1, width]`, so that nothing sets aside memory for the square.
    """

    masking: Masking
    branches: _Branches
    reach: Reach
    conversions = tuple(getattr(torch.Tensor, name) for name in ("to", "clone", "cpu", "cuda", "detach", "pin_memory"))

    def reshape(self, *shape: Any) -> torch.Tensor:
        """The balancing loss of a mixture of experts takes `mask.reshape(-1)` for how much each slot counts."""
        return self.branches.uses if shape == (-1,) else self.compute().reshape(*shape)

    def converted(self, convert: Any, like: torch.Tensor) -> torch.Tensor:
        return _branch_mask(self.masking, self.branches, self.reach, like)

    def __reduce_ex__(self, protocol: Any) -> Any:
        like = torch.zeros((), dtype=self.dtype, device=self.device)
        return _branch_mask, (self.masking, self.branches, self.reach, like)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"BranchMask(shape={tuple(self.shape)}, branches={len(self.branches.query_offsets) - 1}, {self.reach})"


class MaskByLayer(dict[str, Any]):
    """A mask for each type of layer, which a balancing loss can read as it does a single one."""

    def reshape(self, *shape: Any) -> torch.Tensor:
        return self["full_attention"].reshape(*shape)


def was_passed_over(mask: Any) -> bool:
    """Whether this is a `BranchMask`, or several, and a forward pass has not attended by it."""
    one = mask["full_attention"] if isinstance(mask, dict) else mask
    return isinstance(one, BranchMask) and not one.branches.takers


def sequence_ends(segment_ids: Ints) -> Ints:
    """`subtree_end` for rows in which nothing is shared."""
    borders = dense_offsets(segment_ids).physical
    return np.repeat((borders[1:] - 1) % segment_ids.shape[1] + 1, np.diff(borders)).reshape(segment_ids.shape)


def _branch_mask(masking: Masking, branches: _Branches, reach: Reach, like: torch.Tensor) -> BranchMask:
    def dense() -> torch.Tensor:
        if masking.strict:
            raise ValueError("This mask is only for the attention functions of transformers, and has no values.")
        return _dense_mask(branches, reach, like.dtype, like.device)

    _route_attention()
    rows, width = branches.ends.shape
    mask = BranchMask.of(dense, (rows, 1, 1, width), like)
    mask.masking, mask.branches, mask.reach = masking, branches, reach
    return mask


@functools.cache
def _route_attention() -> None:
    """Has the attention functions of transformers go by a `BranchMask`. They treat any other mask as before.

    Registering a function under a new name would not do. That takes a change to each model's config, which would have
    to last until the backward pass, and it would hide the eager function that only the model knows.
    """
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

    if look_up := getattr(functions, "get_interface", None):  # transformers 4 has none, and reads the values

        def get_interface(name: str, *args: Any, **kwargs: Any) -> Callable[..., Any]:
            return functools.partial(_attend, look_up(name, *args, **kwargs), name)

        functions.get_interface = get_interface


def _attend(function: Callable[..., Any], name: str, /, *args: Any, **options: Any) -> Any:
    """Takes the arguments of an attention function: the module, the queries, keys and values, and the mask."""
    mask = args[4] if len(args) > 4 else options.get("attention_mask")
    if not isinstance(mask, BranchMask) or len(args) not in (4, 5):
        return function(*args, **options)
    module, query, key, value = args[:4]
    options.pop("attention_mask", None)
    is_known = name in ("eager", "sdpa") or "flash" in name
    is_traced = must_stay_in_graph()
    if is_known and not is_traced and not options.get("output_attentions"):
        return _attend_by_branch(function, name, module, query, key, value, mask, options), None
    dense = _dense_mask(mask.branches, mask.reach, mask.dtype, query.device) if is_traced else mask.compute()
    return function(module, query, key, value, dense, **options)


@not_compiled
def _attend_by_branch(
    function: Callable[..., Any],
    name: str,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: BranchMask,
    options: dict[str, Any],
) -> torch.Tensor:
    """Takes `[rows, heads, width, size]`, and gives `[rows, width, heads, size]`."""
    branches, reach = mask.branches, mask.reach
    if any((len(each), each.shape[2]) != branches.ends.shape for each in (query, key, value)):
        return function(module, query, key, value, mask.compute(), **options)[0]
    branches.takers.add(name)
    query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    if name == "sdpa" and mask.masking.form == "kernel" and not options.get("dropout"):
        output = _by_kernel(query, key, value, branches, reach, options.get("scaling"))
        if output is not None:
            return output.unflatten(0, branches.ends.shape)
    key, value = branches.gathered(key), branches.gathered(value)

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, band: Any, **more: Any) -> torch.Tensor:
        tensors = (each[None].transpose(1, 2) for each in (query, key, value))
        return function(module, *tensors, band, **options | more)[0].squeeze(0)

    if "flash" in name:  # its causal mask and its window are aligned at the last key, as a branch needs
        output = attend(query, key, value, None, **branches.offsets(query.device))
    else:
        queries, keys = (np.diff(offsets).tolist() for offsets in (branches.query_offsets, branches.key_offsets))
        band = functools.partial(_band, branches, reach, query)
        parts = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
        output = torch.cat([out for part in parts for out in _by_stripe(attend, *part, reach, band, name == "sdpa")])
    return output.unflatten(0, branches.ends.shape)


def _by_stripe(
    attend: Callable[..., torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    reach: Reach,
    band: Callable[[int, int], torch.Tensor],
    is_causal_unmasked: bool,
) -> Iterator[torch.Tensor]:
    """Yields the outputs of one branch, some queries at a time, each on only the keys that those can see."""
    depth, length = len(key) - len(query), len(key)
    if is_causal_unmasked and not depth and not reach.first_key(length - 1):
        yield attend(query, key, value, None)
        return
    chunks = range(reach.first_key(depth) + reach.chunk, length, reach.chunk) if reach.chunk else ()
    borders = sorted({*range(depth, length, _QUERIES), *chunks, length})
    for (start, stop), own in zip(itertools.pairwise(borders), query.split(np.diff(borders).tolist()), strict=True):
        first = reach.first_key(start)
        seen = (key, value) if stop - first == length else (key[first:stop], value[first:stop])
        yield attend(own, *seen, band(stop - start, start - first))


def _band(branches: _Branches, reach: Reach, like: torch.Tensor, queries: int, before: int) -> torch.Tensor:
    """The additive mask of some queries on `before` earlier keys and on their own. All are views of one array."""
    name = reach, like.dtype, like.device
    if name not in branches.bands:
        longest = branches.longest
        height, past = min(longest, _QUERIES), min(longest, reach.window or reach.chunk or longest)
        seen = torch.ones(height, past + height, dtype=torch.bool, device=like.device).tril_(past)
        branches.bands[name] = _additive(seen.triu_(past - reach.window + 1) if reach.window else seen, like.dtype)
    whole = branches.bands[name]
    past = whole.shape[1] - len(whole)
    band = whole[None, None, :queries, past - before : past + queries]
    return band if band.is_cpu else band.clone()  # the kernels of CUDA need an aligned start


def _by_kernel(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: _Branches, reach: Reach, scale: float | None
) -> torch.Tensor | None:
    """Returns `None` for a layer that no kernel suits."""
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, the rotary embedding leaves float32
    if query.is_cpu and not reach.first_key(branches.longest - 1):
        rows, width = branches.ends.shape
        ends = branches.ends.cpu().numpy() + width * np.arange(rows)[:, None]
        return kernels.merged(query, key, value, branches.query_offsets, ends.ravel(), scale)
    if query.is_cuda and value.element_size() == 2 and not reach.chunk:
        offsets = list(branches.offsets(query.device).values())
        return kernels.varlen(query, branches.gathered(key), branches.gathered(value), offsets, scale, reach.window)
    return None


def _additive(seen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype).masked_fill_(seen, 0)


def _dense_mask(branches: _Branches, reach: Reach, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    rule = reach.rule(branches.ends.to(device), branches.positions.to(device))
    rows, slots = (torch.arange(size, device=device) for size in branches.ends.shape)
    return _additive(rule(rows[:, None, None, None], None, slots[:, None], slots), dtype)


def _block_mask(rule: Callable[..., torch.Tensor], like: torch.Tensor) -> Any:
    """What `create_block_mask` gives, without the ten bytes for each pair of slots that it takes unless compiled."""
    from torch.nn.attention.flex_attention import BlockMask  # slow to import

    rows, slots = (torch.arange(size, device=like.device) for size in like.shape)
    stripes = []
    for queries in slots.split(_STRIPE):
        seen = rule(rows[:, None, None, None], None, queries[:, None], slots)
        seen = torch.nn.functional.pad(seen, (0, -len(slots) % _BLOCK, 0, -len(queries) % _BLOCK))
        blocks = seen.unflatten(3, (-1, _BLOCK)).unflatten(2, (-1, _BLOCK))
        stripes.append(torch.stack([blocks.any(5).any(3), blocks.all(5).all(3)]))
    live, full = torch.cat(stripes, dim=3)

    def listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return blocks.sum(3, dtype=torch.int32), blocks.int().argsort(dim=3, descending=True, stable=True).int()

    return BlockMask.from_kv_blocks(
        *listed(live & ~full), *listed(full), BLOCK_SIZE=_BLOCK, mask_mod=rule, seq_lengths=(len(slots), len(slots))
    )
