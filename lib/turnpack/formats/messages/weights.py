"""What says how much to train: flags and weights on a part, on a message and on a row."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from turnpack.coerce import as_fields, as_list, as_number, is_blank, is_empty, is_list, unquoted, word
from turnpack.errors import DataError, explain
from turnpack.limits import brief, wrong_type

WEIGHTS = (
    *("weight", "loss_weight", "loss_scale"),
    *("loss", "loss_mask", "step_loss_mask", "trainable", "train", "training", "masked"),
)
DETAILS = ("train_detail", "training_detail")
ROW_WEIGHTS = ("train_turns", "loss_mask", "loss_scale", "loss_weight", "weight")


@dataclass(slots=True)
class Context:
    """A message of a prompt. If it is an answer, it is not trained unless it has a weight of its own."""

    turn: Any

    def weigh(self, answer: dict[str, Any]) -> dict[str, Any]:
        return answer if "weight" in answer else answer | {"weight": 0.0}


@dataclass(slots=True)
class Scaled:
    """A message, and what a column of its row multiplies its weight by, if it is an answer."""

    turn: Any
    factor: float

    def weigh(self, answer: dict[str, Any]) -> dict[str, Any]:
        return _scaled(answer, self.factor)


def take_weights(fields: dict[Any, Any]) -> dict[str, float]:
    """The weight that each flag among `fields` stands for. torchtune's `masked` is true where nothing is trained."""
    weights = {name: _weight(fields.pop(name), name) for name in WEIGHTS if name in fields} if fields else {}
    return weights | {"masked": float(not weights["masked"])} if "masked" in weights else weights


def joint_weight(weights: Mapping[str, float]) -> float:
    """A flag that is on leaves the weight to the others, and one that is off wins."""
    return min((weight for weight in weights.values() if weight != 1), default=1.0) if weights else 1.0


def text_part(text: str, weight: float = 1.0) -> dict[str, Any]:
    return {"type": "text", "text": text} if weight == 1 else {"type": "text", "text": text, "weight": weight}


def detailed(text: object, details: Any) -> str | list[dict[str, Any]]:
    """Axolotl's ranges of characters, as parts. A range includes its end, and only what one switches on is trained."""
    if not isinstance(text, str):
        raise bad_weight("`train_detail` counts characters, but the content is in parts. Give each part `train`.")
    ranges = [_range(detail, len(text)) for detail in as_list(details, "`train_detail`")]
    edges = [0]  # untrained and trained text take turns between these
    for start, stop in sorted((start, stop) for start, stop, trained in ranges if trained):
        if len(edges) > 1 and start <= edges[-1]:
            edges[-1] = max(stop, edges[-1])
        else:
            edges += start, stop
    if edges == [0, 0, len(text)]:
        return text
    pieces = enumerate(zip(edges, [*edges[1:], len(text)], strict=True))
    return [text_part(text[start:stop], float(number % 2)) for number, (start, stop) in pieces if start < stop] or ""


def scale_turns(cells: dict[str, Any], turns: list[Any]) -> list[Any]:
    """Uses up the columns that hold a weight for each of the messages as the row gives them."""
    for name in ROW_WEIGHTS:
        if name in cells and is_list(given := unquoted(cells[name])) and len(given) == len(turns):
            factors = [_weight(1 if flag is None else flag, name) for flag in given]
            if name != "train_turns" or {*factors} <= {0, 1}:
                turns = list(map(Scaled, turns, factors))
                del cells[name]
    return turns


def scale_messages(cells: dict[str, Any], messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Uses up the columns that hold a weight for each answer, or one for the whole row."""
    for name in filter(cells.__contains__, ROW_WEIGHTS):
        if is_list(given := unquoted(cells[name])) or name == "train_turns":
            del cells[name]
            messages = messages if is_empty(given) else _by_answer(messages, as_list(given, f"`{name}`"), name)
        elif (factor := _take_factor(cells, name)) != 1:
            messages = [_scaled(message, factor) for message in messages]
    return messages


def settle_text_weight(cells: dict[str, Any]) -> None:
    """A row that has no messages keeps its weight in the column `weight`, as a float, unless that is 1."""
    weight = math.prod(_take_factor(cells, name) for name in ROW_WEIGHTS[1:] if name in cells)
    if is_blank(cells.get("weight")):
        cells.pop("weight", None)
    if weight != 1:
        cells["weight"] = _weight(weight, "weight")


def bad_weight(text: str, index: int | None = None) -> DataError:
    return DataError(text, reason="bad weight", index=index)


def _scaled(message: dict[str, Any], factor: float) -> dict[str, Any]:
    return message if factor == 1 else message | {"weight": _weight(message.get("weight", 1.0) * factor, "weight")}


def _take_factor(cells: dict[str, Any], name: str) -> float:
    """A cell that is plainly something else, such as a weight of `"3 kg"`, stays a column."""
    is_numeric = as_number(cell := cells[name]) is not None or re.fullmatch(r"[\d.,% ]+", word(cell))
    return _weight(cells.pop(name), name) if is_numeric and not is_empty(cell) else 1.0


def _by_answer(messages: list[dict[str, Any]], flags: list[Any], name: str) -> list[dict[str, Any]]:
    answers = sum(message["role"] == "assistant" for message in messages)
    may_be_indices = name == "train_turns" and not all(isinstance(flag, bool | np.bool_) for flag in flags)
    if len(flags) != answers or may_be_indices:
        wanted = "true or false" if name == "train_turns" else "a weight"
        raise bad_weight(
            f"`{name}` is unclear. Give it {wanted} for each of the {len(messages)} messages, or for each answer. "
            + explain("If it means something else, rename it with {columns:fix}.", columns={f"original_{name}": name})
        )
    factors = (_weight(1 if flag is None else flag, name) for flag in flags)
    return [_scaled(message, next(factors)) if message["role"] == "assistant" else message for message in messages]


def _range(detail: object, length: int) -> tuple[int, int, bool]:
    fields = as_fields(detail, "An item of `train_detail`")
    match as_number(fields.get("begin_offset")), as_number(fields.get("end_offset")), take_weights(fields):
        case int(first), int(last), weights if weights and 0 <= first <= last and first < length:
            return first, min(last + 1, length), joint_weight(weights) > 0
    raise bad_weight(
        f"`train_detail` has a range that does not fit a text of {length:,} characters. Give each a "
        "`begin_offset` within the text, an `end_offset` that is no smaller, and `train`."
    )


def _weight(value: object, name: str) -> float:
    if (number := as_number(value)) is None or ("mask" in name and "," in word(value)):  # which may be a list
        raise wrong_type(f"`{name}`", value, "a number")
    if not 0 <= number < 1e30:
        raise bad_weight(f"`{name}` is {brief(number)}. Make it finite and at least 0.")
    return float(number)
