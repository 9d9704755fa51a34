"""Splits a conversation where a template rewrites its earlier turns, so that each is trained as it was said."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from turnpack.chat.format import ChatFormat
from turnpack.chat.mask import TrainOn
from turnpack.chat.render import parts_of, render
from turnpack.chat.rendered import CONTEXT, LAST, RECOVERABLE, Rendered

History: TypeAlias = Literal["keep_reasoning", "exact", "as_rendered"]


def render_history(
    chat: ChatFormat, conversation: Mapping[str, Any], history: History, train_on: TrainOn
) -> list[Rendered]:
    """Renderings of ever longer beginnings of the conversation. Each answer is trained in exactly one."""
    rendered = render(chat, conversation)
    if history == "as_rendered" or train_on == "all" or "messages" not in conversation:
        return [rendered]
    if history == "keep_reasoning" and not [turn for turn in rendered.turns if turn[3] & RECOVERABLE]:
        return [rendered]

    messages = conversation["messages"]
    waiting = {
        message
        for _, _, message, flags in rendered.turns
        if not flags & CONTEXT and (flags & LAST or train_on != "last") and messages[message].get("weight", 1)
    }
    renderings, end = [], len(messages) - 1
    while waiting:
        spoilt = {message for _, _, message, flags in rendered.turns if flags & RECOVERABLE}
        here = {
            index
            for index in waiting
            if index == end
            or not (index in spoilt or (history == "exact" and _differs(chat, conversation, index, rendered)))
        }
        if here:
            weights = [message.get("weight", 1.0) * (index in here) for index, message in enumerate(messages)]
            renderings.append(rendered._replace(weights=weights))
        if waiting := waiting - here:
            end = max(waiting)
            rendered = _beginning(chat, conversation, end)
    return renderings[::-1] or [rendered]


def _beginning(chat: ChatFormat, conversation: Mapping[str, Any], last: int) -> Rendered:
    return render(chat, {**conversation, "messages": conversation["messages"][: last + 1]})


def _differs(chat: ChatFormat, conversation: Mapping[str, Any], index: int, rendered: Rendered) -> bool:
    """Whether an answer, or all before it, stands otherwise in `rendered` than when it had just been said.

    A call is judged by its prompt: the model goes on from the result, and templates add boilerplate to
    whichever turn comes last.
    """
    messages = conversation["messages"]
    if messages[index + 1]["role"] == "tool":
        before, tools, kwargs = parts_of(chat, {**conversation, "messages": messages[:index]})
        prompt = chat._renderer(bool(tools)).text(before, tools, kwargs, prompt=True)
        if prompt is not None and rendered.text.startswith(prompt):
            return False
    alone = _beginning(chat, conversation, index)
    return not rendered.text.startswith(alone.text[: max(turn[1] for turn in alone.turns)])
