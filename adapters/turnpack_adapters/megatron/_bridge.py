"""A DatasetProvider for Megatron-Bridge."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from megatron.bridge.data.packing.config import PackedSequenceSpecs
from megatron.bridge.training.config import DatasetBuildContext, DatasetProvider
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

from turnpack import Batch, Batches, Corpus, alignment
from turnpack.errors import require_choice, require_count
from turnpack_adapters.megatron._batch import to_megatron
from turnpack_adapters.megatron._splits import Splits, chosen_align, corpora, run


@dataclass(kw_only=True)
class ChatProvider(Splits, DatasetProvider):
    """Chat data as the `dataset` of Bridge's configuration.

    Attributes:
        data: A Corpus, or what `prepare` takes.
        seq_len: The model's `seq_length`, and by default `prepare`'s `max_len`.
        micro_batch_size: That of `train`, which Bridge does not tell a provider. Offline packing needs 1.
        eval_micro_batch_size: That of `validation`, if it differs.
        packing: As for `batches`.
        model: Whose tokenizer and template to use; by default the trainer's tokenizer.
        validation: A share of `data` to hold out, other data, or a dict of `prepare`'s arguments that differ
            from those of the training data, such as `{"split": "validation"}`.
        test: Likewise.
        seed: Fixes the order, and the rows that are held out.
        align: Any multiple of what the parallel sizes need; by default that itself.
        sequence_parallel: Whether `align` must allow for it under tensor parallelism.
        max_segments: The most examples in a row. It also fixes the size of the offsets, for CUDA graphs.
        chat_options: Further arguments of `ChatFormat`.
        prepare_options: Further arguments of `prepare`. Each split gets a folder of its own under `out`.
        pad_to_max_length: If false, a batch under `"none"` is only as wide as its longest example.
        dataloader_type: Under `"external"`, the position is saved with the checkpoint, and refuses other data.
            Under `"single"`, Bridge's own loader serves the same batches and resumes from its count of samples.
    """

    __module__ = "turnpack_adapters.megatron"  # checkpoints record it, and Bridge will not load a private path

    micro_batch_size: int
    eval_micro_batch_size: int | None = None
    pad_to_max_length: bool = True
    dataloader_type: Literal["external", "single"] = "external"
    num_workers: int = 0
    in_batch_packing_pad_to_multiple_of: int = 1  # set by Bridge's validation

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("dataloader_type", self.dataloader_type, ("external", "single"))
        for size in self._micro_batch_sizes:
            require_count("micro_batch_size", size)
            if self.packing == "offline" and size > 1:
                raise ValueError(f"Bridge takes one offline pack at a time, not {size}. Set micro_batch_size=1.")

    def finalize(self) -> None:
        """Checks the settings again, as Bridge's overrides may have changed them."""
        self.__post_init__()
        super().finalize()

    def build_datasets(self, context: DatasetBuildContext) -> tuple[Any, ...]:
        """The train, validation and test data of this rank; `None` for a split without data or samples."""
        groups = context.pg_collection or ProcessGroupCollection.use_mpu_process_groups()
        needed = alignment(
            context_parallel=groups.cp.size(),
            tensor_parallel=groups.tp.size(),
            sequence_parallel=self.sequence_parallel,
        )
        align = chosen_align(self, math.lcm(needed, self.in_batch_packing_pad_to_multiple_of))
        counts = context.train_samples, context.valid_samples, context.test_samples
        wanted = zip(corpora(self, counts, lambda: context.tokenizer), counts, self._micro_batch_sizes, strict=True)
        return tuple(
            None if corpus is None else self._dataset(corpus, count, size, align, _data_group(groups))
            for corpus, count, size in wanted
        )

    # Bridge reads the next five by name. Without them, middle pipeline stages would get no borders.

    @property
    def seq_length(self) -> int:
        return self.seq_len

    @property
    def enable_offline_packing(self) -> bool:
        return self.packing == "offline"

    @property
    def enable_in_batch_packing(self) -> bool:
        return self.packing == "in_batch"

    @property
    def offline_packing_specs(self) -> PackedSequenceSpecs | None:
        if self.packing != "offline":
            return None
        return PackedSequenceSpecs(packed_sequence_size=self.seq_len, pad_cu_seqlens=self.max_segments is not None)

    @property
    def dataset_kwargs(self) -> dict[str, Any]:
        return {"return_padding_mask": True}

    @property
    def _micro_batch_sizes(self) -> tuple[int, int, int]:
        evaluation = self.micro_batch_size if self.eval_micro_batch_size is None else self.eval_micro_batch_size
        return self.micro_batch_size, evaluation, evaluation

    def _dataset(self, corpus: Corpus, count: int, size: int, align: int, group: Any) -> Any:
        # A step of these Batches is one micro-batch on each rank, which is how Megatron's sampler deals samples.
        place = {"global_batch_size": size * group.size(), "rank": group.rank(), "world_size": group.size()}
        narrow = self.packing == "none" and not self.pad_to_max_length
        batches = run(self, corpus, count, align, pad_to_longest=narrow, **place)
        return _Samples(batches, count) if self.dataloader_type == "single" else _Stream(batches, self.num_workers)


class _Stream(Iterator[dict[str, Any]]):
    """This rank's micro-batches, with the methods by which Bridge saves and restores a position."""

    is_save_state_rank_independent = True

    def __init__(self, batches: Batches, workers: int) -> None:
        self._batches, self._iterator = batches, batches.iterate(workers=workers)

    def __next__(self) -> dict[str, Any]:
        return _inputs(next(self._iterator), self._batches)

    def save_state(self) -> dict[str, Any]:
        return self._iterator.get_state()

    def restore_state(self, state: Mapping[str, Any]) -> None:
        # That size follows the number of ranks here, and has no bearing on the order of the samples.
        self._iterator.set_state({**state, "global_batch_size": self._batches._schedule.global_batch_size})


@dataclass(frozen=True)
class _Samples:
    """The samples of all ranks in their order, for Bridge's own sampler to deal."""

    batches: Batches
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, place: int) -> list[int]:
        return self.batches._sample(range(self.count)[place])

    def collate_fn(self, samples: Sequence[list[int]]) -> dict[str, Any]:
        joined = self.batches._schedule.packing == "in_batch"
        rows = [[index for sample in samples for index in sample]] if joined else samples
        return _inputs(self.batches._batch(rows), self.batches)


def _inputs(batch: Batch, batches: Batches) -> dict[str, Any]:
    schedule = batches._schedule
    packed = schedule.packing != "none"
    return to_megatron(batch, packed=packed, align=schedule.align, max_segments=schedule.max_segments)


def _data_group(groups: ProcessGroupCollection) -> Any:
    """The ranks that train on different samples. Weight rematerialization adds to the data-parallel ones."""
    remat = getattr(groups, "gtp_remat", None)
    if remat is not None and remat.size() > 1:
        return parallel_state.get_data_parallel_group(with_gtp_remat=True)
    return groups.dp
