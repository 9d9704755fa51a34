"""Rows that share a few shapes and differ in awkward values, to hold the fast path to spans to the slow one."""

import copy

import pytest

from tests.support.masks import answer, system, user
from turnpack import Normalize, TemplateError
from turnpack.chat.format import with_internals
from turnpack.chat.renderings import render
from turnpack.template import finder
from turnpack.template.fast_paths import by_shape

TEXTS = [
    "red", "a", "0", "17", "-0.0", "1e3", "nan", "two words", "two\n\nlines", "cr\r\nlf", 'a "b" \\ {c}', "100%s",
    "\U0001f469 e\u0301", "a < b > c", "<b>&amp;</b>", "assistant", "user\nred", "None", '{"tide": 4}', "[1, 2]",
    "Kvh0q", "Jx0q0a", "call00001", "Why?", "secret", "think", "long " * 40 + "text", "x\x1fy", "RED", "it's",
]  # fmt: skip
FRAMED = ["", " red", "red \n", "<think>\nred\n</think>\n\nhello", "red</think>", "/no_think", "a<|im_end|>b"]
_VALUES = [3, -1.5, True, None, "", " ", [], {}, [1, "b"], {"deep": {"er": ["c"]}}, "<|im_end|>", "</think>"]


def random_shape(rng, calls):
    """For each turn, its number of calls in each step."""
    steps = [
        [rng.choice([1, 1, 1, 2]) for _ in range(rng.choice([0, 1, 1, 2]) * calls)] for _ in range(rng.randint(1, 3))
    ]
    ids = rng.choice(["none", "nine", "long", "counted"])
    return {
        "system": rng.random() < 0.3,
        "thinking": rng.random() < 0.3,
        "turns": steps,
        "ids": ids,
        "tools": calls and rng.random() < 0.85,
    }


def random_row(rng, shape):
    return Normalize()(raw_row(rng, shape))


def raw_row(rng, shape):
    def text():
        return rng.choice(FRAMED if rng.random() < 0.02 else TEXTS)

    def thought():
        return {"reasoning_content": text()} if shape["thinking"] else {}

    def identity(key, number):
        spelled = {"nine": f"{salt}{number:02}", "long": f"call_{salt}{number:017}", "counted": f"call{number:05}"}
        return {key: spelled[shape["ids"]]} if shape["ids"] in spelled else {}

    salt, name, count = f"{rng.randrange(16**7):07x}", rng.choice(["tide", "get_time", "Find.it"]), 0
    messages = [system(text())] * shape["system"]
    for steps in shape["turns"]:
        messages.append(user(text()))
        for size in steps:
            numbers, count = range(count + 1, count + size + 1), count + size
            calls = [
                identity("id", number) | {"type": "function", "function": {"name": name, "arguments": _arguments(rng)}}
                for number in numbers
            ]
            messages.append(answer("", tool_calls=calls, **thought()))
            messages += ({"role": "tool", "content": text(), **identity("tool_call_id", n)} for n in numbers)
        messages.append(answer(text(), **thought()))
    tools = [_tool(rng, each) for each in [name, *"abcdef"[: rng.choice([0, 0, 1, 5])]]]
    return copy.deepcopy({"messages": messages} | ({"tools": tools} if shape["tools"] else {}))


def _arguments(rng):
    others = {key: rng.choice(_VALUES + TEXTS) for key in rng.sample(["b", "Z", "type", 'a"b'], rng.randint(0, 2))}
    return {"port": rng.choice(TEXTS), **others} if rng.random() < 0.9 else others


def _tool(rng, name):
    extra = rng.choice([{}, {}, {"enum": ["a", "b"]}, {"format": "date"}, {"description": "<|im_end|>"}])
    properties = {"port": {"type": "string", "description": "Where.", **extra}}
    parameters = {"type": "object", "properties": properties, "required": ["port"]}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def slow(chat):
    return with_internals(chat, fast_paths=False)


def outcome(chat, row):
    """All that rendering gives, or its refusal."""
    try:
        rendered = render(chat, row)
    except TemplateError as error:
        return str(error)
    return rendered._replace(
        turns=list(rendered.turns),
        notes=list(rendered.notes),
        literals=list(rendered.literals),
        parts=list(rendered.parts),
    )


@pytest.fixture
def eager(monkeypatch):
    """Each shape is traced on its first row, and no row is in the sample."""
    monkeypatch.setattr(by_shape, "TRACE_PLAIN_AT", 1)
    monkeypatch.setattr(by_shape, "TRACE_TOOLS_AT", 1)
    monkeypatch.setattr(finder, "SAMPLE_ONE_IN", 2**64)


def assert_fast_is_slow(chat, rng, shapes, rows):
    reference = slow(chat)
    for number in range(shapes):
        shape = random_shape(rng, calls=number % 3 > 0)
        for row in (random_row(rng, shape) for _ in range(rows)):
            assert outcome(chat, row) == outcome(reference, row), row
