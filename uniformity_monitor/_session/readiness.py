"""Whether the device is ready for a check, found out before training fills it."""

import torch

from uniformity_monitor._core import devices
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._measure.analysis import warm_up
from uniformity_monitor._measure.limits import host_bytes, most_rows, why_too_large, working_bytes
from uniformity_monitor._session.collector import Collector


def require_room(collector: Collector) -> None:
    """Raise if a check fits neither on the device nor on the host. All ranks agree."""
    rows, width, views = _size(collector)
    memory = max(host_bytes() or 2**62, free_bytes(collector.runtime.device) or 0)
    if why := collector.runtime.peers.from_rank_zero(
        lambda: why_too_large(rows, width, views, memory)
    ):
        raise SetupError(
            f"A check cannot be made. {why} Set max_samples={most_rows(width, views)}, or set "
            'pool= to one that gives narrower rows, such as "mean".',
            about=("max_samples", "pool", "layers", "held_out"),
        )


def prepare_device(collector: Collector) -> str:
    """Warm up the solvers. Returns a sentence for the user if a check may not fit."""
    device = collector.runtime.device
    if not devices.is_host(device):
        warm_up(device)
    rows, width, views = _size(collector)
    needed = working_bytes(rows, width, views, on_host=devices.is_host(device))
    free = free_bytes(device)
    if free is None or needed <= free:
        return ""
    return (
        f"A check of {rows} rows of width {width} needs about {needed / 2**30:.2g} GiB, and "
        f"{free / 2**30:.2g} GiB is free on {device}. Lower max_samples=."
    )


def free_bytes(device: torch.device) -> int | None:
    if device.type != "cuda":
        return host_bytes()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def _size(collector: Collector) -> tuple[int, int, int]:
    """The rows, the width and the views of the largest layer."""
    widest = max((each.width for each in collector.embedder.reached.values()), default=1)
    samples = collector.source and collector.source.samples
    rows = samples * collector.runtime.peers.shards if samples else collector.settings.max_samples
    return rows, widest, collector.passes
