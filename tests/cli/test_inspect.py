"""`inspect`: its formats, its output and its exit codes."""

import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

from uniformity_monitor import Report, analyze
from uniformity_monitor.cli import _inspection as inspection
from uniformity_monitor.cli import main

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(64, 8)).astype(np.float32)
Z2 = Z + RNG.normal(scale=0.1, size=Z.shape).astype(np.float32)
T = torch.from_numpy(Z)
LABELS = np.arange(64) % 4


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def inspect(*arguments):
    return CliRunner().invoke(main, ["inspect", *arguments])


def assert_reports(expected, *arguments):
    result = inspect(*arguments, "--json")
    assert result.exit_code == 0, result.output
    report = Report.from_json(result.stdout)
    assert (report.n_samples, report.dim) == (expected.n_samples, expected.dim)
    assert dict(report.metrics) == pytest.approx(dict(expected.metrics), abs=1e-6)


def assert_refused(cause, *arguments):
    result = inspect(*arguments)
    assert (result.exit_code, result.stdout) == (2, ""), result.output
    assert cause in result.stderr


def npy_header(shape):
    file = io.BytesIO()
    description = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, description)
    return file.getvalue()


def deflated(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


WRITERS = {
    "plain.npy": lambda path: np.save(path, Z),
    "big-endian.npy": lambda path: np.save(path, Z.astype(">f8")),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(Z)),
    "long.npy": lambda path: np.save(path, Z.astype(np.longdouble)),
    "pooled.npy": lambda path: np.save(path, Z[:, :, None, None]),
    "labelled.npz": lambda path: np.savez(path, y=LABELS[:, None], z=Z, about={"run": 1}),
    "compressed.npz": lambda path: np.savez_compressed(path, Z),
    "parameter.pt": lambda path: torch.save(torch.nn.Parameter(T), path),
    "nested.pth": lambda path: torch.save({"epoch": 3, "out": [{"z": T, "y": T[0]}]}, path),
    "legacy.pt": lambda path: torch.save(T, path, _use_new_zipfile_serialization=False),
    "deflated.pt": lambda path: (torch.save(T, path), deflated(path)),
    "sparse.PT": lambda path: torch.save(T.to_sparse(), path),
    "z.safetensors": lambda path: save_file({"z": T, "y": torch.arange(64)}, path),
    "z.tsv": lambda path: np.savetxt(path, np.c_[LABELS, Z], delimiter="\t"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_report_of_analyze(name):
    WRITERS[name](name)
    assert_reports(analyze(Z), name)


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_refused(name):
    WRITERS[name](name)
    content = Path(name).read_bytes()
    for length in (len(content) - 30, len(content) // 2 - 30):
        Path(name).write_bytes(content[:length])
        assert_refused("truncated", name)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8, torch.int64])
def test_narrow_and_whole_types_are_numbers(dtype):
    z = (T * 20).to(dtype)
    torch.save(z, "z.pt")
    save_file({"z": z}, "z.safetensors")
    np.save("z.npy", z.float().numpy() if dtype == torch.bfloat16 else z.numpy())
    for name in ("z.pt", "z.safetensors", "z.npy"):
        assert_reports(analyze(z.double()), name)


def test_blocks_do_not_change_the_report(monkeypatch):
    monkeypatch.setattr(inspection, "_BLOCK_VALUES", 7 * 8)
    np.save("a.npy", Z)
    np.savetxt("b.csv", Z2, delimiter=",")
    assert_reports(analyze(Z, Z2), "a.npy", "--second-view", "b.csv")


def test_keys():
    np.savez("z.npz", first=Z, second=Z2, labels=LABELS)
    np.savez("other.npz", first=Z2, second=Z)
    np.save("z.npy", Z[:40])
    assert_reports(analyze(Z2), "z.npz", "--key", "second")
    assert_reports(analyze(Z, Z2), "z.npz", "--key", "first", "--second-key", "second")
    assert_reports(analyze(Z, Z2), "z.npz", "--key", "first", "--second-view", "other.npz")
    assert_refused("--key: 'first' (float32, shape (64, 8)), 'second'", "z.npz")
    assert_refused("no key 'third'", "z.npz", "--key", "third")
    assert_refused("not an N×d matrix", "z.npz", "--key", "labels")
    assert_refused("--second-key", "z.npz", "--key", "first", "--second-view", "z.npz")
    assert_refused("(64, 8) and (40, 8)", "z.npz", "--key", "first", "--second-view", "z.npy")
    assert_refused("no keys", "z.npy", "--key", "first")
    assert_refused("for tables", "z.npy", "--drop", "1")


@pytest.mark.parametrize(
    ("z", "code", "verdict"),
    [
        (Z, 0, "healthy"),
        (Z[:5], 0, "cannot judge"),
        (1 + 1e-4 * Z, 1, "collapsed"),
        (np.outer(Z[:, 0], Z[0]), 1, "collapsed"),
        (0 * Z, 1, "collapsed"),
        (np.nan * Z, 1, "collapsed"),
    ],
)
def test_the_verdict_and_its_exit_code(z, code, verdict):
    np.save("z.npy", z)
    text, machine = inspect("z.npy", "--plot", "z.png"), inspect("z.npy", "--json")
    assert text.exit_code == machine.exit_code == code, text.output
    assert f"Verdict: {verdict}" in text.stdout
    assert "effective_rank" in text.stdout
    assert "effective_rank" in json.loads(machine.stdout)["metrics"]
    assert f"Verdict: {verdict}" in machine.stderr
    assert Path("z.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (Z[0], "shape (8,)"),
        (Z.reshape(2, 32, 8), "shape (2, 32, 8)"),
        (Z[:1], "1×8"),
        (Z[:0], "0×8"),
        (Z[:, :0], "64×0"),
        (Z + 1j, "real numbers"),
        (Z.astype(str), "real numbers"),
    ],
)
def test_an_array_that_is_no_matrix_of_numbers(array, cause):
    np.save("z.npy", array)
    np.savez("z.npz", array)
    assert_refused(cause, "z.npy")
    assert_refused(cause, "z.npz")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_objects_are_never_unpickled():
    objects = np.full((2, 2), MakesAFolder())
    np.save("z.npy", objects)
    np.savez("z.npz", objects)
    torch.save({"z": T, "extra": MakesAFolder()}, "z.pt")
    for name in ("z.npy", "z.npz", "z.pt"):
        assert_refused("pickled", name)
    assert not Path("unpickled").exists()


def test_a_container_that_holds_itself():
    items = [T]
    items.append(items)
    torch.save(items, "z.pt")
    assert_reports(analyze(Z), "z.pt")


def test_headers_that_promise_too_much_or_too_little():
    Path("z.npy").write_bytes(npy_header((10**12, 8)) + Z.tobytes())
    assert_refused("promises 32,000,000,000,000 bytes", "z.npy")
    with zipfile.ZipFile("z.npz", "w") as archive:
        archive.write("z.npy")
    assert_refused("promises 32,000,000,000,000 bytes", "z.npz")
    Path("z.npy").write_bytes(2 * (npy_header(Z.shape) + Z.tobytes()))
    assert_refused("followed by more data", "z.npy")
    Path("z.npy").write_bytes(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{")
    assert_refused("4,294,967,295 bytes long", "z.npy")
    Path("z.safetensors").write_bytes((10**15).to_bytes(8, "little") + b"{}")
    assert_refused("damaged", "z.safetensors")


def test_size_limits_come_before_any_reading():
    for shape, cause in (((2**31, 8), "limit is 32 GiB"), ((16_385, 16_385), "16,384")):
        with Path("z.npy").open("wb") as file:
            file.truncate(file.write(npy_header(shape)) + shape[0] * shape[1] * 4)
        assert_refused(cause, "z.npy")
    os.remove("z.npy")

    # The archive's directory says what a bomb's would, without the time to compress one.
    for name, member in (("z.npz", "z.npy"), ("z.pt", "z/data.pkl")):
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(member, npy_header((2**26, 8)) + bytes(2**16))
            archive.getinfo(member).file_size += 2**31 - 2**16
        assert_refused("limit is 1 GiB", name)
    torch.save(T[:1].expand(2**30, 8), "z.pt")
    assert_refused("limit is 1 GiB", "z.pt")


def test_bad_paths():
    np.save("z.npy", Z)
    Path("z.xlsx").write_text("1,2")
    assert_refused("does not exist", "missing.npy")
    assert_refused(".safetensors", "z.xlsx")
    assert_refused("no folder", "z.npy", "--plot", "missing/z.png")
    assert_refused(".png", "z.npy", "--plot", "z.doc")


@pytest.mark.parametrize(("error", "code"), [(RuntimeError, 3), (KeyboardInterrupt, 130)])
def test_a_crash_does_not_look_like_collapse(monkeypatch, error, code):
    def fail(report):
        raise error

    np.save("z.npy", Z)
    monkeypatch.setattr(inspection, "snapshot_status", fail)
    assert inspect("z.npy").exit_code == code


@pytest.mark.parametrize(
    ("arguments", "code"), [(["--help"], 0), (["report", "-h"], 0), (["inspect", "z.npy"], 2)]
)
def test_help_and_refusals_load_no_heavy_library(arguments, code):
    Path("z.npy").write_bytes(npy_header(Z.shape))
    command = [sys.executable, "-X", "importtime", "-m", "uniformity_monitor", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == code
    assert "click" in loaded
    assert not loaded & {"torch", "lightning", "matplotlib", "mlflow"}


def test_a_broken_second_view_is_not_passed_over():
    np.savez("views.npz", z=Z, some=np.where(LABELS[:, None] > 0, Z2, np.nan), none=0 * Z2)
    arguments = "views.npz", "--key", "z", "--second-key"
    assert "16 of 64 samples, which alignment leaves out" in inspect(*arguments, "some").stderr
    assert_refused("64 of 64 samples", *arguments, "none")
    with pytest.warns(RuntimeWarning, match="leaves out 64 of 64 samples"):
        assert "alignment" not in analyze(Z, 0 * Z2).metrics


def test_the_arrays_beside_the_only_matrix_are_named():
    np.savez("both.npz", tokens=np.ones((64, 4, 8)), y=np.eye(4)[LABELS])
    assert "'tokens' (float64, shape (64, 4, 8))" in inspect("both.npz").stderr
