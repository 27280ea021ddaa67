"""What a plain loop has in place of a Trainer: its device, its checkpoint, and a stall."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from uniformity_monitor._core.peers import Peers
from uniformity_monitor._session.checkpoint_files import move_to_new_name
from uniformity_monitor._session.checkpoint_reading import read_checkpoint, require_plain_weights
from uniformity_monitor._session.collector import Collector
from uniformity_monitor._session.record import Record
from uniformity_monitor._torch._compat import is_compiled, is_ordinary, wrappers
from uniformity_monitor._torch.containers import to_device
from uniformity_monitor._torch.runtime import Runtime
from uniformity_monitor._torch.sharding import root_if_sharded, splits_samples_work


@dataclass(frozen=True)
class HealthyWeights:
    """The model's `state_dict`, and the monitor's as `monitor`. The loop owns all the rest."""

    model: nn.Module
    record: Record
    peers: Peers
    default_path: str
    optimisers: tuple[Any, ...] = ()

    move_to_new_name = staticmethod(move_to_new_name)

    def write(self, draft: str) -> None:
        def save() -> None:
            Path(draft).parent.mkdir(parents=True, exist_ok=True)
            contents = {"state_dict": self.model.state_dict(), "monitor": self.record.state()}
            torch.save(contents, draft)

        self.peers.from_rank_zero(save)

    @staticmethod
    def read_states(path: str) -> list[Mapping[str, Any]]:
        return [read_checkpoint(path)["monitor"]]


def load_weights(model: nn.Module, path: str) -> None:
    weights = read_checkpoint(path)["state_dict"]
    require_plain_weights(weights, path)
    model.load_state_dict(weights)


class Stall:
    """Whether no weight has moved since it was last asked, in a loop that has been seen to train.

    A GradScaler skips each step whose loss is not finite, and tells nobody.
    """

    def __init__(self, collector: Collector, record: Record) -> None:
        self._collector, self._record = collector, record
        self._weight: float | None = None

    def __call__(self) -> bool:
        """A collective."""
        before, self._weight = self._weight, some_weight(self._collector.embedder.model)
        is_blind = self._record.training.loss is None and self._record.training.broke_at is None
        trains = bool(self._collector.trust.step_routes.located)
        return self._collector.runtime.peers.all_of(is_blind and trains and before == self._weight)


def line_to_go_on(path: str | None, rate: float | None) -> str:
    if path is None:
        return "RepresentationMonitor(..., keep_healthy_checkpoint=True)"
    record = f"monitor.load_state_dict(torch.load({path!r})['monitor'])"
    # The optimiser's momentum is that of the collapsed run, and may be NaN.
    line = f"{record}; monitor.restore(model); optimizer.state.clear()"
    if not rate:
        return line
    return f"{line}; [g.update(lr=min(g['lr'], {rate:g})) for g in optimizer.param_groups]"


def some_weight(model: nn.Module) -> float:
    """A number that changes when the model is trained."""
    trainable = [p for p in model.parameters() if p.requires_grad and not is_lazy(p)]
    return sum(float(p.detach().sum()) for p in trainable[-2:] if is_ordinary(p))


def runtime_of(model: nn.Module, record: Record) -> Runtime:
    device = next((p.device for p in model.parameters()), torch.device("cpu"))
    peers = Peers.of_this_process(device)
    if splits_samples_work(model):
        # Nothing tells which ranks share their samples, so all do.
        peers = replace(peers, groups=(0,) * peers.size)
    return Runtime(
        device=device,
        peers=peers,
        transfer=lambda batch: to_device(batch, device, record.step_routes.stays_on_host),
        sharded_root=root_if_sharded(model),
        progress_bar=peers.rank == 0,
        observable=not any(map(is_compiled, wrappers(model))),
    )
