"""Splits a conversation where a template rewrites its earlier turns, so that each is trained as it was said."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from turnpack.blocks import Rendered, Turn
from turnpack.chat.format import ChatFormat, internals_of
from turnpack.chat.renderings import Renderings, render, text_of, with_messages
from turnpack.chat.tokenize import tokenize
from turnpack.errors import TemplateError, explain
from turnpack.options import History, TrainOn
from turnpack.template.finder import mismatch, sampled

_MOST_KEPT = 2**25  # characters of the beginnings of one conversation

_SHORT = 10  # with no more messages than this, nothing is saved


def render_history(
    block: Renderings, number: int, whole: Rendered, history: History, train_on: TrainOn, max_len: int | None = None
) -> list[Rendered]:
    """Renderings of ever longer beginnings of one of a block's conversations. Each answer is trained in exactly one.

    Args:
        whole: The rendering of the whole conversation. It comes back itself if it serves.
        max_len: Answers that begin far past it are trained in none, as they would only be cut off.

    Raises:
        TemplateError: If a trained answer would have no stop token.
    """
    chat, conversation = block.chat, block.conversations[number]
    if train_on == "all" or "messages" not in conversation or not may_split(whole.turns, history):
        return [whole]

    own_weights = whole.weights or [1.0] * len(conversation["messages"])
    trained = {
        turn.message
        for turn in whole.turns
        if turn.is_answer and (turn.follows_last_user or train_on != "last") and own_weights[turn.message]
    }
    waiting = trained if max_len is None else trained - _out_of_reach(chat, whole, trained, history, max_len)
    renderings, end, rendered = [], len(own_weights) - 1, whole
    is_reworded = _comparison(block, number, whole) if history == "exact" else None
    while waiting:
        altered = {turn.message for turn in rendered.turns if needs_own_example(turn, history)}
        here = {
            index
            for index in waiting
            if index == end or not (index in altered or (is_reworded and is_reworded(index, rendered.text)))
        }
        _require_stops(rendered, here)
        if here == trained and rendered is whole:
            break
        if here:
            weights = [weight * (index in here) for index, weight in enumerate(own_weights)]
            renderings.append(rendered._replace(weights=weights))
        if waiting := waiting - here:
            end = max(waiting)
            rendered = _beginning(block, number, whole, end)
    return renderings[::-1] or [whole]


def may_split(turns: Sequence[Turn], history: History) -> bool:
    """Whether these turns give a reason to split their conversation, or to refuse it for a missing stop."""
    if history in ("exact", "as_rendered"):
        return history == "exact"
    return any(turn.lacks_stop or needs_own_example(turn, history) for turn in turns)


def needs_own_example(turn: Turn, history: History) -> bool:
    """Whether the answer is spared a fault if the conversation ends with it."""
    if history == "keep_reasoning":
        return turn.regains_reasoning or turn.precedes_tools
    return turn.regains_reasoning or turn.regains_prompt or (history == "exact" and turn.lacks_stop)


def _require_stops(rendered: Rendered, answers: set[int]) -> None:
    for turn in rendered.turns:
        if turn.lacks_stop and turn.message in answers:
            raise TemplateError(
                explain(
                    "The template writes no token after this answer on which a model could stop. Pass {history:fix} to "
                    "train each answer in an example of its own that ends with the tokenizer's eos_token, or a "
                    "{template=} that closes its answers. ",
                    history="exact",
                )
                + explain("{history} trains it without a stop.", history="as_rendered"),
                reason="no stop token",
                index=turn.message,
            )


def _out_of_reach(chat: ChatFormat, whole: Rendered, answers: set[int], history: History, max_len: int) -> set[int]:
    """The answers that begin after twice `max_len` even in the whole, where the template shortens history most.

    The first overlong answer is kept, so that the row is reported as too long. So is the first that needs an example
    of its own, so that the answers before it are split as they would be without a limit.
    """
    if len(whole.text) <= 2 * max_len:
        return set()
    near, far = set(), {}
    for start, turn in zip(tokenize(chat, [whole]).turns.spans[:, 0].tolist(), whole.turns, strict=True):
        if start < 2 * max_len:
            near.add(turn.message)
        elif turn.message in answers and turn.message not in near:
            far[turn.message] = needs_own_example(turn, history)
    return set(list(far)[1:]) - {min(filter(far.get, far), default=-1)}


def _comparison(block: Renderings, number: int, whole: Rendered) -> Callable[[int, str], bool]:
    """Gives a test of whether an answer, or all before it, stands otherwise in a text than when it had just been said.

    A call is judged by its prompt alone: the model goes on from the result, and templates add boilerplate to
    whichever turn comes last.
    """

    @functools.lru_cache(_MOST_KEPT // (len(whole.text) + 1))
    def as_said(index: int) -> str:
        alone = _beginning(block, number, whole, index)
        return alone.text[: max(turn.stop for turn in alone.turns)]

    def is_reworded(index: int, text: str) -> bool:
        following = block.conversations[number]["messages"][index + 1]
        return following["role"] != "tool" and not text.startswith(as_said(index))

    return is_reworded


def _beginning(block: Renderings, number: int, whole: Rendered, last: int) -> Rendered:
    """The messages up to and with number `last`. Its weights are for the caller to set, and its notes may be fewer.

    A long beginning has a fast path. The template writes it once, so its text is exact. Its earlier turns are taken
    from the whole, as far as the two texts agree. The others are found on a short conversation, provided that its text
    ends as the beginning's does.

    Raises:
        FastPathMismatch: If the fast path fails on a beginning of the sample.
    """
    joined = None
    if last >= _SHORT and _is_plain(whole) and internals_of(block.chat).fast_paths:
        beginning = with_messages(block.conversations[number], range(last + 1))
        with contextlib.suppress(TemplateError):  # a template may refuse the short conversation alone
            joined = _joined(beginning, text_of(block.chat, beginning), whole, functools.partial(block.excerpt, number))
        if joined and sampled([joined.text]) and render(block.chat, beginning).turns != joined.turns:
            raise mismatch(joined.text)
    return joined or block.excerpt(number, range(last + 1))


def _is_plain(whole: Rendered) -> bool:
    """Only a message with a weight can have a turn that is no answer."""
    has_only_answers = not whole.weights or all(turn.is_answer for turn in whole.turns)
    return has_only_answers and not (whole.literals or whole.parts or whole.attached.media)


def _joined(
    beginning: Mapping[str, Any], text: str | None, whole: Rendered, excerpt: Callable[[Sequence[int]], Rendered]
) -> Rendered | None:
    messages = beginning["messages"]
    if text is None:
        return None
    last = len(messages) - 1
    earlier = [turn for turn in whole.turns if turn.message < last]
    count = bisect.bisect_left(earlier, True, key=lambda turn: not text.startswith(whole.text[: turn.stop]))
    while count and count < len(earlier) and earlier[count].message == earlier[count - 1].message:
        count -= 1
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not count or not users or users[0] > (joint := earlier[count - 1]).message:
        return None

    question = users[bisect.bisect_left(users, joint.message) - 1]
    context = [*range(min(users[0], earlier[0].message)), question]
    first = question + 1 if joint.regains_prompt else joint.message  # so that it holds what is rewritten
    short = excerpt([*context, *range(first, len(messages))])
    skipped = first - len(context)
    own = [turn for turn in short.turns if turn.message + skipped == joint.message]
    if not own or (_length(own[-1]), own[-1].regains_prompt) != (_length(joint), joint.regains_prompt):
        return None
    ending = short.text[own[-1].start :]  # with a stop token, where the template itself writes none
    if not ending.startswith(text[joint.start :]):
        return None

    shift = joint.start - own[-1].start
    turns = [
        turn if turn.follows_last_user == (turn.message > users[-1]) else turn._replace(follows_last_user=True)
        for turn in earlier[:count]
    ]
    turns += (
        turn._replace(start=turn.start + shift, stop=turn.stop + shift, message=turn.message + skipped)
        for turn in short.turns
        if turn.start > own[-1].start
    )
    return whole._replace(text=text[: joint.start] + ending, turns=turns, notes=short.notes)


def _length(turn: Turn) -> int:
    return turn.stop - turn.start
