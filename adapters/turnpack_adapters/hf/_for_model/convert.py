"""`for_model`, which tests a model once and then converts each Batch to the arguments that this model needs."""

import functools
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from turnpack import Batch
from turnpack.layout import Feature, example_lengths, has_trees, joined_keys, require_honoured, unshifted_labels
from turnpack_adapters._tensors import Device, as_batch, tensor
from turnpack_adapters.hf._for_model.hooks import JOINED, REQUEST, RefusingDivisor, add_hooks, find_head
from turnpack_adapters.hf._for_model.layouts import UNPACKED
from turnpack_adapters.hf._for_model.media import MediaChecks, placeholder_ids
from turnpack_adapters.hf._for_model.probe import LossKind, Probe
from turnpack_adapters.hf._for_model.runner import AcceptedArguments, ModelRunner
from turnpack_adapters.hf._for_model.search import VerifiedLayout, find_limits, layout_for, search

_log = logging.getLogger("turnpack")
_LOSS = "the loss of transformers"
_WEIGHTS_NEED = (
    "The model that for_model was given applies the weights, if it is called with these arguments and no others. So "
    "does score(model, batch).loss()."
)


def for_model(model: torch.nn.Module) -> Callable[..., dict[str, Any]]:
    """Returns a function from a Batch to arguments under which `model` treats each example as if it were alone.

    Use it as `model(**for_model(model)(batch)).loss`, and keep the function for the whole run. It is called as
    `(batch, device=None, *, total_weight=None, packed=True)`.

    It runs a few thousand tokens through the model, both packed and alone, and takes the cheapest layout that gives
    the same logits. For most models that is the Batch's rows, in which attention is computed for each example
    apart. The model's mode, its gradients, its config and the random state stay as they were. Call it once the model
    has its final dtype, device and attention implementation. If the model is sharded, call it on every rank.
    If a sharded model takes media, the ranks must also call the function together, as they do the model.

    The model gains two hooks, which act only on calls with these arguments. They leave the padding out, and compute
    the weighted loss from the logits of the trained tokens alone, in chunks. The output's `logits` are computed if you
    read them.

    The function also takes batches made with `share_prefixes=True`. It raises `ValueError` on those if the model has
    a layer that does not obey an attention mask.

    Args:
        model: A causal model of transformers, also inside PEFT, `DistributedDataParallel`, FSDP or `torch.compile`.

    Raises:
        ValueError: If no layout is exact, or the model's loss is not the cross-entropy of the next token.
    """
    probe = Probe(ModelRunner.of(model))
    name = type(probe.model.base).__name__
    if probe.model.is_classifier:
        raise ValueError(f"A {name} has no loss on the next token. Call rewards(model, batch) for its scores.")
    inputs = ExactInputs(probe)
    loss = probe.loss(inputs.packs[0].layout if inputs.packs else UNPACKED)
    if loss == "other":
        raise ValueError(
            f"The loss of this {name} is not the next token's cross-entropy alone, so it is not that of each example "
            "alone. Turn off in its config any term that is computed over the whole batch, such as "
            "output_router_logits, or train with score or with_packing, which compute the loss themselves."
        )
    _ = inputs.trees  # now, as the function may go to a DataLoader's workers without the model
    add_hooks(probe.model).compute_loss(inputs.head)
    _tested(probe.model)[_state(probe.model)] = inputs
    return _Converter(inputs, loss)


def exact_inputs(model: torch.nn.Module) -> "ExactInputs":
    """Tests the model, unless it has been tested in the same wrappers, type, place and size."""
    runner = ModelRunner.of(model)
    tested, state = _tested(runner), _state(runner)
    if state not in tested:
        tested[state] = ExactInputs(Probe(runner))
    return tested[state]


def base_model(model: torch.nn.Module) -> Any:
    """The model of transformers inside any wrappers."""
    return ModelRunner.of(model).base


def _tested(model: ModelRunner) -> dict[Hashable, "ExactInputs"]:
    return vars(model.base).setdefault("_turnpack_tested", _NotCopied())


def _state(model: ModelRunner) -> Hashable:
    parts = id(model.replicated), id(model.outermost), id(model.head)
    return (
        *parts,
        model.is_sharded,
        model.attention,
        model.device,
        model.embedding.weight.dtype,
        _vocabulary_size(model),
    )


class _NotCopied(dict[Any, Any]):
    """A cache on a model, which is empty in a copy or a pickle of that model."""

    def __reduce__(self) -> Any:
        return type(self), ()


class ExactInputs:
    """Makes inputs under which one model gives each example the logits that it has alone.

    Once `trees` is known, it refers to the model only if that takes media, to test it on the first batch of each kind.

    Attributes:
        limits: What the model's config says about lengths.
        packs: The layouts that are exact without shared prefixes.
        head: How its output layer can be run in chunks, if it can.
        accepted: The arguments that it takes.
    """

    def __init__(self, probe: Probe) -> None:
        model = probe.model
        self._name, self._attention = type(model.base).__name__, model.attention
        self.limits = find_limits(probe)
        self.packs = search(probe, self.limits, trees=False)
        self._find_trees = functools.partial(search, probe, self.limits, trees=True)
        if not self.packs:
            _log.warning(
                "Packed examples are not exact on this %s, so each gets a padded row of its own. Batches made with "
                "packing='none' bound the memory that this takes.",
                self._name,
            )
        self.head = find_head(probe)
        self.accepted, self._vocabulary = AcceptedArguments.of(model.base.forward), _vocabulary_size(model)
        self._media = MediaChecks(probe, self.limits) if model.config is not model.base.config else None

    @functools.cached_property
    def trees(self) -> Sequence[VerifiedLayout]:
        """The layouts that are exact with shared prefixes. The model is tested for them when they are first needed."""
        found = self._find_trees()
        del self._find_trees
        return found

    def __call__(self, batch: Batch, device: Device, packed: bool = True) -> tuple[Batch, dict[str, Any]]:
        """Returns the batch rearranged into the rows that the model gets, and the model's inputs without labels."""
        self.limits.require_fit(example_lengths(batch))
        if (highest := batch["tokens"].max()) >= self._vocabulary:
            raise ValueError(
                f"The batch has the token {highest}, but the model has only {self._vocabulary:,} embeddings. Prepare "
                "the data with this model's tokenizer, or call resize_token_embeddings before for_model."
            )
        if self._media:
            batch = self._media.checked(batch)
        elif joined_keys(batch):
            raise ValueError("The batch has media, but this model takes only text. Load the whole model.")
        verified = self._layout(batch) if packed else VerifiedLayout(UNPACKED)
        arranged = verified.layout.arrange(batch)
        inputs = verified.layout.inputs(arranged, device, self._media.probe.rope_index if self._media else None)
        if verified.can_drop_padding(arranged):
            inputs[JOINED] = verified.layout.without_padding(arranged, device)
        return arranged, self.accepted.keep(inputs)

    def _layout(self, batch: Batch) -> VerifiedLayout:
        verified: Sequence[VerifiedLayout] = self.trees if has_trees(batch) else self.packs
        if has_trees(batch) and not verified:
            raise ValueError(f"Shared prefixes cannot be exact on this {self._name}: {self._why_no_trees()}.")
        if verified and self._media and joined_keys(batch):
            verified = self._media.layouts(batch)
        return layout_for(batch, verified)

    def _why_no_trees(self) -> str:
        if self.packs and self._attention not in ("eager", "sdpa", "flex_attention"):
            return (
                f"its attention, {self._attention}, cannot be given them. Load it with attn_implementation='sdpa', or "
                "train without share_prefixes"
            )
        return (
            "not all of its layers go by the attention mask and position_ids alone. A convolution, a recurrent layer "
            "or a bias by distance reads the neighbouring slots, which belong to other examples. Train without "
            "share_prefixes"
        )


class _Converter:
    """The function that `for_model` returns. It adds the labels and the loss's divisor to the exact inputs."""

    def __init__(self, inputs: ExactInputs, loss: LossKind) -> None:
        self._inputs, self._loss = inputs, loss

    def __call__(
        self, batch: Batch, device: Device = None, *, total_weight: float | None = None, packed: bool = True
    ) -> dict[str, Any]:
        """Returns the model's keyword arguments. `labels` are not shifted, as the model shifts them.

        Args:
            batch: A Batch, or a piece of one.
            device: Where the tensors go.
            total_weight: What the model divides its summed loss by; by default the sum of this batch's weights.
            packed: If false, each example gets a row of its own.
        """
        batch = as_batch(batch)
        refusal = _refusal(batch, "weights")
        if refusal and total_weight is not None:
            raise ValueError(refusal)
        own = batch["loss_weights"].sum(dtype=np.float64)
        divisor = float(own if total_weight is None else total_weight) or 1.0  # a mean over no token would be NaN
        if self._loss == "mean":
            require_honoured(batch, _LOSS, {"trees", "media", "groups", "extras"})
            if divisor != own:
                raise ValueError(
                    f"This model ignores num_items_in_batch: it divides its loss by the {own:g} trained tokens of this "
                    f"batch, not by {divisor:g}. Leave total_weight out, pass over a batch with nothing to train, and "
                    "multiply the loss by batch['loss_weights'].sum() / total_weight. score and with_packing need "
                    "none of this."
                )
        arranged, inputs = self._inputs(batch, device, packed)
        inputs["labels"] = tensor(unshifted_labels(arranged), device, np.int64)
        if refusal:  # a loss of the user's own reads the logits
            return inputs | self._inputs.accepted.keep({"num_items_in_batch": RefusingDivisor(divisor, refusal)})
        inputs["num_items_in_batch"] = divisor
        if unweighted := _refusal(batch, "groups", "extras"):
            weights = np.where(arranged["loss_weights"] != 0, arranged["loss_weights"], np.float32(1))
            inputs["num_items_in_batch"] = RefusingDivisor(divisor, f"{unweighted} {_WEIGHTS_NEED}", weights)
        return self._inputs.accepted.keep(inputs | {REQUEST: len(inputs)})


def _refusal(batch: Batch, *honoured: Feature) -> str | None:
    """Says why a loss on the next token that honours only this would be wrong for the batch."""
    try:
        require_honoured(batch, _LOSS, {"trees", "media", *honoured})
    except ValueError as error:
        return str(error)
    return None


def _vocabulary_size(model: ModelRunner) -> int:
    """A placeholder may lie past the embeddings, as the model replaces it first."""
    size = getattr(model.embedding, "num_embeddings", None) or model.config.vocab_size
    return max(size, max(placeholder_ids(model), default=0) + 1)
