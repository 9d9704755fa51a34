"""The arguments of the public functions and their types, which are a recipe's keys and the values that they take.

They are read from the functions' source. Importing `batches` would load Grain and JAX, which takes seconds, and a
typing mistake in a recipe should be reported at once.
"""

import ast
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

import turnpack

_LISTS = ("list", "tuple", "Sequence", "Collection", "Iterable")
_DICTS = ("dict", "Mapping")
_PLAIN = ("None", "bool", "int", "float", "str", "date", "Any")


class Kind(NamedTuple):
    """A kind of value that an argument takes and YAML can spell.

    Attributes:
        name: That of a plain type, or `"list"`, `"dict"` or `"choice"`.
        items: What a list or a dict holds.
        choice: The text, for a choice.
    """

    name: str
    items: "Kinds" = ()
    choice: str = ""


Kinds: TypeAlias = tuple[Kind, ...]


@functools.cache
def parameters(name: str) -> Mapping[str, Kinds]:
    """The named arguments of a public function, class or method, such as `"ChatFormat.from_pretrained"`.

    >>> [kind.choice for kind in parameters("prepare")["on_error"]]
    ['raise', 'skip']
    """
    top, _, method = name.partition(".")
    module, found = _definition("turnpack", top)
    if isinstance(found, ast.ClassDef):
        found = next(part for part in found.body if getattr(part, "name", None) == (method or "__init__"))
    assert isinstance(found, ast.FunctionDef)
    annotated = [(one.arg, one.annotation) for one in (*found.args.args, *found.args.kwonlyargs) if one.annotation]
    return {argument: tuple(_kinds(module, annotation)) or (Kind("Any"),) for argument, annotation in annotated}


def _kinds(module: str, annotation: ast.expr) -> Iterator[Kind]:
    match annotation:
        case ast.BinOp(left, ast.BitOr(), right):
            yield from (*_kinds(module, left), *_kinds(module, right))
        case ast.Constant(None):
            yield Kind("None")
        case ast.Constant(str(text)):
            yield from _kinds(module, ast.parse(text, mode="eval").body)
        case ast.Subscript(ast.Name(generic), inner):
            parts = inner.elts if isinstance(inner, ast.Tuple) else [inner]
            if generic == "Literal":
                yield from (Kind("choice", choice=ast.literal_eval(part)) for part in parts)
            elif generic in (*_LISTS, *_DICTS):
                items = tuple(_kinds(module, parts[generic in _DICTS])) or (Kind("Any"),)
                yield Kind("dict" if generic in _DICTS else "list", items)
        case ast.Name(name) | ast.Attribute(attr=name) if name in _PLAIN:
            yield Kind(name)
        case ast.Name(name):
            home, alias = _definition(module, name)
            if isinstance(alias, ast.AnnAssign) and alias.value:
                yield from _kinds(home, alias.value)


def _definition(module: str, name: str) -> tuple[str, ast.stmt | None]:
    """The statement that defines a name of this module, and the module in which it stands."""
    for statement in _statements(module):
        match statement:
            case ast.FunctionDef(own) | ast.ClassDef(own) | ast.AnnAssign(ast.Name(own)) if own == name:
                return module, statement
            case ast.ImportFrom(str(home), names) if home.startswith("turnpack."):
                if any(one.name == name for one in names):
                    return _definition(home, name)
    return module, None


@functools.cache
def _statements(module: str) -> list[ast.stmt]:
    """Those at the top level, and under `if TYPE_CHECKING`."""
    path = Path(turnpack.__file__).parent.joinpath(*module.split(".")[1:])
    body = ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes()).body
    return [inner for outer in body for inner in (outer.body if isinstance(outer, ast.If) else [outer])]
