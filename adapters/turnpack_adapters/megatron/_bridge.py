"""Chat data as the `dataset` of a Megatron-Bridge configuration."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from megatron.bridge.data.base import DatasetBuildContext
from megatron.bridge.data.builders.gpt_sft import GPTSFTDatasetConfig
from megatron.bridge.data.packing.config import PackedSequenceSpecs
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

from turnpack import Batch, Batches, Corpus, alignment
from turnpack.options import require_choice, require_count
from turnpack_adapters.megatron._bridge_loaders import Layout, Samples, Stream
from turnpack_adapters.megatron._bridge_run import BridgeOptions, BridgeRun, registered
from turnpack_adapters.megatron._checkpoints import Checkpoints
from turnpack_adapters.megatron._provider import (
    as_recipe,
    balanced_run,
    chosen_align,
    compare_step_size,
    corpora,
    is_packed,
    packing_of,
    run,
)
from turnpack_adapters.megatron._trainer import balanced_size, setting

# The settings with which Bridge's own class finds and tokenizes its data.
_REPLACED = (
    *("dataset_root", "per_split_data_source_manifest_path", "hf_dataset", "hf_validation_dataset", "hf_test_dataset"),
    *("hf_output_root", "hf_validation_proportion", "max_train_samples", "preprocessing"),
)


@dataclass(frozen=True)
class _ShardingConfig:
    """How a split's samples go to the ranks of `group`: `size` at a time, from sample `start` on."""

    group: Any
    size: int
    align: int
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    start: int = 0
    balanced: bool = False


def _packing_specs(provider: "ChatProvider") -> PackedSequenceSpecs | None:
    if not is_packed(provider):
        return None
    is_filled = provider.max_segments is not None and not provider.enable_global_batch_packing
    return PackedSequenceSpecs(packed_sequence_size=provider.seq_len, pad_cu_seqlens=is_filled)


@registered
@dataclass(kw_only=True)
class ChatProvider(BridgeOptions, GPTSFTDatasetConfig):
    """Chat data as the `dataset` of Bridge's configuration.

    Attributes:
        data: A Corpus, what `prepare` takes, or a Recipe or its file. A recipe gives all three splits, and `seq_len`,
            `packing`, `seed`, `align` and `max_segments` where it has them.
        seq_len: The model's `seq_length`, and by default `prepare`'s `max_len`. Bridge knows it as `seq_length`.
        micro_batch_size: That of `train`, which is checked. Balanced and offline packing need 1.
        eval_micro_batch_size: That of `validation`, if it differs.
        packing: As for `batches`, and so `"balanced"` by default.
        model: Whose tokenizer and template to use; by default the trainer's tokenizer.
        validation: A share of `data` to hold out, other data, or a dict of `prepare`'s arguments that differ
            from those of the training data, such as `{"split": "validation"}`.
        test: Likewise.
        by: What stays on one side of a share, as for `split`.
        ignore: As for `prepare`. It also names the extras that have no part in the loss.
        seed: Fixes the order, and the rows that are held out.
        align: Any multiple of what the parallel sizes need; by default that itself.
        sequence_parallel: Whether `align` must allow for it under tensor parallelism.
        max_segments: The most examples in a row. It also fixes the size of the offsets, for CUDA graphs.
        dense_cost: As for `batches`.
        chat_options: Further arguments of `ChatFormat`.
        prepare_options: Further arguments of `prepare`. Each split gets a folder of its own under `out`.
        pad_to_max_length: If false, a batch under `"none"` is only as wide as its longest example.
        dataloader_type: Under `"external"`, the position is saved with the checkpoint. Under `"single"`, Bridge's own
            loader serves the same batches and resumes from its count of samples. Under `"batch"`, which `num_epochs`
            needs, Bridge shuffles the packs of `"offline"` in each epoch. All refuse other data.
        enable_global_batch_packing: Give each sample as a list of its examples, for Megatron-Core to pack over the
            global batch. Dynamic context parallelism needs it.
    """

    __module__ = "turnpack_adapters.megatron"  # checkpoints record it, and Bridge will not load a private path

    micro_batch_size: int
    eval_micro_batch_size: int | None = None
    pad_to_max_length: bool = True
    dataloader_type: Literal["external", "single", "batch"] = "external"
    num_workers: int = 0

    # These settings of Bridge's class follow from ours. Without them, middle pipeline stages would get no borders.
    enable_offline_packing: ClassVar = property(is_packed)
    offline_packing_specs: ClassVar = property(_packing_specs)
    enable_in_batch_packing: ClassVar = property(lambda self: self.packing == "in_batch")
    dataset_kwargs: ClassVar = property(lambda self: {"return_padding_mask": True})

    def validate(self) -> None:
        """Checks the settings. Bridge calls it again after its overrides."""
        super().validate()
        self.require_defaults(GPTSFTDatasetConfig, _REPLACED)
        require_choice("dataloader_type", self.dataloader_type, ("external", "single", "batch"))
        for size in self._micro_batch_sizes:
            require_count("micro_batch_size", size)
            if is_packed(self) and size > 1:
                raise ValueError(f"Bridge takes one pack at a time, not {size}. Set micro_batch_size=1.")
        if self.enable_global_batch_packing and self.dataloader_type == "external":
            self.dataloader_type = "single"  # the same batches, by the only loader that Bridge allows for it
        if self.dataloader_type == "batch" and self.packing in ("balanced", "in_batch"):
            raise ValueError(
                f"Bridge's 'batch' loader shuffles the samples itself, so it cannot keep packing={self.packing!r}. "
                "Leave packing out, or set train_iters in place of num_epochs and leave dataloader_type out."
            )

    def build_datasets(self, context: DatasetBuildContext) -> tuple[Any, ...]:
        """The train, validation and test data of this rank; `None` for a split without data or samples."""
        self.validate()
        bridge = BridgeRun.of_caller()
        self._check(bridge)
        groups = context.pg_collection or ProcessGroupCollection.use_mpu_process_groups()
        align = chosen_align(self, self._alignment(groups.cp.size(), groups.tp.size()))
        eval_context = setting(bridge.cfg, "dist.eval_context_parallel_size") or groups.cp.size()
        counts = self._counts(context)
        parts = corpora(self, counts, context.tokenizer)
        training = _ShardingConfig(
            _data_group(groups),
            self.micro_batch_size,
            align,
            bridge.checkpoints(self, parts[0], context.tokenizer),
            bridge.samples_consumed(self),
            packing_of(self) == "balanced" and self.dataloader_type != "batch",
        )
        evaluation = _ShardingConfig(
            bridge.eval_dp_group or training.group,
            self._micro_batch_sizes[1],
            math.lcm(align, self._alignment(eval_context, groups.tp.size())),
        )
        if self.dataloader_type == "external" and any(part is not None for part in parts[1:]):
            bridge.require_eval_micro_batch_size(evaluation.size)
        return tuple(
            None if corpus is None else self._dataset(corpus, count, sharding, bridge)
            for corpus, count, sharding in zip(parts, counts, (training, evaluation, evaluation), strict=True)
        )

    @property
    def _micro_batch_sizes(self) -> tuple[int, int]:
        evaluation = self.micro_batch_size if self.eval_micro_batch_size is None else self.eval_micro_batch_size
        return self.micro_batch_size, evaluation

    def _counts(self, context: DatasetBuildContext) -> list[int | None]:
        """The samples wanted of each split. Under `num_epochs` Bridge asks for none, and counts what it gets."""
        counts = [context.train_samples, context.valid_samples, context.test_samples]
        if self.dataloader_type == "batch" and not any(counts):
            counts = [None] * 3
        wanted = True, self.do_validation, self.do_test
        return [count if is_wanted else 0 for count, is_wanted in zip(counts, wanted, strict=True)]

    def _dataset(
        self, corpus: Corpus, count: int | None, sharding: _ShardingConfig, bridge: BridgeRun
    ) -> Samples | Stream:
        filled = self.max_segments is not None and not _builds_positions(bridge, corpus)
        scale = bridge.weight_scale(self, corpus, self.seq_len)
        layout = Layout(self.packing != "none", sharding.align, self.max_segments if filled else None, scale)
        narrow = self.packing == "none" and not self.pad_to_max_length
        if self.dataloader_type == "batch":  # it repeats one epoch, and shuffles it each time
            epoch = run(self, corpus, None, sharding.align, global_batch_size=1, shuffle=False, pad_to_longest=narrow)
            self._require_any_order(corpus, epoch)
            return Samples(sharding.checkpoints.confirmed(epoch), layout.whole_step, len(epoch))

        # A step of these Batches is one micro-batch on each rank, which is how Megatron's sampler deals samples.
        rank, ranks = sharding.group.rank(), sharding.group.size()
        if sharding.balanced:
            size = balanced_size(setting(bridge.cfg, "train"), sharding.size * ranks)
            batches = balanced_run(self, corpus, count, sharding.align, size, sharding.size, rank, ranks)
        else:
            place = {"global_batch_size": sharding.size * ranks, "rank": rank, "world_size": ranks}
            batches = run(self, corpus, count, sharding.align, pad_to_longest=narrow, **place)
        if self.dataloader_type == "external":
            return Stream(batches, layout, self.num_workers, sharding.start, sharding.checkpoints)
        convert: Callable[[Batch], Any] = layout.micro_batch
        if self.enable_global_batch_packing:
            convert = functools.partial(layout.unpacked, fold_padding=self.fold_alignment_padding)
        return Samples(sharding.checkpoints.confirmed(batches), convert, count or 0, self.packing == "in_batch")

    def _require_any_order(self, corpus: Corpus, epoch: Batches) -> None:
        """Refuses what the loader `"batch"` would lose, as it shuffles samples and cuts all tensors along the rows."""
        recipe = as_recipe(self.data)
        lost = {
            "the order of the phases": len(epoch.phase_starts) > 1,
            "the recipe's shuffle: false": recipe is not None and recipe.batching.get("shuffle") is False,
            "images or clips with their rows": corpus.has_media,
        }
        for what in filter(lost.get, lost):
            raise ValueError(
                f"Bridge's 'batch' loader cannot keep {what}. Set train_iters in place of num_epochs, and leave "
                "dataloader_type out."
            )

    def _alignment(self, context_parallel: int, tensor_parallel: int) -> int:
        needed = alignment(
            context_parallel=context_parallel, tensor_parallel=tensor_parallel, sequence_parallel=self.sequence_parallel
        )
        # Bridge's validation sets the other two. Under dynamic context parallelism they allow for the largest group.
        return math.lcm(needed, self.in_batch_packing_pad_to_multiple_of, self.global_batch_packing_pad_to_multiple_of)

    def _check(self, bridge: BridgeRun) -> None:
        """Refuses what Bridge would train on wrongly, before the data is prepared."""
        bridge.require_seq_len(self.seq_len)
        compare_step_size(as_recipe(self.data), setting(bridge.cfg, "train.global_batch_size"))
        if self.dataloader_type == "external":  # Bridge's own loaders deal their own number of samples
            bridge.require_micro_batch_size(self.micro_batch_size)
        if self.dataloader_type == "batch" and is_packed(self):  # but this one does not join packs into one row
            bridge.require_micro_batch_size(1)
            bridge.require_eval_micro_batch_size(1)
        bridge.require_mean_over_tokens()
        if self.packing != "none":
            bridge.require_packed_step()
            if self.max_segments is not None:
                bridge.require_filler_or_no_graphs()


def _builds_positions(bridge: BridgeRun, corpus: Corpus) -> bool:
    """Whether the model may build positions sequence by sequence, for which Bridge refuses an empty one."""
    if (kind := setting(bridge.cfg, "model.position_embedding_type")) is not None:
        return kind == "mrope"
    return any(example.media for example in corpus[:: len(corpus) // 256 + 1])


def _data_group(groups: ProcessGroupCollection) -> Any:
    """The ranks that train on different samples. Weight rematerialization adds to the data-parallel ones."""
    remat = getattr(groups, "gtp_remat", None)
    if remat is not None and remat.size() > 1:
        return parallel_state.get_data_parallel_group(with_gtp_remat=True)
    return groups.dp
