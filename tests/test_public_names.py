"""Pins every public signature and flag. What a line of public_names.txt loses belongs in CHANGELOG.md.

`python -m tests.test_public_names` prints the file as the code has it.
"""

import dataclasses
import difflib
import functools
import importlib
import inspect
import re
import typing
from pathlib import Path

import click

import turnpack
from tests.support import megatron
from turnpack.batching.dataset import BatchIterator
from turnpack.cli.main import main
from turnpack.corpus.report import Count, Report, SourceReport
from turnpack.pipeline import Stage

ROOT = Path(__file__).parents[1]
ADAPTERS = ("hf", "jax", "megatron", "ray", "torch")
MODULES = ["turnpack", "turnpack.layout", "turnpack.options", *(f"turnpack_adapters.{name}" for name in ADAPTERS)]
HANDED_OUT = [BatchIterator, Report, SourceReport, Count]  # reached through public names, though they have none
PRIVATELY_MADE = [turnpack.Examples, turnpack.Corpus, turnpack.Batches, turnpack.Recipe, *HANDED_OUT]


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))


def described(name, value):
    if typing.is_typeddict(value):
        yield f"{name}: {', '.join(value.__annotations__)}"
    elif typing.get_origin(value) or not callable(value):
        yield name
    else:
        yield name + ("" if value in PRIVATELY_MADE else signature(value))
        if value in HANDED_OUT and dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        for member, inner in vars(value).items() if inspect.isclass(value) else ():
            if member.startswith("_") or (issubclass(value, Stage) and hasattr(Stage, member)):  # the driver's
                continue
            if isinstance(inner, property | functools.cached_property):
                yield f"{name}.{member}"
            elif inspect.isroutine(getattr(value, member)):
                yield f"{name}.{member}{signature(getattr(value, member))}"


def flags():
    for name, command in main.commands.items():
        for option in command.params:
            default = option.to_info_dict()["default"]
            kind = f" {'|'.join(option.type.choices)}" if isinstance(option.type, click.Choice) else ""
            more = " required" if option.required else f" = {default}" if type(default) in (int, str) else ""
            yield f"turnpack {name} {' '.join(option.opts)}{kind}{more}"


def listing():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    for kind in HANDED_OUT:
        yield from described(kind.__name__, kind)
    yield from flags()


@megatron.isolated
def test_signatures_and_flags_are_as_pinned():
    pinned = (ROOT / "tests/public_names.txt").read_text().splitlines()
    changes = list(difflib.unified_diff(pinned, list(listing()), n=0, lineterm=""))
    assert not changes, "\n".join(changes)


def test_the_reference_page_has_every_public_name_and_flag():
    page = (ROOT / "docs/reference.md").read_text("utf-8")
    pinned = (ROOT / "tests/public_names.txt").read_text()
    names = re.findall(r"^turnpack(?:_adapters\.\w+|\.layout|\.options)?\.(\w+)", pinned, re.MULTILINE) + re.findall(
        r"--[\w-]+", pinned
    )
    assert [name for name in names if not re.search(rf"[`.]{name}\b", page)] == []


def test_a_flag_has_the_default_of_the_argument_that_it_sets():
    arguments = inspect.signature(turnpack.prepare).parameters
    for command in main.commands.values():
        for option in command.params:
            if option.name in arguments and type(default := option.to_info_dict()["default"]) in (int, str):
                assert default == arguments[option.name].default, option.name


if __name__ == "__main__":
    megatron.enable()
    print("\n".join(listing()))
