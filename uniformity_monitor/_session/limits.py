"""The limits that `resume_lr=` and rollbacks have put on a run's optimisers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from uniformity_monitor._core.console import Console
from uniformity_monitor._core.recovery import Recovery
from uniformity_monitor._record.record import Record
from uniformity_monitor._session.learning_rates import LearningRates, ignored_lr_note
from uniformity_monitor._session.step_limit import StepLimit


class Limits:
    def __init__(self) -> None:
        self._by_key: dict[str, StepLimit] = {}

    @property
    def lr(self) -> StepLimit | None:
        return self._by_key.get("lr")

    def on_resume(
        self,
        rates: LearningRates,
        resume_lr: float | None,
        record: Record,
        step: int,
        console: Console,
    ) -> None:
        """Put `resume_lr` in force, or else the limits that this run had before."""
        limit = record.rate_limit
        if not resume_lr:
            console.say_now(ignored_lr_note(rates.given, rates.bases(), record.training.rate))
        elif not limit or resume_lr != limit[0]:
            limit = resume_lr, rates.peak(step)
        self.impose(rates.optimisers, limit, record)
        if self.lr:
            rate, is_ours = self.lr.most, any(each.learning_rate for each in record.recoveries)
            source = "A rollback's limit" if is_ours and not resume_lr else f"resume_lr={rate:g}"
            console.say(
                f"{source} is in force: the learning rate is {self.lr.in_force():.3g} now, and "
                f"will not exceed {rate:g}."
            )

    def impose(
        self, optimisers: Sequence[Any], rate_limit: tuple[float, float] | None, record: Record
    ) -> None:
        """Limit the learning rate, and the weight decay if one of the rollbacks has lowered it."""
        decays = [each.weight_decay for each in record.recoveries if each.weight_decay is not None]
        wanted = {"lr": rate_limit, "weight_decay": (decays[-1], decays[-1]) if decays else None}
        for key, limit in wanted.items():
            if limit and key in self._by_key:
                self._by_key[key].move_to(*limit)
            elif limit:
                new = StepLimit(key, optimisers, *limit)
                new.attach()
                self._by_key[key] = new
        lowered = [each for each in record.recoveries if each.learning_rate]
        # A limit from another source, such as `resume_lr=`, is for all groups.
        if self.lr and lowered and self.lr.most == lowered[-1].learning_rate:
            self.lr.restrict_to(_all_named(lowered))

    def follow(self, optimisers: Sequence[Any]) -> None:
        for limit in self._by_key.values():
            limit.follow(optimisers)

    @contextmanager
    def shown(self) -> Iterator[None]:
        with ExitStack() as stack:
            for limit in self._by_key.values():
                stack.enter_context(limit.shown())
            yield

    def detach(self) -> None:
        for limit in self._by_key.values():
            limit.detach()


def _all_named(recoveries: Sequence[Recovery]) -> set[int]:
    """Return the groups that any rollback has limited, or none if one has limited all."""
    named = [set(each.param_groups) for each in recoveries]
    return set().union(*named) if all(named) else set()
