"""The variables that a template takes from its caller: those that it may read before it has set them."""

import re
from collections.abc import Iterable, Iterator

import jinja2
import jinja2.ext
from jinja2 import nodes

_JINJAS_OWN = {"loop", "caller", "varargs", "kwargs", "self"}


def variables_read(source: str) -> frozenset[str]:
    """`jinja2.meta` also counts each name that is set within an `if`, such as most templates' `content`."""
    plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source)
    tree = jinja2.Environment(extensions=[jinja2.ext.loopcontrols]).parse(plain)
    return frozenset(_unbound([tree], set(_JINJAS_OWN)))


def _unbound(steps: Iterable[nodes.Node | None], bound: set[str]) -> Iterator[str]:
    """Adds to `bound` the names that these steps are sure to set."""
    for node in steps:
        match node:
            case nodes.Name(ctx="load"):
                yield from {node.name} - bound
            case nodes.Name():
                bound.add(node.name)
            case nodes.Assign():
                yield from _unbound([node.node, node.target], bound)
            case nodes.If():
                branches = [*([arm.test, *arm.body] for arm in (node, *node.elif_)), node.else_]
                after = [set(bound) for _ in branches]
                for branch, own in zip(branches, after, strict=True):
                    yield from _unbound(branch, own)
                bound |= set.intersection(*after)
            case nodes.For():
                yield from _unbound([node.iter, node.target, node.test, *node.body], set(bound))
                yield from _unbound(node.else_, set(bound))
            case nodes.Macro():
                bound.add(node.name)
                yield from _unbound([*node.defaults, *node.args, *node.body], set(bound))
            case nodes.With():
                yield from _unbound([*node.values, *node.targets, *node.body], set(bound))
            case nodes.Node():
                yield from _unbound(node.iter_child_nodes(), bound)
