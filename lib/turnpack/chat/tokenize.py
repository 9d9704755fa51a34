"""Tokenize: texts to ids, with their turns carried over from characters to tokens."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from turnpack.blocks import NO_TURN, Attached, IdRun, Rendered, TextRun, Texts, Tokenized, Trail, Turn, TurnTable
from turnpack.chat.format import ChatFormat, internals_of, require_format, with_internals
from turnpack.chat.renderings import Renderings
from turnpack.ledger import Ledger
from turnpack.pipeline import Stage, Transform, require_input
from turnpack.tokens.reference import TextBatch, TokenBatch
from turnpack.values import Floats


@dataclass(frozen=True)
class Tokenize(Stage, Transform):
    """What `Render` gives, to tokens that know their turns."""

    takes, gives = "Render", "Tokenize"

    chat: ChatFormat

    def __post_init__(self) -> None:
        require_format(self.chat)

    def run(self, block: Texts, ledger: Ledger) -> Tokenized:
        tokenized = _tokenize_runs(self.chat, block)
        ledger.tokenizers = tokenized.encoded_by
        return tokenized

    def on_slow_path(self) -> Self:
        return dataclasses.replace(self, chat=reference_only(self.chat))

    def block_of(self, elements: Iterable[Any], ledger: Ledger) -> Any:
        (element,) = elements
        return require_input(self, element, Texts)

    def elements_of(self, block: Tokenized, ledger: Ledger) -> dict[int, Any]:
        return as_element(block, ledger)


def as_element(block: Texts | Tokenized, ledger: Ledger) -> dict[int, Any]:
    """Between `Render` and `Mask`, an element of Grain is the block of one row."""
    return {0: block._replace(trail=block.trail._replace(origin=ledger.origin(0)))}


def reference_only(chat: ChatFormat) -> ChatFormat:
    """A copy of `chat` that finds spans by marks alone, and tokenizes with the `tokenizers` library alone."""
    return with_internals(chat, encoder=internals_of(chat).encoder.reference_only(), fast_paths=False)


def tokenize(chat: ChatFormat, renderings: Sequence[Rendered]) -> Tokenized:
    return _tokenize_runs(chat, Texts(Renderings(chat, ()).runs(renderings), Trail()))


def _tokenize_runs(chat: ChatFormat, block: Texts) -> Tokenized:
    runs, trail = block
    done = [_tokenize_ids(run, trail) if isinstance(run, IdRun) else _tokenize_texts(chat, run, trail) for run in runs]
    return done[0] if len(done) == 1 else _joined(done, trail)


def _tokenize_texts(chat: ChatFormat, run: TextRun, trail: Trail) -> Tokenized:
    """A token belongs to every span that it touches, so one that straddles an answer's border is trained."""
    table, attached, factors, internals = run.spans, run.attached, None, internals_of(chat)
    found, encoded_by = internals.encoder.encode(TextBatch(run.texts, run.literals, table[:, :2], run.counts))
    tokens, offsets, spans = found
    if np.count_nonzero(is_empty := table[:, 0] >= table[:, 1]):
        spans[is_empty, 1] = spans[is_empty, 0]
    if any(run.add_bos):
        tokens = np.insert(tokens, offsets[:-1][list(run.add_bos)], internals.bos_id or 0)
        offsets = offsets + np.cumsum([0, *run.add_bos])
        spans += np.repeat(run.add_bos, run.counts)[:, None]
    if any(run.starts_with_next):
        _start_pairs_alike(run, TokenBatch(tokens, offsets, spans))

    turns = TurnTable(spans, run.weights, table, run.counts)
    if np.count_nonzero(is_other := table[:, 2] == NO_TURN):
        attached, factors = _parts_and_media(run, TokenBatch(tokens, offsets, spans), is_other)
        turns = turns.where(~is_other)
    return Tokenized(tokens, offsets, turns, attached, encoded_by, factors, trail)


def _start_pairs_alike(run: TextRun, tokens: TokenBatch) -> None:
    """A token can straddle the end of the prompt on one side alone. Both sums must be given the same tokens."""
    firsts = run.counts.cumsum() - run.counts
    for index in itertools.compress(range(len(run.texts)), run.starts_with_next):
        own = firsts[index : index + 2]
        first, second = (tokens.ids_of(side)[: tokens.spans[own, 0].min()] for side in (index, index + 1))
        tokens.spans[own, 0] = np.argmax(np.append(first != second, True))


def _parts_and_media(run: TextRun, tokens: TokenBatch, is_other: NDArray[np.bool_]) -> tuple[list[Attached], Floats]:
    """From the spans that are no turns: the media with their places in tokens, and the weight of each token's part."""
    attached, factors = list(run.attached), np.ones(len(tokens.ids), np.float32)
    edges = np.append(0, run.counts.cumsum())
    for index in np.unique(edges.searchsorted(np.flatnonzero(is_other), "right") - 1).tolist():
        own, media = edges[index] + np.flatnonzero(is_other[edges[index] : edges[index + 1]]), attached[index].media
        parts, items = np.split(own, [len(own) - len(media.items if media else ())])
        for (start, stop), weight in zip(tokens.spans[parts] + tokens.offsets[index], run.weights[parts], strict=True):
            factors[start:stop] = weight
        if media:
            placed = zip(media.items, tokens.spans[items].tolist(), strict=True)
            moved = tuple(dataclasses.replace(item, start=start, stop=stop) for item, (start, stop) in placed)
            attached[index] = attached[index]._replace(media=dataclasses.replace(media, items=moved))
    return attached, factors


def _tokenize_ids(run: IdRun, trail: Trail) -> Tokenized:
    """Each stretch of trained tokens counts as an answer, so that `overlong="turns"` can cut after it."""
    rows = run.rows
    tokens = np.concatenate([row.tokens for row in rows], dtype=np.int32, casting="unsafe")
    weights = np.concatenate([row.weights for row in rows])
    offsets = np.cumsum([0, *(len(row.tokens) for row in rows)])
    trained = np.append(weights != 0, False)
    trained[offsets] = False  # nothing predicts a first token, so no stretch runs on into the next row
    spans = np.flatnonzero(np.diff(trained, prepend=False)).reshape(-1, 2)
    owners = np.searchsorted(offsets, spans[:, 0], "right") - 1
    fields = np.tile(Turn(0, 0, 0, follows_last_user=True), (len(spans), 1))
    counts = np.bincount(owners, minlength=len(rows))
    turns = TurnTable(spans - offsets[owners, None], np.ones(len(spans), np.float32), fields, counts)
    return Tokenized(tokens, offsets, turns, run.attached, {}, weights, trail)


def _joined(parts: Sequence[Tokenized], trail: Trail) -> Tokenized:
    factors = [
        np.ones(len(part.tokens), np.float32) if part.part_weights is None else part.part_weights for part in parts
    ]
    return Tokenized(
        np.concatenate([part.tokens for part in parts]),
        np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])),
        TurnTable(*map(np.concatenate, zip(*(part.turns for part in parts), strict=True))),
        [attached for part in parts for attached in part.attached],
        sum((Counter(part.encoded_by) for part in parts), Counter()),
        np.concatenate(factors),
        trail,
    )
