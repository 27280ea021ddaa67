"""The one protocol between the monitor and whatever it writes to."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite
from typing import TYPE_CHECKING, Protocol

from uniformity_monitor._core.diagnosis import Diagnosis
from uniformity_monitor._core.metric_table import with_loss_as_a_metric
from uniformity_monitor._core.position import Resume
from uniformity_monitor._core.recovery import Recovery
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._outcome import is_key_of
from uniformity_monitor.rules._verdict import RunVerdict, VerdictInputs

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Projected:
    """Embeddings for TensorBoard's projector."""

    rows: NDArray[np.float32]
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Each row's label and group, where it has them."""


Embeddings = Mapping[str, Projected]


@dataclass(frozen=True)
class Rewind:
    """The run has resumed from an earlier step, so what was logged after that step is void."""

    resume: Resume
    step: int
    """The dashboards' step from which the run resumed."""
    scalars: Mapping[str, float]
    """The scalars of the last check before that step."""


@dataclass(frozen=True, kw_only=True)
class Update:
    """What is new for the dashboards. After a stop or at the end of a run it has no reports."""

    step: int
    """The step of the scalars, which pictures and text must share."""
    layers: Sequence[str]
    """Every layer that this monitor logs."""
    given_names: Sequence[str] = ()
    """The names in the monitor's settings. It may log further layers, which it finds itself."""
    reports: Mapping[str, Report] = field(default_factory=dict)
    baseline: Mapping[str, Report] = field(default_factory=dict)
    """Set in an update of its own, at step 0."""
    new_alerts: Sequence[Alert] = ()
    verdict_inputs: VerdictInputs = field(default_factory=VerdictInputs)
    """The grounds of the monitor's verdict, including the new alerts."""
    run_verdict: RunVerdict | None = None
    """The verdict of all the run's monitors, as the latest summary card gives it."""
    diagnosis: Diagnosis | None = None
    """Set when a new diagnosis has been made."""
    rewind: Rewind | None = None
    """Set in the first update after a resume."""
    recovery: Recovery | None = None
    """Set in the one update that announces a rollback."""
    outdated_diagnoses: Sequence[str] = ()
    """The layers whose picture of a diagnosis is of weights that the run has gone back from."""
    story: str = ""
    """Where the run was rolled back, or stopped and resumed, if it ever was."""
    is_last: bool = False
    stop_reason: str | None = None
    """Set in the one update that announces the stop."""
    fault: str | None = None
    """The traceback of a check that failed."""
    stopped: bool = False
    """True from the update that announces the stop onwards."""
    evaluation: bool = False
    """Whether the update comes from outside training, and so must not change a fit's verdict."""
    scalars: Mapping[str, float] = field(default_factory=dict)
    """Finite values by key. Empty under Lightning, whose loggers write the scalars."""
    pictures: Mapping[str, NDArray[np.uint8]] = field(default_factory=dict)
    """Height × width × RGB, by key."""
    embeddings: Embeddings = field(default_factory=dict)
    """Rows by layer, if the user asked for the embedding projector."""
    settings: Mapping[str, object] | None = None
    """The monitor's settings as JSON types, in its first update."""

    @property
    def monitor(self) -> str:
        """The monitor's name in files and keys. Further layers come and go, and are left out."""
        given = [k for k in self.layers if any(is_key_of(k, name) for name in self.given_names)]
        return "-".join(given or self.layers)


def scalars_of(reports: Mapping[str, Report], collapsed: Container[str] = ()) -> dict[str, float]:
    """Return the finite metrics by logged key. Dashboards mangle values that are not finite."""
    return {
        f"{layer}/{name}": value
        for layer, report in reports.items()
        for name, value in {
            **with_loss_as_a_metric(report).metrics,
            "collapsed": float(layer in collapsed),
        }.items()
        if isfinite(value)
    }


class Sink(Protocol):
    """Receives the updates in order, and may raise. A dashboard may block, on its own thread."""

    def write(self, update: Update) -> None: ...


class DashboardSink(Sink, Protocol):
    def run_name(self) -> str: ...
