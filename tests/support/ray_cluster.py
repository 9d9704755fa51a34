"""Starts Ray with two nodes on loopback and prepares on it: `python -m tests.support.ray_cluster FOLDER [isolated]`."""

import fcntl
import operator
import os
import pickle
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

import turnpack
from turnpack_adapters.ray import RayWorkers

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_NODE = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 2**27}
_TURNPACK_WITHOUT_TORCH = (  # `python -m turnpack`, in which transformers would take long to import torch
    "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('turnpack', run_name='__main__')"
)


def start(scratch):
    # With the dashboard and usage reports off, Ray still starts a server that asks the clouds' metadata
    # addresses where it runs. Tasks do not need that server, so it is left out.
    with mock.patch.object(Node, "start_api_server"):
        return ray.init(
            address="local", _node_ip_address="127.0.0.1", _temp_dir=scratch, include_dashboard=False, **_NODE
        )


def add_node(address):
    ports = dict.fromkeys(["node_manager_port", "min_worker_port", "max_worker_port", "dashboard_agent_listen_port"], 0)
    settings = RayParams(gcs_address=address, node_ip_address="127.0.0.1", include_log_monitor=False, **ports, **_NODE)
    node = Node(settings, head=False)
    while sum(entry["Alive"] for entry in ray.nodes()) < 2:
        time.sleep(0.1)
    assert {entry["NodeManagerAddress"] for entry in ray.nodes()} == {"127.0.0.1"}
    return node


def main(folder, isolated):
    if isolated:
        with socket.socket() as control:
            fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))

    def step(conversation):
        """Dies once. The first row waits for the other node, so that neither can do all the work."""
        (folder / f"node-{ray.get_runtime_context().get_node_id()}").touch()
        if conversation["id"] == 100 and not (folder / "died").exists():
            (folder / "died").touch()
            os._exit(1)
        while conversation["id"] == 0 and len(list(folder.glob("node-*"))) < 2:
            time.sleep(0.1)
        return conversation

    chat, data = pickle.loads((folder / "chat.pickle").read_bytes()), folder / "data"
    with tempfile.TemporaryDirectory() as scratch, start(scratch) as cluster:
        address = cluster.address_info["gcs_address"]
        assert address.startswith("127.0.0.1:"), address
        jobs = iter(range(8))
        results = RayWorkers()(abs, jobs)
        next(results)
        alone = 8 - operator.length_hint(jobs)
        second = add_node(address)
        next(results)
        print("Tasks in flight:", alone, "and then", 7 - operator.length_hint(jobs), list(results))
        turnpack.prepare(data, chat, out=folder / "library", steps=[step], version="1", workers=RayWorkers())
        try:
            turnpack.prepare([{"text": "a"}, {"odd": "b"}], chat, workers=RayWorkers())
        except turnpack.DataError as error:
            print(f"{type(error).__name__}: {error}")
        turnpack.prepare(folder / "table.csv", chat, group_by="id", out=folder / "grouped", workers=RayWorkers())
        options = ["--model", folder / "model", "--out", folder / "command", "--ray", address]
        subprocess.run([sys.executable, "-c", _TURNPACK_WITHOUT_TORCH, "prepare", data, *options], check=True)
        second.kill_all_processes(check_alive=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), "isolated" in sys.argv[2:])
