"""Small examples, and a small model to train on them."""

from pathlib import Path

import numpy as np

from turnpack import Example

ROOT = Path(__file__).parents[2]
CHATS = ROOT / "examples" / "chats.jsonl"
VOCAB = 64


def examples(lengths, seed=0):
    """Random tokens, of which the second half is trained."""
    random = np.random.default_rng(seed)
    return [Example(random.integers(3, VOCAB, n), np.arange(n) >= n // 2) for n in lengths]


def many(count=23, seed=0):
    return examples(np.random.default_rng(seed).integers(3, 14, count), seed)


def llama(attention="sdpa", layers=2):
    """Only with a second layer does the loss depend on what the untrained tokens attend to."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": layers, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCAB, initializer_range=0.3, attn_implementation=attention, **sizes)
    return transformers.LlamaForCausalLM(config)


def loss_one_by_one(model, some):
    """The loss per trained token, with each example run alone and nothing of turnpack's in between."""
    import torch

    total = 0
    for example in some:
        ids = torch.tensor(example.tokens).long()
        losses = torch.nn.functional.cross_entropy(
            model(input_ids=ids[None], use_cache=False).logits[0, -len(ids) : -1], ids[1:], reduction="none"
        )
        total = total + losses @ torch.tensor(example.weights[1:])
    return total / sum(float(example.weights[1:].sum()) for example in some)


def gradients(model):
    import torch

    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
