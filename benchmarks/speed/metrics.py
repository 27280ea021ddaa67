"""The metrics and losses by themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from benchmarks.speed import baselines
from benchmarks.speed.tools import (
    gaussian,
    in_turns,
    now,
    peak_megabytes,
    ratio,
    seconds,
    table,
    used_megabytes,
)
from uniformity_monitor import RepresentationMetric, analyze, functional, losses

Rows = Iterator[list[str]]

SHAPES = [(10_000, 128), (10_000, 512), (4096, 2048), (1024, 4096)]


def report(device: torch.device) -> None:
    calls = [baselines.uniformity, baselines.wasserstein, baselines.rankme]
    calls += [baselines.vne_by_eigh, baselines.vne_by_svd]

    def rows() -> Rows:
        analyze(gaussian(64, 16, device))
        for n, d in SHAPES:
            z = gaussian(n, d, device)
            with peak_megabytes(device) as our_peak:
                metrics = analyze(z).metrics
            with peak_megabytes(device) as their_peak:
                for call in calls:
                    call(z)
            works = [partial(call, z) for call in (analyze, *calls)]
            ours, *others, by_eigh, by_svd = in_turns(works, budget=30, least=1)
            theirs = sum(others) + min(by_eigh, by_svd)
            yield [
                f"{n:,}×{d:,}",
                f"{ours:.2f} s",
                f"{theirs:.2f} s",
                f"**{theirs / ours:.1f}×**",
                f"{_error(metrics, z):.0e}",
                f"{our_peak[0]:.0f} MB, {their_peak[0]:.0f} MB",
            ]

    header = "N×d | `analyze` | Baseline | Ratio | Largest error | Peak memory of each"
    table("The default report", header, rows())


def collapsed(device: torch.device) -> None:
    def inputs(n: int, d: int) -> dict[str, Tensor]:
        z, side = gaussian(n, d, device), min(n, d)
        falling = z[:, :side] * torch.logspace(0, -12, side, device=device)
        return {
            "Rank 4": z[:, :4] @ gaussian(4, d, device, seed=1),
            "90% dead columns": z * (torch.arange(d, device=device) < d // 10),
            "One point": gaussian(1, d, device).repeat(n, 1),
            "One point plus 1e-4 noise": gaussian(1, d, device, seed=1) + 1e-4 * z,
            "Singular values from 1 to 1e-12": falling @ gaussian(side, d, device, seed=1),
        }

    def cells(z: Tensor) -> list[str]:
        slowdown = ratio(partial(analyze, z), partial(analyze, gaussian(*z.shape, device)))
        return [f"**{slowdown:.2f}×**", f"{_error(analyze(z).metrics, z):.0e}"]

    tall, wide = inputs(4096, 512), inputs(512, 8192)
    rows = ([name, *cells(tall[name]), *cells(wide[name])] for name in tall)
    header = "Rows | 4,096×512 | Largest error | 512×8,192 | Largest error"
    table("Collapsed rows, relative to Gaussian ones", header, rows)


def uniformity(device: torch.device) -> None:
    def rows() -> Rows:
        square = gaussian(4096, 4096, device)
        for n, d in [(10_000, 512), (16_384, 1024), (4096, 2048), (1024, 4096)]:
            work = partial(functional.uniformity, gaussian(n, d, device))
            spent, product = in_turns([work, partial(torch.mm, square, square)], budget=10)
            ours, machine = n * n * d / spent, 2 * 4096**3 / product
            rates = f"{ours / 1e9:.0f}", f"{machine / 1e9:.0f}"
            yield [f"{n:,}×{d:,}", *rates, f"**{ours / machine:.0%}**"]

    header = "N×d | N²d per ns | Float32 product, operations per ns | Share"
    table("Exact uniformity", header, rows())


def peers(device: torch.device) -> None:
    from reptrix import alpha, lidar, rankme

    z = gaussian(10_000, 512, device)
    views = z.view(4, 2500, 512)
    by_sample = views.transpose(0, 1).contiguous().cpu()
    pairs = {
        "RankMe": (lambda: functional.rankme(z), lambda: rankme.get_rankme(z.cpu())),
        "α-ReQ": (lambda: functional.alpha_req(z), lambda: alpha.get_alpha(z.cpu())),
        "LiDAR, 4 views": (
            lambda: functional.lidar(views),
            lambda: lidar.get_lidar(by_sample, 2500, 4),
        ),
    }
    times = {name: (seconds(ours), seconds(theirs)) for name, (ours, theirs) in pairs.items()}
    rows = ([name, f"{a:.2f} s", f"{b:.2f} s", f"{b / a:.1f}×"] for name, (a, b) in times.items())
    table("Beside reptrix", "10,000×512 | `functional` | reptrix | Ratio", rows)


def stream(device: torch.device) -> None:
    def rows() -> Rows:
        idle = used_megabytes(device)
        for n in (250_000, 500_000, 1_000_000):
            metric, spent = RepresentationMetric().to(device), 0.0
            rho = torch.zeros(512, 512, dtype=torch.float64, device=device)
            held = used_megabytes(device) - idle
            with peak_megabytes(device) as peak:
                for seed in range(n // 1000):
                    batch = gaussian(1000, 512, device, seed) * torch.logspace(0, -2, 512).to(
                        device
                    )
                    u = torch.nn.functional.normalize(batch.double())
                    rho += u.T @ u / n
                    start = now()
                    metric.update(batch)
                    spent += now() - start
                start = now()
                values = metric.compute()
                spent += now() - start
            error = abs(values["vne"] - torch.special.entr(torch.linalg.eigvalsh(rho)).sum())
            yield [
                f"{n:,}",
                f"{spent:.1f} s",
                f"{spent / n * 1e6:.1f} µs",
                f"**{held + peak[0]:.0f} MB**",
                f"{error:.0e}",
                f"{values['uniformity_stderr']:.0e}",
            ]

    header = "Rows of 512 | Time | A row | Peak memory | Error of `vne` | `uniformity_stderr`"
    table("Streaming", header, rows())


def loss_steps(device: torch.device) -> None:
    from torchvision.models import resnet18

    def step(loss: Callable[[Tensor], Tensor], z: Tensor) -> float:
        return seconds(lambda: loss(z).backward())

    network, images = resnet18(num_classes=2048).to(device), gaussian(256, 3 * 112**2, device)
    resnet = seconds(lambda: network(images.view(256, 3, 112, 112)).mean().backward(), budget=15)
    z = gaussian(256, 2048, device).requires_grad_()
    forms = {
        "VNE, against the SVD form": (losses.VNELoss(), baselines.vne_by_svd),
        "VNE, against the `eigh` form": (losses.VNELoss(), baselines.vne_by_eigh),
        "W₂": (losses.WassersteinLoss(), baselines.wasserstein_loss),
    }
    times = {name: (step(ours, z), step(theirs, z)) for name, (ours, theirs) in forms.items()}
    rows = (
        [
            name,
            f"{a * 1e3:.0f} ms",
            f"{b * 1e3:.0f} ms",
            f"**{b / a:.1f}×**",
            f"{a / resnet:.2%}",
        ]
        for name, (a, b) in times.items()
    )
    header = "256×2,048 | Ours | Paper's form | Ratio | Share of a ResNet-18 step at 112²"
    table("Losses, forward and backward", header, rows)


def _error(metrics: Mapping[str, float], z: Tensor) -> float:
    return max(abs(metrics[name] - value) for name, value in baselines.in_float64(z).items())
