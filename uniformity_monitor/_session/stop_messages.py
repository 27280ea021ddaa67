"""How a stop is worded: what happened, why, what was saved, and what to run next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.message import Message, sentence, sentences
from uniformity_monitor._core.position import Position, moment, order
from uniformity_monitor._record.record import Record
from uniformity_monitor._session.messages import also, remedy_for, why
from uniformity_monitor._wiring.fault import listed
from uniformity_monitor.rules._episodes import open_alerts
from uniformity_monitor.rules._history import is_undone
from uniformity_monitor.rules._standing import last_healthy, worst_problem
from uniformity_monitor.rules._status import MISWIRED, status_of
from uniformity_monitor.rules._thresholds import POINT_SPREAD
from uniformity_monitor.rules._verdict import training_reports
from uniformity_monitor.rules._words import measured_in, problem_of, subject_of


@dataclass(frozen=True)
class Resuming:
    """What a stop needs to know to say how to go on."""

    command: Callable[[str | None, float | None], str]
    """A function from the healthy checkpoint's path and a safe learning rate to lines of code."""
    keeps_a_checkpoint: bool


def for_a_collapse(
    record: Record, causes: Sequence[Alert], ongoing: Sequence[Alert], resuming: Resuming
) -> Message:
    """`causes` are the critical alerts that stop the run, and `ongoing` all that are open."""
    lead, history = causes[0], record.history_of(causes[0].layer)
    judged = (a for a in ongoing if status_of(a) != "cannot_judge" and a.rule != MISWIRED)
    onset = min(order(alert.since_epoch, alert.since_step) for alert in (*causes, *judged))
    reports = (r for r in training_reports(record.history[lead.layer]) if not is_undone(r))
    before = [r for r in reports if order(r.epoch, r.step) < onset]
    last = last_healthy(before, worst_problem(history, lead.rule))
    began = f"It began at {moment(lead.since_epoch, lead.since_step)}."
    start = record.baseline.get(lead.layer)
    was_a_point = start is not None and start.metrics.get("spread", 1) < POINT_SPREAD
    if was_a_point and lead.rule == "complete_collapse" and last is None:
        began = "It was so before training."
    problems = [problem_of(each) for each in causes[1:] if each.layer == lead.layer]
    subject = listed([*problems, subject_of(lead, "`")])
    return _stop(
        f"Stopped at {moment(history[-1].epoch, history[-1].step)}: {subject}.",
        sentences(sentence(measured_in(lead)), began, also(causes, lead)),
        record,
        lead,
        _saved(record, last, may_be_late=True),
        resuming,
    )


def for_non_finite(record: Record, alert: Alert, resuming: Resuming) -> Message:
    title = f"Stopped at {moment(alert.epoch, alert.step)}: {subject_of(alert, '`')}."
    return _stop(title, measured_in(alert), record, alert, _saved(record), resuming)


def for_the_end(
    record: Record, alert: Alert, found: str, at: Position, resuming: Resuming
) -> Message:
    """Word the `stop_reason` of a fit that ran to its end with non-finite weights."""
    when = "" if at.is_evaluation else f" at {moment(at.epoch, at.step)}"
    title = f"Ended{when} with non-finite weights."
    return _stop(title, found, record, alert, _saved(record), resuming)


def with_refusal(stop: Message, reason: str) -> Message:
    return stop.with_line("Next", f"There is no rollback, since {reason}. {stop.text_of('Next')}")


def _stop(
    title: str, what: str, record: Record, alert: Alert, saved: str, resuming: Resuming
) -> Message:
    diagnosis, kept = record.diagnosis, record.saved
    rate = diagnosis.safe_rate if diagnosis else None
    path = kept.path if kept and kept.is_intact() else None
    lower = f" at a learning rate of {rate:g}" if rate else ""
    command = resuming.command(path, rate)
    if path:
        # Miswired training has shaped the checkpoint too.
        is_miswired = any(each.rule == MISWIRED for each in open_alerts(record.alerts))
        then = f"Then {'train again, or ' * is_miswired}resume{lower}:"
    elif resuming.keeps_a_checkpoint:
        then, command = f"Then train again{lower}.", ""
    else:
        then = f"Then train again{lower}, and keep a checkpoint:"
    to_do = sentences(remedy_for(alert, diagnosis) or "Find and fix the cause.", then)
    lines = [("What", what), ("Why", why(diagnosis)), ("Saved", saved), ("Next", to_do)]
    return Message(title, lines, command)


def _saved(record: Record, last: Measurement | None = None, *, may_be_late: bool = False) -> str:
    """`last` is the last check before any sign of the trouble."""
    kept = record.saved
    if kept is None or not kept.is_intact():
        healthy = f"The last healthy check was at {moment(last.epoch, last.step)}." if last else ""
        return sentences("No checkpoint.", healthy)
    which = "from before training" if kept.step == 0 else f"of {moment(kept.epoch, kept.step)}"
    is_later = not last or order(kept.epoch, kept.step) > order(last.epoch, last.step)
    is_late = may_be_late and is_later and kept.step != 0
    return sentences(
        f"The checkpoint {which} is kept at {kept.path}.",
        "It may show the first signs of collapse." * is_late,
        "monitor.restore(model) loads its weights.",
    )
