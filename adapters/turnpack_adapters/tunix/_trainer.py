"""Subclasses of Tunix's trainers whose steps are those of a `Batches`."""

import functools
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.interpreters import pxla
from jax.sharding import NamedSharding, PartitionSpec
from tunix.sft.dpo.dpo_trainer import DPOTrainer, dpo_loss_fn
from tunix.sft.peft_trainer import PeftTrainer, _default_loss_fn

from turnpack import Batch, Batches, micro_batches
from turnpack.layout import Feature, has_trees, owner_ids, require_honoured
from turnpack_adapters.jax import group_log_probs, weighted_loss
from turnpack_adapters.jax._arrays import is_whole_run, row_parts
from turnpack_adapters.tunix._model import Arrays, require_exact, target_log_probs

Trainer = TypeVar("Trainer", bound=type)

_STATE = "turnpack"  # the key of the iterator's state in a checkpoint's metadata
_DIVISOR = "divisor"  # of a micro-batch's summed loss, such that Tunix's mean of the means is the mean


def with_packing(trainer: Trainer) -> Trainer:
    """A subclass of `PeftTrainer` or `DPOTrainer` with the same arguments, whose `train` takes `Batches`.

    A step of the batches is one step of the optimizer, and its loss is that of its examples unpacked.
    """
    if not (isinstance(trainer, type) and issubclass(trainer, PeftTrainer)):
        raise TypeError(f"with_packing takes the class PeftTrainer, DPOTrainer or a subclass, but got {trainer!r}.")
    if issubclass(trainer, _Packed):
        return trainer
    mixin = _Pairs if issubclass(trainer, DPOTrainer) else _Packed
    return type(f"Packed{trainer.__name__}", (mixin, trainer), {})  # type: ignore[return-value]


@dataclass(frozen=True)
class _Evaluation:
    """Evaluation data as Tunix wants it: it iterates anew each time.

    Tunix takes the plain mean over the micro-batches, so the divisor depends on all of them. They are kept on the host.
    """

    trainer: "_Packed"
    batches: Batches

    @functools.cached_property
    def _pieces(self) -> list[Batch]:
        return [piece for batch in self.batches for piece in self.trainer._pieces(batch) if self.trainer._count(piece)]

    def __iter__(self) -> Iterator[Arrays]:
        return self.trainer._of_one_mean(self._pieces)


class _Packed(PeftTrainer):
    _name: ClassVar = "PeftTrainer"
    _replaced_loss: ClassVar = staticmethod(_default_loss_fn)
    _honours: ClassVar[frozenset[Feature]] = frozenset({"weights", "trees"})
    loss_fn: Any
    eval_loss_fn: Any
    gen_model_input_fn: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._states = {self.train_steps: (self._restored_custom_metadata or {}).get(_STATE)}
        self._tested: set[Any] = set()
        self._theirs = self._replaced_loss, self._replaced_loss, self.gen_model_input_fn

    def train(self, train_ds: Batches, eval_ds: Batches | None = None, *args: Any, **kwargs: Any) -> None:
        """Trains from the step that the trainer has reached. Every host gives the whole run, without `rank`.

        Under `is_managed_externally`, each call trains on all of its batches, as in Tunix.
        """
        for batches in (train_ds,) if eval_ds is None else (train_ds, eval_ds):
            if not isinstance(batches, Batches) or not is_whole_run(batches):
                raise TypeError("train takes what turnpack.batches gives without rank and world_size, on every host.")
        if eval_ds is not None and len(eval_ds) == sys.maxsize:
            raise ValueError("eval_ds is endless, so it cannot be evaluated. Make it with epochs=1.")
        self._use_own_loss()
        done = 0 if self.is_managed_externally else self.train_steps
        if done and self._states.get(done) is None:
            raise ValueError(
                f"The checkpoint of step {done} does not say which batches it was trained on. To begin a "
                "run from its weights, load them into the model, and name another checkpoint_root_directory."
            )
        # Tunix takes as many micro-batches as it has trained on, and throws them away. Those of an unfinished step
        # are the first that are served.
        skipped = itertools.repeat(None, done * self._accumulation)
        served = self._served(train_ds.iterate(self._states[done] if done else None))
        evaluation = None if eval_ds is None else _Evaluation(self, eval_ds)
        super().train(itertools.chain(skipped, served), evaluation, *args, **kwargs)

    def custom_checkpoint_metadata(self) -> dict[str, Any]:
        return super().custom_checkpoint_metadata() | {_STATE: self._states.get(self.train_steps)}

    def _save_last_checkpoint(self) -> None:
        """Tunix's own leaves the metadata out."""
        if (self.checkpoint_manager.latest_step() or 0) < self.train_steps:
            options = {
                "save_only_lora_params": self._lora_enabled,
                "custom_metadata": self.custom_checkpoint_metadata(),
            }
            self.checkpoint_manager.save(self.train_steps, self.model, self.optimizer, force=True, **options)

    def _use_own_loss(self) -> None:
        own = self._loss, self._loss, _by_name
        if self.data_hooks or (self.loss_fn, self.eval_loss_fn, self.gen_model_input_fn) not in (self._theirs, own):
            raise ValueError(
                "A packed trainer makes the model's inputs and the loss itself. Leave out with_gen_model_input_fn, "
                "with_loss_fn and with_data_hooks, in a subclass too."
            )
        self.loss_fn, self.eval_loss_fn, self.gen_model_input_fn = own

    def _served(self, iterator: Any) -> Iterator[Arrays]:
        for batch in iterator:
            # Tunix takes a micro-batch before it sees that the run is over, so the state before this one is kept.
            step = self.train_steps
            self._states = {step: self._states.get(step), step + 1: iterator.get_state()}
            yield from self._of_one_mean(self._pieces(batch))

    def _of_one_mean(self, pieces: list[Batch]) -> Iterator[Arrays]:
        """The inputs of micro-batches whose losses Tunix averages."""
        total = sum(map(self._count, pieces))
        return (self._inputs(piece, total / len(pieces) if total else 1.0) for piece in pieces)

    def _pieces(self, batch: Batch) -> list[Batch]:
        """A step's micro-batches. Where they or the mesh do not divide its rows, copies without a loss fill it up."""
        batch = {name: np.asarray(array) for name, array in batch.items()}
        require_honoured(batch, f"Tunix's {self._name}", self._honours)
        rows, parts = len(batch["tokens"]), row_parts(self._sharding)[1] if self._sharding else 1
        filled = np.arange(rows + -rows % (self._accumulation * parts))
        batch = {name: array[filled % rows] for name, array in batch.items()}
        for name in batch.keys() & {"loss_weights", "group_ids"}:
            batch[name][rows:] = 0
        return micro_batches(batch, len(filled) // self._accumulation)

    def _inputs(self, piece: Batch, divisor: float) -> Arrays:
        """Tests the model at the first batch that could go wrong, and again at any wider one."""
        kind = has_trees(piece), piece["tokens"].shape[1]
        is_tested = any(trees == kind[0] and width >= kind[1] for trees, width in self._tested)
        if owner_ids(piece).max() > 1 and not is_tested:
            for model in self._models():
                require_exact(model, piece, self._placed)
            self._tested.add(kind)
        return self._placed(piece | {_DIVISOR: np.full(piece["tokens"].shape, divisor, np.float32)})

    def _placed(self, batch: Batch) -> Arrays:
        if (sharding := self._sharding) is None:
            return jax.device_put(batch)
        return {name: jax.make_array_from_callback(a.shape, sharding, a.__getitem__) for name, a in batch.items()}

    @property
    def _sharding(self) -> NamedSharding | None:
        mesh = pxla.thread_resources.env.physical_mesh  # where Tunix looks for it
        return None if mesh.empty else NamedSharding(mesh, PartitionSpec(*self.config.data_sharding_axis))

    @property
    def _accumulation(self) -> int:
        return self.config.gradient_accumulation_steps or 1

    # What differs between the losses

    def _models(self) -> list[Any]:
        return [self.model]

    def _count(self, piece: Batch) -> float:
        """What the loss is a mean over."""
        return float(piece["loss_weights"].sum(dtype=np.float64))

    def _loss(self, model: Any, batch: Arrays) -> Any:
        return weighted_loss(target_log_probs(model, batch), batch, batch[_DIVISOR].max())


class _Pairs(_Packed):
    _name = "DPOTrainer"
    _replaced_loss = staticmethod(dpo_loss_fn)
    _honours = _Packed._honours | {"groups"}

    def _models(self) -> list[Any]:
        return [model for model in (self.model, self.ref_model) if model is not None]

    def _count(self, piece: Batch) -> float:
        if "group_ids" not in piece:
            raise ValueError("DPO needs pairs, but the batch has no 'group_ids'. Prepare it with preferences=True.")
        rows, slots = np.nonzero(piece["group_ids"])
        groups = rows * piece["group_ids"].shape[1] + piece["group_ids"][rows, slots] - 1
        preferred = piece["preferred"][rows, slots] == 1
        if not np.array_equal(pairs := np.unique(groups[preferred]), np.unique(groups[~preferred])):
            raise ValueError(
                "DPO needs a chosen and a rejected answer in each group, but some answers only have a label."
            )
        return len(pairs)

    def _prepare_inputs(self, batch: Arrays) -> Arrays:
        return batch if self.ref_model is None else {**batch, "reference": _reference_log_probs(self.ref_model, batch)}

    def _loss(self, model: Any, batch: Arrays) -> Any:
        """Tunix's DPO or ORPO loss with its metrics, each summed over the pairs."""
        config, log_probs = self.dpo_config, target_log_probs(model, batch)
        sums = group_log_probs(log_probs, batch)
        chosen, rejected = (jnp.where(sums.is_pair, side, -1.0) for side in (sums.chosen, sums.rejected))

        def preference_loss(margins: jax.Array) -> jax.Array:
            smoothing = config.label_smoothing
            return (1 - smoothing) * jax.nn.softplus(-margins) + smoothing * jax.nn.softplus(margins)

        if self.algorithm == "orpo":
            log_odds = chosen - jnp.log1p(-jnp.exp(chosen)) - rejected + jnp.log1p(-jnp.exp(rejected))
            losses = config.lambda_orpo * preference_loss(log_odds) - chosen / jnp.maximum(sums.chosen_tokens, 1)
            rewards, others = (
                (config.lambda_orpo * chosen, config.lambda_orpo * rejected),
                {"odds_ratio": jnp.exp(log_odds)},
            )
        else:
            ratios = group_log_probs(log_probs - batch.get("reference", 0), batch)
            rewards, others = (config.beta * ratios.chosen, config.beta * ratios.rejected), {}
            losses = preference_loss(rewards[0] - rewards[1])
        metrics = others | {
            "rewards/chosen": rewards[0],
            "rewards/rejected": rewards[1],
            "rewards/margin": rewards[0] - rewards[1],
            "rewards/accuracy": rewards[0] > rewards[1],
            "log_probs/chosen": chosen,
            "log_probs/rejected": rejected,
        }
        divisor = batch[_DIVISOR].max()
        return jax.tree.map(lambda values: jnp.where(sums.is_pair, values, 0).sum() / divisor, (losses, metrics))


def _by_name(batch: Arrays) -> dict[str, Arrays]:
    return {"batch": batch}


_reference_log_probs = nnx.jit(target_log_probs)
