"""Trace the first training step, and settle the plan and the baseline with what it shows."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch

from uniformity_monitor._core.position import Position
from uniformity_monitor._embed.plan import FIRST
from uniformity_monitor._locate.description import cautions
from uniformity_monitor._locate.layer_targets import is_conclusive
from uniformity_monitor._locate.trace import Trace
from uniformity_monitor._locate.tracer import Tracer, TraceResult
from uniformity_monitor._session.baseline import (
    BaselineTaker,
    comparable_baseline,
    is_a_usable_start,
)
from uniformity_monitor._session.components import Components

CHECKING = "A check"
_MOST_BATCHES_WITHOUT_A_BACKWARD_PASS = 8


class Phase(Enum):
    WAITING = auto()
    """Training has not begun."""
    TRACING = auto()
    """No backward pass has been seen. A check that cannot wait uses routes from names."""
    WATCHING = auto()
    """The plan is settled."""


class FirstStep:
    """Call each method on every rank."""

    def __init__(self, shared: Components, *, trains: bool) -> None:
        self.phase = Phase.WAITING if trains else Phase.WATCHING
        self.baseline = BaselineTaker(shared.runner, shared.console, is_wanted=trains)
        self._shared, self._keeper, self._planner = shared, shared.keeper, shared.planner
        self._peers = shared.runner.peers
        self._tracer: Tracer | None = None
        self._untraced_batches = 0

    def on_train_start(self) -> None:
        self.phase = Phase.TRACING if self._planner.sets else Phase.WATCHING

    def start_tracing(self, batch: Any, on_backward: Callable[[], None] | None) -> None:
        self.stop_tracing()
        self._tracer = Tracer(self._shared.runner.model, batch, on_backward)

    def stop_tracing(self) -> TraceResult | None:
        return self._tracer.stop() if self._tracer else None

    def awaits_another_pass(self) -> bool:
        """Return whether the backward passes so far leave it open which layer is the embedding."""
        if self._tracer is None:
            return False
        so_far = self._tracer.so_far()
        if self._peers.all_of(is_conclusive(so_far, self._shared.runner.settings.layers)):
            return False
        self.guess(so_far)
        # This pass's optimiser steps before the plan is settled.
        self._planner.stop_raising()
        return True

    def gives_up(self) -> bool:
        """Count a batch without a backward pass, and return whether there have been too many."""
        self._untraced_batches += 1
        return self._untraced_batches >= _MOST_BATCHES_WITHOUT_A_BACKWARD_PASS

    def guess(self, so_far: Trace | None = None) -> None:
        """Plan by the modules' names, for a check that cannot wait for the trace."""
        if self.phase is Phase.TRACING and self._planner.guess():
            self._take_baseline(so_far)

    def settle(self, traced: TraceResult | None, at: Position, *, has_first_weights: bool) -> None:
        self.phase, shared, planner = Phase.WATCHING, self._shared, self._planner
        if traced and traced.error:
            shared.console.report("Recording the first step", traced.error)
        all_have_one = self._peers.all_of(bool(traced and traced.trace))
        if trace := traced.trace if traced and all_have_one else None:
            shared.diagnoser.on_trace(trace)
        if has_first_weights:
            shared.wiring.compare_weights()
        # A loop may make its backward pass under autocast, which its checks are not.
        with torch.autocast(shared.runner.device.type, enabled=False):
            self._plan(trace, has_first_weights=has_first_weights)
            first = next(iter(self._keeper.stored.baseline.values()), None)
            checks = shared.wiring.on_first_trace(trace, first)
        planner.announce(checks)
        if trace:
            shared.retracer.on_first_trace(trace, planner.plan)
        for topic, caution in cautions(planner.plan).items() if self._peers.rank == 0 else ():
            shared.console.warn(topic, caution)
        # If the user's loop supplies the embeddings, the first check shows whether they agree.
        if not planner.sets[FIRST].is_passive:
            self._keeper.note_verified(at)
            self.publish_baseline()

    def publish_baseline(self) -> None:
        keeper = self._keeper
        if self.baseline.is_to_be_published:
            keeper.update(baseline=comparable_baseline(keeper.stored.baseline, self._planner.plan))
            self._shared.logger.write_baseline(keeper.current)

    def _plan(self, trace: Trace | None, *, has_first_weights: bool) -> None:
        keeper, planner = self._keeper, self._planner
        guess, guessed = planner.plan, self.baseline.sample(planner.plan)
        if not planner.settle(trace):
            return
        if guessed is not None:
            keeper.put(
                self.baseline.without_stale_layers(
                    keeper.stored, guess, planner.plan, guessed, can_retake=has_first_weights
                )
            )
        if has_first_weights:
            self._take_baseline(trace)

    def _take_baseline(self, trace: Trace | None) -> None:
        shared, keeper, plan = self._shared, self._keeper, self._planner.plan
        if not self.baseline.is_due(keeper.stored, plan):
            return
        with shared.console.contained(CHECKING):
            keeper.put(self.baseline.take(keeper.stored, plan, self._planner.sets, trace))
        if is_a_usable_start(keeper.stored.baseline, plan):
            return
        # The first weights were kept before they could be measured.
        if shared.recoverer:
            shared.recoverer.forget_the_start()
        if (saved := keeper.stored.saved) and saved.step == 0:
            keeper.update(saved=None, healthy_checkpoint=None)
            shared.checkpointer.discard(saved)
