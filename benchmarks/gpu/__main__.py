"""Run the checks, each in a process of its own, and print a table for the docs."""

import argparse
import os
import signal
import subprocess
import sys
import time

import torch

from benchmarks.gpu.checks import CHECKS

_SECONDS_IN_ALL, _SECONDS_EACH = 570, 150
_RESULT = "Result: "


def outcome(name: str, device: torch.device, seconds: float) -> tuple[bool, str]:
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", str(device), "--only", name]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **output) as process:
        try:
            text, _ = process.communicate(timeout=max(seconds, 0))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return False, "**ran out of time**"
    if process.returncode:
        print(text, file=sys.stderr)
        return False, "**failed**"
    return True, text.rpartition(_RESULT)[2].partition("\n")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--only", choices=CHECKS)
    arguments = parser.parse_args()
    device = arguments.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device. To rehearse, give DEVICE=cpu.")
    if arguments.only:
        print(_RESULT + CHECKS[arguments.only](device))
        return
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "A rehearsal on the CPU"
    print(f"{hardware}, torch {torch.__version__}\n\n| Check | Result |\n|---|---|")
    deadline, passed = time.monotonic() + _SECONDS_IN_ALL, []
    for name in CHECKS:
        worked, words = outcome(name, device, min(_SECONDS_EACH, deadline - time.monotonic()))
        passed.append(worked)
        print(f"| {name} | {words} |", flush=True)
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
