"""Each check returns its result in words, or raises."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.gpu.models import SimCLR, views
from uniformity_monitor import RepresentationMonitor, UniformityMonitor, analyze
from uniformity_monitor._measure.analysis import measure
from uniformity_monitor._measure.statistics import Statistics

_EPOCH = 50_000


def cuda_tests(device: torch.device) -> str:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "tests/measure/test_devices.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return done.stdout.strip().splitlines()[-1]


def identical_fit(precision: str, device: torch.device) -> str:
    return _compared_fits(device, precision=precision, devices=1)


def several_ranks(device: torch.device) -> str:
    ranks = torch.cuda.device_count() if device.type == "cuda" else 2
    backend = "NCCL" if device.type == "cuda" else "gloo"
    return (
        f"{_compared_fits(device, devices=ranks, strategy='ddp_spawn')}, {ranks} ranks on {backend}"
    )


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


def resnet_step(device: torch.device) -> str:
    """A CPU only rehearses, on small images and few of them."""
    side, samples, size = (224, 2048, 64) if device.type == "cuda" else (32, 64, 16)
    model, batches = SimCLR((3, 4, 6, 3), 64).to(device), views(samples, side, size)
    optimiser, batch = model.configure_optimizers(), [view.to(device) for view in batches[0]]
    mixed = partial(torch.autocast, device.type, enabled=device.type == "cuda")
    with mixed():
        monitor = RepresentationMonitor(model, held_out=batches, strict=True)

    def step() -> None:
        optimiser.zero_grad()
        with mixed():
            loss = model.training_step(batch, 0)
        loss.backward()
        optimiser.step()

    step_time = _seconds(step, device)
    with mixed():
        check_time = _seconds(monitor.check, device)
    share = check_time / (step_time * _EPOCH / size)
    return (
        f"a step of {size} at {side} px takes {step_time * 1e3:.0f} ms and a check of {samples:,} "
        f"takes {check_time:.2f} s: {share:.2%} of an epoch of {_EPOCH:,}"
    )


CHECKS: dict[str, Callable[[torch.device], str]] = {
    "The `cuda` tests": cuda_tests,
    "A fit in 16-mixed": partial(identical_fit, "16-mixed"),
    "A fit in bf16-mixed": partial(identical_fit, "bf16-mixed"),
    "Several ranks": several_ranks,
    "Out of memory": out_of_memory,
    "Collapsed input": collapsed_input,
    "A report": report_speed,
    "ResNet-50": resnet_step,
}


def _compared_fits(device: torch.device, **options: Any) -> str:
    ((x, x2),) = views(128, 32, 128)
    data, weights = DataLoader(TensorDataset(x, x2), 16), []
    monitor = UniformityMonitor(held_out=data, every_n_steps=2, strict=True, jsonl=False)
    for callbacks in ([], [monitor]):
        L.seed_everything(0, verbose=False)
        model = SimCLR()
        quiet = {
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        L.Trainer(
            accelerator=device.type,
            max_epochs=2,
            callbacks=callbacks,
            logger=False,
            deterministic=True,
            **quiet,
            **options,
        ).fit(model, data)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    if monitor.verified != {"projector": True}:
        raise RuntimeError(f"The route was not verified: {monitor.alerts}")
    return f"bit-identical and verified through {len(monitor.history['projector'])} checks"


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
