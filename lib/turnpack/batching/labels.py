"""A Batch's loss weights, for trainers that know only trained and untrained."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from turnpack.values import Batch, Example, ExampleArrays, Ints

IGNORED = -100


def trained(batch: Batch, trainer: str) -> NDArray[np.bool_]:
    """Which targets are trained. Refuses other weights than 0 and 1, which `trainer` would ignore."""
    weights = batch["loss_weights"]
    odd = np.argwhere((weights != 0) & (weights != 1))
    if len(odd):
        row, column = odd[0]
        raise ValueError(
            f"Row {row}, segment {batch['segment_ids'][row, column]} has the loss weight {weights[row, column]:g}, "
            f"but {trainer} knows only 0 and 1. Remove the messages' `weight`, or multiply the loss on `targets` "
            "by `loss_weights` yourself."
        )
    return weights == 1


def require_supervised(examples: Sequence[Example | ExampleArrays], consumer: str) -> None:
    """For a trainer that knows only the loss on the next token: refuses groups, and warns of extras."""
    if not len(examples):
        return
    if (first := examples[0]).preference is not None:
        raise ValueError(
            f"These examples are preference groups, and {consumer} would train on the rejected answers as on the "
            "chosen ones. Use batches() with a preference loss, or prepare the chosen answers as plain chats."
        )
    if first.extras:
        logging.getLogger("turnpack").warning(
            "These examples have the extras %s, which %s does not use: every answer is trained as a good one. To "
            "use them in a loss, write a training loop over batches().",
            ", ".join(map(repr, first.extras)),
            consumer,
        )


def unshifted_labels(batch: Batch, trainer: str) -> Ints:
    """The tokens whose prediction is trained, in their own places, and -100 elsewhere.

    >>> from turnpack import Example, collate
    >>> unshifted_labels(collate([[Example([5, 6, 7], [0, 0, 1]), Example([8, 9], [1, 1])]]), "transformers")
    array([[-100, -100,    7, -100,    9]], dtype=int32)
    """
    shifted = np.where(trained(batch, trainer), batch["targets"], IGNORED)
    return np.roll(shifted, 1, axis=1)  # what wraps around is a row's last slot, which is never trained
