"""examples/train_torch.py, alone and under torchrun."""

import runpy
import sys

import pytest
import torch
import transformers

from tests.adapters.samples import ROOT
from tests.support import models
from tests.support.torchrun import on_two_ranks


def test_the_example_has_the_same_losses_alone_and_on_two_torchrun_ranks(tmp_path, monkeypatch, capsys):
    tokenizer = models.small_tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(
        tmp_path
    )
    tokenizer.save_pretrained(tmp_path)
    script = [str(ROOT / "examples" / "train_torch.py"), "--model", str(tmp_path), "--seq-len", "256", "--steps", "3"]

    monkeypatch.setattr(sys, "argv", script)
    runpy.run_path(script[0], run_name="__main__")
    alone = capsys.readouterr().out

    def losses(output):
        return [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step ")]

    assert len(losses(alone)) == 3
    assert losses(on_two_ranks(*script)) == pytest.approx(losses(alone), abs=2e-4)
