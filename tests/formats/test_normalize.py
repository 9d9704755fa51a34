import collections
import contextlib
import copy
import datetime
import json
import pickle
import random
import re
from pathlib import Path

import numpy as np
import pytest

from tests.formats.samples import BASE64, LOGS, TOOL_ROWS, A, U, call, calling, node, result, sharegpt, text, tool
from tests.support.models import SMOLLM, chat, tokenizer
from tests.support.tokenizers import stock
from turnpack import DataError, Normalize, encode, prepare
from turnpack.formats.normalizer import renormalize
from turnpack.formats.ordinary import COLUMNS

DOCS = Path(__file__).parents[2] / "docs"
PAGE = "".join((DOCS / f"{name}.md").read_text(encoding="utf-8") for name in ("data", "weights", "tools", "logs"))
DOCUMENTED = [json.loads(block) for block in re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)]
SEEDS = [
    *DOCUMENTED,
    *TOOL_ROWS,
    {"messages": [U | {"content": [{"type": "image", "index": 0}, "Q"]}, A], "images": [b"x"]},
    {"conversations": sharegpt(("human", "<image>Q"), ("gpt", "A")), "image": {"bytes": b"x"}, "system": "S"},
    {"messages": [U, calling(call("f"))], "metadata": {"train_turns": [0, 1], "tools": [tool("f")]}},
    {"messages": sharegpt(("system", "<tools>f"), ("tool", "<tool_response>1</tool_response>")), "tools": [tool("f")]},
    {"messages": [U, A], "chat_template_kwargs": {"a": 1}},
    *({"request": request, "response": response} for request, response in LOGS.values()),
    *(request | response for request, response in LOGS.values()),
    {"contents": [{"parts": [{"inlineData": {"data": BASE64}}, {"functionResponse": {"parts": ["x"]}}]}]},
    {"messages": [U, A | {"content": [text("A", train=False)]}], "loss_mask": [0, 1], "weight": 2, "label": True},
    {"messages": [U, calling(call("f"), call("g")), result({"a": 1}, name="g"), result("<image>")], "image": b"x"},
    {"messages": [U, {"role": "assistant", "function_calls": "f(a=1)"}], "rejected": [A], "specs": [tool("f")]},
    {"prompt": node("prompter", "Q", node("assistant", "A", rank=0), node("assistant", "B", deleted=True))},
    {"input": {"messages": [U]}, "preferred_output": [A], "chosen": [U, A]},
]
WORDS = [
    *sorted(COLUMNS),
    *("role", "content", "from", "value", "weight", "loss", "tool_calls", "function_call", "function", "name", "id"),
    *("arguments", "parameters", "type", "index", "reasoning", "thinking", "refusal", "url", "path", "bytes"),
    *("user", "assistant", "tool", "gpt", "image_url", "base64", "metadata", "chosen", "Messages", "ROLE"),
    *("parts", "contents", "request", "label", "masked", "train_detail", "_result", "tool_call", "tool_result"),
    *("source", "tool_call_id", "call_id", "toolUse", "json", "thought", "functionCall", "input_schema", "replies"),
]
ODDITIES = [
    *(None, True, 0, 1, -1, 0.5, 10**5000, float("nan"), float("inf"), 1j, b"\xff", (), [], {}, {1: 2}, {None: 1}),
    *("", " ", "[", "[]", "{}", "null", '"x"', "[1]", "\ud800", "\0", "<image>", "data:,é", "file://", "[" * 5000),
    *(np.zeros(2), np.zeros((2, 2)), np.array(1), np.array([]), np.float32(1), np.bool_(True), np.str_("user")),
    *({"a"}, datetime.date(2024, 1, 2), range(3), U, A, [U, A], [[]], [None], {"a": [], "b": []}),
]


def as_templates_see(conversation):
    """With the order of keys, which a template may print."""
    messages = conversation.get("messages", ())
    return json.dumps([{key: m[key] for key in m if key != "weight"} for m in messages], default=repr)


def mutated(value, rng):
    """A copy with one change somewhere."""
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        changed = copy.copy(value)
        key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
        changed[key] = mutated(value[key], rng)
        return changed
    other = rng.choice(rng.choice([WORDS, ODDITIES, ODDITIES]))
    match rng.randrange(7), value:
        case 0 | 1 | 2, dict():
            return value | {rng.choice([*WORDS, 1, None, 10**5000]): other}
        case 3, dict():
            return dict(list(value.items())[1:])
        case 0 | 1, list():
            return rng.choice([value[1:], value * 2, [*value, other], tuple(value)])
        case 4, _:
            return [value]
        case 5, _:
            with contextlib.suppress(TypeError, ValueError):
                return json.dumps(value)
    return other


@pytest.mark.parametrize("seed", range(2))
def test_any_row_is_refused_with_a_data_error_or_reaches_a_fixed_point_unchanged(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, outcomes = random.Random(seed), collections.Counter()
    for _ in range(1200):
        row = rng.choice(SEEDS)
        for _ in range(rng.randint(1, 4)):
            row = mutated(row, rng)
        before = pickle.dumps(row)
        try:
            made = Normalize()(row)
        except DataError as error:
            outcomes[error.reason] += 1
            assert len(str(error).encode()) < 2000  # noqa: PT017
        else:
            outcomes["read"] += 1
            for one in () if row is None else made if isinstance(made, tuple) else [made]:
                again, notes, *_ = renormalize(one)
                assert again == one or repr(again) == repr(one)  # a copy of NaN is unequal to it
                assert all(note.lasting for note in notes)
                assert as_templates_see(again) == as_templates_see(one)
        assert pickle.dumps(row) == before
    assert outcomes["read"] > 120
    assert len(outcomes) > 12


@pytest.mark.parametrize("row", DOCUMENTED)
def test_each_example_row_of_the_manual_has_something_to_train(row):
    assert encode(row, chat(SMOLLM, "qwen2_5"), ignore="reasoning").weights.any()


def test_the_manual_shows_its_rows():
    assert len(DOCUMENTED) >= 10


def test_the_result_shares_no_message_with_its_row():
    row = copy.deepcopy(TOOL_ROWS[0])
    made = Normalize()(row)
    made["messages"][0]["content"] = "changed"
    made["messages"][1]["tool_calls"][0]["function"]["arguments"].clear()
    made["tools"][0]["function"].clear()
    assert row == TOOL_ROWS[0]


def test_skipping_gives_none_also_after_pickling():
    normalize = pickle.loads(pickle.dumps(Normalize(on_error="skip", roles={"me": "user"})))
    assert normalize({"q": "Q"}) is None
    assert normalize({"messages": [U | {"role": "me"}]}) == {"messages": [U]}


def test_a_sharegpt_system_turn_is_in_the_ids_and_not_trained():
    row = {"conversations": sharegpt(("system", "Reply in French."), ("human", "Cat?"), ("gpt", "Chat."))}
    example, decode = encode(row, chat()), tokenizer(SMOLLM).decode
    assert "Reply in French." in decode(example.tokens)
    assert decode(example.tokens[example.weights > 0]) == "Chat.<|im_end|>"


def test_skipped_rows_are_counted_by_reason(write):
    good = json.dumps({"messages": [U, A]})
    path = write("rows.jsonl", "\n".join([good, "{", good.replace("user", "narrator"), "{}", good]))
    corpus = prepare(path, chat(), on_error="skip")
    assert [example.origin.line for example in corpus] == [1, 5]
    assert set(corpus.report.dropped) == {"invalid JSON", "unknown role", "unknown shape"}


def test_what_a_user_does_to_one_rows_tools_reaches_no_other_row():
    def spoil(conversation):
        conversation["tools"][0]["function"]["description"] += " Spoilt."
        return conversation

    qwen, tide = stock("qwen3"), {"name": "tide", "description": "Tells the tide."}
    rows = [{"messages": [U, A], "tools": [tide]}] * 20
    before = encode(rows[0], qwen)
    spoilt = [spoil(Normalize()(row)) for row in rows]
    assert {row["tools"][0]["function"]["description"] for row in spoilt} == {"Tells the tide. Spoilt."}
    assert list(prepare(rows, qwen, steps=[spoil])) == [encode(spoilt[0], qwen)] * 20
    assert list(prepare(rows, qwen)) == [before] * 20 != [encode(spoilt[0], qwen)] * 20
