"""`columns=`: gives a row's columns the names that turnpack knows."""

from collections.abc import Collection, Mapping
from typing import Any

from turnpack.errors import DataError
from turnpack.rows.formats.registry import COLUMNS, FORMATS, LISTS, TURN_COLUMNS, column_name
from turnpack.rows.formats.token_ids import IDS, has_ids
from turnpack.rows.limits import listed

_SHAPES = [row_format.columns for row_format in FORMATS if row_format.chosen_by_name]
_TEXT_COLUMNS = TURN_COLUMNS | {"text"}


def renamed(row: Mapping[str, Any], columns: Mapping[str, str], *, choose_shape: bool) -> dict[str, Any]:
    """A column that would hide a named one, by its name or as part of another shape, is kept as `original_*`."""
    sources = dict(_source(row, ours, theirs) for ours, theirs in columns.items())
    others = {name: cell for name, cell in row.items() if name not in sources.values()}
    hidden = sources.keys() | (_rivals(sources, set(map(column_name, others))) if choose_shape else set())
    return _set_aside(others, hidden) | {ours: row[theirs] for ours, theirs in sources.items()}


def with_ids_alone(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """If the row has token ids, the text that would win over them is kept as `original_*`."""
    return _set_aside(row, _TEXT_COLUMNS) if has_ids(row) else row


def _set_aside(cells: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {f"original_{name}" if column_name(name) in names else name: cell for name, cell in cells.items()}


def _source(row: Mapping[str, Any], ours: str, theirs: str) -> tuple[str, str]:
    if (name := _find(row, theirs)) is not None:
        return column_name(ours), name
    if theirs in COLUMNS and ours not in COLUMNS and (name := _find(row, ours)) is not None:
        return theirs, name  # written as for pandas' `rename`, and it can mean nothing else
    raise DataError(
        f"columns= takes {ours!r} from {theirs!r}, but the row has {listed(row)}. Correct the name, or give "
        "every row that column.",
        reason="missing column",
    )


def _find(row: Mapping[str, Any], name: str) -> str | None:
    if name in row:
        return name
    return next((key for key in row if str(key).strip().lower() == name.strip().lower()), None)


def _rivals(named: Collection[str], others: set[str]) -> frozenset[str]:
    """The columns that could make the row pass for another shape than the one that was named."""
    chosen = [shape for shape in _SHAPES if others.union(named).issuperset(shape) and set(shape) & set(named)]
    if not chosen:
        return frozenset()
    shape = max(chosen, key=lambda shape: len(set(shape) & set(named)))
    if shape[0] in LISTS:
        return frozenset(LISTS).difference(shape)
    if shape[0] in IDS:
        return _TEXT_COLUMNS
    return TURN_COLUMNS.difference(shape, ["input"] if shape[0] == "instruction" else [])
