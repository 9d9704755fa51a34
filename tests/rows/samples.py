"""Rows that several tests share."""

import json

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
