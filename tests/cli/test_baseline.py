"""`inspect --baseline`, and folders of shards."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import NearestNeighbors

from tests.cli.test_inspect import inspect
from uniformity_monitor import Report, analyze

DRAW = np.random.default_rng(0)
LABELS = np.arange(600) % 6
OLD = DRAW.normal(size=(6, 48))[LABELS] * 0.45 + DRAW.normal(size=(600, 48))
NOISE = DRAW.normal(size=(600, 48))


def beside(new, *options, old=OLD):
    np.save("new.npy", new), np.save("old.npy", old), np.save("y.npy", LABELS)
    return inspect("new.npy", "--baseline", "old.npy", *options)


@pytest.mark.parametrize(
    ("new", "verdict", "code"),
    [
        (OLD + 0.2 * NOISE, "healthy", 0),
        (1e-3 * OLD @ DRAW.normal(size=(48, 512)), "healthy", 0),
        (np.eye(6)[LABELS] + 0.1 * NOISE[:, :6], "healthy", 0),
        (OLD + 8 * NOISE[0], "warning", 0),
        (OLD + 2 * NOISE + 16 * NOISE[0], "collapsed", 1),
        (OLD + 2 * NOISE, "collapsed", 1),
        (DRAW.normal(size=(600, 256)), "collapsed", 1),
        (1 + 1e-5 * OLD, "collapsed", 1),
        (np.where(LABELS[:, None] < 4, np.nan, OLD), "collapsed", 1),
    ],
    ids=[
        *("as good", "wider", "narrow and better", "a cone", "a worse cone"),
        *("worse", "noise", "a point", "NaN"),
    ],
)
def test_with_labels(new, verdict, code):
    result = beside(new, "--labels", "y.npy")
    assert f"Verdict on new.npy beside old.npy: {verdict}" in result.stdout
    assert result.exit_code == code


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        (np.nan * OLD, OLD, "cannot judge"),
        (NOISE, NOISE + 0.3 * OLD[::-1, ::-1], "warning\n  Quality is at chance"),
        (NOISE, 2 * NOISE + 3 * np.eye(48)[LABELS], "healthy"),
    ],
    ids=["NaN", "both at chance", "better than chance"],
)
def test_a_baseline_that_could_show_no_loss_earns_no_green(old, new, verdict):
    result = beside(new, "--labels", "y.npy", old=old)
    assert (result.exit_code, f"old.npy: {verdict}" in result.stdout) == (0, True)
    assert "Without --labels" not in result.stderr


@pytest.mark.parametrize("value", [0, np.nan])
def test_rows_that_the_new_model_has_lost_are_a_ruin(value):
    new = OLD.copy()
    new[::5] = value
    found = beside(new)
    assert (found.exit_code, "and 0 in the baseline" in " ".join(found.output.split())) == (1, True)


def test_a_loss_of_quality_shows_only_beside_the_baseline():
    assert "in the baseline to" in " ".join(
        beside(OLD + 2 * NOISE, "--labels", "y.npy").stdout.split()
    )
    assert inspect("new.npy", "--labels", "y.npy").exit_code == 0


@pytest.mark.parametrize("new", [OLD[:, :8], NOISE], ids=["few directions", "no neighbour"])
def test_without_a_quality_a_change_is_warned(new):
    result = beside(np.pad(new, ((0, 0), (0, 48 - new.shape[1]))))
    assert (result.exit_code, ": warning" in result.stdout) == (0, True)
    assert "only the shapes are compared" in result.stderr


def test_the_share_of_neighbours_is_scikit_learns():
    new = OLD[:, :30] + 0.3 * NOISE[:, :30]
    ours, theirs = (
        NearestNeighbors(metric="cosine").fit(z).kneighbors(None, 10)[1] for z in (new, OLD)
    )
    expected = np.mean([len(set(a) & set(b)) for a, b in zip(ours, theirs, strict=True)]) / 10
    printed = json.loads(beside(new, "--json").stdout)
    assert printed["neighbours_kept"] == pytest.approx(expected)
    assert (Report.from_dict(printed).dim, Report.from_dict(printed["baseline"]).dim) == (30, 48)


def test_second_views():
    np.save("old2.npy", OLD + NOISE), np.save("new2.npy", OLD + 4 * NOISE)
    assert (
        beside(OLD, "--second-view", "new2.npy", "--baseline-second-view", "old2.npy").exit_code
        == 1
    )
    refused = beside(OLD, "--second-view", "new2.npy")
    assert (refused.exit_code, "--baseline-second-view" in refused.output) == (2, True)


def table(z, labels=LABELS):
    return pd.DataFrame(z).add_prefix("e").assign(topic=labels)


def test_a_column_of_labels_serves_a_baseline_without_one_and_must_agree_with_its_own():
    table(OLD + 2 * NOISE).to_csv("new.csv", index=False)
    table(OLD, LABELS[::-1]).to_csv("old.csv", index=False)
    np.save("old.npy", OLD)
    assert inspect("new.csv", "--baseline", "old.npy", "--labels", "topic").exit_code == 1
    refused = inspect("new.csv", "--baseline", "old.csv", "--labels", "topic")
    assert (refused.exit_code, "differ in row 1's label" in refused.output) == (2, True)


def test_other_samples_are_refused():
    result = beside(OLD[:500])
    assert (result.exit_code, "has 500 rows, and old.npy has 600" in result.output) == (2, True)


@pytest.mark.parametrize("suffix", ["npy", "parquet", "csv"])
def test_a_folder_is_one_matrix_in_natural_order(suffix, monkeypatch):
    monkeypatch.setattr("uniformity_monitor.cli._inspection._BLOCK_VALUES", 48 * 70)
    Path("shards").mkdir()
    for number, rows in enumerate(np.split(np.arange(600), [1, *range(50, 600, 50)])):
        path, part = f"shards/part-{number}.{suffix}", table(OLD[rows], LABELS[rows])
        if suffix == "npy":
            np.save(path, OLD[rows])
        else:
            getattr(part, f"to_{suffix}")(path, index=False)
    Path("shards/_SUCCESS").touch(), Path("shards/state.json").touch(), np.save("y.npy", LABELS)
    np.save("other.npy", OLD + NOISE)
    labels = "y.npy" if suffix == "npy" else "topic"
    result = inspect("shards", "--labels", labels, "--second-view", "other.npy", "--json")
    expected = analyze(OLD, OLD + NOISE, labels=LABELS).metrics
    assert dict(Report.from_json(result.stdout).metrics) == pytest.approx(dict(expected))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "holds no file of embeddings"),
        ({"a.npy": OLD, "b.npy": OLD[:, :9]}, "b.npy has 9 columns, and a.npy has 48"),
        ({"a.npy": OLD, "labels.txt": OLD}, "several formats: .npy, .txt"),
    ],
)
def test_a_folder_that_is_not_one_matrix_is_refused(files, words):
    Path("shards").mkdir()
    for name, z in files.items():
        with Path("shards", name).open("wb") as file:
            np.save(file, z)
    result = inspect("shards")
    assert (result.exit_code, words in result.output) == (2, True)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
@pytest.mark.parametrize("as_views", [False, True])
def test_columns_in_another_order_are_not_matched_by_place(suffix, as_views):
    Path("shards").mkdir()
    part, paths = pd.DataFrame(OLD).add_prefix("e"), [f"shards/{n}.{suffix}" for n in "ab"]
    for path, each in zip(paths, [part, part.iloc[:, ::-1]], strict=True):
        if suffix == "jsonl":
            each.to_json(path, orient="records", lines=True)
        else:
            getattr(each, f"to_{suffix}")(path, index=False)
    result = inspect(paths[0], "--second-view", paths[1]) if as_views else inspect("shards")
    assert (result.exit_code, "the same columns in different orders" in result.output) == (2, True)


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems do not hold a process to it.")
def test_a_matrix_that_the_address_space_cannot_hold_is_refused():
    np.lib.format.open_memmap("large.npy", "w+", np.float32, (16_000, 16_000))
    limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))"
    program = f"{limit}; from uniformity_monitor.cli import main; main(['inspect', 'large.npy'])"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, "Save a sample" in done.stderr) == (2, True)
