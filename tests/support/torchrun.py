"""Ranks of torch on this machine's loopback."""

import os
import socket
import subprocess
import sys

from tests.adapters.samples import ROOT

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


def on_loopback(*arguments):
    """What Python prints when it is run with these arguments."""
    options = {"capture_output": True, "text": True, "env": os.environ | LOOPBACK, "cwd": ROOT, "timeout": 600}
    done = subprocess.run([sys.executable, *arguments], **options)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def on_two_ranks(*arguments):
    """What the ranks of torchrun print."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
    addresses = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", port]
    return on_loopback("-m", "torch.distributed.run", "--nproc-per-node", "2", *addresses, *arguments)
