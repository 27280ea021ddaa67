"""Make two augmented copies of a view, by the part of a training step that makes them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._data.views import count_rows, take_rows
from uniformity_monitor._embed.pickling import can_be_pickled
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._embed.traced_route import TracedRoute


@dataclass(frozen=True)
class Made:
    """Where one input of the network is among the augmentation's results."""

    name: str
    block: int = 0
    blocks: int = 1
    """How many copies training joined into this result."""
    is_interleaved: bool = False

    def read(self, results: Mapping[str, Any]) -> Any:
        whole = results[self.name]
        if self.blocks == 1:
            return whole
        if self.is_interleaved:
            return whole[self.block :: self.blocks]
        return whole.chunk(self.blocks)[self.block]


@dataclass(frozen=True)
class Augmentation:
    route: TracedRoute
    """From a view to what training gives its first weights. It runs no weight matrix."""
    copies: Sequence[Mapping[int, Made]]
    """For each of the two copies, what fills each of the network's slots."""
    network: TracedRoute
    """From those slots to the layers."""
    rows: int | None = None
    """The number of samples that `route` must be given, if training's batch size is built in."""

    def inputs(self, runner: Runner, view: Any) -> list[dict[int, Any]]:
        """Return the network's inputs for two new copies of the view."""
        total = count_rows(view)
        if self.rows in (None, total):
            return self._draw(runner, view)
        assert self.rows is not None
        parts = [
            self._draw(
                runner, take_rows(view, [r % total for r in range(start, start + self.rows)])
            )
            for start in range(0, total, self.rows)
        ]
        return [
            {slot: _joined([each[slot] for each in own], self.rows, total) for slot in own[0]}
            for own in zip(*parts, strict=True)
        ]

    def before(self, later: "Augmentation") -> "Augmentation":
        """Return this augmentation with a later step's network, if that takes as many inputs."""
        if len(self.copies[0]) != len(later.copies[0]):
            return self
        copies = [dict(zip(later.copies[0], own.values(), strict=True)) for own in self.copies]
        return replace(self, copies=copies, network=later.network)

    def route_from(self, inputs: Mapping[int, Any]) -> TracedRoute:
        return replace(self.network, constants={**self.network.constants, **inputs})

    def _draw(self, runner: Runner, view: Any) -> list[dict[int, Any]]:
        called = [runner.modules[path] for path in self.route.called_paths]
        with _in_train_mode(called):
            # A drawn index may have training's batch size as its bound.
            results = runner.run_with_hooks(self.route, [], view, check_bounds=True)
        return [{slot: made.read(results) for slot, made in each.items()} for each in self.copies]


@dataclass(frozen=True)
class Pairing:
    """What a traced step shows of training's pairs, where a batch's layout does not show it."""

    note: str = ""
    """For the start-up message: how the pairs are made, or why there are none."""
    is_paired: bool = False
    """Whether the note describes pairs."""
    augmentation: Augmentation | None = None

    def __getstate__(self) -> dict[str, object]:
        """Leave out an augmentation that cannot be pickled, as when it holds a lambda."""
        if not can_be_pickled(self.augmentation):
            return vars(Pairing())
        return vars(self)


def _joined(parts: list[Any], rows: int, total: int) -> Any:
    is_by_sample = isinstance(parts[0], Tensor) and parts[0].shape[:1] == (rows,)
    return torch.cat(parts)[:total] if is_by_sample else parts[0]


@contextmanager
def _in_train_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Put the modules in train mode, apart from normalisations that keep running statistics."""
    with ExitStack() as stack:
        for module in (part for each in modules for part in each.modules()):
            if hasattr(module, "training") and not hasattr(module, "running_mean"):
                stack.callback(setattr, module, "training", module.training)
                module.training = True
        yield
