"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import io
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import IO, Any

from turnpack.errors import DataError
from turnpack.rows.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, Objects
from turnpack.rows.json_files import not_utf8
from turnpack.rows.limits import MAX_ROW_BYTES, too_large
from turnpack.values import Origin

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 20  # lines


def csv_blocks(stream: IO[bytes], name: str, expected: Collection[str]) -> Iterator[Block]:
    """`expected` are lower-case column names, by which the header and its separator are recognised."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    text = _lines(io.TextIOWrapper(stream, "utf-8-sig"))
    rows: list[Any] = []
    lines: list[int] = []
    line, count, size = 1, 0, 0
    try:
        head = list(itertools.islice(text, _HEADER_WITHIN))
        above, separator = _header(head, expected)
        reader = csv.reader(itertools.chain(head[above:], text), delimiter=separator, strict=True)
        line = above + 1
        header = _names(next(reader, []))
        line = above + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append(_row(header, cells, separator))
                lines.append(line)
                count, size = count + 1, size + sum(map(len, cells))
            line = above + reader.line_num + 1
            if len(rows) == BLOCK_ROWS or size >= BLOCK_BYTES:
                yield Block(Objects(rows, size), name, lines)
                rows, lines, size = [], [], 0
    except UnicodeDecodeError as error:
        raise not_utf8(error).at(Origin(count, name, line)) from None
    except csv.Error as error:
        why = f"The row cannot be read ({error}). Put a cell that holds a quote in quotes, and double that quote."
        raise DataError(why, reason="invalid CSV", origin=Origin(count, name, line)) from None
    except DataError as error:
        raise error.at(Origin(count, name, line)) from None
    if rows:
        yield Block(Objects(rows, size), name, lines)


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_ROW_BYTES + 1):
        if len(line) > MAX_ROW_BYTES:
            raise too_large()
        yield line


def _header(head: Sequence[str], expected: Collection[str]) -> tuple[int, str]:
    """The header's line and separator: where most expected names stand, else the first line of many cells."""
    best, found = (-1, 0, 0, 0), (0, ",")
    for separator in _SEPARATORS:
        titles_only = True
        for number, line in enumerate(head):
            cells = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=separator), [])]
            cells = [cell for cell in cells if cell and not cell.startswith("sep=")]
            known = len({cell for cell in cells if cell in expected})
            rank = (known, known > 0 or len(cells) > 1, -number, len(cells))
            if cells and (titles_only or known > 1) and rank > best:
                best, found = rank, (number, separator)
            titles_only &= len(cells) < 2
    return found


def _names(cells: Sequence[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    lower = [name.lower() for name in names]
    if twice := [name for name in lower if name and lower.count(name) > 1]:
        raise DataError(f"The header has two columns named {twice[0]!r}. Rename one.", reason="invalid CSV")
    return names


def _row(header: Sequence[str], cells: Sequence[str], separator: str) -> dict[str, str] | DataError:
    if any(cells[len(header) :]) or any(header[len(cells) :]):
        return DataError(
            f"The row has {len(cells)} cells and the header has {len(header)}. Give it a cell for each column, "
            f"and put a cell that holds {separator!r} or a line break in quotes.",
            reason="invalid CSV",
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}
