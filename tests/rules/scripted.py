"""Histories written from formulas, for ranks and widths beyond what a small run reaches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from random import Random

import numpy as np

from uniformity_monitor._measure.isotropic import isotropic_metrics
from uniformity_monitor.report import Report

Curve = Sequence[float]


@dataclass(frozen=True)
class Script:
    """A true rank and spread at each check. `onset` is the first bad check, if there is one."""

    name: str
    rank: Curve
    spread: Curve = (1.0,)
    onset: int | None = None


def ramp(start: float, end: float, checks: int) -> list[float]:
    """A geometric path from `start` to `end`."""
    return np.geomspace(start, end, checks).tolist()


def report(rank: float, spread: float = 1.0, n_samples: int = 2048, dim: int = 512) -> Report:
    """What N rows show when they vary evenly in `rank` directions around an orthogonal mean."""
    short, long = sorted((rank, n_samples))
    centred = max(short * math.exp(-short / (2 * long)), 1)
    mixing = -sum(share * math.log(share) for share in (spread, 1 - spread) if share > 0)
    return Report(
        metrics={
            "effective_rank": math.exp(mixing) * centred**spread,
            "centred_effective_rank": centred,
            "spread": spread,
        },
        spectrum=(),
        centred_spectrum=(),
        n_samples=n_samples,
        dim=dim,
        reference=isotropic_metrics(n_samples, dim),
    )


def history(
    script: Script, n_samples: int = 2048, dim: int = 512, noise: float = 0.0, length: int = 60
) -> list[Report]:
    """The script's reports, one an epoch. A curve stays at its last value once it ends."""
    random = Random(script.name)

    def value(curve: Curve, check: int) -> float:
        return curve[min(check, len(curve) - 1)] * random.lognormvariate(0, noise)

    return stamped(
        [
            report(min(value(script.rank, i), dim), min(value(script.spread, i), 1), n_samples, dim)
            for i in range(length)
        ]
    )


def stamped(reports: Sequence[Report], steps: int = 100, checks_an_epoch: int = 1) -> list[Report]:
    """The reports with the epoch and step of a run that checks every `steps` steps."""
    return [
        replace(report, epoch=i // checks_an_epoch, step=(i + 1) * steps)
        for i, report in enumerate(reports)
    ]


def _scripts(top: float) -> list[Script]:
    """The scripts for a run whose healthy rank is `top`."""
    low = max(top / 10, 2)
    climb = ramp(max(top / 2, 4), top, 10)
    return [
        Script("steady", [top]),
        Script("climbs", ramp(1.5, top, 20)),
        Script("slow start", [top], [0.04] * 30 + ramp(0.04, 1, 10)),
        Script("early settling", ramp(top, max(top / 6, 4), 4)),
        Script("one-check dip", [*climb, 1.2, top]),
        Script("two-check dip", [*climb, low, low, top]),
        Script("one-check point", [top], [1] * 10 + [1e-9, 1]),
        Script("loses a third", climb + ramp(top, top / 1.5, 30)),
        Script("large mean", [top], [0.3]),
        Script("sudden fall", [top] * 10 + [low], onset=10),
        Script("slow fall", climb + ramp(top, low, 30), onset=11),
        Script("slow fall from a plateau", [top] * 10 + ramp(top, low, 30), onset=11),
        Script("slow fall from the start", ramp(top, low, 40), onset=1),
        Script("low rank from the start", [1.3], onset=0),
        Script("sudden point", [top], [1] * 10 + [0], onset=10),
        Script("growing mean", [top], [1] * 10 + ramp(1, 0.01, 20), onset=11),
        Script("shrinks from the start", [top], ramp(0.04, 0.0005, 20), onset=0),
        Script("nearly a point from the start", [top], [0.0005], onset=0),
    ]


def scripted_runs() -> list[tuple[str, Script, list[Report]]]:
    """Each script at five shapes from d=8 to d=8192, with no noise and with 3% noise."""
    shapes = [(6, 2048, 8), (30, 1024, 128), (300, 2048, 512), (300, 256, 2048), (1000, 2048, 8192)]
    return [
        (
            f"{script.name}, rank {top}, N={n}, d={d}, noise {noise}",
            script,
            history(script, n, d, noise),
        )
        for (top, n, d), noise in product(shapes, (0.0, 0.03))
        for script in _scripts(top)
    ]
