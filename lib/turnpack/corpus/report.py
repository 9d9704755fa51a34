"""What became of every row."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from turnpack.errors import Argument, Explanation, arguments_in
from turnpack.tokens.truncate import Overflow
from turnpack.values import Ints

FIRST_ROWS = 5
KINDS_IN_A_CORPUS, KINDS_IN_A_SHARD = 50, 500
_NAME = re.compile(r"""['"`<\d].*""", re.DOTALL)  # the part of a note's kind that is the name of a key or column
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class Count:
    """How many rows share a reason, the first few, what was said of the first, and a value of an unused field."""

    count: int
    rows: tuple[int, ...]
    first: str
    sample: str = ""

    def __add__(self, other: "Count") -> "Count":
        return Count(self.count + other.count, (self.rows + other.rows)[:FIRST_ROWS], self.first, self.sample)


@dataclass(frozen=True)
class Report:
    """`rows_read` is `rows_kept + rows_cut + rows_dropped`. Print it, or use `as_dict`.

    A part from `split` or a mixture has its own examples and tokens, and the rows of all that it came from.

    Attributes:
        rows_read: Rows in the source.
        cut: By reason, rows of which only a part is trained.
        dropped: By reason, rows that gave no example.
        notes: By kind, rows that are trained and have something to know about. Beyond the 50 most frequent, unused
            keys and columns are counted together as `(other names)`, where a row can count twice.
        tokenizers: How many renderings each tokenizer did.
        examples: Examples in the corpus; a row can give several.
        tokens: Tokens in them.
        trained_tokens: Those with a weight.
        lengths: The examples' `min`, `p50`, `p90`, `p99` and `max` length.
        sources: For a mixture, the figures of each source by its name.
        overflow: What `max_len` has cost, by which `prepare` judges it.
        samples: For one shard, the values of its unused fields, by which `prepare` judges those.
    """

    rows_read: int = 0
    cut: Mapping[str, Count] = field(default_factory=dict)
    dropped: Mapping[str, Count] = field(default_factory=dict)
    notes: Mapping[str, Count] = field(default_factory=dict)
    tokenizers: Mapping[str, int] = field(default_factory=dict)
    examples: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    lengths: Mapping[str, int] = field(default_factory=dict)
    sources: Mapping[str, "SourceReport"] = field(default_factory=dict)
    overflow: Overflow = field(default_factory=Overflow, repr=False)
    samples: Sequence[Sequence[Any]] = field(default=(), repr=False, compare=False)

    @property
    def rows_kept(self) -> int:
        """Rows that are there whole."""
        return self.rows_read - self.rows_cut - self.rows_dropped

    @property
    def rows_cut(self) -> int:
        return sum(entry.count for entry in self.cut.values())

    @property
    def rows_dropped(self) -> int:
        return sum(entry.count for entry in self.dropped.values())

    @property
    def trained_share(self) -> float:
        return self.trained_tokens / max(self.tokens, 1)

    def as_dict(self) -> dict[str, Any]:
        """Everything, as JSON values."""
        derived = ("rows_read", "rows_kept", "rows_cut", "rows_dropped", "trained_share")
        values = {name: getattr(self, name) for name in derived} | dataclasses.asdict(self, dict_factory=_plain)
        del values["sources"], values["overflow"], values["samples"]
        if self.sources:
            values["sources"] = {name: own.as_dict() for name, own in self.sources.items()}
        return values

    def __str__(self) -> str:
        lines = [
            f"{self.rows_read:,} rows read: {self.rows_kept:,} kept whole, {self.rows_cut:,} cut, "
            f"{self.rows_dropped:,} dropped"
        ]
        for kind, counts in ("cut", self.cut), ("dropped", self.dropped), ("note", self.notes):
            for reason, entry in counts.items():
                rows = ", ".join(map(str, entry.rows)) + ", ..." * (entry.count > len(entry.rows))
                lines.append(
                    f"  {kind}, {reason}: {entry.count:,} (row {rows})"
                    + f", such as {entry.sample}" * bool(entry.sample)
                )
                lines += [f"    {entry.first}"] * bool(entry.first)
        if self.examples:
            lines.append(f"{self.examples:,} examples, {self.tokens:,} tokens, {self.trained_share:.1%} trained")
            lines.append("lengths: " + ", ".join(f"{name} {length:,}" for name, length in self.lengths.items()))
        if self.tokenizers:
            lines.append("tokenized by: " + ", ".join(f"{name} {count:,}" for name, count in self.tokenizers.items()))
        return "\n".join([*lines, *_source_table(self.sources)])


@dataclass(frozen=True, kw_only=True)
class SourceReport(Report):
    """One source of a mixture: what became of its rows, and the sizes of its examples there, with their repeats.

    Attributes:
        loss_share: Its share of the loss weight in one epoch of the mixture.
        passes: How many times one epoch of the mixture goes through its examples.
    """

    loss_share: float
    passes: float


def combined(reports: Iterable[Report]) -> Report:
    """The accounts of several parts of a source, in their order, as one."""
    rows, overflow = 0, Overflow()
    sums: dict[str, dict[str, Any]] = {name: {} for name in ("cut", "dropped", "notes", "tokenizers")}
    for report in reports:
        rows += report.rows_read
        overflow = overflow + report.overflow if report.overflow.trained else overflow
        for name, total in sums.items():
            for key, value in getattr(report, name).items():
                total[key] = total[key] + value if key in total else value
    cut, dropped, notes, tokenizers = (dict(sorted(total.items())) for total in sums.values())
    return Report(rows, cut, dropped, notes, tokenizers, overflow=overflow)


def bounded(report: Report, most: int = KINDS_IN_A_CORPUS) -> Report:
    """Of the notes that differ only in a name, keeps the `most` frequent, and counts the others together."""
    if len(report.notes) <= most:
        return report
    seen: collections.Counter[str] = collections.Counter()
    notes: dict[str, Count] = {}
    for kind, entry in sorted(report.notes.items(), key=lambda item: (-item[1].count, item[1].rows)):
        others = _NAME.sub("(other names)", kind)
        seen[others] += others != kind
        if seen[others] > most or others == kind:
            rest = notes.get(others, Count(0, (), entry.first))
            rows = tuple(sorted({*rest.rows, *entry.rows})[:FIRST_ROWS])
            notes[others] = Count(min(rest.count + entry.count, report.rows_read), rows, rest.first)
        else:
            notes[kind] = entry
    return dataclasses.replace(report, notes=dict(sorted(notes.items())))


def measured(accounts: Report, lengths: Ints, trained: Ints) -> Report:
    """The accounts of the rows, with the figures of these examples."""
    spread: Any = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf") if len(lengths) else []
    return dataclasses.replace(
        accounts,
        examples=len(lengths),
        tokens=int(lengths.sum()),
        trained_tokens=int(trained.sum()),
        lengths=dict(zip(_PERCENTILES, map(int, spread), strict=False)),
    )


def _source_table(sources: Mapping[str, SourceReport]) -> list[str]:
    if not sources:
        return []
    rows: list[tuple[str, ...]] = [
        ("source", "rows", "cut", "dropped", "examples", "tokens", "trained", "of the loss", "passes")
    ]
    for name, own in sources.items():
        counts = own.rows_read, own.rows_cut, own.rows_dropped, own.examples, own.tokens, own.trained_tokens
        rows.append((str(name), *(f"{count:,}" for count in counts), f"{own.loss_share:.1%}", f"{own.passes:.2f}"))
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]


def to_stored(report: Report) -> dict[str, Any]:
    """The accounts of the rows, as JSON values. The other figures are worked out from the examples."""
    fields = dataclasses.asdict(report, dict_factory=_stored)
    return {
        name: fields[name] for name in ("rows_read", "cut", "dropped", "notes", "tokenizers", "overflow", "samples")
    }


def from_stored(stored: Mapping[str, Any]) -> Report:
    cut, dropped, notes = (
        {reason: _count(**entry) for reason, entry in stored[kind].items()} for kind in ("cut", "dropped", "notes")
    )
    overflow = stored.get("overflow", {})  # the first releases kept none
    lengths = {int(length): count for length, count in overflow.get("lengths", {}).items()}
    overflow = Overflow(**overflow | {"lengths": lengths})
    return Report(
        stored["rows_read"],
        cut,
        dropped,
        notes,
        stored["tokenizers"],
        overflow=overflow,
        samples=stored.get("samples", ()),
    )


def _plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: str(value) if isinstance(value, str) else value for name, value in fields}


def _stored(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """A Count also keeps where its text names arguments."""
    arguments = arguments_in(dict(fields).get("first", ""))
    return _plain(fields) | ({"arguments": list(map(list, arguments))} if arguments else {})


def _count(count: int, rows: list[int], first: str, sample: str = "", arguments: Sequence[Any] = ()) -> Count:
    return Count(count, tuple(rows), Explanation(first, map(Argument._make, arguments)) if arguments else first, sample)
