"""Amazon Bedrock's Converse API, whose blocks have no type: each is an object with one key."""

import json
from collections.abc import Mapping
from typing import Any

from turnpack.notes import Note
from turnpack.rows.coerce import as_fields, as_list, unquoted, word
from turnpack.rows.limits import json_value
from turnpack.rows.messages.keys import note_unused
from turnpack.rows.messages.providers.common import (
    CUT_SHORT,
    built_in_tool,
    embedded,
    failed_call,
    function_tool,
    hidden_reasoning,
    unsupported,
)
from turnpack.values import MediaKind


def request(cells: dict[str, Any], notes: list[Note]) -> None:
    config = unquoted(cells.get("toolConfig"))
    if isinstance(config, Mapping) and config.get("tools") is not None and cells.get("tools") is None:
        others = as_fields(config, "`toolConfig`")
        cells |= {"tools": others.pop("tools"), "toolConfig": others or None}


def part(fields: dict[Any, Any], notes: list[Note]) -> dict[Any, Any] | None:
    if "type" in fields or len(fields) != 1:
        return None
    ((kind, block),) = fields.items()
    match kind:
        case "toolUse":
            call = as_fields(block, "`toolUse`")
            return {"id": call.pop("toolUseId", None), "input": {}} | call | {"type": "tool_call"}
        case "toolResult":
            return _result(as_fields(block, "`toolResult`"), notes)
        case "reasoningContent":
            return _reasoning(as_fields(block, "`reasoningContent`"), notes)
        case "image" | "audio" | "video" if isinstance(block, Mapping) and block.get("source") is not None:
            return _media(kind, as_fields(block, f"`{kind}`"))
        case "json":
            return {"type": "text", "text": json.dumps(json_value(block, "`json`"), ensure_ascii=False)}
        case "guardContent" if isinstance(block, Mapping) and isinstance(block.get("text"), Mapping):
            return as_fields(block["text"], "`guardContent`") | {"type": "text"}
        case "cachePoint":
            note_unused(fields, "part", notes)
            return {}
        case "document" | "searchResult" | "citationsContent" | "guardContent":
            raise unsupported(kind)
    return None


def tools(tool: dict[str, Any], notes: list[Note]) -> list[dict[str, Any]] | None:
    fields = {} if tool.get("function") or tool.get("name") else as_fields(tool, "The tool")
    if fields.keys().isdisjoint(("toolSpec", "systemTool", "cachePoint")):
        return None
    if fields.pop("systemTool", None) is not None:
        notes.append(built_in_tool("systemTool"))
    given = fields.pop("toolSpec", None)
    note_unused(fields, "tool", notes)
    if given is None:
        return []
    spec = as_fields(given, "`toolSpec`")
    schema = as_fields(spec.pop("inputSchema", {}), "`inputSchema`")
    return [function_tool(spec, schema.get("json", schema or None), notes)]


def reply(response: dict[Any, Any], notes: list[Note]) -> list[Any] | None:
    output = unquoted(response.get("output"))
    if not isinstance(output, Mapping) or not isinstance(output.get("message"), Mapping):
        return None
    if word(response.get("stopReason")) in ("max_tokens", "model_context_window_exceeded"):
        notes.append(CUT_SHORT)
    del response["output"]
    return [output["message"]]


def _result(fields: dict[Any, Any], notes: list[Note]) -> dict[Any, Any]:
    if word(fields.pop("status", None)) == "error":
        notes.append(failed_call("status"))
    blocks = as_list(fields.pop("content", []), "A result's `content`")
    identity = fields.pop("toolUseId", None)
    is_value = len(blocks) == 1 and isinstance(blocks[0], Mapping) and blocks[0].get("json") is not None
    said = {"content": blocks[0]["json"]} if is_value else {"parts": blocks}
    return fields | said | {"type": "tool_result", "tool_call_id": identity}


def _reasoning(fields: dict[Any, Any], notes: list[Note]) -> dict[Any, Any]:
    if fields.pop("redactedContent", None) is not None:
        notes.append(hidden_reasoning("redactedContent"))
    said = as_fields(fields.pop("reasoningText", {"text": ""}), "`reasoningText`")
    return fields | said | {"type": "reasoning"}


def _media(kind: MediaKind, fields: dict[Any, Any]) -> dict[Any, Any]:
    fields.pop("format", None)
    source = as_fields(fields.pop("source"), f"The {kind}'s `source`")
    if "s3Location" in source:
        raise unsupported(f"{kind} from an s3Location")
    return fields | {"type": kind, kind: embedded(source.get("bytes"), kind)}
