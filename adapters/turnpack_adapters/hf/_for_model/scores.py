"""What a model makes of a Batch, in the Batch's own slots and examples, for losses of the user's own."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from turnpack import Batch
from turnpack.layout import (
    IGNORED,
    Ints,
    example_lengths,
    example_numbers,
    example_slots,
    require_honoured,
    unshifted_labels,
)
from turnpack.options import require_choice
from turnpack_adapters._tensors import as_batch, tensor
from turnpack_adapters.hf._for_model.convert import exact_inputs
from turnpack_adapters.hf._for_model.head import STATS, WITH_GRADIENT
from turnpack_adapters.hf._for_model.hooks import Request, call_for_rows, label_targets
from turnpack_adapters.hf._for_model.runner import ModelRunner
from turnpack_adapters.torch import example_sums


@dataclass(frozen=True, eq=False)
class Scores:
    """What `score` gives. The arrays are float32 `[rows, width]` like `batch["targets"]`, and 0 where no weight is.

    Attributes:
        log_probs: The log-probability of each trained target, with gradients.
        stats: The arrays that were asked for, by name.
        aux_loss: The balancing loss of a mixture of experts whose config has `output_router_logits`, or `None`.
    """

    log_probs: torch.Tensor
    stats: Mapping[str, torch.Tensor]
    aux_loss: torch.Tensor | None
    _batch: Batch = field(repr=False)

    @property
    def example_log_probs(self) -> torch.Tensor:
        """`[examples]`: the sum of each example's log-probabilities times their weights, in the order of `origins`."""
        return example_sums(self.log_probs, self._batch)

    def loss(self, total_weight: float | None = None) -> torch.Tensor:
        """The weighted sum of the cross-entropies, divided by `total_weight` or else by the batch's own weights.

        Raises:
            ValueError: If the batch has preference groups or extras, which this loss would pass over.
        """
        require_honoured(self._batch, "Scores.loss", {"trees", "media", "weights"})
        total = self._batch["loss_weights"].sum(dtype=np.float64) if total_weight is None else total_weight
        weights = tensor(self._batch["loss_weights"], self.log_probs.device)
        return (-self.log_probs * weights).sum() / (float(total) or 1.0)


def score(model: torch.nn.Module, batch: Mapping[str, Any], *, stats: Collection[str] = ()) -> Scores:
    """Runs a causal model on a Batch, and gives the log-probability that each trained token has in its example alone.

    It lays the batch out as `for_model` does, and tests the model on the first call. Logits are computed only where
    there is a weight, a chunk at a time, and are not kept. Where the model is sharded, all ranks must call it together.

    Args:
        model: A causal model of transformers, also inside PEFT, `DistributedDataParallel`, FSDP or `torch.compile`.
        batch: A Batch or a piece of one. It may have any weights, groups, extras, shared prefixes and media.
        stats: What else to compute for each trained token. `"entropy"`, `"is_top1"` (1 where the target is the
            likeliest token), `"mean_logits"` and `"log_sum_sq_probs"` have no gradients. `"mean_log_probs"`, the mean
            over the vocabulary that label smoothing needs, has them.

    Raises:
        ValueError: If no layout is exact on this model for this batch.
    """
    batch, device = as_batch(batch), ModelRunner.of(model).device
    arranged, inputs = exact_inputs(model)(batch, device)
    found = score_labels(model, inputs, tensor(unshifted_labels(arranged), device, np.int64), stats=stats)
    is_trained = tensor(batch["loss_weights"] != 0, found.log_probs.device)

    def in_slots(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(is_trained.shape).masked_scatter(is_trained, values)

    in_batch = {name: in_slots(values) for name, values in found.stats.items()}
    return Scores(in_slots(found.log_probs), in_batch, found.aux_loss, batch)


class LabelScores(NamedTuple):
    """As `Scores`, but each array has one entry for each label that is not -100, in the order of the Batch."""

    log_probs: torch.Tensor
    stats: dict[str, torch.Tensor]
    aux_loss: torch.Tensor | None


def score_labels(
    model: torch.nn.Module, inputs: Mapping[str, Any], labels: torch.Tensor, *, stats: Collection[str] = ()
) -> LabelScores:
    """`score` for inputs that `exact_inputs` has made, and their unshifted labels."""
    for name in (names := (stats,) if isinstance(stats, str) else tuple(stats)):
        require_choice("stats", name, tuple(STATS))
    if (runner := ModelRunner.of(model)).is_classifier:
        raise ValueError(f"A {type(runner.base).__name__} predicts no tokens. Call rewards(model, batch).")
    rows, output = call_for_rows(model, inputs, Request(exact_inputs(model).head, label_targets(labels), names))
    log_probs, *columns = rows.unbind(1)
    found = {name: own if name == WITH_GRADIENT else own.detach() for name, own in zip(names, columns, strict=True)}
    return LabelScores(log_probs, found, aux if torch.is_tensor(aux := getattr(output, "aux_loss", None)) else None)


def rewards(model: torch.nn.Module, batch: Mapping[str, Any]) -> torch.Tensor:
    """`[examples, num_labels]`: what a reward model gives each example of a Batch alone, in the order of `origins`.

    As in transformers, that is its head's result on the example's last token that is not the config's `pad_token_id`.
    The batch is laid out as `for_model` does, so it may be packed and may share prefixes.

    Args:
        model: A causal model for sequence classification, in any of the wrappers that `score` takes.
        batch: A Batch or a piece of one.
    """
    batch, runner = as_batch(batch), ModelRunner.of(model)
    if not runner.is_classifier:
        raise ValueError(
            f"A {type(runner.base).__name__} has no head named `score`. Load a causal model with "
            "AutoModelForSequenceClassification."
        )
    arranged, inputs = exact_inputs(model)(batch, runner.device)
    last = _pooled_slots(arranged, runner.config.pad_token_id)[: len(example_lengths(batch))]
    slots, of_example = np.unique(last, return_inverse=True)  # examples whose own tokens are all pads can share one
    targets = np.full(arranged["tokens"].shape, IGNORED)
    targets.flat[slots] = 0
    rows, _ = call_for_rows(model, inputs, Request(None, tensor(targets, runner.device)))
    # Every layout keeps the examples in the order of their slots, which in a tree is not that of their numbers.
    return rows[tensor(of_example[example_numbers(batch).argsort()], rows.device, np.int64)]


def _pooled_slots(batch: Batch, pad_id: int | None) -> Ints:
    """The slot of each example's last token that is not `pad_id`, or else of its first."""
    slots, lengths = example_slots(batch), example_lengths(batch)
    starts = lengths.cumsum() - lengths
    counted = np.where(batch["tokens"].ravel()[slots] != pad_id, np.arange(len(slots)), starts.repeat(lengths))
    return slots[np.maximum.reduceat(counted, starts)] if len(slots) else slots


def token_log_probs(logits: torch.Tensor, labels: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
    """float32 `[rows, width]`: the log-probability of each trained one of `batch["targets"]`, and 0 elsewhere.

    `for_model` may give the model other rows than the Batch has. This undoes that, so the result lines up with
    `loss_weights`, `group_ids` and the extras.

    >>> from turnpack import Example, collate
    >>> batch = collate([[Example([0, 1, 1], [0, 0, 1])]])
    >>> token_log_probs(torch.zeros(1, 3, 2), torch.tensor([[-100, -100, 1]]), batch).exp()
    tensor([[1.0000, 0.5000, 1.0000]])

    Args:
        logits: What the model gave for the inputs that `for_model` made of `batch`.
        labels: The `labels` of those inputs.
        batch: The Batch, or the piece of one, that they were made of.
    """
    targets = labels[:, 1:]
    is_label = targets != IGNORED
    is_trained = torch.as_tensor(batch["loss_weights"], device=logits.device) != 0
    own = logits[:, -labels.shape[1] : -1]  # prompt tuning puts the logits of its virtual tokens first
    # Every layout keeps the examples in their order, so the trained tokens come in the same order in both.
    if not torch.equal(targets[is_label], torch.as_tensor(batch["targets"], device=logits.device)[is_trained].long()):
        raise ValueError("These labels were not made of this batch. Give the same piece that the model's inputs had.")
    losses = torch.nn.functional.cross_entropy(own[is_label].float(), targets[is_label], reduction="none")
    return losses.new_zeros(is_trained.shape).masked_scatter(is_trained, -losses)
