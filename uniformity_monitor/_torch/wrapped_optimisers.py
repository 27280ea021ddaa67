"""Look inside the wrappers that frameworks put around an optimiser."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from uniformity_monitor._core.param_groups import groups_of
from uniformity_monitor._torch._compat import takes_step_hooks


def wrapped_by(outermost: Any) -> list[Any]:
    """Return the optimiser and everything inside it that steps."""
    found, seen = [outermost], {id(outermost)}
    for each in found:
        for value in getattr(each, "__dict__", {}).values():
            for part in value.values() if isinstance(value, Mapping) else [value]:
                if id(part) not in seen and hasattr(type(part), "step") and groups_of([part]):
                    seen.add(id(part))
                    found.append(part)
    return found


def optimisers_in(outermost: Any) -> list[Optimizer]:
    """Return those that are whole optimisers of torch. A framework may step any of them."""
    parts = wrapped_by(outermost)
    return [each for each in parts if isinstance(each, Optimizer) and takes_step_hooks(each)]
