"""What to tell the owner of a row whose shape is not known."""

from collections.abc import Mapping
from typing import Any

from turnpack.errors import DataError
from turnpack.rows.coerce import is_empty, is_list, unquoted, word
from turnpack.rows.formats.row_format import AS_PREFERENCES, CHOSEN, is_message, preference_name
from turnpack.rows.limits import brief, listed

_PROMPTS = ("instruction", "prompt", "question", "query", "input")


def unknown_shape(cells: Mapping[str, Any]) -> DataError:
    filled = {name: cell for name, cell in cells.items() if not is_empty(cell)}
    empty = [name for name in cells if name not in filled]
    found = listed(filled) + (f"; and, empty, {listed(empty)}" if empty else "")
    return DataError(
        f"The row has no known shape. Its columns are: {found}. A row needs `messages`, `conversations`, `prompt` "
        f"and `completion`, `instruction` and `output`, `question` and `answer`, `text`, or `input_ids`. "
        f"{_advice(filled)}",
        reason="unknown shape",
    )


def _advice(cells: Mapping[str, Any]) -> str:
    if {"context", "question", "answers"} <= cells.keys():
        return "For SQuAD's columns, give maker='squad'; for others, name yours with columns=."
    lists = {name: turns for name, cell in cells.items() if (turns := _turns(cell))}
    if preferred := next((name for known in CHOSEN for name in cells if preference_name(name) == known), None):
        return f"{AS_PREFERENCES} {_for_preferences(cells, preferred, lists)}"
    if "chosen_ids" in cells:
        return AS_PREFERENCES
    for name, turns in lists.items():
        if _asks(turns) and _answers(turns) and "rejected" not in word(name):
            return f"Name yours with columns={{'messages': {brief(name)}}}."
    asking = next((brief(name) for name, turns in lists.items() if _asks(turns)), None)
    answering = next((brief(name) for name, turns in lists.items() if not _asks(turns)), None)
    if asking or answering:
        asking = asking or next((repr(name) for name in _PROMPTS if name in cells), "'your_question'")
        return f"Name yours with columns={{'prompt': {asking}, 'completion': {answering or repr('your_answer')}}}."
    return "Name yours with columns={'question': 'your_column', 'answer': 'your_other_column'}, or give a maker=."


def _for_preferences(cells: Mapping[str, Any], preferred: str, lists: Mapping[str, list[Any]]) -> str:
    prompt = next((name for name in _PROMPTS if name in cells), None)
    if _asks(lists.get(preferred, [])) and prompt not in lists:
        columns = {"messages": preferred}
    elif prompt is None:
        return f"To train on the preferred answers alone, make messages of the prompt and {preferred!r} with a maker=."
    elif prompt == "instruction":
        columns = {"instruction": prompt, "output": preferred}
    elif prompt in lists or preferred in lists:
        columns = {"prompt": prompt, "completion": preferred}
    elif prompt == "input" or "input" not in cells:
        columns = {"question": prompt, "answer": preferred}
    else:
        columns = {"instruction": prompt, "output": preferred}
    return f"To train on the preferred answers alone, give columns={columns}."


def _turns(cell: Any) -> list[Any]:
    """The messages in a cell: a list of them, JSON text, or an object that has `messages`."""
    cell = unquoted(cell)
    cell = cell.get("messages") if isinstance(cell, Mapping) else cell
    return list(cell) if is_list(cell) and len(cell) and _is_turn(cell[0]) else []


def _is_turn(item: Any) -> bool:
    return is_message(item) or (bool(_role(item)) and ("text" in item or "parts" in item))


def _role(turn: object) -> str:
    return (word(turn.get("role")) or word(turn.get("from"))).lower() if isinstance(turn, Mapping) else ""


def _asks(turns: list[Any]) -> bool:
    return bool(turns) and _role(turns[0]) not in ("assistant", "gpt", "model")


def _answers(turns: list[Any]) -> bool:
    return any(_role(turn) not in ("system", "user", "human", "prompter") for turn in turns[1:])
