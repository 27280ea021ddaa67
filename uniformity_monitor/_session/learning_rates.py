"""The learning rates that a checkpoint restores, read without changing them."""

import copy
import math
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from uniformity_monitor._core.param_groups import groups_with_lr
from uniformity_monitor._record.training import Setting
from uniformity_monitor._torch._compat import mark_initial_step

_MOST_SIMULATED_STEPS = 100_000


@dataclass(frozen=True)
class LearningRates:
    optimisers: Sequence[Any]
    schedulers: Sequence[tuple[Any, float]]
    """Each scheduler with the number of times that it steps in the run, which may be infinite."""
    given: Sequence[float] = ()
    """The learning rates that the user's code set, before the checkpoint replaced them."""

    def bases(self) -> list[float]:
        """Return each group's learning rate as the user set it, before any schedule."""
        groups = groups_with_lr(self.optimisers)
        return [float(g.get("max_lr", g.get("initial_lr", g["lr"]))) for g in groups]

    def peak(self, step: int) -> float:
        """Return the schedule's highest learning rate, or 0 if only the next step can show it.

        A schedule that is written by hand, or that follows a metric, cannot be predicted. Before
        its first step, the groups still hold the learning rate that it will warm up to.
        """
        groups = groups_with_lr(self.optimisers)
        now = max((float(group["lr"]) for group in groups), default=0)
        planned = max((_simulated_peak(*each) for each in self.schedulers), default=0)
        # A scheduler that cannot be simulated, such as timm's, may still have noted its base.
        planned = planned or max((float(group.get("initial_lr", 0)) for group in groups), default=0)
        return max(now, planned) if planned or step == 0 else 0


def ignored_lr_note(given: Iterable[float], restored: Sequence[float], seen: Setting | None) -> str:
    """Return a note if the checkpoint has replaced the user's learning rates, or else "".

    Some schedules do not store their initial learning rates, so the `seen` peak is used for them.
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


def _simulated_peak(scheduler: Any, steps: float) -> float:
    """Return the peak found by stepping a copy of the scheduler on copies of the groups."""
    peak = 0.0
    # A step may need a metric, and a schedule may end before the run does.
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        real = scheduler.optimizer
        groups = [
            {**group, "params": [], "lr": float(group.get("initial_lr", group["lr"]))}
            for group in real.param_groups
        ]
        optimiser = SimpleNamespace(param_groups=groups, defaults={**real.defaults}, step=None)
        memo = {id(real): optimiser, id(real.param_groups): groups}
        memo |= dict(zip(map(id, real.param_groups), groups, strict=True))
        rewound = _rewound_copy(scheduler, memo)
        copies = [each for each in memo.values() if hasattr(each, "last_epoch")]
        for step in range(int(min(max(steps, 1), _MOST_SIMULATED_STEPS))):
            for each in copies if step < 2 else ():
                mark_initial_step(each, is_initial=step == 0)
            rewound.step()
            peak = max(peak, *(float(group["lr"]) for group in groups))
    return peak


def _rewound_copy(value: Any, memo: dict[int, Any]) -> Any:
    """Copy a scheduler and rewind it. `deepcopy` would copy a model that holds the schedule."""
    if id(value) in memo:
        return memo[id(value)]
    if type(value) in (list, tuple):
        return type(value)(_rewound_copy(each, memo) for each in value)
    if type(value) is dict:
        return {key: _rewound_copy(each, memo) for key, each in value.items()}
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.clone()
    if not (hasattr(value, "optimizer") and hasattr(value, "step")):
        return value
    rewound = memo[id(value)] = copy.copy(value)
    if not isinstance(memo.get(id(value.optimizer)), SimpleNamespace):
        raise ValueError("The scheduler has another optimiser, which must not be touched.")
    # A method on the instance is bound to the real scheduler.
    own = {name: each for name, each in vars(value).items() if name != "step"}
    rewound.__dict__ = _rewound_copy(own, memo) | {"last_epoch": -1}
    return rewound
