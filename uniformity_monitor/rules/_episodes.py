"""Turn a history into alerts. This is pure, so a run can be replayed under other rules."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal, Protocol, runtime_checkable

from uniformity_monitor._core.alert import Alert, onset_prefix
from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import METRICS, is_joint, warns_only
from uniformity_monitor._core.position import moment
from uniformity_monitor.rules._history import LOOK_BACK, History
from uniformity_monitor.rules._words import problem_of

_ESCALATION = ("warning", "critical")
_USUAL_METRICS = ("effective_rank", "spread")

ONLY_WARNS = "This never stops a run."
FURTHER_LAYER = "This layer never stops a run."


@dataclass(frozen=True)
class Finding:
    """What a rule sees at the latest check.

    Attributes:
        severity: "warning", or "critical" if the run may be stopped for it.
        message: What happened, with the numbers.
        checks: How many of the latest checks the problem has lasted.
        advice: The end of the message that says what to check, if it has one.
        outlook: A sentence on what must still happen before a stop, which a warning adds.
    """

    severity: Literal["warning", "critical"]
    message: str
    checks: int = 1
    advice: str = field(default="", kw_only=True, compare=False, repr=False)
    outlook: str = field(default="", kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.severity not in _ESCALATION:
            raise ValueError(f'severity must be "warning" or "critical", not {self.severity!r}.')


@runtime_checkable
class Rule(Protocol):
    """A named, pure function from one layer's reports, oldest first, to a Finding or None.

    A rule may also have `metrics`, the names of the metrics to quote when a run recovers, and
    `can_judge(report)`, which keeps an episode open through the checks for which it is false.
    With `judges_pairs = True` it also gets the joint reports of two towers, which have few metrics.
    With `judges_further_layers = True` it also gets the layers that a monitor adds by itself, such
    as `backbone`. Its alerts on them are warnings, unless `stop_on_collapse` names the layer.
    """

    @property
    def name(self) -> str: ...

    def __call__(self, history: Any) -> Finding | None:
        """`history` is a sequence of Reports."""


def bad_check(count: int, patience: int) -> str:
    return f"This is bad check {count} of {patience}."


def open_alerts(alerts: Iterable[Alert]) -> list[Alert]:
    """Return the latest alert of each episode that has not ended."""
    latest = {(alert.layer, alert.rule): alert for alert in alerts}
    return [alert for alert in latest.values() if alert.severity != "recovered"]


def require_rules(rules: Iterable[Rule]) -> list[Rule]:
    """Return the rules as a list. Raise unless each is a Rule with a unique name."""
    checked: dict[str, Rule] = {}
    for rule in rules:
        if isinstance(rule, type):
            raise TypeError(f"rules holds the class {rule.__name__}. Pass {rule.__name__}().")
        if not callable(rule) or not isinstance(getattr(rule, "name", None), str):
            raise TypeError(f"{rule!r} is not a rule: it needs a name and __call__(history).")
        if rule.name in checked:
            raise ValueError(f"Two rules are named {rule.name!r}. Remove one, or set its name.")
        checked[rule.name] = rule
    return list(checked.values())


def applies_to(rule: object, report: Measurement) -> bool:
    """Return whether the rule judges this report. It must opt in to pairs and further layers."""
    if warns_only(report) and not getattr(rule, "judges_further_layers", False):
        return False
    return not is_joint(report) or getattr(rule, "judges_pairs", False)


def severity_of(finding: Finding, report: Measurement) -> Literal["warning", "critical"]:
    """Return the severity of the alert that a finding on this report raises."""
    return "warning" if warns_only(report) else finding.severity


def outlook_of(finding: Finding, report: Measurement) -> str:
    """Return the sentence that says where the count stands, or "" once it is complete."""
    if warns_only(report):
        return finding.outlook and FURTHER_LAYER
    return "" if finding.severity == "critical" else finding.outlook


def review(
    layer: str, history: Sequence[Measurement], earlier: Iterable[Alert], rules: Iterable[Rule]
) -> list[Alert]:
    """Return the alerts that the last report of `history` adds to the `earlier` ones."""
    own = [alert for alert in earlier if alert.layer == layer]
    ongoing = {alert.rule: alert for alert in open_alerts(own)}
    alerts = []
    for rule in require_rules(rules):
        if not applies_to(rule, history[-1]):
            continue
        finding, episode = rule(history), ongoing.get(rule.name)
        if finding is None:
            if episode and _has_ended(rule, history, episode, own):
                alerts.append(_recovery(rule, history, episode))
        elif not isinstance(finding, Finding):
            raise TypeError(f"Rule {rule.name!r} must return a Finding or None, not {finding!r}.")
        elif not episode or (episode.severity, severity_of(finding, history[-1])) == _ESCALATION:
            alerts.append(_alert(layer, rule, history, finding, episode))
    return alerts


def restate(episode: Alert, history: Sequence[Measurement], rule: Rule) -> Alert | None:
    """Return an open alert as `rule` would raise it now, or None if the rule finds nothing."""
    finding = rule(history)
    return _alert(episode.layer, rule, history, finding, episode) if finding else None


def _alert(
    layer: str, rule: Rule, history: Sequence[Measurement], finding: Finding, episode: Alert | None
) -> Alert:
    now, first = history[-1], history[-min(max(finding.checks, 1), len(history))]
    since = (episode.since_epoch, episode.since_step) if episode else (first.epoch, first.step)
    facts = finding.message.removesuffix(f" {finding.advice}")
    sentences = [facts, outlook_of(finding, now), finding.advice * (facts != finding.message)]
    return Alert(
        layer=layer,
        rule=rule.name,
        severity=severity_of(finding, now),
        message=onset_prefix(*since) + " ".join(filter(None, sentences)),
        advice=finding.advice,
        held_out=episode.held_out if episode else "",
        epoch=now.epoch,
        step=now.step,
        since_epoch=since[0],
        since_step=since[1],
    )


def _has_ended(
    rule: Rule, history: Sequence[Measurement], episode: Alert, own: list[Alert]
) -> bool:
    """Return whether the episode is over. After a relapse, a warning needs more clear checks.

    That keeps a metric near its threshold from raising and ending alerts in turn.
    """
    if hasattr(rule, "can_judge") and not rule.can_judge(history[-1]):
        return False
    if episode.severity == "critical":
        # An open critical alert stops a run, so it must not outlive its cause.
        return True
    if hasattr(rule, "has_problem") and rule.has_problem(history):
        return False
    relapses = sum(alert.rule == rule.name and alert.severity == "recovered" for alert in own)
    needed = min(4**relapses, LOOK_BACK, len(history))
    return all(rule(History.of(history).up_to(-back)) is None for back in range(1, needed))


def _recovery(rule: Rule, history: Sequence[Measurement], episode: Alert) -> Alert:
    now, alerted = history[-1], (episode.epoch, episode.step)
    then = next(
        (old for old in islice(reversed(history), 1, None) if (old.epoch, old.step) == alerted),
        None,
    )
    if alerted == (None, None):
        then = None
    figures = [
        f"{METRICS[name].label if name in METRICS else name} is {now.metrics[name]:.4g}"
        + (f" (was {then.metrics[name]:.4g})" if then and name in then.metrics else "")
        for name in getattr(rule, "metrics", _USUAL_METRICS)
        if name in now.metrics
    ]
    since = episode.since_epoch, episode.since_step
    began = "" if since == (None, None) else f" that began at {moment(*since)}"
    message = (
        f"The {problem_of(episode)}{began} is over at {moment(now.epoch, now.step)}: "
        f"{', '.join(figures) or f'{now.n_samples} samples were measured'}."
    )
    ended = replace(episode, severity="recovered", message=message, diagnosis="", advice="")
    return replace(ended, epoch=now.epoch, step=now.step)
