"""Rewrites a template so that every operation on a value passes through the tracer.

Filters, tests, calls, look-ups and arithmetic already pass through Jinja's sandbox. Comparisons, slices, `~`, loops
and unpacking do not, so each becomes a call of one of the tracer's own filters, whose names no template can spell.
"""

from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from turnpack.chat.template.compiled import Template
from turnpack.chat.template.sandbox import copy_of
from turnpack.chat.template.specialize.loops import SOURCE, Loop, Macros
from turnpack.chat.template.specialize.placeholders import UntraceableError

_UNSUPPORTED = (nodes.EvalContextModifier, nodes.Block, nodes.Extends, nodes.Include, nodes.Import, nodes.FromImport)


def rewritten(template: Template) -> tuple[nodes.Template, list[Loop]]:
    """The tree for tracing, and the loops that it names by their numbers."""
    rewriter = _Rewriter(template)
    return rewriter.visit(copy_of(template.tree)), rewriter.loops


def hook_name(name: str) -> str:
    return f"turnpack {name}"


def _hook(name: str, value: Any, *arguments: Any) -> nodes.Filter:
    return nodes.Filter(value, hook_name(name), list(arguments), [], None, None)


class _Rewriter(NodeTransformer):
    def __init__(self, template: Template) -> None:
        self._template, self._macros = template, Macros(template.tree)
        self.loops: list[Loop] = []

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        if isinstance(node, _UNSUPPORTED):
            raise UntraceableError(f"it has a {type(node).__name__}")
        node = super().generic_visit(node)
        match node:
            case nodes.Compare(expr=nodes.Filter(name="length", args=[], kwargs=[]) as length, ops=[operand]):
                return _hook("compare length", length.node, nodes.Const(operand.op), operand.expr)
            case nodes.Compare(ops=[operand]):
                return _hook("compare", node.expr, nodes.Const(operand.op), operand.expr)
            case nodes.Compare():
                node.expr = _hook("constant", node.expr)
                for link in node.ops:
                    link.expr = _hook("constant", link.expr)
            case nodes.Getitem(arg=nodes.Slice() as part):
                ends = (end or nodes.Const(None) for end in (part.start, part.stop, part.step))
                return _hook("slice", node.node, *ends)
            case nodes.Concat():
                node.nodes = [_hook("printed", part) for part in node.nodes]
            case nodes.Pair():
                node.key = _hook("constant", node.key)
            case nodes.Assign(target=nodes.Tuple()):
                node.node = _hook("unpacked", node.node, _depth(node.target))
            case nodes.AssignBlock(target=nodes.Tuple()):
                raise UntraceableError("a block is unpacked")
            case nodes.With():
                pairs = zip(node.values, node.targets, strict=True)
                node.values = [_hook("unpacked", value, _depth(target)) for value, target in pairs]
            case nodes.Call() | nodes.Filter() | nodes.Test():
                node.dyn_args = node.dyn_args and _hook("unpacked", node.dyn_args, nodes.Const(1))
                node.dyn_kwargs = node.dyn_kwargs and _hook("unpacked", node.dyn_kwargs, nodes.Const(1))
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        """If what it goes over turns out to be opaque, a `Loop` writes its text."""
        apart = copy_of(node)
        source = _take_source(apart)
        node = self.generic_visit(node)
        node.iter = _hook("unpacked", node.iter, nodes.Const(_depth(node.target).value + 1))
        if source is None or node.recursive:
            return node
        self.loops.append(loop := Loop(len(self.loops), apart, self._macros, self._template))
        given = nodes.Dict([nodes.Pair(nodes.Const(name), nodes.Name(name, "load")) for name in loop.reads])
        written = nodes.Output([_hook("loop", source, nodes.Const(len(self.loops) - 1), given)])
        return nodes.If(_hook("is opaque", copy_of(source)), [written], [], [node])


def _take_source(loop: nodes.For) -> nodes.Expr | None:
    """Takes `call.arguments` out of `for ... in call.arguments.items() | sort`, and puts `SOURCE` there."""
    holder: Any = loop
    field = "iter"
    while True:
        match inner := getattr(holder, field):
            case nodes.Filter():
                holder, field = inner, "node"
            case nodes.Call(node=nodes.Getattr() as method):
                holder, field = method, "node"
            case _:
                setattr(holder, field, nodes.Name(SOURCE, "load"))
                return inner if _is_path(inner) else None


def _is_path(node: nodes.Node) -> bool:
    match node:
        case nodes.Getattr() | nodes.Getitem(arg=nodes.Const()):
            return _is_path(node.node)
    return isinstance(node, nodes.Name)


def _depth(target: nodes.Node) -> nodes.Const:
    """How many levels of a value this target takes apart."""
    inner = (_depth(item).value + 1 for item in target.items) if isinstance(target, nodes.Tuple) else ()
    return nodes.Const(max(inner, default=0))
