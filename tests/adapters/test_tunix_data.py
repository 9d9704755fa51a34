"""How Tunix's packed trainers read their data: an earlier release's checkpoint, the evaluation, and pairs."""

import pytest

pytest.importorskip("tunix")

import optax
from tunix.sft.dpo import dpo_trainer

from tests.adapters.test_stored import SAVED, counting_run
from tests.adapters.test_tunix import EXAMPLES, PAIRS, Leaky, packed_trainer, run, tiny
from turnpack_adapters.tunix import with_packing


def recorded(batches, seen):
    return batches.map(lambda batch: seen.append(batch["tokens"].tolist()) or batch)


def test_a_checkpoint_with_stored_metadata_goes_on_with_the_batches_that_were_due(tmp_path):
    first, seen = packed_trainer(tiny(), checkpoint_root_directory=str(tmp_path)), []
    first.checkpoint_manager.save(2, first.model, first.optimizer, force=True, custom_metadata=SAVED["metadata"])
    first.checkpoint_manager.close()
    packed_trainer(tiny(), checkpoint_root_directory=str(tmp_path)).train(recorded(counting_run(), seen))
    assert seen == SAVED["rest"]


def test_each_batch_of_the_evaluation_is_built_once_and_an_endless_one_is_refused():
    held_out, seen = run(EXAMPLES, 2), []
    packed_trainer(tiny()).train(run(rows=2, steps=1), recorded(held_out, seen))
    assert seen == [batch["tokens"].tolist() for batch in held_out]
    with pytest.raises(ValueError, match="endless"):
        packed_trainer(tiny()).train(run(), run(epochs=None))


def test_a_model_that_leaks_between_the_sides_of_a_pair_is_not_sent_to_another_packing():
    config = dpo_trainer.DPOTrainingConfig(eval_every_n_steps=9, algorithm="orpo")
    with pytest.raises(ValueError, match="Tunix's own DPOTrainer") as refusal:
        with_packing(dpo_trainer.DPOTrainer)(Leaky(), None, optax.sgd(0.1), config).train(run(PAIRS, 2, packing="none"))
    assert "packing='none'" not in str(refusal.value)
