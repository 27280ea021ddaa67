"""The Lightning callback: its arguments, its state, and the hooks that it passes on."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

from uniformity_monitor._adapters.arguments import parse_settings, require_learning_rate
from uniformity_monitor._adapters.base import MonitorBase
from uniformity_monitor._adapters.cadence import Cadence
from uniformity_monitor._adapters.lightning.adapter import LightningAdapter
from uniformity_monitor._adapters.lightning.bases import Callback
from uniformity_monitor._adapters.lightning.checked_weights import load_checked_weights
from uniformity_monitor._adapters.lightning.environment import runtime_of, sinks_of
from uniformity_monitor._adapters.lightning.handoff import Handoff
from uniformity_monitor._adapters.lightning.store import LightningStore
from uniformity_monitor._core.console import say
from uniformity_monitor._embed.traced import TracedStep
from uniformity_monitor._record.record import Record
from uniformity_monitor._session.learning_rates import LearningRates
from uniformity_monitor._session.session import Session
from uniformity_monitor._settings import DEFAULT_SAMPLES
from uniformity_monitor._torch.sharding import why_no_rollback, why_unsupported
from uniformity_monitor._wiring.fingerprints import FINGERPRINTING, for_a_checkpoint
from uniformity_monitor.report import Alert
from uniformity_monitor.rules import Rule

__all__ = ["UniformityMonitor"]


class UniformityMonitor(MonitorBase, Callback):
    """Measures a model's embeddings in training, logs them, and can stop a collapsed run.

    Example::

        monitor = UniformityMonitor(held_out=loader, stop_on_collapse=True)
        Trainer(callbacks=[monitor]).fit(model, train_loader)
        print(monitor.stop_reason or monitor.history["projector"][-1])

    The model needs no edit. Values, pictures and alerts go to the Trainer's loggers.

    Args:
        layers: A dotted module path, several, or a mapping from logged names to paths.
            `head[1]` picks from a tuple or dict. "output" is the model's own. None finds the
            online projector, or else the encoder, and also watches `backbone` and any other
            embedding that the loss compares. Those only warn, unless `stop_on_collapse` names them.
        pair: The names of two layers whose rows belong together, such as ("image", "text").
            Their matching is logged as `image_text/…`.
        held_out: A DataLoader, Dataset or re-iterable of batches. Without it, the validation
            batches are measured, or failing those the last training batches. A dict names several
            sets. The first keeps the layer's keys, and the others are logged as `{layer}_{name}`.
        views: From a batch to the list of its views, where that cannot be seen from its layout.
        labels: From a batch to its labels, for kNN accuracy. None finds them; False ignores them.
        groups: From a batch to each sample's group, such as its language; or a column's name.
            Each group should be healthy in itself.
        augment: From a view (a whole batch of inputs) to a randomly augmented one, for alignment.
            With "dropout", the two views are two passes with dropout on.
        forward: `forward(module, view)` runs the layers, where the monitor cannot find out how.
        pool: How tokens, maps and nodes become rows: "mean", "max", "cls", "last", "flatten",
            "each" or a function of the layer's output; or a mapping from layer names to those.
            None pools as training does.
        similarity: What quality is measured by: "cosine", "dot", "euclidean", or a function from
            N×d and M×d rows to their N×M scores. None takes the model's own, or else cosine.
        max_samples: The most samples in a check, over all ranks.
        every_n_epochs: Check at the end of every n-th epoch.
        every_n_steps: Check every n optimiser steps instead. "auto" suits n to the run's length.
        stop_on_collapse: Whether a critical alert stops the fit, or the layers and sets that may.
        recover: Roll back to the healthy weights and go on, in place of a stop: True for up to
            three times, or a number. It implies `stop_on_collapse` and `keep_healthy_checkpoint`.
        rules: Replaces `rules.default_rules()`.
        on_alert: Called with each new Alert, on rank 0.
        notify: Where to send a short message for the first warning, a rollback, a stop and the end
            of such a run: an Apprise URL, a list of them, or a function of one string.
        keep_healthy_checkpoint: Save a checkpoint at each check that has no alert, and is as good
            as the best. It is `healthy.ckpt`, or `healthy-v1.ckpt` if another run has that name.
        resume_lr: On a resume, the highest learning rate that the optimiser steps with. The
            schedule keeps its shape.
        extra_metrics: Further functions of `functional` to log, by name.
        embedding_projector: Write the last check's rows for TensorBoard's embedding projector.
        jsonl: The file for reports and alerts. True chooses one, and False writes none.
        strict: Raise on a fault in monitoring, instead of warning and going on.

    Attributes:
        history: Each layer's reports, oldest first. `to_dataframe()` and `plot()` show them.
        baseline: Each layer's report from before the first optimiser step.
        alerts: Every alert so far.
        status: The verdict so far: "healthy", "cannot_judge", "warning" or "collapsed".
        diagnosis: Why and where the latest episode began, or None.
        stop_reason: Why the run was stopped, or None.
        recoveries: Each rollback: when, to which step, why, and what was changed.
        healthy_checkpoint: The path of this run's healthy checkpoint, or None.
        verified: For each layer, whether the monitor's pass matches a real training step.

    Raises:
        ValueError: An argument is wrong, does not fit the model or the data, or asks for a check
            that is too large. That shows before the first optimiser step. Any other fault is only
            a warning, unless `strict` is set.
    """

    _load_weights = staticmethod(load_checked_weights)

    # LightningCLI saves a value as the first type that takes it, so functions come last.
    def __init__(
        self,
        layers: str | list[str] | dict[str, str] | Sequence[str] | Mapping[str, str] | None = None,
        *,
        pair: tuple[str, str] | Sequence[str] | None = None,
        held_out: Any = None,
        views: Callable[[Any], Any] | None = None,
        labels: bool | Callable[[Any], Any] | None = None,
        groups: str | Callable[[Any], Any] | None = None,
        augment: Literal["dropout"] | Callable[[Any], Any] | None = None,
        forward: Callable[[Any, Any], Any] | None = None,
        pool: str
        | dict[str, str]
        | Mapping[str, str | Callable[[Any], Any]]
        | Callable[[Any], Any]
        | None = None,
        similarity: str | Callable[[Any, Any], Any] | None = None,
        max_samples: int = DEFAULT_SAMPLES,
        every_n_epochs: int = 1,
        every_n_steps: int | Literal["auto"] | None = None,
        stop_on_collapse: bool | Sequence[str] = False,
        recover: bool | int = False,
        rules: Sequence[Rule] | None = None,
        on_alert: Callable[[Alert], object] | None = None,
        notify: str | list[str] | Sequence[str] | Callable[[str], object] | None = None,
        keep_healthy_checkpoint: bool = False,
        resume_lr: float | None = None,
        extra_metrics: Sequence[str] = (),
        embedding_projector: bool = False,
        jsonl: bool | str | os.PathLike[str] = True,
        strict: bool = False,
    ) -> None:
        super().__init__(parse_settings(locals()))
        self._cadence = Cadence(every_n_epochs, every_n_steps)
        self._jsonl = jsonl
        self._keeps_healthy = keep_healthy_checkpoint or bool(self._settings.recover)
        self._resume_lr = require_learning_rate(resume_lr)
        self._given_rates: list[float] = []
        self._handoff = Handoff()

    @property
    def state_key(self) -> str:
        cadence = f"{self._cadence.every_n_epochs}, {self._cadence.every_n_steps}"
        source = "trainer" if self._settings.held_out is None else "held_out"
        return f"{self._state_key_stem()}, {source}, {cadence})"

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        with self._console.contained(FINGERPRINTING):
            if state := checkpoint.get("callbacks", {}).get(self.state_key):
                record = for_a_checkpoint(self._current_record(), pl_module)
                state["fingerprints"] = asdict(record.fingerprints)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        states = checkpoint["callbacks"]
        if trainer.state.fn != "fit":
            # Testing the best checkpoint must not undo what the fit found after it.
            states.pop(self.state_key, None)
            return
        self._record, self._traced = Record(), TracedStep()
        # The history of the same layers still holds if the cadence or the source was changed.
        unclaimed = states.keys() - {callback.state_key for callback in trainer.callbacks}
        keys = [key for key in unclaimed if str(key).startswith(self._state_key_stem())]
        if self.state_key not in states and len(keys) == 1:
            states[self.state_key] = states.pop(keys[0])

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.ckpt_path is None and trainer.global_step == 0:
            self._record, self._traced = Record(), TracedStep()
        self._record = self._current_record().restarted()
        # Lightning restores the optimisers after this hook.
        with self._console.contained("Reading the learning rates"):
            self._given_rates = LearningRates(trainer.optimizers, []).bases()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Not before: the model may still add modules in its own on_fit_start.
        self._open(trainer)
        record = self._current_record()
        if trainer.ckpt_path is not None or record.earlier_stop or record.recoveries:
            self._send(LightningAdapter.on_resume, self._given_rates, self._resume_lr)
        self._send(LightningAdapter.on_train_start)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._send(LightningAdapter.on_train_epoch_start)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._send(LightningAdapter.on_train_batch_start, batch)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._send(LightningAdapter.on_after_backward)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._send(LightningAdapter.on_train_batch_end, batch_idx, outputs)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._send(LightningAdapter.on_train_epoch_end)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._send(LightningAdapter.on_train_end)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._open(trainer)
        self._send(LightningAdapter.on_evaluation_start)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if dataloader_idx == 0:
            self._send(LightningAdapter.on_evaluation_batch_start, batch)

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx == 0:
            self._send(LightningAdapter.on_evaluation_batch_end)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._send(LightningAdapter.on_evaluation_epoch_end)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.is_last_batch:
            self._send(LightningAdapter.save_if_healthy)

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(trainer)

    def __getstate__(self) -> dict[str, Any]:
        return self._state_for_a_copy()

    def _state_key_stem(self) -> str:
        return f"UniformityMonitor({dict(sorted(self._settings.layers.items()))}"

    def _current_record(self) -> Record:
        if left_by_a_child := self._handoff.take():
            self._record, self._traced = left_by_a_child
        return super()._current_record()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        why = why_unsupported(trainer.strategy, *pl_module.modules())
        if stage == "fit":
            why_not = why or why_no_rollback(getattr(trainer.strategy, "config", None))
            self._require_recoverable(why_not, _monitors(trainer))
        if why and trainer.is_global_zero:
            say(f"Nothing will be measured or stopped: the monitor does not serve {why}.")

    def _open(self, trainer: Any) -> None:
        if self._adapter is None:
            self._start(partial(self._new_adapter, trainer))

    def _new_adapter(self, trainer: Any) -> LightningAdapter | None:
        if why_unsupported(trainer.strategy, *trainer.lightning_module.modules()):
            return None
        siblings, runtime, record = (
            self._siblings(_monitors(trainer)),
            runtime_of(trainer),
            self._current_record(),
        )
        trains = trainer.state.fn == "fit"
        keeps_healthy = self._keeps_healthy and trains and not trainer.fast_dev_run
        store = LightningStore(trainer, siblings.suffix, runtime)
        session = Session(
            trainer.lightning_module,
            self._settings,
            runtime,
            record,
            store=store,
            sinks=sinks_of(trainer, self._jsonl),
            keeps_healthy=keeps_healthy,
            siblings=siblings,
            evaluates_with=None if trains else self._traced,
        )
        return LightningAdapter(
            session, trainer, runtime, self._cadence, store if keeps_healthy else None
        )

    def _close(self, trainer: Any) -> None:
        was_open = self._adapter is not None
        self._finish()
        if was_open and trainer.is_global_zero:
            with suppress(OSError):
                self._handoff.leave(self._record, self._traced)


def _monitors(trainer: Any) -> list[UniformityMonitor]:
    return [each for each in trainer.callbacks if isinstance(each, UniformityMonitor)]
