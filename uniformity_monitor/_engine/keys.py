"""The names that layers are logged under."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from math import isfinite

from uniformity_monitor._capture.data.sources import TrainingSource
from uniformity_monitor._capture.locate.layers import joint_name
from uniformity_monitor._engine.collector import Collector
from uniformity_monitor._engine.settings import Settings
from uniformity_monitor.report import Report


@dataclass(frozen=True)
class Keys:
    collector: Collector
    suffix: str
    """Added to the layers' names, where another monitor has taken them."""

    def own(self, name: str) -> str:
        """For the values of the monitor's own batches."""
        return name + self.suffix + (self.collector.source.suffix if self.collector.source else "")

    def training(self, name: str) -> str:
        return name + self.suffix + TrainingSource.suffix

    def judged(self, name: str) -> str:
        return self.training(name) if name in self.collector.trust.unverified() else self.own(name)

    def joint(self) -> list[str]:
        """The name of the pair of towers, if both are measured as training runs them."""
        pair, unverified = self.collector.settings.pair, self.collector.trust.unverified()
        return [str(joint_name(pair))] if pair and not set(pair) & set(unverified) else []

    def all_judged(self) -> list[str]:
        return [self.judged(name) for name in [*self.collector.settings.layers, *self.joint()]]

    def towers(self) -> tuple[str, ...]:
        """The keys of the two towers and of their pair, or none."""
        pair = self.collector.settings.pair
        return tuple(map(self.own, [*pair, str(joint_name(pair))])) if pair else ()

    def all(self) -> list[str]:
        own = [*map(self.own, self.collector.settings.layers), *self.towers()]
        return list(dict.fromkeys([*own, *map(self.training, self.collector.trust.unverified())]))


def scalars_of(reports: Mapping[str, Report], collapsed: Container[str] = ()) -> dict[str, float]:
    """By logged key. Dashboards mangle what is not finite, so it stays out."""
    return {
        f"{layer}/{name}": value
        for layer, report in reports.items()
        for name, value in {**report.metrics, "collapsed": float(layer in collapsed)}.items()
        if isfinite(value)
    }


def suffix_among(own: Settings, earlier: Iterable[Settings]) -> str:
    """What a monitor adds to its layers' names, if earlier ones of the run have taken them."""
    rivals = sum(bool(own.layers.keys() & other.layers.keys()) for other in earlier)
    return f"_{rivals + 1}" if rivals else ""
