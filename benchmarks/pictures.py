"""Draw the manual's pictures: of the demo's stopped run, and of three recorded fine-tunes."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.detection.score import by_the_rules
from benchmarks.detection.store import FILES, Recording, read
from examples.demo import train
from uniformity_monitor import _plots as plots
from uniformity_monitor._plots.canvas import BLUE, GREY, ORANGE, VERMILION
from uniformity_monitor.rules import default_rules
from uniformity_monitor.rules._outcome import Quality
from uniformity_monitor.rules._thresholds import QUALITY_LOST, WARNING_SHARE

IMAGES = Path(__file__).parents[1] / "docs" / "images"
FINE_TUNES = {
    "Learning three classes": "minilm classify rate=0.0001 classes=3 warmup_steps=24",
    "Too high a temperature": "minilm contrastive rate=0.0003 temperature=1.0",
    "The learning rate jumps": "minilm contrastive rate=3e-05 fault=rate_spike fault_step=40",
}


def demo() -> dict[str, list[Figure]]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        monitor = train("no-stop-gradient", False, Path(folder))
    run = "projector", monitor.history["projector"]
    verdict = monitor._current_record().verdict_inputs(default_rules()).verdict(monitor.stop_reason)
    card = plots.summary_figure(*run, monitor.alerts, verdict, monitor.baseline["projector"])
    heatmap = plots.heatmap_figure(*run, monitor.alerts)
    return {
        "demo": [card],
        "diagnosis": [plots.diagnosis_figure(monitor.diagnosis)],
        "dashboard-charts": [plots.spectrum_figure(*run), heatmap, plots.path_figure(*run)],
    }


def fine_tunes() -> Figure:
    figure, runs = Figure((11, 5), layout="constrained"), read(FILES["finetune"])
    grid = figure.subplots(2, 3, sharex=True, sharey="row", height_ratios=(2, 1))
    for (title, name), top, bottom in zip(FINE_TUNES.items(), *grid, strict=True):
        reports = runs[name].reports
        _quality(top, runs[name])
        top.set_title(title, weight="bold")
        ranks = [report.metrics["effective_rank"] for report in reports]
        bottom.plot([report.step for report in reports], ranks, ".-", color=GREY)
        bottom.set(xlabel="step", ylabel="effective rank", ylim=(0, 120))
    return figure


def _quality(axes: Axes, run: Recording) -> None:
    start, steps = Quality.of(run.reports[0], None), [report.step for report in run.reports]
    values = [report.metrics[start.metric] for report in run.reports]
    axes.plot(steps, values, ".-", color=BLUE)
    axes.set(ylabel=start.label, ylim=(0, 1))
    above_chance = start.now - run.reports[0].reference[start.metric]
    marks = (
        ("warning", WARNING_SHARE * QUALITY_LOST, ORANGE, "v", "bottom"),
        ("stop", QUALITY_LOST, VERMILION, "X", "top"),
    )
    outcome = by_the_rules("", run.reports, None)
    # The outcome counts checks from 0, and the reports begin with the baseline.
    checks = [None if at is None else at + 1 for at in (outcome.warned, outcome.stopped)]
    for (word, loss, colour, shape, side), check in zip(marks, checks, strict=True):
        line = start.now - loss * above_chance
        axes.axhline(line, color=colour, linestyle="--", linewidth=1)
        nudge = 0.01 if side == "bottom" else -0.01
        axes.text(steps[-1], line + nudge, f"{word} line", color=colour, ha="right", va=side)
        if check:
            axes.plot(steps[check], values[check], shape, color=colour, markersize=11, label=word)
            axes.legend(loc="upper right", frameon=False)


if __name__ == "__main__":
    for name, figures in (demo() | {"will-it-stop": [fine_tunes()]}).items():
        sheet = Image.fromarray(np.hstack([plots.to_array(figure) for figure in figures]))
        sheet.quantize(256, Image.Quantize.FASTOCTREE).save(IMAGES / f"{name}.png")
