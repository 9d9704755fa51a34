"""Examples in flat arrays: the same in memory and mapped from a file."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from turnpack.batching.table import media_key, merged_fields
from turnpack.corpus.fingerprint import checksum
from turnpack.fields import Extras, Fields, Preference, fields_of
from turnpack.values import Example, ExampleArrays, Ints, Media, MediaArrays, MediaItem, Origin

LoadMedia: TypeAlias = Callable[[Example], MediaArrays]
IndexColumn: TypeAlias = Literal[
    "lengths",
    "trained",
    "weight_sums",
    "row_keys",
    "prompt_keys",
    "first_keys",
    "head_keys",
    "checksums",
    "media_keys",
    "group_places",
]
"""The attributes of a Shard that have one number an example. They can be read without the tokens."""

HEAD = 4
"""The number of first tokens that `Shard.head_keys` hashes."""


class Metadata(NamedTuple):
    """What is known of some examples beyond their arrays, as columns with one entry for each.

    Attributes:
        columns: The other columns of its row.
        cut: The reason under which its row counts as cut, if any.
        turn_keys: For a chat, hashes of ever longer beginnings of it. `RowKeys` describes them.
    """

    row: Sequence[int]
    file: Sequence[str | None]
    line: Sequence[int | None]
    columns: Sequence[Mapping[str, Any]]
    media: Sequence[Sequence[MediaItem]]
    cut: Sequence[str | None]
    turn_keys: Sequence[Sequence[int] | None]

    def origin(self, index: int, source: str | None = None) -> Origin:
        return Origin(self.row[index], self.file[index], self.line[index], source, self.columns[index])


class LazyShard(Protocol):
    """A shard that may not have been mapped or fetched yet."""

    @property
    def needs_fetching(self) -> bool:
        """Whether `load` may have to wait for another machine."""

    @property
    def has_media(self) -> bool: ...

    def __len__(self) -> int: ...

    def load(self) -> "Shard": ...

    def index_column(self, name: IndexColumn) -> Any:
        """One number for each example, or `None` if the shard has no such column."""


@dataclass(frozen=True, eq=False)
class Shard:
    """Example `i` is `tokens[offsets[i]:offsets[i + 1]]`, and likewise for its weights and its turns' ends.

    Attributes:
        ends: Where each answer ends, counted within its example.
        trained: For each example, the number of tokens with a weight.
        row_keys: A hash of what its row says, for `split(by="row")`.
        prompt_keys: A hash of its row's first user message, if that is known.
        checksums: A hash of its tokens, weights, media, extras and preference.
        fields: Which extras the examples have, and whether they are in groups.
        extras: For each extra, one entry an example if it is a scalar, and else one entry a token.
        preferred: With groups, whether each example is a chosen one.
        group_places: With groups, each example's place in its group.
        group_sizes: With groups, the size of each example's group.
        load_media: Makes the arrays of the media.
        damaged: For a shard on disk, the error to raise when an example does not match its checksum.
    """

    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]
    offsets: Ints
    ends: Ints
    end_offsets: Ints
    trained: Ints
    weight_sums: NDArray[np.float64]
    row_keys: NDArray[np.uint64]
    prompt_keys: NDArray[np.uint64] | None
    checksums: NDArray[np.uint64]
    metadata: Metadata
    has_media: bool
    fields: Fields = field(default_factory=Fields)
    extras: Extras = field(default_factory=dict)
    preferred: Ints | None = None
    group_places: Ints | None = None
    group_sizes: Ints | None = None
    load_media: LoadMedia | None = None
    damaged: Callable[[], Exception] | None = None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets).astype(np.int32)

    @functools.cached_property
    def media_keys(self) -> NDArray[np.uint64]:
        """A hash of the bytes of each example's media files, which its checksum knows by name. Without any it is 0."""
        if not self.has_media:
            return np.zeros(len(self), np.uint64)
        return np.array(list(map(media_key, self.metadata.media)), np.uint64)

    @property
    def first_keys(self) -> NDArray[np.uint64] | None:
        """A hash of the prompt with which each example's chat began: the first of its `turn_keys`, if it has any."""
        if self.prompt_keys is None:
            return None
        pairs = zip(self.metadata.turn_keys, self.prompt_keys.tolist(), strict=True)
        return np.array([turns[0] if turns else prompt for turns, prompt in pairs], np.uint64)

    @property
    def head_keys(self) -> NDArray[np.uint64]:
        """A hash of the first tokens of a prompt and its answer. For a plain text, and a known chat, it is 0."""
        is_chat = np.fromiter(map(_is_chat, self.metadata.turn_keys, self.row_keys.tolist()), bool)
        is_exchange = ~is_chat & (self.trained < self.lengths - 1) & (self.lengths > HEAD)
        keys = np.zeros(len(self), np.uint64)
        starts = self.offsets[:-1][is_exchange].tolist()
        keys[is_exchange] = [xxhash.xxh3_64_intdigest(self.tokens[start : start + HEAD].data) for start in starts]
        return keys

    @property
    def needs_fetching(self) -> bool:
        return False

    def load(self) -> "Shard":
        return self

    def index_column(self, name: IndexColumn) -> Any:
        return getattr(self, name)

    def example(self, index: int, source: str | None = None) -> Example:
        """Its arrays are read-only views."""
        arrays, media = self.arrays(index), self.metadata.media[index]
        is_whole = self.trained.item(index) == len(arrays.tokens) - 1
        return Example(
            arrays.tokens,
            arrays.weights,
            origin=self.metadata.origin(index, source),
            turn_ends=tuple(self.turn_ends(index).tolist()),
            media=Media(media, self.load_media) if media and self.load_media else None,
            extras=arrays.extras,
            preference=arrays.preference,
            has_prompt=is_whole and _is_chat(self.metadata.turn_keys[index], self.row_keys.item(index)),
        )

    def arrays(self, index: int) -> ExampleArrays:
        """All that a batch needs of an example, but for its media."""
        own = slice(self.offsets.item(index), self.offsets.item(index + 1))
        example = ExampleArrays(self.tokens[own], self.weights[own])
        if self.extras:
            example.extras = {
                name: values[own] if self.fields.extras[name].shape else values[index, ...]
                for name, values in self.extras.items()
            }
        if self.group_places is not None:
            columns: Any = self.preferred, self.group_places, self.group_sizes
            preferred, place, size = (column.item(index) for column in columns)
            example.preference = Preference(bool(preferred), place, size)
        if self.damaged:
            media = self.metadata.media[index] if self.has_media else ()
            found = checksum(example.tokens, example.weights, media, example.extras, example.preference)
            if found != self.checksums.item(index):
                raise self.damaged()
        return example

    def plain_reader(self) -> Callable[[int], tuple[memoryview, memoryview]]:
        """A function that gives an example's tokens and weights, for a shard whose examples have nothing else."""
        offset, tokens, weights, damaged = self.offsets.item, self.tokens.data, self.weights.data, self.damaged

        def read(index: int) -> tuple[memoryview, memoryview]:
            own = slice(offset(index), offset(index + 1))
            buffers = tokens[own], weights[own]
            if damaged and checksum(*buffers, ()) != self.checksums.item(index):
                raise damaged()
            return buffers

        return read

    def turn_ends(self, index: int) -> Ints:
        return self.ends[self.end_offsets[index] : self.end_offsets[index + 1]]

    def take(self, indices: Ints) -> "FlatExamples":
        """A copy of these examples, of which there is at least one."""
        chosen = indices.tolist()
        examples = list(map(self.arrays, chosen))
        return FlatExamples(
            tokens=np.concatenate([example.tokens for example in examples]),
            weights=np.concatenate([example.weights for example in examples]),
            lengths=self.lengths[indices],
            ends=np.concatenate(list(map(self.turn_ends, chosen))),
            end_counts=np.diff(self.end_offsets)[indices],
            row_keys=self.row_keys[indices].tolist(),
            prompt_keys=None if self.prompt_keys is None else self.prompt_keys[indices].tolist(),
            metadata=Metadata._make([column[index] for index in chosen] for column in self.metadata),
            extras=[example.extras for example in examples],
            preferences=[example.preference for example in examples],
        )


class FlatExamples(NamedTuple):
    """Examples end to end, on their way into a shard. Each has a token, and a first weight of 0.

    Attributes:
        prompt_keys: `None` if the first user messages are not known.
        extras: One mapping an example, with arrays as `checked_extra` gives them. Empty if no example has extras.
        preferences: One for each example. Empty if the examples are not in groups.
    """

    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]
    lengths: Ints
    ends: Ints
    end_counts: Ints
    row_keys: Sequence[int]
    prompt_keys: Sequence[int] | None
    metadata: Metadata
    extras: Sequence[Extras] = ()
    preferences: Sequence[Preference | None] = ()


def make_shard(parts: Sequence[FlatExamples], load_media: LoadMedia | None) -> Shard:
    """Raises `DataError`, naming the row, if the examples differ in their extras or only some are in groups."""

    def joined(name: str, dtype: type) -> Any:
        return _joined([getattr(part, name) for part in parts], dtype)

    tokens, weights = joined("tokens", np.int32), joined("weights", np.float32)
    offsets = np.append(0, np.cumsum(joined("lengths", np.int64)))
    metadata = Metadata._make(
        list(itertools.chain.from_iterable(getattr(part.metadata, name) for part in parts)) for name in Metadata._fields
    )
    extras = [own for part in parts for own in part.extras or [{}] * len(part.lengths)]
    preferences = [own for part in parts for own in part.preferences or [None] * len(part.lengths)]
    is_plain = not (any(extras) or any(preferences))
    fields = merged_fields(() if is_plain else map(fields_of, extras, preferences), metadata.origin)
    if fields.extras:
        extras = [{name: own[name].astype(fields.extras[name].dtype, copy=False) for name in own} for own in extras]
    slices = list(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))
    views = (map(memoryview(array).__getitem__, slices) for array in (tokens, weights))
    shard = Shard(
        tokens,
        weights,
        offsets,
        ends=joined("ends", np.int32),
        end_offsets=np.append(0, np.cumsum(joined("end_counts", np.int64))),
        trained=np.add.reduceat(weights != 0, offsets[:-1], dtype=np.int32),
        weight_sums=np.add.reduceat(weights, offsets[:-1], dtype=np.float64),
        row_keys=joined("row_keys", np.uint64),
        prompt_keys=None if any(part.prompt_keys is None for part in parts) else joined("prompt_keys", np.uint64),
        checksums=np.fromiter(map(checksum, *views, metadata.media, extras, preferences), np.uint64, len(slices)),
        metadata=metadata,
        has_media=any(metadata.media),
        fields=fields,
        extras={name: _joined([own[name] for own in extras], extra.dtype) for name, extra in fields.extras.items()},
        load_media=load_media,
    )
    if not fields.grouped:
        return shard
    preferred, places, sizes = zip(*filter(None, preferences), strict=True)
    return dataclasses.replace(
        shard,
        preferred=_joined([preferred], np.int8),
        group_places=_joined([places], np.int32),
        group_sizes=_joined([sizes], np.int32),
    )


def fields_of_shards(firsts: Iterable[tuple[Fields, Origin]]) -> Fields:
    """The fields of a corpus, from those of each shard and the origin of its first example."""
    pairs = list(firsts)
    return merged_fields((fields for fields, _ in pairs), lambda number: pairs[number][1])


def _is_chat(turn_keys: Sequence[int] | None, row_key: int) -> bool:
    """A transcript in a text has keys of its turns too, and they end with that of its row."""
    return turn_keys is not None and turn_keys[-1] != row_key


def _joined(parts: Sequence[Any], dtype: Any) -> Any:
    array = np.concatenate([np.array(part, dtype, copy=None, ndmin=1) for part in parts] or [np.zeros(0, dtype)])
    array.flags.writeable = False
    return array
