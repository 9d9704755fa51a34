"""Attention on packs and trees by the kernels that come with torch, where a model's own function is plain SDPA.

Both functions take and give `[slots, heads, size]`. The probe tests each on the model before it is used.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from turnpack.layout import Ints

# There is no public name for these, and no public function that gives the log-sum-exp on a CPU.
_FORWARD, _BACKWARD = (f"_scaled_dot_product_flash_attention_for_cpu{ending}" for ending in ("", "_backward"))


def varlen(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: Sequence[Any],
    scale: float | None,
    window: int | None,
) -> Any:
    """On CUDA: all branches in one call of flash attention, each with the gathered keys of its example."""
    from torch.nn.attention.varlen import varlen_attn

    sizes = (window or 0) - 1, 0
    grouped = query.shape[1] != key.shape[1]
    return varlen_attn(query, key, value, *offsets, scale=scale, window_size=sizes, enable_gqa=grouped)


def merged(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, borders: Ints, ends: Ints, scale: float | None
) -> torch.Tensor:
    """On a CPU: a shared prefix is read once by all the branches below it, so no key is gathered and no mask is made.

    Args:
        query, key, value: Those of rows that are laid end to end.
        borders: Where each branch begins, and last the number of slots.
        ends: For each slot, where the slots that see it end.
        scale: That of SDPA.
    """
    return _Merged.apply(query.contiguous(), key.contiguous(), value.contiguous(), list(_blocks(borders, ends)), scale)


def _blocks(borders: Ints, ends: Ints) -> Iterator[tuple[slice, slice]]:
    """Yields queries and the keys that they see: each branch with itself, and each piece of it with those below."""
    for start, stop in itertools.pairwise(borders.tolist()):
        yield slice(start, stop), slice(start, stop)
        forks = (np.flatnonzero(np.diff(ends[start:stop])) + start + 1).tolist()
        for first, last in itertools.pairwise([start, *forks, stop]):
            if ends[first] > stop:
                yield slice(stop, int(ends[first])), slice(first, last)


class _Merged(torch.autograd.Function):
    """A softmax over several blocks of keys is the mean of theirs, weighted by each block's sum of exponentials."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, blocks: Any, scale: float | None) -> torch.Tensor:
        output = torch.zeros_like(query, dtype=torch.promote_types(query.dtype, torch.float32))
        log_sums = output.new_full(query.shape[:2], -torch.inf)
        for queries, keys in blocks:
            own, own_sums = _call(_FORWARD, (query[queries], key[keys], value[keys]), queries == keys, scale)
            log_sums[queries] = torch.logaddexp(log_sums[queries], own_sums)
            output[queries].lerp_(own.to(output.dtype), (own_sums - log_sums[queries]).exp_()[..., None])
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        query, key, value, output, log_sums = ctx.saved_tensors
        gradient, totals = (
            gradient.contiguous(),
            [torch.zeros_like(x, dtype=log_sums.dtype) for x in (query, key, value)],
        )
        for queries, keys in ctx.blocks:
            tensors = gradient[queries], query[queries], key[keys], value[keys], output[queries], log_sums[queries]
            parts = _call(_BACKWARD, tensors, queries == keys, ctx.scale)
            for total, slots, part in zip(totals, (queries, keys, keys), parts, strict=True):
                total[slots] += part
        return *(total.to(query.dtype) for total in totals), None, None


def _call(name: str, tensors: Sequence[torch.Tensor], is_causal: bool, scale: float | None) -> list[torch.Tensor]:
    by_head = (tensor[None].transpose(1, 2) for tensor in tensors)
    return [
        result[0].transpose(0, 1) for result in getattr(torch.ops.aten, name)(*by_head, 0.0, is_causal, scale=scale)
    ]
