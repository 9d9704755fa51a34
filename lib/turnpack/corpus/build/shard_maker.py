"""The chunked path: blocks of rows to a shard and its accounts, with one tokenizer call a block."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, get_args

from turnpack.chat.format import ChatFormat, internals_of
from turnpack.chat.history import History, render_history
from turnpack.chat.masking.cut import Overlong
from turnpack.chat.masking.weights import TrainOn
from turnpack.chat.tokenize import tokenize
from turnpack.chat.transforms import require_format
from turnpack.chat.values import Rendered
from turnpack.corpus.build.ledger import Ledger
from turnpack.corpus.build.piece_maker import Source, make_piece
from turnpack.corpus.build.row_key import row_key
from turnpack.corpus.build.steps import Step, apply_steps
from turnpack.corpus.report import Report, combined
from turnpack.corpus.shard import Piece, Shard, make_shard
from turnpack.errors import DataError, OnError, RowError, require_choice, require_count
from turnpack.notes import Note
from turnpack.rows.decontamination.step import CONTAMINATED, Decontaminate
from turnpack.rows.makers.reshape import Reshape
from turnpack.rows.normalize import Normalize, normalizer_of, other_columns, renormalize
from turnpack.rows.readers.open_rows import DROPPED_BY_USER
from turnpack.rows.readers.row_blocks import Block

_SPLIT = Note("split where the template rewrites history")
_Made: TypeAlias = tuple[int, int, Any]  # a row's index in its block, its key, and a conversation that it gives


@dataclass(frozen=True)
class ShardMaker:
    """All that decides what a row becomes. It is what workers are sent."""

    chat: ChatFormat
    reshape: Reshape
    normalize: Normalize
    steps: tuple[Step, ...]
    train_on: TrainOn
    history: History
    max_len: int | None
    overlong: Overlong
    on_error: OnError
    screens: tuple[Decontaminate, ...] = ()

    def __post_init__(self) -> None:
        require_format(self.chat)
        for name, choices in ("train_on", TrainOn), ("history", History), ("overlong", Overlong), ("on_error", OnError):
            require_choice(name, getattr(self, name), get_args(choices))
        if self.max_len is not None:
            require_count("max_len", self.max_len, 2)
        if not all(map(callable, self.steps)):
            raise TypeError("steps must be a list of functions, each from a Conversation to one, several or none.")

    def __call__(self, blocks: Sequence[Block]) -> tuple[Shard, Report]:
        results = [self._block(block) for block in blocks]
        pieces = [piece for piece, _ in results if piece is not None]
        return make_shard(pieces, internals_of(self.chat).vision), combined(report for _, report in results)

    def settings(self) -> list[Any]:
        """Part of the fingerprint, which saved states hold: a new setting may join it only when it is set."""
        return [self.train_on, self.history, self.max_len and int(self.max_len), self.overlong]

    def _block(self, block: Block) -> tuple[Piece | None, Report]:
        ledger = Ledger(block)
        renderings: list[Rendered] = []
        sources: list[Source] = []
        for index, key, conversation in self._screened(self._conversations(block, ledger), ledger):
            columns = other_columns(conversation)
            for rendered in self._rendered(conversation, index, ledger):
                renderings.append(rendered)
                sources.append((index, key, columns))
        if not renderings:
            return None, ledger.report(set(), {})
        return make_piece(tokenize(self.chat, renderings), sources, ledger, self.train_on, self.max_len, self.overlong)

    def _conversations(self, block: Block, ledger: Ledger) -> Iterator[_Made]:
        for index in range(len(block)):
            try:
                row = self.reshape(block.row(index))
                if row is None:
                    raise DataError("The maker dropped this row.", reason=DROPPED_BY_USER)
                read = normalizer_of(self.normalize).read_paths(row, block.file)
                key = row_key(read[0].conversation)  # a tree's paths share their start, so `split` keeps them together
                for normal, notes in read:
                    for note in notes:
                        if not (note.lasting and self.steps):  # a step may mend it, and else it is found again
                            ledger.note(note, index)
                    for conversation in self._stepped(normal, index, ledger) if self.steps else (normal,):
                        yield index, key, conversation
            except RowError as error:
                self._fail(error, index, ledger)

    def _screened(self, made: Iterable[_Made], ledger: Ledger) -> Iterable[_Made]:
        for screen in self.screens:
            made = list(made)
            found = screen.matches([conversation for *_, conversation in made])
            for number, text in found.items():
                ledger.fault(DataError(text, reason=CONTAMINATED), made[number][0])
            made = [one for number, one in enumerate(made) if number not in found]
        return made

    def _stepped(self, conversation: Any, index: int, ledger: Ledger) -> Iterator[Any]:
        try:
            for made in apply_steps(self.steps, conversation, ledger.block.origin(index)):
                normal, notes = renormalize(made)
                for note in notes:
                    ledger.note(note, index)
                yield normal
        except RowError as error:  # a tree's other paths go on
            self._fail(error, index, ledger)

    def _rendered(self, conversation: Any, index: int, ledger: Ledger) -> Sequence[Rendered]:
        try:
            renderings = render_history(self.chat, conversation, self.history, self.train_on, self.max_len)
        except RowError as error:
            self._fail(error, index, ledger)
            return ()
        if len(renderings) > 1:
            ledger.note(_SPLIT, index)
        for rendered in renderings:
            for note in rendered.notes:
                ledger.note(note, index)
        return renderings

    def _fail(self, error: RowError, index: int, ledger: Ledger) -> None:
        ledger.fault(error, index)
        if error.reason not in (DROPPED_BY_USER, CONTAMINATED):
            error.handle(self.on_error)
