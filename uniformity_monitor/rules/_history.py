"""One layer's reports as the rules get them, with cached state so that a check takes fixed time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import LAYER_ID, ROLLED_BACK
from uniformity_monitor._core.position import is_from_training
from uniformity_monitor.rules._readings import rows_seen

LOOK_BACK = 8
"""How many checks back a rule can be evaluated without folding the history again."""
_MOST_ROWS = 1.5

_State = TypeVar("_State")
_Key = TypeVar("_Key", bound=Hashable)


class History(list[Measurement]):
    """A list of reports that also holds the baseline, and caches each fold over the reports."""

    def __init__(
        self,
        reports: Iterable[Measurement] = (),
        baseline: Measurement | None = None,
        folds: dict[Hashable, deque[tuple[int, Any]]] | None = None,
    ) -> None:
        super().__init__(reports)
        self.baseline = baseline
        self._folds = {} if folds is None else folds
        """The latest states of each fold, each with the number of reports that it covers."""

    @staticmethod
    def of(reports: Sequence[Measurement]) -> History:
        return reports if isinstance(reports, History) else History(reports)

    def folded(
        self,
        key: _Key,
        step: Callable[[_Key, _State | None, Measurement, Measurement | None], _State],
    ) -> _State:
        """Fold `step(key, state, report, baseline)` over the reports, which must not be empty."""
        states = self._folds.setdefault((key, step), deque(maxlen=LOOK_BACK))
        done, state = next((each for each in reversed(states) if each[0] <= len(self)), (0, None))
        for index in range(done, len(self)):
            state = step(key, state, self[index], self.baseline)
            if not states or states[-1][0] == index:
                states.append((index + 1, state))
        return state  # type: ignore[return-value]

    def up_to(self, end: int) -> History:
        return History(self[:end], self.baseline, self._folds)


class Track:
    """Follows a growing list of reports, and keeps apart those that cannot be compared.

    A rank depends on N and d, and a report with no epoch and no step comes from other data.
    """

    def __init__(
        self,
        reports: Sequence[Measurement],
        baseline: Measurement | None,
        *,
        skips_undone: bool = True,
    ) -> None:
        self.reports, self.baseline, self._skips_undone = reports, baseline, skips_undone
        self._kinds: list[History] = []
        self._places: list[tuple[History, int]] = []
        self._judged = History(baseline=baseline)

    def history(self) -> History:
        """Return the reports comparable with the fit's latest, or else the latest evaluation's."""
        for report in self.reports[len(self._places) :]:
            if self._skips_undone and is_undone(report):
                self._places.append((History([report]), 0))
                continue
            kind = self._kind_of(report)
            self._places.append((kind, len(kind)))
            kind.append(report)
            if is_from_training(report) or not (
                self._judged and is_from_training(self._judged[-1])
            ):
                self._judged = kind
        return self._judged

    def refresh(self, index: int) -> None:
        """Pick up the report at `index`, which was replaced by one with the same metrics."""
        if index < len(self._places):
            kind, place = self._places[index]
            kind[place] = self.reports[index]

    def _kind_of(self, report: Measurement) -> History:
        kind = next((kind for kind in self._kinds if _continues(kind, report)), None)
        if kind is None:
            comparable = self.baseline is not None and _are_alike(self.baseline, report)
            kind = History(baseline=self.baseline if comparable else None)
            self._kinds.append(kind)
        return kind


def is_undone(report: Measurement) -> bool:
    """Return whether a rollback has undone the weights that the report is of."""
    return ROLLED_BACK in report.reference


def _continues(kind: History, report: Measurement) -> bool:
    # The first reports may be from before a step was traced, and then say nothing of their layer.
    return _are_alike(kind[0], report) and are_of_one_layer(kind[-1], report)


def _are_alike(first: Measurement, second: Measurement) -> bool:
    fewer, more = sorted(map(rows_seen, (first, second)))
    same_kind = first.dim == second.dim and is_from_training(first) == is_from_training(second)
    return same_kind and are_of_one_layer(first, second) and more <= _MOST_ROWS * fewer


def are_of_one_layer(first: Measurement, second: Measurement) -> bool:
    """Return False if training has moved to another tensor between two reports of one key."""
    return (
        len({each.reference[LAYER_ID] for each in (first, second) if LAYER_ID in each.reference})
        < 2
    )
