"""The parts of a Bridge training run, small enough for a CPU. Call `tests.support.megatron.enable` first."""

import contextlib
import functools
from types import SimpleNamespace

import torch
from megatron.bridge.data.loaders import setup_data_iterators
from megatron.bridge.data.utils import get_dataset_provider
from megatron.bridge.training import gpt_step
from megatron.bridge.training.config import RerunStateMachineConfig, TrainingConfig, ValidationConfig
from megatron.bridge.training.state import TrainState
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.timers import Timers
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import StragglerDetector
from torch.testing._internal.distributed.fake_pg import FakeStore


@contextlib.contextmanager
def world(rank=0, size=1, **parallel_sizes):
    """Megatron's process groups as one rank of `size` sees them. The other ranks do not run, so nothing is sent."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        parallel_state.initialize_model_parallel(**parallel_sizes, create_gloo_process_groups=False)
        yield ProcessGroupCollection.use_mpu_process_groups()
    finally:
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


class SequenceAttention(torch.nn.Module):
    """Stands in for Transformer Engine's kernel: causal attention within each sequence, and zeros in the gaps."""

    def __init__(self, *args, **kwargs):
        super().__init__()

    def forward(self, query, key, value, attention_mask, *, packed_seq_params=None, **kwargs):
        if packed_seq_params is None:  # [slots, rows, heads, size]
            return _causal(query, key, value).flatten(2)
        real, physical = packed_seq_params.cu_seqlens_q, packed_seq_params.cu_seqlens_q_padded
        starts = real if physical is None else physical
        assert starts[-1] == len(query), "the offsets must cover the row"
        assert starts.diff().max() <= packed_seq_params.max_seqlen_q
        out = torch.zeros_like(query)  # [slots, heads, size]
        for start, length in zip(starts[:-1].tolist(), real.diff().tolist(), strict=True):
            own = slice(start, start + length)
            out[own] = _causal(query[own], key[own], value[own])
        return out


def _causal(*projections):
    heads_first = (projection.movedim(0, -2) for projection in projections)
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).movedim(-2, 0)


def tiny_gpt(vocab_size, seq_len, *, hidden_size=32, seed=0):
    torch.manual_seed(seed)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=hidden_size,
        num_attention_heads=2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
    )
    layer = get_gpt_layer_local_spec()
    layer.submodules.self_attention.submodules.core_attention = SequenceAttention
    return GPTModel(config, layer, vocab_size, seq_len)  # learned positions, so that wrong position ids show


def configuration(dataset, *, steps, global_batch_size, micro_batch_size, eval_iters=0):
    """The sections of a ConfigContainer that the data path and the forward step read."""
    return SimpleNamespace(
        dataset=dataset,
        model=SimpleNamespace(),
        train=TrainingConfig(train_iters=steps, global_batch_size=global_batch_size, micro_batch_size=micro_batch_size),
        validation=ValidationConfig(eval_iters=eval_iters, eval_interval=steps),
        rerun_state_machine=RerunStateMachineConfig(),
    )


def data_iterators(cfg, groups, *, tokenizer=None, consumed=0):
    """The train, validation and test iterators, built as Bridge's set-up builds them."""
    cfg.dataset.finalize()
    provider = functools.partial(get_dataset_provider(cfg.dataset), tokenizer=tokenizer, pg_collection=groups)
    return setup_data_iterators(cfg, TrainState(consumed_train_samples=consumed), 1, provider, groups.dp)


def backward(model, cfg, iterator, micro_batches=1):
    """Bridge's forward step and loss over one optimizer step. Leaves the gradients, and gives the loss per token."""
    state = SimpleNamespace(cfg=cfg, timers=Timers(0, "max"), straggler_timer=StragglerDetector())
    total, tokens = 0, 0
    for _ in range(micro_batches):
        output, loss_function = gpt_step.forward_step(state, iterator, model)
        loss, count, _ = loss_function(output)
        total, tokens = total + loss, tokens + int(count)
    model.zero_grad()
    mean = total / max(tokens, 1)
    mean.backward()
    return mean.item()
