"""`inspect --groups`, parts of a file, and the table of groups on the page."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from torch import nn

from tests.models import X, loader_of
from uniformity_monitor import RepresentationMonitor
from uniformity_monitor.cli import main

RANDOM = np.random.default_rng(0)
SITES, LABELS = np.repeat([10, 20, 30], [200, 150, 50]), np.arange(400) % 2
Z = RANDOM.normal(size=(400, 24))
Z[SITES == 30] = 1 + 0.1 * Z[SITES == 30]


def run(*arguments):
    return CliRunner().invoke(main, list(arguments))


@pytest.mark.parametrize("labels", [[], ["--labels", "kind"]])
@pytest.mark.parametrize("suffix", ["npz", "csv", "parquet", "jsonl"])
def test_the_collapsed_group_is_named(suffix, labels):
    columns = {"site": SITES} | ({"kind": LABELS} if labels else {})
    np.savez("z.npz", z=Z, **columns)
    pd.DataFrame(Z).add_prefix("d").assign(**columns).to_csv("z.csv", index=False)
    table = pd.DataFrame({"embedding": list(Z), **columns})
    table.to_parquet("z.parquet")
    table.to_json("z.jsonl", orient="records", lines=True)
    result = run("inspect", f"z.{suffix}", "--groups", "site", "--json", *labels)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["dim"]) == (0, 24)
    assert [(g["name"], g["n_samples"]) for g in report["groups"]] == [
        ("10", 200),
        ("20", 150),
        ("30", 50),
    ]
    assert ("knn_accuracy" in report["metrics"]) == bool(labels)
    assert "Verdict: warning\n  Partial collapse: group '30'" in result.stderr


def test_groups_from_a_file_of_words():
    np.save("z.npy", Z)
    np.savetxt("sites.txt", np.where(SITES == 30, "Łódź", "Bern"), "%s", encoding="utf-8")
    output = run("inspect", "z.npy", "--groups", "sites.txt").stdout
    assert [line.split()[:2] for line in output.split("\n\n")[2].splitlines()] == [
        ["group", "samples"],
        ["Łódź", "50"],
        ["Bern", "350"],
    ]


def test_a_name_that_is_not_there():
    np.savez("z.npz", z=Z, site=SITES)
    result = run("inspect", "z.npz", "--groups", "place")
    assert result.exit_code == 2
    assert "Correct --labels or --groups. It holds 'z'" in result.stderr


def test_a_tenth_of_the_rows_in_one_vector():
    z = RANDOM.normal(size=(500, 32))
    z[::10] = z[0] + 1e-6 * z[::10]
    np.save("z.npy", z)
    assert "50 of 500 rows are one and the same vector" in run("inspect", "z.npy").stdout


def test_the_page_has_every_group(tmp_path):
    with RepresentationMonitor(
        nn.Linear(16, 8),
        "output",
        held_out=loader_of(X),
        groups=lambda batch: ["<up>" if row[0] > 0 else "down" for row in batch[0]],
        jsonl="run.jsonl",
    ) as monitor:
        monitor.check()
    assert run("report", "run.jsonl").exit_code == 0
    table = (tmp_path / "report.html").read_text().partition('class="checks groups"')[2]
    assert f"<td>&lt;up&gt;<td>{int((X[:, 0] > 0).sum())}" in table
    assert "<td>down" in table
