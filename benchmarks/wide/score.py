"""Replay the default rules on the recorded runs, as four kinds of monitor would see them."""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.outcomes import HEADER, LABELS, VIEWS, Rates, judge, without
from benchmarks.wide.runs import RUNS
from uniformity_monitor import Report

Recorded = Mapping[str, Sequence[Report]]

HIDDEN = {
    "two views": LABELS,
    "one view": (*LABELS, *VIEWS),
    "two views and labels": (),
    "one view and labels": VIEWS,
}
"""What each kind of monitor cannot measure."""


def rates(recorded: Recorded, split: str, given: str) -> Rates:
    return Rates.of(
        [
            judge(run.name, without(recorded[run.name], *HIDDEN[given]), run.onset)
            for run in RUNS
            if run.split == split
        ]
    )


def summary(recorded: Recorded) -> Iterator[str]:
    """The benchmark's results, as lines of Markdown."""
    found = {
        f"{title}, {given}": rates(recorded, split, given)
        for split, title in (("test", "Test"), ("tune", "Tuning"))
        for given in HIDDEN
    }
    yield from HEADER
    yield from (each.row(title) for title, each in found.items())
    for title, each in found.items():
        errors = {"False stop": each.false_stops, "Not stopped": each.misses, "Green": each.green}
        for error, names in errors.items():
            for name in names:
                ranks = [report.metrics["centred_effective_rank"] for report in recorded[name]]
                fall = f"from a rank of {max(ranks):.0f} to {ranks[-1]:.3g}"
                yield f"- {error}. {title}: {name}, {fall}"
