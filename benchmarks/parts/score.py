"""How many of the healthy runs get the alert."""

from collections.abc import Iterator, Mapping

from benchmarks.parts.runs import KINDS, RUNS
from benchmarks.parts.store import Layers
from uniformity_monitor import Alert
from uniformity_monitor.rules import PartialCollapse, replay
from uniformity_monitor.rules._advice import without_advice


def alerts_of(layers: Layers) -> list[Alert]:
    return [
        alert
        for layer, (baseline, *checks) in layers.items()
        for alert in replay(checks, [PartialCollapse()], layer, baseline=baseline)
    ]


def summary(recorded: Mapping[str, Layers]) -> Iterator[str]:
    alerts = {run: alerts_of(recorded[run.name]) for run in RUNS}
    yield "| Healthy runs | Number | Warned | Stopped |\n|---|---|---|---|"
    for kind in KINDS.values():
        own = [alerts[run] for run in RUNS if run.kind == kind]
        stopped = sum(any(alert.severity == "critical" for alert in each) for each in own)
        yield f"| {kind} | {len(own)} | {sum(map(bool, own))} | {stopped} |"
    for run, raised in alerts.items():
        if raised:
            yield f"- {run.name}: {without_advice(str(raised[0]))}"
