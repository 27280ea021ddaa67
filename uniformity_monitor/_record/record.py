"""The Record, which holds everything that a monitor remembers of a run."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from uniformity_monitor._checkpoints.saved import SavedCheckpoint
from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.diagnosis import Diagnosis
from uniformity_monitor._core.metric_table import RESTORED, ROLLED_BACK
from uniformity_monitor._core.position import Resume, is_from_training, order
from uniformity_monitor._core.recovery import Recovery
from uniformity_monitor._record.fingerprints import Fingerprints
from uniformity_monitor._record.start import Start
from uniformity_monitor._record.training import Training
from uniformity_monitor.report import Report
from uniformity_monitor.rules import Rule
from uniformity_monitor.rules._episodes import open_alerts
from uniformity_monitor.rules._history import History, Track, are_of_one_layer, is_undone
from uniformity_monitor.rules._status import BLIND, MISWIRED, UNVERIFIED
from uniformity_monitor.rules._verdict import VerdictInputs, verdict_inputs


@dataclass(frozen=True, kw_only=True)
class Record:
    """A run's state. Only a Session changes it, by replacing it or by calling `add`.

    `state.py` stores it in a checkpoint, and `log.py` in the JSONL log.
    """

    history: dict[str, list[Report]] = field(default_factory=dict)
    alerts: list[Alert] = field(default_factory=list)
    baseline: dict[str, Report] = field(default_factory=dict)
    diagnosis: Diagnosis | None = None
    stop_reason: str | None = None
    stop_deferred: bool = False
    """Whether a stopped run was started again, and so trains until its next check."""
    resumes: Sequence[Resume] = ()
    recoveries: Sequence[Recovery] = ()
    healthy_checkpoint: tuple[int | None, int | None, str] | None = None
    """The last healthy checkpoint's epoch and step, and the token of the start that wrote it."""
    best_kept: Mapping[str, dict[str, float]] = field(default_factory=dict)
    """For each layer, the highest qualities that a healthy checkpoint has had."""
    rate_limit: tuple[float, float] | None = None
    """The highest learning rate allowed, and the schedule's own peak that is scaled to it."""
    training: Training = field(default_factory=Training)
    start: Start = field(default_factory=Start)
    fingerprints: Fingerprints = field(default_factory=Fingerprints)

    # The remaining fields are not stored in checkpoints.
    saved: SavedCheckpoint | None = None
    """The healthy checkpoint on disk. A path is never taken from a file."""
    earlier_stop: str | None = None
    """The reason that `restarted` has cleared, until the resume is recorded."""
    ran_to_end: bool = False
    """Whether `stop_reason` is that of a fit that reached its own end with non-finite weights."""
    verified: Mapping[str, bool | None] = field(default_factory=dict)
    layers: Sequence[str] | None = None
    """The keys that are logged now. A resumed run's history may hold others."""
    hyperparameters: Mapping[str, str] = field(default_factory=dict)
    """The hyperparameters in a log, which distinguish the runs of a sweep."""
    tracks: dict[str, Track] = field(default_factory=dict, repr=False, compare=False)
    """A cache that lets the rules judge a check without reading all the earlier ones."""

    def add(
        self, reports: Mapping[str, Report] | None = None, alerts: Iterable[Alert] = ()
    ) -> None:
        """Append in place, since a copy would make each check slower than the one before."""
        for layer, report in (reports or {}).items():
            history = self.history.setdefault(layer, [])
            history.append(report)
            for index, thin in reports_to_thin(history):
                history[index] = thin
                self._track(layer).refresh(index)
        self.alerts.extend(alerts)

    def before_adding(self, reports: Mapping[str, Report]) -> "Record":
        """Drop the baseline and best qualities of each key whose report is of another tensor."""
        moved = {
            key
            for key, report in reports.items()
            for earlier in (self.baseline.get(key), *self.history.get(key, [])[-1:])
            if earlier and is_from_training(report) and not are_of_one_layer(earlier, report)
        }
        if not moved:
            return self
        return replace(
            self,
            baseline={key: each for key, each in self.baseline.items() if key not in moved},
            best_kept={key: each for key, each in self.best_kept.items() if key not in moved},
        )

    def restarted(self) -> "Record":
        """Return the record of a run that trains on after its stop."""
        if self.stop_reason is None:
            return self
        return replace(self, earlier_stop=self.stop_reason, stop_reason=None, stop_deferred=True)

    def resumed(self, resume: Resume) -> "Record":
        """Return the record of a run that resumes from a checkpoint."""
        # With `resume_lr`, the learning rates so far say nothing of those to come.
        training = replace(self.training, rate=None) if resume.rate else self.training
        return replace(
            self,
            resumes=(*self.resumes, resume),
            earlier_stop=None,
            training=training,
            fingerprints=Fingerprints(self.fingerprints.first),
        )

    def rolled_back(self, recovery: Recovery, layers: Iterable[str]) -> "Record":
        """Mark the checks that a rollback has undone, and repeat the report of its weights."""
        own = {
            key: _rolled_back(self.history.get(key, []), self.baseline.get(key), recovery)
            for key in layers
        }
        history = {key: reports for key, reports in (self.history | own).items() if reports}
        return replace(self, history=history, recoveries=(*self.recoveries, recovery))

    def latest(self) -> dict[str, Report]:
        return {layer: reports[-1] for layer, reports in self.history.items()}

    def last_report(self, keys: Iterable[str]) -> Report | None:
        """Return the latest report from training, for the first of these keys that has any."""
        reports = next((self.history[key] for key in keys if key in self.history), [])
        return next((report for report in reversed(reports) if is_from_training(report)), None)

    def history_of(self, layer: str) -> History:
        """Return the layer's reports in the form that rules take."""
        return self._track(layer).history()

    def open_alerts(self, rules: Iterable[Rule]) -> list[Alert]:
        return open_alerts(self._current_alerts(rules))

    def verdict_inputs(self, rules: Iterable[Rule]) -> VerdictInputs:
        """Return what the run's verdict rests on."""
        return verdict_inputs(self._current_alerts(rules), self.histories())

    def histories(self) -> dict[str, History]:
        """Return the history of each key that is logged now."""
        layers = self.history if self.layers is None else self.layers
        return {key: self.history_of(key) for key in layers}

    def _current_alerts(self, rules: Iterable[Rule]) -> list[Alert]:
        """Leave out the alerts of layers and rules that a resumed run no longer has."""
        names = {UNVERIFIED, BLIND, MISWIRED, *(rule.name for rule in rules)}
        logged = (a for a in self.alerts if self.layers is None or a.layer in self.layers)
        return [alert for alert in logged if alert.rule in names]

    def _track(self, layer: str) -> Track:
        track, reports = self.tracks.get(layer), self.history.get(layer, [])
        baseline = self.baseline.get(layer)
        if track is None or track.reports is not reports or track.baseline != baseline:
            track = self.tracks[layer] = Track(reports, baseline)
        return track


def _rolled_back(reports: Sequence[Report], baseline: Report | None, to: Recovery) -> list[Report]:
    def is_later(report: Report) -> bool:
        is_after = order(report.epoch, report.step) > order(to.to_epoch, to.to_step)
        return is_from_training(report) and (is_after or to.to_step == 0)

    marked = [with_mark(each, ROLLED_BACK) if is_later(each) else each for each in reports]
    kept = [each for each in marked if is_from_training(each) and not is_undone(each)]
    checked = [each for each in kept[-1:] if (each.epoch, each.step) == (to.to_epoch, to.to_step)]
    if (source := baseline if to.to_step == 0 else next(iter(checked), None)) is None:
        return marked
    return [*marked, replace(with_mark(source, RESTORED), epoch=to.epoch, step=to.step)]


def with_mark(report: Report, mark: str, *, is_set: bool = True) -> Report:
    others = {name: value for name, value in report.reference.items() if name != mark}
    return replace(report, reference=others | ({mark: 1} if is_set else {}))


def stored_ran_to_end(stop_reason: str | None) -> bool:
    """Recover `ran_to_end` from a stored reason, since the formats have no field for it."""
    return str(stop_reason).startswith("Ended")


_WHOLE_EIGENVALUES = 16_384
"""A layer's latest reports keep their whole spectra, up to this many eigenvalues."""
_THIN_ABOVE = 128
_THIN_TO = 64
_RECENT_CHECKS = 500
"""Before these, all spectra are thinned further, so that a long run's checkpoints stay small."""
_OLD_THIN_TO = 24
_CHECKS_WITH_GROUPS = 100
"""Older reports lose their table of groups, which the log keeps."""


def reports_to_thin(reports: Sequence[Report]) -> Iterator[tuple[int, Report]]:
    """Yield the index of each older report that is now to be thinned, with its new form."""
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
    """Return the report with long spectra cut to log-spaced ranks, as a log plot shows them."""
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
