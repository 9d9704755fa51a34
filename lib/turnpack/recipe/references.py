"""What a recipe refers to: paths, which are relative to its file, and the user's makers and steps.

URLs and Hub names are left as they are. A function is named as `FILE.py:FUNCTION` or `MODULE:FUNCTION`, also in a flag.
"""

import difflib
import glob
import importlib
import os
import runpy
import sys
import urllib.parse
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from turnpack.read.names import exists, is_hub_name, is_url
from turnpack.recipe.document import Node, value_of


def new_path(node: Node, folder: str) -> str:
    """A place that need not exist yet."""
    text = value_of(node, str)
    return text if is_url(text) else os.path.normpath(os.path.join(folder, os.path.expanduser(text)))


def existing_path(node: Node, folder: str) -> str:
    """A file, a folder, a glob that matches something, or a URL."""
    path, text = new_path(node, folder), value_of(node, str)
    if is_url(path) or os.path.exists(path):
        return path
    if exists(pattern := new_path(node, glob.escape(folder))):
        return pattern
    parent, name = os.path.split(path)
    nearest = difflib.get_close_matches(name, os.listdir(parent) if os.path.isdir(parent) else [], 1)
    advice = [f"Did you mean {other!r}?" for other in nearest]
    advice += ["Write paths with forward slashes."] * ("\\" in text)
    advice += ["Variables of the environment are not expanded."] * ("$" in text)
    raise node.error(
        f"{node.name} is {node}, but there is nothing at {path!r}. "
        + (" ".join(advice) or "Paths are relative to the recipe.")
    )


def path_or_hub_name(node: Node, folder: str) -> str:
    """A name that starts with a folder beside the recipe is a path. So is one that the library would take for one."""
    text = value_of(node, str)
    is_local = os.path.exists(text) or os.path.isdir(os.path.join(folder, text.partition("/")[0]))
    return text if is_hub_name(text, folder) and not is_local else existing_path(node, folder)


def template(node: Node, folder: str) -> str:
    """A file, unless it is Jinja text or the name of a template."""
    text: str = value_of(node, str)
    is_name = text.replace("-", "_").isidentifier() and not os.path.isfile(os.path.join(folder, text))
    return text if is_name or "{{" in text or "{%" in text else existing_path(node, folder)


def source_folder(out: str, name: str) -> str:
    """One folder directly under `out`, whatever the source is called.

    >>> source_folder("s3://runs/7/", "../maths")
    's3://runs/7/%2E.%2Fmaths'
    """
    spelled = "".join(one if one.isalnum() else urllib.parse.quote(one, safe="") for one in name)
    return f"{out.rstrip('/')}/{'%2E' + spelled[1:] if spelled.startswith('.') else spelled}"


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


def functions_in(arguments: Mapping[str, Any]) -> list[NamedFunction]:
    return [one for one in (arguments.get("maker"), *(arguments.get("steps") or ())) if isinstance(one, NamedFunction)]


def loaded(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with their `maker` and `steps` loaded. An edit to a function's file counts as a new `version`."""
    own, named = dict(arguments), functions_in(arguments)
    if isinstance(own.get("maker"), NamedFunction):
        own["maker"] = own["maker"].load()
    if "steps" in own:
        own["steps"] = [step.load() for step in own["steps"]]
    if named and own.get("version") is not None:
        own["version"] = " ".join([own["version"], *(function.identity() for function in named)])
    return own
