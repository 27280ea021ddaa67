"""The Lightning adapter, which decides when a fit, validation or test checks, logs and stops."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from uniformity_monitor._adapters.base import Adapter
from uniformity_monitor._adapters.cadence import Cadence
from uniformity_monitor._adapters.lightning import batches, rollbacks, scalars
from uniformity_monitor._adapters.lightning._compat import logger_step, skipped_epoch_end
from uniformity_monitor._adapters.lightning.environment import (
    learning_rates_of,
    next_free_step,
)
from uniformity_monitor._adapters.lightning.schedule import CheckSchedule
from uniformity_monitor._adapters.lightning.store import LightningStore, after_the_models_hook
from uniformity_monitor._core.position import Position, RunLength
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._session.first_step import Phase
from uniformity_monitor._session.result import CheckResult
from uniformity_monitor._session.session import Session
from uniformity_monitor._sets.eval_set import EvalSet, NextCheck
from uniformity_monitor._sets.validation_set import ValidationSet
from uniformity_monitor._sinks.base import scalars_of
from uniformity_monitor._torch.hooks import Hooks
from uniformity_monitor._torch.runtime import Runtime


class LightningAdapter(Adapter):
    def __init__(
        self,
        session: Session,
        trainer: Any,
        runtime: Runtime,
        cadence: Cadence,
        store: LightningStore | None,
    ) -> None:
        """`store` is None unless the healthy checkpoint is kept."""
        super().__init__(session)
        self._trainer, self._runtime, self._cadence, self._store = trainer, runtime, cadence, store
        self._settings = session.plan.settings
        self._schedule, self._length = CheckSchedule(trainer, cadence), RunLength()
        self._is_fitting = trainer.state.fn == "fit"
        self._first_set: EvalSet | None = None
        self._last_epoch = trainer.current_epoch
        self._evaluation_checks = False
        """Whether the evaluation that is running ends in a check."""
        self._held_patience: dict[int, int] = {}
        self._must_act = False
        """Whether a check in validation, where weights may be swapped, is yet to be acted on."""
        self._was_stopping = True
        """False only from the start of a validation that the fit was to go on after."""
        self._pending_save = Hooks()
        self._until_next_batch = self._until_closed.enter_context(ExitStack())
        self._paused_schedulers = self._until_closed.enter_context(ExitStack())

    def on_resume(self, given_lrs: list[float], resume_lr: float | None) -> None:
        trainer = self._trainer
        path = trainer.ckpt_path and os.fspath(trainer.ckpt_path)
        self.session.on_resume(self._now(), learning_rates_of(trainer, given_lrs), resume_lr, path)
        self._show_the_limit(partial(scalars.logging_limited_lr, trainer))

    def on_train_start(self) -> None:
        """Make the check that Lightning skips when it resumes from an epoch's last batch."""
        trainer, has_held_out = self._trainer, self._settings.held_out is not None
        validated = not has_held_out and batches.validates(trainer)
        length = self._schedule.on_train_start(at_each_validation=validated)
        self._length = RunLength() if trainer.fast_dev_run else length
        epoch = trainer.current_epoch - 1
        if skipped_epoch_end(trainer) and has_held_out and self._is_due(epoch):
            self._begin(None)
            at = replace(self._now(), epoch=epoch)
            if self.session.can_check(at) and (values := self._after_check(self.session.check(at))):
                scalars.log_directly(trainer, values, at.log_step, self._console)
            self._log_directly(self._respond(epochs_done=epoch + 1))

    def on_train_epoch_start(self) -> None:
        """The model's own hook comes next, and may reset a head or a teacher in every epoch."""
        self.session.on_epoch_start(self._trainer.optimizers)

    def on_train_batch_start(self, batch: Any) -> None:
        self._schedule.batch_start()
        self._last_epoch = self._trainer.current_epoch
        self._begin(batch)
        if self._must_act:
            self._log_directly(self._respond(epochs_done=self._last_epoch))
        self._until_next_batch.close()
        self._was_stopping = True
        epoch_is_due = self._is_due(self._last_epoch)
        next_check = NextCheck(
            self._schedule.batches_to_check(epoch_is_due=epoch_is_due),
            may_come_early=epoch_is_due and math.isinf(self._schedule.epoch_length),
        )
        self.session.on_batch_start(self._now(), batch, self._trainer.optimizers, next_check)

    def on_after_backward(self) -> None:
        if not self._is_inside_a_sharded_forward():
            self.session.on_backward(is_the_last=len(self._trainer.optimizers) < 2)

    def on_train_batch_end(self, index: int, outputs: Any) -> None:
        trainer, session, at = self._trainer, self.session, self._now()
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        session.on_batch_end(
            self._schedule.step_before, loss, accumulated=trainer.accumulate_grad_batches
        )
        self._log_baseline()
        if (limit := session.lr_limit) and limit.latest is not None:
            scalars.log_learning_rate(trainer, limit.latest, self._console)
        self._schedule.batch_end(index)
        has_stepped = trainer.global_step != self._schedule.step_before
        is_read = bool(self._settings.recover) and rollbacks.are_weights_read_next(trainer, index)
        has_broken = has_stepped and session.has_broken(look_now=is_read)
        is_due = self._schedule.step_is_due() and session.can_check(at)
        values = self._after_check(session.check(at)) if is_due else {}
        is_deferred = trainer.min_steps and (has_stepped or not self._settings.recover)
        if (values or has_broken or is_deferred) and (
            restored := self._respond(
                epochs_done=trainer.current_epoch,
                is_last=self._ends_the_fit(ends_the_epoch=trainer.is_last_batch),
            )
        ):
            self._log_directly(values or restored)
            values = values and restored
        if values:
            scalars.log(trainer, values, at.log_step, self._console, at_once=True)
        self.save_if_healthy()

    def on_train_epoch_end(self) -> None:
        trainer, session, epoch = self._trainer, self.session, self._trainer.current_epoch
        self._schedule.epoch_end()
        if self._settings.held_out is not None:
            # A run that resumes after an epoch's last batch comes here first.
            self._begin(None)
        at = self._at_the_last_batch(epoch)
        is_last = self._ends_the_fit(ends_the_epoch=True)
        is_due = self._is_due(epoch) or bool(is_last and self._settings.recover)
        is_due = is_due and not self._validation and session.can_check(at)
        values = self._after_check(session.check(at)) if is_due else {}
        if restored := self._respond(epochs_done=epoch + 1, at=at, is_last=is_last):
            # Callbacks that read a key must get the values of the weights that they would save.
            scalars.log_directly(trainer, values, at.log_step, self._console)
        if restored or values:
            scalars.log(trainer, restored or values, at.log_step, self._console)
        self._fill_watched_keys()
        if session.is_save_due:
            # The model's hook may still update its teacher, which the checkpoint must include.
            module, hook = trainer.lightning_module, "on_train_epoch_end"
            self._pending_save = after_the_models_hook(module, hook, self.save_if_healthy)

    def on_train_end(self) -> None:
        session = self.session
        if restored := session.on_train_end(self._at_the_last_batch(self._last_epoch)).restored:
            scalars.log_directly(
                self._trainer, restored.scalars, restored.at.log_step, self._console
            )
        if session.phase is not Phase.WAITING and not (
            session.last_check or session.record.history
        ):
            self._console.say(
                "The fit ended before any check was completed. If none was due, lower "
                "every_n_epochs= or every_n_steps=, or set held_out=."
            )

    def on_evaluation_start(self) -> None:
        trainer, session = self._trainer, self.session
        if not self._is_fitting:
            self._use_sets(lambda runner: batches.sets_for_evaluation(runner, trainer))
        else:
            self._follow_validation_loader()
            if not trainer.sanity_checking and self._first_set:
                # A run that resumes before a validation comes here first.
                self._begin(None)
        at = self._now() if self._is_fitting else Position(None, None)
        is_due = not trainer.sanity_checking and (at.is_evaluation or self._is_due_at_validation())
        self._was_stopping = trainer.should_stop
        self._evaluation_checks = is_due and session.on_evaluation_start(at)
        if self._evaluation_checks and not self._validation:
            self._note_checked_weights()
        elif self._validation and session.phase is Phase.WAITING:
            self._validation.on_sanity_check_start()

    def on_evaluation_batch_start(self, batch: Any) -> None:
        if self._evaluation_checks and self._store and not self._store.has_checked_weights:
            self._note_checked_weights()
        if self._validation:
            self._validation.on_batch_start(batch)

    def on_evaluation_batch_end(self) -> None:
        if self._validation:
            self._validation.on_batch_end()

    def on_evaluation_epoch_end(self) -> None:
        trainer, session, now = self._trainer, self.session, self._now()
        at = now
        if not self._is_fitting:
            at = Position(None, None, max(now.log_step, next_free_step(trainer)))
        is_due = self._evaluation_checks and session.can_check(at)
        if is_due and (values := self._after_check(session.check(at))):
            scalars.log(trainer, values, at.log_step, self._console)
            if at.log_step != now.log_step:
                self._until_closed.enter_context(scalars.log_at_step(at.log_step, trainer, values))
            self._must_act = self._is_fitting and bool(self._settings.recover)
            if not self._must_act:
                self._respond(epochs_done=trainer.current_epoch + trainer.is_last_batch)
        session.on_evaluation_end()
        self._evaluation_checks = False
        self._forget_weights_unless_due()
        if self._is_fitting and not trainer.sanity_checking:
            self._fill_watched_keys()

    def save_if_healthy(self) -> None:
        self.session.save_if_healthy(self._trainer.global_step)
        self._forget_weights_unless_due()

    def close(self) -> None:
        self._pending_save.remove()
        super().close()

    # Choosing the sets and the time of a check

    @property
    def _validation(self) -> ValidationSet | None:
        return self._first_set if isinstance(self._first_set, ValidationSet) else None

    def _now(self) -> Position:
        trainer = self._trainer
        return Position(trainer.current_epoch, trainer.global_step, logger_step(trainer))

    def _at_the_last_batch(self, epoch: int) -> Position:
        """Return the last batch's position. Lightning has counted it, but logs at its step."""
        return Position(epoch, self._trainer.global_step, max(logger_step(self._trainer) - 1, 0))

    def _use_sets(self, choose: Callable[[Runner], list[EvalSet]]) -> None:
        def remembered(runner: Runner) -> list[EvalSet]:
            sets = choose(runner)
            self._first_set = sets[0]
            return sets

        self.session.use_sets(remembered)

    def _begin(self, batch: Any) -> None:
        """Start the session's training, at whichever hook comes first."""
        trainer, session = self._trainer, self.session
        if session.phase is not Phase.WAITING:
            return
        if self._first_set is None:
            by_step, batches_per_check = self._cadence.by_step, self._length.batches_per_check
            self._use_sets(
                lambda runner: batches.sets_for_fit(
                    runner, trainer, batch, batches_per_check, by_step=by_step
                )
            )
        has_no_baseline = trainer.fast_dev_run or isinstance(
            self._first_set, batches.PlaceholderSet
        )
        session.on_train_start(
            self._now(),
            self._length,
            takes_baseline=not has_no_baseline,
            plan_now=self._is_inside_a_sharded_forward(),
        )
        self._forget_weights_unless_due()

    def _is_inside_a_sharded_forward(self) -> bool:
        """Return whether backward passes happen where the monitor cannot run the model."""
        is_manual = not self._trainer.lightning_module.automatic_optimization
        return self._runtime.is_sharded and is_manual

    def _follow_validation_loader(self) -> None:
        """Use the validation loader when it first appears, and whenever it is reloaded."""
        trainer, current = self._trainer, self._validation
        by_epoch = self._settings.held_out is None and not self._cadence.by_step
        follows = current or (self._first_set is None and by_epoch)
        is_in_use = (current and current.loader) is batches.evaluation_loader(trainer)[0]
        if follows and batches.validates(trainer) and not is_in_use:
            with self._console.contained("Reading the validation loader"):
                new = batches.validation_set(trainer, self._settings, self._runtime)
                self._use_sets(lambda _: [new])

    def _is_due_at_validation(self) -> bool:
        trainer, session, epoch = self._trainer, self.session, self._trainer.current_epoch
        if self._validation:
            # An epoch that was due may have had no validation.
            last = session.record.last_report(session.logged_keys)
            first = min((last.epoch or 0) + 1, epoch) if last else 0
            return self._is_due(epoch) or self._cadence.due_in_epochs(first, epoch)
        ends_epoch = trainer.is_last_batch or trainer.should_stop
        return self._is_watched(epoch) or (ends_epoch and self._is_due(epoch))

    def _is_due(self, epoch: int) -> bool:
        return self._cadence.due_in_epochs(epoch, epoch) or self._is_watched(epoch)

    def _is_watched(self, epoch: int) -> bool:
        """Return whether another callback reads a key in this epoch, and needs a fresh value."""
        return bool(scalars.watched_keys(self._trainer, self.session.logged_keys, epoch))

    # After a check

    def _after_check(self, result: CheckResult) -> Mapping[str, float]:
        """Do what follows every check, and return its scalars. A failed check has none."""
        if self.session.is_save_due and not self._evaluation_checks:
            self._note_checked_weights()
        self._paused_schedulers.close()
        self._paused_schedulers.enter_context(
            scalars.skipping_stale_schedulers(
                self._trainer, self.session.logged_keys, result.scalars
            )
        )
        self._log_baseline()
        return result.scalars

    def _log_baseline(self) -> None:
        if values := self.session.take_baseline_scalars():
            scalars.log_directly(self._trainer, values, 0, self._console)

    def _note_checked_weights(self) -> None:
        if self._store:
            with self._console.contained("Copying the checked weights"):
                self._store.note_checked_weights()

    def _forget_weights_unless_due(self) -> None:
        if self._store and not self.session.is_save_due:
            self._store.forget_checked_weights()

    def _fill_watched_keys(self) -> None:
        trainer, session, last = self._trainer, self.session, self.session.last_check
        watched = scalars.watched_keys(trainer, session.logged_keys)
        if not (watched and (self._first_set or session.plan.error)):
            return
        scalars.report_wrong_modes(trainer, watched, self._console)
        known = {**scalars_of(session.record.latest()), **(last.scalars if last else {})}
        is_blind = last is not None and not last.reports
        if is_blind or (last and last.failures):
            known = watched | known
        scalars.hold_patience(trainer, watched, self._held_patience, blind=is_blind)
        scalars.fill_missing_metrics(trainer, {key: known[key] for key in watched if key in known})

    def _respond(
        self, *, epochs_done: int, at: Position | None = None, is_last: bool = False
    ) -> Mapping[str, float]:
        """Stop, unless min_epochs or min_steps defers it. After a rollback, return its scalars."""
        trainer = self._trainer
        self._must_act = False
        if not self._is_fitting:
            return {}
        min_epochs, min_steps = trainer.min_epochs or 0, trainer.min_steps or 0
        may_stop = epochs_done >= min_epochs and trainer.global_step >= min_steps
        response = self.session.respond(at or self._now(), may_stop=may_stop, is_last=is_last)
        if response.stops:
            trainer.should_stop = True
        if response.restored is None:
            return {}
        self._show_the_limit(partial(scalars.logging_limited_lr, trainer))
        forgiven = rollbacks.forgiven_by_early_stopping(trainer, was_stopping=self._was_stopping)
        self._until_next_batch.enter_context(forgiven)
        if self._store:
            self._store.forget_checked_weights()
        return response.restored.scalars

    def _ends_the_fit(self, *, ends_the_epoch: bool) -> bool:
        trainer = self._trainer
        is_the_last_epoch = 0 < (trainer.max_epochs or 0) <= trainer.current_epoch + 1
        return bool(
            0 < trainer.max_steps <= trainer.global_step or (is_the_last_epoch and ends_the_epoch)
        )

    def _log_directly(self, values: Mapping[str, float]) -> None:
        scalars.log_directly(self._trainer, values, logger_step(self._trainer), self._console)
