"""The plan of a run: which examples make up each sample. A sample is what `global_batch_size` counts."""

from collections.abc import Sequence
from dataclasses import dataclass

from turnpack.batching.plan.order import shuffled
from turnpack.batching.plan.packs import misfit, plan_packs
from turnpack.batching.schedule import Schedule
from turnpack.batching.table import ExampleTable, LazyChain
from turnpack.values import Ints


@dataclass(frozen=True, eq=False)
class Plan:
    """An endless run of epochs, each of which holds every sample once.

    Attributes:
        per_epoch: The number of samples.
        packs: The examples of each sample, unless a sample is one example.
        seed: Of the shuffle, if there is one.
    """

    per_epoch: int
    packs: Sequence[Ints] | None
    seed: int | None

    def sample(self, place: int) -> list[int]:
        """The indices of the examples at one place of the run."""
        index = place % self.per_epoch if self.seed is None else shuffled(place, self.per_epoch, self.seed)
        return [index] if self.packs is None else self.packs[index].tolist()


def make_plan(table: ExampleTable | LazyChain, schedule: Schedule) -> Plan:
    """Packs the examples if the schedule asks for that, and refuses at once what no row can hold."""
    packs = _packs(table, schedule)
    return Plan(len(table if packs is None else packs), packs, schedule.seed if schedule.shuffle else None)


def _packs(table: ExampleTable | LazyChain, schedule: Schedule) -> Sequence[Ints] | None:
    if isinstance(table, LazyChain):
        if schedule.packing == "offline":
            raise ValueError(
                "packing='offline' needs every length ahead, which a lazy chain does not know. Use "
                "Corpus.from_examples(chain), or packing='in_batch' or 'none'."
            )
        return None
    lengths = table.lengths
    if (unfit := (lengths < 1) | (lengths > schedule.seq_len)).any():
        index = int(unfit.argmax())
        raise misfit(index, int(lengths[index]), schedule.seq_len).at(table[index].origin)
    if schedule.packing != "offline":
        return None
    return plan_packs(
        lengths,
        schedule.seq_len,
        align=schedule.align,
        max_segments=schedule.max_segments,
        identities=table.mixture.identities if table.mixture else None,
    )
