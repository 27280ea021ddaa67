"""One fit, validation or test under Lightning: when to check, to log and to stop."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from uniformity_monitor._adapters.lightning import batches, scalars
from uniformity_monitor._adapters.lightning._compat import logger_step, skipped_epoch_end
from uniformity_monitor._adapters.lightning.cadence import Pace
from uniformity_monitor._adapters.lightning.environment import rates_of, step_after_the_curves
from uniformity_monitor._adapters.lightning.healthy import HealthyFile, after_the_models_hook
from uniformity_monitor._session.cadence import Cadence
from uniformity_monitor._session.lifecycle import Lifecycle, Phase
from uniformity_monitor._session.rates import overridden
from uniformity_monitor._sinks.base import scalars_of
from uniformity_monitor._torch.taps import Taps


class Stage:
    def __init__(
        self, trainer: Any, lifecycle: Lifecycle, cadence: Cadence, store: HealthyFile
    ) -> None:
        self.lifecycle, self._engine = lifecycle, lifecycle.engine
        self._trainer, self._cadence, self._store = trainer, cadence, store
        self._pace = Pace(trainer, cadence)
        self._fitting = trainer.state.fn == "fit"
        self._saving, self._until_closed = Taps(), ExitStack()
        self._held_patience: dict[int, int] = {}
        self._paused_schedulers = ExitStack()
        self._last_epoch = trainer.current_epoch
        self._evaluation_checks = False
        """Whether the evaluation now running ends in a check."""

    def take_up(self, given: list[float], resume_lr: float | None) -> None:
        """The fit goes on from a checkpoint, or after a stop. `given` are the model's own rates."""
        trainer, lifecycle, rates = self._trainer, self.lifecycle, rates_of(self._trainer)
        note = overridden(given, rates.bases(), lifecycle.record.training.rate)
        if note and not resume_lr:
            self._engine.say(note)
        path = trainer.ckpt_path and os.fspath(trainer.ckpt_path)
        when = trainer.current_epoch, trainer.global_step, logger_step(trainer)
        lifecycle.take_up(*when, rates, resume_lr, path)
        if limit := lifecycle.rate_limit:
            self._until_closed.enter_context(scalars.with_rates_in_force(trainer, limit))

    def training_start(self) -> None:
        """Make the check that Lightning skips when it resumes from an epoch's last batch."""
        trainer, epoch = self._trainer, self._trainer.current_epoch - 1
        has_held_out = self._engine.settings.held_out is not None
        validated = not has_held_out and batches.validates(trainer)
        checks = self._pace.training_start(at_each_validation=validated)
        if not trainer.fast_dev_run:
            self.lifecycle.expect(checks, self._pace.batches)
        if skipped_epoch_end(trainer) and has_held_out and self._is_due(epoch):
            self._begin(None)
            if self._check(epoch, logger_step(trainer)):
                scalars.log_directly(trainer, self._engine, logger_step(trainer))
            self._stop_if_due(epoch + 1)

    def training_batch_start(self, batch: Any) -> None:
        self._pace.batch_start()
        self._last_epoch = self._trainer.current_epoch
        self._begin(batch)
        epoch_is_due = self._is_due(self._trainer.current_epoch)
        self.lifecycle.begin_step(
            batch,
            self._pace.batches_to_check(epoch_is_due=epoch_is_due),
            may_check_early=epoch_is_due and math.isinf(self._pace.epoch_length),
        )
        trainer = self._trainer
        self.lifecycle.begin_batch(
            batch, trainer.optimizers, trainer.current_epoch, trainer.global_step
        )

    def backward_end(self) -> None:
        if not self._is_inside_a_sharded_forward():
            self.lifecycle.after_backward(is_the_last=len(self._trainer.optimizers) < 2)

    def training_batch_end(self, index: int, outputs: Any) -> None:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        self.lifecycle.end_step()
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        self.lifecycle.end_batch(self._pace.step_before, loss, trainer.accumulate_grad_batches)
        self._log_baseline()
        if (limit := self.lifecycle.rate_limit) and limit.latest is not None:
            scalars.log_rate(trainer, self._engine, limit.latest)
        self._pace.batch_end(index)
        checked = self._pace.step_is_due() and self._check(epoch, logger_step(trainer))
        if checked:
            scalars.log(trainer, self._engine, logger_step(trainer), at_once=True)
        if checked or trainer.min_steps:
            self._stop_if_due(epoch)
        self.save_if_healthy()

    def training_epoch_end(self) -> None:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        self._pace.epoch_end()
        if self._engine.settings.held_out is not None:
            # A run that resumes after an epoch's last batch comes here first.
            self._begin(None)
        is_due = self._is_due(epoch) and not self._follows_validation()
        # Lightning has counted the last batch by now, but logs at that batch's step.
        if is_due and self._check(epoch, logger_step(trainer) - 1):
            scalars.log(trainer, self._engine, max(logger_step(trainer) - 1, 0))
        self._supply_watched_keys()
        self._stop_if_due(epoch + 1)
        if self.lifecycle.healthy.is_due:
            # The model may yet move its teacher, which a resumed run would otherwise miss.
            module = trainer.lightning_module
            self._saving = after_the_models_hook(module, "on_train_epoch_end", self.save_if_healthy)

    def training_end(self) -> None:
        lifecycle, trainer = self.lifecycle, self._trainer
        lifecycle.end_fit(self._last_epoch, trainer.global_step, max(logger_step(trainer) - 1, 0))
        has_begun = lifecycle.phase is not Phase.WAITING
        if has_begun and lifecycle.last_check is None and not lifecycle.record.history:
            self._engine.say(
                "The fit ended before any check was completed. If none was due, lower "
                "every_n_epochs= or every_n_steps=, or set held_out=."
            )

    def evaluation_start(self) -> None:
        trainer = self._trainer
        if not self._fitting:
            with self.lifecycle.containment.setting_up():
                batches.choose_for_evaluation(self.lifecycle, trainer)
        else:
            self._follow_validation_loader()
            if not trainer.sanity_checking and self.lifecycle.collector.source:
                # A run that resumes before a validation comes here first.
                self._begin(None)
        is_due = not self._fitting or self._checks_at_validation()
        self._evaluation_checks = is_due and not trainer.sanity_checking
        self.lifecycle.begin_evaluation(checks=self._evaluation_checks)
        if self._evaluation_checks and not self.lifecycle.collector.validation:
            self._note_checked_weights()

    def evaluated_batch_start(self, batch: Any) -> None:
        if self._evaluation_checks and not self._store.has_checked_weights:
            self._note_checked_weights()
        self.lifecycle.begin_evaluated_batch(batch)

    def evaluated_batch_end(self) -> None:
        self.lifecycle.end_evaluated_batch()

    def evaluation_epoch_end(self) -> None:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        if not self._fitting:
            self.lifecycle.require_routes()
        step = logger_step(trainer)
        own_step = step if self._fitting else max(step, step_after_the_curves(trainer))
        if self._evaluation_checks and self._check(epoch, own_step):
            scalars.log(trainer, self._engine, own_step)
            if own_step != step:
                self._until_closed.enter_context(scalars.moved_to(own_step, trainer, self._engine))
            self._stop_if_due(epoch + trainer.is_last_batch)
        self.lifecycle.end_evaluation()
        self._evaluation_checks = False
        self._forget_weights_unless_due()
        if self._fitting and not trainer.sanity_checking:
            self._supply_watched_keys()

    def save_if_healthy(self) -> None:
        self.lifecycle.healthy.save(self._trainer.global_step)
        self._store.forget_checked_weights()

    def close(self, *, concludes: bool) -> None:
        self._saving.remove()
        self._paused_schedulers.close()
        self._until_closed.close()
        self.lifecycle.close(concludes=concludes)

    def _begin(self, batch: Any) -> None:
        trainer, lifecycle = self._trainer, self.lifecycle
        if lifecycle.phase is not Phase.WAITING:
            return
        if lifecycle.collector.source is None:
            by_step = self._cadence.every_n_steps is not None
            with lifecycle.containment.setting_up():
                batches.choose_for_fit(lifecycle, trainer, batch, by_step=by_step)
        if trainer.fast_dev_run:
            lifecycle.forgo_baseline()
        lifecycle.begin(trainer.current_epoch, trainer.global_step)
        self._forget_weights_unless_due()
        if self._is_inside_a_sharded_forward():
            lifecycle.guess()

    def _is_inside_a_sharded_forward(self) -> bool:
        """Whether backward passes come where the monitor cannot run the model."""
        is_sharded = self._engine.runtime.sharded_root is not None
        return is_sharded and not self._trainer.lightning_module.automatic_optimization

    def _log_baseline(self) -> None:
        if values := self._engine.reporter.take_unlogged_baseline():
            scalars.log_directly(self._trainer, self._engine, 0, values)

    def _follows_validation(self) -> bool:
        return self.lifecycle.collector.shared_batches is not None

    def _follow_validation_loader(self) -> None:
        """Take up the validation loader when it first appears, and whenever it is reloaded."""
        trainer, lifecycle = self._trainer, self.lifecycle
        source = lifecycle.collector.source
        by_epoch = self._engine.settings.held_out is None and self._cadence.every_n_steps is None
        follows = self._follows_validation() or (source is None and by_epoch)
        is_taken_up = getattr(source, "loader", None) is batches.evaluation_loader(trainer)[0]
        if follows and batches.validates(trainer) and not is_taken_up:
            with self._engine.faults.contained("Reading the validation loader"):
                batches.choose_for_evaluation(lifecycle, trainer)

    def _checks_at_validation(self) -> bool:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        if self.lifecycle.phase is Phase.WAITING or not self._is_new(epoch):
            return False
        if self._follows_validation():
            # An epoch that was due may have had no validation.
            last = self.lifecycle.last_report()
            first = min((last.epoch or 0) + 1, epoch) if last else 0
            return self._is_due(epoch) or self._cadence.due_in_epochs(first, epoch)
        ends_epoch = trainer.is_last_batch or trainer.should_stop
        return self._is_read(epoch) or (ends_epoch and self._is_due(epoch))

    def _is_due(self, epoch: int) -> bool:
        return self._cadence.due_in_epochs(epoch, epoch) or self._is_read(epoch)

    def _is_read(self, epoch: int) -> bool:
        """Whether another callback acts on a key in this epoch, where a stale one would mislead."""
        return bool(scalars.watched_keys(self._trainer, self._engine.keys.all(), epoch))

    def _is_new(self, epoch: int) -> bool:
        return self.lifecycle.is_new(epoch, self._trainer.global_step)

    def _check(self, epoch: int, log_step: int) -> bool:
        """Measure and judge, and say whether that worked."""
        if self._fitting and not self._is_new(epoch):
            return False
        is_ready = self.lifecycle.prepare_check()
        if not is_ready:
            return False
        when = (epoch, self._trainer.global_step) if self._fitting else (None, None)
        reports = self.lifecycle.check(when[0], when[1], max(log_step, 0))
        if self.lifecycle.healthy.is_due and not self._evaluation_checks:
            self._note_checked_weights()
        self._paused_schedulers.close()
        self._paused_schedulers.enter_context(
            scalars.without_stale_readings(self._trainer, self._engine)
        )
        self._log_baseline()
        return bool(reports)

    def _note_checked_weights(self) -> None:
        if self.lifecycle.healthy.saves:
            with self._engine.faults.contained("Copying the checked weights"):
                self._store.note_checked_weights()

    def _forget_weights_unless_due(self) -> None:
        if not self.lifecycle.healthy.is_due:
            self._store.forget_checked_weights()

    def _supply_watched_keys(self) -> None:
        trainer, engine = self._trainer, self._engine
        watched = scalars.watched_keys(trainer, engine.keys.all())
        collector = self.lifecycle.collector
        if not (watched and (collector.source or collector.failure)):
            return
        scalars.note_wrong_modes(trainer, watched, engine)
        known = scalars_of(engine.record.latest()) | engine.scalars()
        if self.lifecycle.last_check and (engine.is_blind or engine.keys.lost()):
            known = watched | known
        scalars.hold_patience(trainer, watched, self._held_patience, blind=engine.is_blind)
        scalars.supply(trainer, {key: known[key] for key in watched if key in known})

    def _stop_if_due(self, epochs_done: int) -> None:
        """A stop that min_epochs or min_steps defers is dropped if the run recovers first."""
        trainer = self._trainer
        min_epochs, min_steps = trainer.min_epochs or 0, trainer.min_steps or 0
        may_stop = self._fitting and epochs_done >= min_epochs and trainer.global_step >= min_steps
        if may_stop and self.lifecycle.stop_if_collapsed(logger_step(trainer)):
            trainer.should_stop = True
