"""The monitor for a plain PyTorch loop."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from uniformity_monitor.capture.outputs import Pool
from uniformity_monitor.capture.runtime import Runtime, root_if_sharded
from uniformity_monitor.capture.views import map_tensors
from uniformity_monitor.console import Faults
from uniformity_monitor.errors import SetupError
from uniformity_monitor.peers import Peers
from uniformity_monitor.probe import Probe
from uniformity_monitor.record import Record
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules import Rule
from uniformity_monitor.run import Run
from uniformity_monitor.settings import Layers, Settings
from uniformity_monitor.sinks.base import Sink
from uniformity_monitor.sinks.tensorboard import TensorBoardSink

_WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "module",
}


class RepresentationMonitor:
    """Measures a model's embeddings on held-out batches whenever `check` is called.

    Build it once the model is on its device: it tries one batch at once, so that a mistake in
    the set-up shows here. With several processes, every rank builds it and calls `check`.

    Args:
        model: The model, which may be wrapped in DDP or FSDP, or compiled.
        tensorboard: A log folder, or a SummaryWriter.
        mlflow: The id of a run on the current tracking server, or the run itself.
        jsonl: A file to append the reports and alerts to.

    The other arguments are those of `UniformityMonitor`.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Layers = None,
        *,
        held_out: Any,
        views: Callable[[Any], Any] | None = None,
        augment: Callable[[Any], Any] | None = None,
        forward: Callable[[Any, Any], Any] | None = None,
        pool: Pool | Mapping[str, Pool] = "mean",
        max_samples: int = 2048,
        stop_on_collapse: bool | Sequence[str] = False,
        rules: Sequence[Rule] | None = None,
        on_alert: Callable[[Alert], object] | None = None,
        extra_metrics: Sequence[str] = (),
        embedding_projector: bool = False,
        strict: bool = False,
        tensorboard: Any = None,
        mlflow: Any = None,
        jsonl: str | os.PathLike[str] | None = None,
    ) -> None:
        settings = Settings.of(locals())
        if not isinstance(model, nn.Module):
            raise SetupError(f"The first argument must be the model, got {type(model).__name__}.")
        if settings.held_out is None:
            raise SetupError("Set held_out= to a DataLoader, a Dataset or a list of batches.")
        device = next((p.device for p in model.parameters()), torch.device("cpu"))
        runtime = Runtime(
            device=device,
            peers=Peers.of_this_process(),
            transfer=lambda batch: map_tensors(lambda tensor: tensor.to(device), batch),
            sharded_root=root_if_sharded(model),
            progress_bar=Peers.of_this_process().rank == 0,
        )
        self._faults = Faults(strict=strict)
        self._probe = Probe(_unwrapped(model), settings, runtime, self._faults)
        self._source, first_views = self._probe.open(settings.held_out, "held_out=")
        chosen = self._probe.plan(first_views)
        self._resources = ExitStack()
        self._run = Run(
            settings,
            Record(),
            runtime,
            self._faults,
            sinks=self._sinks(tensorboard, mlflow) if runtime.peers.rank == 0 else {},
            log=None if jsonl is None else Path(jsonl),
            sinks_write_scalars=True,
        )
        self._run.say(f"{chosen}; {self._source} of held_out")

    @property
    def history(self) -> dict[str, list[Report]]:
        """Each layer's reports, oldest first."""
        return self._run.record.history

    @property
    def alerts(self) -> list[Alert]:
        """Every alert so far."""
        return self._run.record.alerts

    @property
    def stop_reason(self) -> str | None:
        """Why the loop should stop, as of the last check, or None."""
        return self._run.record.stop_reason

    def check(self, epoch: int | None = None, step: int | None = None) -> dict[str, Report]:
        """Measure, judge and log. Returns each layer's report, or nothing after a fault.

        Dashboards use `step`, or else `epoch`. Without either, checks are counted as epochs.
        """
        if epoch is None and step is None:
            epoch = max(map(len, self.history.values()), default=0)
        # A NumPy integer would make the checkpoint unloadable.
        epoch, step = (None if count is None else int(count) for count in (epoch, step))
        log_step = (epoch if step is None else step) or 0
        with self._faults.contained("A check"):
            measurement = self._probe.measure(lambda: self._probe.run(self._source), epoch, step)
            self._run.record.restart()
            self._run.add(measurement, log_step)
            if causes := self._run.causes_to_stop():
                self._run.stop(causes, log_step)
            return measurement.reports
        return {}

    def close(self) -> None:
        """Draw the final pictures and wait for pending uploads."""
        with self._resources:
            self._run.close()

    def state_dict(self) -> dict[str, Any]:
        """The history and alerts, for a checkpoint."""
        return self._run.record.state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a checkpoint."""
        self._run.record.load(state_dict)

    def __enter__(self) -> RepresentationMonitor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sinks(self, tensorboard: Any, mlflow: Any) -> dict[str, Sink]:
        sinks: dict[str, Sink] = {}
        if isinstance(tensorboard, str | os.PathLike):
            from torch.utils.tensorboard import SummaryWriter

            tensorboard = self._resources.enter_context(SummaryWriter(os.fspath(tensorboard)))
        if tensorboard is not None:
            if not hasattr(tensorboard, "add_scalar"):
                raise SetupError(
                    f"tensorboard= must be a folder or a SummaryWriter, got {tensorboard!r}."
                )
            sinks["TensorBoard"] = TensorBoardSink(tensorboard)
        if mlflow is not None:
            from uniformity_monitor.sinks.mlflow import sink_for_run

            sinks["MLflow"] = sink_for_run(mlflow)
        return sinks


def _unwrapped(model: nn.Module) -> nn.Module:
    while type(model).__name__ in _WRAPPERS:
        model = getattr(model, _WRAPPERS[type(model).__name__])
    return model
