"""OpenAI's Responses API, in which reasoning, calls and results are items of their own beside the messages."""

from collections.abc import Mapping
from typing import Any

from turnpack.errors import DataError
from turnpack.notes import Note
from turnpack.rows.coerce import as_fields, as_list, is_blank, is_empty, is_list, unquoted, word
from turnpack.rows.messages.keys import note_unused
from turnpack.rows.messages.providers.common import CUT_SHORT, built_in_tool, hidden_reasoning, unsupported
from turnpack.rows.messages.tool_calls import json_objects

_ITEMS = ("message", "reasoning", "function_call", "function_call_output")


def request(cells: dict[str, Any], notes: list[Note]) -> None:
    """Plain messages in `input`, with an `output` and no `instructions`, are a prompt and its completion instead."""
    if is_empty(given := unquoted(cells.get("input"))) or isinstance(given, Mapping):
        return
    response, output = unquoted(cells.get("response")), unquoted(cells.get("output"))
    echo = response if isinstance(response, Mapping) and _has_items(response.get("output")) else {}
    is_whole = is_list(given) and is_blank(output) and is_blank(response) and _role(given[-1]) == "assistant"
    is_typed = _has_items(given) or _has_items(output if _are_turns(given) else cells.get("output"))
    if not (echo or is_whole or is_typed or word(cells.get("instructions")).strip()):
        return
    items = [*as_list(given, "`input`")] if _are_turns(given) else [{"role": "user", "content": cells["input"]}]
    if not is_empty(output):
        items += (
            as_list(output, "`output`") if _are_turns(output) else [{"role": "assistant", "content": cells["output"]}]
        )
        notes += [CUT_SHORT] * (word(cells.get("status")) == "incomplete")
    cells["messages"] = _messages(items, notes)
    del cells["input"]
    cells.pop("output", None)
    cells |= {name: echo[name] for name in ("instructions", "tools") if name in echo and is_empty(cells.get(name))}
    if not is_empty(instructions := cells.pop("instructions", None)):  # they precede any system message in `input`
        said = instructions if _are_turns(instructions) else [{"role": "system", "content": instructions}]
        cells["messages"][:0] = _messages(list(said), notes)
    if "tools" in cells:
        cells["tools"] = _function_tools(cells["tools"], notes)


def reply(response: dict[Any, Any], notes: list[Note]) -> list[Any] | None:
    if not _has_items(unquoted(response.get("output"))):
        return None
    notes += [CUT_SHORT] * (word(response.get("status")) == "incomplete")
    return _messages(as_list(response.pop("output"), "`output`"), notes)


def _role(item: object) -> str:
    return word(item.get("role")) if isinstance(item, Mapping) else ""


def _has_items(items: Any) -> bool:
    return is_list(items) and any(isinstance(item, Mapping) and word(item.get("type")) in _ITEMS for item in items)


def _are_turns(items: Any) -> bool:
    return _has_items(items) or (is_list(items) and any(map(_role, items)))


def _function_tools(given: Any, notes: list[Note]) -> list[dict[str, Any]]:
    tools = [as_fields(tool, "The tool") for tool in json_objects(given, "`tools`")]
    notes += (built_in_tool(tool["type"]) for tool in tools if tool.get("type", "function") != "function")
    return [tool for tool in tools if tool.get("type", "function") == "function"]


def _messages(items: list[Any], notes: list[Note]) -> list[dict[str, Any]]:
    """The items that the model wrote in one turn become the parts of one message."""
    messages: list[dict[str, Any]] = []
    turn: set[str] = set()  # the types of the items in the answer that is being gathered
    for index, item in enumerate(items):
        try:
            fields = as_fields(item, "An item")
            kind = word(fields.pop("type", "message"))
            message = _message(kind, fields, notes)
        except DataError as error:
            error.index = index
            raise
        if _role(message) != "assistant" or not is_list(message.get("content")):
            turn = set()
        elif turn and (kind == "function_call" or "function_call" in turn or "message" not in turn):
            parts = messages[-1]["content"]
            parts += message["content"]
            messages[-1] |= message | {"content": parts}
            turn.add(kind)
            continue
        else:
            turn = {kind}
        messages.append(message)
    return messages


def _message(kind: str, fields: dict[Any, Any], notes: list[Note]) -> dict[str, Any]:
    fields.pop("id", None)
    note_unused({key: fields.pop(key) for key in ("status", "phase") if key in fields}, "message", notes)
    match kind:
        case "message" if _role(fields) == "assistant" and "content" in fields:
            content = fields["content"]
            return fields | {"content": [*as_list(content, "The content")] if is_list(content) else [content]}
        case "message":
            return fields
        case "reasoning":
            return {"role": "assistant", "content": _reasoning(fields, notes)}
        case "function_call":
            return {"role": "assistant", "content": [{"arguments": {}} | fields | {"type": "tool_call"}]}
        case "function_call_output":
            output, identity = fields.pop("output", None), fields.pop("call_id", None)
            said = {"parts": output} if is_list(output) and _are_parts(output) else {"content": output}
            return fields | said | {"role": "tool", "tool_call_id": identity}
    raise unsupported(kind)


def _are_parts(output: Any) -> bool:
    return any(isinstance(part, Mapping) and word(part.get("type")).startswith("input_") for part in output)


def _reasoning(fields: dict[Any, Any], notes: list[Note]) -> list[Any]:
    """The reasoning itself where the log has it, and else its summary."""
    key = "summary" if is_empty(fields.get("content")) else "content"
    given = fields.pop(key, [])
    parts = [{"type": "reasoning", "text": given}] if isinstance(given, str) else as_list(given, f"`{key}`")
    if not parts and fields.pop("encrypted_content", None) is not None:
        notes.append(hidden_reasoning("encrypted_content"))
    note_unused(fields, "message", notes)
    return [{"type": "reasoning", "text": part} if isinstance(part, str) else part for part in parts]
