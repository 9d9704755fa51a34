"""The stages before the template: `Normalize`, and the user's own steps. Their block is an iterator of `Item`s."""

import functools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeAlias, cast, get_args

from turnpack.coerce import is_list
from turnpack.errors import DROPPED_BY_USER, EMPTY_ANSWER, DataError, OnError, RowError, explain, require_choice
from turnpack.fields import Preference
from turnpack.formats.columns import extra_names, without_extras
from turnpack.formats.makers import Watched, copied, watched_copy
from turnpack.formats.media import allow_paths, has_allowed_path
from turnpack.formats.messages.tools import own_tools
from turnpack.formats.normalizer import Normalized, Normalizer, other_columns, plain_normalizer, renormalize
from turnpack.formats.preferences import NOTHING_TO_COMPARE
from turnpack.formats.record import settled
from turnpack.formats.survey import may_be_harmful, refuse_leftovers
from turnpack.ledger import Finder, Ledger
from turnpack.notes import Note, ignored_names
from turnpack.pipeline import Stage, Transform, UserFunction, require_input
from turnpack.values import CARRIED, ORIGIN, Conversation, Conversations, Origin, from_fields, stopped_early

Step: TypeAlias = Any
"""A function from a Conversation to one, several or `None`, or a Grain `Filter`, `Map` or `RandomMap`."""

Rows: TypeAlias = Iterable[tuple[int, Any]]
"""Rows as they were written, each after its index in the block."""


class Reading(NamedTuple):
    """How a row was read. Its leftover fields are judged later, by these options and as a fault of this `finder`."""

    finder: Finder
    ignore: tuple[str, ...]
    extras: tuple[str, ...]


class Item(NamedTuple):
    """One conversation of the row with the index `row`. Its extras are among its columns."""

    row: int
    read: Normalized
    reading: Reading


_new_item = from_fields(Item)


class Carried(NamedTuple):
    """What a Conversation must keep of its Item while it is an element of Grain."""

    preference: Preference | None = None
    extras: tuple[str, ...] = ()


class GivesConversations(Stage):
    gives = "Normalize"

    def elements_of(self, block: Iterable[Item], ledger: Ledger) -> dict[int, Any]:
        made: dict[int, Any] = {}
        several: dict[int, list[Any]] = {}
        for item in block:
            row, read, reading = item
            conversation: Any = read.conversation
            try:
                if read.notes or len(conversation) > 1:
                    account(item, (), (), ledger, lasting=False)  # the next to read it finds the lasting notes again
            except RowError as error:
                ledger.fault(error, row, reading.finder)
                continue
            for message in conversation.get("messages", ()):
                if type(message["content"]) is not str:
                    allow_paths([message])
            if "tools" in conversation and "messages" in conversation:  # rows share their lists of tools
                conversation = {**conversation, "tools": own_tools(conversation["tools"])}
            if (origin := ledger.origin(row)) is not None:
                conversation = {**conversation, ORIGIN: origin}
            if read.preference or reading.extras:
                conversation = {**conversation, CARRIED: Carried(read.preference, reading.extras)}
            if made.setdefault(row, conversation) is not conversation or read.preference:
                several.setdefault(row, []).append(conversation)
        for row, own in several.items():
            members = own if own[0] is made[row] else [made[row], *own]
            is_parted = row in ledger.faults and Conversations(members).is_group
            made[row] = None if is_parted else Conversations.as_element(members)
        return made


@dataclass(frozen=True)
class Normalize(GivesConversations, Transform):
    """Turns a row of any known format into a Conversation. A row that it cannot read raises `DataError`.

    A tree that branches and a preference pair give several, as one element.

    >>> Normalize()({"question": "2+2?", "answer": "4", "id": 7})
    {'messages': [{'role': 'user', 'content': '2+2?'}, {'role': 'assistant', 'content': '4'}], 'id': 7}

    Attributes:
        roles: Your own names for the roles, as in `{"narrator": "system"}`.
        ignore: The columns and keys that are left out on purpose.
        preferences, extras: As for `prepare`.
        media_folder: The folder that the paths of media are relative to. The default is the data file's folder,
            or the current folder for rows that come from no file.
        allow_urls: Whether to download media that are given as URLs.
        allow_any_path: Whether to read media that lie outside `media_folder`.
        on_error: With `"skip"`, a row that cannot be read gives `None` and raises nothing.
    """

    takes = "source"

    _: KW_ONLY
    roles: Mapping[str, str] | None = None
    ignore: str | Collection[str] = ()
    preferences: bool = False
    extras: Sequence[str] = ()
    media_folder: str | os.PathLike[str] | None = None
    allow_urls: bool = False
    allow_any_path: bool = False
    on_error: OnError = "raise"

    def __post_init__(self) -> None:
        object.__setattr__(self, "ignore", ignored_names(self.ignore))
        object.__setattr__(self, "extras", extra_names(self.extras))
        require_choice("preferences", self.preferences, (False, True))
        require_choice("on_error", self.on_error, get_args(OnError))
        if not isinstance(self.roles or {}, Mapping) or not all(isinstance(name, str) for name in self.roles or ()):
            raise ValueError(explain("{roles=} must be a dict from your names to roles, such as {{'caller': 'user'}}."))
        for name, role in (self.roles or {}).items():
            if role not in ("system", "user", "assistant", "tool"):
                wrong = explain("{roles} is unknown. ", roles={name: role})
                raise ValueError(wrong + "Use one of 'system', 'user', 'assistant', 'tool'.")

    def run(self, block: Rows, ledger: Ledger) -> Iterator[Item]:
        reading, read_row = self._reading, self._normalizer.read
        for index, row in block:
            extras = None
            try:
                if self.extras and isinstance(row, Mapping):
                    row, extras = without_extras(row, self.extras)
                branches = read_row(row, ledger.file(index), self.preferences)
            except RowError as error:
                refuse(error, index, self, ledger)
                continue
            for read in branches:
                yield _new_item((index, _with_columns(read, extras) if extras else read, reading))

    def block_of(self, elements: Iterable[Any], ledger: Ledger) -> Rows:
        return ((index, row) for index, row in enumerate(elements) if row is not None)

    @functools.cached_property
    def _reading(self) -> Reading:
        return Reading(self, tuple(self.ignore), tuple(self.extras))

    @functools.cached_property
    def _normalizer(self) -> Normalizer:
        return Normalizer(self.roles, self.ignore, self.media_folder, self.allow_urls, self.allow_any_path)


@dataclass(frozen=True)
class Steps(GivesConversations):
    """The user's own functions, each from a Conversation to one, several or none. What they make is read again.

    A step gets a copy, so it may work in place. A column that it looks up or adds is taken by it.

    Attributes:
        finder: The stage whose `on_error` covers a conversation that they have spoilt.
        shows_origin: Whether they see the key `_origin`, as they would in a `map` of their own.
    """

    takes = "Normalize"

    functions: tuple[UserFunction, ...]
    finder: Finder
    shows_origin: bool = False

    @property
    def is_random(self) -> bool:
        return any(function.is_random for function in self.functions)

    def run(self, block: Iterable[Item], ledger: Ledger) -> Iterator[Item]:
        for item in block:
            conversation = item.read.conversation
            if not (results := self._applied(conversation, item.row, ledger)):
                ledger.drop(DataError("A step dropped this row.", reason=DROPPED_BY_USER), item.row)
            try:
                for made in results:
                    yield item if made is conversation else _read_again(item, made)
            except RowError as error:  # a tree's other paths go on
                refuse(error, item.row, self.finder, ledger)

    def _applied(self, conversation: Any, row: int, ledger: Ledger) -> list[Any]:
        """What the steps make of a conversation, which is itself where they leave it as it was."""
        origin = ledger.origin(row) if self.shows_origin else None
        conversations, seen = [conversation], set[Any]()

        def call(function: UserFunction, given: Any) -> Any:
            given = given if origin is None else {**given, ORIGIN: origin}
            made = function(given if len(given) == 1 else Watched(given, seen), ledger.draws, row)
            return _bare(dict(made)) if type(made) in (dict, Watched) else made

        for function in self.functions:
            try:
                if len(conversations) == 1 and conversations[0] is conversation:
                    given, is_unchanged = watched_copy(conversation)
                    made = call(function, given)
                    conversations = conversations if is_unchanged(made) else _several(made)
                else:
                    conversations = [made for given in conversations for made in _several(call(function, given))]
            except StopIteration as error:
                raise stopped_early(f"The step {function.name}", ledger.origin(row)) from error
            except Exception as error:
                error.add_note(f"This came from the step {function.name}, on {ledger.origin(row) or 'this row'}.")
                raise
        taken = seen.union(*(made.keys() - conversation.keys() for made in conversations)) - {"messages", ORIGIN}
        return [made if taken.isdisjoint(made) else settled(made, taken) for made in conversations]


def items_of(elements: Iterable[Any], finder: Finder, ignore: tuple[str, ...], ledger: Ledger) -> Iterator[Item]:
    """Elements of Grain, read anew. A row that no `Normalize` has read is read as by one without options."""
    for index, element in enumerate(elements):
        for member in () if element is None else element if isinstance(element, Conversations) else (element,):
            row = require_input(finder, member, Mapping)
            carried = row[CARRIED] if isinstance(row.get(CARRIED), Carried) else Carried()
            try:
                rest, extras = without_extras(_bare(row), carried.extras)
                branches = plain_normalizer(ignore, _was_normalized(row)).read(rest, ledger.file(index))
            except RowError as error:
                refuse(error, index, finder, ledger)
                continue
            for read in branches:
                read = read._replace(preference=carried.preference) if carried.preference else read
                yield Item(index, _with_columns(read, extras), Reading(finder, ignore, carried.extras))


def account(
    item: Item, found: Sequence[Note], ignore: Collection[str], ledger: Ledger, lasting: bool = True
) -> Mapping[str, Any]:
    """Enters an item's notes and those `found` since, and judges what nothing has taken. Gives its other columns.

    Raises:
        DataError: If the row alone shows one of its leftover fields to be harmful.
    """
    row, read, reading = item
    conversation, notes = read.conversation, [*read.notes, *found] if found else read.notes
    left = columns = other_columns(conversation)
    if columns and (reading.extras or "documents" in columns or "weight" in columns):
        # A chat's template judges its `documents`, and a text keeps its weight in a column.
        own = "documents" if "messages" in conversation else "weight" if type(columns.get("weight")) is float else None
        left = {name: cell for name, cell in columns.items() if name != own and name not in reading.extras}
    if ledger.sees_source:
        ledger.survey(row, left, notes, read)
    elif (notes or left) and may_be_harmful(left, notes, beside := read.beside(conversation)):
        refuse_leftovers(ledger.origin(row), left, notes, beside, tuple(dict.fromkeys((*reading.ignore, *ignore))))
    for note in notes:
        if lasting or not note.lasting:
            ledger.note(note, row)
    return columns


def refuse(error: RowError, row: int, finder: Finder, ledger: Ledger) -> None:
    """An empty answer and a pair without a difference are sound rows that teach nothing. Any other is a bad one."""
    (ledger.loss if error.reason in (EMPTY_ANSWER, NOTHING_TO_COMPARE) else ledger.fault)(error, row, finder)


def _was_normalized(row: Mapping[str, Any]) -> bool:
    """Whether the row holds something that only `Normalize` gives, so that its paths are allowed or a step's own."""
    return isinstance(row.get(ORIGIN), Origin) or (is_list(row.get("messages")) and has_allowed_path(row["messages"]))


def _read_again(item: Item, made: Mapping[str, Any]) -> Item:
    """The lasting notes are found anew, as the steps may have mended their causes."""
    rest, extras = without_extras(_bare(made), item.reading.extras)
    again = _with_columns(renormalize(rest, item.reading.ignore), extras)
    notes = [*(note for note in item.read.notes if not note.lasting), *again.notes]
    return item._replace(read=item.read._replace(conversation=again.conversation, notes=notes))


def _with_columns(read: Normalized, columns: Mapping[str, Any]) -> Normalized:
    return read._replace(conversation=cast(Conversation, {**read.conversation, **columns})) if columns else read


def _bare(row: Mapping[str, Any]) -> Mapping[str, Any]:
    if ORIGIN not in row and CARRIED not in row:
        return row
    return {name: cell for name, cell in row.items() if name not in (ORIGIN, CARRIED)}


def _several(made: Any) -> list[Any]:
    """Copies of what a step gave. Each is copied as it comes, as the next may be the same dict filled again."""
    are_several = isinstance(made, Iterable) and not isinstance(made, Mapping | str)
    conversations = [copied(one) for one in (made if are_several else [made]) if one is not None]
    for one in conversations:
        if not isinstance(one, Mapping):
            raise TypeError(f"A step gave a {type(one).__name__}. It must give a dict, several of them, or None.")
    return conversations
