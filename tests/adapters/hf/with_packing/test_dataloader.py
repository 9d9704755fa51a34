import numpy as np
import pytest
import torch

from tests.adapters.hf.with_packing.support import make, weighted, weights_of
from tests.support.architectures import tiny


def test_each_epoch_holds_each_example_once_in_a_new_order(tmp_path):
    loader = make("Trainer", tmp_path, per_device_train_batch_size=4).get_train_dataloader()
    epochs = [np.concatenate([inputs["labels"][inputs["labels"] >= 0] for inputs in loader]) for _ in range(2)]
    assert epochs[0].tolist() != epochs[1].tolist()
    assert (
        sorted(epochs[0]) == sorted(epochs[1]) == sorted(np.concatenate([e.tokens[e.weights > 0] for e in weighted()]))
    )


@pytest.mark.parametrize(
    ("step", "workers"), [(2, 0), (4, 0), (5, 1)], ids=["early", "at an epoch's end", "in a later epoch"]
)
def test_a_resumed_run_equals_an_unbroken_one(base, tmp_path, step, workers):
    def trainer(folder):
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "dataloader_num_workers": workers}
        saving = {
            "save_strategy": "steps",
            "save_steps": step,
            "restore_callback_states_from_checkpoint": bool(workers),
        }
        model = tiny("llama", attention_dropout=0.2)
        return make(base, tmp_path / folder, model, num_train_epochs=2, learning_rate=0.1, **sizes, **saving)

    unbroken, resumed = trainer("unbroken"), trainer("resumed")
    assert unbroken.train().global_step == 8
    resumed.train(str(tmp_path / "unbroken" / f"checkpoint-{step}"))
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))
