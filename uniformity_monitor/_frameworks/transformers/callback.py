"""The callback for Hugging Face Trainers: its arguments, its state and its hooks."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from uniformity_monitor._base.console import say
from uniformity_monitor._base.extras import require_extra
from uniformity_monitor._capture._compat import unwrapped
from uniformity_monitor._capture.locate.step_routes import StepRoutes
from uniformity_monitor._capture.run.outputs import Pool
from uniformity_monitor._engine.cadence import AUTO, Cadence, automatic_samples
from uniformity_monitor._engine.collector import Collector
from uniformity_monitor._engine.findings import Findings
from uniformity_monitor._engine.keys import suffix_among
from uniformity_monitor._engine.lifecycle import Lifecycle
from uniformity_monitor._engine.record import Record
from uniformity_monitor._engine.settings import Layers, Settings, require_rate
from uniformity_monitor._frameworks.transformers import batches, environment
from uniformity_monitor._frameworks.transformers._compat import calling_trainer, output_folder
from uniformity_monitor._frameworks.transformers.bases import TrainerCallback
from uniformity_monitor._frameworks.transformers.healthy import (
    HealthyFolder,
    line_to_go_on,
    load_weights,
)
from uniformity_monitor._frameworks.transformers.results import offer, with_results_by_name
from uniformity_monitor._frameworks.transformers.sentences import (
    as_towers,
    first_columns,
    for_sentences,
    has_towers,
    narrowest_width,
    trains_sentences,
)
from uniformity_monitor._frameworks.transformers.stage import Stage
from uniformity_monitor._sinks.registry import Sinks
from uniformity_monitor.report import Alert
from uniformity_monitor.rules import Rule


class TransformersMonitor(Findings, TrainerCallback):
    """Measures embeddings under a Hugging Face Trainer, logs them, and can stop a ruined run.

    Example::

        monitor = TransformersMonitor(stop_on_collapse=True)
        trainer = SentenceTransformerTrainer(model, args, train, test, loss, callbacks=[monitor])
        trainer.train()
        print(monitor.stop_reason or monitor.history["projector"][-1])

    It watches the sentence embedding, or in a plain Trainer the projector or else the encoder. Its
    values go wherever `report_to` says. Pictures and alerts go to TensorBoard, MLflow and W&B.

    Args:
        held_out: A datasets.Dataset, a list of strings or of pairs, or batches. Without it, the
            Trainer's eval_dataset is measured, or failing that a sample of its training set. Either
            may be a dict of several by name.
        max_samples: The most samples in a check. With "auto", None takes one for each 200 that the
            run trains on, from 512 to 2,048; and otherwise 2,048.
        every_n_steps: The optimiser steps between checks. "auto" suits them to the run's length.
        every_n_epochs: Check at the end of every n-th epoch instead.
        keep_healthy_checkpoint: Save `healthy` in `output_dir` at each check that has no alert,
            and is as good as the best.

    The other arguments, and the attributes, are those of `UniformityMonitor`.

    Raises:
        ImportError: transformers is not installed.
        ValueError: An argument is wrong, or does not fit the model or the data. That shows before
            the first optimiser step. A later fault is only a warning, unless `strict` is set.
    """

    def __init__(
        self,
        layers: Layers = None,
        *,
        pair: tuple[str, str] | Sequence[str] | None = None,
        held_out: Any = None,
        views: Callable[[Any], Any] | None = None,
        labels: Callable[[Any], Any] | bool | None = None,
        groups: Callable[[Any], Any] | str | None = None,
        augment: Callable[[Any], Any] | Literal["dropout"] | None = None,
        forward: Callable[[Any, Any], Any] | None = None,
        pool: Pool | Mapping[str, Pool] | None = None,
        similarity: str | Callable[[Any, Any], Any] | None = None,
        max_samples: int | None = None,
        every_n_epochs: int | None = None,
        every_n_steps: int | Literal["auto"] | None = "auto",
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
        require_extra("transformers", "transformers", "TransformersMonitor")
        self._suits_samples = max_samples is None
        max_samples = automatic_samples(math.inf) if max_samples is None else max_samples
        self._settings = Settings.of(locals(), finds_sets=True)
        by_epoch = every_n_epochs is not None and every_n_steps == AUTO
        epochs = 1 if every_n_epochs is None else every_n_epochs
        self._cadence = Cadence(epochs, None if by_epoch else every_n_steps)
        self._jsonl = jsonl
        self._keeps_healthy = keep_healthy_checkpoint
        self._resume_lr = require_rate(resume_lr)
        self._record = Record()
        self._stage: Stage | None = None
        self._resources = ExitStack()

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = calling_trainer(state)
        with_results_by_name(trainer)
        # The Trainer tells no callback of an error, or of Ctrl-C.
        trainer.train = partial(self._train, trainer.train)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A monitor that was added later has missed `on_init_end`, so its last run may be open.
        self._finish()
        trainer = calling_trainer(state)
        with_results_by_name(trainer)
        suffix = self._suffix(trainer)
        key = f"uniformity_monitor: {', '.join(self._settings.layers)}{suffix}"
        self._record = Record()
        is_resumed = bool(state.global_step) or key in state.stateful_callbacks
        if key in state.stateful_callbacks:
            self._record.load(json.loads(state.stateful_callbacks[key]))
            self._record.restart()
        if why := environment.why_it_stays_out(trainer):
            if state.is_world_process_zero:
                say(f"Nothing will be measured or stopped: the monitor does not serve {why}.")
            return
        if self._suits_samples and self._cadence.every_n_steps == AUTO:
            batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
            samples = automatic_samples(state.max_steps * batch)
            self._settings = replace(self._settings, max_samples=samples)
        collector = self._collector(trainer, None)
        sets = batches.sets_for(collector, trainer)
        self._settings.require_stoppers_among(filter(None, [sets.first_name, *sets.further]))
        folder = os.path.join(output_folder(trainer), f"healthy{suffix}")
        store = HealthyFolder(trainer, collector.embedder, self._record, key, folder)
        lifecycle = Lifecycle(
            collector,
            environment.sinks_of(trainer, self._jsonl, self._resources),
            self._record,
            suffix=suffix,
            others=[monitor for monitor in _monitors(trainer) if monitor is not self],
            store=store if self._keeps_healthy else None,
            way_back=line_to_go_on,
        )
        lifecycle.engine.examiner.loss_object = getattr(trainer, "loss", None)
        lifecycle.use(sets)
        self._stage = Stage(trainer, lifecycle, self._cadence, key)
        if is_resumed:
            self._stage.take_up(self._resume_lr)
        self._stage.training_start()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stage:
            self._stage.step_start()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stage:
            self._stage.step_end(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stage:
            self._stage.epoch_end(control)

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **given: Any
    ) -> None:
        if self._stage:
            values = self._stage.fresh_values()
        else:
            values = self._evaluate(calling_trainer(state), given.get("eval_dataloader"))
        if metrics is not None:
            # The Trainer tells callbacks its `metric_key_prefix` only by the keys that it has made.
            timed = [key for key in metrics if key.endswith("_runtime")]
            # In training, the values are of one dataset whichever is evaluated.
            prefix = timed[-1].removesuffix("_runtime") if timed and not self._stage else "eval"
            offer(metrics, {f"{prefix}_{key}": value for key, value in values.items()})

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        # The run's last log. By on_train_end, the callbacks before this one have closed their runs.
        if logs and "train_runtime" in logs:
            self._finish()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._finish()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stage": None, "_resources": ExitStack()}

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return train(*args, **kwargs)
        finally:
            self._finish()

    def _load_weights(self, model: Any, path: str) -> None:
        load_weights(model, path)

    def _collector(self, trainer: Any, step_routes: StepRoutes | None) -> Collector:
        settings = self._settings
        if trains_sentences(trainer):
            chosen = settings.views or settings.forward or any(settings.layers.values())
            unnamed = not chosen and has_towers(trainer.model)
            if unnamed and batches.holds_pairs(settings, trainer):
                settings = as_towers(settings)
            settings = for_sentences(settings, partial(first_columns, trainer))
        model, runtime = unwrapped(trainer.model), environment.runtime_of(trainer)
        collector = Collector(model, settings, runtime, step_routes)
        collector.embedder.narrowest = narrowest_width(trainer)
        return collector

    def _suffix(self, trainer: Any) -> str:
        monitors = _monitors(trainer)
        earlier = monitors[: monitors.index(self)]
        return suffix_among(self._settings, (other._settings for other in earlier))

    def _evaluate(self, trainer: Any, loader: Any) -> dict[str, float]:
        """A check outside training, which has no epoch or step and stops nothing."""
        if environment.why_it_stays_out(trainer):
            return {}
        dataset = getattr(loader, "dataset", None)
        collector = self._collector(trainer, self._record.step_routes)
        is_usable = isinstance(dataset, Sized) and len(dataset) > 1
        sets = batches.sets_for(collector, trainer, dataset if is_usable else None)
        sinks, suffix = Sinks(log=environment.log_path(trainer, self._jsonl)), self._suffix(trainer)
        with closing(Lifecycle(collector, sinks, self._record, trains=False, suffix=suffix)) as own:
            own.use(sets)
            own.check(None, None, trainer.state.global_step)
            return own.engine.scalars()

    def _finish(self) -> None:
        stage, self._stage = self._stage, None
        with self._resources:
            if stage:
                stage.close(concludes=_monitors(stage.trainer)[-1:] == [self])


def _monitors(trainer: Any) -> list[TransformersMonitor]:
    callbacks = trainer.callback_handler.callbacks
    return [callback for callback in callbacks if isinstance(callback, TransformersMonitor)]
