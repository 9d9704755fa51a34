"""The most that one row may hold, and JSON values that are checked against it."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from turnpack.errors import DataError

MAX_ROW_BYTES = 32 * 2**20
MAX_MESSAGES = 20_000
MAX_DEPTH = 64
MAX_VALUES = 1_000_000
MAX_IMAGE_PIXELS = 64_000_000


def too_large() -> DataError:
    text = f"The row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB. Split it, or write one row a line."
    return DataError(text, reason="too large")


def too_deep() -> DataError:
    return DataError(f"The row nests deeper than the limit of {MAX_DEPTH}. Flatten it.", reason="too deep")


def parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        raise DataError(
            f"{what} is not valid JSON: {error.msg} at character {error.pos + 1}, near {near!r}. Correct it.",
            reason="invalid JSON",
        ) from None
    except RecursionError:
        raise too_deep() from None
    except ValueError:
        raise DataError(f"{what} holds a number with too many digits. Quote it.", reason="invalid JSON") from None


def checked_text(text: str) -> str:
    """The text, unless it is too long or holds half of a surrogate pair, which no tokenizer can read."""
    if len(text) > MAX_ROW_BYTES:
        raise too_large()
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DataError(
                f"Character {error.start} is {text[error.start]!a}, half of an emoji or another surrogate "
                "pair. Remove it.",
                reason="broken text",
            ) from None
    return text


def json_value(value: object, what: str) -> Any:
    """A copy made of JSON's types alone, so that a template is never handed an object with methods."""
    values = characters = 0

    def copy(item: object, depth: int) -> Any:
        nonlocal values, characters
        values += 1
        if depth > MAX_DEPTH:
            raise too_deep()
        if values > MAX_VALUES:
            raise DataError(f"{what} holds over {MAX_VALUES:,} values. Shorten it.", reason="too large")
        if isinstance(item, str):
            characters += len(item)
            if characters > MAX_ROW_BYTES:
                raise too_large()
            return checked_text(str.__str__(item))
        if item is None or type(item) in (bool, int, float):
            return item
        if isinstance(item, Mapping) and all(isinstance(key, str | int) for key in item):
            return {copy(key, depth): copy(inner, depth + 1) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [copy(inner, depth + 1) for inner in item]
        if isinstance(item, np.ndarray | np.generic):
            return copy(item.tolist(), depth + 1)
        raise DataError(f"{what} holds a {type(item).__name__}. Use JSON values only.", reason="wrong type")

    return copy(value, 0)


def wrong_type(what: str, value: object, wanted: str) -> DataError:
    found = "null" if value is None else f"of type {type(value).__name__}"
    shown = f" ({value!r:.60})" if isinstance(value, str | float) else ""
    return DataError(f"{what} is {found}{shown}. Make it {wanted}.", reason="wrong type")
