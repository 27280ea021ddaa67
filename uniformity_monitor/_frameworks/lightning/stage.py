"""One fit, validation or test under Lightning: when to check, to log and to stop."""

from typing import Any

from torch.nn.parameter import is_lazy

from uniformity_monitor._capture.containers import leaves
from uniformity_monitor._capture.data.sources import TrainingSource
from uniformity_monitor._capture.taps import LastingTaps
from uniformity_monitor._engine.cadence import Cadence, too_few_checks
from uniformity_monitor._engine.engine import Engine
from uniformity_monitor._engine.keys import scalars_of
from uniformity_monitor._frameworks.lightning import batches, scalars
from uniformity_monitor._frameworks.lightning._compat import logger_step, skipped_epoch_end
from uniformity_monitor._frameworks.lightning.cadence import Pace
from uniformity_monitor._frameworks.lightning.healthy import after_the_models_hook, save_healthy
from uniformity_monitor.report import Report
from uniformity_monitor.rules._intact import is_usable

_MOST_OBSERVED_STEPS = 8


class Stage:
    """A mistake in the set-up raises until the first training batch, and never later."""

    def __init__(
        self, trainer: Any, engine: Engine, cadence: Cadence, healthy_suffix: str | None
    ) -> None:
        """`healthy_suffix` ends the name of the healthy checkpoint. With None, none is kept."""
        self.engine, self.watch = engine, engine.watch
        self._trainer = trainer
        self._cadence = cadence
        self._pace = Pace(trainer, cadence)
        self._fitting = trainer.state.fn == "fit"
        self._healthy_suffix = None if trainer.fast_dev_run else healthy_suffix
        self._unsaved: tuple[int, int] | None = None
        """The epoch and step of a healthy check whose checkpoint is still to be saved."""
        self._saving = LastingTaps()
        self._had_backward = self._blind = False
        self._held_patience: dict[int, int] = {}
        self._steps_observed = 0
        self._started = False
        self._attempted = False
        self._checking = False
        """Whether the evaluation now running ends in a check."""

    def training_start(self) -> None:
        """Make the check that Lightning skips when it resumes from an epoch's last batch."""
        trainer, epoch = self._trainer, self._trainer.current_epoch - 1
        held_out = self.engine.settings.held_out is not None
        validated = not held_out and batches.validates(trainer)
        checks = self._pace.training_start(at_each_validation=validated)
        self.watch.batches_per_check = self._pace.batches_per_check(checks)
        if (note := too_few_checks(checks, self.engine.settings)) and not trainer.fast_dev_run:
            self.engine.say(note)
        if skipped_epoch_end(trainer) and held_out and self._is_due(epoch) and self._is_new(epoch):
            self._start(None)
            if self._check(epoch, logger_step(trainer)):
                scalars.log_directly(trainer, self.engine, logger_step(trainer))
            self._stop_if_due(epoch + 1)

    def training_batch_start(self, batch: Any) -> None:
        self._pace.batch_start()
        if not self._started and not self._has_lazy_tensors():
            self._start(batch)
            if self._trainer.global_step == 0 and not self._trainer.fast_dev_run:
                self._take_baseline()
        self.watch.begin_step(batch)
        if self.watch.proof.unverified() and self._is_near_a_check(batch):
            self.watch.proof.listen(calls=1)

    def backward_end(self) -> None:
        self._had_backward = True

    def training_batch_end(self, batch: Any, index: int) -> None:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        self.watch.proof.pause()
        if not self._started:
            self._start(batch)
        if self.watch.awaits_a_step:
            self._end_observed_step()
        self._pace.batch_end(index)
        if isinstance(source := self.watch.source, TrainingSource):
            source.offer(batch, self._pace.batches_to_check(epoch_is_due=self._is_due(epoch)))
        checked = self._pace.step_is_due() and self._check(epoch, logger_step(trainer))
        if checked:
            scalars.log(trainer, self.engine, to_loggers=False)
            scalars.log_directly(trainer, self.engine, logger_step(trainer))
        if checked or trainer.min_steps:
            self._stop_if_due(epoch)
        self.save_if_healthy()

    def training_epoch_end(self) -> None:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        self._pace.epoch_end()
        if not self._started and self.engine.settings.held_out is not None:
            # A run that resumes after an epoch's last batch comes here first.
            self._start(None)
        due = self._is_due(epoch) and self._is_new(epoch) and not self.watch.listener
        # Lightning has counted the last batch by now, but logs at that batch's step.
        if due and self._check(epoch, logger_step(trainer) - 1):
            scalars.log(trainer, self.engine)
        self._supply_watched_keys()
        self._stop_if_due(epoch + 1)
        if self._unsaved and self._healthy_suffix is not None:
            # The model may yet move its teacher, which a resumed run would otherwise miss.
            module = trainer.lightning_module
            self._saving = after_the_models_hook(module, "on_train_epoch_end", self.save_if_healthy)

    def training_end(self) -> None:
        if self._started and not self._attempted and not self.engine.record.history:
            self.engine.say(
                "The fit ended before any check was completed. If none was due, lower "
                "every_n_epochs= or every_n_steps=, or set held_out=."
            )

    def evaluation_start(self) -> None:
        engine, sanity = self.engine, self._trainer.sanity_checking
        if self._fitting:
            self._follow_validation_loader()
        else:
            batches.choose_for_evaluation(self.watch, self._trainer)
        self._checking = not sanity and (not self._fitting or self._checks_at_validation())
        if self.watch.listener:
            if self._checking or (sanity and self.watch.listener.unreachable):
                self.watch.listener.start()
        elif self._checking and not isinstance(self.watch.source, TrainingSource):
            # Before validation, where another callback may swap in averaged weights.
            engine.capture()

    def evaluation_epoch_end(self) -> None:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        if not self._fitting or (trainer.sanity_checking and not self.watch.awaits_a_step):
            self.watch.require_routes()
        if self._checking and self._check(epoch, logger_step(trainer)):
            scalars.log(trainer, self.engine)
            self._stop_if_due(epoch + trainer.is_last_batch)
        self.engine.forget()
        if self._fitting and not trainer.sanity_checking:
            self._supply_watched_keys()

    def save_if_healthy(self) -> None:
        unsaved, self._unsaved = self._unsaved, None
        suffix = self._healthy_suffix
        if unsaved and suffix is not None and unsaved[1] == self._trainer.global_step:
            with self.engine.faults.contained("Saving the healthy checkpoint"):
                save_healthy(self._trainer, self.engine.record, unsaved[0], suffix)

    def close(self, *, concludes: bool) -> None:
        self._saving.remove()
        self.engine.close(concludes=concludes)

    def _start(self, batch: Any) -> None:
        self._started = True
        if self.watch.source is None:
            by_step = self._cadence.every_n_steps is not None
            batches.choose_for_fit(self.watch, self._trainer, batch, by_step=by_step)
        self.engine.prepare()

    def _take_baseline(self) -> None:
        self.engine.take_baseline()
        if all(map(is_usable, self.engine.record.baseline.values())):
            self._unsaved = self._trainer.current_epoch, 0
            self.save_if_healthy()

    def _log_baseline(self) -> None:
        values, self.engine.unlogged_baseline = self.engine.unlogged_baseline, {}
        if values:
            scalars.log_directly(self._trainer, self.engine, 0, values)

    def _end_observed_step(self) -> None:
        """A step without a backward pass shows nothing, so a few more are observed."""
        trainer, watch = self._trainer, self.watch
        self.engine.end_step(trainer.current_epoch, trainer.global_step)
        self._log_baseline()
        self._steps_observed += 1
        if watch.awaits_a_step:
            hidden = any(watch.runtime.peers.everyone(lambda: self._had_backward))
            watch.awaits_a_step = not hidden and self._steps_observed < _MOST_OBSERVED_STEPS
            if not watch.awaits_a_step:
                watch.announce()

    def _is_near_a_check(self, batch: Any) -> bool:
        """Whether the next check may need this batch's rows."""
        left = self._pace.batches_to_check(epoch_is_due=self._is_due(self._trainer.current_epoch))
        share = self.watch.runtime.peers.share(self.watch.settings.max_samples)
        rows = min((tensor.size(0) for tensor in leaves(batch) if tensor.ndim), default=1)
        return self.watch.listener is not None or (left - 2) * max(rows, 1) <= share

    def _follow_validation_loader(self) -> None:
        """Take up the validation loader when it first appears, and whenever it is reloaded."""
        engine, trainer = self.engine, self._trainer
        if (
            engine.settings.held_out is not None
            or self._cadence.every_n_steps is not None
            or isinstance(self.watch.source, TrainingSource)
            or not batches.validates(trainer)
            or getattr(self.watch.source, "loader", None) is batches.evaluation_loader(trainer)[0]
        ):
            return
        if self._started:
            with engine.faults.contained("Reading the validation loader"):
                batches.choose_for_evaluation(self.watch, trainer)
        elif not self._has_lazy_tensors():
            batches.choose_for_evaluation(self.watch, trainer)

    def _has_lazy_tensors(self) -> bool:
        """Running such a model first would initialise it from the monitor's random stream."""
        model = self._trainer.lightning_module
        return any(map(is_lazy, [*model.parameters(), *model.buffers()]))

    def _checks_at_validation(self) -> bool:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        if not self._is_new(epoch):
            return False
        if self.watch.listener:
            # An epoch that was due may have had no validation.
            last = self._last_report()
            first = min((last.epoch or 0) + 1, epoch) if last else 0
            return self._is_due(epoch) or self._cadence.due_in_epochs(first, epoch)
        ends_epoch = trainer.is_last_batch or trainer.should_stop
        return self._is_read(epoch) or (ends_epoch and self._is_due(epoch))

    def _is_due(self, epoch: int) -> bool:
        return self._cadence.due_in_epochs(epoch, epoch) or self._is_read(epoch)

    def _is_read(self, epoch: int) -> bool:
        """Whether another callback acts on a key in this epoch, where a stale one would mislead."""
        return bool(scalars.watched_keys(self._trainer, self.engine.keys.all(), epoch))

    def _is_new(self, epoch: int) -> bool:
        """Whether these weights have not been checked yet."""
        last = self._last_report()
        return last is None or (last.epoch, last.step) != (epoch, self._trainer.global_step)

    def _last_report(self) -> Report | None:
        history = self.engine.record.history
        reports = next((history[key] for key in self.engine.keys.all() if key in history), [])
        return next((report for report in reversed(reports) if report.step is not None), None)

    def _check(self, epoch: int, log_step: int) -> bool:
        """Measure and judge, and say whether that worked."""
        source, step = self.watch.source, self._trainer.global_step
        if source is None or (isinstance(source, TrainingSource) and source.is_empty()):
            return False
        if self.watch.unreached and self.watch.awaits_a_step and not self.watch.listener:
            # A resumed run has yet to show the route.
            return False
        self._attempted = True
        when = (epoch, step) if self._fitting else (None, None)
        self._blind = not self.engine.check(when[0], when[1], max(log_step, 0))
        if self._blind:
            return False
        self._log_baseline()
        keeps_one = self._fitting and self._healthy_suffix is not None
        self._unsaved = (epoch, step) if keeps_one and self.engine.is_healthy() else None
        return True

    def _supply_watched_keys(self) -> None:
        watched = scalars.watched_keys(self._trainer, self.engine.keys.all())
        if watched and self.watch.source:
            history = self.engine.record.history
            known = scalars_of({key: reports[-1] for key, reports in history.items()})
            known = (known | self.engine.scalars()) or (watched if self._attempted else {})
            scalars.hold_patience(self._trainer, watched, self._held_patience, blind=self._blind)
            scalars.supply(self._trainer, {key: known[key] for key in watched if key in known})

    def _stop_if_due(self, epochs_done: int) -> None:
        """A stop that min_epochs or min_steps defers is dropped if the run recovers first."""
        trainer = self._trainer
        min_epochs, min_steps = trainer.min_epochs or 0, trainer.min_steps or 0
        may_stop = self._fitting and epochs_done >= min_epochs and trainer.global_step >= min_steps
        if may_stop and self.engine.stop_if_collapsed(logger_step(trainer)):
            trainer.should_stop = True
