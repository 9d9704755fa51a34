"""One message, from any of its spellings to OpenAI's."""

import itertools
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from turnpack.errors import DataError
from turnpack.rows.limits import (
    MAX_MESSAGES,
    MAX_ROW_BYTES,
    checked_text,
    json_value,
    parse_json,
    too_large,
    wrong_type,
)
from turnpack.rows.shapes import as_list, is_blank

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
    "function_call": "function_call",
}
_WEIGHTS = ("weight", "loss", "loss_mask", "trainable", "step_loss_mask")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", "refusal", *_WEIGHTS, *_REASONING}
_IMAGE_PARTS = ("image", "image_url", "input_image")


def normalize_messages(turns: list[Any], roles: Mapping[str, str]) -> tuple[list[dict[str, Any]], bool]:
    """The messages, and whether any has a list of parts. An image part holds what the row gave, or `None`."""
    if not 0 < len(turns) <= MAX_MESSAGES:
        raise DataError(
            f"The row has {len(turns):,} messages. Give it from 1 to the limit of {MAX_MESSAGES:,}.",
            reason="too many messages" if turns else "no messages",
        )
    messages: list[dict[str, Any]] = []
    size, parts, calls = 0, False, False
    for index, turn in enumerate(turns):
        try:
            if type(turn) is dict and len(turn) == 2:  # most messages are a role and a string
                name, text = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
                if type(name) is type(text) is str and (role := roles.get(name)) and role != "function_call":
                    messages.append({"role": role, "content": text if text.isascii() else checked_text(text)})
                    size += len(text)
                    continue
            messages.append(message := _message(turn, roles))
        except DataError as error:
            error.index = index
            raise
        size += _size(message)
        parts |= isinstance(message["content"], list)
        calls |= "tool_calls" in message
        if size > MAX_ROW_BYTES:
            break
    if size > MAX_ROW_BYTES:
        raise too_large()
    if calls:
        _number_calls(messages)
    return messages, parts


def _size(value: object) -> int:
    if isinstance(value, dict):
        return sum(_size(inner) for key, inner in value.items() if key != "image")
    return sum(map(_size, value)) if isinstance(value, list) else len(value) if isinstance(value, str) else 1


def _message(turn: Any, roles: Mapping[str, str]) -> dict[str, Any]:
    turn = parse_json(turn, "The message") if isinstance(turn, str) and turn[:1] == "{" else turn
    if not isinstance(turn, Mapping):
        raise wrong_type("The message", turn, 'an object such as {"role": "user", "content": "Hello"}')
    fields = {_folded(key): value for key, value in turn.items() if value is not None}
    role = _role(_take(fields, "role", "from"), roles, turn)
    has_content = any(_folded(key) in ("content", "value") for key in turn)
    content = _take(fields, "content", "value", "refusal")
    reasoning = _take(fields, *_REASONING)
    calls, old_call = _take(fields, "tool_calls"), _take(fields, "function_call")
    weight = _take(fields, *_WEIGHTS)
    if role == "function_call":
        role, content, old_call = "assistant", "", content
        if is_blank(old_call):
            raise DataError("The function_call message is empty. Put the call in it as JSON.", reason="bad call")

    content, thoughts = _content(content, role)
    calls = [_call(call) for call in _calls(calls)] + [_call(call) | {"id": None} for call in _calls(old_call)]
    if not has_content and not (content or calls or reasoning):
        keys = [str(key) for key in turn][:10]
        raise DataError(f"The message has the keys {keys} and no text. Add `content`.", reason="no content")
    message = {"role": role, "content": content}
    if not is_blank(reasoning) or thoughts:
        given = [] if is_blank(reasoning) else [_string(reasoning, "The reasoning")]
        message["reasoning_content"] = "\n".join(dict.fromkeys(given + thoughts))
    if calls:
        message["tool_calls"] = calls
    if len(message) > 2 and role != "assistant":
        text = f"A {role} message has reasoning or tool calls. Move them to an assistant message."
        raise DataError(text, reason="wrong role")
    if weight is not None:
        message["weight"] = _weight(weight)
    return message | json_value(fields, "The message")


def _folded(key: Any) -> Any:
    return key.lower() if isinstance(key, str) and key.lower() in _KEYS else key


def _take(fields: dict[str, Any], *names: str) -> Any:
    """The first of several spellings of one field that says something. All are used up."""
    found = [fields.pop(name) for name in names if name in fields]
    return next((value for value in found if not (isinstance(value, str) and not value)), found[0] if found else None)


def _role(name: object, roles: Mapping[str, str], turn: Mapping[Any, Any]) -> str:
    if name is None:
        keys = [str(key) for key in turn][:10]
        raise DataError(f"The message has the keys {keys} and no role. Add `role` or `from`.", reason="no role")
    if not isinstance(name, str):
        raise wrong_type("The role", name, "a string")
    if (role := roles.get(name.strip().lower())) is None:
        raise DataError(
            f"The role {name!r:.40} is unknown. Use system, user, assistant or tool, or map it with "
            f"roles={{{name!r:.40}: 'user'}}.",
            reason="unknown role",
        )
    return role


def _string(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise wrong_type(what, value, "a string")
    return checked_text(str.__str__(value))


def _weight(value: object) -> float:
    if not isinstance(value, numbers.Real | np.bool_):
        raise wrong_type("The weight", value, "a number")
    if not 0 <= value < 1e30:  # type: ignore[operator]
        shown = value if isinstance(value, float) or abs(value) < 1e30 else math.inf  # type: ignore[arg-type]
        raise DataError(f"The weight is {shown}. Make it finite and at least 0.", reason="bad weight")
    return float(value)


def _content(content: Any, role: str) -> tuple[str | list[dict[str, Any]], list[str]]:
    """The content, as a string unless it has several parts or an image, and the reasoning among its parts."""
    if content is None or isinstance(content, str):
        return _string(content or "", "The content"), []
    is_list = isinstance(content, list | tuple | np.ndarray)
    items = as_list(content, "The content") if is_list else [content]
    typed = is_list and any(isinstance(item, Mapping) and _is_part(item) for item in items)
    if role == "tool" and not typed:  # a result that is JSON itself
        return json.dumps(json_value(content, "The tool's result"), ensure_ascii=False), []
    if type(content) in (int, float) and abs(content) < 1e300:
        return str(content), []
    if not is_list:
        raise wrong_type("The content", content, "a string or a list of typed parts")
    if len(items) > MAX_MESSAGES:
        raise DataError(f"The content has over {MAX_MESSAGES:,} parts. Join them.", reason="too large")
    parts = [_part(item) for item in items]
    thoughts = [part["text"] for part in parts if part["type"] == "reasoning" and part["text"]]
    parts = [part for part in parts if part["type"] != "reasoning"]
    if len(parts) < 2 and all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts), thoughts
    return parts, thoughts


def _is_part(item: Mapping[Any, Any]) -> bool:
    kind = item.get("type")
    return isinstance(kind, str) and (kind in _IMAGE_PARTS or kind in item or kind.endswith("_text"))


def _part(item: Any) -> dict[str, Any]:
    """Goes by `type` alone, as Arrow gives each part the keys of all the others."""
    if isinstance(item, str):
        return {"type": "text", "text": _string(item, "A part")}
    if not isinstance(item, Mapping):
        raise wrong_type("A part of the content", item, 'an object such as {"type": "text", "text": "Hello"}')
    fields = {key: value for key, value in item.items() if value is not None}
    kind = _string(fields.get("type"), "A part's `type`").lower()
    if kind in ("text", "input_text", "output_text", "refusal"):
        return {"type": "text", "text": _string(_take(fields, "text", "refusal", "value"), "A part's `text`")}
    if kind in ("reasoning", "thinking"):
        return {"type": "reasoning", "text": _string(_take(fields, "text", *_REASONING), "A part's reasoning")}
    if kind in _IMAGE_PARTS:
        picture = _take(fields, "image", "image_url", "url", "path", "base64")
        return {"type": "image", "image": picture, "index": fields.get("index")}
    raise DataError(
        f"The content has a part of type {kind!r:.40}. Only text, reasoning and image parts can be trained on; "
        "remove the part or the row.",
        reason="unsupported part",
    )


def _calls(value: Any) -> list[Any]:
    if is_blank(value):
        return []
    value = parse_json(value, "The tool call") if isinstance(value, str) else value
    return [value] if isinstance(value, Mapping) else as_list(value, "The list of tool calls")


def _call(given: Any) -> dict[str, Any]:
    call = json_value(parse_json(given, "The tool call") if isinstance(given, str) else given, "The tool call")
    if not isinstance(call, dict):
        raise wrong_type("A tool call", call, 'an object such as {"name": "tide", "arguments": {}}')
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise DataError("A tool call names no function. Add `name`.", reason="bad call")
    arguments = function.get("arguments", function.get("parameters"))
    for _ in range(2):  # a string by OpenAI's specification, and at times encoded once too often
        if isinstance(arguments, str) and arguments.strip():
            arguments = json_value(parse_json(arguments, f"`arguments` of {function['name']!r:.40}"), "`arguments`")
    if not is_blank(arguments) and not isinstance(arguments, dict):
        raise wrong_type(f"`arguments` of {function['name']!r:.40}", arguments, "a JSON object")
    plain = {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments if isinstance(arguments, dict) else {}},
    }
    return plain if call.get("id") is None else {"id": call["id"]} | plain


def _number_calls(messages: list[dict[str, Any]]) -> None:
    """The older spellings have no ids. Give them the ids and names by which templates pair up results."""
    counter = itertools.count(1)
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "tool" and waiting:
            call = waiting.pop()
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])
        elif message["role"] != "tool":
            waiting = [call for call in message.get("tool_calls", ()) if call.get("id", "") is None]
            for call in waiting:
                call["id"] = f"call{next(counter):05}"  # nine letters and digits, as some templates demand
            waiting.reverse()


def normalize_tools(tools: Any, what: str) -> list[dict[str, Any]]:
    """Tool definitions as written, with OpenAI's wrapper around those that lack it."""
    items = [parse_json(tool, what) if isinstance(tool, str) else tool for tool in as_list(tools, what)]
    wrapped = []
    for tool in json_value(items, what):
        if not isinstance(tool, dict):
            raise wrong_type(f"An item of {what}", tool, "an object that describes a function")
        bare = "function" not in tool and "name" in tool and "type" not in tool
        wrapped.append({"type": "function", "function": tool} if bare else tool)
    return wrapped
