"""The dashboards by name. A new one is a module with three functions, and a line here."""

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from uniformity_monitor._sinks import mlflow, tensorboard, wandb
from uniformity_monitor._sinks.base import DashboardSink
from uniformity_monitor._sinks.tensorboard import TensorBoardSink


class Integration(Protocol):
    """A dashboard's module. `resources` takes whatever must be closed at the end."""

    def from_argument(self, argument: Any, resources: ExitStack, /) -> DashboardSink: ...

    def from_logger(self, logger: Any, prefix: str, /) -> DashboardSink: ...

    def from_trainer_callback(
        self, callback: Any, resources: ExitStack, /
    ) -> DashboardSink | None: ...


@dataclass(frozen=True)
class Dashboard:
    title: str
    logger_class: str
    """The name of Lightning's logger for it."""
    callback_class: str
    """The name of the Hugging Face Trainer's callback for it."""
    module: Integration


DASHBOARDS = {
    "tensorboard": Dashboard(
        "TensorBoard", "TensorBoardLogger", "TensorBoardCallback", tensorboard
    ),
    "mlflow": Dashboard("MLflow", "MLFlowLogger", "MLflowCallback", mlflow),
    "wandb": Dashboard("Weights & Biases", "WandbLogger", "WandbCallback", wandb),
}


@dataclass(frozen=True)
class Sinks:
    """Where one run writes."""

    dashboards: Mapping[str, DashboardSink] = field(default_factory=dict)
    """The sinks, by the name that a warning gives them."""
    log: str | None = None
    take_scalars: bool = True
    """False where the framework's own loggers write the scalars."""
    hyperparameters: Mapping[str, object] = field(default_factory=dict)
    """The run's hyperparameters, which tell it from the other runs of a sweep."""
    name: str = ""
    """The run's name, if the user has given the framework one."""
    default_name: str = ""

    def run_name(self) -> str:
        """Return the name by which the owner knows the run. This may ask a dashboard's server."""
        if self.name:
            return self.name
        # A tracker's run has a name of its own, and TensorBoard's only a folder.
        for sink in sorted(self.dashboards.values(), key=lambda s: isinstance(s, TensorBoardSink)):
            with suppress(Exception):
                return str(sink.run_name())
        return self.default_name or os.path.basename(sys.argv[0])


def from_arguments(arguments: Mapping[str, Any], resources: ExitStack) -> dict[str, DashboardSink]:
    """Return a sink for each of a monitor's arguments that names a dashboard."""
    return {
        dashboard.title: dashboard.module.from_argument(arguments[name], resources)
        for name, dashboard in DASHBOARDS.items()
        if arguments.get(name) is not None
    }
