"""What training gave the model just before a check. It holds references, and computes nothing."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from uniformity_monitor._core.devices import detached
from uniformity_monitor._torch._compat import in_backward_pass
from uniformity_monitor._torch.containers import leaves, map_tensors
from uniformity_monitor._torch.taps import Hook, Taps

MOST_STEPS = 8
_MOST_CALLS = 16
_MOST_BYTES = 2**25
"""Of earlier steps. The latest is kept whatever its size, since training still holds it."""

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Step:
    batch: Any = None
    """As the front end knows it."""
    calls: list[Arguments] = field(default_factory=list)
    """Of the module that the route enters first."""

    @property
    def nbytes(self) -> int:
        tensors = {id(each): each for each in leaves(self.batch) + leaves(self.calls)}
        return sum(each.numel() * each.element_size() for each in tensors.values())


class Witness:
    def __init__(self) -> None:
        self._steps: deque[Step] = deque(maxlen=MOST_STEPS)
        self._taps = Taps()
        self._is_listening = False
        self._calls_in_a_step: int | None = None

    def listen(self, module: nn.Module | None, calls_in_a_step: int | None = None) -> None:
        """Without `calls_in_a_step`, the front end tells where each batch begins."""
        self.pause()
        self._is_listening, self._calls_in_a_step = True, calls_in_a_step
        if module is not None:
            self._taps = Taps([Hook(module, "forward", self._around)])

    def begin_batch(self, batch: Any) -> None:
        if self._is_listening:
            self._begin_step(_with_own_containers(batch))

    def pause(self) -> None:
        self._is_listening = False
        self._taps.remove()

    def take(self) -> list[Step]:
        self.pause()
        steps, self._steps = list(self._steps), deque(maxlen=MOST_STEPS)
        return steps

    def _begin_step(self, batch: Any) -> None:
        while sum(step.nbytes for step in self._steps) > _MOST_BYTES:
            self._steps.popleft()
        self._steps.append(Step(batch))

    def _around(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled() and not in_backward_pass():
            is_full = not self._steps or len(self._steps[-1].calls) == self._calls_in_a_step
            if is_full:
                self._begin_step(None)
            if len(self._steps[-1].calls) < _MOST_CALLS:
                self._steps[-1].calls.append(_with_own_containers((args, kwargs)))
        return method(*args, **kwargs)


def _with_own_containers(data: Any) -> Any:
    """A model may add its outputs to the dict that it is given. No graph is kept alive."""
    return map_tensors(detached, data)
