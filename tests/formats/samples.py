"""Rows that several tests share."""

import ast
import base64
import functools
import io
import json
import re

import PIL.Image

from tests.support import tokenizers
from turnpack import Normalize, prepare
from turnpack.formats.normalizer import Normalizer

stock = functools.cache(tokenizers.stock)

QA = [
    {"question": "Tide at Brest?", "answer": "High, at noon."},
    {"question": "Café; or thé?", "answer": 'Say "thé".\nIt is 茶.'},
    {"question": "The agent?", "answer": "007"},
    {"question": "Sodium?", "answer": "NA"},
]
U, A = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
SAID = [("user", "Q"), ("assistant", "A")]


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls):
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


TOOL_ROWS = [
    {"messages": [U, calling(call("tide", port="Brest"))], "tools": [tool("tide", port={"type": "string"})]},
    {
        "messages": [U, calling(call("bake", minutes=1))],
        "tools": [tool("bake", minutes={"type": "number", "default": None})],
    },
]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def sharegpt(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


def text(words, **more):
    return {"type": "text", "text": words, **more}


def result(content, **more):
    return {"role": "tool", "content": content, **more}


def messages_of(*messages, **columns):
    return Normalize()({"messages": list(messages), **columns})["messages"]


def notes_of(row):
    """Each kind of note on a row, and whether it is logged."""
    return {note.kind: bool(note.warning) for note in Normalizer().read_one(row).notes}


def advised(error, number=0):
    """The options that an error's advice spells out, to be passed on as they stand."""
    name, value = re.findall(r"\b(columns|roles|on_error|maker|ignore|extras)=(\{.*?\}|\[.*?\]|'\w+')", str(error))[
        number
    ]
    return {name: ast.literal_eval(value)}


def _png():
    PIL.Image.new("RGB", (4, 2), (251, 239, 255)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


PNG = _png()
BASE64 = base64.b64encode(PNG).decode()
SCHEMA = {"type": "object", "properties": {"port_name": {"type": "string"}}, "required": ["port_name"]}
TIDE, WIND = ({"name": name, "description": f"The {name}."} for name in ("tide", "wind"))
CORK = {"port_name": "Cork"}

# One chat as each provider writes it: a request, and the response that holds the last answer.
OPENAI = {
    "tools": [{"type": "function", "function": tool | {"parameters": SCHEMA}} for tool in (TIDE, WIND)],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Can I sail?"},
        calling({"id": "call0000a"} | call("tide", **CORK), {"id": "call0000b"} | call("wind", **CORK))
        | {"content": "Checking.", "reasoning_content": "Need both."},
        result("ebb", tool_call_id="call0000a"),
        result("calm", tool_call_id="call0000b"),
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Both are fine."},
    ],
}
_ANTHROPIC = (
    {
        "model": "m",
        "max_tokens": 99,
        "system": [text("Be brief.")],
        "tools": [{"input_schema": SCHEMA} | tool for tool in (TIDE, WIND)],
        "messages": [
            {"role": "user", "content": "Can I sail?"},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Need both."},
                text("Checking.", citations=None),
                {"type": "tool_use", "id": "call0000a", "name": "tide", "input": CORK},
                {"type": "tool_use", "id": "call0000b", "name": "wind", "input": CORK},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "call0000b", "content": [text("calm")], "is_error": False},
                {"type": "tool_result", "tool_use_id": "call0000a", "content": "ebb"},
            ]},
        ],
    },
    {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "Both are fine."}, text("Yes.")],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 5},
    },
)  # fmt: skip
_CAPITALS = {"type": "OBJECT", "properties": {"port_name": {"type": "STRING"}}, "required": ["port_name"]}
_DECLARATIONS = [TIDE | {"parameters": _CAPITALS}, WIND | {"parametersJsonSchema": SCHEMA}]
_GEMINI = (
    {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": _DECLARATIONS}],
        "generationConfig": {"temperature": 1},
        "contents": [
            {"parts": [{"text": "Can I sail?"}]},
            {"role": "model", "parts": [
                {"text": "Need both.", "thought": True},
                {"text": "Checking."},
                {"functionCall": {"id": "call0000a", "name": "tide", "args": CORK}},
                {"functionCall": {"id": "call0000b", "name": "wind", "args": CORK}},
            ]},
            {"role": "user", "parts": [
                {"functionResponse": {"id": "call0000b", "name": "wind", "response": {"output": "calm"}}},
                {"functionResponse": {"id": "call0000a", "name": "tide", "response": {"output": "ebb"}}},
            ]},
        ],
    },
    {"candidates": [{
        "content": {"role": "model", "parts": [{"text": "Both are fine.", "thought": True}, {"text": "Yes."}]},
        "finishReason": "STOP",
    }]},
)  # fmt: skip
_BEDROCK = (
    {
        "modelId": "m",
        "system": [{"text": "Be brief."}],
        "toolConfig": {"tools": [{"toolSpec": tool | {"inputSchema": {"json": SCHEMA}}} for tool in (TIDE, WIND)]},
        "messages": [
            {"role": "user", "content": [{"text": "Can I sail?"}]},
            {"role": "assistant", "content": [
                {"reasoningContent": {"reasoningText": {"text": "Need both."}}},
                {"text": "Checking."},
                {"toolUse": {"toolUseId": "call0000a", "name": "tide", "input": CORK}},
                {"toolUse": {"toolUseId": "call0000b", "name": "wind", "input": CORK}},
            ]},
            {"role": "user", "content": [
                {"toolResult": {"toolUseId": "call0000b", "content": [{"text": "calm"}], "status": "success"}},
                {"toolResult": {"toolUseId": "call0000a", "content": [{"text": "ebb"}]}},
            ]},
        ],
    },
    {
        "output": {"message": {"role": "assistant", "content": [
            {"reasoningContent": {"reasoningText": {"text": "Both are fine."}}}, {"text": "Yes."},
        ]}},
        "stopReason": "end_turn",
    },
)  # fmt: skip
_CORK, _CALM = json.dumps(CORK), [{"type": "input_text", "text": "calm"}]
_RESPONSES = (
    {
        "instructions": "Be brief.",
        "tools": [{"type": "function", **tool, "parameters": SCHEMA, "strict": None} for tool in (TIDE, WIND)],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Can I sail?"}]},
            {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Need both."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Checking."}]},
            {"type": "function_call", "id": "f1", "call_id": "call0000a", "name": "tide", "arguments": _CORK},
            {"type": "function_call", "id": "f2", "call_id": "call0000b", "name": "wind", "arguments": _CORK},
            {"type": "function_call_output", "call_id": "call0000b", "output": _CALM},
            {"type": "function_call_output", "call_id": "call0000a", "output": "ebb"},
        ],
    },
    {"object": "response", "output": [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Both are fine."}]},
        {"type": "message", "role": "assistant", "content": [text("Yes.", type="output_text", annotations=[])]},
    ]},
)  # fmt: skip


def _snake_case(value):
    return json.loads(re.sub(r'"\w+":', lambda key: re.sub("([A-Z])", r"_\1", key[0]).lower(), json.dumps(value)))


LOGS = {
    "anthropic": _ANTHROPIC,
    "gemini": _GEMINI,
    "gemini_sdk": tuple(_snake_case(_GEMINI)),
    "bedrock": _BEDROCK,
    "responses": _RESPONSES,
    "completions": (OPENAI | {"messages": OPENAI["messages"][:-1]}, {"choices": [{"message": OPENAI["messages"][-1]}]}),
}


def node(role, words, *replies, **more):
    """A message of an OpenAssistant tree."""
    return {"role": role, "text": words, "replies": list(replies), **more}


ANSWERED = OPENAI | {
    "messages": [said | {"weight": 0} if "tool_calls" in said else said for said in OPENAI["messages"]]
}
"""That chat as a log of its last request trains it."""


def trained(row, **options):
    """The text that bears loss under Qwen2.5's template."""
    chat = stock("qwen2_5")
    return "".join(chat.tokenizer.decode(one.tokens[one.weights > 0]) for one in prepare([row], chat, **options))
