"""Figures are judged by the data in their artists and by their pixels."""

import math
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import combinations

import matplotlib
import matplotlib.style
import numpy as np
import pytest
import torch
from matplotlib.colors import to_rgb

from uniformity_monitor import Alert, Report, analyze
from uniformity_monitor import _plots as plots
from uniformity_monitor._measure.isotropic import isotropic_spectrum
from uniformity_monitor._plots.charts import energy_shares
from uniformity_monitor._record.record import thinned
from uniformity_monitor.rules._counting import Problem
from uniformity_monitor.rules._outcome import Outcome
from uniformity_monitor.rules._verdict import VerdictInputs, run_verdict

pytestmark = pytest.mark.filterwarnings("error")


def power_law(exponent, epoch, dim=256, **metrics):
    spectrum = np.arange(1.0, dim + 1) ** -exponent
    spectrum /= spectrum.sum()
    rank = math.exp(-(spectrum * np.log(spectrum)).sum())
    return Report(
        metrics={"effective_rank": rank, "uniformity": -3 / exponent, **metrics},
        spectrum=spectrum,
        centred_spectrum=spectrum,
        n_samples=512,
        dim=dim,
        epoch=epoch,
        step=10 * (epoch + 1),
    )


def alert(severity, epoch, rule="dimensional_collapse", layer="projector"):
    when = {"epoch": epoch, "step": 10 * (epoch + 1), "since_epoch": 1, "since_step": 20}
    return Alert(layer=layer, rule=rule, severity=severity, message="The rank fell.", **when)


def all_figures(layer, reports, alerts=()):
    return [
        plots.spectrum_figure(layer, reports),
        plots.history_figure(layer, reports, alerts),
        plots.path_figure(layer, reports),
        plots.summary_figure(layer, reports, alerts, None),
        plots.comparison_figure({layer: reports, "other": HISTORY}),
    ]


def words(figure):
    return "\n".join(text.get_text() for text in figure.texts)


HISTORY = [thinned(power_law(1 + i / 2, i, alignment=0.1 * i)) for i in range(4)]
HISTORY.append(power_law(3, 4, alignment=0.4))
ALERTS = [alert("warning", 2), alert("critical", 4)]


def test_the_spectrum_is_drawn_over_earlier_ones_and_the_isotropic_one():
    (axes,) = plots.spectrum_figure("projector", HISTORY).axes
    reference, now = axes.lines
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    np.testing.assert_allclose(now.get_ydata(), HISTORY[-1].spectrum)
    np.testing.assert_allclose(reference.get_ydata(), isotropic_spectrum(512, 256))
    (earlier,) = axes.collections
    for drawn, report in zip(earlier.get_segments(), HISTORY[:-1], strict=True):
        np.testing.assert_allclose(drawn.T, [report.spectrum_ranks, report.spectrum])
    assert (np.diff(earlier.get_colors()[:, 3]) > 0).all()


def test_the_history_shares_the_energy_among_the_mean_and_the_directions():
    """Unit rows of a shared axis and one of 16 others, with either sign, have known shares."""
    others = torch.cat([torch.eye(16), -torch.eye(16)])
    z = torch.cat([torch.full((32, 1), 0.6), 0.8 * others], 1)
    each = 0.64 / 16
    np.testing.assert_allclose(
        energy_shares(analyze(z)), [0.36, each, each, 8 * each, 6 * each], 1e-5
    )
    np.testing.assert_allclose(energy_shares(analyze(torch.ones(8, 4))), [1, 0, 0, 0, 0], atol=1e-6)
    np.testing.assert_allclose(energy_shares(thinned(HISTORY[-1])), energy_shares(HISTORY[-1]))


def test_the_card_leads_with_rank_quality_and_loss_and_says_how_to_read_each():
    def at(epoch, rank, quality, **more):
        return power_law(1, epoch, centred_effective_rank=rank, view_retrieval=quality, **more)

    reports = [at(1, 9, 0.3, training_loss=4), at(2, 7, 0.6, training_loss=2)]
    figure = plots.summary_figure("projector", reports, [], baseline=at(0, 30, 0.1))
    assert words(figure).splitlines()[-9:] == [
        *("Centred effective rank (higher is better)", "7", "of 256 possible"),
        *("View retrieval (higher is better)", "0.6", "at the start: 0.1"),
        *("Training loss (it can fall in a collapse)", "2", "first check: 4"),
    ]
    curves = [axes.lines[-1].get_ydata().tolist() for axes in figure.axes]
    assert curves == [[9, 7], [0.3, 0.6], [4, 2]]


def test_the_card_fits_its_axis_to_a_groups_spread():
    reports = [power_law(1, i, worst_group_spread=value) for i, value in enumerate((0.8, 0.01))]
    fall = Problem("worst_group_spread", "It fell.")
    verdict = replace(run_verdict(ALERTS), fall=fall)
    low, high = plots.summary_figure("projector", reports, ALERTS, verdict).axes[0].get_ylim()
    assert low < 0.01 < 0.8 < high < 1.1


@pytest.mark.parametrize(
    ("change", "unit", "times"),
    [({}, "epoch", [2, 4]), ({"epoch": 0}, "step", [30, 50]), ({"epoch": None}, "step", [30, 50])],
)
def test_the_history_marks_the_alerts_of_its_own_layer(change, unit, times):
    history = [replace(report, **change) for report in HISTORY]
    alerts = [replace(a, **change) for a in [*ALERTS, alert("critical", 3, layer="backbone")]]
    axes = plots.history_figure("projector", history, alerts).axes[0]
    assert axes.get_xlabel() == unit
    assert [s[0, 0] for marks in axes.collections[5:] for s in marks.get_segments()] == times


def test_axes_hold_still_through_a_collapse_and_bad_rows():
    z = torch.randn(100, 256, generator=torch.Generator().manual_seed(0))
    broken = torch.cat([z[:10], z[10:] * math.nan])
    history = [analyze(rows, rows) for rows in (z, torch.ones_like(z), broken)]
    frames = [plots.spectrum_figure("projector", history[:count]).axes[0] for count in (1, 2, 3)]
    assert len({(a.get_xlim(), a.get_ylim(), a.get_position().bounds) for a in frames}) == 1


@pytest.mark.parametrize(
    ("alerts", "headline", "colour"),
    [
        ([], "No collapse detected", "#009E73"),
        (ALERTS[:1], "Warning since epoch 1 (step 20)", "#E69F00"),
        (ALERTS, "Collapsed since epoch 1 (step 20)", "#D55E00"),
        ([*ALERTS, alert("recovered", 4)], "No collapse detected", "#009E73"),
        ([alert("warning", 0, rule="too_few_samples")], "Cannot judge", "#666666"),
        ([alert("critical", 4, layer="backbone")], "backbone: collapsed since", "#D55E00"),
    ],
)
def test_the_summary_leads_with_the_verdict(alerts, headline, colour):
    figure = plots.summary_figure("projector", HISTORY, alerts, None)
    assert words(figure).startswith(headline)
    np.testing.assert_allclose(plots.to_array(figure)[4, 4] / 255, to_rgb(colour), atol=0.01)


def test_the_summary_says_when_the_run_was_stopped():
    figure = plots.summary_figure(
        "projector", HISTORY, ALERTS, run_verdict(ALERTS, "It collapsed.")
    )
    assert "run stopped at epoch 4 (step 50)" in words(figure)


def test_a_comparison_tells_every_run_apart():
    runs = {f"_run {i}": [power_law(1 + i / 10, 0)] for i in range(9)}
    figure = plots.comparison_figure(runs)
    curves = figure.axes[0].lines[:9]
    assert sorted(text.get_text() for text in figure.axes[0].texts) == list("123456789")
    assert len({(curve.get_color(), curve.get_linestyle()) for curve in curves}) == 9
    assert [c.get_ydata()[0] for c in curves] == [
        reports[0].metrics["effective_rank"] for reports in runs.values()
    ]
    assert all(name in words(figure) for name in runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "z",
    [torch.zeros(8, 4), torch.ones(8, 4), torch.full((8, 4), math.nan), torch.ones(2, 1)],
    ids=["zeros", "one point", "nan", "width 1"],
)
def test_degenerate_reports_draw(z):
    for figure in all_figures("projector", [analyze(z)]):
        pixels = plots.to_array(figure)
        assert (pixels.dtype, pixels.ndim, pixels.shape[2]) == (np.uint8, 3, 3)
        assert pixels.min() < 64


def test_a_layer_name_is_only_text():
    for figure in all_figures("$\\bad{$ 投影\n" + "x" * 300, HISTORY):
        assert "$\\bad{$ \\u6" in words(figure)
        plots.to_array(figure)
        assert all(text.get_window_extent().x1 < figure.bbox.width for text in figure.texts)


def test_no_history_is_refused():
    with pytest.raises(ValueError, match="no reports"):
        plots.spectrum_figure("projector", [])
    with pytest.raises(ValueError, match="no runs"):
        plots.comparison_figure({})


def test_what_is_drawn_stops_growing_with_the_history():
    def size(checks):
        history = [replace(HISTORY[0], epoch=i, step=10 * (i + 1)) for i in range(checks)]
        alerts = [alert("warning" if i % 2 else "recovered", i) for i in range(checks)]
        every = [a for figure in all_figures("projector", history, alerts) for a in figure.axes]
        points = sum(len(line.get_xdata()) for axes in every for line in axes.lines)
        return points, sum(len(c.get_paths()) for axes in every for c in axes.collections[-2:])

    assert size(1000) == size(250)


def test_a_thread_draws_the_same_pixels_under_any_style_and_changes_no_global_state():
    def draw():
        return [plots.to_array(figure) for figure in all_figures("a_b", HISTORY, ALERTS)]

    def state():
        return dict.copy(matplotlib.rcParams), random.getstate(), np.random.get_state()[1].tolist()

    expected = draw()
    settings = {
        "text.usetex": True,
        "font.family": "a font that is not installed",
        "font.size": 30,
        "figure.dpi": 300,
        "figure.constrained_layout.use": True,
        "axes.grid": True,
        "xtick.minor.visible": True,
        "lines.linewidth": 9,
        "image.cmap": "jet",
    }
    with matplotlib.style.context(["dark_background", settings]), ThreadPoolExecutor(1) as pool:
        before = state()
        drawn = pool.submit(draw).result()
        assert state() == before
    for pixels, plain in zip(drawn, expected, strict=True):
        np.testing.assert_array_equal(pixels, plain)


@pytest.mark.slow
def test_drawing_needs_neither_pyplot_nor_torch():
    code = "import sys, uniformity_monitor._plots; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "matplotlib.figure" in loaded
    assert not {"matplotlib.pyplot", "torch"} & set(loaded)


def test_close_qualities_fill_their_chart_beside_a_collapsed_run():
    def run(level):
        return [replace(r, metrics={**r.metrics, "view_retrieval": level}) for r in HISTORY]

    charts = plots.comparison_charts(("z", [*map(run, (0.95, 0.97, 0.1))]))
    figure = charts["View retrieval (higher is better)"]
    assert figure.axes[0].get_ylim() == pytest.approx((0.948, 0.972))
    assert "near the best" in words(figure)


def test_every_spectrum_marks_the_directions_in_use():
    history = [thinned(power_law(1, 0, active_dims=250)), power_law(2, 1, active_dims=37)]
    spectrum = plots.spectrum_figure("projector", history)
    assert spectrum.axes[0].collections[-1].get_segments()[0][:, 0].tolist() == [37, 37]
    assert "37 directions are not empty" in words(spectrum)
    *_, runs = (
        f
        for title, f in plots.comparison_charts(("z", [history[:1], HISTORY, history])).items()
        if "spectrum" in title
    )
    assert [mark.get_segments()[0][0, 0] for mark in runs.axes[0].collections] == [250, 37]


def test_older_reports_get_no_mark():
    assert not any("not empty" in words(figure) for figure in all_figures("projector", HISTORY))


@pytest.mark.parametrize("name", ["backbone", "text_model.encoder.layer.11.output.dense"])
def test_the_card_scores_the_leading_layer_and_its_lines_stay_apart(name):
    start, now = (
        power_law(1, epoch, dim=2048, knn_accuracy=accuracy, active_dims=511)
        for epoch, accuracy in enumerate((0.5, 0.7))
    )
    alerts = [replace(alert("warning", 1), message="It fell by a great deal. " * 20)]
    inputs = VerdictInputs(alerts, alerts, outcomes=[Outcome(name, now, start)])
    figure = plots.summary_figure("projector", [now], alerts, inputs.verdict())
    assert "scores better than at the start\n(kNN accuracy 0.500 to 0.700)" in words(figure)
    plots.to_array(figure)
    boxes = [text.get_window_extent() for text in figure.texts if text.get_text()]
    assert all(box.x1 < figure.bbox.width for box in boxes)
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
