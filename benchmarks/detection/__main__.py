"""python -m benchmarks.detection train | score"""

from pathlib import Path

from benchmarks.detection import store
from benchmarks.detection.score import summary
from benchmarks.records import commands
from benchmarks.scratch.runs import RUNS, Run
from benchmarks.scratch.train import train


def record(path: Path, run: Run) -> None:
    store.append(path, run.name, train(run))


main = commands("The collapse-detection benchmark.", RUNS, store, record, summary)

if __name__ == "__main__":
    main()
