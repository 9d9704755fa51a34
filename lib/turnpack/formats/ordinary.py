"""The formats of a row that holds chats, text or ids, and the names of their columns. A new format is one entry."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from turnpack.coerce import (
    as_fields,
    as_list,
    as_number,
    as_text,
    is_blank,
    is_empty,
    is_list,
    is_object,
    respelled,
    spellings,
    word,
)
from turnpack.errors import DataError, explain
from turnpack.formats.messages.normalize import check_count
from turnpack.formats.messages.weights import WEIGHTS, Context
from turnpack.formats.record import LISTS, SKIP, Branch, Format, Rank, Record, Row, Turns, has_columns, is_message
from turnpack.formats.token_ids import TOKEN_ROWS
from turnpack.limits import MAX_MESSAGES, MAX_ROW_BYTES, MAX_VALUES, too_large, wrong_type
from turnpack.notes import Note

QUESTIONS = ("prompt", "instruction", "question", "query", "input")
# The columns of preference data, in the spellings of TRL, OpenAI, ms-swift, LLaMA-Factory and MedicalGPT.
CHOSEN = ("chosen", "preferred_output", "preferred_completion", "chosen_messages", "chosen_response", "response_chosen")
REJECTED = tuple(name.replace("chosen", "rejected").replace("preferred", "non_preferred") for name in CHOSEN)
LABELS = ("label", "kto_tag", "kto_label", "is_correct")

_BESIDE_MESSAGES = frozenset({
    *("solution", "*answer", "ground_truth*"),  # by which the answers were checked
    *("response_format", "stream_options", "web_search_options", "logit_bias"),  # the settings of a request
})  # fmt: skip
_OF_NODES = frozenset({
    "message_id", "parent_id", "user_id", "message_tree_id", "created_date", "lang", "review_count", "rank",
    "synthetic", "model_name", "detoxify", "emojis", "labels", "events", "tree_state", "deleted", "review_result",
})  # fmt: skip
_DELETED_REPLY = Note(
    "deleted reply", "A reply that is `deleted` or has a false `review_result` is left out, with all that follows it."
)


def exchange(name: str, question: str, answer: str, *harmless: str) -> Format:
    """The format of a row with a question in one column and its answer in another."""

    def read(row: Row) -> Turns:
        history, asked = take_question(row, question)
        if is_blank(reply := take_said(row, answer, may_be_one=True) if is_list(asked) else row.pop(answer)):
            raise empty(answer)
        return history + _joined(asked, reply, answer)

    return Format(name, (question, answer), read, harmless=frozenset(harmless))


def _message_list(name: str) -> Format:
    read, when = (lambda row: row.take(name, as_list)), (lambda row: not is_empty(row[name]))
    return Format("messages", (name,), read, when=when, rank=Rank.MESSAGES, harmless=_BESIDE_MESSAGES)


def _take_xlam(row: Row) -> Turns:
    return [{"role": "user", "content": row.pop("query")}, {"role": "assistant", "tool_calls": row.pop("answers")}]


def _take_completion(row: Row) -> Turns:
    """`prompt` and `completion`. Two strings use no template."""
    if not is_list(row.peek("completion")) or (prompt := take_request(row, "prompt")) is None:
        prompt = take_said(row, "prompt")
    completion = take_said(row, "completion", may_be_one=is_list(prompt))
    row.passage = None if is_list(prompt) else ""
    if is_list(prompt) or is_list(completion):
        return _take_history(row) + _joined(prompt, completion, "completion")
    texts = {"prompt": as_text(prompt, "`prompt`"), "completion": as_text(completion, "`completion`")}
    if len(texts["prompt"]) + len(texts["completion"]) > MAX_ROW_BYTES:
        raise too_large()
    return texts


def take_request(row: Row, name: str) -> list[Any] | None:
    """The messages of a prompt that is a request, as in OpenAI's pairs. Its other keys become columns."""
    if not is_object(request := row.peek(name)) or "messages" not in request:
        return None
    turns = as_list((fields := row.take_object(name)).pop("messages", None), "`messages`")
    row.update(fields)
    return turns


def take_said(row: Row, name: str, *, may_be_one: bool = False) -> Any:
    """A column that holds text or messages. JSON text is decoded only if it holds messages: it may be an answer."""
    if isinstance(cell := row[name], str) and cell[:1] in "[{" and ('"role"' in cell or '"from"' in cell):
        held = row.peek(name)
        if all(map(is_message, held)) if isinstance(held, list) else may_be_one and is_message(held):
            cell = held
    del row[name]
    return cell


def take_question(row: Row, name: str) -> tuple[list[Any], Any]:
    """The messages of `history`, and the question: messages, or text with the row's instruction and passages."""
    history = _take_history(row)
    if is_list(asked := take_said(row, name)):
        return history, as_list(asked, f"`{name}`")
    texts = [asked := as_text(asked, f"`{name}`")]
    row.passage = "context" if is_empty(row.get("context")) else ""
    for other, cell in row.take_those(("input", "context")).items():
        try:
            texts.append("" if is_empty(cell) else as_text(cell, f"`{other}`"))
        except DataError as error:
            advice = explain(" To train without it, give {ignore:fix}.", ignore=[*row.ignored, other])
            raise DataError(error.args[0] + advice, reason=error.reason) from None
    for other, place in ("instruction", 0), ("question", len(texts) + 1):  # unless one repeats the other
        if other in row and (text := word(row[other]).strip()) not in asked and not (asked and asked in text):
            texts.insert(place, as_text(row.pop(other), f"`{other}`"))
    if is_blank(asked := "\n".join(filter(None, texts))):
        raise empty(name)
    return history, asked


def empty(name: str) -> DataError:
    return DataError(f"`{name}` is empty. Fill it, or leave the row out.", reason="no content")


def _joined(asked: Any, reply: Any, answer: str) -> list[Any]:
    """Either side is a text or messages. Answers on the first side are there to be read, not trained."""
    before = list(asked) if is_list(asked) else [{"role": "user", "content": as_text(asked, "`prompt`")}]
    check_count(len(before))
    if isinstance(reply, str) or not (is_list(reply) or is_message(reply)):
        return [*map(Context, before), {"role": "assistant", "content": as_text(reply, f"`{answer}`")}]
    check_count(len(after := as_list(reply, f"`{answer}`") if is_list(reply) else [reply]))
    said = list(map(_role_and_text, before)) if len(after) >= len(before) else [None]
    for start in 0, 1:  # preference data repeats the prompt before its answer, at times after a system message
        if None not in said and list(map(_role_and_text, after[start : start + len(said)])) == said:
            return [*map(Context, after[: start + len(said)]), *after[start + len(said) :]]
    return [*map(Context, before), *after]


def _role_and_text(message: Any) -> tuple[str, str] | None:
    match message:
        case {"role": str(role), "content": str(text)} | {"from": str(role), "value": str(text)}:
            return "user" if role == "human" else role, text
    return None


def _take_history(row: Row) -> list[Any]:
    pairs = row.take("history", as_list) or []
    check_count(2 * len(pairs) + 2)
    messages = []
    for pair in pairs:
        if not is_list(pair) or len(pair) != 2:
            raise wrong_type("An item of `history`", pair, "a pair of a question and its answer")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return messages


def _is_node(node: Any) -> bool:
    """Whether it is a message of one of OpenAssistant's trees, with its `replies` or as a row of the flat table."""
    role = word(node.get("role")) if is_object(node) and "text" in node else ""
    return role == "prompter" or (role in ("assistant", "user") and ("replies" in node or "parent_id" in node))


def _take_root(row: Row) -> tuple[Branch, ...]:
    if "replies" not in row or not is_empty(row.get("parent_id")):
        text = "The row is one message of a tree. To join the rows of each tree, name the column that they share, as in"
        raise DataError(explain("{} {group_by:fix}.", text, group_by="message_tree_id"), reason="single message")
    removal = {name: row[name] for name in ("deleted", "review_result") if name in row}
    return tuple(map(Branch, _paths(row.take_those(("role", "text", "replies")) | removal, row)))


def _paths(root: Any, row: Record) -> Iterator[list[Any]]:
    """The messages from the root to each last answer. An answer that paths share is trained in the first alone."""
    if _is_removed(root):
        text = "The tree's prompt is `deleted` or failed its review, so " + SKIP + "."
        raise DataError(text, reason="deleted prompt")
    path: list[dict[Any, Any]] = []
    stack, visited, written = [(root, 0)], 0, 0
    trained, is_new, is_first = 0, False, True  # `trained` messages at the start of `path` were in an earlier one
    while stack:
        node, depth = stack.pop()
        given = (message := row.inner(node, "message")).take("replies", as_list) or []
        replies = [reply for reply in given if not _is_removed(reply)]
        row.notes += [_DELETED_REPLY] * (len(replies) < len(given))
        message.leave(_OF_NODES)
        path[depth:], trained = [dict(message)], min(trained, depth)
        is_new = is_new or word(message.get("role")) == "assistant"
        visited += 1 + len(replies)
        stack += [(reply, depth + 1) for reply in reversed(replies)]
        if not replies and (is_new or (is_first and not stack)):
            yield [*map(_untrained, path[:trained]), *path[trained:]]
            trained, is_new, is_first, written = len(path), False, False, written + len(path)
        if visited > 2 * MAX_MESSAGES or written > MAX_VALUES:
            found = f"The tree has over {MAX_MESSAGES:,} messages, or paths too long. Split it."
            raise DataError(found, reason="too large")


def _is_removed(reply: object) -> bool:
    fields = as_fields(reply, "A reply")
    return as_number(fields.get("deleted")) == 1 or as_number(fields.get("review_result")) == 0


def _untrained(message: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in message.items() if key not in WEIGHTS} | {"weight": 0.0}


EXCHANGES = (
    exchange("Alpaca", "instruction", "output", "text"),
    exchange("Dolly", "instruction", "response", "text"),
    exchange("question", "question", "answer"),
    *(exchange("question", asked, "response") for asked in ("question", "prompt", "query")),
    exchange("question", "query", "answer"),
    exchange("question", "input", "output"),
)
_CHATS = (
    *map(_message_list, LISTS),
    Format("completion", ("prompt", "completion"), _take_completion),
    *EXCHANGES,
    Format("xLAM", ("query", "answers"), _take_xlam, when=lambda row: has_columns(row, "query", "answers", "tools")),
)
ORDINARY = (
    *_CHATS,
    Format("tree", ("role", "text"), _take_root, when=_is_node, harmless=_OF_NODES),
    Format(
        "tree",
        ("prompt",),
        lambda row: tuple(map(Branch, _paths(row.take("prompt"), row))),
        when=lambda row: _is_node(row.peek("prompt")),
    ),
    Format(
        "text",
        ("text",),
        lambda row: {"text": as_text(row.pop("text"), "`text`")},
        when=lambda row: has_columns(row, "text") and has_no_turns(row),  # beside turns, it is those in a template
        rank=Rank.TEXT,
        harmless=frozenset({"label", "meta", "metadata"}),  # where corpora keep the measures of their filters
    ),
    *TOKEN_ROWS,
)

TURN_COLUMNS = frozenset(name for entry in _CHATS for name in entry.needs)
COLUMNS = TURN_COLUMNS | {
    *("context", "text", "history", "system", "system_prompt", "tools", "functions", "chat_template_kwargs"),
    *("train_turns", "image", "images", "video", "videos", "audio", "audios"),
}
_SPELLINGS = spellings([*COLUMNS, *CHOSEN, *REJECTED, *LABELS])


def has_no_turns(cells: Mapping[str, Any]) -> bool:
    return all(is_empty(cells[name]) for name in TURN_COLUMNS.intersection(cells))


def column_name(name: Any) -> Any:
    return respelled(name, _SPELLINGS)


def fold_names(row: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """The row, or a copy in which the columns that turnpack knows are spelled its way."""
    if are_folded(tuple(row)):
        return row
    cells: dict[str, Any] = {}
    for name, cell in row.items():
        if cells.get(key := column_name(name)) is None:
            cells[key] = cell
        elif cell is not None:
            raise DataError(f"Two columns are named {key!r}, letter case aside. Rename one.", reason="unknown shape")
    return cells


@functools.lru_cache(256)
def are_folded(names: tuple[Any, ...]) -> bool:
    return all(column_name(name) == name for name in names)
