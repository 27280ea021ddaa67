"""Choose the pictures for an update, and the few reports that each picture needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from uniformity_monitor._core.metric_table import is_joint, warns_only
from uniformity_monitor._core.position import is_from_training
from uniformity_monitor._sinks.base import Update
from uniformity_monitor._sinks.painter import Job
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._snapshot import snapshot_alerts
from uniformity_monitor.rules._verdict import (
    RunVerdict,
    VerdictInputs,
    run_verdict,
    training_reports,
)

_SPECTRA, _CHECKS = 11, 200
_FULLY_DRAWN = 6
"""Layers beyond this many get their slow pictures at the first check, then only with an alert."""


@dataclass(frozen=True)
class Scene:
    """What the pictures show. The alerts and the stop are those of all the run's monitors."""

    history: Mapping[str, Sequence[Report]] = field(default_factory=dict)
    baseline: Mapping[str, Report] = field(default_factory=dict)
    verdict_inputs: VerdictInputs = field(default_factory=VerdictInputs)
    stop_reason: str | None = None
    story: str = ""
    ran_to_end: bool = False
    """Whether `stop_reason` is that of a fit that reached its own end with non-finite weights."""

    @property
    def verdict(self) -> RunVerdict:
        return self.verdict_inputs.verdict(self.stop_reason, ran_to_end=self.ran_to_end)


def jobs_for(update: Update, scene: Scene, *, overview: bool) -> dict[str, Job]:
    """Return the drawing jobs: the spectrum and, with `overview`, the slower whole-run pictures.

    A further layer's spectrum is drawn only with those, so that it adds little to a check.
    """
    jobs: dict[str, Job] = {}
    for layer, report in update.baseline.items():
        jobs |= _layer_jobs(layer, [report], Scene(), spectrum=True, caption="Before training")
    for layer in update.outdated_diagnoses:
        note = "This diagnosis no longer holds", scene.story
        jobs[f"{layer}/diagnosis"] = "note_figure", note, {}
    if (found := update.diagnosis) and found.depth and not update.outdated_diagnoses:
        jobs[f"{found.layer}/diagnosis"] = "diagnosis_figure", (found,), {}
    for place, layer in enumerate(layer for layer in update.layers if scene.history.get(layer)):
        reports = scene.history[layer]
        if update.evaluation:
            # The run may hold the pictures of a fit, even one that this monitor knows nothing of.
            if layer in update.reports:
                own = [each for each in reports if not is_from_training(each)]
                jobs[f"{layer}/evaluation"] = _evaluation_job(layer, own, scene)
        elif overview:
            spectrum = layer in update.reports or (update.is_last and warns_only(reports[-1]))
            jobs |= _layer_jobs(layer, training_reports(reports), scene, spectrum=spectrum)
            alerted = any(alert.layer == layer for alert in scene.verdict_inputs.alerts)
            if place >= _FULLY_DRAWN and len(reports) > 1 and not alerted:
                for kind in ("spectrum_history", "path"):
                    jobs.pop(f"{layer}/{kind}", None)
        elif layer in update.reports and not (is_joint(reports[-1]) or warns_only(reports[-1])):
            jobs[f"{layer}/spectrum"] = (
                "spectrum_figure",
                (layer, _subsample(reports, _SPECTRA)),
                {},
            )
    return jobs


def _layer_jobs(
    layer: str, reports: Sequence[Report], scene: Scene, *, spectrum: bool, caption: str = ""
) -> dict[str, Job]:
    own = [alert for alert in scene.verdict_inputs.alerts if alert.layer == layer]
    reports = _subsample(reports, _CHECKS, own)
    card = layer, reports, own, scene.verdict, scene.baseline.get(layer)
    options = {"caption": caption, "story": scene.story}
    jobs: dict[str, Job] = {"summary": ("summary_figure", card, options)}
    if not is_joint(reports[-1]):
        jobs["spectrum_history"] = "history_figure", (layer, reports, own), {}
        jobs["path"] = "path_figure", (layer, reports), {}
        jobs |= {"spectrum": ("spectrum_figure", (layer, reports), {})} if spectrum else {}
    return {f"{layer}/{kind}": job for kind, job in jobs.items()}


def _evaluation_job(layer: str, reports: Sequence[Report], scene: Scene) -> Job:
    """Return the job for an evaluation's summary, captioned so that it is not taken for a fit's."""
    alerts = snapshot_alerts(layer, reports[-1])
    verdict = run_verdict(alerts)
    caption = f"Evaluation: {verdict.headline.lower()}"
    card = layer, reports[-_CHECKS:], alerts, verdict, scene.baseline.get(layer)
    return "summary_figure", card, {"caption": caption}


def _subsample(reports: Sequence[Report], most: int, alerts: Sequence[Alert] = ()) -> list[Report]:
    """Return about `most` evenly spaced reports, and those at which the alerts were raised."""
    if len(reports) <= most or not is_from_training(reports[-1]):
        return list(reports)
    chosen = {round(index * (len(reports) - 1) / (most - 1)) for index in range(most)}
    if marked := {(alert.epoch, alert.step) for alert in alerts}:
        chosen |= {i for i, report in enumerate(reports) if (report.epoch, report.step) in marked}
    return training_reports(reports[index] for index in sorted(chosen))
