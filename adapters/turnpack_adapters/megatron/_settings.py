"""Reading a trainer's settings, and the checks that both trainers need."""

import functools
import logging
from typing import Any

_log = logging.getLogger("turnpack")


def setting(config: Any, path: str) -> Any:
    """The value at a dotted path, or `None`: which settings exist depends on the model and on Megatron's version."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), config)


def constant_step_size(train: Any, steps_done: int | None, samples_done: int | None) -> int | None:
    """The global batch size, if it can be seen. Balanced steps are dealt for one size, so another would repeat rows."""
    size = setting(train, "global_batch_size")
    for name in "rampup_batch_size", "step_batch_size_schedule":
        if setting(train, name):
            raise ValueError(f"packing='balanced' needs steps of one size. Take out {name}, or use packing='offline'.")
    if size and steps_done and samples_done and steps_done * size != samples_done:
        raise ValueError(
            f"The checkpoint has trained on {samples_done} samples in {steps_done} steps, but a step now has {size}. "
            "The order of packing='balanced' depends on the global batch size, so keep the earlier one."
        )
    if size is None:
        _log.warning("Megatron's global batch size cannot be seen, so only the ranks of one micro-batch are balanced.")
    return size


def require_per_token_loss(model: Any, train: Any, change: str) -> None:
    """Without it, Megatron gives each micro-batch the same weight, however few tokens it trains.

    `model` and `train` hold the settings of the model and of the batch sizes; `change` says how to turn it on.
    """
    step, piece = setting(train, "global_batch_size"), setting(train, "micro_batch_size")
    if step is not None and step == piece and setting(model, "context_parallel_size") in (None, 1):
        return  # a step is one micro-batch on one rank, so the two means are the same
    enabled = setting(model, "calculate_per_token_loss")
    if enabled is None:
        _log.warning("Megatron's settings cannot be seen. For a step's loss to be its mean over tokens, %s.", change)
    elif not enabled:
        raise ValueError(
            "calculate_per_token_loss is off, so Megatron would average the means of the micro-batches, and a token "
            f"would count for more where few are trained. To train on the mean over a step's tokens, {change}. To "
            "keep Megatron's average, give the provider allow_micro_batch_mean=True."
        )
