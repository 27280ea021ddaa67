"""Trace a training step again before a check, to find out whether the Plan still holds."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from uniformity_monitor._core.console import Console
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
_MOST_TRIES = 4
"""After this many steps in a row that give no trace, the rest until the check are left alone."""
_STEPS_TO_CONFIRM = 8
"""Tasks may take turns, so a layer is given up only if this many steps in a row leave it out."""


class Retracer:
    """Each rank traces a step by itself. The ranks exchange data only in a check."""

    def __init__(self, runner: Runner, console: Console) -> None:
        self._runner, self._console = runner, console
        self._signature: Hashable = None
        """That of the step that the plan was last compared with. If None, nothing is traced."""
        self._usually_has_rows = False
        self._started, self._seconds = time.monotonic(), 0.0
        self._tracer: Tracer | None = None
        self._sources: set[str] = set()
        """The watched tensors that the traced step is expected to train."""
        self._trace: Trace | None = None
        self._steps_without_a_layer = 0

        # These describe the time between two checks.
        self._is_wanted = self._is_overdue = self._has_traced = self._has_changed = False
        self._tries = 0

    def on_first_trace(self, trace: Trace, plan: Plan) -> None:
        """Call on every rank."""
        with self._contained():
            take = partial(_signature_if_traced, trace, plan)
            self._signature = self._runner.peers.run_on_all(take)
            self._is_wanted, self._usually_has_rows = True, not _has_one_row(trace)

    def is_due(self, batches_left: float) -> bool:
        """Return whether to trace a batch that is this far from the next check."""
        is_near = (batches_left <= 1 or self._is_overdue) and not self._has_traced
        return self._is_wanted and self._tries < _MOST_TRIES and (is_near or self._is_confirming)

    def start(self, batch: Any, plan: Plan, *, reports_backward: bool) -> None:
        """Trace until `stop`, or until the backward pass if the adapter does not report it."""
        self.stop()
        located = plan.traced.located.values()
        self._sources = {each.source for each in located if each.trains and each.source}
        self._tries += 1
        with self._contained():
            after_backward = None if reports_backward else self._end
            self._tracer = Tracer(self._runner.model, batch, after_backward, saves_statistics=False)

    def stop(self) -> None:
        if self._tracer:
            self._end()
        self._tracer = None

    def compare(self, planner: Planner) -> None:
        """Have the plan revised if the traced step differs from the last. Call on every rank."""
        self.stop()
        trace, self._trace = self._trace, None
        if not self._is_wanted:
            return
        # A loop may make its checks under autocast, which the plan must not depend on.
        with self._contained(), torch.autocast(self._runner.device.type, enabled=False):
            if self._may_change(trace, planner.plan) and trace:
                self._has_changed = planner.revise(trace)
                # The new routes may look into other calls.
                self._signature = _signature_if_traced(trace, planner.plan)

    def on_check(self, *, has_new_alerts: bool) -> None:
        """Decide whether to trace before the next check. Call on every rank."""
        if self._signature is None:
            return
        allowed = max(_FREE_SECONDS, _SHARE_OF_THE_RUN * (time.monotonic() - self._started))
        # A stale route is one cause of an alert, and is ruled out before a stop.
        is_urgent = (
            has_new_alerts or self._has_changed or (self._has_traced and self._is_confirming)
        )
        # If no step was traced, the check came sooner than the adapter had expected.
        self._is_overdue = self._is_wanted and not self._has_traced
        self._is_wanted = self._runner.peers.any_of(is_urgent or self._seconds < allowed)
        self._steps_without_a_layer *= self._is_confirming
        self._has_traced, self._has_changed, self._tries = False, False, 0

    @property
    def _is_confirming(self) -> bool:
        return 0 < self._steps_without_a_layer < _STEPS_TO_CONFIRM

    def _may_change(self, trace: Trace | None, plan: Plan) -> bool:
        """Return whether every rank has a step, and one differs. Call on every rank."""
        peers = self._runner.peers
        own = peers.run_on_all(partial(_signature_if_traced, trace, plan))
        is_unproven = any(each.awaits_varied_rows for each in plan.traced.located.values())
        by_rank = peers.all_gather(lambda: (own is not None, is_unproven or own != self._signature))
        if not all(has_one for has_one, _ in by_rank):
            return False
        # If the revision fails, it is not tried again for steps like this one.
        self._signature = own
        return any(differs for _, differs in by_rank)

    def _end(self) -> None:
        with self._contained():
            trace = self._tracer.stop().trace if self._tracer else None
            # A route cannot be proven on a single sample, such as an epoch's last.
            if trace is None or (self._usually_has_rows and _has_one_row(trace)):
                return
            self._seconds += _SECONDS_PER_OPERATION * (len(trace.nodes) + len(trace.calls))
            has_all = self._sources <= trained_sources(trace)
            self._steps_without_a_layer = 0 if has_all else self._steps_without_a_layer + 1
            self._has_traced, self._tries = True, 0
            self._trace = None if self._is_confirming else trace

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """Keep the block's errors from training, and count its time towards the cost of tracing."""
        start = time.thread_time()
        with self._console.contained("Comparing a later training step with the plan"):
            yield
        self._seconds += time.thread_time() - start


def _signature_if_traced(trace: Trace | None, plan: Plan) -> Hashable:
    return trace and signature_of(trace, plan.settings, plan.traced)


def _has_one_row(trace: Trace) -> bool:
    inputs = (value for node in trace.nodes for value in node.inputs if value.is_input)
    return all(value.shape[:1] in ((), (1,)) for value in inputs)
