"""Results in Python: a report as text and as HTML, and a history as a table and a figure."""

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from tests.models import Model, held_out, rows, train_loader, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor, analyze
from uniformity_monitor.cli import main


@pytest.mark.parametrize(
    ("z", "verdict"), [(rows(), "Verdict: healthy"), (torch.ones(96, 16), "Verdict: collapsed")]
)
def test_a_report_prints_as_inspect_does(z, verdict):
    np.save("z.npy", z)
    report = analyze(z)
    assert str(report) == CliRunner().invoke(main, ["inspect", "z.npy"]).stdout.rstrip()
    assert max(map(len, str(report).splitlines())) <= 80
    for text in (str(report), report._repr_html_()):
        assert verdict in text
        assert "if isotropic" in text
    assert report._repr_html_().count("<tr>") == 1 + len(report.metrics)


def test_rows_that_are_not_finite_show_no_value():
    (line,) = (
        line
        for line in str(analyze(rows() * torch.nan)).splitlines()
        if line.startswith("effective_rank")
    )
    assert line.split(maxsplit=1)[1] == "not finite"


def test_the_history_as_a_table_and_a_figure():
    monitor = UniformityMonitor(["backbone", "projector"], held_out=held_out())
    assert monitor.to_dataframe().empty
    with pytest.raises(ValueError, match="before the first check"):
        monitor.plot()
    trainer_with(monitor).fit(Model(), train_loader())
    table, reports = monitor.to_dataframe(), monitor.history["projector"]
    own = table[table.layer == "projector"]
    assert (len(table), own.step.tolist()) == (4, [4, 8])
    assert own.vne.tolist() == [report.metrics["vne"] for report in reports]
    figure = monitor.plot()
    course = [r.metrics["view_retrieval"] for r in (monitor.baseline["projector"], *reports)]
    assert list(figure.axes[1].lines[1].get_ydata()) == course
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("monitor", [UniformityMonitor, RepresentationMonitor])
def test_a_monitors_docstring_names_every_argument(monitor):
    arguments = monitor.__init__.__annotations__.keys() - {"return"}
    for words in ("Example", "Raises:", *(f"{name}:" for name in arguments)):
        assert words in monitor.__doc__
