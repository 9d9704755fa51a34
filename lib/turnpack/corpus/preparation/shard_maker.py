"""How `prepare` runs the stages: blocks of rows to a shard and its report."""

import contextlib
import dataclasses
import gc
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from turnpack.blocks import Label
from turnpack.chat.format import ChatFormat, internals_of, require_format
from turnpack.chat.render import Render
from turnpack.chat.tokenize import Tokenize, reference_only
from turnpack.chat.transforms import stages_of
from turnpack.corpus.fingerprint import of_prepared
from turnpack.corpus.preparation.row_keys import row_keys
from turnpack.corpus.report import FIRST_ROWS, KINDS_IN_A_SHARD, Count, Report, bounded, combined
from turnpack.corpus.shard import FlatExamples, Metadata, Shard, make_shard
from turnpack.decontamination.step import Decontaminate
from turnpack.errors import DROPPED_BY_USER, DataError, OnError, RowError
from turnpack.formats.columns import extra_names
from turnpack.formats.makers import Reshape
from turnpack.formats.normalize import Item, Normalize, Rows
from turnpack.formats.normalizer import Normalized
from turnpack.formats.record import COLUMN, Leftover, leftover
from turnpack.formats.survey import Survey, shown
from turnpack.ledger import Draws, Ledger
from turnpack.notes import Note, ignored_names
from turnpack.options import PrepareCall, PrepareOptions
from turnpack.pipeline import Stage, linked, run
from turnpack.read.merged_rows import FAILED, UNMATCHED
from turnpack.read.row_blocks import Block, as_row
from turnpack.signatures import keywords
from turnpack.tokens.mask import Mask, Masked
from turnpack.tokens.truncate import TOO_LONG, Overflow, Truncate, refuse_large_loss
from turnpack.values import Origin

_Result = TypeVar("_Result")
_PIECE = 128  # rows that are parsed at once. They are still in the processor's cache when they are normalised
_OBJECTS = 100_000  # more than a block holds at once


@dataclass(frozen=True)
class ShardMaker:
    """All that decides what a row becomes. It is what workers are sent."""

    chat: ChatFormat
    options: PrepareOptions

    @classmethod
    def of(cls, call: PrepareCall) -> Self:
        """Refuses options that do not fit. It leaves out where the work is done and stored, which no worker needs."""
        require_format(call.chat)
        own: dict[str, Any] = {
            "steps": tuple(call.steps) if isinstance(call.steps, Iterable) else (call.steps,),
            "extras": extra_names(call.extras),
            "ignore": ignored_names(call.ignore),
            "columns": None if call.group_by else call.columns,  # rows are renamed as they are grouped
            "split": None, "out": None, "storage_options": None, "workers": 1,
        }  # fmt: skip
        maker = cls(call.chat, PrepareOptions(**keywords(call, PrepareOptions) | own))
        maker._stages()
        return maker

    @property
    def functions(self) -> list[Any]:
        """The user's own maker and steps."""
        makers = [self.options.maker] if callable(self.options.maker) else []
        return [*makers, *(step for step in self.options.steps if not isinstance(step, Decontaminate))]

    @property
    def has_functions(self) -> bool:
        """Whether code takes part that turnpack cannot compare between calls."""
        return bool(self.functions) or internals_of(self.chat).runs_unknown_code

    def __call__(self, blocks: Sequence[Block]) -> tuple[Shard, Report]:
        """The shard has no processor yet, so that no worker need send one back."""
        stages, survey, parts, reports = self._stages(), Survey(self.options.ignore), [], []
        with _fewer_collections():
            for block in blocks:
                ledger = _BlockLedger(block, survey)
                masked = run(stages, block, ledger)
                labels = [] if masked is None else list(map(masked.trail.labels.__getitem__, masked.sources))
                if labels:
                    masked.enter_remarks(ledger)
                    parts.append(self._flat(masked, labels, ledger))
                reports.append(ledger.report({label.row for label in labels}))
            shard = make_shard(parts, None)
        return shard, dataclasses.replace(bounded(combined(reports), KINDS_IN_A_SHARD), samples=survey.samples)

    def on_slow_path(self) -> Self:
        return dataclasses.replace(self, chat=reference_only(self.chat))

    def surveyed(self, results: Iterator[_Result], report_of: Callable[[_Result], Report]) -> Generator[_Result]:
        """The results of all shards, in order. Raises as soon as their leftover fields are seen to be harmful."""
        survey = Survey(self.options.ignore)
        try:
            for result in results:
                survey.merge(report_of(result).samples, report_of(result).rows_read)
                yield result
        finally:
            del results  # which stops the workers, also while an error holds this frame
        survey.check()

    def check(self, report: Report) -> None:
        """Refuses a `max_len` that has lost much of the data, unless `overlong` was given. `report` is of all rows."""
        if self.options.max_len and self.options.overlong is None:
            cut, dropped = (own[TOO_LONG].count if TOO_LONG in own else 0 for own in (report.cut, report.dropped))
            rows = report.rows_read - report.rows_dropped + dropped
            may_share = self.options.preferences and not self.options.share_prefixes
            refuse_large_loss(
                report.overflow, self.options.max_len, rows=rows, cut=cut, dropped=dropped, may_share=may_share
            )

    def fingerprint(self, checksums: Iterable[Any]) -> str:
        """That of a corpus whose examples have these checksums, which may come in parts."""
        return of_prepared(checksums, internals_of(self.chat), self.options)

    def reuse_key(self) -> list[Any]:
        """All that its shards depend on beside their rows, to decide whether stored ones can be used again."""
        options = self.options
        functions: list[Any] = [options.maker if isinstance(options.maker, str) else bool(options.maker)]
        functions += [step.fingerprint if isinstance(step, Decontaminate) else None for step in options.steps]
        folder = options.media_folder and os.path.abspath(os.path.expanduser(options.media_folder))
        reading = dataclasses.asdict(self._normalize()) | {"media_folder": folder, "columns": options.columns}
        examples: list[Any] = [options.train_on, options.history, options.max_len, options.overlong]
        examples += ["shared"] if options.share_prefixes else []
        return [internals_of(self.chat).reuse_key(self.chat.pad_id), functions, reading, examples]

    def _normalize(self) -> Normalize:
        return Normalize(**{field.name: getattr(self.options, field.name) for field in dataclasses.fields(Normalize)})

    def _stages(self) -> Sequence[Stage]:
        options, on_error, max_len = self.options, self.options.on_error, self.options.max_len
        render = Render(self.chat, history=options.history, ignore=options.ignore, on_error=on_error)
        return linked([
            _Read(Reshape(options.maker, options.columns), on_error),
            self._normalize(),
            _TakeKeys(on_error),
            *stages_of(options.steps, render),
            render,
            Tokenize(self.chat),
            Mask(options.train_on, on_error=on_error),
            *([Truncate(max_len, options.overlong, share_prefixes=options.share_prefixes)] if max_len else []),
        ])  # fmt: skip

    def _flat(self, masked: Masked, labels: Sequence[Label], ledger: "_BlockLedger") -> FlatExamples:
        first, file, lines, faults = ledger.block.first, ledger.block.file, ledger.block.lines, ledger.faults
        rows, columns, _ = zip(*labels, strict=True)
        of_rows, of_prompts, of_turns = zip(*map(ledger.keys.__getitem__, rows), strict=True)
        metadata = Metadata(
            row=[first + row for row in rows],
            file=[file] * len(rows),
            line=[None] * len(rows) if lines is None else [lines[row] for row in rows],
            columns=columns,
            media=[attached.media.items if attached.media else () for attached in masked.attached],
            cut=list(map({row: fault.reason for row, fault in faults.items()}.get, rows)),
            turn_keys=of_turns,
        )
        return FlatExamples(
            masked.tokens,
            masked.weights,
            masked.lengths,
            masked.ends,
            end_counts=np.diff(masked.end_offsets),
            row_keys=of_rows,
            prompt_keys=of_prompts,
            metadata=metadata,
            extras=[attached.extras for attached in masked.attached] if self.options.extras else (),
            preferences=[attached.preference for attached in masked.attached] if self.options.preferences else (),
        )


@dataclass(frozen=True)
class _Read(Stage):
    """Parses a block's rows, and applies `columns=` and `maker=`."""

    reshape: Reshape
    on_error: OnError

    def run(self, block: Block, ledger: Ledger) -> Rows:
        pieces = (range(len(block))[start : start + _PIECE] for start in range(0, len(block), _PIECE))
        is_as_written = self.reshape == Reshape()
        for index, record in enumerate(itertools.chain.from_iterable(map(block.rows, pieces))):
            if is_as_written and type(record) is dict:
                yield index, record
                continue
            try:
                row = self.reshape(as_row(record), disposable=not block.records.are_shared)
            except RowError as error:
                if error.reason in (DROPPED_BY_USER, UNMATCHED, FAILED):
                    ledger.drop(error, index)
                else:
                    ledger.fault(error, index, self)
                continue
            if row is None:
                ledger.drop(DataError("The maker dropped this row.", reason=DROPPED_BY_USER), index)
            else:
                yield index, row


@dataclass(frozen=True)
class _TakeKeys(Stage):
    """All of a row gets the keys that it had before the steps, so that `split` keeps it together."""

    on_error: OnError

    def run(self, block: Iterable[Item], ledger: Ledger) -> list[Item]:
        assert isinstance(ledger, _BlockLedger)
        items = list(block)
        rows, keys = [item.row for item in items], row_keys([item.read.conversation for item in items])
        ledger.keys = dict(zip(reversed(rows), reversed(keys), strict=True))  # so that a row's first item wins
        faults = {row: own for row, own in ledger.keys.items() if isinstance(own, RowError)}
        for row in sorted(faults):
            ledger.fault(faults[row], row, self)
        return [item for item in items if item.row not in faults] if faults else items


class _BlockLedger(Ledger):
    """That of `prepare`, which becomes a Report. A row is counted under the first fault that it meets."""

    sees_source = True

    def __init__(self, block: Block, fields: Survey) -> None:
        super().__init__(Draws(range(block.first, block.first + len(block))))
        self.block, self.keys = block, dict[int, Any]()
        self._fields, self._samples = fields, dict[str, str]()
        self._columns: dict[tuple[Any, ...], list[int]] = {}  # the rows that have these leftovers

    def origin(self, row: int) -> Origin:
        return self.block.origin(row)

    def file(self, row: int) -> str | None:
        return self.block.file

    def note(self, note: Note, row: int) -> None:
        if isinstance(note, Leftover) and note.value is not None and note.kind not in self._samples:
            self._samples[note.kind] = shown(note.value)
        super().note(note, row)

    def drop(self, error: RowError, row: int) -> None:
        super().drop(self.block.placed(error, row), row)

    def survey(self, row: int, columns: Mapping[str, Any], notes: Sequence[Note], read: Normalized) -> None:
        if not columns and not notes and () in self._columns:  # one such row says it all
            return
        block = self.block
        place = block.first + row, block.file, None if block.lines is None else block.lines[row]
        keys = notes and [note for note in notes if isinstance(note, Leftover) and note.holder != COLUMN]
        names = self._fields.add(place, columns, keys, read.beside(read.conversation))
        if names not in self._columns:
            self._columns[names] = []
            for name in names:
                self.note(leftover(COLUMN, name, columns[name]), row)
        self._columns[names].append(row)

    def report(self, kept: set[int]) -> Report:
        """A row with a fault is cut if it is among those `kept`, which gave an example, and else dropped."""
        first = self.block.first
        for names, indices in self._columns.items():
            for name in names:
                self.notes[leftover(COLUMN, name, None).kind] |= dict.fromkeys(indices, "")
        noted = {kind: sorted(rows.keys() & kept) for kind, rows in self.notes.items()}
        notes = {
            kind: Count(
                len(rows),
                tuple(first + index for index in rows[:FIRST_ROWS]),
                self.notes[kind][rows[0]],
                self._samples.get(kind, ""),
            )
            for kind, rows in noted.items()
            if rows
        }
        tokenizers, overflow = (
            {name: count for name, count in self.tokenizers.items() if count},
            self.overflow or Overflow(),
        )
        parts = [Report(len(self.block), notes=notes, tokenizers=tokenizers, overflow=overflow)]
        for row, error in sorted(self.faults.items()):
            counted = {error.reason: Count(1, (first + row,), error.message)}
            parts.append(Report(cut=counted) if row in kept else Report(dropped=counted))
        return combined(parts)


@contextlib.contextmanager
def _fewer_collections() -> Iterator[None]:
    """Raises the collector's first threshold for a while.

    A block's objects all go when it is done. A collector that meets them before that takes them for long-lived, and
    soon walks the whole heap. Once transformers is imported, that takes a quarter of all the time.
    """
    first, *others = gc.get_threshold()
    if not 0 < first < _OBJECTS:
        yield
        return
    gc.set_threshold(_OBJECTS, *others)
    try:
        yield
    finally:
        gc.set_threshold(first, *others)
