"""`inspect` with several files."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.cli.test_inspect import LABELS, Z2, Z, assert_refused, inspect
from uniformity_monitor import Report, analyze


def test_one_table_and_a_verdict_for_each():
    names = [str(Path(run, "z.npy")) for run in ("good", "bad")]
    for name, z in zip(names, (Z, 1 + 1e-4 * Z[:, :6]), strict=True):
        Path("runs", name).parent.mkdir(parents=True)
        np.save(Path("runs", name), z)
    result = inspect(*(f"runs/{name}" for name in names), "--plot", "s.png")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert result.exit_code == 1
    assert rows[:3] == [["metric", *names], ["samples", "64", "64"], ["dimensions", "8", "6"]]
    assert f"Verdict on {names[0]}: healthy" in result.stdout
    assert f"Verdict on {names[1]}: collapsed" in result.stdout
    assert sorted(path.name for path in Path().glob("*.png")) == ["s-1.png", "s-2.png"]


def test_json_has_a_named_report_on_each_line():
    np.save("a.npy", Z)
    np.savez("b.npz", first=Z, second=Z2)
    np.save("y.npy", LABELS)
    result = inspect("a.npy", "b.npz", "--key", "second", "--labels", "y.npy", "--json")
    lines = result.stdout.splitlines()
    assert result.exit_code == 0, result.output
    assert [json.loads(line)["file"] for line in lines] == ["a.npy", "b.npz"]
    for line, z in zip(lines, (Z, Z2), strict=True):
        expected = dict(analyze(z, labels=LABELS).metrics)
        assert dict(Report.from_json(line).metrics) == pytest.approx(expected)


def test_what_cannot_be_shown_side_by_side():
    np.save("a.npy", Z)
    np.save("b.npy", Z[0])
    assert_refused("b.npy: ", "a.npy", "b.npy")
    assert_refused("given twice", "a.npy", "./a.npy")
    assert_refused("one FILE", "a.npy", "b.npy", "--second-view", "a.npy")
    assert_refused("no keys", "a.npy", "b.npy", "--key", "z")
