"""Each check returns its result in words, or raises."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.gpu import fits
from benchmarks.gpu.counts import cost_in_a_plain_loop
from benchmarks.gpu.models import SimCLR, TextEncoder, views
from uniformity_monitor import RepresentationMonitor, analyze
from uniformity_monitor._measure.device import measure
from uniformity_monitor._measure.statistics import Statistics


def cuda_tests(device: torch.device) -> str:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "tests/measure/test_devices.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return done.stdout.strip().splitlines()[-1]


def counted(device: torch.device) -> str:
    cost = cost_in_a_plain_loop(device)
    if not cost.is_within_limits():
        raise RuntimeError(f"A check asks too much: {cost}")
    return str(cost)


def out_of_memory(device: torch.device) -> str:
    """A forward pass that asks for more than there is, unless its batch is halved."""
    too_much = 2 * torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else 2**60

    def greedy(model: SimCLR, x: Tensor) -> Tensor:
        torch.empty(too_much if len(x) > 16 else 1, dtype=torch.uint8, device=device)
        return model(x)

    model, batches = SimCLR().to(device), views(128, 32, 64)
    whole, halved = (
        dict(
            RepresentationMonitor(model, held_out=batches, forward=forward, strict=True)
            .check()["projector"]
            .metrics
        )
        for forward in (None, greedy)
    )
    torch.testing.assert_close(halved["vne"], whole["vne"], rtol=1e-2, atol=1e-3)
    return "halved twice, with the same report"


def collapsed_input(device: torch.device) -> str:
    """Through `measure`, since a report would hide a failure by retrying on the CPU."""
    torch.manual_seed(0)
    inputs = [
        torch.randn(2048, 4) @ torch.randn(4, 512),
        torch.randn(256, 4) @ torch.randn(4, 2048),
        torch.randn(2048, 512) * (torch.arange(512) < 51),
        torch.randn(1, 128) + 1e-4 * torch.randn(2048, 128),
        torch.ones(2048, 128),
        torch.zeros(2048, 128),
    ]
    gaps = []
    for z in inputs:
        statistics = Statistics()
        statistics.add(z.to(device))
        if not measure(statistics).values["spectrum"].isfinite().all():
            raise ArithmeticError(f"The spectrum of a {list(z.shape)} matrix is not finite.")
        here, on_cpu = analyze(z.to(device)).metrics, analyze(z).metrics
        gaps += [abs(here[name] - on_cpu[name]) / max(abs(on_cpu[name]), 1) for name in on_cpu]
    if max(gaps) > 1e-5:
        raise ArithmeticError(f"A metric differs from the CPU's by {max(gaps):.2g}.")
    return f"{len(inputs)} matrices, within {max(gaps):.1g} of the CPU"


def report_speed(device: torch.device) -> str:
    times = []
    for n, d in ((10_000, 128), (10_000, 512), (4096, 2048)):
        z = torch.randn(n, d, device=device)
        times.append(f"{n:,}×{d} in {_seconds(partial(analyze, z), device) * 1e3:.0f} ms")
    return "; ".join(times)


def resnet_check(device: torch.device) -> str:
    """A CPU only rehearses, on small images and few of them."""
    side, samples, size = (224, 2048, 64) if device.type == "cuda" else (32, 64, 16)
    return _beside_its_passes(SimCLR((3, 4, 6, 3), 64), views(samples, side, size), device)


def bert_check(device: torch.device) -> str:
    depth, samples = (12, 2048) if device.type == "cuda" else (1, 64)
    batches = [[ids, ids.flip(1)] for ids in torch.randint(30_522, (samples, 128)).split(32)]
    return _beside_its_passes(TextEncoder(depth, 768), batches, device, views=list)


CHECKS: dict[str, Callable[[torch.device], str]] = {
    "The `cuda` tests": cuda_tests,
    "A later check's counts": counted,
    "A Hugging Face Trainer on long texts": fits.long_texts,
    "Two towers of ids": fits.two_towers,
    "16-mixed, with a first step that overflows": fits.overflowing_first_step,
    "bf16-mixed": partial(fits.in_precision, "bf16-mixed"),
    "An LSTM with dropout": fits.lstm_with_dropout,
    "Two processes on one device, over gloo": fits.ranks_on_gloo,
    "NCCL": fits.ranks_on_nccl,
    "Out of memory": out_of_memory,
    "Collapsed input": collapsed_input,
    "A report": report_speed,
    "ResNet-50": resnet_check,
    "BERT base": bert_check,
}


def _beside_its_passes(
    model: nn.Module, batches: list[list[Tensor]], device: torch.device, **settings: Any
) -> str:
    model.to(device)

    @torch.no_grad()
    def forward_passes() -> None:
        for view in (view for batch in batches for view in batch):
            model(view.to(device))

    with torch.autocast(device.type, enabled=device.type == "cuda"):
        monitor = RepresentationMonitor(model, held_out=batches, strict=True, **settings)
        torch.pdist(model(batches[0][0].to(device)).float()).mean().backward()
        model.eval()
        check, passes = (_seconds(work, device) for work in (monitor.check, forward_passes))
    samples = sum(len(batch[0]) for batch in batches)
    return f"a check of {samples:,} takes {check:.2f} s, {check / passes:.2f}× its forward passes"


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The best of three."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
