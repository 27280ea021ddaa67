"""Decide whether a run has collapsed for good, and say why."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.console import Console
from uniformity_monitor._core.diagnosis import Diagnosis
from uniformity_monitor._core.message import Message
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._core.position import Position
from uniformity_monitor._diagnose.diagnoser import Diagnoser
from uniformity_monitor._embed.plan import Plan
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._isolation.isolated import running_statistics
from uniformity_monitor._record.record import Record
from uniformity_monitor._session import judging, stop_messages
from uniformity_monitor._session.stop_messages import Resuming
from uniformity_monitor._sets.eval_set import Sets
from uniformity_monitor._torch._compat import is_ordinary, max_abs_of_each
from uniformity_monitor._torch.sharding import local_shard
from uniformity_monitor.rules._episodes import open_alerts
from uniformity_monitor.rules._rows import NonFinite

_READING_THE_WEIGHTS = "Reading the weights"


@dataclass(frozen=True)
class Stop:
    message: Message
    diagnosis: Diagnosis | None
    alert: Alert
    """The alert that decides it."""
    alerts: Sequence[Alert] = ()
    """The alerts that the stop adds to the record."""
    ran_to_end: bool = False


class Stopper:
    def __init__(
        self, runner: Runner, diagnoser: Diagnoser, console: Console, resuming: Resuming
    ) -> None:
        self._runner, self._diagnoser = runner, diagnoser
        self._console, self._resuming = console, resuming
        self._first_weights: dict[str, Tensor] = {}
        self._confirmed: list[Alert] | None = None

    def on_train_start(self) -> None:
        """Note which weights are finite, since a mask may hold infinities from the start."""
        with self._console.contained(_READING_THE_WEIGHTS):
            self._first_weights = _largest_weights(self._runner.model)

    def on_check(self) -> None:
        self._confirmed = None

    def during_training(self, record: Record, plan: Plan, sets: Sets) -> Stop | None:
        """Return a Stop if a critical alert may stop the run now. Call on every rank."""
        peers, rules, stoppers = self._runner.peers, plan.settings.rules, plan.keys.stopping
        ongoing = record.open_alerts(rules)
        critical = [a for a in ongoing if a.severity == "critical" and a.layer in stoppers]
        if record.stop_reason or record.stop_deferred or not critical:
            return None
        if self._confirmed is None:
            confirm = partial(judging.still_critical, record, critical, rules, self._console)
            self._confirmed = peers.from_rank_zero(confirm)
        if not self._confirmed:
            return None
        if not _is_about(record.diagnosis, first := self._confirmed[0]):
            record = replace(record, diagnosis=self._diagnoser.diagnose(first, plan, sets, record))
        # Only rank 0 may see the healthy checkpoint, which the reason names.
        why = partial(
            stop_messages.for_a_collapse, record, self._confirmed, ongoing, self._resuming
        )
        return Stop(peers.from_rank_zero(why), record.diagnosis, first)

    def non_finite_weights(self, peers: Peers) -> str:
        """Return a sentence if weights have become non-finite, or else "". Call on every rank."""

        def look() -> list[str]:
            now = _non_finite(_largest_weights(self._runner.model))
            # If most were not finite at the start, the run has resumed from broken weights.
            masks = _non_finite(self._first_weights)
            return sorted(now - masks if 2 * len(masks) < len(self._first_weights) else now)

        with self._console.contained(_READING_THE_WEIGHTS):
            if broken := max(peers.all_gather(look), key=len):
                tensors = f"{len(broken)} of the model's tensors, such as {broken[0]},"
                return f"{tensors} hold NaN or infinity."
        return ""

    def for_non_finite(self, found: str, record: Record, plan: Plan, at: Position) -> Stop:
        """Return the Stop of a run whose alerts and diagnosis are in the record already."""
        alert = non_finite_alerts((), plan, found, at)[0]
        why = partial(stop_messages.for_non_finite, record, alert, self._resuming)
        return Stop(self._runner.peers.from_rank_zero(why), record.diagnosis, alert)

    def at_the_end(self, found: str, record: Record, plan: Plan, at: Position) -> Stop:
        """Return the Stop for non-finite weights that no rule had time to report."""
        alert = non_finite_alerts((), plan, found, at)[0]
        reason = stop_messages.for_the_end(record, alert, found, at, self._resuming)
        alerts = non_finite_alerts(record.alerts, plan, found, at)
        return Stop(reason, record.diagnosis, alert, alerts, ran_to_end=True)


def _is_about(diagnosis: Diagnosis | None, alert: Alert) -> bool:
    """Return whether the diagnosis was made for this layer at this check."""
    own = diagnosis and (diagnosis.layer, diagnosis.epoch, diagnosis.step)
    return own == (alert.layer, alert.epoch, alert.step)


def non_finite_alerts(
    earlier: Sequence[Alert], plan: Plan, finding: str, at: Position
) -> list[Alert]:
    """Return a critical `non_finite` alert for each judged key that has none yet."""
    keys = plan.keys.required(plan.keys.judged) or plan.keys.logged[:1]
    ongoing = {a.layer: a for a in open_alerts(earlier) if a.rule == NonFinite.name}
    return [
        Alert(
            layer=key,
            rule=NonFinite.name,
            severity="critical",
            message=f"Non-finite weights: {finding}",
            epoch=at.epoch,
            step=at.step,
            since_epoch=ongoing[key].since_epoch if key in ongoing else at.epoch,
            since_step=ongoing[key].since_step if key in ongoing else at.step,
        )
        for key in keys
        if key not in ongoing or ongoing[key].severity != "critical"
    ]


def _largest_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the largest magnitude in each weight or local shard, without a device sync."""
    tensors = {**dict(model.named_parameters()), **running_statistics(model)}
    shards = {name: local_shard(tensor) for name, tensor in tensors.items() if not is_lazy(tensor)}
    shards = {
        name: shard
        for name, shard in shards.items()
        if is_ordinary(shard) and shard.is_floating_point() and shard.itemsize > 1 and shard.numel()
    }
    return dict(zip(shards, max_abs_of_each(list(shards.values())), strict=True))


def _non_finite(largest: dict[str, Tensor]) -> set[str]:
    if not largest:
        return set()
    device = next(iter(largest.values())).device
    finite = torch.stack([each.isfinite().to(device) for each in largest.values()]).tolist()
    return {name for name, is_finite in zip(largest, finite, strict=True) if not is_finite}
