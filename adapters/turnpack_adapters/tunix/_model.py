"""Runs a model of Tunix on a batch, and tests that it keeps the examples of a row apart."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from turnpack import Batch, Example, collate
from turnpack.layout import as_trees, has_trees
from turnpack_adapters.jax import attention_mask, tree_mask
from turnpack_adapters.jax._loss import log_probs_of

Arrays: TypeAlias = Mapping[str, jax.Array]

_TOKENS = 4  # in the context of the example that is tested, and in its answer
_TOLERANCE = 0.05  # of what other tokens in that context change. It leaves room for 16-bit floats


def logits_of(model: Any, batch: Arrays) -> jax.Array:
    """Flash attention reads no mask, so a model that takes the segments gets those too."""
    mask = tree_mask(batch) if has_trees(batch) else attention_mask(batch["segment_ids"])
    takes_segments = "segment_ids" in inspect.signature(model.__call__).parameters and not has_trees(batch)
    segments = {"segment_ids": batch["segment_ids"]} if takes_segments else {}
    return model(batch["tokens"], batch["position_ids"], None, mask[:, 0], **segments)[0]


def target_log_probs(model: Any, batch: Arrays) -> jax.Array:
    return log_probs_of(logits_of(model, batch), batch["targets"])


def require_exact(model: Any, like: Batch, place: Callable[[Batch], Arrays]) -> None:
    """Raises `ValueError` unless an example has the same logits at the far end of a row as it has alone.

    Args:
        model: As it will be trained.
        like: A micro-batch, whose shape, kind and ids are used.
        place: Puts a batch on the devices.
    """
    rows, width = like["tokens"].shape
    ids, random = np.unique(like["tokens"]), np.random.default_rng(0)
    size = min(_TOKENS, max(1, width // 4))
    context, answer, filler = (random.choice(ids, count) for count in (size, size, width - 2 * size))
    other_context = ids[(np.searchsorted(ids, context) + 1) % len(ids)]

    def answer_logits(*parts: Any, shared: int = 0) -> Any:
        batch = collate([[Example(part, np.zeros(len(part), np.float32)) for part in parts]] * rows, seq_len=width)
        if has_trees(like):
            batch = as_trees(batch, [[0, shared][: len(parts)]] * rows)
        end = sum(map(len, parts))
        return np.asarray(_logits_at(model, place(batch), np.arange(end - size, end)).addressable_data(0))

    alone = answer_logits(np.append(context, answer))
    if has_trees(like):  # a branch at the end of the row, whose prefix is at its start
        packed = answer_logits(np.append(context, filler), answer, shared=size)
    else:
        packed = answer_logits(filler, np.append(context, answer))
    effect = np.linalg.norm(answer_logits(np.append(other_context, answer)) - alone)
    if not np.linalg.norm(packed - alone) <= _TOLERANCE * effect:
        if has_trees(like):
            way_out = "make the batches without share_prefixes"
        elif "group_ids" in like:
            way_out = "use Tunix's own DPOTrainer, as a pair shares a row under any packing"
        else:
            way_out = "make the batches with packing='none'"
        raise ValueError(
            f"{type(model).__name__} gives an example other logits at the end of a row of {width} slots than alone. "
            "Its attention may pass over the mask, as flash attention does, or count a sliding window in slots and "
            f"not in positions. Turn flash attention off, or keep seq_len within the window. Or else {way_out}."
        )


@nnx.jit  # type: ignore[untyped-decorator]
def _logits_at(model: Any, batch: Arrays, slots: jax.Array) -> jax.Array:
    """Of one row, as all are alike. A copy runs, with no dropout, which LoRA's layers have even in evaluation."""
    model = nnx.clone(model)
    model.eval()
    nnx.update(model, jax.tree.map(jnp.zeros_like, nnx.state(model, nnx.LoRAParam)))
    return logits_of(model, batch)[:, slots].astype(jnp.float32).mean(0)
