"""Google's Gemini API. Its REST form spells keys in camel case and its Python SDK in snake case."""

import json
import re
from collections.abc import Mapping
from typing import Any

from turnpack.notes import Note
from turnpack.rows.coerce import as_fields, as_list, is_empty, is_list, respelled, spellings, unquoted, word
from turnpack.rows.limits import json_value
from turnpack.rows.messages.keys import note_unused
from turnpack.rows.messages.providers.common import (
    CUT_SHORT,
    built_in_tool,
    embedded,
    first_of,
    function_tool,
    kind_of,
    unsupported,
)

_PARTS = ("functionCall", "functionResponse", "inlineData", "fileData", "executableCode", "codeExecutionResult")
_BUILT_IN = ("googleSearch", "googleSearchRetrieval", "googleMaps", "codeExecution", "urlContext", "retrieval")
_SPELLINGS = spellings([
    *_PARTS, *_BUILT_IN, "systemInstruction", "functionDeclarations", "parametersJsonSchema", "mimeType", "fileUri",
    "finishReason",
])  # fmt: skip


def request(cells: dict[str, Any], notes: list[Note]) -> None:
    contents = unquoted(cells.get("contents"))
    if is_empty(contents) or not (_has_parts(contents) or _is_answered(cells)):
        return
    del cells["contents"]
    config = unquoted(cells.get("config"))  # the SDK's place for what REST has beside `contents`
    if isinstance(config, Mapping):
        settings = _fields(config, "`config`")
        cells |= {key: settings.pop(key) for key in ("systemInstruction", "tools") if key in settings}
        cells["config"] = settings
    for name in "systemInstruction", "system_instruction":
        if cells.get("system") is None and (system := unquoted(cells.pop(name, None))) is not None:
            cells["system"] = system.get("parts", system) if isinstance(system, Mapping) else system
    items = as_list(contents, "`contents`") if is_list(contents) else [contents]
    turns = items if _has_parts(items) else [{"parts": items}]
    cells["messages"] = [_turn(turn) for turn in turns]


def part(fields: dict[Any, Any], notes: list[Note]) -> dict[Any, Any] | None:
    if "type" in fields:
        return None
    fields = _fields(fields, "A part")
    kind = next((kind for kind in _PARTS if kind in fields), None)
    thought = fields.pop("thought", None)
    if kind is None:
        if not word(fields.get("text")) and not fields.keys().isdisjoint({"thoughtSignature", "thought_signature"}):
            note_unused(fields, "part", notes)
            return {}
        return fields | {"type": "reasoning" if thought else "text"} if isinstance(thought, bool) else None
    inner = _fields(fields.pop(kind), f"`{kind}`")
    match kind:
        case "functionCall":
            note_unused(fields, "part", notes)
            return {"args": {}} | inner | {"type": "tool_call"}
        case "functionResponse":
            return fields | _result(inner)
        case "inlineData":
            media = kind_of(inner.pop("mimeType", None))
            given = embedded(inner.pop("data", None), media)
        case "fileData":
            media = kind_of(inner.pop("mimeType", None))
            given = inner.pop("fileUri", "")
        case _:
            raise unsupported(kind)
    return fields | inner | {"type": media, media: given}


def tools(tool: dict[str, Any], notes: list[Note]) -> list[dict[str, Any]] | None:
    fields = {} if tool.get("type") or tool.get("name") else _fields(tool, "The tool")
    if fields.keys().isdisjoint(("functionDeclarations", *_BUILT_IN)):
        return None
    declarations = as_list(fields.get("functionDeclarations", []), "`functionDeclarations`")
    notes += (built_in_tool(key) for key in as_fields(tool, "") if respelled(key, _SPELLINGS) != "functionDeclarations")
    return [_tool(_fields(declaration, "A function's declaration"), notes) for declaration in declarations]


def reply(response: dict[Any, Any], notes: list[Note]) -> list[Any] | None:
    candidates = unquoted(response.get("candidates"))
    if not is_list(candidates) or not any(isinstance(item, Mapping) and "content" in item for item in candidates):
        return None
    candidate = _fields(first_of(response.pop("candidates"), "candidates", notes), "A candidate")
    if word(candidate.get("finishReason")) == "MAX_TOKENS":
        notes.append(CUT_SHORT)
    return [{"role": "model"} | as_fields(candidate.get("content"), "A candidate's `content`")]


def _fields(value: object, what: str) -> dict[Any, Any]:
    return {respelled(key, _SPELLINGS): inner for key, inner in as_fields(value, what).items()}


def _is_answered(cells: Mapping[str, Any]) -> bool:
    return isinstance(unquoted(cells.get("response")), Mapping) or is_list(unquoted(cells.get("candidates")))


def _has_parts(contents: Any) -> bool:
    return any(
        isinstance(turn, Mapping) and "parts" in turn for turn in (contents if is_list(contents) else [contents])
    )


def _turn(turn: Any) -> Any:
    """A turn without a role is the user's, and a single part may stand for a list of them."""
    if not isinstance(turn, Mapping):
        return {"role": "user", "content": turn}
    fields = {"role": "user"} | as_fields(turn, "A turn")
    return fields | {"parts": [fields["parts"]]} if isinstance(fields.get("parts"), Mapping) else fields


def _result(fields: dict[Any, Any]) -> dict[Any, Any]:
    """The function's output is under `output`, or else it is the whole response."""
    value = fields.pop("response", None)
    if isinstance(value, Mapping) and as_fields(value, "`response`").keys() == {"output"}:
        value = value["output"]
    said = {"content": value}
    if not is_empty(media := fields.pop("parts", None)):
        text = (
            value if isinstance(value, str | None) else json.dumps(json_value(value, "`response`"), ensure_ascii=False)
        )
        said = {"parts": [text] * bool(text) + as_list(media, "A response's `parts`")}
    return fields | said | {"type": "tool_result", "tool_call_id": fields.get("id")}


def _tool(fields: dict[Any, Any], notes: list[Note]) -> dict[str, Any]:
    schema = fields.pop("parametersJsonSchema", None) or _json_schema(fields.pop("parameters", None))
    return function_tool(fields, schema, notes)


def _json_schema(schema: Any) -> Any:
    """Gemini's own schemas write types in capitals and, from the SDK, keywords in snake case."""
    if not isinstance(schema, dict):
        return [_json_schema(item) for item in schema] if isinstance(schema, list) else schema
    converted = {}
    for key, value in as_fields(schema, "A schema").items():
        name = re.sub(r"(?<=[a-z])_([a-z])", lambda found: found[1].upper(), str(key))
        if name == "type" and isinstance(value, str):
            value = value.lower()
        elif name in ("properties", "defs", "$defs") and isinstance(value, dict):
            value = {field: _json_schema(inner) for field, inner in value.items()}
        elif name in ("items", "anyOf", "additionalProperties"):
            value = _json_schema(value)
        converted[name] = value
    return converted
