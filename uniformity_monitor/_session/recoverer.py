"""Keep the healthy training state, and put it back where the run would be stopped."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from uniformity_monitor._core.alert import Alert, without_onset
from uniformity_monitor._core.console import Console
from uniformity_monitor._core.devices import host_copy
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._core.position import Position
from uniformity_monitor._core.recovery import Recovery
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._isolation.isolated import has_lazy_tensors, without_autograd
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.training import Training
from uniformity_monitor._recovery import changes
from uniformity_monitor._recovery.changes import Change, Trouble
from uniformity_monitor._recovery.optimisers import clear_state, master_weights
from uniformity_monitor._recovery.snapshot import Snapshot
from uniformity_monitor._recovery.step_log import StepLog
from uniformity_monitor._recovery.targets import START, Target, is_clearly_better, why_it_would_harm
from uniformity_monitor._torch.containers import map_tensors
from uniformity_monitor._torch.sharding import local_shard
from uniformity_monitor.report import Report
from uniformity_monitor.rules._intact import is_near_the_best, updated_best

_COPYING = "Copying the healthy state for recover="
_EARLY_CHECKS = 4
"""The first weights are kept beside those of this many checks, at most."""


@dataclass(frozen=True)
class Rollback:
    recovery: Recovery
    target: Target
    change: Change


class Recoverer:
    """Each rank keeps its own copy. Only the methods that are given `peers` communicate."""

    def __init__(
        self, runner: Runner, console: Console, load_weights: Callable[[nn.Module, str], None]
    ) -> None:
        self.steps = StepLog(runner.model)
        self._runner, self._console, self._load_weights = runner, console, load_weights
        self.optimisers: Sequence[Any] = ()
        self._due: Target | None = None
        self._kept: tuple[Target, Snapshot] | None = None
        self._start: tuple[Target, Snapshot] | None = None
        """A learning rate that is far too high does damage before the first checks can see it."""
        self._best: dict[str, dict[str, float]] = {}
        self._has_just_retried = False
        self._is_at_the_copy = False
        """Whether no check has come since the latest copy, so that new objects are healthy."""
        self._puts_back_again = False

    # Keeping the healthy state

    def on_train_start(self, at: Position, record: Record, *, has_a_problem: bool) -> None:
        self._kept = self._start = None
        self._best, self._puts_back_again = dict(record.best_kept), False
        epoch, step, _ = record.healthy_checkpoint or (None, None, "")
        if not (at.step or record.history):
            self._due = Target(START, record.training)
        elif at.step is not None and step == at.step:
            self._due = Target(Position(epoch, step), record.training)
        else:
            self._due = None if has_a_problem else Target(at, record.training, is_checked=False)

    def on_check(self, at: Position | None, reports: Mapping[str, Report], record: Record) -> None:
        """Make a copy due for the weights `at` a healthy check, or cancel it with None."""
        best, self._due = {key: self._best.get(key, {}) for key in reports}, None
        self._is_at_the_copy = False
        if at and all(is_near_the_best(each, best[key]) for key, each in reports.items()):
            self._due, self._has_just_retried = Target(at, record.training), False
            self._best |= {key: updated_best(best[key], each) for key, each in reports.items()}
            has_learnt = any(
                is_clearly_better(r, record.baseline.get(k)) for k, r in reports.items()
            )
            if has_learnt or record.training.checks > _EARLY_CHECKS:
                self._start = None

    def before_a_step(self, optimisers: Sequence[Any]) -> None:
        """Make the copy that is due. No framework has swapped in averaged weights at this time."""
        due, self._due, model = self._due, None, self._runner.model
        self.optimisers = optimisers or self.optimisers
        if self._puts_back_again:
            # Hooks that ran after the rollback may have fed the bad batch to a queue or a teacher.
            self._puts_back_again = False
            with self._console.contained("A rollback"), without_autograd():
                self._put_back()
        if due is None or has_lazy_tensors(model):
            return
        with self._console.contained(_COPYING), without_autograd():
            if due.is_checked or not any(local_shard(w).isnan().any() for w in model.parameters()):
                # The old copy goes first, to spare memory.
                self._kept, snapshot = None, Snapshot(model)
                snapshot.add(self._runner.runtime.other_state(), self.optimisers)
                self._kept, self._is_at_the_copy = (due, snapshot), True
                self._start = self._kept if due.at == START else self._start
                self.steps.restart()

    def copy_new_objects(self, optimisers: Sequence[Any]) -> None:
        """Add what a plain loop shows only as it takes the step after a copy."""
        self.before_a_step(optimisers)
        with self._console.contained(_COPYING), without_autograd():
            if self._kept and self._is_at_the_copy:
                self._kept[1].add(self._runner.runtime.other_state(), self.optimisers)

    def forget_the_start(self) -> None:
        self._kept, self._start = None if self._kept is self._start else self._kept, None

    def close(self) -> None:
        self._kept, self._start, self._due, self.optimisers = None, None, None, ()

    # Rolling back

    def has_broken(self, peers: Peers) -> bool:
        """Return whether the latest steps have shown a NaN. Call on every rank after each step."""
        if not self.steps.is_due:
            return False
        return any(peers.all_gather(lambda: self.steps.read().is_broken))

    def propose(
        self, alert: Alert, trouble: Trouble, record: Record, at: Position, peers: Peers
    ) -> Rollback | str:
        """Return the rollback to make, or why there is none. Call on every rank."""
        by_rank = peers.all_gather(lambda: (self._misfit(), self._points(), self.steps.read()))
        own, start = (each[0] if each else None for each in (self._kept, self._start))
        misfit = max(each[0] for each in by_rank)
        is_shared = all(each[1] == by_rank[0][1] for each in by_rank)
        steps = min((each[2] for each in by_rank), key=lambda each: each.last_finite_step)
        trouble = replace(trouble, steps=steps, has_just_retried=self._has_just_retried)

        def decide() -> Rollback | str:
            target = self._target(own if is_shared else None, record)
            most = self._runner.settings.recover
            if len(record.recoveries) >= most:
                return f"the attempts of recover={most} are used up"
            if why := changes.why_no_retry_helps(trouble) or misfit:
                return why
            if target is None:
                return "there are no healthy weights to go back to"
            if (change := changes.choose_change(trouble)) is None:
                return "the learning rate should be lowered, and no optimiser has one"
            if start and is_shared and target.was_trained_above(change):
                target = start
            if why := why_it_would_harm(alert.layer, trouble, target, record):
                return why
            return Rollback(_recovery(alert, trouble, target, change, at), target, change)

        return peers.from_rank_zero(decide)

    def roll_back(self, rollback: Rollback, peers: Peers) -> None:
        """Put the healthy state back, or raise on all ranks. Call on every rank."""
        if rollback.target.at == START and self._start:
            self._kept, self._best = self._start, {}
        with without_autograd(), preserved_rng(self._runner.device):
            peers.run_on_all(self._put_back)
            if path := rollback.target.path:
                weights = peers.from_rank_zero(partial(self._read, path, to_send=peers.size > 1))
                peers.run_on_all(partial(self._start_from, weights))
        change = rollback.change
        self._has_just_retried = change.rate_limit is None and change.weight_decay is None
        self._due, self._puts_back_again = None, rollback.target.path is None
        self.steps.restart()

    def _points(self) -> list[Position]:
        return [each[0].at for each in (self._kept, self._start) if each]

    def _misfit(self) -> str:
        if self._start and self._start[1].why_it_does_not_fit():
            self._start = None
        return self._kept[1].why_it_does_not_fit() if self._kept else ""

    def _target(self, in_memory: Target | None, record: Record) -> Target | None:
        """Prefer weights that a check has measured. Only a whole model can load them from disk."""
        saved, is_whole = record.saved, not self._runner.runtime.is_sharded
        is_whole = is_whole and not any(map(master_weights, self.optimisers))
        if in_memory and in_memory.is_checked:
            return in_memory
        if not (is_whole and saved and saved.stamp and saved.is_intact()):
            return in_memory
        training = in_memory.training if in_memory else Training()
        return Target(Position(saved.epoch, saved.step), training, path=saved.path)

    def _put_back(self) -> None:
        if self._kept:
            self._kept[1].put_back(self.optimisers)
        # An accumulation may be under way.
        for weight in self._runner.model.parameters():
            if weight.grad is not None:
                weight.grad.zero_()

    def _read(self, path: str, *, to_send: bool) -> Any:
        self._load_weights(self._runner.model, path)
        return map_tensors(host_copy, self._runner.model.state_dict()) if to_send else None

    def _start_from(self, weights: Any) -> None:
        if weights is not None:
            self._runner.model.load_state_dict(weights)
        for each in self.optimisers:
            clear_state(each)


def _recovery(
    alert: Alert, trouble: Trouble, target: Target, change: Change, at: Position
) -> Recovery:
    cause, diagnosis = trouble.cause, trouble.diagnosis
    found = without_onset(replace(alert, message=alert.finding, diagnosis=""))
    return Recovery(
        epoch=at.epoch,
        step=at.step,
        to_epoch=target.at.epoch,
        to_step=target.at.step,
        layer=alert.layer,
        rule=alert.rule,
        cause=cause,
        reason=f"Cause: {diagnosis.evidence[cause]}." if diagnosis and cause else found,
        change=change.text,
        learning_rate=change.rate_limit[0] if change.rate_limit else None,
        weight_decay=change.weight_decay,
    )
