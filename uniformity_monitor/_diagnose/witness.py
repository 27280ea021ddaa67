"""What training gave the model just before a check. It holds references, and computes nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from uniformity_monitor._core.devices import detached
from uniformity_monitor._data.recent import RecentItems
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
        self._earlier: RecentItems[Step] = RecentItems(MOST_STEPS - 1, _MOST_BYTES)
        self._latest: Step | None = None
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
        steps, self._latest = [*self._earlier, *filter(None, [self._latest])], None
        self._earlier.clear()
        return steps

    def _begin_step(self, batch: Any) -> Step:
        if self._latest and (size := self._latest.nbytes) <= _MOST_BYTES:
            self._earlier.add(self._latest, 1, size)
        self._latest = Step(batch)
        return self._latest

    def _around(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled() and not in_backward_pass():
            step = self._latest
            if step is None or len(step.calls) == self._calls_in_a_step:
                step = self._begin_step(None)
            if len(step.calls) < _MOST_CALLS:
                step.calls.append(_with_own_containers((args, kwargs)))
        return method(*args, **kwargs)


def _with_own_containers(data: Any) -> Any:
    """A model may add its outputs to the dict that it is given. No graph is kept alive."""
    return map_tensors(detached, data)
