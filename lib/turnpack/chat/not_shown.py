"""What a rendering loses of its row: keys, variables, documents, reasoning, tools, characters and empty answers.

What the model would never see is refused, until `ignore=` names it. It is then counted. A key or a variable is used if
the text would differ without it.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from turnpack.blocks import Messages, Rendered, Turn, Variables
from turnpack.chat.format import FormatInternals
from turnpack.coerce import as_number, is_empty, is_list, says_nothing
from turnpack.errors import EMPTY_ANSWER, DataError, TemplateError, explain, joined
from turnpack.formats.record import BOOKKEEPING, RESULT, UNFINISHED, leftover
from turnpack.limits import brief
from turnpack.notes import Note
from turnpack.options import History, TrainOn
from turnpack.template.compiled import like, never_read
from turnpack.template.finder import SpanFinder

_Key: TypeAlias = tuple[str, str]  # a role, and a key of its messages

_OURS = frozenset({"role", "content", "reasoning_content", "tool_calls", "weight", RESULT, UNFINISHED})
_OF_RESULTS = _OURS | {"tool_call_id", "name"}
_DEFAULTS = {"eot": True, "ipython": False}  # torchtune writes these on every ordinary message

_EMPTY_ANSWER = Note(EMPTY_ANSWER, "It is not trained, as it would teach the model to stop at once.")
_LITERALS = Note("special-token text kept as text")
_REASONING = Note(
    "reasoning not shown",
    "The template leaves out the reasoning of a trained answer. Use a template that writes it.",
    ignore="reasoning",
)
_EARLIER_REASONING = dataclasses.replace(
    _REASONING,
    warning=explain(
        "The template leaves out the reasoning of earlier answers, and under {train_on} no row is split. "
        "Train on the answers alone.",
        train_on="all",
    ),
)
_MENTION = re.compile(r"""[^\n][ "'`(“「][ "'`),.;:?!”」]""")


def with_text_notes(whole: Rendered, conversation: Mapping[str, Any], internals: FormatInternals) -> Rendered:
    """Notes text that spells a special token, and text that the vocabulary cannot write."""
    if whole.literals:
        if "messages" not in conversation:
            _refuse_formatted(whole, internals.as_text)
        whole = whole._replace(notes=[*whole.notes, _LITERALS])
    if (piece := internals.encoder.coverage.missing(whole.text)) is not None:
        warning = f"The vocabulary has no token for {brief(piece)}. Replace that in a step, or use another tokenizer."
        whole = whole._replace(notes=[*whole.notes, Note("characters not shown", warning, ignore="characters")])
    return whole


def lost_reasoning(rendered: Rendered, history: History, train_on: TrainOn) -> Iterator[Note]:
    """A note for each trained answer whose reasoning is not shown."""
    for turn in rendered.turns:
        if not turn.loses_reasoning or (rendered.weights and not rendered.weights[turn.message]):
            continue
        if train_on == "last" and not turn.follows_last_user:
            continue
        if turn.regains_reasoning and history == "as_rendered":
            yield Note(_REASONING.kind)
        else:
            yield _EARLIER_REASONING if turn.regains_reasoning and train_on == "all" else _REASONING


def accepted(notes: Sequence[Note], conversation: Mapping[str, Any], ignore: Collection[str]) -> list[Note]:
    """Refuses all the losses that `ignore` does not name at once. The others need no warning."""
    notes = [note for note in notes if note.ignore != "tools" or not _prompt_names_tools(conversation)]
    if refused := {note.ignore: note for note in reversed(notes) if note.ignore and note.ignore not in ignore}:
        found = joined(" ", (refused[name].warning for name in sorted(refused)))
        text = explain("{} To train without, give {ignore:fix}.", found, ignore=sorted({*ignore, *refused}))
        raise TemplateError(text, reason=refused[min(refused)].kind)
    return [Note(note.kind) if note.ignore else note for note in notes]


def _prompt_names_tools(conversation: Mapping[str, Any]) -> bool:
    """Whether the `tools` are a second copy of what the first message declares, with all their parameters."""
    functions = [tool.get("function", tool) for tool in conversation.get("tools", ())]
    prompt = str(conversation["messages"][0]["content"])
    said = [(own.get("name"), own.get("description"), *_parameters(own)) for own in functions]
    return bool(said) and all(str(words) in prompt for tool in said for words in tool if words)


def _parameters(function: Mapping[str, Any]) -> Collection[str]:
    schema = function.get("parameters")
    return (schema.get("properties") or ()) if isinstance(schema, Mapping) else ()


def _refuse_formatted(rendered: Rendered, as_text: Collection[str]) -> None:
    """In a text that uses no template, a special token is meant as one, unless it stands like a word in a sentence."""
    text = rendered.text
    for start, stop in rendered.literals:
        if (token := text[start:stop]) not in as_text and not _MENTION.fullmatch(text[start - 2 : start] + text[stop]):
            raise DataError(
                f"The text holds the special token {token!r}, as if a chat template had formatted it. "
                + explain(
                    "To train it as that token, give {ChatFormat.allow_special:fix}. To keep it as text, give it "
                    "{as_text}.",
                    allow_special=True,
                    as_text=[token],
                ),
                reason="formatted text",
            )


def without_empty_answers(whole: Rendered, conversation: Mapping[str, Any]) -> Rendered:
    messages = conversation.get("messages")
    if messages is None:
        empty = {0} if not whole.ids and _is_blank(conversation.get("completion")) and whole.turns[0].start else set()
    elif not has_blank(messages):
        return whole
    else:
        answers = (turn for turn in whole.turns if turn.is_answer)
        empty = {turn.message for turn in answers if _is_empty(messages[turn.message], turn, whole.text)}
    if not empty:
        return whole
    given = whole.weights or [1.0] * len(messages or [conversation])
    if not any(given[index] for index in empty):
        return whole
    weights = [0.0 if index in empty else weight for index, weight in enumerate(given)]
    if not any(weights[turn.message] for turn in whole.turns if turn.is_answer):
        text = "The answer is empty, and would teach the model to stop at once. Fill it in, or leave the row out."
        raise DataError(text, reason=EMPTY_ANSWER, index=max(empty) if messages else None)
    return whole._replace(weights=weights, notes=[*whole.notes, _EMPTY_ANSWER])


def has_blank(messages: Messages) -> bool:
    for message in messages:
        content = message["content"]
        is_text = type(content) is str and content and not content.isspace()
        if not is_text and _is_blank(content) and not message.get("tool_calls"):
            return True
    return False


def _is_empty(answer: Mapping[str, Any], turn: Turn, text: str) -> bool:
    """A template may write an answer from a key of its own, as OLMo's does with `function_calls`."""
    if not _is_blank(answer["content"]) or answer.get("tool_calls"):
        return False
    if answer.get("reasoning_content"):
        return turn.loses_reasoning and not turn.regains_reasoning
    others = (value.strip() for key, value in answer.items() if key != "role" and isinstance(value, str))
    return not any(value and value in text[turn.start : turn.stop] for value in others)


def _is_blank(content: Any) -> bool:
    if isinstance(content, str):
        return not content or content.isspace()
    return isinstance(content, list) and all(_is_blank(part.get("text")) for part in content)


def unused_message_keys(
    messages: Messages, text: Callable[[Messages], str | None], named: Container[str]
) -> list[Note]:
    """`named` has the template's words. It can reach the other keys only all alike, so they are tried together."""
    has_calls = any("tool_calls" in message for message in messages)
    keys: dict[_Key, None] = {}
    for message in messages:
        usual = _OF_RESULTS if has_calls and message["role"] == "tool" else _OURS
        if not usual.issuperset(message):
            keys |= {(message["role"], key): None for key in message if key not in usual and _says(key, message[key])}
    if not (extra := list(keys)):
        return []
    groups = [[key for key in extra if key[1] not in named], *([key] for key in extra if key[1] in named)]
    whole = text(messages)
    unused = [key for group in groups if group and text(_without(messages, set(group))) == whole for key in group]
    return [note for key in unused for note in _leftovers(messages, *key)]


def _says(key: str, value: Any) -> bool:
    return not says_nothing(value) and value is not _DEFAULTS.get(key)


def _without(messages: Messages, keys: Collection[_Key]) -> Messages:
    return [{key: value for key, value in m.items() if (m["role"], key) not in keys} for m in messages]


def _leftovers(messages: Messages, role: str, key: str) -> list[Note]:
    """The key's value in each message of this role. One that numbers all the messages is harmless."""
    numbers = (as_number(message.get(key)) for message in messages)
    is_position = all(a is not None and b is not None and a < b for a, b in itertools.pairwise(numbers))
    values = (message.get(key, _DEFAULTS.get(key)) for message in messages if message["role"] == role)
    harmless = is_position or (key in BOOKKEEPING and key != "status")  # that may also be a verdict
    return [leftover("message", key, value, harmless=harmless) for value in values]


def are_all_read(conversation: Mapping[str, Any], finder: SpanFinder) -> bool:
    """Whether the names of a row's columns and variables alone show that `unused_variables` would find none."""
    has_no_column = "documents" not in conversation and finder.reads.isdisjoint(conversation)
    return has_no_column and finder.reads.issuperset(conversation.get("chat_template_kwargs") or ())


def unused_variables(
    conversation: Mapping[str, Any], messages: Messages, variables: Variables, finder: SpanFinder
) -> Iterator[Note]:
    """Variables that the template never reads, and columns that it would read but is not given."""
    kwargs = conversation.get("chat_template_kwargs") or {}
    for name, value in kwargs.items():
        if name not in finder.reads and not is_empty(value):
            yield _unread_variable(name, value, finder.reads)
    for name in sorted(finder.reads.intersection(conversation) - {"documents"} - kwargs.keys()):
        given = {**variables, name: conversation[name]}
        if not is_empty(given[name]) and finder.text(messages, given) != finder.text(messages, variables):
            warning = (
                f"The template reads a variable {brief(name)}, which a column does not set. To set it, move the "
                "column into the row's `chat_template_kwargs` in a step."
            )
            yield Note(f"unused column {brief(name)}", warning, ignore=name)
    documents = conversation.get("documents")
    if not is_empty(documents) and not _shows_documents(documents, messages, variables, finder):
        warning = "The template does not write the row's documents. Use one that does, or put them into a message."
        yield Note("documents not shown", warning, ignore="documents")


def _unread_variable(name: str, value: Any, reads: Collection[str]) -> Note:
    """A setting for another model's template does no harm. A misspelt one does, and so does text that is lost."""
    kind = f"unused template variable {brief(name)}"
    is_setting = isinstance(value, bool | int | float) or (isinstance(value, str) and value.isidentifier())
    if is_setting and not like(name, reads):
        return Note(kind)
    return Note(kind, f"{never_read(name, reads)} Correct the row's `chat_template_kwargs`.", ignore=name)


def _shows_documents(documents: Any, messages: Messages, variables: Variables, finder: SpanFinder) -> bool:
    """The template may write them, or the messages may hold them already."""
    text = finder.text(messages, variables) or ""
    if "documents" in variables and text != finder.text(messages, {**variables, "documents": None}):
        return True
    listed = documents if is_list(documents) else [documents]
    return all(_longest_text(document).strip() in text for document in listed)


def _longest_text(document: Any) -> str:
    return max(map(str, document.values()), key=len, default="") if isinstance(document, Mapping) else str(document)
