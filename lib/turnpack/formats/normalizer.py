"""A row of any known shape to a Conversation."""

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from turnpack.coerce import SCALARS, is_blank, is_empty, is_object
from turnpack.errors import EMPTY_ANSWER, DataError, explain
from turnpack.fields import Preference
from turnpack.formats import table
from turnpack.formats.columns import BESIDE, apply_to_chat, apply_to_text, settle_tools
from turnpack.formats.leftovers import Beside, known_harmless
from turnpack.formats.logs import LOG
from turnpack.formats.media import attach_media
from turnpack.formats.messages.normalize import ROLES, check_count, normalize_messages
from turnpack.formats.messages.standard import standard_messages
from turnpack.formats.messages.tool_calls import pair_results, untagged
from turnpack.formats.ordinary import COLUMNS, EXCHANGES, QUESTIONS, TURN_COLUMNS, are_folded, column_name, fold_names
from turnpack.formats.record import AS_PREFERENCES, COLUMN, LISTS, Rank, Row, Settled, candidates, set_aside, settled
from turnpack.formats.token_ids import TOKEN_COLUMNS, holds_ids
from turnpack.limits import MAX_ROW_BYTES, check_depth, checked_text, wrong_type
from turnpack.media.sources import MEDIA_COLUMNS, Access
from turnpack.notes import Note
from turnpack.values import ORIGIN, Conversation, from_fields, origin_in

_NOT_COLUMNS = frozenset({"messages", "tools", "chat_template_kwargs", ORIGIN})
_NOT_OF_TEXT = _NOT_COLUMNS | {"prompt", "completion", "text"}
_NOT_OF_IDS = _NOT_COLUMNS | TOKEN_COLUMNS
_MEDIA = frozenset(MEDIA_COLUMNS)
_BEARING = BESIDE | _MEDIA  # the columns that bear on the messages
_READ = COLUMNS | BESIDE | TOKEN_COLUMNS
_RIVALS = frozenset({*LISTS, "system", "system_prompt", "history", "functions"})
_RIVALS_OF_A_QUESTION = _RIVALS.union(QUESTIONS)


class _Layout(NamedTuple):
    """What a row's names tell: the columns to read, the harmless ones, and whether only tools bear on its turns."""

    columns: Sequence[str]
    harmless: frozenset[str]
    is_bare: bool


class Normalized(NamedTuple):
    """A row as a Conversation, and what reading it has passed over. `Row` describes `passage` and `rivals`."""

    conversation: Conversation
    notes: Sequence[Note] = ()
    preference: Preference | None = None
    passage: str | None = None
    rivals: frozenset[str] = _RIVALS

    def beside(self, conversation: Mapping[str, Any]) -> Beside:
        """What its leftovers are judged by, once steps have made `conversation` of it."""
        return Beside(conversation, self.passage, self.rivals)


_new_normalized = from_fields(Normalized)


@dataclass(frozen=True)
class Normalizer:
    """Does the work of `Normalize`, which describes the options. It leaves the judging of leftovers to its caller."""

    roles: Mapping[str, str] | None = None
    ignore: Collection[str] = ()
    media_folder: str | os.PathLike[str] | None = None
    allow_urls: bool = False
    allow_any_path: bool = False

    @functools.cached_property
    def _roles(self) -> dict[str, str]:
        return ROLES | {name.strip().lower(): role for name, role in (self.roles or {}).items()}

    @functools.cached_property
    def _unread(self) -> frozenset[str]:
        """Tools are read all the same: to ignore them only allows a template not to show them."""
        return frozenset(map(column_name, self.ignore)) - {"tools"}

    def read_one(self, row: Mapping[str, Any], file: str | None = None) -> Normalized:
        if len(branches := self.read(row, file)) > 1:
            text = "The row is a tree whose `replies` branch, so it holds several conversations. Give each by itself."
            raise DataError(text, reason="tree that branches")
        return branches[0]

    def read(self, row: Mapping[str, Any], file: str | None = None, preferences: bool = False) -> Sequence[Normalized]:
        """Each conversation of a row. `file` is the one that holds it, beside which its media are looked for."""
        if type(row) is not dict and not is_object(row):
            raise wrong_type("The row", row, 'an object such as {"messages": [...]}')
        try:
            layout = None if preferences else _layout(tuple(row), self._unread)
            plain = layout and self._by_layout(row, layout, file)
            return (plain,) if plain else self._by_format(row, file, preferences)
        except DataError as error:
            if not preferences and error.reason == "no content" and table.is_pair(self._row(row)):
                error.args = (explain("{} {}", error.args[0], AS_PREFERENCES),)
            raise

    def _by_layout(self, row: Mapping[str, Any], layout: _Layout, file: str | None) -> Normalized | None:
        """The fast path, for a row whose columns hold just a list of messages or just text."""
        columns, harmless, is_bare = layout
        cells: dict[str, Any] = {}
        notes: list[Note] = []
        if len(row) > len(columns):
            cells = settled(row, harmless) if harmless else dict(row)
            for name in columns:
                del cells[name]
            _check_depth(cells)
        if columns[0] in LISTS:
            if type(turns := row[columns[0]]) is not list or not turns:
                return None
            messages, is_settled = standard_messages(turns, self._roles) if is_bare else ([], False)
            if not is_settled:
                return Normalized(self._chat(turns, cells, row, file, notes), notes)
            if "tools" in cells:
                settle_tools(cells, messages[0], notes)
            made: Any = {"messages": messages, **cells}
            return _new_normalized((made, notes, None, None, _RIVALS))
        texts = []
        for name in columns:
            if type(text := row[name]) is not str or text[:1] in ("[", "{") or len(text) > MAX_ROW_BYTES // 8:
                return None
            if text and not text.isspace():
                texts.append(text if text.isascii() else checked_text(text))
            elif name in (columns[0], columns[-1]):
                return None
        if columns[-1] == "text":
            return Normalized(cast(Conversation, {"text": text, **cells}))
        reply, passage = texts.pop(), "" if "context" in columns and row["context"].strip() else "context"
        if columns[-1] == "completion":
            made, passage = {"prompt": texts[0], "completion": reply, **cells}, ""
        else:
            turns = [{"role": "user", "content": "\n".join(texts)}, {"role": "assistant", "content": reply}]
            is_whole = is_bare and "tools" not in cells
            made = {"messages": turns, **cells} if is_whole else self._chat(turns, cells, row, file, notes)
        return _new_normalized((made, notes, None, passage, _RIVALS_OF_A_QUESTION))

    def _row(self, given: Mapping[str, Any]) -> Row:
        row = Row(fold_names(given), COLUMN, [])
        row.roles, row.ignored = self._roles, self.ignore
        return row

    def _by_format(self, given: Mapping[str, Any], file: str | None, preferences: bool) -> Sequence[Normalized]:
        row = self._row(given)
        unread = row.take_those([name for name in row if name in self._unread]) if self._unread else None
        names, entry = tuple(row), table.find_format(row, preferences)
        branches = read if isinstance(read := entry.read(row), tuple) else ((read, None),)
        if "messages" in row and is_empty(row["messages"]):
            del row["messages"]
        cells = set_aside(row, {"messages"}) if "messages" in row else row
        if cells and not (harmless := known_harmless(names, entry.harmless)).isdisjoint(cells):
            cells = settled(cells, harmless)
        if unread:
            cells = cells | set_aside(settled(unread, unread), _READ, Settled)
        _check_depth(cells)
        rivals = _RIVALS if row.passage is None else _RIVALS_OF_A_QUESTION
        rivals = rivals | row.rivals if row.rivals else rivals

        made = []
        for turns, preference in branches:
            notes, own = list(row.notes), dict(cells)
            if isinstance(turns, dict):
                is_pair = bool(preference and preference.size > 1)
                conversation: Any = turns | apply_to_text(own, turns, self.ignore, is_pair)
            else:
                conversation = self._chat(turns, own, given, file, notes)
            if preference and preference.preferred and _ends_empty(conversation):
                raise DataError("The answer to learn from is empty.", reason=EMPTY_ANSWER)
            made.append(Normalized(conversation, notes, preference, row.passage, rivals))
        return made

    def _chat(
        self, turns: list[Any], cells: dict[str, Any], row: Mapping[str, Any], file: str | None, notes: list[Note]
    ) -> Any:
        if cells and not BESIDE.isdisjoint(cells):
            messages, is_settled = apply_to_chat(cells, turns, self._roles, row, notes)
        else:
            messages, is_settled = normalize_messages(turns, self._roles, notes)
        if is_settled and (not cells or _MEDIA.isdisjoint(cells)):
            return {"messages": messages, **cells}

        check_count(len(messages := [result for message in messages for result in untagged(message)]))
        origin = origin_in(row)  # the rows of a chain know their file, and its blocks do not
        folder = self.media_folder or os.path.dirname(file or (origin and origin.file) or "")
        attach_media(messages, cells, Access(folder, self.allow_urls, self.allow_any_path))
        # A column of media follows the results as they were written, so they are put in order only now.
        return {"messages": pair_results(messages, notes), **cells}


@functools.lru_cache(256)
def _layout(names: tuple[Any, ...], unread: frozenset[str]) -> _Layout | None:
    """There is none unless the names alone tell the row's format."""
    entries = [entry for entry in candidates(table.FORMATS, names) if entry is not LOG]
    if not entries or not are_folded(names):
        return None
    first, columns = entries[0], entries[0].needs
    if first in EXCHANGES:
        columns = (*dict.fromkeys([columns[0], *filter(names.__contains__, ("input", "context"))]), columns[1])
        unclear = {*TURN_COLUMNS, "history"}
    elif first.name in ("completion", "text"):
        unclear = {*TURN_COLUMNS, "history", *table.SPEAKERS, *_BEARING} - {"metadata"}
    elif first.rank is Rank.MESSAGES:
        unclear = set(LISTS)
    else:
        return None
    others = set(names).difference(columns)
    has_rival = any(entry.rank >= first.rank and not {*entry.needs} <= {*columns} for entry in entries)
    if has_rival or not unread.isdisjoint(names) or not (unclear | LOG.marks).isdisjoint(others):
        return None
    return _Layout(columns, known_harmless(names, first.harmless) & others, _BEARING & others <= {"tools"})


def _check_depth(cells: Mapping[str, Any]) -> None:
    for name, cell in cells.items():
        if type(cell) not in SCALARS and name != "tools":
            items = cell.values() if type(cell) is dict else cell if type(cell) is list else (cell,)
            if not SCALARS.issuperset(map(type, items)):
                check_depth((cell,))


def _ends_empty(conversation: Mapping[str, Any]) -> bool:
    if "messages" not in conversation:
        return "completion" in conversation and is_blank(conversation["completion"])
    last = conversation["messages"][-1]
    return last.keys() <= {"role", "content", "weight"} and is_empty(last["content"]) and last["content"] != "[]"


@functools.lru_cache(32)
def plain_normalizer(ignore: tuple[str, ...], allow_any_path: bool) -> Normalizer:
    return Normalizer(ignore=ignore, allow_any_path=allow_any_path)


def renormalize(conversation: Mapping[str, Any], ignore: Collection[str] = ()) -> Normalized:
    """Checks a Conversation that a user's step may have changed. Its media's paths were checked before."""
    return plain_normalizer(tuple(ignore), True).read_one(conversation)


def other_columns(conversation: Mapping[str, Any]) -> Mapping[str, Any]:
    if len(conversation) == 1 or _NOT_COLUMNS.issuperset(conversation):
        return {}
    used = _NOT_COLUMNS if "messages" in conversation else _NOT_OF_IDS if holds_ids(conversation) else _NOT_OF_TEXT
    return {name: cell for name, cell in conversation.items() if name not in used}
