"""Runs the real Megatron-Core and Megatron-Bridge on a CPU.

Only GPU-only imports and kernels get stand-ins. `enable` changes the process for good, so tests go through
`isolated`, which runs them in a process of their own.
"""

import atexit
import builtins
import concurrent.futures
import contextlib
import functools
import importlib
import importlib.util
import multiprocessing
import os
import sys
import typing
import warnings
from pathlib import Path

FOLDER = Path(sys.prefix, "megatron")

# Which of Megatron's modules are given a stand-in for each package. Core must go on finding the last two missing.
_GPU_ONLY = {
    "triton": ("megatron.core.ssm.ops", "megatron.core.transformer.moe.ops"),
    "modelopt": ("megatron.bridge",),
    "transformer_engine": ("megatron.bridge",),
}


def isolated(test):
    """Runs a test in the one process that has Megatron enabled."""

    @functools.wraps(test)
    def outside(**arguments):
        _process().submit(_inside, test.__module__, test.__name__, arguments).result()

    return outside


@functools.cache
def _process():
    pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=enable)
    atexit.register(pool.shutdown)
    return pool


def _inside(module, name, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)


@functools.cache
def enable():
    """Makes `megatron.core` and the data and step modules of `megatron.bridge` importable and runnable."""
    if not FOLDER.is_dir():
        raise SystemExit(f"Megatron is not in {FOLDER}. `make test` installs it there.")
    sys.path.append(str(FOLDER))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if sys.version_info < (3, 12):
        _backport()
    _stand_in_for_imports()
    _bypass_model_zoo()
    with warnings.catch_warnings(action="ignore"):  # one for each GPU library that is missing
        importlib.import_module("megatron.core")
    _stand_in_for_cuda()


def _backport():
    from typing_extensions import override

    typing.override, warn = override, warnings.warn

    def warn_as_in_312(*args, **options):
        options.pop("skip_file_prefixes", None)
        warn(*args, **options)

    warnings.warn = warn_as_in_312


class _Absent(type):
    """A class that has every attribute and can be called, subclassed or used to decorate, all to no effect."""

    __version__ = "0"

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _absent()

    def __call__(cls, *args, **kwargs):
        return cls


def _absent():
    return _Absent("Absent", (), {})


def _stand_in_for_imports():
    real = builtins.__import__

    def load(name, globals=None, locals=None, fromlist=(), level=0):
        served = () if level else _GPU_ONLY.get(name.split(".")[0], ())
        if served and globals and globals.get("__name__", "").startswith(served):
            return _absent()
        return real(name, globals, locals, fromlist, level)

    builtins.__import__ = load


def _bypass_model_zoo():
    """Three `__init__` files import every model that Bridge has. Their packages are set up without them."""
    for name in "megatron.bridge", "megatron.bridge.models", "megatron.bridge.models.conversion":
        package = sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, package)

    def provider(name):
        family = name.removesuffix("ModelProvider")
        if name == family or family not in ("GPT", "T5"):
            raise AttributeError(name)
        return getattr(importlib.import_module(f"megatron.bridge.models.{family.lower()}_provider"), name)

    sys.modules["megatron.bridge.models"].__getattr__ = provider


def _stand_in_for_cuda():
    import torch
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    make = torch.tensor

    def on_host(*args, device=None, **options):
        return make(*args, device=None if device == "cuda" else device, **options)

    torch.tensor = on_host
    torch.Tensor.cuda = lambda self, *args, **options: self
    torch.cuda.current_device = lambda: torch.device("cpu")
    CudaRNGStatesTracker.fork = lambda self, *args: contextlib.nullcontext()
