"""Rules read one layer's history of reports and say whether it has collapsed."""

from collections.abc import Iterable

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import RESTORED
from uniformity_monitor.rules._episodes import Finding, Rule, review
from uniformity_monitor.rules._history import Track, is_undone
from uniformity_monitor.rules._partial import PartialCollapse
from uniformity_monitor.rules._rows import NonFinite, RepeatedRows, TooFewSamples
from uniformity_monitor.rules._table import (
    CompleteCollapse,
    Degraded,
    DimensionalCollapse,
    Misalignment,
)
from uniformity_monitor.rules._threshold import Threshold
from uniformity_monitor.rules._unused import UnusedDirections

__all__ = [
    "CompleteCollapse",
    "Degraded",
    "DimensionalCollapse",
    "Finding",
    "Misalignment",
    "NonFinite",
    "PartialCollapse",
    "RepeatedRows",
    "Rule",
    "Threshold",
    "TooFewSamples",
    "UnusedDirections",
    "default_rules",
    "replay",
]


def default_rules() -> list[Rule]:
    """Return the rules that a monitor uses unless it is given others."""
    return [
        NonFinite(),
        Degraded(),
        CompleteCollapse(),
        DimensionalCollapse(),
        Misalignment(),
        PartialCollapse(),
        UnusedDirections(),
        RepeatedRows(),
        TooFewSamples(),
    ]


def replay(
    history: Iterable[Measurement],
    rules: Iterable[Rule] | None = None,
    layer: str = "projector",
    *,
    baseline: Measurement | None = None,
) -> list[Alert]:
    """Return the alerts that `rules` raise on one layer's reports, if nothing stops the run."""
    rules = default_rules() if rules is None else list(rules)
    seen: list[Measurement] = []
    track = Track(seen, baseline, skips_undone=False)
    alerts: list[Alert] = []
    for report in history:
        if not isinstance(report, Measurement):
            raise TypeError(
                f"history must hold one layer's Reports, not {report!r}. "
                'Pass monitor.history["projector"], for example.'
            )
        if seen and is_undone(seen[-1]) and (RESTORED in report.reference or not is_undone(report)):
            # The run was rolled back here.
            seen = [each for each in seen if not is_undone(each)]
            track = Track(seen, baseline, skips_undone=False)
        seen.append(report)
        # As in the live run, an evaluation does not reopen or end a fit's episodes.
        if track.history()[-1] is report:
            alerts += review(layer, track.history(), alerts, rules)
    return alerts
