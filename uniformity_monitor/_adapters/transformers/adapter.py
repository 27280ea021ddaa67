"""The transformers adapter, which decides when one `train()` call checks, saves and stops."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from uniformity_monitor._adapters.base import Adapter
from uniformity_monitor._adapters.cadence import AUTO, Cadence
from uniformity_monitor._adapters.transformers import _compat
from uniformity_monitor._adapters.transformers.integrations import log_to_integrations
from uniformity_monitor._adapters.transformers.store import (
    epoch_of,
    store_record,
    with_fingerprints,
)
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._core.position import Position, RunLength
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._session.first_step import Phase
from uniformity_monitor._session.learning_rates import LearningRates
from uniformity_monitor._session.messages import wrong_direction_note
from uniformity_monitor._session.result import CheckResult
from uniformity_monitor._session.session import Session
from uniformity_monitor._session.step_limit import StepLimit
from uniformity_monitor._sets.eval_set import NextCheck
from uniformity_monitor._sinks.base import scalars_of
from uniformity_monitor._sinks.names import is_mlflow_key
from uniformity_monitor._torch.hooks import replaced_method
from uniformity_monitor._torch.runtime import Runtime
from uniformity_monitor._torch.sharding import is_a

_WORST = 1e30


class TransformersAdapter(Adapter):
    def __init__(
        self, session: Session, trainer: Any, runtime: Runtime, cadence: Cadence, key: str
    ) -> None:
        """`key` is the name of the monitor's record in the Trainer's state."""
        super().__init__(session)
        self._trainer, self._runtime, self._cadence, self._key = trainer, runtime, cadence, key
        self._layers = *session.plan.settings.layers, *session.plan.settings.further_names
        self._until_step_end = ExitStack()
        self._stored_rate_limit: tuple[float, float] | None = None

    def on_resume(self, resume_lr: float | None, path: str | None) -> None:
        trainer, given = self._trainer, self._trainer.args.learning_rate
        scheduler = trainer.lr_scheduler
        scheduler = scheduler.scheduler if is_a(scheduler, "AcceleratedScheduler") else scheduler
        # An optimiser of the user's own takes no learning rate from the arguments.
        is_in_use = getattr(trainer.optimizer, "defaults", {}).get("lr", given) == given
        schedules = [(scheduler, trainer.state.max_steps)]
        rates = LearningRates([trainer.optimizer], schedules, [given] if is_in_use else [])
        self.session.on_resume(self._now(), rates, resume_lr, path)
        self._show_the_limit(self._logging_limited_lr)

    def on_train_begin(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        if key := self._watched_key():
            _require_loggable(f"eval_{key}", trainer)
            greater = bool(trainer.args.greater_is_better)
            remedy = f"greater_is_better={not greater}"
            self._console.say(
                wrong_direction_note(key, "The Trainer", remedy, seeks_highest=greater)
            )
            # Add the key inside the evaluation, so that earlier callbacks find it too.
            loop = partial(self._evaluation_loop, trainer.evaluation_loop, key)
            self._until_closed.enter_context(replaced_method(trainer, "evaluation_loop", loop))
            has_failed = partial(self._check_fails, key)
            self._until_closed.enter_context(_compat.skipping_the_scheduler_if(trainer, has_failed))
        interval = self._cadence.interval(state.max_steps)
        epochs = state.num_train_epochs // self._cadence.every_n_epochs
        length = RunLength(
            checks=state.max_steps / interval if interval else epochs,
            batches=state.max_steps * trainer.args.gradient_accumulation_steps,
        )
        self.session.on_train_start(self._now(), length, plan_now=trainer.args.eval_on_start)
        self._after_the_baseline()

    def on_step_begin(self) -> None:
        """Wrap the training step, since no hook is given the batch, the loss or an error."""
        self._until_step_end.close()
        wrapped = partial(self._training_step, self._trainer.training_step)
        self._until_step_end.enter_context(replaced_method(self._trainer, "training_step", wrapped))

    def on_step_end(self, control: Any) -> None:
        step, total = self._trainer.state.global_step, self._trainer.state.max_steps
        self._until_step_end.close()
        if self.session.record.rate_limit != self._stored_rate_limit or _may_save(control):
            self._store_record()
        recovers, has_broken = self.session.plan.settings.recover, self.session.has_broken()
        is_last = (recovers or self._cadence.every_n_steps == AUTO) and step >= total
        if (is_last or self._cadence.due_in_steps(step - 1, step, total)) and self._can_check():
            self._after_check(self.session.check(self._now()), control)
        elif has_broken or (recovers and _may_save(control)):
            self._respond(control)
            self._store_record()

    def on_epoch_end(self, control: Any) -> None:
        epoch = epoch_of(self._trainer.state)
        if _may_save(control):
            self._store_record()
        if self._cadence.due_in_epochs(epoch, epoch) and self._can_check():
            self._after_check(self.session.check(self._now()), control)

    def on_train_end(self) -> None:
        self.session.on_train_end(self._now())

    def close(self) -> None:
        self._until_step_end.close()
        super().close()

    def _now(self) -> Position:
        state = self._trainer.state
        return Position(epoch_of(state), state.global_step, state.global_step)

    def _training_step(
        self, training_step: Callable[..., Any], model: Any, inputs: Any, *rest: Any, **named: Any
    ) -> Any:
        trainer, session = self._trainer, self.session
        accumulated = trainer.args.gradient_accumulation_steps
        next_check = NextCheck(1 + (self._steps_to_check() - 1) * accumulated)
        is_traced = session.phase is Phase.TRACING
        if session.traces(next_check):
            inputs = self._runtime.transfer(inputs)
        with session.guard():
            # DeepSpeed steps its optimiser before `training_step` returns.
            reports_backward = not trainer.is_deepspeed_enabled
            session.on_batch_start(
                self._now(),
                inputs,
                [trainer.optimizer],
                next_check,
                reports_backward=reports_backward,
            )
        try:
            loss = training_step(model, inputs, *rest, **named)
            session.on_backward()
        except BaseException:
            self._until_step_end.close()
            session.remove_hooks()
            raise
        if is_traced:
            with session.guard():
                self._after_the_baseline()
        with session.guard():
            accumulated = getattr(trainer, "current_gradient_accumulation_steps", accumulated)
            session.on_batch_end(trainer.state.global_step, loss, accumulated=accumulated)
        return loss

    def _steps_to_check(self) -> int:
        """Return the steps until a check, counting this one, or 1 if it may come at any time."""
        state = self._trainer.state
        interval = self._cadence.interval(state.max_steps)
        if interval is None or self._watched_key():
            return 1
        left = -state.global_step % interval or interval
        return int(min(left, state.max_steps - state.global_step))

    def _can_check(self) -> bool:
        return self._trainer.state.global_step > 0 and self.session.can_check(self._now())

    def _after_check(self, result: CheckResult, control: Any) -> None:
        if result.reports:
            self._log(result.scalars)
            self.session.save_if_healthy(result.at.step)
            self._respond(control)
        self._store_record()

    def _respond(self, control: Any) -> None:
        session, state = self.session, self._trainer.state
        response = session.respond(self._now(), is_last=state.global_step >= state.max_steps)
        if response.stops:
            control.should_training_stop = True
        elif restored := response.restored:
            self._log(restored.scalars)
            self._show_the_limit(self._logging_limited_lr)
            for reader in self._trainer.callback_handler.callbacks:
                if is_a(reader, "EarlyStoppingCallback"):
                    reader.early_stopping_patience_counter = 0
            session.save_if_healthy(state.global_step)

    def _logging_limited_lr(self, limit: StepLimit) -> AbstractContextManager[None]:
        return _compat.logging_limited_lr(self._trainer, limit.factor)

    def _after_the_baseline(self) -> None:
        self._store_record()
        self._log(self.session.take_baseline_scalars())
        key, measured = self._watched_key(), self._current_scalars()
        if key and measured and key not in measured:
            raise SetupError(
                f"metric_for_best_model names {key}, which is not measured. Choose from: "
                f"{', '.join(measured)}."
            )

    def _log(self, scalars: Mapping[str, float]) -> None:
        with preserved_rng(self._runtime.device):
            log_to_integrations(self._trainer, scalars, self._console)

    def _store_record(self) -> None:
        record = self.session.record
        self._stored_rate_limit = record.rate_limit
        with self._console.contained("Storing the monitor's state"):
            if _may_save(self._trainer.control):
                record = with_fingerprints(self._trainer, record)
            store_record(self._trainer, self._key, record)

    # `metric_for_best_model`

    def _watched_key(self) -> str | None:
        """Return the monitor's key that the Trainer picks its best model by, if there is one."""
        key = (self._trainer.args.metric_for_best_model or "").removeprefix("eval_")
        layer, callbacks = key.rpartition("/")[0], self._trainer.callback_handler.callbacks
        is_alone = sum(is_a(each, "TransformersMonitor") for each in callbacks) == 1
        # A near miss, such as one that lacks `_train`, must fail at the start too.
        is_a_near_miss = is_alone and layer in (*self._layers, "projector")
        return key if layer in self.session.logged_keys or is_a_near_miss else None

    def _current_scalars(self) -> Mapping[str, float]:
        """Return the values for the weights as they are now, if those have been measured."""
        step, last = self._trainer.state.global_step, self.session.last_check
        if step == 0:
            return scalars_of(self.session.record.baseline)
        return last.scalars if last and last.at.step == step else {}

    def _check_fails(self, key: str) -> bool:
        """Check the weights as they are now, and return whether that failed to give the key."""
        with self.session.guard():
            if self._can_check():
                self._after_check(self.session.check(self._now()), self._trainer.control)
        return key not in self._current_scalars()

    def _evaluation_loop(
        self, loop: Callable[..., Any], key: str, *args: Any, **kwargs: Any
    ) -> Any:
        has_failed = self._check_fails(key)
        output, value = loop(*args, **kwargs), self._current_scalars().get(key)
        if has_failed:
            value = -_WORST if self._trainer.args.greater_is_better else _WORST
            # A failed check must not count as one without improvement.
            for reader in self._trainer.callback_handler.callbacks:
                if is_a(reader, "EarlyStoppingCallback"):
                    reader.early_stopping_patience_counter -= 1
        output.metrics[f"eval_{key}"] = value
        return output


def _may_save(control: Any) -> bool:
    """Return whether a checkpoint may follow. The Trainer may keep the best evaluation's."""
    return bool(control.should_save or control.should_evaluate)


def _require_loggable(key: str, trainer: Any) -> None:
    """Raise if MLflow rejects the key. The Trainer logs it, so that would end the run later."""
    has_mlflow = any(is_a(each, "MLflowCallback") for each in trainer.callback_handler.callbacks)
    if has_mlflow and not is_mlflow_key(key):
        raise SetupError(
            f"metric_for_best_model names {key!r}, which MLflow cannot log. Give the layer and "
            "the set shorter names, with no slash at either end."
        )
