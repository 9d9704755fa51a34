"""Train, validation and test parts of a corpus. They refer to its examples, and copy none."""

import logging
from typing import NamedTuple

import numpy as np

from turnpack.batching.plan.draws import uniform
from turnpack.corpus.corpus import Corpus, selection_of
from turnpack.errors import require_count

_log = logging.getLogger("turnpack")


class Splits(NamedTuple):
    train: Corpus
    validation: Corpus
    test: Corpus


def split(corpus: Corpus, *, validation: float = 0.05, test: float = 0.0, seed: int = 0) -> Splits:
    """Train, validation and test parts, each with about its share of the rows.

    A row's side follows from what it says and the seed alone. So it stays there when the data grows or is
    reordered, and all its examples and any duplicates of it are on the same side.
    """
    whole = selection_of(corpus)
    require_count("seed", seed, 0)
    if not (validation >= 0 and test >= 0 and validation + test < 1):
        raise ValueError(f"validation={validation} and test={test} must be shares from 0 that add up to less than 1.")
    draws = uniform(whole.index_column("row_keys"), f"split {seed}")
    in_validation, in_test = draws < validation, draws >= 1 - test
    parts = Splits(
        *(Corpus(whole.select(np.flatnonzero(side))) for side in (~in_validation & ~in_test, in_validation, in_test))
    )
    for name, part, share in zip(Splits._fields, parts, (1, validation, test), strict=True):
        if share and not len(part):
            _log.warning("No row of %d examples fell into the %s part. Give it a larger share.", len(corpus), name)
    return parts
