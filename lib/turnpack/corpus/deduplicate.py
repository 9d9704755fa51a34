"""A corpus without its repeats. It refers to the examples that it keeps, and copies none."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from turnpack.corpus.corpus import Corpus, selection_of
from turnpack.corpus.report import FIRST_ROWS, Count, Report, combined
from turnpack.corpus.selection import Selection
from turnpack.values import Ints

DUPLICATE = "duplicate"
_log = logging.getLogger("turnpack")


@overload
def deduplicate(corpus: Corpus) -> Corpus: ...


@overload
def deduplicate(corpus: Mapping[str, Corpus]) -> dict[str, Corpus]: ...


def deduplicate(corpus: Corpus | Mapping[str, Corpus]) -> Corpus | dict[str, Corpus]:
    """Keeps the first of equal examples, or of equal groups. The report counts the others' rows as `"duplicate"`.

    Examples are equal if they train the same: they have the same tokens, weights, extras and media. Given several
    corpora by name, it gives them back by name, each without what an earlier one holds too.

    >>> from turnpack import Example
    >>> twice = Corpus.from_examples([Example([5, 6, 2], [0, 1, 1])] * 2)
    >>> print(deduplicate(twice).report.dropped["duplicate"].first)
    row 1: It repeats row 0.
    """
    if not isinstance(corpus, Mapping):
        return deduplicate({"": corpus})[""]
    tables = {name: selection_of(one) for name, one in corpus.items()}
    starts = np.cumsum([0, *map(len, tables.values())])
    keys = np.concatenate([np.zeros(0, np.uint64), *map(_keys, tables.values())])
    _, firsts, classes = np.unique(keys, return_index=True, return_inverse=True)
    originals = firsts[classes]

    def place(index: int) -> str:
        number = int(starts.searchsorted(index, "right")) - 1
        name, table = list(tables.items())[number]
        return ", ".join(filter(None, [name, str(table[index - starts[number]].origin)]))

    results = {}
    for (name, table), start in zip(tables.items(), starts.tolist(), strict=False):
        own = originals[start : start + len(table)]
        kept = own == np.arange(start, start + len(table))
        if kept.all():
            results[name] = corpus[name]
            continue
        accounts = _accounts(table, kept, lambda index: f"{table[index].origin}: It repeats {place(own[index])}.")  # noqa: B023
        results[name] = Corpus(dataclasses.replace(table.select(np.flatnonzero(kept)), accounts=accounts))
        _log.warning(
            "deduplicate dropped %s of the %s examples%s.",
            f"{(~kept).sum():,}",
            f"{len(kept):,}",
            name and f" of {name!r}",
        )
    return results


def _keys(table: Selection) -> NDArray[np.uint64]:
    return table.index_column("checksums").astype(np.uint64)


def _accounts(table: Selection, kept: NDArray[np.bool_], explain: Any) -> Report:
    rows: Ints = table.column(lambda shard: np.array([entry.row for entry in shard.metadata], np.int64))
    _, owners = np.unique(rows, return_inverse=True)
    stays = np.bincount(owners, kept) > 0
    parts = [table.accounts]
    for kind, chosen in ("cut", ~kept & stays[owners]), ("dropped", ~stays[owners]):
        if chosen.any():
            own = np.unique(rows[chosen])
            count = Count(len(own), tuple(own[:FIRST_ROWS].tolist()), explain(int(chosen.argmax())))
            parts.append(Report(**{kind: {DUPLICATE: count}}))
    return combined(parts)
