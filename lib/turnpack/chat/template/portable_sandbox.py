"""The sandbox for a Jinja whose internals are unknown: its own code generator, with the checks added as filters."""

from collections.abc import Mapping
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from turnpack.chat.template.result_size import GROWING
from turnpack.chat.template.runtime import Budget
from turnpack.chat.template.sandbox import Program, Sandbox, copy_of

# No template can spell these as names.
_BUDGET, _CHECKED, _GROWING = "turnpack budget", "turnpack checked", "turnpack growing"


class _CountingBudget(Budget):
    """Also counts what macros and blocks write, which is out of sight until they end."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        super().__init__(variables)
        self._written = 0

    def count(self, size: int) -> None:
        self._written += size
        self.check_size(self._written // 16)  # text is counted again in each macro that it passes through


class PortableSandbox(Sandbox):
    def __init__(self) -> None:
        super().__init__(finalize=_counted)
        self.filters[_CHECKED] = jinja2.pass_context(lambda context, value: self._checked(context, value))
        self.filters[_GROWING] = jinja2.pass_context(lambda *args, **kwargs: self.growing_filter(*args, **kwargs))

    def program(self, tree: nodes.Template) -> Program:
        tree = _AddChecks().visit(copy_of(tree))
        template = self.from_string(tree.set_environment(self).set_lineno(1))
        return lambda variables: template.generate({**variables, _BUDGET: _CountingBudget(variables)})

    def budget(self, context: Any) -> Budget:
        return context[_BUDGET]

    def _checked(self, context: Any, value: Any) -> Any:
        self.budget(context).check_time()
        return self.sized(context, value)


@jinja2.pass_context
def _counted(context: Any, value: Any) -> Any:
    if isinstance(value, str):
        context[_BUDGET].count(len(value))
    return value


class _AddChecks(NodeTransformer):
    """Checks the budget in each body that can be repeated, and on each value that is built."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For) and node.test is not None:
            node.test = _checked(node.test)
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            node.body.insert(0, nodes.ExprStmt(_checked(nodes.Const(None))))
        if isinstance(node, nodes.Filter) and node.name in GROWING:
            node.name, node.args = _GROWING, [nodes.Const(node.name), *node.args]
        return _checked(node) if isinstance(node, nodes.Add | nodes.Concat | nodes.Filter) else node


def _checked(value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, _CHECKED, [], [], None, None)
