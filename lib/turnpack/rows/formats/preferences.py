"""Rows of preference data. A pair becomes two rows of an ordinary format, and a labelled answer becomes one."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from turnpack.errors import DataError
from turnpack.fields import Preference
from turnpack.notes import Note
from turnpack.rows.coerce import (
    as_fields,
    as_list,
    as_text,
    is_blank,
    is_empty,
    is_list,
    unquoted,
)
from turnpack.rows.formats.exchanges import maybe_messages, take_question
from turnpack.rows.formats.registry import LISTS, fold_names, take_turns
from turnpack.rows.formats.row_format import CHOSEN, LABELS, REJECTED, Turns, has_columns, is_message, preference_name
from turnpack.rows.formats.transcripts import is_transcript, read_transcripts
from turnpack.rows.limits import brief, listed
from turnpack.rows.media.kinds import MEDIA_COLUMNS
from turnpack.rows.messages.dialects import swift
from turnpack.rows.messages.normalize import Context, check_count, normalize_messages
from turnpack.rows.messages.weights import Scaled, as_number

_PROMPTS = ("prompt", "instruction", "question", "query", "input")
_ONLY_IN_CHATS = ("system", "system_prompt", "history", "tools", "functions", "input", "context", *MEDIA_COLUMNS)
_OF_ONE_SIDE = {f"rejected_{name}": name for name in ("images", "videos", "audios", "tools")}  # ms-swift's
_EMPTY_ANSWER = Note("empty answer in a pair", "Only its stop token is trained. If the answer is missing, add it.")
_Roles = Mapping[str, str]


class Side(NamedTuple):
    """One answer with its prompt and the row's other columns, as a row that `Normalize` can read."""

    row: dict[str, Any]
    preference: Preference


def sides_of(row: Mapping[str, Any], roles: _Roles, notes: list[Note]) -> list[Side]:
    """The chosen side and then the rejected one, or the one answer that has a label.

    `roles` gives the role that each name stands for.
    """
    cells = fold_names(row)
    for name in list(cells):
        if (known := preference_name(name)) != name and is_blank(cells.get(known)):
            cells[known] = cells.pop(name)
    if has_columns(cells, "prompt_ids", "chosen_ids", "rejected_ids") and _column(cells, REJECTED) is None:
        prompt = {"prompt_ids": cells.pop("prompt_ids")}
        answers = cells.pop("chosen_ids"), cells.pop("rejected_ids")
        pair: Sequence[Turns] = [prompt | {"completion_ids": ids} for ids in answers]
    elif (rejected := _rejected_column(cells)) is not None:
        pair = _take_pair(cells, rejected, roles, notes)
    elif (label := _column(cells, LABELS)) is not None:
        preference = Preference(_is_desirable(label, cells.pop(label)))
        return [Side(_as_row(_take_labelled(cells, roles, notes), cells), preference)]
    else:
        raise DataError(
            f"With preferences=True a row needs `chosen` and `rejected`, a `rejected_response` beside its own answer, "
            f"or a `label`. This one has {listed(name for name, cell in cells.items() if not is_empty(cell))}. Name "
            "your columns with columns={'chosen': ..., 'rejected': ...}, or prepare such rows without preferences=.",
            reason="no preference",
        )
    return [Side(_as_row(turns, cells), Preference(place == 0, place, 2)) for place, turns in enumerate(pair)]


def _as_row(turns: Turns, cells: Mapping[str, Any]) -> dict[str, Any]:
    """The columns of other formats that are left, such as a copy of the chosen messages, must not win over `turns`."""
    others = {name: cell for name, cell in cells.items() if name not in LISTS}
    return others | (turns if isinstance(turns, dict) else {"messages": turns})


def _column(cells: Mapping[str, Any], names: Sequence[str]) -> str | None:
    return next((name for name in names if name in cells and not is_empty(cells[name])), None)


def _rejected_column(cells: Mapping[str, Any]) -> str | None:
    """An empty text is an answer too, if there is a chosen one beside it."""
    empty = (name for name in REJECTED if isinstance(cells.get(name), str) and _column(cells, CHOSEN))
    return _column(cells, REJECTED) or next(empty, None)


def _is_desirable(name: str, label: Any) -> bool:
    if (number := as_number(label)) not in (0, 1):
        text = f"`{name}` is {brief(label)}. Make it true for an answer to learn from, and false for one to avoid."
        raise DataError(text, reason="bad label")
    return bool(number)


def _take_labelled(cells: dict[str, Any], roles: _Roles, notes: list[Note]) -> Turns:
    """The label is about the completion, or about the last answer of a list of messages. The rest is its prompt."""
    is_message_list = _column(cells, LISTS) is not None
    turns = take_turns(cells, notes)
    if isinstance(turns, dict):
        return turns
    turns = _one_message_each(turns)
    if is_message_list:
        count = len(_before_last_answer(turns, roles))
    else:
        in_prompt = [isinstance(turn, Context) for turn in turns]
        in_prompt = in_prompt if any(in_prompt) else [_role(turn, roles) == "user" for turn in turns]
        count = max((index + 1 for index, is_in in enumerate(in_prompt) if is_in), default=0)
    return [*(Scaled(turn, 0.0) for turn in turns[:count]), *turns[count:]]


def _take_pair(cells: dict[str, Any], rejected_name: str, roles: _Roles, notes: list[Note]) -> Sequence[Turns]:
    for name, shared in _OF_ONE_SIDE.items():
        if not is_empty(own := cells.pop(name, None)) and repr(own) != repr(cells.get(shared)):
            text = f"`{name}` gives the rejected answer another prompt than the chosen one. Leave such rows out."
            raise DataError(text, reason="no common prompt")
    chosen_name = _column(cells, CHOSEN) or next((name for name in CHOSEN if has_columns(cells, name)), None)
    rejected = _answer(cells.pop(rejected_name), rejected_name, notes)
    if chosen_name is None:
        return _with_own_answer(cells, rejected_name, rejected, roles, notes)
    chosen = _answer(cells.pop(chosen_name), chosen_name, notes)

    for name in "input", "prompt":  # OpenAI's prompt is a request, which holds the tools beside the messages
        if isinstance(request := unquoted(cells.get(name)), Mapping) and "messages" in request:
            del cells[name]
            cells |= as_fields(request, f"`{name}`")
    source = _column(cells, (*LISTS, *_PROMPTS))
    if source == "input" and "instruction" in cells:
        source = "instruction"
    prompt = None if source is None else maybe_messages(cells[source])
    if isinstance(chosen, str) and isinstance(rejected, str) and source in (None, "prompt") and not is_list(prompt):
        return _texts(cells, chosen, rejected, notes)

    answers = [_messages(side, is_json=source in LISTS or is_list(prompt)) for side in (chosen, rejected)]
    are_whole = any(_has_prompt(side, roles) for side in answers) and (source in LISTS or not is_list(prompt))
    if source is None or are_whole:
        if source in _PROMPTS and isinstance(prompt, str):
            _note_unused_prompt(source, prompt, _said(answers[0], roles), notes)
        return answers
    if source in LISTS:
        before = _without_answer(as_list(cells.pop(source), f"`{source}`"), source, answers, roles)
    else:
        before = take_question(cells, source, chosen_name)
    return [side if _repeats(before, side, roles) else before + side for side in answers]


def _answer(cell: Any, name: str, notes: list[Note]) -> str | list[Any]:
    """One side as its text or its messages."""
    cell = maybe_messages(cell)
    if isinstance(cell, Mapping):
        cell = cell.get("messages", cell if all(map(is_list, cell.values())) else [cell])
    elif not is_list(cell):
        notes += [_EMPTY_ANSWER] * is_blank(cell)
        return as_text(cell, f"`{name}`")
    check_count(len(turns := as_list(cell, f"`{name}`")))
    return turns


def _messages(answer: str | list[Any], *, is_json: bool) -> list[Any]:
    """Where the prompt's messages may have been JSON text, as in a CSV file, the answer's may be too."""
    if not isinstance(answer, str):
        return answer
    if is_json and is_message(message := unquoted(answer)):
        return [message]
    return [{"role": "assistant", "content": answer}]


def _with_own_answer(
    cells: dict[str, Any], name: str, rejected: str | list[Any], roles: _Roles, notes: list[Note]
) -> Sequence[Turns]:
    """ms-swift's row is the chosen conversation, with a rejected answer in the place of its last."""
    try:
        chosen = take_turns(cells, notes)
    except DataError as error:
        if error.reason != "unknown shape":
            raise
        text = f"The row has `{name}`, but no `chosen` and no answer of its own. Fill it, or name yours with columns=."
        raise DataError(text, reason="no preference") from None
    if isinstance(chosen, dict):
        if "completion" not in chosen:
            raise DataError(
                f"The row has `{name}`, but no prompt. Name yours with columns=.", reason="no common prompt"
            )
        return [chosen, chosen | {"completion": as_text(rejected, f"`{name}`")}]
    answer = _messages(rejected, is_json=True)
    return [chosen, answer if _has_prompt(answer, roles) else _before_last_answer(chosen, roles) + answer]


def _texts(cells: dict[str, Any], chosen: str, rejected: str, notes: list[Note]) -> Sequence[Turns]:
    """As in TRL, strings use no template, and without a `prompt` they begin with it. Transcripts are chats."""
    if not is_blank(prompt := cells.pop("prompt", None)):
        prompt = as_text(prompt, "`prompt`")
    elif is_transcript(chosen) and is_transcript(rejected):
        return read_transcripts(chosen, rejected, notes)
    elif prompt := os.path.commonprefix([chosen, rejected]).removesuffix(" "):
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    else:
        raise DataError(
            f"The two answers have no common prompt, and no known column holds one. The others are: {listed(cells)}. "
            "Name yours with columns={'question': ...}.",
            reason="no common prompt",
        )
    for name in _ONLY_IN_CHATS:
        if not is_empty(cell := cells.get(name)) and not (name in ("input", "context") and str(cell) in prompt):
            raise DataError(
                f"A pair of strings is plain text without a template, so its `{name}` would be lost. Make it a chat "
                f"with columns={{'question': 'prompt'}}, or set that column aside with "
                f"columns={{'original_{name}': {name!r}}}.",
                reason="unknown shape",
            )
    return [{"prompt": prompt, "completion": answer} for answer in (chosen, rejected)]


def _note_unused_prompt(name: str, prompt: str, said: Sequence[tuple[Any, ...]], notes: list[Note]) -> None:
    """Sides that hold their own prompt need no other. UltraFeedback repeats its question in a column."""
    contents = [[{"text": content}] if isinstance(content, str) else content for _, content in said]
    if not any(prompt.strip() in part.get("text", "") for parts in contents for part in parts):
        warning = "The two sides begin with a prompt of their own, so this one is not shown to the model."
        notes.append(Note(f"unused column {brief(name)}", warning))


def _without_answer(turns: list[Any], name: str, answers: Sequence[list[Any]], roles: _Roles) -> list[Any]:
    """A list of messages beside a pair is its prompt. Some data sets add one of the two answers to it."""
    before = _before_last_answer(turns, roles)
    own = _one_message_each(turns)[len(before) :]
    if own and not any(_said(own, roles) == _said(answer, roles) for answer in answers):
        text = f"`{name}` ends with an answer that is neither the chosen nor the rejected one. Remove it."
        raise DataError(text, reason="unknown shape")
    return before


def _repeats(prompt: list[Any], side: list[Any], roles: _Roles) -> bool:
    """Whether a side begins with the prompt, at times after a system message."""
    if not _has_prompt(side, roles):
        return False
    asked, said = _said(prompt, roles), _said(side, roles)
    return any(said[start : start + len(asked)] == asked for start in (0, 1))


def _has_prompt(side: list[Any], roles: _Roles) -> bool:
    return _role(_one_message_each(side[:1])[0], roles) in ("system", "user")


def _before_last_answer(turns: list[Any], roles: _Roles) -> list[Any]:
    before = _one_message_each(turns)
    while before and _role(before[-1], roles) == "assistant":
        before.pop()
    return before


def _one_message_each(turns: list[Any]) -> list[Any]:
    check_count(len(turns))
    return [said for turn in turns for said in (isinstance(turn, Mapping) and swift.exchange(turn)) or [turn]]


def _said(turns: list[Any], roles: _Roles) -> list[tuple[Any, ...]]:
    return [(message["role"], message["content"]) for message in normalize_messages(turns, roles, [])[0]]


def _role(turn: Any, roles: _Roles) -> str:
    """Empty for a message that cannot be read. That is refused later, with its number."""
    try:
        return str(_said([turn], roles)[-1][0])
    except DataError:
        return ""
