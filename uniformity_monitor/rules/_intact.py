"""Whether weights are worth keeping. Damage begins before an alert, so this is stricter."""

from uniformity_monitor.report import Report
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._quality import losses
from uniformity_monitor.rules._readings import RANK, count, is_zero, looks_trained

_RECENT = 8
_KEPT = {"spread": 0.8, RANK: 0.7}
_SLIGHT_LOSS = 0.05
_ONE_POINT = 1e-7
_WARMUP = 5


def is_usable(report: Report) -> bool:
    """Whether the rows are finite and differ at all, however few they are."""
    return not (
        is_zero(report) or count(report, "non_finite_rows") or report.metrics["spread"] < _ONE_POINT
    )


def is_intact(history: History) -> bool:
    """Whether the last check has kept its quality or, where none tells, its recent shape."""
    if not history or not is_usable(now := history[-1]):
        return False
    first, best = losses(history.course(_WARMUP))
    if any(loss and loss.is_beyond_noise and loss.share > _SLIGHT_LOSS for loss in (first, best)):
        return False
    if first and first.share <= _SLIGHT_LOSS:
        return True
    start = [history.baseline] if history.baseline and looks_trained(history.baseline) else []
    recent = [*start, *history][-_RECENT:]
    return all(now.metrics[m] >= share * r.metrics[m] for m, share in _KEPT.items() for r in recent)
