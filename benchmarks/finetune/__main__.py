"""python -m benchmarks.finetune train | score"""

from dataclasses import replace
from pathlib import Path

from benchmarks.finetune import store
from benchmarks.finetune.runs import RUNS, Run
from benchmarks.finetune.score import Recording, summary
from benchmarks.records import commands, with_weight_spike
from uniformity_monitor import analyze


def record(path: Path, run: Run) -> None:
    from benchmarks.finetune.encoders import load
    from benchmarks.finetune.train import train

    checks = list(train(run))
    reports = [replace(analyze(c.z, c.z2, labels=c.labels), epoch=0, step=c.step) for c in checks]
    reports[0] = with_weight_spike(reports[0], load(run.encoder))
    outcomes = [check.outcome for check in checks]
    store.append(path, run.name, Recording(reports, outcomes))


main = commands(
    "The fine-tuning benchmark. Training downloads five encoders.", RUNS, store, record, summary
)

if __name__ == "__main__":
    main()
