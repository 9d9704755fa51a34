"""`DPOTrainer` and `KTOTrainer`, whose losses compare the policy's log-probabilities with those of a reference."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import datasets
import numpy as np
import torch

import turnpack
from turnpack import Batch
from turnpack.layout import Floats, joined_keys, unshifted_labels
from turnpack_adapters._tensors import tensor
from turnpack_adapters.hf._for_model import exact_inputs, score_labels
from turnpack_adapters.hf._for_model.scores import score
from turnpack_adapters.hf._with_packing.answers import (
    Answer,
    Table,
    kl_partners,
    mismatched,
    packed,
    with_numbers,
)
from turnpack_adapters.hf._with_packing.preferences import DataSet, PreferenceMixin, Scores
from turnpack_adapters.hf._with_packing.steps import MicroBatch, Steps
from turnpack_adapters.hf._with_packing.trainer import examples_of, overridden

_SUMMED_OVER_PAIRS = {
    "apo_down", "apo_zero", "bco_pair", "discopop", "exo_pair", "hinge", "ipo", "nca_pair", "robust", "sigmoid",
    "sigmoid_norm", "sppo_hard", "udpo",
}  # fmt: skip


class _ReferenceMixin(PreferenceMixin):
    """A loss on the log-probabilities of the policy and of a reference."""

    ref_model: Any
    precompute_ref_logps: bool
    aux_loss_enabled: bool
    compute_ref_log_probs: Callable[..., Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._reference_at_init = None
        super().__init__(*args, **kwargs)
        self._computed_ahead: list[tuple[Any, bool, DataSet]] = []
        if self.precompute_ref_logps:  # now, as the policy may be its own reference, and training would change it
            with overridden(self, ref_model=self._reference_at_init):
                self._data_set(self.train_dataset, training=True)
                for data in self._held_out_sets:
                    self._data_set(data, training=False)
        self._reference_at_init = None

    @property
    def _has_kl(self) -> bool:
        return False

    def _reference_numbers(self, data: DataSet, micro_batch: MicroBatch, answers: Sequence[Answer]) -> Scores:
        """The reference's sums for these answers, which TRL's `compute_ref_log_probs` takes with the right adapter."""
        raise NotImplementedError

    def _precompute_ref_logps(self, dataset: Any, *_args: Any, **_kwargs: Any) -> Any:
        """Under FSDP, TRL lets go of the reference that it has loaded once it has called this on the stand-in."""
        if isinstance(dataset, datasets.Dataset):
            self._reference_at_init = self.ref_model
        return dataset

    def _score(self, model: torch.nn.Module, batch: Batch) -> Scores:
        options = {"output_router_logits": True} if self.aux_loss_enabled else {}
        scored = self._score_labels(model, batch, self._score_names[1:], **options)
        scores = {"log_probs": scored.log_probs, **scored.stats}
        if options and torch.is_tensor(scored.aux_loss):
            scores["aux_loss"] = scored.aux_loss
        return scores

    def _score_labels(self, model: torch.nn.Module, batch: Batch, stats: Sequence[str] = (), **options: Any) -> Any:
        arranged, inputs = exact_inputs(model)(batch, self.args.device)
        labels = tensor(unshifted_labels(arranged), self.args.device, np.int64)
        return score_labels(model, inputs | options, labels, stats=stats)

    def _reference_outputs(self, table: Table, batch: Batch) -> Any:
        log_probs = self._score_labels(self.model if self.ref_model is None else self.ref_model, batch).log_probs
        return SimpleNamespace(log_probs=table.arranged(log_probs, table.answers))

    def _answers(self, model: torch.nn.Module, data: DataSet, micro_batch: MicroBatch) -> list[Answer]:
        answers = self._read(micro_batch)
        if data.reference is None:
            return with_numbers(answers, self._reference_numbers(data, micro_batch, answers))
        indices = [answer.index for answer in answers]
        return with_numbers(answers, {name: column[indices] for name, column in data.reference.items()})

    def _data_set(self, data: Any, training: bool) -> DataSet:
        for known, is_training, found in self._computed_ahead:
            if known is data and is_training == training:
                return found
        if isinstance(data, turnpack.Batches) and (self.precompute_ref_logps or self._has_kl):
            _require_unchanged(data, self._title)
        examples, seed = examples_of(data), self.args.seed if training else None
        found = DataSet(examples, kl_partners(examples, seed) if self._has_kl else None)
        if self.precompute_ref_logps:
            if rows := getattr(self.args, "precompute_ref_batch_size", None):
                steps = self._one_pass(examples, rows)
            else:  # the packs that come first, so that an untrained policy equals its reference to the last bit
                steps = self._train_steps() if training else self._one_pass(data, self.args.per_device_eval_batch_size)
            found = dataclasses.replace(found, reference=self._reference_ahead(found, steps.with_all_examples()))
            self._computed_ahead.append((data, training, found))
        return found

    def _reference_ahead(self, data: DataSet, steps: Steps) -> dict[str, Floats]:
        """The reference's numbers for the answers of an epoch. The ranks share the work."""
        if self.ref_model is None and self.is_deepspeed_enabled:
            raise ValueError("Under DeepSpeed, with_packing needs a ref_model for precompute_ref_log_probs=True.")
        if self.ref_model is None and self.state.global_step and not hasattr(self.model, "peft_config"):
            raise ValueError(
                "Under precompute_ref_log_probs=True the model was its own reference, and it has been trained since. "
                "Give this data as eval_dataset when the trainer is made, or give it a ref_model."
            )
        indices: list[int] = []
        own: dict[str, list[float]] = collections.defaultdict(list)
        for number in range(steps.micro_batches(0)):
            micro_batch = steps[0, number]
            answers = self._read(micro_batch)
            indices += [answer.index for answer in answers]
            for name, column in self._reference_numbers(data, micro_batch, answers).items():
                own[name] += column.tolist()
        reference = {name: np.full(len(data.examples), np.nan, np.float32) for name in own}
        for their_indices, theirs in self._of_all_ranks((indices, own)):
            for name, numbers in theirs.items():
                reference[name][their_indices] = numbers
        return reference


class DPOMixin(_ReferenceMixin):
    loss_types: Sequence[str]
    use_weighting: bool

    @property
    def _is_separable(self) -> bool:
        """`aot` sorts the step's pairs, and under WPO's weights `sft` is multiplied by the mean of those."""
        return set(self.loss_types) <= _SUMMED_OVER_PAIRS | (set() if self.use_weighting else {"sft"})

    @property
    def _score_names(self) -> tuple[str, ...]:
        return "log_probs", "entropy", "mean_logits", "is_top1", *["log_sum_sq_probs"] * self.use_weighting

    def _reference_numbers(self, data: DataSet, micro_batch: MicroBatch, answers: Sequence[Answer]) -> Scores:
        table = Table(answers, self.args.device)
        sides = self.compute_ref_log_probs(
            lambda **_: self._reference_outputs(table, micro_batch.batch), table.inputs()
        )
        return {"reference": torch.cat(sides)}

    def _for_trl(self, table: Table, outputs: Any) -> tuple[Callable[..., Any], dict[str, torch.Tensor]]:
        outputs.is_top1 = outputs.is_top1.bool()
        chosen, rejected = table.numbers("reference").chunk(2)
        return lambda **_: outputs, table.inputs() | {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}


class KTOMixin(_ReferenceMixin):
    """The KL divergence is estimated over the whole step, from each prompt with the answer of a fixed partner."""

    _needs_pairs = False
    _options_at_init: ClassVar[Mapping[str, Any]] = {
        "per_device_train_batch_size": 2,
        "train_sampling_strategy": "sequential",
    }
    calculate_KL: bool

    @property
    def _has_kl(self) -> bool:
        return self.calculate_KL

    @property
    def _shuffles(self) -> bool:
        """KTO's sampler is sequential only because it has shuffled the data set."""
        return True

    @property
    def _score_names(self) -> tuple[str, ...]:
        return "log_probs", "entropy", "mean_logits"

    def _answers(self, model: torch.nn.Module, data: DataSet, micro_batch: MicroBatch) -> list[Answer]:
        answers = super()._answers(model, data, micro_batch)
        if not self._has_kl:
            return answers
        return with_numbers(answers, {"kl": self._kl_sums(model, data, micro_batch, answers)})

    def _reference_numbers(self, data: DataSet, micro_batch: MicroBatch, answers: Sequence[Answer]) -> Scores:
        table, model = Table(answers, self.args.device), self.model if self.ref_model is None else self.ref_model
        reference = _with_kl(
            lambda: self._reference_outputs(table, micro_batch.batch),
            lambda: self._kl_sums(model, data, micro_batch, answers),
        )
        matched, kl = self.compute_ref_log_probs(reference, table.inputs() | _kl_inputs(table))
        return {"reference": matched} if kl is None else {"reference": matched, "reference_kl": kl}

    def _for_trl(self, table: Table, outputs: Any) -> tuple[Callable[..., Any], dict[str, torch.Tensor]]:
        known = {
            "label": tensor([answer.preferred for answer in table.answers], table.device, bool),
            "ref_logps": table.numbers("reference"),
            "ref_KL_logps": table.numbers("reference_kl"),
        }
        return _with_kl(lambda: outputs, lambda: table.numbers("kl")), table.inputs() | _kl_inputs(table) | known

    def _kl_sums(self, model: Any, data: DataSet, micro_batch: MicroBatch, answers: Sequence[Answer]) -> torch.Tensor:
        """For each answer, the log-probability of its partner's answer after its own prompt."""
        assert data.partners is not None
        if not answers:  # a sharded model must run all the same
            return self._score_labels(model, micro_batch.batch).log_probs
        longest = (limit := getattr(self.args, "max_length", None)) and max(limit, self.layout["seq_len"])
        pairs = ((data.examples[each.index], data.examples[int(data.partners[each.index])]) for each in answers)
        made = packed([mismatched(*pair, longest) for pair in pairs], self.layout)
        sums = score(model, made.batch).example_log_probs
        return sums[tensor(np.argsort(made.indices), sums.device)].to(self.args.device)

    def _read(self, micro_batch: MicroBatch) -> list[Answer]:
        if joined_keys(micro_batch.batch) and getattr(self, "calculate_KL", False):
            raise ValueError(
                "with_packing cannot estimate the KL divergence of loss_type='kto' on examples with images, audio or "
                "video. Use loss_type='apo_zero_unpaired'."
            )
        return super()._read(micro_batch)


def _kl_inputs(table: Table) -> dict[str, torch.Tensor]:
    """A table of one score for each answer. Its ids are ones, and those of the answers' own table are zeros."""
    ones = torch.ones(len(table.answers), 2, dtype=torch.int64, device=table.device)
    return {"KL_input_ids": ones, "KL_attention_mask": ones, "KL_completion_mask": ones}


def _with_kl(outputs: Callable[[], Any], kl_sums: Callable[[], torch.Tensor]) -> Callable[..., Any]:
    """A model that KTO calls on the answers' own table, and on that of `_kl_inputs`."""
    return lambda input_ids, **_: SimpleNamespace(log_probs=kl_sums()[:, None]) if input_ids.any() else outputs()


def _require_unchanged(run: "turnpack.Batches", title: str) -> None:
    mapped, plain = run[0], run.collate(run.indices(0))
    if not all(np.array_equal(mapped[name], plain[name]) for name in ("tokens", "loss_weights")):
        raise ValueError(
            f"A map changes the tokens or weights of these batches, but with_packing({title}) reads them from the "
            "corpus for precompute_ref_log_probs and for KTO's KL term. Change the examples instead."
        )
