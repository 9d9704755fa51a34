"""Hermes' rows, which hold tools, calls and results as tagged text that a template would tag again."""

import re
from collections.abc import Mapping
from typing import Any

from turnpack.rows.coerce import word

_OPEN, _CLOSE = "<tool_response>", "</tool_response>"
_BETWEEN_RESULTS = re.compile(rf"{_CLOSE}\s*{_OPEN}")
_BETWEEN_CALLS = re.compile(r"</tool_call>\s*<tool_call>")


def lists_tools(first: Mapping[str, Any], tools: list[dict[str, Any]]) -> bool:
    """Whether the first message is a system prompt that has all these tools written out."""
    text = word(first["content"])
    if first["role"] != "system" or "<tools>" not in text:
        return False
    return all(isinstance(f := tool.get("function"), dict) and str(f.get("name")) in text for tool in tools)


def holds_call(message: Mapping[str, Any]) -> bool:
    content = message["content"]
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    return message["role"] == "assistant" and any("<tool_call>" in text for text in texts)


def split_calls(given: Any) -> tuple[str | None, list[Any]]:
    """LLaMA-Factory's `function_call`, as its text and its calls. They may be in tags, or follow a `</think>`."""
    if not isinstance(given, str) or given.lstrip()[:1] in ("[", "{"):
        return None, [given]
    said, _, calls = given.rstrip().partition("<tool_call>")
    if calls.endswith("</tool_call>"):
        return said.strip(), _BETWEEN_CALLS.split(calls.removesuffix("</tool_call>"))
    thought, tag, calls = given.partition("</think>")
    return (thought + tag, [calls]) if calls.strip() else (None, [given])


def unwrapped(message: dict[str, Any]) -> list[dict[str, Any]]:
    """A message for each result that this one holds in tags. Several cannot share one call's id and name."""
    if message["role"] != "tool" or (inside := _inside(word(message["content"]))) is None:
        return [message]
    results = [result.strip() for result in _BETWEEN_RESULTS.split(inside)]
    if any(_inside(result) is not None for result in results):  # tags within tags are the result's own text
        return [message]
    if len(results) > 1:
        message = {key: value for key, value in message.items() if key not in ("tool_call_id", "name")}
    return [message | {"content": result} for result in results]


def _inside(text: str) -> str | None:
    text = text.strip()
    return text[len(_OPEN) : -len(_CLOSE)] if text.startswith(_OPEN) and text.endswith(_CLOSE) else None
