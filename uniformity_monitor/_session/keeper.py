"""The one place that holds a run's Record while a Session lasts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.position import Position
from uniformity_monitor._record.record import Record
from uniformity_monitor._session import judging
from uniformity_monitor._session.limits import Limits
from uniformity_monitor._session.planner import Planner
from uniformity_monitor._session.run_logger import RunLogger


class RecordKeeper:
    """Every rank keeps the same Record."""

    def __init__(self, record: Record, planner: Planner, limits: Limits, logger: RunLogger) -> None:
        self.stored = record
        self._planner, self._limits, self._logger = planner, limits, logger

    @property
    def current(self) -> Record:
        """The record, with the keys and the learning-rate limit that are in force now."""
        record, limit, plan = self.stored, self._limits.lr, self._planner.plan
        layers = plan.keys.logged if self._planner.sets or plan.error else record.layers
        rate_limit = (limit.most, limit.peak) if limit else record.rate_limit
        return replace(record, layers=layers, rate_limit=rate_limit)

    def put(self, record: Record) -> None:
        self.stored = record

    def update(self, **changes: Any) -> None:
        self.stored = replace(self.stored, **changes)

    def add_alerts(self, alerts: Sequence[Alert]) -> None:
        self.stored.add(alerts=alerts)
        self._logger.tell(alerts)

    def note_verified(self, at: Position) -> None:
        plan = self._planner.plan
        names = *plan.settings.layers, *plan.further
        verified = {plan.keys.of(name): plan.verified(name) for name in names}
        self.update(verified={**self.stored.verified, **verified})
        self.add_alerts(judging.unverified_alerts(plan, self.stored, at))
