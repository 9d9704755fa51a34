"""The chunked path: blocks of rows to a shard and its report, with one tokenizer call a block."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from turnpack.chat.format import ChatFormat, internals_of
from turnpack.chat.history import render_history
from turnpack.chat.tokenize import tokenize
from turnpack.chat.transforms import require_format
from turnpack.chat.values import Rendered
from turnpack.corpus.build.block_examples import SourceRow, block_examples
from turnpack.corpus.build.options import ExampleOptions, RowOptions
from turnpack.corpus.build.report_builder import ReportBuilder
from turnpack.corpus.build.row_keys import RowKeys, row_keys
from turnpack.corpus.build.steps import apply_steps
from turnpack.corpus.report import KINDS_IN_A_SHARD, Report, bounded, combined
from turnpack.corpus.shard import FlatExamples, Shard, fingerprint_of, make_shard
from turnpack.errors import DataError, RowError
from turnpack.notes import Note
from turnpack.rows.decontamination.step import CONTAMINATED
from turnpack.rows.normalize import normalizer_of, other_columns, renormalize
from turnpack.rows.readers.open_rows import DROPPED_BY_USER
from turnpack.rows.readers.row_blocks import Block

_SPLIT = Note("split where the template rewrites history")
_Made: TypeAlias = tuple[int, RowKeys, Any]  # a row's index in its block, its keys, and a conversation that it gives


@dataclass(frozen=True)
class ShardMaker:
    """All that decides what a row becomes. It is what workers are sent."""

    chat: ChatFormat
    rows: RowOptions
    examples: ExampleOptions

    def __post_init__(self) -> None:
        require_format(self.chat)

    def __call__(self, blocks: Sequence[Block]) -> tuple[Shard, Report]:
        """The shard has no processor yet, so that no worker need send one back."""
        results = [self._block(block) for block in blocks]
        shard = make_shard([examples for examples, _ in results if examples is not None], None)
        return shard, bounded(combined(report for _, report in results), KINDS_IN_A_SHARD)

    def fingerprint(self, checksums: Iterable[Any]) -> str:
        """That of a corpus whose examples have these checksums, which may come in parts."""
        chat = internals_of(self.chat)
        return fingerprint_of(checksums, chat.fingerprint_settings(), self.examples.fingerprint_settings())

    def reuse_key(self) -> list[Any]:
        """All that its shards depend on beside their rows, to decide whether stored ones can be used again."""
        chat = internals_of(self.chat).reuse_key(self.chat.pad_id)
        return [chat, self.rows.reuse_key(), self.examples.fingerprint_settings()]

    def _block(self, block: Block) -> tuple[FlatExamples | None, Report]:
        report = ReportBuilder(block)
        renderings: list[Rendered] = []
        rows: list[SourceRow] = []
        for index, keys, conversation in self._screened(self._conversations(block, report), report):
            row = SourceRow(index, keys, other_columns(conversation))
            for rendered in self._rendered(conversation, index, report):
                renderings.append(rendered)
                rows.append(row)
        if not renderings:
            return None, report.build(set(), {})
        return block_examples(tokenize(self.chat, renderings), rows, self.examples, report)

    def _conversations(self, block: Block, report: ReportBuilder) -> Iterator[_Made]:
        for index in range(len(block)):
            try:
                row = self.rows.reshape(block.row(index))
                if row is None:
                    raise DataError("The maker dropped this row.", reason=DROPPED_BY_USER)
                read = normalizer_of(self.rows.normalize).read_paths(row, block.file)
                keys = row_keys(read[0].conversation)  # a tree's paths get the same, so `split` keeps them together
                for normal, notes in read:
                    for note in notes:
                        if not (note.lasting and self.rows.steps):  # a step may mend it, and else it is found again
                            report.note(note, index)
                    for conversation in self._stepped(normal, index, report) if self.rows.steps else (normal,):
                        yield index, keys, conversation
            except RowError as error:
                self._fail(error, index, report)

    def _screened(self, made: Iterable[_Made], report: ReportBuilder) -> Iterable[_Made]:
        for screen in self.rows.screens:
            made = list(made)
            found = screen.matches([conversation for *_, conversation in made])
            for number, text in found.items():
                report.fault(DataError(text, reason=CONTAMINATED), made[number][0])
            made = [one for number, one in enumerate(made) if number not in found]
        return made

    def _stepped(self, conversation: Any, index: int, report: ReportBuilder) -> Iterator[Any]:
        try:
            for made in apply_steps(self.rows.steps, conversation, report.block.origin(index)):
                normal, notes = renormalize(made)
                for note in notes:
                    report.note(note, index)
                yield normal
        except RowError as error:  # a tree's other paths go on
            self._fail(error, index, report)

    def _rendered(self, conversation: Any, index: int, report: ReportBuilder) -> Sequence[Rendered]:
        options = self.examples
        try:
            renderings = render_history(self.chat, conversation, options.history, options.train_on, options.max_len)
        except RowError as error:
            self._fail(error, index, report)
            return ()
        if len(renderings) > 1:
            report.note(_SPLIT, index)
        for rendered in renderings:
            for note in rendered.notes:
                report.note(note, index)
        return renderings

    def _fail(self, error: RowError, index: int, report: ReportBuilder) -> None:
        report.fault(error, index)
        if error.reason not in (DROPPED_BY_USER, CONTAMINATED):
            error.handle(self.rows.on_error)
