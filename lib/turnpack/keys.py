"""The keys of a Batch, each declared once. Laying out, slicing and the adapters all read this table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class BatchKey:
    """One array of a Batch.

    Attributes:
        dtype: Its type.
        padding: What it holds where no example is.
        axis: `"slots"` for an array of `[rows, width]`, and `"rows"` for one that has only the row axis in common.
    """

    dtype: type[np.generic]
    padding: int | Literal["pad id"]
    axis: Literal["slots", "rows"] = "slots"


MEDIA_SIZES = "media_sizes"

BATCH_KEYS: Mapping[str, BatchKey] = {
    "tokens": BatchKey(np.int32, "pad id"),  # the inputs
    "targets": BatchKey(np.int32, "pad id"),  # the next token
    "loss_weights": BatchKey(np.float32, 0),  # the weight of that prediction
    "position_ids": BatchKey(np.int32, 0),  # from 0 in each example
    "segment_ids": BatchKey(np.int32, 0),  # 1, 2, ... within a row
    "source_ids": BatchKey(np.int32, -1),  # in a mixture, the index of the example's source in `Corpus.sources`
    # With images: how much of the first axis of each processor array a row owns, the arrays sorted by name.
    MEDIA_SIZES: BatchKey(np.int32, 0, "rows"),
}
