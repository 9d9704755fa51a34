"""Runs tests against the real Megatron-Core and Megatron-Bridge, with the CPU stand-ins of the example.

Those change a process for good, so tests go through `isolated`, which runs them in a process of their own.
"""

import atexit
import functools
import gc
import importlib
import multiprocessing
import traceback

import pytest


def enable():
    from examples.train_megatron import run_on_cpu

    run_on_cpu()


def isolated(test):
    """Runs a test in the one process that can run Megatron."""

    @functools.wraps(test)
    def outside(**arguments):
        _connection().send((test.__module__, test.__name__, arguments))
        if failure := _connection().recv():
            pytest.fail(failure, pytrace=False)

    return outside


@functools.cache
def _connection():
    """An executor would leave a thread behind, and with one, `prepare` no longer forks in the tests that follow."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs,))
        process.start()
    atexit.register(process.kill)
    return ours


def _serve(connection):
    from tests.support import models
    from turnpack import ChatFormat

    gc.set_threshold(100_000)
    enable()
    gc.freeze()
    ChatFormat.from_pretrained = models.loading_once(ChatFormat.from_pretrained)
    while True:
        module, name, arguments = connection.recv()
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
        except (Exception, SystemExit, pytest.fail.Exception):
            connection.send(traceback.format_exc())
        else:
            connection.send(None)
