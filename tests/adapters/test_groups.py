"""From log-probabilities to each group's sums, in torch and JAX."""

import jax
import numpy as np
import pytest
import torch

from tests.adapters.samples import VOCAB
from tests.support.architectures import tiny
from tests.support.models import chat
from turnpack import Example, batches, collate, micro_batches, prepare
from turnpack_adapters import jax as jax_adapter
from turnpack_adapters import torch as torch_adapter
from turnpack_adapters.hf import for_model, token_log_probs

PACKINGS = [
    {"packing": "offline"},
    {"packing": "none"},
    {"packing": "in_batch", "micro_batch_size": 2},
    {"packing": "offline", "share_prefixes": True},
]


@pytest.fixture(scope="module")
def corpus():
    """Pairs and labelled answers, of which several have one long prompt."""
    random = np.random.default_rng(0)
    prompts = [random.integers(3, VOCAB, length) for length in (2, 33, 34)]
    rows = []
    for number in range(9):
        first, second = (random.integers(3, VOCAB, random.integers(1, 6)) for _ in range(2))
        pair, labelled = {"chosen_ids": first, "rejected_ids": second}, {"completion_ids": first, "label": number == 4}
        rows.append({"prompt_ids": prompts[number % 3]} | (pair if number % 4 else labelled))
    return prepare(rows, chat(), preferences=True)


def expected_sums(corpus, log_probs_of):
    """Each group's four sums, from its examples alone."""
    sums = {}
    for example in corpus:
        own = sums.setdefault(example.origin.row, np.zeros(4))
        side, weights = int(not example.preference.preferred), example.weights[1:]
        own[[side, side + 2]] += log_probs_of(example.tokens) @ weights, weights.sum()
    return sorted(map(tuple, sums.values()), key=_order)


def found_sums(each):
    tables = [np.stack([np.asarray(array) for array in sums], -1).reshape(-1, 4) for sums in each]
    return sorted((tuple(group) for table in tables for group in table if group.any()), key=_order)


def _order(group):
    return group[0] + 2 * group[1]


@pytest.mark.parametrize("options", PACKINGS, ids=str)
def test_both_frameworks_give_each_group_the_sums_of_its_examples_and_jax_compiles_once(corpus, options):
    def made_up(batch):
        log_probs = -np.sqrt(batch["targets"] + batch["position_ids"] / 8).astype(np.float32)
        return np.where(batch["loss_weights"] > 0, log_probs, np.float32("nan"))

    shapes = []

    @jax.jit
    def jitted(log_probs, batch):
        shapes.append(log_probs.shape)
        return jax_adapter.group_log_probs(log_probs, batch)

    run = list(batches(corpus, seq_len=90, global_batch_size=4, **options))
    expected = expected_sums(corpus, lambda tokens: -np.sqrt(tokens[1:] + np.arange(len(tokens) - 1) / 8))
    pieces = [piece for batch in run for piece in micro_batches(batch, 1)]
    in_torch = [torch_adapter.group_log_probs(torch.tensor(made_up(p)), torch_adapter.to_torch(p)) for p in pieces]
    in_jax = [jitted(made_up(piece), jax_adapter.to_jax(piece)) for piece in pieces]
    for each in in_torch, in_jax:
        np.testing.assert_allclose(found_sums(each), expected, rtol=1e-5)
        assert sum(int(sums.is_pair.sum()) for sums in each) == 6
    assert len(shapes) == len({piece["tokens"].shape for piece in pieces})
    assert options["packing"] == "in_batch" or len(shapes) == 1


def test_sums_are_float32_and_their_gradient_is_the_weight_of_each_side(corpus):
    batch = batches(corpus, seq_len=90, global_batch_size=2)[0]
    expected = batch["loss_weights"] * (2 * batch["preferred"] - 1)
    log_probs = torch.full(expected.shape, -1.0, dtype=torch.bfloat16, requires_grad=True)
    sums = torch_adapter.group_log_probs(log_probs, batch)
    (sums.chosen - sums.rejected).sum().backward()
    assert (sums.chosen.dtype, log_probs.grad.tolist()) == (torch.float32, expected.tolist())

    def margin(log_probs):
        sums = jax_adapter.group_log_probs(log_probs, jax_adapter.to_jax(batch))
        return (sums.chosen - sums.rejected).sum()

    value, gradient = jax.value_and_grad(margin)(jax.numpy.full(expected.shape, -1, "bfloat16"))
    assert (value.dtype, gradient.tolist()) == (np.float32, expected.tolist())


@pytest.mark.parametrize("adapter", [torch_adapter, jax_adapter])
def test_a_batch_without_groups_or_shifted_log_probs_are_refused(corpus, adapter):
    with pytest.raises(ValueError, match="preferences=True"):
        adapter.group_log_probs(np.zeros((1, 2)), collate([[Example([5, 6], [0, 1])]]))
    with pytest.raises(ValueError, match="no further shift"):
        adapter.group_log_probs(np.zeros((1, 89)), batches(corpus, seq_len=90, global_batch_size=1)[0])


@pytest.mark.parametrize(
    ("kind", "shared", "packed"),
    [("llama", False, True), ("llama", True, True), ("llama", True, False), ("mamba", False, True)],
)
def test_a_models_log_probs_come_back_to_the_batchs_slots_from_any_layout(corpus, kind, shared, packed):
    model = tiny(kind, num_hidden_layers=2).requires_grad_(False)
    to_model, each = for_model(model), []
    for batch in batches(corpus, seq_len=90, global_batch_size=3, share_prefixes=shared):
        labels = (inputs := to_model(batch, packed=packed)).pop("labels")
        each.append(
            torch_adapter.group_log_probs(token_log_probs(logits := model(**inputs).logits, labels, batch), batch)
        )

    def alone(tokens):
        ids = torch.tensor(tokens).long()
        return model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].numpy()

    np.testing.assert_allclose(found_sums(each), expected_sums(corpus, alone), rtol=1e-4)
    with pytest.raises(ValueError, match="not made of this batch"):
        token_log_probs(logits, labels, batches(corpus, seq_len=90, global_batch_size=8)[0])
