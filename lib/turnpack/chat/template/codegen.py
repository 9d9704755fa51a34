"""Jinja's code generator, with limits written in and the commonest look-ups inlined.

Each shortcut tests for one exact built-in type and does what the sandbox would do for it. All else goes to
the sandbox, so a template can reach nothing more than it can under transformers.
"""

from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame

from turnpack.chat.template.result_size import GROWING

_LOOP = frozenset({"first", "last", "index", "index0", "length"})
_NEVER_GROW = frozenset({"trim", "length", "default", "first", "last"})
_TESTS = {
    "string": ("isinstance(", ", str)"),
    "defined": ("(not isinstance(", ", Undefined))"),
    "undefined": ("isinstance(", ", Undefined)"),
}
_METHODS = {
    **dict.fromkeys(["startswith", "endswith", "strip", "lstrip", "rstrip", "split", "lower"], "str"),
    **dict.fromkeys(["get", "items", "keys", "values"], "dict"),
}


class InliningGenerator(CodeGenerator):
    _printed: nodes.Node | None = None  # its size is counted where it is written out

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        super().visit_Template(node, frame)
        self.writeline("from turnpack.chat.template.inlining_sandbox import Buffer, Loop, loop_over as LoopContext")
        self.writeline("from turnpack.chat.template.runtime import Namespace as Values")

    def enter_frame(self, frame: Frame) -> None:
        super().enter_frame(frame)
        if not frame.rootlevel:
            self.writeline("context.steps_until_check -= 1")
            self.writeline("if context.steps_until_check < 0: context.check_time()")

    def buffer(self, frame: Frame) -> None:
        frame.buffer = self.temporary_identifier()
        self.writeline(f"{frame.buffer} = Buffer(context)")

    def _output_child_to_const(self, node: nodes.Expr, frame: Frame, finalize: Any) -> str:
        if not isinstance(node, nodes.TemplateData | nodes.Const):
            raise nodes.Impossible  # nothing may be computed while compiling, where no limit holds
        return super()._output_child_to_const(node, frame, finalize)

    def _output_child_pre(self, node: nodes.Expr, frame: Frame, finalize: Any) -> None:
        self._printed = node
        super()._output_child_pre(node, frame, finalize)

    def visit_Add(self, node: nodes.BinExpr, frame: Frame) -> None:
        self.write("(" if node is self._printed else "context.sized(")
        self._printed = node.left
        self.visit(node.left, frame)
        self.write(" + ")
        self.visit(node.right, frame)
        self.write(")")

    def visit_Concat(self, node: nodes.Concat, frame: Frame) -> None:
        self.write("(" if node is self._printed else "context.sized(")
        super().visit_Concat(node, frame)
        self.write(")")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if isinstance(node.node, nodes.Name) and node.node.name == "loop" and node.attr in _LOOP:
            self._of_loop(node.node, node.attr, frame)
        elif hasattr(dict, node.attr) or node.attr.startswith("_"):
            super().visit_Getattr(node, frame)
        else:
            self._entry(node.node, node.attr, "getattr", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = node.arg.value if isinstance(node.arg, nodes.Const) else None
        if isinstance(key, str) and not hasattr(dict, key) and not key.startswith("_"):
            self._entry(node.node, key, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name not in _TESTS or node.args or node.kwargs or node.dyn_args or node.dyn_kwargs:
            return super().visit_Test(node, frame)
        before, after = _TESTS[node.name]
        self.write(before)
        self.visit(node.node, frame)
        return self.write(after)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        method = node.node
        if forward_caller or not isinstance(method, nodes.Getattr) or method.attr not in _METHODS:
            return super().visit_Call(node, frame, forward_caller=forward_caller)
        value, name = self.temporary_identifier(), method.attr
        self.write(f"({value}.{name} if type({value} := ")
        self.visit(method.node, frame)
        self.write(f") is {_METHODS[name]} else environment.method(context, {value}, {name!r}))(*()")
        self.signature(node, frame)
        return self.write(")")

    def visit_Filter(self, node: nodes.Filter, frame: Frame) -> None:
        if node.name in GROWING and node.node is not None:
            self.write("environment.growing_filter(context, ")
            self.visit(node.node, frame)
            self.write(f", {node.name!r}")
            self.signature(node, frame)
        else:
            self.write("(" if node is self._printed or node.name in _NEVER_GROW else "context.sized(")
            super().visit_Filter(node, frame)
        self.write(")")

    def _entry(self, owner: nodes.Expr, key: str, slow: str, frame: Frame) -> None:
        """A key of a dict or a namespace."""
        value = self.temporary_identifier()
        self.write(f"(({value}[{key!r}] if {key!r} in {value} else environment.absent({key!r})) if type({value} := ")
        self.visit(owner, frame)
        self.write(
            f") is dict else {value}._values[{key!r}] if type({value}) is Values and {key!r} in {value}._values"
            f" else environment.{slow}({value}, {key!r}))"
        )

    def _of_loop(self, owner: nodes.Expr, name: str, frame: Frame) -> None:
        value = self.temporary_identifier()
        self.write(f"({value}.{name} if type({value} := ")
        self.visit(owner, frame)
        self.write(f") is Loop else environment.getattr({value}, {name!r}))")
