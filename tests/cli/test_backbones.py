"""`report` ranks runs by the quality of their backbones, and says so."""

from pathlib import Path

import pytest

from tests.cli.test_runs import Page, run
from tests.rules.test_outcome import report
from uniformity_monitor._record.log import append, log_lines


def write(name, **layers):
    """Log a run whose layers go from a kNN accuracy of 0.5 to the given ones."""
    history = {key: [report(accuracy)] for key, accuracy in layers.items()}
    append(Path(name), log_lines(history, [], None, dict.fromkeys(layers, report(0.5, 0))))


@pytest.fixture(autouse=True)
def _logs():
    write("a", projector=0.9, backbone=0.51)
    write("b", projector=0.6, backbone=0.7)
    write("c", projector=0.7, backbone=0.4)
    write("old", projector=0.8)


def ranking(*arguments):
    table, _, rest = run("report", *arguments).partition("Ranked by ")
    return [line.split(maxsplit=6) for line in table.splitlines()[1:]], rest


def test_the_backbone_decides_by_default():
    rows, rest = ranking("a", "b", "c")
    assert [(row[1], row[2], row[6]) for row in rows] == [
        ("b", "backbone", "better"),
        ("a", "backbone", "within noise"),
        ("c", "backbone", "worse"),
    ]
    page = Page("report.html").text
    for text in (rest, page):
        assert "the kNN accuracy of backbone at the latest check, highest first" in text
    assert "backbone scores worse than at the start (kNN accuracy 0.500 to 0.400)" in page
    assert page.count("uses 16 of 16 directions") == 2 * 3, "in the table and in each verdict"


def test_an_older_log_moves_all_runs_to_the_projector():
    rows, rest = ranking("b", "old")
    assert [row[1:3] for row in rows] == [["old", "projector"], ["b", "projector"]]
    assert "not ranked by their backbones, since old logged no quality for one" in rest


@pytest.mark.parametrize(
    ("option", "layer", "first"),
    [
        ("--layer=projector", "projector", "a"),
        ("--by=knn_accuracy", "backbone", "b"),
        ("--by=effective_rank", "projector", "a"),
    ],
)
def test_the_options_still_choose(option, layer, first, monkeypatch):
    monkeypatch.setattr("uniformity_monitor.cli._page._render", lambda *_: "")
    rows, rest = ranking("a", "b", option)
    assert rows[0][1:3] == [first, layer]
    assert f" of {layer} at the latest check" in rest
    assert "not ranked by" not in rest
