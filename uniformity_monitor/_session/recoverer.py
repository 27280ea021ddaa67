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
from uniformity_monitor._recovery.targets import (
    Kind,
    Target,
    choose_target,
    needs_the_start,
    why_it_would_harm,
)
from uniformity_monitor._torch.containers import map_tensors
from uniformity_monitor._torch.sharding import local_shard
from uniformity_monitor.report import Report
from uniformity_monitor.rules._intact import is_near_the_best, updated_best

_COPYING = "Copying the healthy state for recover="


@dataclass(frozen=True)
class Rollback:
    recovery: Recovery
    target: Target
    change: Change


class Recoverer:
    """Each rank keeps its own copies. Only the methods that are given `peers` communicate."""

    def __init__(
        self, runner: Runner, console: Console, load_weights: Callable[[nn.Module, str], None]
    ) -> None:
        self.steps = StepLog(runner.model)
        self.optimisers: Sequence[Any] = ()
        self._runner, self._console, self._load_weights = runner, console, load_weights
        self._kept: dict[Kind, tuple[Target, Snapshot]] = {}
        self._due: Target | None = None
        self._newest: Snapshot | None = None
        """The copy of the state as it is, to which new objects may be added until a check."""
        self._to_repeat: Snapshot | None = None
        self._best: dict[str, dict[str, float]] = {}
        self._retried: Trouble | None = None
        """The trouble that a rollback has changed nothing for, until the run is past it."""

    # Keeping the healthy state

    def on_train_start(self, at: Position, record: Record, *, has_a_problem: bool) -> None:
        self._forget_copies()
        self._best = dict(record.best_kept)
        epoch, step, _ = record.healthy_checkpoint or (None, None, "")
        if not (at.step or record.history):
            self._due = Target(Kind.START, Position(0, 0), record.training)
        elif at.step is not None and step == at.step:
            self._due = Target(Kind.HEALTHY, Position(epoch, step), record.training)
        else:
            kind = Kind.LATEST if has_a_problem else Kind.HEALTHY
            self._due = Target(kind, at, record.training, is_checked=False)

    def on_check(
        self, at: Position, reports: Mapping[str, Report], record: Record, *, is_healthy: bool
    ) -> None:
        """Make a copy of the checked weights due."""
        best = {key: self._best.get(key, {}) for key in reports}
        is_healthy = is_healthy and all(is_near_the_best(r, best[k]) for k, r in reports.items())
        if is_healthy:
            self._best |= {key: updated_best(best[key], each) for key, each in reports.items()}
        is_finite = not any(each.metrics.get("non_finite_rows") for each in reports.values())
        if is_healthy or (is_finite and self._retried and self._retried.is_non_finite):
            self._retried = None
        target = Target(Kind.HEALTHY if is_healthy else Kind.LATEST, at, record.training)
        self._due, self._newest = target if is_finite else None, None

    def before_a_step(self, optimisers: Sequence[Any]) -> None:
        """Make the copy that is due. No framework has swapped in averaged weights at this time."""
        self.optimisers = optimisers or self.optimisers
        due, repeated, self._due, self._to_repeat = self._due, self._to_repeat, None, None
        with self._console.contained(_COPYING), without_autograd():
            if repeated:
                # Hooks that ran after the rollback may have fed the bad batch to a queue.
                self._put_back(repeated)
            if due and not has_lazy_tensors(self._runner.model):
                self._copy(due)

    def copy_new_objects(self, optimisers: Sequence[Any]) -> None:
        """Add what a plain loop shows only as it takes the step after a copy."""
        self.before_a_step(optimisers)
        with self._console.contained(_COPYING), without_autograd():
            if self._newest:
                self._newest.add(self._runner.runtime.other_state(), self.optimisers)

    def forget_the_start(self) -> None:
        self._kept.pop(Kind.START, None)

    def close(self) -> None:
        self._forget_copies()
        self.optimisers = ()

    def _copy(self, target: Target) -> None:
        model = self._runner.model
        if any(local_shard(weight).isnan().any() for weight in model.parameters()):
            return
        outdated = {target.kind, Kind.LATEST}
        if target.kind is Kind.HEALTHY and not needs_the_start(target.training):
            outdated.add(Kind.START)
        # The old copies go first, to spare memory.
        self._kept = {kind: each for kind, each in self._kept.items() if kind not in outdated}
        snapshot = Snapshot(model)
        snapshot.add(self._runner.runtime.other_state(), self.optimisers)
        self._kept[target.kind], self._newest = (target, snapshot), snapshot
        if target.kind is Kind.LATEST:
            self.steps.mark()
        else:
            self.steps.restart()

    def _forget_copies(self) -> None:
        self._kept, self._due, self._newest, self._to_repeat = {}, None, None, None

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
        by_rank = peers.all_gather(lambda: (self._misfits(), self.steps.read()))
        steps = min((each for _, each in by_rank), key=lambda each: each.last_finite_step)
        trouble = replace(trouble, steps=steps, has_just_retried=self._retried is not None)

        def decide() -> Rollback | str:
            most = self._runner.settings.recover
            if len(record.recoveries) >= most:
                return f"the attempts of recover={most} are used up"
            if why := changes.why_no_retry_helps(trouble):
                return why
            if (change := changes.choose_change(trouble)) is None:
                return "the learning rate should be lowered, and no optimiser has one"
            known = self._targets(record)
            if (target := choose_target(known, alert.layer, trouble, change, record)) is None:
                return "there are no healthy weights to go back to"
            lost = "" if target.path else "a rank has lost its copy of the healthy state"
            misfit = max(misfits.get((target.kind, target.at), lost) for misfits, _ in by_rank)
            if why := misfit or why_it_would_harm(alert.layer, trouble, target, record):
                return why
            return Rollback(_recovery(alert, trouble, target, change, at), target, change)

        return peers.from_rank_zero(decide)

    def roll_back(self, rollback: Rollback, trouble: Trouble, peers: Peers) -> None:
        """Put the state back, or raise on all ranks. Call on every rank."""
        target, change = rollback.target, rollback.change
        # The checkpoint has only the model. Teachers and scalers come from the oldest copy.
        kinds = [kind for kind in Kind if kind in self._kept] if target.path else [target.kind]
        snapshot = self._kept[kinds[0]][1] if kinds else None
        with without_autograd(), preserved_rng(self._runner.device):
            peers.run_on_all(partial(self._put_back, snapshot))
            if path := target.path:
                weights = peers.from_rank_zero(partial(self._read, path, to_send=peers.size > 1))
                peers.run_on_all(partial(self._start_from, weights))
        self._kept = {k: each for k, each in self._kept.items() if k.value <= target.kind.value}
        self._best = {} if target.kind is Kind.START else self._best
        self._retried = trouble if not change.rate_limit and change.weight_decay is None else None
        self._due = replace(target, path=None) if target.path else None
        self._newest, self._to_repeat = None, None if target.path else snapshot
        self.steps.on_rollback()

    def _misfits(self) -> dict[tuple[Kind, Position], str]:
        kept = self._kept.values()
        return {(target.kind, target.at): each.why_it_does_not_fit() for target, each in kept}

    def _targets(self, record: Record) -> dict[Kind, Target]:
        """After a resume, prefer the healthy checkpoint to weights that no check has measured."""
        known, saved = {kind: target for kind, (target, _) in self._kept.items()}, record.saved
        if any(each.is_healthy for each in known.values()):
            return known
        is_sharded = self._runner.runtime.is_sharded or any(map(master_weights, self.optimisers))
        if saved and saved.stamp and saved.is_intact() and not is_sharded:
            training = next((each.training for each in known.values()), Training())
            at = Position(saved.epoch, saved.step)
            known[Kind.HEALTHY] = Target(Kind.HEALTHY, at, training, path=saved.path)
        return known

    def _put_back(self, snapshot: Snapshot | None) -> None:
        if snapshot:
            snapshot.put_back(self.optimisers, self._runner.runtime.spared_state())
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
        param_groups=change.param_groups,
    )
