"""Packs a stream of examples from a sliding window.

Each row begins with the oldest examples that wait, and is completed by the later ones that fill it best. So the window
always moves on, and a state needs only a position in the stream and one bit for each example of the window.
"""

import bisect
import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import grain
import numpy as np
import xxhash

from turnpack.batching.bin_packing import misfit
from turnpack.batching.collate import Geometry, lay_out
from turnpack.batching.dataset import spec_of
from turnpack.batching.prefixes import LEAST_OVERLAP, overlap, shared_slots, slots_together, stem_of
from turnpack.batching.table import checked_element, group_places
from turnpack.errors import DataError
from turnpack.fields import Extra, Fields, fields_of, merged
from turnpack.layout import joined_keys
from turnpack.options import PackOptions
from turnpack.values import Batch, Example, Ints

STATE_VERSION = 1

_NO_TOKENS: Ints = np.zeros(0, np.int32)
_MARK_EVERY = 64  # units between two saved states of the source
_LEFT_TO_CHOOSE = 16  # a row takes units in order while it has room for so many more


class _Mark(NamedTuple):
    """A point from which the stream can be read again: the source's state, and the count and hash of earlier units."""

    source: Any
    units: int
    digest: int


class _Unit(NamedTuple):
    """What must stay in one row: an example, or a preference group.

    Attributes:
        number: Counts the units of the stream.
        slots: What it takes of a row, if it shares nothing with another unit.
        stem: The tokens that it may share with another unit.
        family: The same for all units that can share a prefix, and `None` for one that cannot.
        mark: The latest one before it.
    """

    number: int
    examples: Sequence[Example]
    slots: int
    stem: Ints
    family: bytes | None
    mark: _Mark


class StreamRows(grain.IterDataset):
    """What `pack` gives for a stream."""

    def __init__(self, examples: grain.IterDataset, options: PackOptions) -> None:
        super().__init__(examples)
        self._options = options

    def __iter__(self) -> grain.DatasetIterator:
        return _RowIterator(iter(self.parents[0]), self._options)

    def __str__(self) -> str:
        return f"StreamRows(seq_len={self._options.seq_len})"

    @property
    def _element_spec(self) -> Any:
        """What `grain.experimental.get_element_spec` asks a dataset for. Only the first row can tell the keys."""
        with contextlib.closing(self.__iter__()) as rows:
            if (row := next(rows, None)) is None:
                raise DataError("The stream has no examples, so its rows have no spec.", reason="no examples")
        batch = {name: array[None] for name, array in row.items()}
        return spec_of(batch, (self._options.seq_len,), self._options.media)


class _RowIterator(grain.DatasetIterator):
    def __init__(self, source: grain.DatasetIterator, options: PackOptions) -> None:
        super().__init__(source)
        self._source, self._options = source, options
        self._waiting: list[_Unit] = []
        self._held = 0  # the slots of those
        self._refusal: Exception | None = None

    def __next__(self) -> Batch:
        if self._refusal:
            raise self._refusal
        self._fill_window()
        if not self._waiting:
            raise StopIteration
        options, chosen = self._options, _choose_row(self._waiting, self._options)
        examples = [example for unit in chosen for example in unit.examples]
        geometry = Geometry(options.seq_len, options.pad_id or 0, options.align, options.share_prefixes)
        batch = lay_out(examples, [len(examples)], geometry, self._reader.fields)
        for unit in chosen:
            del self._waiting[bisect.bisect_left(self._waiting, (unit.number,))]
            self._held -= unit.slots
        return only_row(batch)

    def get_state(self) -> dict[str, Any]:
        """Small JSON. Of the units from `first` up to `read`, those whose bit is set in `taken` are in earlier rows."""
        reader, waiting = self._reader, self._waiting
        first, mark = (waiting[0].number, waiting[0].mark) if waiting else (reader.count, reader.mark)
        taken = np.ones(reader.count - first, bool)
        taken[[unit.number - first for unit in waiting]] = False
        fields = reader.fields or Fields()
        return {
            "version": STATE_VERSION,
            **self._settings(),
            "source": copy.deepcopy(mark.source),
            "source_units": mark.units,
            "source_digest": f"{mark.digest:x}",
            "first": first,
            "taken": np.packbits(taken).tobytes().rstrip(b"\0").hex(),
            "read": reader.count,
            "digest": f"{reader.digest:x}",
            "grouped": fields.grouped,
            "extras": {name: [one.dtype, *one.shape] for name, one in fields.extras.items()},
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Reads the window again. Raises `ValueError` if the state was saved for other examples or settings."""
        self._require_same_settings(state)
        self._refusal = ValueError("This iterator could not go to its saved state. Make another, or set another state.")
        mark = _Mark(copy.deepcopy(state["source"]), state["source_units"], int(state["source_digest"], 16))
        extras = {name: Extra(dtype, tuple(shape)) for name, (dtype, *shape) in state["extras"].items()}
        self._source.set_state(copy.deepcopy(mark.source))
        reader = _Reader(self._source, self._options, mark, Fields(state["grouped"], extras) if state["read"] else None)
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(state["taken"]), np.uint8))
        first, again = state["first"], itertools.islice(reader, state["read"] - mark.units)
        taken = set((first + np.flatnonzero(bits)).tolist())
        waiting = [unit for unit in again if unit.number >= first and unit.number not in taken]
        if f"{reader.digest:x}" != state["digest"]:
            raise ValueError(
                "This state belongs to another stream: the examples at its position are not those that it was saved "
                "with. Give the same data, steps and seeds. Read a `datasets` stream with turnpack.source, as its "
                "own state loses the shuffle buffer."
            )
        self._reader, self._waiting, self._refusal = reader, waiting, None
        self._held = sum(unit.slots for unit in waiting)

    @functools.cached_property
    def _reader(self) -> "_Reader":
        """It asks the source for its state, which must wait until Grain has told that which worker it is in."""
        return _Reader(self._source, self._options)

    def _fill_window(self) -> None:
        """Reads `window` units from the oldest that waits, and more if they are too short for two rows."""
        reader, waiting, options = self._reader, self._waiting, self._options
        while self._held < 2 * options.seq_len or reader.count < waiting[0].number + options.window:
            if (unit := next(reader, None)) is None:
                return
            waiting.append(unit)
            self._held += unit.slots

    def _settings(self) -> dict[str, Any]:
        sizes = {name: getattr(self._options, name) for name in ("seq_len", "align", "max_segments", "window")}
        return sizes | {"share_prefixes": bool(self._options.share_prefixes)}

    def _require_same_settings(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not {"version", "taken"} <= state.keys():
            raise ValueError(f"Expected the dict that get_state() gave, but found {state!r:.200}.")
        if state["version"] != STATE_VERSION:
            raise ValueError(f"This state has format version {state['version']!r}. Upgrade turnpack.")
        if changed := [f"{name}={state[name]}" for name, value in self._settings().items() if state[name] != value]:
            raise ValueError(f"This state belongs to another run. To resume it, give {', '.join(changed)}.")


class _Reader(Iterator[_Unit]):
    """The units of a stream, from its start or from a mark.

    Attributes:
        count: The units that it has handed out, with those before the mark.
        digest: A hash of those units.
        mark: The latest one.
        fields: What the examples carry, once there has been one.
    """

    def __init__(
        self,
        source: grain.DatasetIterator,
        options: PackOptions,
        mark: _Mark | None = None,
        fields: Fields | None = None,
    ) -> None:
        self._source, self._options, self.fields = source, options, fields
        self.mark = mark or _Mark(copy.deepcopy(source.get_state()), 0, 0)
        self.count, self.digest = self.mark.units, self.mark.digest
        self._ahead: collections.deque[Example] = collections.deque()

    def __next__(self) -> _Unit:
        """An example that is refused stays where it is, so that the next call does not pass over it."""
        options, examples = self._options, self._next_group()
        self._admit(examples)
        size = slots_together(examples, options.align, options.share_prefixes)
        stem = stem_of(examples) if options.share_prefixes else _NO_TOKENS
        if size > options.seq_len or len(examples) > (options.max_segments or len(examples)):
            raise DataError(
                f"A group of {len(examples)} examples takes {size} slots and stays in one row, but seq_len="
                f"{options.seq_len} and max_segments={options.max_segments}. Raise the one that it exceeds.",
                reason="too long",
                origin=examples[0].origin,
            )
        for example in examples:
            self._ahead.popleft()
            self.digest = xxhash.xxh3_64_intdigest(example.tokens.tobytes() + example.weights.tobytes(), self.digest)
        self.count += 1
        family = stem[:LEAST_OVERLAP].tobytes() if len(stem) >= LEAST_OVERLAP else None
        return _Unit(self.count - 1, examples, size, stem, family, self.mark)

    def _next_group(self) -> list[Example]:
        if not self._ahead and self.count >= self.mark.units + _MARK_EVERY:
            self.mark = _Mark(copy.deepcopy(self._source.get_state()), self.count, self.digest)
        if not self._read_ahead(1):
            raise StopIteration
        if (preference := self._ahead[0].preference) is None:
            return [self._ahead[0]]
        self._read_ahead(preference.size)
        return list(itertools.islice(self._ahead, preference.size))

    def _read_ahead(self, wanted: int) -> bool:
        """Whether the stream has so many examples left."""
        while len(self._ahead) < wanted:
            try:
                element = next(self._source)
            except StopIteration:
                return False
            self._ahead += checked_element(element, self.count)
        return True

    def _admit(self, examples: Sequence[Example]) -> None:
        for example in examples:
            if not 0 < len(example.tokens) <= self._options.seq_len:
                raise misfit(self.count, len(example), self._options.seq_len).at(example.origin)
            if example.media and not self._options.media:
                raise media_refusal()
            own = fields_of(example.extras, example.preference)
            try:
                self.fields = own if self.fields is None else merged(self.fields, own)
            except ValueError as error:
                raise DataError(str(error), reason="other fields", origin=example.origin) from None
        if examples[0].preference:
            group_places(examples)


@dataclass
class _OpenRow:
    """A row that is being filled, and the slots and segments that it has left."""

    free: int
    segments: int
    units: dict[int, _Unit] = dataclasses.field(default_factory=dict)
    stems: dict[bytes, Ints] = dataclasses.field(default_factory=dict)  # one of each family

    def add(self, unit: _Unit, shared: int = 0) -> bool:
        """Takes the unit if it fits."""
        if unit.slots - shared > self.free or len(unit.examples) > self.segments:
            return False
        self.free -= unit.slots - shared
        self.segments -= len(unit.examples)
        self.units[unit.number] = unit
        if unit.family:
            self.stems.setdefault(unit.family, unit.stem)
        return True

    def shared_with(self, unit: _Unit, align: int) -> int:
        """The slots that the unit saves in this row, at the least."""
        if unit.family not in self.stems:
            return 0
        return overlap(unit.stem, self.stems[unit.family]) // align * align

    def others(self, waiting: Sequence[_Unit], first: int, window: int) -> Iterator[_Unit]:
        """The units of the window that begins at `waiting[first]`, but for its own."""
        stop = waiting[first].number + window
        return (
            unit for unit in waiting[first : first + window] if unit.number < stop and unit.number not in self.units
        )


def _choose_row(waiting: Sequence[_Unit], options: PackOptions) -> list[_Unit]:
    """The units of the next row, in the order of the stream."""
    row = _OpenRow(options.seq_len, options.max_segments or options.seq_len)
    for index, unit in enumerate(waiting):
        if unit.number in row.units:
            continue
        window = row.others(waiting, index, options.window) if unit.family else [unit]
        family = [other for other in window if other.family == unit.family]
        is_roomy = sum([other.slots for other in waiting[index : index + _LEFT_TO_CHOOSE]]) <= row.free
        if not ((index == 0 or is_roomy or len(family) > 1) and row.add(unit)):
            _complete(row, row.others(waiting, index, options.window), options)
            break
        if len(family) > 1:
            _add_nearest(row, unit, family, options.align)
    return [row.units[number] for number in sorted(row.units)]


def _add_nearest(row: _OpenRow, first: _Unit, family: Sequence[_Unit], align: int) -> None:
    """Adds those that have the most in common with `first`, for as long as they fit.

    In sorted order they are its neighbours, and each shares with the row what it shares with the one beside it.
    """
    ordered = sorted(family, key=lambda unit: unit.stem.tobytes())
    low = high = [unit.number for unit in ordered].index(first.number)
    while sides := [(end, end + step) for end, step in ((high, 1), (low, -1)) if 0 <= end + step < len(ordered)]:
        overlaps = np.array([overlap(ordered[end].stem, ordered[beside].stem) for end, beside in sides])
        _, nearest = sides[overlaps.argmax()]
        if not row.add(ordered[nearest], int(shared_slots(overlaps, align).max())):
            return
        low, high = min(low, nearest), max(high, nearest)


def _complete(row: _OpenRow, candidates: Iterable[_Unit], options: PackOptions) -> None:
    """Adds the units that fill the row best: a subset sum, which ends at the first perfect fit.

    A set of sums is an integer with a bit for each.
    """
    align, room = options.align, row.free // options.align
    unreached = (2 << room) - 2
    by_segments = {0: 1}  # the sums that were first reached with so many segments, where those are limited
    gains, tried_in_vain = [], set()
    for unit in candidates:
        size, count = shape = (unit.slots - row.shared_with(unit, align)) // align, len(unit.examples)
        if size > room or shape in tried_in_vain:
            continue
        gained, count = 0, count if options.max_segments else 0
        for used, sums in list(by_segments.items()):
            if used + count <= row.segments and (new := (sums << size) & unreached):
                by_segments[used + count] = by_segments.get(used + count, 0) | new
                gained |= new
        if not gained:
            tried_in_vain.add(shape)
        gains.append((gained, unit, size))
        unreached ^= gained
        if gained >> room:
            break
    total = max(by_segments.values()).bit_length() - 1
    for gained, unit, size in reversed(gains):
        if (gained >> total) & 1:
            row.add(unit, unit.slots - size * align)
            total -= size


def only_row(batch: Batch) -> Batch:
    whole = joined_keys(batch)
    return {name: array if name in whole else array[0] for name, array in batch.items()}


def media_refusal() -> ValueError:
    return ValueError(
        "These examples have images, audio or video, whose arrays differ from row to row, so Grain's own batch cannot "
        "stack them. Give pack media=True and batch with batch_fn=turnpack.stack_rows, or use batches()."
    )
