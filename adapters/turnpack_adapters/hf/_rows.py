"""Packed rows as a dataset for an unchanged Trainer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import turnpack
from turnpack.batching.collate import lay_out
from turnpack.batching.labels import require_supervised
from turnpack.values import Example, ExampleArrays
from turnpack_adapters.hf._inputs import to_hf


@dataclass(frozen=True)
class _Row:
    """Not a dict, as the Trainer strips from those the keys that the model's signature lacks."""

    examples: Sequence[Example | ExampleArrays]
    seq_len: int
    pad_id: int


class PackedRows:
    """Offline packs as a dataset for the Trainer, which shuffles and shards them. Use it with `collate_rows`.

    Args:
        examples: A Corpus or a list of Examples.
        seq_len: The width of a row.
        max_segments: The most examples in a row.
    """

    def __init__(self, examples: Iterable[Example], *, seq_len: int, max_segments: int | None = None) -> None:
        from turnpack.batching.dataset import loader_of  # brings in Grain, which `to_hf` does not need

        run = turnpack.batches(examples, seq_len=seq_len, global_batch_size=1, shuffle=False, max_segments=max_segments)
        self._loader = loader_of(run)
        require_supervised(self[0].examples, "the Trainer")
        if len(self._loader.plan.phases) > 1:
            raise ValueError("The Trainer shuffles these rows, which would undo the phases. Use with_packing.")

    def __len__(self) -> int:
        return self._loader.steps

    def __getitem__(self, index: int) -> _Row:
        loader = self._loader
        examples = [example for example in loader.table.read(loader.rows(index)[0]) if example is not None]
        return _Row(examples, loader.schedule.seq_len, loader.pad_id)


def collate_rows(rows: Sequence[_Row]) -> dict[str, Any]:
    """The Trainer's `data_collator` for `PackedRows`."""
    batch = lay_out([row.examples for row in rows], rows[0].seq_len, rows[0].pad_id, 1, {})
    inputs = to_hf(batch)
    del inputs["num_items_in_batch"]  # the Trainer counts over all ranks and accumulation steps
    return inputs
