"""Small answers whose every part is a placeholder, and what a template writes for them.

They are rendered as for training, so the mask rule says where each begins and ends, and thus which tokens stop it.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from turnpack.blocks import Messages
from turnpack.chat.format import internals_of, with_internals
from turnpack.chat.renderings import render
from turnpack.errors import RUNAWAY, TemplateError
from turnpack.rollout.codec import Codec, Tools, conversation

NO_ROLLOUTS = "no rollouts"


class Argument(NamedTuple):
    """A value, a pattern that finds it in any spelling, and its schema."""

    value: Any
    pattern: str
    schema: dict[str, Any]


HARD, NUMBER, PLAIN, NULL = "kvk1", "kvk2", "kvk3", "kvk8"
_STRING = {"type": "string"}
ARGUMENTS = {
    HARD: Argument("Kva \"b\" 'c' <d> & \\ \\n \u00e9,\n e Kvz", r"(?s:Kva.*?Kvz)", _STRING),
    NUMBER: Argument(73915, "73915", {"type": "integer"}),
    PLAIN: Argument("KvaKvz", "KvaKvz", _STRING),
    "kvk4": Argument(True, "[Tt]rue", {"type": "boolean"}),
    "kvk5": Argument([73916], r"\[\s*73916\s*\]", {"type": "array", "items": _STRING}),
    "kvk6": Argument({"kvo": 73917}, r"\{\W*kvo\W*73917\s*\}", {"type": "object", "additionalProperties": _STRING}),
    "kvk7": Argument(73918.5, r"73918\.5", {"type": "number"}),
    NULL: Argument(None, "null|None", {"type": "number", "nullable": True}),
}
PLACEHOLDER = re.compile(r"(?P<reasoning>Kvr)|(?P<content>Kvc)|(?P<id>kvn\dKvid\d)|(?P<name>kvn\d)|(?P<key>kvk\d)")

_PROPERTIES = {key: argument.schema | {"description": "Kv."} for key, argument in ARGUMENTS.items()}
SCHEMAS = {f"kvn{number}": {"type": "object", "properties": _PROPERTIES, "required": [PLAIN]} for number in range(3)}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Kv.", "parameters": parameters}}
    for name, parameters in SCHEMAS.items()
]


def answer(*arguments: dict[str, Any], content: str = "", reasoning: str = "") -> dict[str, Any]:
    """With a call for each dict of arguments. An id is nine letters and digits, as some templates demand."""
    functions = [{"name": f"kvn{number}", "arguments": own} for number, own in enumerate(arguments)]
    calls = [{"id": f"{own['name']}Kvid0", "type": "function", "function": own} for own in functions]
    fields = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": content} | {name: value for name, value in fields.items() if value}


def values(*keys: str) -> dict[str, Any]:
    return {key: ARGUMENTS[key].value for key in keys}


_USER = {"role": "user", "content": "Kv"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "kvn2", "arguments": {PLAIN: "Kv"}}}
ASKED = [_USER | {"content": "Kvq"}]
ANSWERED: Messages = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Kvq", "name": "kvn2", "tool_call_id": _CALL["id"]},
]

OPENINGS = [
    answer(content="Kvc"),
    answer(content="Kvc", reasoning="Kvr"),
    answer(values(PLAIN)),
    answer(values(PLAIN), reasoning="Kvr"),
    answer(values(PLAIN), content="Kvc", reasoning="Kvr"),
]
"""The ways in which an answer can begin, which may differ after a user and after a tool."""

CALLS = [
    answer(values(*(key for key in ARGUMENTS if key != NULL))),
    answer(values(HARD, PLAIN)),
    *(answer(values(key)) for key in (HARD, NUMBER, NULL)),
    answer({}),
    *(answer(own, own) for own in (values(PLAIN), values(HARD), values(NUMBER), {})),
    *(answer(own, content="Kvc") for own in (values(PLAIN), values(HARD), values(NUMBER), {})),
]
"""Each type of value, and each kind of last value before each thing that may follow it."""

HELD_OUT = [
    answer(content='Kvc says {"a": [1]},\n\n  and (b="c").', reasoning="Kvr, then\n\nmore."),
    answer({HARD: "7", NUMBER: -7, PLAIN: "true", "kvk4": False}),
    answer({HARD: "", "kvk5": ["a b", "7"], "kvk6": {"a": {"b": [1.5, "c"]}, "d": "e"}}),
    answer(values(PLAIN), values(NUMBER, PLAIN), values(PLAIN)),
]
"""Nothing is learnt from these. They test the grammar."""


class Probe(NamedTuple):
    """An answer, and what the template writes after the message before it.

    Attributes:
        prompt: That much of the prompt.
        text: That much of the whole, up to the answer's stop token.
        start: Where in `text` the mask rule begins to train.
    """

    message: dict[str, Any]
    prompt: str
    text: str
    start: int
    stop: str

    def inner_stop(self, stops: Sequence[str]) -> str:
        return next((stop for stop in stops if stop in self.text[self.start :]), "")


def refusal(why: str) -> TemplateError:
    return TemplateError(f"This template cannot serve a Rollout: {why}. Use another template.", reason=NO_ROLLOUTS)


class Prober:
    """Puts questions to one template, with these tools declared."""

    def __init__(self, codec: Codec, tools: Tools) -> None:
        self._codec, self._tools = codec, tools
        self._chat = with_internals(codec.chat, generation_blocks=False, fast_paths=False)

    def probe(self, context: Messages, message: dict[str, Any], later: Messages = ()) -> Probe:
        """Raises a `TemplateError` if the template cannot write this answer whole."""
        rendered = render(self._chat, conversation([*context, message, *later], self._tools))
        turns = [turn for turn in rendered.turns if turn.message == len(context)]
        prompt = self._codec.render(context, self._tools)
        if prompt is None or not turns:
            raise refusal("it builds no prompt for a question")
        asked = rendered.text.find("Kvq") + len("Kvq")
        text = rendered.text[asked : turns[-1].stop]
        stop = max(filter(text.endswith, self._codec.added), key=len, default="")
        if not stop.strip():
            raise refusal(f"an answer ends in {text[-20:]!r}, and not in an added token on which sampling could stop")
        return Probe(message, prompt.partition("Kvq")[2], text.removesuffix(stop), turns[0].start - asked, stop)

    def probes(self, context: Messages, messages: Messages) -> list[Probe]:
        """Those that it can write."""
        found = []
        for message in messages:
            with _unless_refused():
                probe = self.probe(context, message)
                found += [] if self._shows_text_as_reasoning(context, probe) else [probe]
        return found

    def stops(self, probes: Sequence[Probe]) -> tuple[str, ...]:
        """A model may also end on what closes an earlier answer, or on the EOS, unless answers have those inside."""
        others = [internals_of(self._chat).special_tokens.get("eos_token", "")]
        with _unless_refused():
            others.append(self.probe(ASKED, OPENINGS[0], [_USER, answer(content="Kv")]).stop)
        others = [stop for stop in others if stop in self._codec.added]
        outer = [stop for stop in others if not any(probe.inner_stop([stop]) for probe in probes)]
        return tuple(dict.fromkeys([*(probe.stop for probe in probes), *outer]))

    def shows_tools(self) -> bool:
        return "kvn0" in (self._codec.render(ASKED, TOOLS) or "")

    def inline_reasoning(self, plain: Probe) -> tuple[str, str] | None:
        """The tags around reasoning, for a template that writes none but leaves them open or empty, or cuts them."""
        last = re.findall(r"<\w+>(?=\s*\Z)", plain.prompt)
        paired = [token for token in self._codec.added if _closer(token) in self._codec.added]
        opened = [tag for tag in last if tag not in plain.text[: plain.start]]
        emptied = [tag for tag in paired if tag + _closer(tag) in "".join(plain.text.split())]
        opener = next(itertools.chain(opened, emptied, filter(self._cuts, paired)), None)
        return (opener, _closer(opener)) if opener else None

    def _cuts(self, opener: str) -> bool:
        text = self._codec.render([*ASKED, answer(content=f"{opener}Kvr{_closer(opener)}Kvc"), _USER], self._tools)
        return text is not None and "Kvc" in text and "Kvr" not in text

    def _shows_text_as_reasoning(self, context: Messages, probe: Probe) -> bool:
        """As some do with the text beside a call. What a model writes there is reasoning."""
        if not (probe.message["content"] and "tool_calls" in probe.message):
            return False
        moved = probe.message | {"content": "", "reasoning_content": probe.message["content"]}
        return probe.text in (self._codec.render([*context, moved], self._tools, prompt=False) or "")


def _closer(opener: str) -> str:
    return f"{opener[:1]}/{opener[1:]}"


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except TemplateError as error:
        if error.reason == RUNAWAY:
            raise
