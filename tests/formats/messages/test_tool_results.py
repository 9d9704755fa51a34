import itertools
import json

import pytest

from tests.formats.samples import A, U, call, calling, messages_of, notes_of, result, sharegpt, stock, tool
from tests.support.masks import text_of
from turnpack import ChatFormat, Normalize, encode, prepare
from turnpack.formats.normalizer import renormalize

TOOLS = [tool(name) for name in "abc"]
PLAIN = calling(*map(call, "abc"))
WITH_IDS = calling(*({"id": f"id_{name}"} | call(name) for name in "abc"))


def of(name):
    return result(name.upper(), tool_call_id=f"id_{name}")


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_results_come_in_their_calls_order_and_gain_nothing(order):
    named = {name: result(name.upper(), name=name) for name in "abc"}
    assert messages_of(U, WITH_IDS, *map(of, order), A) == [U, WITH_IDS, *map(of, "abc"), A]
    for asking in PLAIN, WITH_IDS:
        assert messages_of(U, asking, *map(named.get, order), A) == [U, asking, *named.values(), A]


def test_results_without_a_name_take_the_calls_that_are_left():
    messages = messages_of(U, WITH_IDS, result("B"), of("a"), result("C"))
    assert [message["content"] for message in messages[2:]] == ["A", "B", "C"]


def test_an_id_that_is_used_twice_is_told_apart_by_name_and_by_turn():
    asking = calling({"id": "0"} | call("a"), {"id": "0"} | call("b"))
    first, second = (result(name, tool_call_id="0", name=name) for name in "ab")
    assert messages_of(U, *[asking, second, first] * 2) == [U, *[asking, first, second] * 2]


def test_a_result_may_come_after_later_turns():
    later = calling({"id": "id_d"} | call("a"))
    messages = [U, WITH_IDS, of("a"), of("b"), later, of("d"), A, of("c"), A]
    assert messages_of(*messages) == messages


def test_an_older_call_takes_the_id_that_its_result_has():
    asking, answer = messages_of({"role": "assistant", "function_call": {"name": "a"}}, of("a"))
    assert asking["tool_calls"][0]["id"] == answer["tool_call_id"] == "id_a"


@pytest.mark.parametrize(
    ("messages", "found", "index"),
    [
        ([WITH_IDS, of("a"), of("z")], "the id 'id_z'", 3),
        ([WITH_IDS, of("a"), of("a")], "the id 'id_a'", 3),
        ([PLAIN, result("Z", name="z")], "of 'z'", 2),
        ([PLAIN, *[result("x")] * 4], "cannot be paired", 5),
        ([result("x"), PLAIN], "cannot be paired", 1),
        ([of("a")], "the id 'id_a'", 1),
        ([PLAIN, result("B", name="b")], "The call to 'a' has no result", 2),
    ],
)
def test_a_result_that_cannot_be_paired_is_refused(refusal, messages, found, index):
    error = refusal({"messages": [U, *messages, A]})
    assert (error.reason, error.index, found in str(error)) == ("unpaired result", index, True)


@pytest.mark.parametrize(
    ("messages", "kinds"),
    [
        ([WITH_IDS, of("b"), A], ["call without a result"]),
        ([A, result("x"), A], ["result without a call"]),
        ([WITH_IDS], []),
        ([A | {"content": "<tool_call>{}</tool_call>"}, of("a"), A], []),
    ],
)
def test_a_gap_that_can_be_trained_is_noted(messages, kinds):
    assert list(notes_of({"messages": [U, *messages], "tools": TOOLS})) == kinds


@pytest.mark.parametrize(
    ("columns", "is_noted"),
    [
        ({}, True),
        ({"tools": TOOLS[:2]}, True),
        ({"tools": TOOLS}, False),
        ({"system": f"Use {json.dumps(TOOLS)}"}, False),
        ({"system": "Use a, b or c."}, True),
    ],
)
def test_a_call_to_a_tool_that_is_not_declared_is_noted(columns, is_noted):
    notes = prepare([{"messages": [U, PLAIN], **columns}], stock("qwen2_5")).report.notes
    assert list(notes) == ["call to an undeclared tool"] * is_noted


def test_tools_that_the_format_declares_for_every_row_count_as_declared():
    chat = ChatFormat(stock("qwen2_5").tokenizer, template_kwargs={"tools": TOOLS})
    assert not prepare([{"messages": [U, PLAIN]}], chat).report.notes


@pytest.mark.parametrize("value", [{"level": "é"}, [1, 2], {}])
def test_a_results_own_value_is_kept_until_a_step_changes_its_text(value):
    made = Normalize()({"messages": [U, calling(call("a")), result(value)]})
    assert made["messages"][2] == result(json.dumps(value, ensure_ascii=False), _result=value)
    assert renormalize(made).conversation == made
    made["messages"][2]["content"] = "hidden"
    assert renormalize(made).conversation["messages"][2] == result("hidden")


def test_a_result_in_tags_is_wrapped_once_in_a_row_without_tools():
    said = sharegpt(
        ("human", "Q"), ("gpt", "<tool_call>{}</tool_call>"), ("tool", "<tool_response>\nebb\n</tool_response>")
    )
    chat = stock("qwen2_5")
    assert text_of(encode({"conversations": said}, chat), chat).count("<tool_response>") == 1


@pytest.mark.parametrize(
    "keys",
    [
        lambda name: {"call_id": f"id_{name}"},
        lambda name: {"id": f"id_{name}"},
        lambda name: {"tool_use_id": f"id_{name}"},
        lambda name: {"tool_call_ids": [f"id_{name}"]},
        lambda name: {"tool_name": name},
    ],
)
def test_other_spellings_of_ids_and_names_put_results_in_order(keys):
    results = {name: result(name.upper(), **keys(name)) for name in "abc"}
    assert messages_of(U, WITH_IDS, *map(results.get, "cab"), A) == [U, WITH_IDS, *results.values(), A]


def test_a_results_own_id_does_not_keep_it_from_its_call():
    messages = [U, WITH_IDS, *(result(name, id=f"message_{name}") for name in "cab"), A]
    assert messages_of(*messages) == messages


def test_a_call_in_tagged_text_may_follow_others():
    tagged = A | {"content": '<tool_call>{"name": "b"}</tool_call>'}
    messages = [U, calling(call("a")), result("A"), tagged, result("B"), A]
    assert messages_of(*messages) == messages


@pytest.mark.parametrize(
    ("written", "said", "names"),
    [
        ('<think>\nHm.\n</think>\n\n{"name": "a"}', "<think>\nHm.\n</think>", ["a"]),
        ('<tool_call>\n[{"name": "a"}, {"name": "b"}]\n</tool_call>', "", ["a", "b"]),
        ('Wait.\n<tool_call>{"name": "a"}</tool_call>\n<tool_call>{"name": "b"}</tool_call>\n', "Wait.", ["a", "b"]),
        ('{"name": "a", "arguments": {"tag": "</think> <tool_call>"}}', "", ["a"]),
    ],
)
def test_llama_factorys_calls_may_have_tags_and_text(written, said, names):
    _, message = messages_of(U, {"from": "function_call", "value": written})
    assert message["content"] == said
    assert [made["function"]["name"] for made in message["tool_calls"]] == names
