"""The callback for Hugging Face Trainers: its arguments, its state and its hooks."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from uniformity_monitor._adapters.transformers import batches, environment
from uniformity_monitor._adapters.transformers._compat import (
    calling_trainer,
    output_folder,
    resumed_checkpoint,
)
from uniformity_monitor._adapters.transformers.bases import TrainerCallback
from uniformity_monitor._adapters.transformers.checked_weights import load_checked_weights
from uniformity_monitor._adapters.transformers.healthy import (
    KEY_PREFIX,
    HealthyFolder,
    line_to_go_on,
)
from uniformity_monitor._adapters.transformers.hub import hide_logs
from uniformity_monitor._adapters.transformers.sentences import (
    as_towers,
    first_columns,
    for_sentences,
    has_towers,
    narrowest_width,
    trains_sentences,
)
from uniformity_monitor._adapters.transformers.stage import Stage
from uniformity_monitor._core.console import Faults, say
from uniformity_monitor._core.extras import require_extra
from uniformity_monitor._embed.outputs import Pool
from uniformity_monitor._locate.step_routes import StepRoutes
from uniformity_monitor._session.cadence import AUTO, Cadence, automatic_samples
from uniformity_monitor._session.collector import Collector
from uniformity_monitor._session.findings import Findings
from uniformity_monitor._session.keys import suffix_among
from uniformity_monitor._session.lifecycle import Lifecycle
from uniformity_monitor._session.record import Record
from uniformity_monitor._session.settings import Layers, Settings, require_rate
from uniformity_monitor._sinks.registry import Sinks
from uniformity_monitor._torch._compat import unwrapped
from uniformity_monitor.report import Alert
from uniformity_monitor.rules import Rule
from uniformity_monitor.rules._verdict import has_a_fit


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
        keep_healthy_checkpoint: Save a checkpoint in `output_dir` at each check that has no alert,
            and is as good as the best. It is `healthy`, or `healthy-v1` if that name is taken.

    The other arguments, and the attributes, are those of `UniformityMonitor`.

    Raises:
        ImportError: transformers is not installed.
        ValueError: An argument is wrong, or does not fit the model or the data. That shows before
            the first optimiser step. Any other fault is only a warning, unless `strict` is set.
    """

    _load_weights = staticmethod(load_checked_weights)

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
        self._faults = Faults(strict=strict)

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = calling_trainer(state)
        # The Trainer tells no callback of an error, or of Ctrl-C.
        trainer.train = partial(self._train, trainer.train)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A monitor that was added later has missed `on_init_end`, so its last run may be open.
        self._finish()
        trainer = calling_trainer(state)
        key = f"{KEY_PREFIX}{', '.join(self._settings.layers)}{self._suffix(trainer)}"
        is_resumed = bool(state.global_step) or key in state.stateful_callbacks
        self._record = Record()
        if key in state.stateful_callbacks:
            with self._faults.contained("Reading the monitor's state"):
                self._record.load(json.loads(state.stateful_callbacks[key]))
            self._record.restart()
        with self._faults.contained_unless_a_mistake("Starting the monitor"):
            self._stage = self._new_stage(trainer, key)
        if is_resumed:
            self._pass_on(Stage.take_up, self._resume_lr, resumed_checkpoint(trainer))
        self._pass_on(Stage.training_start)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._pass_on(Stage.step_start)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._pass_on(Stage.step_end, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._pass_on(Stage.epoch_end, control)

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **given: Any
    ) -> None:
        if self._stage:
            return
        trainer, values = calling_trainer(state), {}
        has_trained = has_a_fit(self._record.history)
        contain = self._faults.contained if has_trained else self._faults.contained_unless_a_mistake
        with contain("An evaluation"):
            values = self._evaluate(trainer, given.get("eval_dataloader"))
        if trainer.hp_search_backend is not None:
            # A search's default objective is the sum of all the entries.
            chosen = (args.metric_for_best_model or "").removeprefix("eval_")
            values = {key: value for key, value in values.items() if key == chosen}
        if metrics is not None:
            # The Trainer tells callbacks its `metric_key_prefix` only by the keys that it has made.
            timed = [key for key in metrics if key.endswith("_runtime")]
            prefix = timed[-1].removesuffix("_runtime") if timed else "eval"
            metrics.update({f"{prefix}_{key}": value for key, value in values.items()})

    def on_push_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._jsonl is True and state.is_world_process_zero:
            with self._faults.contained("Keeping the log off the Hub"):
                hide_logs(args.output_dir)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        # The run's last log. By on_train_end, the callbacks before this one have closed their runs.
        if logs and "train_runtime" in logs:
            self.on_train_end(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._pass_on(Stage.training_end)
        self._finish()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stage": None, "_resources": ExitStack()}

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return train(*args, **kwargs)
        finally:
            self._finish()

    def _pass_on(self, event: Callable[..., None], *arguments: Any) -> None:
        if stage := self._stage:
            with stage.lifecycle.containment.hook():
                event(stage, *arguments)

    def _new_stage(self, trainer: Any, key: str) -> Stage | None:
        args, state = trainer.args, trainer.state
        if why := environment.why_it_stays_out(trainer):
            if state.is_world_process_zero:
                say(f"Nothing will be measured or stopped: the monitor does not serve {why}.")
            return None
        if self._suits_samples and self._cadence.every_n_steps == AUTO:
            batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
            samples = automatic_samples(state.max_steps * batch)
            self._settings = replace(self._settings, max_samples=samples)
        collector = self._collector(trainer, None)
        lifecycle = Lifecycle(
            collector,
            environment.sinks_of(trainer, self._jsonl, self._resources),
            self._record,
            store=self._store(trainer, collector, key),
            keeps_healthy=self._keeps_healthy,
            suffix=self._suffix(trainer),
            others=[monitor for monitor in _monitors(trainer) if monitor is not self],
            way_back=line_to_go_on,
        )
        lifecycle.engine.examiner.loss_object = getattr(trainer, "loss", None)
        with lifecycle.containment.setting_up():
            sets = batches.sets_for(collector, trainer)
            self._settings.require_stoppers_among(filter(None, [sets.first_name, *sets.further]))
            lifecycle.use(sets)
        return Stage(trainer, lifecycle, self._cadence, key)

    def _store(self, trainer: Any, collector: Collector, key: str) -> HealthyFolder:
        folder = os.path.join(output_folder(trainer), f"healthy{self._suffix(trainer)}")
        return HealthyFolder(trainer, collector.embedder, self._record, key, folder)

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
        sinks, suffix = Sinks(log=environment.log_path(trainer, self._jsonl)), self._suffix(trainer)
        store = self._store(trainer, collector, "")
        own = Lifecycle(collector, sinks, self._record, store=store, trains=False, suffix=suffix)
        with closing(own):
            with own.containment.setting_up():
                own.use(batches.sets_for(collector, trainer, dataset if is_usable else None))
            own.check(None, None, trainer.state.global_step)
            return own.engine.scalars()

    def _finish(self) -> None:
        stage, self._stage = self._stage, None
        with self._faults.contained("Closing the monitor"), self._resources:
            if stage:
                stage.close(concludes=_monitors(stage.trainer)[-1:] == [self])


def _monitors(trainer: Any) -> list[TransformersMonitor]:
    callbacks = trainer.callback_handler.callbacks
    return [callback for callback in callbacks if isinstance(callback, TransformersMonitor)]
