"""Recognises a row's shape by its columns, and takes the columns that it uses out of the row."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from turnpack.errors import DataError
from turnpack.rows.limits import checked_text, parse_json, wrong_type

_LISTS = ("messages", "conversations", "conversation")
_EXCHANGES = (  # the question, the answer, and where a passage may stand
    ("instruction", "output", ("input", "context")),
    ("instruction", "response", ("input", "context")),
    ("question", "answer", ("context",)),
    ("question", "response", ("context",)),
    ("prompt", "response", ("context",)),
    ("query", "response", ("context",)),
    ("input", "output", ()),
)
COLUMNS = frozenset({
    *_LISTS,
    *(name for question, answer, passages in _EXCHANGES for name in (question, answer, *passages)),
    *("completion", "answers", "text", "history", "system", "system_prompt"),
    *("tools", "functions", "chat_template_kwargs", "image", "images", "problem", "generated_solution"),
})  # fmt: skip


def fold_names(row: Mapping[Any, Any]) -> dict[str, Any]:
    """A copy of the row in which the columns that turnpack knows are in lower case."""
    if COLUMNS.issuperset(row):
        return dict(row)
    cells: dict[str, Any] = {}
    for name, cell in row.items():
        folded = name.strip().lower() if isinstance(name, str) else name
        key = folded if folded in COLUMNS else name
        if cells.get(key) is not None and cell is not None:
            raise DataError(f"Two columns are named {key!r}, letter case aside. Rename one.", reason="unknown shape")
        if cells.get(key) is None:
            cells[key] = cell
    return cells


def take_turns(cells: dict[str, Any]) -> list[Any] | dict[str, str]:
    """The row's messages as it spells them, or its texts if it needs no template."""
    for name in _LISTS:
        if not is_blank(cells.get(name)):
            return as_list(cells.pop(name), f"`{name}`")
    if _has(cells, "prompt", "completion"):
        prompt, completion = _maybe_messages(cells.pop("prompt")), _maybe_messages(cells.pop("completion"))
        if _is_list(prompt) or _is_list(completion):
            return _context(prompt) + _reply(completion)
        return {"prompt": _text(prompt, "prompt"), "completion": _text(completion, "completion")}
    for question, answer, passages in _EXCHANGES:
        if _has(cells, question, answer):
            return _history(cells) + _exchange(cells, question, answer, passages)
    if _has(cells, "query", "answers", "tools"):
        calls = {"role": "assistant", "tool_calls": cells.pop("answers")}
        return [{"role": "user", "content": cells.pop("query")}, calls]
    if _has(cells, "text") and not any(name in cells for name in ("instruction", "question", "prompt", *_LISTS)):
        return {"text": _text(cells.pop("text"), "text")}
    raise _unknown(cells)


def is_blank(cell: object) -> bool:
    """Arrow gives null for a column that a row lacks, and CSV an empty string."""
    return cell is None or (isinstance(cell, str) and not cell.strip())


def as_list(value: Any, what: str) -> list[Any]:
    """A list, however it is held: as a tuple, as an array from pandas, or as JSON in a string."""
    if isinstance(value, str):
        value = parse_json(value, what)
    if not _is_list(value):
        raise wrong_type(what, value, "a list")
    return list(value)


def _has(cells: Mapping[str, Any], *names: str) -> bool:
    return all(cells.get(name) is not None for name in names)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _maybe_messages(cell: Any) -> Any:
    """A list of messages, if this cell holds one as JSON; else the cell."""
    if isinstance(cell, str) and cell[:1] == "[" and '"role"' in cell:
        try:
            parsed = parse_json(cell, "The cell")
        except DataError:
            return cell
        if all(isinstance(item, dict) and "role" in item for item in parsed):
            return parsed
    return cell


def _text(cell: object, name: str) -> str:
    if isinstance(cell, str):
        return checked_text(str.__str__(cell))
    if isinstance(cell, float | np.number) and cell == cell:  # pandas writes NaN for an empty cell
        return str(cell)
    if type(cell) is int and cell.bit_length() < 1000:
        return str(cell)
    raise wrong_type(f"`{name}`", cell, "a string")


def _context(prompt: Any) -> list[Any]:
    """A prompt as messages. Answers inside it are there to be read, not trained."""
    if not _is_list(prompt):
        return [{"role": "user", "content": _text(prompt, "prompt")}]
    return [{"weight": 0, **message} if _is_answer(message) else message for message in prompt]


def _is_answer(message: object) -> bool:
    role = message.get("role", message.get("from")) if isinstance(message, Mapping) else None
    return isinstance(role, str) and role.lower() not in ("user", "system", "tool")


def _reply(answer: Any, name: str = "completion") -> list[Any]:
    return list(answer) if _is_list(answer) else [{"role": "assistant", "content": _text(answer, name)}]


def _exchange(cells: dict[str, Any], question: str, answer: str, passages: tuple[str, ...]) -> list[Any]:
    asked, reply = _maybe_messages(cells.pop(question)), _reply(cells.pop(answer), answer)
    if _is_list(asked):
        return _context(asked) + reply
    texts = [_text(asked, question)]
    for name in passages:
        if not is_blank(passage := cells.pop(name, None)):
            texts.append(_text(passage, name))
    return [{"role": "user", "content": "\n".join(filter(None, texts))}, *reply]


def _history(cells: dict[str, Any]) -> list[Any]:
    history = cells.pop("history", None)
    messages = []
    for pair in [] if is_blank(history) else as_list(history, "`history`"):
        if not _is_list(pair) or len(pair) != 2:
            raise wrong_type("An item of `history`", pair, "a pair of a question and its answer")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return messages


def _unknown(cells: Mapping[str, Any]) -> DataError:
    found = ", ".join(f"{name!r:.40}{' (empty)' * is_blank(cell)}" for name, cell in list(cells.items())[:20])
    first, second = [*list(cells)[:2], "your_question", "your_answer"][:2]
    return DataError(
        f"The row has no known shape. Its columns are: {found or 'none'}. A row needs `messages`, "
        "`conversations`, `prompt` and `completion`, `instruction` and `output`, `question` and `answer`, or "
        f"`text`. Name yours with columns={{'question': {first!r:.40}, 'answer': {second!r:.40}}}, or give a maker=.",
        reason="unknown shape",
    )
