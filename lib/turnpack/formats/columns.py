"""Columns that stand beside a row's turns: a system prompt, tools, variables, weights, and the user's `extras=`."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnpack.blocks import TokenRow
from turnpack.coerce import as_array, as_number, as_text, decoded, is_blank, is_empty, is_list, is_object, word
from turnpack.errors import DataError, explain
from turnpack.fields import Extras, as_numbers, is_reserved
from turnpack.formats.messages.normalize import ROLES, mark_unfinished, normalize_messages
from turnpack.formats.messages.parts import quoted_parts
from turnpack.formats.messages.providers import STOP_KEYS, is_finished, stop_reason
from turnpack.formats.messages.tools import normalize_tools, own_tools, tool_name
from turnpack.formats.messages.weights import ROW_WEIGHTS, scale_messages, scale_turns, settle_text_weight
from turnpack.formats.ordinary import CHOSEN, COLUMNS, REJECTED, TURN_COLUMNS, column_name
from turnpack.formats.record import AS_PREFERENCES, LISTS, UNFINISHED, Settled, is_message, set_aside
from turnpack.formats.token_ids import TOKEN_COLUMNS, has_ids, holds_ids, on_tokens
from turnpack.limits import check_depth, json_value, listed, parse_json, wrong_type
from turnpack.media.sources import MEDIA_COLUMNS
from turnpack.notes import Note
from turnpack.values import PlacedRow

BAD_EXTRA = "bad extra"
_SYSTEM = ("system", "system_prompt")
_REPLIES = (*CHOSEN, "completion", "response", "output", "answer")
_ONLY_IN_CHATS = (*_SYSTEM, "history", "tools", "functions")
_WEIGHTS, _STOP_KEYS = frozenset(ROW_WEIGHTS), frozenset(STOP_KEYS)
_READ = COLUMNS | TOKEN_COLUMNS | {*ROW_WEIGHTS, *CHOSEN, *REJECTED}
BESIDE = frozenset({
    *_SYSTEM, *_REPLIES, *ROW_WEIGHTS, *STOP_KEYS, "tools", "functions", "chat_template_kwargs", "enable_thinking",
    "metadata",
})  # fmt: skip


def apply_to_chat(
    cells: dict[str, Any], turns: list[Any], roles: Mapping[str, str], row: Mapping[str, Any], notes: list[Note]
) -> tuple[list[dict[str, Any]], bool]:
    """As `normalize_messages`, with what the columns add. `tools` and `chat_template_kwargs` stay in `cells`."""
    if "metadata" in cells:
        _lift_metadata(cells, "train_turns")
    has_weights = not _WEIGHTS.isdisjoint(cells)
    messages, is_settled = normalize_messages(scale_turns(cells, turns) if has_weights else turns, roles, notes)
    if messages[-1]["role"] in ("user", "tool"):
        _refuse_loose_reply(cells, row)
    elif not _STOP_KEYS.isdisjoint(cells):
        mark_unfinished(messages[-1], cells, notes)
    if "metadata" in cells and is_empty(cells.get("tools")) and any("tool_calls" in message for message in messages):
        _lift_metadata(cells, "tools")
    if "system" in cells or "system_prompt" in cells:
        messages = _with_system(cells, messages, notes)
    if "tools" in cells or "functions" in cells:
        settle_tools(cells, messages[0], notes)
    if "chat_template_kwargs" in cells or "enable_thinking" in cells:
        _settle_variables(cells)
    is_settled = is_settled and type(messages[0]["content"]) is str
    return scale_messages(cells, messages) if has_weights else messages, is_settled


def apply_to_text(
    cells: dict[str, Any], texts: Mapping[str, Any], ignore: Collection[str], is_pair: bool
) -> dict[str, Any]:
    """The columns that stay beside text or ids, which have no place for what only a chat can hold."""
    if holds_ids(texts):  # they hold all that already, and must not pass for a chat when they are read again
        answers = ("text", "completion", "response", "output", *["answer"] * ("question" in cells))
        cells = set_aside(cells, {*_ONLY_IN_CHATS, *LISTS, *answers}, Settled)
    elif "tools" in cells and "tools" in ignore:
        cells = set_aside(cells, {"tools"}, Settled)
    for lost in filter(cells.__contains__, (*_ONLY_IN_CHATS, *MEDIA_COLUMNS)):
        if not is_empty(cells[lost]):
            columns = {"question": "prompt"} | ({} if is_pair else {"answer": "completion"})
            as_chat = explain("{columns}", columns=columns) if "prompt" in texts else explain("a {maker=}")
            raise DataError(
                f"The row is plain text without a template, so its `{lost}` would be lost. Make it a chat with "
                + explain("{}. To train without it, give {ignore:fix}.", as_chat, ignore=[*ignore, lost]),
                reason=f"{MEDIA_COLUMNS[lost]} count" if lost in MEDIA_COLUMNS else "unknown shape",
            )
    if cells and "completion" in texts and not is_finished(stop_reason(cells)):
        cells[Settled(UNFINISHED)] = True
    if not cells.keys().isdisjoint(texts):  # a pair's sides get a `prompt` and a `completion` that the row may have too
        cells = set_aside(cells, texts)
    if not _WEIGHTS.isdisjoint(cells):
        settle_text_weight(cells)
    return cells


def settle_tools(cells: dict[str, Any], first: Mapping[str, Any], notes: list[Note]) -> None:
    """`functions` adds to `tools`. Hermes' system prompt has them written out, as a template would do again."""
    tools = normalize_tools(given := cells.pop("tools", None), "`tools`", notes)
    if "functions" in cells:
        functions = normalize_tools(cells.pop("functions"), "`functions`", notes)
        further = [function for function in functions if tool_name(function) not in map(tool_name, tools)]
        tools = tools + further if tools else functions
    if tools and first["role"] == "system" and "<tools>" in (text := word(first["content"])):
        are_written = all(name and name in text for name in map(tool_name, tools))
        cells |= {Settled("original_tools"): own_tools(tools)} if are_written else {"tools": tools}
    elif tools or (is_list(given) and is_empty(given)):  # unlike null, an empty list can choose a template
        cells["tools"] = tools


def _lift_metadata(cells: dict[str, Any], name: str) -> None:
    """Nemotron's data sets keep `train_turns`, and the tools of their calls, in `metadata`."""
    if isinstance(metadata := cells["metadata"], str) and metadata[:1] == "{" and f'"{name}"' in metadata:
        metadata = parse_json(metadata, "`metadata`")
    if is_object(metadata) and name in metadata:
        check_depth([metadata])
        cells["metadata"] = {key: value for key, value in metadata.items() if key != name}
        if is_empty(cells.get(name)):
            cells[name] = metadata[name]


def _refuse_loose_reply(cells: Mapping[str, Any], row: Mapping[str, Any]) -> None:
    for name in _REPLIES:
        if not is_empty(cell := cells.get(name)):
            column = next((key for key in row if column_name(key) in LISTS and not is_empty(row[key])), None)
            is_answer = isinstance(cell, str) or is_list(cell) or is_message(cell)
            columns = {"prompt": column, "completion": name}
            advice = explain("To train on it, give {columns:fix}; else rename it.", columns=columns)
            raise DataError(
                f"The messages end without an answer, and `{name}` stands outside them. "
                + explain("{} ", AS_PREFERENCES) * (name in CHOSEN)
                + (advice if column and is_answer else explain("Add it to them with a {maker=}, or skip such rows.")),
                reason="unknown shape",
            )


def _with_system(cells: dict[str, Any], messages: list[dict[str, Any]], notes: list[Note]) -> list[dict[str, Any]]:
    """A system prompt that stands in a column comes first, unless the messages begin with their own."""
    begins = messages[0]["role"] == "system"
    name = "system_prompt" if is_empty(cells.get("system")) else "system"
    if is_empty(cells.get(name)) or (begins and not is_blank(messages[0]["content"])):
        return messages
    if not is_list(given := quoted_parts(cells.pop(name))) and not is_object(given):
        return [{"role": "system", "content": as_text(given, f"`{name}`")}, *messages[begins:]]
    try:
        system, _ = normalize_messages([{"role": "system", "blocks": given}], ROLES, notes)
    except DataError as error:
        raise DataError(f"In `{name}`: " + error.args[0], reason=error.reason) from None
    return [*system, *messages[begins:]]


def _settle_variables(cells: dict[str, Any]) -> None:
    """Makes `chat_template_kwargs` an object. verl keeps one of them, `enable_thinking`, in a column of its own."""
    what = "`chat_template_kwargs`"
    if not is_blank(given := cells.pop("chat_template_kwargs", None)):
        kwargs = json_value(decoded(given, what), what)
        if not isinstance(kwargs, dict) or not all(isinstance(key, str) for key in kwargs):
            raise wrong_type(what, kwargs, "an object")
        cells["chat_template_kwargs"] = kwargs
    if "enable_thinking" in cells and as_number(cells["enable_thinking"]) in (0, 1):
        switch = bool(as_number(cells.pop("enable_thinking")))
        cells.setdefault("chat_template_kwargs", {}).setdefault("enable_thinking", switch)


def extra_names(extras: str | Collection[str] | None) -> tuple[str, ...]:
    names = [extras] if isinstance(extras, str) else extras or ()
    if isinstance(names, Mapping) or not isinstance(names, Collection) or not all(map(word, names)):
        raise TypeError("extras must be a list of the names of columns, such as ['advantage', 'logprobs'].")
    return tuple(dict.fromkeys(names))


def without_extras(row: Mapping[str, Any], names: Sequence[str]) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """The row that is left to be normalised, and the cells of these columns.

    Extras lie on a row's own ids, so text that stands beside ids is not read.
    """
    if not names:
        return row, {}
    for name in names:
        if is_reserved(name) or name in _READ:
            owner = "one of the Batch's own keys" if is_reserved(name) else "a column that says what is trained"
            raise DataError(
                f"The extra {name!r} has the name of {owner}. "
                + explain("Rename it with {columns}, and give that name in {extras=}.", columns={f"my_{name}": name}),
                reason=BAD_EXTRA,
            )
    rest = {name: cell for name, cell in row.items() if name not in names}
    if has_ids(rest):
        rest = set_aside(rest, [name for name in rest if column_name(name) in (*TURN_COLUMNS, "text")], Settled)
    extras = {name: row[name] for name in names if name in row}
    return (PlacedRow(rest, row.origin) if isinstance(row, PlacedRow) else rest), extras


def extras_in(conversation: Mapping[str, Any], names: Sequence[str], ids: TokenRow | None) -> Extras:
    """These columns as int32 or float32 arrays. Beside text, their lengths are checked once the tokens are known."""
    extras = {}
    for name in names:
        if is_blank(cell := conversation.get(name)):
            others = listed(key for key, other in conversation.items() if not is_blank(other) and key != name)
            text = f"The row has no value for the extra {name!r}. Give every row one. Its columns are: {others}."
            raise DataError(text, reason="missing column")
        values = _plain(cell, name)
        if ids is not None and isinstance(values, np.ndarray) and values.ndim:
            values = _on_ids(values, f"The extra {name!r}", ids)
        try:
            extras[name] = as_numbers(name, values)
        except ValueError as error:
            raise DataError(error.args[0], reason=BAD_EXTRA) from None
        if extras[name].ndim > 2 or 0 in extras[name].shape[1:]:
            text = f"The extra {name!r} has the shape {extras[name].shape}. Give it (), (tokens,) or (tokens, k)."
            raise DataError(text, reason=BAD_EXTRA)
    return extras


def _on_ids(values: NDArray[Any], what: str, ids: TokenRow) -> NDArray[Any]:
    """From a value for each id, each of the completion's or each trained one. Untrained ids may have null."""
    if values.dtype == object:
        with contextlib.suppress(TypeError, ValueError):
            values = values.astype(np.float64)  # in which null is NaN
    if values.dtype.kind not in "biuf":
        return values
    if len(values) in (len(ids.is_token), ids.completion_length) or len(values) != np.count_nonzero(ids.weights):
        values = on_tokens(values, what, len(ids.is_token), ids.completion_length)
        placed = values if len(values) == len(ids.tokens) else values[ids.is_token]
    else:
        placed = np.zeros((len(ids.tokens), *values.shape[1:]), values.dtype)
        placed[ids.weights != 0] = values
    if placed.ndim == 1 and placed.dtype.kind == "f" and (is_null := np.isnan(placed)).any():
        is_null[1:] &= ids.weights[1:] == 0
        return np.where(is_null, 0, placed)
    return placed


def _plain(cell: Any, name: str) -> Any:
    """A number or lists of them, from the text of a CSV file, from a tensor, or from pandas' array of arrays."""
    if not isinstance(cell, str):
        with contextlib.suppress(ValueError):  # `as_numbers` says what is wrong
            return as_array(cell)
        return cell
    if cell.lstrip().startswith("["):
        return _plain(parse_json(cell, f"The extra {name!r}"), name)
    if (number := as_number(cell)) is None:
        return cell
    return int(number) if cell.strip().lstrip("+-").isalnum() and number % 1 == 0 else number
