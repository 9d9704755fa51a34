"""The user's makers and steps, which a recipe or a flag names as `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""

import importlib
import os
import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash


@dataclass(frozen=True)
class NamedFunction:
    """A function whose code has not run yet. A relative `place` is looked for in `folder`."""

    place: str
    name: str
    folder: str

    @property
    def file(self) -> str | None:
        return os.path.join(self.folder, os.path.expanduser(self.place)) if self.place.endswith(".py") else None

    def load(self) -> Callable[[Any], Any]:
        """Runs the file, or imports the module. Either can import the modules in `folder`."""
        if self.folder not in sys.path:
            sys.path.append(self.folder)
        try:
            defined = runpy.run_path(self.file) if self.file else vars(importlib.import_module(self.place))
        except (OSError, ImportError, SyntaxError) as error:
            raise ValueError(f"cannot load {self.place}: {error}") from None
        if not callable(defined.get(self.name)):
            raise ValueError(f"found no function {self.name!r} in {self.place}")
        return defined[self.name]

    def identity(self) -> str:
        """Its name, and a hash of its file if it is named by one."""
        code = xxhash.xxh3_64_hexdigest(Path(self.file).read_bytes()) if self.file else self.place
        return f"{code}:{self.name}"


def named_function(text: str, folder: str) -> NamedFunction | None:
    """`None` for a bare name, such as that of a built-in maker."""
    place, _, name = text.rpartition(":")
    if text.endswith(".py"):
        raise ValueError(f"name the function too, as in {text}:FUNCTION")
    return NamedFunction(place.strip(), name.strip(), folder) if place else None


def loaded(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with their `maker` and `steps` loaded. An edit to a function's file counts as a new `version`."""
    own = dict(arguments)
    named = [one for one in (own.get("maker"), *own.get("steps", ())) if isinstance(one, NamedFunction)]
    if isinstance(own.get("maker"), NamedFunction):
        own["maker"] = own["maker"].load()
    if "steps" in own:
        own["steps"] = [step.load() for step in own["steps"]]
    if named and own.get("version") is not None:
        own["version"] = " ".join([own["version"], *(function.identity() for function in named)])
    return own
