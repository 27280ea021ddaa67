"""Measure the spread and rank of a few samples at each module on a layer's route."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from uniformity_monitor._core.diagnosis import Depth
from uniformity_monitor._data.views import count_rows
from uniformity_monitor._diagnose.matrices import Matrix, on_host, spread_and_rank, thin_columns
from uniformity_monitor._embed.capture import first_argument
from uniformity_monitor._embed.embedder import Embedder, by_route
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.outputs import is_by_node, pool_rows
from uniformity_monitor._record.start import Point, Profile
from uniformity_monitor._torch import roles
from uniformity_monitor._torch._compat import is_ordinary
from uniformity_monitor._torch.containers import leaves
from uniformity_monitor._torch.hooks import Hook, hookable
from uniformity_monitor.rules._thresholds import POINT_SPREAD

_WIDTH = 128
_DEAD_BELOW = 1e-6
_LEAST_DAMAGE, _SURE_DAMAGE = math.log(2), math.log(20)
"""Healthy training also changes a module's spread times its rank, but seldom twentyfold."""


def profile_of(embedder: Embedder, views: Sequence[Any], only: str | None = None) -> Profile:
    """Profile every route, or the route up to the layer `only`. The model must be isolated."""
    runner, points, entries = embedder.runner, [], []
    for number, (route, layers) in enumerate(by_route(embedder.routed.values())):
        wanted = [layer for layer in layers if only in (None, layer.name)]
        if not wanted:
            continue
        capture, own = _OutputCapture(), []
        for view in views:
            runner.seed(0)
            outputs = runner.run_with_hooks(
                route, layers, view, capture.hooks(runner.modules, view)
            )
            own.append([_thinned(runner.pooled(layer, outputs, view).tensor) for layer in wanted])
        calls = capture.calls_in_every_batch(len(views))
        calls = _calls_up_to(wanted[0], calls) if only else calls
        points += [capture.point(call, number) for call in calls]
        for layer, parts in zip(wanted, zip(*own, strict=True), strict=True):
            call = layer.path, number, -1 - layers.index(layer)
            points.append(_point(call, list(parts), [], is_half=False))
        entries.append(capture.entry)
    return Profile(tuple(points), entries[0])


def _calls_up_to(layer: Layer, calls: list[tuple[str, int]]) -> list[tuple[str, int]]:
    """Return the calls up to this layer, since its route may go on to other layers."""
    inside = [i for i, (path, _) in enumerate(calls) if roles.is_within(path, layer.path)]
    if not inside or layer.is_derived:
        return calls
    return calls[: inside[0] if layer.read_input else inside[-1] + 1]


def compare_profiles(now: Profile, baseline: Profile | None) -> tuple[Depth, ...]:
    before = {each.call: each for each in (baseline or Profile()).points}

    def depth(point: Point) -> Depth:
        earlier = before.get(point.call)
        then = (earlier.spread, earlier.rank) if earlier else ()
        return Depth(point.module, point.spread, point.rank, *then)

    return tuple(map(depth, now.points))


def first_damaged(depths: Sequence[Depth]) -> str | None:
    """Return the first module whose damage is a large part of the worst module's."""
    if not depths:
        return None
    if depths[-1].spread is None:
        return next(each.module for each in depths if each.spread is None)
    damages = list(map(damage, depths))
    threshold = min(max(max(damages) / 2, _LEAST_DAMAGE), _SURE_DAMAGE)
    damaged = [each for each, own in zip(depths, damages, strict=True) if own >= threshold]
    if damaged and damages[-1] >= _LEAST_DAMAGE / 2:
        return damaged[0].module
    # A problem that was there from the start has damaged the baseline just as much.
    alive = [place for place, each in enumerate(depths) if (each.spread or 0) >= POINT_SPREAD]
    after = depths[alive[-1] + 1 :] if alive else depths
    return after[0].module if after else None


def damage(depth: Depth) -> float:
    """Return the logarithm of the factor by which spread and rank have fallen, together.

    An untrained network's spread always rises, so a rise in one does not offset a fall in the
    other.
    """
    if depth.spread is None or depth.baseline_spread is None or depth.baseline_rank is None:
        return 0.0
    if depth.baseline_spread < POINT_SPREAD:
        return 0.0
    of_spread = depth.baseline_spread / max(depth.spread, POINT_SPREAD**2)
    of_rank = depth.baseline_rank / max(depth.rank, 1)
    return math.log(max(of_spread, 1) * max(of_rank, 1))


class _OutputCapture:
    def __init__(self) -> None:
        self.entry: str | None = None
        self._view: Any = None
        self._turns: Counter[str] = Counter()
        self._outputs: dict[tuple[str, int], list[Tensor]] = {}
        self._inputs: dict[tuple[str, int], list[Tensor]] = {}
        self._in_half: set[tuple[str, int]] = set()

    def hooks(self, modules: Mapping[str, nn.Module], view: Any) -> list[Hook]:
        """Return the hooks for one run on this view."""
        self._view, self._turns = view, Counter()
        return [
            Hook(module, "forward", partial(self._around, path, module))
            for path, module in hookable(modules)
        ]

    def _around(
        self, path: str, module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        call = path, self._turns[path]
        self._turns[path] += 1
        if self.entry is None and roles.has_parameters(module):
            self.entry = path
        # A functional activation has no module, so its units are read from the next one's input.
        has_own_weights = any(True for _ in module.parameters(recurse=False))
        if has_own_weights and self._outputs:
            self._keep(self._inputs, call, first_argument(args, kwargs))
        output = method(*args, **kwargs)
        self._keep(self._outputs, call, output)
        return output

    def calls_in_every_batch(self, batches: int) -> list[tuple[str, int]]:
        return [call for call, parts in self._outputs.items() if len(parts) == batches]

    def point(self, call: tuple[str, int], route: int) -> Point:
        own, given = self._outputs[call], self._inputs.get(call, [])
        return _point((call[0], route, call[1]), own, given, is_half=call in self._in_half)

    def _keep(self, kept: dict[tuple[str, int], list[Tensor]], call: Any, holder: Any) -> None:
        view = self._view
        floats = (t for t in leaves(holder) if t.is_floating_point() and is_ordinary(t))
        by_sample = (
            t for t in floats if t.ndim > 1 and (len(t) == count_rows(view) or is_by_node(t, view))
        )
        if (tensor := next(by_sample, None)) is None or not tensor.numel():
            return
        rows, parts = _thinned(pool_rows(tensor, "mean", view)[0]), kept.setdefault(call, [])
        # Attention's weights are as wide as the batch is long.
        if not parts or parts[0].shape[1] == rows.shape[1]:
            parts.append(rows)
        if tensor.dtype == torch.float16:
            self._in_half.add(call)


def _thinned(rows: Tensor) -> Tensor:
    """Return a subset of the columns, with NaN in each row that has a non-finite entry."""
    return thin_columns(rows, _WIDTH).float().where(rows.isfinite().all(1, keepdim=True), math.nan)


def _point(
    call: tuple[str, int, int], outputs: list[Tensor], inputs: list[Tensor], *, is_half: bool
) -> Point:
    rows = on_host(outputs)
    dead = max(_dead_share(rows), _dead_share(on_host(inputs)) if inputs else 0)
    if not np.isfinite(rows).all():
        return Point(*call, None, 0.0, 0.0, is_half)
    spread, rank = (float(f"{value:.3g}") for value in spread_and_rank(rows))
    return Point(*call, spread, rank, round(dead, 3), is_half)


def _dead_share(rows: Matrix) -> float:
    return float((np.abs(rows).max(0) < _DEAD_BELOW).mean())
