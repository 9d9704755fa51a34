"""The definitions of tools, from any of their spellings to OpenAI's. xLAM's parameters become JSON Schema."""

import marshal
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from turnpack.coerce import as_fields, word
from turnpack.formats.messages.providers import camel_case
from turnpack.formats.messages.tool_calls import CUSTOM_INPUT, json_in, json_objects
from turnpack.formats.record import Record, unused_key
from turnpack.limits import brief, json_value
from turnpack.notes import Note
from turnpack.recurring import Recurring

_Tool: TypeAlias = dict[str, Any]

_SCHEMAS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_BUILT_IN = frozenset({
    "googleSearch", "googleSearchRetrieval", "googleMaps", "codeExecution", "urlContext", "retrieval", "computerUse",
    "fileSearch", "enterpriseWebSearch", "parallelAiSearch", "exaAiSearch", "mcpServers", "systemTool", "cachePoint",
})  # fmt: skip
_FREE_TEXT = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}
_TYPES = {
    **{name: name for name in ("string", "integer", "number", "boolean", "array", "object")},
    **{"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object", "mapping": "object"},
    **dict.fromkeys(["list", "tuple", "set", "sequence"], "array"),
}
_GENERIC = re.compile(r"(\w+)\[(.*)\]", re.DOTALL)
_MAX_TYPE = 200  # characters, which also bounds how deep a type nests


def normalize_tools(given: Any, what: str, notes: list[Note]) -> list[_Tool]:
    """Tool definitions as written, with OpenAI's wrapper around those that lack it.

    Lists of tools recur, so each is read once, and rows share the result. User code gets `own_tools` of it.
    """
    try:
        tools, found = _known_tools(given)
    except ValueError:  # more than plain data, or a fault that the error should name as this row has it
        return _read_tools(given, what, notes)
    notes += found
    return tools


def own_tools(tools: list[_Tool]) -> list[_Tool]:
    """A copy that may be changed."""
    return marshal.loads(marshal.dumps(tools))


@Recurring
def _known_tools(given: Any) -> tuple[list[_Tool], list[Note]]:
    notes: list[Note] = []
    return _read_tools(given, "", notes), notes


def _read_tools(given: Any, what: str, notes: list[Note]) -> list[_Tool]:
    tools = [tool for written in json_objects(given, what) for tool in _respelled(written, notes)]
    return json_value([_wrapped(tool, what, notes) for tool in tools], what)


def without_built_in(given: Any, notes: list[Note]) -> list[_Tool]:
    """The tools of a provider's request, but for those that have no definition since the provider knows them."""
    are_objects = type(given) is list and all(type(tool) is dict for tool in given)
    tools = []
    for tool in (as_fields(tool, "The tool") for tool in (given if are_objects else json_objects(given, "`tools`"))):
        kind = word(tool.get("type"))
        if kind in ("", "function", "custom", "namespace") or not tool.keys().isdisjoint(("parameters", *_SCHEMAS)):
            tools.append(tool | {"type": "function"} if "parameters" in tool else tool)
        else:
            notes.append(unused_key("tool", kind))
    return tools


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


def _wrapped(tool: _Tool, what: str, notes: list[Note]) -> _Tool:
    if "function" not in tool and "name" in tool and tool.get("type", "function") == "function":
        tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
    if not isinstance(function := json_in(tool.get("function"), what), dict):
        return tool
    if isinstance(parameters := json_in(function.get("parameters"), f"`parameters` in {what}"), dict | list):
        function = function | {"parameters": _as_schema(parameters, notes)}
    return tool | {"function": function}


def _respelled(written: _Tool, notes: list[Note]) -> list[_Tool]:
    """The functions that one item of a provider's `tools` declares. OpenAI's own stay as they are written."""
    tool = Record(as_fields(written, "The tool"), "tool", notes)
    if tool.get("type") == "namespace":
        notes.append(unused_key("tool", "namespace"))
        return [_function(one, name=f"{tool.get('name')}.{one.get('name')}") for one in tool.take_objects("tools")]
    if tool.keys().isdisjoint(("type", "name", "function")):
        return _grouped(tool)
    if isinstance(inner := tool.pop("custom", None) or tool.pop("function", None), dict):
        tool.update(tool.inner(inner))
    is_foreign = tool.get("type") == "custom" or not tool.keys().isdisjoint(_SCHEMAS)
    return [_function(tool) if is_foreign and "parameters" not in tool else written]


def _grouped(group: Record) -> list[_Tool]:
    """Gemini's and Bedrock's tools have no `type`. Each key names a kind of tool."""
    kinds = {key: camel_case(str(key)) for key in group}
    if {*_BUILT_IN, "functionDeclarations", "toolSpec"}.isdisjoint(kinds.values()):
        return [dict(group)]
    tools: list[_Tool] = []
    for key, kind in kinds.items():
        if kind == "functionDeclarations":
            tools += (_function(one, parameters=_json_schema(one.get("parameters"))) for one in group.take_objects(key))
        elif kind == "toolSpec":
            schema = (spec := group.inner(group.pop(key))).take_object("inputSchema")
            tools.append(_function(spec, parameters=schema.pop("json", None) or schema.take_those([*schema]) or None))
            schema.close()
        elif kind in _BUILT_IN:
            group.notes.append(unused_key("tool", key))
            del group[key]
    group.close()
    return tools


def _function(tool: Record, **fields: Any) -> _Tool:
    """A tool in OpenAI's shape and order of keys, which many templates print."""
    tool.update(as_fields(fields, "The tool"))
    if tool.rename(parameters=" ".join(_SCHEMAS), output_schema="response").pop("type", None) == "custom":
        tool.setdefault("parameters", _FREE_TEXT)
    function = tool.take_those(("name", "description", "parameters", "strict"))
    tool.close()
    return {"type": "function", "function": function}


def _json_schema(schema: Any) -> Any:
    """Gemini's own schemas write types in capitals and, from the SDK, keywords in snake case."""
    if not isinstance(schema, dict):
        return [_json_schema(item) for item in schema] if isinstance(schema, list) else schema
    converted = {camel_case(str(key)): value for key, value in as_fields(schema, "A schema").items()}
    for name, value in converted.items():
        if name == "type" and isinstance(value, str):
            converted[name] = value.lower()
        elif name in ("properties", "defs", "$defs") and isinstance(value, dict):
            converted[name] = {field: _json_schema(inner) for field, inner in value.items()}
        elif name in ("items", "anyOf", "additionalProperties"):
            converted[name] = _json_schema(value)
    return converted


def _as_schema(parameters: Any, notes: list[Note]) -> Any:
    """Parameters given by name, or in a list, as an object's schema. Any others stay as they are."""
    named = parameters
    if isinstance(parameters, list) and all(isinstance(item, dict) and word(item.get("name")) for item in parameters):
        named = {item["name"]: {key: value for key, value in item.items() if key != "name"} for item in parameters}
    if not named or not isinstance(named, dict) or not all(map(_is_parameter, named.values())):
        return parameters
    properties = {name: _property(parameter, notes) for name, parameter in named.items()}
    required = [name for name, parameter in named.items() if _is_required(parameter)]
    return {"type": "object", "properties": properties, "required": required}


def _is_parameter(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(value.get(key), str) for key in ("type", "description"))


def _is_required(parameter: dict[str, Any]) -> bool:
    if isinstance(flag := parameter.get("required"), bool):
        return flag
    return "default" not in parameter and not re.search("optional|default", word(parameter.get("type")).lower())


def _property(parameter: dict[str, Any], notes: list[Note]) -> dict[str, Any]:
    others = {key: value for key, value in parameter.items() if key != "required" or not isinstance(value, bool)}
    if not isinstance(others.get("type"), str):
        return others
    if not (schema := _schema(_items((kind := others.pop("type"))[:_MAX_TYPE])[0])):
        warning = f"JSON Schema has no type {brief(kind)}, so the parameter is declared as a string."
        notes.append(unused_key("tool", "type", warning))
    return (schema or {"type": "string"}) | others


def _schema(kind: str) -> dict[str, Any]:
    """`List[int]` as an array of integers. Empty for a type that JSON lacks."""
    name, inside = generic.groups() if (generic := _GENERIC.fullmatch(kind)) else (kind, "")
    inner = [_schema(item) for item in _items(inside) if item not in ("", "...", "None")]
    different = [schema for at, schema in enumerate(inner) if schema not in inner[:at]]
    either = {} if not different or {} in different else different[0] if len(different) == 1 else {"anyOf": different}
    if (known := _TYPES.get(name.lower())) is None:
        return either if name.lower() in ("optional", "union") else {}
    return {"type": known, "items": either} if known == "array" and either else {"type": known}


def _items(text: str) -> list[str]:
    """The text, split at the commas that stand outside brackets."""
    items = [""]
    for piece in text.split(","):
        is_open = items[-1].count("[") != items[-1].count("]")
        items[-1:] = [f"{items[-1]},{piece}"] if is_open else [items[-1], piece]
    return [item.strip() for item in items[1:]]
