import base64
import json

import datasets
import pytest

from tests.rows.samples import BASE64, LOGS, OPENAI, PNG, SAID, TIDE, A, U, advised, messages_of, notes_of, text
from tests.support.tokenizers import stock
from turnpack import Normalize, encode, prepare

LAYOUTS = {
    "in two columns": lambda request, response: {"id": 1, "request": request, "response": response},
    "as JSON text": lambda request, response: {"request": json.dumps(request), "response": json.dumps(response)},
    "the response beside": lambda request, response: request | {"response": response},
    "merged": lambda request, response: request | response,
    "merged, as a CSV file holds it": lambda request, response: as_cells(request | response),
    "an invocation as JSON text": lambda request, response: as_cells(LAYOUTS["an invocation"](request, response)),
    "one of Anthropic's batches": lambda request, response: {
        "params": request,
        "result": {"type": "succeeded", "message": response},
    },
    "a batch": lambda request, response: {"body": request, "response": {"status_code": 200, "body": response}},
    "an invocation": lambda request, response: {
        "input": {"inputBodyJson": request},
        "output": {"outputBodyJson": response},
    },
}


def as_cells(row):
    return {name: cell if isinstance(cell, str) else json.dumps(cell) for name, cell in row.items()}


def gemini(*parts):
    return {"contents": [{"role": "user", "parts": list(parts)}, {"role": "model", "parts": [{"text": "A"}]}]}


def asking(*parts):
    return {"messages": [U | {"content": list(parts)}, A]}


def answering(*parts):
    return {"messages": [U, A | {"content": list(parts)}]}


def logged(name, **changes):
    request, response = LOGS[name]
    return {"request": request, "response": response | changes}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", LOGS)
def test_a_log_trains_what_the_chat_does_in_openais_shape(name, layout):
    row = LAYOUTS[layout](*LOGS[name])
    for template in "qwen3", "glm4moe":
        assert encode(row, stock(template)) == encode(OPENAI, stock(template))
    assert notes_of(row) == {}


@pytest.mark.parametrize("name", LOGS)
def test_a_request_alone_trains_its_own_answers(name):
    begun = OPENAI | {"messages": OPENAI["messages"][:-1]}
    assert encode(LOGS[name][0], stock("qwen3")) == encode(begun, stock("qwen3"))


@pytest.mark.parametrize("name", ["gemini", "bedrock", "responses"])
def test_the_nulls_that_arrow_adds_change_nothing(name):
    request, response = json.loads(json.dumps(LOGS[name]).replace('[{"type": "input_text", "text": "calm"}]', '"calm"'))
    table = datasets.Dataset.from_list([{"request": request, "response": response}])
    messages = Normalize()(table[0])["messages"]
    assert messages == Normalize()(logged(name))["messages"]


@pytest.mark.parametrize(
    "row",
    [
        asking({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, text("Q")),
        asking({"image": {"format": "png", "source": {"bytes": BASE64}}}, {"text": "Q"}),
        asking({"image": {"format": "png", "source": {"bytes": PNG}}}, {"text": "Q"}),
        gemini({"inlineData": {"mimeType": "image/png", "data": BASE64}}, {"text": "Q"}),
        gemini({"inline_data": {"mime_type": "image/png", "data": PNG}}, {"text": "Q"}),
        {
            "input": [U | {"content": [{"type": "input_image", "image_url": f"data:;base64,{BASE64}"}, "Q"]}],
            "output": [A | {"type": "message"}],
        },
    ],
)
def test_each_providers_image_is_read(row):
    assert Normalize()(row)["messages"] == [U | {"content": [{"type": "image", "image": PNG}, text("Q")]}, A]
    assert notes_of(row) == {}


def test_base64_for_urls_loses_no_byte():
    data = bytes([251, 255, 254] * 4)
    row = gemini({"inline_data": {"data": base64.urlsafe_b64encode(data).decode()}})
    assert Normalize()(row)["messages"][0]["content"][0]["image"] == data


@pytest.mark.parametrize(
    "part",
    [
        {"toolResult": {"toolUseId": "c", "content": [{"json": {"level": "low"}}]}},
        {"functionResponse": {"name": "tide", "response": {"level": "low"}}},
    ],
)
def test_a_result_that_is_an_object_stays_one_and_the_users_text_follows_it(part):
    use = {"type": "tool_use", "id": "c", "name": "tide"}
    *_, said, asked = messages_of(U, A | {"content": [use]}, U | {"content": [part, {"text": "Q"}]})
    assert (said["content"], said["_result"], asked) == ('{"level": "low"}', {"level": "low"}, U)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "tool_result", "content": ["ebb", {"type": "image", "source": {"type": "base64", "data": BASE64}}]},
        {"toolResult": {"content": [{"text": "ebb"}, {"image": {"source": {"bytes": PNG}}}]}},
        {"functionResponse": {"response": {"output": "ebb"}, "parts": [{"inlineData": {"data": PNG}}]}},
    ],
)
def test_a_result_may_hold_an_image(part):
    *_, said = messages_of(U, A | {"tool_calls": [{"name": "tide"}]}, U | {"content": [part]})
    assert said == {"role": "tool", "content": [text("ebb"), {"type": "image", "image": PNG}]}


@pytest.mark.parametrize(
    "row",
    [
        {"instructions": "S", "input": [U], "output": [A]},
        {"instructions": "S", "input": "Q", "output": "A"},
        {"input": "Q", "response": {"instructions": "S", "output": [A | {"type": "message"}]}},
        {"contents": "Q", "config": {"system_instruction": "S"}, "candidates": [{"content": {"parts": ["A"]}}]},
    ],
)
def test_a_requests_instructions_are_its_system_prompt(turns, row):
    assert turns(row) == [("system", "S"), *SAID]


def test_instructions_come_before_a_developers_message(turns):
    row = {"instructions": "S", "input": [{"role": "developer", "content": "D"}, U], "output": [A]}
    assert turns(row) == [("system", "S"), ("system", "D"), *SAID]


def test_an_exchange_that_only_resembles_a_log_stays_as_it_is(turns):
    said = json.dumps([{"type": "reasoning", "text": "R"}])
    assert turns({"input": "Q", "output": said, "params": {"input": 3}}) == [SAID[0], ("assistant", said)]


def test_a_column_of_text_named_contents_is_no_log(refusal):
    assert refusal({"id": 1, "contents": "Once."}).reason == "unknown shape"


@pytest.mark.parametrize(
    ("row", "name", "is_logged"),
    [
        (asking(text("Q", cache_control={"type": "ephemeral"})), "cache_control", False),
        (asking({"text": "Q"}, {"cachePoint": {"type": "default"}}), "cachePoint", False),
        (answering({"type": "thinking", "thinking": "R", "signature": "x"}, "A"), "signature", False),
        (answering({"type": "redacted_thinking", "data": "x"}, "A"), "redacted_thinking", True),
        (answering({"reasoningContent": {"redactedContent": "x"}}, "A"), "redactedContent", True),
        (gemini({"text": "Q"}, {"text": "", "thoughtSignature": "x"}), "thoughtSignature", False),
        (gemini({"text": "Q", "mood": "sad"}), "mood", True),
        (gemini({"text": "Q"}) | {"tools": [{"googleSearch": {}}]}, "googleSearch", True),
        (gemini({"text": "Q"}) | {"tools": [{"functionDeclarations": [TIDE | {"behavior": "x"}]}]}, "behavior", True),
        (gemini({"text": "Q"}) | {"cachedContent": "c/1"}, "cachedContent", True),
        ({"input": [U, {"type": "reasoning", "summary": [], "encrypted_content": "x"}, A]}, "encrypted_content", True),
        ({"input": [U, A], "tools": [{"type": "web_search"}]}, "web_search", True),
        ({"input": [U, A], "previous_response_id": "r1"}, "previous_response_id", True),
        ({"messages": [U, A], "tool_choice": "auto"}, "tool_choice", False),
        ({"messages": [U], "choices": [{"message": A}, {"message": A}]}, "choices", True),
        (logged("anthropic", stop_reason="max_tokens"), "cut short", True),
        (logged("bedrock", stopReason="max_tokens"), "cut short", True),
        (logged("responses", status="incomplete"), "cut short", True),
        (logged("completions", choices=[{"message": A, "finish_reason": "length"}]), "cut short", True),
        (logged("gemini", candidates=[{"content": {"parts": ["A"]}, "finishReason": "MAX_TOKENS"}]), "cut short", True),
    ],
)
def test_what_a_log_has_beyond_the_chat_is_noted_by_name(row, name, is_logged):
    ((kind, warns),) = notes_of(row).items()
    assert (name in kind, warns) == (True, is_logged)


def test_a_result_that_is_marked_as_an_error_is_noted():
    row = json.loads(json.dumps(logged("anthropic")).replace('"is_error": false', '"is_error": true'))
    assert notes_of(row) == {"unused part key 'is_error'": True}


@pytest.mark.parametrize(
    ("row", "found"),
    [
        (asking({"type": "document", "source": {}}), "'document'"),
        (asking({"type": "image", "source": {"type": "file", "file_id": "f"}}), "image from a file"),
        (answering({"type": "server_tool_use", "name": "web_search"}), "'server_tool_use'"),
        (asking({"image": {"source": {"s3Location": {}}}}), "s3Location"),
        (gemini({"inlineData": {"mimeType": "text/csv", "data": ""}}), "'text/csv'"),
        (gemini({"executableCode": {"code": "1"}}), "'executableCode'"),
        ({"input": [U, {"type": "web_search_call"}, A | {"type": "message"}]}, "'web_search_call'"),
        (asking({"type": "input_image", "file_id": "f"}), "'file_id'"),
        ({"request": {"messages": [U, A]}, "response": LOGS["anthropic"][1]}, "the start of an answer"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name_and_can_be_skipped(refusal, row, found):
    error = refusal(row)
    assert found in str(error)
    assert prepare([row, OPENAI], stock("qwen3"), **advised(error)).report.rows_dropped == 1


@pytest.mark.parametrize(
    "row",
    [
        {"system": [text("S"), text("T")], "messages": [U, A]},
        {"system": [{"text": "S"}, {"cachePoint": {"type": "default"}}], "messages": [U, A]},
        gemini({"text": "Q"}) | {"config": {"system_instruction": "S"}},
        {"contents": "Q", "candidates": [{"content": {"parts": [{"text": "A"}]}}]},
        {"input": [U, A, U], "output": [A]},
        {"prompt": [U], "completion": A},
        {"prompt": {"role": "prompter", "text": "Q", "replies": [{"role": "assistant", "text": "A"}]}},
    ],
)
def test_columns_as_json_text_are_read_as_their_values(row):
    assert Normalize()(as_cells(row))["messages"] == Normalize()(row)["messages"]


@pytest.mark.parametrize("said", ['[{"name": "tide"}]', '[{"text": "a", "label": "b"}]', "[1]", "[Be brief]"])
def test_other_json_in_a_system_prompt_or_an_answer_stays_text(said):
    messages = Normalize()({"system": said, "input": "Q", "output": json.dumps([A])})["messages"]
    assert [message["content"] for message in messages] == [said, "Q", json.dumps([A])]


def test_mistrals_thinking_is_reasoning():
    row = answering({"type": "thinking", "thinking": [text("Hm.")], "closed": True}, text("A"))
    assert Normalize()(row)["messages"][1] == {"role": "assistant", "content": "A", "reasoning_content": "Hm."}
    assert notes_of(row) == {"unused part key 'closed'": False}
