"""What a running template can reach, and the limits that stop one that never ends."""

import functools
import json
import time
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2

from turnpack.errors import RUNAWAY, TemplateError

SIZE = 2**22  # characters that any render may write
_SECONDS = 2.0  # of processor time; an ordinary render takes a ten-thousandth of that
_SECONDS_EACH = 2e-5  # more for each character given, and for each pair of messages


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
    if indent is None and separators is None and not (ensure_ascii or sort_keys):
        return _usual_json(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_usual_json = json.JSONEncoder(ensure_ascii=False).encode


GLOBALS: Mapping[str, Any] = {"raise_exception": _raise_exception, "dict": _Dict(), "namespace": _namespace}
