"""A layer's outputs in training's own forward passes, where the monitor cannot repeat them."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._capture._compat import in_backward_pass
from uniformity_monitor._capture.layers import Layer
from uniformity_monitor._capture.outputs import Pool, to_rows
from uniformity_monitor._capture.taps import LastingTaps
from uniformity_monitor._capture.views import mask_of


class TrainingBuffer:
    """The latest rows, on their device. A fault waits for the check."""

    def __init__(self, layer: Layer, pool: Pool | None, rows: range, *, trains: bool) -> None:
        """`rows` are the fewest and the most for a check, which may reuse some of the last one's.

        With `trains`, passes without gradients are left out.
        """
        self._layer, self._pool, self._trains = layer, pool, trains
        self._fewest, self._budget = max(rows.start, 1), rows.stop
        self._kept: deque[Tensor] = deque()
        self._new_rows = 0
        self._calls_left = 0.0
        self._fault: Exception | None = None
        self._taps = LastingTaps()

    def listen(self, module: nn.Module, calls: float) -> None:
        """Keep the rows of the next `calls` calls."""
        self._calls_left = calls
        if not self._taps:
            self._taps.add(module, self._layer.method, lambda *call: self._around(module, *call))

    def pause(self) -> None:
        self._taps.remove()

    def take(self) -> Tensor | None:
        new, fault, self._new_rows, self._fault = self._new_rows, self._fault, 0, None
        if fault:
            raise fault
        if not new:
            return None
        rows = torch.cat(list(self._kept))[-min(max(new, self._fewest), self._budget) :]
        self._kept = deque([rows[-self._fewest :].clone()])
        return rows

    def _around(self, module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        training = torch.is_grad_enabled() if self._trains else module.training
        if not training or self._calls_left < 1 or in_backward_pass():
            return method(*args, **kwargs)
        self._calls_left -= 1
        given = next(iter((*args, *kwargs.values())), None)
        view = next((v for v in (kwargs, given) if mask_of(v) is not None), None)
        if self._layer.read_input:
            self._keep(given, view)
        output = method(*args, **kwargs)
        if not self._layer.read_input:
            self._keep(output, view)
        return output

    def _keep(self, value: Any, view: Any) -> None:
        try:
            with torch.no_grad():
                rows = to_rows(value, self._layer, self._pool, view)[0].detach()
                self._kept.append(rows[: self._budget].clone())
        except Exception as error:
            self._fault = error.with_traceback(None)
            return
        self._new_rows += len(self._kept[-1])
        while sum(map(len, self._kept)) - len(self._kept[0]) >= self._budget:
            self._kept.popleft()
