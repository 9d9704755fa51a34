"""Tool definitions, from any of their spellings to OpenAI's, and the calls that have none."""

import marshal
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from turnpack.notes import Note
from turnpack.rows.coerce import word
from turnpack.rows.limits import brief, json_value
from turnpack.rows.messages.dialects import xlam_parameters
from turnpack.rows.messages.providers import respelled_tools
from turnpack.rows.messages.tool_calls import json_in, json_objects
from turnpack.rows.recurring import Recurring


def normalize_tools(given: Any, what: str, notes: list[Note]) -> list[dict[str, Any]]:
    """Tool definitions as written, with OpenAI's wrapper around those that lack it.

    Lists of tools recur, so each is read once. `marshal` makes its key, and each row's own copy.
    """
    try:
        stored, found = _stored_tools(marshal.dumps(given))
    except ValueError:  # more than plain data, or a fault that the error should name as this row has it
        return _read_tools(given, what, notes)
    notes += found
    return marshal.loads(stored)


@Recurring
def _stored_tools(key: bytes) -> tuple[bytes, list[Note]]:
    notes: list[Note] = []
    return marshal.dumps(_read_tools(marshal.loads(key), "", notes)), notes


def _read_tools(given: Any, what: str, notes: list[Note]) -> list[dict[str, Any]]:
    tools = [tool for written in json_objects(given, what) for tool in respelled_tools(written, notes)]
    return json_value([_tool(tool, what, notes) for tool in tools], what)


def undeclared_calls(messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]]) -> Iterator[Note]:
    """A note for a call whose tool is neither among these tools nor quoted in the first message's own list."""
    called = dict.fromkeys(call["function"]["name"] for message in messages for call in message.get("tool_calls", ()))
    if (declared := set(map(tool_name, tools))).issuperset(called):
        return
    first = messages[0]
    written = word(first["content"]) * (first["role"] == "system") + word(first.get("functions"))
    for name in called:
        if name not in declared and f'"{name}"' not in written and f"'{name}'" not in written:
            warning = f"The model learns to call {brief(name)} without being offered it. Add it to `tools`."
            yield Note("call to an undeclared tool", warning)
            return


def tool_name(tool: Mapping[str, Any]) -> str:
    function = tool.get("function")
    return word((function if isinstance(function, dict) else tool).get("name"))


def _tool(tool: dict[str, Any], what: str, notes: list[Note]) -> dict[str, Any]:
    if "function" not in tool and "name" in tool and tool.get("type", "function") == "function":
        tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
    if not isinstance(function := json_in(tool.get("function"), what), dict):
        return tool
    if isinstance(parameters := json_in(function.get("parameters"), f"`parameters` in {what}"), dict | list):
        function = function | {"parameters": xlam_parameters.as_schema(parameters, notes)}
    return tool | {"function": function}
