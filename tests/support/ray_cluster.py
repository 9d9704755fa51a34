"""Starts a one-node Ray on loopback and prepares on it: `python -m tests.support.ray_cluster FOLDER [isolated]`."""

import fcntl
import os
import pickle
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import ray

import turnpack
from turnpack_adapters.ray import RayWorkers

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def start(scratch):
    # With the dashboard and usage reports off, Ray still starts a server that asks the clouds' metadata
    # addresses where it runs. Tasks do not need that server, so it is left out.
    with mock.patch.object(ray._private.node.Node, "start_api_server"):
        return ray.init(
            address="local",
            _node_ip_address="127.0.0.1",
            _temp_dir=scratch,
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},
            object_store_memory=2**27,
            include_dashboard=False,
        )


def main(folder, isolated):
    if isolated:
        with socket.socket() as control:
            fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))

    def die_once(conversation):
        if conversation["id"] == 100 and not (folder / "died").exists():
            (folder / "died").touch()
            os._exit(1)
        return conversation

    chat, data = pickle.loads((folder / "chat.pickle").read_bytes()), folder / "chats.jsonl"
    with tempfile.TemporaryDirectory() as scratch, start(scratch) as cluster:
        address = cluster.address_info["gcs_address"]
        assert address.startswith("127.0.0.1:"), address
        turnpack.prepare(data, chat, out=folder / "library", steps=[die_once], workers=RayWorkers())
        try:
            turnpack.prepare([{"text": "a"}, {"odd": "b"}], chat, workers=RayWorkers())
        except turnpack.DataError as error:
            print(f"{type(error).__name__}: {error}")
        options = ["--model", folder / "model", "--out", folder / "command", "--ray", address]
        subprocess.run([sys.executable, "-m", "turnpack", "prepare", data, *options], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), "isolated" in sys.argv[2:])
