"""The table of row formats, which recognises a row by its columns. A new format is one more entry of `FORMATS`."""

import functools
from collections.abc import Mapping
from typing import Any

from turnpack.errors import DataError
from turnpack.notes import Note
from turnpack.rows.coerce import as_list, as_text, is_empty, respelled, spellings
from turnpack.rows.formats import open_assistant
from turnpack.rows.formats.exchanges import exchange, is_xlam, take_completion, take_xlam
from turnpack.rows.formats.row_format import RowFormat, Turns, has_columns
from turnpack.rows.formats.token_ids import IDS, has_ids, take_ids
from turnpack.rows.formats.unknown import unknown_shape

LISTS = ("messages", "conversations", "conversation")


def _message_list(name: str) -> RowFormat:
    return RowFormat(
        (name,),
        lambda cells, _: as_list(cells.pop(name), f"`{name}`"),
        lambda cells: not is_empty(cells[name]),
    )


def _is_text(cells: Mapping[str, Any]) -> bool:
    """Beside the turns of another format, `text` is usually those turns with some template applied."""
    return has_columns(cells, "text") and _has_no_turns(cells)


def _take_text(cells: dict[str, Any], notes: list[Note]) -> Turns:
    return {"text": as_text(cells.pop("text"), "`text`")}


FORMATS = (
    *map(_message_list, LISTS),
    RowFormat(("prompt", "completion"), take_completion),
    exchange("instruction", "output"),
    exchange("instruction", "response"),
    exchange("question", "answer"),
    exchange("question", "response"),
    exchange("prompt", "response"),
    exchange("query", "response"),
    exchange("input", "output"),
    RowFormat(("query", "answers"), take_xlam, is_xlam, chosen_by_name=False),
    RowFormat((), open_assistant.take_path, open_assistant.is_tree),
    RowFormat(("text",), _take_text, _is_text),
    RowFormat(("input_ids",), take_ids, has_ids),
    RowFormat(("completion_ids",), take_ids, has_ids),
)
"""A row has the first of these formats that it matches."""

TURN_COLUMNS = frozenset(name for row_format in FORMATS for name in row_format.columns) - {"text", *IDS}
COLUMNS = TURN_COLUMNS | {
    *("context", "text", "history", "system", "system_prompt", "tools", "functions", "chat_template_kwargs"),
    *("train_turns", "image", "images", "video", "videos", "audio", "audios"),
}
_SPELLINGS = spellings(COLUMNS)


def fold_names(row: Mapping[Any, Any]) -> dict[str, Any]:
    """A copy of the row in which the columns that turnpack knows are spelled its way."""
    if COLUMNS.issuperset(row) or _are_folded(tuple(row)):
        return dict(row)
    cells: dict[str, Any] = {}
    for name, cell in row.items():
        if cells.get(key := column_name(name)) is None:
            cells[key] = cell
        elif cell is not None:
            raise DataError(f"Two columns are named {key!r}, letter case aside. Rename one.", reason="unknown shape")
    return cells


def column_name(name: Any) -> Any:
    return respelled(name, _SPELLINGS)


@functools.lru_cache(32)
def _are_folded(names: tuple[Any, ...]) -> bool:
    return all(column_name(name) == name for name in names)


def take_turns(cells: dict[str, Any], notes: list[Note]) -> Turns:
    """Reads the row by its format, and leaves in `cells` the columns that the format does not use."""
    turns = cells.pop("messages", None)
    if type(turns) is list and turns:  # the commonest row
        return turns
    if not is_empty(turns):
        cells["messages"] = turns
    for columns, read, matches, _ in _formats_for(tuple(cells)):
        if matches(cells) if matches else has_columns(cells, *columns):
            return read(cells, notes)

    cells = cells if turns is None else cells | {"messages": turns}
    empty = next((name for name in LISTS if name in cells), None)
    if empty and _has_no_turns(cells):
        raise DataError(f"`{empty}` is empty. Give it messages, or leave the row out.", reason="no messages")
    raise unknown_shape(cells)


@functools.lru_cache(32)
def _formats_for(names: tuple[Any, ...]) -> list[RowFormat]:
    return [row_format for row_format in FORMATS if set(row_format.columns).issubset(names)]


def _has_no_turns(cells: Mapping[str, Any]) -> bool:
    return all(is_empty(cells[name]) for name in TURN_COLUMNS.intersection(cells))
