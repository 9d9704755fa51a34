"""What the adapters stored at commit 9c5e91a still opens. The files in stored/ are never written again."""

import json
from pathlib import Path

import turnpack
from tests.support import megatron_trainer as trainer
from tests.support import tokenizers
from tests.support.megatron import isolated

STORED = Path(__file__).parent / "stored"
SAVED = json.loads((STORED / "tunix.json").read_text())
TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}</s>{% endfor %}{{ '<a>' * add_generation_prompt }}"


def counting_run():
    examples = [turnpack.Example(range(first, first + 3 + first % 5), [1] * (3 + first % 5)) for first in range(3, 23)]
    return turnpack.batches(examples, seq_len=16, global_batch_size=2, seed=3, steps=5)


def pair_configuration():
    from tests.adapters.test_megatron_bridge import dpo_configuration

    rows = [{"prompt": f"Half of {2 * n}?", "chosen": "1" * n, "rejected": "I do not know."} for n in range(1, 5)]
    return dpo_configuration(turnpack.prepare(rows, tokenizers.custom(TEMPLATE), preferences=True), STORED / "scores")


def test_the_state_in_tunixs_metadata_gives_the_batches_that_were_due():
    rest = counting_run().iterate(SAVED["metadata"]["turnpack"])
    assert [batch["tokens"].tolist() for batch in rest] == SAVED["rest"]


@isolated
def test_bridges_dpo_gets_each_pair_with_its_stored_scores():
    """The reference that wrote them gave every token a loss of 1."""
    from megatron.bridge.training.dpo_train import validate_dpo_run_config

    cfg = pair_configuration()
    validate_dpo_run_config(cfg)
    with trainer.world() as groups:
        batch = next(trainer.data_iterators(cfg, groups)[0])
    assert sorted(batch["pair_id"].tolist()) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert batch["ref_logprob_sum"].tolist() == (-batch["loss_mask"].sum(1)).tolist()
