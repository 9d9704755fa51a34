"""Truncate: what becomes of an example that is too long."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, get_args

import numpy as np

from turnpack.batching.prefixes import tree_size
from turnpack.errors import DataError, OnError, explain, require_choice, require_count
from turnpack.fields import cut_extras
from turnpack.ledger import Ledger
from turnpack.options import Overlong
from turnpack.pipeline import Transform, require_input
from turnpack.tokens.mask import GivesExamples, Masked, masked_from
from turnpack.values import Example, Floats, examples_in

TOO_LONG = "too long"

_FEW_ROWS, _LARGE_SHARE = 5, 0.2
_SHARING = explain(
    " If you batch with shared prefixes, give {share_prefixes} here too, so that a group's prompt counts once.",
    share_prefixes=True,
)


@dataclass(frozen=True)
class Truncate(GivesExamples, Transform):
    """Keeps examples within `max_len` tokens. One that loses trained tokens says so in its `cut_from`.

    Attributes:
        overlong: As for `prepare`. By default a plain text gives its chunks as `Examples`, and a chat is cut after the
            last whole answer that fits. A preference group is never cut.
        share_prefixes: A preference group need only fit with its prompt there once, as `pack` lays it out on request.
        on_error: `"skip"` gives `None` where nothing to train would be left of a row.

    >>> Truncate(2, "truncate")(Example([5, 6, 7], [0, 1, 1])).tokens
    array([5, 6], dtype=int32)
    """

    takes = "Mask"

    max_len: int
    overlong: Overlong | None = None
    _: KW_ONLY
    share_prefixes: bool = False
    on_error: OnError = "raise"

    def __post_init__(self) -> None:
        require_count("max_len", self.max_len, 2)
        require_choice("overlong", self.overlong, (None, *get_args(Overlong)))
        require_choice("share_prefixes", self.share_prefixes, (False, True))
        require_choice("on_error", self.on_error, get_args(OnError))

    def run(self, block: Masked, ledger: Ledger) -> Masked:
        replacements: dict[int, Sequence[Example]] = {}
        too_long = []
        kept: list[Example]
        loss: DataError | None
        for numbers, length in self._overlong(block):
            if block.attached[numbers[0]].preference:
                shared = tree_size([block.example(number) for number in numbers], 1).slots
                length = shared if self.share_prefixes else length
                if length <= self.max_len:
                    continue
                kept, loss = [], _long_group(length, len(numbers), shared, self.max_len)
            else:
                kept, loss = self._fitted(block.example(numbers[0]))
            replacements |= dict.fromkeys(numbers, kept)
            if loss:
                too_long.append(length)
                self._enter(loss, block.label(numbers[0]).row, ledger)
        fitted = block.replaced(replacements)
        ledger.overflow = Overflow.of(too_long, block.weights, fitted.weights)
        return fitted

    def block_of(self, elements: Iterable[Any], ledger: Ledger) -> Masked | None:
        examples = [
            (row, require_input(self, example, Example))
            for row, element in enumerate(elements)
            for example in examples_in(element)
        ]
        return masked_from(examples) if examples else None

    def __call__(self, element: Any, rng: Any = None) -> Any:
        fits = isinstance(element, Example) and len(element) <= self.max_len
        return element if fits else super().__call__(element, rng)

    def _overlong(self, block: Masked) -> list[tuple[range, int]]:
        """The numbers of each example or group that is too long, and its length."""
        if any(attached.preference for attached in block.attached):
            groups = block.groups()
        else:
            groups = [range(number, number + 1) for number in np.flatnonzero(block.lengths > self.max_len).tolist()]
        lengths = (int(block.offsets[group.stop] - block.offsets[group.start]) for group in groups)
        return [(group, length) for group, length in zip(groups, lengths, strict=True) if length > self.max_len]

    def _fitted(self, example: Example) -> tuple[list[Example], DataError | None]:
        """What is kept of an example that is too long, and the loss to count if any trained token goes."""
        way = self.overlong or ("turns" if example.has_prompt else "chunk")
        if way == "chunk" and is_plain_text(example):
            return chunks(example, self.max_len), None
        try:
            shorter = cut(example, self.max_len, "turns" if way == "chunk" else way)
        except DataError as error:
            return [], error
        if not example.weights[len(shorter) :].any():
            return [shorter], None
        loss = DataError(f"Cut from {len(example):,} tokens to {len(shorter):,}.", reason=TOO_LONG)
        return [dataclasses.replace(shorter, cut_from=example.cut_from or len(example))], loss

    def _enter(self, loss: DataError, row: int, ledger: Ledger) -> None:
        if self.overlong == "drop":
            ledger.drop(loss, row)
        else:
            (ledger.fault if self.overlong == "raise" else ledger.loss)(loss, row, self)


@dataclass(frozen=True)
class Overflow:
    """What a `max_len` has cost some examples.

    Attributes:
        trained: Their trained tokens before any cut.
        lost: Those of them that were cut off or dropped.
        lengths: How many of the examples that lost some have each length, rounded up to two digits.
        longest: The exact length of the longest.
    """

    trained: int = 0
    lost: int = 0
    lengths: Mapping[int, int] = field(default_factory=dict)
    longest: int = 0

    @staticmethod
    def of(lengths: Sequence[int], weights: Floats, kept_weights: Floats) -> "Overflow":
        trained = int(np.count_nonzero(weights))
        rounded = Counter(length + -length % 10 ** max(len(str(length)) - 2, 0) for length in lengths)
        lost = trained - int(np.count_nonzero(kept_weights)) if lengths else 0
        return Overflow(trained, lost, dict(rounded), max(lengths, default=0))

    def __add__(self, other: "Overflow") -> "Overflow":
        lengths = dict(sorted((Counter(self.lengths) + Counter(other.lengths)).items()))
        return Overflow(self.trained + other.trained, self.lost + other.lost, lengths, max(self.longest, other.longest))


def refuse_large_loss(
    overflow: Overflow, max_len: int, *, rows: int, cut: int, dropped: int, may_share: bool = False
) -> None:
    """Of `rows` that have something to train, `max_len` has `cut` some and `dropped` others."""
    if cut + dropped <= min(_FEW_ROWS, rows / 2):
        return
    if dropped <= _LARGE_SHARE * rows and overflow.lost <= _LARGE_SHARE * overflow.trained:
        return
    lengths, counts = np.array(sorted(overflow.lengths.items())).T
    spread = np.percentile(lengths, [50, 90], weights=counts, method="inverted_cdf")
    median, most = np.minimum(spread, overflow.longest).astype(int).tolist()
    raise DataError(
        explain(
            "{max_len:,} loses {:.0%} of the trained tokens: of {:,} rows, {:,} would be dropped and {:,} cut. "
            "Half of these have up to {:,} tokens, nine in ten up to {:,}, and the longest has {:,}. Raise "
            "{max_len:name}. To accept the loss, give {overlong:fix}, which keeps the whole answers that fit.{}",
            overflow.lost / overflow.trained,
            rows,
            dropped,
            cut,
            median,
            most,
            overflow.longest,
            _SHARING if may_share else "",
            max_len=max_len,
            overlong="turns",
        ),
        reason=TOO_LONG,
    )


def cut(example: Example, max_len: int, overlong: Overlong) -> Example:
    """The example in `max_len` tokens. Raises `DataError` if it may not be cut, or nothing trained is left."""
    if len(example) <= max_len:
        return example
    length = None if overlong in ("drop", "raise") else _cut_at(example, max_len, overlong)
    if length is None:
        found = explain("The example has {:,} tokens, more than {max_len:,}", len(example), max_len=max_len)
        why = {"turns": ", and no whole answer fits", "truncate": ", and no trained token fits"}.get(overlong, "")
        other = next((way for way in ("turns", "truncate") if _cut_at(example, max_len, way)), None)
        advice = (
            explain("Raise {max_len}, or set {overlong:fix}", overlong=other) if other else explain("Raise {max_len}")
        )
        advice += ". By default, all of a plain text is trained, in chunks" * is_plain_text(example)
        raise DataError(explain("{}{}. {}.", found, why, advice), reason=TOO_LONG, origin=example.origin)

    items = example.media.items if example.media else ()
    ends = tuple(int(end) for end in example.turn_ends if end <= max_len)
    kept = tuple(item for item in items if item.stop <= length)
    media = dataclasses.replace(example.media, items=kept) if example.media and kept else None
    tokens, weights = example.tokens[:length], example.weights[:length]
    extras = cut_extras(example.extras, 0, length)
    return dataclasses.replace(example, tokens=tokens, weights=weights, turn_ends=ends, media=media, extras=extras)


def is_plain_text(example: Example) -> bool:
    """Whether every token is a target, so that no part is a prompt which the rest depends on."""
    return example.media is None and example.preference is None and bool(example.weights[1:].all())


def chunks(example: Example, max_len: int) -> list[Example]:
    """Pieces of at most `max_len` tokens, in which each target is trained exactly once.

    Nothing predicts a piece's first token, so that repeats the last token of the piece before.

    >>> [piece.tokens.tolist() for piece in chunks(Example([1, 2, 3, 4, 5, 6], [0, 1, 1, 1, 1, 1]), 3)]
    [[1, 2, 3], [3, 4, 5], [5, 6]]
    """

    def piece(start: int, stop: int) -> Example:
        weights = example.weights[start:stop].copy()
        weights[0] = 0
        ends = tuple(int(end) - start for end in example.turn_ends if start + 1 < end <= stop)
        extras = cut_extras(example.extras, start, stop)
        return dataclasses.replace(
            example, tokens=example.tokens[start:stop], weights=weights, turn_ends=ends, extras=extras
        )

    return [piece(start, start + max_len) for start in range(0, len(example) - 1, max_len - 1)]


def _cut_at(example: Example, max_len: int, way: str) -> int | None:
    """The length to keep, if any of it is trained. A cut within an image or a clip goes by whole answers instead."""
    items = example.media.items if example.media else ()
    whole_turns = way == "turns" or any(item.start < max_len < item.stop for item in items)
    length = max((int(end) for end in example.turn_ends if end <= max_len), default=0) if whole_turns else max_len
    return length if example.weights[1:length].any() else None


def _long_group(length: int, size: int, shared: int, max_len: int) -> DataError:
    found = f"The group's {size} examples have {length:,} tokens together" if size > 1 else f"It has {length:,} tokens"
    return DataError(
        explain(
            "{}, more than {max_len:,}. A group is never cut, as that would change what is compared. Raise "
            "{max_len:name}.{}",
            found,
            _SHARING if shared <= max_len else "",
            max_len=max_len,
        ),
        reason=TOO_LONG,
    )
