"""Learn what `recover=` needs from a plain loop's optimiser steps, the only events that it has."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from uniformity_monitor._core.param_groups import groups_of
from uniformity_monitor._recovery.scope import objects_in_scope
from uniformity_monitor._torch._compat import version_of
from uniformity_monitor._torch.sharding import local_shard
from uniformity_monitor._torch.wrapped_optimisers import wrapped_by


class LoopState:
    """The optimisers and other objects that train together with the model."""

    def __init__(self, model: nn.Module, given: Sequence[Any]) -> None:
        self.optimisers: list[Any] = []
        self._model, self._given = model, list(given)
        self._found: dict[int, Any] = {}
        self._first_seen: dict[int, tuple[int, int]] = {}
        """For each found module, the step and its count of writes."""
        self._step = 0
        self._is_ours: dict[int, bool] = {}
        self._trained_elsewhere: set[int] = set()
        self.name_optimisers([each for each in given if groups_of([each])])

    def others(self) -> list[Any]:
        """Return the objects beside the model and its optimisers."""
        given = (each for each in self._given if not groups_of([each]))
        return [*given, *self._found.values()]

    def spared(self) -> list[nn.Module]:
        """Return the found modules that are written to only now and then, as a best model is."""

        def is_a_kept_copy(module: nn.Module) -> bool:
            step, writes = self._first_seen[id(module)]
            is_finite = all(bool(local_shard(w).isfinite().all()) for w in module.parameters())
            return is_finite and 0 < _writes_to(module) - writes < (self._step - step) / 2

        given = set(map(id, self._given))
        found = (each for key, each in self._found.items() if key not in given)
        return [each for each in found if isinstance(each, nn.Module) and is_a_kept_copy(each)]

    def on_step(self, step: int) -> None:
        self._step = max(step, self._step)

    def name_optimisers(self, optimisers: Sequence[Any]) -> None:
        """Take these as the model's, in place of any that they wrap."""
        for new in (each for each in optimisers if groups_of([each])):
            if not self._is_ours.get(id(new)):
                inner = set(map(id, wrapped_by(new)))
                self.optimisers = [*(o for o in self.optimisers if id(o) not in inner), new]
                self._is_ours |= dict.fromkeys(inner, True)
                self._trained_elsewhere -= _weights_of(new)

    def is_ours(self, optimiser: Any) -> bool:
        """Return whether an optimiser that is about to step trains the model."""
        if not self._is_ours.get(id(optimiser)):
            held = _weights_of(optimiser)
            if held.isdisjoint(map(id, self._model.parameters())):
                self._trained_elsewhere |= held
                return False
            self.name_optimisers([optimiser])
        return True

    def look_around(self) -> None:
        """Look for the loop's objects. Call inside a step, where its variables are in scope."""
        self._found = {id(each): each for each in objects_in_scope(self._trained_elsewhere)}
        self._first_seen = {
            key: self._first_seen.get(key) or (self._step, _writes_to(each))
            for key, each in self._found.items()
            if isinstance(each, nn.Module)
        }


def _writes_to(module: nn.Module) -> int:
    return max(map(version_of, module.parameters()), default=0)


def _weights_of(optimiser: Any) -> set[int]:
    return {id(each) for group in groups_of([optimiser]) for each in group["params"]}
