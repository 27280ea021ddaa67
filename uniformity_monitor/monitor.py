"""The monitor for a plain PyTorch loop."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from numbers import Real
from typing import Any, Literal

import torch
from torch import nn

from uniformity_monitor._adapters import plain
from uniformity_monitor._adapters.transformers.texts import for_a_sentence_model
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._embed.outputs import Pool
from uniformity_monitor._session.collector import Collector
from uniformity_monitor._session.findings import Findings
from uniformity_monitor._session.held_out import held_out_sets
from uniformity_monitor._session.lifecycle import Lifecycle, Phase
from uniformity_monitor._session.record import Record
from uniformity_monitor._session.settings import DEFAULT_SAMPLES, Layers, Settings
from uniformity_monitor._sinks.registry import Sinks, from_arguments
from uniformity_monitor._torch._compat import unwrapped
from uniformity_monitor._torch.sharding import why_unserved
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules import Rule

__all__ = ["RepresentationMonitor"]


class RepresentationMonitor(Findings):
    """Measures a model's embeddings on held-out batches whenever `check` is called.

    Example::

        with RepresentationMonitor(model, held_out=loader, stop_on_collapse=True) as monitor:
            for epoch in range(epochs):
                train_one_epoch(model)
                print(monitor.check(epoch)["projector"])
                if monitor.stop_reason:
                    break

    Build it once the model is on its device: it takes the baseline at once, and settles its routes
    in the next backward pass. With several processes, every rank builds it and checks.

    Args:
        model: The model, which may be wrapped in DDP or FSDP, or compiled.
        layers: A dotted module path, several, or a mapping from logged names to paths. None finds
            the online projector, or else the encoder.
        held_out: A DataLoader, Dataset or re-iterable of batches; or a dict of several by name.
        pair: Two layers whose rows belong together, such as ("image", "text").
        views: From a batch to the list of its views, where its layout does not show them.
        labels: From a batch to its labels. None finds them; False ignores them.
        groups: From a batch to each sample's group, such as its language; or a column's name.
        augment: From a view to a randomly augmented one, or "dropout", for alignment.
        forward: `forward(model, view)` runs the layers, where the monitor cannot find out how.
        pool: "mean", "max", "cls", "last", "flatten", "each", a function, or a mapping from layer
            names to those. None pools tokens and maps as training does.
        similarity: What quality is measured by: "cosine", "dot", "euclidean", or a function from
            N×d and M×d rows to their N×M scores. None takes the model's own, or else cosine.
        max_samples: The most samples in a check, over all ranks.
        stop_on_collapse: Whether a critical alert sets `stop_reason`, or in which layers and sets.
        rules: Replaces `rules.default_rules()`.
        on_alert: Called with each new Alert, on rank 0.
        keep_healthy_checkpoint: The file for the weights of each check that has no alert, and is as
            good as the best. True is `healthy.pt`. If another run has the name, `-v1` is added.
        extra_metrics: Further functions of `functional` to log, by name.
        embedding_projector: Write the last check's rows for TensorBoard's embedding projector.
        strict: Raise on a fault in a check, instead of warning and going on.
        tensorboard: A log folder, or a SummaryWriter.
        mlflow: The id of a run on the current tracking server, or the run itself.
        wandb: A Weights & Biases run, from `wandb.init()`.
        jsonl: A file to append the reports and alerts to.

    Attributes:
        history: Each layer's reports, oldest first. `to_dataframe()` and `plot()` show them.
        baseline: Each layer's report from when the monitor was built.
        alerts: Every alert so far.
        status: The verdict so far: "healthy", "cannot_judge", "warning" or "collapsed".
        diagnosis: Why and where the latest episode began, or None.
        stop_reason: Why the loop should stop, or None.
        healthy_checkpoint: The path of this run's healthy checkpoint, or None.
        verified: For each layer, whether the monitor's pass matches a real training step.

    Raises:
        ValueError: An argument is wrong, does not fit the model or the data, or asks for a check
            that is too large. Any other fault is only a warning, unless `strict` is set.
        ImportError: `mlflow=` or `wandb=` is given without its extra.
    """

    _load_weights = staticmethod(plain.load_weights)

    def __init__(
        self,
        model: nn.Module,
        layers: Layers = None,
        *,
        held_out: Any,
        pair: tuple[str, str] | Sequence[str] | None = None,
        views: Callable[[Any], Any] | None = None,
        labels: Callable[[Any], Any] | bool | None = None,
        groups: Callable[[Any], Any] | str | None = None,
        augment: Callable[[Any], Any] | Literal["dropout"] | None = None,
        forward: Callable[[Any, Any], Any] | None = None,
        pool: Pool | Mapping[str, Pool] | None = None,
        similarity: str | Callable[[Any, Any], Any] | None = None,
        max_samples: int = DEFAULT_SAMPLES,
        stop_on_collapse: bool | Sequence[str] = False,
        rules: Sequence[Rule] | None = None,
        on_alert: Callable[[Alert], object] | None = None,
        keep_healthy_checkpoint: bool | str | os.PathLike[str] = False,
        extra_metrics: Sequence[str] = (),
        embedding_projector: bool = False,
        strict: bool = False,
        tensorboard: Any = None,
        mlflow: Any = None,
        wandb: Any = None,
        jsonl: str | os.PathLike[str] | None = None,
    ) -> None:
        self._settings = settings = Settings.of(locals())
        if not isinstance(model, nn.Module):
            raise SetupError(f"The first argument must be the model, got {type(model).__name__}.")
        if settings.held_out is None:
            raise SetupError(
                "A plain loop has no loaders that the monitor could find. Set held_out= to a "
                "DataLoader, a Dataset or a list of batches; some of training's will do."
            )
        arguments = {"tensorboard": tensorboard, "mlflow": mlflow, "wandb": wandb}
        self._record = Record()
        runtime = plain.runtime_of(model, self._record)
        if why := why_unserved(*model.modules()):
            raise SetupError(
                f"The monitor does not serve {why}. Save embeddings and use `analyze`."
            )
        if keep_healthy_checkpoint and runtime.sharded_root is not None:
            raise SetupError("keep_healthy_checkpoint= cannot save a sharded model. Remove it.")
        given = None if isinstance(keep_healthy_checkpoint, bool) else keep_healthy_checkpoint
        path = os.path.expanduser(given or "healthy.pt")
        store = plain.HealthyWeights(
            unwrapped(model), self._record, runtime.peers, os.path.abspath(path)
        )
        settings = for_a_sentence_model(settings, unwrapped(model))
        collector = Collector(unwrapped(model), settings, runtime)
        with ExitStack() as resources:
            dashboards = from_arguments(arguments, resources) if runtime.peers.rank == 0 else {}
            sinks = Sinks(dashboards, None if jsonl is None else os.fspath(jsonl))
            self._lifecycle = lifecycle = Lifecycle(
                collector,
                sinks,
                self._record,
                store=store,
                keeps_healthy=bool(keep_healthy_checkpoint),
                way_back=plain.line_to_go_on,
            )
            with lifecycle.containment.setting_up():
                lifecycle.use(held_out_sets(collector.embedder, settings))
            with lifecycle.containment.hook():
                lifecycle.begin(0, 0)
                lifecycle.guess()
            self._resources = resources.pop_all()
        self._default_path = store.default_path
        self._first_weights = plain.some_weight(model)
        lifecycle.engine.has_stalled = plain.Stall(collector, self._record)
        self._begin_step()
        weakref.finalize(self, lifecycle.release)

    def check(
        self,
        epoch: int | None = None,
        step: int | None = None,
        *,
        loss: Any = None,
        optimizer: Any = None,
    ) -> dict[str, Report]:
        """Measure, judge and log. Returns each layer's report, or nothing after a fault.

        Dashboards use `step`, or else `epoch`. Without either, checks are counted as epochs.
        The latest training `loss` and the `optimizer`, or a list of them, let a diagnosis name
        more causes.
        """
        if epoch is None and step is None:
            epoch = max(map(len, self.history.values()), default=0)
        # A NumPy integer would make the checkpoint unloadable.
        epoch, step = (None if count is None else int(count) for count in (epoch, step))
        with self._lifecycle.engine.faults.contained("Monitoring"):
            return self._check(epoch, step, loss, optimizer)
        return {}

    def restore(self, model: nn.Module) -> None:
        """Load the weights that the healthy checkpoint's check measured into the model.

        In a script that has been started again, call `load_state_dict` first.

        Raises:
            ValueError: This run has no healthy checkpoint, or the model is sharded.
        """
        kept, own = self._record.kept, self._lifecycle.collector.embedder.model
        is_fresh = not (self._record.resumes or self._lifecycle.last_check)
        is_untrained = unwrapped(model) is own and plain.some_weight(own) == self._first_weights
        if is_fresh and is_untrained and kept and kept.path != self._default_path:
            raise ValueError(
                f"{self._default_path} is of an earlier run. To go on from it, first call "
                f"monitor.load_state_dict(torch.load({self._default_path!r})['monitor'])."
            )
        super().restore(model)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a checkpoint. A stopped run is judged afresh at its next check."""
        lifecycle, record = self._lifecycle, self._record
        first = None if lifecycle.last_check else record.kept
        super().load_state_dict(state_dict)
        lifecycle.resume()
        last = lifecycle.last_report()
        lifecycle.take_up(0, 0, (last and (last.step or last.epoch)) or 0)
        if first and (record.kept is None or record.kept.path != first.path):
            # It holds the weights that the monitor was built with, which are not this run's.
            lifecycle.healthy.discard(first)
        self._first_weights = plain.some_weight(lifecycle.collector.embedder.model)

    def close(self) -> None:
        """Draw the final pictures and wait for pending uploads."""
        lifecycle = self._lifecycle
        with self._resources, lifecycle.engine.faults.contained("Closing the monitor"):
            lifecycle.release()
            # Sharded weights would need an exchange, and some ranks may never get here.
            if lifecycle.collector.runtime.sharded_root is None:
                epoch, step = lifecycle.last_check or (None, None)
                with lifecycle.containment.hook():
                    lifecycle.end_fit(epoch, step, (epoch if step is None else step) or 0)
            lifecycle.close()

    def _check(
        self, epoch: int | None, step: int | None, loss: Any, optimizer: Any
    ) -> dict[str, Report]:
        log_step = (epoch if step is None else step) or 0
        lifecycle = self._lifecycle
        if lifecycle.phase is Phase.RECORDING:
            moved = plain.some_weight(lifecycle.collector.embedder.model) != self._first_weights
            # If the weights have moved unseen, the step is compiled, and waiting is of no use.
            moved = lifecycle.collector.runtime.peers.any_of(moved)
            if moved:
                lifecycle.stop_waiting()
        optimisers = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        if lifecycle.collector.failure:
            lifecycle.guess()
        lifecycle.release()
        lifecycle.begin_batch(None, optimisers, epoch, step)
        lifecycle.end_batch(
            log_step, torch.tensor(float(loss), device="cpu") if isinstance(loss, Real) else loss
        )
        reports = lifecycle.check(epoch, step, log_step)
        if reports:
            lifecycle.healthy.save(step)
            lifecycle.stop_if_collapsed(log_step)
        self._begin_step()
        return reports

    def _begin_step(self) -> None:
        """Nothing tells where a step ends, or when the next check will come."""
        self._lifecycle.begin_step(None, calls=math.inf, reports_backward=False)

    def __enter__(self) -> RepresentationMonitor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
