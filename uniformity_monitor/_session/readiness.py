"""Find out whether a check will fit in memory, before training fills the device."""

import torch

from uniformity_monitor._core import devices
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._embed.plan import Plan
from uniformity_monitor._measure.analysis import warm_up
from uniformity_monitor._measure.limits import host_bytes, most_rows, why_too_large, working_bytes
from uniformity_monitor._sets.eval_set import EvalSet
from uniformity_monitor._torch.runtime import Runtime


def why_no_room(plan: Plan, first: EvalSet, runtime: Runtime) -> SetupError | None:
    """Return an error if a check fits neither on the device nor on the host."""
    rows, width, views = _size(plan, first, runtime.peers)
    memory = max(host_bytes() or 2**62, free_bytes(runtime.device) or 0)
    if not (why := why_too_large(rows, width, views, memory)):
        return None
    return SetupError(
        f"A check cannot be made. {why} Set max_samples={most_rows(width, views)}, or set "
        'pool= to one that gives narrower embeddings, such as "mean".',
        about=("max_samples", "pool", "layers", "held_out"),
    )


def prepare_device(plan: Plan, first: EvalSet, runtime: Runtime) -> str:
    """Warm up the solvers, and return a sentence for the user if a check may not fit."""
    device = runtime.device
    if not devices.is_host(device):
        warm_up(device)
    rows, width, views = _size(plan, first, runtime.peers)
    needed = working_bytes(rows, width, views, on_host=devices.is_host(device))
    free = free_bytes(device)
    if free is None or needed <= free:
        return ""
    return (
        f"A check of {rows} embeddings of width {width} needs about {needed / 2**30:.2g} GiB, and "
        f"{free / 2**30:.2g} GiB is free on {device}. Lower max_samples=."
    )


def free_bytes(device: torch.device) -> int | None:
    if device.type != "cuda":
        return host_bytes()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def _size(plan: Plan, first: EvalSet, peers: Peers) -> tuple[int, int, int]:
    """Return the rows, the width and the number of views of the largest layer."""
    widest = max((each.width for each in plan.routed.values()), default=1)
    rows = first.samples * peers.shards if first.samples else plan.settings.max_samples
    return rows, widest, plan.passes
