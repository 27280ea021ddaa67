"""A short view of a long history, so that a rule's cost and patience do not depend on cadence."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

from uniformity_monitor.report import Report

_STEPS_APART = 20
_STEPS_FOR_AN_EPOCH = 200
_RECENT = 24
_GROWTH = 1.1
_HOLD = 3
_RISE = 1.05
_RISE_WINDOW = 8


@dataclass(frozen=True)
class Timeline:
    """The recent checks, after a log-spaced sample of the older ones.

    Entries are in different epochs or 20 steps apart, so that frequent checks do not make a
    passing dip look like a lasting one.

    Attributes:
        reports: The entries, oldest first. The last is the latest check.
        positions: The index of each in the history.
    """

    reports: list[Report]
    positions: list[int]

    @classmethod
    def of(cls, history: Sequence[Report], keep: Callable[[Report], bool], span: int) -> Timeline:
        """The timeline of the reports that pass `keep`, with no gap in the last `span` entries."""
        backwards = _spaced(history, reversed(range(len(history))))
        recent = list(islice(backwards, max(span, _RECENT)))[::-1]
        first = history[recent[0]]
        older = [i for i in _spaced(history, _log_spaced(recent[0])) if _apart(history[i], first)]
        positions = [i for i in older + recent if keep(history[i])]
        return cls([history[i] for i in positions], positions)

    def values(self, metric: str) -> list[float]:
        """One metric at each entry."""
        return [report.metrics[metric] for report in self.reports]

    def checks(self, entries: int) -> int:
        """How many checks of the history the last `entries` entries span."""
        return self.positions[-1] - self.positions[-max(entries, 1)] + 1

    def age(self, entry: int = -1) -> int:
        """The checks up to and including an entry, counting at most one an epoch or 200 steps."""
        first, report = self.reports[0], self.reports[entry]
        checks = self.positions[entry] - self.positions[0]
        if report.epoch is None or first.epoch is None or report.step is None or first.step is None:
            return 1 + checks
        by_steps = (report.step - first.step) // _STEPS_FOR_AN_EPOCH
        return 1 + min(checks, max(report.epoch - first.epoch, by_steps))


def held(values: Sequence[float]) -> list[float]:
    """The level that each value and the two before it all reach, so that a spike sets none."""
    return [min(values[max(end - _HOLD, 0) : end]) for end in range(1, len(values) + 1)]


def is_rising(values: Sequence[float], window: int = _RISE_WINDOW) -> bool:
    """Whether the last value has come up from its recent low."""
    return values[-1] > _RISE * min(values[-window:])


def streak(flags: Sequence[bool]) -> int:
    """How many of the last flags are set."""
    return sum(takewhile(bool, reversed(flags)))


def latest(history: Sequence[Report], bad: Callable[[Report], bool], most: int) -> int:
    """How many of the latest checks in a row are bad, counting no further than `most`."""
    return sum(1 for _ in takewhile(bad, islice(reversed(history), most)))


def _spaced(history: Sequence[Report], positions: Iterable[int]) -> Iterator[int]:
    last = None
    for position in positions:
        if last is None or _apart(history[position], last):
            last = history[position]
            yield position


def _apart(a: Report, b: Report) -> bool:
    if a.step is None or b.step is None or a.step == b.step or a.epoch != b.epoch:
        return True
    return abs(a.step - b.step) >= _STEPS_APART


def _log_spaced(end: int) -> Iterator[int]:
    position = 0
    while position < end:
        yield position
        position = max(position + 1, int(position * _GROWTH))
