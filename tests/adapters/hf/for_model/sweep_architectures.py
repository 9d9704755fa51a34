"""Every causal architecture of the installed transformers that can be made tiny is exact or refused."""

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.adapters.hf.for_model.support import BATCH, SOME, is_packed
from tests.adapters.samples import loss_one_by_one
from tests.support.architectures import assert_same, outcome, tiny
from turnpack_adapters.hf import for_model


@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_an_architecture_is_exact_or_refused(kind):
    try:
        model = tiny(kind)
        expected = outcome(model, loss_one_by_one(model, SOME))
        assert_same(outcome(model, loss_one_by_one(model, SOME)), expected)
    except Exception as error:
        pytest.skip(f"it does not run alike twice at this size: {error!r:.60}")
    try:
        inputs = for_model(model)(BATCH)
    except ValueError:
        pytest.xfail("refused")
    assert_same(outcome(model, model(**inputs).loss), expected, 1e-3)
    print("packed" if is_packed(inputs) else "one example a row")
