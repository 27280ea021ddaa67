"""The text of `monitor.explain()`: the status, what it rests on, and what a stop would take."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from uniformity_monitor._core.alert import without_advice
from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.message import wrapped
from uniformity_monitor._core.metric_table import (
    CLASSES,
    IGNORES_MEAN,
    IGNORES_SCALE,
    NEEDED_DIMS,
    SUPERVISED,
    warns_only,
)
from uniformity_monitor._core.position import is_from_training, moment
from uniformity_monitor._text.tables import aligned
from uniformity_monitor.rules import Rule
from uniformity_monitor.rules._advice import facts_of
from uniformity_monitor.rules._counting import Count, CountingRule, TableRule
from uniformity_monitor.rules._episodes import FURTHER_LAYER, applies_to, outlook_of
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._lines import TableRow
from uniformity_monitor.rules._readings import RANK
from uniformity_monitor.rules._run_state import RunState
from uniformity_monitor.rules._standing import why_not_healthy
from uniformity_monitor.rules._verdict import RunVerdict, VerdictInputs

_HEADER = ("measure", "now", "reference", "warned", "bad", "state")
_WIDTH = 100


def explanation(
    verdict: RunVerdict,
    inputs: VerdictInputs,
    histories: Mapping[str, History],
    rules: Sequence[Rule],
    *,
    stops: bool,
) -> str:
    """Return the verdict, and then the reasoning on each key. `stops` is `stop_on_collapse`."""
    if not any(histories.values()):
        return "Cannot judge: there has been no check yet."
    lead = str(verdict) + " No run is stopped, since stop_on_collapse is off." * (not stops)
    parts = [_wrapped(lead), *filter(None, [verdict.stop_reason and wrapped(verdict.stop_reason)])]
    for key, history in histories.items():
        # An evaluation is judged alone, so only its alerts apply.
        is_a_fit = bool(history) and is_from_training(history[-1])
        told = {rule.name for rule in rules} if is_a_fit else set()
        notes = [a for a in inputs.standing if a.layer == key and a.rule not in told]
        lines = [*(_reasoning(history, rules) if is_a_fit else ())]
        lines += [_wrapped(without_advice(note)) for note in notes]
        status = inputs.status_of(key)
        # The doubts about a further layer are kept out of the run's verdict, but not out of this.
        if status == "healthy" and why_not_healthy(history):
            status = "cannot_judge"
        heading = f"{key}: {status.replace('_', ' ')}"
        parts.append("\n".join([heading, *(textwrap.indent(line, "  ") for line in lines)]))
    return "\n\n".join(parts)


def _reasoning(history: History, rules: Sequence[Rule]) -> Iterator[str]:
    now = history[-1]
    rules = [rule for rule in rules if applies_to(rule, now)]
    counts = {rule: rule.count(history) for rule in rules if isinstance(rule, TableRule)}
    sentences = [f"Check {len(history)} was at {moment(now.epoch, now.step)}."]
    sentences += [_stage(count.run) for count in counts.values()][:1]
    sentences += [_evidence(now), FURTHER_LAYER * warns_only(now)]
    yield _wrapped(" ".join(filter(None, sentences)))
    rows = [
        _row(row, count, rule.patience)
        for rule, count in counts.items()
        for row in filter(None, rule.rows(count.run))
    ]
    if rows:
        yield aligned([_HEADER, *rows])
    for rule in rules:
        if text := _finding(rule, history):
            is_titled = isinstance(rule, CountingRule)
            yield _wrapped(text if is_titled else f"{rule.name}: {text}")


def _finding(rule: Rule, history: History) -> str:
    try:
        finding = rule(history)
        is_current = not hasattr(rule, "can_judge") or rule.can_judge(history[-1])
    except Exception as error:
        return f"The rule failed with {error!r}."
    if finding is None:
        return ""
    lead = "" if is_current else "Its alert stands, though the measure may now be too low to read. "
    return f"{lead}{facts_of(finding)} {outlook_of(finding, history[-1])}"


def _stage(run: RunState) -> str:
    if not run.has_a_warmup:
        return "The weights are pretrained, so there is no warm-up."
    if run.warmup_reason:
        return f"The warm-up goes on: {run.warmup_reason}."
    return (
        f"The first check after the warm-up was check {run.checks - run.checks_since_warmup + 1}."
    )


def _evidence(report: Measurement) -> str:
    known = report.reference
    classes = f" Classes in the sample: {known[CLASSES]:.0f}." if CLASSES in known else ""
    if NEEDED_DIMS not in known:
        return f"Nothing is known of the loss.{classes}"
    needed = min(round(known[NEEDED_DIMS]), report.dim)
    reads = "labels or targets" if known.get(SUPERVISED) else "no labels"
    mean, scale = ("ignores" if known.get(k) else "reads" for k in (IGNORES_MEAN, IGNORES_SCALE))
    return (
        f"The loss reads {reads} and needs {needed} direction{'s' * (needed != 1)}. It {mean} the "
        f"embeddings' mean and {scale} their scale.{classes}"
    )


def _row(row: TableRow, count: Count, patience: int) -> tuple[str, ...]:
    side = "over" if row.higher_is_worse else "under"
    lowest = 1 if row.metric == RANK else 0
    lines = row.warned, row.bad or 0
    warned, bad = (f"{side} {line:.3g}" if line > lowest else "never" for line in lines)
    reference = f"{row.reference:.3g}" if row.reference else "-"
    state = _state(row, count, patience)
    return row.name, f"{row.value:.3g}", reference, warned, bad, state


def _state(row: TableRow, count: Count, patience: int) -> str:
    problem = count.problems.get(row.name)
    if problem is None and not row.is_past(row.warned):
        return "fine"
    if row.hold:
        return f"no stop {row.hold.text}"
    if problem and problem.is_bad:
        return f"bad check {min(count.bad_checks, patience)} of {patience}"
    if warns_only(count.run.report):
        return "too mild for a warning on this layer"
    return "warned" if row.is_past(row.warned) else f"warned until {row.recovered:.3g}"


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False, break_long_words=False)
