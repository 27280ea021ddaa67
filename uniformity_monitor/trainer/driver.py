"""One fit, validation or test under Lightning: when to check, what to log, when to stop."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from uniformity_monitor.console import Faults
from uniformity_monitor.probe import Probe
from uniformity_monitor.record import Record
from uniformity_monitor.report import Report
from uniformity_monitor.run import Run
from uniformity_monitor.settings import Settings
from uniformity_monitor.trainer import environment, feeds
from uniformity_monitor.trainer.bases import AfterAllOthers
from uniformity_monitor.trainer.environment import logger_step
from uniformity_monitor.trainer.reporting import Reporter, save_healthy
from uniformity_monitor.trainer.schedule import Pace, Schedule
from uniformity_monitor.trainer.sourcing import Sourcing


@dataclass(frozen=True)
class Outputs:
    jsonl: bool | str | os.PathLike[str]
    keep_healthy_checkpoint: bool
    suffix: str = ""
    """Added to the layers' names where an earlier monitor of the Trainer has taken them."""


class Driver:
    def __init__(
        self, trainer: Any, settings: Settings, schedule: Schedule, outputs: Outputs, record: Record
    ) -> None:
        self._trainer = trainer
        self._schedule = schedule
        self._suffix = outputs.suffix
        self._fitting = trainer.state.fn == "fit"
        self._faults = faults = Faults(strict=settings.strict)
        runtime = environment.runtime_of(trainer)
        self._probe = Probe(trainer.lightning_module, settings, runtime, faults)
        self._run = Run(
            settings,
            record,
            runtime,
            faults,
            sinks=environment.sinks_of(trainer, settings.layers),
            log=environment.log_path(trainer, outputs.jsonl),
            sinks_write_scalars=False,
        )
        by_step = schedule.every_n_steps is not None
        self._sourcing = Sourcing(trainer, self._probe, faults, self._announce, by_step)
        self._pace = Pace(trainer, schedule.every_n_steps)
        self._reporter = Reporter(trainer, faults)
        self._checking = False
        """Whether the evaluation now running ends in a check."""
        self._attempted = False
        self._healthy_step: int | None = None
        """The step of a healthy check whose checkpoint is still to be saved."""
        self._saver = AfterAllOthers(self._save_if_healthy)
        if outputs.keep_healthy_checkpoint and self._fitting and not trainer.fast_dev_run:
            trainer.callbacks.append(self._saver)

    @property
    def feed(self) -> feeds.Feed | None:
        return self._sourcing.feed

    def training_start(self) -> None:
        """Make the check that Lightning skips when it resumes from an epoch's last batch."""
        trainer, epoch = self._trainer, self._trainer.current_epoch - 1
        if (
            environment.skipped_epoch_end(trainer)
            and self._probe.settings.held_out is not None
            and self._is_due(epoch)
            and not self._is_fresh(epoch)
        ):
            self._sourcing.start_fit(None)
            if self._check(epoch, logger_step(trainer)):
                self._reporter.log_directly(self._run.scalars(), logger_step(trainer))
            self._stop_if_due(epoch + 1)

    def training_batch_start(self, batch: Any) -> None:
        self._pace.batch_start()
        if not self._sourcing.started and not self._sourcing.has_lazy_tensors():
            self._sourcing.start_fit(batch)

    def training_batch_end(self, batch: Any, index: int) -> None:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        if not self._sourcing.started:
            self._sourcing.start_fit(batch)
        if isinstance(self.feed, feeds.TrainingFeed):
            left = self._pace.batches_to_check(index, epoch_is_due=self._is_due(epoch))
            self.feed.training_batch(batch, left)
        checked = self._pace.step_is_due() and self._check(epoch, logger_step(trainer))
        if checked:
            self._reporter.log_between_epochs(self._run.scalars(), logger_step(trainer))
        if checked or trainer.min_steps:
            self._stop_if_due(epoch)

    def training_epoch_end(self) -> None:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        self._pace.epoch_end()
        if not self._sourcing.started and self._probe.settings.held_out is not None:
            # A run that resumes after an epoch's last batch comes here first.
            self._sourcing.start_fit(None)
        due = self._is_due(epoch) and not self._is_fresh(epoch)
        # Lightning has counted the last batch by now, but logs at that batch's step.
        step = logger_step(trainer) - 1
        if due and not isinstance(self.feed, feeds.EvaluationFeed) and self._check(epoch, step):
            self._reporter.log(self._run.scalars())
        self._supply_watched_keys()
        self._stop_if_due(epoch + 1)

    def training_end(self) -> None:
        if self._sourcing.started and not self._attempted and not self._run.record.history:
            self._run.say(
                "The fit ended before any check was completed. If none was due, lower "
                "every_n_epochs= or every_n_steps=, or set held_out=."
            )

    def evaluation_start(self) -> None:
        if self._fitting:
            self._sourcing.start_validation()
        else:
            self._sourcing.start_evaluation_alone()
        sanity = self._trainer.sanity_checking
        self._checking = not sanity and (not self._fitting or self._checks_at_validation())
        if self.feed and (self._checking or (sanity and self.feed.unreachable)):
            self.feed.evaluation_start()

    def evaluation_epoch_end(self) -> None:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        if self.feed and (trainer.sanity_checking or not self._fitting):
            self.feed.require_heard()
        if self._checking and self._check(epoch, logger_step(trainer)):
            self._reporter.log(self._run.scalars())
            self._stop_if_due(epoch + trainer.is_last_batch)
        if self.feed and not isinstance(self.feed, feeds.TrainingFeed):
            self.feed.forget()
        if self._fitting and not trainer.sanity_checking:
            self._supply_watched_keys()

    def close(self) -> None:
        if self._saver in self._trainer.callbacks:
            self._trainer.callbacks.remove(self._saver)
        if self.feed:
            self.feed.forget()
        self._run.close()

    def _announce(self, feed: feeds.Feed) -> None:
        self._run.keys = {name: name + self._suffix + feed.suffix for name in self._run.keys}
        self._run.say(f"{feed.description}.")

    def _checks_at_validation(self) -> bool:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        if self._is_fresh(epoch):
            return False
        if isinstance(self.feed, feeds.EvaluationFeed):
            # An epoch that was due may have had no validation.
            last = self._last_report()
            first = min((last.epoch or 0) + 1, epoch) if last else 0
            return self._is_due(epoch) or self._schedule.due_in_epochs(first, epoch)
        ends_epoch = trainer.is_last_batch or trainer.should_stop
        return self._is_read(epoch) or (ends_epoch and self._is_due(epoch))

    def _is_due(self, epoch: int) -> bool:
        return self._schedule.due_in_epochs(epoch, epoch) or self._is_read(epoch)

    def _is_read(self, epoch: int) -> bool:
        """Whether another callback acts on a key in this epoch, where a stale one would mislead."""
        return bool(environment.watched_keys(self._trainer, self._run.keys.values(), epoch))

    def _supply_watched_keys(self) -> None:
        watched = environment.watched_keys(self._trainer, self._run.keys.values())
        if watched and self.feed:
            known = self._run.scalars() or (watched if self._attempted else {})
            self._reporter.supply({key: known[key] for key in watched if key in known})

    def _last_report(self) -> Report | None:
        reports = self._run.record.history.get(next(iter(self._run.keys.values())), [])
        return next((report for report in reversed(reports) if report.step is not None), None)

    def _is_fresh(self, epoch: int) -> bool:
        """Whether these weights have been checked already."""
        last = self._last_report()
        return last is not None and (last.epoch, last.step) == (epoch, self._trainer.global_step)

    def _check(self, epoch: int, log_step: int) -> bool:
        """Measure and judge, and say whether that worked."""
        if self.feed is None or not self.feed.has_batches():
            return False
        self._attempted = True
        when = (epoch, self._trainer.global_step) if self._fitting else (None, None)
        with self._faults.contained("A check"):
            self._run.add(self._probe.measure(self.feed.capture, *when), max(log_step, 0))
            self._healthy_step = when[1] if self._run.is_healthy() else None
            return True
        return False

    def _save_if_healthy(self) -> None:
        step, self._healthy_step = self._healthy_step, None
        if step == self._trainer.global_step:
            with self._faults.contained("Saving the healthy checkpoint"):
                save_healthy(self._trainer, self._run.record, self._suffix)

    def _stop_if_due(self, epochs_done: int) -> None:
        """A stop that min_epochs or min_steps defers is dropped if the run recovers first."""
        trainer = self._trainer
        min_epochs, min_steps = trainer.min_epochs or 0, trainer.min_steps or 0
        may_stop = self._fitting and epochs_done >= min_epochs and trainer.global_step >= min_steps
        if may_stop and not self._run.record.stop_reason and (causes := self._run.causes_to_stop()):
            trainer.should_stop = True
            self._run.stop(causes, logger_step(trainer))
