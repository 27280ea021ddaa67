"""python -m benchmarks.wide train | score"""

from pathlib import Path

from benchmarks.records import commands
from benchmarks.wide import store
from benchmarks.wide.runs import RUNS, Run
from benchmarks.wide.score import summary


def record(path: Path, run: Run) -> None:
    from benchmarks.wide.train import train

    store.append(path, run.name, train(run))


main = commands(
    "The benchmark of high ranks. Training downloads two encoders.", RUNS, store, record, summary
)

if __name__ == "__main__":
    main()
