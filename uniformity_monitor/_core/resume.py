"""A point that a run went back to, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass

from uniformity_monitor._core.moments import moment


@dataclass(frozen=True)
class Resume:
    epoch: int | None
    step: int | None
    """Those of the checkpoint's last check. What an earlier attempt logged after it is void."""
    after: str | None = None
    """The reason of the stop that it follows, if there was one."""
    rate: float | None = None
    """The peak that `resume_lr=` gave it."""

    def __str__(self) -> str:
        point = "the start" if self.step == 0 else moment(self.epoch, self.step)
        rate = f" at a peak rate of {self.rate:.3g}" if self.rate else ""
        if self.after is None:
            return f"Resumed from {point}{rate}."
        stop = self.after.partition(". ")[0]
        return f"{stop}, and resumed from {point}{rate}. What lay between is set aside."


def story_of(resumes: Sequence[Resume]) -> str:
    """Those that changed the run's course. One that only went on is no news."""
    return " ".join(str(each) for each in resumes if each.after or each.rate)
