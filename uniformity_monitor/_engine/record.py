"""What a monitor remembers of a run, and its form in a checkpoint."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from uniformity_monitor._base.extras import require_extra
from uniformity_monitor._base.moments import is_dated, moment, order
from uniformity_monitor._base.versions import require_version
from uniformity_monitor._engine.settings import Settings
from uniformity_monitor._engine.verification import Verdict
from uniformity_monitor._measure.table import is_joint
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._causes import without_causes
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._status import status_of
from uniformity_monitor.rules._verdict import of_the_fit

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
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """What this process saw of a training step. Routes are code, so no checkpoint holds them."""

    def add(self, layer: str, report: Report) -> None:
        reports = self.history.setdefault(layer, [])
        reports.append(report)
        room = _WHOLE_EIGENVALUES - len(report.spectrum)
        for index in range(len(reports) - 2, -1, -1):
            room -= len(reports[index].spectrum)
            if room < 0:
                reports[index] = thinned(reports[index])
            if room < -_WHOLE_EIGENVALUES:
                break
        for index in range(len(reports) - _RECENT_CHECKS - 1, -1, -1):
            if len(reports[index].spectrum) <= _OLD_THIN_TO:
                break
            reports[index] = thinned(reports[index], _OLD_THIN_TO, above=_OLD_THIN_TO)

    def history_of(self, layer: str) -> History:
        return History(self.history.get(layer, []), self.baseline.get(layer))

    def restart(self) -> None:
        """Training goes on after a stop."""
        if self.stop_reason is not None:
            self.stop_reason, self.reprieved = None, True

    def explain_stop(self, causes: Sequence[Alert], ongoing: Sequence[Alert]) -> str:
        """Why the run stops, and where it was last healthy."""
        reports = list(filter(is_dated, self.history[causes[0].layer]))
        troubles = [*causes, *(a for a in ongoing if status_of(a) != "cannot_judge")]
        onset = min(order(alert.since_epoch, alert.since_step) for alert in troubles)
        before = [report for report in reports if order(report.epoch, report.step) < onset]
        sentences = [f"Stopped at {moment(reports[-1].epoch, reports[-1].step)}."]
        sentences += [
            f"{cause.layer}, {cause.rule}. {without_causes(cause.message)}" for cause in causes
        ]
        if before:
            last = before[-1]
            sentences.append(f"The last healthy check was at {moment(last.epoch, last.step)}.")
        elif causes[0].layer in self.baseline:
            sentences.append("The trouble began before the first check, so go back to the start.")
        else:
            sentences.append("No check was healthy.")
        if self.healthy_checkpoint:
            epoch, step, path = self.healthy_checkpoint
            sentences.append(f"The checkpoint of {moment(epoch, step)} is kept at {path}.")
            if step and order(epoch, step) >= onset:
                sentences.append("It is from before the first warning, but after the onset.")
        return " ".join(sentences)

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
