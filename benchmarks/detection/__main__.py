"""python -m benchmarks.detection train | score"""

from pathlib import Path

from benchmarks.detection import store
from benchmarks.detection.runs import RUNS, Run
from benchmarks.detection.score import summary
from benchmarks.detection.train import train
from benchmarks.records import commands


def record(path: Path, run: Run) -> None:
    store.append(path, run.name, train(run))


main = commands("The collapse-detection benchmark.", RUNS, store, record, summary)

if __name__ == "__main__":
    main()
