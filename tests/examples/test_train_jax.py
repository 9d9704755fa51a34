"""examples/train_jax.py against transformers."""

import runpy
import sys

import jax
import pytest
import torch
import transformers

import turnpack
from tests.adapters.samples import CHATS, ROOT
from tests.support import models


def test_the_example_has_the_loss_of_transformers_and_resumes_from_orbax(tmp_path, monkeypatch, capsys):
    small = models.tokenizer(models.SMOLLM).train_new_from_iterator([CHATS.read_text()], 1000, show_progress=False)
    chat, sizes = turnpack.ChatFormat(small), {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(chat.tokenizer), num_hidden_layers=2, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    for part in model, chat.tokenizer:
        part.save_pretrained(tmp_path / "model")

    compiled, compile_anew = {}, jax.stages.Lowered.compile

    def compile_once(lowered):
        """The three runs have one program, which takes longer to compile than to run."""
        if (text := lowered.as_text()) not in compiled:
            compiled[text] = compile_anew(lowered)
        return compiled[text]

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_once)

    def losses(*arguments):
        script = str(ROOT / "examples" / "train_jax.py")
        monkeypatch.setattr(sys, "argv", [script, "--model", str(tmp_path / "model"), *map(str, arguments)])
        runpy.run_path(script, run_name="__main__")
        return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]

    folder = tmp_path / "checkpoints"
    unbroken = losses("--steps", 3)
    assert losses("--steps", 1, "--checkpoints", folder) + losses("--steps", 3, "--checkpoints", folder) == unbroken

    corpus = turnpack.prepare(CHATS, chat, max_len=256)
    batch = turnpack.pack(corpus, seq_len=256).shuffle(seed=0).repeat().batch(4)[0]
    total = 0
    for row, segment in {(row, int(own)) for row, ids in enumerate(batch["segment_ids"]) for own in ids if own}:
        own = {name: torch.tensor(array[row, batch["segment_ids"][row] == segment]) for name, array in batch.items()}
        logits = model(own["tokens"][None]).logits[0]
        total += (
            torch.nn.functional.cross_entropy(logits, own["targets"].long(), reduction="none") @ own["loss_weights"]
        )
    assert unbroken[0] == pytest.approx(total.item() / batch["loss_weights"].sum(), abs=1e-4)
