"""A step costs what its examples cost, and is exact under the wrappers that training uses."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import turnpack
from tests.adapters.hf.for_model.support import BATCH, FOREST, LATEST, SOME, TREES, exact_inputs, tiny
from tests.adapters.samples import examples, llama, loss_one_by_one
from tests.support.architectures import assert_same, outcome
from tests.support.trees import rollouts
from turnpack import collate
from turnpack_adapters.hf import for_model, score

pytestmark = pytest.mark.skipif(not LATEST, reason="needs the attention interface of transformers 5")
BOTH = pytest.mark.parametrize(("some", "batch"), [(SOME, BATCH), (FOREST, TREES)], ids=["packs", "trees"])


class Largest(TorchDispatchMode):
    """Finds the most numbers that any operation writes at once."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        written = (
            leaf.untyped_storage().nbytes() // leaf.itemsize for leaf in tree_leaves(result) if torch.is_tensor(leaf)
        )
        self.size = max([self.size, *written])
        return result


def slots_seen(model, step):
    """The shape of the tokens in each forward pass of this step, and its result."""
    seen = []
    with model.get_input_embeddings().register_forward_hook(lambda _, args, __: seen.append(tuple(args[0].shape))):
        return seen, step()


@pytest.mark.parametrize(("kind", "attention"), [("llama", "sdpa"), ("mistral", "sdpa"), ("gpt_oss", "eager")])
def test_no_square_of_a_row_is_made(kind, attention):
    model = tiny(kind, attention, num_key_value_heads=2)
    convert = for_model(model)
    for some, shared in (examples([40] * 25), False), (rollouts(4, 5, 60), True):
        batch = turnpack.batches(some, seq_len=1024, global_batch_size=1, share_prefixes=shared)[0]
        with Largest() as largest:
            found = outcome(model, model(**convert(batch)).loss)
        assert largest.size < 1024**2 / 4
        assert_same(found, outcome(model, loss_one_by_one(model, some)))


@pytest.mark.parametrize(
    ("kind", "attention", "options"),
    [
        ("llama", "sdpa", {}),
        ("mistral", "sdpa", {"sliding_window": 530}),
        ("llama4_text", "eager", {"attention_chunk_size": 300}),
    ],
)
def test_long_examples_and_branches_are_exact(kind, attention, options):
    model = tiny(kind, attention, num_hidden_layers=1, max_position_embeddings=2048, **options)
    root, *tails = examples([520, 1, 560, 30])
    some = [turnpack.Example([*root.tokens, *tail.tokens], [0] * 520 + [1] * len(tail)) for tail in tails]
    exact_inputs(model, some, turnpack.batches(some, seq_len=1200, global_batch_size=1, share_prefixes=True)[0])


def test_trees_under_autocast_are_as_close_as_examples_alone():
    model = tiny("llama", "sdpa", num_key_value_heads=2, initializer_range=0.05)
    inputs, expected = for_model(model)(TREES), outcome(model, loss_one_by_one(model, FOREST))
    with torch.autocast("cpu", torch.bfloat16):
        output = model(**inputs)
    assert output.logits.argmax(-1).shape == TREES["tokens"].shape
    assert_same(outcome(model, output.loss), expected, 0.02)


def test_a_window_that_the_config_does_not_name_is_kept(monkeypatch):
    masking = transformers.masking_utils
    narrowed = functools.partial(masking.create_causal_mask, and_mask_function=masking.sliding_window_overlay(300))
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "create_causal_mask", narrowed)
    some = examples([20, 400])
    exact_inputs(llama(), some, collate([some]))


@BOTH
def test_padding_is_left_out_and_the_logits_still_line_up_with_the_batch(some, batch):
    model = llama()
    inputs, is_real = for_model(model)(batch), batch.get("example_ids", batch.get("segment_ids")) > 0
    seen, output = slots_seen(model, lambda: model(**inputs))
    assert seen == [(1, is_real.sum())]
    del inputs["labels"]
    assert_close(output.logits[is_real], model(**inputs).logits[is_real], atol=1e-4, rtol=1e-4)


def test_single_examples_run_beside_those_of_like_length():
    model, some = tiny("bloom"), examples([9, 200, 8, 198, 7])
    inputs = for_model(model)(collate([some]))
    seen, output = slots_seen(model, lambda: model(**inputs))
    assert sorted(seen) == [(2, 200), (3, 9)]
    assert_close(output.logits[2, :8], model(torch.tensor(some[2].tokens).long()[None]).logits[0], atol=1e-4, rtol=1e-4)
    assert_same(outcome(model, output.loss), outcome(model, loss_one_by_one(model, some)))


@pytest.mark.parametrize(
    ("kind", "options", "size", "most"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0}, 2**15, 299),
        ("cohere", {}, 2**10, 300),
        ("granite", {"logits_scaling": 3.0}, 2**10, 300),
    ],
)
def test_logits_are_made_in_chunks_with_the_models_own_scale_and_cap(kind, options, size, most):
    """300 tokens of the 600 are trained. Only a large vocabulary needs several chunks for them."""
    some = examples([60] * 10)
    model = tiny(kind, vocab_size=size, num_hidden_layers=1, **options)
    inputs = for_model(model)(collate([some]))
    with Largest() as largest:
        found = outcome(model, model(**inputs).loss)
    assert largest.size <= most * size
    assert_same(found, outcome(model, loss_one_by_one(model, some)))


def test_a_model_that_does_something_else_to_its_logits_keeps_them():
    class Tilted(transformers.LlamaForCausalLM):
        def forward(self, labels=None, num_items_in_batch=None, **kwargs):
            output = super().forward(**kwargs)
            output.logits = output.logits + torch.linspace(0, 1, output.logits.shape[-1])
            if labels is not None:
                output["loss"] = self.loss_function(output.logits, labels, 64, num_items_in_batch)
            return output

    model = Tilted(llama().config)
    exact_inputs(model)
    assert_close(score(model, BATCH).loss(), loss_one_by_one(model, SOME))


def test_one_more_argument_leaves_the_loss_to_the_model():
    model = tiny("mixtral", num_hidden_layers=1, router_aux_loss_coef=1.0)
    inputs = for_model(model)(BATCH)
    output = model(**inputs, output_router_logits=True)
    assert_close(output.loss, model(**inputs).loss + output.aux_loss)


def test_logits_can_be_trained_on_but_not_read_after_the_weights_have_changed():
    model = llama()
    inputs = for_model(model)(BATCH)
    logits = model(**inputs).logits
    with torch.no_grad():
        assert logits.isfinite().all()
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, inputs["labels"][:, 1:])
    assert_same(outcome(model, loss), outcome(model, loss_one_by_one(model, SOME)))
    output = model(**inputs)
    output.loss.backward()
    torch.optim.SGD(model.parameters()).step()
    with pytest.raises(ValueError, match="right after the forward pass"):
        output.logits.argmax(-1)


@BOTH
def test_the_inputs_suit_an_untested_model_with_other_attention(some, batch):
    inputs, other = pickle.loads(pickle.dumps(copy.deepcopy(for_model(llama())(batch)))), llama("eager")
    for more in {}, {"output_attentions": True}:
        assert_close(other(**inputs, **more).loss, loss_one_by_one(other, some))


def test_the_model_generates_saves_and_copies_as_before(tmp_path):
    model, prompt = llama(), torch.tensor([[5, 6, 7]])
    before, inputs = model.generate(prompt, max_new_tokens=5), for_model(model)(TREES)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(**inputs)
    assert_close(model.generate(prompt, max_new_tokens=5), before)
    loss = model(**inputs).loss
    model.save_pretrained(tmp_path)
    copies = [transformers.AutoModelForCausalLM.from_pretrained(tmp_path), copy.deepcopy(model)]
    copies.append(pickle.loads(pickle.dumps(model)))
    model.lm_head.weight.data.zero_()
    for other in copies:
        assert other.config._attn_implementation == "sdpa"
        assert_close(other(**inputs).loss, loss)


@pytest.mark.parametrize(("kind", "reentrant"), [("llama", False), ("gpt2", True)])
def test_gradient_checkpointing_is_exact(kind, reentrant):
    model = tiny(kind, "sdpa")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    exact_inputs(model, FOREST, TREES)


def test_a_pass_without_a_backward_pass_frees_its_graph():
    model, states = tiny("llama", vocab_size=2**15, num_hidden_layers=1), []
    inputs = for_model(model)(collate([examples([60] * 10)]))
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, output: states.append(weakref.ref(output)))
    model(**inputs)
    gc.collect()
    assert [state() for state in states] == [None]


def test_an_adapter_on_the_output_layer_is_trained():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    exact_inputs(peft.get_peft_model(tiny("llama", num_hidden_layers=1), config))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_is_exact_and_is_not_compiled_for_each_batch(fullgraph):
    torch.compiler.reset()
    graphs, model = [], tiny("llama", "sdpa", num_hidden_layers=1)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=fullgraph)
    convert, counts = for_model(compiled), []
    assert not graphs
    for count in range(2, 6):
        some = rollouts(1, count, 40)
        batch = turnpack.batches(some, seq_len=256, global_batch_size=1, share_prefixes=True)[0]
        found = outcome(model, compiled(**convert(batch, total_weight=1000)).loss * 1000 / batch["loss_weights"].sum())
        assert_same(found, outcome(model, loss_one_by_one(model, some)))
        counts.append(len(graphs))
    assert 0 < counts[2] == counts[-1]


@pytest.mark.cuda
@BOTH
@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("attention", ["sdpa", "flex_attention", "flash_attention_2"])
def test_the_kernels_of_cuda_are_exact(kind, attention, some, batch):
    if "flash" in attention:
        pytest.importorskip("flash_attn")
    sizes = {"head_dim": 64, "num_key_value_heads": 2, "initializer_range": 0.05}
    reference = tiny(kind, **sizes)
    model = copy.deepcopy(reference).to("cuda", torch.bfloat16)
    model.set_attn_implementation(attention)
    inputs = for_model(model)(batch, "cuda")
    assert inputs["input_ids"].shape == batch["tokens"].shape
    found = [each.float().cpu() for each in outcome(model, model(**inputs).loss)]
    assert_same(found, outcome(reference, loss_one_by_one(reference, some)), 0.05)
