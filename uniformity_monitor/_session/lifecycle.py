"""One fit or evaluation, from its first batch to its verdict.

A front end passes on these events, in this order, on every rank:

    expect(checks, batches)          the run's length is known
    use(source)                      a check's batches are chosen
    take_up(epoch, step, …)          only if it resumes: its rates, and its story
    begin(epoch, step)               → RECORDING; the first weights are saved
    for each training batch:
        begin_step(batch)            the first is recorded
        begin_batch(batch, …)        notes for a diagnosis
        after_backward()             → WATCHING; the routes are cut and proven, the baseline taken
        end_batch(loss)
        end_step()
        if a check is due:
            check(epoch, step)
            healthy.save(step)
            stop_if_collapsed()
    end_fit(epoch, step)             non-finite weights are a collapse
    close()

An evaluation has no step to wait for, and begins in WATCHING. A mistake in the user's arguments
raises until the first optimiser step. Nothing else reaches the user's loop.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from enum import Enum, auto
from functools import partial
from typing import Any

import torch

from uniformity_monitor._core.moments import is_dated
from uniformity_monitor._data.sources import Source, TrainingSource
from uniformity_monitor._isolation.isolated import has_lazy_tensors
from uniformity_monitor._locate.aims import is_conclusive
from uniformity_monitor._locate.recorder import Recorder, Recording
from uniformity_monitor._locate.tape import Tape
from uniformity_monitor._session.cadence import too_few_checks
from uniformity_monitor._session.collector import Collector, Outlook
from uniformity_monitor._session.containment import Containment
from uniformity_monitor._session.ending import broken_weights, end_as_collapsed, largest_weights
from uniformity_monitor._session.engine import Engine
from uniformity_monitor._session.findings import Findings
from uniformity_monitor._session.healthy import HealthyCheckpoint, Store
from uniformity_monitor._session.held_out import Sets
from uniformity_monitor._session.printed import WayBack
from uniformity_monitor._session.rate_limit import RateLimit
from uniformity_monitor._session.rates import Rates
from uniformity_monitor._session.record import Record
from uniformity_monitor._session.resuming import limit_rates, note_resume
from uniformity_monitor._session.route_sources import (
    find_best_routes,
    guess_routes,
    routes_still_give,
)
from uniformity_monitor._sinks.registry import Sinks
from uniformity_monitor.report import Report
from uniformity_monitor.rules._intact import is_usable
from uniformity_monitor.rules._verdict import has_a_fit

_MOST_STEPS_WITHOUT_A_BACKWARD_PASS = 8
_RECORDING, _READING_THE_WEIGHTS = "Recording the first step", "Reading the weights"


class Phase(Enum):
    WAITING = auto()
    """For the first training batch."""
    RECORDING = auto()
    """Until a backward pass. A check that cannot wait for one runs on routes from names."""
    WATCHING = auto()
    """The routes are settled."""


class Lifecycle:
    def __init__(
        self,
        collector: Collector,
        sinks: Sinks,
        record: Record,
        *,
        store: Store,
        keeps_healthy: bool = False,
        trains: bool = True,
        suffix: str = "",
        others: Sequence[Findings] = (),
        way_back: WayBack = lambda path, rate: "",
    ) -> None:
        """`others` are the run's other monitors. `store` keeps the healthy checkpoint."""
        self.collector, self.record = collector, record
        self.engine = Engine(collector, sinks, record, suffix, others)
        self.healthy = HealthyCheckpoint(
            store, record, collector.runtime.peers, self.engine.faults, saves=keeps_healthy
        )
        self.rate_limit: RateLimit | None = None
        self.phase = Phase.WAITING if trains else Phase.WATCHING
        self.batches_per_check = math.inf
        self.last_check: tuple[int | None, int | None] | None = None
        """The epoch and step of the latest, whether or not it succeeded."""
        self._peers, self._way_back = collector.runtime.peers, way_back
        self._examiner = self.engine.examiner
        self._recorder: Recorder | None = None
        self._moment: tuple[int | None, int | None] = 0, 0
        self._needs_a_baseline = trains
        self._has_guessed = self._is_resumed = False
        self._outlook = Outlook(math.inf, may_come_early=False, calls=0)
        self._idle_steps = 0
        self._first_weights: dict[str, torch.Tensor] = {}
        has_trained = not trains and has_a_fit(record.history)
        self.containment = Containment(collector, self.engine.faults, has_trained=has_trained)

    # Before training

    def expect(self, checks: float, batches: float) -> None:
        """How many the run will have, each infinite where that is not known."""
        if note := too_few_checks(checks, self.collector.settings):
            self.engine.say(note)
        self.batches_per_check = batches / checks if 1 <= checks < math.inf else math.inf

    def use(self, batches: Source | Sets, shared_batches: float | None = None) -> None:
        """Measure these from now on. The user's own loop may run `shared_batches` of them too."""
        collector = self.collector
        collector.use(batches if isinstance(batches, Sets) else Sets(batches), shared_batches)
        self._has_guessed = False
        if self.phase is Phase.WATCHING:
            with self.containment.setting_up():
                with collector.suggesting_remedies(None):
                    collector.find_routes()
                    if not collector.listens:
                        collector.require_routes()
                collector.announce(self.batches_per_check)

    def take_up(
        self,
        epoch: int | None,
        step: int,
        log_step: int,
        rates: Rates | None = None,
        resume_lr: float | None = None,
        resumed_from: str | None = None,
    ) -> None:
        """The run goes on from the record's last check, or else from this step."""
        self.healthy.find(resumed_from)
        self.rate_limit = limit_rates(self.engine, rates, resume_lr, step) if rates else None
        last = self.last_report()
        point = (last.epoch, last.step) if last else (epoch, step)
        rate = resume_lr if self.rate_limit else None
        note_resume(self.engine, self.healthy, point, log_step, rate)

    def begin(self, epoch: int, step: int) -> None:
        """A resumed run keeps the baseline that it had."""
        self.phase, self._moment = Phase.RECORDING, (epoch, step)
        self._needs_a_baseline &= step == 0 and not self.record.history
        if self.rate_limit is None:
            self.record.rate_limit = None
        with self.engine.faults.contained(_READING_THE_WEIGHTS):
            self._first_weights = largest_weights(self.collector.embedder.model)
        if self.collector.source is None:
            self.phase = Phase.WATCHING
        if has_lazy_tensors(self.collector.embedder.model):
            # Only training may run it first, since that initialises it from the random stream.
            return
        if self._needs_a_baseline:
            self.healthy.note((epoch, 0))
            self.healthy.save(0)
        if self.phase is Phase.RECORDING and not self.collector.runtime.observable:
            self._settle(None)

    def guess(self, so_far: Tape | None = None) -> None:
        """Take routes from names until the step ends, and a baseline that it may replace."""
        collector = self.collector
        if self.phase is Phase.WATCHING and collector.failure and collector.source:
            # The fault may have passed, as a loader's often does.
            with self.containment.setting_up():
                find_best_routes(collector, None, self.engine.faults)
                self.engine.prepare()
        if self.phase is not Phase.RECORDING or self._has_guessed:
            return
        self._has_guessed = True
        with self.containment.setting_up():
            guess_routes(collector)
            if collector.unreached:
                self.engine.say("The first training step will show what to measure.")
            else:
                collector.announce(self.batches_per_check)
                self.engine.prepare()
                self._take_baseline(so_far)

    def forgo_baseline(self) -> None:
        self._needs_a_baseline = False

    def resume(self) -> None:
        """The record has been loaded after `begin`. Its stop stands until a check succeeds."""
        self._needs_a_baseline, self._is_resumed = False, True

    # A training step

    def begin_step(
        self,
        batch: Any,
        batches_to_check: float = 0,
        *,
        may_check_early: bool = False,
        calls: float = 1,
        reports_backward: bool = True,
    ) -> None:
        """`batch` is None where it is not known, and `calls` are the passes until `end_step`.

        Unless the front end `reports_backward` in time, the recorder notices the backward pass.
        """
        collector = self.collector
        self._outlook = Outlook(batches_to_check, may_check_early, calls)
        if self.phase is Phase.RECORDING and collector.runtime.observable:
            self._stop_recording()
            notice = None if reports_backward else self.after_backward
            self._recorder = Recorder(collector.embedder.model, batch, notice)
        elif self.phase is Phase.WATCHING:
            collector.keep_for_the_check(batch, self._outlook)
            self._examiner.begin_step(self._outlook, is_troubled=self.engine.is_troubled)

    def begin_batch(
        self, batch: Any, optimisers: Sequence[Any], epoch: int | None, step: int | None
    ) -> None:
        if self.rate_limit:
            self.rate_limit.follow(optimisers)
        with self.rate_limit.shown() if self.rate_limit else nullcontext():
            self._examiner.note_settings(optimisers, epoch, step)
        # The recorder would take the monitor's own operations for training's.
        self._examiner.begin_batch(batch if self.phase is Phase.WATCHING else None)

    def end_batch(self, step: int, loss: Any, accumulated: int = 1) -> None:
        """`loss` has been divided by the number of batches that are `accumulated`."""
        self._examiner.end_batch(step, loss, accumulated)

    def after_backward(self, *, is_the_last: bool = True) -> None:
        """The weights are still the first, so this is the time for the baseline.

        With several optimisers, the first pass may only train a probe or a discriminator.
        """
        if self.phase is not Phase.RECORDING:
            return
        if not is_the_last and self._recorder:
            so_far = self._recorder.so_far()
            is_enough = self._peers.all_of(is_conclusive(so_far, self.collector.settings.layers))
            if not is_enough:
                self.guess(so_far)
                # This pass's optimiser steps before the routes are settled.
                self.containment.note_optimiser_step()
                return
        with self.containment.hook():
            self._settle(self._stop_recording())

    def end_step(self) -> None:
        """A step without a backward pass shows nothing, so a few more are recorded."""
        recording = self._stop_recording()
        self.release()
        self.containment.note_optimiser_step()
        if limit := self.rate_limit:
            self.record.rate_limit = limit.rate, limit.peak
        if self.phase is not Phase.RECORDING:
            return
        self._idle_steps += 1
        has_trained = self._peers.any_of(recording is not None and recording.tape is not None)
        if has_trained or self._idle_steps >= _MOST_STEPS_WITHOUT_A_BACKWARD_PASS:
            self._settle(recording, has_first_weights=not has_trained)

    def stop_waiting(self) -> None:
        """The weights have moved in a step that could not be seen."""
        if self.phase is Phase.RECORDING:
            self._stop_recording()
            self.containment.note_optimiser_step()
            self._settle(None, has_first_weights=False)

    # A validation loop

    def begin_evaluation(self, *, checks: bool) -> None:
        """If it `checks`, it ends in `check`."""
        collector = self.collector
        if not checks:
            if self.phase is Phase.WAITING and collector.shared_batches is not None:
                collector.note_layers_that_run()
            return
        self.guess()
        if collector.validation:
            collector.validation.start()
        elif not isinstance(collector.source, TrainingSource):
            # Before validation, where another callback may swap in averaged weights.
            self.engine.capture()

    def begin_evaluated_batch(self, batch: Any) -> None:
        if self.collector.validation:
            self.collector.validation.before_batch(batch)

    def end_evaluated_batch(self) -> None:
        if self.collector.validation:
            self.collector.validation.after_batch()

    def require_routes(self) -> None:
        """After an evaluation without a fit, whose own loop was the last hope for a layer."""
        if self.collector.source and not self.collector.failure:
            with self.containment.setting_up(), self.collector.suggesting_remedies(None):
                self.collector.require_routes()

    def end_evaluation(self) -> None:
        self.collector.release()
        self.engine.forget()

    # A check

    def is_new(self, epoch: int, step: int) -> bool:
        """Whether these weights have not been checked yet, in this run or the one it resumes."""
        last = self.last_report()
        return (epoch, step) not in (self.last_check, last and (last.epoch, last.step))

    def last_report(self) -> Report | None:
        history = self.record.history
        reports = next((history[key] for key in self.engine.keys.all() if key in history), [])
        return next((report for report in reversed(reports) if is_dated(report)), None)

    def prepare_check(self) -> bool:
        """A collective: whether there are batches to measure, and routes unless none will come."""
        collector, source = self.collector, self.collector.source
        if self.phase is Phase.WAITING:
            return False
        self.guess()
        if collector.failure or source is None:
            return collector.failure is not None
        if self.phase is Phase.RECORDING and collector.unreached and not collector.listens:
            return False
        if isinstance(source, TrainingSource):
            return self._peers.any_of(source.samples > 0)
        return True

    def check(self, epoch: int | None, step: int | None, log_step: int) -> dict[str, Report]:
        """Measure, judge and publish. Returns the reports, or nothing after a fault."""
        self.release()
        self.last_check = epoch, step
        self._moment = self._moment if self.last_check == (None, None) else self.last_check
        reports = self.engine.check(epoch, step, log_step, restart=self._is_resumed)
        self._is_resumed &= not reports
        if reports and self.last_check != (None, None) and self.healthy.saves:
            self.healthy.note((epoch, step) if self.engine.is_healthy() else None, reports)
        return reports

    def stop_if_collapsed(self, log_step: int) -> bool:
        """A collective."""
        stops = self.engine.stop_if_collapsed(log_step, self._way_back)
        if stops:
            self.healthy.write_stop_reason(str(self.record.stop_reason))
        return stops

    # The end

    def end_fit(self, epoch: int | None, step: int | None, log_step: int) -> None:
        """Call on every rank if the model is sharded."""
        collector, broken = self.collector, list[str]()
        if self.phase is Phase.WAITING or self.record.stop_reason:
            return
        look = partial(broken_weights, collector.embedder.model, self._first_weights)
        with self.engine.faults.contained(_READING_THE_WEIGHTS):
            is_sharded = collector.runtime.sharded_root is not None
            broken = max(self._peers.everyone(look), key=len) if is_sharded else look()
        if broken:
            end_as_collapsed(self.engine, broken, (epoch, step), log_step, self._way_back)
            self.healthy.write_stop_reason(str(self.record.stop_reason))

    def release(self) -> None:
        """Take every tap off the model."""
        self._stop_recording()
        self.collector.release()
        self._examiner.release()

    def close(self, *, concludes: bool = True) -> None:
        """Of a run's monitors, only the one that `concludes` prints the verdict."""
        if self.rate_limit:
            self.rate_limit.detach()
        self.release()
        self.collector.close()
        self.engine.close(concludes=concludes)

    # From RECORDING to WATCHING

    def _settle(self, recording: Recording | None, *, has_first_weights: bool = True) -> None:
        """A collective: cut and prove the routes, or else take them from names."""
        collector, engine = self.collector, self.engine
        self.phase = Phase.WATCHING
        if recording and recording.fault:
            engine.faults.report(_RECORDING, recording.fault)
        own = recording.tape if recording else None
        all_have_one = self._peers.all_of(own is not None)
        tape = own if all_have_one else None
        # A loop may make its backward pass under autocast, which its checks are not.
        with (
            self.containment.setting_up(tape),
            torch.autocast(collector.runtime.device.type, enabled=False),
        ):
            has_a_guessed_baseline = self._needs_a_baseline and bool(self.record.baseline)
            guessed = collector.sample_rows() if has_a_guessed_baseline else {}
            if tape:
                self._examiner.learn(tape)
            find_best_routes(collector, tape, engine.faults)
            if has_a_guessed_baseline and not routes_still_give(collector, guessed):
                self.record.baseline = {}
            collector.announce(self.batches_per_check)
            engine.prepare()
            self._needs_a_baseline &= has_first_weights or bool(self.record.baseline)
            self._take_baseline(tape)
        self._needs_a_baseline = False
        engine.conclude_the_step(*self._moment)
        collector.keep_for_the_check(recording.batch if recording else None, self._outlook)

    def _take_baseline(self, tape: Tape | None) -> None:
        is_lazy = has_lazy_tensors(self.collector.embedder.model)
        if self._needs_a_baseline and not (self.record.baseline or is_lazy):
            self.engine.take_baseline(tape.statistics if tape else None)
            if not all(map(is_usable, self.record.baseline.values())):
                self.healthy.withdraw_the_first()

    def _stop_recording(self) -> Recording | None:
        return self._recorder.stop() if self._recorder else None
