"""Note the size of a few weights and the learning rate before each step."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._core.param_groups import groups_with_float_lr, planned_lr
from uniformity_monitor._record.training import JUMP
from uniformity_monitor._torch._compat import max_abs_of_each
from uniformity_monitor._torch.sharding import local_shard
from uniformity_monitor._wiring.weights import is_readable

STEPS_BETWEEN_READS = 8
"""Reading the sizes waits for the device, so it is not done at each step."""
_TENSORS, _ROWS = 8, 8
_GROWN = 3


@dataclass(frozen=True)
class Steps:
    """What the steps since the latest healthy check or rollback have shown."""

    first_size: float | None = None
    size: float = 0.0
    """The largest of the sampled weights, when they were last all finite."""
    checked_size: float | None = None
    """The size at the latest check, if that was not healthy."""
    last_finite_step: int = -1
    is_broken: bool = False
    scheduled_rate: float = 0.0
    """The highest learning rate that the user's schedule has asked for."""
    first_rates: tuple[float, ...] = ()
    """The learning rate in force in each parameter group, at the step before these."""
    rates: tuple[float, ...] = ()
    """The highest that has been in force in each group since."""
    has_left_its_plan: bool = False
    """Whether the learning rate has been above its scheduler's base value, or has none."""

    @property
    def rate(self) -> float:
        return max(self.rates, default=0)

    @property
    def jumped_groups(self) -> tuple[int, ...]:
        """The groups whose learning rate has jumped, if that of others has not."""
        pairs = list(zip(self.first_rates, self.rates, strict=False))
        jumped = tuple(index for index, (first, top) in enumerate(pairs) if top > JUMP * first > 0)
        return jumped if len(jumped) < sum(first > 0 for first, _ in pairs) else ()

    @property
    def has_grown(self) -> bool:
        return self.size > _GROWN * (self.first_size or math.inf)

    @property
    def has_just_grown(self) -> bool:
        return self.size > _GROWN * (self.checked_size or self.first_size or math.inf)


class StepLog:
    """A NaN in any weight reaches all the others in the next step, so a few show it as well."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._steps = model, Steps()
        self._latest_rates: tuple[float, ...] = ()
        self._sampled: Sequence[Tensor] = []
        self._unread: list[tuple[int, Tensor]] = []

    @property
    def is_due(self) -> bool:
        return len(self._unread) >= STEPS_BETWEEN_READS

    def restart(self) -> None:
        self._steps, self._sampled, self._unread = Steps(first_rates=self._latest_rates), [], []

    def on_rollback(self) -> None:
        self._latest_rates = ()
        self.restart()

    def mark(self) -> None:
        steps = self.read()
        self._steps = replace(steps, checked_size=steps.size)

    def note(
        self,
        step: int,
        optimisers: Sequence[Any],
        limited: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Inside `limited`, the groups hold the learning rates that are in force."""
        if groups := groups_with_float_lr(optimisers):
            fastest, steps = max(groups, key=lambda group: group["lr"]), self._steps
            with limited():
                self._latest_rates = now = tuple(group["lr"] for group in groups)
            self._steps = replace(
                steps,
                first_rates=steps.first_rates or now,
                scheduled_rate=max(steps.scheduled_rate, fastest["lr"]),
                rates=tuple(map(max, zip_longest(steps.rates, now, fillvalue=0.0))),
                has_left_its_plan=steps.has_left_its_plan
                or fastest["lr"] > 1.001 * planned_lr(fastest),
            )
        if not self._unread or self._unread[-1][0] != step:
            self._unread.append((step, self._largest()))

    def read(self) -> Steps:
        unread, self._unread = self._unread, []
        sizes = torch.stack([size for _, size in unread]).tolist() if unread else []
        for (step, _), size in zip(unread, sizes, strict=True):
            steps = self._steps
            if steps.is_broken or not math.isfinite(size):
                self._steps = replace(steps, is_broken=True)
            else:
                first = size if steps.first_size is None else steps.first_size
                self._steps = replace(steps, first_size=first, size=size, last_finite_step=step)
        return self._steps

    def _largest(self) -> Tensor:
        self._sampled = self._sampled or self._sample()
        parts = [local_shard(each)[:_ROWS] for each in self._sampled]
        if not (sizes := max_abs_of_each([each for each in parts if each.numel()])):
            return torch.zeros(())
        return torch.stack([each.to(sizes[0].device, torch.float32) for each in sizes]).max()

    def _sample(self) -> Sequence[Tensor]:
        trained = [w for w in self._model.parameters() if w.requires_grad and is_readable(w)]
        usable = [w for w in trained if local_shard(w).ndim and local_shard(w).numel()]
        chosen = usable[:: -max(math.ceil(len(usable) / _TENSORS), 1)]
        # A mask that is a weight may hold infinities from the start.
        finite = [w for w in chosen if bool(local_shard(w)[:_ROWS].isfinite().all())]
        return finite if 2 * len(finite) > len(chosen) else chosen
