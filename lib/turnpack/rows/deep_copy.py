"""Copies of rows, so that what a user's function changes in place changes no other row."""

import contextlib
import copy
from typing import Any

import numpy as np

from turnpack.rows.coerce import is_image
from turnpack.rows.limits import MAX_DEPTH, MAX_IMAGE_PIXELS

_FIXED = frozenset({str, int, float, bool, bytes, type(None)})


def copied(row: Any) -> Any:
    """Copies containers, arrays and images. Unlike `deepcopy`, it is quick, and shares any other object."""
    return _copied(row, {}, 0)


def _copied(value: Any, made: dict[int, Any], depth: int) -> Any:
    if id(value) in made:
        return made[id(value)]
    if depth > 2 * MAX_DEPTH:  # `Normalize` refuses such a row
        return value
    if isinstance(value, dict | list):
        twin = made[id(value)] = value.copy() if type(value) in (dict, list) else copy.copy(value)
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if type(inner) not in _FIXED:
                twin[key] = _copied(inner, made, depth + 1)
        return twin
    return made.setdefault(id(value), _other(value, made, depth))


def _other(value: Any, made: dict[int, Any], depth: int) -> Any:
    if type(value) is tuple:
        return tuple(_copied(inner, made, depth + 1) for inner in value)
    if isinstance(value, np.ndarray) and value.dtype == object:  # as pandas holds a list from Arrow
        return np.fromiter((_copied(inner, made, depth + 1) for inner in value.flat), object).reshape(value.shape)
    if isinstance(value, np.ndarray | set | bytearray):
        return value.copy()
    if is_image(value) and value.width * value.height <= MAX_IMAGE_PIXELS:
        with contextlib.suppress(OSError, ValueError):  # `Normalize` refuses a broken image, with its row
            return copy.copy(value)
    return value
