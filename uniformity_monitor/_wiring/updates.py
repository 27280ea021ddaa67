"""Follow the first optimiser steps: which weights get a gradient, and which of them move."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from uniformity_monitor._core.param_groups import groups_of, planned_lr
from uniformity_monitor._wiring.weights import checksums_of, is_readable, largest_gradients

LAST_STEP = 1024
"""Weights are read at steps 1, 2, 4 and so on up to this one, and only until they have moved."""
_NEARLY = 0.99


@dataclass(frozen=True, kw_only=True)
class Updates:
    """What has been seen so far. Weights are known by their `id`."""

    steps: int = 0
    """The steps with a learning rate above zero, by the optimiser that has taken the most."""
    idle_steps: int = 0
    """The steps at a learning rate of zero."""
    steady_steps: int = 0
    """The steps since the learning rate last rose."""
    rises: int = 0
    """How many steps had a higher learning rate than any step before them."""
    is_below_its_plan: bool = False
    """Whether a learning rate has neither reached its scheduler's base value nor begun to decay."""
    still: Mapping[int, Tensor] = field(default_factory=dict)
    """The weights that have not moved."""
    has_moved: bool = False
    optimised: frozenset[int] = frozenset()
    stepped: frozenset[int] = frozenset()
    """The weights whose optimiser has stepped with a gradient and a learning rate for them."""
    with_gradient: frozenset[int] = frozenset()
    """The weights that have had a gradient other than zero when an optimiser stepped."""
    has_overflowed: bool = False
    """Whether the latest gradients were not finite, so that a GradScaler skips the step."""


class UpdateWatch:
    def __init__(self, model: nn.Module) -> None:
        """Watch the model's trainable weights. Others can be added."""
        self._model, self._in_the_model = model, set(map(id, model.parameters()))
        self.weights = WeakValueDictionary[int, Tensor]()
        self._checksums: dict[int, int] = {}
        self.add({id(w): w for w in model.parameters() if w.requires_grad and is_readable(w)})
        self._steps, self._idle_steps = Counter[int](), Counter[int]()
        self._peaks: dict[int, tuple[float, int]] = {}
        self._rises = 0
        self._below_their_plan: dict[int, bool] = {}
        self._seen = Updates()

    @property
    def updates(self) -> Updates:
        steps = self._steps
        return replace(
            self._seen,
            steps=max(steps.values(), default=0),
            idle_steps=max(self._idle_steps.values(), default=0),
            steady_steps=min((steps[key] - at for key, (_, at) in self._peaks.items()), default=0),
            rises=self._rises,
            is_below_its_plan=any(self._below_their_plan.values()),
            still={key: own for key, own in self.weights.items() if key in self._checksums},
        )

    def add(self, weights: Mapping[int, Tensor]) -> None:
        new = {key: own for key, own in weights.items() if key not in self.weights}
        self.weights.update(new)
        self._checksums |= zip(new, checksums_of(new.values()), strict=True)

    def note_optimisers(self, optimisers: Iterable[Any]) -> None:
        held = (id(each) for group in groups_of(optimisers) for each in group["params"])
        self._seen = replace(self._seen, optimised=self._seen.optimised.union(held))

    def on_step(self, optimiser: Any, *, is_idle: bool) -> bool:
        """Count a step, and return whether the weights were read after it.

        If the first gradient `is_idle`, at zero, every step is read until one is not.
        """
        key, groups = id(optimiser), groups_of([optimiser])
        rates = [_learning_rate(group) for group in groups]
        counts = self._steps if any(rates) else self._idle_steps
        counts[key] += 1
        rate, peak = max(rates, default=0), self._peaks.get(key, (0, 0))[0]
        if rate > peak:
            self._peaks[key] = rate, counts[key]
            self._rises += key in self._below_their_plan
        planned = max(map(planned_lr, groups), default=0)
        self._below_their_plan[key] = peak <= rate < _NEARLY * planned
        is_due = counts[key].bit_count() == 1 or (is_idle and not self._seen.with_gradient)
        if counts[key] > LAST_STEP or not is_due:
            return False
        self.note_optimisers([optimiser])
        # Once a gradient has been seen, only the weights that stand still are of interest.
        keys = [k for k in self.weights if k in self._checksums or not self._seen.with_gradient]
        self.read_weights()
        sizes = dict(zip(keys, largest_gradients([self.weights[k] for k in keys]), strict=True))
        given = {k for k, size in sizes.items() if size}
        moving = (g for g, rate in zip(groups, rates, strict=True) if rate)
        self._seen = replace(
            self._seen,
            with_gradient=self._seen.with_gradient | given,
            stepped=self._seen.stepped | (given & {id(w) for g in moving for w in g["params"]}),
            has_overflowed=not all(math.isfinite(size or 0) for size in sizes.values()),
        )
        return True

    def read_weights(self) -> None:
        """Drop the weights that have moved, or that the model has replaced by others."""
        if not self._checksums:
            return
        gone = self._in_the_model - set(map(id, self._model.parameters()))
        still = {k: w for k, w in self.updates.still.items() if k not in gone and is_readable(w)}
        now = dict(zip(still, checksums_of(still.values()), strict=True))
        moved = [key for key, own in self._checksums.items() if now.get(key) != own]
        is_trained = (key not in still or still[key].requires_grad for key in moved)
        self._seen = replace(self._seen, has_moved=self._seen.has_moved or any(is_trained))
        self._checksums = {key: own for key, own in now.items() if own == self._checksums[key]}

    def keep_only(self, keys: Iterable[int]) -> None:
        """Read no other weights from now on."""
        self._checksums = {key: self._checksums[key] for key in keys if key in self._checksums}


def _learning_rate(group: Mapping[str, Any]) -> float:
    """A tensor would cost a wait for the device, and some optimisers choose their own."""
    rate = group.get("lr")
    return abs(rate) if isinstance(rate, int | float) else 1.0
