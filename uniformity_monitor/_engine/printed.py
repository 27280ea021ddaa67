"""How alerts and verdicts are worded on the console."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from uniformity_monitor._sinks.scenes import Scene
from uniformity_monitor.report import Alert
from uniformity_monitor.rules._causes import without_causes
from uniformity_monitor.rules._verdict import Quality, has_a_fit, run_verdict


def as_printed(alert: Alert, alerts: Iterable[Alert]) -> str:
    """The alert for the console, without causes that its layer's earlier alerts have given."""
    causes = alert.message.removeprefix(without_causes(alert.message))
    earlier = takewhile(lambda other: other is not alert, alerts)
    told = any(other.layer == alert.layer and other.message.endswith(causes) for other in earlier)
    return without_causes(str(alert)) if told else str(alert)


def after_a_fit(scene: Scene, judged: Sequence[str]) -> str:
    """The verdict, with the quality of the layer that decides it, or else of the last judged."""
    verdict = run_verdict(scene.alerts, scene.stop_reason)
    for layer in [verdict.alert.layer] if verdict.alert else reversed(judged):
        reports = scene.history.get(layer)
        if reports and (quality := Quality.of(reports[-1], scene.baseline.get(layer))):
            change = quality.change.replace("→", "to")
            return f"Verdict: {verdict} {layer}: {quality.label} {change}."
    return f"Verdict: {verdict}"


def after_an_evaluation(scene: Scene) -> str:
    """The verdict, or nothing if the run has had a fit, whose verdict stands."""
    if has_a_fit(scene.history):
        return ""
    return f"Evaluation: {run_verdict(scene.alerts, scene.stop_reason)}"
