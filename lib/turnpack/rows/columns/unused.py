"""Columns that nothing has used, but that look as if they bore on training."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from turnpack.errors import DataError
from turnpack.notes import Note
from turnpack.rows.coerce import is_image, is_list, says_nothing, unquoted, word
from turnpack.rows.formats.row_format import LABELS
from turnpack.rows.formats.token_ids import TOKEN_COLUMNS, holds_ids
from turnpack.rows.limits import brief
from turnpack.rows.messages.normalize import ROLES
from turnpack.rows.messages.weights import ROW_WEIGHTS, as_number
from turnpack.values import ORIGIN

_Check: TypeAlias = Callable[[Any, Any, Mapping[str, Any]], str | None]
"""From a column's name, its cell and its row to the warning for it: empty to count it, `None` to pass over it."""

_USED = frozenset({"messages", "tools", "chat_template_kwargs", ORIGIN})
_TEXTS = frozenset({"prompt", "completion", "text"})
_WORD = re.compile(r"CoT(?![a-z])|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NOT_A_WORD = re.compile(r"[.:]")  # a file's name, a data URL and JSON each have one of these
_MEASURES = frozenset({
    "id", "ids", "idx", "index", "uuid", "hash", "n", "num", "count", "len", "length", "tokens", "size", "width",
    "height", "type", "name", "names", "source", "category", "version", "format", "fingerprint", "model", "score",
    "scores", "rating", "reward",
})  # fmt: skip
_PORTRAITS = frozenset({"avatar", "favicon"})
_SHORT = 40  # characters. Such a text may be a mere name, or stand within another by chance
_MEDIA_FILES = (
    *(".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff"),
    *(".wav", ".mp3", ".flac", ".ogg", ".m4a", ".mp4", ".avi", ".mov", ".mkv", ".webm"),
)


def unused_column(name: object, warning: str, *, lasting: bool = False) -> Note:
    return Note(f"unused column {brief(name)}", warning, lasting=lasting)


def column_notes(conversation: Mapping[str, Any]) -> Iterator[Note]:
    """A note for each such column. Raises `DataError` where one says that the answer is a bad one."""
    for name, check in _checks(tuple(conversation)):
        cell = conversation[name]
        if check is _by_value and (type(cell) is int or (type(cell) is str and not _NOT_A_WORD.search(cell))):
            continue  # most are ids and categories
        if not says_nothing(cell) and (warning := check(name, cell, conversation)) is not None:
            yield unused_column(name, warning, lasting=True)


@functools.lru_cache(32)
def _checks(names: tuple[Any, ...]) -> list[tuple[Any, _Check]]:
    """The check that each column's name calls for. `original_*` is what `columns=` has set aside."""
    used = _USED if "messages" in names else _USED | (TOKEN_COLUMNS if holds_ids(names) else _TEXTS)
    return [(name, _check_for(word(name))) for name in names if name not in used and word(name)[:9] != "original_"]


def _check_for(name: str) -> _Check:
    words = [found.lower() for found in _WORD.findall(name[:100])]
    if (check := _BY_NAME.get("_".join(words))) is not None:
        return check
    if not _PORTRAITS.isdisjoint(words):
        return _metadata
    if not _MEASURES.isdisjoint(words):
        return _by_value
    return next((check for hints, check in _BY_WORD if not hints.isdisjoint(words)), _by_value)


def _by_value(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    """Whatever it is called, a column may hold media or the definitions of tools."""
    item = cell[0] if is_list(cell) else cell
    if isinstance(item, str):
        if item[-5:].lower().endswith(_MEDIA_FILES) or item.startswith(("data:image/", "data:audio/", "data:video/")):
            return _media(name, cell, row)
        is_tool = item[:1] in ("[", "{") and '"name"' in item and '"parameters"' in item
    elif isinstance(item, Mapping):
        if item.get("bytes") is not None or word(item.get("path")).lower().endswith(_MEDIA_FILES):
            return _media(name, cell, row)
        keys = item["function"] if isinstance(item.get("function"), Mapping) else item
        is_tool = "name" in keys and ("parameters" in keys or "input_schema" in keys)
    else:
        return _media(name, cell, row) if is_image(item) else None
    return _tools(name, cell, row) if is_tool else None


def _tools(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    is_name = isinstance(cell, str) and len(cell) <= _SHORT and cell[0] not in "[{"
    if is_name or as_number(cell) is not None:
        return None
    return f"It is not shown to the model. If it declares tools, give columns={{'tools': {brief(name)}}}."


def _media(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    if as_number(cell) is not None:
        return None
    advice = f"give columns={{'images': {brief(name)}}}, or 'audios' or 'videos' for those"
    return f"It is not shown to the model. If it holds images, {advice}."


def _flags(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    if name in ROW_WEIGHTS:
        is_used = name == "weight" and isinstance(cell, float)  # by a row of plain text
        return None if is_used else "It is not a weight for this row, so it does not change what is trained."
    if as_number(cell[0] if is_list(cell) else cell) is None and not word(cell).startswith("["):
        return None
    if name == "labels" and row.get("input_ids") is not None:
        return None  # the note on the ids covers their labels
    return (
        "It does not change what is trained. If it holds the weight of the row or of each message, give "
        f"columns={{'weight': {brief(name)}}}."
    )


def _switch(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    if as_number(cell) == 0:
        return None
    return "It does not change what is trained. To obey it, set the messages' weights or drop the row in a maker=."


def _label(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    """KTO's label is false for an answer to avoid. A number may be that, or a class."""
    if as_number(cell) != 0:
        return None
    is_flag = isinstance(cell, bool | np.bool_) or word(cell).strip().lower() == "false" or "kto" in name.lower()
    if "text" in row and "messages" not in row and "completion" not in row:
        return None
    if not is_flag:
        return "The row is trained. If 0 marks a bad answer, give prepare preferences=True, or drop it with a maker=."
    raise DataError(
        f"`{name}` is false, which in KTO's data marks an answer that the model should not give. To keep each "
        "answer with its label, give prepare preferences=True. To train on the good answers alone, give "
        f"on_error='skip'. If it means something else, give columns={{'original_{name}': {name!r}}}.",
        reason=f"`{name}` is false",
    )


def _rejected(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    if cell is False:
        return None
    return "It is left out, and the row's own answers are trained. To train against it, give prepare preferences=True."


def _ids(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    return f"The row's text is tokenized, and these ids are not used. To use them, give columns={ {name: name} }."


def _text(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    """Many data sets repeat in a column what their messages say."""
    last = items[-1] if is_list(items := unquoted(cell)) and len(items) else items
    is_message = isinstance(last, dict) and _is_said(last)
    text = (word(last.get("content") or last.get("value") if is_message else last) or word(cell)).strip()
    said = (word(m.get(key)) for m in row.get("messages", ()) for key in ("content", "reasoning_content"))
    if text and any(text in other if len(text) > _SHORT else text == other.strip() for other in said):
        return None
    return "It is not shown to the model. If it should be, put it in a message with a maker=."


def _reasoning(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    """Under these names a request has its settings, and some data sets a switch."""
    given = unquoted(cell)
    is_setting = isinstance(given, Mapping) and not {"effort", "budget_tokens", "type"}.isdisjoint(given)
    is_switch = as_number(cell) is not None or word(cell).lower() in ("on", "off")
    return (
        ""
        if is_switch or (is_setting and given.keys().isdisjoint(("text", "content", "thinking")))
        else _text(name, cell, row)
    )


def _long_text(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    return _text(name, cell, row) if len(word(cell)) > _SHORT else _by_value(name, cell, row)


def _verdict(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    if as_number(cell) != 0:
        return None
    return "It is false, and the row is trained all the same. To leave such rows out, drop them in a maker=."


def _metadata(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    return None


def _is_said(item: Mapping[Any, Any]) -> bool:
    return all(isinstance(item.get(key), str | None) for key in ("content", "value"))


def _elsewhere(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    return "It refers to earlier turns that the provider keeps, which the model will not see. Add them to the row."


def _speaker(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    if "messages" in row or word(cell).lower() not in ROLES:
        return None
    return "The row is trained as plain text. If each row is one message, gather each conversation's in `messages`."


def _setting(name: Any, cell: Any, row: Mapping[str, Any]) -> str | None:
    return ""


_BY_NAME: dict[str, _Check] = {
    "role": _speaker,
    **dict.fromkeys(LABELS, _label),
    **dict.fromkeys(["skip", "ignore", "exclude", "masked", "train_on", "roles_to_train"], _switch),
    "labels": _flags,
    **dict.fromkeys(["input_ids", "completion_ids"], _ids),
    **dict.fromkeys(["chosen", "response", "output", "completion", "history", "objects", "instructions"], _text),
    **dict.fromkeys(["reasoning", "reasoning_content", "thinking", "thought", "cot"], _reasoning),
    **dict.fromkeys(["system", "system_prompt", "system_message", "system_instruction"], _text),
    **dict.fromkeys(["sys_prompt", "preamble", "developer_message", "developer_prompt"], _text),
    "developer": _long_text,
    **dict.fromkeys(["correct", "is_correct", "is_good", "desirable", "is_desirable", "accepted"], _verdict),
    **dict.fromkeys(["keep", "include", "preferred", "is_preferred", "is_chosen"], _verdict),
    **dict.fromkeys(["previous_response_id", "cached_content"], _elsewhere),
    **dict.fromkeys(["tool_choice", "tool_config", "parallel_tool_calls", "function_call", "tool_usage"], _setting),
    **dict.fromkeys(["non_preferred_output", "non_preferred_completion", "negative_messages"], _rejected),
}
_BY_WORD: list[tuple[set[str], _Check]] = [
    ({"rejected"}, _rejected),
    ({"tool", "tools", "toolset", "functions", "apis"}, _tools),
    ({"image", "images", "img", "imgs", "picture", "pictures", "photo", "photos", "screenshot", "screenshots"}, _media),
    ({"video", "videos", "audio", "audios", "frames", "media"}, _media),
    ({"weight", "weights", "mask", "masks", "loss", "train", "trainable", "training"}, _flags),
    ({"cot", "reasoning", "thinking", "thought", "thoughts", "rationale"}, _long_text),
]
