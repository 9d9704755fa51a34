"""A provider function for Megatron-LM's `pretrain`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from turnpack.batching.plan import alignment
from turnpack.batching.schedule import Packing
from turnpack_adapters.megatron._batch import to_megatron
from turnpack_adapters.megatron._splits import Splits, chosen_align, corpora, run

if TYPE_CHECKING:
    from turnpack import Batches, Corpus

# Megatron-LM broadcasts these alone, so any other key would exist on one tensor-parallel rank only.
_KEYS = ("tokens", "labels", "loss_mask", "position_ids", "cu_seqlens", "max_seqlen")


def megatron_lm_provider(
    data: Any,
    *,
    seq_len: int,
    packing: Packing = "offline",
    model: str | None = None,
    validation: Any = 0.0,
    test: Any = 0.0,
    seed: int = 0,
    align: int | None = None,
    sequence_parallel: bool = True,
    max_segments: int | None = None,
    chat_options: Mapping[str, Any] | None = None,
    prepare_options: Mapping[str, Any] | None = None,
) -> Callable[..., tuple[Any, ...]]:
    """The function from sample counts to datasets that `pretrain` takes. The arguments are `ChatProvider`'s.

    The datasets are already shuffled and repeated, so use `--dataloader-type single`. Megatron-LM then resumes
    from its own count of samples, on any data-parallel size.
    """
    splits = Splits(
        data,
        seq_len=seq_len,
        packing=packing,
        model=model,
        validation=validation,
        test=test,
        seed=seed,
        align=align,
        sequence_parallel=sequence_parallel,
        max_segments=max_segments,
        chat_options=dict(chat_options or {}),
        prepare_options=dict(prepare_options or {}),
    )

    def provide(counts: Sequence[int], vp_stage: int | None = None) -> tuple[Any, ...]:
        return _datasets(splits, counts)

    return provide


@dataclass(frozen=True)
class _Rows:
    """Rows of a fixed shape, as Megatron-LM stacks them with torch's default collate function."""

    batches: "Batches"
    packed: bool
    split: Any  # by which Megatron-LM chooses the micro-batch size

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        most = self.batches._schedule.max_segments
        inputs = to_megatron(self.batches[index], packed=self.packed, dialect="megatron_lm", max_segments=most)
        if "visual_inputs" in inputs:
            raise ValueError(f"Sample {index} has an image, but Megatron-LM's GPT step takes none. Use ChatProvider.")
        return {name: inputs[name][0] for name in _KEYS if name in inputs}


def _datasets(splits: Splits, counts: Sequence[int]) -> tuple[_Rows | None, ...]:
    from megatron.core import parallel_state
    from megatron.core.datasets.utils import Split

    needed = alignment(
        context_parallel=parallel_state.get_context_parallel_world_size(),
        tensor_parallel=parallel_state.get_tensor_model_parallel_world_size(),
        sequence_parallel=splits.sequence_parallel,
    )
    align = chosen_align(splits, needed)
    # Megatron-LM itself joins the rows of a micro-batch that has offsets, which is all the in-batch packing
    # that its buffers of a fixed shape allow.
    packing = "none" if splits.packing == "in_batch" else splits.packing

    def rows(corpus: "Corpus", count: int, split: Any) -> _Rows:
        batches = run(splits, corpus, count, align, packing=packing, global_batch_size=1)
        return _Rows(batches, splits.packing != "none", split)

    wanted = zip(corpora(splits, counts, _tokenizer), counts, Split, strict=True)
    return tuple(None if corpus is None else rows(corpus, count, split) for corpus, count, split in wanted)


def _tokenizer() -> Any:
    from megatron.training.global_vars import get_tokenizer

    return get_tokenizer()
