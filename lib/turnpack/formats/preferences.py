"""The formats of preference data: pairs, ranked and labelled answers, and HH-RLHF's transcripts."""

import functools
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from turnpack.coerce import as_list, as_number, as_text, is_blank, is_empty, is_list, is_object, word
from turnpack.errors import DataError, explain
from turnpack.fields import Preference
from turnpack.formats.messages.normalize import check_count, exchange_in, normalize_messages
from turnpack.formats.messages.weights import Context, Scaled
from turnpack.formats.ordinary import (
    CHOSEN,
    LABELS,
    ORDINARY,
    QUESTIONS,
    REJECTED,
    empty,
    take_question,
    take_request,
    take_said,
)
from turnpack.formats.record import LISTS, Branch, Format, Rank, Row, Turns, format_of
from turnpack.limits import brief, listed
from turnpack.notes import Note

NOTHING_TO_COMPARE = "no difference in a pair"  # such a pair is dropped and counted, as is a row with nothing to train
_PLAIN_PROMPTS = ("prompt", "problem")  # with which two strings use no template
_MOST_PAIRS = 1000
_EMPTY_ANSWER = Note("empty answer in a pair", "Only its stop token is trained. If the answer is missing, add it.")
_Answer = str | list[Any]

_START = re.compile(r"\s*(Human|Assistant):")
_SPEAKER = re.compile(r"\n\n(Human|Assistant):")
_ANSWER = "\n\nAssistant:"
_ROLES = {"Human": "user", "Assistant": "assistant"}
_SPEAKER_IN_ANSWER = Note(
    "speaker's marker within an answer",
    explain(
        "All that follows the transcripts' last common `Assistant:` is one answer, so a further `Human:` or "
        "`Assistant:` there is trained as text. Drop such rows with a {maker=} if you do not want that."
    ),
)


def _sides(pairs: Iterable[Sequence[Turns]]) -> tuple[Branch, ...]:
    if len(pairs := list(itertools.islice(pairs, _MOST_PAIRS + 1))) > _MOST_PAIRS:
        raise DataError(f"The row's answers make more than {_MOST_PAIRS:,} pairs. Split it.", reason="too large")
    if len(pairs) != 1 and not (pairs := [pair for pair in pairs if repr(pair[0]) != repr(pair[1])]):
        raise _nothing_to_compare("No answer of the row is better than another.")
    return tuple(Branch(turns, Preference(place == 0, place, 2)) for pair in pairs for place, turns in enumerate(pair))


def _column(row: Row, names: Sequence[str]) -> str | None:
    return next((name for name in names if name in row and not is_empty(row[name])), None)


def _answer_column(row: Row, names: Sequence[str], others: Sequence[str]) -> str | None:
    """An empty text is an answer too, if the other side has one."""
    empty = (name for name in names if isinstance(row.get(name), str) and _column(row, others))
    return _column(row, names) or next(empty, None)


def _take_pair(row: Row) -> tuple[Branch, ...]:
    for name in "images", "videos", "audios", "tools":  # ms-swift's
        if not is_empty(own := row.pop(f"rejected_{name}", None)) and repr(own) != repr(row.get(name)):
            raise _no_prompt(f"`rejected_{name}` gives the rejected answer another prompt. Leave such rows out.")
    row.rivals |= {"better_response_id", "overall_response"}  # beside them, neither column is always the better one
    chosen_name, rejected_name = _answer_column(row, CHOSEN, REJECTED), word(_answer_column(row, REJECTED, CHOSEN))
    rejected = _take_answers(row, rejected_name)
    if chosen_name is None:
        own = _take_own_answer(row, rejected_name)
        return _sides((own, _instead_of(own, answer, row)) for answer in rejected)
    return _after_prompt(row, itertools.product(_take_answers(row, chosen_name), rejected), may_be_plain=True)


def _take_answers(row: Row, name: str) -> list[_Answer]:
    """What one side holds: a text, a message, the messages of one conversation, or a list of alternatives."""
    cell, what = take_said(row, name, may_be_one=True), f"`{name}`"
    if is_object(cell):
        cell = cell.get("messages", cell if all(map(is_list, cell.values())) else [cell])
    elif not is_list(cell):
        row.notes += [_EMPTY_ANSWER] * is_blank(cell)
        return [as_text(cell, what)]
    check_count(len(items := as_list(cell, what)))
    if all(isinstance(item, str) and item[:1] != "{" for item in items):
        return items
    if all(is_list(item) and len(item) for item in items):
        return [as_list(item, what) for item in items]
    are_alternatives = len(items) > 1 and all(_kind(item, row) == "answer" for item in items)
    return [[item] for item in items] if are_alternatives else [items]


def _after_prompt(row: Row, given: Iterable[Sequence[Any]], *, may_be_plain: bool = False) -> tuple[Branch, ...]:
    """Pairs of answers, each after the row's prompt, unless it begins with a prompt of its own."""
    pairs = list(itertools.islice(given, _MOST_PAIRS + 1))
    answers = [answer for pair in pairs for answer in pair]
    before = take_request(row, "input") or take_request(row, "prompt")
    source = _column(row, (*LISTS, *QUESTIONS, "problem", "context"))
    source = "instruction" if source == "input" and "instruction" in row else source
    is_text = source is not None and source not in LISTS and not is_list(row.peek(source))
    is_plain = may_be_plain and not before and (source is None or (is_text and source in _PLAIN_PROMPTS))
    if is_plain and all(isinstance(answer, str) for answer in answers):
        prompt = "" if source is None else row.take(source, as_text)
        return _sides(_plain_pair(row, prompt, *pair) for pair in pairs)

    sides = [_as_turns(answer) for answer in answers]
    if any(_has_prompt(side, row) for side in sides) and (is_text or source in LISTS):
        if source in LISTS and any(repr(row.peek(source)) == repr(side) for side in sides):
            del row[source]
        row.rivals |= {*LISTS, *QUESTIONS}
    elif before is None and source in LISTS:
        before = _without_answer(row.take(source, as_list), source, sides, row)
    elif before is None and source is not None:
        history, asked = take_question(row, source)
        before = history + (asked if is_list(asked) else [{"role": "user", "content": asked}])
    if before:
        sides = [side if _repeats(before, side, row) else before + side for side in sides]
    return _sides(zip(sides[::2], sides[1::2], strict=True))


def _plain_pair(row: Row, prompt: str, chosen: str, rejected: str) -> Sequence[Turns]:
    """As in TRL, strings use no template, and without a prompt they begin with it. Transcripts are chats."""
    if not prompt and _START.match(chosen) and _START.match(rejected):
        return _read_transcripts(chosen, rejected, row.notes)
    row.passage = "" if prompt else "question"
    if not prompt:
        blank = next((name for name in (*QUESTIONS, "problem") if isinstance(row.get(name), str)), None)
        if blank and (blank != "prompt" or "completion" not in row):  # together they are another format's, unfilled
            raise empty(blank)
        if not (prompt := os.path.commonprefix([chosen, rejected]).removesuffix(" ")):
            text = f"The two answers have no common prompt, and no known column holds one. Others are: {listed(row)}"
            raise _no_prompt(explain("{}. Name yours with {columns}.", text, columns={"question": ...}))
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    row.rivals |= {"input", "context"}
    return [{"prompt": prompt, "completion": answer} for answer in (chosen, rejected)]


def _take_own_answer(row: Row, beside: str) -> Turns:
    """The row as a conversation of an ordinary format."""
    if (entry := format_of(row, ORDINARY)) is None or isinstance(turns := entry.read(row), tuple):
        text = f"The row has `{beside}`, but no `chosen` and no answer of its own. Its columns are: {listed(row)}."
        raise DataError(explain("{} Fill it, or name yours with {columns=}.", text), reason="no preference")
    return turns if isinstance(turns, dict) else _one_message_each(turns)


def _instead_of(chosen: Turns, rejected: _Answer, row: Row) -> Turns:
    """ms-swift's rejected answer replaces the row's last one. With calls, it replaces all since the last question."""
    if isinstance(chosen, dict):
        if "completion" not in chosen:
            raise _no_prompt(explain("The row has a rejected answer, but no prompt. Name yours with {columns=}."))
        return chosen | {"completion": as_text(rejected, "The rejected answer")}
    if _has_prompt(side := _as_turns(rejected), row):
        return side
    has_calls = any(_kind(turn, row) == "call" for turn in side)
    return _before(chosen, ("answer", "call", "tool") if has_calls else ("answer", "call"), row) + side


def _take_labelled(name: str, row: Row) -> tuple[Branch, ...]:
    """The label is about the completion, or about the last answer of a list of messages. The rest is its prompt."""
    if (number := as_number(label := row.pop(name))) not in (0, 1):
        text = f"`{name}` is {brief(label)}. Make it true for an answer to learn from, and false for one to avoid."
        raise DataError(text, reason="bad label")
    is_message_list = _column(row, LISTS) is not None
    if isinstance(turns := _take_own_answer(row, name), list):
        count = max((index + 1 for index, turn in enumerate(turns) if isinstance(turn, Context)), default=0)
        count = count or len(_before(turns, ("answer", "call", *["tool"] * (not is_message_list)), row))
        turns = [*(Scaled(turn, 0.0) for turn in turns[:count]), *turns[count:]]
    return (Branch(turns, Preference(bool(number))),)


def _take_ids(row: Row) -> tuple[Branch, ...]:
    prompt = row.pop("prompt_ids")
    sides = [Row({"prompt_ids": prompt, "completion_ids": row.pop(name)}, row.holder, row.notes) for name in _OF_IDS]
    return _sides([[_take_own_answer(side, "prompt_ids") for side in sides]])


def _take_ranked(row: Row) -> tuple[Branch, ...]:
    """NeMo RL's completions, of which one of a lower `rank` is better."""
    ranked = []
    for item in row.take_objects("completions", "completion"):
        if (rank := as_number(item.take("rank"))) is None or is_empty(item.get("completion")):
            raise DataError("Give each of `completions` a number as `rank`, and a `completion`.", reason="bad label")
        answer = item.pop("completion")
        ranked.append((rank, answer if isinstance(answer, str) else as_list(answer, "`completion`")))
        item.close()
    ranked.sort(key=lambda item: item[0])
    return _after_prompt(row, ((a[1], b[1]) for a, b in itertools.combinations(ranked, 2) if a[0] < b[0]))


def _has_candidates(row: Row) -> bool:
    turns = row.peek("messages")
    return is_list(turns) and len(turns) > 0 and is_object(turns[-1]) and is_list(turns[-1].get("candidates"))


def _take_candidates(row: Row) -> tuple[Branch, ...]:
    """Amazon Nova's last message holds its `candidates`, each with a `preferenceLabel`."""
    *before, last = row.take("messages", as_list)
    sides: dict[str, list[Turns]] = {"preferred": [], "non-preferred": []}
    for answer in (last := row.inner(last, "message")).take_objects("candidates", "candidate"):
        if word(label := answer.take("preferenceLabel")) not in sides:
            text = f"A `preferenceLabel` is {brief(label)}. Make it 'preferred' or 'non-preferred'."
            raise DataError(text, reason="bad label")
        sides[label].append([*before, {**last, **answer}])
    return _sides(itertools.product(*sides.values()))


def _judged(name: str, first: str, second: str, verdict: str, better: Mapping[Any, int | None]) -> Format:
    """Two answers, and a column that says which is better: 0 for the first, 1 for the second, `None` for neither."""

    def read(row: Row) -> tuple[Branch, ...]:
        said = word(given).strip() if (number := as_number(given := row.pop(verdict))) is None else number
        if said not in better:
            raise DataError(f"`{verdict}` is {brief(said)}. Make it one of {listed(better)}.", reason="bad label")
        if (index := better[said]) is None:
            raise _nothing_to_compare(f"`{verdict}` is {brief(said)}, so neither answer is better.")
        answers = [_take_answers(row, column) for column in (first, second)]
        return _after_prompt(row, itertools.product(answers[index], answers[1 - index]))

    about_answers = frozenset({"*response*", "*_[012ab]", "*rationale*", "*critique*", "individual_preference"})
    return Format(name, (first, second, verdict), read, harmless=about_answers)


def _as_turns(answer: _Answer) -> list[Any]:
    return [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer


def _without_answer(turns: list[Any], name: str, sides: Sequence[list[Any]], row: Row) -> list[Any]:
    """A list of messages beside a pair is its prompt. Some data sets add one of the two answers to it."""
    turns = _one_message_each(turns)
    before = _before(turns, ("answer", "call"), row)
    if (own := turns[len(before) :]) and not any(_said(own, row) == _said(side, row) for side in sides):
        text = f"`{name}` ends with an answer that is neither the chosen nor the rejected one. Remove it."
        raise DataError(text, reason="unknown shape")
    return before


def _repeats(prompt: list[Any], side: list[Any], row: Row) -> bool:
    """Whether a side begins with the prompt, at times after a system message."""
    if not _has_prompt(side, row):
        return False
    asked, said = _said(prompt, row), _said(side, row)
    return any(said[start : start + len(asked)] == asked for start in (0, 1))


def _has_prompt(side: list[Any], row: Row) -> bool:
    return _kind(_one_message_each(side[:1])[0], row) in ("system", "user")


def _before(turns: list[Any], kinds: Sequence[str], row: Row) -> list[Any]:
    """The messages without the last ones of these kinds."""
    return list(itertools.dropwhile(lambda turn: _kind(turn, row) in kinds, reversed(turns)))[::-1]


def _one_message_each(turns: list[Any]) -> list[Any]:
    check_count(len(turns))
    return [said for turn in turns for said in exchange_in(turn) or [turn]]


def _said(turns: list[Any], row: Row) -> list[tuple[Any, ...]]:
    return [(message["role"], message["content"]) for message in normalize_messages(turns, row.roles, [])[0]]


def _kind(turn: Any, row: Row) -> str:
    """The role, but `answer` or `call` for the assistant. Empty for a fault, which is refused later with its number."""
    try:
        message = normalize_messages([turn], row.roles, [])[0][-1]
    except DataError:
        return ""
    return "call" if "tool_calls" in message else "answer" if message["role"] == "assistant" else str(message["role"])


_OF_IDS = ("chosen_ids", "rejected_ids")
_ARENA = {"model_a": 0, "model_b": 1, "tie": None, "tie (bothbad)": None, "both_bad": None}
_MARGINS = {margin: int(margin > 0) if margin else None for margin in range(-3, 4)}
PREFERENCES = (
    Format("pair", (), _take_pair, when=lambda row: bool(_answer_column(row, REJECTED, CHOSEN)), rank=Rank.MESSAGES),
    Format("Nova", ("messages",), _take_candidates, when=_has_candidates),
    Format("NeMo RL", ("context", "completions"), _take_ranked),
    _judged("PKU-SafeRLHF", "response_0", "response_1", "better_response_id", {0: 0, 1: 1}),
    _judged("align-anything", "response_1", "response_2", "overall_response", {0: None, 1: 0, 2: 1}),
    _judged("HelpSteer3", "response1", "response2", "overall_preference", _MARGINS),
    _judged("Arena", "response_a", "response_b", "winner", _ARENA),
    Format("pair of ids", ("prompt_ids", *_OF_IDS), _take_ids),
    *(Format("KTO", (name,), functools.partial(_take_labelled, name), rank=Rank.TEXT) for name in LABELS),
)


def _read_transcripts(chosen: str, rejected: str, notes: list[Note]) -> tuple[list[Any], list[Any]]:
    """The messages of each. The two answers may begin alike, so the prompt ends at the last marker that both have."""
    chosen, rejected = ("\n\n" + text.lstrip().replace("\r\n", "\n") for text in (chosen, rejected))
    end = os.path.commonprefix([chosen, rejected]).rfind(_ANSWER)
    if end <= 0:
        text = "The two transcripts differ before their first `Assistant:`, so they have no common prompt."
        raise _no_prompt(text + " Give both the same question, or leave the row out.")
    prompt = _messages(chosen[:end])
    answers = [text[end + len(_ANSWER) :] for text in (chosen, rejected)]
    if prompt[-1]["role"] == "assistant":  # the marker that both have stands within the answer
        begun = prompt.pop()["content"]
        answers = [begun + _ANSWER + answer for answer in answers]
    if any(map(_SPEAKER.search, answers)):
        notes.append(_SPEAKER_IN_ANSWER)
    first, second = ([*prompt, {"role": "assistant", "content": answer.strip()}] for answer in answers)
    return first, second


def _messages(transcript: str) -> list[dict[str, str]]:
    """Speakers take turns. A marker that names the same speaker again is part of what that speaker wrote."""
    markers = [next(run) for _, run in itertools.groupby(_SPEAKER.finditer(transcript), lambda marker: marker[1])]
    check_count(len(markers))
    stops = [*(marker.start() for marker in markers[1:]), len(transcript)]
    said = zip(markers, stops, strict=True)
    return [{"role": _ROLES[marker[1]], "content": transcript[marker.end() : stop].strip()} for marker, stop in said]


def without_prompt_loss(chosen: Mapping[str, Any], rejected: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The two Conversations, in which the answers that both begin with are their prompt, and have the weight 0.

    Raises:
        DataError: If they do not go on from the same prompt with different answers.
    """
    are_chats = "messages" in chosen and "messages" in rejected
    first, second = (_compared(side, are_chats) for side in (chosen, rejected))
    if first == second:
        raise _nothing_to_compare("The chosen and the rejected answer are the same.")
    if (common := next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)) is None:
        raise _nothing_to_compare("One side of the pair is the start of the other, so it has no answer of its own.")
    if not common or not {first[common][0], second[common][0]} <= {"assistant", "tool"}:  # a call may have two results
        text = "The chosen and the rejected side do not answer one prompt. Give both the same messages up to their "
        advice = explain("answers, or name the column that holds the prompt with {columns}.", columns={"prompt": ...})
        raise _no_prompt(text + advice, common if are_chats else None)
    return [_muted(side, common) if are_chats else side for side in (chosen, rejected)]


def _compared(side: Mapping[str, Any], is_chat: bool) -> list[list[Any]]:
    """The role of each turn, and all that it says."""
    if is_chat:
        return [[*map(turn.get, ("role", "content", "reasoning_content", "tool_calls"))] for turn in side["messages"]]
    turns = ("user", "prompt"), ("assistant", "completion")
    return [[role, side.get(name), np.asarray(side.get(f"{name}_ids", ())).tolist()] for role, name in turns]


def _muted(conversation: Mapping[str, Any], count: int) -> Mapping[str, Any]:
    messages = conversation["messages"]
    prompt = [message | {"weight": 0.0} if message["role"] == "assistant" else message for message in messages[:count]]
    return {**conversation, "messages": prompt + messages[count:]}


def _no_prompt(text: str, index: int | None = None) -> DataError:
    return DataError(text, reason="no common prompt", index=index)


def _nothing_to_compare(text: str) -> DataError:
    return DataError(text, reason=NOTHING_TO_COMPARE)
