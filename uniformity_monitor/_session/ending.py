"""A fit that ends with non-finite weights has collapsed, though no rule had time to say so."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from uniformity_monitor._core.position import Position
from uniformity_monitor._isolation.isolated import running_statistics
from uniformity_monitor._record.record import Record
from uniformity_monitor._torch._compat import is_ordinary, largest_of_each
from uniformity_monitor._torch.sharding import local_shard
from uniformity_monitor.report import Alert
from uniformity_monitor.rules import NonFinite
from uniformity_monitor.rules._episodes import open_alerts


def largest_weights(model: nn.Module) -> dict[str, Tensor]:
    """The largest magnitude in each weight, or in this rank's shard. No device is waited for."""
    tensors = {**dict(model.named_parameters()), **running_statistics(model)}
    shards = {name: local_shard(tensor) for name, tensor in tensors.items() if not is_lazy(tensor)}
    shards = {
        name: shard
        for name, shard in shards.items()
        if is_ordinary(shard) and shard.is_floating_point() and shard.itemsize > 1 and shard.numel()
    }
    return dict(zip(shards, largest_of_each(list(shards.values())), strict=True))


def broken_weights(model: nn.Module, at_the_start: dict[str, Tensor]) -> list[str]:
    """The names of those that have become non-finite. A mask may have been so all along."""
    return sorted(_non_finite(largest_weights(model)) - _non_finite(at_the_start))


def describe_broken(broken: list[str]) -> str:
    return f"{len(broken)} of the model's tensors, such as {broken[0]}, hold NaN or infinity."


def non_finite_alerts(
    record: Record, keys: Iterable[str], finding: str, at: Position
) -> list[Alert]:
    """Return a critical alert for each of these keys that has none for this yet."""
    ongoing = {a.layer: a for a in open_alerts(record.alerts) if a.rule == NonFinite.name}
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


def _non_finite(largest: dict[str, Tensor]) -> set[str]:
    if not largest:
        return set()
    device = next(iter(largest.values())).device
    finite = torch.stack([each.isfinite().to(device) for each in largest.values()]).tolist()
    return {name for name, is_finite in zip(largest, finite, strict=True) if not is_finite}
