"""A factor and a cap on the learning rates or weight decays, applied while an optimiser steps.

Between steps the parameter groups hold the schedule's own values, so that any schedule, even one
that is written by hand, goes on as it would have.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from uniformity_monitor._core.param_groups import groups_with, groups_with_float_lr
from uniformity_monitor._record.training import JUMP
from uniformity_monitor._torch.wrapped_optimisers import optimisers_in

_LIMITS: dict[str, WeakKeyDictionary[Optimizer, "StepLimit"]] = defaultdict(WeakKeyDictionary)
"""Each optimiser's limit, so that two monitors of one run do not both scale its learning rate."""


class StepLimit:
    """Scales the groups' `key` so that the schedule's `peak` becomes `most`, the upper limit."""

    def __init__(self, key: str, optimisers: Sequence[Any], most: float, peak: float) -> None:
        self._key, self.most, self.peak = key, most, peak
        self.latest: float | None = None
        """The highest learning rate of the latest step."""
        self._optimisers = list(optimisers)
        self._places: Container[int] = ()
        self._hooks = ExitStack()
        self._scaled: list[tuple[dict[str, Any], Any, Any]] = []
        self._stepping: Optimizer | None = None

    def attach(self) -> None:
        families, limits = [optimisers_in(each) for each in self._optimisers], _LIMITS[self._key]
        if not all(families):
            raise TypeError("The optimiser is no torch.optim.Optimizer, and does not wrap one.")
        for family in families:
            for optimiser in family:
                if limits.get(optimiser, self) is not self:
                    limits[optimiser].detach()
                limits[optimiser] = self
                before = partial(self._before_step, set(map(id, family)))
                self._hooks.enter_context(optimiser.register_step_pre_hook(before))
                self._hooks.enter_context(optimiser.register_step_post_hook(self._after_step))

    def move_to(self, most: float, peak: float) -> None:
        self.most, self.peak = most, peak

    def restrict_to(self, places: Container[int]) -> None:
        """Limit only the groups at these places, or all if there are none."""
        self._places = places

    def follow(self, optimisers: Sequence[Any]) -> None:
        """Move the hooks to these optimisers, since a model may replace its own during a fit."""
        if self._optimisers and list(map(id, optimisers)) != list(map(id, self._optimisers)):
            self.detach()
            self._optimisers = list(optimisers)
            self.attach()

    def detach(self) -> None:
        self._hooks.close()
        self._unscale()
        self._optimisers = []
        for optimiser in [each for each, limit in _LIMITS[self._key].items() if limit is self]:
            del _LIMITS[self._key][optimiser]

    def factor(self) -> float:
        """Return the factor that the groups' current learning rates are multiplied by."""
        return self._factor_at(self._highest()) if self._optimisers else 1

    def in_force(self) -> float:
        """Return the highest learning rate that a step would use now."""
        return self._highest() * self.factor()

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Let code that only reads the groups see the learning rates that are in force."""
        self._unscale()
        self._scale(self._groups_of(self._optimisers), self.factor())
        try:
            yield
        finally:
            self._unscale()

    def _before_step(
        self, family: set[int], optimiser: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        is_inner = self._stepping is not optimiser and id(self._stepping) in family
        begin = partial(self._begin_inner_step if is_inner else self._begin_step, optimiser)
        by_name, by_place = callable(kwargs.get("closure")), len(args) > 1 and callable(args[1])
        begin(is_final=not (by_name or by_place))

        def closure() -> Any:
            """Run the closure unscaled. Under Lightning it may set the learning rate itself."""
            if not is_inner:
                self._unscale()
            loss = (kwargs["closure"] if by_name else args[1])()
            begin(is_final=True)
            return loss

        if by_name:
            return args, {**kwargs, "closure": closure}
        return ((args[0], closure, *args[2:]), kwargs) if by_place else None

    def _after_step(self, optimiser: Any, *_: Any) -> None:
        if optimiser is self._stepping:
            self._unscale()

    def _begin_step(self, optimiser: Any, *, is_final: bool) -> None:
        """Scale the learning rates, which are not final while a closure is still to run."""
        self._unscale()
        self._scale_for_a_step(self._groups_of([optimiser]), self._highest(), is_final=is_final)
        self._stepping = optimiser

    def _begin_inner_step(self, optimiser: Any, *, is_final: bool) -> None:
        """Scale only the learning rates that a wrapper has set itself, as a Noam wrapper does."""
        scaled = {id(value) for *_, value in self._scaled}
        if groups := [
            group for group in self._groups_of([optimiser]) if id(group[self._key]) not in scaled
        ]:
            highest = max(float(group[self._key]) for group in groups)
            self._scale_for_a_step(groups, highest, is_final=is_final)

    def _scale_for_a_step(
        self, groups: list[dict[str, Any]], highest: float, *, is_final: bool
    ) -> None:
        # A hand-written warm-up shows its peak only on reaching it. A sudden jump is only capped.
        if is_final and (not self.peak or self.peak < highest <= JUMP * self.peak):
            self.peak = highest
        factor = self._factor_at(highest)
        self.latest = highest * factor
        self._scale(groups, factor)

    def _factor_at(self, highest: float) -> float:
        top = max(self.peak, highest)
        return self.most / top if top else 1

    def _groups_of(self, optimisers: Sequence[Any]) -> list[dict[str, Any]]:
        every = enumerate(groups_with_float_lr(self._optimisers)) if self._places else ()
        spared = {id(group) for place, group in every if place not in self._places}
        return [group for group in groups_with(self._key, optimisers) if id(group) not in spared]

    def _highest(self) -> float:
        return max(
            (float(group[self._key]) for group in self._groups_of(self._optimisers)),
            default=0,
        )

    def _scale(self, groups: list[dict[str, Any]], factor: float) -> None:
        for group in groups:
            own, group[self._key] = group[self._key], group[self._key] * factor
            self._scaled.append((group, own, group[self._key]))

    def _unscale(self) -> None:
        for group, own, scaled in reversed(self._scaled):
            # An optimiser that has set a learning rate of its own keeps it.
            if group[self._key] is scaled:
                group[self._key] = own
        self._scaled, self._stepping = [], None
