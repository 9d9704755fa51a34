"""examples/dpo_torch.py and dpo_jax.py against TRL."""

import contextlib
import functools
import io
import json
import runpy
import sys

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

from tests.adapters.samples import ROOT
from tests.support.tokenizers import merging
from turnpack import ChatFormat, batches, prepare


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny Llama. Its template ends at the stop token, as TRL would also train the line break after that."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = merging(
        "{% for m in messages %}<|start|>{{ m.role }}<|says|>{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant<|says|>{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=0.3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


PAIRS = {
    "messages": [json.loads(line) for line in (ROOT / "examples/pairs.jsonl").read_text().splitlines()[:4]],
    "strings": [
        {"chosen": "The sky is green.", "rejected": "The sky is grey."},
        {"chosen": "It is the user", "rejected": "It is the usual"},
        {"chosen": "One, two, " * 4 + "three.", "rejected": "One, two, " * 4 + "four."},
    ],
}


@functools.cache
def trained_by_trl(kind, folder):
    """A file of pairs, and DPOTrainer's losses in three steps of SGD on all of them."""
    rows = PAIRS[kind]
    (path := folder / f"{kind}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    optimizing = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    config = trl.DPOConfig(
        str(folder / "run"), per_device_train_batch_size=len(rows), max_steps=3, logging_steps=1, **optimizing, **quiet
    )
    trainer = trl.DPOTrainer(str(folder), args=config, train_dataset=datasets.Dataset.from_list(rows))
    trainer.train()
    return path, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("framework", "kind", "flag"),
    [
        ("torch", "messages", "--packing=offline"),
        ("torch", "messages", "--packing=none"),
        ("torch", "strings", "--share-prefixes"),
        ("jax", "messages", "--packing=offline"),
        ("jax", "strings", "--share-prefixes"),
    ],
)
def test_the_dpo_examples_have_the_losses_of_trls_trainer(folder, monkeypatch, framework, kind, flag):
    path, expected = trained_by_trl(kind, folder)
    corpus = prepare(path, ChatFormat.from_pretrained(folder), preferences=True)
    options = {"packing": "none"} if "none" in flag else {"share_prefixes": "share" in flag}
    rows = batches(corpus, seq_len=192, global_batch_size=1, **options).steps_per_epoch
    settings = [f"--model={folder}", "--seq-len=192", f"--batch-size={rows}", "--steps=3", "--learning-rate=0.1"]
    monkeypatch.setattr(sys, "argv", ["dpo", str(path), flag, *settings])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(ROOT / f"examples/dpo_{framework}.py"))
    assert expected[2] < expected[0] - 0.02
    np.testing.assert_allclose(
        [float(line.split()[-1]) for line in printed.getvalue().splitlines()], expected, atol=2e-5
    )
