"""`inspect --labels`."""

from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from tests.models import rows
from uniformity_monitor import Report, analyze
from uniformity_monitor.cli import main

LABELS = np.arange(90) % 2
Z = (rows(2)[LABELS] + 0.1 * rows(90, 1)).numpy()


def inspect(name, content):
    np.save("z.npy", Z)
    if isinstance(content, bytes):
        Path(name).write_bytes(content)
    else:
        np.save(name, content)
    return CliRunner().invoke(main, ["inspect", "z.npy", "--json", "--labels", name])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("y.npy", LABELS),
        ("y.npy", LABELS.astype(str)[:, None]),
        ("y.txt", b"a cat\r\na dog\r\n" * 45 + b" \n"),
    ],
)
def test_two_classes_in_one_direction_are_no_collapse(name, content):
    result = inspect(name, content)
    assert result.exit_code == 0, result.output
    assert Report.from_json(result.stdout).metrics == analyze(Z, labels=LABELS).metrics


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("y.csv", b"label\n" + b"0\n" * 90, "header"),
        ("y.txt", b"\xff\xfe", "UTF-8"),
        ("y.npy", b"", "could not be read"),
        ("y.npy", np.eye(90), "one number or word a row"),
        ("y.npy", np.array([None] * 90), "could not be read"),
        ("y.npy", LABELS[:9], "9 values for the 90 rows of"),
    ],
)
def test_labels_that_do_not_fit_are_bad_input(name, content, words):
    result = inspect(name, content)
    assert (result.exit_code, words in result.output) == (2, True)
