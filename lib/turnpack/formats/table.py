"""The whole table of formats, and what to tell the owner of a row that has none of them."""

import re
from collections.abc import Mapping
from typing import Any

from turnpack.coerce import is_empty, is_list, is_object, unquoted, word
from turnpack.errors import DataError, explain
from turnpack.formats.logs import LOG, find_bodies
from turnpack.formats.ordinary import CHOSEN, ORDINARY, QUESTIONS, has_no_turns
from turnpack.formats.preferences import PREFERENCES
from turnpack.formats.record import AS_PREFERENCES, LISTS, Format, Rank, Row, format_of, is_message
from turnpack.formats.traces import TRACES
from turnpack.limits import brief, listed

FORMATS = (*ORDINARY, LOG, *TRACES)
"""What a row may be. With `preferences=True`, it is one of `PREFERENCES` instead."""

SPEAKERS = ("role", "from", "sender", "speaker")  # beside `text`, these make it one message
_CHAT_KEY = re.compile("chat|conv|dialog|session|thread|ticket", re.IGNORECASE)


def find_format(row: Row, preferences: bool) -> Format:
    entry = format_of(row, PREFERENCES if preferences else FORMATS)
    if entry is None and not preferences and (bodies := find_bodies(row)):
        row |= bodies
        entry = format_of(row, FORMATS)
    if entry is None or entry.rank is Rank.TEXT:
        _refuse_single_message(row, SPEAKERS if entry else tuple(row))
    if entry is not None:
        return entry
    filled = {name: cell for name, cell in row.items() if not is_empty(cell)}
    empty = [name for name in row if name not in filled]
    found = listed(filled) + (f"; and, empty, {listed(empty)}" if empty else "")
    if preferences:
        raise DataError(
            explain("With {preferences} a row needs `chosen` and `rejected`, a `rejected_response` ", preferences=True)
            + f"beside its own answer, or a `label`. Its columns are: {found}. If one column always holds the better "
            + explain("answer, name it with {columns}. ", columns={"chosen": ..., "rejected": ...})
            + explain("If a column says which is better, choose by it in a {maker=}."),
            reason="no preference",
        )
    if (name := next((name for name in LISTS if name in row), None)) and has_no_turns(row):
        raise DataError(f"`{name}` is empty. Give it messages, or leave the row out.", reason="no messages")
    raise DataError(
        f"The row has no known shape. Its columns are: {found}. A row needs `messages`, `conversations`, `prompt` "
        "and `completion`, `instruction` and `output`, `question` and `answer`, `text`, or `input_ids`. "
        + (_advice_for_pair(filled) if is_pair(row) else _advice(filled)),
        reason="unknown shape",
    )


def is_pair(row: Row) -> bool:
    entry = format_of(row, PREFERENCES)
    return entry is not None and entry.rank > Rank.TEXT


def _refuse_single_message(row: Row, names: tuple[Any, ...]) -> None:
    """A column that names a speaker, in a row that holds no chat."""
    if role := next((name for name in names if word(row.get(name)).strip().lower() in row.roles), None):
        others = [str(name) for name in row if name != role]
        ids = (name for name in others if name.lower().endswith("id") and "mess" not in name.lower())
        key = next(filter(_CHAT_KEY.search, others), None) or next(ids, "your_column")
        naming = "" if role in ("role", "from") else explain(", and {columns}", columns={"role": role, "content": ...})
        raise DataError(
            f"The row is one message of a conversation, as {brief(role)} is {brief(row[role])}. To join the rows of "
            + explain("each conversation, name the column that they share, as in {group_by:fix}", group_by=key)
            + naming
            + ".",
            reason="single message",
        )


def _advice(cells: Mapping[str, Any]) -> str:
    if {"context", "question", "answers"} <= cells.keys():
        return explain("For SQuAD's columns, give {maker:fix}; for others, name yours with {columns=}.", maker="squad")
    lists = _lists_of_turns(cells)
    for name, roles in lists.items():
        if _asks(roles) and not {"system", "user", "human", "prompter"}.issuperset(roles[1:]):
            return explain("Name yours with {columns:fix}.", columns={"messages": name})
    asking = next((name for name, roles in lists.items() if _asks(roles)), None)
    answering = next((name for name, roles in lists.items() if not _asks(roles)), None)
    if not asking and not answering:
        columns = {"question": "your_column", "answer": "your_other_column"}
        return explain("Name yours with {columns}, or give a {maker=}.", columns=columns)
    asking = asking or next((name for name in QUESTIONS if name in cells), "your_question")
    return explain("Name yours with {columns}.", columns={"prompt": asking, "completion": answering or "your_answer"})


def _advice_for_pair(cells: Mapping[str, Any]) -> str:
    """Only a column that always holds the better answer can be named as the answer."""
    lists = _lists_of_turns(cells)
    chosen, prompt = (next((name for name in names if name in cells), "") for names in (CHOSEN, QUESTIONS))
    if _asks(lists.get(chosen, [])) and prompt not in lists:
        columns = {"messages": chosen}
    elif not chosen or not prompt:
        return AS_PREFERENCES + explain(" To train on the better answers alone, make messages of them with a {maker=}.")
    elif prompt in lists or chosen in lists:
        columns = {"prompt": prompt, "completion": chosen}
    else:
        columns = {"question": prompt, "answer": chosen}
    return explain("{} To train on the better answers alone, give {columns:fix}.", AS_PREFERENCES, columns=columns)


def _lists_of_turns(cells: Mapping[str, Any]) -> dict[str, list[str]]:
    """The roles in each column of messages: a list of them, JSON text, or an object that has `messages`."""
    lists = {}
    for name, cell in cells.items():
        turns: Any = held.get("messages") if is_object(held := unquoted(cell)) else held
        if is_list(turns) and len(turns) and all(map(is_object, turns)):
            roles = [(word(turn.get("role")) or word(turn.get("from"))).lower() for turn in turns]
            if is_message(turns[0]) or (roles[0] and ("text" in turns[0] or "parts" in turns[0])):
                lists[name] = roles
    return lists


def _asks(roles: list[str]) -> bool:
    return bool(roles) and roles[0] not in ("assistant", "gpt", "model")
