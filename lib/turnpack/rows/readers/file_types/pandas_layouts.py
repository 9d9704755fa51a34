"""Tables as pandas writes and reads them: the layouts of `to_json`, and CSV with a Hub card's options."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import IO, Any

from turnpack.errors import DataError
from turnpack.rows.formats.registry import column_name
from turnpack.rows.readers.file_types.text_encoding import undecoded
from turnpack.rows.readers.row_blocks import BLOCK_ROWS, Block, object_blocks

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_NO_LABELS = frozenset({"role", "content", "from", "value", "type", "chosen", "rejected"})  # keys within one row


def json_frame_rows(table: Mapping[str, Any], expected: Collection[str]) -> Iterator[Any] | None:
    """The rows of `to_json`'s orients `columns`, `index` and `split`; `None` if the object is something else."""
    if isinstance(columns := table.get("columns"), list) and isinstance(table.get("data"), list):
        return (_split_row(columns, cells) for cells in table["data"])
    if not all(isinstance(cells, dict) and cells for cells in table.values()):
        return None
    inner = dict.fromkeys(key for cells in table.values() for key in cells)
    is_full = all(len(cells) == len(inner) for cells in table.values())

    def are_columns(names: Iterable[str]) -> bool:
        return any(column_name(name).lower() in expected for name in names)

    def are_labels(names: Collection[str]) -> bool:
        return not are_columns(names) and _NO_LABELS.isdisjoint(names)

    if all(map(_NUMBER.fullmatch, inner)) or (is_full and are_columns(table) and are_labels(inner)):
        return ({name: cells.get(label) for name, cells in table.items()} for label in inner)
    if all(map(_NUMBER.fullmatch, table)) or (is_full and are_columns(inner) and are_labels(table)):
        return iter(table.values())
    return None


def _split_row(columns: list[Any], cells: Any) -> Any:
    names = list(map(str, columns))
    if isinstance(cells, list) and len(cells) == len(names) == len(set(names)):
        return dict(zip(names, cells, strict=True))
    text = "The row needs one cell for each name in `columns`, and those names must differ. Correct it."
    return DataError(text, reason="wrong type")


def card_csv_blocks(stream: IO[bytes], name: str, options: Mapping[str, Any]) -> Iterator[Block]:
    """`datasets` reads with the same function, but would turn `007` into 7 and `NA` into nothing."""
    import pandas as pd

    as_text = {"dtype": object, "keep_default_na": False, "encoding_errors": "surrogateescape"}
    try:
        with pd.read_csv(stream, **as_text | dict(options), chunksize=BLOCK_ROWS) as frames:
            rows = (row for frame in frames for row in frame.to_dict("records"))
            yield from object_blocks(map(_text_row, rows), name)
    except DataError:
        raise
    except (ValueError, TypeError) as error:
        text = f"Cannot read {name} with its card's options {dict(options)}: {error} Correct the card or the file."
        raise DataError(text, reason="invalid CSV") from None


def _text_row(row: Mapping[Any, Any]) -> Any:
    cells = {str(name): cell if isinstance(cell, str) else "" for name, cell in row.items()}
    return next(filter(None, map(undecoded, cells.values())), cells)
