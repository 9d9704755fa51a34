"""Preference pairs as the `dataset` of Megatron-Bridge's DPO."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from megatron.bridge.data.base import DatasetBuildContext
from megatron.bridge.data.builders.dpo import DPODatasetConfig
from megatron.bridge.data.datasets import preference
from megatron.bridge.training.dpo import sequence_logprob_sums
from megatron.bridge.training.dpo_train import expected_scoring_metadata
from megatron.core import parallel_state

import turnpack
from turnpack import Corpus, DataError, Example
from turnpack.options import ignored_names
from turnpack_adapters.megatron._bridge_run import BridgeOptions, BridgeRun, registered
from turnpack_adapters.megatron._provider import as_recipe, corpora, has_validation

_FINGERPRINT = "turnpack_fingerprint"  # in the metadata of the reference's scores
_SIDES = ("chosen", "rejected")

# The settings with which Bridge's own class finds and tokenizes its data.
_REPLACED = (
    *("source", "validation_source", "num_pairs", "validation_num_pairs", "chosen_key", "rejected_key", "prompt_key"),
    *("tools_key", "chat_template_kwargs"),
)


@registered
@dataclass(kw_only=True)
class PairProvider(BridgeOptions, DPODatasetConfig):
    """Preference pairs as the `dataset` of Bridge's `dpo_train`, which gives each side a row and shuffles the pairs.

    `data`, `seq_len`, `model`, `validation`, `by`, `ignore`, `seed`, `chat_options` and `prepare_options` are as for
    `ChatProvider`, but `seed` only chooses the rows that are held out.

    Attributes:
        ref_artifact: The folder in which `score` keeps the reference model's log-probabilities.
        validation_ref_artifact: Likewise, for the validation data.
    """

    __module__ = "turnpack_adapters.megatron"  # checkpoints record it, and Bridge will not load a private path

    source: None = None
    num_workers: int = 0

    def validate(self) -> None:
        """Checks the settings. Bridge calls it again after its overrides."""
        super().validate()
        self.require_defaults(DPODatasetConfig, _REPLACED)
        if self.packing not in (None, "none") or self.test or self.dataloader_type != "batch":
            raise ValueError("Bridge's DPO has no packs, test data or other loader. Leave those settings out.")
        if not as_recipe(self.data):  # each side has a row, so `max_len` must not count the prompt twice
            self.prepare_options = {"preferences": True, "share_prefixes": True} | self.prepare_options
        if not self.ref_artifact or (self.has_validation_split and not self.validation_ref_artifact):
            raise ValueError(
                "Name a folder for the reference model's log-probabilities with ref_artifact=, and with validation "
                "data another with validation_ref_artifact=. The provider's score method fills them."
            )

    def score(self, cfg: Any, model: Callable[..., torch.Tensor], tokenizer: Any = None) -> None:
        """Writes the reference's log-probabilities. Bridge's own scorer would tokenize the rows in its own way.

        All ranks call it, and the data-parallel ones share the work.

        Args:
            cfg: The configuration of the run that will train on them, after its `validate`.
            model: The reference, in evaluation mode and whole on each pipeline, such as Core's `GPTModel`. Given
                `labels`, it gives the loss of each token.
            tokenizer: The trainer's, unless the provider has a `model`, a Corpus or a recipe.
        """
        for name, corpus, folder in self._splits((None, None), tokenizer):
            scores = _scores(_Pairs(corpus, self), model, max(1, cfg.train.micro_batch_size // 2))
            if not torch.distributed.get_rank():
                metadata = dataclasses.asdict(expected_scoring_metadata(cfg, name))
                preference.write_ref_logprobs(scores, folder)
                preference.write_scoring_metadata(metadata | {_FINGERPRINT: corpus.fingerprint}, folder)
        torch.distributed.barrier()

    def build_datasets(self, context: DatasetBuildContext) -> tuple[Any, ...]:
        """The training pairs, the validation pairs or `None`, and `None` for the test data."""
        self.validate()
        built = {}
        for name, corpus, folder in self._splits((None, context.valid_samples), context.tokenizer):
            if preference.read_scoring_metadata(folder).get(_FINGERPRINT) != corpus.fingerprint:
                raise ValueError(
                    f"{folder} was not scored on the tokens of this {name} data, so every margin would be wrong. Call "
                    "the provider's score method with the reference model."
                )
            built[name] = _Pairs(corpus, self, preference.load_ref_logprobs(folder, len(corpus) // 2))
        train = built["train"].corpus
        record = turnpack.batches(train, seq_len=2 * self.seq_len, global_batch_size=1, packing="none", shuffle=False)
        if len(record.phase_starts) > 1:
            raise ValueError(
                "Bridge's DPO shuffles all pairs, so it cannot keep phases. Train each in a run of its own."
            )
        checkpoints = BridgeRun.of_caller().checkpoints(self, train, context.tokenizer)
        dataclasses.replace(checkpoints, earlier_defaults=list).confirmed(record)
        return built["train"], built.get("validation"), None

    # `dpo_train` reads the next three by name. It asks before there is a tokenizer, so the pairs are compared later.

    @property
    def has_validation_split(self) -> bool:
        return has_validation(self)

    @staticmethod
    def resolve_source(source: None, *, field: str) -> str:
        return field

    @staticmethod
    def source_identity(source: str) -> tuple[str, str]:
        return "turnpack", source

    def _splits(self, counts: Sequence[int | None], tokenizer: Any) -> list[tuple[str, Corpus, str]]:
        """The name, the pairs and the folder of scores of each split that has data."""
        parts = corpora(self, (*counts, 0), tokenizer)
        named = zip(("train", "validation"), parts, (self.ref_artifact, self.validation_ref_artifact), strict=False)
        return [(name, corpus, folder) for name, corpus, folder in named if corpus is not None]


class _Pairs:
    """A corpus as the records of Bridge's `preference_collate_fn`."""

    def __init__(self, corpus: Corpus, provider: PairProvider, scores: Mapping[int, Any] | None = None) -> None:
        _require_plain_pairs(corpus, provider)
        self.corpus, self._scores = corpus, scores
        self.collate_fn = functools.partial(
            preference.preference_collate_fn,
            pad_token_id=corpus.pad_id or 0,
            pad_seq_length_to_mult=provider.pad_seq_length_to_mult,
            require_ref_logprobs=scores is not None,
        )

    def __len__(self) -> int:
        return len(self.corpus) // 2

    def __getitem__(self, index: int) -> dict[str, Any]:
        record: dict[str, Any] = {"pair_id": index, **(self._scores[index] if self._scores else {})}
        for example in self.corpus[2 * index], self.corpus[2 * index + 1]:
            side = "chosen" if example.preference and example.preference.preferred else "rejected"
            record[f"{side}_input_ids"] = example.tokens.tolist()
            record[f"{side}_loss_mask"] = (example.weights != 0).tolist()
        return record


def _require_plain_pairs(corpus: Corpus, provider: PairProvider) -> None:
    """Refuses the first example that holds more than Bridge's DPO reads."""
    ignored = set(ignored_names(provider.ignore))
    for example in corpus:
        if fault := _fault(example, provider.seq_len, ignored):
            raise DataError(f"Bridge's DPO {fault}", reason="not a plain pair", origin=example.origin)


def _fault(example: Example, seq_len: int, ignored: set[str]) -> str | None:
    if example.preference is None or example.preference.size != 2:
        return "takes only pairs of a chosen and a rejected answer. Prepare such rows with preferences=True."
    if len(example) > seq_len:
        return f"has rows of seq_len={seq_len}, and this answer takes {len(example)} with its prompt. Raise it."
    if not np.isin(example.weights, (0, 1)).all():
        return "has only the loss weights 0 and 1. Name the column of weights in ignore=."
    if example.media:
        return "takes no images or clips."
    if extras := sorted(example.extras.keys() - ignored):
        return f"would pass over the extras of this pair. To train without them, give ignore={extras}."
    return None


@torch.no_grad()
def _scores(pairs: _Pairs, model: Callable[..., torch.Tensor], size: int) -> list[dict[str, Any]]:
    """The rows of Bridge's artifact. All ranks take as many turns, as the layers of experts wait for each other."""
    group, own = parallel_state.get_data_parallel_group(), {}
    for start in range(group.rank() * size, len(pairs) + group.rank() * size, group.size() * size):
        indices = [index % len(pairs) for index in range(start, start + size)]
        batch = pairs.collate_fn([pairs[index] for index in indices])
        tokens, positions, labels = (batch[name].cuda() for name in ("tokens", "position_ids", "labels"))
        losses = model(input_ids=tokens, position_ids=positions, attention_mask=None, labels=labels)
        sums, counts = (
            values.view(-1, 2).tolist() for values in sequence_logprob_sums(losses.cpu(), batch["loss_mask"])
        )
        for index, own_sums, own_counts in zip(indices, sums, counts, strict=True):
            own[index] = {"pair_id": index}
            for side, total, count in zip(_SIDES, own_sums, own_counts, strict=True):
                own[index] |= {f"ref_{side}_logprob_sum": total, f"ref_{side}_num_tokens": count}
    parts: list[Any] = [own] * group.size()
    if group.size() > 1:
        torch.distributed.all_gather_object(parts, own, group)
    rows = {index: row for part in parts for index, row in part.items()}
    return [rows[index] for index in range(len(pairs))]
