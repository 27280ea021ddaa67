"""One `train()` of a Hugging Face Trainer: when to check, to save and to stop."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from uniformity_monitor._adapters.transformers import _compat
from uniformity_monitor._adapters.transformers.healthy import epoch_of, store_record
from uniformity_monitor._adapters.transformers.integrations import tell_integrations
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._session.cadence import AUTO, Cadence, automatic_interval
from uniformity_monitor._session.lifecycle import Lifecycle, Phase
from uniformity_monitor._session.printed import sought_backwards
from uniformity_monitor._session.rates import Rates, overridden
from uniformity_monitor._sinks.base import scalars_of
from uniformity_monitor._sinks.names import is_mlflow_key
from uniformity_monitor._torch.sharding import is_a
from uniformity_monitor._torch.taps import replaced_method

_WORST = 1e30


class Stage:
    def __init__(self, trainer: Any, lifecycle: Lifecycle, cadence: Cadence, key: str) -> None:
        """`key` holds the record in the Trainer's state."""
        self.trainer, self.lifecycle, self._engine = trainer, lifecycle, lifecycle.engine
        self._cadence, self._key = cadence, key
        self._for_the_step, self._for_the_run = ExitStack(), ExitStack()

    def take_up(self, resume_lr: float | None, path: str | None) -> None:
        """The run goes on from the checkpoint at `path`."""
        trainer, state, lifecycle = self.trainer, self.trainer.state, self.lifecycle
        scheduler = trainer.lr_scheduler
        scheduler = scheduler.scheduler if is_a(scheduler, "AcceleratedScheduler") else scheduler
        rates = Rates([trainer.optimizer], [(scheduler, state.max_steps)])
        given, seen = trainer.args.learning_rate, lifecycle.record.training.rate
        # An optimiser of the user's own takes no rate from the arguments.
        is_in_use = getattr(trainer.optimizer, "defaults", {}).get("lr", given) == given
        if is_in_use and not resume_lr and (note := overridden([given], rates.bases(), seen)):
            self._engine.say(note)
        step = state.global_step
        lifecycle.take_up(epoch_of(state), step, step, rates, resume_lr, path)
        if limit := lifecycle.rate_limit:
            self._for_the_run.enter_context(_compat.logging_scaled_rates(trainer, limit.factor))

    def training_start(self) -> None:
        trainer, state, lifecycle = self.trainer, self.trainer.state, self.lifecycle
        interval, epochs = self._interval(), state.num_train_epochs // self._cadence.every_n_epochs
        batches = state.max_steps * trainer.args.gradient_accumulation_steps
        lifecycle.expect(state.max_steps / interval if interval else epochs, batches)
        if key := self._watched_key():
            _require_loggable(f"eval_{key}", trainer)
            greater = bool(trainer.args.greater_is_better)
            remedy = f"greater_is_better={not greater}"
            if note := sought_backwards(key, "The Trainer", remedy, seeks_highest=greater):
                self._engine.say(note)
            # Inside the evaluation, so that callbacks before this one find it too.
            loop = partial(self._evaluation_loop, trainer.evaluation_loop, key)
            self._for_the_run.enter_context(replaced_method(trainer, "evaluation_loop", loop))
            is_lost = partial(self._is_lost, key)
            self._for_the_run.enter_context(_compat.skipping_the_scheduler_if(trainer, is_lost))
        lifecycle.begin(epoch_of(state), state.global_step)
        if trainer.args.eval_on_start:
            lifecycle.guess()
        self._after_the_baseline()

    def step_start(self) -> None:
        trainer = self.trainer
        self._for_the_step.close()
        # No hook is given the batch or its loss, or learns of an error.
        heard = partial(self._heard_step, trainer.training_step)
        self._for_the_step.enter_context(replaced_method(trainer, "training_step", heard))
        if self.lifecycle.phase is not Phase.RECORDING:
            calls = trainer.args.gradient_accumulation_steps
            self.lifecycle.begin_step(None, self._steps_to_check() * calls - calls, calls=calls)

    def step_end(self, control: Any) -> None:
        state, interval = self.trainer.state, self._interval()
        self._for_the_step.close()
        before = self.lifecycle.record.rate_limit
        self.lifecycle.end_step()
        if self.lifecycle.record.rate_limit != before:
            self._store()
        is_last = self._cadence.every_n_steps == AUTO and state.global_step >= state.max_steps
        if is_last or (interval and state.global_step % interval == 0):
            self._check(control)

    def epoch_end(self, control: Any) -> None:
        epoch = epoch_of(self.trainer.state)
        if self._cadence.due_in_epochs(epoch, epoch):
            self._check(control)

    def training_end(self) -> None:
        state = self.trainer.state
        self.lifecycle.end_fit(epoch_of(state), state.global_step, state.global_step)

    def fresh_values(self) -> dict[str, float]:
        """Those of the weights as they are now, if they have been measured."""
        step, last = self.trainer.state.global_step, self.lifecycle.last_check
        if step == 0:
            return scalars_of(self._engine.record.baseline)
        return self._engine.scalars() if last and last[1] == step else {}

    def close(self, *, concludes: bool) -> None:
        self._for_the_step.close()
        self._for_the_run.close()
        self.lifecycle.close(concludes=concludes)

    def _heard_step(
        self, training_step: Callable[..., Any], model: Any, inputs: Any, *rest: Any, **named: Any
    ) -> Any:
        trainer, lifecycle, state = self.trainer, self.lifecycle, self.trainer.state
        with lifecycle.containment.hook():
            lifecycle.begin_batch(inputs, [trainer.optimizer], epoch_of(state), state.global_step)
        is_recorded = lifecycle.phase is Phase.RECORDING
        step = partial(self._recorded_step, training_step) if is_recorded else training_step
        try:
            loss = step(model, inputs, *rest, **named)
        except BaseException:
            self._for_the_step.close()
            lifecycle.release()
            raise
        accumulated = trainer.args.gradient_accumulation_steps
        accumulated = getattr(trainer, "current_gradient_accumulation_steps", accumulated)
        lifecycle.end_batch(state.global_step, loss, accumulated)
        return loss

    def _recorded_step(
        self, training_step: Callable[..., Any], model: Any, inputs: Any, *rest: Any, **named: Any
    ) -> Any:
        lifecycle = self.lifecycle
        inputs = self._engine.runtime.transfer(inputs)
        # DeepSpeed steps its optimiser before `training_step` returns.
        with lifecycle.containment.hook():
            lifecycle.begin_step(inputs, reports_backward=not self.trainer.is_deepspeed_enabled)
        try:
            loss = training_step(model, inputs, *rest, **named)
            lifecycle.after_backward()
        finally:
            lifecycle.release()
        with lifecycle.containment.hook():
            self._after_the_baseline()
        return loss

    def _after_the_baseline(self) -> None:
        self._store()
        self._tell_integrations(self._engine.reporter.take_unlogged_baseline())
        key, measured = self._watched_key(), self.fresh_values()
        if key and measured and key not in measured:
            raise SetupError(
                f"metric_for_best_model names {key}, which is not measured. Choose from: "
                f"{', '.join(measured)}."
            )

    def _evaluation_loop(
        self, loop: Callable[..., Any], key: str, *args: Any, **kwargs: Any
    ) -> Any:
        is_lost = self._is_lost(key)
        output, value = loop(*args, **kwargs), self.fresh_values().get(key)
        if is_lost:
            value = -_WORST if self.trainer.args.greater_is_better else _WORST
            # A lost check is not one without improvement.
            for reader in self.trainer.callback_handler.callbacks:
                if is_a(reader, "EarlyStoppingCallback"):
                    reader.early_stopping_patience_counter -= 1
        output.metrics[f"eval_{key}"] = value
        return output

    def _is_lost(self, key: str) -> bool:
        """Check the weights as they are now, and say whether that has failed to give the key."""
        with self.lifecycle.containment.hook():
            self._check(self.trainer.control)
        return key not in self.fresh_values()

    def _check(self, control: Any) -> None:
        lifecycle, step = self.lifecycle, self.trainer.state.global_step
        epoch = epoch_of(self.trainer.state)
        if step == 0 or not lifecycle.is_new(epoch, step):
            return
        is_ready = lifecycle.prepare_check()
        if not is_ready:
            return
        if lifecycle.check(epoch, step, step):
            self._tell_integrations(self._engine.scalars())
            lifecycle.healthy.save(step)
            if lifecycle.stop_if_collapsed(step):
                control.should_training_stop = True
        self._store()

    def _tell_integrations(self, scalars: dict[str, float]) -> None:
        with preserved_rng(self._engine.runtime.device):
            tell_integrations(self.trainer, scalars, self._engine.faults)

    def _store(self) -> None:
        with self._engine.faults.contained("Storing the monitor's state"):
            store_record(self.trainer, self._key, self._engine.record)

    def _watched_key(self) -> str | None:
        """The monitor's key that the Trainer picks its best model by."""
        key = (self.trainer.args.metric_for_best_model or "").removeprefix("eval_")
        layer, callbacks = key.rpartition("/")[0], self.trainer.callback_handler.callbacks
        is_alone = sum(is_a(each, "TransformersMonitor") for each in callbacks) == 1
        # A near miss, such as one that lacks `_train`, must fail at the start too.
        is_a_near_miss = is_alone and layer in (*self._engine.settings.layers, "projector")
        return key if layer in self._engine.keys.all() or is_a_near_miss else None

    def _interval(self) -> int | None:
        given = self._cadence.every_n_steps
        if isinstance(given, str):
            return automatic_interval(self.trainer.state.max_steps, 0)
        return given

    def _steps_to_check(self) -> int:
        """With the one that begins now. It is 1 where a check may come at any time."""
        state, interval = self.trainer.state, self._interval()
        if interval is None or self._watched_key():
            return 1
        left = -state.global_step % interval or interval
        return int(min(left, state.max_steps - state.global_step))


def _require_loggable(key: str, trainer: Any) -> None:
    """The Trainer itself logs the key that it picks by, so MLflow's refusal would end the run."""
    has_mlflow = any(is_a(each, "MLflowCallback") for each in trainer.callback_handler.callbacks)
    if has_mlflow and not is_mlflow_key(key):
        raise SetupError(
            f"metric_for_best_model names {key!r}, which MLflow cannot log. Give the layer and "
            "the set shorter names, with no slash at either end."
        )
