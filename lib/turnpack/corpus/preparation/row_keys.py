"""The numbers by which `split` places a row."""

import collections
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import xxhash

from turnpack.blocks import Messages, TokenRow
from turnpack.corpus.fingerprint import source_key
from turnpack.errors import RowError
from turnpack.formats.token_ids import holds_ids, token_row
from turnpack.limits import json_writer

_sorted_json = json_writer(ensure_ascii=True, sort_keys=True)
_MOST_TURNS = 16  # of a transcript, enough to get past an opening
_SPEAKER = re.compile(r"\n[#* ]*(\w[\w ]{0,20}:|<\|\w+\|>\w*)")


RowKeys: TypeAlias = tuple[int, int, tuple[int, ...] | None]
"""Hashes of what a row says: not of its place, its file's format, the template or the tokenizer.

1. The row's key is of all its messages.
2. The prompt's is of its first user message, or of the ids of its prompt. A row without one is its own prompt.
3. A chat has keys of its turns: the prompt's, and then one of the chat up to each change between the user and the
   others. So an answer with all its calls and their results is one step. If the prompt or text is a transcript, the
   keys of the prompts that it had at earlier turns come first, and a `completion` ends them with the row's.
"""

_role_of = operator.itemgetter("role")


def row_keys(conversations: Sequence[Mapping[str, Any]]) -> list[RowKeys | RowError]:
    """Chats with the same roles in the same order are hashed together, one place in the chat at a time."""
    keys: list[Any] = [None] * len(conversations)
    alike: dict[tuple[str, ...], dict[int, Messages]] = collections.defaultdict(dict)
    for number, conversation in enumerate(conversations):
        if messages := conversation.get("messages"):
            alike[tuple(map(_role_of, messages))][number] = messages
            continue
        try:
            keys[number] = _of_other(conversation)
        except RowError as error:
            keys[number] = error
    for roles, chats in alike.items():
        for number, own in zip(chats, _of_chats(roles, chats.values()), strict=True):
            keys[number] = own
    return keys


def _of_other(conversation: Mapping[str, Any]) -> RowKeys:
    if holds_ids(conversation):
        return _of_ids(token_row(conversation))
    if "messages" in conversation:
        return (empty := _hash("")), empty, (empty,)
    texts = [text for name in ("prompt", "completion", "text") if isinstance(text := conversation.get(name), str)]
    row, prompt = _hash("\0".join(texts)), texts[0] if texts else ""
    key, earlier = _hash(prompt) if isinstance(conversation.get("prompt"), str) else row, _earlier_prompts(prompt)
    return row, key, (*earlier, key, row) if earlier else None


def _of_chats(roles: Sequence[str], chats: Iterable[Messages]) -> Iterator[RowKeys]:
    places = [
        [m["content"] if type(m["content"]) is str and "tool_calls" not in m else _said(m) for m in messages]
        for messages in zip(*chats, strict=True)
    ]
    encoded = [list(map(str.encode, texts)) for texts in places]
    is_user = [role == "user" for role in roles]
    keys = rows = prompts = list(map(xxhash.xxh3_64_intdigest, map(b"\0".join, zip(*encoded, strict=True))))
    questions: Sequence[str] = ()
    if True in is_user:
        questions = places[is_user.index(True)]
        keys = prompts = list(map(xxhash.xxh3_64_intdigest, encoded[is_user.index(True)]))
    steps = [prompts]
    for texts, utf8, speaker, following in zip(places, encoded, is_user, [*is_user[1:], None], strict=True):
        keys = list(map(xxhash.xxh3_64_intdigest, utf8 if speaker else _without_reasoning(texts, utf8), keys))
        if speaker != following:
            steps.append(keys)
    turns = list(zip(*steps, strict=True))
    for number, question in enumerate(questions):
        if "\n" in question:
            turns[number] = (*_earlier_prompts(question), *turns[number])
    return zip(rows, prompts, turns, strict=True)


def _earlier_prompts(prompt: str) -> list[int]:
    r"""The keys of the prompts of earlier turns, if this one has lines such as `Human: ...` and ends like them.

    >>> _earlier_prompts("Ann: 1?\nBot: 2\nAnn: 3?\nBot:") == [_hash("Ann: 1?\nBot:")]
    True
    >>> _earlier_prompts("Ann: 1?\nBot: 2\nAnn: 3?") == [_hash("Ann: 1?")]
    True
    """
    if "\n" not in prompt or not (labels := list(_SPEAKER.finditer(lines := "\n" + prompt))):
        return []
    last, end = labels[-1], len(lines.rstrip())
    pairs = [(label, following) for label, following in itertools.pairwise(labels) if label[1] == last[1]]
    stops = [label.end() if last.end() == end else following.start() for label, following in pairs[:_MOST_TURNS]]
    return [_hash(lines[1:stop].rstrip() + lines[end:]) for stop in stops]


def _of_ids(row: TokenRow) -> RowKeys:
    tokens = row.tokens.astype("<i4")
    prompt = tokens[: row.prompt_length or None]
    return xxhash.xxh3_64_intdigest(tokens.data), xxhash.xxh3_64_intdigest(prompt.data), None


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode("utf-8", "replace"))


def _without_reasoning(answers: list[str], utf8: Iterable[bytes]) -> Iterable[bytes]:
    """Later rows of a chat often repeat an answer without its reasoning."""
    bare = [(answer.rpartition("</think>")[2] if "<" in answer else answer).strip() for answer in answers]
    return utf8 if bare == answers else map(str.encode, bare)


def _said(message: Mapping[str, Any]) -> str:
    content, calls = message["content"], [call["function"] for call in message.get("tool_calls", ())]
    parts = (
        [content]
        if type(content) is str
        else [p["text"] if "text" in p else source_key(p[p["type"]]).hex() for p in content]
    )
    return "".join(parts) + (_sorted_json(calls) if calls else "")
