"""Refuses what a Batch or a corpus holds and a trainer would pass over."""

from collections.abc import Collection, Iterable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from turnpack.errors import explain
from turnpack.layout.examples import owner_ids
from turnpack.layout.media import extra_keys, joined_keys
from turnpack.layout.trees import has_trees
from turnpack.values import Batch, Example, ExampleArrays

Feature: TypeAlias = Literal["groups", "extras", "trees", "media", "weights"]
"""What a Batch can hold beyond packed text. `"weights"` stands for loss weights other than 0 and 1."""


def require_honoured(batch: Batch, consumer: str, honours: Collection[Feature] = ()) -> None:
    """Raises `ValueError` if the batch has a feature that `consumer` would pass over."""
    if "groups" not in honours and "group_ids" in batch:
        raise _groups_error(consumer)
    if "extras" not in honours and (extras := extra_keys(batch)):
        raise _extras_error(extras, consumer, "take those keys out of the batch")
    if "trees" not in honours and has_trees(batch):
        raise ValueError(
            explain(
                "This batch was made with {share_prefixes}, but {} cannot tell attention which prefix belongs to "
                "which example. Make the batches without it, or train with for_model or with tree_mask.",
                consumer,
                share_prefixes=True,
            )
        )
    if "media" not in honours and joined_keys(batch):
        raise ValueError(
            f"This batch has images, audio or video, for which {consumer} has no place. Train with for_model, "
            "to_torch or to_jax."
        )
    weights = batch["loss_weights"]
    if "weights" not in honours and len(odd := np.argwhere((weights != 0) & (weights != 1))):
        row, column = odd[0]
        raise ValueError(
            f"Row {row}, segment {owner_ids(batch)[row, column]} has the loss weight {weights[row, column]:g}, "
            f"but {consumer} knows only 0 and 1. Remove the messages' `weight`, or multiply the loss on `targets` "
            "by `loss_weights` yourself."
        )


def require_supervised(
    examples: Sequence[Example | ExampleArrays], consumer: str, ignore: Collection[str] | None = None
) -> None:
    """Refuses groups and extras before the first batch is made, for a loss on the next token alone.

    Args:
        examples: All have the same fields, so the first stands for the rest.
        consumer: Who computes the loss.
        ignore: The extras that the user leaves out on purpose, or `None` if `consumer` has no such argument.
    """
    if not len(examples):
        return
    if (first := examples[0]).preference is not None:
        raise _groups_error(consumer)
    if extras := [name for name in first.extras if name not in (ignore or ())]:
        way_out = (
            explain("prepare the data without {extras=}")
            if ignore is None
            else explain("pass {ignore:fix}", ignore=[*ignore, *extras])
        )
        raise _extras_error(extras, consumer, way_out)


def _groups_error(consumer: str) -> ValueError:
    return ValueError(
        f"These examples are preference groups, and {consumer} would train on the rejected answers as on the "
        "chosen ones. "
        + explain(
            "Write a preference loss with group_log_probs, or prepare the chosen answers without {preferences}.",
            preferences=True,
        )
    )


def _extras_error(names: Iterable[str], consumer: str, way_out: str) -> ValueError:
    return ValueError(
        f"These examples have the extras {', '.join(map(repr, names))}, which {consumer} does not use, so every answer "
        f"would be trained as a good one. Write a loss that uses them. If they have no part in the loss, {way_out}."
    )
