import json

import pytest

from tests.rows.samples import PNG, A, U, advised, call, calling, notes_of, text, tool
from turnpack import Normalize, source
from turnpack.rows.normalize import normalize

TIDE = tool("tide")


@pytest.mark.parametrize(
    "column",
    [
        {"available_tools": [TIDE]},
        {"specs": json.dumps([TIDE])},
        {"tool_names_and_more": [TIDE["function"]]},
        {"imagePath": "plum"},
        {"file": "plum.PNG"},
        {"scan": {"bytes": PNG, "path": None}},
        {"audio_url": "https://example.org/1"},
        {"sample_weight": 0.5},
        {"train": False},
        {"Weight": 2},
        {"assistant_masks": [0, 1]},
        {"skip": True},
        {"weight": "high"},
        {"train_on": "last"},
        {"rejected_response": "8"},
        {"rejected": [U, A]},
        {"chosen": "B"},
        {"reasoning": "Add them."},
        {"history": [["q", "a"]]},
        {"objects": {"ref": ["a dog"]}},
        {"system_message": "S"},
        {"developer_message": "S"},
        {"is_correct": False},
        {"Complex_CoT": "First the two are added, and then the sum is checked."},
    ],
)
def test_a_column_that_looks_as_if_it_bore_on_training_is_noted_and_kept(column):
    (name,), row = column, {"messages": [U, A], **column}
    assert notes_of(row) == {f"unused column {name!r}": True}
    assert Normalize()(row) == row


def test_ids_metadata_and_repeats_stay_quiet():
    columns = {
        **{"id": 7, "source": "web", "category": "tools", "score": 0.5, "metadata": {"by": "Ann"}, "tags": ["a"]},
        **{
            "image_id": "17",
            "num_tools": 2,
            "tool_name": "tide",
            "used_in_training": "Nano",
            "train_id": 3,
            "tool": "a",
        },
        **{"skip_prompt_formatting": False, "skip": False, "rejected": None, "score_rejected": 2, "model": "m"},
        **{"prompt": "Q", "response": "A", "chosen": [U, A], "original_tools": [TIDE], "system_fingerprint": "f"},
    }
    assert notes_of({"messages": [U, A], **columns}) == {}


def test_a_second_system_prompt_is_noted_unless_it_is_the_same():
    messages = [{"role": "system", "content": "S"}, U, A]
    assert notes_of({"messages": messages, "system": "S"}) == {}
    assert list(notes_of({"messages": messages, "system": "Other"})) == ["unused column 'system'"]


@pytest.mark.parametrize(
    ("row", "right"),
    [
        ({"messages": [U, A], "apis": [TIDE]}, {"messages": [U, A], "tools": [TIDE]}),
        ({"messages": [U, A], "sample_weight": 2}, {"messages": [U, A], "weight": 2}),
        ({"question": "<image>", "answer": "A", "photo": PNG}, {"question": "<image>", "answer": "A", "image": PNG}),
    ],
)
def test_following_a_notes_advice_uses_the_column(row, right):
    (note,) = normalize(row).notes
    assert normalize(source([row], **advised(note.warning))[0]) == (Normalize()(right), [])


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        (A | {"content": [text("A", lang="en")]}, "unused part key 'lang'"),
        (A | {"content": [text("A", value="B")]}, "unused part key 'value'"),
        (U | {"content": [{"type": "image", "image": PNG, "max_pixels": 9}]}, "unused part key 'max_pixels'"),
        (
            U | {"content": [{"type": "image_url", "image_url": {"bytes": PNG, "detail": "low"}}]},
            "unused part key 'detail'",
        ),
        (A | {"text": "B"}, "unused message key 'text'"),
        (A | {"from": "human"}, "unused message key 'from'"),
        (A | {"reasoning": "R", "thinking": "T"}, "unused message key 'thinking'"),
        (calling(call("tide") | {"weight": 0}), "unused call key 'weight'"),
        (calling({"function": {"name": "tide", "arguments": {}, "why": "x"}}), "unused call key 'why'"),
        (calling({"name": "tide", "arguments": {}, "input": {"a": 1}}), "unused call key 'input'"),
        (A | {"content": [{"type": "tool_use", "name": "tide"}, "A"]}, "text after a call"),
    ],
)
def test_a_key_that_is_dropped_is_noted_under_its_name(message, kind):
    assert list(notes_of({"messages": [U, message], "tools": [TIDE]})) == [kind]


def test_ids_nulls_and_repeats_within_a_message_stay_quiet():
    asking = calling({"id": "c", "index": 0, "extra": None} | call("tide")) | {"from": "gpt", "value": "A"}
    assert notes_of({"messages": [U, asking | {"content": "A"}], "tools": [TIDE]}) == {}


@pytest.mark.parametrize(
    "column",
    [
        {"avatarUrl": "https://example.org/ann.png"},
        {"is_correct": True},
        {"developer": "Ann"},
        {"reasoning_style": "brief"},
        {"tool_config": {}},
        {"chosen": json.dumps([U, A])},
    ],
)
def test_a_column_that_only_resembles_those_is_quiet(column):
    assert notes_of({"messages": [U, A], **column}) == {}


@pytest.mark.parametrize(
    "column",
    [{"thinking": {"type": "enabled", "budget_tokens": 9}}, {"reasoning": '{"effort": "low"}'}, {"reasoning": "on"}],
)
def test_a_setting_for_reasoning_is_counted_but_not_logged(column):
    assert notes_of({"messages": [U, A], **column}) == {f"unused column {name!r}": False for name in column}
