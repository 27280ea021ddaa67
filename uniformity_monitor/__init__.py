"""Measure embeddings while they train, and stop a run that has collapsed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uniformity_monitor import functional, losses, rules
    from uniformity_monitor._adapters.transformers.callback import TransformersMonitor
    from uniformity_monitor._core.diagnosis import Diagnosis
    from uniformity_monitor._core.recovery import Recovery
    from uniformity_monitor._measure.analysis import analyze
    from uniformity_monitor.callback import UniformityMonitor
    from uniformity_monitor.metric import RepresentationMetric
    from uniformity_monitor.monitor import RepresentationMonitor
    from uniformity_monitor.report import Alert, Report

__version__ = "0.4.0"

__all__ = [
    "Alert",
    "Diagnosis",
    "Recovery",
    "Report",
    "RepresentationMetric",
    "RepresentationMonitor",
    "TransformersMonitor",
    "UniformityMonitor",
    "analyze",
    "functional",
    "losses",
    "rules",
]

# Names load on first use, so that `functional` needs no Lightning and `--help` no torch.
_HOMES = {
    "Alert": "report",
    "Diagnosis": "_core.diagnosis",
    "Recovery": "_core.recovery",
    "Report": "report",
    "RepresentationMetric": "metric",
    "RepresentationMonitor": "monitor",
    "TransformersMonitor": "_adapters.transformers.callback",
    "UniformityMonitor": "callback",
    "analyze": "_measure.analysis",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
