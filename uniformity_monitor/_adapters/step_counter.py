"""Count a plain loop's optimiser steps, since the loop tells the monitor only of its checks."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

_COUNTERS: WeakSet["StepCounter"] = WeakSet()
_HOOKS: list[RemovableHandle] = []
"""One hook serves all counters. A finaliser could not remove its own while an optimiser steps."""


class StepCounter:
    """Expects as many steps before the next check as there were before the last."""

    def __init__(self, on_step: Callable[[float], None]) -> None:
        """`on_step` is given the number of steps that are expected until the next check."""
        self._on_step, self._thread = on_step, threading.get_ident()
        self._steps: Counter[int] = Counter()
        self._expected = self._latest = self._leader = 0
        """The leader is the `id` of the last of the optimisers that take part in a step."""
        _COUNTERS.add(self)
        if not _HOOKS:
            _HOOKS.append(register_optimizer_step_post_hook(_after_step))

    def count(self, optimiser: object) -> None:
        if threading.get_ident() != self._thread:
            return
        self._latest = id(optimiser)
        self._steps[self._latest] += 1
        left = self._expected - self._steps[self._latest]
        # After the last expected step comes a check, and perhaps no more training.
        if left and self._leader in (0, self._latest):
            self._on_step(left)

    def on_check(self) -> int:
        """Start counting afresh, and return the number of steps since the last check."""
        self._expected, self._leader = self._steps[self._latest], self._latest
        self._steps.clear()
        return self._expected

    def stop(self) -> None:
        _COUNTERS.discard(self)

    def close(self) -> None:
        self.stop()
        if _HOOKS and not _COUNTERS:
            _HOOKS.pop().remove()


def _after_step(optimiser: object, *_: Any) -> None:
    # A count inside a compiled step would make it compile again at every step.
    if not torch.compiler.is_compiling():
        for counter in list(_COUNTERS):
            counter.count(optimiser)
