"""python -m benchmarks.parts train | score"""

from pathlib import Path

from benchmarks.parts import store
from benchmarks.parts.runs import RUNS, Run
from benchmarks.parts.score import summary
from benchmarks.parts.train import train
from benchmarks.records import commands


def record(path: Path, run: Run) -> None:
    store.append(path, run.name, train(run))


main = commands(
    "False alerts of partial collapse. Training downloads two encoders.",
    RUNS,
    store,
    record,
    summary,
)

if __name__ == "__main__":
    main()
