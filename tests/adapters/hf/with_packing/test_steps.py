import itertools
import json

import grain
import numpy as np
import pytest
import torch
from click.testing import CliRunner

from tests.adapters.hf.with_packing.support import make, one_step, rows_trained, trained_in, weighted, weights_of
from tests.adapters.samples import CHATS, llama, loss_one_by_one, many
from tests.support.architectures import assert_same, outcome, tiny
from tests.support.models import template
from tests.support.tokenizers import bytewise
from turnpack import Recipe, batches, mix
from turnpack.cli.main import main


def test_each_epoch_holds_each_example_once_in_a_new_order(tmp_path):
    loader = make("Trainer", tmp_path, per_device_train_batch_size=4).get_train_dataloader()
    epochs = [np.concatenate([inputs["labels"][inputs["labels"] >= 0] for inputs in loader]) for _ in range(2)]
    assert epochs[0].tolist() != epochs[1].tolist()
    assert (
        sorted(epochs[0]) == sorted(epochs[1]) == sorted(np.concatenate([e.tokens[e.weights > 0] for e in weighted()]))
    )


@pytest.mark.parametrize(
    ("base", "step", "workers"),
    [("SFTTrainer", 2, 0), ("Trainer", 4, 0), ("Trainer", 5, 1)],
    ids=["early", "at an epoch's end", "in a later epoch"],
)
def test_a_resumed_run_equals_an_unbroken_one(base, tmp_path, step, workers):
    def trainer(folder):
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "dataloader_num_workers": workers}
        saving = {
            "save_strategy": "steps",
            "save_steps": step,
            "restore_callback_states_from_checkpoint": bool(workers),
        }
        model = tiny("llama", attention_dropout=0.2, num_hidden_layers=1)
        return make(base, tmp_path / folder, model, num_train_epochs=2, learning_rate=0.1, **sizes, **saving)

    unbroken, resumed = trainer("unbroken"), trainer("resumed")
    assert unbroken.train().global_step == 8
    resumed.train(str(tmp_path / "unbroken" / f"checkpoint-{step}"))
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))


@pytest.mark.parametrize(("more", "is_anew"), [({}, True), ({"packing": "offline"}, False)])
def test_a_corpus_is_packed_anew_in_each_epoch_unless_offline_and_origins_say_how(tmp_path, more, is_anew):
    some = list(weighted())
    sizes = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "learning_rate": 0.0}
    trainer = make("Trainer", tmp_path, train=some, more=more, **sizes)
    seen = rows_trained(trainer)
    steps = [[tuple(origin.row for origin in row) for row in trainer.origins(step)] for step in range(len(seen))]
    assert seen == [trained_in(some[index] for row in step for index in row) for step in steps]
    first, second = ({row for step in epoch for row in step} for epoch in (steps[:4], steps[4:]))
    assert (len(steps), first != second) == (8, is_anew)


def test_a_checkpoint_resumes_with_other_phases_only_if_they_have_not_begun(tmp_path):
    def trainer(last):
        phases = [{"weights": [1, 0], "size": 12}, {"weights": [0, 1], "size": last}]
        train = mix({"a": weighted(12), "b": weighted(20, 1)}, phases=phases)
        saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 4}
        return make("Trainer", tmp_path / str(last), train=train, per_device_train_batch_size=3, **saving)

    trainer(20).train()
    unbroken, resumed = trainer(15), trainer(15)
    unbroken.train()
    resumed.train(str(tmp_path / "20" / "checkpoint-1"))
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))
    with pytest.raises(ValueError, match="the data's fingerprint"):
        trainer(15).train(str(tmp_path / "20" / "checkpoint-4"))


@pytest.mark.parametrize(
    ("settings", "options", "pieces"),
    [
        ({"epochs": 2, "global_batch_size": 5}, {"per_device_train_batch_size": 2}, 3),
        ({"steps": 3, "global_batch_size": 4, "world_size": 2, "rank": 1}, {"gradient_accumulation_steps": 2}, 2),
        ({"epochs": None, "global_batch_size": 6, "packing": "in_batch"}, {"max_steps": 5}, 1),
    ],
)
def test_the_steps_of_a_batches_are_the_trainers(tmp_path, settings, options, pieces):
    corpus = weighted()
    run = batches(corpus, seq_len=16, seed=5, **settings)
    whole = batches(corpus, seq_len=16, seed=5, **settings | {"world_size": 1, "rank": 0})
    trainer = make("Trainer", tmp_path, train=run, seq_len=None, learning_rate=0.0, **options)
    seen, steps = rows_trained(trainer), range(options.get("max_steps", len(run)))
    assert (trainer.state.global_step, len(seen)) == (len(steps), pieces * len(steps))
    for step in steps:
        examples = [corpus[index] for row in whole.indices(step) for index in row]
        assert list(itertools.chain(*seen[step * pieces : (step + 1) * pieces])) == trained_in(examples)
        assert trainer.origins(step) == whole.origins(step)
        expected = loss_one_by_one(llama(layers=1), examples).item()
        assert trainer.state.log_history[step]["loss"] == pytest.approx(expected, 1e-4)
    assert trainer.args.max_steps == options.get("max_steps", -1)


def test_a_recipes_steps_are_those_that_inspect_shows(tmp_path):
    bytewise(template("smollm2")).save_pretrained(tmp_path / "model")
    recipe = {
        "chat": {"model": str(tmp_path / "model")},
        "sources": {"chats": {"data": str(CHATS)}},
        "prepare": {"max_len": 1024},
    }
    recipe["batches"] = {"seq_len": 1024, "global_batch_size": 1, "steps": 2, "seed": 7}
    (path := tmp_path / "run.yaml").write_text(json.dumps(recipe))
    run = Recipe.from_file(path).batches()
    model = tiny("llama", "sdpa", vocab_size=320, max_position_embeddings=1024, num_hidden_layers=1)
    for step, seen in enumerate(rows_trained(make("Trainer", tmp_path, model, run, seq_len=None))):
        shown = CliRunner().invoke(main, ["inspect", str(path), "--step", str(step)], catch_exceptions=False).stdout
        assert f"a total weight of {len(seen):,}" in shown
        assert seen == run[step]["targets"][run[step]["loss_weights"] > 0].tolist()
    assert step == 1


def test_a_batches_resumes_where_it_stood_and_not_on_other_steps(tmp_path):
    def trainer(**settings):
        run = batches(weighted(), seq_len=16, global_batch_size=4, **settings)
        options = {"per_device_train_batch_size": 3, "save_strategy": "steps", "save_steps": 1, "learning_rate": 0.1}
        return make("Trainer", tmp_path, train=run, seq_len=None, **options)

    unbroken, resumed = trainer(epochs=2), trainer(epochs=2)
    seen = rows_trained(unbroken)
    assert rows_trained(resumed, str(tmp_path / "checkpoint-5")) == seen[10:] != []
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))
    assert rows_trained(trainer(epochs=2), True) == []
    for other, message in (trainer(epochs=2, seed=1), "seed was 0"), (trainer(epochs=3), "an incomplete step"):
        with pytest.raises(ValueError, match=message):
            other.train(True)
    with pytest.raises(ValueError, match="Its train_dataset was a Batches"):
        make("Trainer", tmp_path, per_device_train_batch_size=4, data_seed=0).train(True)


def test_a_lazy_chain_is_trained_and_evaluated_through_its_batches(tmp_path):
    run = batches(grain.MapDataset.source(many()), seq_len=16, global_batch_size=30, packing="none")
    model = llama()
    expected = outcome(model, loss_one_by_one(model, many()))
    trainer = make("Trainer", tmp_path, model, run, run, seq_len=None)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected[0].item(), rel=1e-5)
    assert_same(one_step(trainer), expected, 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 32}, "seq_len=32 would be ignored"),
        ({"more": {"share_prefixes": True}}, "share_prefixes=True would be ignored"),
        ({"data_seed": 1}, "make the batches with seed=1"),
        ({"max_steps": 9}, "steps=9"),
        ({"num_train_epochs": 2}, "num_train_epochs=2 would be ignored"),
        ({"gradient_accumulation_steps": 5}, "has 4 rows on each rank"),
    ],
)
def test_what_a_batches_has_decided_otherwise_is_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        make("Trainer", tmp_path, train=batches(weighted(), seq_len=16, global_batch_size=4), **options).train()
