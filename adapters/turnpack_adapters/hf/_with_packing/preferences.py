"""What `DPOTrainer`, `KTOTrainer` and `RewardTrainer` share on packs, and the last of them.

TRL's own code computes each loss and each metric. It is handed a table of all the answers of a step, over all ranks and
micro-batches, and in place of the model a function that gives back the scores which the packs have had. So a step is
one batch of TRL's, whatever the number of groups in each pack.

A micro-batch takes its gradient through its own rows of that table. Most losses are a sum over the groups, so for them
the other rows may still be zeros. For the others, the step is first scored without gradients. The last micro-batch has
the whole table, and gives the loss and the logs.
"""

import collections
import copy
import functools
import importlib.metadata
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from packaging.version import Version

import turnpack
from turnpack import Batch, Example
from turnpack.layout import Floats, Ints, extra_keys, require_honoured
from turnpack_adapters.hf._for_model.scores import rewards
from turnpack_adapters.hf._with_packing.answers import (
    Answer,
    Table,
    answers_in,
    with_scores,
)
from turnpack_adapters.hf._with_packing.steps import Convert, MicroBatch
from turnpack_adapters.hf._with_packing.trainer import PackingMixin, countable, examples_of, is_listed

_OLDEST_TRL = "1.20"
_EVALUATED_TOGETHER = 1024  # groups, which bounds the memory of their table

Scores = Mapping[str, torch.Tensor]


@dataclass(frozen=True, eq=False)
class DataSet:
    """A data set, and what has been worked out for it.

    Attributes:
        partners: For each example, whose answer it gets in KTO's estimate of the KL divergence.
        reference: The reference model's numbers, each under the `index` of its answer, if they were computed ahead.
    """

    examples: Sequence[Example]
    partners: Ints | None = None
    reference: Mapping[str, Floats] | None = None


@dataclass(eq=False)
class _Step:
    """A step that is being trained, or a micro-batch on its own.

    Attributes:
        spans_ranks: Whether the other ranks have a part in it.
        own: The answers of each of this rank's micro-batches.
        others: Those of the other ranks.
    """

    data: DataSet
    micro_batches: list[MicroBatch]
    spans_ranks: bool = False
    own: list[list[Answer]] = field(default_factory=list)
    others: list[Answer] = field(default_factory=list)


class PreferenceMixin(PackingMixin):
    """What the three trainers share. A subclass says how its model scores a Batch, and what its TRL loss takes."""

    _scores_tokens: ClassVar[bool] = True
    _needs_pairs: ClassVar[bool] = True
    _used_extras: ClassVar[tuple[str, ...]] = ()
    _metrics: dict[str, Any]
    _total_train_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if Version(found := importlib.metadata.version("trl")) < Version(_OLDEST_TRL):
            raise ImportError(f"with_packing({self._title}) needs trl {_OLDEST_TRL} or later, but found {found}.")
        super().__init__(*args, **kwargs)
        if self.compute_metrics is not None:
            raise ValueError(
                f"with_packing({self._title}) makes no logits, so compute_metrics would be ignored. Leave it out."
            )
        self._evaluated: list[Answer] = []

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[Any, int]:
        """Joins this rank's micro-batches to one step."""
        alone = self._next_step(epoch_iterator, num_batches)
        if not alone:
            return [], 0
        step = _Step(alone[0]["step"].data, [inputs["step"].micro_batches[0] for inputs in alone], spans_ranks=True)
        return [inputs | {"step": step, "number": number} for number, inputs in enumerate(alone)], len(alone)

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: Mapping[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Has this micro-batch's share of the step's gradient, times the ranks whose gradients are averaged.

        Its value is the step's loss for the step's last micro-batch, and 0 for the others.
        """
        if return_outputs:
            raise ValueError(f"with_packing({self._title}) makes no logits. Leave return_outputs out.")
        step, number = inputs["step"], inputs["number"]
        is_last = number == len(step.micro_batches) - 1
        if number == 0:
            self._begin(model, step)
        scores = self._score(model, step.micro_batches[number].batch)
        step.own[number] = with_scores(step.own[number], scores)
        if is_last:
            self._exchange(step)
        table = Table([*itertools.chain(*step.own), *step.others], self.args.device)
        if not table.answers:
            return scores[self._score_names[0]].sum()
        loss = self._trl_loss(table, self._with_gradient(table, step.own[number], scores), is_logged=is_last)
        share = loss * (self._shard[1] if step.spans_ranks else 1)
        share.detach().copy_(loss.detach() if is_last else torch.zeros_like(loss))
        return share

    def prediction_step(
        self, model: torch.nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        data, (micro_batch,) = inputs["step"].data, inputs["step"].micro_batches
        with torch.no_grad(), self.compute_loss_context_manager():
            answers = self._answers(model, data, micro_batch)
            self._evaluated += with_scores(answers, self._score(model, micro_batch.batch))
        return None, None, None

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._evaluated = []
        self._metrics["eval"].clear()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        answers = sorted(itertools.chain(*self._of_all_ranks(self._evaluated)), key=lambda answer: answer.index)
        self._evaluated, total = [], 0.0
        groups = [list(group) for _, group in itertools.groupby(answers, lambda answer: answer.group)]
        parts = -(-len(groups) // _EVALUATED_TOGETHER)
        for part in range(parts):
            table = Table(list(itertools.chain(*groups[part::parts])), self.args.device)
            total += self._trl_loss(table, self._columns(table), is_logged=True).item() * len(table.answers)
        output.metrics[f"{metric_key_prefix}_loss"] = total / len(answers)
        return output._replace(predictions=self._predictions(answers))

    @property
    def _title(self) -> str:
        return type(self).__name__

    @property
    def _is_separable(self) -> bool:
        """Whether an answer's gradient does not depend on the policy's scores of other groups."""
        return True

    @property
    def _score_names(self) -> tuple[str, ...]:
        """What TRL reads of the model's outputs, for each place. Only the first has a gradient."""
        raise NotImplementedError

    def _score(self, model: torch.nn.Module, batch: Batch) -> Scores:
        """The policy's numbers at each place of a micro-batch, and its `aux_loss` if that is trained."""
        raise NotImplementedError

    def _for_trl(self, table: Table, outputs: Any) -> tuple[Callable[..., Any], dict[str, torch.Tensor]]:
        """The model and the inputs that TRL's `compute_loss` is given, for the policy's outputs on the table."""
        raise NotImplementedError

    def _predictions(self, answers: Sequence[Answer]) -> Any:
        return None

    def _require_trainable(self, examples: Any) -> None:
        if not is_listed(examples):
            raise TypeError(
                f"with_packing({self._title}) needs batches of a Corpus or of a list of Examples. Make one of a lazy "
                "chain with Corpus.from_examples."
            )
        if len(examples):
            size = examples[0].preference.size if examples[0].preference else 1
            first = turnpack.collate([[examples[index] for index in range(min(size, len(examples)))]])
            self._read(MicroBatch(first, list(range(size))))
        is_corpus = isinstance(examples, turnpack.Corpus)
        if is_corpus and len(odd := np.flatnonzero(examples.weight_sums != examples.trained_tokens)):
            raise ValueError(
                f"Example {odd[0]} has loss weights that are not 1, but with_packing({self._title}) knows only 0 and "
                "1. Leave the weights out, or write the loss with group_log_probs, which applies them."
            )

    def _converter(self, data: Any, training: bool) -> Convert:
        return functools.partial(self._convert, self._data_set(data, training))

    def _data_set(self, data: Any, training: bool) -> DataSet:
        return DataSet(examples_of(data))

    def _convert(self, data: DataSet, micro_batch: MicroBatch) -> dict[str, Any]:
        """The model's own inputs are made when it is run, as the reference may need others."""
        return countable(micro_batch.batch) | {"step": _Step(data, [micro_batch]), "number": 0}

    def _read(self, micro_batch: MicroBatch) -> list[Answer]:
        """The answers of a micro-batch. Refuses what the loss would pass over."""
        batch, consumer = micro_batch.batch, f"with_packing({self._title})"
        if "group_ids" not in batch:
            raise ValueError(f"{consumer} needs preference groups. Prepare the data with preferences=True.")
        require_honoured(batch, consumer, {"groups", "trees", "media", "extras"})
        extras = [name for name in extra_keys(batch) if name not in self.ignore]
        if unused := [name for name in extras if name not in self._used_extras]:
            raise ValueError(
                f"These examples have the extras {', '.join(map(repr, unused))}, which {consumer} does not use. If "
                f"they have no part in the loss, pass ignore={[*self.ignore, *unused]}."
            )
        answers = answers_in(micro_batch, self._scores_tokens, extras)
        sides = collections.Counter(answer.group for answer in answers)
        if self._needs_pairs and (odd := [group for group, count in sides.items() if count % 2]):
            raise ValueError(
                f"{consumer} needs a chosen and a rejected answer in each group, but that of example {odd[0]} has only "
                "one of them. Train answers with labels with KTOTrainer."
            )
        return answers

    def _answers(self, model: torch.nn.Module, data: DataSet, micro_batch: MicroBatch) -> list[Answer]:
        """The answers of a micro-batch, with all that the loss needs of them and takes no gradient through."""
        return self._read(micro_batch)

    def _begin(self, model: torch.nn.Module, step: _Step) -> None:
        with torch.no_grad():
            step.own = [self._answers(model, step.data, micro_batch) for micro_batch in step.micro_batches]
            if len(step.own) == 1:
                return
            if not self._is_separable:
                pairs = zip(step.own, step.micro_batches, strict=True)
                step.own = [with_scores(answers, self._score(model, each.batch)) for answers, each in pairs]
        torch.clear_autocast_cache()  # or the next pass could reuse weights that have no gradients
        self._exchange(step)

    def _exchange(self, step: _Step) -> None:
        if step.spans_ranks:
            by_rank = self._of_all_ranks(list(itertools.chain(*step.own)))
            step.others = [answer for rank, each in enumerate(by_rank) if rank != self._shard[0] for answer in each]

    def _columns(self, table: Table) -> dict[str, torch.Tensor]:
        return {name: table.scores(name) for name in self._score_names} | {"aux_loss": table.numbers("aux_loss")}

    def _with_gradient(self, table: Table, own: Sequence[Answer], scores: Scores) -> dict[str, torch.Tensor]:
        """The table's columns, in which the rows of one micro-batch are tied to its forward pass."""
        columns, is_own, name = self._columns(table), table.is_among(own), self._score_names[0]
        columns[name] = torch.where(is_own[:, None], table.arranged(scores[name], own), columns[name])
        if own and "aux_loss" in scores:
            columns["aux_loss"] = torch.where(is_own, scores["aux_loss"].to(table.device), columns["aux_loss"])
        return columns

    def _trl_loss(self, table: Table, columns: Scores, is_logged: bool) -> torch.Tensor:
        """Runs TRL's loss on a copy of the trainer that is alone in its world, and has the reference's numbers."""
        alone: Any = copy.copy(self)
        alone.accelerator = SimpleNamespace(device=table.device, gather=_same, gather_for_metrics=_same)
        alone.precompute_ref_logps, alone._tp_size = True, 1
        if not is_logged:
            alone._metrics = collections.defaultdict(lambda: collections.defaultdict(list))
        outputs = SimpleNamespace(**{**columns, "aux_loss": columns["aux_loss"].mean()})
        loss = super(PreferenceMixin, alone).compute_loss(*self._for_trl(table, outputs))
        if is_logged:
            self._total_train_tokens = alone._total_train_tokens
        return loss


class RewardMixin(PreferenceMixin):
    """An answer has one score, where the model would take it from the answer's conversation alone."""

    _scores_tokens, _used_extras = False, ("margin",)

    @property
    def _score_names(self) -> tuple[str, ...]:
        return ("logits",)

    def _score(self, model: torch.nn.Module, batch: Batch) -> Scores:
        return {"logits": rewards(model, batch)[:, 0]}

    def _for_trl(self, table: Table, outputs: Any) -> tuple[Callable[..., Any], dict[str, torch.Tensor]]:
        margins = table.numbers("margin")[: len(table.answers) // 2]
        return lambda **_: outputs, table.inputs() | {"margin": margins}

    def _predictions(self, answers: Sequence[Answer]) -> Any:
        """`[answers, 1]`, in the order of the data set."""
        return np.stack([answer.scores["logits"] for answer in answers])


def _same(value: torch.Tensor) -> torch.Tensor:
    return value
