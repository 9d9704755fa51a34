"""The plan of a run: which examples make up each sample. A sample is what `global_batch_size` counts."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from turnpack.batching.plan.order import shuffled
from turnpack.batching.plan.packs import plan_packs
from turnpack.batching.plan.units import Units, units_of
from turnpack.batching.schedule import Schedule
from turnpack.batching.table import ExampleTable, LazyChain
from turnpack.values import Ints


@dataclass(frozen=True, eq=False)
class FixedSamples:
    """The samples of one phase, which are the same in every epoch and only come in a new order.

    Attributes:
        count: The number of samples.
        units: What they are made of, unless that is the elements of a lazy chain.
        packs: The units of each sample, unless a sample is one unit.
        seed: Of the shuffle, if there is one.
    """

    count: int
    units: Units | None
    packs: Sequence[Ints] | None
    seed: str | None

    def samples(self, epoch: int, places: range) -> list[list[int]]:
        """The examples at these places of the phase."""
        first = epoch * self.count
        chosen = places if self.seed is None else [shuffled(first + place, self.count, self.seed) for place in places]
        packs = [[index] if self.packs is None else self.packs[index].tolist() for index in chosen]
        return packs if self.units is None else [self.units.members(pack) for pack in packs]


@dataclass(frozen=True, eq=False)
class Plan:
    """An endless run of epochs, each of which goes through the phases in order. Most runs have one phase."""

    phases: Sequence[FixedSamples]

    @functools.cached_property
    def starts(self) -> list[int]:
        """The place in an epoch at which each phase begins, and last the number of samples in an epoch."""
        return [0, *itertools.accumulate(phase.count for phase in self.phases)]

    @property
    def per_epoch(self) -> int:
        return self.starts[-1]

    def samples(self, places: range) -> list[list[int]]:
        """The indices of the examples at each of these neighbouring places of the run."""
        samples: list[list[int]] = []
        while len(samples) < len(places):
            epoch, place = divmod(places[len(samples)], self.per_epoch)
            number = bisect.bisect_right(self.starts, place) - 1
            phase, first = self.phases[number], place - self.starts[number]
            samples += phase.samples(epoch, range(first, min(first + len(places) - len(samples), phase.count)))
        return samples

    def begun(self, position: int) -> int:
        """How many phases a run has entered before this place. The first always counts."""
        return max(1, bisect.bisect_left(self.starts[:-1], position))


def make_plan(table: ExampleTable | LazyChain, schedule: Schedule) -> Plan:
    """Packs the examples if the schedule asks for that, and refuses at once what no row can hold."""
    if isinstance(table, LazyChain):
        if schedule.is_packed:
            raise ValueError(
                f"packing={schedule.packing!r} needs every length ahead, which a lazy chain does not know. Use "
                "Corpus.from_examples(chain), or packing='in_batch' or 'none'."
            )
        return Plan([FixedSamples(len(table), None, None, _seed(schedule, 0))])
    stops = [phase.stop for phase in table.mixture.phases] if table.mixture else []
    return Plan(
        [
            _phase(
                units_of(table, start, stop, schedule.seq_len, schedule.align, schedule.max_segments), schedule, number
            )
            for number, (start, stop) in enumerate(itertools.pairwise([0, *(stops or [len(table)])]))
        ]
    )


def _phase(units: Units, schedule: Schedule, number: int) -> FixedSamples:
    seed = _seed(schedule, number)
    if not schedule.is_packed:
        largest = 1 if units.examples is None else int(np.diff(units.examples.offsets).max())
        schedule.require_room_for(largest)
        return FixedSamples(len(units), units, None, seed)
    sizes, most = units.sizes(schedule.seq_len, schedule.align, schedule.max_segments)
    packs = plan_packs(sizes, schedule.seq_len // schedule.align, max_segments=most, identities=units.identities)
    return FixedSamples(len(packs), units, packs, seed)


def _seed(schedule: Schedule, phase: int) -> str | None:
    if not schedule.shuffle:
        return None
    return f"{schedule.seed} phase {phase}" if phase else str(schedule.seed)
