"""The library's errors and warnings, as the command shows them: with flags or a recipe's keys for the arguments."""

import ast
import contextlib
import json
import logging
import re
import shlex
from collections.abc import Iterator
from typing import Any

import click

from turnpack.cli.show import harmless

RECIPE_IN_USE = "turnpack.recipe"
"""A key of click's `Context.meta`. With it, the user sets the arguments in a recipe and not by flags."""

_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_VALUE = rf"{_QUOTED}|\{{(?:{_QUOTED}|[^{{}}'\"])*\}}|\[(?:{_QUOTED}|[^\[\]'\"])*\]|True|\d+(?:,\d{{3}})*(?:\.\d+)?"
_TEXT_OR_ARGUMENT = re.compile(
    rf"""
    (?<!\w)(?:{_QUOTED}|`[^`\n]*`)                          # the user's text, which stays as it is
    | (?<!\S)(?:(?:prepare(?:\(\)\ or\ Normalize)?|ChatFormat)\ (?:a\ )?)?  # whose argument it is in Python
      (?: (?P<name>[a-z_]+)(?:\[(?P<key>{_QUOTED})\])?=(?P<value>{_VALUE})? | (?P<bare>[a-z]+(?:_[a-z]+)+) )
      (?=[.,:;)]*(?:\s|$))                                  # and so not the start of a path
    """,
    re.VERBOSE,
)


def for_terminal(text: str) -> str:
    return harmless(respelled(text))


def respelled(text: str) -> str:
    """Writes the arguments that a message names as the user of the running command would set them."""
    context = click.get_current_context()
    flags = {one.name: one.opts[0] for one in context.command.params if isinstance(one, click.Option)}
    in_recipe = context.meta.get(RECIPE_IN_USE, False)
    if in_recipe:
        flags = {name: flag for name, flag in flags.items() if name == "trust_remote_code"}
    elif "seq_len" in flags:
        flags["max_len"] = flags["seq_len"]

    def spelled(found: re.Match[str]) -> str:
        try:
            value = _literal(found["value"])
            value = {_literal(found["key"]): value} if found["key"] else value
        except (ValueError, SyntaxError):
            return found[0]
        if flag := flags.get(found["name"] or found["bare"]):
            return flag if value is None or value is True else f"{flag} {shlex.quote(_flag_value(value))}"
        if in_recipe and found["name"]:
            shown = value if isinstance(value, str) and value.isidentifier() else _json(value)
            return f"`{found['name']}`" if value is None else f"`{found['name']}: {shown}`"
        return found[0]

    return _TEXT_OR_ARGUMENT.sub(spelled, text)


def _literal(text: str | None) -> Any:
    return text and ast.literal_eval(text.replace(",", "") if text[0].isdigit() else text)


def _flag_value(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{name}={_flag_value(item)}" for name, item in value.items())
    if isinstance(value, list):
        return ",".join(map(_flag_value, value))
    return "..." if value is ... else str(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_flag_value)


@contextlib.contextmanager
def logging_to_terminal() -> Iterator[None]:
    logger, handler = logging.getLogger("turnpack"), _Warnings()
    logger.addHandler(handler)
    propagate, logger.propagate = logger.propagate, False  # Grain gives the root logger a handler of its own
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagate


class _Warnings(logging.Handler):
    """Prints each warning once. Reports are left out, as each command prints its own."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "report") and (text := record.getMessage()) not in self._printed:
            self._printed.add(text)
            click.echo(click.style("warning: ", fg="yellow") + for_terminal(text), err=True)
