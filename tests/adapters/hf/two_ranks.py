"""What `test_two_ranks.py` runs on each of two ranks. It prints the name of each check that has passed.

The ranks are forks of one process, so that torch and transformers are imported once.
"""

import copy
import gc
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import turnpack
from tests.adapters.hf import test_clips, test_images, test_trees_with_images
from tests.adapters.hf.with_packing.support import LATEST, make, one_step, weighted, weights_of
from tests.adapters.hf.with_packing.two_ranks import save_runs
from tests.adapters.samples import examples, llama, loss_one_by_one, many
from tests.support.architectures import assert_same, outcome, tiny, tiny_with_audio, tiny_with_images
from tests.support.clips import audio_processor
from turnpack_adapters.hf import for_model, score, token_log_probs


def own_batch():
    run = turnpack.batches(many(9), seq_len=24, global_batch_size=6, rank=dist.get_rank(), world_size=2)
    return run[0], run.total_weight(0)


def trainers(folder):
    for base, kind in ("Trainer", "mamba"), ("SFTTrainer", "llama"):
        model = tiny(kind, num_hidden_layers=2)
        expected = outcome(model, loss_one_by_one(model, weighted()))
        sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "per_device_eval_batch_size": 5}
        more = {"compute_metrics": lambda seen: {"trained": (seen.label_ids != -100).sum()}}
        trainer = make(base, folder, model, held_out=weighted(), more=more, num_train_epochs=1, **sizes)
        metrics = trainer.evaluate()
        assert metrics["eval_loss"] == pytest.approx(expected[0].item(), rel=1e-5)
        assert metrics["eval_trained"] == weighted().report.trained_tokens
        assert_same(one_step(trainer), expected, 1e-3)
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)


def resuming(folder):
    options = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "learning_rate": 0.1, "save_steps": 5}
    unbroken, resumed = (make("Trainer", folder, save_strategy=saving, **options) for saving in ("steps", "no"))
    unbroken.train()
    dist.barrier()
    resumed.train(str(folder / "checkpoint-5"))
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))


def replicated(_):
    model, (batch, total) = llama(), own_batch()
    expected = outcome(model, loss_one_by_one(model, many(9)))[1]
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    if dist.get_rank() == 0:
        for_model(wrapped)  # waits for no other rank
    loss = wrapped(**for_model(wrapped)(batch, total_weight=total)).loss
    assert_same([outcome(model, 2 * loss)[1]], [expected])


def shard(model):
    """Each layer of each tower, and then the model."""
    for layers in [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]:
        for layer in layers:
            fully_shard(layer)
    return fully_shard(model)


def assert_same_parameters(model, reference):
    for ours, (name, theirs) in zip(model.parameters(), reference.named_parameters(), strict=True):
        whole = ours.full_tensor() if hasattr(ours, "full_tensor") else ours
        torch.testing.assert_close(whole, theirs, atol=2e-5, rtol=1e-4, msg=lambda text, name=name: f"{name}: {text}")


def train(model, losses):
    """A step of SGD on each loss, which is computed when its step comes."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for loss in losses:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def with_lora():
    import peft

    return peft.get_peft_model(llama(layers=1), peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))


def sharded(_):
    models = [tiny("llama", tie_word_embeddings=True, num_hidden_layers=2), *([with_lora()] if LATEST else [])]
    hybrid = tiny("lfm2", full_attn_idxs=[1], num_hidden_layers=2)  # which raises on some trials
    for model in *models, hybrid:
        reference, (batch, total) = copy.deepcopy(model), own_batch()
        before = list(shard(model).parameters())
        to_model = for_model(model)
        assert all(now is then for now, then in zip(model.parameters(), before, strict=True))
        assert_same_parameters(model, reference)
        assert ("position_ids" in to_model(batch)) == (model is not hybrid)
        train(model, (2 * model(**to_model(batch, total_weight=total)).loss for _ in range(2)))
        train(reference, (loss_one_by_one(reference, many(9)) for _ in range(2)))
        assert_same_parameters(model, reference)


def sharded_scores(_):
    """The output layer is sharded on its own, and the ranks differ in their number of chunks."""
    reference, some = tiny("llama", vocab_size=2**14, num_hidden_layers=1), examples([1200, 9])
    model, batch = copy.deepcopy(reference), turnpack.collate([[some[dist.get_rank()]]], seq_len=1210)
    fully_shard(model.lm_head)
    shard(model).gradient_checkpointing_enable()
    train(model, (2 * score(model, batch).loss(605) for _ in range(2)))
    train(reference, (loss_one_by_one(reference, some) for _ in range(2)))
    assert_same_parameters(model, reference)


def replicated_scores(_):
    """The ranks differ in their number of forward passes."""
    some = examples([150, 9, 8, 7])
    for unused in False, True:
        reference, batch = tiny("bloom", n_layer=1), turnpack.collate([[some[:2], some[2:]][dist.get_rank()]])
        model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(reference), find_unused_parameters=unused)
        train(model, (2 * model(**for_model(model)(batch, total_weight=88)).loss for _ in range(2)))
        train(reference, (loss_one_by_one(reference, some) for _ in range(2)))
        assert_same_parameters(model, reference)


def sharded_gate(_):
    class Gated(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.gate = torch.nn.Parameter(torch.zeros(config.hidden_size))

        def forward(self, input_ids, **options):
            own = self.model.embed_tokens(input_ids)
            return super().forward(inputs_embeds=own + self.gate * own.cumsum(1), **options)

    model = shard(Gated(llama(layers=1).config))
    assert "position_ids" not in for_model(model)(own_batch()[0])
    assert not model.gate.full_tensor().any()


def sharded_trainer(folder):
    from transformers.distributed import DistributedConfig

    reference, saved = llama(), folder / "model"
    reference.save_pretrained(saved)
    dist.barrier()
    model = transformers.LlamaForCausalLM.from_pretrained(saved, distributed_config=DistributedConfig(fsdp_size=2))
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "num_train_epochs": 2}
    trainer = make("Trainer", folder, model, held_out=weighted(), learning_rate=0.1, **sizes)
    trainer.evaluate(), trainer.train()
    train(reference, (loss_one_by_one(reference, weighted()) for _ in range(2)))
    assert_same_parameters(model, reference)


def media_cases():
    """Each has rows of text at 0 and -1, and rows with media between them."""
    for family in "qwen2_vl", "llava":
        processor, rows = test_images.processor_for(family), [test_images.ROWS[index] for index in (0, 1, 3, 2)]
        yield tiny_with_images(family, processor, layers=1), processor, rows, test_images.loss_alone
    processor = audio_processor("qwen2_audio")
    yield tiny_with_audio("qwen2_audio", processor, layers=1), processor, test_clips.SOUNDS, test_clips.loss_alone


def media_on_one_rank(_):
    steps = [(0, 3), (0, 1), (2, 3), (1, 2)]  # the row of each rank
    wrappers = shard, torch.nn.parallel.DistributedDataParallel, shard
    for (reference, processor, rows, loss_alone), wrap in zip(media_cases(), wrappers, strict=True):
        chat, model = turnpack.ChatFormat(processor), wrap(copy.deepcopy(reference))
        corpora = [turnpack.prepare([rows[index] for index in step], chat) for step in steps]
        pairs = zip(steps, corpora, strict=True)
        train(reference, (loss_alone(reference, processor, [rows[i] for i in step], corpus) for step, corpus in pairs))
        to_model = for_model(model)
        own = [(turnpack.collate([[c[dist.get_rank()]]]), c.report.trained_tokens) for c in corpora]
        train(model, (model(**to_model(b)).loss * 2 * b["loss_weights"].sum() / total for b, total in own))
        assert_same_parameters(model, reference)


def media_beside_trees(_):
    reference, processor, rows, loss_alone = next(media_cases())
    rows, model = [*test_trees_with_images.TEXT, rows[1]], shard(copy.deepcopy(reference))
    corpus = turnpack.prepare(rows, turnpack.ChatFormat(processor))
    train(reference, [loss_alone(reference, processor, rows, corpus)])
    own = [corpus[:2], corpus[2:]][dist.get_rank()]
    options = {"packing": "in_batch", "global_batch_size": len(own), "share_prefixes": True}
    batch = turnpack.batches(own, seq_len=256, **options)[0]
    inputs = for_model(model)(batch)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    log_probs = token_log_probs(model(**inputs).logits, inputs["labels"], batch)
    (-2 * log_probs.sum() / corpus.report.trained_tokens).backward()
    optimizer.step()
    assert_same_parameters(model, reference)


def media_in_the_trainer(folder):
    reference, processor, rows, loss_alone = next(media_cases())
    corpus, untrained = turnpack.prepare(rows[:2], turnpack.ChatFormat(processor)), copy.deepcopy(reference)
    train(reference, (loss_alone(reference, processor, rows[:2], corpus) for _ in range(2)))
    options = {"seq_len": int(corpus.lengths.max()), "per_device_train_batch_size": 1, "learning_rate": 0.1}
    for more in {}, {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}:
        model = copy.deepcopy(untrained)  # with checkpointing, the Trainer turns find_unused_parameters off
        make("Trainer", folder, model, corpus, num_train_epochs=2, **options, **more).train()
        assert_same_parameters(model, reference)


CHECKS = [replicated, replicated_scores, sharded, sharded_scores, sharded_gate, trainers, resuming, save_runs]
CHECKS += [sharded_trainer, media_on_one_rank, media_beside_trees, media_in_the_trainer] if LATEST else []


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    for check in CHECKS:
        check(folder)
        print(f"passed: {check.__name__}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(20_000)
    torch.multiprocessing.start_processes(run_rank, [Path(sys.argv[1])], nprocs=2, start_method="fork")
