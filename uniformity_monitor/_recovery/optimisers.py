"""A copy of an optimiser's state, or of a gradient scaler's."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from uniformity_monitor._core.param_groups import groups_of
from uniformity_monitor._recovery.copies import Copy
from uniformity_monitor._torch.wrapped_optimisers import optimisers_in, wrapped_by

_SCHEDULED = ("params", "lr", "weight_decay", "momentum", "betas")
"""These follow the run's schedule, which goes on. Some optimisers keep state in the other keys."""
_MASTER_WEIGHTS = (
    "fp32_partitioned_groups_flat",
    "single_partition_of_fp32_groups",
    "fp32_groups_flat",
    "fp32_groups_flat_partition",
    "fp32_groups",
)
"""DeepSpeed's optimisers step these, and then write them over the model's weights."""


def master_weights(optimiser: Any) -> list[Any]:
    owners = map(vars, wrapped_by(optimiser))
    return [own[name] for own in owners for name in _MASTER_WEIGHTS if name in own]


def weights_of(optimiser: Any) -> list[Any]:
    """Return what the optimiser trains, which may lie outside the model, as a loss's weights do."""
    held = [each for group in groups_of(wrapped_by(optimiser)) for each in group["params"]]
    return master_weights(optimiser) or held


class OptimiserCopy:
    def __init__(self, optimiser: Any) -> None:
        self._parts = [
            (each, _copied(dict(each.state)), _copied(list(_group_states(each))))
            for each in optimisers_in(optimiser)
        ]
        scalers = (vars(each).get("loss_scaler") for each in wrapped_by(optimiser))
        self._scalers = [(each, dict(vars(each))) for each in scalers if each is not None]

    def put_back(self) -> None:
        for optimiser, state, groups in self._parts:
            optimiser.state.clear()
            optimiser.state.update(_restored(state))
            # A group that has been added since keeps its own.
            for group, saved in zip(optimiser.param_groups, _restored(groups), strict=False):
                group.update(saved)
        for scaler, attributes in self._scalers:
            vars(scaler).update(attributes)


def clear_state(optimiser: Any) -> None:
    for each in optimisers_in(optimiser):
        each.state.clear()


def _group_states(optimiser: Optimizer) -> Iterator[dict[str, Any]]:
    for group in optimiser.param_groups:
        yield {key: value for key, value in group.items() if key not in _SCHEDULED}


def _copied(state: Any) -> Any:
    return _mapped(state, Tensor, Copy)


def _restored(state: Any) -> Any:
    return _mapped(state, Copy, lambda copy: copy.put_back(None))


def _mapped(state: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Copy the containers and change the values. A key may be a weight, and stays as it is."""
    if isinstance(state, dict):
        return {key: _mapped(value, kind, change) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(_mapped(value, kind, change) for value in state)
    return change(state) if isinstance(state, kind) else state
