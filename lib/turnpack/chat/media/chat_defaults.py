"""The template and the options that a processor chooses for a chat with audio or video.

Some processors override `apply_chat_template`, to swap in another template for a video or to turn on sampling.
The override is run as it is, over a base class that records what it is handed.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from turnpack.chat.media.refusals import cannot_serve
from turnpack.values import MediaKind


class ChatDefaults(NamedTuple):
    """`template` is `None` where the processor keeps to its usual one. `options` are for its `__call__`."""

    template: str | None
    options: Mapping[str, Any]


def chat_defaults(processor: Any, kinds: Sequence[MediaKind]) -> ChatDefaults:
    """Raises `TemplateError` if the processor builds its prompts without a template."""
    from transformers import ProcessorMixin

    if type(processor).apply_chat_template is ProcessorMixin.apply_chat_template:
        return ChatDefaults(None, {})
    recorded = []

    class Recorder(ProcessorMixin):
        def apply_chat_template(self, conversation: Any, chat_template: Any = None, **given: Any) -> str:
            recorded.append(ChatDefaults(chat_template, given.get("processor_kwargs") or {}))
            return ""

    twin = copy.copy(processor)
    twin.__class__ = type(type(processor).__name__, (type(processor), Recorder), {})
    parts = [*({"type": kind} for kind in kinds), {"type": "text", "text": "What is this?"}]
    why = "it builds its prompts in Python and not with a Jinja template, so the answers cannot be found for certain."
    try:
        twin.apply_chat_template([{"role": "user", "content": parts}])
    except Exception as error:  # a processor is other people's code, and may raise anything
        raise cannot_serve(processor, kinds[-1], why) from error
    if not recorded:
        raise cannot_serve(processor, kinds[-1], why)
    return recorded[0]
