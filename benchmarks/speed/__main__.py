"""Print the tables behind docs/results.md."""

import argparse
import multiprocessing
import platform

import torch

from benchmarks.speed.items import ITEMS, run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--only", nargs="+", choices=ITEMS, default=list(ITEMS))
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    hardware = (
        torch.cuda.get_device_name() if arguments.device.type == "cuda" else platform.machine()
    )
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for item in arguments.only:
        # A process each, so that one item's memory does not hide the next one's.
        process = multiprocessing.get_context("spawn").Process(
            target=run, args=(item, arguments.device)
        )
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"The item {item} failed.")
