"""OpenAI's Chat Completions API. Its requests are Conversations already, so only its responses need reading."""

from collections.abc import Mapping
from typing import Any

from turnpack.notes import Note
from turnpack.rows.coerce import as_fields, is_list, unquoted, word
from turnpack.rows.messages.providers.common import CUT_SHORT, first_of


def reply(response: dict[Any, Any], notes: list[Note]) -> list[Any] | None:
    choices = unquoted(response.get("choices"))
    if not is_list(choices) or not any(isinstance(choice, Mapping) and "message" in choice for choice in choices):
        return None
    choice = as_fields(first_of(response.pop("choices"), "choices", notes), "A choice")
    if word(choice.get("finish_reason")) == "length":
        notes.append(CUT_SHORT)
    return [choice.get("message")]
