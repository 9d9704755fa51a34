"""The loss and the logs of `Trainer` and `SFTTrainer` on packs."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

import turnpack
from turnpack import Batch
from turnpack.layout import (
    IGNORED,
    Floats,
    example_lengths,
    extra_keys,
    require_honoured,
    require_supervised,
    unshifted_labels,
)
from turnpack_adapters._tensors import tensor
from turnpack_adapters.hf._for_model import base_model, exact_inputs, score_labels
from turnpack_adapters.hf._with_packing.steps import Convert, MicroBatch
from turnpack_adapters.hf._with_packing.trainer import PackingMixin, countable, examples_of, is_listed

_FOR_THE_LOSS = ("labels", "loss_weights", "extras")
_WRAPPED = "turnpack_inputs"
_LOGGED = {"entropy": "entropy", "is_top1": "mean_token_accuracy"}


class _Inputs(dict[str, Any]):
    """What `compute_loss` takes. The rest is for the logs, and is no key, as a subclass hands the keys to the model."""

    batch: Batch
    sources: Sequence[str]


class _Means:
    """Running means by name, each a sum and its divisor."""

    def __init__(self) -> None:
        self.sums: dict[str, Floats] = {}

    def add(self, name: str, total: Any, count: Any) -> None:
        self.sums[name] = self.sums.get(name, 0) + np.array([total, count], np.float64)

    def merge(self, others: Sequence["_Means"]) -> None:
        for other in others:
            for name, (total, count) in other.sums.items():
                self.add(name, total, count)

    def take(self) -> dict[str, float]:
        """Returns the means, and starts anew."""
        sums, self.sums = self.sums, {}
        return {name: float(total / count) for name, (total, count) in sums.items() if count}


class SupervisedMixin(PackingMixin):
    """A step's loss is the weighted mean over its tokens, and logits are computed only where there is a weight."""

    _options_at_init: ClassVar[Mapping[str, Any]] = {"dataset_kwargs": None} | dict.fromkeys(
        ("assistant_only_loss", "packing", "eval_packing", "padding_free"), False
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._divides_its_loss = False
        self._scored: dict[str, torch.Tensor] = {}  # by the latest micro-batch
        self._of_step, self._since_log, self._evaluated = _Means(), _Means(), _Means()
        self._total_train_tokens, self._passes = 0, 1

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[Any, float]:
        """Returns a step's inputs on this rank, and the step's total loss weight over all ranks."""
        step = self._next_step(epoch_iterator, num_batches)
        own = np.zeros(3)
        for inputs in step:
            weights = inputs["loss_weights"]
            own += weights.sum(dtype=np.float64), example_lengths(inputs.batch).sum(), len(weights) > 0
        weight, tokens, passes = np.sum(self._of_all_ranks(own), axis=0).tolist()
        self._total_train_tokens += int(tokens)
        self._passes = int(passes)
        if self.args.include_num_input_tokens_seen == "non_padding":  # it sums the mask, and ours is not one of slots
            step = [countable(inputs.batch) | {_WRAPPED: inputs} for inputs in step]
        return step, weight

    def training_step(self, model: torch.nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = inputs.get(_WRAPPED, inputs)
        loss = super().training_step(model, inputs, *args, **kwargs)
        self._record(self._of_step, inputs)
        if self.accelerator.sync_gradients:  # only here, so that no rank waits for another within a step
            self._since_log.merge(self._of_all_ranks(self._of_step))
            self._of_step = _Means()
        return loss

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: Mapping[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Returns this micro-batch's share of the step's loss, times the ranks whose gradients are averaged."""
        if "extras" in inputs:
            raise ValueError(
                f"The inputs have the extras {', '.join(map(repr, inputs['extras']))}, which the loss of with_packing "
                "does not use. Take them out with inputs.pop('extras') and use them in your compute_loss, or pass "
                f"ignore={[*self.ignore, *inputs['extras']]}."
            )
        total, passes, ranks = num_items_in_batch, self._passes, self._shard[1]
        if total is None:
            total, passes, ranks = inputs["loss_weights"].sum(), 1, 1
        coefficient = self._router_coefficient()
        routed = {**inputs, "output_router_logits": True} if coefficient else inputs
        summed, outputs = self._weighted_sum(model, routed, return_outputs)
        loss = summed / (total or 1.0)
        balance = getattr(outputs, "aux_loss", None)
        if coefficient and torch.is_tensor(balance) and len(inputs["loss_weights"]):
            loss = loss + coefficient * balance.to(loss.device) / passes
            self._scored["aux_loss"] = balance.detach().reshape(1)
        return (loss * ranks, outputs) if return_outputs else loss * ranks

    def prediction_step(
        self, model: torch.nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        with torch.no_grad(), self.compute_loss_context_manager():
            summed, outputs = self._weighted_sum(model, inputs, not prediction_loss_only)
        weight = float(inputs["loss_weights"].sum(dtype=np.float64))
        self._evaluated.add("loss", summed.item(), weight)
        self._record(self._evaluated, inputs)
        if prediction_loss_only:
            return summed / (weight or 1.0), None, None
        # With one example a row, the ranks have different numbers of rows, and those are gathered.
        logits, labels = self.accelerator.pad_across_processes((outputs.logits, inputs["labels"]), pad_index=IGNORED)
        return summed / (weight or 1.0), logits, labels

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._evaluated, whole = _Means(), _Means()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        whole.merge(self._of_all_ranks(self._evaluated))
        means = {"loss": 0.0, **whole.take(), "num_tokens": self._total_train_tokens}
        named = {f"{metric_key_prefix}_{name}": value for name, value in means.items()}
        own = output.metrics.keys() - {f"{metric_key_prefix}_loss"}  # what `compute_metrics` gave stays
        output.metrics.update({name: value for name, value in named.items() if name not in own})
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if logs.keys() & {"loss", "train_loss"} and (means := self._since_log.take()):
            logs.update(means, num_tokens=self._total_train_tokens)
        super().log(logs, start_time)

    def _require_trainable(self, examples: Any) -> None:
        if is_listed(examples) and len(examples):
            has_own_loss = type(self).compute_loss is not SupervisedMixin.compute_loss  # which is handed the extras
            require_supervised(examples, "with_packing", examples[0].extras if has_own_loss else self.ignore)

    def _converter(self, data: Any, training: bool) -> Convert:
        examples = examples_of(data)
        return functools.partial(self._convert, examples.sources if isinstance(examples, turnpack.Corpus) else ())

    def _convert(self, sources: Sequence[str], micro_batch: MicroBatch) -> _Inputs:
        """Returns the model's inputs and its labels, with a loss weight and extras for each label that is trained."""
        batch = micro_batch.batch
        require_honoured(batch, "with_packing", {"trees", "media", "extras", "weights"})
        if self.compute_loss_func is not None:
            require_honoured(batch, "compute_loss_func", {"trees", "media", "extras"})
        arranged, arguments = exact_inputs(self.model_wrapped)(batch, self.args.device)
        inputs, is_trained = _Inputs(arguments), batch["loss_weights"] != 0
        inputs["labels"] = tensor(unshifted_labels(arranged), self.args.device, np.int64)
        inputs["loss_weights"] = batch["loss_weights"][is_trained]  # not a tensor, which DeepSpeed would round
        if extras := {name: batch[name][is_trained] for name in extra_keys(batch) if name not in self.ignore}:
            inputs["extras"] = extras
        inputs.batch, inputs.sources = batch, sources
        return inputs

    def _weighted_sum(self, model: Any, inputs: Mapping[str, Any], with_logits: bool) -> tuple[torch.Tensor, Any]:
        """Returns the sum of the weighted losses and the model's outputs, which have logits only if needed."""
        labels, arguments = inputs["labels"], {name: inputs[name] for name in inputs if name not in _FOR_THE_LOSS}
        is_dft = getattr(self.args, "loss_type", None) == "dft"  # SFTTrainer's: each loss times its token's probability
        smoothing = 0.0 if is_dft else self.args.label_smoothing_factor
        if with_logits or self.compute_loss_func is not None:
            outputs = model(**arguments)
            labels = labels.to(outputs.logits.device)
            log_probs, stats = _score_logits(outputs.logits, labels)
        else:
            outputs = score_labels(model, arguments, labels, stats=(*_LOGGED, *["mean_log_probs"] * bool(smoothing)))
            log_probs, stats = outputs.log_probs, outputs.stats
        self._scored = {logged: stats[name] for name, logged in _LOGGED.items()}
        if self.compute_loss_func is not None:
            return self._users_sum(functools.partial(self.compute_loss_func, outputs, labels)), outputs

        losses = -torch.lerp(log_probs, stats["mean_log_probs"], smoothing) if smoothing else -log_probs
        if is_dft:
            losses = losses * log_probs.exp().detach()
        losses = losses * tensor(inputs["loss_weights"], losses.device)
        self._scored["losses"] = losses.detach()
        return losses.sum(), outputs

    def _record(self, means: _Means, inputs: Any) -> None:
        """Adds the micro-batch that was scored last to the logs."""
        scored, self._scored = {name: each.float().cpu().numpy() for name, each in self._scored.items()}, {}
        losses, batch = scored.pop("losses", None), getattr(inputs, "batch", {})
        for name, values in scored.items():
            means.add(name, values.sum(dtype=np.float64), len(values))
        if "source_ids" not in batch or losses is None:
            return
        is_trained = batch["loss_weights"] != 0
        ids, weights = batch["source_ids"][is_trained], batch["loss_weights"][is_trained]
        if len(losses) == len(ids):  # a subclass may have taken labels out
            for source, total, weight in zip(
                inputs.sources, np.bincount(ids, losses), np.bincount(ids, weights), strict=False
            ):
                means.add(f"loss/{source}", total, weight)

    def _users_sum(self, loss_of: Callable[..., torch.Tensor]) -> torch.Tensor:
        """A function that takes the mean itself would be divided twice, so the first loss that is not 0 tests it."""
        summed = loss_of(num_items_in_batch=1)
        if not self._divides_its_loss and summed.isfinite() and summed != 0:
            with torch.no_grad():
                ratio = (loss_of(num_items_in_batch=1024) / summed).item()
            if not 0 <= ratio < 2 / 1024:
                raise ValueError(
                    "compute_loss_func must divide its summed loss by num_items_in_batch, so that a step is the mean "
                    "over all its tokens. Use reduction='sum' and divide by that, or override compute_loss."
                )
            self._divides_its_loss = True
        return summed

    def _router_coefficient(self) -> float:
        """The weight of a mixture of experts' balancing loss, if the base class would add that."""
        if hasattr(self, "router_aux_loss_coef"):  # SFTTrainer
            return self.router_aux_loss_coef if self.aux_loss_enabled else 0.0
        config = base_model(self.model).config.get_text_config()
        return getattr(config, "router_aux_loss_coef", 0.0) if getattr(config, "output_router_logits", False) else 0.0


def _score_logits(logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """What `score_labels` gives, for a caller who needs the logits too."""
    is_label = labels[:, 1:] != IGNORED
    own = logits[:, -labels.shape[1] : -1]  # prompt tuning puts the logits of its virtual tokens first
    targets, log_probs = labels[:, 1:][is_label], own[is_label].float().log_softmax(-1)
    with torch.no_grad():
        stats = {"entropy": torch.special.entr(log_probs.exp()).sum(-1), "is_top1": log_probs.argmax(-1) == targets}
    return log_probs.gather(1, targets[:, None])[:, 0], stats | {"mean_log_probs": log_probs.mean(-1)}
