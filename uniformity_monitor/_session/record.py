"""What a monitor remembers of a run, and its form in a checkpoint."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from uniformity_monitor._core.diagnosis import Diagnosis
from uniformity_monitor._core.resume import Resume
from uniformity_monitor._core.versions import require_version
from uniformity_monitor._diagnose.start import Start
from uniformity_monitor._diagnose.training import Training
from uniformity_monitor._locate.step_routes import StepRoutes
from uniformity_monitor._session.kept import Kept
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules import Rule
from uniformity_monitor.rules._history import History, Track
from uniformity_monitor.rules._status import BLIND, UNVERIFIED
from uniformity_monitor.rules._verdict import Grounds, grounds

FORMAT_VERSION = 4

_WHOLE_EIGENVALUES = 16_384
"""A layer's latest reports keep their whole spectra, up to this many eigenvalues."""
_THIN_ABOVE = 128
_THIN_TO = 64
_RECENT_CHECKS = 500
"""Before these, all spectra are thinned further, so that a long run's checkpoints stay small."""
_OLD_THIN_TO = 24
_CHECKS_WITH_GROUPS = 100
"""Older ones lose their table of groups, which the log keeps."""


@dataclass
class Record:
    history: dict[str, list[Report]] = field(default_factory=dict)
    alerts: list[Alert] = field(default_factory=list)
    baseline: dict[str, Report] = field(default_factory=dict)
    stop_reason: str | None = None
    reprieved: bool = False
    """A stopped run was started again, and trains until its next check whatever the alerts."""
    healthy_checkpoint: tuple[int | None, int | None, str] | None = None
    """The last healthy checkpoint's epoch and step, and the token of the start that wrote it."""
    kept: Kept | None = None
    """That checkpoint on disk. A path is never taken from a file, so no checkpoint holds this."""
    rate_limit: tuple[float, float] | None = None
    """The `resume_lr` that is in force, and the schedule's own peak that is scaled to it."""
    best_kept: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each layer, the highest qualities that a healthy checkpoint has had."""
    diagnosis: Diagnosis | None = None
    training: Training = field(default_factory=Training)
    start: Start = field(default_factory=Start)
    resumes: list[Resume] = field(default_factory=list)
    set_aside: str | None = None
    """The stop that `restart` has cleared, until the resume is told."""
    verified: dict[str, bool | None] = field(default_factory=dict)
    step_routes: StepRoutes = field(default_factory=StepRoutes)
    """What this process saw of a training step. Routes are code, so no checkpoint holds them."""
    layers: Sequence[str] | None = None
    """Those that are logged now. A resumed run may hold others."""
    _tracks: dict[str, Track] = field(default_factory=dict, repr=False, compare=False)

    def add(self, layer: str, report: Report) -> None:
        reports = self.history.setdefault(layer, [])
        reports.append(report)
        for index, thin in _to_thin(reports):
            reports[index] = thin
            self._track(layer).refresh(index)

    def latest(self) -> dict[str, Report]:
        return {layer: reports[-1] for layer, reports in self.history.items()}

    def history_of(self, layer: str) -> History:
        """The layer's reports as the rules get them."""
        return self._track(layer).history()

    def restart(self) -> None:
        """Training goes on after a stop."""
        if self.stop_reason is not None:
            self.set_aside, self.stop_reason, self.reprieved = self.stop_reason, None, True

    def current_alerts(self, rules: Iterable[Rule]) -> list[Alert]:
        """The alerts, less those of layers and rules that a resumed run no longer has."""
        names = {UNVERIFIED, BLIND, *(rule.name for rule in rules)}
        logged = (a for a in self.alerts if self.layers is None or a.layer in self.layers)
        return [alert for alert in logged if alert.rule in names]

    def grounds(self, rules: Iterable[Rule]) -> Grounds:
        layers = self.history if self.layers is None else self.layers
        return grounds(self.current_alerts(rules), {k: self.history_of(k) for k in layers})

    def _track(self, layer: str) -> Track:
        track, reports = self._tracks.get(layer), self.history.get(layer, [])
        baseline = self.baseline.get(layer)
        if track is None or track.reports is not reports or track.baseline != baseline:
            track = self._tracks[layer] = Track(reports, baseline)
        return track

    def state(self) -> dict[str, Any]:
        """Primitives only: anything else makes the whole checkpoint fail `weights_only`."""
        return {
            "format_version": FORMAT_VERSION,
            "history": {
                layer: [report.to_dict() for report in reports]
                for layer, reports in self.history.items()
            },
            "baseline": {layer: report.to_dict() for layer, report in self.baseline.items()},
            "alerts": [alert.to_dict() for alert in self.alerts],
            "stop_reason": self.stop_reason,
            "reprieved": self.reprieved,
            "healthy_checkpoint": self.healthy_checkpoint,
            "rate_limit": self.rate_limit,
            "best_kept": {layer: dict(best) for layer, best in self.best_kept.items()},
            "diagnosis": self.diagnosis and self.diagnosis.to_dict(),
            "training": asdict(self.training),
            "start": self.start.to_dict(),
            "resumes": list(map(asdict, self.resumes)),
        }

    def load(self, state: Mapping[str, Any]) -> None:
        """The inverse of `state`. It holds no settings, so the ones given now always win."""
        require_version(state, FORMAT_VERSION, "state")
        self.history = {
            layer: [Report.from_dict(report) for report in reports]
            for layer, reports in state["history"].items()
        }
        # Version 1 had no baseline.
        self.baseline = {k: Report.from_dict(r) for k, r in state.get("baseline", {}).items()}
        self.alerts = [Alert(**alert) for alert in state["alerts"]]
        self.stop_reason = state["stop_reason"]
        self.reprieved = state["reprieved"]
        self.healthy_checkpoint, self.kept = state["healthy_checkpoint"], None
        # Before version 4, the optimiser's own state held the scaled learning rates.
        self.rate_limit = state.get("rate_limit")
        # The rest came with version 3.
        self.best_kept = dict(state.get("best_kept", {}))
        diagnosis, training, start = map(state.get, ("diagnosis", "training", "start"))
        self.diagnosis = Diagnosis.from_dict(diagnosis) if diagnosis else None
        self.training = Training.from_dict(training) if training else Training()
        self.start = Start.from_dict(start) if start else Start()
        self.resumes = [Resume(**each) for each in state.get("resumes", ())]


def _to_thin(reports: Sequence[Report]) -> Iterator[tuple[int, Report]]:
    """The places of older reports that are now to be cut down, and what they become."""
    room = _WHOLE_EIGENVALUES - len(reports[-1].spectrum)
    for index in range(len(reports) - 2, max(len(reports) - _RECENT_CHECKS, 0) - 1, -1):
        room -= len(reports[index].spectrum)
        if room < 0:
            yield index, thinned(reports[index])
        if room < -_WHOLE_EIGENVALUES:
            break
    if len(reports) > _CHECKS_WITH_GROUPS and reports[-_CHECKS_WITH_GROUPS - 1].groups:
        index = len(reports) - _CHECKS_WITH_GROUPS - 1
        yield index, replace(reports[index], groups=())
    for index in range(len(reports) - _RECENT_CHECKS - 1, -1, -1):
        if len(reports[index].spectrum) <= _OLD_THIN_TO:
            break
        yield index, thinned(reports[index], _OLD_THIN_TO, above=_OLD_THIN_TO)


def thinned(report: Report, points: int = _THIN_TO, *, above: int = _THIN_ABOVE) -> Report:
    """The report with long spectra cut to log-spaced ranks, which a log plot shows whole."""
    ranks = report.spectrum_ranks
    if len(ranks) <= above:
        return report
    wanted = (round(ranks[-1] ** (i / (points - 1))) for i in range(points))
    kept = sorted({bisect_left(ranks, rank) for rank in wanted})
    return replace(
        report,
        spectrum=tuple(report.spectrum[i] for i in kept),
        centred_spectrum=tuple(report.centred_spectrum[i] for i in kept),
        spectrum_ranks=tuple(report.spectrum_ranks[i] for i in kept),
    )
