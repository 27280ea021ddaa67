"""Find the learning rate at which a plain loop's warm-up broke it, between two checks."""

import math
from typing import Any

from torch import Tensor, nn

from uniformity_monitor._core.console import Console
from uniformity_monitor._core.param_groups import groups_with_float_lr
from uniformity_monitor._diagnose.diagnoser import RECORDING_TRAINING
from uniformity_monitor._torch._compat import max_abs_of_each
from uniformity_monitor._torch.optimiser_steps import StepListener
from uniformity_monitor._torch.sharding import local_shard
from uniformity_monitor._wiring.weights import is_readable

_RISE, _BLOWN_UP = 1.1, 10


class WarmUpLog(StepListener):
    """Notes the size of one weight whenever the learning rate has risen by a tenth."""

    def __init__(self, model: nn.Module, console: Console) -> None:
        super().__init__(console.contained(RECORDING_TRAINING)(self._note))
        self._model = model
        self._peaks: dict[int, float] = {}
        self._sizes: list[tuple[float, Tensor | float]] = []

    def failed_rate(self) -> float | None:
        """Return the noted learning rate since which the weight has been blown up, if any."""
        self._sizes = [(rate, float(size)) for rate, size in self._sizes]
        limit = _BLOWN_UP * float(self._sizes[0][1]) if self._sizes else 0
        failed = None
        for rate, size in self._sizes:
            failed = None if size <= (limit or math.inf) else failed or rate
        return failed

    def forget(self) -> None:
        self._peaks, self._sizes = {}, []

    def _note(self, optimiser: Any) -> None:
        groups = groups_with_float_lr([optimiser])
        rate = max((group["lr"] for group in groups), default=0)
        if rate <= _RISE * self._peaks.get(id(optimiser), 0):
            return
        self._peaks[id(optimiser)] = rate
        held = {id(each) for group in groups for each in group["params"]}
        matrices = [w for w in self._model.parameters() if w.ndim > 1 and w.requires_grad]
        for last in (each for each in matrices[-1:] if id(each) in held and is_readable(each)):
            self._sizes.append((rate, max_abs_of_each([local_shard(last)])[0]))
