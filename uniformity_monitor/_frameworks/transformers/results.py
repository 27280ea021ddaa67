"""A check's values for a Trainer's results and integrations, without changing what those are."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from uniformity_monitor._base.console import Faults
from uniformity_monitor._capture.sharding import is_a
from uniformity_monitor._sinks.registry import DASHBOARDS

_SERVED_OTHERWISE = (
    *("TransformersMonitor", "PrinterCallback", "ProgressCallback", "NotebookProgressCallback"),
    *(dashboard.callback_class for dashboard in DASHBOARDS.values()),
)


class Results(dict[str, Any]):
    """The Trainer's own results. The monitor's values are there only when asked for by name.

    So nothing that lists them, such as a search's objective or a notebook's table, sees those.
    """

    def __init__(self, own: Mapping[str, Any], by_name: Mapping[str, float] | None = None) -> None:
        super().__init__(own)
        self.by_name = dict(by_name or {})

    def __missing__(self, key: str) -> float:
        return self.by_name[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self.by_name

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def copy(self) -> "Results":
        return Results(self, self.by_name)

    def __reduce__(self) -> Any:
        # `torch.load` allows a call of OrderedDict, and none of dict.
        return OrderedDict, (list(self.items()),)


def with_results_by_name(trainer: Any) -> None:
    """Have this one Trainer return Results, since no callback can replace what it returns."""
    _teach_yaml()
    if not isinstance(vars(trainer).get("evaluate"), _Evaluate):
        evaluate = trainer.evaluate = _Evaluate(trainer.evaluate)
        trainer.evaluation_loop = partial(evaluate.loop, trainer.evaluation_loop)


def _teach_yaml() -> None:
    """PyYAML knows a value by its exact type."""
    import yaml

    for dumper in (yaml.SafeDumper, yaml.Dumper):
        # `add_representer` would fork the table, and hide the user's later entries in its base.
        dumper.yaml_representers[Results] = yaml.SafeDumper.represent_dict


class _Evaluate:
    """A dict of datasets is evaluated one by one, and their results are copied into a new dict."""

    def __init__(self, evaluate: Callable[..., Any]) -> None:
        self.__wrapped__ = evaluate
        self._parts: list[Results] | None = None
        """Those of the call that is running."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._parts is not None:
            return self.__wrapped__(*args, **kwargs)
        parts = self._parts = []
        try:
            results = self.__wrapped__(*args, **kwargs)
        finally:
            self._parts = None
        by_name = {key: value for part in parts for key, value in part.by_name.items()}
        return Results(results, by_name) if type(results) is dict else results

    def loop(self, evaluation_loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = evaluation_loop(*args, **kwargs)
        if self._parts is None or type(getattr(output, "metrics", None)) is not dict:
            return output
        self._parts.append(Results(output.metrics))
        return output._replace(metrics=self._parts[-1])


def offer(metrics: dict[str, Any], values: Mapping[str, float]) -> None:
    """Add them by name. Where the results are a plain dict, that can only be as entries."""
    (metrics.by_name if isinstance(metrics, Results) else metrics).update(values)


def tell_integrations(trainer: Any, scalars: Mapping[str, float], faults: Faults) -> None:
    """Through `on_log`. `Trainer.log` would also print them, keep them, and skip its next log."""
    for callback in trainer.callback_handler.callbacks:
        if scalars and not is_a(callback, *_SERVED_OTHERWISE):
            handler, logs = copy.copy(trainer.callback_handler), {**scalars}
            handler.callbacks, logs["epoch"] = [callback], trainer.state.epoch or 0.0
            with faults.contained(f"Logging to {type(callback).__name__}"):
                given = trainer.args, trainer.state, copy.copy(trainer.control)
                handler.call_event("on_log", *given, logs=logs)
