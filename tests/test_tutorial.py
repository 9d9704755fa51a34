"""The tutorial on a tiny model with SmolLM2's vocabulary. sweep_tutorial.py follows it with the real weights."""

import torch
import transformers

from tests.support import pages


def tiny(name, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.from_pretrained(name, num_hidden_layers=1, head_dim=8, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def test_the_tutorial_prints_what_it_shows_and_resumes_with_the_same_losses(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", tiny)
    outputs = pages.follow("tutorial.md", tmp_path)
    for output in outputs:
        assert output.depends_on_weights or output.printed == output.shown
    _, interrupted, resumed, _ = (output.printed.split() for output in outputs if output.depends_on_weights)
    assert (len(resumed), resumed[:6]) == (8, interrupted)
    assert (tmp_path / "smollm2-brief" / "tokenizer.json").exists()
