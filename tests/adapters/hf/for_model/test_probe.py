import pytest
import torch
import transformers

from tests.adapters.hf.for_model.support import BATCH, PACKED, SOME, is_packed, tiny
from tests.adapters.samples import llama
from turnpack_adapters.hf import for_model


class Leaky(transformers.LlamaForCausalLM):
    """Adds a share of the slot before to each embedding, from the slot `start` on, and reads no borders for that."""

    def __init__(self, gate, start=1, only_in_training=False):
        super().__init__(llama(layers=1).config)
        self.gate, self.start, self.only_in_training = torch.nn.Parameter(torch.tensor(gate)), start, only_in_training

    def forward(self, input_ids, **kwargs):
        own = self.model.embed_tokens(input_ids)
        if self.training or not self.only_in_training:
            own = own + self.gate * own.roll(1, 1) * (torch.arange(own.shape[1]) >= self.start)[:, None]
        return super().forward(inputs_embeds=own, **kwargs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("kind", "attention", "dtype"),
    [
        ("llama", "sdpa", torch.bfloat16),
        ("mixtral", "sdpa", torch.float32),
        ("mixtral", "eager", torch.bfloat16),
        ("jamba", "sdpa", torch.bfloat16),
    ],
)
def test_rounding_neither_hides_a_leak_nor_passes_for_one(kind, attention, dtype, device):
    model = tiny(kind, attention, initializer_range=0.02).to(device, dtype)
    assert is_packed(for_model(model)(BATCH, device)) == (kind in PACKED)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"gate": 0.0}, torch.float32),
        ({"gate": 1e-6}, torch.bfloat16),
        ({"gate": 0.01}, torch.bfloat16),
        ({"gate": 1.0, "start": 200}, torch.float32),
        ({"gate": 1.0, "only_in_training": True}, torch.bfloat16),
    ],
    ids=str,
)
def test_a_leak_is_seen_behind_a_closed_gate_late_in_a_row_or_only_in_training(options, dtype):
    assert len(for_model(Leaky(**options).to(dtype).eval())(BATCH)["input_ids"]) == len(SOME)


@pytest.mark.parametrize(
    ("kind", "options"), [("mixtral", {"output_router_logits": True}), ("marian", {"decoder_vocab_size": 64})]
)
def test_a_loss_that_is_not_the_next_tokens_is_refused(kind, options):
    with pytest.raises(ValueError, match="with_packing"):
        for_model(tiny(kind, **options))


def test_a_model_whose_rows_meet_in_training_is_refused():
    model = llama().eval()
    model.model.norm.register_forward_hook(lambda norm, _, out: out - out.mean(0) * norm.training)
    with pytest.raises(ValueError, match=r"other rows of a batch.*one example of the corpus at a time"):
        for_model(model)
