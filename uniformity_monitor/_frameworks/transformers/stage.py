"""One `train()` of a Hugging Face Trainer: when to check, to save and to stop."""

import json
import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from uniformity_monitor._base.errors import SetupError
from uniformity_monitor._capture.sharding import is_a
from uniformity_monitor._capture.taps import replaced_method
from uniformity_monitor._engine.cadence import AUTO, Cadence, automatic_interval, too_few_checks
from uniformity_monitor._engine.engine import Engine
from uniformity_monitor._engine.keys import scalars_of
from uniformity_monitor._frameworks.transformers.healthy import save_healthy
from uniformity_monitor.rules._intact import is_usable

_MOST_OBSERVED_BATCHES = 8
_WORST = 1e30


class Stage:
    """A mistake in the set-up raises until the first optimiser step, and never later."""

    def __init__(
        self, trainer: Any, engine: Engine, cadence: Cadence, key: str, healthy: str | None
    ) -> None:
        """`key` holds the record in the Trainer's state. `healthy` names that checkpoint."""
        self.trainer, self.engine, self.watch = trainer, engine, engine.watch
        self._cadence, self._key = cadence, key
        callbacks = trainer.callback_handler.callbacks
        self._is_alone = sum(is_a(each, "TransformersMonitor") for each in callbacks) == 1
        self._healthy = healthy and os.path.join(trainer.args.output_dir, healthy)
        self._observing, self._lasting = ExitStack(), ExitStack()
        self._observed = 0
        self._checked_step: int | None = None
        self._values: dict[str, float] = {}

    def training_start(self) -> None:
        trainer, engine, state = self.trainer, self.engine, self.trainer.state
        interval, epochs = self._interval(), state.num_train_epochs // self._cadence.every_n_epochs
        checks = state.max_steps / interval if interval else epochs
        if note := too_few_checks(checks, engine.settings):
            engine.say(note)
        batches = state.max_steps * trainer.args.gradient_accumulation_steps
        self.watch.batches_per_check = batches / checks if checks >= 1 else math.inf
        engine.prepare()
        if state.global_step == 0:
            engine.take_baseline()
            self._checked_step, self._values = 0, scalars_of(engine.record.baseline)
            self._store()
            if all(map(is_usable, engine.record.baseline.values())):
                self._save_healthy()
        if key := self._watched_key():
            if self._values and key not in self._values:
                raise SetupError(
                    f"metric_for_best_model names {key}, which is not measured. Choose from: "
                    f"{', '.join(self._values)}."
                )
            # Inside the evaluation, so that callbacks before this one find it too.
            loop = partial(self._evaluation_loop, trainer.evaluation_loop, key)
            self._lasting.enter_context(replaced_method(trainer, "evaluation_loop", loop))

    def step_start(self) -> None:
        trainer, watch = self.trainer, self.watch
        self._observing.close()
        if watch.awaits_a_step:
            # No hook is given the batch, or learns of an error.
            observed = partial(self._observe, trainer.training_step)
            self._observing.enter_context(replaced_method(trainer, "training_step", observed))
        elif watch.proof.unverified() and self._is_near_a_check():
            watch.proof.listen(calls=trainer.args.gradient_accumulation_steps)

    def step_end(self, control: Any) -> None:
        state, interval = self.trainer.state, self._interval()
        self._observing.close()
        self.watch.proof.pause()
        last = self._cadence.every_n_steps == AUTO and state.global_step >= state.max_steps
        if last or (interval and state.global_step % interval == 0):
            self._check(control)

    def epoch_end(self, control: Any) -> None:
        if self._cadence.due_in_epochs(self._epoch(), self._epoch()):
            self._check(control)

    def fresh_values(self) -> dict[str, float]:
        """Those of a check of the weights as they are now, if there has been one."""
        return self._values if self._checked_step == self.trainer.state.global_step else {}

    def close(self, *, concludes: bool) -> None:
        self._observing.close()
        self._lasting.close()
        self.engine.close(concludes=concludes)

    def _observe(
        self, training_step: Callable[..., Any], model: Any, inputs: Any, *rest: Any, **named: Any
    ) -> Any:
        watch = self.watch
        self._observing.close()
        watch.begin_step(watch.runtime.transfer(inputs))
        try:
            loss = training_step(model, inputs, *rest, **named)
            watch.require_layers()
        except BaseException:
            watch.release()
            raise
        state = self.trainer.state
        self.engine.end_step(int(state.epoch or 0), state.global_step + 1)
        self._observed += 1
        if watch.awaits_a_step and self._observed >= _MOST_OBSERVED_BATCHES:
            watch.awaits_a_step = False
            watch.announce()
        self._store()
        return loss

    def _evaluation_loop(
        self, loop: Callable[..., Any], key: str, *args: Any, **kwargs: Any
    ) -> Any:
        self._check(self.trainer.control)
        output, value = loop(*args, **kwargs), self.fresh_values().get(key)
        if value is None:
            value = -_WORST if self.trainer.args.greater_is_better else _WORST
            # A lost check is not one without improvement.
            for reader in self.trainer.callback_handler.callbacks:
                if is_a(reader, "EarlyStoppingCallback"):
                    reader.early_stopping_patience_counter -= 1
        output.metrics[f"eval_{key}"] = value
        return output

    def _check(self, control: Any) -> None:
        engine, step = self.engine, self.trainer.state.global_step
        if step == self._checked_step:
            return
        self._checked_step = step
        if engine.check(self._epoch(), step, step):
            if self._healthy is not None and engine.is_healthy():
                self._save_healthy()
            if engine.stop_if_collapsed(step):
                control.should_training_stop = True
        self._values = engine.scalars()
        self._store()

    def _store(self) -> None:
        """As one string, which the Trainer does not spread over a line for each number."""
        with self.engine.faults.contained("Storing the monitor's state"):
            self.trainer.state.stateful_callbacks[self._key] = json.dumps(
                self.engine.record.state()
            )

    def _save_healthy(self) -> None:
        if self._healthy is None:
            return
        record, earlier = self.engine.record, self.engine.record.healthy_checkpoint
        record.healthy_checkpoint = self._epoch(), self.trainer.state.global_step, self._healthy
        self._store()
        with self.engine.faults.contained("Saving the healthy checkpoint"):
            saved, record.healthy_checkpoint = record.healthy_checkpoint, earlier
            save_healthy(self.trainer, self.engine, self._healthy)
            record.healthy_checkpoint = saved

    def _watched_key(self) -> str | None:
        """The monitor's key that the Trainer picks its best model by."""
        key = (self.trainer.args.metric_for_best_model or "").removeprefix("eval_")
        layer, own = key.rpartition("/")[0], self.engine.keys.all()
        # A near miss, such as one that lacks `_train`, must fail at the start too.
        near_miss = self._is_alone and layer in (*self.engine.settings.layers, "projector")
        return key if layer in own or near_miss else None

    def _interval(self) -> int | None:
        given = self._cadence.every_n_steps
        return (
            automatic_interval(self.trainer.state.max_steps, 0) if isinstance(given, str) else given
        )

    def _epoch(self) -> int:
        """The Trainer counts the share of epochs done, so 1.0 is the end of epoch 0."""
        return max(math.ceil((self.trainer.state.epoch or 0) - 1e-9) - 1, 0)

    def _is_near_a_check(self) -> bool:
        """Whether the next check may need this step's rows."""
        args, interval = self.trainer.args, self._interval()
        if interval is None or self._watched_key():
            return True
        left = -self.trainer.state.global_step % interval or interval
        left = min(left, self.trainer.state.max_steps - self.trainer.state.global_step)
        rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        return bool((left - 1) * rows <= self.engine.settings.max_samples)
