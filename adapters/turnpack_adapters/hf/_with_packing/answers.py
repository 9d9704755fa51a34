"""The answers of preference groups: where they lie in a Batch, their table for TRL, and KTO's mismatched ones."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

import turnpack
from turnpack import Example
from turnpack.layout import Ints, example_numbers, last_slots
from turnpack_adapters._tensors import tensor
from turnpack_adapters.hf._with_packing.steps import MicroBatch


@dataclass(frozen=True, eq=False)
class Answer:
    """One side of a group. It has several examples if the template rewrites its history.

    Attributes:
        group: The index in the data set of its group's first example.
        index: That of its own first example.
        tokens: The tokens of its examples, with those that they share.
        places: Where its scores lie among those of its micro-batch.
        numbers: What is known of it as a whole, such as its margin or the reference's log-probability.
        scores: What the policy gave at its places, once that has run.
    """

    group: int
    index: int
    preferred: bool
    tokens: int
    places: Ints
    numbers: Mapping[str, float] = field(default_factory=dict)
    scores: Mapping[str, Any] = field(default_factory=dict)


def answers_in(micro_batch: MicroBatch, per_token: bool, extras: Sequence[str] = ()) -> list[Answer]:
    """The answers of a micro-batch: the chosen ones, and then the rejected ones in the same order of groups.

    Args:
        per_token: Whether the model scores each trained token, or else each example. Then an answer has the score of
            its last example, which is the whole conversation.
        extras: The extras that become its `numbers`.
    """
    batch, lasts = micro_batch.batch, last_slots(micro_batch.batch)
    groups, preferred, positions = (batch[name].ravel()[lasts] for name in ("group_ids", "preferred", "position_ids"))
    borders = np.append(0, np.cumsum(batch["loss_weights"].ravel() != 0)[lasts])
    rows, ranks = lasts // batch["tokens"].shape[1], example_numbers(batch)
    indices = [micro_batch.indices[rank] for rank in ranks]

    members: dict[tuple[int, int], list[int]] = {}
    for example in np.argsort(indices, kind="stable").tolist():
        members.setdefault((rows[example], groups[example]), []).append(example)
    answers = []
    for side in True, False:
        for group in members.values():
            if own := [example for example in group if preferred[example] == side]:
                spans = [np.arange(borders[example], borders[example + 1]) for example in own]
                places = np.concatenate(spans) if per_token else ranks[own[-1:]]
                numbers = {name: batch[name].ravel()[lasts[own[-1]]].item() for name in extras}
                tokens = int(positions[own].sum()) + len(own)
                answers.append(Answer(indices[group[0]], indices[own[0]], side, tokens, places, numbers))
    return answers


def with_numbers(answers: Sequence[Answer], columns: Mapping[str, Any]) -> list[Answer]:
    """The answers with more `numbers`. Each column has one for every answer."""
    lists = {name: column.tolist() for name, column in columns.items()}
    return [
        dataclasses.replace(answer, numbers={**answer.numbers, **{name: each[row] for name, each in lists.items()}})
        for row, answer in enumerate(answers)
    ]


def with_scores(answers: Sequence[Answer], scores: Mapping[str, torch.Tensor]) -> list[Answer]:
    """The answers of a micro-batch, each with a copy of its own scores. A scalar belongs to all of them."""
    arrays = {name: each.detach().float().cpu().numpy() for name, each in scores.items()}
    scalars = {name: np.full(len(answers), arrays.pop(name)) for name in scores if not scores[name].ndim}
    return [
        dataclasses.replace(answer, scores={name: each[answer.places] for name, each in arrays.items()})
        for answer in with_numbers(answers, scalars)
    ]


class Table:
    """Answers as TRL's losses take them: one a row, the chosen ones first, and each from the first column on.

    It has no prompts, as those losses read only the scores of the answers.
    """

    def __init__(self, answers: Sequence[Answer], device: torch.device) -> None:
        self.answers, self.device = sorted(answers, key=lambda answer: not answer.preferred), device
        self._lengths = np.array([len(answer.places) for answer in self.answers], np.int64)
        self.mask = torch.arange(self._lengths.max(initial=1), device=device) < tensor(self._lengths, device)[:, None]

    def inputs(self) -> dict[str, torch.Tensor]:
        """What TRL's collators give. Of the ids only the shape is read, and of the attention mask only the sum."""
        completion_mask = torch.nn.functional.pad(self.mask.long(), (1, 0))
        return {
            "input_ids": torch.zeros_like(completion_mask),
            "attention_mask": tensor([answer.tokens for answer in self.answers], self.device, np.int64),
            "completion_mask": completion_mask,
        }

    def numbers(self, name: str) -> torch.Tensor:
        """`[answers]`, with 0 where a number is not known yet."""
        return tensor([answer.numbers.get(name, 0.0) for answer in self.answers], self.device, np.float32)

    def scores(self, name: str) -> torch.Tensor:
        """`[answers, longest]`, with 0 for an answer that has not been scored yet."""
        parts = [each.scores[name] if each.scores else np.zeros(len(each.places)) for each in self.answers]
        return self._padded(tensor(np.concatenate(parts), self.device, np.float32))

    def is_among(self, answers: Sequence[Answer]) -> torch.Tensor:
        """bool `[answers]`."""
        chosen = set(answers)
        return tensor([answer in chosen for answer in self.answers], self.device, bool)

    def arranged(self, scores: torch.Tensor, answers: Sequence[Answer]) -> torch.Tensor:
        """`[answers, longest]`: the scores of the micro-batch that has these answers, and 0 in the other rows."""
        places = np.concatenate([np.zeros(0, np.int64), *(answer.places for answer in answers)])
        own = scores.to(self.device, torch.float32)[tensor(places, self.device)]
        return self._padded(own, self.is_among(answers)[:, None])

    def _padded(self, values: torch.Tensor, rows: torch.Tensor | bool = True) -> torch.Tensor:
        return values.new_zeros(self.mask.shape).masked_scatter(self.mask & rows, values)


def kl_partners(examples: Sequence[Example], seed: int | None) -> Ints:
    """For each example, the one whose answer follows its prompt in KTO's estimate of the KL divergence.

    It is the one before it in the order that `KTOTrainer` gives the same rows: pairs are taken apart with the chosen
    answers first, and the training set is shuffled. A neighbour in a pack would not do, as it may have the same prompt.
    """
    order, first = np.arange(len(examples)), examples[0].preference
    if first and first.size == 2:
        order = np.append(order[::2], order[1::2])
    if seed is not None:
        order = np.random.default_rng(seed).permutation(order)
    partners = np.empty_like(order)
    partners[order] = np.roll(order, 1)
    return partners


def mismatched(prompted: Example, answered: Example, longest: int | None) -> Example:
    """One example's prompt and another's answer, cut to `longest` tokens."""
    prompt, answer = (int(np.argmax(np.append(each.weights[1:] != 0, True))) + 1 for each in (prompted, answered))
    tokens = np.append(prompted.tokens[:prompt], answered.tokens[answer:])
    weights = np.append(np.zeros(prompt, np.float32), answered.weights[answer:])
    return Example(tokens[:longest], weights[:longest])


def packed(examples: Sequence[Example], layout: Mapping[str, Any]) -> MicroBatch:
    """All these examples in one micro-batch, whose rows are widened if an example needs that."""
    options: dict[str, Any] = {**layout, "seq_len": max(layout["seq_len"], *map(len, examples)), "packing": "offline"}
    run = turnpack.batches(examples, global_batch_size=1, shuffle=False, **options)
    rows = [run.indices(step)[0] for step in range(len(run))]
    return MicroBatch.of(run.collate(rows), rows)
