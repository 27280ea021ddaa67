"""Replay the default rules, and three baselines, on the recorded and the scripted runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from benchmarks.outcomes import (
    HEADER,
    LABELS,
    VIEWS,
    Outcome,
    Rates,
    checks_of,
    did_collapse,
    judge,
    without,
)
from benchmarks.scratch.runs import NEW_METHODS, RUNS, SEEN_SEEDS, Run
from benchmarks.scratch.scripted import scripted_runs
from uniformity_monitor.report import Report

Recorded = Mapping[str, Mapping[str, Sequence[Report]]]

BASELINES: dict[str, Callable[[Report], float]] = {
    "output std": lambda report: report.metrics["output_std"],
    "RankMe": lambda report: report.metrics["rankme"],
    "effective rank / d": lambda report: report.metrics["effective_rank"] / report.dim,
}
# The baselines get the rules' own patience and warm-up.
_PATIENCE, _WARMUP = 3, 5


def outcomes(recorded: Recorded, runs: Sequence[Run], layer: str = "projector") -> list[Outcome]:
    """The default rules on one layer of each run."""
    histories = [(run, recorded[run.name][layer]) for run in runs]
    return [judge(run.name, history, _onset(run, checks_of(history))) for run, history in histories]


def scripted_outcomes() -> list[Outcome]:
    """The default rules on each scripted history."""
    return [judge(name, history, script.onset) for name, script, history in scripted_runs()]


def labelled(split: str) -> list[Run]:
    """The healthy and the collapsing runs of a split."""
    return [run for run in RUNS if run.split == split and run.label != "ambiguous"]


def last_seen() -> list[Run]:
    """The round before the test's, on which the last release's rules were scored."""
    return [run for run in labelled("seen") if run.seed >= SEEN_SEEDS[-1]]


def single_view(recorded: Recorded) -> Recorded:
    """The projectors as a monitor with neither paired views nor labels would see them."""
    return {
        name: {"projector": without(run["projector"], *LABELS, *VIEWS)}
        for name, run in recorded.items()
    }


def baseline(recorded: Recorded, runs: Sequence[Run], name: str) -> dict[float, Rates]:
    """A baseline's rates on `runs` at every threshold that makes a difference."""
    curves = []
    for run in runs:
        history = checks_of(recorded[run.name]["projector"])
        values = [BASELINES[name](report) for report in history]
        ends = range(_WARMUP - 1, len(values))
        levels = {end: max(values[end + 1 - _PATIENCE : end + 1]) for end in ends}
        onset = _onset(run, history)
        curves.append((run.name, onset, levels, did_collapse(history, onset)))

    def rates(threshold: float) -> Rates:
        found = []
        for run_name, onset, levels, collapsed in curves:
            stop = next((check for check, level in levels.items() if level < threshold), None)
            green = levels[max(levels)] >= threshold
            found.append(Outcome(run_name, onset, stop, stop, collapsed, green))
        return Rates.of(found)

    return {lowest: rates(lowest) for lowest in sorted({min(c[2].values()) for c in curves})}


def summary(recorded: Recorded) -> Iterator[str]:
    """The benchmark's results, as lines of Markdown."""
    test = labelled("test")
    new = [run for run in test if run.method in NEW_METHODS]
    healthy = [run for run in test if run.label == "healthy"]
    real = {
        "Test": Rates.of(outcomes(recorded, test)),
        "Test, new methods only": Rates.of(outcomes(recorded, new)),
        "Test, one view": Rates.of(outcomes(single_view(recorded), test)),
        "Test, healthy backbones": Rates.of(outcomes(recorded, healthy, "backbone")),
        "Last seen seeds": Rates.of(outcomes(recorded, last_seen())),
        "All seen seeds": Rates.of(outcomes(recorded, labelled("seen"))),
        "Tuning": Rates.of(outcomes(recorded, labelled("tune"))),
    }
    scripted = Rates.of(scripted_outcomes())
    yield from HEADER
    yield from (rates.row(title) for title, rates in {**real, "Scripted": scripted}.items())
    for name in BASELINES:
        choices = baseline(recorded, test, name)
        best = min(choices, key=lambda t: len(choices[t].false_stops) + len(choices[t].misses))
        safe = max(t for t in choices if not choices[t].false_stops)
        yield choices[best].row(f"Test, {name} < {best:.2g} (fewest errors)")
        yield choices[safe].row(f"Test, {name} < {safe:.2g} (no false stop)")

    for title, rates in real.items():
        yield from _listing(f"False stops. {title}", rates.false_stops, recorded)
        yield from _listing(f"Ends green. {title}", rates.green, recorded)
    for title in ("Test", "Tuning"):
        yield from _listing(f"Misses. {title}", real[title].misses, recorded)
    yield from _listing("Errors. Scripted", scripted.false_stops + scripted.misses, {})
    ambiguous = outcomes(recorded, [run for run in RUNS if run.label == "ambiguous"])
    for title, stopped in (("stopped", True), ("not stopped", False)):
        names = [o.name for o in ambiguous if (o.stopped is not None) == stopped]
        yield from _listing(f"Ambiguous, {title}", names, recorded)


def _onset(run: Run, history: Sequence[Report]) -> int | None:
    """The first check after the fault."""
    faulty = (i for i, report in enumerate(history) if (report.epoch or 0) >= run.fault_epoch)
    return next(faulty) if run.fault else None


def _listing(title: str, names: Sequence[str], recorded: Recorded) -> Iterator[str]:
    if names:
        yield f"\n{title}:"
    for name in names:
        last = recorded[name]["projector"][-1].metrics if name in recorded else None
        ending = last and f"rank {last['centred_effective_rank']:.3g}, spread {last['spread']:.2g}"
        yield f"- {name}" + (f": the projector ends at centred {ending}" if ending else "")
