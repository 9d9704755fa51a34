"""What a rendering leaves out. Reasoning may be, and is counted; anything else is an error."""

import itertools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from turnpack.chat.spans.excerpts import Excerpts
from turnpack.chat.spans.lexer import Lexer
from turnpack.chat.spans.marks import Kind, Marked, Trace
from turnpack.chat.values import Messages, RenderMessages
from turnpack.errors import TemplateError

_NUMBER = re.compile(r"\s*[-+]?([\d.][\d._]*([eE][-+]?\d+)?|nan|inf)\s*")


class DroppedReasoning(NamedTuple):
    """The answers whose reasoning is not shown whole, and those of them that show more when they come last."""

    lost: frozenset[int]
    recoverable: frozenset[int]


def checked_trace(messages: Messages, lexer: Lexer, text: str, render: RenderMessages) -> tuple[Marked, Trace]:
    """The marked messages and the places of their runs in `text`, provided that the marks change nothing else."""
    marked = Marked(messages, lexer, text)
    trace = marked.read(render(marked.messages, False))
    if trace.text != text and (numbers := _shown_numbers(messages, marked, trace)):
        marked = Marked(messages, lexer, text, bare=numbers)
        trace = marked.read(render(marked.messages, False))
    if trace.text == text:
        return marked, trace
    at = len(os.path.commonprefix([text, trace.text]))
    before = [run for run, (start, _) in trace.places.items() if start <= at]
    raise TemplateError(
        f"The template rewrites text near {text[max(at - 20, 0) : at + 20]!r} in a way that cannot be followed, so "
        "the answers cannot be found for certain. Use a template that writes text as it is.",
        reason="answers not found",
        index=marked.runs[max(before)].message if before else None,
    )


def _shown_numbers(messages: Messages, marked: Marked, trace: Trace) -> set[int]:
    """The results that a template may read as numbers, which they are no more with marks around them."""
    shown = {marked.runs[run].message for run in trace.whole}
    results = ((index, messages[index]["content"]) for index in shown if messages[index]["role"] == "tool")
    return {index for index, content in results if isinstance(content, str) and _NUMBER.fullmatch(content)}


def find_dropped(excerpts: Excerpts, trace: Trace) -> DroppedReasoning:
    messages, runs = excerpts.marked.messages, excerpts.marked.runs
    missing = [number for number in range(len(runs)) if number not in trace.whole]
    lost, recoverable = set(), set()
    for index, group in itertools.groupby(missing, lambda number: runs[number].message):
        message = messages[index]
        ending = excerpts.trace([*excerpts.before(index), message]) if message["role"] == "assistant" else None
        numbers = list(group)
        if ending is not None and (never := [n for n in numbers if runs[n].inline and n not in ending.whole]):
            _refuse_lost_answer(excerpts, never)
        for number in numbers:
            kind, returns = runs[number].kind, ending is not None and number in ending.whole
            # Text counts as reasoning if the template cuts it at a tag, or shows it beside a call only for a time.
            treated_so = ending is not None and (number in trace.places or (returns and "tool_calls" in message))
            if not (kind == "reasoning" or (kind == "text" and treated_so)):
                raise dropped(messages, index, kind)
            lost.add(index)
            if returns:
                recoverable.add(index)
    return DroppedReasoning(frozenset(lost), frozenset(recoverable))


def _refuse_lost_answer(excerpts: Excerpts, never: Sequence[int]) -> None:
    """Of the runs before a tag that are never shown, only those within one block can be an answer's reasoning.

    The tag after the last of them is the one at which the template cuts.
    """
    runs = excerpts.marked.runs
    index, tag = runs[never[0]].message, runs[never[-1]].tail.split()[0]
    message = excerpts.marked.messages[index]
    for number in never:
        run, following = runs[number], runs[number + 1 : number + 2]
        has_other = "reasoning_content" in message or any(
            other.inline and other.message == index for other in following
        )
        if run.lead.endswith(tag) if run.lead else has_other and not run.tagged:
            apart = excerpts.trace([*excerpts.before(index), message | {"reasoning_content": "Kv"}])
            kept_apart = apart is not None and apart.whole.issuperset(never)
            raise TemplateError(
                f"The template cuts this answer at {tag!r}, and would drop text that is not its reasoning. "
                f"{'Move its reasoning to `reasoning_content`, or take' if kept_apart else 'Take'} that tag out "
                "of the answer's own words.",
                reason="message dropped",
                index=index,
            )


def dropped(messages: Messages, index: int, kind: Kind) -> TemplateError:
    message, role = messages[index], messages[index]["role"]
    if kind == "call":
        what, advice = "a tool call", "Use a template that writes every call, or leave such rows out"
    elif "tool_calls" in message:
        what, advice = "the text beside a tool call", "Remove that text in a step, or use another template"
    elif all(earlier["role"] == "system" for earlier in messages[: index + 1]):
        what, advice = "this system message", "Set fold_system=True to put it into the first user turn"
    elif role == "system":
        what, advice = "this system message", "Move its text into the next user message in a step"
    else:
        what, advice = f"this {role} message", "Use a template that writes it, or leave such rows out"
    reason = "call dropped" if kind == "call" else "message dropped"
    return TemplateError(f"The template would drop {what}. {advice}.", reason=reason, index=index)
