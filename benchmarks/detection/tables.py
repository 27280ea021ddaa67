"""Each suite's results as lines of Markdown: a table, and then the runs that were misjudged."""

from collections.abc import Iterator, Sequence

from benchmarks.backbones import runs as backbones
from benchmarks.detection import score
from benchmarks.detection.score import LearningRates
from benchmarks.detection.store import Recorded
from benchmarks.finetune import runs as finetune
from benchmarks.parts import runs as parts
from benchmarks.scratch import runs as scratch
from uniformity_monitor._core.alert import without_advice

_SPLITS = {"test": "Test", "tune": "Tuning"}
_COLUMNS = (
    "Runs",
    "False stops",
    "Healthy runs warned",
    "Collapsing runs stopped",
    "Median delay",
    "Collapsed runs that end green",
)
_FINETUNE_COLUMNS = (
    "Runs",
    "Good stopped",
    "Good warned",
    "Lost stopped",
    "Median delay",
    "Training saved",
    "Lost runs that end green",
)


def scratch_table(recorded: Recorded) -> Iterator[str]:
    def learning_rates_of(runs: Sequence[scratch.Run], **options: str) -> LearningRates:
        return LearningRates.of(score.scratch_outcomes(recorded, runs, **options))

    test = scratch.labelled("test")
    new = [run for run in test if run.method in scratch.NEW_METHODS]
    healthy = [run for run in test if run.label == "healthy"]
    trained = {
        "Test": learning_rates_of(test),
        "Test, new methods only": learning_rates_of(new),
        "Test, one view": learning_rates_of(test, given="one view"),
        "Test, healthy backbones that may stop the run": learning_rates_of(
            healthy, layer="backbone"
        ),
        "Last seen seeds": learning_rates_of(scratch.last_seen()),
        "All seen seeds": learning_rates_of(scratch.labelled("seen")),
        "Tuning": learning_rates_of(scratch.labelled("tune")),
    }
    scripted = LearningRates.of(score.scripted_outcomes())
    yield _header(*_COLUMNS)
    for title, rates in {**trained, "Scripted": scripted}.items():
        yield rates_row(title, rates)
    for metric in score.THRESHOLD_METRICS:
        choices = score.threshold_rates(recorded, test, metric)
        best = min(choices, key=lambda t: len(choices[t].false_stops) + len(choices[t].misses))
        safe = max(t for t in choices if not choices[t].false_stops)
        yield rates_row(f"Test, {metric} < {best:.2g} (fewest errors)", choices[best])
        yield rates_row(f"Test, {metric} < {safe:.2g} (no false stop)", choices[safe])

    for title, rates in trained.items():
        yield from _listing(f"False stops. {title}", rates.false_stops, recorded)
        yield from _listing(f"Ends green. {title}", rates.green, recorded)
    for title in _SPLITS.values():
        yield from _listing(f"Misses. {title}", trained[title].misses, recorded)
    yield from _listing("Errors. Scripted", scripted.false_stops + scripted.misses, {})
    ambiguous = score.scratch_outcomes(
        recorded, [r for r in scratch.RUNS if r.label == "ambiguous"]
    )
    for title, stopped in (("stopped", True), ("not stopped", False)):
        names = [o.name for o in ambiguous if (o.stopped is not None) == stopped]
        yield from _listing(f"Ambiguous, {title}", names, recorded)


def finetune_table(recorded: Recorded) -> Iterator[str]:
    yield _header(*_FINETUNE_COLUMNS)
    for split, title in _SPLITS.items():
        for name, judge in score.JUDGES.items():
            rates, saved = score.finetune_rates(recorded, split, judge)
            yield _row(
                f"{title}: {name}",
                f"{len(rates.false_stops)} of {rates.healthy}",
                f"{rates.warned} of {rates.healthy}",
                f"{len(rates.delays)} of {rates.collapsing}",
                rates.median_delay,
                f"{saved:.0%}",
                f"{len(rates.green)} of {rates.collapsed}",
            )
    yield "\nErrors, and the runs between the cut-offs:"
    for run in finetune.RUNS:
        scores = recorded[run.name].task_scores
        outcome = score.by_the_rules(run.name, recorded[run.name].reports, None)
        warned, stopped = outcome.warned is not None, outcome.stopped is not None
        label = finetune.label(scores)
        if {"good": warned, "lost": not stopped, "between": True}[label]:
            verdict = "stopped" if stopped else "warned" if warned else "quiet"
            yield f"- {run.name}: {label}, kept {scores[-1] / scores[0]:.0%}, {verdict}"


def wide_table(recorded: Recorded) -> Iterator[str]:
    found = {
        f"{title}, {given}": score.wide_rates(recorded, split, given)
        for split, title in _SPLITS.items()
        for given in score.HIDDEN
    }
    yield _header(*_COLUMNS)
    for title, rates in found.items():
        yield rates_row(title, rates)
    for title, rates in found.items():
        errors = {
            "False stop": rates.false_stops,
            "Not stopped": rates.misses,
            "Green": rates.green,
        }
        for error, names in errors.items():
            for name in names:
                ranks = [r.metrics["centred_effective_rank"] for r in recorded[name].reports]
                fall = f"from a rank of {max(ranks):.0f} to {ranks[-1]:.3g}"
                yield f"- {error}. {title}: {name}, {fall}"


def parts_table(recorded: Recorded) -> Iterator[str]:
    alerts = {run: score.partial_collapse_alerts(recorded[run.name]) for run in parts.RUNS}
    yield _header("Healthy runs", "Number", "Warned", "Stopped")
    for kind in parts.KINDS.values():
        own = [alerts[run] for run in parts.RUNS if run.kind == kind]
        stopped = sum(any(alert.severity == "critical" for alert in each) for each in own)
        yield _row(kind, len(own), sum(map(bool, own)), stopped)
    for run, raised in alerts.items():
        if raised:
            first = raised[0]
            yield f"- {run.name}: [{first.severity}] {first.layer}: {without_advice(first)}"


def backbones_table(recorded: Recorded) -> Iterator[str]:
    found = {
        f"{split}, {given}": score.backbone_outcomes(recorded, runs, given)
        for split, runs in backbones.SPLITS.items()
        for given in score.HIDDEN
    }
    yield _header("Runs", "Healthy runs warned", "Faulty runs warned", "Collapsed backbones warned")
    for title, outcomes in found.items():
        healthy = [o for o in outcomes if o.onset is None]
        faulty = [o for o in outcomes if o.onset is not None]
        collapsed = [o for o in outcomes if o.collapsed]
        yield _row(title, *map(_share_warned, (healthy, faulty, collapsed)))
    for title, outcomes in found.items():
        for o in outcomes:
            if o.onset is None and o.warned is not None:
                yield f"- Warned. {title}: {o.name}"
            elif o.collapsed and o.warned is None:
                yield f"- Missed. {title}: {o.name}"


def _share_warned(outcomes: Sequence[score.Outcome]) -> str:
    return f"{sum(o.warned is not None for o in outcomes)} of {len(outcomes)}" if outcomes else "-"


def rates_row(title: str, rates: LearningRates) -> str:
    return _row(
        title,
        len(rates.false_stops),
        f"{rates.warned} of {rates.healthy}",
        f"{len(rates.delays)} of {rates.collapsing}" if rates.collapsing else "-",
        rates.median_delay,
        f"{len(rates.green)} of {rates.collapsed}" if rates.collapsed else "-",
    )


def _header(*columns: str) -> str:
    return f"{_row(*columns)}\n{'|---' * len(columns)}|"


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _listing(title: str, names: Sequence[str], recorded: Recorded) -> Iterator[str]:
    if names:
        yield f"\n{title}:"
    for name in names:
        last = recorded[name].reports[-1].metrics if name in recorded else None
        ending = last and f"rank {last['centred_effective_rank']:.3g}, spread {last['spread']:.2g}"
        yield f"- {name}" + (f": the projector ends at centred {ending}" if ending else "")
