"""`inspect` on the files that pandas, pyarrow, h5py and word-vector tools write."""

import base64
import json
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from tests.cli.test_inspect import LABELS, Z2, T, Z, assert_refused, assert_reports, inspect
from uniformity_monitor import analyze
from uniformity_monitor.cli import _inspection
from uniformity_monitor.cli._formats import arrow

REPORT, LABELLED = analyze(Z), analyze(Z, labels=LABELS)
ROWS = Z.tolist()
WORDS = ['"', ",", "1990", "#", "nan", "\x85", ". . .", *(f"w{i}" for i in range(57))]
FLAT = pa.array(Z.ravel())
SAVERS = {
    "z.parquet": lambda table, path: table.to_parquet(path, row_group_size=25),
    "z.feather": lambda table, path: table.to_feather(path, chunksize=25),
    "z.jsonl": lambda t, path: t.to_json(path, orient="records", lines=True, double_precision=15),
    "z.csv": lambda table, path: table.to_csv(path),
    "z.tsv": lambda table, path: table.to_csv(path, sep="\t", index=False),
}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    """Blocks that line up with neither the batches nor the row groups."""
    monkeypatch.setattr(_inspection, "_BLOCK_VALUES", 23 * 8)
    monkeypatch.setattr(arrow, "_BATCH_VALUES", 10 * 8)


def save(name, **columns):
    metadata = {"stars": LABELS, "text": 'two\nlines, "quoted"', "score": Z2[:, 0], "age": Z2[:, 1]}
    SAVERS[name](pd.DataFrame(metadata | columns), name)
    return name


def save_stream(path, **columns):
    table = pa.table(columns)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=25)


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(f"val/{name}", data=values, compression="gzip")


def save_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def word_lines(words=WORDS, gap=" "):
    return [word + gap + " ".join(map(str, row)) for word, row in zip(words, ROWS, strict=True)]


def response(*vectors):
    data = [{"index": i, "embedding": vector} for i, vector in enumerate(vectors)]
    return json.dumps({"id": "r", "response": {"body": {"data": data}}, "error": None})


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("rows", [ROWS, list(Z.astype(float))], ids=["lists", "arrays"])
def test_a_column_of_vectors_among_metadata(name, rows):
    save(
        name, padded=[[101, 7, 0, 0, 0, 0] * 3] * 64, ids=[[1] * (2 + i) for i in range(64)], z=rows
    )
    assert_reports(LABELLED, name, "--labels", "stars")
    assert "'score'" in inspect(name).stderr


@pytest.mark.parametrize(
    "cell",
    [
        lambda row: str(list(row)),
        lambda row: repr(row),
        lambda row: str([row.tolist()]),
        lambda row: str(tuple(row.tolist())),
        lambda row: "{" + ",".join(map(str, row)) + "}",
        lambda row: " ".join(map(str, row)),
        lambda row: ";".join(map(str, row)),
    ],
)
def test_printed_forms_of_a_vector(cell):
    for name in ("z.csv", "z.parquet"):
        assert_reports(REPORT, save(name, z=[cell(row) for row in Z.astype(float)]))


WRITERS = {
    "large.arrow": lambda p: save_stream(p, z=pa.array(ROWS, pa.large_list(pa.float32()))),
    "fixed.arrow": lambda p: save_stream(p, z=pa.FixedSizeListArray.from_arrays(FLAT, 8)),
    "tensor.arrow": lambda p: save_stream(p, z=pa.FixedShapeTensorArray.from_numpy_ndarray(Z)),
    "tensor.parquet": lambda p: pq.write_table(
        pa.table({"z": pa.FixedShapeTensorArray.from_numpy_ndarray(Z[:, None].copy())}), p
    ),
    "struct.parquet": lambda p: pq.write_table(pa.table({"a": [{"z": r} for r in ROWS]}), p),
    "wide.parquet": lambda p: (
        pd.DataFrame(Z).add_prefix("e").assign(p=0.5, x1=1, x2=2).to_parquet(p)
    ),
    "wide.feather": lambda p: pd.DataFrame(Z).rename(columns=str).assign(y=LABELS).to_feather(p),
    "box.csv": lambda p: pd.DataFrame(Z).add_prefix("e").assign(box="[0.5, 1, 2, 3]").to_csv(p),
    "series.csv": lambda p: pd.Series(ROWS).to_csv(p, header=False),
    "printed.txt": lambda p: save_lines(p, ROWS),
    "bare.jsonl": lambda p: save_lines(p, ROWS),
    "batch.jsonl": lambda p: save_lines(p, map(response, ROWS)),
    "z.h5": lambda p: save_hdf5(p, z=Z, y=LABELS),
    "z.fvecs": lambda p: np.c_[np.full(64, 8, "<i4"), Z.view("<i4")].tofile(p),
    "glove.txt": lambda p: save_lines(p, word_lines()),
    "tab.txt": lambda p: save_lines(p, word_lines(gap="\t")),
    "word2vec.txt": lambda p: save_lines(p, ["64 8", *word_lines()]),
    "nodes.txt": lambda p: save_lines(p, ["64 8", *word_lines(map(str, range(64)))]),
    "fasttext.vec": lambda p: save_lines(p, ["64 8", *(f"{line} " for line in word_lines())]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_form_gives_the_report_of_analyze_and_is_refused_if_cut(name):
    WRITERS[name](name)
    assert_reports(REPORT, name)
    Path(name).write_bytes(Path(name).read_bytes()[:-50])
    assert_refused("Line 64" if name == "printed.txt" else "truncated", name)


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_narrow_types(dtype):
    z = (20 * Z).astype(dtype)
    for name in ("z.parquet", "z.feather", "z.csv"):
        assert_reports(
            analyze(z.astype(float)), save(name, z=list(z) if name != "z.csv" else z.tolist())
        )


@pytest.mark.parametrize("name", SAVERS)
def test_several_columns_of_vectors_need_a_key(name):
    save(name, a=ROWS, b=Z2.tolist())
    assert_refused("--key: 'a' (8 floats), 'b' (8 floats)", name)
    assert_refused("no key 'c'", name, "--key", "c")
    assert_refused("column 'text' cannot be read", name, "--key", "text")
    assert_reports(REPORT, name, "--drop", "b")
    assert_reports(analyze(Z, Z2), name, "--key", "a", "--second-key", "b")


@pytest.mark.parametrize("name", SAVERS)
def test_rows_with_no_vector_are_nan(name):
    z = Z.copy()
    z[:12] = z[40] = np.nan
    save(name, z=[None if np.isnan(row[0]) else row for row in z.tolist()])
    assert_reports(analyze(z, labels=LABELS), name, "--labels", "stars")
    assert "13 of 64 rows" in inspect(name).stderr


def test_vectors_that_start_after_the_first_rows():
    z = np.r_[np.full((250, 8), np.nan), np.tile(Z, (5, 1))]
    table = pd.DataFrame({"x1": 0.5, "x2": 1.5, "z": [None] * 250 + z[250:].tolist()})
    table.to_parquet("z.parquet")
    assert_reports(analyze(z), "z.parquet")


UNREADABLE = {
    "ragged": ([*ROWS[:50], ROWS[50][:5], *ROWS[51:]], "has 5 values"),
    "mostly missing": ([*ROWS[:9], *[None] * 55], "55 of 64"),
    "abbreviated": ([str(np.linspace(0, 1, 1001))] * 64, "abbreviated"),
    "a matrix": (Z.reshape(64, 2, 4).tolist(), "one vector"),
    "base64": ([base64.b64encode(row).decode() for row in Z], "one vector"),
    "sparse": ([{"indices": list(range(8)), "values": row} for row in ROWS], "vector"),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("fault", UNREADABLE)
def test_metadata_is_never_judged_in_place_of_vectors(name, fault):
    column, cause = UNREADABLE[fault]
    save(name, embedding=column, top1=Z[:, 0], top2=Z[:, 1])
    assert_refused(cause, name)
    assert_refused("'embedding", name)


def test_a_tensor_for_each_row_is_not_flattened():
    save_stream("z.arrow", z=pa.FixedShapeTensorArray.from_numpy_ndarray(Z.reshape(64, 2, 4)))
    assert_refused("'z' cannot be read as one vector", "z.arrow")


def test_columns_that_are_not_numbered_must_be_named():
    pd.DataFrame(Z, columns=list("abcdefgh")).assign(y=LABELS).to_parquet("z.parquet")
    assert_refused("no column of vectors", "z.parquet")
    assert_reports(LABELLED, "z.parquet", "--keep", "1-8", "--labels", "y")


def test_a_cell_longer_than_the_csv_module_allows():
    z = np.random.default_rng(0).normal(size=(3, 7000))
    pd.DataFrame({"z": z.tolist()}).to_csv("z.csv")
    assert_reports(analyze(z), "z.csv")


@pytest.mark.parametrize(
    ("name", "lines", "cause"),
    [
        ("z.txt", ["65 8", *word_lines()], "promises 65 words"),
        ("z.txt", ["63 8", *word_lines()], "promises 63 words"),
        ("z.txt", ["64 9", *word_lines()], "of 9 values"),
        ("z.vec", [f"{10**15} 8", *word_lines()], "promises"),
        ("z.vec", ["64 8"], "no word vectors"),
        ("z.vec", [*word_lines(), "a" + " 0.5" * 9], "Line 65 has 9 values"),
        ("z.vec", [*word_lines(), "a oops" + " 0.5" * 7], "'oops' is not a number"),
        ("z.jsonl", [*map(response, ROWS), response(*ROWS[:2])], "Line 65, column"),
        ("z.jsonl", ["[", "[0.5, 1],", "]"], "Line 1 is truncated or is not JSON"),
        ("z.fvecs", ["some text"], "not an .fvecs file"),
    ],
)
def test_text_that_does_not_add_up(name, lines, cause):
    save_lines(name, lines)
    assert_refused(cause, name)


def test_fvecs_of_two_lengths():
    np.array([2, 0, 0, 2, 0, 0, 5, 0, 0, 0, 0, 0], "<i4").tofile("z.fvecs")
    assert_refused("z.fvecs: Row 3 claims 5", "z.fvecs")


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_hdf5_never_reads_another_file(way):
    save_hdf5("other.h5", z=Z)
    Z.tofile("other.raw")
    with h5py.File("z.h5", "w") as file:
        file["metadata"] = Z2
        file["alias"] = h5py.SoftLink("/z")
        if way == "link":
            file["z"] = h5py.ExternalLink("other.h5", "val/z")
        elif way == "storage":
            file.create_dataset("z", Z.shape, "f4", external="other.raw")
        else:
            layout = h5py.VirtualLayout(Z.shape, "f4")
            layout[:] = h5py.VirtualSource("other.h5", "val/z", Z.shape)
            file.create_virtual_dataset("z", layout)
    for options in ([], ["--key", "z"], ["--key", "metadata", "--labels", "z"]):
        assert_refused("'z' is stored in another file", "z.h5", *options)
    assert_refused("no key", "z.h5", "--key", "alias")
    assert_reports(analyze(Z2), "z.h5", "--key", "/metadata")


def test_hdf5_datasets_that_hold_less_than_they_claim():
    with h5py.File("z.h5", "w") as file:
        file.create_dataset("huge", (2**31, 8), "f4", chunks=(8, 8))
        file.create_dataset("part", Z.shape, "f4", chunks=(8, 8))[:30] = Z[:30]
        file.create_dataset("ragged", (64,), h5py.vlen_dtype("f4"))
    assert_refused("limit is 32 GiB", "z.h5", "--key", "huge")
    assert_refused("not all of it was written", "z.h5", "--key", "part")
    assert_refused("'ragged' holds records or rows of varying length", "z.h5")


@pytest.mark.parametrize("suffix", ["jsonl", "vec", "fvecs", "parquet", "arrow"])
def test_size_limits_come_before_any_reading(suffix):
    limit = 1 if suffix in ("jsonl", "vec") else 32
    with Path(f"z.{suffix}").open("wb") as file:
        file.truncate(limit * 2**30 + 1)
    assert_refused(f"limit is {limit} GiB", f"z.{suffix}")
    Path(f"z.{suffix}").unlink()


def test_a_compressed_column_counts_at_its_full_size(monkeypatch):
    pq.write_table(pa.table({"z": [[0.0] * 512] * 64}), "z.parquet")
    monkeypatch.setattr(arrow, "MAPPED_LIMIT", 2**16)
    assert_refused("Decompressed, the column is too large", "z.parquet")


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [("z.parquet", "pyarrow", "arrow"), ("z.arrow", "pyarrow", "arrow"), ("z.h5", "h5py", "hdf5")],
)
def test_a_missing_extra_names_the_install_command(monkeypatch, name, package, extra):
    Path(name).write_bytes(b"data")
    monkeypatch.setitem(sys.modules, package, None)
    assert_refused(f'pip install "uniformity-monitor[{extra}]"', name)


@pytest.mark.parametrize(
    ("name", "key", "write"),
    [
        ("z.npz", "y", lambda p: np.savez(p, z=Z, y=LABELS)),
        ("z.pt", "y", lambda p: torch.save({"z": T, "y": torch.tensor(LABELS)}, p)),
        ("z.pt", "y", lambda p: torch.save({"z": T, "y": LABELS.tolist()}, p)),
        ("z.safetensors", "y", lambda p: save_file({"z": T, "y": torch.tensor(LABELS)}, p)),
        ("z.h5", "val/y", lambda p: save_hdf5(p, z=Z, y=LABELS.astype("S").astype(object))),
        ("z.csv", "y", lambda p: pd.DataFrame(Z).assign(y=LABELS + 0.5).to_csv(p)),
        ("z.txt", "9", lambda p: np.savetxt(p, np.c_[Z, LABELS])),
    ],
)
def test_labels_from_a_key_or_a_column(name, key, write):
    write(name)
    Path("y").mkdir()
    assert_reports(LABELLED, name, "--labels", key)
    assert_refused("'nope' does not exist", name, "--labels", "nope")


def test_labels_that_do_not_fit():
    np.save("z.npy", Z)
    np.savez("z.npz", z=Z, hot=np.eye(4)[LABELS], few=LABELS[:9])
    save("z.parquet", z=ROWS, hot=np.eye(4, dtype=int)[LABELS].tolist(), gap=[None, *"a" * 63])
    assert_refused("does not exist", "z.npy", "--labels", "y")
    assert_refused("each of 64 rows", "z.npz", "--key", "z", "--labels", "few")
    assert_refused("no label in row 1", "z.parquet", "--labels", "gap")
    for name in ("z.npz", "z.parquet"):
        assert_refused("argmax", name, "--key", "z", "--labels", "hot")


def test_blank_lines_and_a_title_around_a_column_of_vectors():
    lines = pd.DataFrame({"y": LABELS, "z": ROWS}).to_csv(sep=";").splitlines()
    save_lines("z.csv", ["Run 7", "", *lines[:9], "", ";;", *lines[9:], ""])
    assert_reports(LABELLED, "z.csv", "--labels", "y")
