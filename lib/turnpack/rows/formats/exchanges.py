"""Rows with a question in one column and its answer in another: Alpaca, Dolly, TRL's completions and xLAM."""

import functools
from collections.abc import Mapping
from typing import Any

from turnpack.errors import DataError
from turnpack.notes import Note
from turnpack.rows.coerce import as_fields, as_list, as_text, is_blank, is_empty, is_list, unquoted
from turnpack.rows.formats.row_format import RowFormat, Turns, has_columns, is_message
from turnpack.rows.limits import MAX_ROW_BYTES, too_large, wrong_type
from turnpack.rows.messages.normalize import Context, check_count

QUESTIONS = ("instruction", "question", "prompt", "query", "input")
_PASSAGES = ("input", "context")


def exchange(question: str, answer: str) -> RowFormat:
    """The format of these two columns. `input` or `context` follows the question, and `history` precedes it."""
    return RowFormat((question, answer), functools.partial(_take_exchange, question, answer))


def is_xlam(cells: Mapping[str, Any]) -> bool:
    return has_columns(cells, "query", "answers", "tools")


def take_xlam(cells: dict[str, Any], notes: list[Note]) -> Turns:
    calls = {"role": "assistant", "tool_calls": cells.pop("answers")}
    return [{"role": "user", "content": cells.pop("query")}, calls]


def take_completion(cells: dict[str, Any], notes: list[Note]) -> Turns:
    """`prompt` and `completion`. Two strings use no template."""
    given = cells["prompt"]
    prompt, completion = _take_prompt(cells), maybe_messages(cells.pop("completion"))
    completion = _reply_to(given, prompt, completion)
    if is_list(prompt) or is_list(completion):
        return _history(cells) + _joined(prompt, completion, "prompt", "completion")
    texts = {"prompt": as_text(prompt, "`prompt`"), "completion": as_text(completion, "`completion`")}
    if len(texts["prompt"]) + len(texts["completion"]) > MAX_ROW_BYTES:
        raise too_large()
    return texts


def _take_prompt(cells: dict[str, Any]) -> Any:
    """In OpenAI's preference rows the prompt is a request, which holds the tools beside the messages."""
    prompt = cells.pop("prompt")
    request = unquoted(prompt) if is_list(maybe_messages(cells["completion"])) else prompt
    if isinstance(request, Mapping) and "messages" in request:
        cells |= as_fields(request, "`prompt`")
        return as_list(cells.pop("messages", None), "`messages`")
    return maybe_messages(prompt)


def maybe_messages(cell: Any) -> Any:
    """A list of messages, if this cell holds one as JSON; else the cell."""
    if not (isinstance(cell, str) and cell[:1] == "[" and ('"role"' in cell or '"from"' in cell)):
        return cell
    return parsed if isinstance(parsed := unquoted(cell), list) and all(map(is_message, parsed)) else cell


def _reply_to(given: Any, asked: Any, reply: Any) -> Any:
    """Where the question's messages were JSON text, as in a CSV file, the answer's are too."""
    if not (isinstance(given, str) and is_list(asked)):
        return reply
    return message if is_message(message := unquoted(reply)) else maybe_messages(reply)


def _joined(asked: Any, reply: Any, question: str, answer: str) -> list[Any]:
    """Either side is a text or messages. Answers on the first side are there to be read, not trained."""
    context: list[Any]
    if is_list(asked):
        check_count(len(asked))
        before, context = list(asked), list(map(Context, asked))
    else:
        before = context = [{"role": "user", "content": as_text(asked, f"`{question}`")}]
    if not is_list(reply) and not is_message(reply):
        return [*context, {"role": "assistant", "content": as_text(reply, f"`{answer}`")}]
    after = as_list(reply, f"`{answer}`") if is_list(reply) else [reply]
    check_count(len(after))
    said = list(map(_said, before))
    for start in 0, 1:  # preference data repeats the prompt before its answer, at times after a system message
        if None not in said and list(map(_said, after[start : start + len(said)])) == said:
            return [*map(Context, after[: start + len(said)]), *after[start + len(said) :]]
    return context + after


def _said(message: Any) -> tuple[str, str] | None:
    match message:
        case {"role": str(role), "content": str(text)} | {"from": str(role), "value": str(text)}:
            return "user" if role == "human" else role, text
    return None


def take_question(cells: dict[str, Any], question: str, answer: str) -> list[Any]:
    """The messages that come before the answer, which stands in the column `answer`."""
    history, asked = _history(cells), _asked(cells, question, answer)
    return history + (as_list(asked, f"`{question}`") if is_list(asked) else [{"role": "user", "content": asked}])


def _take_exchange(question: str, answer: str, cells: dict[str, Any], notes: list[Note]) -> Turns:
    history, given, reply = _history(cells), cells[question], cells.pop(answer)
    asked = _asked(cells, question, answer)
    if is_blank(reply := _reply_to(given, asked, reply)):
        raise _empty(answer)
    return history + _joined(asked, reply, question, answer)


def _asked(cells: dict[str, Any], question: str, answer: str) -> Any:
    """The question's messages, or its text with any passage after it."""
    if is_list(asked := maybe_messages(cells.pop(question))):
        return asked
    texts = [as_text(asked, f"`{question}`")]
    for name in _PASSAGES:
        if name in cells and not is_empty(passage := cells.pop(name)):
            texts.append(as_text(passage, f"`{name}`"))
    if cells and question != "instruction":
        _refuse_second_question(cells, question, answer, texts[0])
    if is_blank(asked := "\n".join(filter(None, texts))):
        raise _empty(question)
    return asked


def _empty(name: str) -> DataError:
    return DataError(f"`{name}` is empty. Fill it, or leave the row out.", reason="no content")


def _refuse_second_question(cells: Mapping[str, Any], question: str, answer: str, text: str) -> None:
    for name in QUESTIONS:
        if isinstance(other := cells.get(name), str) and other.strip() not in text and text not in other:
            raise DataError(
                f"Both `{name}` and `{question}` may be what the user says. To read both, one after the other, give "
                f"columns={ {'instruction': name, 'input': question, 'output': answer} }. To read one, name only "
                "that as 'question', beside the 'answer'.",
                reason="unknown shape",
            )


def _history(cells: dict[str, Any]) -> list[Any]:
    if "history" not in cells or is_blank(history := cells.pop("history")):
        return []
    pairs, messages = as_list(history, "`history`"), []
    check_count(2 * len(pairs) + 2)
    for pair in pairs:
        if not is_list(pair) or len(pair) != 2:
            raise wrong_type("An item of `history`", pair, "a pair of a question and its answer")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return messages
