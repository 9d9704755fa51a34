import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close

import turnpack
from tests.adapters.hf.for_model.support import FOREST, TREES
from tests.adapters.samples import examples, gradients, llama, loss_one_by_one, many
from turnpack import Example, collate
from turnpack.fields import Preference
from turnpack_adapters.hf import for_model, token_log_probs


@pytest.fixture(scope="module")
def convert():
    return for_model(llama())


def test_labels_are_not_shifted_and_none_follows_a_border(convert):
    row = [Example([11, 12, 13, 21, 22, 2], [0, 0, 0, 1, 1, 1]), Example([8, 9], [1, 1])]
    assert convert(collate([row], seq_len=9, pad_id=2))["labels"].tolist() == [[-100] * 3 + [21, 22, 2, -100, 9, -100]]


def test_a_pack_is_spelled_as_by_the_flattening_collator_of_transformers(convert):
    some = examples([3, 5, 2])
    features = [
        {"input_ids": e.tokens.tolist(), "labels": torch.tensor(e.tokens).where(torch.tensor(e.weights) > 0, -100)}
        for e in some
    ]
    expected = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(features)
    inputs = convert(collate([some]))
    assert_close({name: inputs[name] for name in expected}, expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(("packing", "align"), [("none", 1), ("in_batch", 1), ("offline", 4)])
def test_the_loss_is_that_of_each_example_alone(device, attention, packing, align):
    model, some = llama(attention), many(7)
    expected = loss_one_by_one(model, some)
    batch = turnpack.batches(some, seq_len=32, global_batch_size=8, packing=packing, align=align)[0]
    assert_close(model.to(device)(**for_model(model)(batch, device)).loss.cpu(), expected)


def test_flash_attention_is_given_the_borders_of_packs_and_the_branches_of_trees(monkeypatch):
    """transformers' own flash path, around a plain kernel with flash-attn's interface."""
    from transformers import modeling_flash_attention_utils as flash

    def varlen(query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
        assert (cu_seqlens_q.dtype, cu_seqlens_q[-1], cu_seqlens_k[-1]) == (torch.int32, len(query), len(key))
        assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
        offsets = (query, cu_seqlens_q), (key, cu_seqlens_k), (value, cu_seqlens_k)
        parts = zip(*(x.transpose(0, 1).split(own.diff().tolist(), 1) for x, own in offsets), strict=True)
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(q, k, v, lower_right(q.shape[1], k.shape[1])) for q, k, v in parts], 1).transpose(0, 1)

    def lower_right(queries, keys):
        return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)

    def plain(*tensors, **options):
        parts = (x.transpose(1, 2) for x in tensors)
        return torch.nn.functional.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2)

    def options(max_seqlen_q=None, max_seqlen_k=None, **others):
        return {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}

    model, some = llama(), many(7)
    expected, expected_on_trees = loss_one_by_one(model, some), loss_one_by_one(model, FOREST)
    kernels = plain, varlen, None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_: (kernels, (options, None)))
    model.config._attn_implementation_internal = "flash_attention_2"
    batch = turnpack.batches(some, seq_len=32, global_batch_size=4, align=4)[0]
    convert = for_model(model)
    assert "cu_seq_lens_q" in convert(batch)
    assert_close(model(**convert(batch)).loss, expected)
    assert_close(model(**convert(TREES)).loss, expected_on_trees)


def test_unpacked_rows_can_leave_the_positions_to_the_model(convert):
    model, some = llama(), many(3)
    inputs = convert(collate([[example] for example in some] + [[]]), packed=False)
    assert "position_ids" not in inputs
    assert_close(model(**inputs).loss, loss_one_by_one(model, some))


def test_accumulating_over_ranks_and_pieces_gives_the_gradients_of_the_whole_step(convert):
    model, some = llama(), many(9)
    loss_one_by_one(model, some).backward()
    expected = gradients(model)
    model.zero_grad()
    for rank in range(2):
        batches = turnpack.batches(some, seq_len=16, global_batch_size=10, rank=rank, world_size=2)
        for piece in turnpack.micro_batches(batches[0], 1):
            model(**convert(piece, total_weight=batches.total_weight(0))).loss.backward()
    assert_close(gradients(model), expected)


@pytest.mark.parametrize("total_weight", [None, 0.0])
def test_an_empty_micro_batch_gives_no_loss_and_no_gradient(convert, total_weight):
    model = llama()
    loss = model(**convert(collate([[], []], seq_len=4), total_weight=total_weight)).loss
    loss.backward()
    assert loss == 0
    assert not gradients(model).any()


@pytest.mark.parametrize("weight", [0.5, 2])
def test_a_weight_is_applied_by_the_model_that_was_tested_and_refused_by_any_other(weight):
    model, rows = llama(), [examples([3]), [*examples([2]), Example([5, 6], [0, weight])]]
    inputs = for_model(model)(collate(rows))
    assert_close(model(**inputs).loss, loss_one_by_one(model, [*rows[0], *rows[1]]))
    with pytest.raises(ValueError, match=f"Row 1, segment 2 has the loss weight {weight}"):
        llama()(**inputs)


UNUSUAL = {
    "the extras 'advantage'": Example([5, 6, 7], [0, 1, 1], extras={"advantage": -1.0}),
    "train on the rejected": Example([5, 6, 7], [0, 1, 1], preference=Preference(False)),
}


@pytest.mark.parametrize("said", UNUSUAL)
def test_the_models_own_loss_is_not_trained_on_what_it_would_pass_over_but_the_logits_are(convert, said):
    model, batch = llama(), collate([[UNUSUAL[said]]])
    with pytest.raises(ValueError, match=said):
        convert(batch, total_weight=2)
    inputs = pickle.loads(pickle.dumps(convert(batch)))
    with pytest.raises(ValueError, match=said):
        model(**inputs).loss.backward()
    token_log_probs(model(**inputs).logits, inputs["labels"], batch).mean().backward()
    found = gradients(model)
    model.zero_grad()
    (loss_one_by_one(model, [UNUSUAL[said]]) * -2 / 3).backward()
    assert_close(found, gradients(model))
