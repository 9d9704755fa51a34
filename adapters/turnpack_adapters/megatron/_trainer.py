"""A trainer's settings: its step sizes, and what makes its loss the weighted mean over a step's tokens."""

import functools
import logging
import math
import re
from typing import Any

import numpy as np

from turnpack import Batch, Corpus
from turnpack.layout import Floats, without_extras

_SAMPLE = 256  # examples whose single weights are looked at
_SMALL_SCALES = range(1, 1001)
_PRECISION = 2**16  # the most that an average token counts for
_LARGEST_STEP = 2**24  # tokens in a step whose size cannot be seen


def setting(config: Any, path: str) -> Any:
    """The value at a dotted path, or `None`: which settings exist depends on the model and on Megatron's version."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), config)


def step_sizes(train: Any) -> list[int]:
    """Every global batch size that the run goes through, as far as they can be seen."""
    if schedule := setting(train, "step_batch_size_schedule"):  # such as "0:768 250B:1.5K"
        sizes = re.findall(r":([\d.]+)(K?)", schedule.upper())
        return [int(float(number) * (1000 if thousands else 1)) for number, thousands in sizes]
    if not (size := setting(train, "global_batch_size")):
        return []
    first, increment, _ = setting(train, "rampup_batch_size") or (size, 1, 0)
    return [*range(int(first), size, int(increment)), size]


def balanced_size(train: Any, turn: int) -> int:
    """The samples that are balanced together: the most of which every step holds a whole number.

    `turn` is the size of one micro-batch on all ranks, down to a multiple of which Megatron may round a step.
    """
    return math.gcd(*(size - size % turn for size in step_sizes(train))) or turn


def require_per_token_loss(model: Any, train: Any, change: str) -> None:
    """Without it, Megatron gives each micro-batch the same weight, however few tokens it trains.

    `model` and `train` hold the settings of the model and of the batch sizes; `change` says how to turn it on.
    """
    if set(step_sizes(train)) == {setting(train, "micro_batch_size")} and (
        setting(model, "context_parallel_size") in (None, 1)
    ):
        return  # a step is one micro-batch on one rank, so the two means are the same
    enabled = setting(model, "calculate_per_token_loss")
    if enabled is None:
        text = "Megatron's settings cannot be seen. For a step's loss to be its mean over tokens, %s."
        logging.getLogger("turnpack").warning(text, change)
    elif not enabled:
        raise ValueError(
            "calculate_per_token_loss is off, so Megatron would average the means of the micro-batches, and a token "
            f"would count for more where few are trained. To train on the mean over a step's tokens, {change}."
        )


def weight_scale(corpus: Corpus, seq_len: int, train: Any) -> float:
    """A factor for all loss weights, under which Megatron's count of them is their sum.

    Megatron divides by a sum in which each micro-batch's weight is rounded down. A common factor leaves the mean as it
    is. So this is the least one that makes the weights whole, or else one so large that rounding takes next to nothing.
    """
    sums = corpus.weight_sums
    weighted = np.flatnonzero(sums != corpus.trained_tokens)
    if not len(weighted):
        return 1
    sample = weighted[:: len(weighted) // _SAMPLE + 1].tolist()
    weights = np.unique(np.concatenate([corpus[index].weights for index in sample]))
    distinct_sums = np.unique(sums[weighted])
    step_tokens = max(step_sizes(train), default=0) * seq_len or _LARGEST_STEP
    most = min(_PRECISION, 2**30 / step_tokens) / float((sums / corpus.lengths).max())  # the count is an int32
    for scale in _SMALL_SCALES[: max(1, int(most))]:
        if _is_whole(weights * scale).all() and _is_whole(distinct_sums * scale).all():
            return scale
    return float(2 ** np.floor(np.log2(most)))


def for_supervised_loss(batch: Batch, scale: float) -> Batch:
    """The batch with its weights scaled, and without its extras, which are only there if they are ignored."""
    batch = without_extras(batch)
    if scale != 1:
        weights = batch["loss_weights"] * np.float32(scale)
        batch["loss_weights"] = np.where(_is_whole(weights), np.rint(weights), weights)  # 0.7 * 10 may fall short of 7
    return batch


def require_no_other_loss(model: Any, scale: float) -> None:
    """Megatron divides these losses by the same count, so a factor on the weights would weaken them."""
    has_experts = setting(model, "num_moe_experts") or setting(model, "num_experts")
    names = ("moe_aux_loss_coeff", "moe_z_loss_coeff") * bool(has_experts) + ("dsa_indexer_loss_coeff",)
    if scale != 1 and (used := [name for name in names if np.any(setting(model, name) or 0)]):
        raise ValueError(
            f"The data has fractional weights, whose sum Megatron would round down. Multiplying them by {scale:g} "
            f"prevents that, but weakens the loss of {' and '.join(used)} as much. Use whole numbers as weights, such "
            "as 2 and 1 for 1 and 0.5, and raise that coefficient by the same factor."
        )


def _is_whole(values: Floats) -> Any:
    return np.isclose(values, np.rint(values), rtol=1e-6, atol=0)
