"""Reads a Batch, for those who write an adapter or a loss: its examples, trees, extras, media and labels.

All of it is numpy, and works on any Batch, whether `batches`, `pack` or `collate` made it. `offsets.py` has the
borders of sequences, `trees.py` shared prefixes, `examples.py` each example's slots and labels, `media.py` extras and
media, `rows.py` the cuts along rows, and `refusals.py` the checks of what a trainer can honour.

>>> from turnpack import Example, collate
>>> batch = collate([[Example([5, 6, 7], [0, 1, 1]), Example([8, 9], [0, 1])]], seq_len=6)
>>> require_honoured(batch, "my trainer")  # refuses groups, extras, trees, media and fractional weights
>>> example_lengths(batch).tolist(), unshifted_labels(batch).tolist()
([3, 2], [[-100, 6, 7, -100, 9, -100]])
"""

from turnpack.fields import EXTRA_MARK, MEDIA_SIZES
from turnpack.layout.examples import (
    IGNORED,
    example_lengths,
    example_numbers,
    example_slots,
    last_slots,
    owner_ids,
    unshifted_labels,
)
from turnpack.layout.media import (
    extra_keys,
    joined_keys,
    pad_media,
    per_token_keys,
    processor_arrays,
    stack_media,
    without_extras,
)
from turnpack.layout.offsets import Offsets, dense_offsets, gapped_offsets, running_positions, sequence_indices
from turnpack.layout.refusals import Feature, require_honoured, require_supervised
from turnpack.layout.rows import take_rows
from turnpack.layout.trees import Branches, as_trees, find_branches, has_trees, require_trees
from turnpack.values import Floats, Ints

__all__ = [
    "EXTRA_MARK",
    "IGNORED",
    "MEDIA_SIZES",
    "Branches",
    "Feature",
    "Floats",
    "Ints",
    "Offsets",
    "as_trees",
    "dense_offsets",
    "example_lengths",
    "example_numbers",
    "example_slots",
    "extra_keys",
    "find_branches",
    "gapped_offsets",
    "has_trees",
    "joined_keys",
    "last_slots",
    "owner_ids",
    "pad_media",
    "per_token_keys",
    "processor_arrays",
    "require_honoured",
    "require_supervised",
    "require_trees",
    "running_positions",
    "sequence_indices",
    "stack_media",
    "take_rows",
    "unshifted_labels",
    "without_extras",
]
