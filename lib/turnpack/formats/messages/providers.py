"""The table of providers, and what they and agents put into a list of messages: items, objects and events."""

import functools
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from turnpack.coerce import as_fields, as_list, is_blank, is_empty, is_list, is_object, word
from turnpack.formats.messages.parts import unsupported
from turnpack.formats.record import Record, leftover
from turnpack.limits import brief
from turnpack.notes import Note


@dataclass(frozen=True)
class Provider:
    """One API. Names are in snake case, and stand for camel case too.

    Attributes:
        reply: The keys that lead from a response to its answer. A list on the way holds alternative answers.
        finished: The reasons that mean that the model ended the answer. Any other means that it was cut off.
        stop: The key of that reason.
        turns: The key of a request's messages.
        system: The key of its system prompt.
        hidden: The keys that refer to something that the model saw and that the log does not hold.
        harmless: The other keys of requests and responses, where their values could be taken for data.
    """

    name: str
    _: KW_ONLY
    reply: tuple[str, ...]
    finished: str
    stop: str = "finish_reason"
    turns: str = "messages"
    system: str = "system"
    hidden: str = ""
    harmless: str = ""


PROVIDERS = (
    Provider(
        "OpenAI's Chat Completions",  # and the many servers that imitate it
        reply=("choices", "message"),
        finished="stop tool_calls function_call eos eos_token",
        harmless="""
            temperature top_p top_k min_p seed n stop stream stream_options store user metadata modalities prediction
            frequency_penalty presence_penalty repetition_penalty logit_bias logprobs top_logprobs max_tokens
            max_completion_tokens tool_choice function_call parallel_tool_calls response_format reasoning_effort
            verbosity service_tier safety_identifier prompt_cache_key prompt_cache_options prompt_cache_retention
            moderation web_search_options usage model object system_fingerprint native_finish_reason matched_stop
            content_filter_results prompt_filter_results prompt_logprobs prompt_token_ids token_ids timings headers
            created provider_specific_fields extra_headers timeout method url status_code""",
    ),
    Provider("OpenAI's Completions", turns="prompt", reply=("choices", "text"), finished="stop", harmless="echo"),
    Provider(
        "OpenAI's Responses",
        turns="input",
        system="instructions",
        reply=("output",),
        stop="status",
        finished="completed",
        hidden="previous_response_id conversation prompt",
        harmless="""
            text reasoning include background background_options context_management max_output_tokens max_tool_calls
            truncation incomplete_details output_text tool_usage billing access_programs storage_routing
            input_transformations prompt_cache_diagnostics""",
    ),
    Provider(
        "Anthropic's Messages",
        reply=(),
        stop="stop_reason",
        finished="end_turn tool_use stop_sequence",
        hidden="previous_message_id",
        harmless="""
            thinking stop_sequences stop_sequence stop_details output_config output_format cache_control container
            diagnostics betas mcp_servers inference_geo speed compaction fallbacks resumption thread anthropic_version
            anthropic_beta""",
    ),
    Provider(
        "Gemini",
        turns="contents",
        system="system_instruction",
        reply=("candidates", "content"),
        finished="stop 1",  # its protocol buffers give the number
        hidden="cached_content previous_interaction_id grounding_chunks url_metadata",
        harmless="""
            generation_config safety_settings tool_config labels thinking_config candidate_count response_mime_type
            response_schema response_json_schema response_modalities response_logprobs media_resolution http_options
            automatic_function_calling usage_metadata prompt_feedback safety_ratings citation_metadata avg_logprobs
            logprobs_result finish_message grounding_metadata url_context_metadata sdk_http_response parsed
            model_version model_status""",
    ),
    Provider(
        "Bedrock's Converse",
        reply=("output", "message"),
        stop="stop_reason",
        finished="end_turn tool_use stop_sequence",
        hidden="prompt_variables",
        harmless="""
            inference_config guardrail_config performance_config request_metadata metrics trace ResponseMetadata
            additional_model_request_fields additional_model_response_fields additional_model_response_field_paths
            identity schema_version""",
    ),
    Provider(
        "Amazon Titan",
        turns="input_text",
        reply=("results", "output_text"),
        stop="completion_reason",
        finished="finish finished stop_criteria_met",
        harmless="text_generation_config",
    ),
    Provider(
        "Cohere",
        reply=("message",),
        finished="complete stop_sequence tool_call",
        harmless="p k citation_options safety_mode strict_tools meta",
    ),
    Provider(
        "Ollama",
        reply=("message",),
        stop="done_reason",
        finished="stop",
        harmless="options format think keep_alive done total_duration load_duration eval_duration prompt_eval_duration",
    ),
    Provider("Ollama's generate", turns="prompt", reply=("response",), stop="done_reason", finished="stop"),
    Provider("LangChain", reply=("generations", "message"), finished="stop", harmless="generation_info llm_output run"),
)


def camel_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])_([a-z])", lambda found: found[1].upper(), name)


def in_both_cases(names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(spelled for name in names.split() for spelled in (name, camel_case(name))))


@functools.lru_cache(256)
def _folded(reason: str) -> str:
    """`tool_use`, `toolUse` and an enum's `Reason.TOOL_USE` are one word."""
    return reason.rpartition(".")[2].strip().lower().replace("_", "").replace("-", "")


# Gateways pass on one provider's keys and reasons in another's format, so each of these holds those of all.
SETTINGS = frozenset(in_both_cases(" ".join(provider.harmless for provider in PROVIDERS)))
STOP_KEYS = in_both_cases(" ".join(provider.stop for provider in PROVIDERS if provider.stop != "status"))
_FINISHED = frozenset(_folded(reason) for provider in PROVIDERS for reason in provider.finished.split())

ANSWERS_SETTINGS = SETTINGS - {"text", "reasoning", "thinking", "function_call"}  # of a response that is a message
MARKS = frozenset({"type", "object", "extra", "message_type", "agent"})  # a message with none needs no `respelled_turn`
PIECE = "_piece"  # marks, until turns are joined, a message that goes on from an answer right before it

_LANGCHAIN = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "tool", "chat": None}
_OF_LANGCHAIN = ANSWERS_SETTINGS | {"response_metadata", "artifact", "example", "tool_call_chunks", "chunk_position"}
_OF_SWE_AGENT = ("agent", "message_type", "thought", "action", "tags", "is_demo")
_OF_MINI_SWE_AGENT = frozenset({"actions", "response", "raw_output", "returncode", "exit_status", "interrupt_type"})
_OF_EVENTS = frozenset({
    "cwd", "gitBranch", "slug", "toolUseResult", "tool_use_result", "isMeta", "isCompactSummary", "thinkingMetadata",
    "todos", "isVisibleInTranscriptOnly", "isSidechain", "isApiErrorMessage", "error",
})  # fmt: skip
_SILENT_EVENTS = frozenset({
    "summary", "system", "result", "progress", "attachment", "file-history-snapshot", "queue-operation", "last-prompt",
    "custom-title", "session_meta", "turn_context", "event_msg", "compacted", "session", "model_change",
    "thinking_level_change",
})  # fmt: skip


def stop_reason(fields: Mapping[Any, Any]) -> Any:
    """The first counts: beside its `finish_reason`, vLLM has the token that it stopped on in `stop_reason`."""
    return next((fields[key] for key in STOP_KEYS if key in fields and not is_blank(fields[key])), None)


def is_finished(reason: Any) -> bool:
    """An answer that gives no reason is finished. SGLang gives an object."""
    reason = reason.get("type") if is_object(reason) else reason
    return is_blank(reason) or _folded(reason[:100] if isinstance(reason, str) else brief(reason)) in _FINISHED


def with_stop_reason(turns: list[Any], reason: Any) -> list[Any]:
    """A reason that says no more than the last message does is left off."""
    if reason is None or not turns or not is_object(last := turns[-1]):
        return turns
    is_implied = is_finished(reason) and word(last.get("content"))
    return turns if is_implied else [*turns[:-1], {**last, "finish_reason": reason}]


def type_of(value: Any) -> str:
    return word(value.get("type")) if is_object(value) else ""


def is_item(item: Any) -> bool:
    """Whether this is an item of the Responses API, and not just JSON that has a `type`."""
    kind = type_of(item)
    is_typed = kind in ("message", "reasoning", "item_reference") or kind.endswith(("_call", "_call_output"))
    return is_typed and any(item.get(key) is not None for key in ("role", "id", "call_id", "summary"))


def is_event(line: Mapping[Any, Any]) -> bool:
    """Whether this is a line of an agent's transcript. LangChain's messages have the type `system` too."""
    if not (kind := type_of(line)) or is_object(line.get("message")) or is_object(line.get("payload")):
        return bool(kind)
    is_of_session = any(line.get(key) is not None for key in ("sessionId", "session_id", "uuid"))
    is_silent = kind in _SILENT_EVENTS and (kind != "system" or is_of_session)
    return is_silent or (is_of_session and line.get("content") is None and not is_item(line))


def respelled_turn(turn: Mapping[Any, Any], notes: list[Note]) -> list[Any]:
    """The messages that it stands for, which may be none."""
    fields = Record(as_fields(turn, "The message"), "response", notes)
    if word(fields.get("object")) == "response":
        items = [_message(item, notes) for item in fields.take("output", as_list) or ()]
        reason = fields.take("status")
        fields.close(fields)
        return with_stop_reason(items, reason)
    if "role" not in fields and "from" not in fields and is_event(fields):
        inner = _in_event(Record(fields, "event", notes))
        return [_message(inner, notes) | {PIECE: True}] if inner else []
    return [_message(turn, notes)]


def without_rewound(events: list[Any], notes: list[Note]) -> list[Any]:
    """A prompt with the parent of an earlier one replaces that, and all that followed it, in a transcript's chat."""
    kept, places = list[Any](), dict[str, int]()
    for event in events:
        match event:
            case {"type": str("user"), "parentUuid": str(parent), "message": {"content": content}} if parent:
                parts = content if is_list(content) else ()
                is_result = any(is_object(part) and word(part.get("tool_use_id")) for part in parts)
                is_prompt = not is_result and event.get("isSidechain") is not True
                if is_prompt and places.setdefault(parent, len(kept)) < len(kept):
                    notes.append(Note("rewound turns left out"))
                    del kept[places[parent] :]
        kept.append(event)
    return kept


def _in_event(event: Record) -> dict[Any, Any]:
    """The message that a line of a transcript holds, or `{}` if it holds none."""
    key = "payload" if (kind := event["type"]) in ("response_item", "session_meta") else "message"
    if kind == "session_meta":  # Codex keeps its system prompt there
        said = (meta := event.take_object(key)).take_first("base_instructions", "instructions")
        meta.close(meta)
        event.close(event)
        return {} if is_empty(said) else {"role": "system", "content": said}
    if kind in _SILENT_EVENTS or not is_object(event.get(key)):
        event.notes.append(leftover("event", kind, dict(event), harmless=kind in _SILENT_EVENTS))
        return {}
    if event.get("isSidechain") is True or word(event.get("parent_tool_use_id")):
        event.notes.append(Note("subagent's turns left out"))
        return {}
    message = event.take_object(key, "message")
    del event["type"]
    event.close(_OF_EVENTS)
    is_written = word(message.get("model")) != "<synthetic>"  # as the program's own notices are marked
    message.leave(ANSWERS_SETTINGS)
    return message if is_written else message | {"weight": 0}


def _message(item: Any, notes: list[Note]) -> dict[Any, Any]:
    fields = Record(as_fields(item, "An item"), "message", notes)
    fields.pop("object", None)
    if "content" in item:
        fields["content"] = item["content"]
    if is_object(extra := fields.get("extra", ())) and not _OF_MINI_SWE_AGENT.isdisjoint(extra):
        fields.leave(["extra"])
        match extra:
            case {"response": {"choices": [{"finish_reason": reason}, *_]}}:
                fields["finish_reason"] = reason
    kind, has_role = type_of(fields), "role" in fields or "from" in fields
    if kind == "constructor" or (kind in _LANGCHAIN and (not has_role or kind == "chat")):
        return _langchain(fields)
    if kind == "message" or (kind and not has_role and (kind == "reasoning" or fields.get("content") is None)):
        return _responses(fields)
    if "agent" in fields and not fields.keys().isdisjoint(("message_type", "action", "is_demo")):
        return _swe_agent(fields)
    return fields


def _responses(item: Record) -> dict[Any, Any]:
    """In OpenAI's Responses API, reasoning, calls and results are items of their own beside the messages."""
    kind, status, _ = item.pop("type"), item.pop("status", None), item.pop("id", None)
    answer = {"finish_reason": status, PIECE: True, "role": "assistant"}
    match kind:
        case "message":
            return answer | item if word(item.get("role")) == "assistant" else item
        case "function_call":
            return answer | {"tool_calls": [{"arguments": {}} | item]}
        case "custom_tool_call":
            return answer | {"tool_calls": [{"custom": item}]}
        case "function_call_output" | "custom_tool_call_output":
            output = item.pop("output", None)
            is_parts = is_list(output) and any(type_of(part).startswith("input_") for part in output)
            return item.rename(tool_call_id="call_id") | {"role": "tool", "blocks" if is_parts else "content": output}
        case "reasoning":  # the reasoning itself where the log has it, and else its summary
            given = item.pop("summary" if is_empty(item.get("content")) else "content", [])
            item.close(["summary"])
            parts = [given] if isinstance(given, str) else as_list(given, "The reasoning")
            return answer | {"content": [{"type": kind, "text": one} if isinstance(one, str) else one for one in parts]}
    raise unsupported(kind)


def _langchain(message: Record) -> dict[Any, Any]:
    """A message as `model_dump`, `messages_to_dict` or `dumpd` writes it."""
    if (kind := message["type"]) == "constructor":
        kind = "".join(map(word, as_list(message.pop("id", None), "`id`")[-1:])).lower().partition("message")[0]
    message.update(message.take_object("kwargs" if "kwargs" in message else "data"))
    message.take_those(("type", "lc"))
    for key, value in message.take_object("additional_kwargs").items():
        if is_empty(message.get(key)) and not (key == "function_call" and not is_empty(message.get("tool_calls"))):
            message[key] = value
    if not is_empty(message.pop("invalid_tool_calls", None)):
        raise unsupported("invalid_tool_call")
    if is_list(parts := message.get("content", ())) and {"tool_use", "tool_call"} & {*map(type_of, parts)}:
        message.pop("tool_calls", None)  # which has them again
    reason = stop_reason(message.inner(message.get("response_metadata", {})))
    message.leave(_OF_LANGCHAIN)
    return {"role": _LANGCHAIN.get(kind), "finish_reason": reason} | message


def _swe_agent(message: Record) -> dict[Any, Any]:
    """Its `thought` and `action` repeat the content. Demonstrations and notices of an exit are not the model's."""
    is_notice = is_empty(message.get("action")) and word(message.get("content")).startswith("Exit due to ")
    if word(message.get("role")) == "assistant" and (message.get("is_demo") is True or is_notice):
        message["weight"] = 0
    if is_list(message.get("tool_call_ids")) and len(message["tool_call_ids"]) == 1:
        message["tool_call_id"] = message.pop("tool_call_ids")[0]
    message.leave(_OF_SWE_AGENT)
    return message
