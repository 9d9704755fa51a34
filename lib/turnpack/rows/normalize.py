"""A row of any known shape to a Conversation."""

import functools
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast, get_args

from turnpack.errors import DataError, OnError, require_choice
from turnpack.rows.images import Access, attach_images
from turnpack.rows.limits import checked_text, json_value, parse_json, wrong_type
from turnpack.rows.messages import ROLES, normalize_messages, normalize_tools
from turnpack.rows.shapes import fold_names, is_blank, take_turns
from turnpack.values import ORIGIN, Conversation, Origin

_BESIDE_MESSAGES = frozenset({"system", "system_prompt", "tools", "functions", "chat_template_kwargs"})
_UNSUPPORTED = frozenset({"video", "videos", "audio", "audios"})


class PlacedRow(dict[str, Any]):
    """A row as it was written, that also knows where it stands."""

    def __init__(self, cells: Mapping[str, Any], origin: Origin) -> None:
        super().__init__(cells)
        self.origin = origin


@dataclass(frozen=True)
class Normalize:
    """A row of any known shape to a Conversation. Raises `DataError` for a row that it cannot read.

    Attributes:
        roles: Further names of roles, as in `{"narrator": "system"}`.
        media_folder: Where images' paths start; by default the data file's folder, else the current one.
        allow_urls: Fetch images that are given as URLs.
        allow_any_path: Read images outside `media_folder`.
        on_error: `"skip"` gives `None` for such a row.

    >>> Normalize()({"question": "2+2?", "answer": "4", "id": 7})
    {'messages': [{'role': 'user', 'content': '2+2?'}, {'role': 'assistant', 'content': '4'}], 'id': 7}
    """

    _: KW_ONLY
    roles: Mapping[str, str] | None = None
    media_folder: str | os.PathLike[str] | None = None
    allow_urls: bool = False
    allow_any_path: bool = False
    on_error: OnError = "raise"

    def __post_init__(self) -> None:
        require_choice("on_error", self.on_error, get_args(OnError))
        for name, role in (self.roles or {}).items():
            require_choice(f"roles[{name!r}]", role, ("system", "user", "assistant", "tool"))

    def __call__(self, row: Mapping[str, Any]) -> Conversation | None:
        origin = row.origin if isinstance(row, PlacedRow) else origin_in(row)
        try:
            conversation = self._apply(row, origin.file if origin else None)
        except DataError as error:
            return error.at(origin).handle(self.on_error)
        return conversation if origin is None else cast(Conversation, {**conversation, ORIGIN: origin})

    @functools.cached_property
    def _roles(self) -> dict[str, str]:
        return ROLES | {name.strip().lower(): role for name, role in (self.roles or {}).items()}

    def _apply(self, row: Mapping[str, Any], file: str | None) -> Conversation:
        if type(row) is not dict and not isinstance(row, Mapping):
            raise wrong_type("The row", row, 'an object such as {"messages": [...]}')
        cells = fold_names(row)
        turns = take_turns(cells)
        if cells and not _UNSUPPORTED.isdisjoint(cells):
            _refuse_other_media(cells)
        has_images = "image" in cells or "images" in cells
        if isinstance(turns, dict):
            if has_images and not all(_is_empty(cells.get(name)) for name in ("image", "images")):
                text = "The row has images but no messages to place them in. Use `messages`, or a maker."
                raise DataError(text, reason="image count")
            return cast(Conversation, turns | cells)

        messages, has_parts = normalize_messages(turns, self._roles)
        if has_parts or has_images:
            folder = self.media_folder or os.path.dirname(file or "")
            attach_images(messages, cells, Access(folder, self.allow_urls, self.allow_any_path))
        if not _BESIDE_MESSAGES.isdisjoint(cells):
            messages = _take_system(cells, messages) + messages
            cells = _take_settings(cells) | cells
        return cast(Conversation, {"messages": messages} | cells | {"messages": messages})


_TRUSTING = Normalize(allow_any_path=True)


def renormalize(conversation: Mapping[str, Any]) -> Conversation:
    """Checks a Conversation that a user's step may have changed. Its images' paths were checked before."""
    return _TRUSTING._apply(conversation, None)


def origin_in(conversation: object) -> Origin | None:
    origin = conversation.get(ORIGIN) if isinstance(conversation, Mapping) else None
    return origin if isinstance(origin, Origin) else None


def _is_empty(cell: object) -> bool:
    return is_blank(cell) or (isinstance(cell, list | tuple) and not cell)


def _refuse_other_media(cells: Mapping[str, Any]) -> None:
    for name in sorted(_UNSUPPORTED.intersection(cells)):
        if not _is_empty(cells[name]):
            text = f"The row has `{name}`. Only text and images can be trained on; remove the column or the row."
            raise DataError(text, reason="unsupported part")


def _take_system(cells: dict[str, Any], messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A system prompt that stands in a column, unless the messages begin with their own."""
    for name in ("system", "system_prompt"):
        if messages[0]["role"] != "system" and not is_blank(prompt := cells.get(name)):
            if not isinstance(prompt, str):
                raise wrong_type(f"`{name}`", prompt, "a string")
            return [{"role": "system", "content": checked_text(str.__str__(cells.pop(name)))}]
    return []


def _take_settings(cells: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in ("functions", "tools"):
        if not is_blank(given := cells.pop(name, None)) and (tools := normalize_tools(given, f"`{name}`")):
            settings["tools"] = tools
    what = "`chat_template_kwargs`"
    if not is_blank(given := cells.pop("chat_template_kwargs", None)):
        kwargs = json_value(parse_json(given, what) if isinstance(given, str) else given, what)
        if not isinstance(kwargs, dict) or not all(isinstance(key, str) for key in kwargs):
            raise wrong_type(what, kwargs, "an object")
        settings["chat_template_kwargs"] = kwargs
    return settings
