"""Draw the manual's pictures: of the demo's two runs, and of three recorded fine-tunes."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.detection.score import judge
from benchmarks.detection.store import read
from examples.demo import train
from uniformity_monitor import Alert, Report, UniformityMonitor
from uniformity_monitor import _plots as plots
from uniformity_monitor._core.metric_table import METRICS
from uniformity_monitor._plots.canvas import BLUE, GREY, ORANGE, VERMILION
from uniformity_monitor.rules import default_rules

IMAGES = Path(__file__).parents[1] / "docs" / "images"
_PAIRS = "contrastive minilm steps=60 check_every=4 rate=5e-05 temperature=0.05"
FINE_TUNES = {
    "Learning three classes": (
        "classifier minilm steps=60 check_every=4 rate=5e-05 warmup_steps=16 classes=3 labels=True",
        "knn_accuracy",
    ),
    "The loss has no negatives": (f"{_PAIRS} fault=no_negatives", "view_retrieval"),
    "The learning rate jumps": (f"{_PAIRS} fault=high_rate fault_step=24", "view_retrieval"),
}
"""Each panel's run in the tuning split, and the metric of its quality."""


def demo() -> dict[str, list[list[Figure]]]:
    """Return each picture as its rows of figures."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        healthy, stopped = (train(f"{each}", each, Path(folder)) for each in (True, False))
    rows = [_figures_of(healthy), _figures_of(stopped)]
    return {
        "demo": [_figures_of(stopped)[:1]],
        "diagnosis": [[plots.diagnosis_figure(stopped.diagnosis)]],
        "dashboard-charts": rows,
    }


def _figures_of(monitor: UniformityMonitor) -> list[Figure]:
    run, alerts = ("projector", monitor.history["projector"]), monitor.alerts
    verdict = monitor._current_record().verdict_inputs(default_rules()).verdict(monitor.stop_reason)
    card = plots.summary_figure(*run, alerts, verdict, monitor.baseline["projector"])
    return [
        card,
        plots.spectrum_figure(*run),
        plots.history_figure(*run, alerts),
        plots.path_figure(*run),
    ]


def _row(figures: Sequence[Figure]) -> np.ndarray:
    pixels = [plots.to_array(figure) for figure in figures]
    height = max(map(len, pixels))
    white = (np.pad(p, ((0, height - len(p)), (0, 0), (0, 0)), constant_values=255) for p in pixels)
    return np.hstack(list(white))


def fine_tunes() -> Figure:
    figure, recorded = Figure((11, 5), layout="constrained"), read("tuning")
    grid = figure.subplots(2, 3, sharex=True, sharey="row", height_ratios=(2, 1))
    for (title, (name, quality)), top, bottom in zip(FINE_TUNES.items(), *grid, strict=True):
        recording = recorded[name]
        key, checks = next(iter(recording.history.items()))
        reports = [recording.baseline[key], *checks]
        values = _curve(top, reports, quality, BLUE)
        _mark_alerts(top, values, judge(recording, recorded).alerts)
        top.set(ylim=(0, 1))
        top.set_title(title, weight="bold")
        _curve(bottom, reports, "centred_effective_rank", GREY)
        bottom.set(xlabel="step")
    grid[1][0].set_ylim(bottom=0)
    return figure


def _curve(axes: Axes, reports: Sequence[Report], metric: str, colour: str) -> dict[int, float]:
    """Draw a metric, and return its values by step."""
    values = {report.step or 0: report.metrics[metric] for report in reports}
    axes.plot(list(values), list(values.values()), ".-", color=colour)
    axes.set(ylabel=METRICS[metric].label)
    return values


def _mark_alerts(axes: Axes, values: Mapping[int, float], alerts: Sequence[Alert]) -> None:
    marks = ("warning", "warning", ORANGE, "v"), ("critical", "stop", VERMILION, "X")
    for severity, word, colour, shape in marks:
        if step := next((alert.step for alert in alerts if alert.severity == severity), None):
            axes.plot(step, values[step], shape, color=colour, markersize=11, label=word)
            axes.legend(loc="upper right", frameon=False)


if __name__ == "__main__":
    for name, rows in (demo() | {"will-it-stop": [[fine_tunes()]]}).items():
        sheet = Image.fromarray(np.vstack([_row(figures) for figures in rows]))
        sheet.quantize(256, Image.Quantize.FASTOCTREE).save(IMAGES / f"{name}.png")
