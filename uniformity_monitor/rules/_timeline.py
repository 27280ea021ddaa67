"""A short view of a long history, so that a rule's cost and patience do not depend on cadence."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

from uniformity_monitor.report import Report

MIN_SAMPLES = 32
"""Fewer usable rows than this cannot show a rank."""

_STEPS_APART = 20
_RECENT = 24
_GROWTH = 1.1


@dataclass(frozen=True)
class Timeline:
    """The recent checks, an epoch or 20 steps apart, after a log-spaced sample of older ones.

    Attributes:
        reports: The chosen reports, oldest first. The last is the latest check.
        positions: The index of each in the history.
    """

    reports: list[Report]
    positions: list[int]

    @classmethod
    def of(
        cls, history: Sequence[Report], keep: Callable[[Report], bool], recent: int = 0
    ) -> Timeline:
        """The timeline of the reports that pass `keep`, with at least `recent` recent ones."""
        backwards = _spaced(history, range(len(history) - 1, -1, -1))
        latest = list(islice(backwards, max(recent, _RECENT)))[::-1]
        older = _spaced(history, _log_spaced(latest[0]))
        positions = [i for i in (*older, *latest) if keep(history[i])]
        return cls([history[i] for i in positions], positions)

    def values(self, metric: str) -> list[float]:
        """One metric at each of the chosen checks."""
        return [report.metrics[metric] for report in self.reports]

    def checks(self, entries: int) -> int:
        """How many checks of the history the last `entries` entries span."""
        return self.positions[-1] - self.positions[-entries] + 1


def streak(flags: Sequence[bool]) -> int:
    """How many of the last flags are set."""
    return sum(takewhile(bool, reversed(flags)))


def latest(history: Sequence[Report], bad: Callable[[Report], bool], most: int) -> int:
    """How many of the latest checks in a row are bad, counting no further than `most`."""
    return sum(1 for _ in takewhile(bad, islice(reversed(history), most)))


def can_judge(report: Report) -> bool:
    """Whether the report has enough usable rows, and columns, to show a collapse."""
    return report.n_samples >= MIN_SAMPLES and report.dim > 1


def _spaced(history: Sequence[Report], positions: Sequence[int]) -> Iterator[int]:
    last = None
    for position in positions:
        if last is None or _apart(history[position], last):
            last = history[position]
            yield position


def _apart(a: Report, b: Report) -> bool:
    if a.step is None or b.step is None or a.step == b.step or a.epoch != b.epoch:
        return True
    return abs(a.step - b.step) >= _STEPS_APART


def _log_spaced(end: int) -> list[int]:
    positions, position = [], 0
    while position < end:
        positions.append(position)
        position = max(position + 1, int(position * _GROWTH))
    return positions
