"""One layer's reports as rules get them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from uniformity_monitor.report import Report
from uniformity_monitor.rules._course import Course, advance


class History(list[Report]):
    """A list of the checks that also knows the baseline, and folds each report only once."""

    def __init__(self, reports: Iterable[Report] = (), baseline: Report | None = None) -> None:
        super().__init__(reports)
        self.baseline = baseline
        self._courses: dict[int, list[Course]] = {}

    @staticmethod
    def of(reports: Sequence[Report]) -> History:
        return reports if isinstance(reports, History) else History(reports)

    def course(self, warmup: int) -> Course:
        courses = self._courses.setdefault(warmup, [])
        for index in range(len(courses), len(self)):
            courses.append(
                advance(courses[-1] if courses else None, self[index], self.baseline, warmup)
            )
        return courses[len(self) - 1]

    def up_to(self, end: int) -> History:
        earlier = History(self[:end], self.baseline)
        earlier._courses = self._courses
        return earlier

    def only(self, keep: Callable[[Report], bool]) -> History:
        baseline = self.baseline if self.baseline and keep(self.baseline) else None
        return History(filter(keep, self), baseline)
