"""The lengths of some data, what a choice of `seq_len` and packing makes of them, and their tables for a terminal."""

import contextlib
import functools
import itertools
import math
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from turnpack.batching.bin_packing import plan_packs
from turnpack.batching.dataset import Batches, batches
from turnpack.batching.prefixes import tree_size
from turnpack.cli.inputs import Prepared, Rows
from turnpack.corpus.corpus import Corpus, selection_of
from turnpack.errors import DataError, explain
from turnpack.options import Overlong
from turnpack.progress import progress
from turnpack.recipe.recipe import Recipe
from turnpack.tokens.truncate import cut, is_plain_text
from turnpack.values import Ints

_BARS = 10
_WINDOWS, _SAMPLES_A_WINDOW = 60, 512  # a long run is judged by steps that are spread over it

_BAR_WIDTH = 40


@dataclass(frozen=True)
class Stats:
    """The examples that would be trained on, and all figures about them as JSON values."""

    corpus: Corpus
    figures: Mapping[str, Any]


@contextlib.contextmanager
def gathered(given: Rows | Prepared | Recipe, settings: Mapping[str, Any], world_size: int) -> Iterator[Stats]:
    """`settings` are arguments of `batches`. Rows are prepared on disk, so that they need not fit in memory."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(given, Rows):
            corpus = given.prepare(out=folder, overlong="turns")
        else:
            corpus = given.corpus if isinstance(given, Prepared) else given.build().train
        shares = settings.get("share_prefixes", False)
        sizes = _sizes(corpus, shares)
        longest = int(sizes.max())
        settings = {"seq_len": 2 ** math.ceil(math.log2(longest)), **settings}
        seq_len, size = settings["seq_len"], settings["global_batch_size"]
        # A loss is what the figures are about, so a large one is shown, where `prepare` would refuse it by default.
        overlong: Overlong = (given.options["overlong"] or "chunk") if isinstance(given, Rows) else "turns"
        others = sorted({max(seq_len * 2**step // 4, 2) for step in range(5)})
        if not isinstance(given, Rows):  # what was cut in preparing cannot be had back at a greater length
            others = [length for length in others if length < longest and isinstance(given, Prepared)]
        losses = {length: _loss(corpus, sizes, length, overlong) for length in others}
        figures = {"seq_len": seq_len, "histogram": _histogram(corpus.lengths), "losses": list(losses.values())}

        if isinstance(given, Rows) and longest > seq_len:
            if overlong != "raise" and losses[seq_len]["dropped"] == len(corpus):
                raise _nothing_fits(corpus, seq_len)
            corpus = given.prepare(out=folder, max_len=seq_len, overlong=overlong)
            sizes = _sizes(corpus, shares)
        fitting = _fitting(corpus, sizes <= seq_len, seq_len)
        figures |= {
            "global_batch_size": size,
            "micro_batch_size": settings.get("micro_batch_size") or size,
            "world_size": world_size,
            "too_long": len(corpus) - len(fitting),
            "packing": {mode: _packing(fitting, mode, settings, world_size) for mode in _PACKINGS},
            "share_prefixes": _prefix_savings(fitting, seq_len),
            "run": _run(fitting, batches(fitting, **settings)),
        }
        yield Stats(corpus, corpus.report.as_dict() | figures)


def _sizes(corpus: Corpus, shares: bool) -> Ints:
    """The slots that must fit in a row for each example to be kept: its own, or those of its preference group."""
    places = selection_of(corpus).group_places
    if places is None:
        return corpus.lengths
    borders = [*np.flatnonzero(places == 0).tolist(), len(corpus)]
    if shares:
        sizes: Any = [_slots(corpus, list(range(*group)), shares) for group in itertools.pairwise(borders)]
    else:
        sizes = np.add.reduceat(corpus.lengths, borders[:-1], dtype=np.int64)
    return np.repeat(sizes, np.diff(borders))


def _slots(corpus: Corpus, row: list[int], shares: bool) -> int:
    """Only shared prefixes need the tokens to be read."""
    return tree_size(selection_of(corpus).read(row), 1).slots if shares else int(corpus.lengths[row].sum())


def _fitting(corpus: Corpus, fits: Any, seq_len: int) -> Corpus:
    if not fits.any():
        raise _nothing_fits(corpus, seq_len)
    return corpus if fits.all() else corpus[fits]


def _nothing_fits(corpus: Corpus, seq_len: int) -> DataError:
    found = ", ".join(f"{name} {length:,}" for name, length in corpus.report.lengths.items())
    return DataError(explain("No example is left at {seq_len}. Raise it. Their lengths: {}.", found, seq_len=seq_len))


def _histogram(lengths: Ints) -> list[dict[str, int]]:
    """Bars that widen by a constant factor, as lengths have a long tail."""
    edges = np.unique(np.geomspace(int(lengths.min()), int(lengths.max()) + 1, _BARS + 1).round().astype(int))
    bars = zip(itertools.pairwise(edges.tolist()), np.histogram(lengths, edges)[0].tolist(), strict=True)
    return [{"from": low, "to": high - 1, "examples": count} for (low, high), count in bars]


def _loss(corpus: Corpus, sizes: Ints, max_len: int, overlong: Overlong) -> dict[str, Any]:
    shortened = dropped = lost = 0
    too_long = np.flatnonzero(sizes > max_len).tolist()
    for index in progress(too_long, f"cutting at {max_len:,}", unit="examples"):
        example = corpus[index]
        if overlong == "chunk" and is_plain_text(example):
            continue
        trained = int(np.count_nonzero(example.weights))
        try:
            kept = None if example.preference else cut(example, max_len, "turns" if overlong == "chunk" else overlong)
        except DataError:
            kept = None
        left = 0 if kept is None else int(np.count_nonzero(kept.weights))
        lost, shortened, dropped = lost + trained - left, shortened + (0 < left < trained), dropped + (not left)
    share = lost / corpus.report.trained_tokens
    return {"seq_len": max_len, "cut": shortened, "dropped": dropped, "trained_share_lost": share}


_PACKINGS = {  # and the settings that each of them takes, beside the sizes
    "none": (),
    "in_batch": ("micro_batch_size",),
    "offline": ("max_segments",),
    "balanced": ("max_segments",),
}


def _packing(corpus: Corpus, mode: Any, settings: Mapping[str, Any], world_size: int) -> dict[str, Any]:
    """Fill is the share of slots that hold a token, empty rows aside. In-batch fill is that of one rank and order."""
    names = ("seq_len", "global_batch_size", "seed", "align", "dense_cost", "share_prefixes", *_PACKINGS[mode])
    run = batches(corpus, packing=mode, **{name: settings[name] for name in names if name in settings})
    tokens, slots = corpus.report.tokens, run.samples_per_epoch * settings["seq_len"]
    if (shares := run.options.share_prefixes) or mode == "in_batch":
        steps = _spread(range(len(run)), _WINDOWS * _SAMPLES_A_WINDOW // settings["global_batch_size"])
        filled = [[_slots(corpus, row, shares) for row in run.indices(step) if row] for step in steps]
        tokens, slots = sum(map(sum, filled)), sum((run.options.width or max(rows)) * len(rows) for rows in filled)
    ratio = None if mode == "none" else run.straggler_ratio(world_size)  # padded rows all cost the same
    return {"fill": tokens / slots, "steps_per_epoch": run.steps_per_epoch, "straggler_ratio": ratio}


def _run(corpus: Corpus, run: Batches) -> list[dict[str, Any]]:
    """For stretches of the run, the mean loss weight of a step from each source. An endless run shows one epoch."""
    steps = run.steps_per_epoch if len(run) == sys.maxsize else len(run)
    table = selection_of(corpus)
    count, windows = min(steps, _WINDOWS), []
    names = corpus.sources or ("all",)
    for start, stop in itertools.pairwise(steps * number // count for number in range(count + 1)):
        chosen = _spread(range(start, stop), _SAMPLES_A_WINDOW // run.samples_per_step)
        indices = [index for step in chosen for row in run.indices(step) for index in row]
        ids = np.zeros(len(indices), int) if table.source_ids is None else table.source_ids[indices]
        weights = np.bincount(ids, table.weight_sums(indices), len(names)) / len(chosen)
        windows.append({"from": start, "to": stop - 1, "weights": dict(zip(names, weights.tolist(), strict=True))})
    return windows


def _prefix_savings(corpus: Corpus, seq_len: int) -> dict[str, int]:
    """The packs of an epoch, without shared prefixes and with them. A group that fits only with them counts parted."""
    run = functools.partial(batches, corpus, seq_len=seq_len, global_batch_size=1)
    unshared = run() if _sizes(corpus, False).max() <= seq_len else plan_packs(corpus.lengths, seq_len)
    return {"rows": len(unshared), "shared_rows": len(run(share_prefixes=True))}


def _spread(steps: range, most: int) -> range:
    return steps[:: -(-len(steps) // max(most, 1))]


def lines(figures: Mapping[str, Any], *, uncut: bool) -> Iterator[str]:
    """With `uncut`, the lengths are those from before anything was cut."""
    yield "\nlengths before cutting" if uncut else "\nlengths"
    tallest = max(bar["examples"] for bar in figures["histogram"])
    for bar in figures["histogram"]:
        drawn = "#" * -(-_BAR_WIDTH * bar["examples"] // tallest)
        yield f"{bar['from']:>8,} - {bar['to']:<8,}{bar['examples']:>10,} {drawn}".rstrip()
    if figures["losses"]:
        yield f"\n{'seq_len':>8}{'examples cut':>15}{'dropped':>10}{'trained tokens lost':>22}"
    for loss in figures["losses"]:
        yield f"{loss['seq_len']:>8,}{loss['cut']:>15,}{loss['dropped']:>10,}{loss['trained_share_lost']:>22.1%}"
    yield f"\n{'packing':>8}{'fill':>8}{'steps per epoch':>18}{'straggler ratio':>18}"
    for mode, entry in figures["packing"].items():
        ratio = f"{entry['straggler_ratio']:.3f}" if entry["straggler_ratio"] else "-"
        yield f"{mode:>8}{entry['fill']:>8.1%}{entry['steps_per_epoch']:>18,}{ratio:>18}"
    yield from remarks(figures)


def remarks(figures: Mapping[str, Any]) -> Iterator[str]:
    """The sentences that go with the table of packings."""
    names = ["seq_len", "global_batch_size", "world_size"]
    names += ["micro_batch_size"] * (figures["micro_batch_size"] < figures["global_batch_size"])
    yield f"These are for {', '.join(f'{name} {figures[name]:,}' for name in names)}."
    yield "The straggler ratio is the slowest rank's work over the mean, by a model of the cost."
    rows, shared = figures["share_prefixes"]["rows"], figures["share_prefixes"]["shared_rows"]
    saving = f"{shared:,} row{'s' * (shared > 1)} instead of {rows:,}, which is {rows / shared:.2f} times fewer"
    yield f"With share_prefixes an epoch takes {saving}." if shared < rows else "share_prefixes would save no row."
    if figures["too_long"]:
        yield f"All this leaves out {figures['too_long']:,} examples that are too long, which training would refuse."
