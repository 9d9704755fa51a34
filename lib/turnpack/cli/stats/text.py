"""The figures of `turnpack stats` as tables for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

_BAR_WIDTH = 40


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
