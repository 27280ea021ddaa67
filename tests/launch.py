"""Run a module on two CPU ranks that meet on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def _torchrun(module, environment):
    """Return a function from further options to the arguments of one `torchrun`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    own = {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    env = os.environ | environment | own
    return lambda *options: {"args": [*launch, *options, "-m", module], "env": env}


def on_two_ranks(module, folder, timeout, **environment):
    arguments = _torchrun(module, environment)("--nproc-per-node=2")
    subprocess.run(**arguments, cwd=folder, check=True, timeout=timeout)


def on_two_nodes(module, folders, timeout, **environment):
    """Each node has a `torchrun` and a working folder of its own."""
    arguments = _torchrun(module, environment)
    nodes = [
        subprocess.Popen(**arguments("--nnodes=2", f"--node-rank={rank}"), cwd=folder)
        for rank, folder in enumerate(folders)
    ]
    try:
        assert [node.wait(timeout) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
