"""examples/rl_loop.py, which samples and then trains."""

import runpy
import sys

import transformers

from tests.adapters.samples import ROOT
from tests.support import models


def test_the_example_takes_a_policy_step_on_the_probabilities_that_it_sampled_with(monkeypatch, tmp_path):
    """With SmolLM2's tokenizer and small random weights. The sweep runs the real ones."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=49152, **sizes)).save_pretrained(tmp_path)
    models.tokenizer(models.SMOLLM).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["rl_loop.py", "--model", str(tmp_path), "--group", "2", "--max-tokens", "2"])
    made = runpy.run_path(str(ROOT / "examples" / "rl_loop.py"))
    assert (made["weights"].sum(), made["drift"] < 1e-3) == (4, True)
