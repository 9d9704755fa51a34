"""The most that one row may hold, and JSON values that are checked against it."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from turnpack.errors import DataError, explain

MAX_ROW_BYTES = 32 * 2**20
MAX_MESSAGES = 20_000
MAX_DEPTH = 64
MAX_VALUES = 1_000_000
MAX_IMAGE_PIXELS = 64_000_000
MAX_CLIP_BYTES = 4 * 2**30
MAX_CLIP_SECONDS = {"audio": 30 * 60, "video": 4 * 60 * 60}
MAX_FRAMES = 1024  # that are chosen from one video
MAX_VIDEO_PIXELS = 1_000_000_000  # in those frames together

DECODER = json.JSONDecoder()
_JSON_MARK = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[,\[{]')
_MAX_MARKS = 3 * MAX_VALUES  # a value brings at most its key, itself and a comma
_NESTING = (dict, list, tuple)


def too_large() -> DataError:
    text = f"The row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB. Split it, or write one row a line."
    return DataError(text, reason="too large")


def too_deep() -> DataError:
    return DataError(f"The row nests deeper than the limit of {MAX_DEPTH}. Flatten it.", reason="too deep")


def too_many_values(what: str) -> DataError:
    return DataError(f"{what} holds more than the limit of {MAX_VALUES:,} values. Shorten it.", reason="too large")


def check_json_size(text: str, what: str) -> None:
    """Refuses, before it is parsed, JSON whose tiny values would take many times its size in memory."""
    if len(text) > _MAX_MARKS and next(itertools.islice(_JSON_MARK.finditer(text), _MAX_MARKS, None), 0):
        raise too_many_values(what)


def check_depth(values: Iterable[Any]) -> None:
    """Goes level by level, so that a value that holds itself, or one list many times, is no trouble."""
    level = {0: values}
    for _ in range(MAX_DEPTH + 1):
        level = {
            id(value): value.values() if isinstance(value, dict) else value
            for holder in level.values()
            for value in holder
            if isinstance(value, _NESTING)
        }
        if not level:
            return
    raise too_deep()


def parse_json(text: str, what: str) -> Any:
    if len(text) > _MAX_MARKS:
        if len(text) > MAX_ROW_BYTES:
            raise too_large()
        check_json_size(text, what)
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        why = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}, near {near!r}"
        raise DataError(f"{what} is not valid JSON: {why}. Correct it.", reason="invalid JSON") from None
    except RecursionError:
        raise too_deep() from None
    except ValueError:
        raise _long_number(what) from None


def json_writer(*, ensure_ascii: bool, sort_keys: bool) -> Callable[[Any], str]:
    """`json.dumps` with these options. That builds this anew for each value, which takes longer than a small one."""
    escape = json.encoder.encode_basestring_ascii if ensure_ascii else json.encoder.encode_basestring
    write = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
        None, json.JSONEncoder().default, escape, None, ": ", ", ", sort_keys, False, True
    )
    return lambda value: "".join(write(value, 0))


def _long_number(what: str) -> DataError:
    return DataError(f"{what} holds a number with too many digits. Quote it.", reason="invalid JSON")


def not_utf8(byte: int) -> DataError:
    return DataError(
        f"Found the byte {byte:#04x}, which is not UTF-8 text. "
        + explain(
            "Save the file as UTF-8, or name its encoding with {encoding=}: 'cp1252' for the CSV of Excel in "
            "Western Europe and the Americas, 'utf-16' for its Unicode text."
        ),
        reason="not UTF-8",
    )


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


_OBJECTS, _KEYS = (dict, Mapping), (str, int)  # a check for `dict` is several times as fast as one for `Mapping`


def json_value(value: object, what: str) -> Any:
    """A copy made of JSON's types alone, so that a template is never handed an object with methods."""
    values = characters = 0

    def copy(item: object, depth: int) -> Any:
        nonlocal values, characters
        values += 1
        if depth > MAX_DEPTH:
            raise too_deep()
        if values > MAX_VALUES:
            raise too_many_values(what)
        if isinstance(item, str):
            characters += len(item)
            if characters > MAX_ROW_BYTES:
                raise too_large()
            return item if type(item) is str and item.isascii() else checked_text(str.__str__(item))
        if type(item) is int and item.bit_length() > 14_000:  # Python refuses to print it
            raise _long_number(what)
        if item is None or type(item) in (bool, int, float):
            return item
        if isinstance(item, _OBJECTS) and all(map(isinstance, item, itertools.repeat(_KEYS))):
            return {copy(key, depth): copy(inner, depth + 1) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [copy(inner, depth + 1) for inner in item]
        if hasattr(item, "tolist"):  # the arrays and numbers of numpy, torch and jax
            if values + math.prod(getattr(item, "shape", ())) > MAX_VALUES:
                raise too_many_values(what)
            return copy(item.tolist(), depth + 1)
        raise DataError(f"{what} holds a {type(item).__name__}. Use JSON values only.", reason="wrong type")

    return copy(value, 0)


def wrong_type(what: str, value: object, wanted: str) -> DataError:
    found = "null" if value is None else f"of type {type(value).__name__}"
    shown = f" ({brief(value)})" if isinstance(value, str | float) else ""
    return DataError(f"{what} is {found}{shown}. Make it {wanted}.", reason="wrong type")


def brief(value: object) -> str:
    """A name or a value for an error message, however long it is."""
    if isinstance(value, str):
        return repr(value[:60] + "..." * (len(value) > 60))
    short = value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 200)
    return str(value) if short else f"<{type(value).__name__}>"


def listed(names: Iterable[object]) -> str:
    rest = iter(names)
    shown = ", ".join(map(brief, itertools.islice(rest, 20))) or "none"
    return f"{shown} and {more:,} more" if (more := sum(1 for _ in rest)) else shown
