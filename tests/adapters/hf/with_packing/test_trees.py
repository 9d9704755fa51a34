import pytest

from tests.adapters.hf.with_packing.support import make, one_step
from tests.adapters.samples import loss_one_by_one
from tests.support.architectures import assert_same, outcome, tiny
from tests.support.trees import forest
from turnpack import Example

SOME = [Example(e.tokens, e.weights * (0.5, 1, 2)[i % 3]) for i, e in enumerate(forest(3, 30))]
SHARED = {"more": {"share_prefixes": True}, "seq_len": 128}


def test_training_and_evaluation_are_those_of_each_example_alone_in_fewer_rows(base, tmp_path):
    model = tiny("mistral")
    expected = outcome(model, loss_one_by_one(model, SOME))
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 8, "num_train_epochs": 1}
    trainer = make(base, tmp_path, model, SOME, SOME, **SHARED, **sizes)
    flat = make(base, tmp_path, model, SOME, seq_len=128)
    assert len(trainer.get_train_dataloader().dataset) < len(flat.get_train_dataloader().dataset)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected[0].item(), rel=1e-5)
    assert_same(one_step(trainer), expected, 1e-3)


def test_a_model_that_obeys_no_mask_is_refused_before_the_first_step(tmp_path):
    trainer = make("Trainer", tmp_path, tiny("bloom"), SOME, **SHARED)
    with pytest.raises(ValueError, match="Shared prefixes cannot be exact on this BloomForCausalLM"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_checkpoint_does_not_resume_without_the_option(tmp_path):
    make("Trainer", tmp_path, train=SOME, max_steps=1, save_strategy="steps", save_steps=1, **SHARED).train()
    with pytest.raises(ValueError, match="share_prefixes was True and is now False"):
        make("Trainer", tmp_path, train=SOME, seq_len=128, max_steps=2).train(resume_from_checkpoint=True)
