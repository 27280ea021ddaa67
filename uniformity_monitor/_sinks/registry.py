"""The dashboards by name. A new one is a module with these two functions, and a line here."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from uniformity_monitor._sinks import mlflow, tensorboard
from uniformity_monitor._sinks.base import Sink


@dataclass(frozen=True)
class Dashboard:
    title: str
    logger_class: str
    """The name of Lightning's logger for it."""
    from_argument: Callable[[Any, ExitStack], Sink]
    """Takes the user's argument, and a stack for whatever must be closed at the end."""
    from_logger: Callable[[Any, str], Sink]
    """Takes that logger, and the prefix of its keys."""


DASHBOARDS = {
    "tensorboard": Dashboard(
        "TensorBoard", "TensorBoardLogger", tensorboard.from_argument, tensorboard.from_logger
    ),
    "mlflow": Dashboard("MLflow", "MLFlowLogger", mlflow.from_argument, mlflow.from_logger),
}


@dataclass(frozen=True)
class Sinks:
    """Where one run writes."""

    dashboards: Mapping[str, Sink] = field(default_factory=dict)
    """By the name that a warning gives them."""
    log: str | None = None
    take_scalars: bool = True
    """False where the framework's own loggers write the scalars."""


def from_arguments(arguments: Mapping[str, Any], resources: ExitStack) -> dict[str, Sink]:
    """A sink for each of a monitor's arguments that names a dashboard."""
    return {
        dashboard.title: dashboard.from_argument(arguments[name], resources)
        for name, dashboard in DASHBOARDS.items()
        if arguments.get(name) is not None
    }
