"""Runs a user's model on test inputs, without changing the model or the random state."""

import contextlib
import inspect
import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

_NEAR_ZERO = 1e-3
_SMALL_BUFFER = 2**20


class ForwardFailed(Exception):
    """The model raised an error on a test input."""


@dataclass(frozen=True)
class AcceptedArguments:
    """The names of the keyword arguments that a function takes, or `None` if it takes any."""

    names: frozenset[str] | None

    @classmethod
    def of(cls, function: Any) -> "AcceptedArguments":
        parameters = inspect.signature(function).parameters.values()
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        return cls(None if takes_any else frozenset(parameter.name for parameter in parameters))

    def keep(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in inputs.items() if self.names is None or name in self.names}


@dataclass(frozen=True)
class ModelRunner:
    """Calls a model of transformers through its wrappers, such as PEFT's and FSDP's.

    Attributes:
        module: The module to call. It has the adapters and the sharding, but not `DistributedDataParallel`, whose
            forward pass would wait for the other ranks.
        base: The model of transformers inside it.
    """

    module: nn.Module
    base: Any

    @classmethod
    def of(cls, model: nn.Module) -> "ModelRunner":
        from transformers import PreTrainedModel

        modules = list(model.modules()) if isinstance(model, nn.Module) else []
        base = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
        if base is None:
            raise TypeError(f"Expected a model of transformers, or a wrapper of one, but got a {type(model).__name__}.")
        replicated = (nn.parallel.DistributedDataParallel, nn.DataParallel)
        return cls(next((module.module for module in modules if isinstance(module, replicated)), model), base)

    @property
    def embedding(self) -> Any:
        return self.base.get_input_embeddings()

    @property
    def device(self) -> torch.device:
        device = self.embedding.weight.device
        return torch.device("cpu") if device.type == "meta" else device  # offloaded weights move their own inputs

    @property
    def is_sharded(self) -> bool:
        """Whether a forward pass needs the other ranks, as under FSDP, ZeRO-3 and tensor parallelism."""
        fsdp, tensors = (sys.modules.get(f"torch.distributed.{name}") for name in ("fsdp", "tensor"))
        if fsdp and any(isinstance(m, fsdp.FSDPModule | fsdp.FullyShardedDataParallel) for m in self.module.modules()):
            return True
        return any(hasattr(p, "ds_id") or (tensors and isinstance(p, tensors.DTensor)) for p in self.base.parameters())

    def __call__(self, inputs: Mapping[str, Any], *, training: bool = False) -> Any:
        """Runs the model, with the same dropout each time. Raises `ForwardFailed` if the model raises."""
        arguments = AcceptedArguments.of(self.base.forward).keep(inputs)
        with _without_side_effects(self.module, self.device, training), warnings.catch_warnings(action="ignore"):
            try:
                if self.is_sharded:
                    return self.module(**arguments)
                # transformers ties weights by sharing one Parameter, and every holder of it gets the substitute.
                return torch.func.functional_call(self.module, self._substitute_tensors(), kwargs=arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a model is other people's code, and may raise anything
                if reset := getattr(self.module, "reset_iter_state", None):  # FSDP must be told that the pass has ended
                    reset()
                raise ForwardFailed(f"{type(error).__name__}: {str(error).strip():.200}") from error

    def all_ranks_agree(self, verdict: bool) -> bool:
        """Whether every rank of a sharded model has this verdict. They must all go on to the same next test."""
        if not (self.is_sharded and torch.distributed.is_initialized()):
            return verdict
        votes = torch.tensor(int(verdict), device=self.device)
        torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MIN)
        return bool(votes)

    def _substitute_tensors(self) -> dict[str, torch.Tensor]:
        """Returns copies of the buffers that a pass may update, and noise for the parameters that start near zero.

        A gate that starts at zero would hide a leak between examples until training opens it.
        """
        buffers = {name: b.clone() for name, b in self.module.named_buffers() if b.numel() < _SMALL_BUFFER}
        return buffers | {
            name: torch.randn_like(parameter) * max(parameter.shape[-1:], default=1) ** -0.5 / 2
            for name, parameter in self.module.named_parameters()
            if _is_near_zero(parameter)
        }


def _is_near_zero(parameter: nn.Parameter) -> bool:
    plain = type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.element_size() > 1
    return (
        plain
        and not parameter.is_meta
        and parameter.numel() > 0
        and all(abs(end) < _NEAR_ZERO for end in parameter.aminmax())
    )


@contextlib.contextmanager
def _without_side_effects(module: nn.Module, device: torch.device, training: bool) -> Iterator[None]:
    """Sets the mode and a fixed seed, turns off gradients and compiling, and restores all of it afterwards."""
    modes = {inner: inner.training for inner in module.modules()}
    states = random.getstate(), np.random.get_state()
    devices = {p.device for p in module.parameters() if p.device.type == device.type != "cpu"}
    backend = torch.get_device_module(device)
    with (
        torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
    ):
        torch.default_generator.manual_seed(0)
        for each in devices:
            backend.synchronize(each)  # an optimizer step may still be running on another stream
            backend.set_rng_state(torch.Generator(each).manual_seed(0).get_state(), each)
        try:
            for inner in modes:
                inner.training = training  # a module's own `train` may do more, such as merge its adapters
            yield
        finally:
            for inner, mode in modes.items():
                inner.training = mode
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.clear_autocast_cache()  # or the caller's next pass could reuse weights that have no gradients
