"""Which examples `turnpack inspect` and the page of `turnpack stats` show."""

from collections.abc import Iterator

import numpy as np

from turnpack.cli.inputs import Rows
from turnpack.corpus.build.prepare import prepare
from turnpack.corpus.corpus import Corpus, selection_of
from turnpack.errors import DataError
from turnpack.rows.readers.reader import Reader
from turnpack.rows.readers.row_blocks import Block
from turnpack.values import Example

_ROWS_READ = 100


def prepare_some(rows: Rows, start: int, count: int) -> Corpus:
    """Prepares rows from `start` on: more than are shown, so that a fault near them is found too."""
    whole, stop = rows.reader, start + max(count, _ROWS_READ)

    class Part(Reader):
        def blocks(self, *, lazy: bool = False) -> Iterator[Block]:
            blocks = list(whole.between(start, stop))
            if not blocks and (total := sum(map(len, whole.blocks()))):
                raise DataError(f"--start is {start:,}, but the last row is {total - 1:,}. Lower it.", reason="no rows")
            return iter(blocks)

    return prepare(Part(whole.read), rows.chat, **rows.options)


def of_each_source(corpus: Corpus, start: int, count: int) -> list[Example]:
    """`count` examples of each source from its `start`th on, and the rest of the last one's preference group."""
    ids = selection_of(corpus).source_ids
    sources = [range(len(corpus))] if ids is None else [np.flatnonzero(ids == n) for n in range(len(corpus.sources))]
    if start >= (most := max(map(len, sources))):
        raise DataError(f"--start is {start:,}, but the last example is {most - 1:,}. Lower it.", reason="no rows")
    examples = []
    for indices in sources:
        chosen = [corpus[int(index)] for index in indices[start : start + count]]
        last = chosen[-1].preference if chosen else None
        rest = last.size - last.place - 1 if last else 0
        examples += [*chosen, *(corpus[int(index)] for index in indices[start + count : start + count + rest])]
    return examples
