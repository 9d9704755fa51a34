"""Conversations to text and turns: which template each gets, with which variables, or how it goes without one."""

import bisect
import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from turnpack.blocks import NO_TURN, Attached, IdRun, Messages, Rendered, TextRun, Turn, Variables
from turnpack.chat.format import ChatFormat, FormatInternals, internals_of
from turnpack.chat.not_shown import are_all_read, unused_message_keys, unused_variables
from turnpack.coerce import as_list, is_empty
from turnpack.errors import NO_TEMPLATE, DataError, RowError, TemplateError, explain
from turnpack.formats.messages.tools import undeclared_calls
from turnpack.formats.record import UNFINISHED
from turnpack.formats.token_ids import holds_ids, token_row
from turnpack.limits import json_value
from turnpack.media.sources import media_parts
from turnpack.template.fast_paths.by_shape import Group
from turnpack.template.finder import RESERVED, SpanFinder
from turnpack.template.rule import has_weighted_parts
from turnpack.template.slow_path import FoundSpans
from turnpack.values import Ints, MediaKind

VARIABLE_COLUMNS = frozenset({"chat_template_kwargs", "documents"})

_CHOOSING = VARIABLE_COLUMNS | {"tools"}
_NOTHING_ATTACHED = Attached()
_FIELDS = len(Turn._fields)
_EMBEDDING_ROWS = 1024  # models pad their embedding to a multiple of this at most, and can sample the ids that it adds


class Renderings:
    """The renderings of a block's conversations, which go by their numbers in it.

    Those that share a shape are rendered at once, into a text each and one array of turns. A `Rendered` is made only
    for a conversation that is asked for by itself, and that is when the others are rendered and faults are raised.

    Attributes:
        groups: The conversations that were rendered at once.
        complete: The numbers of those among them whose `Rendered` would hold no more than their text and turns.
    """

    def __init__(self, chat: ChatFormat, conversations: Sequence[Mapping[str, Any]]) -> None:
        self.chat, self.conversations = chat, conversations
        self.groups: list[Group] = []
        self.complete: set[int] = set()
        self._group_of: dict[int, Group] = {}
        self._excerpts: dict[tuple[int, ...], Renderings] = {}
        for finder, chats in _by_template(chat, conversations).items():
            variable_columns = finder.reads | VARIABLE_COLUMNS
            for group in finder.by_shape(chats):
                self.groups.append(group)
                self._group_of |= dict.fromkeys(group.numbers, group)
                if group.traits.has_weights or group.traits.has_other_keys:
                    continue
                self.complete.update(
                    number
                    for number in group.numbers
                    if variable_columns.isdisjoint(conversations[number]) or are_all_read(conversations[number], finder)
                )
                self.complete.difference_update(group.notes, group.calling_others)

    def __getitem__(self, number: int) -> Rendered:
        chat, conversation = self.chat, self.conversations[number]
        if (group := self._group_of.get(number)) is not None:
            found, internals = group.spans(bisect.bisect_left(group.numbers, number)), internals_of(chat)
            if number in self.complete and not internals.fold_system:
                return Rendered(found.text, found.turns, None, (), _lacks_bos(internals, found.text))
            return _chat(chat, conversation, found)
        if "messages" in conversation:
            return _chat(chat, conversation, None)
        if holds_ids(conversation):
            return _ids(conversation, internals_of(chat).encoder.description.vocabulary_size)
        return _without_template(chat, conversation)

    def excerpt(self, number: int, messages: Sequence[int]) -> Rendered:
        """A conversation with only these of its messages. Its whole group is rendered so, as it will be split alike."""
        numbers = group.numbers if (group := self._group_of.get(number)) else [number]
        if (excerpts := self._excerpts.get(key := (numbers[0], *messages))) is None:
            alike = (self.conversations[other] for other in numbers)
            excerpts = Renderings(self.chat, [with_messages(conversation, messages) for conversation in alike])
            if len(numbers) > 1:
                self._excerpts[key] = excerpts
        return excerpts[bisect.bisect_left(numbers, number)]

    def runs(self, chosen: Sequence[int | Rendered]) -> list[TextRun | IdRun]:
        """These renderings in flat arrays. A number stands for a conversation that is `complete`."""
        if len(self.groups) == 1 and chosen == self.groups[0].numbers:
            _, texts, turns, *_ = self.groups[0]
            return [self._text_run(texts, turns.reshape(-1, _FIELDS), np.array([turns.shape[1]] * len(texts)))]
        tables, places, size = list[Ints](), dict[int, tuple[str, int, int]](), 0
        for numbers, texts, turns, *_ in self.groups:  # each has its text, its first row in the table and its count
            count = turns.shape[1]
            places.update(zip(numbers, zip(texts, itertools.count(size, count), itertools.repeat(count)), strict=True))
            tables.append(turns.reshape(-1, _FIELDS))
            size += count * len(numbers)
        runs: list[TextRun | IdRun] = []
        for are_ids, alike in itertools.groupby(chosen, lambda one: type(one) is Rendered and one.ids is not None):
            run: list[Any] = list(alike)
            if are_ids:
                runs.append(IdRun([own.ids for own in run], [own.attached for own in run]))
            else:
                runs.append(self._gathered(run, places, tables))
        return runs

    def _gathered(
        self, chosen: Sequence[int | Rendered], places: Mapping[int, tuple[str, int, int]], tables: Sequence[Ints]
    ) -> TextRun:
        """The turns of each `Rendered` go after those of the `tables`, and one gather then puts all in order."""
        size, added, weights = sum(map(len, tables)), list[Turn](), list[float]()

        def place(one: Rendered) -> tuple[str, int, int]:
            first, items = len(added), one.attached.media.items if one.attached.media else ()
            added.extend(one.turns)
            weights.extend([one.weights[turn.message] for turn in one.turns] if one.weights else [1] * len(one.turns))
            if one.parts or items:
                added.extend(Turn(part.start, part.stop, NO_TURN) for part in one.parts)
                added.extend(Turn(item.start, item.stop, NO_TURN) for item in items)
                weights.extend([*(part.weight for part in one.parts), *[1] * len(items)])
            return one.text, size + first, len(added) - first

        texts, *columns = zip(*[places[one] if isinstance(one, int) else place(one) for one in chosen], strict=True)
        firsts, counts = np.array(columns, np.int64)
        ends = counts.cumsum()
        order = (firsts + counts - ends).repeat(counts) + np.arange(ends[-1])
        table = np.fromiter(itertools.chain.from_iterable(added), np.int64).reshape(-1, _FIELDS)
        run: Any = self._text_run(list(texts), np.concatenate([*tables, table]).take(order, 0), counts)
        run.weights[order >= size] = weights
        for index, one in enumerate(chosen):
            if type(one) is Rendered:
                run.literals[index], run.add_bos[index] = one.literals, one.add_bos
                run.starts_with_next[index], run.attached[index] = one.starts_with_next, one.attached
        return run

    def _text_run(self, texts: Sequence[str], spans: Ints, counts: Ints) -> TextRun:
        """For conversations that are `complete`."""
        internals, size = internals_of(self.chat), len(texts)
        add_bos = [_lacks_bos(internals, text) for text in texts] if internals.is_processor else [False] * size
        weights = np.ones(len(spans), np.float32)
        return TextRun(texts, spans, counts, weights, [()] * size, add_bos, [False] * size, [_NOTHING_ATTACHED] * size)


def render(chat: ChatFormat, conversation: Mapping[str, Any]) -> Rendered:
    return Renderings(chat, [conversation])[0]


def with_messages(conversation: Mapping[str, Any], numbers: Sequence[int]) -> dict[str, Any]:
    return {**conversation, "messages": list(map(conversation["messages"].__getitem__, numbers))}


def text_of(chat: ChatFormat, conversation: Mapping[str, Any], *, prompt: bool = False) -> str | None:
    """Just the text, or what a server would give the model to go on from; `None` if the template refuses."""
    messages = conversation["messages"]
    finder, variables = template_for(chat, conversation, [part["type"] for _, part in media_parts(messages)])
    return finder.text(_fold_system(messages) if internals_of(chat).fold_system else messages, variables, prompt)


def _by_template(
    chat: ChatFormat, conversations: Sequence[Mapping[str, Any]]
) -> dict[SpanFinder, dict[int, tuple[Messages, Variables]]]:
    """The chats as their templates get them. One for which there is none is left out, and meets that fault again."""
    chats: dict[SpanFinder, dict[int, tuple[Messages, Variables]]] = collections.defaultdict(dict)
    fold_system, usual = internals_of(chat).fold_system, None
    for number, conversation in enumerate(conversations):
        if (messages := conversation.get("messages")) is None:
            continue
        try:
            if _CHOOSING.isdisjoint(conversation):
                finder, variables = usual = usual or template_for(chat, conversation)
            else:
                finder, variables = template_for(chat, conversation)
        except RowError:
            continue
        chats[finder][number] = _fold_system(messages) if fold_system else messages, variables
    return chats


def _chat(chat: ChatFormat, conversation: Mapping[str, Any], by_shape: FoundSpans | None) -> Rendered:
    """`by_shape` is what the fast path has found, if anything."""
    internals = internals_of(chat)
    messages = _fold_system(conversation["messages"]) if internals.fold_system else conversation["messages"]
    weights, media, is_plain = None, [], True
    for message in messages:
        if type(message["content"]) is list or "weight" in message:
            weights, media, is_plain = _weights(messages), [part for _, part in media_parts(messages)], False
            break
        is_plain = is_plain and len(message) == 2
    finder, variables = template_for(chat, conversation, [part["type"] for part in media] if media else ())
    weigh_context = weights is not None and any(m.get("weight", 1) != 1 and m["role"] != "assistant" for m in messages)
    folded = len(conversation["messages"]) - len(messages)
    try:
        found = by_shape if by_shape and not weigh_context else finder.by_marks(messages, variables, weigh_context)
    except RowError as error:
        error.index = None if error.index is None else error.index + folded
        raise
    text, turns, escaped, literals, parts, notes = found
    if folded:
        turns = [turn._replace(message=turn.message + folded) for turn in turns]
        weights = weights and [1.0] * folded + weights
    if not is_plain:
        notes = [*notes, *unused_message_keys(messages, lambda given: finder.text(given, variables), finder.words)]
        notes += undeclared_calls(conversation["messages"], variables.get("tools", ()))
    if not are_all_read(conversation, finder):
        notes = [*notes, *unused_variables(conversation, messages, variables, finder)]
    rendered = Rendered(text, turns, weights, literals, _lacks_bos(internals, text), notes, parts)
    if media and internals.media:
        return internals.media.expand(rendered, escaped, media, internals.added_tokens.pattern)
    return rendered


def _lacks_bos(internals: FormatInternals, text: str) -> bool:
    """Unlike a tokenizer, a processor adds the BOS that its template leaves out."""
    has_bos = internals.is_processor and internals.bos_id is not None
    return has_bos and not text.startswith(internals.special_tokens["bos_token"])


def _weights(messages: Messages) -> list[float] | None:
    weights = [0.0 if _is_muted(message) else message.get("weight", 1.0) for message in messages]
    return weights if any(weight != 1 for weight in weights) else None


def _is_muted(message: Mapping[str, Any]) -> bool:
    """An answer that consists of parts of weight 0 is not trained at all, not even on its stop token."""
    if not has_weighted_parts(message) or "tool_calls" in message or "reasoning_content" in message:
        return False
    return not any(part.get("weight", 1) for part in message["content"] if part.get("text"))


def _fold_system(messages: Messages) -> Messages:
    count = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    if not count:
        return messages
    first: dict[str, Any] = {"role": "user", "content": ""}
    rest = messages[count:]
    if rest and rest[0]["role"] == "user":
        first, rest = rest[0], rest[1:]
    contents = [message["content"] for message in (*messages[:count], first) if message["content"]]
    if all(isinstance(content, str) for content in contents):
        return [first | {"content": "\n\n".join(contents)}, *rest]
    parts = [part for content in contents[:-1] for part in (*_as_parts(content), {"type": "text", "text": "\n\n"})]
    return [first | {"content": parts + _as_parts(contents[-1])}, *rest]


def _as_parts(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _without_template(chat: ChatFormat, conversation: Mapping[str, Any]) -> Rendered:
    """A prompt and its completion, or plain text, after the tokenizer's own BOS and before exactly one EOS."""
    internals = internals_of(chat)
    eos, bos = (
        internals.special_tokens.get("eos_token"),
        internals.special_tokens["bos_token"] if internals.bos_id is not None else "",
    )
    if not eos:
        raise TemplateError("The tokenizer has no EOS to end the row with. Set its eos_token.", reason=NO_TEMPLATE)
    paired = isinstance(conversation.get("prompt"), str) and isinstance(conversation.get("completion"), str)
    prompt, answer = (conversation["prompt"], conversation["completion"]) if paired else ("", conversation["text"])
    while answer.rstrip().endswith(eos):
        answer = answer.rstrip().removesuffix(eos)
    prompt, answer = (prompt.removeprefix(bos), answer) if prompt else ("", answer.removeprefix(bos))
    body = prompt + answer
    finder = internals.protected_tokens
    literals = [found.span() for found in finder.pattern.finditer(body)] if finder.found_in(body) else ()
    eos = "" if paired and conversation.get(UNFINISHED) is True else eos
    turns = [Turn(len(prompt), len(body) + len(eos), 0, True, True)] if body else []
    weights = [weight] if isinstance(weight := conversation.get("weight"), float) else None
    return Rendered(body + eos, turns, weights, literals, bool(bos))


def template_for(
    chat: ChatFormat, conversation: Mapping[str, Any], media: Sequence[MediaKind] = ()
) -> tuple[SpanFinder, Variables]:
    """The template that transformers would choose for this row, and the row's variables.

    Tables hold an empty list of tools for rows that have none. So it reaches only a model's `tool_use` template,
    which transformers chooses for it: some others would announce tools and then list none.
    """
    tools = conversation.get("tools") or internals_of(chat).tools
    if tools is None and "tools" in conversation and "tool_use" in internals_of(chat).templates:
        tools = []
    finder = internals_of(chat).span_finder(tools, media)
    variables = {} if tools is None else {"tools": tools}
    if len(conversation) == 1 or VARIABLE_COLUMNS.isdisjoint(conversation):
        return finder, variables

    kwargs = conversation.get("chat_template_kwargs") or {}
    if taken := RESERVED.intersection(kwargs):
        raise DataError(f"`chat_template_kwargs` cannot set {sorted(taken)}. Remove that.", reason="wrong type")
    variables |= kwargs
    if not is_empty(conversation.get("documents")) and kwargs.get("documents") is None and "documents" in finder.reads:
        variables["documents"] = _documents(conversation["documents"])
    return finder, variables


def _documents(cell: Any) -> list[dict[str, Any]]:
    error = DataError(
        explain(
            '`documents` reaches the template, and is no list of objects such as {{"title": "Tides", "text": '
            '"..."}}. Make it one. If the model should not see it, give {columns:fix}.',
            columns={"original_documents": "documents"},
        ),
        reason="wrong type",
    )
    try:
        documents = as_list(cell, "`documents`")
    except DataError:
        raise error from None
    if not all(isinstance(document, Mapping) for document in documents):
        raise error
    filled = [{key: value for key, value in document.items() if value is not None} for document in documents]
    return json_value(filled, "`documents`")  # Arrow gives each one the keys of all the others, as nulls


def _ids(conversation: Mapping[str, Any], vocabulary_size: int) -> Rendered:
    row = token_row(conversation)
    bound = -(-vocabulary_size // _EMBEDDING_ROWS) * _EMBEDDING_ROWS
    if row.tokens.size and not 0 <= row.tokens.min() <= row.tokens.max() < bound:
        at = np.flatnonzero((row.tokens < 0) | (row.tokens >= bound))[0]
        raise DataError(
            f"Token {at} has the id {row.tokens[at]}, but this tokenizer's vocabulary goes from 0 to "
            f"{vocabulary_size - 1}. Give the ChatFormat of the tokenizer that made the ids.",
            reason="id outside the vocabulary",
        )
    return Rendered("", (), ids=row)
