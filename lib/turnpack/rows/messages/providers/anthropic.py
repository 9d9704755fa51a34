"""Anthropic's Messages API. Its text and thinking blocks need no respelling."""

from typing import Any

from turnpack.notes import Note
from turnpack.rows.coerce import as_fields, is_list, word
from turnpack.rows.messages.keys import note_unused
from turnpack.rows.messages.providers.common import (
    CUT_SHORT,
    embedded,
    failed_call,
    function_tool,
    hidden_reasoning,
    quoted_parts,
    unsupported,
)


def part(fields: dict[Any, Any], notes: list[Note]) -> dict[Any, Any] | None:
    match word(fields.get("type")):
        case "tool_use":
            return {"input": {}} | fields | {"type": "tool_call"}
        case "tool_result":
            return _result(fields, notes)
        case "redacted_thinking":
            notes.append(hidden_reasoning("redacted_thinking"))
            return {}
        case "image" if "source" in fields and "image" not in fields:
            image = _image(as_fields(fields.pop("source"), "An image's `source`"), notes)
            return fields | {"image": image}
    return None


def tools(tool: dict[str, Any], notes: list[Note]) -> list[dict[str, Any]] | None:
    """Also reads the Model Context Protocol's tools, which differ only in spelling the key `inputSchema`."""
    wrapped = isinstance(tool.get("function"), dict)
    fields = dict(tool["function"] if wrapped else tool)
    key = next((key for key in ("input_schema", "inputSchema") if fields.get(key) is not None), None)
    if key is None or fields.get("parameters") is not None:
        return None
    schema = fields.pop(key)
    fields |= {key: value for key, value in tool.items() if key != "function"} if wrapped else {}
    fields.pop("type", None)
    return [function_tool(fields, schema, notes)]


def reply(response: dict[Any, Any], notes: list[Note]) -> list[Any] | None:
    if word(response.get("role")) != "assistant" or not is_list(content := quoted_parts(response.get("content"))):
        return None
    if word(response.get("stop_reason")) in ("max_tokens", "model_context_window_exceeded"):
        notes.append(CUT_SHORT)
    del response["content"]
    return [{"role": response.pop("role"), "content": content}]


def _result(fields: dict[Any, Any], notes: list[Note]) -> dict[Any, Any]:
    if fields.pop("is_error", None) is True:
        notes.append(failed_call("is_error"))
    if "tool_use_id" in fields:
        fields["tool_call_id"] = fields.pop("tool_use_id")
    if is_list(fields.get("content")):
        fields["parts"] = fields.pop("content")
    return fields


def _image(source: dict[Any, Any], notes: list[Note]) -> Any:
    match word(source.pop("type", None)):
        case "base64":
            image = embedded(source.pop("data", None), "image", source.pop("media_type", None))
        case "url":
            image = source.pop("url", "")
        case kind:
            raise unsupported(f"image from a {kind or 'source without a type'}")
    note_unused(source, "part", notes)
    return image
