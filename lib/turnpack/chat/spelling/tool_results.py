"""A tool's result that was an object or a list goes as one to the templates that can write it, and else as JSON."""

import json
from collections.abc import Callable
from typing import Any

from turnpack.chat.spelling.style import Features, probe
from turnpack.chat.values import Messages
from turnpack.rows.messages.keys import RESULT

_OBJECT = {"Kvk": "Kvv"}
_SAMPLES: dict[type, Any] = {dict: _OBJECT, list: [_OBJECT, "Kvw"]}


def takes_objects(kind: type, render: Callable[[Messages], str | None]) -> bool:
    """Whether the template writes a result of this kind whole, in its own way and not as Python prints it."""
    sample = _SAMPLES[kind]
    messages = probe(Features(calls=True, results=True))
    as_text, as_object = (
        render([message | fields if message["role"] == "tool" else message for message in messages])
        for fields in ({"content": json.dumps(sample)}, {RESULT: sample})
    )
    if as_object is None or as_object == as_text:
        return False
    if kind is list:  # many take a list for parts, and join them
        return json.dumps(sample, separators=(",", ":")) in "".join(as_object.split())
    return "Kvk" in as_object and "Kvv" in as_object and repr(sample) not in as_object


def with_objects(messages: Messages, taken: Callable[[type], bool]) -> Messages:
    """Keeps the values of the results whose kind is `taken`. The others are left with their `content`."""

    def is_kept(message: dict[str, Any]) -> bool:
        kind = type(message[RESULT])
        return message["role"] == "tool" and bool(message["content"]) and kind in _SAMPLES and taken(kind)

    return [
        message if RESULT not in message or is_kept(message) else {k: v for k, v in message.items() if k != RESULT}
        for message in messages
    ]
