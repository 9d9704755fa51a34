"""A sentinel in any field of any format turns up in the text, in the report or in the error."""

import copy
import random
import re

import pytest

from tests.formats import log_samples
from tests.formats.published import data_sets, preference_sets
from tests.formats.samples import OPENAI, A, U, node, tool
from tests.support import pages
from tests.support.models import chat
from turnpack import DataError, TemplateError, prepare
from turnpack.formats import table
from turnpack.formats.normalizer import Normalizer
from turnpack.formats.preferences import PREFERENCES

DATUM = {
    "model_input": {"chunks": [{"tokens": [5, 6]}]},
    "loss_fn_inputs": {"target_tokens": [6, 7], "weights": [0, 1]},
}
ROWS = [
    *(data_sets(0)[name] for name in ("Tulu 3", "ShareGPT", "Alpaca", "Dolly", "GSM8K", "Llama-Nemotron", "C4")),
    OPENAI,
    {"prompt": "Q", "completion": "A"},
    {"prompt": [U], "completion": [A]},
    {"query": "Q", "tools": [tool("tide")], "answers": [{"name": "tide", "arguments": {"port": "Cork"}}]},
    node("prompter", "Q", node("assistant", "A"), node("assistant", "B")),
    {"prompt": node("prompter", "Q", node("assistant", "A"))},
    {"input_ids": [5, 6], "loss_mask": [0, 1]},
    {"prompt_ids": [5], "response_ids": [6], "response_mask": [1]},
    {"tokens": [5, 6], "response_length": 1},
    DATUM,
    *log_samples.ROWS.values(),
]
PAIRS = [
    *preference_sets(0).values(),
    {"input": {"messages": [U]}, "preferred_output": [A], "non_preferred_output": [A | {"content": "B"}]},
    {"prompt_ids": [5], "chosen_ids": [6], "rejected_ids": [7]},
    {"prompt": [U], "completion": [A], "label": True},
]
CASES = [(row, False) for row in ROWS] + [(row, True) for row in PAIRS]
SENTINEL = "zqx7"


def name_of(row, preferences):
    return table.find_format(Normalizer()._row(row), preferences).name


def objects_in(value, path=()):
    """The path to each object within a value."""
    if isinstance(value, dict | list):
        yield from [path] * isinstance(value, dict)
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from objects_in(value[key], (*path, key))


def with_sentinel(row, path, value):
    row = copy.deepcopy(row)
    holder = row
    for key in path:
        holder = holder[key]
    holder[SENTINEL] = value
    return row


def trained_and_counted(row, preferences):
    model = chat(template_name="qwen3")
    corpus = prepare([row], model, preferences=preferences, ignore=["reasoning", "tools"])
    return "".join(model.tokenizer.decode(example.tokens) for example in corpus), " ".join(corpus.report.notes)


def is_accounted_for(row, path, preferences):
    """A field within a column, a key or a transcript's event that is counted as a whole is counted with that."""
    try:
        text, counted = trained_and_counted(row, preferences)
    except (DataError, TemplateError) as error:
        return SENTINEL in str(error) or error.reason != "unused field"
    holders = [key for key in path if isinstance(key, str)]
    if path[:1] == ("messages",) and "type" in row["messages"][path[1]]:
        holders.append(row["messages"][path[1]]["type"])
    return SENTINEL in text + counted or any(repr(holder) in counted for holder in holders)


@pytest.mark.parametrize("number", range(len(CASES)))
def test_a_new_field_anywhere_is_trained_counted_or_refused(number):
    (row, preferences), rng = CASES[number], random.Random(number)
    values = [SENTINEL, f"The {SENTINEL} is part of a sentence.", [SENTINEL], {SENTINEL: 1}, False, 0.5]
    assert trained_and_counted(row, preferences)[0]
    lost = [
        path
        for path in objects_in(row)
        if not is_accounted_for(with_sentinel(row, path, rng.choice(values)), path, preferences)
    ]
    assert not lost, name_of(row, preferences)


def test_every_format_of_the_table_has_a_row_here_and_a_line_in_the_manual():
    for formats, rows, page in (
        (table.FORMATS, [*ROWS, log_samples.CODEX_EVENTS[0]], "data.md"),
        (PREFERENCES, PAIRS, "preferences.md"),
    ):
        assert {name_of(row, rows is PAIRS) for row in rows} == {entry.name for entry in formats}
        section = pages.text_of(page).partition("## Formats")[2].partition("\n## ")[0]
        lines = dict(re.findall(r"^\| \[?([^]|]+?)(?:\]\S+)? \|(.*)", section, re.MULTILINE)[1:])
        assert lines.keys() == {entry.name for entry in formats}
        assert all(f"`{column}`" in lines[entry.name] for entry in formats for column in entry.needs)
