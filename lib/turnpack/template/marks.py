"""Finds where a message's text lands in a rendering, by changing it slightly and rendering again.

`Marked` writes marks around each text. They are letters and digits, which pass through JSON and Python quoting
unchanged, and they stand inside all that a template trims or looks for. They are trusted only if taking them out gives
the unmarked rendering.

`escape` finds the text that spells a special token, which must stay text. It changes the first character of each such
spelling, so that the two renderings differ at just those places.
"""

import bisect
import collections
import functools
import itertools
import re
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from turnpack.blocks import Messages
from turnpack.formats.record import RESULT
from turnpack.media.sources import is_media_part

_TAG_SHAPE = r"<[^\s<>]{1,40}>|\[/?[A-Z_]{3,30}\]"

Kind: TypeAlias = Literal["text", "reasoning", "call"]

Unmet: TypeAlias = tuple[int, str] | None
"""If the text departs from the prompt, where that prompt would begin, and the prompt."""

_MOST_IN_EXCERPT = 1024


class StringFinder:
    """Finds any of some strings, the longest first, and is quick on text that has none."""

    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = sorted(set(strings) - {""}, key=lambda string: (string[:2], -len(string), string))
        by_initial = itertools.groupby(self.strings, lambda string: string[0])
        self._by_initial = {initial: _any_of(group) for initial, group in by_initial}

    @functools.cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(f"({_any_of(self.strings) or '(?!)'})")

    def found_in(self, text: str) -> bool:
        """`re` is several times as fast where all matches begin with one character, and `in` is faster still."""
        initials = filter(text.__contains__, self._by_initial)
        return any(map(re.search, map(self._by_initial.__getitem__, initials), itertools.repeat(text)))


def _any_of(ordered: Iterable[str]) -> str:
    groups = [
        f"{re.escape(head)}(?:{'|'.join(re.escape(string[2:]) for string in group)})"
        for head, group in itertools.groupby(ordered, lambda string: string[:2])
    ]
    return "|".join(reversed(groups))


class Lexer:
    """Splits text into the pieces that matter to one template and tokenizer.

    A *tag* is an added token that the template writes, or anything shaped like one. A *piece* is a tag, a
    word or another character that is not white space. Texts are compared piece by piece, since `<|user|>`
    and `<|assistant|>` share nothing, though they begin alike.
    """

    def __init__(self, tags: Collection[str], searched: Collection[str]) -> None:
        tag = f"{StringFinder(tags).pattern.pattern}|{_TAG_SHAPE}"
        self.tag = re.compile(tag)
        self._piece = re.compile(rf"{tag}|\w+|\S")
        self.searched = StringFinder(searched)

    def pieces(self, text: str, start: int = 0, stop: int | None = None) -> Iterator[re.Match[str]]:
        return self._piece.finditer(text, start, len(text) if stop is None else stop)

    def shared(self, text: str, other: str) -> int:
        """The end in `text` of the pieces with which both begin."""
        end = 0
        for ours, theirs in zip(self.pieces(text), self.pieces(other), strict=False):
            if ours[0] != theirs[0]:
                break
            end = ours.end()
        return end

    def frame(self, text: str) -> list[str]:
        """`[edge, run, edge, ..., run, edge]`: runs of plain text, between what a template may act on.

        That is white space at either end, and the strings that it looks for with the white space beside them.
        """
        parts = [""]
        for position, chunk in enumerate(self.searched.pattern.split(text) if self.searched.found_in(text) else [text]):
            if position % 2 or not (run := chunk.strip()):
                parts[-1] += chunk
            else:
                lead = len(chunk) - len(chunk.lstrip())
                parts[-1] += chunk[:lead]
                parts += run, chunk[lead + len(run) :]
        return parts


class MarkedRun(NamedTuple):
    """A marked run of text, with what stands before and after it in its own string.

    Attributes:
        inline: It is in an answer's content, and is taken for reasoning because a tag follows it.
        tagged: It begins with a tag.
        part: The number of its part, if the content has parts.
    """

    message: int
    kind: Kind
    lead: str
    tail: str
    inline: bool = False
    tagged: bool = False
    part: int = 0


@dataclass(frozen=True)
class Trace:
    """A marked rendering without its marks.

    Attributes:
        places: The start and stop of each run that it shows, where it first does.
        whole: The runs that it shows from end to end.
        repeated: Those that it shows more than once.
        marked: The rendering with its marks.
    """

    text: str
    places: dict[int, tuple[int, int]]
    whole: set[int]
    repeated: set[int]
    marked: str

    def after(self, run: int | None) -> str | None:
        """What follows a run, or the start of the text, up to the next run."""
        if run is not None and run not in self.places:
            return None
        at = 0 if run is None else self.places[run][1]
        later = (start for other, (start, _) in self.places.items() if start >= at and other != run)
        return self.text[at : min(later, default=len(self.text))]


class Span(NamedTuple):
    """Characters `start:stop` are the model's. A message has two if a template puts tool results inside it."""

    start: int
    stop: int
    message: int
    stopped: bool
    unmet: Unmet = None


class Marked:
    """A conversation with marks around every run of its text, but for the messages in `bare`."""

    def __init__(self, messages: Messages, lexer: Lexer, rendering: str, bare: Container[int] = ()) -> None:
        self._lexer = lexer
        self.prefix = next(prefix for n in itertools.count() if (prefix := f"Jx{n}q") not in rendering)
        self._pattern = re.compile(rf"{self.prefix}(\d+)([az])")
        self.runs: list[MarkedRun] = []
        self.messages = [m if index in bare else self._message(index, m) for index, m in enumerate(messages)]

    def filled(self, index: int) -> dict[str, Any]:
        """A message that has no text, given some."""
        kept = {key: value for key, value in self.messages[index].items() if key != RESULT}
        return kept | {"content": self._wrap(len(self.runs), "w")}

    def shortened(self, index: int) -> dict[str, Any]:
        """A message with only the beginning of each long run."""
        message = self.messages[index]
        if not isinstance(content := message["content"], str) or len(content) <= _MOST_IN_EXCERPT:
            return message
        run = re.compile(rf"({self.prefix}\d+a)(.*?)(?={self.prefix})", re.DOTALL)
        return message | {"content": run.sub(lambda found: found[1] + found[2][:_MOST_IN_EXCERPT], content)}

    def read(self, rendering: str) -> Trace:
        parts = self._pattern.split(rendering)
        texts = parts[::3]
        opens: dict[int, int] = {}
        closes: dict[int, int] = {}
        for at, number, side in zip(itertools.accumulate(map(len, texts)), parts[1::3], parts[2::3], strict=False):
            (opens if side == "a" else closes).setdefault(int(number), at)
        places = {
            run: (opens.get(run, closes.get(run, 0)), closes.get(run, opens.get(run, 0))) for run in opens | closes
        }
        repeated = set()
        if len(texts) > len(opens) + len(closes) + 1:
            repeated = {int(number) for number, count in collections.Counter(parts[1::3]).items() if count > 2}
        return Trace("".join(texts), places, opens.keys() & closes.keys(), repeated, rendering)

    def _message(self, index: int, message: dict[str, Any]) -> dict[str, Any]:
        marked = dict(message)
        if "reasoning_content" in message:
            marked["reasoning_content"] = self._text(message["reasoning_content"], index, "reasoning")
        content, is_answer = message["content"], message["role"] == "assistant"
        if RESULT in message:
            marked[RESULT] = self._value(message[RESULT], index, "text")
        elif isinstance(content, str):
            marked["content"] = self._text(content, index, "text", is_answer)
        else:
            marked["content"] = [
                part | {"text": self._text(part["text"], index, "text", is_answer, number)} if "text" in part else part
                for number, part in enumerate(content)
            ]
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        return marked

    def _call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        """Marks the strings among the arguments. Templates look tools up by name, so that is a last resort."""
        function, before = call["function"], len(self.runs)
        marked = function | {"arguments": self._value(function["arguments"], index, "call")}
        if len(self.runs) == before:
            marked["name"] = self._text(function["name"], index, "call")
        return call | {"function": marked}

    def _value(self, value: Any, index: int, kind: Kind) -> Any:
        return map_strings(value, lambda text: self._text(text, index, kind))

    def _text(self, text: str, index: int, kind: Kind, is_answer: bool = False, part: int = 0) -> str:
        """In an answer's content, text that is followed by something the template looks for may be reasoning."""
        pieces = self._lexer.frame(text)
        for position in range(1, len(pieces), 2):
            lead, run, tail = pieces[position - 1 : position + 2]
            inline = is_answer and bool(tail.strip())
            tagged = inline and self._lexer.tag.match(run) is not None
            pieces[position] = self._wrap(len(self.runs), run)
            self.runs.append(
                MarkedRun(index, "reasoning" if inline else kind, lead.strip(), tail, inline, tagged, part)
            )
        return "".join(pieces)

    def _wrap(self, number: int, text: str) -> str:
        return f"{self.prefix}{number}a{text}{self.prefix}{number}z"


_Group: TypeAlias = tuple[str, ...]  # a kind of place, and a token
_DIVIDED = "across parts"


def strings(value: Any) -> list[str]:
    """Every string of a message or a tool, keys included, but for the sources of media."""
    found, waiting = [], [value]
    for one in waiting:
        if isinstance(one, str):
            found.append(one)
        elif isinstance(one, dict):
            if not is_media_part(one):
                found += map(str, one)
                waiting += one.values()
        elif isinstance(one, list):
            waiting += one
    return found


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with its strings changed, but not its keys."""
    if isinstance(value, dict):
        return {key: map_strings(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [map_strings(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


class Escaped(NamedTuple):
    """A conversation and its rendering with those characters changed, and the places of the spellings."""

    messages: Messages
    data: dict[str, Any]
    text: str
    places: Sequence[tuple[int, int]] = ()


def escape(given: Escaped, specials: StringFinder, render: Callable[[Messages, dict[str, Any]], str | None]) -> Escaped:
    """`given.data` holds the variables that are the row's own text: its tools and its documents.

    A template may act on such text, as when it splits an answer at the end of its reasoning and writes that
    tag itself. That text is left alone: what comes of it is the template's.
    """

    messages, data, text, _ = given
    groups = {
        (*kind, token)
        for kind, value in [*(((name,), value) for name, value in data.items()), *((_kind(m), m) for m in messages)]
        for string in strings(value)
        for token in specials.pattern.findall(string)
    }
    groups |= {(_DIVIDED, token) for message in messages for _, _, token in divided(message, specials)}

    def attempt(groups: Container[_Group]) -> Escaped | None:
        changed = [_changed_message(message, groups, specials) for message in messages]
        changed_data = {name: _changed(value, (name,), groups, specials) for name, value in data.items()}
        rendering = render(changed, changed_data)
        if rendering is None or len(rendering) != len(text):
            return None
        places = [found.span() for found in specials.pattern.finditer(text) if rendering[found.start()] != found[0][0]]
        between = itertools.pairwise([-1, *(start for start, _ in places), len(text)])
        alike = all(rendering[after + 1 : before] == text[after + 1 : before] for after, before in between)
        return Escaped(changed, changed_data, rendering, places) if alike else None

    return attempt(groups) or attempt({group for group in groups if attempt({group})}) or given


def divided(message: dict[str, Any], specials: StringFinder) -> Iterator[tuple[int, int, str]]:
    """The spellings that run from one text part into the next: the part and offset at which each begins, and itself."""
    if isinstance(message["content"], str):
        return
    texts = [part.get("text", "\0") for part in message["content"]]
    edges = [0, *itertools.accumulate(len(text.strip()) for text in texts)]  # as a template may trim each
    for found in specials.pattern.finditer("".join(map(str.strip, texts))):
        part = bisect.bisect(edges, found.start()) - 1
        if found.end() > edges[part + 1]:
            yield part, len(texts[part].rstrip()) - (edges[part + 1] - found.start()), found[0]


def _changed_message(message: dict[str, Any], groups: Container[_Group], specials: StringFinder) -> dict[str, Any]:
    changed = _changed(message, _kind(message), groups, specials)
    for number, at, token in divided(message, specials):
        if (_DIVIDED, token) in groups:
            part = changed["content"][number]
            part["text"] = part["text"][:at] + _spoilt(part["text"][at:])
    return changed


def _kind(message: dict[str, Any]) -> _Group:
    return message["role"], *sorted(message.keys() & {"reasoning_content", "tool_calls"})


def _changed(value: Any, kind: _Group, groups: Container[_Group], specials: StringFinder) -> Any:
    if isinstance(value, str):
        return specials.pattern.sub(lambda m: _spoilt(m[0]) if (*kind, m[0]) in groups else m[0], value)
    if isinstance(value, dict) and not is_media_part(value):
        return {_changed(k, kind, groups, specials): _changed(v, kind, groups, specials) for k, v in value.items()}
    return [_changed(inner, kind, groups, specials) for inner in value] if isinstance(value, list) else value


def _spoilt(token: str) -> str:
    """Sorts beside `<`, which most special tokens begin with, in case a template sorts the text."""
    return ("=" if token[0] != "=" else ";") + token[1:]
