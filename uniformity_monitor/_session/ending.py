"""A fit that ends with non-finite weights has collapsed, though no rule had time to say so."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from uniformity_monitor._core.moments import moment
from uniformity_monitor._isolation.isolated import running_statistics
from uniformity_monitor._session import printed
from uniformity_monitor._session.engine import Engine
from uniformity_monitor._torch._compat import is_ordinary, largest_of_each
from uniformity_monitor._torch.sharding import local_part
from uniformity_monitor.report import Alert
from uniformity_monitor.rules import NonFinite
from uniformity_monitor.rules._episodes import open_alerts
from uniformity_monitor.rules._verdict import ENDED


def largest_weights(model: nn.Module) -> dict[str, Tensor]:
    """The largest magnitude in each weight, or in this rank's shard. No device is waited for."""
    tensors = {**dict(model.named_parameters()), **running_statistics(model)}
    shards = {name: local_part(tensor) for name, tensor in tensors.items() if not is_lazy(tensor)}
    shards = {
        name: shard
        for name, shard in shards.items()
        if is_ordinary(shard) and shard.is_floating_point() and shard.itemsize > 1 and shard.numel()
    }
    return dict(zip(shards, largest_of_each(list(shards.values())), strict=True))


def broken_weights(model: nn.Module, at_the_start: dict[str, Tensor]) -> list[str]:
    """The names of those that have become non-finite. A mask may have been so all along."""
    return sorted(_non_finite(largest_weights(model)) - _non_finite(at_the_start))


def end_as_collapsed(
    engine: Engine,
    broken: list[str],
    when: tuple[int | None, int | None],
    log_step: int,
    way_back: printed.WayBack,
) -> None:
    """Raise a critical alert on each layer, and publish the reason."""
    record, reporter = engine.record, engine.reporter
    finding = f"{len(broken)} of the model's tensors, such as {broken[0]}, hold NaN or infinity."
    ongoing = {a.layer: a for a in open_alerts(record.alerts) if a.rule == NonFinite.name}
    alerts = [
        Alert(
            layer=key,
            rule=NonFinite.name,
            severity="critical",
            message=f"Non-finite weights: {finding}",
            epoch=when[0],
            step=when[1],
            since_epoch=ongoing[key].since_epoch if key in ongoing else when[0],
            since_step=ongoing[key].since_step if key in ongoing else when[1],
        )
        for key in engine.keys.all_judged()
        if key not in ongoing or ongoing[key].severity != "critical"
    ]
    reporter.begin_the_log()
    record.alerts += alerts
    reporter.notice(alerts)
    at = "" if when == (None, None) else f" at {moment(*when)}"
    sentences = [f"{ENDED}{at} with non-finite weights.", finding]
    record.stop_reason = " ".join([*sentences, *printed.what_next(record, way_back)])
    reporter.publish_stop(log_step, record.stop_reason)


def _non_finite(largest: dict[str, Tensor]) -> set[str]:
    if not largest:
        return set()
    device = next(iter(largest.values())).device
    finite = torch.stack([each.isfinite().to(device) for each in largest.values()]).tolist()
    return {name for name, is_finite in zip(largest, finite, strict=True) if not is_finite}
