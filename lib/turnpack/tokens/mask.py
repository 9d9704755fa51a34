"""Mask: which tokens are trained, and how much. It gives many Examples in flat arrays, as `Truncate` does too."""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from turnpack.blocks import Attached, Label, Tokenized, Trail, TurnTable
from turnpack.errors import WRONG_LENGTH, DataError, OnError, explain, require_choice
from turnpack.ledger import Ledger
from turnpack.notes import Note
from turnpack.options import TrainOn
from turnpack.pipeline import Stage, Transform, require_input
from turnpack.values import Example, Examples, Ints, Origin

_NOTHING_TO_TRAIN = explain(
    "The row has nothing to train on. Give it an answer with a weight above 0, or change {train_on}."
)
_NO_STOP = Note(
    "answer without a stop token",
    "The template writes no stop token after a trained answer, so the model does not learn to stop there.",
)
_CALL_BEFORE_TOOLS = Note(
    "call before its tools are declared",
    explain(
        "The template declares the tools only after a trained call, so the model learns to call what it has "
        "not seen. Such a conversation is split, unless {history} or {train_on}.",
        history="as_rendered",
        train_on="all",
    ),
)


@dataclass(slots=True, eq=False)
class Masked:
    """Examples end to end: number `i` is `tokens[offsets[i]:offsets[i + 1]]`, and likewise for its weights.

    A rule that concerns only a few of them is written for a single Example, and applied with `replaced`.

    Attributes:
        ends, end_offsets: Example `i` has the `turn_ends` `ends[end_offsets[i]:end_offsets[i + 1]]`.
        attached: The further fields of each Example.
        sources: For each example, the number of the rendering that it was made from. The fields that follow go
            by that number.
        has_prompt: Whether it has a prompt that no weight shows, as under `train_on="all"`.
        remarks: Notes on trained answers, each after its rendering and its start. They hold unless that is cut off.
    """

    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]
    offsets: Ints
    ends: Ints
    end_offsets: Ints
    attached: Sequence[Attached]
    sources: Sequence[int]
    trail: Trail = Trail()  # noqa: RUF009, as it is a tuple
    has_prompt: Sequence[bool] = ()
    remarks: Sequence[tuple[int, int, Note]] = ()

    def __len__(self) -> int:
        return len(self.attached)

    @property
    def lengths(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def label(self, number: int) -> Label:
        return self.trail.labels[self.sources[number]]

    def example(self, number: int, origin: Origin | None = None) -> Example:
        """Its arrays are views. `origin` is for an example that has none yet."""
        own = slice(self.offsets.item(number), self.offsets.item(number + 1))
        ends = tuple(self.ends[self.end_offsets.item(number) : self.end_offsets.item(number + 1)].tolist())
        earlier, *attached = self.attached[number]
        has_prompt = self.has_prompt[self.sources[number]]
        example = _unchecked(self.tokens[own], self.weights[own], earlier or origin, ends, *attached, has_prompt)
        return dataclasses.replace(example) if example.extras else example  # which gives the extras their types

    def groups(self) -> list[range]:
        """The numbers of each preference group, which is kept whole or dropped whole. Other examples stand alone."""
        sides = (attached.preference for attached in self.attached)
        starts = [number for number, side in enumerate(sides) if not (number and side and side.place)]
        return list(itertools.starmap(range, itertools.pairwise([*starts, len(self)])))

    def enter_remarks(self, ledger: Ledger) -> None:
        if self.remarks:
            kept = np.bincount(np.array(self.sources, np.int64), self.lengths, len(self.trail.labels))
            for source, start, note in self.remarks:
                if start < kept[source]:
                    ledger.note(note, self.trail.labels[source].row)

    def replaced(self, replacements: Mapping[int, Sequence[Example]]) -> "Masked":
        """A copy in which each of these numbers gives way to its examples. Giving none drops it."""
        if not replacements:
            return self
        parts, start = [], 0
        for number in sorted(replacements):
            parts.append(self._part(start, number))
            parts += [_single(example, self.sources[number]) for example in replacements[number]]
            start = number + 1
        joined = _joined([*parts, self._part(start, len(self))])
        return dataclasses.replace(joined, trail=self.trail, has_prompt=self.has_prompt, remarks=self.remarks)

    def _part(self, start: int, stop: int) -> "Masked":
        offsets, end_offsets = self.offsets[start : stop + 1], self.end_offsets[start : stop + 1]
        own, ends = slice(offsets[0], offsets[-1]), self.ends[end_offsets[0] : end_offsets[-1]]
        others = self.attached[start:stop], self.sources[start:stop]
        return Masked(
            self.tokens[own], self.weights[own], offsets - own.start, ends, end_offsets - end_offsets[0], *others
        )


class GivesExamples(Stage):
    gives = "Mask"

    def elements_of(self, block: Masked, ledger: Ledger) -> dict[int, Any]:
        block.enter_remarks(ledger)
        made = collections.defaultdict(list)
        for number in range(len(block)):
            row, columns, _ = block.label(number)
            if (origin := ledger.origin(row)) is not None and (columns or origin.columns):
                origin = Origin(origin.row, origin.file, origin.line, origin.source, columns)
            made[row].append(block.example(number, origin))
        return {row: Examples.as_element(examples) for row, examples in made.items()}


_Fields = dataclasses.make_dataclass("_Fields", [field.name for field in dataclasses.fields(Example)], slots=True)


def _unchecked(*fields: Any) -> Example:
    """An Example from all its fields in order, in a tenth of the time. A block's ids and weights need no check."""
    example = _Fields(*fields)
    example.__class__ = Example  # which has the same slots
    return example


def masked_from(examples: Sequence[tuple[int, Example]]) -> Masked:
    """Examples, each after its row, as a block."""
    joined = _joined([_single(example, number) for number, (_, example) in enumerate(examples)])
    trail = Trail([Label(row, {}) for row, _ in examples])
    return dataclasses.replace(joined, trail=trail, has_prompt=[example.has_prompt for _, example in examples])


def _single(example: Example, source: int) -> Masked:
    ends = np.array(example.turn_ends, np.int32)
    attached = Attached(*(getattr(example, name) for name in Attached._fields))
    offsets, end_offsets = np.array([0, len(example)]), np.array([0, len(ends)])
    return Masked(example.tokens, example.weights, offsets, ends, end_offsets, [attached], [source])


def _joined(parts: Sequence[Masked]) -> Masked:
    def offsets(each: Sequence[Ints]) -> Ints:
        return np.cumsum(np.concatenate([[0], *(own[1:] - own[:-1] for own in each)]))

    return Masked(
        np.concatenate([part.tokens for part in parts]),
        np.concatenate([part.weights for part in parts]),
        offsets([part.offsets for part in parts]),
        np.concatenate([part.ends for part in parts]),
        offsets([part.end_offsets for part in parts]),
        [attached for part in parts for attached in part.attached],
        [source for part in parts for source in part.sources],
    )


@dataclass(frozen=True)
class Mask(GivesExamples, Transform):
    """What `Tokenize` gives, to an Example. A split history, a tree and a preference pair give `Examples`.

    Attributes:
        train_on: Every answer (`"assistant"`), those after the last user message (`"last"`), or `"all"` tokens.
        on_error: `"skip"` gives `None` for a row with nothing to train.
    """

    takes = "Tokenize"

    train_on: TrainOn = "assistant"
    _: KW_ONLY
    on_error: OnError = "raise"

    def __post_init__(self) -> None:
        require_choice("train_on", self.train_on, get_args(TrainOn))
        require_choice("on_error", self.on_error, get_args(OnError))

    def run(self, block: Tokenized, ledger: Ledger) -> Masked:
        if self.train_on == "all" and any(attached.preference for attached in block.attached):
            raise ValueError("With preferences=True only what follows the prompt is trained. Leave out train_on='all'.")
        for train_on, error, row, finder in block.trail.faults:
            if train_on == self.train_on:
                ledger.fault(error, row, finder)
        masked, labels = mask(block, self.train_on), block.trail.labels
        dropped = {number for number, label in enumerate(labels) if label.train_on not in (None, self.train_on)}
        if faults := _untrained(masked) | dict(_with_wrong_extras(masked)):
            for group in masked.groups():
                if group[0] not in dropped and (found := next(filter(None, map(faults.get, group)), None)):
                    (ledger.fault if found.reason == WRONG_LENGTH else ledger.loss)(found, labels[group[0]].row, self)
                    dropped.update(group)
        return masked.replaced(dict.fromkeys(dropped, ())) if dropped else masked

    def block_of(self, elements: Iterable[Any], ledger: Ledger) -> Any:
        (element,) = elements
        return require_input(self, element, Tokenized)


def mask(tokenized: Tokenized, train_on: TrainOn) -> Masked:
    """One example for each conversation, whether or not it has anything to train."""
    count, answers = len(tokenized.attached), tokenized.turns.where(tokenized.turns.flag("is_answer"))
    trained = answers.where(answers.flag("follows_last_user")) if train_on == "last" else answers
    trained = trained.where(trained.weights)
    return Masked(
        tokenized.tokens,
        _loss_weights(tokenized, tokenized.turns if train_on == "all" else trained, train_on),
        tokenized.offsets,
        ends=answers.spans[:, 1],
        end_offsets=np.array([0, *itertools.accumulate(answers.counts.tolist())]),
        attached=tokenized.attached,
        sources=range(count),
        trail=tokenized.trail,
        has_prompt=_has_prompt(tokenized.turns) if train_on == "all" else [False] * count,
        remarks=_remarks(trained),
    )


def _loss_weights(tokenized: Tokenized, turns: TurnTable, train_on: TrainOn) -> NDArray[np.float32]:
    """One weight for each of `tokenized.tokens`. A token in two turns belongs to the first."""
    offsets, size = tokenized.offsets, len(tokenized.tokens)
    edges = np.zeros(2 * len(turns.spans) + 2, np.int64)
    edges[1:-1], edges[-1] = (turns.spans + offsets[:-1, None].repeat(turns.counts, 0)).ravel(), size + 1
    np.maximum.accumulate(edges, out=edges)
    levels = (np.ones if train_on == "all" else np.zeros)(len(edges) - 1, np.float32)
    levels[1::2] = turns.weights
    weights = levels.repeat(edges[1:] - edges[:-1])
    if tokenized.part_weights is not None:
        weights[:size] *= tokenized.part_weights
    weights[offsets] = 0  # nothing predicts an example's first token. The last offset has a slot to spare.
    for index, attached in enumerate(tokenized.attached):
        for item in attached.media.items if attached.media else ():
            weights[offsets[index] + item.start : offsets[index] + item.stop] = 0
    return weights[:size]


def _has_prompt(turns: TurnTable) -> list[bool]:
    return list((turns.where(turns.spans[:, 0] <= 1).counts == 0).tolist())


def _untrained(masked: Masked) -> dict[int, DataError]:
    edges = masked.weights.astype(bool).nonzero()[0].searchsorted(masked.offsets).tolist()
    untrained = itertools.compress(itertools.count(), map(operator.eq, edges, edges[1:]))
    return {number: DataError(_NOTHING_TO_TRAIN, reason="nothing to train") for number in untrained}


def _with_wrong_extras(masked: Masked) -> Iterator[tuple[int, DataError]]:
    """Only now is it known how many tokens a text has."""
    if not any(attached.extras for attached in masked.attached):
        return
    for number, (attached, length) in enumerate(zip(masked.attached, masked.lengths.tolist(), strict=True)):
        for name, values in attached.extras.items():
            if values.ndim and len(values) != length:
                text = (
                    f"The extra {name!r} has {len(values):,} entries, but the example has {length:,} tokens. Give one "
                    "number, or one for each token. To be sure of the tokens, give the row as ids."
                )
                yield number, DataError(text, reason=WRONG_LENGTH)


def _remarks(trained: TurnTable) -> list[tuple[int, int, Note]]:
    remarks: list[tuple[int, int, Note]] = []
    for note, name in (_NO_STOP, "lacks_stop"), (_CALL_BEFORE_TOOLS, "precedes_tools"):
        if np.count_nonzero(flag := trained.flag(name)):
            turns = trained.where(flag)
            remarks += zip(turns.owners.tolist(), turns.spans[:, 0].tolist(), itertools.repeat(note))
    return remarks
