"""Trace a training step again before a check, to find out whether the Plan still holds."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from uniformity_monitor._embed.plan import Plan
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._locate.further import trained_sources
from uniformity_monitor._locate.signature import signature_of
from uniformity_monitor._locate.trace import Trace
from uniformity_monitor._locate.tracer import Tracer
from uniformity_monitor._session.planner import Planner

_SHARE_OF_THE_RUN = 0.001
_FREE_SECONDS = 0.25
"""Tracing may take this long in any run, and after that the share above."""
_SECONDS_PER_OPERATION = 3e-4
"""What tracing adds to an operation or a call. It cannot be timed apart from the step itself."""
_STEPS_TO_CONFIRM = 8
"""Tasks may take turns, so a layer is given up only if this many steps in a row leave it out."""


class Retracer:
    """Traces a step on its own rank. The ranks exchange data only in a check."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._signature: Hashable = None
        """That of the step that the plan was last compared with. If None, nothing is traced."""
        self._tracer: Tracer | None = None
        self._sources: set[str] = set()
        self._trace: Trace | None = None
        self._is_wanted = self._is_overdue = self._has_traced = self._is_changing = False
        self._has_rows = False
        """Whether a batch usually has several rows. Packed texts are always one row."""
        self._steps_without_a_layer = 0
        self._started, self._seconds = time.monotonic(), 0.0

    def on_first_trace(self, trace: Trace, plan: Plan) -> None:
        """Call on every rank."""
        self._signature = self._runner.peers.run_on_all(partial(_signature_if_traced, trace, plan))
        self._is_wanted, self._has_rows = True, not _has_one_row(trace)

    def is_due(self, batches_left: float) -> bool:
        """Return whether to trace a batch that is this far from the next check."""
        is_near = batches_left <= 1 or self._is_overdue
        is_confirming = 0 < self._steps_without_a_layer < _STEPS_TO_CONFIRM
        return self._is_wanted and (is_confirming or (is_near and not self._has_traced))

    def start(self, batch: Any, plan: Plan, *, reports_backward: bool) -> None:
        """Trace until `stop`, or until the backward pass if the adapter does not report it."""
        self.stop()
        located = plan.traced.located.values()
        self._sources = {each.source for each in located if each.trains and each.source}
        with self._charged():
            self._tracer = Tracer(
                self._runner.model, batch, None if reports_backward else self._end
            )

    def stop(self) -> None:
        self._end()
        self._tracer = None

    def compare(self, planner: Planner) -> None:
        """Have the plan revised if the traced step differs from the last. Call on every rank."""
        if (trace := self._take(planner.plan)) is None:
            return
        # A loop may make its checks under autocast, which the plan must not depend on.
        with self._charged(), torch.autocast(self._runner.device.type, enabled=False):
            self._is_changing = planner.revise(trace)
            # The new routes may look into other calls.
            self._signature = _signature_if_traced(trace, planner.plan)

    def on_check(self, *, has_new_alerts: bool) -> None:
        """Decide whether to trace before the next check. Call on every rank."""
        if self._signature is None:
            return
        allowed = max(_FREE_SECONDS, _SHARE_OF_THE_RUN * (time.monotonic() - self._started))
        is_confirming = 0 < self._steps_without_a_layer < _STEPS_TO_CONFIRM
        # A check that no traced step preceded came earlier than the adapter had expected.
        self._is_overdue = self._is_wanted and not self._has_traced
        # A stale route is one cause of an alert, and is ruled out before a stop.
        is_urgent = has_new_alerts or self._is_changing or is_confirming
        own, self._is_changing = is_urgent or self._is_overdue or self._seconds < allowed, False
        self._is_wanted, self._has_traced = self._runner.peers.any_of(own), False
        self._steps_without_a_layer *= is_confirming

    def _take(self, plan: Plan) -> Trace | None:
        """Return the traced step if it could change the plan. Call on every rank."""
        self.stop()
        trace, self._trace = self._trace, None
        if not self._is_wanted:
            return None
        with self._charged():
            own = self._runner.peers.run_on_all(partial(_signature_if_traced, trace, plan))
        by_rank = self._runner.peers.all_gather(lambda: (own is not None, own != self._signature))
        is_unproven = any(each.awaits_varied_rows for each in plan.traced.located.values())
        if not all(has_one for has_one, _ in by_rank):
            return None
        self._signature = own
        return trace if is_unproven or any(differs for _, differs in by_rank) else None

    @contextmanager
    def _charged(self) -> Iterator[None]:
        """Count the block's time towards the cost of tracing."""
        start = time.thread_time()
        try:
            yield
        finally:
            self._seconds += time.thread_time() - start

    def _end(self) -> None:
        with self._charged():
            trace = self._tracer.stop().trace if self._tracer else None
            # A route cannot be proven on a single sample, such as an epoch's last.
            if trace is None or (self._has_rows and _has_one_row(trace)):
                return
            self._seconds += _SECONDS_PER_OPERATION * (len(trace.nodes) + len(trace.calls))
            has_all = self._sources <= trained_sources(trace)
        self._steps_without_a_layer = 0 if has_all else self._steps_without_a_layer + 1
        self._has_traced = True
        if has_all or self._steps_without_a_layer >= _STEPS_TO_CONFIRM:
            self._trace = trace


def _signature_if_traced(trace: Trace | None, plan: Plan) -> Hashable:
    return trace and signature_of(trace, plan.settings, plan.traced)


def _has_one_row(trace: Trace) -> bool:
    inputs = (value for node in trace.nodes for value in node.inputs if value.is_input)
    return all(value.shape[:1] in ((), (1,)) for value in inputs)
