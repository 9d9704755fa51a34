"""A block's tokens to its piece of a shard: makes its examples, and counts what became of each row."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from turnpack.chat.masking.cut import TOO_LONG, Overlong
from turnpack.chat.masking.examples import make_examples
from turnpack.chat.masking.weights import TrainOn
from turnpack.chat.values import Tokenized
from turnpack.corpus.build.ledger import Ledger
from turnpack.corpus.report import Report
from turnpack.corpus.shard import Details, Piece

Source: TypeAlias = tuple[int, int, Mapping[str, Any]]
"""For one rendering, its row's index in the block, that row's key, and its other columns."""


def make_piece(
    tokenized: Tokenized,
    sources: Sequence[Source],
    ledger: Ledger,
    train_on: TrainOn,
    max_len: int | None,
    overlong: Overlong,
) -> tuple[Piece, Report]:
    examples, faults, notes = make_examples(tokenized, train_on, max_len, overlong)
    for number, error in faults:
        ledger.fault(error, sources[number][0])
        if error.reason == TOO_LONG and overlong == "raise":
            raise error
    for number, note in notes:
        ledger.note(note, sources[number][0])

    block, kept = ledger.block, [sources[number] for number in examples.sources]
    details = []
    for (index, _, columns), attached in zip(kept, examples.attached, strict=True):
        line = None if block.lines is None else block.lines[index]
        images = attached.media.images if attached.media else ()
        details.append(Details(block.first + index, block.file, line, columns, images))
    keys, end_counts = [key for _, key, _ in kept], np.diff(examples.end_offsets)
    tokenizers = {"fastokens": tokenized.by_fast, "tokenizers": len(sources) - tokenized.by_fast}
    report = ledger.report({index for index, _, _ in kept}, tokenizers)
    return Piece(examples.tokens, examples.weights, examples.lengths, examples.ends, end_counts, keys, details), report
