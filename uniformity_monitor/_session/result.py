"""What one check returns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from traceback import format_exception

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.position import Position
from uniformity_monitor._sinks.base import Embeddings
from uniformity_monitor.report import Report


@dataclass(frozen=True)
class CheckResult:
    at: Position
    reports: dict[str, Report] = field(default_factory=dict)
    """The report for each key. It is empty if the check was lost to an error."""
    alerts: Sequence[Alert] = ()
    """The alerts that the rules raised at this check."""
    scalars: Mapping[str, float] = field(default_factory=dict)
    """The values to log, such as `projector/vne`."""
    embeddings: Embeddings = field(default_factory=dict)
    """Samples for TensorBoard's embedding projector, if the user asked for them."""
    failures: Mapping[str, str] = field(default_factory=dict)
    """The keys that could not be measured, each with the first line of its error."""
    traceback: str | None = None
    """Set if the whole check was lost. It is text, since an exception would keep tensors alive."""


@dataclass(frozen=True)
class Response:
    """What the monitor has done about the state of a run."""

    stops: bool = False
    restored: CheckResult | None = None
    """After a rollback, the check of the weights that were put back."""


def lost_check(at: Position, keys: Iterable[str], error: Exception) -> CheckResult:
    failures = dict.fromkeys(keys, first_line(error))
    return CheckResult(at, failures=failures, traceback="".join(format_exception(error)))


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]
