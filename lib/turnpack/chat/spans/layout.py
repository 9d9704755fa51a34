"""The quick way to find spans. Conversations of one shape differ only in their runs of plain text.

The spans are found once for each shape, on a stand-in. They hold for a conversation if its rendering is the
stand-in's with its own runs put in. That is checked each time, so the result never rests on an assumption.
"""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from turnpack.chat.spans.lexer import Lexer
from turnpack.chat.spans.marks import Trace
from turnpack.chat.spans.rule import Span
from turnpack.chat.values import Messages, Turn

Edges: TypeAlias = tuple[str, ...]
Shape: TypeAlias = tuple[str | tuple[str, Edges | None, Edges], ...]
"""For each message, its role and the edges of its reasoning and text; just its role if it is one bare run."""

_MOST_RUNS = 512


def dissect(messages: Messages, lexer: Lexer, bare: bool) -> tuple[Shape, list[str]] | None:
    """A conversation's shape and runs, if it is only text. `bare` says that nothing searched is in it."""
    shape: list[Any] = []
    runs: list[str] = []
    for message in messages:
        content = message["content"]
        if type(content) is not str or "tool_calls" in message:
            return None
        if bare and content and content.strip() is content and "reasoning_content" not in message:
            shape.append(message["role"])
            runs.append(content)
            continue
        thought = lexer.frame(message["reasoning_content"]) if "reasoning_content" in message else None
        said = lexer.frame(content)
        shape.append((message["role"], thought and tuple(thought[::2]), tuple(said[::2])))
        runs += (thought or [])[1::2] + said[1::2]
    return (tuple(shape), runs) if len(runs) <= _MOST_RUNS else None


def stand_in(shape: Shape) -> list[dict[str, Any]]:
    messages = []
    for item in shape:
        role, thought, said = (item, None, ("", "")) if isinstance(item, str) else item
        reasoning = {} if thought is None else {"reasoning_content": "Kv".join(thought)}
        messages.append({"role": role, "content": "Kv".join(said), **reasoning})
    return messages


@dataclass(frozen=True)
class ShapeLayout:
    """A rendering with holes for its runs. A position is the number of a piece and an offset into it.

    Attributes:
        pieces: The template's text at even places, and the holes between.
        order: The run for each hole, unless that is all of them in order.
    """

    pieces: Sequence[str]
    order: Sequence[int] | None
    turns: Sequence[tuple[int, int, int, int, tuple[Any, ...]]]
    unmet: Sequence[tuple[int, int, int, str]]

    @classmethod
    def of(cls, trace: Trace, runs: int, turns: Sequence[Turn], spans: Sequence[Span]) -> "ShapeLayout":
        order = sorted(trace.places, key=trace.places.__getitem__)
        edges = [0, *(edge for run in order for edge in trace.places[run]), len(trace.text)]

        def position(at: int) -> tuple[int, int]:
            piece = (bisect.bisect_right(edges, at, hi=len(edges) - 1) - 1) // 2 * 2
            return piece, at - edges[piece]

        return cls(
            [trace.text[start:stop] for start, stop in itertools.pairwise(edges)],
            None if order == list(range(runs)) else order,
            [(*position(turn.start), *position(turn.stop), turn[2:]) for turn in turns],
            [(number, *position(span.unmet[0]), span.unmet[1]) for number, span in enumerate(spans) if span.unmet],
        )

    def fit(self, runs: Sequence[str], text: str) -> list[Turn] | None:
        """The turns of `text`, if it is this layout with `runs` in its holes."""
        pieces = list(self.pieces)
        pieces[1::2] = runs if self.order is None else [runs[run] for run in self.order]
        if "".join(pieces) != text:
            return None
        at = [0, *itertools.accumulate(map(len, pieces))]
        turns = [tuple.__new__(Turn, (at[a] + i, at[b] + j, *rest)) for a, i, b, j, rest in self.turns]
        for number, piece, offset, prompt in self.unmet:  # a run can itself begin with what a prompt pre-fills
            if text.startswith(prompt, at[piece] + offset):
                turns[number] = turns[number]._replace(start=at[piece] + offset + len(prompt))
        return turns
