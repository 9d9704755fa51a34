"""One template's way from messages to text and turns, with all that it has learnt of that template."""

import functools
import json
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from turnpack.chat.spans import literals
from turnpack.chat.spans.declarations import Declaration, find_declaration
from turnpack.chat.spans.delimiters import try_render
from turnpack.chat.spans.dropped import DroppedReasoning, checked_trace, find_dropped
from turnpack.chat.spans.excerpts import Excerpts, abridge
from turnpack.chat.spans.generation_blocks import block_spans
from turnpack.chat.spans.layout import Shape, ShapeLayout, dissect, stand_in
from turnpack.chat.spans.lexer import Lexer, StringFinder
from turnpack.chat.spans.marks import Trace
from turnpack.chat.spans.rule import Span, answer_spans
from turnpack.chat.spans.text_renderer import Draft, TextRenderer, refusal
from turnpack.chat.spans.weighted import context_extents, weighted_parts
from turnpack.chat.template.compiled import Template
from turnpack.chat.template.free_variables import variables_read
from turnpack.chat.values import Messages, RenderMessages, Turn, Variables, WeightedPart
from turnpack.errors import RUNAWAY, TemplateError
from turnpack.notes import Note

RESERVED = frozenset({"messages", "tools", "add_generation_prompt"})


class FoundSpans(NamedTuple):
    """A conversation's text and what lies where in it, as in `Rendered`.

    Attributes:
        escaped: The text with its literals spoilt, in which all special tokens are the template's.
    """

    text: str
    turns: Sequence[Turn]
    escaped: str
    literals: Sequence[tuple[int, int]] = ()
    parts: Sequence[WeightedPart] = ()
    notes: Sequence[Note] = ()


class SpanFinder:
    """Renders with one template.

    Args:
        defaults: The variables that the template sees unless a row says otherwise.
        added: The tokenizer's added tokens.
        protected: The tokens whose spelling in a message stays text.
        obey_blocks: Take the spans from the template's `{% generation %}` blocks.

    Attributes:
        words: Those of the template's source, among which is every key that it reads by name.
    """

    def __init__(
        self,
        template: Template,
        defaults: Variables,
        added: Collection[str],
        protected: Collection[str],
        obey_blocks: bool,
    ) -> None:
        self._template, self._obey_blocks = template, obey_blocks
        written = "\0".join([template.source, *template.constants(), *literals.strings(dict(defaults))])
        tags = [token for token in added if re.search(r"[^\w\s]", token) and len(token) > 2 and token in written]
        self._lexer = Lexer(tags, template.searched())
        self._renderer = TextRenderer(template, defaults, self._lexer)
        self._protected = StringFinder(protected)
        self._notable = StringFinder([*protected, *template.searched()])
        self._layout = functools.lru_cache(4096)(self._lay_out)
        self.words = frozenset({*re.findall(r"\w+", template.source), *template.constants()})

    def __call__(self, messages: Messages, variables: Variables, weigh_context: bool) -> FoundSpans:
        """With `weigh_context`, the turns include the text of the messages that are not answers."""
        if weigh_context or self._obey_blocks or (variables and _data(variables)):
            return self._exactly(messages, variables, weigh_context)
        quick = self._quickly(messages, json.dumps(variables) if variables else "{}")
        return quick or self._exactly(messages, variables, weigh_context)

    def text(self, messages: Messages, variables: Variables, prompt: bool = False) -> str | None:
        """Just the text, or `None` if the template refuses."""
        return self._renderer.draft(messages, variables, prompt).text

    @functools.cached_property
    def reads(self) -> frozenset[str]:
        """The variables that the template may take from its caller, other than those that it is always given."""
        return variables_read(self._template.source).difference(self._template.globals, RESERVED)

    def _quickly(self, messages: Messages, variables: str) -> FoundSpans | None:
        """The variables are JSON here, so that they can key the cache."""
        try:
            written = "\n".join([
                value for message in messages for value in message.values() if type(value) is not float
            ])  # fmt: skip
        except TypeError:  # it has calls, parts or other fields that are not text
            return None
        bare = not self._notable.found_in(written)
        if not bare and self._protected.found_in(written):
            return None
        dissected = dissect(messages, self._lexer, bare)
        if not dissected or not (drawn := self._layout(dissected[0], variables)):
            return None
        text = try_render(drawn[0], messages, False)
        turns = None if text is None else drawn[1].fit(dissected[1], text)
        return None if text is None or turns is None else FoundSpans(text, turns, text)

    def _lay_out(self, shape: Shape, settings: str) -> tuple[RenderMessages, ShapeLayout] | None:
        variables = json.loads(settings)
        try:
            messages, text, render_with = self._renderer.draft(stand_in(shape), variables)
            if text is None:
                return None
            render = render_with({})
            marked, trace = checked_trace(messages, self._lexer, text, render)
            excerpts = Excerpts(marked, render)
            lost, spans = find_dropped(excerpts, trace), self._spans(excerpts, trace, variables)
        except TemplateError as error:
            if error.reason == RUNAWAY:
                raise
            return None  # the conversation itself will say what is wrong
        return render, ShapeLayout.of(trace, len(marked.runs), _turns(spans, lost, messages, 0), spans)

    def _exactly(self, messages: Messages, variables: Variables, weigh_context: bool) -> FoundSpans:
        draft = self._renderer.draft(messages, variables)
        if draft.text is None:
            raise refusal(draft.messages, draft.render_with({}))
        messages, data, escaped, places = self._escaped(
            draft, literals.Escaped(draft.messages, _data(variables), draft.text)
        )

        def render_with(changed: Variables) -> RenderMessages:
            return draft.render_with({**data, **changed})

        render = render_with({})
        marked, trace = checked_trace(messages, self._lexer, escaped, render)
        excerpts = Excerpts(marked, render, abridged=abridge(data, render_with, marked.prefix))
        lost = find_dropped(excerpts, trace)
        spans = (
            block_spans(excerpts, trace, render_with) if self._obey_blocks else self._spans(excerpts, trace, variables)
        )
        declared = Declaration()
        if tools := data.get("tools"):
            declared = find_declaration(
                tools, messages, escaped, lambda m, t: try_render(render_with({"tools": t}), m, False), self.words
            )
        turns = _turns(spans, lost, messages, declared.start)
        if weigh_context:
            turns = sorted([*turns, *(Turn(*extent, is_answer=False) for extent in context_extents(marked, trace))])
        return FoundSpans(draft.text, turns, escaped, places, weighted_parts(marked, trace), declared.notes)

    def _escaped(self, draft: Draft, given: literals.Escaped) -> literals.Escaped:
        if not self._protected.found_in("\n".join(literals.strings([*given.messages, given.data]))):
            return given
        return literals.escape(given, self._protected, lambda m, data: try_render(draft.render_with(data), m, False))

    def _spans(self, excerpts: Excerpts, trace: Trace, variables: Variables) -> list[Span]:
        system = excerpts.marked.messages[0]["role"] == "system"
        return answer_spans(excerpts, trace, self._renderer.delimiters(variables, system), self._lexer)


def _data(variables: Variables) -> dict[str, list[Any]]:
    """The variables that hold the row's own text."""
    return {name: items for name in ("tools", "documents") if isinstance(items := variables.get(name), list) and items}


def _turns(spans: Sequence[Span], dropped: DroppedReasoning, messages: Messages, declared: int) -> list[Turn]:
    """`declared` is where the text declares the tools."""
    last_user = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
    return [
        Turn(
            span.start,
            span.stop,
            span.message,
            follows_last_user=span.message > last_user,
            loses_reasoning=span.message in dropped.lost,
            regains_reasoning=span.message in dropped.recoverable,
            lacks_stop=not span.stopped,
            precedes_tools=span.stop <= declared and "tool_calls" in messages[span.message],
        )
        for span in spans
    ]
