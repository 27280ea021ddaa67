"""The Session: one fit or evaluation, from its first batch to its verdict.

An adapter sends these events on every rank, each inside `guard()`:

    use_sets(choose)                 the sets to measure are known
    on_resume(at)                    only if the run goes on from a checkpoint
    on_train_start(at)               the first weights are saved
    for each training batch:
        on_batch_start(at, batch)    the first batch is traced, and often the last before a check
        on_backward()                the trace gives the plan, the baseline and the loss's replay
        on_batch_end(step, loss)
        if a check is due and can_check(at):
            check(at)
            save_if_healthy(step)
            stop_if_collapsed(at)
    on_train_end(at)                 non-finite weights count as a collapse
    close()

An evaluation that ends in a check lies between `on_evaluation_start` and `on_evaluation_end`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import nn

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.console import Console
from uniformity_monitor._core.position import Position, Resume, RunLength
from uniformity_monitor._core.private_names import warn_of_missing
from uniformity_monitor._diagnose.diagnoser import RECORDING_TRAINING, Diagnoser, problems_among
from uniformity_monitor._diagnose.probe import Probe
from uniformity_monitor._embed.plan import FIRST, Plan
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._embed.traced import TracedStep
from uniformity_monitor._isolation.isolated import has_lazy_tensors
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._locate.description import cautions
from uniformity_monitor._locate.layer_targets import is_conclusive
from uniformity_monitor._locate.trace import Trace
from uniformity_monitor._locate.tracer import Tracer, TraceResult
from uniformity_monitor._record.fingerprints import Fingerprints
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.training import with_optimiser_settings
from uniformity_monitor._session import judging, messages, miswired
from uniformity_monitor._session.baseline import (
    BaselineTaker,
    comparable_baseline,
    is_a_usable_start,
)
from uniformity_monitor._session.checkpointer import SAVING, Checkpointer, CheckpointStore
from uniformity_monitor._session.evidence import EvidenceCollector
from uniformity_monitor._session.learning_rates import LearningRates
from uniformity_monitor._session.lr_limit import LearningRateLimit, limit_learning_rate
from uniformity_monitor._session.measuring import (
    embed_sets,
    measure_check,
    why_unmeasurable,
    with_earlier_layers,
    with_lost_steps,
    with_training_losses,
)
from uniformity_monitor._session.planner import Planner
from uniformity_monitor._session.result import CheckResult, lost_check
from uniformity_monitor._session.retracer import Retracer
from uniformity_monitor._session.run_logger import RunLogger, Siblings
from uniformity_monitor._session.stopper import Stop, Stopper
from uniformity_monitor._session.wiring import WiringChecks
from uniformity_monitor._sets.eval_set import EvalSet, NextCheck, SetResult
from uniformity_monitor._sets.training_outputs import TrainingOutputs
from uniformity_monitor._settings import Settings
from uniformity_monitor._sinks.base import scalars_of
from uniformity_monitor._sinks.registry import Sinks
from uniformity_monitor._torch._compat import missing_names
from uniformity_monitor._torch.runtime import Runtime
from uniformity_monitor.rules._episodes import open_alerts
from uniformity_monitor.rules._verdict import has_a_fit

_MOST_BATCHES_WITHOUT_A_BACKWARD_PASS = 8
_CHECKING = "A check"


class Phase(Enum):
    WAITING = auto()
    """Training has not begun."""
    TRACING = auto()
    """No backward pass has been seen. A check that cannot wait uses routes from names."""
    WATCHING = auto()
    """The plan is settled."""


class Session:
    """The only writer of the run's Record. Every rank keeps the same one."""

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        runtime: Runtime,
        record: Record,
        *,
        store: CheckpointStore,
        sinks: Sinks,
        keeps_healthy: bool = False,
        siblings: Siblings | None = None,
        evaluates_with: TracedStep | None = None,
    ) -> None:
        """For an evaluation outside training, `evaluates_with` holds what an earlier fit traced."""
        siblings, trains = siblings or Siblings(), evaluates_with is None
        further = tuple(name for name in settings.further_names if name not in siblings.names)
        settings = replace(settings, further_names=further)
        self.console = console = Console(strict=settings.strict, prints=runtime.peers.rank == 0)
        self.phase = Phase.WAITING if trains else Phase.WATCHING
        self.last_check: CheckResult | None = None
        self.lr_limit: LearningRateLimit | None = None
        self._record, self._settings, self._runtime = record, settings, runtime
        self._peers, self._runner = runtime.peers, Runner.of(model, settings, runtime)
        plan = Plan(
            settings=settings,
            suffix=siblings.suffix,
            matryoshka_width=runtime.matryoshka_width,
            traced=evaluates_with or TracedStep(),
        )
        self._planner = Planner(plan, self._runner, console)
        self._diagnoser = Diagnoser(self._runner, console)
        self._training_outputs = TrainingOutputs(self._runner)
        self._checkpointer = Checkpointer(store, self._peers, console, saves=keeps_healthy)
        self._logger = RunLogger(sinks, record, self._runner, console, siblings)
        self._stopper = Stopper(self._runner, self._diagnoser, console, store.resume_command)
        self._tracer: Tracer | None = None
        self._retracer = Retracer(self._runner, console)
        self._wiring = WiringChecks(self._runner, console, self._tell_faults)
        self._evidence = EvidenceCollector(self._runner, settings.rules)
        self._position = self._batch_position = Position(0, 0)
        self._next_check: NextCheck | None = None
        self._untraced_batches = 0
        self._baseline = BaselineTaker(self._runner, console, is_wanted=trains)
        self._was_loaded = False
        if not trains and has_a_fit(record.history):
            self._planner.stop_raising()
        if self._peers.rank == 0:
            warn_of_missing("torch", missing_names())

    @property
    def plan(self) -> Plan:
        return self._planner.plan

    @property
    def record(self) -> Record:
        """The record, with the keys and the learning-rate limit that are in force now."""
        record, limit, plan = self._record, self.lr_limit, self.plan
        layers = plan.keys.logged if self._planner.sets or plan.error else record.layers
        rate_limit = (limit.rate, limit.peak) if limit else record.rate_limit
        return replace(record, layers=layers, rate_limit=rate_limit)

    @property
    def logged_keys(self) -> list[str]:
        return self.plan.keys.logged

    @property
    def is_save_due(self) -> bool:
        return self._checkpointer.is_due

    def guard(self) -> AbstractContextManager[None]:
        """Turn errors into warnings. A mistake in the arguments raises until training has begun."""
        return self.console.contained("Monitoring", raises_setup_errors=self._planner.may_raise)

    def use_sets(self, choose: Callable[[Runner], Sequence[EvalSet]]) -> None:
        """Measure the sets that `choose` returns from now on."""
        self._planner.use_sets(choose, plan_now=self.phase is Phase.WATCHING)

    def on_resume(
        self,
        at: Position,
        rates: LearningRates | None = None,
        resume_lr: float | None = None,
        resumed_from: str | None = None,
    ) -> None:
        """Record that the run goes on from its last check, or else from `at`."""
        record = replace(self._record, saved=self._checkpointer.find(self._record, resumed_from))
        with self.console.contained("Applying resume_lr="), preserved_rng(self._runtime.device):
            if rates:
                step = at.step or 0
                self.lr_limit = limit_learning_rate(rates, resume_lr, record, step, self.console)
        stop = self._checkpointer.earlier_stop(record, self._logger.logged_stop)
        last = record.last_report(self.logged_keys) or at
        resume = Resume(last.epoch, last.step, stop, resume_lr if self.lr_limit else None)
        self._wiring.on_resume(record.fingerprints, at.step)
        self._record = record.resumed(resume)
        self._logger.on_resume(self._record, at.log_step)

    def load(self, record: Record) -> None:
        """Resume from a record after training has begun. Its stop stands until a check succeeds."""
        first = None if self.last_check else self._record.saved
        self._record, self._was_loaded = replace(record, verified=self._record.verified), True
        self._baseline.on_load()
        self._logger.skip(record)
        last = record.last_report(self.logged_keys)
        self.on_resume(Position(0, 0, (last and (last.step or last.epoch)) or 0))
        saved = self._record.saved
        if first and (saved is None or saved.path != first.path):
            # It holds the weights that the monitor was built with, which are not this run's.
            self._checkpointer.discard(first)

    def on_train_start(
        self,
        at: Position,
        length: RunLength | None = None,
        *,
        takes_baseline: bool = True,
        plan_now: bool = False,
    ) -> None:
        """Set `plan_now` to take a baseline at once, by routes from names, and not in the step."""
        model, length = self._runner.model, length or RunLength()
        self.console.say(messages.too_few_checks(length.checks, self._settings))
        self._planner.expect(length)
        self.phase, self._position = Phase.TRACING if self._planner.sets else Phase.WATCHING, at
        if at.step or self._record.history or not takes_baseline:
            self._baseline.cancel()
        self._record = replace(self._record, rate_limit=None)
        self._wiring.on_train_start()
        if not (at.step or self._record.history):
            self._record = replace(self._record, fingerprints=self._wiring.first_fingerprints())
        self._stopper.on_train_start()
        self._evidence.on_train_start()
        # Only training may initialise a lazy module, since that draws from the random stream.
        if not has_lazy_tensors(model):
            if self._baseline.is_wanted:
                self._checkpointer.schedule(at, {}, self._record)
                self.save_if_healthy(0)
            if self.phase is Phase.TRACING and not self._runtime.is_traceable:
                self._settle(None)
        if plan_now:
            self._guess()

    def on_batch_start(
        self,
        at: Position,
        batch: Any,
        optimisers: Sequence[Any] = (),
        next_check: NextCheck | None = None,
        *,
        reports_backward: bool = True,
    ) -> None:
        """A loop that does not tell of its batches sends this after each check, with no batch.

        Unless the adapter `reports_backward`, the trace itself notices the backward pass.
        """
        self._note_optimisers(optimisers, at)
        self._next_check, self._batch_position = next_check, at
        if self.phase is Phase.TRACING and self._runtime.is_traceable:
            self._stop_tracing()
            on_backward = None if reports_backward else self.on_backward
            self._tracer = Tracer(self._runner.model, batch, on_backward)
        elif self.phase is Phase.WATCHING:
            self._keep_for_the_check(batch)
            self._diagnoser.on_batch_start(batch, next_check, self.plan, self._record.start)
            if next_check:
                self.trace_if_due(batch, next_check, reports_backward=reports_backward)

    def traces(self, next_check: NextCheck) -> bool:
        """Return whether the coming batch will be traced."""
        return self.phase is Phase.TRACING or self._retracer.is_due(next_check.batches_left)

    def trace_if_due(self, batch: Any, next_check: NextCheck, *, reports_backward: bool) -> None:
        """Trace the coming batch, if the next check is to compare the plan with a later step."""
        if self._retracer.is_due(next_check.batches_left):
            self._retracer.start(
                batch, self.plan, next_check.batches_left, reports_backward=reports_backward
            )

    def on_backward(self, *, is_the_last: bool = True) -> None:
        """Settle the plan and take the baseline, since no weight has moved yet.

        With several optimisers, an earlier pass may only train a probe or a discriminator.
        """
        if self.phase is not Phase.TRACING:
            if is_the_last:
                self._retracer.stop()
            return
        self._wiring.compare_weights()
        if not is_the_last and self._tracer:
            so_far = self._tracer.so_far()
            is_enough = self._peers.all_of(is_conclusive(so_far, self._settings.layers))
            if not is_enough:
                self._guess(so_far)
                # This pass's optimiser steps before the plan is settled.
                self._planner.stop_raising()
                return
        with self.guard():
            self._settle(self._stop_tracing())

    def on_batch_end(
        self,
        step: int,
        loss: Any,
        *,
        accumulated: int = 1,
        weights_moved: bool | None = None,
    ) -> None:
        """`loss` has been divided by the number of batches that are `accumulated`.

        A loop that does not tell of its batches says whether its weights have moved at all.
        """
        traced = self._stop_tracing()
        self.remove_hooks()
        if weights_moved is None or self.phase is Phase.WATCHING:
            self._planner.stop_raising()
        if self.phase is Phase.TRACING and weights_moved is None:
            # A batch without a backward pass shows nothing, so a few more are traced.
            self._untraced_batches += 1
            has_trained = self._peers.any_of(bool(traced and traced.trace))
            if has_trained or self._untraced_batches >= _MOST_BATCHES_WITHOUT_A_BACKWARD_PASS:
                self._settle(traced, has_first_weights=not has_trained)
        elif self.phase is Phase.TRACING and self._peers.any_of(bool(weights_moved)):
            # The step is compiled and cannot be traced, so waiting is of no use.
            self._planner.stop_raising()
            self._settle(None, has_first_weights=False)
        rate = self._record.training.rate if weights_moved is None else None
        self._diagnoser.on_batch_end(step, loss, accumulated, rate.peak if rate else 0)

    def note_blow_up(self, rate: float | None) -> None:
        """Take the learning rate at which a loop that tells of no batches blew up, or None."""
        training = replace(self._record.training, blown_up_rate=rate)
        self._record = replace(self._record, training=training)

    def on_evaluation_start(self, at: Position) -> bool:
        """Prepare for a check at the end of this evaluation, and return whether to make it."""
        if not self._is_new(at):
            return False
        self._update_plan()
        self._guess()
        plan, sets = self.plan, self._planner.sets
        if sets and not why_unmeasurable(plan, sets):
            for key, each in sets.items():
                each.on_evaluation_start(plan.embedder(self._runner, key))
        return True

    def on_evaluation_end(self) -> None:
        self._training_outputs.remove_hooks()
        for each in self._planner.sets.values():
            each.on_evaluation_end()

    def can_check(self, at: Position) -> bool:
        """Return whether the weights are new, and there is something to measure or to report."""
        if not self._is_new(at):
            return False
        if at.is_evaluation:
            self._planner.require_routes()
        self._guess()
        plan, first = self.plan, self._planner.sets.get(FIRST)
        if plan.error or first is None:
            return plan.error is not None
        awaits_a_step = self.phase is Phase.TRACING and plan.unrouted and not first.is_passive
        return not awaits_a_step and first.is_ready()

    def check(
        self,
        at: Position,
        optimisers: Sequence[Any] = (),
        has_stalled: Callable[[], bool] | None = None,
    ) -> CheckResult:
        """Measure, judge, diagnose and publish. An error loses this check, and no more.

        A loop that does not tell of its batches gives its `optimisers`, and says with
        `has_stalled` whether its steps have moved no weight.
        """
        self.remove_hooks()
        self._note_optimisers(optimisers, at)
        self._update_plan()
        self.last_check, alerts_before = CheckResult(at), len(self._record.alerts)
        self._position = self._position if at.is_evaluation else at
        try:
            embedded = embed_sets(self.plan, self._runner, self._planner.sets)
            result = self._judge(self._measure(at, embedded, has_stalled))
        except Exception as error:
            self.console.report(_CHECKING, error)
            result = lost_check(at, self.plan.keys.required(self.logged_keys), error)
        self.last_check = replace(result, embeddings={})
        self._add_alerts(judging.blind_alerts(result.failures, self.logged_keys, self._record, at))
        self._retracer.on_check(has_new_alerts=len(self._record.alerts) > alerts_before)
        self._logger.write_check(self.record, result)
        if result.reports and self._checkpointer.saves and not at.is_evaluation:
            is_healthy = judging.is_healthy(self.record, self.plan)
            reports = {key: result.reports[key] for key in self.plan.keys.required(result.reports)}
            self._checkpointer.schedule(at if is_healthy else None, reports, self._record)
        return result

    def take_baseline_scalars(self) -> dict[str, float]:
        """Return a new baseline's values once, for a framework's own loggers to show at step 0."""
        return self._logger.take_baseline_scalars()

    def save_if_healthy(self, step: int | None) -> None:
        """Save the healthy checkpoint, if the latest check passed the weights of this step."""
        before = self._record
        with self.console.contained(SAVING):
            if claimed := self._checkpointer.claim(before, step):
                # A framework asks for the monitor's state as it writes the checkpoint.
                self._record = claimed
                try:
                    self._record = replace(claimed, saved=self._checkpointer.write(self.record))
                except Exception:
                    self._record = before
                    raise

    def stop_if_collapsed(self, at: Position) -> bool:
        """Return whether the run should stop now. If so, the reason is published."""
        if stop := self._stopper.during_training(self.record, self.plan, self._planner.sets):
            self._stop(stop, at)
        return stop is not None

    def on_train_end(self, at: Position) -> None:
        """Treat non-finite weights as a collapse. Only a sharded model needs this on every rank."""
        is_running = self.phase is not Phase.WAITING and not self._record.stop_reason
        if is_running:
            self._wiring.on_train_end()
            self._tell_faults()
        if is_running and (stop := self._stopper.at_the_end(self._record, self.plan, at)):
            self._stop(stop, at)

    def remove_hooks(self) -> None:
        """Take the hooks that follow training off the model."""
        self._stop_tracing()
        self._retracer.stop()
        self._wiring.stop_tracing()
        self._training_outputs.remove_hooks()
        self._diagnoser.remove_hooks()

    def stop_following(self) -> None:
        """Take off every hook that can be removed at any time, as by a finaliser."""
        self.remove_hooks()
        self._wiring.stop()

    def compare_weights(self) -> None:
        """Compare a resumed run's weights with the saved ones now, and not in its first step."""
        self._wiring.compare_weights()

    def forget_saved_weights(self) -> None:
        """Expect no particular weights after a resume, since others have been put in on purpose."""
        self._wiring.on_resume(Fingerprints(), None)

    def close(self) -> None:
        self._wiring.close()
        if self.lr_limit:
            self.lr_limit.detach()
        self.remove_hooks()
        self._diagnoser.forget_steps()
        self._planner.close()
        self._logger.close(self.record)

    # The plan and the baseline

    def _guess(self, so_far: Trace | None = None) -> None:
        if self.phase is Phase.TRACING and self._planner.guess():
            self._take_baseline(so_far)

    def _update_plan(self) -> None:
        """Make a plan that has failed again, and revise it if a later step differs."""
        # While a step is awaited, only a lack of memory is worth another try.
        if self.phase is Phase.WATCHING or not self.plan.fatal_error:
            self._planner.retry()
        self._retracer.compare(self._planner)

    def _settle(self, traced: TraceResult | None, *, has_first_weights: bool = True) -> None:
        self.phase, runner = Phase.WATCHING, self._runner
        if traced and traced.error:
            self.console.report("Recording the first step", traced.error)
        all_have_one = self._peers.all_of(bool(traced and traced.trace))
        if trace := traced.trace if traced and all_have_one else None:
            self._diagnoser.on_trace(trace)
        if has_first_weights:
            self._wiring.compare_weights()
        # A loop may make its backward pass under autocast, which its checks are not.
        with torch.autocast(runner.device.type, enabled=False):
            guess, guessed = self.plan, self._baseline.sample(self.plan)
            has_a_plan = self._planner.settle(trace)
            if has_a_plan and guessed is not None:
                self._record = self._baseline.without_stale_layers(
                    self._record, guess, self.plan, guessed, can_retake=has_first_weights
                )
            if has_a_plan and has_first_weights:
                self._take_baseline(trace)
            checks = self._wiring.on_first_trace(
                trace, next(iter(self._record.baseline.values()), None)
            )
        if has_a_plan:
            self._planner.announce(checks)
        if trace:
            self._retracer.on_first_trace(trace, self.plan)
        for topic, caution in cautions(self.plan).items() if self._peers.rank == 0 else ():
            self.console.warn(topic, caution)
        # If the user's loop supplies the embeddings, the first check shows whether they agree.
        if not self._planner.sets[FIRST].is_passive:
            self._note_verified(self._position)
            self._publish_baseline()
        self._tell_faults()
        self._keep_for_the_check(traced.batch if traced else None)

    def _take_baseline(self, trace: Trace | None) -> None:
        plan = self.plan
        if not self._baseline.is_due(self._record, plan):
            return
        with self.console.contained(_CHECKING):
            self._record = self._baseline.take(self._record, plan, self._planner.sets, trace)
        saved = self._record.saved
        # The first weights are saved before they can be measured, and may turn out to be bad.
        if saved and saved.step == 0 and not is_a_usable_start(self._record.baseline, plan):
            self._record = replace(self._record, saved=None, healthy_checkpoint=None)
            self._checkpointer.discard(saved)

    def _publish_baseline(self) -> None:
        if self._baseline.is_to_be_published:
            baseline = comparable_baseline(self._record.baseline, self.plan)
            self._record = replace(self._record, baseline=baseline)
            self._logger.write_baseline(self.record)

    def _stop_tracing(self) -> TraceResult | None:
        return self._tracer.stop() if self._tracer else None

    # The steps of a check

    def _is_new(self, at: Position) -> bool:
        """Return whether these weights are still unchecked, in this run and the one it resumes."""
        last, stored = self.last_check, self._record.last_report(self.logged_keys)
        checked = [(each.epoch, each.step) for each in (last and last.at, stored) if each]
        is_new = at.is_evaluation or (at.epoch, at.step) not in checked
        return is_new and self.phase is not Phase.WAITING

    def _note_optimisers(self, optimisers: Sequence[Any], at: Position) -> None:
        if not optimisers:
            return
        self._wiring.note_optimisers(optimisers, are_all=not self._batch_position.is_evaluation)
        if self.lr_limit:
            self.lr_limit.follow(optimisers)
        in_force = self.lr_limit.shown() if self.lr_limit else nullcontext()
        with in_force, self.console.contained(RECORDING_TRAINING):
            training = with_optimiser_settings(self._record.training, optimisers, at.epoch, at.step)
            self._record = replace(self._record, training=training)

    def _keep_for_the_check(self, batch: Any) -> None:
        first, next_check = self._planner.sets.get(FIRST), self._next_check
        if first and next_check and first.follows_evaluation:
            next_check = replace(next_check, may_come_early=True)
        if first and next_check and batch is not None:
            first.on_train_batch(batch, next_check)
        self._training_outputs.on_batch_start(self.plan, next_check)

    def _measure(
        self,
        at: Position,
        embedded: Mapping[str, SetResult],
        has_stalled: Callable[[], bool] | None,
    ) -> CheckResult:
        self._planner.note_agreement(embedded[FIRST])
        lost_steps = 0.0
        if not at.is_evaluation:
            batches = self._diagnoser.take_batches()
            training, lost_steps = with_training_losses(self._record.training, batches, self._peers)
            self._record = replace(self._record, training=training)
            self._note_verified(at)
        outputs = self._training_outputs
        result = measure_check(at, embedded, self.plan, self._runner, self.console, outputs)
        if self.phase is Phase.TRACING:
            result = with_earlier_layers(result, self._record.latest())
        is_non_finite = any(r.metrics.get("non_finite_rows") for r in result.reports.values())
        if is_non_finite and has_stalled and self._peers.all_of(has_stalled()):
            lost_steps = 1.0
        probe = Probe(self.plan, self._runner, self._planner.sets, self.console)
        facts = self._wiring.needs, self._wiring.updates
        reports = self._evidence.added_to(result.reports, at, self._record, probe, *facts)
        return with_lost_steps(replace(result, reports=reports), lost_steps)

    def _judge(self, result: CheckResult) -> CheckResult:
        self._publish_baseline()
        if self._was_loaded:
            self._record, self._was_loaded = self._record.restarted(), False
        record, plan, rules = (
            self.record.before_adding(result.reports),
            self.plan,
            self._settings.rules,
        )
        record.add(result.reports)
        # Rank 0 alone judges, so that a rule with a bug cannot make the ranks disagree.
        judged = [key for key in plan.keys.judged if key in result.reports]
        judge = partial(judging.new_alerts, record, judged, rules, self.console)
        alerts, diagnosis = self._peers.from_rank_zero(judge), record.diagnosis
        if not result.at.is_evaluation:
            ongoing = problems_among(open_alerts([*record.open_alerts(rules), *alerts]))
            given = record, self.logged_keys[0], result.at, self._retracer.compared
            record, faults = self._wiring.on_check(*given, has_a_problem=bool(ongoing))
            alerts, diagnosis = self._diagnoser.review(
                [*faults, *alerts], plan, self._planner.sets, record, self._wiring.evidence
            )
        record.add(alerts=alerts)
        self._record = replace(record, diagnosis=diagnosis, stop_deferred=False)
        self._stopper.on_check()
        collapsed = {a.layer for a in record.open_alerts(rules) if a.severity == "critical"}
        return replace(result, alerts=alerts, scalars=scalars_of(result.reports, collapsed))

    def _note_verified(self, at: Position) -> None:
        plan = self.plan
        verified = {
            plan.keys.of(name): plan.verified(name)
            for name in (*self._settings.layers, *plan.further)
        }
        self._record = replace(self._record, verified={**self._record.verified, **verified})
        self._add_alerts(judging.unverified_alerts(plan, self._record, at))

    def _tell_faults(self) -> None:
        """Raise a new fault in the wiring at once, as the next check may be hours away."""
        last = self._record.last_report(self.logged_keys)
        steps = self._wiring.steps_since_the_check
        at = miswired.position(self._batch_position, last, steps, self._position.log_step)
        for key in self.logged_keys[:1]:
            self._record, alerts = self._wiring.news(self._record, key, at)
            if alerts:
                self._logger.write_alerts(alerts, self.record, at)

    def _add_alerts(self, alerts: Sequence[Alert]) -> None:
        self._record.add(alerts=alerts)
        self._logger.tell(alerts, self._record)

    def _stop(self, stop: Stop, at: Position) -> None:
        self._add_alerts(stop.alerts)
        self._record = replace(
            self._record,
            stop_reason=stop.reason,
            diagnosis=stop.diagnosis,
            ran_to_end=stop.ran_to_end,
        )
        self._logger.write_stop(self.record, at)
        self._checkpointer.write_stop_reason(self._record.saved, stop.reason)
