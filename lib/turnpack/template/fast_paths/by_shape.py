"""Sorts a block's conversations by shape, finds the turns of each shape on a stand-in, and fills the rows in.

Those turns hold for a row if it passes the guards of the specialized template, which cover every rendering that was
made of the stand-in: the whole, the prompts and the endings. A chat of plain text also qualifies if the template, run
once, writes just what the layout predicts. Tracing costs several rows' time, so it waits until a shape recurs.
"""

import collections
import functools
import itertools
import json
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from turnpack.blocks import Messages, Turn, Variables
from turnpack.errors import RUNAWAY, TemplateError
from turnpack.formats.messages.tools import tool_name
from turnpack.formats.record import RESULT
from turnpack.notes import Note
from turnpack.recurring import Recurring
from turnpack.template.compiled import REFUSED, Template
from turnpack.template.dropped import JSON_INDENTS, Declaration, Tools, find_declaration
from turnpack.template.fast_paths.guards import STEM, Specialized, placeholder
from turnpack.template.fast_paths.shapes import Dissected, Shape, ShapeLayout, Traits, dissect, stand_in
from turnpack.template.fast_paths.tracer import Rendering, tracer_of
from turnpack.template.marks import StringFinder, strings
from turnpack.template.renderer import Draft, try_render
from turnpack.template.sandbox import tojson
from turnpack.template.slow_path import Findings, FoundSpans, MarkingFinder
from turnpack.template.spelling import PROBE_TOOLS
from turnpack.values import Ints, from_fields

TRACE_PLAIN_AT = 12
TRACE_TOOLS_AT = 3
"""The rows that a shape needs to be traced. Until then a chat with tools is rendered many times, and others once."""

Chats: TypeAlias = Mapping[int, tuple[Messages, Variables]]
"""Conversations by their numbers in the block."""

_STAND_IN_TOOLS = [tool | {"function": tool["function"] | {"name": placeholder(99999)}} for tool in PROBE_TOOLS]
_NO_SETTINGS = "{}", False
_new_turn = from_fields(Turn)


class Group(NamedTuple):
    """Conversations of one shape, rendered.

    Attributes:
        numbers: Their numbers in the block, in rising order.
        turns: `[conversations, turns, fields of Turn]`. Only the borders differ between conversations.
        flags: The stand-in's turns, which have those flags.
        notes: By number, for those that have any.
        calling_others: The numbers of those that call a tool which is not among their `tools`.
    """

    numbers: Sequence[int]
    texts: Sequence[str]
    turns: Ints
    flags: Sequence[Turn]
    traits: Traits
    notes: Mapping[int, Sequence[Note]]
    calling_others: Collection[int]

    def spans(self, place: int) -> FoundSpans:
        """One of the conversations, as the slow path would give it."""
        text, turns = self.texts[place], list(map(_new_turn, self.turns[place].tolist()))
        return FoundSpans(text, turns, text, (), (), self.notes.get(self.numbers[place], ()))


@dataclass(frozen=True, slots=True)
class _Traced:
    """A shape whose rows need no Jinja.

    Attributes:
        for_tools: The template for the stand-in with other tools.
        found, values: The stand-in's findings, and its values but for the tools.
        draft: Gives its draft, for renderings with tools that fail a guard.
        tool_steps: The same for all shapes that write the tools in the same way.
    """

    template: Specialized
    layout: ShapeLayout
    for_tools: Specialized
    found: Findings
    values: Sequence[Any]
    draft: Callable[[], Draft]
    tool_steps: Hashable


class _Passed(NamedTuple):
    """The rows for which a layout holds, as `Group` describes them."""

    numbers: list[int]
    notes: dict[int, Sequence[Note]]
    calling_others: list[int]


class _Checked(NamedTuple):
    """A shape whose rows are each compared with what `render` gives."""

    layout: ShapeLayout
    render: Callable[[Messages], str | None]


@dataclass(slots=True)
class _KnownShape:
    """What has been learnt of one shape under one set of variables."""

    shape: Shape
    settings: str
    has_tools: bool
    rows: int = 0
    traced: _Traced | None = None
    checked: _Checked | None = None


@dataclass(slots=True)
class _KnownTools:
    """One list of tools: the first in each common JSON, their names, and what the template has made of them."""

    is_plain: bool
    first: Sequence[str]
    names: frozenset[str]
    memo: dict[Hashable, Any] = field(default_factory=dict)
    declarations: dict[Hashable, Declaration] = field(default_factory=dict)


class ShapeFinder:
    """What it remembers changes only how long a row takes. `protected` are the tokens whose spelling stays text."""

    def __init__(self, template: Template, marking: MarkingFinder, protected: StringFinder) -> None:
        self._marking, self._lexer, self._tracer = marking, marking.lexer, tracer_of(template)
        self._template, self._protected = template, protected
        self._notable = StringFinder([*protected.strings, *template.searched])
        self._shape = functools.lru_cache(4096)(_KnownShape)
        self._tools = Recurring(self._read_tools, is_tree=True)
        self._rendering = Recurring(self._render, is_tree=True)

    def __call__(self, chats: Chats) -> Iterator[Group]:
        """A conversation is in no group if it cannot be shown that the slow path would find the same."""
        alike: dict[tuple[Any, ...], dict[int, Dissected]] = collections.defaultdict(dict)
        for (number, (_, variables)), row in zip(chats.items(), self._dissected(chats), strict=True):
            if row and (settings := _settings(variables) if variables else _NO_SETTINGS):
                alike[row.shape, row.traits, settings][number] = row
        for (shape, traits, settings), rows in alike.items():
            yield from self._groups(self._shape(shape, *settings), traits, rows, chats)

    def _dissected(self, chats: Chats) -> list[Dissected | None]:
        rows = [dissect(messages, self._lexer) for messages, _ in chats.values()]
        if self._notable.found_in("\n".join(itertools.chain.from_iterable([row.written for row in rows if row]))):
            for place, ((messages, _), row) in enumerate(zip(chats.values(), rows, strict=True)):
                if row and self._notable.found_in(written := "\n".join(row.written)):
                    is_literal = self._protected.found_in(written)
                    rows[place] = None if is_literal else dissect(messages, self._lexer, search=True)
        return rows

    def _groups(self, known: _KnownShape, traits: Traits, rows: dict[int, Dissected], chats: Chats) -> Iterator[Group]:
        """Those of the rows that pass the guards, and those of the others that the template writes as predicted."""
        is_plain, passed = not (known.has_tools or traits.has_calls), _Passed([], {}, [])
        if self._template.is_traceable and not traits.has_other_keys:
            before, known.rows = known.rows, known.rows + len(rows)
            if before < (TRACE_PLAIN_AT if is_plain else TRACE_TOOLS_AT) <= known.rows:
                known.traced = self._traced(known)
            if traced := known.traced:
                passed = self._with_tools(traced, rows, chats) if known.has_tools else _guarded(traced, traits, rows)
                if passed.numbers:
                    yield _filled(traced.layout, traits, rows, passed)
        if is_plain and len(passed.numbers) < len(rows):
            known.checked = known.checked or self._checked(known)
            if known.checked:
                (layout, render), others = known.checked, sorted(rows.keys() - passed.numbers)
                if numbers := [n for n in others if render(chats[n][0]) == layout.text(rows[n].values)]:
                    yield _filled(layout, traits, rows, _Passed(numbers, {}, []))

    def _with_tools(self, traced: _Traced, rows: dict[int, Dissected], chats: Chats) -> _Passed:
        """As `_guarded`. A row is left out, too, if its tools are declared otherwise than the stand-in's."""
        passed, declares = _Passed([], {}, []), bool(traced.found.declared.start)
        for number, (_, _, values, written, called) in rows.items():
            tools = chats[number][1]["tools"]
            known = self._tools.of_shared(tools)
            if not known.is_plain or any(map("\n".join(written).__contains__, known.first)):
                continue
            values.append(tools)
            if not traced.template.complete(values, known.memo):
                continue
            if (declared := known.declarations.get(traced.tool_steps)) is None:
                declared = known.declarations[traced.tool_steps] = self._declaration(traced, tools, known)
            if bool(declared.start) == declares:
                passed.numbers.append(number)
                if declared.notes:
                    passed.notes[number] = declared.notes
                if not known.names.issuperset(called):
                    passed.calling_others.append(number)
        return passed

    def _declaration(self, traced: _Traced, tools: Tools, known: _KnownTools) -> Declaration:
        """Where the stand-in's text declares these tools."""
        own = traced.found.messages

        def render(messages: Messages, given: Tools) -> str | None:
            values = [*traced.values, given]
            if messages is own and traced.for_tools.complete(values, known.memo if given is tools else {}):
                return traced.layout.text(values)
            return try_render(traced.draft().render_with({"tools": given}), messages, False)

        return find_declaration(tools, own, render(own, tools) or "", render, self._marking.words)

    def _read_tools(self, tools: Tools) -> _KnownTools:
        written = "\n".join(strings(tools))
        is_plain = not self._protected.found_in(written) and STEM not in written
        first = [tojson(tools[0], indent=indent) for indent in JSON_INDENTS]
        return _KnownTools(is_plain, first, frozenset(map(tool_name, tools)))

    def _checked(self, known: _KnownShape) -> _Checked | None:
        (messages, values), variables = stand_in(known.shape), json.loads(known.settings)
        found = self._findings(known, messages, variables, {})
        if not (found and (layout := ShapeLayout.of(found.spans.text, values, found.spans.turns, found.answers))):
            return None
        run, stop = self._marking.renderer.draft(messages, variables).render_with({}), found.added_stop
        return _Checked(layout, lambda messages: (text := try_render(run, messages, False)) and text + stop)

    def _traced(self, known: _KnownShape) -> _Traced | None:
        (messages, values), variables = stand_in(known.shape), json.loads(known.settings)
        if known.has_tools:
            variables["tools"] = _STAND_IN_TOOLS
        inputs = [*values, variables["tools"]] if known.has_tools else values
        renderings: dict[Rendering, None] = {}
        found = self._findings(known, messages, variables, renderings)
        if found is None or any(RESULT in message for message in found.messages):
            return None
        own = [one for one in renderings if one.variables["tools"] == variables.get("tools")]  # the others probe tools
        main = [one for one in own if one.text == found.spans.text.removesuffix(found.added_stop)][-1]
        given = [value for name, value in main.variables.items() if name not in ("messages", "tools")]
        if STEM in self._template.source + repr([known.shape, given]):  # it could be taken for a placeholder
            return None
        if (template := self._tracer.specialize(inputs, main, [one for one in own if one is not main])) is None:
            return None
        text = template.text + found.added_stop
        if not (layout := ShapeLayout.of(text, [*inputs, *template.derived], found.spans.turns, found.answers)):
            return None
        draft = functools.cache(lambda: self._marking.renderer.draft(messages, variables))
        tool_steps = known.settings, *(step.memo_key for step in template.steps if step.memo_key)
        return _Traced(template, layout, template.for_one_input(len(values)), found, values, draft, tool_steps)

    def _findings(
        self, known: _KnownShape, messages: Messages, variables: Variables, renderings: dict[Rendering, None]
    ) -> Findings | None:
        """The slow path on a stand-in. It adds each rendering that it needs to `renderings`."""

        def run(given: dict[str, Any]) -> str:
            own = known.settings, given["tools"], given["messages"], given["add_generation_prompt"]
            rendering = self._rendering(own)
            renderings[rendering] = None
            if rendering.text is None:
                raise TemplateError("The template refuses the stand-in.", reason=REFUSED)
            return rendering.text

        try:
            found = self._marking.find(messages, variables, run=run)
        except TemplateError as error:
            if error.reason == RUNAWAY:
                raise
            return None  # the conversation itself will say what is wrong
        return None if found.spans.literals else found

    def _render(self, given: tuple[str, Tools | None, Messages, bool]) -> Rendering:
        settings, tools, messages, prompt = given
        variables = self._marking.renderer.defaults | json.loads(settings)
        variables |= {"tools": _STAND_IN_TOOLS if tools == _STAND_IN_TOOLS else tools}  # known by identity
        variables |= {"messages": messages, "add_generation_prompt": prompt}
        return Rendering(variables, try_render(self._template.render, variables))


def _guarded(traced: _Traced, traits: Traits, rows: dict[int, Dissected]) -> _Passed:
    """Adds the derived texts to the values of rows that have no tools, and gives those that pass the guards."""
    template = traced.template
    numbers = [n for n, row in rows.items() if template.complete(row.values, {})] if template.steps else list(rows)
    return _Passed(numbers, {}, numbers if traits.has_calls else [])


def _filled(layout: ShapeLayout, traits: Traits, rows: dict[int, Dissected], passed: _Passed) -> Group:
    texts, turns = layout.fill([rows[number].values for number in passed.numbers])
    return Group(passed.numbers, texts, turns, layout.flags, traits, passed.notes, passed.calling_others)


def _settings(variables: Variables) -> tuple[str, bool] | None:
    """The variables but for the tools, as JSON, and whether there are tools. `None` if no shape can hold them."""
    tools = variables.get("tools")
    if variables.get("documents") or (tools and type(tools) is not list):
        return None
    if tools and len(variables) == 1:
        return "{}", True
    return json.dumps({**variables, "tools": None} if tools else variables), bool(tools)
