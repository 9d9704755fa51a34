"""The plan of a run: which examples make up each sample of each epoch. A sample is what `global_batch_size` counts.

A plan can be stored as one file that all ranks map: its arrays, then its description in JSON, then that one's size.
"""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash
from grain.experimental import index_shuffle

from turnpack.batching.balanced import BalancedSamples, plan_balanced
from turnpack.batching.bin_packing import Packs, Units, offsets_of, plan_packs, units_of
from turnpack.batching.bundles import bundlings
from turnpack.batching.even import even_rows
from turnpack.batching.table import LazyChain, Table
from turnpack.errors import explain
from turnpack.options import BatchOptions
from turnpack.values import Floats, Ints

_ROUNDS = 8
_CIPHER_TOP = 2**16 - 1  # Grain's cipher is never narrower than 16 bits
_SMALL = 1024
_VERSION = 1
"""Part of a stored plan's key. Raise it when a class in `read_plan` changes, so that earlier files are not found."""

_NO_PART_OF_A_PLAN = {"rank", "epochs", "steps", "samples", "drop_remainder"}
_PART_OF_EVEN_STEPS = {"steps_per_epoch", "world_size", "micro_batch_size"}
_WORD = 8


@dataclass(frozen=True, eq=False)
class FixedSamples:
    """The samples of one phase, which are the same in every epoch and only come in a new order.

    Attributes:
        count: The number of samples.
        units: What they are made of, unless that is the elements of a lazy chain.
        members: The units of each sample, unless a sample is one unit.
        seed: Of the shuffle, if there is one.
    """

    count: int
    units: Units | None
    members: Sequence[Ints] | None
    seed: str | None

    def chosen(self, epoch: int, index: int, position: int) -> list[int]:
        """The units of a sample of the phase, whatever its position in the run."""
        first = epoch * self.count
        index = index if self.seed is None else shuffled(first + index, self.count, self.seed)
        if self.units is None:  # by an index past the end, Grain's `random_map` knows the epoch and draws anew
            return [first + index]
        return [index] if self.members is None else self.members[index].tolist()


class Sample(NamedTuple):
    """The units at one position of a run."""

    units: Units | None
    chosen: list[int]

    @property
    def examples(self) -> list[int]:
        return self.chosen.copy() if self.units is None else self.units.members(self.chosen)


def costs_of(samples: Sequence[Sample], dense_cost: float) -> Floats:
    """The time that each takes to train on."""
    found = []
    for units, run in itertools.groupby(samples, lambda sample: sample.units):
        chosen = [sample.chosen for sample in run]
        if units is None:
            found.append(np.zeros(len(chosen)))
            continue
        starts = offsets_of(np.array(list(map(len, chosen))))[:-1]
        costs = units.costs(np.fromiter(itertools.chain.from_iterable(chosen), np.int64), dense_cost)
        # Each sum starts at a zero, as `sum` does. The order of the rows depends on its last bit.
        found.append(np.add.reduceat(np.insert(costs, starts, 0), starts + np.arange(len(starts))))
    return np.concatenate(found)


NO_SAMPLE = Sample(None, [])


@dataclass(frozen=True, eq=False)
class Plan:
    """An endless run of epochs, each of which goes through the phases in order. Most runs have one phase.

    Attributes:
        file: For a stored plan, gives the bytes of which its arrays are views. It then pickles as that.
    """

    phases: Sequence[FixedSamples | BalancedSamples]
    file: Callable[[], Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return (read_plan, (self.file,)) if self.file else (Plan, (self.phases,))

    @functools.cached_property
    def starts(self) -> list[int]:
        """The position in an epoch at which each phase begins, and last the number of samples in an epoch."""
        return [0, *itertools.accumulate(phase.count for phase in self.phases)]

    @property
    def per_epoch(self) -> int:
        return self.starts[-1]

    def __getitem__(self, position: int) -> Sample:
        epoch, index = divmod(position, self.per_epoch)
        number = bisect.bisect_right(self.starts, index) - 1
        phase = self.phases[number]
        return Sample(phase.units, phase.chosen(epoch, index - self.starts[number], position))

    def begun(self, position: int) -> int:
        """How many phases a run has entered before this position. The first always counts."""
        return max(1, bisect.bisect_left(self.starts[:-1], position))


def plan_of(table: Table | LazyChain, options: BatchOptions, store: bool) -> Plan:
    """The plan that lies with the corpus, or else a new one. With `store`, one process puts it there for the others."""
    if table.store is None and store:
        raise ValueError(
            explain(
                "{store_plan} keeps the plan in the corpus's folder, but these examples have none. Write them with "
                "Corpus.save or {prepare.out=}, and use what Corpus.open gives. That holds for a mixture too.",
                store_plan=True,
            )
        )
    write = (lambda file: _write_plan(make_plan(table, options), file)) if store else None
    stored = table.store and table.store.plan(_plan_key(table.fingerprint, options), write)
    return read_plan(stored) if stored else make_plan(table, options)


def make_plan(table: Table | LazyChain, options: BatchOptions) -> Plan:
    """Packs the examples if the options ask for that, and refuses at once what no row can hold."""
    if isinstance(table, LazyChain):
        _require_no_lengths(options)
        return Plan([FixedSamples(len(table), None, None, _seed(options, 0))])
    if options.steps_per_epoch:
        if len(table.phases) > 1:
            raise ValueError(
                explain("{steps_per_epoch=} would blend this mixture's phases. Give {global_batch_size=}.")
            )
        units, rows = even_rows(table, units_of(table, 0, len(table), options), options.steps_per_epoch, options)
        return Plan([FixedSamples(len(rows), units, rows, None)])
    stops = [phase.stop for phase in table.phases] or [len(table)]
    phases = []
    for number, (start, stop) in enumerate(itertools.pairwise([0, *stops])):
        units = units_of(table, start, stop, options)
        ways = bundlings(table, units, options) if options.share_prefixes and options.is_packed else [units]
        phases.append(min((_phase(way, options, _seed(options, number)) for way in ways), key=lambda one: one.count))
    return Plan(phases)


def _require_no_lengths(options: BatchOptions) -> None:
    text = "needs every length ahead, which a lazy chain does not know. Use Corpus.from_examples(chain)"
    if options.steps_per_epoch:
        raise ValueError(explain("{steps_per_epoch=} {}.", text))
    if options.is_packed:
        others = explain("or {packing} or 'none'", packing="in_batch")
        raise ValueError(explain("{packing} {}, {}.", text, others, packing=options.packing))


def _phase(units: Units, options: BatchOptions, seed: str | None) -> FixedSamples | BalancedSamples:
    if options.packing == "balanced":
        return plan_balanced(units, options, seed)
    if options.packing == "offline":
        sizes, most = units.sizes(options)
        packs = plan_packs(sizes, options.seq_len // options.align, max_segments=most, identities=units.identities)
        return FixedSamples(len(packs), units, packs, seed)
    options.require_room_for(1 if units.examples is None else int(np.diff(units.examples.offsets).max()))
    return FixedSamples(len(units), units, None, seed)


def _seed(options: BatchOptions, phase: int) -> str | None:
    if not options.shuffle:
        return None
    return f"{options.seed} phase {phase}" if phase else str(options.seed)


def shuffled(position: int, size: int, seed: int | str) -> int:
    """Which of `size` items stands at `position` of an endless run of shuffled epochs."""
    epoch, index = divmod(position, size)
    key = _key(seed, epoch)
    if size <= _SMALL:
        return _small_epoch(size, key)[index]
    # Grain sizes its cipher one bit short when the top index is a power of two, and loses that index.
    # One spare index avoids that; whatever lands on it is shuffled again.
    top = size if (size - 1).bit_count() == 1 else size - 1
    while (index := index_shuffle(index, top, key, _ROUNDS)) >= size:
        pass
    return index


@functools.lru_cache(64)
def _key(seed: int | str, epoch: int) -> int:
    """Grain's own key is `seed + epoch`, under which seed 43 replays the second epoch of seed 42."""
    return int.from_bytes(hashlib.sha256(f"{seed} {epoch}".encode()).digest()[:4])


@functools.lru_cache(8)
def _small_epoch(size: int, key: int) -> list[int]:
    """Ranks the items by the cipher. Asked for a small range, Grain retries thousands of times an index."""
    return sorted(range(size), key=lambda index: index_shuffle(index, _CIPHER_TOP, key, _ROUNDS))


def _plan_key(fingerprint: str, options: BatchOptions) -> str:
    """A hash of all that a plan depends on."""
    left_out = _NO_PART_OF_A_PLAN | (set() if options.steps_per_epoch else _PART_OF_EVEN_STEPS)
    settings = {name: value for name, value in vars(options).items() if name not in left_out}
    settings |= {"dense_cost": float(options.dense_cost), "row": options.max_segments and options.samples_per_row}
    return xxhash.xxh3_64_hexdigest(json.dumps([_VERSION, fingerprint, settings], default=bool).encode())


def _write_plan(plan: Plan, file: IO[bytes]) -> None:
    written: dict[int, Any] = {}

    def described(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            fields = {field.name: described(getattr(value, field.name)) for field in dataclasses.fields(value)}
            return {"class": type(value).__name__, "fields": fields}
        if not isinstance(value, np.ndarray):
            return value.item() if isinstance(value, np.generic) else value
        if id(value) not in written:
            written[id(value)] = {"dtype": value.dtype.str, "count": len(value), "offset": file.tell()}
            file.write(np.ascontiguousarray(value).data)
            file.write(bytes(-value.nbytes % _WORD))
        return written[id(value)]

    description = json.dumps({"version": _VERSION, "phases": [described(phase) for phase in plan.phases]}).encode()
    file.write(description + len(description).to_bytes(_WORD, "little"))


def read_plan(file: Callable[[], Any]) -> Plan:
    data = memoryview(file())
    classes = {kind.__name__: kind for kind in (FixedSamples, BalancedSamples, Units, Packs)}

    def built(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "class" in value:
            return classes[value["class"]](**{name: built(inner) for name, inner in value["fields"].items()})
        return np.frombuffer(data, value["dtype"], value["count"], value["offset"])

    size = int.from_bytes(data[-_WORD:], "little")
    return Plan([built(phase) for phase in json.loads(bytes(data[-_WORD - size : -_WORD]))["phases"]], file)
