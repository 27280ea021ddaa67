"""The runs whose backbones are recorded. They are among those of the suite `scratch`."""

from benchmarks.scratch.runs import labelled, last_seen

SPLITS = {
    "Test": labelled("test"),
    "Tuning": [run for run in (*labelled("tune"), *last_seen()) if run.label == "healthy"],
}
RUNS = [run for runs in SPLITS.values() for run in runs]
