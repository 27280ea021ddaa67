"""The Lightning callback: its arguments, its state, and the hooks that it passes on."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from uniformity_monitor._adapters.lightning.bases import Callback
from uniformity_monitor._adapters.lightning.checked_weights import load_checked_weights
from uniformity_monitor._adapters.lightning.environment import runtime_of, sinks_of
from uniformity_monitor._adapters.lightning.handoff import Handoff
from uniformity_monitor._adapters.lightning.healthy import HealthyFile, line_to_go_on
from uniformity_monitor._adapters.lightning.stage import Stage
from uniformity_monitor._core.console import Faults, say
from uniformity_monitor._session.cadence import Cadence
from uniformity_monitor._session.collector import Collector
from uniformity_monitor._session.findings import Findings
from uniformity_monitor._session.keys import suffix_among
from uniformity_monitor._session.lifecycle import Lifecycle
from uniformity_monitor._session.rates import Rates
from uniformity_monitor._session.record import Record
from uniformity_monitor._session.settings import DEFAULT_SAMPLES, Settings, require_rate
from uniformity_monitor._torch.sharding import why_unserved
from uniformity_monitor.report import Alert
from uniformity_monitor.rules import Rule

__all__ = ["UniformityMonitor"]


class UniformityMonitor(Findings, Callback):
    """Measures a model's embeddings in training, logs them, and can stop a collapsed run.

    Example::

        monitor = UniformityMonitor(held_out=loader, stop_on_collapse=True)
        Trainer(callbacks=[monitor]).fit(model, train_loader)
        print(monitor.stop_reason or monitor.history["projector"][-1])

    The model needs no edit. Values, pictures and alerts go to the Trainer's loggers.

    Args:
        layers: A dotted module path, several, or a mapping from logged names to paths.
            `head[1]` picks from a tuple or dict. "output" is the model's own. None finds the
            online projector, or else the encoder.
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
        rules: Replaces `rules.default_rules()`.
        on_alert: Called with each new Alert, on rank 0.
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
        rules: Sequence[Rule] | None = None,
        on_alert: Callable[[Alert], object] | None = None,
        keep_healthy_checkpoint: bool = False,
        resume_lr: float | None = None,
        extra_metrics: Sequence[str] = (),
        embedding_projector: bool = False,
        jsonl: bool | str | os.PathLike[str] = True,
        strict: bool = False,
    ) -> None:
        self._settings = Settings.of(locals())
        self._cadence = Cadence(every_n_epochs, every_n_steps)
        self._jsonl = jsonl
        self._keeps_healthy = keep_healthy_checkpoint
        self._resume_lr = require_rate(resume_lr)
        self._given_rates: list[float] = []
        self._record = Record()
        self._stage: Stage | None = None
        self._handoff = Handoff()
        self._faults = Faults(strict=strict)

    @property
    def state_key(self) -> str:
        cadence = f"{self._cadence.every_n_epochs}, {self._cadence.every_n_steps}"
        source = "trainer" if self._settings.held_out is None else "held_out"
        return f"{self._state_key_stem()}, {source}, {cadence})"

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        states = checkpoint["callbacks"]
        if trainer.state.fn != "fit":
            # Testing the best checkpoint must not undo what the fit found after it.
            states.pop(self.state_key, None)
            return
        self._record = Record()
        # The history of the same layers still holds if the cadence or the source was changed.
        unclaimed = states.keys() - {callback.state_key for callback in trainer.callbacks}
        keys = [key for key in unclaimed if str(key).startswith(self._state_key_stem())]
        if self.state_key not in states and len(keys) == 1:
            states[self.state_key] = states.pop(keys[0])

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.ckpt_path is None and trainer.global_step == 0:
            self._record = Record()
        self._current_record().restart()
        # Lightning restores the optimisers after this hook.
        with self._faults.contained("Reading the learning rates"):
            self._given_rates = Rates(trainer.optimizers, []).bases()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Not before: the model may still add modules in its own on_fit_start.
        self._open(trainer)
        if trainer.ckpt_path is not None or self._record.set_aside:
            self._pass_on(Stage.take_up, self._given_rates, self._resume_lr)
        self._pass_on(Stage.training_start)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._pass_on(Stage.training_batch_start, batch)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._pass_on(Stage.backward_end)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._pass_on(Stage.training_batch_end, batch_idx, outputs)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._pass_on(Stage.training_epoch_end)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._pass_on(Stage.training_end)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._open(trainer)
        self._pass_on(Stage.evaluation_start)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if dataloader_idx == 0:
            self._pass_on(Stage.evaluated_batch_start, batch)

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
            self._pass_on(Stage.evaluated_batch_end)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._pass_on(Stage.evaluation_epoch_end)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.is_last_batch:
            self._pass_on(Stage.save_if_healthy)

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._finish(trainer)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_record": self._current_record(), "_stage": None}

    def _state_key_stem(self) -> str:
        return f"UniformityMonitor({dict(sorted(self._settings.layers.items()))}"

    def _current_record(self) -> Record:
        self._handoff.take(self._record)
        return self._record

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if (why := why_unserved(trainer.strategy, *pl_module.modules())) and trainer.is_global_zero:
            say(f"Nothing will be measured or stopped: the monitor does not serve {why}.")

    def _pass_on(self, event: Callable[..., None], *arguments: Any) -> None:
        if stage := self._stage:
            with stage.lifecycle.containment.hook():
                event(stage, *arguments)

    def _open(self, trainer: Any) -> None:
        if self._stage is None:
            with self._faults.contained_unless_a_mistake("Starting the monitor"):
                self._stage = self._new_stage(trainer)

    def _new_stage(self, trainer: Any) -> Stage | None:
        if why_unserved(trainer.strategy, *trainer.lightning_module.modules()):
            return None
        monitors = [other for other in trainer.callbacks if isinstance(other, UniformityMonitor)]
        earlier = monitors[: monitors.index(self)]
        others = [other for other in monitors if other is not self]
        suffix = suffix_among(self._settings, (other._settings for other in earlier))
        runtime, sinks = runtime_of(trainer), sinks_of(trainer, self._jsonl)
        model, record = trainer.lightning_module, self._current_record()
        trains = trainer.state.fn == "fit"
        keeps_healthy = self._keeps_healthy and trains and not trainer.fast_dev_run
        store = HealthyFile(trainer, suffix, runtime, record)
        lifecycle = Lifecycle(
            Collector(model, self._settings, runtime, None if trains else record.step_routes),
            sinks,
            record,
            trains=trains,
            suffix=suffix,
            others=others,
            store=store,
            keeps_healthy=keeps_healthy,
            way_back=line_to_go_on,
        )
        return Stage(trainer, lifecycle, self._cadence, store)

    def _finish(self, trainer: Any) -> None:
        stage, self._stage = self._stage, None
        if stage:
            last = [each for each in trainer.callbacks if isinstance(each, UniformityMonitor)][-1:]
            with self._faults.contained("Closing the monitor"):
                stage.close(concludes=last == [self])
            if trainer.is_global_zero:
                with suppress(OSError):
                    self._handoff.leave(self._record)
