"""One training loop with a fault, and the four ways of dealing with it."""

import copy
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.detection.task import Task
from benchmarks.detection.train import epoch_at, optimiser_of, score, task_of
from benchmarks.recovery.cases import Case
from uniformity_monitor import RepresentationMonitor

_RELOADS = 3


@dataclass(frozen=True)
class Ending:
    score: float
    retries: int = 0
    note: str = ""


class Loop:
    def __init__(self, case: Case) -> None:
        self.case, self.task, self._step = case, task_of(case.run), 0
        self.model = self.task.model.train()
        self.optimiser = optimiser_of(case.run, self.task)
        self._rate = case.run.rate or self.task.rates[case.run.optimiser]
        self.optimiser.param_groups[0].update(lr=self._rate, weight_decay=case.run.weight_decay)
        if case.fault == "peak":
            self.optimiser.param_groups[0]["lr"] *= case.factor
        self._scheduler = None
        if case.fault != "warm-up":
            self._scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimiser, self._multiplier)
        first = next(m for m in self.model.modules() if isinstance(m, nn.Linear | nn.Conv2d))
        first.register_forward_pre_hook(self._spoil)

    def checks(self) -> Iterator[tuple[int, Tensor]]:
        """Train, and yield the step and the loss whenever a check is due."""
        case, run = self.case, self.case.run
        for self._step in range(1, run.steps + 1):
            if self._scheduler is None:
                share = min(self._step / (0.4 * run.steps), 1)
                self.optimiser.param_groups[0]["lr"] = self._rate * case.factor * share
            self.optimiser.zero_grad()
            with torch.autocast("cpu", torch.float16, enabled=case.fault == "overflow"):
                loss = self.task.loss(self._step)
            loss.backward()
            self.optimiser.step()
            if self._scheduler:
                self._scheduler.step()
            if self._step % run.check_every == 0:
                yield self._step, loss

    def is_finite(self) -> bool:
        return all(each.isfinite().all() for each in self.model.state_dict().values())

    def score(self) -> float:
        return score(self.task) if self.is_finite() else 0

    def _multiplier(self, step: int) -> float:
        done = step / self.case.run.steps
        if self.case.fault == "spike" and done >= 0.4:
            return self.case.factor
        if self.case.fault != "peak":
            return 1
        return min((done + 0.01) / 0.3, (1 + math.cos(math.pi * max(done - 0.3, 0) / 0.7)) / 2)

    def _spoil(self, module: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor] | None:
        steps = [int(share * self.case.run.steps) + 1 for share in (0.37, 0.71)]
        if self.case.is_twin or not (module.training and torch.is_grad_enabled()):
            return None
        if self.case.fault == "nan" and self._step in steps:
            return (inputs[0].index_fill(0, torch.tensor([0]), torch.nan),)
        return (
            (inputs[0] * 1e5,) if (self.case.fault, self._step) == ("overflow", steps[0]) else None
        )


def left_alone(case: Case) -> Ending:
    loop = Loop(case)
    for _ in loop.checks():
        if not loop.is_finite():
            break
    return Ending(loop.score())


def reloaded(case: Case) -> Ending:
    """After a NaN, go back to the last finite weights and optimiser state, and change nothing."""
    loop, reloads = Loop(case), 0
    saved = copy.deepcopy((loop.model.state_dict(), loop.optimiser.state_dict()["state"]))
    for _ in loop.checks():
        if loop.is_finite():
            saved = copy.deepcopy((loop.model.state_dict(), loop.optimiser.state_dict()["state"]))
            continue
        loop.model.load_state_dict(saved[0])
        if reloads == _RELOADS:
            break
        loop.optimiser.load_state_dict(
            loop.optimiser.state_dict() | {"state": copy.deepcopy(saved[1])}
        )
        reloads += 1
    return Ending(loop.score(), reloads)


def watched(case: Case, **options: Any) -> Ending:
    """Train under a monitor. A run that it stops is scored with its healthy checkpoint."""
    loop = Loop(case)
    with tempfile.TemporaryDirectory() as folder:
        with monitor_of(loop.task, Path(folder), **options) as monitor:
            for step, loss in loop.checks():
                monitor.check(epoch_at(case.run, step), step, loss=loss, optimizer=loop.optimiser)
                if monitor.stop_reason:
                    break
        if monitor.stop_reason and monitor.healthy_checkpoint:
            monitor.restore(loop.model)
    notes = [f"{each.headline} {each.change}" for each in monitor.recoveries]
    ending = (monitor.stop_reason or "")[:120] or f"It ends {monitor.status}."
    return Ending(loop.score(), len(monitor.recoveries), " ".join([*notes, ending]))


def monitor_of(task: Task, folder: Path, **options: Any) -> RepresentationMonitor:
    return RepresentationMonitor(
        task.model,
        held_out=task.held_out,
        keep_healthy_checkpoint=folder / "healthy.pt",
        strict=True,
        **task.monitor_options | options,
    )
