"""Traces the renderings of a stand-in, and checks each against what the template itself gave."""

import logging
import threading
from collections.abc import Sequence
from typing import Any

import jinja2

from turnpack.chat.template.compiled import Rendering, Template
from turnpack.chat.template.specialize.placeholders import UntraceableError
from turnpack.chat.template.specialize.recording import Recording
from turnpack.chat.template.specialize.rewrite import rewritten
from turnpack.chat.template.specialize.specialized import Specialized
from turnpack.chat.template.specialize.tracing_sandbox import TracingSandbox

_log = logging.getLogger("turnpack")


class Tracer:
    """Specializes one template. It compiles its own copy of that when first asked."""

    def __init__(self, template: Template) -> None:
        self._template, self._absent = template, template.searched()
        self._compiled: tuple[TracingSandbox, jinja2.Template] | None = None
        self._lock = threading.Lock()

    def specialize(self, inputs: Sequence[Any], main: Rendering, others: Sequence[Rendering]) -> Specialized | None:
        """Gives the text of `main`, for rows that take the stand-in's path through all these renderings.

        `inputs` are the stand-in's values, as `Recording` describes them.
        """
        recording = Recording(inputs, self._absent)
        try:
            with self._lock:
                texts = [self._trace(rendering, recording) for rendering in (*others, main)]
            return recording.finish(texts[-1] or "")
        except (UntraceableError, RecursionError, SyntaxError) as error:
            _log.debug("The template is run for each row of this shape, because %s.", error)
            return None

    def _trace(self, rendering: Rendering, recording: Recording) -> str | None:
        sandbox, program = self._compiled = self._compiled or self._compile()
        sandbox.start(recording)
        text: str | None
        try:
            text = program.render(rendering.variables | {"messages": recording.given(rendering.variables["messages"])})
        except UntraceableError:
            raise
        except Exception:  # as in `Template.render`, whatever it raises is a refusal
            text = None
        if recording.actual(text) != rendering.text:
            raise UntraceableError("tracing changes what it writes")
        return text

    def _compile(self) -> tuple[TracingSandbox, jinja2.Template]:
        tree, loops = rewritten(self._template)
        sandbox = TracingSandbox(loops)
        tree.set_environment(sandbox).set_lineno(1)
        return sandbox, sandbox.from_string(tree)
