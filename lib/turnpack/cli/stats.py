"""`turnpack stats`: the lengths of some data, and what a choice of `seq_len` and packing makes of them."""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from turnpack.batching.plan.packs import plan_packs
from turnpack.chat.format import ChatFormat
from turnpack.chat.masking.cut import Overlong, cut
from turnpack.corpus.build.prepare import prepare
from turnpack.corpus.corpus import Corpus
from turnpack.errors import DataError
from turnpack.values import Ints

_BARS, _BAR_WIDTH = 10, 40


def gather(
    data: Any, chat: ChatFormat, seq_len: int, batch_size: int, micro_batch_size: int, options: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """The report at `seq_len` as text, and all figures as JSON values."""
    with tempfile.TemporaryDirectory() as folder:  # on disk, so that the data need not fit in memory
        corpus = prepare(data, chat, out=folder, **options)
        counts, edges = np.histogram(corpus.lengths, _edges(corpus.lengths))
        others = sorted({max(seq_len * 2**step // 4, 2) for step in range(5)})
        losses = {length: _loss(corpus, length, options["overlong"]) for length in others}
        figures = {
            "seq_len": seq_len,
            "histogram": [
                {"from": int(low), "to": int(high) - 1, "examples": int(count)}
                for low, high, count in zip(edges, edges[1:], counts, strict=False)
            ],
            "losses": list(losses.values()),
        }
        if options["overlong"] != "raise" and losses[seq_len]["dropped"] == len(corpus):
            found = ", ".join(f"{name} {length:,}" for name, length in corpus.report.lengths.items())
            raise DataError(f"No example is left at --seq-len {seq_len}. Raise it. Their lengths: {found}.")
        if corpus.lengths.max() > seq_len:
            corpus = prepare(data, chat, out=folder, max_len=seq_len, **options)
        packing = _packing(corpus.lengths, seq_len, batch_size, micro_batch_size)
        sizes = {"global_batch_size": batch_size, "micro_batch_size": micro_batch_size}
        return str(corpus.report), corpus.report.as_dict() | figures | sizes | {"packing": packing}


def lines(figures: dict[str, Any]) -> Iterator[str]:
    yield "\nlengths before cutting"
    tallest = max(bar["examples"] for bar in figures["histogram"])
    for bar in figures["histogram"]:
        drawn = "#" * -(-_BAR_WIDTH * bar["examples"] // tallest)
        yield f"{bar['from']:>8,} - {bar['to']:<8,}{bar['examples']:>10,} {drawn}".rstrip()
    yield f"\n{'seq_len':>8}{'examples cut':>15}{'dropped':>10}{'trained tokens lost':>22}"
    for loss in figures["losses"]:
        yield f"{loss['seq_len']:>8,}{loss['cut']:>15,}{loss['dropped']:>10,}{loss['trained_share_lost']:>22.1%}"
    sizes = ", ".join(f"{name} {figures[name]:,}" for name in ("seq_len", "global_batch_size", "micro_batch_size"))
    yield f"\n{'packing':>8}{'fill':>8}{'steps per epoch':>18}   ({sizes})"
    for mode, entry in figures["packing"].items():
        yield f"{mode:>8}{entry['fill']:>8.1%}{entry['steps_per_epoch']:>18,}"


def _edges(lengths: Ints) -> Ints:
    """Bars that widen by a constant factor, as lengths have a long tail."""
    low, high = int(lengths.min()), int(lengths.max()) + 1
    return np.unique(np.geomspace(low, high, _BARS + 1).round().astype(int))


def _loss(corpus: Corpus, max_len: int, overlong: Overlong) -> dict[str, Any]:
    shortened = dropped = lost = 0
    for index in np.flatnonzero(corpus.lengths > max_len).tolist():
        example = corpus[index]
        trained = int(np.count_nonzero(example.weights))
        try:
            left = int(np.count_nonzero(cut(example, max_len, overlong).weights))
        except DataError:
            left = 0
        lost, shortened, dropped = lost + trained - left, shortened + (0 < left < trained), dropped + (not left)
    share = lost / corpus.report.trained_tokens
    return {"seq_len": max_len, "cut": shortened, "dropped": dropped, "trained_share_lost": share}


def _packing(lengths: Ints, seq_len: int, batch_size: int, micro_batch_size: int) -> dict[str, dict[str, Any]]:
    """Fill is tokens over slots, the last step's empty rows aside. In-batch fill is that of one rank and order."""
    shuffled = np.pad(np.random.default_rng(0).permutation(lengths), (0, -len(lengths) % batch_size))
    rows = shuffled.reshape(-1, batch_size // micro_batch_size, micro_batch_size).sum(2)
    packs = len(plan_packs(lengths, seq_len))
    modes = {
        "none": (len(lengths), len(lengths) * seq_len),
        "in_batch": (len(lengths), int((rows.max(1) * (rows > 0).sum(1)).sum())),
        "offline": (packs, packs * seq_len),
    }
    return {
        mode: {"fill": int(lengths.sum()) / slots, "steps_per_epoch": -(-samples // batch_size)}
        for mode, (samples, slots) in modes.items()
    }
