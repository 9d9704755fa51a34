"""What is behind a Corpus: shards, and a choice among their examples."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from turnpack.batching.bin_packing import Packs
from turnpack.batching.table import Phase, PlainExamples, PlanStore
from turnpack.corpus.fingerprint import of_choice
from turnpack.corpus.report import Report
from turnpack.corpus.shard import IndexColumn, LazyShard, Shard
from turnpack.fields import Fields
from turnpack.values import Example, ExampleArrays, Floats, Ints

_FETCHES_AT_ONCE = 4


class Store(PlanStore, Protocol):
    """The arrays that lie beside the shards of a stored corpus, which all processes map."""

    @property
    def order(self) -> Mapping[str, Any]:
        """The `picks` and `source_ids` of a mixture that was saved."""

    def index_column(self, name: IndexColumn) -> Any:
        """A column for all the shards at once, or `None` if it is not stored so."""


@dataclass(frozen=True, eq=False)
class Selection:
    """Examples of some shards, by reference. It is the `Table` from which a Corpus is batched.

    Attributes:
        shards: Those of a stored corpus are mapped or fetched when they are first needed.
        accounts: What became of the rows that the shards were made from.
        fingerprint: The same for the same examples and settings, in any process.
        pad_id: The tokenizer's pad token, if it is known.
        vocabulary: A hash of the tokenizer's vocabulary, if it is known.
        templates: The Jinja text of the chat templates by name, if that is known and the same for all the examples.
        picks: Each example's place among those of all the shards. By default all are there, in order.
        source_ids: For a mixture, the index in `sources` of each example's source.
        sources: For a mixture, the names of its sources.
        source_accounts: For a mixture, the `accounts` of each source.
        source_sizes: For a mixture, the number of examples that each source had.
        phases: For a mixture, its phases in order, if it has any.
        fields: What the examples carry beside tokens and weights.
        store: What is stored beside the shards, if they are those of one folder.
        has_default_split: Whether `split` without `by` has chosen its examples, which earlier releases did otherwise.
    """

    shards: Sequence[LazyShard]
    accounts: Report
    fingerprint: str
    pad_id: int | None
    vocabulary: str | None
    templates: Mapping[str, str] | None = None
    picks: Ints | None = None
    source_ids: Ints | None = None
    sources: tuple[str, ...] = ()
    source_accounts: tuple[Report, ...] = ()
    source_sizes: tuple[int, ...] = ()
    phases: tuple[Phase, ...] = ()
    fields: Fields = dataclasses.field(default_factory=Fields)
    store: Store | None = None
    has_default_split: bool = False

    @functools.cached_property
    def starts(self) -> Ints:
        """The place of each shard's first example, and last the number of examples in all of them."""
        return np.cumsum([0, *map(len, self.shards)])

    @functools.cached_property
    def lengths(self) -> Ints:
        lengths = self.index_column("lengths")
        lengths.flags.writeable = False
        return lengths

    @property
    def places(self) -> Ints:
        """Each example's place among those of all the shards."""
        return np.arange(len(self)) if self.picks is None else self.picks

    @property
    def identities(self) -> Ints | None:
        """In a mixture, a number for each example that only its copies share."""
        return None if self.source_ids is None else self.places

    @functools.cached_property
    def group_places(self) -> Ints | None:
        """Each example's place in its group, if there are groups."""
        return self.index_column("group_places") if self.fields.grouped else None

    @property
    def media_keys(self) -> NDArray[np.uint64] | None:
        """With media, each example's `media_key`. The fingerprint does not cover the bytes of their files."""
        return self.index_column("media_keys") if any(shard.has_media for shard in self.shards) else None

    @property
    def has_media(self) -> bool:
        return (keys := self.media_keys) is not None and bool(keys.any())

    @property
    def group_starts(self) -> Ints:
        """The index of each group's first example, and last the number of examples. A plain example is a group."""
        if self.group_places is None:
            return np.arange(len(self) + 1)
        return np.append(np.flatnonzero(self.group_places == 0), len(self))

    def __len__(self) -> int:
        return int(self.starts[-1]) if self.picks is None else len(self.picks)

    def __getitem__(self, index: int) -> Example:
        (number,), (inner,) = self._positions([index])
        shard = self.shards[number].load()
        example = shard.example(inner, None if self.source_ids is None else self.sources[self.source_ids[index]])
        if shard.fields == self.fields:
            return example
        # An extra that is a float elsewhere in the corpus holds only whole numbers in this shard.
        extras = {name: example.extras[name].astype(extra.dtype) for name, extra in self.fields.extras.items()}
        return dataclasses.replace(example, extras=extras)

    def __getstate__(self) -> dict[str, Any]:
        """A worker is sent the fields alone, without those that it can map, and works out the rest if it needs it."""
        mapped = self.store.order if self.store else {}
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in fields.items() if name not in mapped or value is not mapped[name]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({**(state["store"].order if state["store"] else {}), **state})

    def read(self, indices: Sequence[int]) -> Sequence[Example | ExampleArrays]:
        numbers, inner = self._positions(indices)
        shards, places = (
            _loaded({number: self.shards[number] for number in set(numbers)}),
            zip(numbers, inner, strict=True),
        )
        if self.fields or not shards or any(shard.has_media for shard in shards.values()):
            return [shards[n].example(index) if shards[n].has_media else shards[n].arrays(index) for n, index in places]
        readers = {number: shard.plain_reader() for number, shard in shards.items()}
        return PlainExamples(*zip(*[readers[number](index) for number, index in places], strict=True))

    def weight_sums(self, indices: Sequence[int]) -> Floats:
        numbers, inner = self._positions(indices)
        columns = {number: self.shards[number].index_column("weight_sums") for number in set(numbers)}
        return np.array([columns[number][index] for number, index in zip(numbers, inner, strict=True)])

    def index_column(self, name: IndexColumn) -> Any:
        """One number for each example, or `None` if a shard lacks them. A stored index spares reading the shards."""
        values = self.store.index_column(name) if self.store else None
        if values is None:
            parts = [shard.index_column(name) for shard in self.shards]
            if any(part is None for part in parts):
                return None
            values = np.concatenate(parts or [np.zeros(0, np.int32)])
        return values if self.picks is None else values[self.picks]

    def column(self, of: Callable[[Shard], Any]) -> Any:
        """One value for each example, where `of` gives those of a shard. Every shard is mapped or fetched."""
        values = np.concatenate([of(shard.load()) for shard in self.shards] or [np.zeros(0, np.int32)])
        return values if self.picks is None else values[self.picks]

    def select(self, chosen: Ints) -> "Selection":
        """The examples with these indices, which must be whole groups. No token is copied."""
        if self.fields.grouped:
            firsts = np.searchsorted(self.group_starts, chosen[np.isin(chosen, self.group_starts)])
            if not np.array_equal(self.examples_of(firsts), chosen):
                raise ValueError(
                    "This choice of examples parts a preference group, or reverses it. Choose all the examples of a "
                    "group in their order, from the one whose preference.place is 0, or use split()."
                )
        return dataclasses.replace(
            self,
            fingerprint=of_choice(self.fingerprint, chosen),
            picks=self.places[chosen],
            source_ids=None if self.source_ids is None else self.source_ids[chosen],
            phases=tuple(self._chosen_phases(chosen)),
        )

    def examples_of(self, groups: Ints) -> Ints:
        """The indices of the examples in the groups with these numbers."""
        if self.group_places is None:
            return groups
        return Packs(np.arange(len(self)), self.group_starts).take(groups).members

    def _positions(self, indices: Sequence[int]) -> tuple[list[int], list[int]]:
        """The numbers of these examples' shards, and their indices there."""
        places: Ints = np.asarray(indices, np.int64)
        places = places if self.picks is None else self.picks[places]
        numbers = self.starts.searchsorted(places, "right") - 1
        return numbers.tolist(), (places - self.starts[numbers]).tolist()

    def _chosen_phases(self, chosen: Ints) -> Iterator[Phase]:
        if self.phases and (np.diff(chosen) < 0).any():
            raise ValueError("A mixture with phases keeps their order, so it cannot be reversed or reordered.")
        start = 0
        for phase in self.phases:
            first, stop = np.searchsorted(chosen, [start, phase.stop]).tolist()
            if first < stop:
                yield Phase(stop, of_choice(phase.fingerprint, chosen[first:stop] - start))
            start = phase.stop


def _loaded(shards: Mapping[int, LazyShard]) -> dict[int, Shard]:
    """A step reads from many shards, so those on an object store are fetched side by side."""
    if len(shards) < 2 or sum(shard.needs_fetching for shard in shards.values()) < 2:
        return {number: shard.load() for number, shard in shards.items()}
    with ThreadPoolExecutor(_FETCHES_AT_ONCE) as pool:
        return dict(zip(shards, pool.map(lambda shard: shard.load(), shards.values()), strict=True))
