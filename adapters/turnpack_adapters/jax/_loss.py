"""The log-probabilities of a batch's targets, their sums for each example and group, and the loss."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from turnpack.layout import Ints, owner_ids
from turnpack.options import require_count
from turnpack_adapters._groups import GroupSums, require_groups
from turnpack_adapters.jax._arrays import in_whole_rows


def token_log_probs(
    hidden: jax.Array, head: Callable[[jax.Array], jax.Array], batch: Mapping[str, jax.Array], *, chunk: int = 256
) -> jax.Array:
    """float32 `[rows, width]`: the log-probability of each target that has a loss weight, and 0 elsewhere.

    Only one chunk's logits exist at a time, in the backward pass too, and chunks without a weight are skipped.
    A target that `head` has no logit for gives NaN.

    Args:
        hidden: `[rows, width, size]`, the output of the model's last norm.
        head: From `[rows, slots, size]` to the logits, such as `lambda x: x @ table.T`, with any cap or scale.
        batch: What `to_jax` gives.
        chunk: How many slots of each row a chunk holds.

    >>> batch = {"targets": jnp.array([[1, 0]]), "loss_weights": jnp.array([[1.0, 0.0]])}
    >>> jnp.exp(token_log_probs(jnp.ones((1, 2, 3)), lambda x: x @ jnp.ones((3, 4)), batch)).round(2).tolist()
    [[0.25, 1.0]]
    """
    require_count("chunk", chunk)
    hidden, all_targets, trained = in_whole_rows(hidden, batch["targets"], batch["loss_weights"] != 0)
    if hidden.shape[:2] != trained.shape:
        raise ValueError(f"hidden has the shape {hidden.shape}, but the batch has {trained.shape}. Do not shift it.")
    rows, width = trained.shape
    chunk = min(chunk, width)
    order = jnp.argsort(~trained, stable=True)  # each row's trained slots come first

    def in_chunks(array: jax.Array) -> jax.Array:
        array = _along_slots(array, order)
        array = jnp.pad(array, [(0, 0), (0, -width % chunk), *[(0, 0)] * (array.ndim - 2)])
        return array.reshape(rows, -1, chunk, *array.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def of_chunk(parts: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        states, targets, wanted = parts
        nothing = jnp.zeros_like(wanted, jnp.float32)
        return jax.lax.cond(wanted.any(), lambda: log_probs_of(head(states), targets), lambda: nothing)

    found = jax.lax.map(of_chunk, (in_chunks(hidden), in_chunks(all_targets), in_chunks(trained)))
    return jnp.where(trained, _along_slots(found.swapaxes(0, 1).reshape(rows, -1), jnp.argsort(order)), 0)


def log_probs_of(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Picks by comparing and not by indexing, which also works on a vocabulary that is sharded."""
    logits, size = logits.astype(jnp.float32), logits.shape[-1]
    picked = jnp.where(targets[..., None] == jnp.arange(size)[None, None], logits, 0).sum(-1)
    return jnp.where(targets < size, picked - jax.nn.logsumexp(logits, axis=-1), jnp.nan)


def weighted_loss(
    log_probs: jax.Array, batch: Mapping[str, jax.Array], total_weight: ArrayLike | None = None
) -> jax.Array:
    """The weighted mean of the trained tokens' losses, or 0 if there are none.

    Args:
        log_probs: `[rows, width]`, the log-probability of each of `batch["targets"]`. Untrained slots are not read.
        batch: What `to_jax` gives. Its groups and extras have no part in this loss.
        total_weight: The divisor; by default the batch's own. For a micro-batch, give `batches.total_weight(step)`.
    """
    total = jnp.sum(batch["loss_weights"]) if total_weight is None else jnp.asarray(total_weight)
    return -_weighted(log_probs, batch).sum() / jnp.where(total > 0, total, 1)


def example_log_probs(log_probs: jax.Array, batch: Mapping[str, jax.Array]) -> jax.Array:
    """`[rows, width]`: each example's weighted sum of `log_probs`. A row's examples are its first columns, in order.

    >>> batch = {"segment_ids": jnp.array([[1, 1, 2]]), "loss_weights": jnp.array([[1.0, 0.5, 1.0]])}
    >>> example_log_probs(jnp.array([[-1.0, -2.0, -4.0]]), batch).tolist()
    [[-2.0, -4.0, 0.0]]
    """
    return _sum_by(owner_ids(batch), _weighted(log_probs, batch))


def group_log_probs(log_probs: jax.Array, batch: Mapping[str, jax.Array]) -> GroupSums:
    """Sums the log-probabilities of the trained tokens of each group's chosen side, and those of its rejected side.

    >>> batch = {
    ...     "group_ids": jnp.array([[1, 1, 1, 1]]),
    ...     "preferred": jnp.array([[1, 1, 0, 0]]),
    ...     "loss_weights": jnp.array([[1.0, 1.0, 0.0, 1.0]]),
    ... }
    >>> sums = group_log_probs(jnp.array([[-1.0, -2.0, -4.0, -8.0]]), batch)
    >>> sums.chosen[sums.is_pair].tolist(), sums.rejected[sums.is_pair].tolist()
    ([-3.0], [-8.0])

    Args:
        log_probs: `[rows, width]`, the log-probability of each of `batch["targets"]`. Untrained slots are not read.
        batch: A Batch of a corpus with preferences, or a piece of one. It may be packed, and may share prefixes.

    Returns:
        A named tuple of `chosen` and `rejected`, and of `chosen_tokens` and `rejected_tokens`, which count their
        tokens. Each is `[rows, width]`, with a row's groups in its first columns. `is_pair` is true for each group
        that has both sides. The shapes do not depend on the groups, so one compilation serves a whole run.
    """
    require_groups(log_probs, batch)
    weighted, weights, preferred = in_whole_rows(_weighted(log_probs, batch), batch["loss_weights"], batch["preferred"])

    def summed(values: jax.Array, side: int) -> jax.Array:
        return _sum_by(batch["group_ids"], jnp.where(preferred == side, values, 0))

    return GroupSums(summed(weighted, 1), summed(weighted, 0), summed(weights, 1), summed(weights, 0))


def _weighted(log_probs: jax.Array, batch: Mapping[str, jax.Array]) -> jax.Array:
    log_probs, weights = in_whole_rows(log_probs, batch["loss_weights"])
    if log_probs.shape != weights.shape:
        raise ValueError(f"log_probs has the shape {log_probs.shape}, but the batch has {weights.shape}.")
    return jnp.where(weights != 0, log_probs, 0) * weights


def _sum_by(ids: jax.Array | Ints, values: jax.Array) -> jax.Array:
    """Row by row. The ids count from 1, and 0 is left out."""
    return jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=values.shape[1]))(
        *in_whole_rows(values, ids - 1)
    )


def _along_slots(array: jax.Array, slots: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, own: row[own])(array, slots)
