"""What a monitor remembers of a run, and its form in a checkpoint."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from uniformity_monitor._base.extras import require_extra
from uniformity_monitor._base.metric_table import is_joint
from uniformity_monitor._base.versions import require_version
from uniformity_monitor._capture.locate.lesson import Lesson
from uniformity_monitor._engine.settings import Settings
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules import Rule
from uniformity_monitor.rules._history import History, Track
from uniformity_monitor.rules._status import BLIND, UNVERIFIED, Status
from uniformity_monitor.rules._verdict import Grounds, grounds, of_the_fit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 2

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
    healthy_checkpoint: tuple[int, int, str] | None = None
    """The epoch, step and path of the last checkpoint that was saved with no alert open."""
    verified: dict[str, bool | None] = field(default_factory=dict)
    lesson: Lesson = field(default_factory=Lesson)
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

    def history_of(self, layer: str) -> History:
        """The layer's reports as the rules get them."""
        return self._track(layer).history()

    def restart(self) -> None:
        """Training goes on after a stop."""
        if self.stop_reason is not None:
            self.stop_reason, self.reprieved = None, True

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
        self.healthy_checkpoint = state["healthy_checkpoint"]


class Findings:
    """The attributes that all monitors share."""

    _record: Record
    _settings: Settings

    @property
    def history(self) -> dict[str, list[Report]]:
        """Each layer's reports, oldest first."""
        return self._current_record().history

    @property
    def baseline(self) -> dict[str, Report]:
        """Each layer's report from before the first optimiser step. It is not in `history`."""
        return self._current_record().baseline

    @property
    def alerts(self) -> list[Alert]:
        """Every alert so far."""
        return self._current_record().alerts

    @property
    def status(self) -> Status:
        """The verdict so far: "healthy", "cannot_judge", "warning" or "collapsed"."""
        record = self._current_record()
        status = grounds_of(self).verdict(record.stop_reason).status
        return "cannot_judge" if status == "healthy" and not record.history else status

    @property
    def stop_reason(self) -> str | None:
        """Why the run was stopped, or a plain loop should stop; or None."""
        return self._current_record().stop_reason

    @property
    def verified(self) -> dict[str, bool | None]:
        """For each layer, whether the monitor's pass matches a real training step.

        It is None where the two could not be compared, or have not been yet.
        """
        return self._current_record().verified or dict.fromkeys(self._settings.layers)

    def to_dataframe(self) -> Any:
        """The history as a pandas DataFrame: a row for each layer and check, and its metrics."""
        require_extra("pandas", "pandas", "to_dataframe()")
        import pandas

        columns = ["layer", "epoch", "step", "n_samples", "dim"]
        rows = [
            {"layer": layer, **{name: getattr(r, name) for name in columns[1:]}, **r.metrics}
            for layer, reports in self.history.items()
            for r in reports
        ]
        table = pandas.DataFrame(rows, columns=None if rows else columns)
        return table.astype({"epoch": "Int64", "step": "Int64"})

    def plot(self) -> "Figure":
        """The history as a matplotlib Figure: quality, effective rank, uniformity and spectrum.

        Raises:
            ValueError: There has been no check yet.
        """
        from uniformity_monitor._plots import comparison_figure

        if not self.history:
            raise ValueError("There is nothing to plot before the first check.")
        # A pair has no spectrum, and its retrieval is its first tower's.
        layers = {k: of_the_fit(v) for k, v in self.history.items() if not is_joint(v[-1])}
        return comparison_figure(layers, self.baseline)

    def state_dict(self) -> dict[str, Any]:
        """The history and alerts, for a checkpoint."""
        return self._current_record().state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a checkpoint."""
        self._record.load(state_dict)

    def _current_record(self) -> Record:
        return self._record


def grounds_of(monitor: Findings) -> Grounds:
    return monitor._current_record().grounds(monitor._settings.rules)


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
