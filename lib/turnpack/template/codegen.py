"""Jinja's code generator with limits written in and the commonest look-ups inlined, and what its code runs on.

Each shortcut tests for one exact built-in type and does what the sandbox would do for it. All else goes to the
sandbox, so a template can reach nothing more than it can under transformers. This leans on Jinja 3.1's internals.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.nodes import EvalContext
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import safe_range
from jinja2.utils import missing

from turnpack.template.sandbox import GLOBALS, GROWING, SIZE, Budget, Namespace, Sandbox

_LOOP = frozenset({"first", "last", "index", "index0", "length"})
_TESTS = {  # what to write before the value and after it, where `{0}` is a free name
    "string": ("isinstance(", ", str)"),
    "defined": ("(not isinstance(", ", Undefined))"),
    "undefined": ("isinstance(", ", Undefined)"),
    "none": ("(({0} := ", ") is None)"),
    "mapping": ("(type({0} := ", ") is dict or type({0}) is not str and isinstance({0}, Mapping))"),
}
_METHODS = {
    **dict.fromkeys(["startswith", "endswith", "strip", "lstrip", "rstrip", "split", "lower"], "str"),
    **dict.fromkeys(["get", "items", "keys", "values"], "dict"),
}

_CHECK_EVERY = 64

Program: TypeAlias = Callable[[dict[str, Any]], Iterable[str]]
"""From a template's variables, its globals among them, to the pieces of its text."""


class InliningGenerator(CodeGenerator):
    """Writes the Python code of a template.

    Attributes:
        never_grow: The filters whose results need not be sized.
        conditions: What else a `str`, a `dict` or an entry of a namespace must meet for a shortcut, as code.
    """

    never_grow = frozenset({"trim", "length", "default", "first", "last"})
    conditions: Mapping[str, str] = {"str": "", "dict": "", "entry": ""}
    _printed: nodes.Node | None = None  # its size is counted where it is written out

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        super().visit_Template(node, frame)
        self.writeline(f"from {__name__} import Loop, Mapping, loop_over as LoopContext")
        self.writeline(f"from {Namespace.__module__} import Namespace as Values")

    def enter_frame(self, frame: Frame) -> None:
        super().enter_frame(frame)
        if not frame.rootlevel:
            self.writeline("context.steps_until_check -= 1")
            self.writeline("if context.steps_until_check < 0: context.check_time()")

    def buffer(self, frame: Frame) -> None:
        """That of a macro or a block. Its size is counted as each piece is added."""
        super().buffer(frame)
        self.writeline(f"{frame.buffer}_size = 0")

    def visit_Output(self, node: nodes.Output, frame: Frame) -> None:
        if frame.buffer is None:
            return super().visit_Output(node, frame)
        for piece in node.nodes:
            super().visit_Output(nodes.Output([piece]), frame)
            self._count_last_piece(frame)
        return None

    def end_write(self, frame: Frame) -> None:
        super().end_write(frame)
        if frame.buffer is not None:
            self._count_last_piece(frame)

    def _count_last_piece(self, frame: Frame) -> None:
        size = f"{frame.buffer}_size"
        self.writeline(f"if ({size} := {size} + len({frame.buffer}[-1])) > {SIZE}: context.budget.check_size({size})")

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

    def visit_NSRef(self, node: nodes.NSRef, frame: Frame) -> None:
        self.writeline(f"{frame.symbols.ref(node.name)}._values[{node.attr!r}]")

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name not in _TESTS or _has_arguments(node):
            return super().visit_Test(node, frame)
        value = self.temporary_identifier()
        before, after = (code.format(value) for code in _TESTS[node.name])
        self.write(before)
        self.visit(node.node, frame)
        return self.write(after)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        method = node.node
        has_others = forward_caller or node.kwargs or node.dyn_args or node.dyn_kwargs
        if has_others or not isinstance(method, nodes.Getattr) or method.attr not in _METHODS:
            return super().visit_Call(node, frame, forward_caller=forward_caller)
        value, name = self.temporary_identifier(), method.attr
        self.write(f"({value}.{name} if type({value} := ")
        self.visit(method.node, frame)
        condition = self.conditions[_METHODS[name]].format(value)
        self.write(f") is {_METHODS[name]}{condition} else environment.method(context, {value}, {name!r}))(")
        for argument in node.args:
            self.visit(argument, frame)
            self.write(", ")
        return self.write(")")

    def visit_Filter(self, node: nodes.Filter, frame: Frame) -> None:
        if node.name in GROWING and node.node is not None and (node.name != "tojson" or _has_arguments(node)):
            self.write("environment.growing_filter(context, ")
            self.visit(node.node, frame)
            self.write(f", {node.name!r}")
            self.signature(node, frame)
        else:
            self.write("(" if node is self._printed or node.name in self.never_grow else "context.sized(")
            super().visit_Filter(node, frame)
        self.write(")")

    def _entry(self, owner: nodes.Expr, key: str, slow: str, frame: Frame) -> None:
        """A key of a dict or a namespace."""
        value = self.temporary_identifier()
        self.write(f"(({value}[{key!r}] if {key!r} in {value} else environment.absent({key!r})) if type({value} := ")
        self.visit(owner, frame)
        entry = f"{value}._values[{key!r}]"
        self.write(
            f") is dict{self.conditions['dict'].format(value)}"
            f" else {entry} if type({value}) is Values and {key!r} in {value}._values"
            f"{self.conditions['entry'].format(entry)} else environment.{slow}({value}, {key!r}))"
        )

    def _of_loop(self, owner: nodes.Expr, name: str, frame: Frame) -> None:
        value = self.temporary_identifier()
        self.write(f"({value}.{name} if type({value} := ")
        self.visit(owner, frame)
        self.write(f") is Loop else environment.getattr({value}, {name!r}))")


def _has_arguments(node: nodes.Filter | nodes.Test) -> bool:
    return bool(node.args or node.kwargs or node.dyn_args or node.dyn_kwargs)


class InliningSandbox(Sandbox):
    """The sandbox in which templates are run."""

    code_generator_class = InliningGenerator

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.absent = functools.lru_cache(1024)(lambda key: self.undefined(obj={}, name=key))

    def program(self, tree: nodes.Template) -> Program:
        tree.set_environment(self)
        template = self.from_string(tree)
        render, blocks = template.root_render_func, template.blocks
        run = functools.partial(_freeing_macros, render) if tree.find(nodes.Macro) else render
        return lambda variables: run(RenderContext(self, variables, blocks))

    def call(
        self, context: Any, function: Any, /, *args: Any, _loop_vars: Any = None, _block_vars: Any = None, **kwargs: Any
    ) -> Any:
        """Nothing that a template can call reads the variables of its loop or its block."""
        if type(function) is not Macro:
            is_direct = function is safe_range or function is GLOBALS["namespace"]
            return function(*args, **kwargs) if is_direct else super().call(context, function, *args, **kwargs)
        is_simple = not (function.caller or function.catch_kwargs or function.catch_varargs)
        if is_simple and not context.eval_ctx.autoescape and len(args) <= len(function.arguments):
            rest = function.arguments[len(args) :]
            if not kwargs:
                return function._func(*args, *[missing] * len(rest))
            if list(kwargs) == list(rest):
                return function._func(*args, *kwargs.values())
        return function(context.eval_ctx, *args, **kwargs)

    def method(self, context: "RenderContext", owner: Any, name: str) -> Callable[..., Any]:
        return functools.partial(self.call, context, self.getattr(owner, name))


def _freeing_macros(render: Callable[[Context], Iterable[str]], context: Context) -> Iterator[str]:
    """A macro and its render's variables refer to each other, so only the collector would free them, and slowly."""
    try:
        yield from render(context)
    finally:
        for value in context.vars.values():
            if type(value) is Macro:
                vars(value).clear()


class RenderContext(Context):
    """One render's variables. The generated code counts its steps down here, and passes what it builds to `sized`."""

    steps_until_check = 16 * _CHECK_EVERY
    name = None

    def __init__(self, environment: jinja2.Environment, parent: dict[str, Any], blocks: Any) -> None:
        # Context's own set-up takes a third as long as rendering a short chat.
        self.environment, self.parent, self.vars, self.exported_vars = environment, parent, {}, set()
        self.eval_ctx = EvalContext(environment)
        self.blocks = {name: [block] for name, block in blocks.items()} if blocks else blocks

    @functools.cached_property
    def budget(self) -> Budget:
        return Budget(self.parent)

    def derived(self, locals: dict[str, Any] | None = None) -> "RenderContext":
        """The variables of a scoped block, on the same budget."""
        self.check_time()
        scoped = copy.copy(self)
        scoped.vars = {}
        scoped.parent = self.get_all() | {name: value for name, value in (locals or {}).items() if value is not missing}
        return scoped

    def check_time(self) -> None:
        self.steps_until_check = _CHECK_EVERY
        self.budget.check_time()

    def sized(self, value: Any) -> Any:
        if isinstance(value, (str, list, tuple)) and len(value) > SIZE:
            self.budget.check_size(len(value))
        return value


class Loop(LoopContext):
    """Jinja's `loop`, with plain attributes where it goes over a list, as it does over the messages."""

    index0, index, first, last = -1, 0, True, False
    _recurse, depth0 = None, 0

    def __init__(self, items: list[Any], undefined: Any) -> None:
        self._items, self._undefined, self._length = items, undefined, len(items)

    def __iter__(self) -> Any:
        for index0, item in enumerate(self._items):
            self.index0, self.index, self.first, self.last = index0, index0 + 1, not index0, index0 + 1 == self._length
            yield item, self

    @property
    def previtem(self) -> Any:
        return self._undefined("there is no previous item") if self.first else self._items[self.index0 - 1]

    @property
    def nextitem(self) -> Any:
        return self._undefined("there is no next item") if self.last else self._items[self.index]


def loop_over(iterable: Any, *rest: Any) -> LoopContext:
    """Stands in for `LoopContext` in the generated code. A recursive loop has further arguments."""
    return Loop(iterable, *rest) if type(iterable) is list and len(rest) == 1 else LoopContext(iterable, *rest)
