"""xLAM's parameters, which map each name to its description and a type in Python's words, as JSON Schema."""

import re
from typing import Any

from turnpack.notes import Note
from turnpack.rows.coerce import word
from turnpack.rows.limits import brief
from turnpack.rows.messages.keys import unused_key

_TYPES = {
    **dict.fromkeys(["str", "string"], "string"),
    **dict.fromkeys(["int", "integer"], "integer"),
    **dict.fromkeys(["float", "number"], "number"),
    **dict.fromkeys(["bool", "boolean"], "boolean"),
    **dict.fromkeys(["list", "tuple", "set", "sequence", "array"], "array"),
    **dict.fromkeys(["dict", "mapping", "object"], "object"),
}
_GENERIC = re.compile(r"(\w+)\[(.*)\]", re.DOTALL)
_MAX_TYPE = 200  # characters, which also bounds how deep a type nests


def as_schema(parameters: dict[str, Any] | list[Any], notes: list[Note]) -> Any:
    """Parameters given by name, or in a list, as an object's schema. Any others stay as they are."""
    named = _by_name(parameters)
    if not named or not all(map(_is_parameter, named.values())):
        return parameters
    properties = {name: _property(parameter, notes) for name, parameter in named.items()}
    required = [name for name, parameter in named.items() if _is_required(parameter)]
    return {"type": "object", "properties": properties, "required": required}


def _by_name(parameters: dict[str, Any] | list[Any]) -> dict[str, Any]:
    if isinstance(parameters, dict):
        return parameters
    if not all(isinstance(item, dict) and word(item.get("name")) for item in parameters):
        return {}
    return {item["name"]: {key: value for key, value in item.items() if key != "name"} for item in parameters}


def _is_parameter(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(value.get(key), str) for key in ("type", "description"))


def _is_required(parameter: dict[str, Any]) -> bool:
    if isinstance(flag := parameter.get("required"), bool):
        return flag
    kind = word(parameter.get("type")).lower()
    return "default" not in parameter and "optional" not in kind and "default" not in kind


def _property(parameter: dict[str, Any], notes: list[Note]) -> dict[str, Any]:
    others = {key: value for key, value in parameter.items() if key != "required" or not isinstance(value, bool)}
    if not isinstance(kind := others.get("type"), str):
        return others
    del others["type"]
    if not (schema := _schema(_items(kind[:_MAX_TYPE])[0])):
        warning = f"JSON Schema has no type {brief(kind)}, so the parameter is declared as a string."
        notes.append(unused_key("tool", "type", warning))
    return (schema or {"type": "string"}) | others


def _schema(kind: str) -> dict[str, Any]:
    """`List[int]` as an array of integers. Empty for a type that JSON lacks."""
    name, inside = generic.groups() if (generic := _GENERIC.fullmatch(kind)) else (kind, "")
    inner = [_schema(item) for item in _items(inside) if item not in ("", "...", "None")]
    different = [schema for at, schema in enumerate(inner) if schema not in inner[:at]]
    either = {} if not different or {} in different else different[0] if len(different) == 1 else {"anyOf": different}
    if name.lower() in ("optional", "union"):
        return either
    if (known := _TYPES.get(name.lower())) is None:
        return {}
    return {"type": known, "items": either} if known == "array" and either else {"type": known}


def _items(text: str) -> list[str]:
    """The text, split at the commas that stand outside brackets."""
    items, depth = [""], 0
    for character in text:
        depth += (character == "[") - (character == "]")
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items]
