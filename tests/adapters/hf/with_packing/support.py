"""Trainers and corpora that the tests of `with_packing` share."""

import pytest
import torch
import transformers

from tests.adapters.samples import llama, many
from tests.support.tokenizers import bytewise
from turnpack import Corpus, Example
from turnpack_adapters.hf import with_packing

LATEST = int(transformers.__version__.split(".")[0]) >= 5
PLAIN = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
PLAIN |= {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_steps": 1}


def weighted(count=23, seed=0):
    """A corpus whose answers weigh 0.5, 1 or 2."""
    some = many(count, seed)
    return Corpus.from_examples(Example(e.tokens, e.weights * (0.5, 1, 2)[i % 3]) for i, e in enumerate(some))


def make(base, folder, model=None, train=None, held_out=None, more=None, seq_len=16, **options):
    """A trainer whose step subtracts the gradient from the weights."""
    if base == "Trainer":
        kind, args = transformers.Trainer, transformers.TrainingArguments(str(folder), **PLAIN | options)
    else:
        trl = pytest.importorskip("trl") if LATEST else pytest.skip("the installed trl needs a later datasets")
        kind, args = trl.SFTTrainer, trl.SFTConfig(str(folder), **PLAIN | {"bf16": False} | options)
        more = {"processing_class": bytewise(""), **(more or {})}
    data = {"train_dataset": weighted() if train is None else train, "eval_dataset": held_out}
    return with_packing(kind)(model=model or llama(layers=1), args=args, seq_len=seq_len, **data, **more or {})


def weights_of(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])


def one_step(trainer):
    """Its loss and gradients."""
    before = weights_of(trainer.model)
    return torch.tensor(trainer.train().training_loss), before - weights_of(trainer.model)


def trained_in(examples):
    return [token for example in examples for token in example.tokens[example.weights > 0].tolist()]


def rows_trained(trainer, *resumed):
    """Trains, and gives the trained tokens of each micro-batch, row by row."""
    seen, step = [], trainer.training_step

    def record(model, inputs, *args):
        seen.append(inputs["labels"][inputs["labels"] >= 0].tolist())
        return step(model, inputs, *args)

    trainer.training_step = record
    trainer.train(*resumed)
    return seen
