"""Tracing tools' exports and agents' files, against the same chat in OpenAI's shape."""

import contextlib
import copy
import json
import random

import numpy as np
import pytest

from tests.formats.log_samples import (
    AGENTS,
    ANSWER,
    GEN_AI,
    OTLP_SPAN,
    ROWS,
    TRACES,
    claude_event,
    dumped,
    part,
)
from tests.formats.samples import ANSWERED, BASE64, OPENAI, PNG, A, U, advised, call, jsonl, stock, trained
from turnpack import DataError, Normalize, encode, prepare


def as_cells(row):
    return {name: cell if isinstance(cell, str) else json.dumps(cell) for name, cell in row.items()}


def atif(*steps):
    return {"agent": {"name": "sailor"}, "steps": [{"source": "user", "message": "Q"}, *steps]}


@pytest.mark.parametrize("stored", [dict, as_cells])
@pytest.mark.parametrize("name", TRACES)
def test_a_traced_call_trains_only_its_response(name, stored):
    row, chat = stored(copy.deepcopy(TRACES[name])), stock("qwen3")
    assert list(prepare([row], chat)) == [encode(ANSWERED, chat)]
    assert row == stored(TRACES[name])


@pytest.mark.parametrize("reason", ["stop", "length"])
def test_a_call_is_found_under_any_tools_names(reason):
    request, response = {"messages": [U, A, U]}, {"choices": [{"message": A, "finish_reason": reason}]}
    of_mlflow = {"mlflow.spanType": "CHAT_MODEL", "mlflow.spanInputs": request, "mlflow.spanOutputs": response}
    of_vercel = {"ai.prompt.messages": [U, A, U], "ai.response.text": A["content"], "ai.response.finishReason": reason}
    of_phoenix = {"llm.input_messages": [U, A, U], "llm.output_messages": [A], "output.value": response}
    rows = [
        {"name": "call", "attributes": as_cells(of_phoenix)},
        {"anfrage": request, "antwort": response},
        {"name": "call", "span_id": "a", "attributes": {key: json.dumps(value) for key, value in of_mlflow.items()}},
        {"name": "call", "attributes": as_cells(of_vercel)},
    ]
    expected = encode({"request": request, "response": response}, stock("qwen3"))
    assert list(prepare([*rows, *map(as_cells, rows)], stock("qwen3"))) == [expected] * 8


def test_a_run_with_attributes_of_its_own_is_no_span():
    row = TRACES["LangSmith, with a client"] | {"attributes": {"team": "sea"}}
    assert encode(row, stock("qwen3")) == encode(ANSWERED, stock("qwen3"))


def test_the_calls_in_a_span_of_vercel_are_trained():
    tool, called = (
        {"name": "tide", "inputSchema": {"type": "object"}},
        {"toolName": "tide", "input": '{"port": "Cork"}'},
    )
    attributes = as_cells({"ai.prompt.messages": [U], "ai.response.toolCalls": [called | {"toolCallId": "c"}]})
    made = Normalize()({"attributes": attributes | {"ai.prompt.tools": [json.dumps({"type": "function"} | tool)]}})
    assert made["messages"][-1]["tool_calls"][0]["function"] == {"name": "tide", "arguments": {"port": "Cork"}}
    assert made["tools"][0]["function"] == {"name": "tide", "parameters": {"type": "object"}}


@pytest.mark.parametrize("stored", [dict, as_cells])
@pytest.mark.parametrize("name", AGENTS)
def test_an_agents_run_trains_every_answer(name, stored):
    row, chat = stored(copy.deepcopy(AGENTS[name])), stock("qwen3")
    assert list(prepare([row], chat)) == [encode(OPENAI, chat)]
    assert row == stored(AGENTS[name])


@pytest.mark.parametrize(
    "row",
    [
        GEN_AI | {"gen_ai.operation.name": "invoke_agent"},
        {"name": "tide", "trace_id": "t", "attributes": {"gen_ai.operation.name": "execute_tool"}},
        {"name": "chat m", "trace_id": "t", "attributes": {"gen_ai.operation.name": "chat"}},
        {"name": "GET /", "trace_id": "t", "attributes": {"http.method": "GET"}},
        {"run_type": "chain", "inputs": {"messages": [U]}, "outputs": {"messages": [U, A]}},
        {"run_type": "llm", "inputs": {"messages": [U, A, U]}, "outputs": None, "error": "Timeout"},
        {"type": "TOOL", "traceId": "t", "input": "Cork", "output": "ebb"},
    ],
)
def test_a_span_that_is_no_answer_of_a_model_is_refused_and_can_be_skipped(refusal, row):
    error = refusal(row)
    assert error.reason == "span without an answer"
    assert len(prepare([row, OTLP_SPAN], stock("qwen3"), **advised(error))) == 1


def test_a_whole_otlp_export_is_refused_with_the_path_to_its_spans(refusal):
    assert "scopeSpans" in str(refusal({"resourceSpans": [{"scopeSpans": [{"spans": [OTLP_SPAN]}]}]}))


def test_a_spans_image_is_read():
    blob = {"type": "blob", "modality": "image", "mime_type": "image/png", "content": BASE64}
    row = GEN_AI | {"gen_ai.input.messages": [{"role": "user", "parts": [blob]}]}
    assert Normalize()(row)["messages"][1]["content"] == [{"type": "image", "image": PNG}]


_CUT = {"role": "assistant", "parts": [part("text", "A")]}


@pytest.mark.parametrize(
    "row",
    [
        GEN_AI | {"gen_ai.output.messages": [_CUT | {"finish_reason": "length"}]},
        GEN_AI | {"gen_ai.output.messages": [_CUT], "gen_ai.response.finish_reasons": ["content_filter"]},
        {"messages": [U, dumped("AIMessage", content="A", response_metadata={"stop_reason": "max_tokens"})]},
        {"messages": [U, A | {"extra": {"response": {"choices": [{"finish_reason": "length"}]}}}]},
        {
            "run_type": "llm",
            "inputs": {"messages": [[U]]},
            "outputs": {"generations": [[{"message": A, "generation_info": {"finish_reason": "length"}}]]},
        },
    ],
)
def test_a_traced_answer_that_was_cut_trains_no_stop(row):
    assert trained(row) == "A"


@pytest.mark.parametrize("mark", [{"is_copied_context": True}, {"llm_call_count": 0}])
def test_a_step_that_the_model_did_not_just_write_is_context(mark):
    steps = [{"source": "agent", "message": "Old."} | mark, {"source": "user", "message": "Q"}]
    assert trained(atif(*steps, {"source": "agent", "message": "New."})) == "New.<|im_end|>"


def test_what_a_step_observed_without_a_call_is_the_users_turn(turns):
    step = {"source": "agent", "message": "ls", "observation": {"results": [{"content": "a.py"}]}}
    assert turns(atif(step)) == [("user", "Q"), ("assistant", "ls"), ("user", "a.py")]
    calls = {"tool_calls": [{"tool_call_id": "c", "function_name": "bash", "arguments": {}}]}
    assert turns(atif(step | calls))[-1] == ("tool", "a.py")


def test_swe_agents_demonstrations_and_notices_are_not_trained():
    demo, notice = A | {"content": "Demo.", "is_demo": True}, A | {"content": "Exit due to cost limit", "action": ""}
    history = [turn | {"agent": "main", "message_type": "action"} for turn in (U, demo, U, A, U, notice)]
    assert trained({"history": history, "trajectory": []}) == "A<|im_end|>"


def test_a_transcript_keeps_only_the_turns_that_led_to_its_end():
    events = [
        claude_event(1, "user", "Q"),
        claude_event(2, "assistant", "One."),
        claude_event(3, "user", "Undone?"),
        claude_event(4, "assistant", "Undone."),
        claude_event(5, "user", "Again?", parentUuid="u2"),
        claude_event(6, "assistant", "A subagent.", isSidechain=True),
        claude_event(7, "assistant", "Two."),
        claude_event(8, "user", "More?"),
        claude_event(9, "assistant", "", message=A | {"content": "API Error", "model": "<synthetic>"}),
    ]
    assert trained({"messages": events}) == "One.<|im_end|>Two.<|im_end|>"


@pytest.mark.parametrize("name", ["Claude Code's events", "Codex's events"])
def test_a_transcript_is_refused_until_its_events_are_grouped(write, name):
    row, chat = AGENTS[name], stock("qwen3")
    files = [write(f"{session}.jsonl", jsonl(row["messages"])) for session in "ab"]
    with pytest.raises(DataError, match="group_by='file'"):
        prepare(files, chat)
    assert list(prepare(files, chat, group_by="file")) == [encode({"messages": row["messages"]}, chat)] * 2


@pytest.mark.parametrize(("name", "ending"), [("SWE-agent", "traj"), ("mini-swe-agent", "traj.json"), ("ATIF", "json")])
def test_an_agents_file_is_one_row(write, name, ending):
    file = write(f"run.{ending}", json.dumps(AGENTS[name], indent=2))
    assert list(prepare(file, stock("qwen3"))) == [encode(OPENAI, stock("qwen3"))]


def test_langchains_copy_of_a_call_is_one_call():
    use = {"type": "tool_use", "id": "c", "name": "tide", "input": {"port": "Cork"}}
    answer = dumped("AIMessage", content=[use], tool_calls=[{"id": "c", "name": "tide", "args": {"port": "Cork"}}])
    assert Normalize()({"messages": [U, answer]})["messages"][1]["tool_calls"] == [
        {"id": "c"} | call("tide", port="Cork")
    ]


def test_an_ordinary_row_with_a_type_or_attributes_is_no_trace(turns):
    for more in {"type": "summary"}, {"attributes": {"colour": "red"}}, {"type": "FAQ", "trace_id": 7}:
        assert turns({"input": "Q", "output": ANSWER["content"]} | more) == [("user", "Q"), ("assistant", "Yes.")]


ODD = [
    None,
    "",
    "a",
    "[",
    "{}",
    7,
    -1,
    2**20000,
    1.5,
    True,
    [],
    {},
    ["a"],
    [[]],
    [None],
    [{}],
    {1: 2},
    {"a": "b"},
    b"a",
]
ODD += ["assistant", "message", "constructor", [{"type": "message", "id": 1}], {"role": "assistant"}, np.zeros(2)]


def holders(value):
    if isinstance(value, dict | list) and value:
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from holders(inner)


@pytest.mark.parametrize("name", ROWS)
def test_a_damaged_log_is_read_or_refused_with_a_data_error(name):
    rng, read = random.Random(name), 0
    for _ in range(60):
        row = json.loads(json.dumps(ROWS[name]))
        holder = rng.choice(list(holders(row)))
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = copy.deepcopy(rng.choice(ODD))
        with contextlib.suppress(DataError):
            read += bool(Normalize()(row))
    assert 0 < read < 60
