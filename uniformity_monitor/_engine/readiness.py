"""Whether the device is ready for a check, found out before training fills it."""

import os
from contextlib import suppress

import torch

from uniformity_monitor._engine.watch import Watch
from uniformity_monitor._measure.analysis import warm_up, working_bytes


def prepare_device(watch: Watch) -> str:
    """Warm up the solvers. Returns a sentence for the user if a check may not fit."""
    device = watch.runtime.device
    if device.type != "cpu":
        warm_up(device)
    widest = max((each.width for each in watch.embedder.reached.values()), default=0)
    samples = watch.source and watch.source.samples
    rows = samples * watch.runtime.peers.shards if samples else watch.settings.max_samples
    needed, free = working_bytes(rows, widest), free_bytes(device)
    if free is None or needed <= free:
        return ""
    return (
        f"A check of {rows} rows of width {widest} needs about {needed / 2**30:.2g} GiB, and "
        f"{free / 2**30:.2g} GiB is free on {device}. Lower max_samples=."
    )


def free_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + cached)
    # The host's file cache gives way, so only its whole memory is a sure limit.
    with suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None
