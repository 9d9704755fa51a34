"""`turnpack stats` on preference pairs that fit in a row only with their prompt there once."""

import json

import pytest

import turnpack
from tests.cli.support import MODEL, recipe_of, run, written
from tests.support import models

PAIRS = [{"prompt": f"{word} " * 60, "chosen": "yes", "rejected": "no, never"} for word in ("oak", "elm", "ash")]
OPTIONS = {"preferences": True, "share_prefixes": True}
SIZES = {"seq_len": 200, "global_batch_size": 1}


@pytest.mark.parametrize("kind", ["rows", "folder", "recipe"])
def test_the_figures_are_those_of_batches_with_shared_prefixes(kind, tmp_path):
    data = written(tmp_path, *PAIRS, PAIRS[0] | {"prompt": "fir " * 150})
    corpus = turnpack.prepare(data, models.chat(), out=tmp_path / "corpus", max_len=200, overlong="drop", **OPTIONS)
    assert corpus.lengths.reshape(-1, 2).sum(1).max() > 200
    source = {"data": str(data), "max_len": 200, "overlong": "drop", **OPTIONS}
    flags = "--seq-len", 200, "--global-batch-size", 1, "--share-prefixes"
    arguments = {
        "rows": (data, *MODEL, "--preferences", *flags),
        "folder": (tmp_path / "corpus", *flags),
        "recipe": (recipe_of(tmp_path, sources={"all": source}, batches=SIZES | {"share_prefixes": True}),),
    }
    figures = json.loads(run("stats", *arguments[kind], "--json"))

    assert (figures["examples"], figures["too_long"]) == (len(corpus), 0)
    dropped = {loss["seq_len"]: loss["dropped"] for loss in figures["losses"]}
    assert dropped.get(200) == (8 - len(corpus) if kind == "rows" else None)
    for packing, found in figures["packing"].items():
        owners = [one["example_ids"] for one in turnpack.batches(corpus, packing=packing, share_prefixes=True, **SIZES)]
        assert found["steps_per_epoch"] == len(owners)
        assert found["fill"] == sum((ids > 0).sum() for ids in owners) / sum(ids.size for ids in owners)
    assert figures["share_prefixes"]["rows"] > figures["share_prefixes"]["shared_rows"]
