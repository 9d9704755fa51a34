"""Puts what a processor writes for each placeholder into a rendering."""

import bisect
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from turnpack.chat.values import Rendered
from turnpack.errors import TemplateError
from turnpack.values import MediaKind


class Replacement(NamedTuple):
    """The processor writes `new` in place of `old`, which is a placeholder and may include the tokens around it."""

    old: str
    new: str


def find_placeholders(text: str, tokens: Mapping[MediaKind, str], kinds: Sequence[MediaKind]) -> list[int]:
    """Where the placeholder of each of a row's media starts. The n-th of a kind is for the n-th of that kind."""
    places = {kind: [found.start() for found in re.finditer(re.escape(token), text)] for kind, token in tokens.items()}
    for kind, found in places.items():
        if len(found) != kinds.count(kind):
            raise TemplateError(
                f"The template writes {len(found)} placeholder(s) for {kinds.count(kind)} {kind}(s). Keep {kind}s to "
                "the roles for which it writes them, or use the processor's own template.",
                reason=f"{kind} dropped",
            )
    remaining = {kind: iter(found) for kind, found in places.items()}
    return [next(remaining[kind]) for kind in kinds]


def replaced_text(text: str, starts: Sequence[int], replacements: Sequence[Replacement]) -> str:
    stops = [start + len(old) for start, (old, _) in zip(starts, replacements, strict=True)]
    kept = [text[after:before] for after, before in zip([0, *stops], [*starts, None], strict=True)]
    return "".join(itertools.chain(*zip(kept, [*(new for _, new in replacements), ""], strict=True)))


def replaced(
    rendered: Rendered, starts: Sequence[int], replacements: Sequence[Replacement]
) -> tuple[Rendered, list[int]]:
    """The rendering with each replacement made at its start, and where the new texts start in it."""
    stops = [start + len(old) for start, (old, _) in zip(starts, replacements, strict=True)]
    growth = [0, *itertools.accumulate(len(new) - len(old) for old, new in replacements)]

    def moved(at: int) -> int:
        return at + growth[bisect.bisect_right(stops, at)]

    return rendered._replace(
        text=replaced_text(rendered.text, starts, replacements),
        turns=[turn._replace(start=moved(turn.start), stop=moved(turn.stop)) for turn in rendered.turns],
        parts=[part._replace(start=moved(part.start), stop=moved(part.stop)) for part in rendered.parts],
        literals=[(moved(start), moved(stop)) for start, stop in rendered.literals],
    ), list(map(moved, starts))
