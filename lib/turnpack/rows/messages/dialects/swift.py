"""ms-swift's rows: calls that are messages of their own, and exchanges that hold two messages."""

from collections.abc import Mapping
from typing import Any

from turnpack.errors import DataError
from turnpack.rows.messages.weights import text_part


def exchange(turn: Mapping[Any, Any]) -> list[dict[str, Any]]:
    """The messages of `{"human": ..., "assistant": ...}`, and none for any other object."""
    if len(turn) != 2 or "human" not in turn or "assistant" not in turn:
        return []
    return [{"role": "user", "content": turn["human"]}, {"role": "assistant", "content": turn["assistant"]}]


def append(messages: list[dict[str, Any]], message: dict[str, Any]) -> None:
    """Adds a message. One with the role `tool_call` joins the answer before it, as the model says them in one turn."""
    if message["role"] != "tool_call":
        messages.append(message)
    elif messages and messages[-1]["role"] == "assistant":
        messages[-1] = _joined(messages[-1], message)
    else:
        messages.append(message | {"role": "assistant"})


def _joined(answer: dict[str, Any], call: dict[str, Any]) -> dict[str, Any]:
    """The first call's weight holds for those that follow it. Text with another weight keeps that as a part."""
    before = answer.get("weight", 1.0)
    weight = call.get("weight", before if "tool_calls" in answer else 1.0)
    content = answer["content"]
    if weight != before:
        if not weight or "tool_calls" in answer or "reasoning_content" in answer:
            raise DataError(
                "A `tool_call` has another weight than the answer or call before it, and they make one turn. "
                "Give them the same `loss` and `loss_scale`.",
                reason="bad weight",
            )
        parts = [text_part(content)] if isinstance(content, str) else content
        content = content and [
            text_part(part["text"], part.get("weight", 1.0) * before / weight) if "text" in part else part
            for part in parts
        ]
    said = {"role": "assistant", "content": content}
    if thoughts := [message["reasoning_content"] for message in (answer, call) if "reasoning_content" in message]:
        said["reasoning_content"] = "\n".join(thoughts)
    said["tool_calls"] = answer.get("tool_calls", [])
    said["tool_calls"] += call.get("tool_calls", [])
    if weight != 1:
        said["weight"] = weight
    return said | {key: value for key, value in (call | answer).items() if key not in said and key != "weight"}
