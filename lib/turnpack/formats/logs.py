"""A request to a provider, alone or logged with its response. A response is trained, after its request."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from turnpack.coerce import (
    as_fields,
    as_list,
    as_number,
    as_text,
    is_empty,
    is_list,
    is_object,
    says_nothing,
    unquoted,
    word,
)
from turnpack.errors import DataError, explain
from turnpack.formats.messages import providers
from turnpack.formats.messages.normalize import ROLES, check_count, normalize_messages
from turnpack.formats.messages.parts import quoted_parts
from turnpack.formats.messages.providers import PROVIDERS, SETTINGS, in_both_cases, is_item, stop_reason, type_of
from turnpack.formats.messages.tools import without_built_in
from turnpack.formats.messages.weights import Context
from turnpack.formats.ordinary import fold_names
from turnpack.formats.record import SKIP, Format, Rank, Record, Row, Turns
from turnpack.limits import brief, json_value
from turnpack.notes import Note

_Path: TypeAlias = tuple[str, ...]

# Where loggers, tracing tools and batch jobs put a request and its response. Both may also be the row itself.
_REQUESTS = [("request",), ("request", "body"), ("request_body",), ("body",), ("params",), ("modelInput",)]
_INPUTS = [("input", "inputBodyJson"), ("input",), ("inputs",)]  # without a response, these are ordinary prompts
_RESPONSES = [
    *(("response", "body"), ("response",), ("response_body",), ("result", "message"), ("modelOutput",)),
    *(("output", "outputBodyJson"), ("output",), ("outputs",), ("outputs", "output"), ()),
]
_BODIES = ("body", "inputBodyJson", "outputBodyJson")  # within an object, only these may be JSON text
_REPLIES = [*dict.fromkeys(path for api in PROVIDERS for path in itertools.product(*map(in_both_cases, api.reply)))]
_QUESTIONS = ("prompt", "question", "query")  # these are a request only beside a provider's response
_TURNS = {key: api for api in PROVIDERS for key in in_both_cases(api.turns) if key not in _QUESTIONS}
_HIDDEN = frozenset(in_both_cases(" ".join(api.hidden for api in PROVIDERS)))
_HOLD_HIDDEN = frozenset(in_both_cases("thread grounding_metadata url_context_metadata"))
_AUTOMATIC_CALLS = in_both_cases("automatic_function_calling_history")
_ANSWERS = sorted({*(path[0] for path in _RESPONSES if path), "choices", "candidates"})
_OTHER_SHAPES = (*_QUESTIONS, "conversations", "instruction", "text", "chosen", "preferred_output")
_CHAT_COMPLETION = ("request",), ("response", "choices", "message")
_OF_OPENAI = frozenset(f"{PROVIDERS[0].harmless} messages tools id choices index message finish_reason".split())
_MARKS = frozenset({
    *(path[0] for path in (*_REQUESTS, *_INPUTS, *_RESPONSES, *_REPLIES) if path), *_HIDDEN, *_HOLD_HIDDEN,
    "instructions", "contents", "content", "toolConfig", "error", "done",
}) - {"prompt", "conversation"}  # fmt: skip


def find_bodies(fields: Record) -> dict[str, Any]:
    """Takes the one request and the one response that stand under other names, or else nothing."""
    objects = {name: held for name in fields if is_object(held := fields.peek(name))}
    requests = [name for name, held in objects.items() if _request_path({"request": held}, False)]
    responses = [name for name, held in objects.items() if _reply_path({"response": held})]
    if len(requests) != 1 or len(responses) != 1 or requests == responses:
        return {}
    return {"request": fields.take(requests[0]), "response": fields.take(responses[0])}


def reason_in(response: Any) -> Any:
    """The stop reason in any provider's response, if this is one."""
    row = Record({"response": response}, "log", [])
    return (path := _reply_path(row)) and _take_reply(row, path, Record({}, "response", []))[1]


def read_log(row: Row) -> Turns:
    if row.found is _CHAT_COMPLETION:
        return _take_chat_completion(row)
    request_path, reply_path = row.found or _paths(row)
    if request_path is None:
        raise _apart(row, "result", "request")
    response = Record({}, "response", row.notes)
    reply, reason = (None, None) if reply_path is None else _take_reply(row, reply_path, response)
    if request_path:
        request = _take(row, request_path, envelope := Record({}, "request", row.notes))
        _lift(row, as_fields(fold_names(request), "The request"))
        envelope.close(SETTINGS)
    if reply and reply_path and reply_path[-1] == "text":
        response.close(SETTINGS)
        said, row["finish_reason"] = reply[0]["content"], reason
        return {"prompt": as_text(row.pop("prompt", None), "`prompt`"), "completion": as_text(said, "`text`")}
    asked = _take_request(row, response)
    reply = _take_plain_reply(row) if reply is None else [*_automatic_calls(row, response, asked), *reply]
    _refuse_hidden(row, row)
    _refuse_hidden(response, row)
    response.close(SETTINGS | {"score"} if "avgLogprobs" in response else SETTINGS)  # Vertex's is a log-probability
    if reply is not None:
        return [*map(Context, _before(reply, asked)), *providers.with_stop_reason(reply, reason)]
    if not _is_answer(asked[-1]):
        _refuse_unanswered(row, is_wrapped=bool(request_path))
    return asked


def _is_chat_completion(row: Row) -> bool:
    """Whether it is the commonest log, which has a fast path: one answer, and only OpenAI's own keys."""
    match (request := row.get("request", ())), (response := row.get("response", ())):
        case {"messages": [*_, {"role": str("user" | "tool")}]}, {"choices": [{"message": said} as choice]}:
            is_own = _OF_OPENAI.issuperset([*request, *response, *choice]) and "tools" not in response
            is_alone = len(_MARKS.intersection(row)) == 2 and row.keys().isdisjoint(request)
            return is_own and is_alone and _is_answer(said) and providers.ANSWERS_SETTINGS.isdisjoint(said)
    return False


def _take_chat_completion(row: Row) -> Turns:
    response = Record(row.pop("response"), "response", row.notes)
    response.update(response.pop("choices")[0])
    reply = providers.with_stop_reason([response.pop("message")], response.take("finish_reason"))
    response.close(SETTINGS)
    row.update(as_fields(row.pop("request"), "The request"))
    if not is_empty(row.get("tools")):
        row["tools"] = without_built_in(row.take("tools"), row.notes)
    return [*map(Context, row.pop("messages")), *reply]


def _is_log(row: Row) -> bool:
    if _is_chat_completion(row):
        row.found = _CHAT_COMPLETION
        return True
    request, reply = row.found = _paths(row)
    if request is None:
        has_failed = "custom_id" in row and not row.keys().isdisjoint(("result", "error"))
        return (reply is not None or has_failed) and _job_key(row) is not None and not _has_other_shape(row)
    if request:
        return reply is not None or (request in _REQUESTS and not _has_other_shape(row))
    return _is_request(row) if reply is None else not _is_beside_whole_chat(row, reply)


LOG = Format("log", (), read_log, marks=_MARKS, when=_is_log, rank=Rank.LOG, harmless=SETTINGS)


def _at(value: Any, path: _Path) -> Any:
    """What the keys lead to, or `None`. Of a list on the way, the first item counts."""
    for key in path:
        if type(value) is not dict and not is_object(value := _first(value)):
            return None
        value = value.peek(key) if isinstance(value, Record) else value.get(key)
        value = unquoted(value) if key in _BODIES else value
    return value


def _first(value: Any) -> Any:
    for _ in range(2):  # LangChain has a list of answers for each of a list of prompts
        if type(value) is not dict and is_list(value) and len(value):
            value = value[0]
    return value


def _take(row: Record, path: _Path, rest: Record) -> Any:
    """Takes what `_at` gives. What stands beside it on the way goes to `rest`, where inner fields win."""
    value = row.take(path[0])
    for last, key in itertools.pairwise(path):
        if is_list(value) and len(value) > 1:
            row.notes.append(Note(f"unused answers in {last!r}"))
        fields = as_fields(unquoted(_first(value)), f"`{last}`")
        value = unquoted(fields.pop(key)) if key in _BODIES else fields.pop(key)
        _lift(rest, fields)
    return value


def _lift(record: Record, fields: Mapping[Any, Any]) -> None:
    """Moves the fields of an inner object into the record. What they replace is counted."""
    if not record.keys().isdisjoint(fields):
        Record(record.take_those(fields), "log", record.notes).close(fields)
    record.update(fields)


def _paths(row: Record) -> tuple[_Path | None, _Path | None]:
    """Where the row has its request, and the answer of its response."""
    reply = _reply_path(row)
    return _request_path(row, reply is not None and (len(reply) > 1 or "done" in row)), reply


def _request_path(row: Any, may_be_question: bool) -> _Path | None:
    for keys in (_TURNS, _QUESTIONS) if may_be_question else (_TURNS,):
        for path in (), *_REQUESTS, *_INPUTS:
            if (not path or path[0] in row) and is_object(request := _at(row, path)):
                for key in filter(request.__contains__, keys):
                    given = _at(request, (key,))
                    holds_one = is_object(given) and any(given.get(k) is not None for k in (*_TURNS, "inputBodyJson"))
                    if not is_empty(given) and not holds_one:
                        return path
    return None


def _reply_path(row: Any) -> _Path | None:
    for wrapper in _RESPONSES:
        if (not wrapper or wrapper[0] in row) and is_object(response := _at(row, wrapper)):
            for reply in _REPLIES:
                if (not reply or reply[0] in response) and _is_reply(response, reply, bool(wrapper)):
                    return wrapper + reply
    return None


def _is_reply(response: Any, path: _Path, is_wrapped: bool) -> bool:
    value = _at(response, path)
    if not path and not is_wrapped:  # Anthropic's response, with its keys beside the request's
        return word(value.get("role")) == "assistant" and is_list(quoted_parts(value.get("content")))
    if path == ("response",):  # Ollama's
        keys = {"done"} if is_wrapped else {"done", "model", "prompt"}
        return isinstance(response["response"], str) and keys <= response.keys()
    if isinstance(value, str):  # the options of a question may have a `text` too, but no stop reason
        is_text = path[-1] in ("text", "output_text", "outputText")
        return is_text and stop_reason(_first(_at(response, path[:-1]))) is not None
    if not is_object(value):
        return is_list(value) and any(map(is_item, value))
    return path[-1:] == ("content",) or _is_answer(value) or type_of(value) in ("ai", "constructor")


def _is_answer(turn: Any) -> bool:
    if not is_object(turn):
        return False
    return ROLES.get(word(turn.get("role"))) == "assistant" or (type_of(turn).endswith("_call") and is_item(turn))


def _is_beside_whole_chat(row: Record, reply: _Path) -> bool:
    """A bare message in a column is no provider's response, if the row's messages have their answer already."""
    is_bare = len(reply) == 1 and is_object(said := _at(row, reply)) and stop_reason(said) is None
    return is_bare and is_list(turns := row.peek("messages")) and len(turns) > 0 and _is_answer(turns[-1])


def _is_request(row: Record) -> bool:
    """Whether a row that has no provider's response has a provider's own way to ask."""
    if not is_empty(row.get("messages")):
        return _at(row, ("toolConfig", "tools")) is not None or any(_hidden_in(row))
    if _has_other_shape(row):
        return False
    given, contents = row.peek("input"), row.peek("contents")
    if is_empty(given):
        return _has_parts(contents if is_list(contents) else [contents]) or is_list(row.peek("candidates"))
    is_alone = is_empty(row.get("output")) and is_empty(row.get("response"))
    is_whole_or_typed = is_list(given) and ((is_alone and _is_answer(given[-1])) or any(map(is_item, given)))
    return is_whole_or_typed or bool(word(row.get("instructions")).strip()) or any(_hidden_in(row))


def _has_other_shape(row: Record) -> bool:
    """The Responses API has objects under `prompt` and `text`."""
    return any(name in row and not is_empty(row[name]) and not is_object(row.peek(name)) for name in _OTHER_SHAPES)


def _job_key(row: Record) -> str | None:
    return next((key for key in ("custom_id", "recordId", "key") if not is_empty(row.get(key))), None)


def _apart(row: Record, has: str, lacks: str) -> DataError:
    text = f"The row is a batch job's {has} without its {lacks}. Give the job's requests and its results as one list "
    advice = explain("of files, and join their rows with {group_by:fix}.", group_by=_job_key(row))
    return DataError(text + advice, reason="needs group_by")


def _refuse_unanswered(row: Record, *, is_wrapped: bool) -> None:
    """A request alone trains its own answers, but not one whose response is missing."""
    names = [name for name in ("error", "prompt_feedback", "promptFeedback", *_ANSWERS) if name in row]
    found = next((name for name in names if not says_nothing(row[name])), None)
    if found is None and is_wrapped and _job_key(row):
        raise _apart(row, "request", "result")
    if name := found or (is_wrapped and next(filter(_ANSWERS.__contains__, names), None)):
        raise DataError(
            f"`{name}` holds no answer of a known shape, so the request may have failed or been blocked: "
            f"{brief(str(json_value(row[name], name)))}. " + explain("Rewrite it with a {maker=}, or {}.", SKIP),
            reason="no answer",
        )


def _take_reply(row: Record, path: _Path, response: Record) -> tuple[list[Any], Any]:
    """The answer's turns and its stop reason. One that is a column stays there, where it counts as in any format."""
    if not path:
        return [{"role": row.pop("role"), "content": quoted_parts(row.pop("content"))}], None
    written, reply = row.get("response"), _take(row, path, response)
    done = (holder := response if len(path) > 1 else row).get("done")
    if path == ("response",) and done is not None and isinstance(written, str) and not _is_answer(reply):
        reply = written  # Ollama's answer is a text even if it is JSON
    is_done = done is None or as_number(done) != 0 or not (isinstance(reply, str) or path[-1] == "message")
    if isinstance(reply, str):
        reply = [{"role": "assistant", "content": reply, **holder.take_those(["thinking"] * (done is not None))}]
    elif is_object(reply):
        message = {"role": "assistant"} | as_fields(reply, "") if path[-1] == "content" else dict(reply)  # Gemini's
        if not providers.ANSWERS_SETTINGS.isdisjoint(message):
            _lift(response, {key: message.pop(key) for key in [*message] if key in providers.ANSWERS_SETTINGS})
        reply = [message]
    reasons = response.take_those(providers.STOP_KEYS)
    reason = stop_reason(response["generation_info"] if is_object(response.get("generation_info")) else reasons)
    if reason is None and any(map(is_item, reply)):
        status = word((response if "status" in response else row).get("status"))
        reason = None if status.lower() in ("", "ok", "success") or status.isdecimal() else status  # a logger's own
    return list(reply), reason if is_done else "not done"  # as all pieces of Ollama's stream but the last


def _take_plain_reply(row: Record) -> list[Any] | None:
    """An answer that is logged as text or as messages."""
    for name in "output", "response":
        if is_list(given := row.peek(name)) and any(map(_is_answer, given)):
            return list(row.take(name))
        if word(row.get(name)).strip() and not is_object(given):
            return [{"role": "assistant", "content": row.pop(name)}]
    return None


def _before(reply: list[Any], asked: list[Any]) -> list[Any]:
    """The turns before the reply. Some logs add the reply to the request as well."""
    if not _is_answer(asked[-1]):
        return asked
    last, answer = (normalize_messages(turns, ROLES, [])[0][-1] for turns in (asked[-1:], reply))
    if any(last.get(key) != answer.get(key) for key in ("content", "tool_calls")):
        text = "The request ends with the start of an answer, which the response goes on from."
        raise DataError(explain("{} Join the two in a {maker=}, or {}.", text, SKIP), reason="unknown shape")
    return asked[:-1]


def _take_request(row: Row, response: Record) -> list[Any]:
    """The request's turns. Its system prompt and its tools, which a response may repeat, become the row's."""
    key = next(key for key in (*_TURNS, *_QUESTIONS) if not is_empty(row.get(key)))
    api = _TURNS.get(key, PROVIDERS[0])
    row.passage = "" if key in _QUESTIONS else None
    turns = _contents(_take_turns(row, key)) if key == "contents" else _take_messages(row, key, "user")
    if key == "contents" and is_object(row.peek("config")):  # the SDK's place for all the rest
        _lift(row, row.take_object("config"))
    if "toolConfig" in row and is_object(config := row.peek("toolConfig")) and config.get("tools") is not None:
        row["toolConfig"] = {key: config[key] for key in config if key != "tools"}
        _lift(row, {"tools": config["tools"]})
    for name, echo in response.take_those((api.system, "tools")).items():
        if not is_empty(echo) and is_empty(row.get(name)):
            row[name] = echo
    if not is_empty(row.get("tools")):
        row["tools"] = without_built_in(row.take("tools"), row.notes)
    if key == "input" and not is_empty(row.get(api.system)):  # before any system message in `input`
        turns[:0] = _take_messages(row, api.system, "system")
    for name in ("system_instruction", "systemInstruction") if key == "contents" else ():
        if not is_empty(row.get(name)):
            if is_object(system := _take_turns(row, name)) and "parts" in system:
                system = (turn := row.inner(system, "message")).pop("parts", None)
                turn.close(["role"])
            _lift(row, {"system": system})
    check_count(len(turns))
    return turns


def _take_turns(row: Record, name: str) -> Any:
    """A field that is a text or turns. JSON text is decoded only if it holds turns."""
    written, given = row[name], row.take(name)
    if is_list(given) and len(given) == 1 and is_list(given[0]):  # LangChain's list of one prompt
        given = given[0]
    if not isinstance(written, str):
        return given
    turns = filter(is_object, given if is_list(given) else [given])
    return given if any(not turn.keys().isdisjoint(("role", "from", "type", "parts")) for turn in turns) else written


def _take_messages(row: Record, name: str, role: str) -> list[Any]:
    given = _take_turns(row, name)
    return [{"role": role, "content": given}] if isinstance(given, str) else [*as_list(given, f"`{name}`")]


def _has_parts(contents: Any) -> bool:
    return any(is_object(turn) and "parts" in turn for turn in contents)


def _contents(given: Any) -> list[Any]:
    """Gemini's turns. One without a role is the user's, and a streamed answer has a turn for each of its chunks."""
    items = as_list(given, "`contents`") if is_list(given) else [given]
    turns: list[dict[str, Any]] = []
    for item in items if _has_parts(items) else [{"parts": items}]:
        turn = {"role": "user"} | as_fields(item if is_object(item) else {"parts": item}, "A turn")
        turn["parts"] = [*parts] if is_list(parts := turn.get("parts", [])) else [parts]
        if turns and _is_answer(turn) and _is_answer(turns[-1]) and len(turn) == len(turns[-1]) == 2:
            turns[-1]["parts"] += turn["parts"]
        else:
            turns.append(turn)
    return turns


def _automatic_calls(row: Record, response: Record, asked: list[Any]) -> list[Any]:
    """The calls that Gemini's SDK made and answered before the reply. Its history of them begins with the request."""
    for record in response, row:
        for name in _AUTOMATIC_CALLS:
            if name in record and not is_empty(history := record.take(name)):
                return turns if _is_answer((turns := _contents(history))[0]) else turns[len(asked) :]
    return []


def _hidden_in(record: Record) -> Iterator[str]:
    """The keys that refer to what the model saw and the log lacks. `prompt` and `conversation` may be other things."""
    for holder in filter(is_object, (record, *map(record.peek, _HOLD_HIDDEN.intersection(record)))):
        for name in sorted(_HIDDEN.intersection(holder)):
            is_reference = _at(unquoted(holder[name]), ("id",)) is not None or word(holder[name]).startswith("conv_")
            if not says_nothing(holder[name]) and (is_reference or name not in ("prompt", "conversation")):
                yield name


def _refuse_hidden(record: Record, row: Row) -> None:
    if _HIDDEN.isdisjoint(record) and _HOLD_HIDDEN.isdisjoint(record):
        return
    for name in (names := [*_hidden_in(record)]):
        if name not in row.ignored:
            raise DataError(
                f"`{name}` refers to turns or sources that only the provider has, so the answer would be trained "
                + explain("without what it rests on. Add them with a {maker=}, or {}. ", SKIP)
                + explain("To train it all the same, give {ignore:fix}.", ignore=[*row.ignored, name]),
                reason="history not in the row",
            )
    Record(record.take_those(names), "log", row.notes).close(names)
