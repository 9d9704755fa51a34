"""Against the real Megatron-Core and Megatron-Bridge, which each test imports in the isolated process."""

import contextlib
import functools
import io
import itertools
import json
import runpy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import turnpack
from tests.adapters.samples import CHATS, ROOT, VOCAB, examples, gradients, many
from tests.support import images, models
from tests.support.megatron import isolated
from turnpack import Corpus, DataError, Example, collate
from turnpack_adapters.megatron import megatron_lm_provider, packed_seq_params, text_chat_collate_fn, to_megatron

MODES = [("none", 2), ("in_batch", 2), ("offline", 1)]
CLOSE = {"atol": 1e-5, "rtol": 1e-5}


def step(model, micro_batches):
    """Loss and gradients through Bridge's forward step."""
    from tests.support import megatron_trainer as trainer

    cfg = trainer.configuration(SimpleNamespace(), steps=1, global_batch_size=1, micro_batch_size=1)
    return trainer.backward(model, cfg, iter(micro_batches), len(micro_batches)), gradients(model)


def configured(packing, size, data=None, *, steps=6, eval_iters=0, **options):
    from tests.support import megatron_trainer as trainer
    from turnpack_adapters.megatron import ChatProvider

    data = Corpus.from_examples(many()) if data is None else data
    provider = ChatProvider(data, **{"seq_len": 32, "packing": packing, "micro_batch_size": size, **options})
    return trainer.configuration(
        provider, steps=steps, global_batch_size=8, micro_batch_size=size, eval_iters=eval_iters
    )


def drain(iterator, count=None):
    return list(itertools.islice(iter(iterator.__next__, None), count))


def sequences(micro_batches):
    """The examples' tokens in their order, told apart by their positions."""
    found = []
    for inputs in micro_batches:
        real = ~inputs["padding_mask"]
        starts = torch.nonzero(inputs["position_ids"][real] == 0).flatten()
        found += [part.tolist() for part in inputs["tokens"][real].tensor_split(starts)[1:]]
    return found


# to_megatron


def test_the_answer_and_its_stop_token_are_predicted_from_the_tokens_before_them():
    inputs = to_megatron(collate([[Example([11, 12, 13, 21, 22, 2], [0, 0, 0, 1, 1, 1])]], seq_len=8, pad_id=2))
    trained = inputs["loss_mask"] > 0
    assert inputs["labels"][trained].tolist() == [21, 22, 2]
    assert inputs["input_ids"][trained].tolist() == inputs["tokens"][trained].tolist() == [13, 21, 22]
    assert inputs["padding_mask"].tolist() == [[False] * 6 + [True] * 2]
    assert not any(name.startswith("cu_seqlens") for name in inputs)


def test_the_adapter_and_the_collate_function_need_no_megatron_and_no_jax():
    code = (
        "import sys; from turnpack import Example, collate; from turnpack_adapters import megatron, hf, torch;"
        "megatron.to_megatron(collate([[Example([1, 2], [0, 1])] * 2])); megatron.text_chat_collate_fn;"
        "assert not {'megatron', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"packed": False}, "would see each other"),
        ({"align": 8}, "slot 4, which is no multiple of align=8"),
        ({"max_segments": 1}, "holds 2 examples"),
        ({"dialect": "new"}, "'megatron_lm'"),
    ],
)
def test_a_layout_that_the_batch_does_not_have_is_refused(options, advice):
    with pytest.raises(ValueError, match=advice):
        to_megatron(collate([examples([3, 4])], align=4), **options)


@pytest.mark.parametrize("dialect", ["both", "megatron_lm"])
@pytest.mark.parametrize("align", [None, 1])
def test_max_segments_gives_every_batch_the_same_keys_shapes_and_maxima(dialect, align):
    rows = [examples([16]), examples([3, 4, 2]), examples([4, 4, 8]), []]
    options = {"packed": True, "dialect": dialect, "align": align, "max_segments": 3}
    made = [to_megatron(collate([row], seq_len=16), **options) for row in rows]
    assert len({str({name: np.shape(value) for name, value in inputs.items()}) for inputs in made}) == 1
    assert {inputs["max_seqlen"].item() for inputs in made} == {16}


@pytest.mark.cuda
def test_offsets_go_to_cuda_and_maxima_stay_on_the_host():
    for name, value in to_megatron(collate([examples([5, 3])], align=4), device="cuda").items():
        if torch.is_tensor(value):
            assert value.is_cuda != ("max_seqlen" in name or "argmin" in name), name


@pytest.mark.parametrize("dialect", ["both", "current", "legacy"])
@isolated
def test_bridge_reads_real_and_aligned_offsets_in_either_spelling(dialect):
    from megatron.bridge.training.utils.packed_seq_utils import get_packed_seq_params

    batch = collate([examples([5, 3])], align=turnpack.alignment(context_parallel=2))
    params = get_packed_seq_params(to_megatron(batch, dialect=dialect))
    assert params.cu_seqlens_q.tolist() == params.cu_seqlens_kv.tolist() == [0, 5, 8]
    assert params.cu_seqlens_q_padded.tolist() == params.cu_seqlens_kv_padded.tolist() == [0, 8, 12]
    assert (params.max_seqlen_q, params.cu_seqlens_q.dtype) == (8, torch.int32)


@isolated
def test_no_filler_reaches_the_context_parallel_partitioner():
    from megatron.bridge.training.gpt_step import _cu_seqlens_for_cp_partition as offsets

    batch = collate([examples([4, 8])])
    assert offsets(to_megatron(batch, dialect="legacy", max_segments=4)).tolist() == [0, 4, 12]
    assert offsets(to_megatron(batch, max_segments=4)).tolist() == [0, 4, 12, 12, 12, 12]


@isolated
def test_packed_seq_params_equal_those_that_bridge_builds():
    from megatron.bridge.training.utils.packed_seq_utils import get_packed_seq_params

    inputs = to_megatron(collate([examples([5, 3])], align=4))
    ours, theirs = (
        vars(packed_seq_params(inputs, seq_idx=True)),
        vars(get_packed_seq_params(inputs | {"total_tokens": 12})),
    )
    assert ours.pop("qkv_format") == theirs.pop("qkv_format")
    assert_close(ours, theirs)
    assert ours["seq_idx"].tolist() == [[0] * 8 + [1] * 4]
    assert packed_seq_params(to_megatron(collate([examples([5])]))) is None


@isolated
def test_loss_and_gradients_are_the_same_in_every_mode_and_differ_without_borders():
    from tests.support import megatron_trainer as trainer

    some = many(12)
    with trainer.world():
        model = trainer.tiny_gpt(VOCAB, 32)
        alone = step(model, [to_megatron(collate([[example]])) for example in some])
        spellings = [{"dialect": "current"}, {"dialect": "legacy"}, {"max_segments": 8}]
        for (packing, size), align, options in itertools.product(MODES, [1, 4], spellings):
            run = turnpack.batches(some, seq_len=32, global_batch_size=size, packing=packing, align=align)
            for told in None, align:
                assert_close(step(model, [to_megatron(batch, align=told, **options) for batch in run]), alone, **CLOSE)

        packs = turnpack.batches(some, seq_len=32, global_batch_size=8, align=4)[0]  # several rows, some empty
        assert_close(step(model, [to_megatron(packs)]), alone, **CLOSE)
        withheld = {name: value for name, value in to_megatron(packs).items() if "seq" not in name}
        loss, leaked = step(model, [withheld])
        assert loss != pytest.approx(alone[0], abs=1e-5)
        assert (leaked - alone[1]).norm() > 0.01 * alone[1].norm()


@pytest.mark.parametrize("options", [{}, {"packed": True}, {"packed": True, "align": 1, "dialect": "legacy"}])
@isolated
def test_an_empty_micro_batch_gives_no_loss_and_no_gradient(options):
    from tests.support import megatron_trainer as trainer

    with trainer.world():
        loss, grads = step(trainer.tiny_gpt(VOCAB, 32), [to_megatron(collate([[]], seq_len=8), **options)])
    assert loss == 0
    assert not grads.any()


@pytest.mark.parametrize("family", ["qwen2_vl", "smolvlm", "gemma3"])
@isolated
def test_the_vlm_step_gets_the_processors_own_tensors(family):
    from megatron.bridge.training import vlm_step
    from megatron.bridge.training.utils.visual_inputs import GenericVisualInputs

    from tests.support import megatron_trainer as trainer

    processor, pictures = images.processor(family), [images.drawing(), images.drawing(colour="blue")]
    corpus = turnpack.prepare([images.image_row(picture) for picture in pictures], turnpack.ChatFormat(processor))
    expected = processor.image_processor([[picture] for picture in pictures], return_tensors="pt")
    expected = GenericVisualInputs(expected["pixel_values"], image_grid_thw=expected.get("image_grid_thw"))
    batch = collate([[example] for example in corpus])

    with trainer.world() as groups:
        inputs = iter([to_megatron(batch, packed=True)])
        tokens, *_, packed, visual = vlm_step.get_batch(inputs, SimpleNamespace(dataset=None), pg_collection=groups)
    got = visual.normalized_for_model()
    for name, tensor in expected.normalized_for_model().items():
        assert_close(got[name], tensor)
    assert all(got[name].shape == tokens.shape for name in got if name.endswith("token_type_ids"))
    assert packed["cu_seqlens_q"].diff().tolist() == corpus.lengths.tolist()


# ChatProvider


@pytest.mark.parametrize(("packing", "size"), MODES)
@pytest.mark.parametrize("loader", ["external", "single"])
@isolated
def test_bridge_trains_on_the_samples_of_batches_repeated_to_the_asked_length(packing, size, loader):
    from tests.support import megatron_trainer as trainer

    expected = turnpack.batches(many(), seq_len=32, global_batch_size=8, packing=packing, steps=6, micro_batch_size=1)
    cfg = configured(packing, size, dataloader_type=loader, pin_memory=False)
    with trainer.world() as groups:
        train, validation, test = trainer.data_iterators(cfg, groups)
        served = drain(train)
        model = trainer.tiny_gpt(VOCAB, 32)
        alone = [to_megatron(collate([[many()[origin.row]]])) for row in expected.origins(0) for origin in row]
        assert_close(step(model, served[: 8 // size]), step(model, alone), **CLOSE)
    assert len(served) == 6 * 8 // size
    assert sequences(served) == sequences(map(to_megatron, expected))
    assert validation is test is None


@pytest.mark.parametrize(("packing", "size"), MODES)
@pytest.mark.parametrize("loader", ["external", "single"])
@isolated
def test_a_run_saved_on_two_ranks_goes_on_unbroken_on_one_and_on_four(packing, size, loader, tmp_path):
    from megatron.bridge.training.checkpointing import maybe_load_dataloader_state, maybe_save_dataloader_state

    from tests.support import megatron_trainer as trainer

    def served(ranks, start, stop):
        by_rank = []
        for rank in range(ranks):
            with trainer.world(rank, ranks) as groups:
                cfg = configured(packing, size, dataloader_type=loader, pin_memory=False)
                train, _, _ = trainer.data_iterators(cfg, groups, consumed=8 * start)
                maybe_load_dataloader_state(train, start, str(tmp_path), pg_collection=groups)
                by_rank.append(drain(train, (stop - start) * 8 // (size * ranks)))
                if loader == "external":
                    maybe_save_dataloader_state(None, train, stop, str(tmp_path), pg_collection=groups)
        return sequences(itertools.chain(*zip(*by_rank, strict=True)))

    unbroken, before = served(1, 0, 6), served(2, 0, 3)
    assert before + served(1, 3, 6) == before + served(4, 3, 6) == unbroken


@isolated
def test_a_run_resumes_with_less_context_parallelism_once_it_keeps_its_align():
    from tests.support import megatron_trainer as trainer

    with trainer.world(size=2, context_parallel_size=2) as groups:
        train, _, _ = trainer.data_iterators(configured("offline", 1), groups)
        assert not any((inputs["cu_seqlens"] % 4).any() for inputs in drain(train, 8))
        state, rest = train.iterable.save_state(), drain(train)
        with pytest.raises(ValueError, match="need a multiple of 4"):
            trainer.data_iterators(configured("offline", 1, align=2), groups)
    with trainer.world() as groups:
        with pytest.raises(ValueError, match="align was 4 and is now 1"):
            trainer.data_iterators(configured("offline", 1), groups)[0].iterable.restore_state(state)
        train, _, _ = trainer.data_iterators(configured("offline", 1, align=4), groups)
        train.iterable.restore_state(state)
        assert_close(drain(train), rest)


@pytest.mark.parametrize(("packing", "size"), MODES)
@isolated
def test_a_middle_pipeline_stage_gets_the_borders_of_the_first(packing, size):
    from megatron.bridge.training.gpt_step import get_batch

    from tests.support import megatron_trainer as trainer

    seen = []
    for stage in 0, 1:
        with trainer.world(stage, 3, pipeline_model_parallel_size=3) as groups:
            cfg = configured(packing, size)
            seen.append(get_batch(trainer.data_iterators(cfg, groups)[0], cfg, pg_collection=groups)[-1])
    assert_close(seen[1], seen[0])
    assert ("cu_seqlens_q" in seen[1]) == (packing != "none")


@isolated
def test_splits_share_no_row_and_use_the_trainers_tokenizer():
    from megatron.core.tokenizers import MegatronTokenizer

    from tests.support import megatron_trainer as trainer

    wrapped = MegatronTokenizer.from_pretrained(models.SMOLLM, {"library": "huggingface"})
    cfg = configured("none", 2, str(CHATS), seq_len=512, validation=0.2, test=0.2, steps=5, eval_iters=2)
    with trainer.world() as groups:
        parts = [sequences(drain(part)) for part in trainer.data_iterators(cfg, groups, tokenizer=wrapped)]
        with pytest.raises(ValueError, match="Name one with model="):
            trainer.data_iterators(cfg, groups)
        other = turnpack.prepare(
            [{"text": "Oak and elm."}], turnpack.ChatFormat(models.tokenizer(models.GPT2), template="plain")
        )
        with pytest.raises(ValueError, match="The trainer's tokenizer has another vocabulary"):
            trainer.data_iterators(configured("none", 2, other), groups, tokenizer=wrapped)
    assert list(map(len, parts)) == [40, 32, 16]
    distinct = [set(map(tuple, part)) for part in parts]
    assert sum(map(len, distinct)) == len(set.union(*distinct))
    assert set.union(*distinct) == {tuple(example.tokens) for example in turnpack.prepare(CHATS, models.chat())}


@isolated
def test_validation_and_test_can_be_data_of_their_own(tmp_path):
    from tests.support import megatron_trainer as trainer

    rows = [{"question": "Which?", "answer": word} for word in ("Oak.", "Elm.", "Ash.")]
    options = {"validation": rows[1:2], "test": {"data": rows[2:]}, "prepare_options": {"out": tmp_path}}
    cfg = configured("none", 2, rows[:1], seq_len=64, model=models.SMOLLM, eval_iters=1, **options)
    with trainer.world() as groups:
        firsts = [sequences([next(part)])[0] for part in trainer.data_iterators(cfg, groups)]
    assert firsts == [turnpack.encode(row, models.chat()).tokens.tolist() for row in rows]


@pytest.mark.parametrize(("packing", "size"), MODES)
@isolated
def test_bridge_validates_saves_and_reloads_a_configuration_with_the_provider(packing, size, tmp_path):
    import yaml
    from megatron.bridge.models import GPTModelProvider
    from megatron.bridge.training import config
    from megatron.bridge.utils.instantiate_utils import instantiate, register_allowed_target_prefix

    small = configured(packing, size, "chats.jsonl", prepare_options={"train_on": "last"})
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "seq_length": 32}
    cfg = config.ConfigContainer(
        model=GPTModelProvider(**sizes, apply_rope_fusion=False),
        train=small.train,
        dataset=small.dataset,
        optimizer=config.OptimizerConfig(lr=1e-3),
        scheduler=config.SchedulerConfig(start_weight_decay=0.0, end_weight_decay=0.0),
        logger=config.LoggerConfig(),
        tokenizer=config.TokenizerConfig(),
        checkpoint=config.CheckpointConfig(),
    )
    cfg.validate()
    cfg.to_yaml(str(tmp_path / "run.yaml"))
    register_allowed_target_prefix("turnpack_adapters.")
    assert instantiate(yaml.safe_load((tmp_path / "run.yaml").read_text())["dataset"]) == cfg.dataset


@isolated
def test_settings_that_bridge_cannot_train_with_are_refused_at_once():
    with pytest.raises(ValueError, match="Set micro_batch_size=1"):
        configured("offline", 2)
    with pytest.raises(ValueError, match="dataloader_type='cyclic'"):
        configured("none", 2, dataloader_type="cyclic")


# Megatron-LM


@pytest.mark.parametrize("packing", ["none", "in_batch", "offline"])
@isolated
def test_megatron_lm_resumes_broadcasts_and_flattens_the_rows_with_the_same_loss(packing):
    from megatron.core.utils import flatten_batch_for_packed_sequences, get_batch_on_this_tp_rank
    from megatron.training.datasets.data_samplers import MegatronPretrainingSampler

    from tests.support import megatron_trainer as trainer

    provide = megatron_lm_provider(Corpus.from_examples(many()), seq_len=32, packing=packing, validation=0.3)
    with trainer.world() as groups:
        train, validation, test = provide([40, 30, 10])
        assert (len(train), len(validation), test) == (40, 30, None)
        sampler = MegatronPretrainingSampler(len(train), 16, 2, 0, 1)
        batch = next(iter(torch.utils.data.DataLoader(train, batch_sampler=sampler)))

        buffers = get_batch_on_this_tp_rank({}, False, False, False, 0, groups.tp, 1, 1, 2, 32, False)
        for name in "tokens", "labels", "loss_mask", "position_ids":
            assert (batch[name].shape, batch[name].dtype) == (buffers[name].shape, buffers[name].dtype)
        flat = flatten_batch_for_packed_sequences(batch)
        assert ("cu_seqlens" in flat) == (packing != "none")
        if packing != "none":
            flat["cu_seqlens_argmin"] = torch.tensor(flat["cu_seqlens"].numel())

        part = turnpack.split(Corpus.from_examples(many()), validation=0.3).train
        order = turnpack.batches(part, seq_len=32, global_batch_size=2, packing=packing, epochs=None)
        alone = [to_megatron(collate([[many()[origin.row]]])) for row in order.origins(8) for origin in row]
        model = trainer.tiny_gpt(VOCAB, 32)
        assert_close(step(model, [flat]), step(model, alone), **CLOSE)


@isolated
def test_megatron_lm_rows_are_aligned_and_use_the_trainers_tokenizer():
    from megatron.core.tokenizers import MegatronTokenizer
    from megatron.training import global_vars

    from tests.support import megatron_trainer as trainer

    wrapped = MegatronTokenizer.from_pretrained(models.SMOLLM, {"library": "huggingface"})
    with (
        trainer.world(size=8, context_parallel_size=2, tensor_model_parallel_size=4),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(global_vars, "_GLOBAL_TOKENIZER", wrapped)
        train, _, _ = megatron_lm_provider(CHATS, seq_len=512)([4, 0, 0])
    assert not any((row["cu_seqlens"] % 8).any() for row in train)
    assert train[0]["tokens"][0] == models.tokenizer(models.SMOLLM).convert_tokens_to_ids("<|im_start|>")


# text_chat_collate_fn


def plain_chats():
    rows = map(json.loads, CHATS.read_text(encoding="utf-8").splitlines())
    return [row for row in rows if all(message.keys() == {"role", "content"} for message in row["messages"])]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pad_to_multiple_of": 16, "ignore_index": -1, "loss_mode": "last_turn", "min_pixels": 3},
        {"sequence_length": 500, "pad_to_multiple_of": 16},
        {"max_length": 512, "pad_to_max_length": True},
        {"enable_in_batch_packing": True},
        {"enable_in_batch_packing": True, "in_batch_packing_pad_to_multiple_of": 8},
    ],
)
@isolated
def test_the_collate_function_equals_bridges_but_for_the_newline_after_the_stop_token(options):
    from megatron.bridge.data.collators import sft

    tokenizer = models.small_tokenizer()
    ours = text_chat_collate_fn(plain_chats(), tokenizer, **options)
    theirs = sft.text_chat_collate_fn(plain_chats(), models.small_tokenizer(), **options)
    after_stop = (theirs["tokens"] == tokenizer.eos_token_id) & (theirs["loss_mask"] > 0)
    assert set(tokenizer.batch_decode(theirs["labels"][after_stop][:, None])) == {"\n"}
    theirs["loss_mask"][after_stop], theirs["labels"][after_stop] = 0, options.get("ignore_index", -100)
    assert ours.pop("metadata") == theirs.pop("metadata")
    assert_close(ours, theirs)


@isolated
def test_the_collate_function_has_bridges_arguments_and_takes_its_tokenizing():
    import inspect

    from megatron.bridge.data.collators import sft
    from megatron.bridge.data.conversation_processing import tokenize_chat_example

    def arguments(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert arguments(text_chat_collate_fn) == arguments(sft.text_chat_collate_fn)
    rows, tokenizer = plain_chats()[:4], models.tokenizer(models.SMOLLM)
    ours = text_chat_collate_fn(rows, tokenizer, tokenize_impl=tokenize_chat_example)
    assert_close(ours["labels"], sft.text_chat_collate_fn(rows, tokenizer)["labels"])


@isolated
def test_bridges_own_dataset_can_call_the_collate_function():
    from megatron.bridge.data.datasets.direct_sft import DirectSFTDataset

    rows, tokenizer = plain_chats()[:3], models.tokenizer(models.SMOLLM)
    dataset = DirectSFTDataset(rows, 3, tokenizer, collate_impl=text_chat_collate_fn, sequence_length=256)
    inputs = dataset.collate_fn([dataset[index] for index in range(3)])
    answers = [m["content"] + "<|im_end|>" for row in rows for m in row["messages"] if m["role"] == "assistant"]
    assert tokenizer.decode(inputs["labels"][inputs["loss_mask"] > 0]) == "".join(answers)


def test_the_collate_function_names_a_bad_row_and_warns_of_one_cut_to_nothing():
    good = plain_chats()[0]
    with pytest.raises(DataError, match="row 1, message 0"):
        text_chat_collate_fn([good, {"messages": [{"role": "narrator", "content": "Dusk."}]}], models.chat())
    with pytest.warns(UserWarning, match="nothing to train within max_length=4"):
        assert not text_chat_collate_fn([good], models.chat(), max_length=4)["loss_mask"].any()


def chat_of(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


@pytest.mark.parametrize("options", [{}, {"overlong": "truncate"}, {"overlong": "drop"}, {"loss_mode": "full"}])
def test_the_collate_function_cuts_as_prepare_does(options):
    chat, short = turnpack.ChatFormat(models.tokenizer(models.SMOLLM)), chat_of("A fish?", "Cod. " * 9)
    rows = [chat_of("A tree?", "Oak.", "More?", "Elm, " * 9), *[short] * 9, *[{"text": "Ash " * 70}] * (not options)]
    inputs = text_chat_collate_fn(
        rows, chat, max_length=64, enable_in_batch_packing=True, warn_on_all_masked=False, **options
    )
    train_on = "all" if "loss_mode" in options else "assistant"
    corpus = turnpack.prepare(rows, chat, max_len=64, overlong=options.get("overlong"), train_on=train_on)
    assert corpus.report.rows_kept == len(rows) - 1
    expected = collate([corpus], pad_id=chat.pad_id)
    assert inputs["tokens"].tolist() == expected["tokens"].tolist()
    assert inputs["loss_mask"].tolist() == expected["loss_weights"].tolist()
    assert inputs["cu_seqlens_q"].diff().tolist() == corpus.lengths.tolist()


def test_the_collate_function_lets_a_few_long_rows_pass_and_refuses_many():
    chat, short, long = (
        turnpack.ChatFormat(models.tokenizer(models.SMOLLM)),
        chat_of("?", "Oak."),
        chat_of("?", "Elm " * 50),
    )
    collated = functools.partial(text_chat_collate_fn, processor=chat, warn_on_all_masked=False)
    for _ in range(8):
        assert collated([long, *[short] * 200], max_length=64)["loss_mask"].any(1).tolist() == [False] + [True] * 200
    for _ in range(5):
        collated([long], max_length=63)
    with pytest.raises(DataError, match=r"max_length=63 loses 100%.*overlong='turns'"):
        collated([long], max_length=63)
    assert not collated([long] * 9, max_length=63, overlong="turns")["loss_mask"].any()


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"text": "Ash " * 70}, "row 0: The row needs 2 examples.*enable_in_batch_packing=True"),
        ({"messages": [*chat_of("?")["messages"], {"role": "assistant", "content": "Oak.", "weight": 0.5}]}, "has 0.5"),
    ],
)
def test_the_collate_function_refuses_a_row_that_bridge_would_train_wrongly(row, advice):
    with pytest.raises(DataError, match=advice):
        text_chat_collate_fn([row], models.chat(), max_length=64)


# export


@pytest.mark.parametrize("multiple", [1, 4])
@pytest.mark.parametrize("fixed", [False, True])
@isolated
def test_bridges_reader_gives_back_the_exported_targets(multiple, fixed, tmp_path):
    from megatron.bridge.data.packing.parquet import GPTSFTPackedParquetDataset

    from tests.support import megatron_trainer as trainer
    from turnpack.corpus.export import export, metadata_path

    some = [Example([*example.tokens, 2], [*example.weights, 1]) for example in many()]
    out = tmp_path / "packs.parquet"
    export(Corpus.from_examples(some), out, seq_len=32, pad_seq_to_mult=multiple, eos_id=2)
    options = {"pad_cu_seqlens": fixed, "pad_to_max_length": fixed, "pack_metadata_file_path": str(metadata_path(out))}
    reader = GPTSFTPackedParquetDataset(
        str(out),
        SimpleNamespace(eos_id=2),
        max_seq_length=32,
        prompt_template="{text} {answer}",
        pad_seq_to_mult=multiple,
        **options,
    )
    read = [reader.collate_fn([reader[index]]) for index in range(len(reader))]
    targets = [label for inputs in read for label in inputs["labels"][inputs["loss_mask"] > 0].tolist()]
    assert sorted(targets) == sorted(token for example in some for token in example.tokens[example.weights > 0])
    assert not any((inputs.get("cu_seqlens_q_padded", torch.zeros(1)) % multiple).any() for inputs in read)
    assert not fixed or len({inputs["cu_seqlens_q"].shape for inputs in read}) == 1
    with trainer.world():
        model = trainer.tiny_gpt(VOCAB, 32)
        assert_close(step(model, read), step(model, [to_megatron(collate([[example]])) for example in some]), **CLOSE)


@isolated
def test_the_example_lowers_the_loss_along_each_path(tmp_path):
    models.small_tokenizer().save_pretrained(tmp_path)
    script = str(ROOT / "examples" / "train_megatron.py")
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script, "--model", str(tmp_path), "--steps", "3", "--compare"])
        runpy.run_path(script, run_name="__main__")
    losses = np.array([line.split()[1:] for line in output.getvalue().splitlines()[-3:]], float)
    assert losses.shape == (3, 6)
    assert (losses[-1] < losses[0]).all()
    np.testing.assert_allclose(losses[:, 0], losses[:, 2], atol=2e-3)  # unpacked and in-batch see the same rows
