"""CSV and tab-separated text as spreadsheets save them, and where any table's header is. Every cell stays text."""

import collections
import functools
import importlib.util
import io
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, TypeAlias

from turnpack.errors import DataError
from turnpack.formats.ordinary import column_name
from turnpack.limits import MAX_ROW_BYTES, MAX_VALUES, brief, too_large, too_many_values
from turnpack.read.row_blocks import BLOCK_ROWS, Block, Objects, in_blocks, object_blocks, undecoded
from turnpack.values import Origin

_SEPARATORS = ",\t;|"
_HEADER_BYTES = 2**16
_QUOTE_IT = "Put a cell that holds a quote in quotes, and double that quote."
Record: TypeAlias = tuple[int, list[str] | DataError]
"""A row's first line, and its cells or its fault."""

HEADER_WITHIN = 20  # lines


class Candidate(NamedTuple):
    """A line that may be the header, from 0, its names in lower case, and how many of them are expected."""

    line: int
    names: list[str]
    known: int

    @property
    def rank(self) -> tuple[int, ...]:
        """The best is the first line with expected names, else the first of several cells."""
        return self.known > 0, self.known > 0 or len(self.names) > 1, -self.line, self.known, len(self.names)


def csv_blocks(
    stream: IO[bytes], name: str, expected: Collection[str], kind: str, separator: str | None
) -> Iterator[Block]:
    """The header and its separator are recognised by the `expected` names; in a tie, the `kind`'s usual one wins."""
    text = _lines(io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape"), name)  # a bad byte is its row's fault
    head = list(itertools.islice(text, HEADER_WITHIN))
    if not head:
        return
    usual = "," if kind == "csv" else "\t"
    header, separator = _find_header(head, expected, separator or usual + _SEPARATORS)
    if kind == "txt" and not header.known and (separator != "\t" or len(header.names) < 2):
        raise DataError(
            f"{name} is read as a table with tabs between its cells, but has no such header. Give it one. For prose, "
            'write JSON Lines such as {"text": "..."}; for JSON, end the name in .jsonl.',
            reason="unknown format",
        )
    first = head[header.line]
    spaced = first.count(f"{separator} ") == first.count(separator) > 0  # typed as "a, b"
    lines = itertools.chain(head[header.line :], text)
    reader = functools.partial(_csv().reader, delimiter=separator, strict=True, skipinitialspace=spaced)
    records = _records(lines, reader, name, header.line + 1, has_tabs=separator == "\t")
    advice = f"Give it a cell for each column, and put a cell that holds {separator!r} or a line break in quotes."
    yield from table_blocks(records, name, advice)


@functools.cache
def _csv() -> Any:
    """Python's CSV reader, loaded once more: the limit on a cell's size belongs to the module, which others share."""
    spec: Any = importlib.util.find_spec("_csv")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.field_size_limit(MAX_ROW_BYTES)
    return module


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(functools.partial(text.readline, MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise too_large().at(Origin(0, name, number))
        if len(line) > MAX_VALUES and max(map(line.count, _SEPARATORS)) > MAX_VALUES:
            raise too_many_values("The line").at(Origin(0, name, number))
        yield line


def _find_header(head: Sequence[str], expected: Collection[str], separators: str) -> tuple[Candidate, str]:
    def cells(line: str, separator: str) -> list[str]:
        return next(_csv().reader([line[:_HEADER_BYTES]], delimiter=separator, skipinitialspace=True), [])

    found = (
        (candidate, separator)
        for separator in dict.fromkeys(separators)
        for candidate in candidates((cells(line, separator) for line in head), expected)
    )
    return max(found, key=lambda entry: entry[0].rank, default=(Candidate(0, [], 0), separators[0]))


def _records(lines: Iterator[str], reader: Any, name: str, line: int, *, has_tabs: bool) -> Iterator[Record]:
    """Most programs that write tabs quote nothing. So there a line stands as it is, if only that fills each column."""
    lines, ahead = itertools.tee(lines)
    rows, width = reader(ahead), 0
    searched = 0  # up to this line for a closing quote. To search again from each would take quadratic time
    while text := next(lines, ""):
        cells, count = _next_row(rows)
        is_unfit = has_tabs and (isinstance(cells, DataError) or not fits(cells, width or len(cells)))
        if is_unfit and (count == 1 or line >= searched):
            plain = next(reader([text], quotechar=None, quoting=_csv().QUOTE_NONE))
            if fits(plain, width or len(plain)):
                lines, ahead = itertools.tee(lines)
                rows, cells, count, searched = reader(ahead), plain, 1, max(searched, line + count - 1)
        if count > 1:
            text += "".join(itertools.islice(lines, count - 1))
            if isinstance(cells, DataError):  # an open quote may have swallowed any number of rows
                raise cells.at(Origin(0, name, line))
            if has_tabs and not is_unfit and _are_whole_rows(text, width):
                raise DataError(
                    f"A quote opens here and closes on line {line + count - 1}, but each of these lines is also a "
                    f"whole row. If they are one row, save the file with commas. If not, mend both lines: {_QUOTE_IT}",
                    reason="invalid CSV",
                    origin=Origin(0, name, line),
                )
        yield line, undecoded(text) or cells
        width = width or (len(trimmed(cells)) if isinstance(cells, list) else 0)
        line += count


def _next_row(rows: Any) -> tuple[list[str] | DataError, int]:
    """Its cells or its fault, and the number of its lines."""
    before = rows.line_num
    try:
        return next(rows), rows.line_num - before
    except _csv().Error as error:
        return DataError(f"The row cannot be read ({error}). {_QUOTE_IT}", reason="invalid CSV"), rows.line_num - before


def _are_whole_rows(text: str, width: int) -> bool:
    """Doubled quotes show a writer that quotes, and a tab at a line's start is that of an indented text."""
    rows = (line.split("\t") for line in text.split("\n") if line.strip())
    return width > 1 and all(len(cells) == width and cells[0].strip() for cells in rows) and '""' not in text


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


def candidates(head: Iterable[Sequence[str]], expected: Collection[str]) -> Iterator[Candidate]:
    """The lines that have only titles above them, or several expected names."""
    titles_only = True
    for line, cells in enumerate(head):
        names = [column_name(cell).lower() for cell in trimmed(cells) if cell and not cell.lower().startswith("sep=")]
        known = len({name for name in names if name in expected})
        if names and (titles_only or known > 1):
            yield Candidate(line, names, known)
        titles_only &= len(names) < 2


def trimmed(cells: Sequence[str]) -> list[str]:
    """Without the space around each cell, and without the empty cells at the end."""
    names = [cell.removeprefix("\ufeff").strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def fits(cells: Sequence[str], width: int) -> bool:
    return len(cells) == width or (len(cells) > width and not any(map(str.strip, cells[width:])))


def table_blocks(records: Iterator[Record], name: str, advice: str) -> Iterator[Block]:
    """The first record is the header. `advice` is for a row with too few or too many cells."""
    header = _header(*next(records), name)
    for some in in_blocks(_rows(records, header, advice), operator.itemgetter(2)):
        lines, rows, sizes = map(list, zip(*some, strict=True))
        yield Block(Objects(rows, sum(sizes)), name, lines)


def _rows(records: Iterable[Record], header: list[str], advice: str) -> Iterator[tuple[int, Any, int]]:
    """The line, the row and the size of each record that is not a filler."""
    for line, cells in records:
        if isinstance(cells, DataError):
            yield line, cells, 0
        elif not _is_filler(cells, header):
            if fits(cells, len(header)):
                row: Any = dict(zip(header, cells, strict=False))
                row.pop("", None)
            else:
                text = f"The row has {len(cells)} cell(s) and the header has {len(header)}. {advice}"
                row = DataError(text, reason="invalid CSV")
            yield line, row, sum(map(len, cells))


def _is_filler(cells: list[str], header: list[str]) -> bool:
    """Whether the record is empty, or the header of a joined file. Its first cell nearly always tells."""
    if cells and cells[0].removeprefix("\ufeff").strip() not in ("", *header[:1]):
        return False
    names = trimmed(cells)
    return not names or (len(names) > 1 and names == header)


def _header(line: int, cells: list[str] | DataError, file: str) -> list[str]:
    if isinstance(cells, DataError):
        raise cells.at(Origin(0, file, line))
    names = trimmed(cells)
    if twice := [name for name, count in collections.Counter(map(str.lower, names)).items() if name and count > 1]:
        text = f"The header has two columns named {brief(twice[0])}. Rename one."
        raise DataError(text, reason="invalid CSV", origin=Origin(0, file, line))
    return names
