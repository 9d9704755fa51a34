"""Some templates tell by ids and names which call a result answers. A row that lacks them is given them."""

import collections
import itertools
import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeAlias

from turnpack.chat.values import Messages

Place: TypeAlias = tuple[int, int]
"""A call's message, and its number among that message's calls."""

_OWN_ID = re.compile(r"call\d{5}")  # nine letters and digits, as some templates demand


def pair(messages: Messages) -> dict[int, Place | None]:
    """For each result its call, if it has one: by id, else by name, else by order.

    Results come in the order of their calls. Only an id can lead back to a call of an earlier turn.
    """
    pairs: dict[int, Place | None] = {}
    waiting: list[tuple[Place, dict[str, Any]]] = []
    earlier: dict[str, Place] = {}
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            if not (message["role"] == "assistant" == messages[index - 1]["role"]):
                earlier |= {_id(call, "id"): place for place, call in waiting if _id(call, "id")}
                waiting = []
            waiting += [((index, number), call) for number, call in enumerate(message.get("tool_calls", ()))]
            continue
        own = _id(message, "tool_call_id")
        fitting = (at for at, (_, call) in enumerate(waiting) if _fits(own, call, earlier))
        if (first := next(fitting, None)) is None:
            pairs[index] = earlier.pop(own, None)
            continue
        name = str(message.get("name") or "").removeprefix("functions.")
        named = (at for at in itertools.chain([first], fitting) if name in ("", waiting[at][1]["function"]["name"]))
        pairs[index] = waiting.pop(next(named, first))[0]
    return pairs


def _fits(result_id: str, call: Mapping[str, Any], earlier: Container[str]) -> bool:
    call_id = _id(call, "id")
    return result_id in ("", call_id) or not (call_id or result_id in earlier)


def write_paired(messages: Messages, render: Callable[[Messages], str | None]) -> tuple[Messages, str | None]:
    """The messages as the template needs them, and their text, which is `None` if it refuses them all the same.

    A row's own ids stay unless the template refuses them, and ours are shown only if it refuses the row without.
    """
    text, pairs = render(messages), pair(messages)
    ids = collections.Counter(_id(call, "id") for message in messages for call in message.get("tool_calls", ()))
    unique = {name for name, count in ids.items() if count == 1} - {""}
    is_clear = all(
        place and _id(messages[index], "tool_call_id") == _id(_call(messages, place), "id") in unique
        for index, place in pairs.items()
    )
    if None in pairs.values() or (text is not None and is_clear):
        return messages, text
    for kept in (unique, set()) if text is None and unique else (unique,):
        numbered = _numbered(messages, pairs, kept)
        other = render(numbered)
        if other is not None and (text is None or _OWN_ID.findall(other) == _OWN_ID.findall(text)):
            return numbered, other
    return messages, text


def _numbered(messages: Messages, pairs: Mapping[int, Place | None], kept: set[str]) -> Messages:
    """With a new id for each call whose own is not among those `kept`, and its call's id and name on each result."""
    fresh = (name for number in itertools.count(1) if (name := f"call{number:05}") not in kept)
    numbered = list(messages)
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [c if _id(c, "id") in kept else c | {"id": next(fresh)} for c in message["tool_calls"]]
            numbered[index] = message | {"tool_calls": calls}
        elif place := pairs.get(index):
            call = _call(numbered, place)
            name = message.get("name") or call["function"]["name"]
            numbered[index] = message | {"tool_call_id": call["id"], "name": name}
    return numbered


def _call(messages: Sequence[Mapping[str, Any]], place: Place) -> dict[str, Any]:
    return messages[place[0]]["tool_calls"][place[1]]


def _id(fields: Mapping[str, Any], key: str) -> str:
    return str(fields.get(key, ""))
