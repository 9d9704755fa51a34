import pytest

from tests.adapters.hf.for_model.support import BATCH, LATEST, SOME, exact_inputs, is_packed
from tests.adapters.samples import examples
from tests.support.architectures import tiny
from turnpack import collate
from turnpack_adapters.hf import for_model


def test_a_row_may_be_wider_than_the_models_positions_but_an_example_may_not():
    model = tiny("gpt2")
    assert is_packed(exact_inputs(model, batch=collate([SOME])), collate([SOME])) or not LATEST
    exact_inputs(model, examples([96]), collate([examples([96])]))
    with pytest.raises(ValueError, match="max_len=96"):
        for_model(model)(collate([examples([97])]))


def test_examples_on_both_sides_of_a_switch_in_rotary_frequencies_are_refused():
    factors = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    rope = {"rope_parameters": factors | {"rope_type": "longrope"}} if LATEST else {"rope_scaling": factors}
    model = tiny("phi3", original_max_position_embeddings=40, sliding_window=None, **rope)
    with pytest.raises(ValueError, match=r"max_len=40.*one example at a time"):
        for_model(model)(BATCH)
    for some in examples([40, 3]), examples([41]):
        exact_inputs(model, some, collate([some]))
