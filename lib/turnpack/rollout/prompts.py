"""The prompt after a sample and the messages that answer it, at a cost that does not grow with the chat.

A prompt is kept as segments, each with the text that the template writes and the ids that stand for it. If the
template's next prompt goes on from the last one with the answer, the sampled ids stay, and only what follows them is
tokenized. If it rewrites something, the segments from there on are replaced.

The next prompt is taken from a *window*: the chat's first question, and its steps since the last one like this. The
window counts only if it ends as the real prompt does, and changes nowhere else. Otherwise the whole chat is rendered.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from turnpack.blocks import Messages
from turnpack.chat.renderings import render
from turnpack.errors import TemplateError
from turnpack.formats.record import RESULT
from turnpack.rollout.codec import Codec, Tools, conversation, unguarded
from turnpack.rollout.samples import Reader, Sample, Segment
from turnpack.template.compiled import REFUSED
from turnpack.template.marks import StringFinder

Step: TypeAlias = tuple[dict[str, Any], ...]
"""An answer, and the messages that follow it."""

_MARK = "Kvmark"
_PROBED_STEPS = 12


class History(NamedTuple):
    """A chat up to a generation prompt, whose `segments` have `length` tokens. `is_plain` is as in `Codec`."""

    tools: Tools
    opening: Step
    is_plain: bool
    steps: tuple[Step, ...] = ()
    segments: tuple[Segment, ...] = ()
    length: int = 0

    def spliced(self, count: int, segments: Sequence[Segment]) -> "History":
        """With these segments in the place of the last `count`."""
        kept = len(self.segments) - count
        grown = sum(len(new.ids) for new in segments) - sum(len(old.ids) for old in self.segments[kept:])
        return self._replace(segments=self.segments[:kept] + tuple(segments), length=self.length + grown)

    @property
    def messages(self) -> Messages:
        return [*self.opening, *itertools.chain.from_iterable(self.steps)]


class _Change(NamedTuple):
    """The text of `messages` ends as the last prompt does. `old` is that text, and `new` has the next step too."""

    messages: Messages
    tools: Tools
    old: str
    new: str


@dataclass(frozen=True)
class Prompter:
    """Builds the prompts of the template whose samples `reader` reads."""

    reader: Reader

    @property
    def _codec(self) -> Codec:
        return self.reader.codec

    def opened(self, messages: Messages, tools: Tools) -> History:
        text = self._codec.render(messages, tools)
        if text is None:
            raise self._refusal(messages, tools)
        self._require_shown([], messages, tools)
        history = History(tools, tuple(messages), self._codec.is_plain(messages, tools))
        return history.spliced(0, self._segments(text, ""))

    def extended(self, history: History, sample: Sample, messages: Messages) -> tuple[History, bool]:
        """The history with this step, and whether its prompt begins with the last one and the sampled ids."""
        history = history._replace(is_plain=history.is_plain and self._codec.is_plain([sample.message, *messages]))
        for answer in sample.message, _stand_in(sample.message):
            step = (answer, *messages)
            if change := self._in_window(history, step) or self._in_whole(history, step):
                break
        else:
            raise self._refusal([*history.messages, sample.message, *messages], history.tools)
        history = history._replace(steps=(*history.steps, step))
        if kept := self._kept(change, sample):
            (written, stop, rest), last = kept, history.segments[-1]
            ids = last.ids + sample.ids + ([] if sample.stop else [self._codec.added[stop]])
            return history.spliced(1, [Segment(last.text + written, ids), *self._segments(rest, stop)]), True

        same = _shared_length(change.old, change.new)
        count, text = _last_segments(history.segments, len(change.old) - same)
        text = text[: len(text) - len(change.old) + same] + change.new[same:]
        before = history.segments[-count - 1].text if count < len(history.segments) else ""
        after = max(filter(before.endswith, self.reader.stops), key=len, default="")
        return history.spliced(count, self._segments(text, after)), False

    def _in_window(self, history: History, step: Step) -> _Change | None:
        """The window's first answer is a mark, so that all after it can be held to the real prompt."""
        roles = {message["role"] for message in step[1:]}
        latest = reversed(range(len(history.steps)))
        first = next((at for at in latest if roles <= {message["role"] for message in history.steps[at][1:]}), None)
        if first is None or not self._rewrites_only_nearby:
            return None
        answer, *recent = itertools.chain.from_iterable(history.steps[first:])
        messages = [*_first_question(history.opening), _marked(answer), *recent]
        tools = _called([*messages, *step]) if history.tools and roles == {"tool"} else history.tools
        old, new = (
            self._codec.render(own, tools, is_plain=history.is_plain) or "" for own in (messages, [*messages, *step])
        )
        end = self._stop.search(old, old.rfind(_MARK)) if _MARK in old else None
        if end is None or not new.startswith(old[: end.end()]):
            return None
        _, real = _last_segments(history.segments, len(old) - end.end())
        return _Change(messages, tools, old, new) if real.endswith(old[end.end() :]) else None

    def _in_whole(self, history: History, step: Step) -> _Change | None:
        messages = history.messages
        if (new := self._codec.render([*messages, *step], history.tools)) is None:
            return None
        self._require_shown([*messages, step[0]], step[1:], history.tools)
        return _Change(messages, history.tools, "".join(segment.text for segment in history.segments), new)

    def _kept(self, change: _Change, sample: Sample) -> tuple[str, str, str] | None:
        """The answer as the next prompt has it, its stop token and what follows, unless the template rewrites it.

        It does not merely by spacing or ordering a sample in its own way.
        """
        start = len(change.old)
        stop = self._stop.search(change.new, start) if change.new.startswith(change.old) else None
        if stop is None or sample.stop not in ("", stop[0]):
            return None
        written = change.new[start : stop.end()]
        kept = written, stop[0], change.new[stop.end() :]
        if written == sample.text:
            return kept
        is_complete, tags_in = sample.status == "complete", self.reader.grammar.tags_in
        said = [sample.message.get("reasoning_content", ""), sample.message["content"] * is_complete]
        if not all(_squeezed(text) in _squeezed(unguarded(written)) for text in said):
            return None
        if not is_complete:
            return kept
        as_last = self._codec.render([*change.messages, sample.message], change.tools, prompt=False) or ""

        def is_as_last(text: str) -> bool:
            whole = change.old + text
            return as_last.startswith(whole) or as_last.rstrip() == whole.removesuffix(sample.stop).rstrip()

        is_alike = not is_as_last(sample.text) and tags_in(sample.text) == tags_in(written)
        return kept if is_alike or is_as_last(written) else None

    def _segments(self, text: str, after: str) -> tuple[Segment, ...]:
        ids = self._codec.encode(text, after)
        stops = list(self._stop.finditer(text))
        ends = [0]
        for stop in stops:
            try:
                ends.append(ids.index(self._codec.added[stop[0]], ends[-1]) + 1)
            except ValueError:  # a longer token has taken it in
                return (Segment(text, ids),)
        texts = itertools.pairwise([0, *(stop.end() for stop in stops), len(text)])
        spans = zip(texts, itertools.pairwise([*ends, len(ids)]), strict=True)
        return tuple(Segment(text[a:b], ids[start:end]) for (a, b), (start, end) in spans)

    def _require_shown(self, context: Messages, messages: Messages, tools: Tools) -> None:
        """Many templates pass over a role that they do not know."""
        marks = {at: f"{_MARK}{at}x" for at, message in enumerate(messages) if message["role"] != "assistant"}
        marked = [
            {key: value for key, value in message.items() if key != RESULT} | {"content": marks[at]}
            if at in marks
            else message
            for at, message in enumerate(messages)
        ]
        text = self._codec.render([*context, *marked], tools)
        for at, mark in marks.items():
            if text is not None and mark not in text:
                raise TemplateError(
                    f"The template leaves out this {messages[at]['role']} message, so the model would not see it. "
                    "Give it another role, or use another template.",
                    reason="message dropped",
                    index=len(context) + at,
                )

    def _refusal(self, messages: Messages, tools: Tools) -> TemplateError:
        """In the words that training would have for it."""
        try:
            render(self._codec.chat, conversation([*messages, {"role": "assistant", "content": _MARK}], tools))
        except TemplateError as error:
            return error
        return TemplateError(
            "The template builds no prompt from these messages. End them with a user's or a tool's.", reason=REFUSED
        )

    @functools.cached_property
    def _stop(self) -> re.Pattern[str]:
        return StringFinder(self.reader.stops).pattern

    @functools.cached_property
    def _rewrites_only_nearby(self) -> bool:
        """Not so if the template keeps, say, only the last five results: a window would not show the sixth go."""
        for role in "user", "tool":
            messages = [{"role": "user", "content": "Kv"}, *_probed_steps(role)]
            tools = _called(messages) if role == "tool" else None
            old, new = (self._codec.render(own, tools) or "" for own in (messages[:-2], messages))
            if _shared_length(old, new) < old.rfind(f"{_MARK}{_PROBED_STEPS - 2}x"):
                return False
        return True


def _probed_steps(role: str) -> Iterator[dict[str, Any]]:
    for number in range(_PROBED_STEPS):
        answer: dict[str, Any] = {"role": "assistant", "content": f"{_MARK}{number}x", "reasoning_content": "Kv"}
        reply = {"role": role, "content": f"Kv{number}"}
        if role == "tool":
            function = {"name": "kv", "arguments": {"kv": answer["content"]}}
            answer |= {
                "content": "",
                "tool_calls": [{"id": f"call{number:05}", "type": "function", "function": function}],
            }
            reply |= {"name": "kv", "tool_call_id": f"call{number:05}"}
        yield from (answer, reply)


def _first_question(opening: Step) -> Step:
    return opening[: next((at + 1 for at, message in enumerate(opening) if message["role"] != "system"), None)]


def _marked(answer: dict[str, Any]) -> dict[str, Any]:
    """It has reasoning, so that it shows whether the template drops that of the answers which the window leaves out."""
    marked: dict[str, Any] = {"role": "assistant", "content": _MARK, "reasoning_content": "Kv"}
    if "tool_calls" not in answer:
        return marked
    calls = [call | {"function": call["function"] | {"arguments": {"kv": _MARK}}} for call in answer["tool_calls"]]
    return marked | {"content": "", "tool_calls": calls}


def _called(messages: Messages) -> Tools:
    """Stand-ins for the tools that are called. To write the real ones would take most of a step's time."""
    names = {call["function"]["name"]: None for message in messages for call in message.get("tool_calls", ())}
    parameters = {"type": "object", "properties": {}, "required": []}
    functions = ({"name": name, "description": "Kv", "parameters": parameters} for name in names or ["kv"])
    return [{"type": "function", "function": function} for function in functions]


def _stand_in(answer: dict[str, Any]) -> dict[str, Any]:
    """For a sample that the template refuses to write, such as an empty one."""
    calls = {"content": "", "tool_calls": answer["tool_calls"]} if "tool_calls" in answer else {}
    return {"role": "assistant", "content": "..."} | calls


def _last_segments(segments: Sequence[Segment], length: int) -> tuple[int, str]:
    """How many of the last segments, one at least, have this many characters, and their text."""
    texts = []
    for segment in reversed(segments):
        texts.append(segment.text)
        if (length := length - len(segment.text)) <= 0:
            break
    return len(texts), "".join(reversed(texts))


def _shared_length(text: str, other: str) -> int:
    return bisect.bisect_left(range(len(text)), True, key=lambda last: not other.startswith(text[: last + 1]))


def _squeezed(text: str) -> str:
    return "".join(text.split())
