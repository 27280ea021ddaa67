"""Label each recorded fine-tune by its outcome, and score two ways of stopping it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import mean, median

from benchmarks.finetune.runs import GOOD, LOST, RUNS, STEPS, Run
from benchmarks.outcomes import judge
from uniformity_monitor import Report

_PATIENCE = 3


@dataclass(frozen=True)
class Recording:
    """Each list begins with the pretrained encoder."""

    reports: Sequence[Report]
    outcomes: Sequence[float]

    @property
    def kept(self) -> float:
        return self.outcomes[-1] / self.outcomes[0]

    @property
    def label(self) -> str:
        return "good" if self.kept >= GOOD else "lost" if self.kept <= LOST else "between"

    @property
    def onset(self) -> int:
        """The check from which the outcome stayed lost."""
        fine = [i for i, outcome in enumerate(self.outcomes) if outcome > LOST * self.outcomes[0]]
        return fine[-1] + 1


Judge = Callable[[Recording], tuple[int | None, int | None]]
"""Gives the checks, from 1, of the first warning and of the stop."""


def by_the_rules(run: Recording) -> tuple[int | None, int | None]:
    outcome = judge("", run.reports, None)
    warned, stopped = (None if at is None else at + 1 for at in (outcome.warned, outcome.stopped))
    return warned, stopped


def by_early_stopping(run: Recording) -> tuple[int | None, int | None]:
    """Lightning's EarlyStopping at its defaults, on kNN accuracy or else view retrieval."""
    metric = "knn_accuracy" if "knn_accuracy" in run.reports[0].metrics else "view_retrieval"
    best = 1
    for check in range(2, len(run.reports)):
        if run.reports[check].metrics.get(metric, 0) > run.reports[best].metrics.get(metric, 0):
            best = check
        if check - best >= _PATIENCE:
            return check, check
    return None, None


JUDGES: dict[str, Judge] = {
    "These rules": by_the_rules,
    "Early stopping": by_early_stopping,
}


@dataclass(frozen=True)
class Rates:
    good: int
    lost: int
    false_stops: int
    warned: int
    delays: list[int]
    saved: float
    """The share of the lost runs' steps that were not trained."""
    green: int
    """The lost runs that end with nothing said against them, if nothing stops them."""

    @staticmethod
    def of(runs: Sequence[Recording], by: Judge) -> "Rates":
        good = [by(run) for run in runs if run.label == "good"]
        lost = [(run, by(run)[1]) for run in runs if run.label == "lost"]
        return Rates(
            good=len(good),
            lost=len(lost),
            false_stops=sum(stop is not None for _, stop in good),
            warned=sum(warning is not None for warning, _ in good),
            delays=[stop - run.onset for run, stop in lost if stop is not None],
            saved=mean(1 - run.reports[stop].step / STEPS if stop else 0 for run, stop in lost),
            green=sum(_ends_green(run, by) for run, _ in lost),
        )

    def row(self, title: str) -> str:
        delay = f"{median(self.delays):g}" if self.delays else "-"
        return (
            f"| {title} | {self.false_stops} of {self.good} | {self.warned} of {self.good} | "
            f"{len(self.delays)} of {self.lost} | {delay} | {self.saved:.0%} | "
            f"{self.green} of {self.lost} |"
        )


def _ends_green(run: Recording, by: Judge) -> bool:
    """Only these rules have a verdict beside their alerts."""
    return judge("", run.reports, None).ends_green if by is by_the_rules else by(run)[0] is None


def of_split(recorded: Mapping[str, Recording], split: str) -> dict[Run, Recording]:
    return {run: recorded[run.name] for run in RUNS if run.split == split}


def summary(recorded: Mapping[str, Recording]) -> Iterator[str]:
    """The benchmark's results, as lines of Markdown."""
    yield (
        "| Runs | Good stopped | Good warned | Lost stopped | Median delay | Training saved "
        "| Lost runs that end green |"
    )
    yield "|---|---|---|---|---|---|---|"
    for split, title in (("test", "Test"), ("tune", "Tuning")):
        runs = list(of_split(recorded, split).values())
        for name, by in JUDGES.items():
            yield Rates.of(runs, by).row(f"{title}: {name[0].lower()}{name[1:]}")
    yield "\nErrors, and the runs between the cut-offs:"
    for run in RUNS:
        recording = recorded[run.name]
        warned, stopped = by_the_rules(recording)
        wrong = {"good": warned, "lost": not stopped, "between": True}[recording.label]
        verdict = "stopped" if stopped else "warned" if warned else "quiet"
        if wrong:
            yield f"- {run.name}: {recording.label}, kept {recording.kept:.0%}, {verdict}"
