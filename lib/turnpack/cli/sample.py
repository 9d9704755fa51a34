"""The examples that `turnpack inspect` shows, made without reading the rest of the data."""

from collections.abc import Iterator
from typing import Any

from turnpack.chat.format import ChatFormat
from turnpack.corpus.build.prepare import prepare
from turnpack.corpus.corpus import Corpus
from turnpack.errors import DataError
from turnpack.rows.readers.open_rows import open_rows
from turnpack.rows.readers.reader import Reader
from turnpack.rows.readers.row_blocks import Block

_ROWS_READ = 100


def sample(data: Any, chat: ChatFormat, start: int, count: int, options: dict[str, Any]) -> Corpus:
    """Prepares rows from `start` on: more than are shown, so that a fault near them is found too."""
    reading = {name: options[name] for name in ("split", "config", "revision", "maker", "columns", "encoding")}
    whole, stop = open_rows(data, **reading), start + max(count, _ROWS_READ)

    class Part(Reader):
        def blocks(self, *, lazy: bool = False) -> Iterator[Block]:
            blocks = list(whole.between(start, stop))
            if not blocks and (rows := sum(map(len, whole.blocks()))):
                raise DataError(f"--start is {start:,}, but the last row is {rows - 1:,}. Lower it.", reason="no rows")
            return iter(blocks)

    return prepare(Part(whole.read), chat, **options)
