"""The sides of one row of preference data to the renderings of its group."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from turnpack.chat.values import Rendered
from turnpack.errors import DataError
from turnpack.fields import Preference
from turnpack.rows.pairs import without_prompt_loss

Side = tuple[Mapping[str, Any], Preference]


def groups_of(sides: Sequence[Side]) -> list[list[Side]]:
    """One group, unless the user's steps have made several conversations of each side."""
    if sides[0][1].size == 1:
        return [[side] for side in sides]
    chosen, rejected = ([side for side in sides if side[1].place == place] for place in (0, 1))
    if len(chosen) != len(rejected):
        raise DataError(
            f"The steps made {len(chosen)} conversation(s) of the chosen side and {len(rejected)} of the rejected one. "
            "Give as many of each, or none to drop the pair.",
            reason="uneven pair",
        )
    return [
        list(zip(without_prompt_loss(first, second), (preferred, other), strict=True))
        for (first, preferred), (second, other) in zip(chosen, rejected, strict=True)
    ]


def render_group(group: Sequence[Side], render: Callable[[Mapping[str, Any]], Sequence[Rendered]]) -> list[Rendered]:
    """A side whose history the template rewrites gives several renderings, and the group then has more members."""
    members = [(rendered, side.preferred) for conversation, side in group for rendered in render(conversation)]
    renderings = [
        rendered._replace(attached=rendered.attached._replace(preference=Preference(preferred, place, len(members))))
        for place, (rendered, preferred) in enumerate(members)
    ]
    if len(group) == 2 and all("messages" not in side and "completion" in side for side, _ in group):
        renderings[0] = renderings[0]._replace(starts_with_next=True)
    return renderings
