"""The keys of a Batch, each declared once. Laying out, slicing and the adapters all read this table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class BatchKey:
    """One array of a Batch.

    Attributes:
        dtype: Its type.
        padding: What it holds where no example is.
        axis: `"slots"` for an array of `[rows, width]`, and `"rows"` for one that has only the row axis in common.
    """

    dtype: type[np.generic]
    padding: int | Literal["pad id", "next index"]
    axis: Literal["slots", "rows"] = "slots"


MEDIA_SIZES = "media_sizes"

BATCH_KEYS: Mapping[str, BatchKey] = {
    "tokens": BatchKey(np.int32, "pad id"),  # the inputs
    "targets": BatchKey(np.int32, "pad id"),  # the next token
    "loss_weights": BatchKey(np.float32, 0),  # the weight of that prediction
    "position_ids": BatchKey(np.int32, 0),  # from 0 in each example
    "segment_ids": BatchKey(np.int32, 0),  # 1, 2, ... within a row
    "source_ids": BatchKey(np.int32, -1),  # in a mixture, the index of the example's source in `Corpus.sources`
    "group_ids": BatchKey(np.int32, 0),  # with preferences, 1, 2, ... within a row
    "preferred": BatchKey(np.int32, 0),  # with preferences, 1 on a chosen or desirable example
    "example_ids": BatchKey(np.int32, 0),  # with shared prefixes, in place of `segment_ids`: whose loss a slot carries
    "subtree_end": BatchKey(np.int32, "next index"),  # query `q` sees key `k` where `k <= q < subtree_end[k]`
    # With media: how much of the first axis of each processor array a row owns, the arrays sorted by name.
    MEDIA_SIZES: BatchKey(np.int32, 0, "rows"),
}

# Two kinds of array have names that are not known ahead: a user's extras and a processor's arrays. In a batch without
# `media_sizes`, they are extras. In one with it, they are the processor's, and each extra is marked by a further
# `[rows]` array that has this before its name.
EXTRA_MARK = "extra:"

# A processor's token types are the exception, as they stay in a micro-batch that has no media.
_TOKEN_TYPES = "token_type_ids"


def is_reserved(name: str) -> bool:
    """Whether an extra cannot have this name."""
    return name in BATCH_KEYS or name.startswith(EXTRA_MARK) or name.endswith(_TOKEN_TYPES)


def extra_keys(batch: Mapping[str, object]) -> list[str]:
    """The names of a Batch's extras."""
    if MEDIA_SIZES in batch:
        return [name for name in batch if EXTRA_MARK + name in batch]
    return [name for name in batch if not is_reserved(name)]


def processor_keys(batch: Mapping[str, object]) -> list[str]:
    """The names of the arrays that a processor made, which a model takes as they are."""
    others = {*BATCH_KEYS, *extra_keys(batch)}
    return [name for name in batch if name not in others and not name.startswith(EXTRA_MARK)]


def extra_marks(names: Iterable[str], rows: int) -> dict[str, NDArray[np.int32]]:
    """What a batch with media needs in order to tell these extras from the processor's arrays."""
    return {EXTRA_MARK + name: np.ones(rows, np.int32) for name in names}
