"""What the providers' spellings have in common."""

from collections.abc import Mapping
from typing import Any

from turnpack.errors import DataError
from turnpack.notes import Note
from turnpack.rows.coerce import as_list, unquoted, word
from turnpack.rows.limits import brief, wrong_type
from turnpack.rows.media.kinds import KINDS
from turnpack.rows.messages.keys import note_unused, unused_key
from turnpack.values import MediaKind

CUT_SHORT = Note(
    "answer cut short",
    "The provider stopped the answer at its limit of tokens, and the model learns to stop there too. Drop such rows "
    "with a maker=.",
)


def unsupported(kind: object) -> DataError:
    return DataError(
        f"The content has a part of type {brief(kind)}. Only text, reasoning, calls, results, and the images, audio "
        "and video that the row holds can be trained on. Rewrite the part with a maker=, or leave such rows out "
        "with on_error='skip'.",
        reason="unsupported part",
    )


def kind_of(media_type: object) -> MediaKind:
    """The kind of media that a MIME type names. A part without one is an image."""
    kind = word(media_type).lower().partition("/")[0] or "image"
    if kind not in KINDS:
        raise unsupported(media_type)
    return kind


def embedded(data: object, kind: MediaKind, media_type: object = None) -> str | bytes:
    """Bytes as they are, and base64 as a data URL. Google's SDK writes base64 with the alphabet for URLs."""
    if word(media_type) and kind_of(media_type) != kind:
        raise unsupported(media_type)
    if isinstance(data, bytes | bytearray):
        return bytes(data)
    if not isinstance(data, str):
        raise wrong_type(f"The {kind}'s data", data, "base64 or bytes")
    return data if data.startswith("data:") else "data:;base64," + data.replace("-", "+").replace("_", "/")


def quoted_parts(cell: Any) -> Any:
    """The parts that a cell holds as JSON text, as in a CSV file. Any other cell stays as it is."""
    if not isinstance(cell, str) or not isinstance(parts := unquoted(cell), list) or not parts:
        return cell
    return parts if all(map(_is_part, parts)) else cell


def _is_part(item: object) -> bool:
    """Bedrock's blocks have no type, and one key."""
    return isinstance(item, dict) and (
        word(item.get("type")) in ("text", "thinking", "redacted_thinking", "tool_use")
        or [*item] in (["text"], ["cachePoint"], ["guardContent"])
    )


def function_tool(fields: Mapping[str, Any], schema: object, notes: list[Note]) -> dict[str, Any]:
    """A tool in OpenAI's shape and order of keys, which many templates print."""
    given = {**fields, "parameters": schema}
    keys = ("name", "description", "parameters", "strict")
    note_unused({key: value for key, value in given.items() if key not in keys}, "tool", notes)
    return {"type": "function", "function": {key: given[key] for key in keys if given.get(key) is not None}}


def hidden_reasoning(key: str) -> Note:
    return unused_key("part", key, "The provider encrypted this reasoning, so its answer is trained without it.")


def failed_call(key: str) -> Note:
    return unused_key("part", key, "It marks a result as an error, which templates cannot show. Say so in its text.")


def built_in_tool(name: object) -> Note:
    return unused_key(
        "tool", name, "A tool that the provider runs itself has no definition to show, so it is left out."
    )


def first_of(answers: Any, name: str, notes: list[Note]) -> Any:
    """The first of a response's alternative answers."""
    if not (answers := as_list(answers, f"`{name}`")):
        raise DataError(f"`{name}` is empty. Leave such rows out with on_error='skip'.", reason="no content")
    if len(answers) > 1:
        warning = "Only the first of a response's answers is trained. Write a row for each to train them all."
        notes.append(Note(f"unused answers in {name!r}", warning))
    return answers[0]
