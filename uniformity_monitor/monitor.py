"""The monitor for a plain PyTorch loop."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from torch import nn

from uniformity_monitor._adapters.arguments import Layers, parse_settings
from uniformity_monitor._adapters.base import MonitorBase
from uniformity_monitor._adapters.plain import PlainAdapter, load_weights
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._core.metric_table import RESTORED
from uniformity_monitor._core.position import Position
from uniformity_monitor._record.state import to_state
from uniformity_monitor._settings import DEFAULT_SAMPLES, Pool
from uniformity_monitor._torch.sharding import why_unsupported
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules import Rule

__all__ = ["RepresentationMonitor"]


class RepresentationMonitor(MonitorBase):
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
            the online projector, or else the encoder, and also watches `backbone` and any other
            embedding that the loss compares. Those only warn, unless `stop_on_collapse` names them.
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
        recover: Roll back to the healthy weights and go on, in place of a stop: True for up to
            three times, or a number. It implies `stop_on_collapse` and `keep_healthy_checkpoint`.
        also_restore: Tensors, optimisers and other objects for a rollback to restore. It finds the
            model's optimisers, and the modules and scalers in the loop's variables, by itself.
        rules: Replaces `rules.default_rules()`.
        on_alert: Called with each new Alert, on rank 0.
        notify: Where to send a short message for the first warning, a rollback, a stop and the end
            of such a run: an Apprise URL, a list of them, or a function of one string.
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
        recoveries: Each rollback: when, to which step, why, and what was changed.
        healthy_checkpoint: The path of this run's healthy checkpoint, or None.
        verified: For each layer, whether the monitor's pass matches a real training step.

    Raises:
        ValueError: An argument is wrong, does not fit the model or the data, or asks for a check
            that is too large. Any other fault is only a warning, unless `strict` is set.
        ImportError: `mlflow=` or `wandb=` is given without its extra.
    """

    _load_weights = staticmethod(load_weights)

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
        recover: bool | int = False,
        also_restore: Sequence[Any] = (),
        rules: Sequence[Rule] | None = None,
        on_alert: Callable[[Alert], object] | None = None,
        notify: str | list[str] | Sequence[str] | Callable[[str], object] | None = None,
        keep_healthy_checkpoint: bool | str | os.PathLike[str] = False,
        extra_metrics: Sequence[str] = (),
        embedding_projector: bool = False,
        strict: bool = False,
        tensorboard: Any = None,
        mlflow: Any = None,
        wandb: Any = None,
        jsonl: str | os.PathLike[str] | None = None,
    ) -> None:
        settings = parse_settings(locals())
        super().__init__(settings)
        if not isinstance(model, nn.Module):
            raise SetupError(f"The first argument must be the model, got {type(model).__name__}.")
        if settings.held_out is None:
            raise SetupError(
                "A plain loop has no loaders that the monitor could find. Set held_out= to a "
                "DataLoader, a Dataset or a list of batches; some of training's will do."
            )
        if why := why_unsupported(*model.modules()):
            raise SetupError(
                f"The monitor does not serve {why}. Save embeddings and use `analyze`."
            )
        if not isinstance(also_restore, list | tuple):
            raise SetupError(f"also_restore= must be a list, got {type(also_restore).__name__}.")
        checkpoint = "healthy.pt" if keep_healthy_checkpoint is True else keep_healthy_checkpoint
        self._adapter = self._plain = PlainAdapter(
            model,
            settings,
            dashboards={"tensorboard": tensorboard, "mlflow": mlflow, "wandb": wandb},
            log=None if jsonl is None else os.fspath(jsonl),
            checkpoint=os.fspath(checkpoint) if checkpoint else None,
            also_restore=also_restore,
        )
        weakref.finalize(self, self._plain.remove_hooks)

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
            by_layer = self.history.values()
            epoch = max(
                (sum(RESTORED not in r.reference for r in own) for own in by_layer), default=0
            )
        # A NumPy integer would make the checkpoint unloadable.
        epoch, step = (None if count is None else int(count) for count in (epoch, step))
        at = Position(epoch, step, (epoch if step is None else step) or 0)
        optimisers = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        with self._console.contained("Monitoring"):
            return self._plain.check(at, loss, optimisers)
        return {}

    def restore(self, model: nn.Module) -> None:
        """Load the weights that the healthy checkpoint's check measured into the model.

        In a script that has been started again, call `load_state_dict` first.

        Raises:
            ValueError: This run has no healthy checkpoint, or the model is sharded.
        """
        self._plain.require_no_earlier_run(model)
        super().restore(model)
        self._plain.session.forget_saved_weights()

    def state_dict(self) -> dict[str, Any]:
        """Return the history, the alerts and fingerprints of the weights, for a checkpoint."""
        return to_state(self._plain.record_to_save())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a checkpoint. A stopped run is judged afresh at its next check."""
        super().load_state_dict(state_dict)

    def close(self) -> None:
        """Draw the final pictures and wait for pending uploads."""
        self._plain.close()

    def __enter__(self) -> RepresentationMonitor:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._plain.close(is_interrupted=kind is not None)
