"""`inspect --labels`."""

import json
import os
import unicodedata
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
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
        ("y.txt", b"PK\x03\x04\x14\0\x06\0", "y.txt is not text"),
        ("y.txt", b"\xff\xfe", "0 values for the 90 rows of"),
        ("y.npy", b"", "could not be read"),
        ("y.npy", np.eye(90), "one number or word a row"),
        ("y.npy", np.array([None] * 90), "could not be read"),
        ("y.npy", LABELS[:9], "9 values for the 90 rows of"),
    ],
)
def test_labels_that_do_not_fit_are_bad_input(name, content, words):
    result = inspect(name, content)
    assert (result.exit_code, words in result.output) == (2, True)


# The two classes differ only in a letter outside ASCII.
CLEAN = [("côté", "côtè")[label] for label in LABELS]
PADDED = [(" {}", "{}", "{}\N{NO-BREAK SPACE}")[i % 3].format(y) for i, y in enumerate(CLEAN)]
MIXED_FORMS = [unicodedata.normalize("NFD" if i % 3 else "NFC", y) for i, y in enumerate(CLEAN)]


def in_text(labels, encoding):
    np.save("z.npy", Z)
    Path("y.txt").write_text("\n".join(labels), encoding)
    return "z.npy", "y.txt"


def in_a_table(labels, encoding):
    lines = [",".join([y, *map(str, z)]) for y, z in zip(labels, Z.tolist(), strict=True)]
    header = ",".join(["y", *(f"e{index}" for index in range(Z.shape[1]))])
    Path("z.csv").write_text("\n".join([header, *lines, ""]), encoding)
    return "z.csv", "y"


def beside_vectors(labels, encoding):
    lines = [f"{y}\t{z}\n" for y, z in zip(labels, Z.tolist(), strict=True)]
    Path("z.tsv").write_text("y\tembedding\n" + "".join(lines), encoding)
    return "z.tsv", "y"


def in_json_lines(labels, encoding):
    records = [{"y": y, "embedding": z} for y, z in zip(labels, Z.tolist(), strict=True)]
    Path("z.jsonl").write_text(
        "\n".join(json.dumps(record, ensure_ascii=False) for record in records), encoding
    )
    return "z.jsonl", "y"


def in_npy(labels, encoding):
    np.save("z.npy", Z)
    np.save("y.npy", labels if encoding == "utf-8" else [y.encode(encoding) for y in labels])
    return "z.npy", "y.npy"


def in_npz(labels, encoding):
    np.savez("z.npz", z=Z, y=[y.encode(encoding) for y in labels])
    return "z.npz", "y"


def in_hdf5(labels, encoding):
    with h5py.File("z.h5", "w") as file:
        file["z"], file["y"] = Z, [y.encode(encoding) for y in labels]
    return "z.h5", "y"


def in_parquet(labels, encoding):
    values = labels if encoding == "utf-8" else [y.encode(encoding) for y in labels]
    pq.write_table(pa.table({"embedding": list(Z), "y": values}), "z.parquet")
    return "z.parquet", "y"


def in_torch(labels, _):
    torch.save({"z": torch.from_numpy(Z), "y": labels}, "z.pt")
    return "z.pt", "y"


TEXT = [in_text, in_a_table, beside_vectors, in_json_lines]
SOURCES = [*TEXT, in_npy, in_npz, in_hdf5, in_parquet, in_torch]


def classes_in(file, name):
    """The labels are also given as groups, whose metrics change if a class is split."""
    result = CliRunner().invoke(
        main, ["inspect", file, "--json", "--labels", name, "--groups", name]
    )
    assert result.exit_code in (0, 1), result.output
    return result, Report.from_json(result.stdout)


@pytest.mark.parametrize("save", SOURCES)
@pytest.mark.parametrize(
    ("labels", "encoding"),
    [(CLEAN, "latin-1"), (PADDED, "utf-8"), (MIXED_FORMS, "utf-8")],
    ids=["Latin-1", "spaces", "Unicode forms"],
)
def test_labels_saved_another_way_are_the_same_classes(save, labels, encoding):
    result, report = classes_in(*save(labels, encoding))
    expected = classes_in(*in_npy(LABELS, "utf-8"))[1].metrics
    assert "worst_group_spread" in expected
    assert dict(report.metrics) == pytest.approx(dict(expected), abs=1e-5)
    assert "differ only in case" not in result.stderr
    assert ("not UTF-8" in result.stderr) == (encoding == "latin-1" and save is not in_torch)


@pytest.mark.parametrize("save", TEXT)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_groups_keep_their_names_in_any_form_of_unicode(save, encoding):
    file, name = save(MIXED_FORMS, encoding)
    output = CliRunner().invoke(main, ["inspect", file, "--groups", name]).stdout
    assert (output.count("côté") > 0, output.count("côtè") > 0) == (True, True)
    assert unicodedata.is_normalized("NFC", output)


@pytest.mark.parametrize("save", SOURCES)
def test_labels_that_differ_only_in_case_stay_apart_with_a_note(save):
    result, report = classes_in(*save([("Été", "été")[label] for label in LABELS], "utf-8"))
    assert report.metrics["knn_accuracy"] == 1
    assert result.stderr.count("counted separately: 'Été' and 'été'") == 1


def test_labels_padded_to_a_fixed_width_are_the_same_classes():
    padded = [y + "\0" * (index % 3) for index, y in enumerate(CLEAN)]
    expected = classes_in(*in_parquet(CLEAN, "utf-8"))[1].metrics
    assert classes_in(*in_parquet(padded, "utf-8"))[1].metrics == expected


@pytest.mark.parametrize("row", [",-" * 16, "côté,0.5" + ",(0.5)" * 15], ids=["dashes", "damaged"])
def test_a_row_below_the_header_does_not_hide_the_column_of_labels(row):
    file, name = in_a_table(CLEAN, "utf-8")
    header, *lines = Path(file).read_text("utf-8").splitlines(keepends=True)
    Path(file).write_text("".join([header, f"{row}\n", *lines]), "utf-8")
    result, report = classes_in(file, name)
    assert (report.n_samples, report.metrics["knn_accuracy"]) == (90, 1)
    assert "Skipped above the table: line 2" in result.stderr


def test_a_label_of_spaces_is_a_gap():
    file, name = in_parquet([*CLEAN[:-1], "  "], "utf-8")
    result = CliRunner().invoke(main, ["inspect", file, "--labels", name])
    assert (result.exit_code, "no label in row 90" in result.output) == (2, True)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs a path for a pipe")
def test_labels_may_come_from_a_pipe():
    np.save("z.npy", Z)
    reader, writer = os.pipe()
    with open(writer, "w", encoding="utf-8") as stream:
        stream.write("\n".join(CLEAN))
    with open(reader):
        arguments = ["inspect", "z.npy", "--json", "--labels", f"/dev/fd/{reader}"]
        result = CliRunner().invoke(main, arguments)
    assert Report.from_json(result.stdout).metrics["knn_accuracy"] == 1
