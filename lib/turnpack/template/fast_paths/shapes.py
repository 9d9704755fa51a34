"""A conversation as its shape and its values, and the layout of text and turns that all of one shape share.

The values are the runs of plain text, the ids and names of calls, and each call's arguments as a whole. The shape is
all the rest: roles, keys, the white space and tags around the runs, and which ids and names are the same.
"""

import bisect
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from turnpack.blocks import Messages, Turn
from turnpack.formats.record import RESULT
from turnpack.template.fast_paths.guards import PATTERN, SHORTEST, STEM, placeholder
from turnpack.template.marks import Lexer, Span, strings
from turnpack.values import Ints, from_fields

Shape: TypeAlias = tuple[Any, ...]
"""For each message, its role and a pair for each other key; just its role if it is one run and nothing else."""

_ONE_RUN = ("", "")
_MOST_VALUES = 512
_KEPT_AS_THEY_ARE = ("call00", "functions.")  # `spelling.py` acts on ids and names that begin so


class Traits(NamedTuple):
    """What a conversation has beside its texts.

    Attributes:
        has_calls: It has calls, and then no keys but its weights and those in its shape.
        has_other_keys: It has only text, but some under keys that its shape leaves out, such as a speaker's name.
    """

    has_calls: bool = False
    has_other_keys: bool = False
    has_weights: bool = False


class Dissected(NamedTuple):
    """A conversation, taken apart.

    Attributes:
        written: All of its own strings, to be searched at once.
        called: The names of the tools that it calls.
    """

    shape: Shape
    traits: Traits
    values: list[Any]
    written: Sequence[str]
    called: Sequence[str]


_ONLY_TEXT = Traits()
_traits = functools.cache(Traits)
_new_dissected = from_fields(Dissected)


def dissect(messages: Messages, lexer: Lexer, *, search: bool = False) -> Dissected | None:
    """`None` if the conversation has more than text and calls, or is too long for its shape to recur.

    Without `search`, it is taken to hold none of the strings that the template looks for, which the caller checks.
    """
    roles, texts = [], []
    for message in messages:
        text = message["content"]
        if search or len(message) > 2 or type(text) is not str or not text or text.strip() is not text:
            return _Dissection(lexer, search).of(messages)
        roles.append(message["role"])
        texts.append(text)
    return _new_dissected((tuple(roles), _ONLY_TEXT, texts, texts, ())) if len(texts) <= _MOST_VALUES else None


class _Dissection:
    def __init__(self, lexer: Lexer, search: bool) -> None:
        self._lexer, self._search = lexer, search
        self._values: list[Any] = []
        self._written: list[str] = []
        self._called: list[str] = []
        self._labels: dict[str, int] = {}
        self._has_other_keys = self._has_weights = False

    def of(self, messages: Messages) -> Dissected | None:
        has_calls, values, written = False, self._values, self._written
        for message in messages:
            has_calls = has_calls or "tool_calls" in message
        shape: list[Hashable] = []
        for message in messages:
            text = message["content"]
            if len(message) == 2 and type(text) is str and text and text.strip() is text and not self._search:
                shape.append(message["role"])
                values.append(text)
                written.append(text)
            elif (form := self._message(message, has_calls)) is not None:
                shape.append(form)
            else:
                return None
        traits = _traits(has_calls, self._has_other_keys, self._has_weights)
        dissected = _new_dissected((tuple(shape), traits, values, written, self._called))
        return dissected if len(values) <= _MOST_VALUES else None

    def _message(self, message: dict[str, Any], has_calls: bool) -> Hashable:
        role = message["role"]
        fields: list[Any] = [role]
        for key, value in message.items():
            form: Any = None
            if key == "role":
                continue
            if key == "content" or key == "reasoning_content":
                form = self._text(value) if type(value) is str else None
            elif key == "tool_calls":
                calls = tuple(map(self._call, value))
                form = None if None in calls else calls
            elif key == "weight":
                self._has_weights = True
                continue
            elif not has_calls and type(value) is str:
                self._written.append(value)
                self._has_other_keys = True
                continue
            elif has_calls and key == RESULT:
                form = type(value)
            elif type(value) is str and role == "tool" and (key == "tool_call_id" or key == "name"):
                form = self._label(value, sized=key != "name")
            if form is None:
                return None
            fields.append((key, form))
        return role if len(fields) == 2 and fields[1] == ("content", _ONE_RUN) else tuple(fields)

    def _text(self, text: str) -> tuple[str, ...]:
        """What stands before, between and after its runs."""
        self._written.append(text)
        if not self._search and text.strip() is text:
            if not text:
                return ("",)
            self._values.append(text)
            return _ONE_RUN
        pieces = self._lexer.frame(text)
        self._values += pieces[1::2]
        return tuple(pieces[::2])

    def _label(self, label: str, *, sized: bool) -> Hashable:
        """An id or a name: its placeholder, or itself. Templates check the length of an id."""
        self._written.append(label)
        is_odd = not label or label.strip() is not label or (self._search and self._lexer.searched.found_in(label))
        if is_odd or label.startswith(_KEPT_AS_THEY_ARE) or (sized and len(label) < SHORTEST):
            return label
        number = self._labels.setdefault(label, len(self._values))
        if number == len(self._values):
            self._values.append(label)
        return number, len(label) * sized

    def _call(self, call: dict[str, Any]) -> Hashable:
        """Its id, its name, and whether a string is among its arguments, which is `None` if it has none at all."""
        function, has_text = call["function"], None
        if type(call.get("id", "")) is not str or type(function["name"]) is not str:
            return None
        self._called.append(function["name"])
        identity = self._label(call["id"], sized=True) if "id" in call else None
        name = self._label(function["name"], sized=False)
        if arguments := function["arguments"]:
            self._values.append(arguments)
            has_text = False
            for key, value in arguments.items():
                if type(key) is not str:
                    return None
                self._written.append(key)
                if type(value) is str:
                    self._written.append(value)
                    has_text = has_text or bool(value.strip())
                elif type(value) in (dict, list):
                    self._written += strings(value)
        return identity, name, has_text


def stand_in(shape: Shape) -> tuple[list[dict[str, Any]], list[Any]]:
    """A conversation of this shape that is made of placeholders, and its values."""
    values: list[Any] = []

    def text(edges: tuple[str, ...]) -> str:
        runs = [placeholder(len(values) + number) for number in range(len(edges) - 1)]
        values.extend(runs)
        return "".join(edge + run for edge, run in zip(edges, [*runs, ""], strict=True))

    def label(form: str | tuple[int, int]) -> str:
        if isinstance(form, str):
            return form
        if form[0] == len(values):
            values.append(placeholder(*form))
        return values[form[0]]

    def call(identity: Any, name: Any, has_text: bool | None) -> dict[str, Any]:
        made = {} if identity is None else {"id": label(identity)}
        function: dict[str, Any] = {"name": label(name), "arguments": {}}
        if has_text is not None:
            function["arguments"] = {placeholder(len(values)): "Kv" if has_text else 0}
            values.append(function["arguments"])
        return made | {"type": "function", "function": function}

    def field(key: str, form: Any) -> Any:
        if key == "tool_calls":
            return [call(*each) for each in form]
        return form() if key == RESULT else text(form) if key in ("content", "reasoning_content") else label(form)

    items = ((item, ("content", _ONE_RUN)) if isinstance(item, str) else item for item in shape)
    return [{"role": role, **{key: field(key, form) for key, form in fields}} for role, *fields in items], values


@dataclass(frozen=True, slots=True)
class ShapeLayout:
    """The text and the turns of a shape, with gaps for a row's values.

    Attributes:
        pieces: An empty text, and then the template's own before, between and after the gaps.
        pick: From a row's values, with the pieces after them, to the parts of its text: the empty one, and then
            a piece and a value in turn.
        flags: The stand-in's turns.
        turns: A row for each turn, with the borders that it would have if all gaps were empty.
        gaps_before: For each turn, how many gaps lie before its start and before its stop.
        unmet: For each turn whose text departs from its prompt: its number, the gaps and the other characters before
            the place where the prompt would begin, and the prompt.
    """

    pieces: list[str]
    pick: Callable[[list[Any]], Sequence[Any]]
    flags: Sequence[Turn]
    turns: Ints
    gaps_before: Ints
    unmet: Sequence[tuple[int, int, int, str]]

    @classmethod
    def of(cls, text: str, values: Sequence[Any], turns: Sequence[Turn], spans: Sequence[Span]) -> "ShapeLayout | None":
        """From the stand-in's `text` with placeholders, its `values`, and the turns once these are filled in.

        Gives `None` if a turn begins or ends within a value.
        """
        pieces = PATTERN.split(text)
        own, numbers = pieces[::2], list(map(int, pieces[1::2]))
        if any(number >= len(values) or type(values[number]) is not str for number in numbers):
            return None
        pieces[1::2] = [values[number] for number in numbers]
        starts = [0, *itertools.accumulate(map(len, pieces))][::2]
        filled = [0, *itertools.accumulate(map(len, pieces[1::2]))]

        unmet = [(number, *span.unmet) for number, span in enumerate(spans) if span.unmet]
        places = [*(at for turn in turns for at in (turn.start, turn.stop)), *(at for _, at, _ in unmet)]
        gaps = {at: bisect.bisect_right(starts, at) - 1 for at in places}
        if any(at - starts[gap] > len(own[gap]) for at, gap in gaps.items()) or STEM in repr(unmet):
            return None
        rows = [(start - filled[gaps[start]], stop - filled[gaps[stop]], *flags) for start, stop, *flags in turns]
        order = [-len(own) - 1, *itertools.chain(*zip(range(-len(own), 0), numbers, strict=False)), -1]
        return cls(
            ["", *own],
            operator.itemgetter(*order),
            turns,
            np.array(rows, np.int64).reshape(-1, len(Turn._fields)),
            np.array([(gaps[turn.start], gaps[turn.stop]) for turn in turns], np.int64).reshape(-1, 2),
            [(number, gaps[at], at - filled[gaps[at]], prompt) for number, at, prompt in unmet],
        )

    def text(self, values: list[Any]) -> str:
        return "".join(self.pick(values + self.pieces))

    def fill(self, rows: Sequence[list[Any]]) -> tuple[list[str], Ints]:
        """From the values of one or more rows, their texts and their turns, as `[rows, turns, fields of Turn]`."""
        count = len(rows)
        parts = self.pick([*zip(*rows, strict=True), *([piece] * count for piece in self.pieces)])
        texts = list(map("".join, zip(*parts, strict=True)))
        lengths = np.fromiter(map(len, itertools.chain.from_iterable(parts[::2])), np.int64)
        filled = np.add.accumulate(lengths.reshape(-1, count)).T  # for each row, the size of its first so many gaps
        turns = self.turns[None].repeat(count, 0)
        turns[:, :, :2] += filled.take(self.gaps_before, 1)
        for number, gaps, offset, prompt in self.unmet:  # a run can itself begin with what a prompt pre-fills
            for row, at in enumerate((filled[:, gaps] + offset).tolist()):
                if texts[row].startswith(prompt, at):
                    turns[row, number, 0] = at + len(prompt)
        return texts, turns
