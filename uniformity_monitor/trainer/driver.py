"""One fit, validation or test under Lightning: when to check, what to log, when to stop."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.nn.parameter import is_lazy

from uniformity_monitor.console import Faults
from uniformity_monitor.probe import Probe
from uniformity_monitor.record import Record
from uniformity_monitor.report import Report
from uniformity_monitor.run import Run
from uniformity_monitor.settings import Settings
from uniformity_monitor.trainer import environment, feeds
from uniformity_monitor.trainer.reporting import Reporter, save_healthy
from uniformity_monitor.trainer.schedule import Schedule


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
        self._outputs = outputs
        self._fitting = trainer.state.fn == "fit"
        self._faults = Faults(strict=settings.strict)
        runtime = environment.runtime_of(trainer)
        self._probe = Probe(trainer.lightning_module, settings, runtime, self._faults)
        self._run = Run(
            settings,
            record,
            runtime,
            self._faults,
            sinks=environment.sinks_of(trainer, settings.layers),
            log=self._log_path(),
            sinks_write_scalars=False,
        )
        self._reporter = Reporter(trainer, self._faults)
        self._feed: feeds.Feed | None = None
        self._started = False
        self._checking = False
        """Whether the evaluation now running ends in a check."""
        self._attempted = False
        self._step = 0
        self._steps_per_batch = 1
        self._epoch_length = math.inf
        self._unsaved = False
        self._name_layers("")

    def training_start(self) -> None:
        """Make the check that Lightning skips when it resumes from an epoch's last batch."""
        trainer, epoch = self._trainer, self._trainer.current_epoch - 1
        if (
            environment.skipped_epoch_end(trainer)
            and self._probe.settings.held_out is not None
            and self._schedule.due_in_epoch(epoch)
            and not self._is_fresh(epoch)
        ):
            self._start_fit(None)
            if self._check(epoch, environment.logger_step(trainer)):
                self._reporter.log_directly(self._run.scalars(), environment.logger_step(trainer))
            self._stop_if_due(epoch + 1)

    def training_batch_start(self, batch: Any) -> None:
        self._step = self._trainer.global_step
        if not self._started and not self._has_lazy_parameters():
            self._start_fit(batch)

    def training_batch_end(self, batch: Any, index: int) -> None:
        trainer, step = self._trainer, self._trainer.global_step
        if not self._started:
            self._start_fit(batch)
        self._steps_per_batch = max(self._steps_per_batch, step - self._step)
        if self._feed is not None:
            self._feed.training_batch(batch, self._batches_to_check(index))
        if self._schedule.due_between(self._step, step):
            log_step = environment.logger_step(trainer)
            if self._check(trainer.current_epoch, log_step):
                self._reporter.log_between_epochs(self._run.scalars(), log_step)
            self._stop_if_due(trainer.current_epoch)
            self.save_if_healthy()
        elif trainer.min_steps:
            self._stop_if_due(trainer.current_epoch)

    def training_epoch_end(self) -> None:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        self._epoch_length = trainer.fit_loop.epoch_loop.batch_idx + 1
        if not self._started and self._probe.settings.held_out is not None:
            # A run that resumes after an epoch's last batch comes here first.
            self._start_fit(None)
        feed = self._feed
        due = feed and not feed.only_in_evaluation and self._is_due() and not self._is_fresh(epoch)
        # Lightning has counted the last batch by now, but logs at that batch's step.
        if due and self._check(epoch, environment.logger_step(trainer) - 1):
            self._reporter.log(self._run.scalars())
        self._supply_watched_keys()
        self._stop_if_due(epoch + 1)
        self.save_if_healthy()

    def evaluation_start(self) -> None:
        trainer = self._trainer
        if not self._fitting:
            self._use(self._loader_feed() or self._evaluation_feed())
        elif self._feed is None and self._awaits_validation():
            if not self._started and not self._has_lazy_parameters():
                self._use(self._evaluation_feed())
            elif self._started:
                with self._faults.contained("Reading the validation loader"):
                    self._use(self._evaluation_feed())
        feed = self._feed
        if feed is None:
            return
        if trainer.sanity_checking:
            if isinstance(feed, feeds.EvaluationFeed) and feed.unreachable:
                feed.evaluation_start()
            return
        self._checking = not self._fitting or self._checks_at_validation(feed)
        if self._checking and isinstance(feed, feeds.HeldOutFeed):
            feed.capture_early()
        elif self._checking:
            feed.evaluation_start()

    def evaluation_batch_start(self, batch: Any) -> None:
        if self._feed is not None:
            self._feed.evaluation_batch_start(batch)

    def evaluation_batch_end(self) -> None:
        if self._feed is not None:
            self._feed.evaluation_batch_end()

    def evaluation_epoch_end(self) -> None:
        trainer, feed = self._trainer, self._feed
        if isinstance(feed, feeds.EvaluationFeed) and (
            trainer.sanity_checking or not self._fitting
        ):
            feed.require_heard()
        if trainer.sanity_checking:
            if feed is not None:
                feed.forget()
            return
        checking, self._checking = self._checking, False
        if checking and self._check(trainer.current_epoch, environment.logger_step(trainer)):
            self._reporter.log(self._run.scalars())
            self._stop_if_due(trainer.current_epoch + trainer.is_last_batch)
        self._supply_watched_keys()

    def save_if_healthy(self) -> None:
        """Keep a checkpoint of the check just made, if it found nothing wrong."""
        unsaved, self._unsaved = self._unsaved, False
        if unsaved and not self._trainer.fast_dev_run:
            with self._faults.contained("Saving the healthy checkpoint"):
                save_healthy(self._trainer, self._run.record, self._outputs.suffix)

    def close(self) -> None:
        if self._feed is not None:
            self._feed.forget()
        self._run.close()

    def remark_if_silent(self) -> None:
        if self._started and not self._attempted and not self._run.record.history:
            self._run.say(
                "The fit ended before any check was completed. If none was due, lower "
                "every_n_epochs= or every_n_steps=, or set held_out=."
            )

    def _start_fit(self, batch: Any) -> None:
        """The start-up check, which is the last thing that may raise."""
        self._started = True
        if isinstance(self._feed, feeds.EvaluationFeed):
            return
        if feed := self._loader_feed():
            self._use(feed)
        elif not self._awaits_validation():
            self._use(feeds.TrainingFeed(self._probe, batch))
        elif environment.evaluation_loader(self._trainer)[0] is None:
            # Lightning has not built the validation loader yet, so try a training batch.
            feeds.TrainingFeed(self._probe, batch)
        elif (evaluation := self._evaluation_feed()).unreachable:
            raise evaluation.unreachable
        else:
            self._use(evaluation)

    def _loader_feed(self) -> feeds.Feed | None:
        held_out = self._probe.settings.held_out
        if held_out is not None:
            return feeds.HeldOutFeed(self._probe, held_out, "held_out=")
        loader, n_batches = environment.evaluation_loader(self._trainer)
        if self._fitting and self._schedule.every_n_steps and feeds.is_usable(loader, n_batches):
            return feeds.HeldOutFeed(self._probe, loader, "the validation loader")
        return None

    def _evaluation_feed(self) -> feeds.EvaluationFeed:
        what = "the test loader" if self._trainer.testing else "the validation loader"
        loader, n_batches = environment.evaluation_loader(self._trainer)
        return feeds.EvaluationFeed(self._probe, feeds.rereadable(loader, what), n_batches, what)

    def _awaits_validation(self) -> bool:
        """Whether this fit takes its embeddings from validation runs."""
        if self._probe.settings.held_out is not None or self._schedule.every_n_steps:
            return False
        loader, n_batches = environment.evaluation_loader(self._trainer)
        usable = loader is None or feeds.is_usable(loader, n_batches)
        return bool(self._trainer.enable_validation) and usable

    def _use(self, feed: feeds.Feed) -> None:
        self._feed = feed
        self._name_layers(feed.suffix)
        self._run.say(f"{feed.description}.")

    def _name_layers(self, suffix: str) -> None:
        self._run.keys = {name: name + self._outputs.suffix + suffix for name in self._run.keys}

    def _checks_at_validation(self, feed: feeds.Feed) -> bool:
        if self._is_fresh(self._trainer.current_epoch) or not self._is_due():
            return False
        trainer = self._trainer
        ends_epoch = trainer.is_last_batch or trainer.should_stop
        return feed.only_in_evaluation or ends_epoch or bool(self._watched())

    def _is_due(self) -> bool:
        """By epoch, or because a callback is about to read a key that has no value yet."""
        if self._schedule.due_in_epoch(self._trainer.current_epoch):
            return True
        return not self._reports() and not self._attempted and bool(self._watched())

    def _watched(self) -> dict[str, float]:
        return environment.watched_keys(self._trainer, self._run.keys.values())

    def _supply_watched_keys(self) -> None:
        if self._fitting and (watched := self._watched()):
            known = self._run.scalars() or (watched if self._attempted else {})
            self._reporter.supply({key: known[key] for key in watched if key in known})

    def _reports(self) -> list[Report]:
        return self._run.record.history.get(next(iter(self._run.keys.values())), [])

    def _is_fresh(self, epoch: int) -> bool:
        """Whether these weights have been checked already."""
        now = epoch, self._trainer.global_step
        return any((report.epoch, report.step) == now for report in self._reports()[-1:])

    def _batches_to_check(self, index: int) -> float:
        """How many more batches come before the next check, or 0 if that is unknown."""
        trainer = self._trainer
        # An epoch's last step may accumulate fewer batches, so this errs on the near side.
        batches_per_step = 1 / self._steps_per_batch
        left = (
            self._schedule.steps_to_check(self._step, trainer.global_step) - 1
        ) * batches_per_step
        if self._is_due():
            length = trainer.num_training_batches
            length = self._epoch_length if math.isinf(length) else length
            left = min(left, 0 if math.isinf(length) else length - index - 1)
            if trainer.max_steps > 0:
                left = min(left, (trainer.max_steps - trainer.global_step - 1) * batches_per_step)
        return left

    def _check(self, epoch: int, log_step: int) -> bool:
        """Measure and judge, and say whether that worked."""
        feed = self._feed
        if feed is None or not feed.has_batches():
            return False
        self._attempted = True
        with self._faults.contained("A check"):
            measured = self._probe.measure(feed.capture, epoch, self._trainer.global_step)
            self._run.add(measured, max(log_step, 0))
            keep = self._outputs.keep_healthy_checkpoint and self._fitting
            self._unsaved = keep and self._run.is_healthy()
            return True
        return False

    def _stop_if_due(self, epochs_done: int) -> None:
        """A stop that min_epochs or min_steps defers is dropped if the run recovers first."""
        trainer = self._trainer
        if not self._fitting or self._run.record.stop_reason is not None:
            return
        if epochs_done < (trainer.min_epochs or 0) or trainer.global_step < (
            trainer.min_steps or 0
        ):
            return
        if causes := self._run.causes_to_stop():
            trainer.should_stop = True
            self._run.stop(causes, environment.logger_step(trainer))

    def _has_lazy_parameters(self) -> bool:
        """Running such a model first would initialise it from the monitor's random stream."""
        module = self._trainer.lightning_module
        return any(map(is_lazy, [*module.parameters(), *module.buffers()]))

    def _log_path(self) -> Path | None:
        jsonl = self._outputs.jsonl
        if isinstance(jsonl, bool):
            return environment.default_log(self._trainer) if jsonl else None
        return Path(jsonl)
