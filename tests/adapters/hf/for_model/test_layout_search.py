import pytest
import transformers

from tests.adapters.hf.for_model.support import SOME, exact_inputs, is_packed
from tests.adapters.samples import llama
from tests.support.architectures import tiny
from turnpack import collate
from turnpack_adapters.hf import for_model


def test_sparse_attention_gets_one_joined_row():
    if "deepseek_v32" not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    model = tiny("deepseek_v32", qk_rope_head_dim=4, qk_nope_head_dim=4, head_dim=4, index_n_heads=16)
    assert is_packed(exact_inputs(model))


def test_a_block_mask_keeps_a_sliding_window():
    model = tiny("gemma2")

    def without_positions(_, args, kwargs):
        return args, {name: value for name, value in kwargs.items() if name != "position_ids"}

    model.register_forward_pre_hook(without_positions, with_kwargs=True)
    assert set(exact_inputs(model)["attention_mask"]) == {"full_attention", "sliding_attention"}


@pytest.mark.parametrize(
    ("kind", "options"),
    [("mpt", {}), ("llama4_text", {"floor_scale": 60}), ("llama4_text", {"attention_chunk_size": 60})],
)
@pytest.mark.filterwarnings("ignore:Packing is known")
def test_a_row_wider_than_the_model_counts_is_still_exact(kind, options):
    exact_inputs(tiny(kind, **options), batch=collate([SOME]))


def test_what_is_no_causal_model_is_refused():
    sizes = {"vocab_size": 64, "d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1}
    with pytest.raises(ValueError, match="has an encoder"):
        for_model(transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)))
    with pytest.raises(ValueError, match="no logits"):
        for_model(llama().model)
    with pytest.raises(TypeError, match="but got a str"):
        for_model("gpt2")
