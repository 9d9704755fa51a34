"""A conversation that a step leaves as it was is not read again. Any change, however slight, is seen."""

import copy
import gc

import numpy as np
import pytest

from tests.support.masks import TOOLS, answer, calling, exchanges, result, row, user
from tests.support.tokenizers import stock
from turnpack import prepare

CALLS = row(user("Tide?"), calling({"port": "Hull", "day": 1}), result("4"), answer("Four."), tools=TOOLS, id=1)


def _arguments(conversation):
    return conversation["messages"][1]["tool_calls"][0]["function"]["arguments"]


@pytest.mark.parametrize(
    ("given", "change"),
    [
        (exchanges("a", "b"), lambda one: None),
        (exchanges("a", "b"), lambda one: one["messages"][1].update(content="c")),
        (exchanges("a", "b"), lambda one: one["messages"][1].update(content=np.array(["c", "d"]))),
        (exchanges("a", "b", tags=["x"]), lambda one: one["tags"].append("y")),
        (CALLS, lambda one: None),
        (CALLS, lambda one: _arguments(one).update(day=True)),
        (CALLS, lambda one: _arguments(one).update(port=_arguments(one).pop("port"))),
        (CALLS, lambda one: one["tools"][0]["function"].update(description="Other.")),
        (CALLS, lambda one: one.update(id=1.0)),
    ],
)
def test_a_step_that_works_in_place_gives_what_the_changed_row_gives(given, change):
    chat, changed, before = stock("qwen3"), copy.deepcopy(given), repr(given)
    change(changed)
    (stepped,) = prepare([given], chat, steps=[lambda one: one, lambda one: change(one) or one])
    (wanted,) = prepare([changed], chat)
    assert stepped == wanted
    assert repr(stepped.origin.columns) == repr(wanted.origin.columns)
    assert repr(given) == before


def test_a_note_that_a_step_could_have_mended_is_still_made():
    rows = [row(user("Tide?"), answer("Let me see."), {"role": "tool", "content": "4"}, answer("Four."))]
    assert "result without a call" in prepare(rows, stock("qwen3"), steps=[lambda one: one]).report.notes


def test_the_collector_is_left_as_it_was_even_by_a_step_that_fails():
    before = gc.get_threshold()
    with pytest.raises(ZeroDivisionError):
        prepare([CALLS], stock("qwen3"), steps=[lambda one: 1 / 0])
    assert gc.get_threshold() == before
