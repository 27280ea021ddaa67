"""The one training loop. It runs to its end under a monitor that has no rules."""

import math
from importlib import import_module

import torch

from benchmarks.detection.run import Run
from benchmarks.detection.store import Recording
from benchmarks.detection.task import Task
from uniformity_monitor import RepresentationMonitor

_TASKS = {
    "self-supervised": "self_supervised",
    "high rank": "self_supervised",
    "classifier": "supervised",
    "regression": "supervised",
    "metric learning": "supervised",
    "VAE": "autoencoders",
    "recommender": "recommenders",
    "fine-tune": "finetunes",
}
_STEPS_IN_AN_EPOCH = 15
_RATE_FACTORS = {"raised_rate": 30, "high_rate": 300, "divergence": 1e12}
_DECAYS = {"raised_decay": 0.05, "high_decay": 0.3}
"""As the share of each weight that a step at the peak learning rate removes."""


def record(run: Run) -> Recording:
    """Train the run, and return the monitor's reports and the scores before and after."""
    task = task_of(run)
    before = score(task)
    with RepresentationMonitor(
        task.model, held_out=task.held_out, rules=[], strict=True, **task.monitor_options
    ) as monitor:
        train(run, task, monitor)
    _assert_all_was_measured(run, monitor)
    return Recording(
        run,
        dict(monitor.baseline),
        dict(monitor.history),
        [alert for alert in monitor.alerts if alert.rule == "miswired"],
        before,
        score(task),
    )


def task_of(run: Run) -> Task:
    torch.manual_seed(run.seed)
    # Imported late, since only fine-tunes need timm and transformers.
    return import_module(f"benchmarks.detection.{_TASKS[run.kind]}").task(run)


def train(run: Run, task: Task, monitor: RepresentationMonitor) -> None:
    optimiser, peak = optimiser_of(run, task), run.rate or task.rates[run.optimiser]
    task.model.train()
    for step in range(1, run.steps + 1):
        optimiser.param_groups[0].update(_hyperparameters(run, step, peak))
        optimiser.zero_grad()
        loss = task.loss(step)
        loss.backward()
        optimiser.step()
        if step % run.check_every == 0:
            monitor.check(epoch_at(run, step), step, loss=loss, optimizer=optimiser)
        if monitor.stop_reason:
            return


def epoch_at(run: Run, step: int) -> int:
    return 0 if run.is_finetune else (step - 1) // _STEPS_IN_AN_EPOCH


def optimiser_of(run: Run, task: Task) -> torch.optim.Optimizer:
    weights = [weight for weight in task.model.parameters() if weight.requires_grad]
    if run.optimiser == "adam":
        return torch.optim.AdamW(weights, fused=True)
    return torch.optim.SGD(weights, momentum=0.9, fused=True)


def _hyperparameters(run: Run, step: int, peak: float) -> dict[str, float]:
    fault = run.fault_at(step)
    return {
        "lr": peak * _schedule(run, step) * _RATE_FACTORS.get(fault, 1),
        "weight_decay": _DECAYS[fault] / peak if fault in _DECAYS else run.weight_decay,
    }


def _schedule(run: Run, step: int) -> float:
    if step < run.warmup_steps:
        return (step / run.warmup_steps) ** run.warmup_power
    done = (step - 1 - run.warmup_steps) / (run.steps - run.warmup_steps)
    return {
        "constant": 1.0,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "restarts": 1 + math.cos(math.pi * (3 * done % 1)),
        "drop": 1.0 if done < 1 / 3 else 0.1,
    }[run.schedule]


@torch.no_grad()
def score(task: Task) -> float:
    task.model.eval()
    value = task.score()
    task.model.train()
    return value


def _assert_all_was_measured(run: Run, monitor: RepresentationMonitor) -> None:
    # None means that a layer could not be compared with training. The rules still judge it.
    assert False not in monitor.verified.values(), monitor.verified
    faults = [str(alert) for alert in monitor.alerts if alert.rule in ("blind", "unverified")]
    assert not faults, faults
    counts = {key: len(reports) for key, reports in monitor.history.items()}
    assert set(counts.values()) == {run.steps // run.check_every}, counts
    assert monitor.baseline.keys() == counts.keys(), list(monitor.baseline)
