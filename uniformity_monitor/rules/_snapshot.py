"""Judge one report on its own, without a history."""

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import SAVED_ROWS, is_joint, warns_only
from uniformity_monitor.rules._advice import (
    CHECK_THE_ORDER,
    SUBTRACT_MEAN,
    USUAL_ADVICE,
    with_advice,
)
from uniformity_monitor.rules._descriptions import (
    describe_chance,
    describe_rank,
    describe_rankme,
    describe_spread,
    describe_views,
)
from uniformity_monitor.rules._episodes import Finding, severity_of
from uniformity_monitor.rules._partial import PartialCollapse, collapsed_part_in
from uniformity_monitor.rules._readings import (
    are_views_unrelated,
    count,
    has_no_tail,
    is_flat,
    is_mostly_mean,
    is_narrow_cone,
    is_point,
    is_spread_out,
    mean_dominates,
    qualities_at_chance,
    separates_classes,
)
from uniformity_monitor.rules._rows import NonFinite, RepeatedRows, TooFewSamples
from uniformity_monitor.rules._table import (
    CompleteCollapse,
    Degraded,
    DimensionalCollapse,
    Misalignment,
)
from uniformity_monitor.rules._unused import UnusedDirections, has_unused_directions, unused_finding


def snapshot_alerts(layer: str, report: Measurement) -> list[Alert]:
    return [
        Alert(
            layer=layer,
            rule=rule,
            severity=severity_of(found, report),
            message=found.message,
            advice=found.advice,
        )
        for rule, found in diagnose(report)
    ]


def diagnose(report: Measurement) -> list[tuple[str, Finding]]:
    """Return each finding with its rule's name. A critical finding means collapsed."""
    if is_joint(report):
        apart = _misaligned(report)
        return [(Misalignment.name, apart)] if apart else []
    found = {
        NonFinite.name: NonFinite(patience=1)([report]),
        CompleteCollapse.name: _complete(report),
        DimensionalCollapse.name: _dimensional(report),
        Misalignment.name: _misaligned(report),
        PartialCollapse.name: _partial(report),
        RepeatedRows.name: RepeatedRows()([report]),
        Degraded.name: _at_chance(report),
        TooFewSamples.name: TooFewSamples()([report]),
    }
    if warns_only(report):
        # The milder findings are usual in a backbone, such as a large mean after a ReLU.
        found = {
            name: finding
            for name, finding in found.items()
            if finding and (finding.severity == "critical" or name == NonFinite.name)
        }
    is_collapsed = any(finding and finding.severity == "critical" for finding in found.values())
    if is_collapsed or found.get(Misalignment.name):
        # Either explains a quality at chance.
        found.pop(Degraded.name, None)
    if not is_collapsed and not found.get(DimensionalCollapse.name):
        found[UnusedDirections.name] = _unused(report)
    return [(name, finding) for name, finding in found.items() if finding]


def _unused(report: Measurement) -> Finding | None:
    if SAVED_ROWS in report.reference:
        return unused_finding(report) if has_unused_directions(report, report.dim) else None
    return UnusedDirections(patience=1)([report])


def _complete(report: Measurement) -> Finding | None:
    numbers, to_check = describe_spread(report), USUAL_ADVICE["complete_collapse"]
    if is_point(report):
        return with_advice("critical", f"Complete collapse: {numbers}.", to_check)
    if is_mostly_mean(report):
        note = "An untrained network looks the same."
        return with_advice("critical", f"Complete collapse: {numbers}. {note}", to_check)
    if mean_dominates(report):
        note = SUBTRACT_MEAN if is_narrow_cone(report) else "That is usual after a ReLU"
        return Finding("warning", f"A shared mean dominates: {numbers}. {note}.")
    return None


def _dimensional(report: Measurement) -> Finding | None:
    if not is_spread_out(report) or separates_classes(report):
        return None
    if is_flat(report) or has_no_tail(report):
        numbers = describe_rank(report) if is_flat(report) else describe_rankme(report)
        facts = f"Dimensional collapse: {numbers}."
        return with_advice("critical", facts, USUAL_ADVICE["dimensional_collapse"])
    if 2 * (dead := count(report, "dead_dims")) >= report.dim:
        return Finding("warning", f"{dead} of {report.dim} dimensions never vary.")
    return None


def _partial(report: Measurement) -> Finding | None:
    part = collapsed_part_in(report)
    if part is None or (part.metric == "point_share" and RepeatedRows()([report])):
        return None
    facts = f"Partial collapse: {part.description}."
    return with_advice("warning", facts, part.to_check or ())


def _misaligned(report: Measurement) -> Finding | None:
    if not are_views_unrelated(report):
        return None
    facts = f"Views are not aligned: {describe_views(report)}."
    return with_advice("warning", facts, USUAL_ADVICE["misalignment"])


def _at_chance(report: Measurement) -> Finding | None:
    if not (metrics := qualities_at_chance(report)):
        return None
    facts = f"Quality is at chance: {describe_chance(report, metrics[0])}."
    return with_advice("warning", facts, CHECK_THE_ORDER)
