"""Jinja's sandbox, set up as transformers sets it up, with limits that stop a template that never ends.

An operation whose result can dwarf its arguments is sized before it is run. Only an argument that sets a size counts,
such as a width. A number that is merely printed never does.
"""

import contextlib
import functools
import json
import re
import string
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jinja2
import jinja2.ext
import msgspec
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from turnpack.errors import RUNAWAY, TemplateError
from turnpack.limits import json_writer

SIZE = 2**22  # characters that any render may write
_SECONDS = 2.0  # of processor time; an ordinary render takes a ten-thousandth of that
_SECONDS_EACH = 2e-5  # more for each character given, and for each pair of messages

# The place of the argument that sets the size, after the value itself, and its keyword.
_WIDTHS = {
    **dict.fromkeys(["center", "ljust", "rjust", "zfill", "indent"], (1, "width")),
    "expandtabs": (1, "tabsize"),
    "batch": (1, "linecount"),
    "slice": (1, "slices"),
    "tojson": (2, "indent"),
}
GROWING = frozenset({*_WIDTHS, "wordwrap", "replace", "join", "format", "format_map"})
"""Names of filters, and of methods of `str`."""

_PERCENT_FIELD = re.compile(r"%(?:\([^)]*\))?[-#0 +]*(\*|\d*)(?:\.(\*|\d*))?[hlL]?(.)", re.DOTALL)
_NESTED_FIELD = re.compile(r"\{(\w*)\}")
_ARITHMETIC = 64  # what a bit of a whole number counts for, as long arithmetic is slow well before it is large


class Budget:
    """The time and the output that one render is allowed. Both grow with what the template was given."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables, self._start = variables, time.thread_time()

    def check_time(self) -> None:
        if (over := time.thread_time() - self._start - _SECONDS) > 0:
            pairs = len(self._variables["messages"]) ** 2  # some real templates are quadratic
            if over > (self._given + pairs) * _SECONDS_EACH:
                raise TemplateError("The template loops without end. Correct it, or use another.", reason=RUNAWAY)

    def check_size(self, size: int) -> None:
        if size > SIZE and size > SIZE + 32 * self._given:
            raise OverflowError("the output dwarfs the input")

    @functools.cached_property
    def _given(self) -> int:
        return len(json.dumps(self._variables, default=lambda _: None))


def operator_size(operator: str, left: Any, right: Any) -> int:
    match operator, left, right:
        case ("*", str() | list() | tuple() as items, int(times)) | (
            "*",
            int(times),
            str() | list() | tuple() as items,
        ):
            return len(items) * times
        case "*", int(), int():
            return (left.bit_length() + right.bit_length()) * _ARITHMETIC
        case "**", int(), int():
            return (left.bit_length() - 1) * max(right, 0) * _ARITHMETIC
        case "%", str(), _:
            return sum(_percent_widths(left, right if isinstance(right, tuple) else (right,)))
    return 0


def filter_size(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """`args` starts with the value that is filtered."""
    match name, args:
        case "format", [form, *values]:
            return operator_size("%", form, tuple(values))
        case "join", [items, glue, *_]:
            return _joined(glue, items)
    return _either_size(name, args, kwargs)


def method_size(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """`args` starts with the string whose method it is."""
    match name, args:
        case "format", [form, *values]:
            return sum(_brace_widths(form, values, kwargs))
        case "format_map", [form, dict(named)]:
            return sum(_brace_widths(form, (), named))
        case "join", [glue, items]:
            return _joined(glue, items)
    return _either_size(name, args, kwargs)


def _either_size(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    match name, args:
        case "replace", [str(text), str(old), str(new), *_]:
            return len(text) + text.count(old) * (len(new) - len(old))
        case _ if name in _WIDTHS:
            place, keyword = _WIDTHS[name]
            return _width(args[place] if place < len(args) else kwargs.get(keyword))
    return 0


def _width(value: Any) -> int:
    return abs(value) if isinstance(value, int) else 0


def _joined(glue: Any, items: Any) -> int:
    if not isinstance(glue, str) or not isinstance(items, str | list | tuple):
        return 0
    return sum(len(glue) + (len(item) if isinstance(item, str) else 1) for item in items)


def _percent_widths(form: str, values: Sequence[Any]) -> Iterator[int]:
    """The widths and precisions in `form % values`. A star takes its own from the values."""
    waiting = iter(values)
    for width, precision, kind in _PERCENT_FIELD.findall(form):
        for size in width, precision:
            yield _width(next(waiting, 0)) if size == "*" else int(size or 0)
        if kind != "%":
            next(waiting, None)


def _brace_widths(form: str, values: Sequence[Any], named: Mapping[str, Any]) -> Iterator[int]:
    """The widths and precisions in `form.format(...)`. A nested field takes its own from the values."""
    waiting, keyed = iter(values), {str(place): value for place, value in enumerate(values)} | dict(named)
    for _, field, spec, _ in string.Formatter().parse(form):
        if field == "":
            next(waiting, None)
        for nested in _NESTED_FIELD.findall(spec or ""):
            yield _width(keyed.get(nested) if nested else next(waiting, 0))
        yield from map(int, re.findall(r"\d+", _NESTED_FIELD.sub(" ", spec or "")))


BLOCK_MARKS = "__block_marks__"
"""A variable that holds two strings to write around each `{% generation %}` block."""


_Part = TypeVar("_Part")


class Namespace(jinja2.utils.Namespace):
    """Jinja's `namespace`, with its values where the generated code can read them without a call."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self._values = dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(name)
        return self._values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._values[name] = value

    def __getstate__(self) -> dict[str, Any]:
        return dict(self._values)

    def __repr__(self) -> str:
        return f"<Namespace {self._values!r}>"


class _Dict:
    """`dict` without its class, through which a template could reach the mutating methods."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, keys: Iterable[Any], value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


def _raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    return Namespace(*args, **kwargs)


def tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """As in transformers: plain JSON, where Jinja's own filter would escape it for HTML."""
    if separators is None and not (ensure_ascii or sort_keys):
        if indent is None:
            return _usual_json(value)
        if type(indent) is int and indent > 0:  # `json` indents in Python, which takes ten times as long
            with contextlib.suppress(ValueError, msgspec.DecodeError):  # such as NaN
                return msgspec.json.format(tojson(value), indent=indent)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_usual_json = json_writer(ensure_ascii=False, sort_keys=False)


GLOBALS: Mapping[str, Any] = {"raise_exception": _raise_exception, "dict": _Dict(), "namespace": _namespace}


def copy_of(part: _Part) -> _Part:
    """A copy of a syntax tree, or of a field of one."""
    if isinstance(part, nodes.Node):
        return type(part)(*(copy_of(field) for _, field in part.iter_fields()), lineno=part.lineno)
    return [copy_of(item) for item in part] if isinstance(part, list) else part  # type: ignore[return-value]


class _Generation(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("block", [nodes.ContextReference()]), [], [], body, lineno=line)

    def block(self, context: Context, caller: Callable[[], str]) -> str:
        before, after = context.get(BLOCK_MARKS, ("", ""))
        return before + caller() + after


class Sandbox(ImmutableSandboxedEnvironment):
    """Checks the size of what operators, filters and methods build. A subclass adds the checks in loops and macros."""

    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, **options: Any) -> None:
        extensions = [_Generation, jinja2.ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False, **options)
        self.filters["tojson"] = tojson
        self.globals.update(GLOBALS)
        self.globals.pop("lipsum", None)  # random, and of any length

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator != "%" or type(left) is not int:
            self.check_size(context, operator_size(operator, left, right))
        return self.binop_table[operator](left, right)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if not isinstance(owner, str) or function.__name__ not in GROWING:
            return super().call(context, function, *args, **kwargs)
        self.check_size(context, method_size(function.__name__, (owner, *args), kwargs))
        return self.sized(context, super().call(context, function, *args, **kwargs))

    def growing_filter(self, context: Any, value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self.check_size(context, filter_size(name, (value, *args), kwargs))
        return self.sized(context, self.call_filter(name, value, args, kwargs, context))

    def sized(self, context: Any, value: Any) -> Any:
        if isinstance(value, (str, list, tuple)):
            self.check_size(context, len(value))
        return value

    def check_size(self, context: Any, size: int) -> None:
        if size > SIZE:
            context.budget.check_size(size)
