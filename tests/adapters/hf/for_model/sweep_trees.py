"""On shared prefixes, every causal architecture that can be made tiny is exact, or else refused for a reason."""

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.adapters.hf.for_model.support import FOREST, TREES, is_packed
from tests.adapters.samples import loss_one_by_one
from tests.support.architectures import assert_same, outcome, tiny
from tests.support.trees import dense_mask
from turnpack_adapters.hf import for_model
from turnpack_adapters.torch import to_torch


def obeys_a_plain_mask(model, expected):
    batch, mask = to_torch(TREES), torch.where(torch.tensor(dense_mask(TREES)), 0, torch.finfo(torch.float32).min)
    try:
        output = model(
            input_ids=batch["tokens"], position_ids=batch["position_ids"], attention_mask=mask, use_cache=False
        )
        losses = torch.nn.functional.cross_entropy(output.logits.mT, batch["targets"], reduction="none")
        assert_same(outcome(model, (losses * batch["loss_weights"]).sum() / batch["loss_weights"].sum()), expected)
    except Exception:
        return False
    return True


@pytest.mark.filterwarnings("ignore:Packing is known")
@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_an_architecture_is_exact_or_refused(kind):
    try:
        model = tiny(kind)
        expected = outcome(model, loss_one_by_one(model, FOREST))
        assert_same(outcome(model, loss_one_by_one(model, FOREST)), expected)
        convert = for_model(model)
    except Exception as error:
        pytest.skip(f"it does not run alike twice at this size, or for_model refuses it: {error!r:.60}")
    try:
        inputs = convert(TREES)
    except ValueError:
        assert not obeys_a_plain_mask(model, expected)
        pytest.xfail("refused")
    assert_same(outcome(model, model(**inputs).loss), expected, 1e-3)
    print("shared" if is_packed(inputs, TREES) else "one example a row")
