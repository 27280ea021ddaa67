"""Forward passes that a diagnosis makes on a few samples. The model must be isolated for each."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from torch import nn

from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._data.batch import Batch
from uniformity_monitor._data.views import main_tensor
from uniformity_monitor._diagnose.depth import profile_of
from uniformity_monitor._diagnose.matrices import (
    Matrix,
    nearer_than_partner,
    on_host,
    spread_and_rank,
    thin_columns,
)
from uniformity_monitor._diagnose.notes import Arguments
from uniformity_monitor._embed.capture import capturing, masked_argument
from uniformity_monitor._embed.embedder import Embedder, by_route
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.outputs import RowCountError, to_rows
from uniformity_monitor._embed.route import FunctionRoute
from uniformity_monitor._isolation.isolated import running_statistics, with_statistics
from uniformity_monitor._measure.similarity import as_rows
from uniformity_monitor._record.start import Point
from uniformity_monitor._torch import roles
from uniformity_monitor._torch.containers import cloned
from uniformity_monitor._torch.hooks import Hook, Hooks

_FEWEST_ROWS = 3
_WIDTH = 128


@dataclass(frozen=True)
class Matching:
    """The share of a batch's other samples that are further from a sample than its partner."""

    share: float
    """Chance is one half, whatever the batch size."""
    samples: int

    @property
    def noise(self) -> float:
        """The standard error at chance, where each sample's share is uniform."""
        return math.sqrt(1 / 12 / self.samples)


@dataclass(frozen=True)
class Inputs:
    """Statistics of the inputs to the route's first module."""

    deviation: float
    """The standard deviation across a batch's samples, averaged over their entries."""
    are_finite: bool


def with_batch_statistics(embedder: Embedder, name: str, views: Sequence[Any]) -> Point | None:
    """Measure the layer with BatchNorm in train mode, or return None if there is no BatchNorm."""
    model = embedder.runner.model
    if not (norms := [key.rpartition(".")[0] for key in running_statistics(model)]):
        return None
    with _in_train_mode(model, norms):
        return profile_of(embedder, views, name).points[-1]


def train_mode_shapes(
    embedder: Embedder, views: Sequence[Any], norms: Sequence[str]
) -> dict[str, tuple[float, float]]:
    """Return each finite layer's spread and rank, with the modules at these paths in train mode."""
    runner, parts = embedder.runner, defaultdict(list)
    with _in_train_mode(runner.model, norms):
        for view, (route, layers) in product(views, by_route(embedder.routed.values())):
            runner.seed(0)
            outputs = runner.run_with_hooks(route, layers, view, [])
            for layer in layers:
                rows = runner.pooled(layer, outputs, view).tensor
                parts[layer.name].append(thin_columns(rows, _WIDTH))
    matrices = {name: on_host(each) for name, each in parts.items()}
    return {name: spread_and_rank(m) for name, m in matrices.items() if np.isfinite(m).all()}


@contextmanager
def _in_train_mode(model: nn.Module, norms: Sequence[str]) -> Iterator[None]:
    """Normalise by each batch's statistics. Isolation puts the modules' flags back."""
    copies = {key: tensor.clone() for key, tensor in running_statistics(model).items()}
    for path in norms:
        model.get_submodule(path).training = True
    with with_statistics(model, copies):
        yield


def matching_of_batches(embedder: Embedder, name: str, batches: Sequence[Batch]) -> Matching | None:
    """Return how well the batches' two views, or the two towers, match."""
    pairs, towers = [], embedder.runner.settings.pair or ()
    for batch in batches:
        first, views = embedder.embed(batch)
        both = [first[tower] for tower in towers]
        both = both or [each[name] for each in views if name in each]
        kept = slice(None) if batch.matches is None else batch.matches.tolist()
        pairs += [[on_host([as_rows(rows)])[kept] for rows in both]] if both else []
    return _matching(pairs)


def matching_of_calls(
    embedder: Embedder, name: str, entry: str, steps: Sequence[Sequence[Arguments]]
) -> Matching | None:
    """Return how well each step's first call of `entry` matches its best-matching later call."""
    rows = [[_rows_of_call(embedder, name, entry, call) for call in calls] for calls in steps]
    later = range(1, max(map(len, rows), default=0))
    found = [_matching([[own[0], own[i]] for own in rows if len(own) > i]) for i in later]
    return max(filter(None, found), key=lambda each: each.share, default=None)


def calls_on(
    embedder: Embedder, name: str, entry: str, batches: Sequence[Batch]
) -> list[list[Arguments]]:
    """Return the arguments of `entry` for each batch's pair of views, or for its only view."""
    captured: list[Arguments] = []

    def around(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        captured.append(cloned((args, kwargs)))
        return method(*args, **kwargs)

    steps, alone = [], replace(embedder, routed={name: embedder.routed[name]})
    with Hooks([Hook(embedder.runner.modules[entry], "forward", around)]):
        for batch in batches:
            first, pair = alone.embed(batch)
            # A route may call `entry` several times for each view.
            passes = len({id(each) for each in (first, *pair)})
            by_view = captured[:: max(len(captured) // passes, 1)]
            steps.append(by_view[-2:] if pair else by_view[:1])
            captured.clear()
    return steps


def inputs_of(steps: Sequence[Sequence[Arguments]]) -> Inputs | None:
    """Return the statistics of whichever of a step's first two calls varies less."""
    mains = [[main_tensor(_given(call)) for call in calls[:2]] for calls in steps]
    usable = [[t for t in own if t is not None and len(t) >= _FEWEST_ROWS] for own in mains]
    deviations = [[float(t.float().std(0).mean()) for t in own] for own in usable if own]
    if not deviations:
        return None
    are_finite = all(math.isfinite(each) for own in deviations for each in own)
    return Inputs(float(np.median([min(own) for own in deviations])), are_finite)


def _given(call: Arguments) -> Any:
    args, kwargs = call
    return args[0] if args else kwargs


def _rows_of_call(embedder: Embedder, name: str, entry: str, call: Arguments) -> Matrix | None:
    """Return the layer's embeddings if `entry` runs the layer, or else those of `entry` or None."""
    runner, layer = embedder.runner, embedder.routed[name].layer
    is_inside = roles.is_within(layer.path, entry) and layer.method == "forward"
    addresses = {name: layer.address} if is_inside else {}
    module, returned = runner.modules[entry], []
    route = FunctionRoute(entry, lambda given: returned.append(module(*given[0], **given[1])))
    with capturing(addresses, runner.modules, may_stop=True) as found:
        runner.run_with_hooks(route, [], call)
    # A module may hold a layer that only the training step calls.
    layer = replace(layer, is_picked=False) if found else Layer(name, entry)
    with suppress(SetupError, RowCountError):
        output, pool = found[name] if found else returned[0], runner.settings.pool.get(name)
        return on_host([to_rows(output, layer, pool, masked_argument(*call)).tensor])
    return None


def _matching(pairs: Sequence[Sequence[Matrix | None]]) -> Matching | None:
    whole = [(a, b) for a, b in pairs if a is not None and b is not None]
    alike = [(a, b) for a, b in whole if a.shape == b.shape and len(a) >= _FEWEST_ROWS]
    shares = [share for a, b in alike for share in 1 - nearer_than_partner(a, b) / (len(a) - 1)]
    return Matching(float(np.mean(shares)), len(shares)) if shares else None
