"""A report with its parts."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from uniformity_monitor._measure.parts.classes import recalls
from uniformity_monitor._measure.parts.clumps import clump_metrics, probe
from uniformity_monitor._measure.parts.groups import measure_groups, worst_of
from uniformity_monitor._measure.parts.members import Members, describe, packed
from uniformity_monitor._measure.parts.tokens import token_metrics
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor.functional._stack import Stack
from uniformity_monitor.report import Report


def parts_on_the_device(statistics: Statistics) -> tuple[Stack, dict[str, Tensor]]:
    """The rows that the parts are of, and values for the host."""
    stack, values = describe(statistics)
    values |= probe(stack, values["order"], values["members"])
    pairs, groups = statistics.pairs, statistics.groups_of_pairs
    if groups.seen == pairs.seen > 1:
        values["groups_of_pairs"] = packed(groups.batches(pairs.room(statistics.capacity))[0])
    if statistics.tokens is not None:
        values["tokens"] = statistics.tokens
    return stack, values


def with_parts(
    report: Report, stack: Stack, host: Mapping[str, Tensor], names: Mapping[int, str]
) -> Report:
    """`names` are those of the groups."""
    members = Members.of(host)
    metrics, reference = clump_metrics(host, members, report.metrics["spread"])
    groups = measure_groups(stack, members, host, names)
    metrics |= worst_of(groups)
    if "tokens" in host:
        metrics |= token_metrics(host["tokens"].numpy())
    return replace(
        report,
        metrics={**report.metrics, **metrics},
        reference={**report.reference, **reference},
        groups=groups,
        classes=recalls(host, members),
    )
