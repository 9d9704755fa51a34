"""Each setting of Megatron either trains rightly, or is refused before the first step with what to change."""

import contextlib
import functools
import importlib
import itertools
import logging
import sys
import unittest
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import turnpack
from tests.adapters.samples import VOCAB, many
from tests.adapters.test_megatron import CLOSE, MODES, configured, drain, sequences
from tests.support import images, models
from tests.support import megatron_trainer as trainer
from tests.support.megatron import isolated
from turnpack import Corpus, Example, collate
from turnpack_adapters.megatron import megatron_lm_provider, text_chat_collate_fn, to_megatron


def logged():
    return unittest.TestCase().assertLogs("turnpack", logging.WARNING)


def gradients_of_cores_schedule(cfg, groups, micro_batches):
    """One step by Core's own schedule, data-parallel wrapper and normalisation, and the examples that it held."""
    from megatron.bridge.training import gpt_step
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.timers import Timers
    from megatron.core.utils import StragglerDetector

    served = drain(trainer.data_iterators(cfg, groups)[0], micro_batches)
    state = SimpleNamespace(cfg=cfg, timers=Timers(0, "max"), straggler_timer=StragglerDetector())
    model = trainer.tiny_gpt(VOCAB, 32)
    model.config.calculate_per_token_loss = cfg.model.calculate_per_token_loss
    model.config.finalize_model_grads_func = finalize_model_grads
    wrapped, zeros = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model), torch.zeros
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "zeros", lambda *args, device=None, **options: zeros(*args, **options))  # not on CUDA
        patch.setattr(torch.cuda, "current_stream", lambda: None)
        get_forward_backward_func()(
            forward_step_func=functools.partial(gpt_step.forward_step, state),
            data_iterator=iter(served),
            model=[wrapped],
            num_microbatches=micro_batches,
            seq_length=32,
            micro_batch_size=cfg.train.micro_batch_size,
        )
    return torch.cat([parameter.main_grad.flatten() for parameter in model.parameters()]), sequences(served)


def gradients_one_by_one(token_lists, some=None):
    """Of the mean over all trained tokens, with each example run alone and nothing of turnpack's in between."""
    model, weights = trainer.tiny_gpt(VOCAB, 32), {tuple(e.tokens): torch.tensor(e.weights[1:]) for e in some or many()}
    total = 0
    for tokens in token_lists:
        ids = torch.tensor([tokens])
        logits = model(ids, torch.arange(len(tokens))[None], None)[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none") @ weights[tuple(tokens)]
    (total / sum(weights[tuple(tokens)].sum() for tokens in token_lists)).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


# Bridge


@pytest.mark.parametrize(("packing", "size"), MODES)
@isolated
def test_a_steps_gradients_are_of_the_mean_over_its_tokens_or_the_run_is_refused(packing, size):
    cfg = configured(packing, size)
    cfg.model.calculate_per_token_loss = False
    with trainer.world() as groups:
        with pytest.raises(ValueError, match=r"set cfg\.model\.calculate_per_token_loss=True"):
            trainer.data_iterators(cfg, groups)

        cfg.model.calculate_per_token_loss = True
        found, held = gradients_of_cores_schedule(cfg, groups, 8 // size)
        assert_close(found, gradients_one_by_one(held), **CLOSE)


def weighted(weigh):
    return [Example(example.tokens, weigh(number, example.weights)) for number, example in enumerate(many())]


WEIGHINGS = {
    "halves": lambda number, mask: mask * (0.5 if number % 2 else 1),
    "tenths": lambda number, mask: mask * (0.1, 0.7, 1.3)[number % 3],
    "one for each example": lambda number, mask: mask / mask.sum(),
    "any": lambda number, mask: mask * np.random.default_rng(number).random(len(mask)),
    "tiny": lambda number, mask: mask * 1e-6 * (number + 1),
}


@pytest.mark.parametrize("weighing", WEIGHINGS)
@isolated
def test_fractional_weights_give_the_gradients_of_the_weighted_mean(weighing):
    some = weighted(WEIGHINGS[weighing])
    with trainer.world() as groups:
        found, held = gradients_of_cores_schedule(configured(None, 1, Corpus.from_examples(some)), groups, 8)
        assert_close(found, gradients_one_by_one(held, some), **CLOSE)


@pytest.mark.parametrize("weighing", WEIGHINGS)
@isolated
def test_megatron_lm_counts_the_true_weight_also_of_half_a_row(weighing):
    from megatron.training.losses import language_model_loss

    corpus = Corpus.from_examples(weighted(WEIGHINGS[weighing]))
    with trainer.world(), flags():
        rows = megatron_lm_provider(corpus, seq_len=32)([8, 0, 0])[0]
    losses = torch.rand(8, 32, generator=torch.Generator().manual_seed(0))
    masks = torch.stack([row["loss_mask"] for row in rows])
    sums, counts, _ = zip(*map(language_model_loss, masks.view(16, 16), losses.view(16, 16)), strict=True)
    weights = torch.tensor(turnpack.batches(corpus, seq_len=32, global_batch_size=8, steps=1)[0]["loss_weights"])
    assert_close(sum(sums) / sum(counts), (losses * weights).sum() / weights.sum(), **CLOSE)


@isolated
def test_fractional_weights_are_refused_beside_a_loss_that_their_factor_would_weaken():
    halves, doubles = (Corpus.from_examples(weighted(lambda _, mask, by=by: mask * by)) for by in (0.5, 2))
    with trainer.world(), flags(num_experts=8, moe_aux_loss_coeff=[0.0, 0.01]):
        with pytest.raises(ValueError, match="by 2 prevents that, but weakens the loss of moe_aux_loss_coeff"):
            megatron_lm_provider(halves, seq_len=32)([8, 0, 0])
        assert megatron_lm_provider(doubles, seq_len=32)([8, 0, 0])[0][0]["loss_mask"].max() == 2


@isolated
def test_pairs_and_extras_are_refused_before_the_first_step_unless_the_extras_are_ignored():
    pairs = turnpack.prepare(
        [{"prompt": "A tree?", "chosen": "Oak.", "rejected": "Cod."}], models.chat(), preferences=True
    )
    rollouts = Corpus.from_examples([Example([5, 6], [0, 1], extras={"advantage": -1.0})])
    with trainer.world() as groups:
        for corpus, advice in (pairs, "rejected answers"), (rollouts, r"ignore=\['advantage'\]"):
            with pytest.raises(ValueError, match=advice):
                trainer.data_iterators(configured(None, 1, corpus, seq_len=128), groups)
            with pytest.raises(ValueError, match=advice):
                megatron_lm_provider(corpus, seq_len=128)([8, 0, 0])
            with pytest.raises(ValueError, match=r"rejected answers|extras 'advantage'"):
                to_megatron(collate([corpus]))
        train = trainer.data_iterators(configured(None, 1, rollouts, ignore=["advantage"]), groups)[0]
        assert sequences(drain(train, 8)) == [[5, 6]] * 8
        assert megatron_lm_provider(rollouts, seq_len=32, ignore="advantage")([1, 0, 0])[0][0]["loss_mask"].sum() == 1


@isolated
def test_media_are_refused_where_the_forward_step_would_pass_over_them():
    from megatron.bridge.training import gpt_step

    corpus = turnpack.prepare([images.image_row(images.drawing())], turnpack.ChatFormat(images.processor("qwen2_vl")))
    with trainer.world() as groups:
        cfg = configured("none", 2, corpus, seq_len=96)
        with pytest.raises(ValueError, match="gpt_step passes over"):
            gpt_step.get_batch(trainer.data_iterators(cfg, groups)[0], cfg, pg_collection=groups)
        with pytest.raises(ValueError, match="for which Megatron-LM has no place"):
            megatron_lm_provider(corpus, seq_len=96)([1, 0, 0])
    with pytest.raises(ValueError, match="for which Megatron-LM has no place"):
        to_megatron(collate([corpus]), dialect="megatron_lm")


@isolated
def test_a_step_of_one_micro_batch_needs_no_per_token_loss():
    cfg = configured("none", 8)
    cfg.model.calculate_per_token_loss = False
    with trainer.world() as groups:
        found, held = gradients_of_cores_schedule(cfg, groups, 1)
        assert_close(found, gradients_one_by_one(held), **CLOSE)


@isolated
def test_a_provider_that_bridge_did_not_call_warns_and_checks_the_registered_micro_batch_size():
    from megatron.bridge.training.config import DatasetBuildContext
    from megatron.core import num_microbatches_calculator as calculator

    with trainer.world(), contextlib.ExitStack() as stack:
        calculator.init_num_microbatches_calculator(0, global_batch_size=8, micro_batch_size=4, data_parallel_size=1)
        stack.callback(calculator.destroy_num_microbatches_calculator)
        with pytest.raises(ValueError, match="micro_batch_size=2, but Bridge takes 4"):
            configured("none", 2).dataset.build_datasets(DatasetBuildContext(8, 0, 0))
        with logged() as log:
            configured("none", 4).dataset.build_datasets(DatasetBuildContext(8, 0, 0))
    assert "calculate_per_token_loss=True" in log.output[0]


@pytest.mark.parametrize(
    ("section", "name", "value", "option"),
    [
        ("train", "micro_batch_size", 4, "micro_batch_size"),
        ("validation", "eval_micro_batch_size", 4, "eval_micro_batch_size"),
        ("model", "seq_length", 16, "seq_len"),
    ],
)
@isolated
def test_a_size_that_differs_from_bridges_is_refused_until_they_are_equal(section, name, value, option):
    cfg = configured("none", 2, validation=0.3, eval_iters=1)
    setattr(getattr(cfg, section), name, value)
    with trainer.world() as groups:
        with pytest.raises(ValueError, match=rf"has {option}=.*cfg\.{section}\.{name}"):
            trainer.data_iterators(cfg, groups)
        setattr(cfg.dataset, option, value)
        assert value in next(trainer.data_iterators(cfg, groups)[1])["tokens"].shape


@isolated
def test_bridges_own_loader_deals_bridges_micro_batch_size():
    cfg = configured("none", 2, dataloader_type="single", pin_memory=False)
    cfg.train.micro_batch_size = 4
    with trainer.world() as groups:
        assert len(next(trainer.data_iterators(cfg, groups)[0])["tokens"]) == 4


@pytest.mark.parametrize(("packing", "size"), MODES)
@isolated
def test_a_run_resumed_without_its_loader_state_goes_on_from_bridges_count(packing, size, tmp_path):
    from megatron.bridge.training.checkpointing import maybe_load_dataloader_state

    with trainer.world() as groups:
        unbroken = drain(trainer.data_iterators(configured(packing, size), groups)[0])
    by_rank = []
    for rank in range(2):
        with trainer.world(rank, 2) as groups, logged() as log:
            train, _, _ = trainer.data_iterators(configured(packing, size), groups, consumed=24)
            maybe_load_dataloader_state(train, 3, str(tmp_path), pg_collection=groups)
            by_rank.append(drain(train))
        assert ["count of 24 samples" in line for line in log.output] == [True]
    assert sequences(itertools.chain(*zip(*by_rank, strict=True))) == sequences(unbroken[24 // size :])


@isolated
def test_evaluation_follows_its_own_context_parallel_size():
    from megatron.bridge.data.loaders import setup_data_iterators
    from megatron.bridge.data.utils import get_dataset_provider
    from megatron.bridge.training.state import TrainState

    served = []
    for rank in range(2):  # two data-parallel ranks in training, which share each sample in evaluation
        cfg = configured("offline", 1, validation=0.5, eval_iters=1)
        cfg.dist = SimpleNamespace(eval_context_parallel_size=2)
        with trainer.world(rank, 2) as groups:
            provider = get_dataset_provider(cfg.dataset)
            served.append(setup_data_iterators(cfg, TrainState(), 1, provider, groups.dp, eval_dp_group=groups.tp))
    first, second = (drain(validation) for _, validation, _ in served)
    assert_close(first, second)
    assert not any((inputs["cu_seqlens"] % 4).any() for inputs in first)


def qwen_step(name):
    """Imports a forward step without the models of its package."""
    package = "megatron.bridge.models." + name.partition(".")[0]
    sys.modules.setdefault(package, importlib.util.module_from_spec(importlib.util.find_spec(package)))
    return importlib.import_module("megatron.bridge.models." + name)


@pytest.mark.parametrize("name", ["qwen_vl.qwen3_vl_step", "qwen_omni.qwen3_omni_step"])
@pytest.mark.parametrize("loader", ["external", "single"])
@isolated
def test_a_forward_step_that_reads_no_borders_is_told_to_leave_rows_unpacked(name, loader):
    read = functools.partial(qwen_step(name).get_batch_from_iterator, is_first_pp_stage=True, is_last_pp_stage=True)
    with trainer.world() as groups:
        for packing, size in MODES:
            train, _, _ = trainer.data_iterators(
                configured(packing, size, dataloader_type=loader, pin_memory=False), groups
            )
            if packing == "none":
                assert read(train)["labels"].shape == (2, 32)
            else:
                with pytest.raises(ValueError, match="packing='none'"):
                    read(train)


@isolated
def test_pretrain_with_such_a_step_is_refused_before_any_data_is_read():
    from megatron.bridge.training import pretrain

    step = qwen_step("qwen_vl.qwen3_vl_step").forward_step
    state = SimpleNamespace(cfg=configured("offline", 1, "no such file.jsonl"))
    with trainer.world() as groups, pytest.MonkeyPatch.context() as patch:
        patch.setattr(pretrain, "setup", lambda state, *_, **__: trainer.data_iterators(state.cfg, groups))
        patch.setattr(pretrain, "_cleanup_after_pretrain_failure", lambda *_, **__: None)
        with pytest.raises(ValueError, match=r"qwen3_vl_step takes no packed rows.*packing='none'"):
            pretrain._pretrain(state, step)


def rows_for_positions(inputs):
    """The sequences from which Bridge's Qwen2.5-VL builds its positions."""
    from megatron.bridge.training.utils import packed_seq_utils as utils

    params = utils.get_packed_seq_params(inputs)
    rows, real, _, _ = utils.unpack_mcore_thd_tensor_for_position_ids(inputs["tokens"], params)
    return [row[kept].tolist() for row, kept in zip(rows, real, strict=True)]


@pytest.mark.parametrize("align", [1, 4])
@isolated
def test_max_segments_leaves_qwen_vl_no_empty_sequence(align):
    rows = [images.image_row(images.drawing()), *[{"question": "Which?", "answer": "Oak."}] * 7]
    corpus = turnpack.prepare(rows, turnpack.ChatFormat(images.processor("qwen2_vl")))
    assert rows_for_positions(to_megatron(collate([corpus[:2]], align=align), max_segments=4)) == [
        example.tokens.tolist() for example in corpus[:2]
    ]
    mixed, text = (configured("offline", 1, data, seq_len=96, max_segments=4, align=align) for data in (corpus, None))
    text.model.position_embedding_type = "mrope"
    with trainer.world() as groups:
        for cfg in mixed, text:
            for inputs in drain(trainer.data_iterators(cfg, groups)[0], 8):
                assert rows_for_positions(inputs)[: len(sequences([inputs]))] == sequences([inputs])
        text.model.cuda_graph_impl = "transformer_engine"
        with pytest.raises(ValueError, match="cuda_graph_impl='none'"):
            trainer.data_iterators(text, groups)
        text.model.position_embedding_type = "rope"
        assert {len(inputs["cu_seqlens_q"]) for inputs in drain(trainer.data_iterators(text, groups)[0])} == {6}


# Megatron-LM


@contextlib.contextmanager
def flags(**changes):
    from megatron.training import global_vars

    usual = {"seq_length": 32, "global_batch_size": 8, "micro_batch_size": 1, "calculate_per_token_loss": True}
    global_vars.set_args(SimpleNamespace(**usual | changes))
    try:
        yield
    finally:
        global_vars.set_args(None)


@pytest.mark.parametrize("packing", ["none", "offline"])
@pytest.mark.parametrize("ranks", [1, 2, 3, 16])
@isolated
def test_full_validation_sees_each_held_out_example_once_on_ranks_of_equal_length(packing, ranks):
    from megatron.training.datasets.data_samplers import MegatronFullValidationSampler

    corpus = Corpus.from_examples(many())
    with trainer.world(size=ranks), flags(full_validation=True):
        _, validation, _ = megatron_lm_provider(corpus, seq_len=32, packing=packing, validation=0.4)([8, None, 0])
    samplers = [MegatronFullValidationSampler(len(validation), rank, ranks) for rank in range(ranks)]
    assert len({len(sampler) for sampler in samplers}) == 1
    rows = [validation[index] for sampler in samplers for (index,) in sampler]
    assert len({str({name: value.shape for name, value in row.items()}) for row in rows}) == 1
    labels = [label for row in rows for label in row["labels"][row["loss_mask"] > 0].tolist()]
    held_out = turnpack.split(corpus, validation=0.4).validation
    assert sorted(labels) == sorted(token for example in held_out for token in example.tokens[example.weights > 0])


@pytest.mark.parametrize(
    ("given", "advice", "change"),
    [
        ({"calculate_per_token_loss": False}, "--calculate-per-token-loss", {"calculate_per_token_loss": True}),
        ({"seq_length": 64}, "--seq-length is 64", {"seq_length": 32}),
        ({"dataloader_type": "external"}, "--dataloader-type single", {"dataloader_type": "single"}),
        ({"full_validation": True}, "leave the flag out", {"full_validation": False}),
        ({"tensor_model_parallel_size": 2}, "--sft", {"sft": True}),
        ({"pipeline_model_parallel_size": 3}, "--sft", {"dataloader_inter_document_masking": True}),
        (
            {"tensor_model_parallel_size": 2, "sft": True, "create_attention_mask_in_dataloader": True},
            "--no-create-attention-mask-in-dataloader",
            {"create_attention_mask_in_dataloader": False},
        ),
    ],
)
@isolated
def test_a_flag_that_would_spoil_the_run_is_refused_until_it_is_changed(given, advice, change):
    provide = megatron_lm_provider(Corpus.from_examples(many()), seq_len=32)
    with trainer.world():
        with flags(**given), pytest.raises(ValueError, match=advice):
            provide([8, 0, 0])
        with flags(**given | change):
            assert len(provide([8, 0, 0])[0]) == 8


@isolated
def test_the_flags_that_are_checked_are_megatrons_own():
    import argparse

    from megatron.training.arguments import add_megatron_arguments

    parser = add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    given = "--seq-length 32 --global-batch-size 8 --micro-batch-size 1 --tensor-model-parallel-size 2".split()  # noqa: SIM905
    provide = megatron_lm_provider(Corpus.from_examples(many()), seq_len=32)
    with trainer.world():
        for advice in "--no-create-attention-mask-in-dataloader", "--sft", "--calculate-per-token-loss":
            with flags(**vars(parser.parse_args(given))), pytest.raises(ValueError, match=advice):
                provide([8, 0, 0])
            given.append(advice)
        with flags(**vars(parser.parse_args(given))):
            assert len(provide([8, 0, 0])[0]) == 8


# text_chat_collate_fn


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_collate_function_follows_later_changes_to_the_tokenizer(wrapped):
    class Wrapper:
        tokenizer = models.small_tokenizer()

    tokenizer = Wrapper.tokenizer
    given = Wrapper() if wrapped else tokenizer
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "<tide>"}] for text in ("a b c", "a")]
    changes = [
        lambda: None,
        lambda: tokenizer.add_tokens(["<tide>"]),
        lambda: setattr(tokenizer, "pad_token", "<|endoftext|>"),
        lambda: setattr(tokenizer, "chat_template", "Note." + tokenizer.chat_template),
    ]
    for change in changes:
        change()
        expected = tokenizer.apply_chat_template(chats, padding=True, return_dict=True)["input_ids"]
        assert text_chat_collate_fn([{"messages": chat} for chat in chats], given)["tokens"].tolist() == expected
