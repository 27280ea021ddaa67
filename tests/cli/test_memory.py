"""`inspect` under a limit on the address space, as `ulimit -v` sets on many clusters."""

import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import safetensors.numpy
import torch
from click.testing import CliRunner

from uniformity_monitor.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")

# Each pair of files gets a process of its own. The small one loads the libraries, and the large
# one, of 64 MiB, is then read with 24 MiB to spare.
PROGRAM = """
import json, os, resource, sys
from click.testing import CliRunner
from uniformity_monitor.cli import main
import uniformity_monitor._measure.analysis

for small, large in json.loads(sys.argv[1]):
    if os.fork():
        os.wait()
        continue
    CliRunner().invoke(main, ["inspect", *small])
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (used + 24 * 2**20, hard))
    result = CliRunner().invoke(main, ["inspect", *large])
    print(json.dumps([large[-1], result.exit_code, result.stderr]), flush=True)
    os._exit(0)
"""


def save_in_each_format(folder, z):
    folder.mkdir()
    table = pa.table({"embedding": pa.FixedSizeListArray.from_arrays(z.ravel(), z.shape[1])})
    np.save(folder / "z.npy", z)
    np.savez_compressed(folder / "z.npz", z=z)
    torch.save(torch.from_numpy(z), folder / "z.pt")
    torch.save(torch.from_numpy(z), folder / "z.pth", _use_new_zipfile_serialization=False)
    safetensors.numpy.save_file({"z": z}, folder / "z.safetensors")
    with h5py.File(folder / "z.h5", "w") as file:
        file.create_dataset("z", data=z, chunks=z.shape, compression="gzip")
    pyarrow.parquet.write_table(table, folder / "z.parquet")
    pyarrow.feather.write_feather(table, folder / "z.arrow", compression="uncompressed")
    pyarrow.feather.write_feather(table, folder / "z.feather", chunksize=len(z))
    lengths = np.full((len(z), 1), z.shape[1], "<i4").view("<f4")
    np.hstack([lengths, z]).tofile(folder / "z.fvecs")
    row = ",".join(map(str, z[0]))
    (folder / "z.csv").write_text(f"{row}\n" * len(z))
    (folder / "z.jsonl").write_text(f"[{row}]\n" * len(z))
    return [[str(path)] for path in sorted(folder.iterdir())]


@pytest.mark.slow
def test_a_sound_file_of_any_format_is_not_called_damaged():
    small, large = (
        save_in_each_format(Path(name), np.full((rows, 64), 0.5, np.float32))
        for name, rows in (("small", 50), ("large", 2**18))
    )
    np.save("y.npy", np.zeros(2**23))
    pairs = [*zip(small, large, strict=True), (small[0], [*small[0], "--labels", "y.npy"])]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, json.dumps(pairs)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(results) == len(pairs), done.stderr
    for name, code, message in results:
        assert (name, code) == (name, 2)
        assert "not enough memory" in message, (name, message)
        assert "ulimit -v" in message, (name, message)


def test_a_damaged_chunk_is_still_called_damaged():
    with h5py.File("z.h5", "w") as file:
        data = file.create_dataset("z", (50, 8), "f4", chunks=(50, 8), compression="gzip")
        data.id.write_direct_chunk((0, 0), b"not gzip")
    result = CliRunner().invoke(main, ["inspect", "z.h5"])
    assert (result.exit_code, "damaged" in result.stderr) == (2, True)
