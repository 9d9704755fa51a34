"""Render: a block of Conversations to the texts that are trained, provided that they teach what the rows say.

Most rows are *routine*: they go from the groups of `renderings.py` straight into the block's arrays. Any other row is
taken by itself, to be split (`history.py`), refused or noted (`not_shown.py`), or joined to its other side.
"""

import copy
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Self, TypeAlias, get_args

from turnpack.blocks import Label, Rendered, Texts, Trail, Turn
from turnpack.chat import not_shown
from turnpack.chat.format import ChatFormat, internals_of, require_format
from turnpack.chat.history import may_split, render_history
from turnpack.chat.renderings import Renderings
from turnpack.chat.tokenize import as_element, reference_only
from turnpack.coerce import unquoted
from turnpack.errors import DataError, OnError, RowError, require_choice
from turnpack.formats.columns import extras_in
from turnpack.formats.normalize import Item, account, items_of, refuse
from turnpack.formats.normalizer import other_columns
from turnpack.formats.preferences import without_prompt_loss
from turnpack.ledger import Finder, Ledger
from turnpack.notes import Note, ignored_names
from turnpack.options import History, TrainOn
from turnpack.pipeline import Stage, Transform
from turnpack.tokens.mask import Mask
from turnpack.tokens.truncate import Truncate
from turnpack.values import from_fields

_Choices: TypeAlias = dict[TrainOn | None, list[list[Rendered]]]
"""By `train_on`, the renderings of each of a row's sides. Most rows are the same for any, which is `None`."""

SPLIT = Note("split where the template rewrites history")
_new_label = from_fields(Label)


class _Made(NamedTuple):
    """What a block has given so far: renderings for `Renderings.runs`, and the fields of its `Trail`."""

    chosen: list[int | Rendered]
    labels: list[Label]
    faults: list[tuple[str, RowError, int, Finder]]


@dataclass(frozen=True)
class Render(Stage, Transform):
    """A Conversation to its text, with the places of its answers. Where the template rewrites history, it is several.

    A row that no `Normalize` has read is read as by one without options, which guards the paths of its media.

    Attributes:
        history, ignore: As for `prepare`.
        on_error: `"skip"` gives `None` for a row that the template cannot render whole.
    """

    takes, gives = "Normalize", "Render"

    chat: ChatFormat
    _: KW_ONLY
    history: History = "as_served"
    ignore: str | Collection[str] = ()
    on_error: OnError = "raise"
    _train_on: tuple[TrainOn, ...] = field(default=get_args(TrainOn), init=False, repr=False)
    _max_len: int | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        require_format(self.chat)
        require_choice("history", self.history, get_args(History))
        require_choice("on_error", self.on_error, get_args(OnError))
        object.__setattr__(self, "ignore", ignored_names(self.ignore))

    def run(self, block: Iterable[Item], ledger: Ledger) -> Texts | None:
        items = _paired(list(block), self, ledger)
        renderings = Renderings(self.chat, [item.read.conversation for item in items])
        routine, made = self._routine(renderings), _Made([], [], [])
        for number, item in enumerate(items):
            if number in routine and not (item.read.preference or item.reading.extras):
                self._add_routine(number, item, made, ledger)
            elif sides := _sides(items, number):
                self._add_row(renderings, number, sides, made, ledger)
        return Texts(renderings.runs(made.chosen), Trail(made.labels, made.faults)) if made.chosen else None

    def before(self, later: Sequence[Stage]) -> Self:
        """How a history is split depends on what is trained. Alone, it renders for each choice that `Mask` has."""
        masks = [stage for stage in later if isinstance(stage, Mask)]
        limits = [stage.max_len for stage in later if isinstance(stage, Truncate)]
        aimed = copy.copy(self)
        if masks:
            object.__setattr__(aimed, "_train_on", (masks[0].train_on,))
            object.__setattr__(aimed, "_max_len", limits[0] if limits else None)
        return aimed

    def on_slow_path(self) -> Self:
        return dataclasses.replace(self, chat=reference_only(self.chat))

    def block_of(self, elements: Iterable[Any], ledger: Ledger) -> Iterable[Item]:
        return items_of(elements, self, tuple(self.ignore), ledger)

    def elements_of(self, block: Texts, ledger: Ledger) -> dict[int, Any]:
        return as_element(block, ledger)

    def _routine(self, renderings: Renderings) -> set[int]:
        """The conversations in which there is nothing to split, to refuse or to note, whatever is trained.

        Those of a group have the same flags and the same blank messages, so its first speaks for all.
        """
        routine, coverage = set(renderings.complete), internals_of(self.chat).encoder.coverage
        for group in renderings.groups:
            messages = renderings.conversations[group.numbers[0]]["messages"]
            if not self._are_routine(group.flags) or not_shown.has_blank(messages):
                routine.difference_update(group.numbers)
            elif not coverage.is_complete and coverage.missing("\n".join(group.texts)) is not None:
                lacking = (coverage.missing(text) is not None for text in group.texts)
                routine.difference_update(itertools.compress(group.numbers, lacking))
        return routine

    def _are_routine(self, turns: Sequence[Turn]) -> bool:
        return not (may_split(turns, self.history) or any(turn.loses_reasoning for turn in turns))

    def _add_routine(self, whole: int | Rendered, item: Item, made: _Made, ledger: Ledger) -> None:
        try:
            made.labels.append(_new_label((item.row, account(item, (), self.ignore, ledger), None)))
            made.chosen.append(whole)
        except RowError as error:
            ledger.fault(error, item.row, item.reading.finder)

    def _add_row(self, block: Renderings, first: int, sides: list[Item], made: _Made, ledger: Ledger) -> None:
        """All that one row gives, or nothing if any of it is refused. `first` is the number of its first side."""
        row, read, reading = sides[0]
        try:
            wholes = [self._whole(block, number, side) for number, side in enumerate(sides, first)]
            has_more = read.preference or reading.extras or wholes[0].notes
            is_routine = not has_more and self._are_routine(wholes[0].turns)
            choices, faults = ({}, {}) if is_routine else self._choices(block, first, wholes)
        except RowError as error:
            refuse(error, row, self, ledger)
            return
        if is_routine:
            self._add_routine(wholes[0], sides[0], made, ledger)
            return
        try:
            finished = {train_on: self._accounted(sides, choice, ledger) for train_on, choice in choices.items()}
        except RowError as error:
            ledger.fault(error, row, reading.finder)
            return
        for train_on, own in finished.items():
            made.labels.extend([Label(row, _columns(read.conversation, own[0]), train_on)] * len(own))
            made.chosen.extend(own)
        made.faults.extend((train_on, fault, row, self) for train_on, fault in faults.items())

    def _whole(self, block: Renderings, number: int, item: Item) -> Rendered:
        """The whole conversation. An empty answer gets the weight 0, unless it is one that is compared."""
        whole = not_shown.with_text_notes(block[number], item.read.conversation, internals_of(self.chat))
        return whole if item.read.preference else not_shown.without_empty_answers(whole, item.read.conversation)

    def _choices(
        self, block: Renderings, first: int, wholes: list[Rendered]
    ) -> tuple[_Choices, dict[TrainOn, RowError]]:
        """The renderings of one row, whose first side this is, and the faults that only some `train_on` meet."""
        choices: _Choices = {}
        faults = {}
        for train_on in self._train_on:
            try:
                made = [self._trained(block, number, whole, train_on) for number, whole in enumerate(wholes, first)]
            except RowError as error:
                faults[train_on] = error
                continue
            if len(self._train_on) == 1 or (not choices and not faults and all(map(_is_whole, made, wholes))):
                return {None: made}, {}
            choices[train_on] = made
        if not choices:
            raise faults[self._train_on[0]]
        return choices, faults

    def _trained(self, block: Renderings, number: int, whole: Rendered, train_on: TrainOn) -> list[Rendered]:
        renderings = render_history(block, number, whole, self.history, train_on, self._max_len)
        for place, rendered in enumerate(renderings):
            if notes := [*rendered.notes, *not_shown.lost_reasoning(rendered, self.history, train_on)]:
                accepted = not_shown.accepted(notes, block.conversations[number], self.ignore)
                renderings[place] = rendered._replace(notes=accepted)
        return renderings

    def _accounted(self, sides: list[Item], choice: list[list[Rendered]], ledger: Ledger) -> list[Rendered]:
        """Accounts for what is left of each side, and attaches its extras and its place in a group."""
        finished = []
        for item, renderings in zip(sides, choice, strict=True):
            notes = [note for rendered in renderings for note in rendered.notes]
            account(item, [*notes, SPLIT] if len(renderings) > 1 else notes, self.ignore, ledger)
            if item.reading.extras:
                extras = extras_in(item.read.conversation, item.reading.extras, renderings[0].ids)
                renderings = [own._replace(attached=own.attached._replace(extras=extras)) for own in renderings]
            finished.append(renderings)
        return _grouped(sides, finished) if sides[0].read.preference else finished[0]


def _paired(items: list[Item], finder: Finder, ledger: Ledger) -> list[Item]:
    """The items, with the sides of each preference row in order. If one side was dropped, the other goes too."""
    paired: list[Item] = []
    if not any(item.read.preference for item in items):
        return items
    for row, own in itertools.groupby(items, lambda item: item.row if item.read.preference else None):
        if row is None:
            paired += own
        elif row not in ledger.faults:
            try:
                paired += _in_pairs(list(own))
            except RowError as error:
                refuse(error, row, finder, ledger)
    return paired


def _sides(items: list[Item], first: int) -> list[Item]:
    """The item alone. For a preference row, all its items if this is the first, and else none."""
    if not items[first].read.preference:
        return [items[first]]
    row, stop = items[first].row, first
    if not first or items[first - 1].row != row:
        while stop < len(items) and items[stop].row == row:
            stop += 1
    return items[first:stop]


def _in_pairs(sides: list[Item]) -> list[Item]:
    """Each chosen side before its rejected one. There are several pairs if the user's steps have made them."""
    places = [(side, side.read.preference) for side in sides if side.read.preference]
    if places[0][1].size == 1:
        return sides
    chosen, rejected = ([side for side, own in places if own.place == place] for place in (0, 1))
    if len(chosen) != len(rejected):
        raise DataError(
            f"The steps made {len(chosen)} conversation(s) of the chosen side and {len(rejected)} of the rejected one. "
            "Give as many of each, or none to drop the pair.",
            reason="uneven pair",
        )
    return [side for pair in zip(chosen, rejected, strict=True) for side in _pair(pair)]


def _pair(sides: tuple[Item, Item]) -> list[Item]:
    muted: list[Any] = without_prompt_loss(sides[0].read.conversation, sides[1].read.conversation)
    return [side._replace(read=side.read._replace(conversation=own)) for side, own in zip(sides, muted, strict=True)]


def _grouped(sides: list[Item], renderings: list[list[Rendered]]) -> list[Rendered]:
    """The renderings with their places in their groups. A side whose history is split gives its group more members."""
    size, placed = sides[0].read.preference.size if sides[0].read.preference else 1, list[Rendered]()
    for start in range(0, len(sides), size):
        group = list(zip(sides[start : start + size], renderings[start : start + size], strict=True))
        members = [(own, side.read.preference) for side, each in group for own in each if side.read.preference]
        is_text = size == 2 and all(_is_completion(side.read.conversation) for side, _ in group)
        for place, (own, preference) in enumerate(members):
            attached = own.attached._replace(preference=preference._replace(place=place, size=len(members)))
            placed.append(own._replace(attached=attached, starts_with_next=is_text and not place))
    return placed


def _is_completion(conversation: Mapping[str, Any]) -> bool:
    return "messages" not in conversation and "completion" in conversation


def _is_whole(renderings: list[Rendered], whole: Rendered) -> bool:
    """Whether a conversation is trained as it was rendered whole. If all its answers can be, any of them can."""
    return (renderings[0].text, renderings[0].weights) == (whole.text, whole.weights)


def _columns(conversation: Mapping[str, Any], rendered: Rendered) -> Mapping[str, Any]:
    """An extra that is one number stays a column too, by which `split` can go."""
    columns, extras = other_columns(conversation), rendered.attached.extras
    if not extras:
        return columns
    others = {name: cell for name, cell in columns.items() if name not in extras}
    return others | {name: unquoted(columns[name]) for name, values in extras.items() if not values.ndim}
