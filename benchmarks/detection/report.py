"""Write the scores as Markdown."""

from collections.abc import Sequence

from benchmarks.detection.score import Judgement, by_kind, misjudged, tally

_COLUMNS = (
    "Kind",
    *("Good", "stopped", "warned", "miswired"),
    *("Lost", "stopped", "green", "miswired", "median delay (checks)"),
    *("Between", "stopped"),
)


def table(judgements: Sequence[Judgement]) -> str:
    """Return a row for each kind of run, and one for all of them."""
    groups = {**by_kind(judgements), "all": judgements}
    rows = [_COLUMNS, ["---"] * len(_COLUMNS), *(_cells(*group) for group in groups.items())]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def errors(judgements: Sequence[Judgement]) -> str:
    """Return a list of the misjudged runs, each with its stop or else its first alert."""
    return "\n".join(
        f"- {each.error}: `{each.run.name}` ({_evidence(each)})" for each in misjudged(judgements)
    )


def _cells(kind: str, judgements: Sequence[Judgement]) -> list[object]:
    good, lost = tally(judgements, "good"), tally(judgements, "lost")
    between = tally(judgements, "between")
    delay = "-" if lost.median_delay is None else f"{lost.median_delay:g}"
    return [
        kind,
        *(good.runs, good.stopped, good.warned, good.miswired),
        *(lost.runs, lost.stopped, lost.green, lost.miswired, delay),
        *(between.runs, between.stopped),
    ]


def _evidence(judgement: Judgement) -> str:
    alert = judgement.stop or next(iter(judgement.alerts), None)
    raised = f"{alert.rule} in {alert.layer} at step {alert.step}" if alert else "no alert"
    return f"{raised}; last status {judgement.status}"
