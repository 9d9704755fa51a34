"""A tracing tool's record of one call, which is read as its log, and the files in which agents record a whole run."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from turnpack.coerce import as_fields, as_list, is_empty, is_list, is_object, word
from turnpack.errors import DataError, explain
from turnpack.formats.logs import find_bodies, read_log, reason_in
from turnpack.formats.messages.providers import SETTINGS, in_both_cases, is_event
from turnpack.formats.messages.weights import Context
from turnpack.formats.record import Format, Rank, Record, Row, Turns
from turnpack.limits import brief, check_depth


class _Convention(NamedTuple):
    """The names of a span's attributes."""

    turns: str
    answers: str
    tools: str
    stop: str


_CONVENTIONS = [  # of OpenTelemetry, OpenInference, OpenLLMetry and Vercel's AI SDK
    _Convention(*names.split())
    for names in (
        "gen_ai.input.messages gen_ai.output.messages gen_ai.tool.definitions gen_ai.response.finish_reasons",
        "llm.input_messages llm.output_messages llm.tools llm.finish_reason",
        "gen_ai.prompt gen_ai.completion llm.request.functions llm.response.finish_reason",
        "ai.prompt.messages ai.response.text ai.prompt.tools ai.response.finishReason",
    )
]
_KINDS = ("gen_ai.operation.name", "openinference.span.kind", "span_kind", "mlflow.spanType")
_OF_MODELS = ("chat", "generate_content", "text_completion", "llm", "generation", "chat_model")
_OBSERVATIONS = ("GENERATION", "SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING")
_NAMESPACES = (
    *("gen_ai.", "llm.", "openinference.", "openai.", "traceloop.", "logfire.", "input.", "output.", "ai.", "mlflow."),
    *("otel.", "server.", "http.", "code.", "thread.", "process."),
)
_HOLDERS = ("attributes", "span_attributes", "SpanAttributes")
_HARMLESS = SETTINGS | frozenset(in_both_cases("""
    name kind context parent resource scope status status_message events links flags duration latency tags environment
    release version level bookmarked public extra serialized dotted_order app_path parent_run_ids child_run_ids
    direct_child_run_ids in_dataset inputs_preview outputs_preview model_parameters usage_details cost_details
    provided_usage_details provided_cost_details total_cost input_cost output_cost prompt_cost completion_cost
    calculated_total_cost calculated_input_cost calculated_output_cost input_price output_price total_price
    time_to_first_token tokens_per_second prompt_name prompt_version trace_name trace_tags tool_definitions tool_calls
    execution_order tool_call_names prompt_token_details completion_token_details prompt_cost_details
    completion_cost_details
"""))  # fmt: skip
_OF_ATIF = frozenset({"schema_version", "notes", "final_metrics", "continued_trajectory_ref", "extra"})
_OF_STEPS = frozenset({"metrics", "extra", "reasoning_effort", "subagent_trajectory_ref", "version"})
_OF_SWE_AGENT = frozenset({"trajectory", "trajectory_format", "info", "replay_config", "environment"})


def _is_span(row: Row) -> bool:
    names = row.found = _flat(_attributes(row))
    is_traced = is_object(row.peek("context")) or any(name in row for name in in_both_cases("trace_id span_id"))
    is_traced = is_traced and "name" in row and "messages" not in row and any("." in name for name in names)
    return is_traced or any(_is_under(name, way.turns) for name in names for way in _CONVENTIONS)


def _read_span(row: Row) -> Turns:
    attributes, row.found = Record(row.found, "span", row.notes), None
    row.take_those([name for name in row if name in _HOLDERS or "." in word(name)])
    way = next((way for way in _CONVENTIONS if any(_is_under(name, way.turns) for name in attributes)), None)
    kind = next((attributes[name] for name in _KINDS if name in attributes), None)
    bodies = find_bodies(attributes) if way is None else {}
    _require_model(kind or ("llm" if way or bodies else row.get("name")))
    row |= bodies or _take_bodies(attributes, way)
    attributes.close([name for name in attributes if name.startswith(_NAMESPACES) or name in _HARMLESS])
    return read_log(row)


def _take_bodies(attributes: Record, way: _Convention | None) -> dict[str, Any]:
    """The request and the response that a span's attributes spell."""
    if way is None or not (answers := _take_answers(attributes, way)):
        raise _no_answer("The span holds no messages, or no answer: its tool may not have recorded them.")
    if is_empty(stop := _gathered(attributes, way.stop)):
        stop = reason_in(attributes.get("output.value"))  # where OpenInference keeps the provider's response
    reason = {"finish_reason": stop[0] if is_list(stop) and len(stop) else stop}
    request = {
        "tools": list(map(_tool, _unwrapped(attributes, _gathered(attributes, way.tools), "tool"))) or None,
        "messages": list(map(_turn, _unwrapped(attributes, _gathered(attributes, way.turns), "message"))),
        "system": _gathered(attributes, "gen_ai.system_instructions"),
    }
    choices = [reason | {"message": {"role": "assistant"} | answer} for answer in answers]
    return {"request": request, "response": {"choices": choices}}


def _take_answers(attributes: Record, way: _Convention) -> list[dict[str, Any]]:
    if way.answers != "ai.response.text":
        return list(map(_turn, _unwrapped(attributes, _gathered(attributes, way.answers), "message")))
    texts = {kind: attributes.pop(f"ai.response.{kind}", None) for kind in ("reasoning", "text")}
    parts = [{"type": kind, "text": text} for kind, text in texts.items() if text is not None]
    parts += [{"type": "tool-call"} | call for call in attributes.take_objects("ai.response.toolCalls", "call")]
    return [{"content": parts}] if parts else []


def _attributes(row: Record) -> dict[str, Any]:
    """They may be columns, an object, or OTLP's list of keys and typed values."""
    found = {name.removeprefix("attributes."): value for name, value in row.items() if "." in word(name)}
    for holder in map(row.peek, _HOLDERS):
        check_depth([holder])
        found.update(_pairs(holder) if is_list(holder) else holder if is_object(holder) else {})
    return found


def _pairs(pairs: list[Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for pair in pairs:
        match pair:
            case {"key": str(key), "value": value, **others}:
                found |= {key: _untyped(value)} | as_fields(others, "An attribute")
    return found


def _untyped(value: Any) -> Any:
    match as_fields(value, "An attribute") if is_object(value) else None:
        case {"arrayValue": {"values": [*values]}}:
            return list(map(_untyped, values))
        case {"kvlistValue": {"values": [*pairs]}}:
            return _pairs(pairs)
        case {**typed} if len(typed) == 1:
            return typed.popitem()[1]
    return value


def _flat(attributes: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Objects within objects as names with dots."""
    flat: dict[str, Any] = {}
    for name, value in attributes.items():
        if is_object(value) and prefix.count(".") < 3:
            flat |= _flat(value, f"{prefix}{word(name)}.")
        elif not is_empty(value):
            flat[prefix + word(name)] = value
    return flat


def _nested(flat: Mapping[str, Any], depth: int = 12) -> Any:
    """Names with dots as objects within objects, and as lists where the names are numbers."""
    groups: dict[str, dict[str, Any]] = {}
    for name, value in flat.items():
        head, _, rest = word(name).partition(".") if depth else (name, "", "")
        groups.setdefault(head, {})[rest] = value
    tree = {head: inner[""] if [*inner] == [""] else _nested(inner, depth - 1) for head, inner in groups.items()}
    is_numbered = all(head.isdecimal() and len(head) < 9 for head in tree)
    return [tree[head] for head in sorted(tree, key=int)] if is_numbered else tree


def _is_under(name: str, prefix: str) -> bool:
    return name == prefix or (name.startswith(f"{prefix}.") and name[len(prefix) + 1 :][:1].isdecimal())


def _gathered(attributes: Record, prefix: str) -> Any:
    """Takes an attribute, or the list that the attributes `prefix.0.*`, `prefix.1.*` and so on spell."""
    if prefix in attributes:
        return attributes.take(prefix)
    names = [name for name in attributes if _is_under(name, prefix)]
    return _nested({name[len(prefix) + 1 :]: attributes.pop(name) for name in names}) or None


def _unwrapped(holder: Record, items: Any, kind: str) -> list[Record]:
    """OpenInference puts the name of an item's kind before each of its keys."""
    records = [holder.inner(item, kind) for item in (() if items is None else as_list(items, f"The {kind}s"))]
    records = [one.inner(_nested(one)) if any("." in word(key) for key in one) else one for one in records]
    return [one.inner(one.take_object(kind) | one) if is_object(one.get(kind)) else one for one in records]


def _turn(turn: Record) -> dict[str, Any]:
    if "tool_calls" in turn:
        turn["tool_calls"] = _unwrapped(turn, turn["tool_calls"], "tool_call")
    if is_list(turn.rename(parts="contents").get("parts")):
        turn["parts"] = _unwrapped(turn, turn["parts"], "message_content")
        for part in turn["parts"]:
            match part:
                case {"image": {"image": {**image}}}:
                    part["image"] = image
    if name := turn.pop("function_call_name", None):
        turn["function_call"] = {"name": name, "arguments": turn.pop("function_call_arguments_json", {})}
    return dict(turn)


def _tool(tool: Record) -> Any:
    if "json_schema" not in tool:
        return dict(tool)
    definition = tool.take("json_schema")
    tool.close(("name", "description"))
    return definition


def _read_run(row: Row) -> Turns:
    """LangSmith's. LangChain keeps the tools among the parameters."""
    match row.peek("extra"):
        case {"invocation_params": {"tools": tools}} if is_empty(row.get("tools")):
            row["tools"] = tools
    return _read_call(row, "run_type", "inputs", "outputs")


def _read_observation(row: Row) -> Turns:
    """Langfuse's. For LangChain's calls it adds each tool to the messages, as if it were a result."""
    if is_list(given := row.peek("input")) and any(map(is_object, given)):
        tools = [turn["content"] for turn in given if _is_definition(turn)]
        row["input"] = {"messages": [turn for turn in given if not _is_definition(turn)], "tools": tools or None}
    elif not is_object(given):
        row["input"] = {"messages": row["input"]}
    return _read_call(row, "type", "input", "output")


def _is_definition(turn: Any) -> bool:
    match turn:
        case {"role": str("tool"), "content": {"function": {"name": _}} | {"name": _, "input_schema": _}}:
            return len(as_fields(turn, "The message")) == 2
    return False


def _read_call(row: Row, kind: str, request: str, response: str) -> Turns:
    _require_model(row.pop(kind))
    if is_empty(row.get(response)):
        raise _no_answer(f"`{response}` is empty, so the call may have failed.")
    row["request"], row.found = row.take(request), None
    return read_log(row)


def _require_model(kind: Any) -> None:
    """The spans of an agent or a chain repeat a model's answer, without the calls that led to it."""
    if word(kind).strip('"').lower() not in _OF_MODELS:  # MLflow writes each attribute as JSON
        raise _no_answer(f"The row traces a step of the kind {brief(kind)}, and not one call to a model.")


def _no_answer(found: str) -> DataError:
    text = explain("{} To train on the other rows, give {on_error:fix}.", found, on_error="skip")
    return DataError(text, reason="span without an answer")


def _read_atif(row: Record) -> list[Any]:
    agent = row.take_object("agent", "agent")
    if not is_empty(tools := agent.take("tool_definitions")):
        row["tools"] = tools
    agent.close(agent)
    return [turn for step in row.take_objects("steps", "step") for turn in _step(step)]


def _step(step: Record) -> list[Any]:
    """A step's message and what it observed. A step that was copied, or that no model wrote, is only context."""
    source, calls = step.pop("source", None), step.take_objects("tool_calls", "call")
    for call in calls:
        call.rename(id="tool_call_id", name="function_name").leave(["extra"])
    message = {"role": "assistant" if word(source) == "agent" else source, "content": step.pop("message", "")}
    message |= step.take_those(["reasoning_content"]) | {"tool_calls": calls}
    results = (observation := step.take_object("observation")).take_objects("results")
    is_context = step.pop("is_copied_context", None) is True or step.pop("llm_call_count", None) == 0
    turns: list[Any] = [Context(message) if is_context else message]
    by_order = bool(calls) and not any("source_call_id" in result for result in results)
    for result in sorted(results, key=lambda result: "source_call_id" not in result):
        identity, content = result.pop("source_call_id", None), result.pop("content", "")
        if identity is not None or by_order:
            turns.append({"role": "tool", "tool_call_id": identity, "content": content})
        elif not is_empty(content):
            turns.append({"role": "user", "content": content})
    for record in step, observation, *results:
        record.close(_OF_STEPS)
    return turns


def _refuse(text: str, reason: str, row: Record) -> NoReturn:
    raise DataError(text, reason=reason)


def _holds(name: str, key: str, row: Record) -> bool:
    return is_list(items := row.peek(name)) and len(items) > 0 and is_object(items[0]) and key in items[0]


def _run(agent: str, name: str, beside: str) -> Format:
    when = functools.partial(_holds, name, "role")
    return _trace(agent, (name, beside), lambda row: row.take(name, as_list), when=when, harmless=_OF_SWE_AGENT)


_WHOLE_EXPORT = (
    "The row is a whole OTLP export, which holds many spans. Give prepare a row for each: the items of "
    "`resourceSpans[].scopeSpans[].spans[]`."
)
_ONE_EVENT = explain(
    "The row is one event of an agent's transcript. To make one conversation of each file's events, give "
    "{group_by:fix}.",
    group_by="file",
)
_FIRST = (*(way.turns for way in _CONVENTIONS), "llm.input_messages.0.message.role", "gen_ai.prompt.0.role")
_OF_SPANS = frozenset({*_HOLDERS, *_FIRST, *(f"attributes.{name}" for name in _FIRST)})
_trace = functools.partial(Format, rank=Rank.TRACE, harmless=_HARMLESS)
TRACES = (
    _trace("span", (), _read_span, marks=_OF_SPANS, when=_is_span),
    _trace("span", ("resourceSpans",), functools.partial(_refuse, _WHOLE_EXPORT, "unknown shape")),
    _trace(
        "LangSmith",
        ("run_type", "inputs"),
        _read_run,
        when=lambda row: isinstance(row["run_type"], str) and is_object(row.peek("inputs")),
    ),
    _trace(
        "Langfuse",
        ("type", "input"),
        _read_observation,
        marks=frozenset({"trace_id", "traceId"}),
        when=lambda row: word(row["type"]) in _OBSERVATIONS and "messages" not in row,
    ),
    _trace(
        "ATIF", ("steps", "agent"), _read_atif, when=functools.partial(_holds, "steps", "source"), harmless=_OF_ATIF
    ),
    _run("SWE-agent", "history", "trajectory"),
    _run("mini-swe-agent", "messages", "trajectory_format"),
    Format("event", ("type",), functools.partial(_refuse, _ONE_EVENT, "needs group_by"), when=is_event, rank=Rank.IDS),
)
