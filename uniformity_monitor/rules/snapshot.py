"""The verdict on one matrix, with no history to say where it is heading."""

from __future__ import annotations

from uniformity_monitor.report import Report
from uniformity_monitor.rules import complete, dimensional
from uniformity_monitor.rules._timeline import can_judge
from uniformity_monitor.rules.engine import Finding, Rule
from uniformity_monitor.rules.rows import NonFinite, TooFewSamples


def diagnose(report: Report) -> list[tuple[str, Finding]]:
    """Each diagnosis that applies, by its rule's name. A critical one means collapsed."""
    rules: list[Rule] = [NonFinite(patience=1), TooFewSamples()]
    found = [(rule.name, finding) for rule in rules if (finding := rule([report]))]
    spread, rank = report.metrics["spread"], report.metrics[dimensional.RANK]
    if complete.is_point(report) or (can_judge(report) and spread < 0.05):
        message = f"Complete collapse: spread is {spread:.2g}. {complete.ADVICE}"
        found.append(("complete_collapse", Finding("critical", message)))
    elif can_judge(report) and rank < min(2.5, report.dim / 2):
        message = f"Dimensional collapse: the centred effective rank is {rank:.3g}."
        found.append(("dimensional_collapse", Finding("critical", message)))
    return found
