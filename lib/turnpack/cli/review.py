"""`turnpack check`: what a template trains in three small chats, and what to beware of."""

import contextlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from turnpack.blocks import Rendered
from turnpack.chat.format import ChatFormat, internals_of, with_internals
from turnpack.chat.history import render_history
from turnpack.chat.renderings import Renderings, render
from turnpack.chat.tokenize import tokenize
from turnpack.errors import RowError, TemplateError, explain
from turnpack.rollout.export import response_template
from turnpack.rollout.learn import learn
from turnpack.template.spelling import PROBE_TOOLS
from turnpack.tokens.mask import mask
from turnpack.values import Example


def _chat(*texts: str, **answer: Any) -> list[dict[str, Any]]:
    return [
        {"role": "assistant", "content": text, **answer} if number % 2 else {"role": "user", "content": text}
        for number, text in enumerate(texts)
    ]


_CALL = {"id": "call00001", "type": "function", "function": {"name": "lookup", "arguments": {"needle": "neap"}}}
_SYSTEM = {"messages": [{"role": "system", "content": "Be brief."}, *_chat("Name a tree.", "Birch.")]}
CHATS: dict[str, dict[str, Any]] = {
    "plain": {"messages": _chat("Name a tree.", "Birch.", "Another.", "Elm.")},
    "tool": {
        "tools": PROBE_TOOLS,
        "messages": [
            *_chat("What is a neap?", "", tool_calls=[_CALL]),
            {"role": "tool", "content": "a weak tide", "name": "lookup", "tool_call_id": "call00001"},
            {"role": "assistant", "content": "A weak tide."},
        ],
    },
    "reasoning": {
        "messages": _chat("2+3?", "5", reasoning_content="Add.") + _chat("Double it.", "10", reasoning_content="5+5.")
    },
}


def review(chat: ChatFormat, stops: Collection[int]) -> tuple[dict[str, Example | None], list[str]]:
    """Each chat's example, unless the template cannot render it, and the warnings."""
    examples: dict[str, Example | None] = dict.fromkeys(CHATS)
    found = []
    for name, conversation in (*CHATS.items(), ("system", _SYSTEM)):
        try:
            rendered = render(chat, conversation)
        except TemplateError as error:
            if name == "plain":
                raise
            found.append(f"roles dropped or refused, in the {name} chat, " + error.message)
            continue
        if name in CHATS:
            examples[name] = example = _example(chat, rendered)
            found += _stop_warnings(chat, rendered, example, stops)
            found += _history_warnings(chat, conversation, rendered)
            found += _block_warnings(chat, name, example)
    return examples, list(dict.fromkeys(found))


def round_trip(chat: ChatFormat) -> tuple[dict[str, Any], str]:
    """Whether a Rollout reads the template's answers back, as JSON and in words."""
    facts: dict[str, Any] = {"reads": [], "stop_tokens": [], "fault": None, "response_template": None}
    try:
        learnt = learn(chat, with_tools=True)
    except TemplateError as error:
        return facts | {"fault": error.message}, "no answer round-trips. " + error.message
    reads = ["text", *["reasoning"] * bool(learnt.grammar.leaving("reasoning")), *["calls"] * (not learnt.fault)]
    facts |= {"reads": reads, "stop_tokens": list(learnt.stops), "fault": learnt.fault or None}
    with contextlib.suppress(TemplateError):
        facts["response_template"] = response_template(chat)
    words = f"answers round-trip with {', '.join(reads)}, and stop on {' or '.join(learnt.stops)}."
    return facts, words + (f" Calls do not: {learnt.fault}." if learnt.fault else "")


def own_stops(chat: ChatFormat, model: str) -> set[int]:
    """The tokens on which the model's generation ends."""
    from transformers.utils import cached_file

    try:
        path = cached_file(model, "generation_config.json")
    except OSError:
        path = None
    configured = json.loads(Path(path).read_bytes()).get("eos_token_id") if path else None
    listed = configured if isinstance(configured, list) else [configured]
    return {stop for stop in (*listed, chat.tokenizer.eos_token_id) if stop is not None}


def _example(chat: ChatFormat, rendered: Rendered) -> Example:
    return mask(tokenize(chat, [rendered]), "assistant").example(0)


def _stop_warnings(chat: ChatFormat, rendered: Rendered, example: Example, stops: Collection[int]) -> Iterator[str]:
    for turn, end in zip(rendered.turns, example.turn_ends, strict=True):
        if turn.lacks_stop:
            yield explain(
                "stop token missing: nothing ends an answer, so prepare refuses such chats unless {history}.",
                history="exact",
            )
        elif (token := int(example.tokens[end - 1])) not in stops:
            name, own = chat.tokenizer.decode([token]), chat.tokenizer.convert_ids_to_tokens(sorted(stops))
            yield f"stop token {name!r} is not among the model's own, {own}. Add it to eos_token_id when you serve."


def _history_warnings(chat: ChatFormat, conversation: dict[str, Any], rendered: Rendered) -> Iterator[str]:
    if any(turn.regains_reasoning for turn in rendered.turns):
        yield "history rewritten: earlier answers lose their reasoning. prepare splits such chats to keep it."
    elif any(turn.regains_prompt for turn in rendered.turns):
        yield "history rewritten: earlier answers follow another prompt than a server's. prepare splits such chats."
    elif any(turn.loses_reasoning for turn in rendered.turns):
        yield explain(
            "reasoning dropped: the template does not write it, so prepare needs {ignore} for such chats.",
            ignore=["reasoning"],
        )
    elif len(render_history(Renderings(chat, [conversation]), 0, rendered, "exact", "assistant")) > 1:
        yield explain(
            "history rewritten: earlier answers are written unlike the last. {history} splits such chats.",
            history="exact",
        )


def _block_warnings(chat: ChatFormat, name: str, example: Example) -> Iterator[str]:
    if not all(template.has_blocks for template in internals_of(chat).templates.values()):
        return
    other = with_internals(chat, generation_blocks=not internals_of(chat).generation_blocks)
    try:
        differing = np.flatnonzero(_example(other, render(other, CHATS[name])).weights != example.weights)
    except RowError as error:
        yield "generation markers disagree with the rule: " + error.message
        return
    if len(differing):
        shown = list(dict.fromkeys(chat.tokenizer.decode([token]) for token in example.tokens[differing].tolist()))
        yield f"generation markers disagree with the rule on {shown[:6]}. They count only with --generation-blocks."
