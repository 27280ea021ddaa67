"""The learning rates that a checkpoint restores, and `resume_lr=`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from uniformity_monitor._capture._compat import rate_at
from uniformity_monitor._diagnose.training import Setting

_OF_A_GROUP = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_OF_A_SCHEDULER = ("_lr", "_lrs", "eta_min", "base_values", "lr_min", "lr_init")
"""How the names of its rates end, in torch, timm and DeepSpeed."""
_MOST_TRIED_STEPS = 10_000


@dataclass(frozen=True)
class Rates:
    optimisers: Sequence[Any]
    schedulers: Sequence[tuple[Any, float]]
    """Each with the number of times that it steps in the run, which may be infinite."""

    def bases(self) -> list[float]:
        """Each group's rate as the user set it, before any schedule."""
        return [float(g.get("max_lr", g.get("initial_lr", g["lr"]))) for g in self._groups()]

    def peak(self) -> float:
        """The highest that any group has in the whole schedule."""
        by_a_function = [
            base * _highest(function, steps)
            for scheduler, steps in self._schedulers()
            for base, function in zip(
                getattr(scheduler, "base_lrs", ()),
                getattr(scheduler, "lr_lambdas", ()),
                strict=False,
            )
        ]
        cycles = [r for each, _ in self._schedulers() for r in getattr(each, "max_lrs", ())]
        rises = [
            _highest(partial(rate_at, scheduler), steps)
            for scheduler, steps in self._schedulers()
            if getattr(scheduler, "gamma", 0) > 1
        ]
        now = [float(group["lr"]) for group in self._groups()]
        return float(max([*(by_a_function or self.bases()), *cycles, *rises, *now], default=0))

    def scale_to(self, peak: float) -> None:
        """Groups keep their ratios, and the schedule its shape."""
        now = self.peak()
        # A later resume then knows the peak, though a plateau may have lowered the rate since.
        for group in self._groups():
            group.setdefault("initial_lr", float(group["lr"]))
        if not now or math.isclose(now, peak):
            return
        for group in self._groups():
            group.update({k: _times(peak / now, group[k]) for k in _OF_A_GROUP if k in group})
        for scheduler, _ in self._schedulers():
            own = vars(scheduler)
            rates = [name for name in own if name.endswith(_OF_A_SCHEDULER)]
            own.update({name: _times(peak / now, own[name]) for name in rates})

    def _groups(self) -> list[dict[str, Any]]:
        groups = (group for each in self.optimisers for group in each.param_groups)
        return [group for group in groups if group.get("lr") is not None]

    def _schedulers(self) -> list[tuple[Any, float]]:
        return [(part, steps) for each, steps in self.schedulers for part in _parts(each)]


def overridden(given: Iterable[float], restored: Sequence[float], seen: Setting | None) -> str:
    """What to tell a user whose rates the checkpoint does not have, or nothing.

    Some schedules keep no first rates, so the peak that was `seen` stands for them.
    """
    if not any(restored):
        return ""
    known = [*restored, *(r * seen.peak / max(restored) for r in restored if seen)]
    lost = [rate for rate in given if not any(math.isclose(rate, r, rel_tol=1e-6) for r in known)]
    if not lost:
        return ""
    return (
        f"The checkpoint has restored its own learning rate of {max(restored):.3g}, so your "
        f"{max(lost):.3g} is ignored. To use it, give the monitor resume_lr={max(lost):.3g}."
    )


def _parts(scheduler: Any) -> Iterator[Any]:
    """Itself, and those that it chains or wraps."""
    yield scheduler
    own = vars(scheduler)
    for inner in filter(None, [*own.get("_schedulers", ()), own.get("scheduler")]):
        yield from _parts(inner)


def _highest(function: Any, steps: float) -> float:
    last = int(steps) if steps < math.inf else _MOST_TRIED_STEPS
    stride, values = math.ceil(max(last, 1) / _MOST_TRIED_STEPS), []
    # A table of rates may end before the run does.
    with suppress(LookupError, ArithmeticError, ValueError):
        for step in range(0, max(last, 1), stride):
            values.append(float(function(step)))
    return max(values, default=1)


def _times(factor: float, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_times(factor, each) for each in value)
    is_a_rate = hasattr(value, "dtype") or type(value) in (int, float)
    return value * factor if is_a_rate else value
