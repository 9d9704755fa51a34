"""`extras=`: columns whose numbers travel with the tokens."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from turnpack.errors import DataError
from turnpack.fields import Extras, as_numbers
from turnpack.keys import is_reserved
from turnpack.rows.coerce import as_array, is_blank
from turnpack.rows.formats.registry import COLUMNS
from turnpack.rows.formats.row_format import CHOSEN, REJECTED
from turnpack.rows.formats.token_ids import TOKEN_COLUMNS
from turnpack.rows.limits import listed, parse_json
from turnpack.rows.makers.renaming import with_ids_alone
from turnpack.rows.messages.weights import ROW_WEIGHTS, as_number
from turnpack.values import PlacedRow

BAD_EXTRA = "bad extra"
_READ = COLUMNS | TOKEN_COLUMNS | {*ROW_WEIGHTS, *CHOSEN, *REJECTED}


def without_extras(row: Mapping[str, Any], names: Sequence[str]) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """The row that is left to be normalised, and the cells of these columns.

    Extras lie on a row's own ids, so text that stands beside ids is not read.
    """
    if not names:
        return row, {}
    for name in names:
        if is_reserved(name) or name in _READ:
            owner = "one of the Batch's own keys" if is_reserved(name) else "a column that says what is trained"
            raise DataError(
                f"The extra {name!r} has the name of {owner}. Rename it with columns={{'my_{name}': {name!r}}}, and "
                "give that name in extras=.",
                reason=BAD_EXTRA,
            )
    rest = with_ids_alone({name: cell for name, cell in row.items() if name not in names})
    extras = {name: row[name] for name in names if name in row}
    return (PlacedRow(rest, row.origin) if isinstance(row, PlacedRow) else rest), extras


def extras_in(conversation: Mapping[str, Any], names: Sequence[str]) -> Extras:
    """These columns as int32 or float32 arrays. Their lengths are checked once the tokens are known."""
    extras = {}
    for name in names:
        if is_blank(cell := conversation.get(name)):
            others = listed(key for key, other in conversation.items() if not is_blank(other) and key != name)
            text = f"The row has no value for the extra {name!r}. Give every row one. Its columns are: {others}."
            raise DataError(text, reason="missing column")
        try:
            extras[name] = as_numbers(name, _plain(cell, name))
        except ValueError as error:
            raise DataError(error.args[0], reason=BAD_EXTRA) from None
        if extras[name].ndim > 2 or 0 in extras[name].shape[1:]:
            text = f"The extra {name!r} has the shape {extras[name].shape}. Give it (), (tokens,) or (tokens, k)."
            raise DataError(text, reason=BAD_EXTRA)
    return extras


def _plain(cell: Any, name: str) -> Any:
    """A number or lists of them, from the text of a CSV file, from a tensor, or from pandas' array of arrays."""
    if not isinstance(cell, str):
        with contextlib.suppress(ValueError):  # `as_numbers` says what is wrong
            return as_array(cell)
        return cell
    if cell.lstrip().startswith("["):
        return parse_json(cell, f"The extra {name!r}")
    if (number := as_number(cell)) is None:
        return cell
    return int(number) if cell.strip().lstrip("+-").isalnum() and number % 1 == 0 else number
