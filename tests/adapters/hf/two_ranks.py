"""What `test_two_ranks.py` runs on each of two ranks. It prints the name of each check that has passed."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import turnpack
from tests.adapters.hf.with_packing.support import make, one_step, weighted, weights_of
from tests.adapters.samples import llama, loss_one_by_one, many
from tests.support.architectures import assert_same, outcome, tiny
from turnpack_adapters.hf import for_model


def own_batch():
    run = turnpack.batches(many(9), seq_len=24, global_batch_size=6, rank=dist.get_rank(), world_size=2)
    return run[0], run.total_weight(0)


def trainers(folder):
    for base, kind in ("Trainer", "mamba"), ("SFTTrainer", "llama"):
        model = tiny(kind)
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


def sharded(_):
    for kind, options in ("llama", {}), ("lfm2", {"full_attn_idxs": [1]}):  # the second raises on some trials
        model, (batch, total) = tiny(kind, **options), own_batch()
        expected = outcome(model, loss_one_by_one(model, many(9)))[1]
        for module in *model.model.layers, model:
            fully_shard(module)
        inputs = for_model(model)(batch, total_weight=total)
        assert ("position_ids" in inputs) == (kind == "llama")
        (2 * model(**inputs).loss).backward()
        assert_same([torch.cat([p.grad.full_tensor().flatten() for p in model.parameters()])], [expected])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for check in replicated, sharded, trainers, resuming:
        check(Path(sys.argv[1]))
        print(f"passed: {check.__name__}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()
