"""Run a module on two CPU ranks that meet on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def on_two_ranks(module, folder, timeout, **environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment |= {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", *launch, "-m", module]
    subprocess.run(command, cwd=folder, env=os.environ | environment, check=True, timeout=timeout)
