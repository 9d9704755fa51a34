"""The mask rule: which characters of a rendering the model would have sampled.

Marks say where each answer's own text lies. Its span grows from there: back to the end of the generation
prompt that a server would have built, and on to the stop token. Prompts are rendered from a few messages
around the answer, so the work is linear in the length of the conversation.
"""

import bisect
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from turnpack.chat.habits import Habits, Show, attempt, closing, space_at
from turnpack.chat.lexicon import Lexicon
from turnpack.chat.marks import Marked, Messages, Trace
from turnpack.errors import TemplateError


class Span(NamedTuple):
    """Characters `start:stop` are the model's, for this message.

    If the text departs from the prompt, `unmet` has the prompt and where it would begin.
    """

    start: int
    stop: int
    message: int
    stopped: bool
    unmet: tuple[int, str] | None = None


@dataclass(frozen=True)
class Layout:
    """
    Attributes:
        spans: In the order of the text. A message has two if a template puts tool results inside it.
        lost: Messages whose reasoning is not shown whole.
        recoverable: Those of them that show more when they end the conversation.
    """

    spans: Sequence[Span]
    lost: frozenset[int]
    recoverable: frozenset[int]


class _Stretch(NamedTuple):
    """Runs of one message with no other's between them. An empty answer has none."""

    message: int
    runs: Sequence[int]


class Locator:
    """Finds the spans of one conversation. Raises `TemplateError` where it would have to guess."""

    def __init__(self, messages: Messages, text: str, show: Show, habits: Habits, lexicon: Lexicon) -> None:
        self._text, self._show, self._habits, self._lexicon = text, show, habits, lexicon
        self.marked = Marked(messages, lexicon, text)
        self._messages, self._runs = self.marked.messages, self.marked.runs
        self.trace = self.marked.read(show(self._messages, False))
        if self.trace.text != text:
            at = len(os.path.commonprefix([text, self.trace.text]))
            before = [run for run, (start, _) in self.trace.places.items() if start <= at]
            raise TemplateError(
                f"The template rewrites text near {text[max(at - 20, 0) : at + 20]!r} in a way that cannot be "
                "followed, so the answers cannot be found for certain. Use a template that writes text as it is.",
                reason="answers not found",
                index=self._runs[max(before)].message if before else None,
            )
        self._answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        self._users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        self._shown = {self._runs[run].message for run in self.trace.places}
        self._windows = True

    def layout(self) -> Layout:
        lost, recoverable = self.losses()
        stretches = self._stretches()
        places = self.trace.places
        ends, end = [], len(self._text)  # for each stretch, where the next text of any message begins
        for stretch in reversed(stretches):
            ends.append(end)
            if stretch.runs:
                end = self._without_lead(places[stretch.runs[0]][0], self._runs[stretch.runs[0]].lead)

        anchors: list[int | None] = [None]  # for each stretch, the last run before it
        for stretch in stretches:
            anchors.append(stretch.runs[-1] if stretch.runs else anchors[-1])
        turns = [
            turn
            for turn in zip(stretches, anchors, reversed(ends), strict=False)
            if self._messages[turn[0].message]["role"] == "assistant"
        ]
        if len(turns) > 2:  # a template that numbers its turns, say, needs all that came before
            stretch, anchor, _ = turns[-1]
            windowed, self._windows = self._prompt(stretch, anchor), False
            self._windows = windowed == self._prompt(stretch, anchor)

        last_stretch = {stretch.message: stretch for stretch, _, _ in turns}
        spans: list[Span] = []
        for stretch, anchor, end in turns:
            floor = spans[-1].stop if spans else 0
            start, unmet = self._start(stretch, anchor, floor, end)
            stop, stopped = self._stop(stretch, anchor, start, end, last_stretch[stretch.message] is stretch)
            spans.append(Span(start, stop, stretch.message, stopped, unmet))
        return Layout(spans, lost, recoverable)

    def extents(self) -> Iterator[tuple[int, int, int]]:
        """The start, stop and message of the text of each message that is not an answer."""
        for message, runs in self._stretches():
            if self._messages[message]["role"] != "assistant":
                yield self.trace.places[runs[0]][0], self.trace.places[runs[-1]][1], message

    def losses(self) -> tuple[frozenset[int], frozenset[int]]:
        """The answers that lose reasoning, and those of them that need not. Any other loss is an error."""
        missing = [number for number in range(len(self._runs)) if number not in self.trace.whole]
        lost, recoverable = set(), set()
        for index, numbers in itertools.groupby(missing, lambda number: self._runs[number].message):
            message = self._messages[index]
            ending = self._trace([*self._before(index), message]) if message["role"] == "assistant" else None
            for number in numbers:
                returns = ending is not None and number in ending.whole
                kind = self._runs[number].kind
                beheaded = ending is not None and kind == "text" and number in self.trace.places
                # Some templates treat the text beside a call as reasoning, and drop it later on.
                if not (kind == "reasoning" or beheaded or (kind == "text" and returns and "tool_calls" in message)):
                    raise _dropped(index, message, kind)
                lost.add(index)
                recoverable |= {index} if returns else set()
        return frozenset(lost), frozenset(recoverable)

    def _stretches(self) -> list[_Stretch]:
        in_order = sorted(self.trace.places, key=self.trace.places.__getitem__)
        empty = [index for index in reversed(self._answers) if index not in self._shown]
        stretches = []
        for message, runs in itertools.groupby(in_order, lambda run: self._runs[run].message):
            while empty and empty[-1] < message:
                stretches.append(_Stretch(empty.pop(), ()))
            stretches.append(_Stretch(message, list(runs)))
        return stretches + [_Stretch(index, ()) for index in reversed(empty)]

    def _start(self, stretch: _Stretch, anchor: int | None, floor: int, end: int) -> tuple[int, Any]:
        """Where the prompt ends or, past any boilerplate, where the text departs from it."""
        text, habits = self._text, self._habits
        at = 0 if anchor is None else self.trace.places[anchor][1]
        own = self.trace.places[stretch.runs[0]][0] if stretch.runs else end
        prompt = self._prompt(stretch, anchor)
        if prompt is None:
            prompt = self._prompt_by_header(stretch, text[at:own])
        if text.startswith(prompt, at) and at + len(prompt) >= floor:
            return at + len(prompt), None

        met = self._lexicon.shared(text[at:own], prompt)
        start, space = max(at + met, floor), space_at(prompt, self._lexicon.shared(prompt, text[at:own]))
        if floor > at and start == floor:  # it goes on from the answer before, so what joins them is sampled too
            space = ""
        if not stretch.runs:  # only the stop token says where an empty answer is
            opening = next((piece[0] for piece in self._lexicon.pieces(habits.header)), "")
            if at > floor and opening not in text[at : at + met]:
                raise _uncertain(stretch.message, "it is empty, and the text before it is not its prompt")
            closers = (text.find(closer, start, end) for closer in (habits.closer, habits.stop) if closer)
            own = next((found for found in closers if found >= 0), own)
        for piece in self._lexicon.pieces(text, start, own):
            if piece[0] not in habits.boilerplate:
                break
            start, space = piece.end(), habits.boilerplate[piece[0]]
        return start + len(os.path.commonprefix([text[start:own][: len(space)], space])), (at, prompt)

    def _stop(self, stretch: _Stretch, anchor: int | None, start: int, end: int, final: bool) -> tuple[int, bool]:
        """Where the stop token ends, and whether there is one."""
        habits, index = self._habits, stretch.message
        message = self._messages[index]
        if stretch.runs:
            anchor = stretch.runs[-1]
            at, skipped, tail = self.trace.places[anchor][1], 0, self._runs[anchor].tail
        else:
            at, tail = start, message["content"] if isinstance(message["content"], str) else ""
            skipped = start - (0 if anchor is None else self.trace.places[anchor][1])
        upto = max(index, self._runs[anchor].message if anchor is not None else 0) + 1
        before = self._before(index, anchor)
        gap = self._text[at:end]
        if upto < len(self._messages) and upto not in self._shown and stretch.runs:
            # The next message has no text to bound this one, so see what stands before it when it has.
            bound = self._after([*before, *self._messages[index:upto], self.marked.filled(upto)], anchor)
            gap = gap if bound is None else gap[: self._lexicon.shared(gap, bound)]
        own = _own_end(gap, tail)

        ends_in_reasoning = bool(stretch.runs) and self._runs[stretch.runs[-1]].kind == "reasoning"
        found = gap.find(habits.stop, own) if habits.stop else -1
        if found >= 0 and not ends_in_reasoning:
            return at + found + len(habits.stop), True

        ending = self._after([*before, message if final else message | {"content": ""}], anchor)
        if not stretch.runs:
            if ending is None or ending == self._after(before, anchor):
                raise _dropped(index, message, "text")
            ending = ending[self._lexicon.shared(ending, self._text[start - skipped : start]) :]
        elif ending is None and "tool_calls" in message:
            raise _uncertain(index, "the template cannot end on it, and no stop token follows its call")
        whole = (ending or "").removesuffix(habits.trailer).rstrip()
        if ends_in_reasoning and whole and gap.startswith(whole) and not habits.open_ended:
            return at + len(whole), True
        if found >= 0:
            return at + found + len(habits.stop), True

        closed = max(len(closing(gap, ending or "", habits.opener, self._lexicon)), own)
        if not habits.open_ended:
            return at + closed, closed > own
        following = self._lexicon.tag.match(gap, closed + len(space_at(gap, closed)))
        return (at + following.end(), True) if following else (at + closed, False)

    def _prompt(self, stretch: _Stretch, anchor: int | None) -> str | None:
        """What a server's prompt has after the anchor, the last text before the answer."""
        upto = stretch.message if anchor is None else max(stretch.message, self._runs[anchor].message + 1)
        return self._after(self._before(upto, anchor), anchor, prompt=True)

    def _prompt_by_header(self, stretch: _Stretch, gap: str) -> str:
        """For an answer that no server could ask for, such as one that opens the conversation."""
        header = self._habits.header
        for piece in reversed(list(self._lexicon.pieces(header))):
            if stretch.runs and (at := gap.rfind(header[: piece.end()])) >= 0:
                return gap[:at] + header
        if stretch.runs and self._runs[stretch.runs[0]].kind == "text":
            return gap
        raise _uncertain(stretch.message, "the template builds no prompt from the messages before it")

    def _before(self, upto: int, anchor: int | None = None) -> list[dict[str, Any]]:
        """Stands in for `messages[:upto]`: the preamble, one question, and all since the answer before."""
        reach = upto - 1 if anchor is None or self._runs[anchor].message >= upto else self._runs[anchor].message
        answer = bisect.bisect_right(self._answers, reach if self._shown else -1) - 1
        user = bisect.bisect_left(self._users, self._answers[answer]) - 1 if answer >= 0 else -1
        if not self._windows or user < 0:
            return self._messages[:upto]
        preamble = self._messages[: min(self._users[0], self._answers[0])]
        return [*preamble, self._messages[self._users[user]], *self._messages[self._answers[answer] : upto]]

    def _trace(self, messages: Messages, prompt: bool = False) -> Trace | None:
        rendering = attempt(self._show, messages, prompt) if messages else None
        return None if rendering is None else self.marked.read(rendering)

    def _after(self, messages: Messages, anchor: int | None, prompt: bool = False) -> str | None:
        trace = self._trace(messages, prompt)
        return trace.after(anchor) if trace else None

    def _without_lead(self, start: int, lead: str) -> int:
        found = self._text.rfind(lead, max(start - len(lead) - 16, 0), start) if lead else -1
        return found if found >= 0 and not self._text[found + len(lead) : start].strip() else start


def _own_end(gap: str, tail: str) -> int:
    """How much of `gap` is the rest of the message's own text, which the template may have trimmed."""
    if gap.startswith(tail):
        return len(tail)
    core = tail.strip()
    return gap.index(core) + len(core) if core and gap.lstrip().startswith(core) else 0


def _dropped(index: int, message: dict[str, Any], kind: str) -> TemplateError:
    role = message["role"]
    if kind == "call":
        what, advice = "a tool call", "Use a template that writes every call, or leave such rows out"
    elif "tool_calls" in message:
        what, advice = "the text beside a tool call", "Remove that text in a step, or use another template"
    elif role == "system":
        what, advice = "this system message", "Set fold_system=True to put it into the first user turn"
    else:
        what, advice = f"this {role} message", "Use a template that writes it, or leave such rows out"
    reason = "call dropped" if kind == "call" else "message dropped"
    return TemplateError(f"The template would drop {what}. {advice}.", reason=reason, index=index)


def _uncertain(index: int, why: str) -> TemplateError:
    text = f"This answer cannot be found for certain: {why}. Remove it, or use another template."
    return TemplateError(text, reason="answers not found", index=index)
