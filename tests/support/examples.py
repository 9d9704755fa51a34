"""Examples whose tokens say which example they are, so that a batch can be read back."""

import numpy as np

from turnpack import Example


def numbered(lengths):
    """Token `t` of example `i` is `1000 * (i + 1) + t`. The second half of each is trained."""
    return [
        Example(1000 * (index + 1) + np.arange(length), np.arange(length) >= max(length // 2, 1))
        for index, length in enumerate(lengths)
    ]


def random_examples(count, longest=12, seed=0):
    return numbered(np.random.default_rng(seed).integers(2, longest + 1, count))


def rows_of(batch):
    """The numbers of the examples in each row."""
    firsts = (batch["position_ids"] == 0) & (batch["segment_ids"] > 0)
    return [(tokens[first] // 1000 - 1).tolist() for tokens, first in zip(batch["tokens"], firsts, strict=True)]


def order_of(batches):
    return [number for batch in batches for row in rows_of(batch) for number in row]
