import gc
import os
import re

import jax
import pytest
from xdist.scheduler import LoadFileScheduling

from tests.support.reading import read, refusal, turns, write  # noqa: F401
from tests.support.s3 import no_pauses, s3  # noqa: F401

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests already run on every core
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX and torch share a GPU, if there is one
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)  # compiling takes far longer than running here
if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it does not know
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")  # the others compile four times as fast
gc.set_threshold(20_000)  # with torch and transformers loaded, the collector would take a sixth of the time


class MegatronTogether(LoadFileScheduling):
    """One worker gets all the files that need Megatron, so that its process is started once."""

    def _split_scope(self, nodeid):
        file = super()._split_scope(nodeid)
        return "megatron" if re.search("megatron|public_names", file) else file


def pytest_xdist_make_scheduler(config, log):
    return MegatronTogether(config, log) if config.getoption("dist") == "loadfile" else None


@pytest.fixture(autouse=True, scope="module")
def _collect_only_this_files_objects():
    """TRL and some tests ask for full collections, each of which would go through all that was ever imported."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
