"""A request to a provider, alone or logged with its response, as a row of messages."""

from collections.abc import Mapping
from typing import Any

from turnpack.errors import DataError
from turnpack.notes import Note
from turnpack.rows.coerce import as_fields, as_list, is_blank, is_empty, unquoted, word
from turnpack.rows.formats.registry import TURN_COLUMNS, fold_names
from turnpack.rows.messages.providers import REQUESTS, bedrock, take_reply

_REQUESTS = ("request", "body", "params")  # the last two are those of OpenAI's and Anthropic's batches
_TURNS = ("messages", "contents", "input")
_OTHER_SHAPES = TURN_COLUMNS - {"input", "output", "response", "conversation"} | {"preferred_output", "chosen"}
LOGGED = frozenset({
    *_REQUESTS, "contents", "input", "output", "response", "choices", "candidates", "content", "toolConfig",
    "result",
})  # fmt: skip
"""A row without any of these columns needs no `open_log`."""


def open_log(cells: dict[str, Any], notes: list[Note]) -> None:
    """If the row is a provider's log, gives it `messages` that end with the response's. Other rows stay as they are."""
    is_request = False
    if all(is_empty(cells[name]) for name in _OTHER_SHAPES.intersection(cells)):
        is_request = _unwrap_request(cells)
        for read in REQUESTS:
            if is_empty(cells.get("messages")):
                read(cells, notes)
    if is_empty(cells.get("messages")):
        return
    bedrock.request(cells, notes)
    turns = as_list(cells["messages"], "`messages`")
    if turns and isinstance(turns[-1], Mapping) and word(turns[-1].get("role")) in ("assistant", "model"):
        if is_request and _take_response(dict(cells), []):
            raise DataError(
                "The request ends with the start of an answer, which the response goes on from. Join the two in a "
                "maker=, or leave such rows out with on_error='skip'.",
                reason="unknown shape",
            )
    elif answer := _take_response(cells, notes):
        cells["messages"] = turns + answer


def _unwrap_request(cells: dict[str, Any]) -> bool:
    """Makes columns of the keys of a request that stands in one column."""
    match unquoted(cells.get("input")), unquoted(cells.get("output")):  # Bedrock's logs of invocations
        case {"inputBodyJson": request}, {"outputBodyJson": response}:
            del cells["input"], cells["output"]
            cells |= {"request": request, "response": response}
    if not all(is_empty(cells.get(name)) for name in (*_TURNS, "text")):
        return False
    for name in _REQUESTS:
        request = unquoted(cells.get(name))
        if isinstance(request, Mapping) and any(request.get(key) is not None for key in _TURNS):
            del cells[name]
            cells |= fold_names(as_fields(request, f"`{name}`"))
            return True
    return False


def _take_response(cells: dict[str, Any], notes: list[Note]) -> list[Any] | None:
    """The messages of a response that stands in a column, or whose keys stand beside the request's."""
    match unquoted(cells.get("result")):  # of one of Anthropic's batches
        case {"type": "succeeded", "message": {**message}} if turns := take_reply(message, notes):
            del cells["result"]
            return turns
    for name in "response", "output":
        if isinstance(response := unquoted(cells.get(name)), Mapping):
            body = response if is_blank(response.get("body")) else unquoted(response["body"])  # as in a batch's results
            if isinstance(body, Mapping) and (turns := take_reply(dict(body), notes)):
                del cells[name]
                return turns
    return take_reply(cells, notes)
