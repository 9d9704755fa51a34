import json

import pytest

from tests.support.masks import exchanges
from tests.support.tokenizers import stock
from turnpack import batches, mix, prepare
from turnpack.corpus.report import Count, Report, bounded, combined


def flooded(first, rows):
    notes = {f"unused key 'k{row}'": Count(1, (row,), "") for row in range(first, first + rows)}
    notes |= {"unused key 'mood'": Count(2, (first + rows - 2, first + rows - 1), "")}
    return Report(rows, notes=notes | {"unused column 'apis'": Count(1, (first + rows - 1,), "Rename it.")})


def test_a_flood_of_names_is_counted_together_and_hides_no_other_note():
    notes = bounded(combined(bounded(flooded(first, 2000), 500) for first in (0, 2000))).notes
    assert len(notes) == 52
    assert notes["unused key 'mood'"].count == 4
    assert notes["unused column 'apis'"] == Count(2, (1999, 3999), "Rename it.")
    assert notes["unused key (other names)"] == Count(4000 - 49, (49, 50, 51, 52, 53), "")


def test_a_few_names_stay_as_they_are():
    assert bounded(report := flooded(0, 40)) == report


def two_sources():
    chat = stock("smollm2")
    chats = prepare([*(exchanges(f"q{n}", "a" * n) for n in range(1, 9)), {"odd": 1}], chat, on_error="skip")
    return {"chat": chats, "text": prepare([{"text": "abcd", "weight": 0.25}, {"text": "efghij"}], chat)}


def test_the_figures_by_source_are_those_that_the_batches_hold():
    mixture = mix(two_sources(), {"chat": 1, "text": 1})
    (batch,) = batches(mixture, seq_len=4096, global_batch_size=8)
    for number, own in enumerate(mixture.report.sources.values()):
        slots = (batch["source_ids"] == number) & (batch["segment_ids"] > 0)
        assert (own.tokens, own.trained_tokens) == (slots.sum(), (batch["loss_weights"][slots] > 0).sum())
        assert own.loss_share == pytest.approx(batch["loss_weights"][slots].sum() / batch["loss_weights"].sum())
    found = json.loads(json.dumps(mixture.report.as_dict()))["sources"]
    wanted = ("rows_read", "rows_dropped", "examples", "passes")
    assert {name: [own[key] for key in wanted] for name, own in found.items()} == {
        "chat": [9, 1, 8, 1],
        "text": [2, 0, 8, 4],
    }
    assert str(mixture.report).splitlines()[-1].split()[:5] == ["text", "2", "0", "0", "8"]


def test_passes_add_up_over_phases_and_an_unused_source_is_listed():
    phases = [{"weights": {"chat": 1}, "size": 4}, {"weights": {"chat": 1}, "size": 8}]
    found = mix(two_sources(), phases=phases).report.sources
    assert {name: (own.passes, own.loss_share) for name, own in found.items()} == {"chat": (1.5, 1), "text": (0, 0)}


def test_a_corpus_that_is_no_mixture_has_no_sources():
    report = two_sources()["chat"].report
    assert (report.sources, "sources" in report.as_dict(), "passes" in str(report)) == ({}, False, False)
