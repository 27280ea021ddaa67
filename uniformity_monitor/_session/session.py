"""The Session: one fit or evaluation, from its first batch to its verdict.

An adapter sends these events, in this order, on every rank:

    use_sets(choose)                 the sets to measure are known
    on_resume(at)                    only if the run goes on from a checkpoint
    on_train_start(at)               the first weights are saved
    for each training batch:
        on_optimisers(optimisers, at)
        on_batch_start(batch)        the first batch is traced
        on_backward()                the plan is made from the trace, and the baseline is taken
        on_batch_end(step, loss)
        if a check is due and can_check(at):
            check(at)
            save_if_healthy(step)
            stop_if_collapsed(at)
    on_train_end(at)                 non-finite weights count as a collapse
    close()

An evaluation that ends in a check lies between `on_evaluation_start` and `on_evaluation_end`.
Send each event inside `guard()`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._checkpoints.kept import Kept
from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.console import Faults
from uniformity_monitor._core.errors import SetupError, is_out_of_memory, without_frames
from uniformity_monitor._core.position import Position, RunLength
from uniformity_monitor._core.private_names import warn_of_missing
from uniformity_monitor._core.resume import Resume, story_of
from uniformity_monitor._diagnose.diagnoser import NOTING, Diagnoser
from uniformity_monitor._embed.keys import FIRST
from uniformity_monitor._embed.plan import Plan
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._embed.step_routes import StepRoutes
from uniformity_monitor._isolation.isolated import has_lazy_tensors
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._locate.aims import is_conclusive
from uniformity_monitor._locate.description import cautions, describe_plan
from uniformity_monitor._locate.planner import (
    gives_the_same,
    make_plan,
    sample_embeddings,
    unrouted_plan,
    while_awaiting_a_step,
)
from uniformity_monitor._locate.recorder import Recorder, Recording
from uniformity_monitor._locate.remedies import with_remedies
from uniformity_monitor._locate.tape import Tape
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.training import with_settings
from uniformity_monitor._session import judging, printed
from uniformity_monitor._session.blame import is_users_mistake
from uniformity_monitor._session.checkpointer import (
    SAVING,
    Checkpointer,
    CheckpointStore,
    read_stop_reason,
)
from uniformity_monitor._session.ending import (
    broken_weights,
    describe_broken,
    largest_weights,
    non_finite_alerts,
)
from uniformity_monitor._session.measuring import (
    Measured,
    count_skipped,
    dated,
    embed_sets,
    make_reports,
    measure_baseline,
    why_unmeasurable,
    with_training_losses,
)
from uniformity_monitor._session.rate_limit import RateLimit, limit_learning_rate
from uniformity_monitor._session.rates import Rates, overridden
from uniformity_monitor._session.readiness import prepare_device, why_no_room
from uniformity_monitor._session.result import CheckResult
from uniformity_monitor._session.run_logger import OtherVerdicts, RunLogger
from uniformity_monitor._sets.eval_set import EvalSet, NextCheck, SetResult, Sets, as_sets
from uniformity_monitor._sets.training_outputs import TrainingOutputs
from uniformity_monitor._settings import Settings
from uniformity_monitor._sinks.base import Embeddings, scalars_of
from uniformity_monitor._sinks.registry import Sinks
from uniformity_monitor._torch._compat import missing_names
from uniformity_monitor._torch.runtime import Runtime
from uniformity_monitor.rules._intact import is_usable
from uniformity_monitor.rules._verdict import has_a_fit

_MOST_BATCHES_WITHOUT_A_BACKWARD_PASS = 8
_CHECKING, _READING_THE_WEIGHTS = "A check", "Reading the weights"


class Phase(Enum):
    WAITING = auto()
    """Training has not begun."""
    TRACING = auto()
    """No backward pass has been seen. A check that cannot wait uses routes from names."""
    WATCHING = auto()
    """The plan is settled."""


@dataclass(frozen=True)
class Siblings:
    """A monitor's place among the other monitors of its run."""

    suffix: str = ""
    """What it adds to its layers' names, if an earlier monitor has taken them."""
    verdicts: OtherVerdicts = tuple
    prints_verdict: bool = True


class Session:
    """Owns the run's Record and its current Plan. Every rank keeps the same, and rank 0 writes."""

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
        evaluates_with: StepRoutes | None = None,
    ) -> None:
        """For an evaluation outside training, `evaluates_with` holds what an earlier fit traced."""
        self._peers, self._siblings = runtime.peers, siblings or Siblings()
        is_main, trains = runtime.peers.rank == 0, evaluates_with is None
        self.console = Faults(strict=settings.strict, prints=is_main)
        self.phase = Phase.WAITING if trains else Phase.WATCHING
        self.plan = Plan(
            settings=settings,
            suffix=self._siblings.suffix,
            matryoshka_width=runtime.matryoshka_width,
            traced=evaluates_with or StepRoutes(),
        )
        self.last_check: CheckResult | None = None
        self.rate_limit: RateLimit | None = None
        self._record, self._settings, self._runtime = record, settings, runtime
        self._sets: Sets = {}
        self._runner = runner = Runner.of(model, settings, runtime)
        self._diagnoser = Diagnoser(runner, self.console)
        self._training_outputs = TrainingOutputs(runner)
        self._checkpointer = Checkpointer(store, runtime.peers, self.console)
        self._keeps_healthy, self._resume_command = keeps_healthy, store.resume_command
        sinks = sinks if is_main else Sinks()
        self._logger = RunLogger(sinks, record, runner, self.console, self._siblings.verdicts)
        self._recorder: Recorder | None = None
        self._position = Position(0, 0)
        self._next_check: NextCheck | None = None
        self._batches_per_check = math.inf
        self._first_weights: dict[str, Tensor] = {}
        self._embeddings: Embeddings = {}
        self._confirmed: list[Alert] | None = None
        self._needs_baseline = trains
        self._has_trained = not trains and has_a_fit(record.history)
        self._has_guessed = self._has_own_baseline = self._was_loaded = False
        self._untraced_batches = self._checks = self._lost_checks = 0
        self._announced = ""
        self._unlogged_baseline: dict[str, float] = {}
        if is_main:
            warn_of_missing("torch", missing_names())

    @property
    def record(self) -> Record:
        if limit := self.rate_limit:
            return replace(self._record, rate_limit=(limit.rate, limit.peak))
        return self._record

    @property
    def logged_keys(self) -> list[str]:
        return self.plan.keys.logged

    @property
    def is_save_due(self) -> bool:
        return self._checkpointer.is_due

    def guard(self) -> AbstractContextManager[None]:
        """Turn errors into warnings. A mistake in the arguments raises until training has begun."""
        return self.console.contained("Monitoring", raises_setup_errors=not self._has_trained)

    # Before training

    def use_sets(self, choose: Callable[[Runner], Sequence[EvalSet]]) -> None:
        """Measure the sets that `choose` returns from now on."""
        with self._setting_up():
            sets, self._has_guessed = as_sets(choose(self._runner)), False
            for each in self._sets.values():
                each.close()
            self._sets = sets
            self._runner.limit.reset(sets[FIRST].evaluated_rows)
            self._use(unrouted_plan(self.plan, self._runner, sets))
            if self.phase is Phase.WATCHING:
                self._replan()
                self._raise_if(None if sets[FIRST].is_passive else self.plan.missing_route)
                self._announce()

    def load(self, record: Record) -> None:
        """Go on from a record that was loaded late. Its stop stands until a check succeeds."""
        own, self._needs_baseline, self._was_loaded = self._record, False, True
        self._record = replace(record, verified=own.verified, layers=own.layers)
        self._logger.skip(record)

    def on_resume(
        self,
        at: Position,
        rates: Rates | None = None,
        resume_lr: float | None = None,
        resumed_from: str | None = None,
    ) -> None:
        """Record that the run goes on from its last check, or else from `at`."""
        record = replace(self._record, kept=self._checkpointer.find(self._record, resumed_from))
        if rates and not resume_lr:
            self.console.say(overridden(rates.given, rates.bases(), record.training.rate))
        with self.console.contained("Applying resume_lr="), preserved_rng(self._runtime.device):
            if rates and (
                limit := limit_learning_rate(rates, resume_lr, record.rate_limit, at.step or 0)
            ):
                self.rate_limit = limit
                self.console.say(printed.limit_in_force(limit.rate, limit.in_force()))
        stop = record.earlier_stop or record.stop_reason
        with self.console.contained("Reading the earlier attempt"):
            stop = stop or self._peers.from_rank_zero(
                lambda: read_stop_reason(record.kept) or self._logger.logged_stop()
            )
        last = record.last_report(self.logged_keys) or at
        resume = Resume(last.epoch, last.step, stop, resume_lr if self.rate_limit else None)
        self._record = record.resumed(resume)
        self._logger.on_resume(self._record, at.log_step)
        self.console.say(story_of([resume]))

    def on_train_start(
        self, at: Position, length: RunLength | None = None, *, takes_baseline: bool = True
    ) -> None:
        """A resumed run keeps the baseline that it had."""
        model, length = self._runner.model, length or RunLength()
        self.console.say(printed.too_few_checks(length.checks, self._settings))
        self.phase = Phase.TRACING if self._sets else Phase.WATCHING
        self._position, self._batches_per_check = at, length.batches_per_check
        self._needs_baseline &= takes_baseline and at.step == 0 and not self._record.history
        self._record = replace(self._record, rate_limit=None)
        with self.console.contained(_READING_THE_WEIGHTS):
            self._first_weights = largest_weights(model)
        if has_lazy_tensors(model):
            # Only training may run it first, since that initialises it from the random stream.
            return
        if self._needs_baseline and self._keeps_healthy:
            self._checkpointer.schedule(at, {}, self._record)
            self.save_if_healthy(0)
        if self.phase is Phase.TRACING and not self._runtime.observable:
            self._settle(None)

    def ensure_plan(self, so_far: Tape | None = None) -> None:
        """Make a plan now, without waiting for a step. After a failure, try again."""
        error = self.plan.error
        if error and self._sets and (self.phase is Phase.WATCHING or is_out_of_memory(error)):
            # The failure may have passed, as a loader's often does.
            with self._setting_up():
                self._replan()
                self._require_routes()
                self._prepare()
        if self.phase is not Phase.TRACING or self._has_guessed:
            return
        self._has_guessed = True
        with self._setting_up():
            plan = make_plan(self.plan, self._runner, self._sets, self.console)
            self._use(while_awaiting_a_step(plan, self._runner))
            self._raise_if(self.plan.fatal_error)
            if self.plan.unreached:
                self.console.say("The first training step will show what to measure.")
            else:
                self._announce()
                self._prepare()
                self._take_baseline(so_far)

    # A training batch

    def on_optimisers(self, optimisers: Sequence[Any], at: Position) -> None:
        """Note the learning rate and the weight decay, for a diagnosis."""
        if self.rate_limit:
            self.rate_limit.follow(optimisers)
        in_force = self.rate_limit.shown() if self.rate_limit else nullcontext()
        with in_force, self.console.contained(NOTING):
            training = with_settings(self._record.training, optimisers, at.epoch, at.step)
            self._record = replace(self._record, training=training)

    def on_batch_start(
        self, batch: Any, next_check: NextCheck | None, *, reports_backward: bool = True
    ) -> None:
        """A loop that does not tell of its batches gives None for both, after each check.

        Unless the adapter `reports_backward`, the trace itself notices the backward pass.
        """
        if self._sets and self._sets[FIRST].follows_evaluation and next_check:
            next_check = replace(next_check, may_come_early=True)
        self._next_check = next_check
        if self.phase is Phase.TRACING and self._runtime.observable:
            self._stop_tracing()
            on_backward = None if reports_backward else self.on_backward
            self._recorder = Recorder(self._runner.model, batch, on_backward)
        elif self.phase is Phase.WATCHING:
            self._keep_for_the_check(batch)
            self._diagnoser.on_batch_start(batch, next_check, self.plan, self._record.start)

    def on_backward(self, *, is_the_last: bool = True) -> None:
        """Settle the plan and take the baseline, since no weight has moved yet.

        With several optimisers, an earlier pass may only train a probe or a discriminator.
        """
        if self.phase is not Phase.TRACING:
            return
        if not is_the_last and self._recorder:
            so_far = self._recorder.so_far()
            is_enough = self._peers.all_of(is_conclusive(so_far, self._settings.layers))
            if not is_enough:
                self.ensure_plan(so_far)
                # This pass's optimiser steps before the plan is settled.
                self._has_trained = True
                return
        with self.guard():
            self._settle(self._stop_tracing())

    def on_batch_end(
        self, step: int, loss: Any, *, accumulated: int = 1, weights_moved: bool | None = None
    ) -> None:
        """`loss` has been divided by the number of batches that are `accumulated`.

        A loop that does not tell of its batches says whether the weights moved since the start.
        """
        recording = self._stop_tracing()
        self.remove_hooks()
        self._has_trained |= weights_moved is not False
        if self.phase is Phase.TRACING and weights_moved is None:
            # A batch without a backward pass shows nothing, so a few more are traced.
            self._untraced_batches += 1
            has_trained = self._peers.any_of(bool(recording and recording.tape))
            if has_trained or self._untraced_batches >= _MOST_BATCHES_WITHOUT_A_BACKWARD_PASS:
                self._settle(recording, has_first_weights=not has_trained)
        elif self.phase is Phase.TRACING and self._peers.any_of(bool(weights_moved)):
            # The step is compiled and cannot be traced, so waiting is of no use.
            self._has_trained = True
            self._settle(None, has_first_weights=False)
        self._diagnoser.on_batch_end(step, loss, accumulated)

    # An evaluation

    def on_evaluation_start(self) -> None:
        """Send this only before an evaluation that ends in a check."""
        self.ensure_plan()
        if self._sets and not why_unmeasurable(self.plan, self._sets):
            for key, each in self._sets.items():
                each.on_evaluation_start(self.plan.embedder(self._runner, key))

    def on_evaluation_end(self) -> None:
        self._training_outputs.remove_hooks()
        for each in self._sets.values():
            each.on_evaluation_end()

    # A check

    def is_new(self, at: Position) -> bool:
        """Return whether these weights are still unchecked, in this run and the one it resumes."""
        earlier = self.last_check and self.last_check.at, self._record.last_report(self.logged_keys)
        return all((each.epoch, each.step) != (at.epoch, at.step) for each in earlier if each)

    def can_check(self, at: Position) -> bool:
        """Return whether the weights are new, and there is something to measure or to report."""
        if self.phase is Phase.WAITING or not (at.is_evaluation or self.is_new(at)):
            return False
        if at.is_evaluation and self._sets and not self.plan.error:
            # The user's own loop was the last chance for a layer that has no route.
            with self._setting_up():
                self._require_routes()
        self.ensure_plan()
        if self.plan.error or not self._sets:
            return self.plan.error is not None
        first = self._sets[FIRST]
        awaits_a_step = self.phase is Phase.TRACING and self.plan.unreached and not first.is_passive
        return not awaits_a_step and first.is_ready()

    def check(self, at: Position, has_stalled: Callable[[], bool] = bool) -> CheckResult:
        """Measure, judge, diagnose and publish. An error loses this check, and no more.

        A loop that gives no loss says with `has_stalled` whether its steps moved no weight.
        """
        self.remove_hooks()
        self.last_check, self._checks = CheckResult(at), self._checks + 1
        self._position = self._position if at.is_evaluation else at
        self._record = replace(self._record, layers=self.logged_keys)
        try:
            embedded = embed_sets(self.plan, self._runner, self._sets)
            result = self._judge(at, self._measure(at, embedded, has_stalled))
        except Exception as error:
            self.console.report(_CHECKING, error)
            self._lost_checks += 1
            result = CheckResult(at, failures=dict.fromkeys(self.logged_keys, error), error=error)
        self.last_check = result
        self._raise_alerts(
            judging.blind_alerts(result.failures, self.logged_keys, self._record, at)
        )
        self._logger.write_check(self._record, result)
        self._tell(result.alerts)
        if result.reports and self._keeps_healthy and not at.is_evaluation:
            is_healthy = judging.is_healthy(self._record, self.plan)
            self._checkpointer.schedule(at if is_healthy else None, result.reports, self._record)
        return result

    def take_baseline_scalars(self) -> dict[str, float]:
        """Return a new baseline's values once, for a framework's own loggers to show at step 0."""
        scalars, self._unlogged_baseline = self._unlogged_baseline, {}
        return scalars

    def save_if_healthy(self, step: int | None) -> None:
        """Save the healthy checkpoint, if the latest check passed the weights of this step."""
        before = self._record
        with self.console.contained(SAVING):
            if claimed := self._checkpointer.claim(self.record, step):
                # A framework asks for the monitor's state as it writes the checkpoint.
                self._record = claimed
                try:
                    self._record = replace(claimed, kept=self._checkpointer.write(claimed))
                except Exception:
                    self._record = before
                    raise

    def discard_checkpoint(self, kept: Kept) -> None:
        """Remove a checkpoint that this session saved, of weights that are not worth keeping."""
        if self._record.kept is kept:
            self._record = replace(self._record, kept=None, healthy_checkpoint=None)
        self._checkpointer.discard(kept)

    def stop_if_collapsed(self, at: Position) -> bool:
        """Return whether the run should stop now. If so, the reason is published."""
        record, rules, stoppers = self._record, self._settings.rules, self.plan.keys.stoppers
        ongoing = record.open_alerts(rules)
        critical = [a for a in ongoing if a.severity == "critical" and a.layer in stoppers]
        if record.stop_reason or record.stop_deferred or not critical:
            return False
        if self._confirmed is None:
            confirm = partial(judging.still_critical, record, critical, rules, self.console)
            self._confirmed = self._peers.from_rank_zero(confirm)
        if not self._confirmed:
            return False
        if not judging.is_about(record.diagnosis, first := self._confirmed[0]):
            diagnosis = self._diagnoser.diagnose(first, self.plan, self._sets, record)
            self._record = record = replace(record, diagnosis=diagnosis)
        # Only rank 0 may see the healthy checkpoint, which the reason names.
        why = partial(printed.why_it_stops, record, self._confirmed, ongoing, self._resume_command)
        self._stop(self._peers.from_rank_zero(why), at)
        return True

    # The end

    def on_train_end(self, at: Position) -> None:
        """Treat non-finite weights as a collapse. Only a sharded model needs this on every rank."""
        if self.phase is Phase.WAITING or self._record.stop_reason:
            return
        broken: list[str] = []
        look = partial(broken_weights, self._runner.model, self._first_weights)
        with self.console.contained(_READING_THE_WEIGHTS):
            broken = (
                max(self._peers.everyone(look), key=len) if self._runtime.is_sharded else look()
            )
        if broken:
            finding = describe_broken(broken)
            self._record = replace(self._record, layers=self.logged_keys)
            self._raise_alerts(non_finite_alerts(self._record, self.plan.keys.judged, finding, at))
            self._stop(printed.why_it_ended(self._record, finding, at, self._resume_command), at)

    def remove_hooks(self) -> None:
        """Take the hooks that follow training off the model."""
        self._stop_tracing()
        self._training_outputs.remove_hooks()
        self._diagnoser.remove_hooks()

    def close(self) -> None:
        if self.rate_limit:
            self.rate_limit.detach()
        self.remove_hooks()
        self._diagnoser.forget_steps()
        for each in self._sets.values():
            each.close()
        embeddings, self._embeddings = self._embeddings, {}
        self._logger.close(self._record, embeddings)
        with self.console.contained("Publishing"):
            if self._checks and self.last_check and self._siblings.prints_verdict:
                scene = self._logger.scene(self._record)
                self.console.say(printed.conclusion(scene, self.plan.keys, self.last_check.at))
        if self._lost_checks:
            self.console.say(f"{self._lost_checks} of {self._checks} checks were lost to faults.")
        self._checks = self._lost_checks = 0

    # Making a plan

    def _settle(self, recording: Recording | None, *, has_first_weights: bool = True) -> None:
        """Go from TRACING to WATCHING, with routes from the trace or else from names."""
        self.phase, runner = Phase.WATCHING, self._runner
        if recording and recording.fault:
            self.console.report("Recording the first step", recording.fault)
        all_have_one = self._peers.all_of(bool(recording and recording.tape))
        tape = recording.tape if recording and all_have_one else None
        # A loop may make its backward pass under autocast, which its checks are not.
        with self._setting_up(tape), torch.autocast(runner.device.type, enabled=False):
            has_guessed_baseline = self._needs_baseline and bool(self._record.baseline)
            guessed = sample_embeddings(self.plan, runner) if has_guessed_baseline else {}
            if tape:
                self._diagnoser.on_trace(tape)
            self._replan(tape)
            self._require_routes(tape)
            if has_guessed_baseline and not gives_the_same(self.plan, runner, guessed):
                self._record = replace(self._record, baseline={})
            self._announce()
            self._prepare()
            self._needs_baseline &= has_first_weights
            self._take_baseline(tape)
        self._needs_baseline = False
        for topic, caution in cautions(self.plan.traced).items() if self._peers.rank == 0 else ():
            self.console.warn(topic, caution)
        # If the user's loop supplies the embeddings, the first check shows whether they agree.
        if not self._sets[FIRST].is_passive:
            self._note_verified(self._position)
            self._publish_baseline()
        self._keep_for_the_check(recording.batch if recording else None)

    def _replan(self, tape: Tape | None = None) -> None:
        self._use(make_plan(self.plan, self._runner, self._sets, self.console, tape))
        self._raise_if(self.plan.fatal_error, tape)

    def _use(self, plan: Plan) -> None:
        for key in self._sets.keys() - plan.sets.keys():
            self._sets[key].close()
        self.plan, self._sets = plan, {k: v for k, v in self._sets.items() if k in plan.sets}
        self._record = replace(self._record, layers=plan.keys.logged)
        for key, each in self._sets.items():
            each.on_new_plan(plan, plan.embedder(self._runner, key))

    def _require_routes(self, tape: Tape | None = None) -> None:
        if not self._sets[FIRST].has_seen_every_layer():
            self._raise_if(self.plan.missing_route, tape)

    def _raise_if(self, error: Exception | None, tape: Tape | None = None) -> None:
        if isinstance(error, SetupError):
            raise with_remedies(error, self._runner, self._sets[FIRST], tape) from error.__cause__
        if error:
            raise error

    @contextmanager
    def _setting_up(self, tape: Tape | None = None) -> Iterator[None]:
        """Raise the user's mistakes. After any other error, each check is lost and says why."""
        try:
            yield
        except Exception as error:
            plan, is_mistake = self.plan, False
            if isinstance(error, SetupError) and not (self._has_trained or self._settings.strict):
                given = error, plan, self._runner, self._sets.get(FIRST), tape
                is_mistake = any(self._peers.everyone(partial(is_users_mistake, *given)))
            if is_mistake or self._settings.strict:
                raise
            # A layer without a route may still be read from the user's loop.
            if not (plan.unreached and isinstance(error, type(plan.unreached))):
                self._use(plan.failed(without_frames(error)))
            self.console.warn("Setting up", printed.nothing_can_be_measured(error))

    def _announce(self) -> None:
        line = describe_plan(self.plan, self._runner, self._sets, self._batches_per_check)
        self.console.say("" if line == self._announced else line)
        self._announced = line

    def _prepare(self) -> None:
        given = self.plan, self._sets[FIRST], self._runtime
        self.plan.keys.require_distinct()
        if error := self._peers.from_rank_zero(lambda: why_no_room(*given)):
            raise error
        with self.console.contained(_CHECKING):
            self.console.say_once("memory", prepare_device(*given))

    def _take_baseline(self, tape: Tape | None) -> None:
        has_one, runner = bool(self._record.baseline), self._runner
        if (
            has_one
            or not (self._needs_baseline and self.plan.routed)
            or has_lazy_tensors(runner.model)
        ):
            return
        with self.console.contained(_CHECKING):
            statistics = tape.statistics if tape else None
            baseline, start = measure_baseline(
                self.plan, runner, self._sets, self.console, statistics
            )
            self._record = replace(self._record, baseline=baseline, start=start)
            self._has_own_baseline = bool(baseline)
        kept = self._record.kept
        # The first weights are saved before they can be measured, and may turn out to be bad.
        if kept and kept.step == 0 and not all(map(is_usable, self._record.baseline.values())):
            self.discard_checkpoint(kept)

    def _stop_tracing(self) -> Recording | None:
        return self._recorder.stop() if self._recorder else None

    # The steps of a check

    def _keep_for_the_check(self, batch: Any) -> None:
        if self._sets and self._next_check and batch is not None:
            self._sets[FIRST].on_train_batch(batch, self._next_check)
        self._training_outputs.on_batch_start(self.plan, self._next_check)

    def _measure(
        self, at: Position, embedded: Mapping[str, SetResult], has_stalled: Callable[[], bool]
    ) -> Measured:
        lost = 0.0
        if (agreement := embedded[FIRST].agreement) is not None:
            self.plan = replace(self.plan, agreement=agreement)
            self._record = replace(self._record, layers=self.logged_keys)
        if not at.is_evaluation:
            batches = self._diagnoser.take_batches()
            training, lost = with_training_losses(self._record.training, batches, self._peers)
            self._record = replace(self._record, training=training)
            self._note_verified(at)
        outputs = partial(self._training_outputs.take, self.plan.unverified)
        measured = make_reports(embedded, self.plan, self._runner, self.console, outputs)
        skipped = count_skipped(embedded[FIRST], self._peers, self.console)
        if any(each.metrics.get("non_finite_rows") for each in measured.reports.values()):
            lost = 1.0 if has_stalled() else lost
        return replace(measured, reports=dated(measured.reports, at, self.plan, skipped, lost))

    def _judge(self, at: Position, measured: Measured) -> CheckResult:
        self._publish_baseline()
        if self._was_loaded:
            self._record, self._was_loaded = self._record.restarted(), False
        record, rules, reports = self._record, self._settings.rules, measured.reports
        record.add(reports)
        # Rank 0 alone judges, so that a rule with a bug cannot make the ranks disagree.
        judged = [key for key in self.plan.keys.judged if key in reports]
        judge = partial(judging.new_alerts, record, judged, rules, self.console)
        alerts, diagnosis = self._peers.from_rank_zero(judge), record.diagnosis
        if not at.is_evaluation:
            alerts, diagnosis = self._diagnoser.review(alerts, self.plan, self._sets, record)
        record.add(alerts=alerts)
        self._record = replace(record, diagnosis=diagnosis, stop_deferred=False)
        self._embeddings, self._confirmed = measured.embeddings, None
        if self._checks == self._lost_checks + 1:
            for key, report in reports.items():
                self.console.say_once("small groups", printed.small_groups(key, report))
        collapsed = {a.layer for a in record.open_alerts(rules) if a.severity == "critical"}
        return CheckResult(at, reports, alerts, scalars_of(reports, collapsed), measured.failures)

    def _note_verified(self, at: Position) -> None:
        plan = self.plan
        verified = {plan.keys.of(name): plan.verified(name) for name in self._settings.layers}
        self._record = replace(self._record, verified={**self._record.verified, **verified})
        self._raise_alerts(judging.unverified_alerts(plan, self._record, at))

    def _publish_baseline(self) -> None:
        if self._has_own_baseline:
            baseline = judging.comparable_baseline(self._record.baseline, self.plan)
            self._record = replace(self._record, baseline=baseline)
            if self._logger.write_baseline(self._record):
                self._unlogged_baseline = scalars_of(baseline)

    def _raise_alerts(self, alerts: Sequence[Alert]) -> None:
        self._record.add(alerts=alerts)
        self._tell(alerts)

    def _tell(self, alerts: Sequence[Alert]) -> None:
        for alert in alerts:
            self.console.say(printed.as_printed(alert, self._record))
            if self._peers.rank == 0 and self._settings.on_alert:
                with self.console.contained("on_alert"), preserved_rng(self._runtime.device):
                    self._settings.on_alert(alert)

    def _stop(self, reason: str, at: Position) -> None:
        self._record = replace(self._record, stop_reason=reason)
        self.console.say(reason)
        self._logger.write_stop(self._record, at)
        self._checkpointer.write_stop_reason(self._record.kept, reason)
