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
        if it has checked, or has_broken():
            respond(at)              the run is stopped, or with `recover=` rolled back
    on_train_end(at)                 non-finite weights count as a collapse
    close()

An evaluation that ends in a check lies between `on_evaluation_start` and `on_evaluation_end`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from torch import nn

from uniformity_monitor._core.console import Console
from uniformity_monitor._core.position import Position, Resume, RunLength, latest
from uniformity_monitor._core.private_names import warn_of_missing
from uniformity_monitor._diagnose.diagnoser import RECORDING_TRAINING, Diagnoser, problems_among
from uniformity_monitor._embed.plan import FIRST, Plan
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._embed.traced import TracedStep
from uniformity_monitor._isolation.isolated import has_lazy_tensors
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._locate.tracer import TraceResult
from uniformity_monitor._record.fingerprints import Fingerprints
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.training import with_optimiser_settings
from uniformity_monitor._session import messages, miswired
from uniformity_monitor._session.checker import Checker
from uniformity_monitor._session.checkpointer import Checkpointer, CheckpointStore
from uniformity_monitor._session.components import Components
from uniformity_monitor._session.first_step import FirstStep, Phase
from uniformity_monitor._session.keeper import RecordKeeper
from uniformity_monitor._session.learning_rates import LearningRates
from uniformity_monitor._session.limits import Limits
from uniformity_monitor._session.measuring import (
    embed_sets,
    why_unmeasurable,
)
from uniformity_monitor._session.planner import Planner
from uniformity_monitor._session.recoverer import Recoverer
from uniformity_monitor._session.responder import Responder
from uniformity_monitor._session.result import CheckResult, Response
from uniformity_monitor._session.retracer import Retracer
from uniformity_monitor._session.run_logger import RunLogger, Siblings
from uniformity_monitor._session.step_limit import StepLimit
from uniformity_monitor._session.stop_messages import Resuming
from uniformity_monitor._session.stopper import Stopper
from uniformity_monitor._session.wiring import WiringChecks
from uniformity_monitor._sets.eval_set import EvalSet, NextCheck
from uniformity_monitor._settings import Settings
from uniformity_monitor._sinks.registry import Sinks
from uniformity_monitor._torch._compat import missing_names
from uniformity_monitor._torch.runtime import Runtime
from uniformity_monitor.rules._verdict import has_a_fit


class Session:
    """Passes each event to its stages: the FirstStep, the Checker and the Responder."""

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
        if trains:
            console.collect_notes()
        self._settings, self._runtime, self._peers = settings, runtime, runtime.peers
        self._runner = runner = Runner.of(model, settings, runtime)
        plan = Plan(
            settings=settings,
            suffix=siblings.suffix,
            matryoshka_width=runtime.matryoshka_width,
            traced=evaluates_with or TracedStep(),
        )
        self._planner, self._limits = Planner(plan, runner, console), Limits()
        self._logger = RunLogger(sinks, record, runner, console, siblings, trains=trains)
        self._keeper = RecordKeeper(record, self._planner, self._limits, self._logger)
        self._retracer, self._diagnoser = Retracer(runner, console), Diagnoser(runner, console)
        self._wiring = WiringChecks(runner, console, self._tell_faults)
        self._checkpointer = Checkpointer(store, self._peers, console, saves=keeps_healthy)
        recovers = trains and settings.recover
        self._recoverer = Recoverer(runner, console, store.load_weights) if recovers else None
        shared = Components(
            runner=runner,
            console=console,
            keeper=self._keeper,
            planner=self._planner,
            retracer=self._retracer,
            wiring=self._wiring,
            diagnoser=self._diagnoser,
            logger=self._logger,
            checkpointer=self._checkpointer,
            limits=self._limits,
            recoverer=self._recoverer,
        )
        self._first_step = FirstStep(shared, trains=trains)
        self._checker = Checker(shared, self._first_step)
        resuming = Resuming(store.resume_command, self._checkpointer.saves)
        stopper = Stopper(runner, self._diagnoser, console, resuming)
        self._responder = Responder(shared, self._checker, stopper)
        self._position = self._batch_position = Position(0, 0)
        self._next_check: NextCheck | None = None
        self._is_interrupted = trains
        """Until training has come to its end."""
        if not trains and has_a_fit(record.history):
            self._planner.stop_raising()
        if self._peers.rank == 0:
            warn_of_missing("torch", missing_names())

    @property
    def plan(self) -> Plan:
        return self._planner.plan

    @property
    def record(self) -> Record:
        return self._keeper.current

    @property
    def phase(self) -> Phase:
        return self._first_step.phase

    @property
    def last_check(self) -> CheckResult | None:
        return self._checker.last

    @property
    def lr_limit(self) -> StepLimit | None:
        return self._limits.lr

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
        record = replace(
            self._keeper.stored, saved=self._checkpointer.find(self._keeper.stored, resumed_from)
        )
        with self.console.contained("Applying resume_lr="), preserved_rng(self._runtime.device):
            if rates:
                self._limits.on_resume(rates, resume_lr, record, at.step or 0, self.console)
        stop = self._checkpointer.earlier_stop(record, self._logger.logged_stop)
        points = record.last_report(self.logged_keys), *record.recoveries[-1:]
        last = latest([Position(each.epoch, each.step) for each in points if each] or [at])
        resume = Resume(last.epoch, last.step, stop, resume_lr if self.lr_limit else None)
        self._wiring.on_resume(record.fingerprints, at.step)
        self._keeper.put(record.resumed(resume))
        self._logger.on_resume(self._keeper.stored, at.log_step)

    def load(self, record: Record) -> None:
        """Resume from a record after training has begun. Its stop stands until a check succeeds."""
        first = None if self.last_check else self._keeper.stored.saved
        self._keeper.put(replace(record, verified=self._keeper.stored.verified))
        self._checker.on_load()
        self._first_step.baseline.on_load()
        self._logger.skip(record)
        last = record.last_report(self.logged_keys)
        self.on_resume(Position(0, 0, (last and (last.step or last.epoch)) or 0))
        self._expect_a_snapshot(Position(last.epoch, last.step) if last else Position(0, 0))
        saved = self._keeper.stored.saved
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
        self._first_step.on_train_start()
        self._position = at
        if at.step or self._keeper.stored.history or not takes_baseline:
            self._first_step.baseline.cancel()
        self._keeper.update(rate_limit=None)
        self._wiring.on_train_start()
        if not (at.step or self._keeper.stored.history):
            self._keeper.update(fingerprints=self._wiring.first_fingerprints())
        self._responder.on_train_start()
        self._checker.on_train_start()
        self._expect_a_snapshot(at)
        # Only training may initialise a lazy module, since that draws from the random stream.
        if not has_lazy_tensors(model):
            if self._first_step.baseline.is_wanted:
                self._checkpointer.schedule(at, {}, self._keeper.stored)
                self.save_if_healthy(0)
            if self.phase is Phase.TRACING and not self._runtime.is_traceable:
                self._settle(None)
        if plan_now:
            self._first_step.guess()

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
        if self._recoverer:
            self._recoverer.before_a_step(optimisers)
            self._note_step(optimisers, at)
        if self.phase is Phase.TRACING and self._runtime.is_traceable:
            self._first_step.start_tracing(batch, None if reports_backward else self.on_backward)
        elif self.phase is Phase.WATCHING:
            self._keep_for_the_check(batch)
            self._diagnoser.on_batch_start(batch, next_check, self.plan, self._keeper.stored.start)
            if next_check:
                self.trace_if_due(batch, next_check, reports_backward=reports_backward)

    def on_optimiser_step(self, at: Position, optimisers: Sequence[Any], *, is_first: bool) -> None:
        """With `recover=`, a loop that does not tell of its batches sends this before each step.

        The step `is_first` if it follows a check, or is the first of its optimiser.
        """
        if self._recoverer and is_first:
            self._recoverer.copy_new_objects(optimisers)
            self._limits.impose(optimisers, self.record.rate_limit, self._keeper.stored)
        self._note_optimisers(optimisers, at)
        self._note_step(optimisers, at)
        if self._recoverer and self._recoverer.steps.is_due:
            self._recoverer.steps.read()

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
        if is_the_last or not self._first_step.awaits_another_pass():
            with self.guard():
                self._settle(self._first_step.stop_tracing())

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
        traced = self._first_step.stop_tracing()
        self.remove_hooks()
        if weights_moved is None or self.phase is Phase.WATCHING:
            self._planner.stop_raising()
        if self.phase is Phase.TRACING and weights_moved is None:
            # A batch without a backward pass shows nothing, so a few more are traced.
            has_trained = self._peers.any_of(bool(traced and traced.trace))
            if has_trained or self._first_step.gives_up():
                self._settle(traced, has_first_weights=not has_trained)
        elif self.phase is Phase.TRACING and self._peers.any_of(bool(weights_moved)):
            # The step is compiled and cannot be traced, so waiting is of no use.
            self._planner.stop_raising()
            self._settle(None, has_first_weights=False)
        rate = self._keeper.stored.training.rate if weights_moved is None else None
        self._diagnoser.on_batch_end(step, loss, accumulated, rate.peak if rate else 0)

    def note_blow_up(self, rate: float | None) -> None:
        """Take the learning rate at which a loop that tells of no batches blew up, or None."""
        training = replace(self._keeper.stored.training, blown_up_rate=rate)
        self._keeper.update(training=training)

    def on_evaluation_start(self, at: Position) -> bool:
        """Prepare for a check at the end of this evaluation, and return whether to make it."""
        if not self._checker.is_new(at):
            return False
        self._update_plan()
        self._first_step.guess()
        plan, sets = self.plan, self._planner.sets
        if sets and not why_unmeasurable(plan, sets):
            for key, each in sets.items():
                each.on_evaluation_start(plan.embedder(self._runner, key))
        return True

    def on_evaluation_end(self) -> None:
        self._checker.training_outputs.remove_hooks()
        for each in self._planner.sets.values():
            each.on_evaluation_end()

    def can_check(self, at: Position) -> bool:
        """Return whether the weights are new, and there is something to measure or to report."""
        if not self._checker.is_new(at):
            return False
        if at.is_evaluation:
            self._planner.require_routes()
        self._first_step.guess()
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
        self._position = self._position if at.is_evaluation else at
        checker = self._checker
        checker.begin(at)
        self._planner.announce_if_silent()
        try:
            embedded = embed_sets(self.plan, self._runner, self._planner.sets)
            result = checker.judge(checker.measure(at, embedded, has_stalled))
        except Exception as error:
            result = checker.lose(at, error)
        checker.publish(result)
        self._responder.on_check(result)
        if at.is_evaluation or not result.reports:
            self._logger.flush(self.record)
        return result

    def take_baseline_scalars(self) -> dict[str, float]:
        """Return a new baseline's values once, for a framework's own loggers to show at step 0."""
        return self._logger.take_baseline_scalars()

    def save_if_healthy(self, step: int | None) -> None:
        """Save the healthy checkpoint, if the latest check passed the weights of this step."""
        self._responder.save_if_healthy(step)

    def has_broken(self, *, look_now: bool = False) -> bool:
        """Return whether `recover=` has seen non-finite weights. It looks every few steps."""
        if self._recoverer and look_now:
            return self._responder.are_weights_non_finite()
        return self._recoverer is not None and self._recoverer.has_broken(self._peers)

    def respond(self, at: Position, *, may_stop: bool = True, is_last: bool = False) -> Response:
        """Stop a collapsed run, or roll it back if that can help. Send this between steps.

        If no more training follows, the step `is_last`, and one bad check is enough for a rollback.
        """
        if self.phase is Phase.WAITING:
            return Response()
        response = self._responder.during_training(at, may_stop=may_stop, is_last=is_last)
        self._logger.flush(self.record)
        return response

    def on_train_end(
        self, at: Position, *, is_interrupted: bool = False, alone: bool = False
    ) -> Response:
        """Treat non-finite weights as a collapse, or roll them back.

        After an error or Ctrl-C, the run `is_interrupted`, and its weights stay as they are.
        If ranks may come here `alone`, nothing is exchanged, and a sharded model is not read.
        """
        self._is_interrupted = is_interrupted
        self._planner.announce_if_silent()
        if self.phase is Phase.WAITING or self._keeper.stored.stop_reason:
            return Response()
        self._wiring.on_train_end()
        self._tell_faults()
        return self._responder.at_the_end(at, may_recover=not is_interrupted, alone=alone)

    def remove_hooks(self) -> None:
        """Take the hooks that follow training off the model."""
        self._first_step.stop_tracing()
        self._retracer.stop()
        self._wiring.stop_tracing()
        self._checker.training_outputs.remove_hooks()
        self._diagnoser.remove_hooks()

    def stop_following(self) -> None:
        """Take off every hook that can be removed at any time, as by a finaliser."""
        self.remove_hooks()
        self._wiring.stop()

    def on_epoch_start(self, optimisers: Sequence[Any]) -> None:
        """Read the weights now, and not in the next step, before the user's code changes them."""
        self._wiring.compare_weights()
        if self._recoverer:
            self._recoverer.before_a_step(optimisers)

    def forget_saved_weights(self) -> None:
        """Expect no particular weights after a resume, since others have been put in on purpose."""
        self._wiring.on_resume(Fingerprints(), None)

    def close(self) -> None:
        self.console.say(" ".join(self.console.take_notes()))
        self._wiring.close()
        self._limits.detach()
        if self._recoverer:
            self._recoverer.close()
        self.remove_hooks()
        self._diagnoser.forget_steps()
        self._planner.close()
        self._logger.close(self.record, is_interrupted=self._is_interrupted)

    def _update_plan(self) -> None:
        """Make a plan that has failed again, and revise it if a later step differs."""
        # While a step is awaited, only a lack of memory is worth another try.
        if self.phase is Phase.WATCHING or not self.plan.fatal_error:
            self._planner.retry()
        self._retracer.compare(self._planner)

    def _settle(self, traced: TraceResult | None, *, has_first_weights: bool = True) -> None:
        self._first_step.settle(traced, self._position, has_first_weights=has_first_weights)
        self._tell_faults()
        self._logger.flush(self.record)
        self._keep_for_the_check(traced.batch if traced else None)

    def _note_optimisers(self, optimisers: Sequence[Any], at: Position) -> None:
        if not optimisers:
            return
        self._wiring.note_optimisers(optimisers, are_all=not self._batch_position.is_evaluation)
        self._limits.follow(optimisers)
        with self._limits.shown(), self.console.contained(RECORDING_TRAINING):
            training = with_optimiser_settings(
                self._keeper.stored.training, optimisers, at.epoch, at.step
            )
            self._keeper.update(training=training)

    def _keep_for_the_check(self, batch: Any) -> None:
        first, next_check = self._planner.sets.get(FIRST), self._next_check
        if first and next_check and first.follows_evaluation:
            next_check = replace(next_check, may_come_early=True)
        if first and next_check and batch is not None:
            first.on_train_batch(batch, next_check)
        self._checker.training_outputs.on_batch_start(self.plan, next_check)

    def _tell_faults(self) -> None:
        """Raise a new fault in the wiring at once, as the next check may be hours away."""
        last = self._keeper.stored.last_report(self.logged_keys)
        steps = self._wiring.steps_since_the_check
        at = miswired.position(self._batch_position, last, steps, self._position.log_step)
        for key in self.logged_keys[:1]:
            record, alerts = self._wiring.news(self._keeper.stored, key, at)
            self._keeper.put(record)
            if alerts:
                self._logger.write_alerts(alerts, self.record, at)
                self._logger.flush(self.record)

    def _expect_a_snapshot(self, at: Position) -> None:
        if self._recoverer:
            problems = problems_among(self._keeper.stored.open_alerts(self._settings.rules))
            self._recoverer.on_train_start(at, self._keeper.stored, has_a_problem=bool(problems))

    def _note_step(self, optimisers: Sequence[Any], at: Position) -> None:
        with self.console.contained(RECORDING_TRAINING):
            if self._recoverer and at.step is not None:
                self._recoverer.steps.note(at.step, optimisers, self._limits.shown)
