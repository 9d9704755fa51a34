"""Placeholders: words that stand for a row's values while a template is traced.

A placeholder in a string stands for text that is not empty, has no white space at its ends, and holds none of the
strings that the template searches for. An *opaque* value stands for a whole object or list that is not empty, such as
a call's arguments. The template may write that as JSON or loop over it, but not look inside.
"""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jinja2

STEM = "Kvh"
PATTERN = re.compile(rf"{STEM}(\d+)q")
SHORTEST = len(STEM) + 4

Builder: TypeAlias = Callable[[Sequence[Any]], Any]
"""From a row's values, in the order of their placeholders, to something that is made of them."""

_SCALARS = frozenset({int, float, bool, type(None), jinja2.Undefined, range, slice})
_SEQUENCES = frozenset({list, tuple, type({}.keys())})
_MOST_IN_A_STRING = 64


class UntraceableError(Exception):
    """What the template does with a placeholder cannot be recorded, so it has to be run for each row."""


def placeholder(number: int, length: int = 0) -> str:
    """Of this length, if that is at least `SHORTEST`."""
    return f"{STEM}{number:0{max(length - len(STEM) - 1, 1)}}q"


@dataclass(frozen=True)
class Opaque:
    """Takes the place of an opaque value among the operands of a recorded step."""

    number: int

    def __repr__(self) -> str:
        return f"<{placeholder(self.number)}>"


def is_constant(value: Any) -> bool:
    """Whether it is plain data that is the same for every row."""
    if isinstance(value, str):
        return STEM not in value
    if type(value) is dict:
        return all(map(is_constant, value)) and all(map(is_constant, value.values()))
    return all(map(is_constant, value)) if type(value) in _SEQUENCES else type(value) in _SCALARS


def numbers_in(text: str) -> list[int]:
    return list(map(int, PATTERN.findall(text)))


def builder(value: Any) -> Builder:
    """Puts a row's values in the place of the placeholders and `Opaque`s of `value`."""
    if is_constant(value):
        return lambda _: value
    if type(value) is Opaque:
        return operator.itemgetter(value.number)
    if type(value) is str:
        return _text_builder(value)
    if type(value) is dict and is_constant(list(value)):
        entries = [(key, builder(inner)) for key, inner in value.items()]
        return lambda values: {key: build(values) for key, build in entries}
    if type(value) in (list, tuple):
        kind, items = type(value), list(map(builder, value))
        return lambda values: kind([build(values) for build in items])
    raise UntraceableError(f"a {type(value).__name__} cannot be rebuilt")


def _text_builder(text: str) -> Builder:
    numbers = numbers_in(text)
    if not 0 < len(numbers) <= _MOST_IN_A_STRING:
        raise UntraceableError("a string has a broken placeholder, or too many")
    pick = operator.itemgetter(*numbers)
    if PATTERN.fullmatch(text):
        return pick
    form = PATTERN.sub("%s", text.replace("%", "%%"))
    return lambda values: form % pick(values)


def lies_beside(needle: str, text: str) -> bool:
    """Whether `needle` could match across the border of a placeholder in `text`, given the right value for it."""
    between = PATTERN.split(text)[::2]
    return (
        bool(PATTERN.search(text) and needle in "".join(found[0] for found in PATTERN.finditer(text)))
        or any(inner in needle for inner in between[1:-1])
        or any(before.endswith(needle[:size]) for before in between[:-1] for size in range(1, len(needle)))
        or any(after.startswith(needle[size:]) for after in between[1:] for size in range(1, len(needle)))
    )
