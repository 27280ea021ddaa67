"""The callback for Hugging Face Trainers: its arguments, its state and its hooks."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from uniformity_monitor._adapters.arguments import (
    Layers,
    parse_settings,
    require_known_stoppers,
    require_learning_rate,
)
from uniformity_monitor._adapters.base import MonitorBase
from uniformity_monitor._adapters.cadence import AUTO, Cadence, automatic_samples
from uniformity_monitor._adapters.transformers import batches, environment
from uniformity_monitor._adapters.transformers._compat import (
    calling_trainer,
    output_folder,
    resumed_checkpoint,
)
from uniformity_monitor._adapters.transformers.adapter import TransformersAdapter
from uniformity_monitor._adapters.transformers.bases import TrainerCallback
from uniformity_monitor._adapters.transformers.checked_weights import load_checked_weights
from uniformity_monitor._adapters.transformers.hub import hide_logs
from uniformity_monitor._adapters.transformers.sentences import (
    as_towers,
    first_columns,
    for_sentences,
    has_towers,
    trains_sentences,
)
from uniformity_monitor._adapters.transformers.store import KEY_PREFIX, TrainerStore
from uniformity_monitor._core.console import say
from uniformity_monitor._core.extras import require_extra
from uniformity_monitor._core.position import Position
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._embed.traced import TracedStep
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.state import from_state
from uniformity_monitor._session.run_logger import Siblings
from uniformity_monitor._session.session import Session
from uniformity_monitor._sets.eval_set import EvalSet
from uniformity_monitor._settings import Pool, Settings
from uniformity_monitor._sinks.registry import Sinks
from uniformity_monitor._torch._compat import unwrapped
from uniformity_monitor.report import Alert
from uniformity_monitor.rules import Rule
from uniformity_monitor.rules._verdict import has_a_fit


class TransformersMonitor(MonitorBase, TrainerCallback):
    """Measures embeddings under a Hugging Face Trainer, logs them, and can stop on collapse.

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
            the first optimiser step. Any other error is only a warning, unless `strict` is set.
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
        require_extra("transformers", "transformers", "TransformersMonitor")
        self._chooses_max_samples = max_samples is None
        max_samples = automatic_samples(math.inf) if max_samples is None else max_samples
        super().__init__(parse_settings(locals(), finds_sets=True))
        by_epoch = every_n_epochs is not None and every_n_steps == AUTO
        epochs = 1 if every_n_epochs is None else every_n_epochs
        self._cadence = Cadence(epochs, None if by_epoch else every_n_steps)
        self._jsonl = jsonl
        self._keeps_healthy = keep_healthy_checkpoint or bool(self._settings.recover)
        self._resume_lr = require_learning_rate(resume_lr)
        self._resources = ExitStack()

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = calling_trainer(state)
        # The Trainer does not tell callbacks of an error or of Ctrl-C.
        trainer.train = partial(self._train, trainer.train)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A monitor that was added later has missed `on_init_end`, so its last run may be open.
        self._finish()
        trainer = calling_trainer(state)
        suffix = self._siblings(_monitors(trainer)).suffix
        key = f"{KEY_PREFIX}{', '.join(self._settings.layers)}{suffix}"
        is_resumed = bool(state.global_step) or key in state.stateful_callbacks
        self._record, self._traced = Record(), TracedStep()
        if key in state.stateful_callbacks:
            with self._console.contained("Reading the monitor's state"):
                self._record = from_state(json.loads(state.stateful_callbacks[key])).restarted()
        self._start(partial(self._new_adapter, trainer, key))
        if is_resumed:
            self._send(TransformersAdapter.on_resume, self._resume_lr, resumed_checkpoint(trainer))
        self._send(TransformersAdapter.on_train_begin)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._send(TransformersAdapter.on_step_begin)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._send(TransformersAdapter.on_step_end, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._send(TransformersAdapter.on_epoch_end, control)

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **given: Any
    ) -> None:
        if self._adapter:
            return
        trainer = calling_trainer(state)
        values: Mapping[str, float] = {}
        has_trained = has_a_fit(self._record.history)
        with self._console.contained("An evaluation", raises_setup_errors=not has_trained):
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
            with self._console.contained("Keeping the log off the Hub"):
                hide_logs(args.output_dir)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        # This is the last log. By on_train_end, earlier callbacks have closed their runs.
        if logs and "train_runtime" in logs:
            self.on_train_end(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._send(TransformersAdapter.on_train_end)
        self._finish()

    def __getstate__(self) -> dict[str, Any]:
        return {**self._state_for_a_copy(), "_resources": ExitStack()}

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return train(*args, **kwargs)
        finally:
            self._finish()

    def _new_adapter(self, trainer: Any, key: str) -> TransformersAdapter | None:
        args, state = trainer.args, trainer.state
        self._require_recoverable(environment.why_no_recovery(trainer), _monitors(trainer))
        if why := environment.why_unsupported_trainer(trainer):
            if state.is_world_process_zero:
                say(f"Nothing will be measured or stopped: the monitor does not serve {why}.")
            return None
        if self._chooses_max_samples and self._cadence.every_n_steps == AUTO:
            batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
            samples = automatic_samples(state.max_steps * batch)
            self._settings = replace(self._settings, max_samples=samples)
        runtime, siblings = environment.runtime_of(trainer), self._siblings(_monitors(trainer))
        folder = os.path.join(output_folder(trainer), f"healthy{siblings.suffix}")
        session = Session(
            unwrapped(trainer.model),
            _settings_for(trainer, self._settings),
            runtime,
            self._record,
            store=TrainerStore(trainer, runtime, key, folder),
            sinks=environment.sinks_of(trainer, self._jsonl, self._resources),
            keeps_healthy=self._keeps_healthy,
            siblings=siblings,
        )

        def choose_sets(runner: Runner) -> list[EvalSet]:
            sets = batches.sets_for(runner, trainer, session.console)
            require_known_stoppers(self._settings, [each.name for each in sets if each.name])
            return sets

        session.use_sets(choose_sets)
        return TransformersAdapter(session, trainer, runtime, self._cadence, key)

    def _evaluate(self, trainer: Any, loader: Any) -> Mapping[str, float]:
        """Make a check outside training, which has no epoch or step and stops nothing."""
        if environment.why_unsupported_trainer(trainer):
            return {}
        runtime, dataset = environment.runtime_of(trainer), getattr(loader, "dataset", None)
        dataset = dataset if isinstance(dataset, Sized) and len(dataset) > 1 else None
        session = Session(
            unwrapped(trainer.model),
            _settings_for(trainer, self._settings),
            runtime,
            self._record,
            store=TrainerStore(trainer, runtime, key="", default_path=""),
            sinks=Sinks(log=environment.log_path(trainer, self._jsonl)),
            siblings=Siblings(self._siblings(_monitors(trainer)).suffix),
            evaluates_with=self._traced,
        )
        with closing(session):
            session.use_sets(
                lambda runner: batches.sets_for(runner, trainer, session.console, dataset)
            )
            result = session.check(Position(None, None, trainer.state.global_step))
            self._record = session.record
            return result.scalars

    def _finish(self) -> None:
        with self._console.contained("Closing the monitor"), self._resources:
            super()._finish()


def _monitors(trainer: Any) -> list[TransformersMonitor]:
    callbacks = trainer.callback_handler.callbacks
    return [callback for callback in callbacks if isinstance(callback, TransformersMonitor)]


def _settings_for(trainer: Any, settings: Settings) -> Settings:
    """Return settings that watch the sentence embedding, or two towers, of a sentence model."""
    if not trains_sentences(trainer):
        return settings
    is_chosen = settings.views or settings.forward or any(settings.layers.values())
    if not is_chosen and has_towers(trainer.model) and batches.holds_pairs(settings, trainer):
        settings = as_towers(settings)
    return for_sentences(settings, partial(first_columns, trainer))
