"""`resume_lr=`: a factor and a cap on the learning rates, applied only while an optimiser steps.

Between steps the parameter groups hold the schedule's own values, so that any schedule, even one
that is written by hand, goes on as it would have.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from uniformity_monitor._capture._compat import takes_step_hooks
from uniformity_monitor._diagnose.training import JUMP
from uniformity_monitor._engine.rates import groups_of

_LIMITS: WeakKeyDictionary[Optimizer, "RateLimit"] = WeakKeyDictionary()
"""Two monitors of one run must not both scale its learning rate."""


class RateLimit:
    """Scales the learning rates so that the schedule's `peak` becomes `rate`, and none is above."""

    def __init__(self, optimisers: Sequence[Any], rate: float, peak: float) -> None:
        self.rate, self.peak = rate, peak
        self.latest: float | None = None
        """The highest learning rate of the latest step."""
        self._optimisers = optimisers
        self._hooks = ExitStack()
        self._scaled: list[tuple[dict[str, Any], Any, Any]] = []
        self._stepping: Optimizer | None = None

    def attach(self) -> None:
        families = [_optimisers_in(each) for each in self._optimisers]
        if not all(families):
            raise TypeError("The optimiser is no torch.optim.Optimizer, and does not wrap one.")
        for family in families:
            for optimiser in family:
                if _LIMITS.get(optimiser, self) is not self:
                    _LIMITS[optimiser].detach()
                _LIMITS[optimiser] = self
                before = partial(self._before_step, set(map(id, family)))
                self._hooks.enter_context(optimiser.register_step_pre_hook(before))
                self._hooks.enter_context(optimiser.register_step_post_hook(self._after_step))

    def detach(self) -> None:
        self._hooks.close()
        self._unscale()
        self._optimisers = ()
        for optimiser in [each for each, limit in _LIMITS.items() if limit is self]:
            del _LIMITS[optimiser]

    def factor(self) -> float:
        """What the learning rates that the groups hold now are multiplied by."""
        return self.rate / (max(self.peak, self._highest()) or self.rate) if self._optimisers else 1

    def in_force(self) -> float:
        """The highest learning rate that a step would use now."""
        return self._highest() * self.factor()

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Let code that only reads the groups see the learning rates that are in force."""
        self._scale(self._optimisers)
        try:
            yield
        finally:
            self._unscale()

    def _before_step(
        self, family: set[int], optimiser: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self._stepping is not optimiser and id(self._stepping) in family:
            # A wrapper has scaled them, and now steps the optimiser inside it.
            return None
        by_name, by_place = callable(kwargs.get("closure")), len(args) > 1 and callable(args[1])
        self._begin_step(optimiser, is_final=not (by_name or by_place))
        if by_name:
            closure = partial(self._run_closure, optimiser, kwargs["closure"])
            return args, {**kwargs, "closure": closure}
        if by_place:
            return (args[0], partial(self._run_closure, optimiser, args[1]), *args[2:]), kwargs
        return None

    def _after_step(self, optimiser: Any, *_: Any) -> None:
        if optimiser is self._stepping:
            self._unscale()

    def _run_closure(self, optimiser: Any, closure: Callable[[], Any]) -> Any:
        """Lightning's closure is `training_step`, which may set the learning rate itself."""
        self._unscale()
        loss = closure()
        self._begin_step(optimiser, is_final=True)
        return loss

    def _begin_step(self, optimiser: Any, *, is_final: bool) -> None:
        """The learning rates are not final while a closure is still to run."""
        self._unscale()
        # A warm-up by hand shows its peak only as it gets there. A sudden jump is just capped.
        highest = self._highest()
        if is_final and (not self.peak or self.peak < highest <= JUMP * self.peak):
            self.peak = highest
        self.latest = self.in_force()
        self._scale([optimiser])
        self._stepping = optimiser

    def _highest(self) -> float:
        return max((float(group["lr"]) for group in groups_of(self._optimisers)), default=0)

    def _scale(self, optimisers: Sequence[Any]) -> None:
        self._unscale()
        factor = self.factor()
        self._scaled = [(g, g["lr"], g["lr"] * factor) for g in groups_of(optimisers)]
        for group, _, scaled in self._scaled:
            group["lr"] = scaled

    def _unscale(self) -> None:
        for group, own, scaled in self._scaled:
            # An optimiser that has set a learning rate of its own keeps it.
            if group["lr"] is scaled:
                group["lr"] = own
        self._scaled, self._stepping = [], None


def _optimisers_in(outermost: Any) -> list[Optimizer]:
    """The optimiser and those that it wraps, since a framework may step any of them."""
    found, seen = [outermost], {id(outermost)}
    for each in found:
        for value in getattr(each, "__dict__", {}).values():
            for part in value.values() if isinstance(value, Mapping) else [value]:
                if id(part) not in seen and hasattr(type(part), "step") and groups_of([part]):
                    seen.add(id(part))
                    found.append(part)
    return [each for each in found if isinstance(each, Optimizer) and takes_step_hooks(each)]
