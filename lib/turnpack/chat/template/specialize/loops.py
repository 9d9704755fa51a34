"""A loop over an opaque value cannot be traced. It becomes a small template of its own, which is run for each row."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

from jinja2 import nodes
from jinja2.runtime import Macro, Undefined

from turnpack.chat.template.compiled import Template
from turnpack.chat.template.free_variables import names_read
from turnpack.chat.template.runtime import Namespace
from turnpack.chat.template.specialize.placeholders import UntraceableError
from turnpack.chat.template.specialize.recording import Operation, Recording

SOURCE = "__loop_source__"
UNKNOWN = object()
"""The value of a namespace's attribute that such a loop may have set."""

_MARK = re.compile(r"Kvl\d+[az]")


class Loop:
    """A `for` of a template, which reads the value that it goes over from the variable `SOURCE`.

    Attributes:
        reads: The other variables that it needs, itself or through its macros.
    """

    def __init__(self, number: int, node: nodes.For, macros: "Macros", template: Template) -> None:
        self._number, self._template = number, template
        self._macros = macros.reachable(node)
        self._nodes = [*self._macros.values(), node]
        self.reads = sorted({name for part in self._nodes for name in names_read(part)} - {SOURCE})
        self._is_closed = all(macros.is_closed(name) for name in self._macros)

    def derive(self, recording: Recording, source: Any, given: Mapping[str, Any]) -> str:
        """A placeholder for the loop's text. `given` has the values of `reads` where the loop stands."""
        variables, namespaces = {}, {}
        for name, value in given.items():
            if name in self._macros and not (self._is_closed and type(value) is Macro):
                raise UntraceableError(f"the macro {name} may depend on where it is called")
            if type(value) is Namespace:
                namespaces[name] = value.__getstate__()
            elif not (
                name in self._macros or type(value) is Undefined or value is self._template.globals.get(name, ...)
            ):
                variables[name] = value
        if len(namespaces) > 1:
            raise UntraceableError("two namespaces may be the same")
        run = self._run_showing_all if type(source) is dict else self._run
        text = recording.derive(Operation(f"loop {self._number}", run), source, variables, namespaces)
        for name, target in itertools.product(namespaces, self._targets):
            given[name][target] = UNKNOWN
        return text

    @functools.cached_property
    def _targets(self) -> set[str]:
        return {target.attr for part in self._nodes for target in part.find_all(nodes.NSRef)}

    @functools.cached_property
    def _compiled(self) -> Template:
        return self._template.part(self._nodes)

    def _run(self, source: Any, variables: Mapping[str, Any], namespaces: Mapping[str, Any]) -> str:
        fresh = {name: Namespace(values) for name, values in namespaces.items()}
        return self._compiled.render({**self._template.globals, "messages": (), **variables, **fresh, SOURCE: source})

    def _run_showing_all(self, source: dict[str, Any], *others: Any) -> str:
        """Gives nothing unless marks around the object's strings show that each is written, and as it is."""
        marks: list[str] = []

        def marked(text: str) -> str:
            marks.extend((f"Kvl{len(marks)}a", f"Kvl{len(marks)}z"))
            return text.replace(core, marks[-2] + core + marks[-1], 1) if (core := text.strip()) else text

        text, with_marks = self._run(source, *others), self._run(_with_strings(source, marked), *others)
        return text if all(mark in with_marks for mark in marks) and _MARK.sub("", with_marks) == text else ""


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if type(value) is dict:
        return {key: _with_strings(inner, change) for key, inner in value.items()}
    if type(value) is list:
        return [_with_strings(inner, change) for inner in value]
    return change(value) if type(value) is str and value.strip() else value


class Macros:
    """The macros at the top of a template whose names mean nothing else in it."""

    def __init__(self, tree: nodes.Template) -> None:
        self._bound = collections.Counter(name.name for name in tree.find_all(nodes.Name) if name.ctx != "load")
        self._bound.update(macro.name for macro in tree.find_all(nodes.Macro))
        self._macros = {n.name: n for n in tree.body if isinstance(n, nodes.Macro) and self._bound[n.name] == 1}
        self._reads = {name: names_read(macro) for name, macro in self._macros.items()}

    def reachable(self, node: nodes.Node) -> dict[str, nodes.Macro]:
        found: set[str] = set()
        waiting = set(names_read(node))
        while waiting := waiting.intersection(self._macros) - found:
            found |= waiting
            waiting = {name for macro in waiting for name in self._reads[macro]}
        return {name: macro for name, macro in self._macros.items() if name in found}

    def is_closed(self, name: str) -> bool:
        """Whether it reads no variable that the template sets, so that all it reads is the same everywhere."""
        return all(read in self._macros or not self._bound[read] for read in self._reads[name])
