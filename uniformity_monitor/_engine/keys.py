"""The names that layers are logged under."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from math import isfinite

from uniformity_monitor._capture.sources import TrainingSource
from uniformity_monitor._engine.watch import Watch
from uniformity_monitor.report import Report


@dataclass(frozen=True)
class Keys:
    watch: Watch
    suffix: str
    """Added to the layers' names, where another monitor has taken them."""

    def own(self, name: str) -> str:
        """For the values of the monitor's own batches."""
        return name + self.suffix + (self.watch.source.suffix if self.watch.source else "")

    def training(self, name: str) -> str:
        return name + self.suffix + TrainingSource.suffix

    def judged(self, name: str) -> str:
        return self.training(name) if name in self.watch.proof.unverified() else self.own(name)

    def all(self) -> list[str]:
        own = map(self.own, self.watch.settings.layers)
        return list(dict.fromkeys([*own, *map(self.training, self.watch.proof.unverified())]))


def scalars_of(reports: Mapping[str, Report], collapsed: Container[str] = ()) -> dict[str, float]:
    """By logged key. Dashboards mangle what is not finite, so it stays out."""
    return {
        f"{layer}/{name}": value
        for layer, report in reports.items()
        for name, value in {**report.metrics, "collapsed": float(layer in collapsed)}.items()
        if isfinite(value)
    }
