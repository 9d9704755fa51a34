"""The chats that the benchmarks run on: those of the files given, or made-up ones where those have none of a kind."""

import itertools
import json
import random
from pathlib import Path

import turnpack

SAMPLE = Path(__file__).parents[2] / "examples/chats.jsonl"


def read(path):
    """Each row's messages, and its tools if it has any. The file may also have MT-Bench-101's shape."""

    def maker(row):
        if not isinstance(row.get("history"), list) or "instruction" in row:
            return row
        pairs = ((("user", turn["user"]), ("assistant", turn["bot"])) for turn in row["history"])
        return {"messages": [{"role": role, "content": text} for pair in pairs for role, text in pair]}

    rows = turnpack.source(path, maker=maker).map(turnpack.Normalize())
    return [{key: row[key] for key in ("messages", "tools") if row.get(key)} for row in rows]


def write(rows, path):
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def for_arrow(row):
    """Tools and arguments as JSON text, as data sets store them, since a column has one type."""

    def stored(call):
        return call | {
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        }

    messages = [
        m | {"tool_calls": list(map(stored, m["tool_calls"]))} if "tool_calls" in m else m for m in row["messages"]
    ]
    return {"messages": messages} | ({"tools": json.dumps(row["tools"])} if "tools" in row else {})


def has_calls(row):
    return any(message.get("tool_calls") for message in row["messages"])


def by_kind(files, least):
    """Plain chats are the rows of the files that hold no call. Tool chats are the rows that hold one."""
    plain = [row for rows in files if not any(map(has_calls, rows)) for row in rows] or read(SAMPLE)
    tools = [row for rows in files for row in rows if has_calls(row)] or _tool_chats(plain, 150)
    kinds = {"plain": plain, "tools": tools}
    return {kind: rows if len(rows) >= least else list(varied(rows, least)) for kind, rows in kinds.items()}


def varied(rows, count):
    """Goes round the rows, and puts a number into every message, so that lists of tools recur and messages do not."""
    for number, row in zip(range(count), itertools.cycle(rows)):
        yield row | {"messages": [_numbered(message, number) for message in row["messages"]]}


def _numbered(message, number):
    if calls := message.get("tool_calls"):
        functions = ({"arguments": _changed(call["function"]["arguments"], number)} for call in calls)
        pairs = zip(calls, functions, strict=True)
        return message | {"tool_calls": [call | {"function": call["function"] | own} for call, own in pairs]}
    if message["role"] == "tool" and message["content"].startswith('{"'):
        return message | {"content": f'{{"request": {number}, {message["content"][1:]}'}
    return message | {"content": f"{message['content']} ({number})"}


def _changed(value, number):
    if isinstance(value, dict):
        return {key: _changed(inner, number) for key, inner in value.items()}
    if isinstance(value, list):
        return [_changed(inner, number) for inner in value]
    return f"{value} {number}" if type(value) is str else value + number if type(value) is int else value


def _texts(rows):
    return [message["content"] for row in rows for message in row["messages"]]


def _tool(name, description):
    properties = {"query": {"type": "string", "description": "What to look for."}, "limit": {"type": "integer"}}
    parameters = {"type": "object", "properties": properties, "required": ["query"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _step(name, number, query, found):
    """A call and its result."""
    call = {"id": f"call{number:05}", "type": "function"}
    call["function"] = {"name": name, "arguments": {"query": query[:60], "limit": number + 3}}
    result = {"role": "tool", "content": json.dumps({"found": found}), "tool_call_id": call["id"], "name": name}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, result]


def _tool_chats(plain, count):
    rng, texts, rows = random.Random(0), _texts(plain), []
    for number in range(count):
        messages, name = [], f"search_{number}"
        for turn in range(rng.randint(1, 3)):
            question, found, answer = rng.choices(texts, k=3)
            messages += [{"role": "user", "content": question}, *_step(name, turn, question, found)]
            messages.append({"role": "assistant", "content": answer})
        rows.append({"messages": messages, "tools": [_tool(name, rng.choice(texts)[:80])]})
    return rows


def traces(plain, count, tasks):
    """An agent's work on several tasks in a row. Each takes three calls, and every step has its reasoning."""
    rng, texts = random.Random(0), _texts(plain)
    for _ in range(count):
        messages = []
        for task in range(tasks):
            messages.append({"role": "user", "content": rng.choice(texts)})
            for step in range(3):
                messages += _step("search", 3 * task + step, *rng.choices(texts, k=2))
            messages.append({"role": "assistant", "content": rng.choice(texts)})
        thinking = [m | {"reasoning_content": rng.choice(texts)} if m["role"] == "assistant" else m for m in messages]
        yield {"messages": thinking, "tools": [_tool("search", "Searches the documents.")]}
