"""Rows that hold token ids already: `input_ids` with `labels` or a mask, or `prompt_ids` with `completion_ids`."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnpack.errors import WRONG_LENGTH, DataError
from turnpack.notes import Note
from turnpack.rows.coerce import as_array, is_empty, is_list, unquoted
from turnpack.rows.formats.row_format import Turns
from turnpack.rows.limits import MAX_VALUES, brief, too_many_values, wrong_type
from turnpack.values import Ints

IGNORED_LABEL = -100
MASKS = (
    *("loss_mask", "completion_mask", "response_mask", "assistant_masks", "assistant_mask", "action_mask"),
    *("tool_mask", "env_mask", "mask", "weights", "loss_weights", "weight", "loss_weight", "loss_scale"),
)
IDS = ("input_ids", "prompt_ids", "completion_ids")
TOKEN_COLUMNS = frozenset({*IDS, *MASKS, "labels", "attention_mask", "prompt_mask", "position_ids", "seq_lengths"})
"""The columns that a token row uses up, where they hold lists."""
_IN_THE_IDS = ("text", "completion", "system", "system_prompt", "history", "tools", "functions")


class TokenRow(NamedTuple):
    """A token row as one sequence.

    Attributes:
        tokens, weights: Without padding.
        is_token: For each id that the row gives, false if it is padding.
        completion_length: How many of those ids are `completion_ids`, if the row has that column.
    """

    tokens: Ints
    weights: NDArray[np.float32]
    is_token: NDArray[np.bool_]
    completion_length: int | None

    @property
    def prompt_length(self) -> int:
        """How many of `tokens` are `prompt_ids`, or else how many come before the first trained one."""
        if self.completion_length is not None:
            return int(self.is_token[: len(self.is_token) - self.completion_length].sum())
        return int(np.argmax(self.weights != 0)) if self.weights.size else 0


def holds_ids(columns: Container[str]) -> bool:
    """Whether the Conversation with these columns is a token row."""
    return "messages" not in columns and "text" not in columns and "completion" not in columns


def has_ids(cells: Mapping[str, Any]) -> bool:
    """A rollout that was stopped at once has an empty completion, and is dropped as a row with nothing to train."""
    if is_empty(cells.get("input_ids")) and is_empty(cells.get("completion_ids")):
        return is_list(cells.get("completion_ids")) and not is_empty(cells.get("prompt_ids"))
    return True


def take_ids(cells: dict[str, Any], notes: list[Note]) -> Turns:
    """The ids and masks as arrays. Text that stands beside them is in the ids already, and is set aside."""
    for name in _IN_THE_IDS:
        if name in cells and not is_empty(cell := cells.pop(name)):
            cells[f"original_{name}"] = cell
    if not is_empty(cells.get("pixel_values")):
        text = "The row has `pixel_values`, and a token row cannot have images. Give its messages and images instead."
        raise DataError(text, reason="unsupported part")
    arrays = {}
    for name in [name for name in cells if name in TOKEN_COLUMNS]:
        cell = unquoted(cells[name])
        if is_list(cell) or isinstance(cell, np.ndarray | range) or (name in IDS and not is_empty(cell)):
            del cells[name]
            arrays[name] = _numbers(cell, name)
    return arrays


def token_row(conversation: Mapping[str, Any]) -> TokenRow:
    """Lays the columns that `take_ids` gave over each other. Raises `DataError` if they do not fit together."""
    arrays = {
        name: cell
        for name, cell in conversation.items()
        if name in TOKEN_COLUMNS and isinstance(cell, np.ndarray) and (cell.size or name in IDS)
    }
    tokens, completion_length = _tokens(arrays)
    prompt_length = 0 if completion_length is None else len(tokens) - completion_length

    def over_tokens(name: str, before: int) -> NDArray[Any]:
        return on_tokens(arrays[name], f"`{name}`", len(tokens), completion_length, before)

    weights = np.ones(len(tokens), np.float32)
    weights[:prompt_length] = 0
    masks = [name for name in MASKS if name in arrays]
    for name in masks:
        weights *= _checked_mask(over_tokens(name, 0), name)
    if "labels" in arrays:
        weights *= _labelled(over_tokens("labels", IGNORED_LABEL), tokens)
    elif completion_length is None and not masks:
        raise DataError(
            "The row has `input_ids`, but no `labels` and no `loss_mask` to say which are trained. Name yours with "
            "columns={'loss_mask': ...}, or train them all with columns={'input_ids': 'input_ids', 'labels': "
            "'input_ids'}.",
            reason="no mask",
        )
    if isinstance(weight := conversation.get("weight"), float):
        weights *= weight

    is_token = over_tokens("attention_mask", 1) != 0 if "attention_mask" in arrays else np.ones(len(tokens), bool)
    if "prompt_mask" in arrays and arrays["prompt_mask"].any():  # if it is all zeros, it is the prompt's loss mask
        is_token[:prompt_length] &= on_tokens(arrays["prompt_mask"], "`prompt_mask`", prompt_length, None) != 0
    positions = over_tokens("position_ids", 0)[is_token] if "position_ids" in arrays else np.zeros(0)
    if len(arrays.get("seq_lengths", ())) > 1 or (positions[1:] <= positions[:-1]).any():
        text = "The row is several examples that are packed already. Give each a row of its own, as batches() packs."
        raise DataError(text, reason="packed row")
    if not is_token.all():
        tokens, weights = tokens[is_token], weights[is_token]
    return TokenRow(tokens, weights, is_token, completion_length)


def on_tokens(
    values: NDArray[Any], what: str, length: int, completion_length: int | None, before: int = 0
) -> NDArray[Any]:
    """One value for each of `length` ids. Values for the completion alone get `before` on the prompt."""
    if len(values) == length:
        return values
    if len(values) != completion_length:
        either = "" if completion_length is None else f", or for each of the {completion_length:,} `completion_ids`"
        raise DataError(
            f"{what} has {len(values):,} entries. Give it one for each of the {length:,} tokens{either}, not shifted.",
            reason=WRONG_LENGTH,
        )
    dtype = np.result_type(values, np.int8)
    return np.concatenate([np.full((length - len(values), *values.shape[1:]), before, dtype), values])


def _tokens(arrays: Mapping[str, NDArray[Any]]) -> tuple[Ints, int | None]:
    whole, prompt, completion = (arrays.get(name) for name in IDS)
    if whole is not None and whole.size and (prompt is None or completion is None or not completion.size):
        return whole, None
    if prompt is None or completion is None:
        text = "The row has `completion_ids`, but no `prompt_ids`. Name yours with columns={'prompt_ids': ...}."
        raise DataError(text, reason="unknown shape")
    tokens = np.concatenate([prompt, completion])
    if whole is not None and whole.size and not np.array_equal(whole, tokens):
        text = "`input_ids` are not `prompt_ids` followed by `completion_ids`. Keep the one or the other."
        raise DataError(text, reason="unknown shape")
    return tokens, len(completion)


def _labelled(labels: Ints, tokens: Ints) -> NDArray[np.bool_]:
    trained: NDArray[np.bool_] = labels != IGNORED_LABEL
    if (wrong := np.flatnonzero(trained & (labels != tokens))).size:
        at = wrong[0]
        raise DataError(
            f"Label {at} is {labels[at]}, but the token there is {tokens[at]}. As in transformers, each label is its "
            f"own token's id or {IGNORED_LABEL}. If yours are shifted, shift them back with a maker=.",
            reason="bad labels",
        )
    return trained


def _checked_mask(mask: NDArray[Any], name: str) -> NDArray[Any]:
    if not (is_weight := (mask >= 0) & (mask < 1e30)).all():
        raise DataError(f"`{name}` holds {mask[~is_weight][0]}. Make it finite and at least 0.", reason="bad weight")
    return mask


def _numbers(cell: Any, name: str) -> NDArray[Any]:
    """A flat array. Ids are whole numbers, also where a table has stored them as floats."""
    if not is_list(cell) and not isinstance(cell, range):
        raise wrong_type(f"`{name}`", cell, "one flat list of numbers")
    if len(cell) > MAX_VALUES:
        raise too_many_values(f"`{name}`")
    is_ids = name in IDS or name == "labels"
    try:
        numbers = as_array(cell)
    except ValueError:  # lists of different lengths
        numbers = np.array([None])
    if numbers.ndim == 1 and numbers.dtype.kind in ("iu" if is_ids else "biuf") and numbers.dtype != np.uint64:
        return numbers
    wanted = "whole numbers" if is_ids else "numbers"
    for index, item in enumerate(cell):
        number = item.item() if getattr(item, "ndim", None) == 0 else item
        if type(number) not in (int, float) or not abs(number) < 2**53 or (is_ids and number % 1):
            text = f"Item {index} of `{name}` is {brief(number)}. Make the column one flat list of {wanted}."
            raise DataError(text, reason="wrong type")
    return numbers.astype(np.int64 if is_ids else np.float32)
