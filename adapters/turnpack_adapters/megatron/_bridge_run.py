"""How a provider joins Bridge's configuration, and the run that it is called from.

Bridge 0.8 calls a provider with its counts of samples, `cfg.dataset`, the tokenizer and the process groups, and with
nothing else. `pretrain` looks the provider up itself, so a user cannot bind further arguments to it. Yet it must know
the batch sizes, the checkpoint folders, the samples already trained on and the forward step, or Bridge would train
wrongly without a word. There are two ways to be handed those, and neither serves:

- The callback `on_data_init_start` gets the configuration and the progress, but not the forward step. Bridge refuses it
  under `num_epochs`, and a user who left it out of `pretrain` would lose every check.
- `cfg` as a field of the provider would make the configuration hold itself, which Bridge cannot write to a checkpoint.
  Nor does `cfg` have the progress or the forward step.

So they are read, never changed, from the parameters of Bridge's functions on the stack.
"""

import dataclasses
import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import InitVar, dataclass
from types import FrameType
from typing import Any, Self, TypeVar

from megatron.bridge.data import utils as bridge_data
from megatron.bridge.data.base import DataloaderConfig, DatasetBuildContext
from megatron.core.num_microbatches_calculator import get_micro_batch_size

from turnpack import Corpus
from turnpack_adapters.megatron._checkpoints import Checkpoints, step_to_load
from turnpack_adapters.megatron._provider import ProviderOptions, earlier_defaults
from turnpack_adapters.megatron._trainer import require_no_other_loss, require_per_token_loss, setting, weight_scale

# These forward steps refuse a batch's offsets or pass over them, and the examples of a row would see each other.
_UNPACKED_STEPS = frozenset({"qwen3_vl_step", "qwen3_omni_step", "audio_lm_step", "diffusion_gemma_step"})
# These pass over `visual_inputs`, and the answers would be trained without their media.
_TEXT_STEPS = frozenset({"gpt_step", "dgpt_step"})


class _SeqLength:
    """Makes an attribute another name for `seq_length`. On the class it is 0, the default of its argument."""

    def __get__(self, provider: Any, owner: type) -> int:
        return 0 if provider is None else provider.seq_length

    def __set__(self, provider: Any, value: int) -> None:
        provider.seq_length = value


@dataclass(kw_only=True)
class BridgeOptions(ProviderOptions):
    """The providers' settings as Bridge's recipes, overrides and saved configurations know them."""

    seq_length: int = 0
    seq_len: InitVar[int] = _SeqLength()

    def __post_init__(self, seq_len: int) -> None:
        self.seq_length = seq_len or self.seq_length
        self.validate()

    def require_defaults(self, base: type, names: Iterable[str]) -> None:
        """Refuses those of the base class's settings that a provider has no use for."""
        for name in names:
            if getattr(self, name) != getattr(base, name, None):
                raise ValueError(
                    f"{type(self).__name__} does not read {name}, which is for Bridge's own data. Leave it out, and "
                    "use the provider's data, validation, chat_options and prepare_options."
                )


Config = TypeVar("Config", bound=DataloaderConfig)


def registered(config: type[Config]) -> type[Config]:
    """Has Bridge build this class's data by its `build_datasets`.

    Bridge has no public way to add a builder, and takes the first whose class fits, so a subclass goes to the front.
    """
    del config.__dataclass_fields__["seq_len"]  # or `dataclasses.replace` would give it beside a new `seq_length`
    others = dict(bridge_data._REGISTRY)
    bridge_data._REGISTRY.clear()
    bridge_data._REGISTRY.update({config: _build} | others)
    return config


def _build(counts: Sequence[int], dataset_config: Any, tokenizer: Any = None, pg_collection: Any = None) -> Any:
    return dataset_config.build_datasets(DatasetBuildContext(*counts, tokenizer, pg_collection))


@dataclass(frozen=True)
class BridgeRun:
    """Bridge's own arguments of these names. Each is `None` where the caller is not Bridge."""

    cfg: Any
    train_state: Any
    eval_dp_group: Any
    forward_step_func: Any

    @classmethod
    def of_caller(cls) -> Self:
        found: dict[str, Any] = {}
        for frame in _bridge_frames():
            names, _, _, values = inspect.getargvalues(frame)
            found = {name: values.get(name) for name in names} | found
        return cls(**{name: found.get(name) for name in inspect.signature(cls).parameters})

    def samples_consumed(self, provider: object) -> int:
        return 0 if self._is_wrapped(provider) else setting(self.train_state, "consumed_train_samples") or 0

    def checkpoints(self, provider: ProviderOptions, corpus: Corpus | None, tokenizer: Any) -> Checkpoints:
        """Those that the provider's training data must fit. Providers that are blended have a record each."""
        if corpus is None or setting(self.cfg, "validation.skip_train"):
            return Checkpoints()
        step, position = setting(self.train_state, "step"), setting(self.train_state, "consumed_train_samples")
        if self.train_state is None and setting(self.cfg, "train.num_epochs"):  # no checkpoint is loaded yet
            step = step_to_load(setting(self.cfg, "checkpoint"))
            position = step * self.cfg.train.global_batch_size
        lacking = functools.partial(earlier_defaults, provider, corpus, tokenizer)
        found = Checkpoints.of(setting(self.cfg, "checkpoint"), lacking, step, position)
        own_name = f"turnpack.{corpus.fingerprint}.json"
        return dataclasses.replace(found, name=own_name) if self._is_wrapped(provider) else found

    def weight_scale(self, provider: object, corpus: Corpus, seq_len: int) -> float:
        scale = weight_scale(corpus, seq_len, setting(self.cfg, "train"))
        require_no_other_loss(setting(self.cfg, "model"), scale)
        if scale != 1 and self._is_wrapped(provider):
            raise ValueError(
                "The data has fractional weights, whose sum Megatron would round down. The provider prevents that with "
                "one factor on all weights, which it cannot give the other data of cfg.dataset. Blend with "
                "turnpack.mix and make the provider cfg.dataset itself, or use whole numbers as weights."
            )
        return scale

    def require_mean_over_tokens(self) -> None:
        if not setting(self.cfg, "validation.skip_train"):
            change = "set cfg.model.calculate_per_token_loss=True and cfg.ddp.average_in_collective=False"
            require_per_token_loss(setting(self.cfg, "model"), setting(self.cfg, "train"), change)

    def require_seq_len(self, seq_len: int) -> None:
        if seq_len > (most := setting(self.cfg, "model.seq_length") or seq_len):
            raise ValueError(
                f"The provider has seq_len={seq_len}, but cfg.model.seq_length is {most}. Make them equal."
            )

    def require_micro_batch_size(self, size: int) -> None:
        for theirs in setting(self.cfg, "train.micro_batch_size"), _registered_micro_batch_size():
            _require_size("micro_batch_size", size, "cfg.train.micro_batch_size", theirs)

    def require_eval_micro_batch_size(self, size: int) -> None:
        theirs = setting(self.cfg, "validation.eval_micro_batch_size") or setting(self.cfg, "train.micro_batch_size")
        _require_size("eval_micro_batch_size", size, "cfg.validation.eval_micro_batch_size", theirs)

    def require_filler_or_no_graphs(self) -> None:
        """CUDA graphs need the offsets filled to one size with empty sequences, which M-RoPE models refuse."""
        graphs = setting(self.cfg, "model.cuda_graph_impl") not in (None, "none")
        if graphs and setting(self.cfg, "model.position_embedding_type") == "mrope":
            raise ValueError(
                "This model refuses the empty sequences with which max_segments fixes the size of the offsets for CUDA "
                "graphs. Set cfg.model.cuda_graph_impl='none', or give the provider packing='none'."
            )

    def require_packed_step(self) -> None:
        function = getattr(self.forward_step_func, "func", self.forward_step_func)  # within a partial
        _require_packed(getattr(function, "__module__", ""))

    def _is_wrapped(self, provider: object) -> bool:
        """Whether another provider calls this one, and may blend its samples with others."""
        return self.cfg is not None and self.cfg.dataset is not provider


def require_reader(*, packed: bool, media: bool) -> None:
    """Refuses a batch that the forward step which asks for it would misread. It may be wrapped in the user's own."""
    for frame in _bridge_frames() if packed or media else ():
        module = frame.f_globals["__name__"]
        if packed:
            _require_packed(module)
        if media and (step := module.rpartition(".")[2]) in _TEXT_STEPS:
            raise ValueError(
                f"The batch has images, audio or video, which Bridge's {step} passes over. Train with the forward step "
                "of a model that takes them, such as vlm_step."
            )


def _require_packed(module: str) -> None:
    if (step := module.rpartition(".")[2]) in _UNPACKED_STEPS:
        raise ValueError(f"Bridge's {step} takes no packed rows. Give the provider packing='none'.")


def _require_size(name: str, ours: int, their_name: str, theirs: int | None) -> None:
    if theirs not in (None, ours):
        raise ValueError(
            f"The provider has {name}={ours}, but Bridge takes {theirs} samples at a time ({their_name}), so a step "
            "would not hold the samples that Bridge counts. Make them equal."
        )


def _registered_micro_batch_size() -> int | None:
    try:
        return get_micro_batch_size()
    except AttributeError:  # Megatron has not been initialized
        return None


def _bridge_frames() -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("megatron.bridge."):
            yield frame
        frame = frame.f_back
