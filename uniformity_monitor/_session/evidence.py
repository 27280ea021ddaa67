"""Add to a check's reports the facts about training that the embeddings cannot show."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from uniformity_monitor._core.metric_table import (
    BATCHNORM,
    COMPARES,
    IGNORES_MEAN,
    IGNORES_SCALE,
    LATENT_DIMS,
    LR_RISING,
    NEEDED_DIMS,
    OF_THE_LOSS,
    SUPERVISED,
    TRAIN_MODE_RANK,
    TRAIN_MODE_SPREAD,
    is_joint,
)
from uniformity_monitor._core.position import Position
from uniformity_monitor._diagnose.probe import Probe
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._isolation.isolated import running_statistics
from uniformity_monitor._record.record import Record
from uniformity_monitor._wiring.needs import Needs
from uniformity_monitor._wiring.updates import Updates
from uniformity_monitor.report import Report
from uniformity_monitor.rules import Rule
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._standing import would_warn


class EvidenceCollector:
    def __init__(self, runner: Runner, rules: Sequence[Rule]) -> None:
        self._runner, self._rules = runner, rules
        self._rises = 0
        self._epoch_of_the_last_rise: int | None = None
        self._statistics: dict[str, Tensor] = {}

    def on_train_start(self) -> None:
        self._statistics = _statistics_on_host(self._runner.model)

    def added_to(
        self,
        reports: Mapping[str, Report],
        at: Position,
        record: Record,
        probe: Probe,
        needs: Needs | None,
        updates: Updates,
    ) -> dict[str, Report]:
        """Return the reports with the evidence in their `reference`. Call on every rank."""

        def measure() -> tuple[dict[str, float], list[str], list[str]]:
            known = _of_the_loss(needs)
            if at.is_evaluation:
                return known, [], []
            norms = self._updated_norms()
            if updates.steps + updates.idle_steps:
                known[LR_RISING] = self._is_warming_up(updates, at)
            else:
                # A run that resumes just before a check has taken no step to measure these on.
                known |= _known(record.last_report(reports), (LR_RISING, BATCHNORM))
                norms = norms or _modules_of(self._statistics) * (BATCHNORM in known)
            if not norms:
                return known, [], []
            known[BATCHNORM] = 1
            judged = _with(reports, record, known).items()
            return known, norms, [k for k, r in judged if self._may_lag(r, record.history_of(k))]

        known, norms, lagging = self._runner.peers.from_rank_zero(measure)
        reports = _with(reports, record, known)
        shapes = probe.train_mode_shapes(lagging, norms) if lagging else {}
        for key, (spread, rank) in shapes.items():
            evidence = {**reports[key].reference, TRAIN_MODE_SPREAD: spread, TRAIN_MODE_RANK: rank}
            reports[key] = replace(reports[key], reference=evidence)
        return reports

    def _may_lag(self, report: Report, history: History) -> bool:
        """Return whether a pass in train mode could change the verdict."""
        is_low = not is_joint(report) and report.metrics["spread"] < 1 / 2
        return is_low and would_warn(history, report, self._rules)

    def _updated_norms(self) -> list[str]:
        """Return the layers whose running statistics have moved, as a frozen layer's do not."""
        before, now = self._statistics, _statistics_on_host(self._runner.model)
        self._statistics = now
        return _modules_of(n for n in now if n not in before or not now[n].equal(before[n]))

    def _is_warming_up(self, updates: Updates, at: Position) -> bool:
        has_risen, self._rises = updates.rises > self._rises, updates.rises
        if has_risen or self._epoch_of_the_last_rise is None:
            self._epoch_of_the_last_rise = at.epoch
        # A warm-up that steps once an epoch does not rise between the checks of that epoch.
        is_waiting = at.epoch is not None and at.epoch == self._epoch_of_the_last_rise
        return has_risen or (is_waiting and updates.is_below_its_plan)


def _with(
    reports: Mapping[str, Report], record: Record, known: Mapping[str, float]
) -> dict[str, Report]:
    # An evaluation, or a resumed run's first check, may come before any step is traced.
    earlier = record.latest()
    return {
        key: replace(
            each, reference={**each.reference, **_known(earlier.get(key), OF_THE_LOSS), **known}
        )
        for key, each in reports.items()
    }


def _of_the_loss(needs: Needs | None) -> dict[str, float]:
    if needs is None:
        return {}
    return {
        NEEDED_DIMS: needs.directions,
        SUPERVISED: needs.is_supervised,
        COMPARES: needs.compares,
        IGNORES_MEAN: needs.ignores_mean,
        IGNORES_SCALE: needs.ignores_scale,
    } | ({LATENT_DIMS: needs.latent_dims} if needs.latent_dims else {})


def _known(report: Report | None, names: Sequence[str]) -> dict[str, float]:
    known = report.reference if report else {}
    return {name: known[name] for name in names if name in known}


def _statistics_on_host(model: nn.Module) -> dict[str, Tensor]:
    """Return a copy of each running mean and variance, with one transfer for each device."""
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in running_statistics(model).items():
        if not tensor.is_meta:
            by_device.setdefault(tensor.device, {})[name] = tensor.flatten()
    copies: dict[str, Tensor] = {}
    for own in by_device.values():
        joined = torch.cat(list(own.values())).detach().cpu()
        copies |= zip(own, joined.split([len(each) for each in own.values()]), strict=True)
    return copies


def _modules_of(buffers: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[0] for name in buffers})
