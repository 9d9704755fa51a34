"""A provider function for Megatron-LM's `pretrain`."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from turnpack import Batches, Corpus, alignment
from turnpack.options import called_with
from turnpack_adapters._extras import needs
from turnpack_adapters.megatron._batch import to_megatron
from turnpack_adapters.megatron._checkpoints import Checkpoints
from turnpack_adapters.megatron._provider import (
    ProviderOptions,
    as_recipe,
    balanced_run,
    chosen_align,
    compare_step_size,
    corpora,
    earlier_defaults,
    has_validation,
    is_packed,
    packing_of,
    run,
)
from turnpack_adapters.megatron._trainer import (
    balanced_size,
    for_supervised_loss,
    require_no_other_loss,
    require_per_token_loss,
    setting,
    weight_scale,
)

# Megatron-LM broadcasts these alone, so any other key would exist on one tensor-parallel rank only.
_KEYS = ("tokens", "labels", "loss_mask", "position_ids", "cu_seqlens", "max_seqlen")


@called_with(ProviderOptions)
def megatron_lm_provider(options: ProviderOptions) -> Callable[..., tuple[Any, ...]]:
    """The function from sample counts to datasets that `pretrain` takes. The arguments are `ChatProvider`'s.

    The datasets are already shuffled and repeated, so use `--dataloader-type single`. Megatron-LM then resumes
    from its own count of samples, on any data-parallel size, and other data is refused. A count of `None` asks for
    each example once.
    """

    def provide(counts: Sequence[int | None], vp_stage: int | None = None) -> tuple[Any, ...]:
        args = _global("get_args")
        _require_loader(args, options)
        compare_step_size(as_recipe(options.data), setting(args, "global_batch_size"))
        if not setting(args, "skip_train"):
            require_per_token_loss(args, args, "pass --calculate-per-token-loss")
        return _datasets(options, counts, args)

    return provide


@dataclass(frozen=True)
class _Rows:
    """Rows of a fixed shape, as Megatron-LM stacks them with torch's default collate function.

    Those past the end of the run are empty.
    """

    batches: Batches
    count: int
    packed: bool
    max_segments: int | None
    weight_scale: float
    split: Any  # by which Megatron-LM chooses the micro-batch size

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        batch = self.batches.collate([self.batches.sample(range(self.count)[index])])
        batch = for_supervised_loss(batch, self.weight_scale)
        inputs = to_megatron(batch, packed=self.packed, dialect="megatron_lm", max_segments=self.max_segments)
        return {name: inputs[name][0] for name in _KEYS if name in inputs}


def _datasets(options: ProviderOptions, counts: Sequence[int | None], args: Any) -> tuple[_Rows | None, ...]:
    with needs("megatron-core"):
        from megatron.core import parallel_state
        from megatron.core.datasets.utils import Split

    needed = alignment(
        context_parallel=parallel_state.get_context_parallel_world_size(),
        tensor_parallel=parallel_state.get_tensor_model_parallel_world_size(),
        sequence_parallel=options.sequence_parallel,
    )
    align = chosen_align(options, needed)
    ranks = parallel_state.get_data_parallel_world_size()
    # Megatron-LM itself joins the rows of a micro-batch that has offsets, which is all the in-batch packing
    # that its buffers of a fixed shape allow.
    packing = "offline" if is_packed(options) else "none"

    def rows(corpus: Corpus, count: int | None, split: Any) -> _Rows:
        if corpus.has_media:
            raise ValueError("The data has media, for which Megatron-LM has no place. Use ChatProvider.")
        if packing_of(options) == "balanced" and split is Split.train:
            each = setting(args, "micro_batch_size") or 1
            batches = balanced_run(options, corpus, count, align, balanced_size(args, each * ranks), each, 0, ranks)
        else:
            batches = run(options, corpus, count, align, packing=packing, global_batch_size=1)
        scale = weight_scale(corpus, options.seq_len, args)
        require_no_other_loss(args, scale)
        is_trained = split is Split.train and not setting(args, "skip_train")
        if is_trained:
            batches = _checkpoints(options, corpus, args).confirmed(batches)
        if count is None:  # a rank with fewer rows than the others would evaluate its first one twice
            count = len(batches) * batches.samples_per_step
            count += -count % ranks
        return _Rows(batches, count, options.packing != "none", options.max_segments, scale, split)

    wanted = zip(corpora(options, counts, _global("get_tokenizer")), counts, Split, strict=True)
    return tuple(None if corpus is None else rows(corpus, count, split) for corpus, count, split in wanted)


def _checkpoints(options: ProviderOptions, corpus: Corpus, args: Any) -> Checkpoints:
    """The progress is in the arguments, or in newer versions in a state of its own."""
    progress = _global("get_train_state")
    step, position = (
        setting(progress, name) or setting(args, name) for name in ("iteration", "consumed_train_samples")
    )
    if step and (transitions := setting(args, "phase_transition_iterations")):  # each phase begins at sample 0
        position = min(step - start for start in (0, *transitions) if start <= step) * args.global_batch_size
    lacking = functools.partial(earlier_defaults, options, corpus, _global("get_tokenizer"))
    return Checkpoints.of(args, lacking, step, position)


def _global(getter: str) -> Any:
    """A value of the running `pretrain`, or `None`."""
    get = getattr(sys.modules.get("megatron.training.global_vars"), getter, None)
    try:
        return get and get()
    except AssertionError:  # it has not been set
        return None


def _require_loader(args: Any, options: ProviderOptions) -> None:
    """Refuses the arguments under which the rows would not reach every rank whole."""
    if (length := setting(args, "seq_length")) not in (None, options.seq_len):
        raise ValueError(f"The provider has seq_len={options.seq_len}, but --seq-length is {length}. Make them equal.")
    if setting(args, "dataloader_type") == "external":
        raise ValueError("The provider gives datasets, not iterators. Pass --dataloader-type single.")
    if setting(args, "full_validation") and not has_validation(options):
        raise ValueError("--full-validation has no data. Give the provider validation=, or leave the flag out.")
    broadcast = (setting(args, "tensor_model_parallel_size") or 1) > 1
    if broadcast and setting(args, "create_attention_mask_in_dataloader"):
        raise ValueError("The rows have no attention mask to broadcast. Pass --no-create-attention-mask-in-dataloader.")
    stages = (setting(args, "pipeline_model_parallel_size") or 1) * (
        setting(args, "virtual_pipeline_model_parallel_size") or 1
    )
    has_borders = setting(args, "sft") or setting(args, "dataloader_inter_document_masking")
    if options.packing != "none" and (broadcast or stages > 2) and not has_borders:
        raise ValueError("Some ranks would get no borders, and the examples of a row would see each other. Pass --sft.")
