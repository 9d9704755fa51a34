import json
import shutil
from pathlib import Path

import pytest

from tests.adapters.hf.with_packing.support import LATEST, make, weighted, weights_of
from tests.support.architectures import assert_same

CHECKPOINT_1 = Path(__file__).with_name("trainer_state_1.json")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    make("Trainer", folder, max_steps=1, per_device_train_batch_size=4, save_strategy="steps", save_steps=1).train()
    return folder / "checkpoint-1"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"train": weighted(seed=1)}, "fingerprint"),
        ({"seq_len": 32}, "seq_len"),
        ({"data_seed": 1}, "seed"),
        ({"gradient_accumulation_steps": 2}, "global_batch_size"),
        ({"dataloader_drop_last": True}, "dataloader_drop_last"),
    ],
)
def test_resuming_on_other_data_is_refused(checkpoint, tmp_path, change, named):
    options = {"max_steps": 2, "per_device_train_batch_size": 4, **change}
    with pytest.raises(ValueError, match=f"{named}.*ignore_data_skip=True"):
        make("Trainer", tmp_path, **options).train(str(checkpoint))
    assert make("Trainer", tmp_path, ignore_data_skip=True, **options).train(str(checkpoint)).global_step == 2


@pytest.mark.skipif(not LATEST, reason="the Trainer takes its batch size from the checkpoint")
def test_a_stored_state_of_version_1_resumes_with_the_step_cut_otherwise(checkpoint, tmp_path):
    stored = shutil.copytree(checkpoint, tmp_path / "checkpoint-1") / "trainer_state.json"
    state = json.loads(stored.read_text())
    state["stateful_callbacks"]["PackedData"] = json.loads(CHECKPOINT_1.read_text())
    stored.write_text(json.dumps(state))
    whole = make("Trainer", tmp_path, max_steps=3, per_device_train_batch_size=4)
    halves = make("Trainer", tmp_path, max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    whole.train(), halves.train(str(stored.parent))
    assert_same([weights_of(halves.model)], [weights_of(whole.model)])
