"""Excel's workbooks, through openpyxl. Every cell becomes text, as in a CSV file."""

import contextlib
import datetime
import decimal
import functools
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any

import openpyxl
from openpyxl.cell.read_only import EmptyCell
from openpyxl.utils.escape import unescape

from turnpack.errors import DataError
from turnpack.rows.formats.registry import LISTS
from turnpack.rows.readers.file_types.table_headers import (
    HEADER_WITHIN,
    Candidate,
    Record,
    candidates,
    table_blocks,
    trimmed,
)
from turnpack.rows.readers.row_blocks import Block
from turnpack.rows.readers.splits import in_split, log_unread

MAX_UNPACKED_BYTES = 2**30
_ADVICE = "Name the column in the header, or clear the cell."
_CONTROL = re.compile("_x00[01][0-9A-F]_")  # how a workbook's XML spells control characters
_DIGITS = re.compile(r"(0+)(?:\.(0+))?(%?)")
_PRECISION = decimal.Context(prec=15)  # Excel's own


def workbook_blocks(stream: IO[bytes], name: str, expected: Collection[str], split: str | None) -> Iterator[Block]:
    """The sheets that hold rows, in turn. `split` chooses among them as among the files of a folder."""
    with _faults(name):
        with zipfile.ZipFile(stream) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                text = f"{name} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20:,} MiB. Save it as CSV."
                raise DataError(text, reason="too large")
        book = _load(stream, data_only=True)
        formulas = _Formulas(functools.cache(lambda: _load(stream, data_only=False)))
        headers = _headers(book, name, expected)
        for title, header in in_split(list(headers.items()), split, name) if headers else ():
            records = _records(book[title], header.line + 1, formulas)
            yield from table_blocks(records, f"{name}[{title}]" if len(book.worksheets) > 1 else name, _ADVICE)


def _load(stream: IO[bytes], data_only: bool) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of styles and extensions, which hold no cells
        book = openpyxl.load_workbook(stream, read_only=True, data_only=data_only, keep_links=False)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some writers state too small a range, which would cut the rows off
    return book


def _headers(book: Any, name: str, expected: Collection[str]) -> dict[str, Candidate]:
    """The header of each sheet that holds rows. Where none has expected names, the widest header stands for them."""
    found = {sheet.title: header for sheet in book.worksheets if (header := _header(sheet, expected))}
    hidden = [title for title in found if book[title].sheet_state != "visible"]
    log_unread(name, hidden, "a hidden sheet is not read. Unhide it if it holds rows")
    found = {title: header for title, header in found.items() if title not in hidden}
    best = max(found.values(), key=lambda header: (header.known, len(header.names)), default=None)

    def holds_rows(header: Candidate) -> bool:
        if best is None or not best.known:
            return best is not None and sorted(header.names) == sorted(best.names)
        return header.known >= min(best.known, 2) or any(column in LISTS for column in header.names)

    others = [title for title, header in found.items() if not holds_rows(header)]
    log_unread(name, others, "such a sheet lacks the header of the others. Give it one if it holds rows")
    return {title: header for title, header in found.items() if title not in others}


def _header(sheet: Any, expected: Collection[str]) -> Candidate | None:
    """Cells need no separator to be found, so even a title such as `Conversations` gives way to a fuller line."""
    rows = enumerate([_text(cell) for cell in row] for row in sheet.iter_rows())
    head = list(itertools.islice(((line, cells) for line, cells in rows if trimmed(cells)), HEADER_WITHIN))
    found = candidates((cells for _, cells in head), expected)
    best = max(found, key=lambda one: (one.known > 0 and len(one.names) > 1, one.rank), default=None)
    return best and best._replace(line=head[best.line][0])


class _Formulas:
    """openpyxl gives a formula's saved result or the formula, never both. Most workbooks need only the results."""

    def __init__(self, book: Callable[[], Any]) -> None:
        self._book = book
        self._places: dict[str, set[str]] = {}

    def __contains__(self, cell: Any) -> bool:
        if (title := cell.parent.title) not in self._places:
            cells = itertools.chain.from_iterable(self._book()[title].iter_rows())
            self._places[title] = {other.coordinate for other in cells if other.data_type == "f"}
        return cell.coordinate in self._places[title]


def _records(sheet: Any, first: int, formulas: _Formulas) -> Iterator[Record]:
    width = 0
    for line, row in enumerate(sheet.iter_rows(min_row=first), first):
        cells = list(map(_text, row))
        width = width or len(trimmed(cells))
        fault = next(filter(None, (_fault(cell, formulas) for cell in row)), None)
        yield line, fault or cells + [""] * (width - len(cells))


def _fault(cell: Any, formulas: _Formulas) -> DataError | None:
    if cell.data_type == "e":
        return DataError(f"The cell {cell.coordinate} holds the error {cell.value}. Correct it.", reason="bad cell")
    if cell.value is None and cell.data_type == "n" and not isinstance(cell, EmptyCell) and cell in formulas:
        return DataError(
            f"The cell {cell.coordinate} is a formula without a saved result. Open the workbook in a spreadsheet "
            "program and save it. If it is text that starts with =, store it as text.",
            reason="bad cell",
        )
    return None


def _text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            return _CONTROL.sub(lambda found: unescape(found[0]), value).replace("\r\n", "\n")
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, cell.number_format)
        case datetime.datetime() if value.time() == datetime.time():
            return str(value.date())
        case datetime.timedelta():
            minutes, seconds = divmod(round(abs(value).total_seconds()), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        case _:
            return str(value)


def _number(value: float, layout: str | None) -> str:
    """With the zeros and the percent sign that the cell shows, but never rounded."""
    number = (
        decimal.Decimal(value) if isinstance(value, int) else _PRECISION.create_decimal(value).normalize(_PRECISION)
    )
    zeros, decimals, percent = shown.groups("") if (shown := _DIGITS.fullmatch(layout or "")) else ("", "", "")
    whole, _, fraction = f"{number.scaleb(2 * len(percent)).copy_abs():f}".partition(".")
    fraction = fraction.ljust(len(decimals), "0")
    return "-" * (number < 0) + whole.zfill(len(zeros)) + "." * bool(fraction) + fraction + percent


@contextlib.contextmanager
def _faults(name: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (zipfile.BadZipFile, LookupError, ValueError, TypeError, SyntaxError) as error:
        text = f"{name} is not a whole workbook ({error}). Save it again without a password, or as .csv or .jsonl."
        raise DataError(text, reason="unreadable file") from error
