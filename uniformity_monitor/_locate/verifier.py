"""Verify that a route gives what training's own call does, with each sample in its own row."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._data.views import count_rows, take_rows, texts_per_sample
from uniformity_monitor._embed.arrangement import Arrangement
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.outputs import RowCountError, pick, with_features_last
from uniformity_monitor._embed.route import Route
from uniformity_monitor._embed.route_steps import TorchCall
from uniformity_monitor._embed.runner import LayerOutputs
from uniformity_monitor._embed.traced import TracedLayer
from uniformity_monitor._embed.traced_route import TracedRoute
from uniformity_monitor._locate.trials import Trials
from uniformity_monitor._torch.comparison import HALF_PRECISION, are_close, is_constant, share_rows
from uniformity_monitor._torch.containers import is_graph, is_number, leaves, part_at

_ALL_THE_SAME = "its embeddings are all the same so far"


@dataclass(frozen=True)
class RouteVerifier:
    trials: Trials
    references: Mapping[str, Sequence[Any]]
    """For each layer, the outputs of training's own calls. The route must match one of them."""

    def matching(
        self,
        route: Route,
        layers: Sequence[Layer],
        views: Sequence[Any],
        first: LayerOutputs | None = None,
    ) -> set[str]:
        """Return the layers that match on one of the views. `first` is the first view's outputs."""
        matched: set[str] = set()
        for index, view in enumerate(views[: min(self.trials.gather("views", len(views)))]):
            outputs = first if first and not index else self.trials.run(route, layers, view)
            if not isinstance(outputs, Exception):
                own = {each.name for each in layers if self._matches(each, outputs, view)}
                matched |= set.intersection(*self.trials.gather("matching", own))
            if len(matched) == len(layers):
                break
        return matched

    def unless_constant(self, located: TracedLayer) -> TracedLayer:
        """Withdraw a proof on embeddings that are all the same, which any route would match."""
        if not located.verified:
            return located
        layer = located.layer
        tensors = [t for each in self.references[layer.name] for t in _tensors_in(each, layer)]
        if not self.trials.agree(all(is_constant(t, is_coarse=self._is_coarse) for t in tensors)):
            return located
        return replace(located, verified=None, doubt=_ALL_THE_SAME, awaits_varied_rows=True)

    def arrangements(
        self, route: TracedRoute, layers: Sequence[Layer], view: Any, outputs: LayerOutputs
    ) -> dict[str, Arrangement | None]:
        """Return the arrangement of each layer whose rows follow the order of the samples."""
        can_be_reordered = self.trials.agree(_can_be_reordered(route, view))
        if not can_be_reordered:
            return dict.fromkeys(outputs)
        rows = count_rows(view)
        others = list(range(rows - 1)) if rows > 2 else [0, *range(rows)]
        rolled = self.trials.run(route, layers, take_rows(view, [rows - 1, *range(rows - 1)]))
        resized = self.trials.run(route, layers, take_rows(view, others))
        if isinstance(resized, Exception) and not any(
            isinstance(s, TorchCall) for s in route.steps
        ):
            # The route has no hard-coded sizes, so the model itself needs this batch size.
            resized, others = outputs, list(range(rows))
        if isinstance(rolled, Exception) or isinstance(resized, Exception):
            return {}
        found: dict[str, Arrangement | None] = {}
        for layer in layers:
            tensors = [_tensor_in(each[layer.name], layer) for each in (outputs, rolled, resized)]
            is_left_alone = callable(self.trials.runner.settings.pool.get(layer.name))
            if is_left_alone or any(t is None or t.is_nested or t.is_sparse for t in tensors):
                found[layer.name] = None
                continue
            first, second, third = (with_features_last(tensor, layer) for tensor in tensors)
            if own := self._arrangement(first, second, third.shape, rows, len(others)):
                found[layer.name] = own if first.shape[0] != rows or own.axis else None
        agreed = set.intersection(*self.trials.gather("arranging", set(found)))
        return {name: each for name, each in found.items() if name in agreed}

    def _arrangement(
        self, first: Tensor, rolled: Tensor, resized: Sequence[int], rows: int, other_rows: int
    ) -> Arrangement | None:
        for axis in range(min(first.ndim - 1, 2)):
            each, rest = divmod(first.shape[axis], rows)
            if rest or resized[axis] != each * other_rows or rolled.shape != first.shape:
                continue
            for is_blocked in (False, True):
                copies = Arrangement(axis, is_blocked, has_copies=True)
                own = copies.by_sample(first, rows)
                if self._are_close(copies.by_sample(rolled, rows), own.roll(1, 0)):
                    return replace(
                        copies, has_copies=each > 1 and self._repeats(copies, first, rows)
                    )
        return None

    def _repeats(self, arrangement: Arrangement, tensor: Tensor, samples: int) -> bool:
        """Return whether all of a sample's rows are equal. Some may be by chance, if empty."""
        groups = arrangement.grouped(tensor, samples)
        return self._are_close(groups, groups[:, :1].expand_as(groups))

    def _matches(self, layer: Layer, outputs: LayerOutputs, view: Any) -> bool:
        if layer.name not in outputs:
            return False
        output = outputs[layer.name]
        ours = [_tensor_in(output, layer)]
        with suppress(SetupError, RowCountError):
            # The default pooling of a FunctionRoute may be the same as training's.
            ours.append(self.trials.runner.pooled(layer, outputs, view).tensor)
        return any(
            share_rows(own, _truncated_like(theirs, own, layer), is_coarse=self._is_coarse)
            for reference in self.references[layer.name]
            for theirs in _tensors_in(reference, layer)
            for own in ours
            if own is not None
        )

    def _are_close(self, first: Tensor, second: Tensor) -> bool:
        return are_close(first, second, is_coarse=self._is_coarse)

    @property
    def _is_coarse(self) -> bool:
        """Whether rounding is that of half precision, or of CUDA's convolutions in TF32."""
        is_half = not self.trials.trace.dtypes.isdisjoint(HALF_PRECISION)
        return is_half or not devices.is_host(self.trials.runner.device)


def _tensor_in(output: Any, layer: Layer) -> Tensor | None:
    with suppress(SetupError):
        if isinstance(picked := pick(output, layer)[0], Tensor):
            return picked if picked.ndim > 1 else None
    return next(iter(_float_leaves(output)), None)


def _tensors_in(reference: Any, layer: Layer) -> list[Tensor]:
    """Return the tensor that the layer picks, or all if the user's function uses another key."""
    with suppress(SetupError):
        return _float_leaves(pick(reference, layer)[0])
    return _float_leaves(reference)


def _float_leaves(data: Any) -> list[Tensor]:
    return [tensor for tensor in leaves(data) if tensor.is_floating_point() and tensor.ndim > 1]


def _truncated_like(theirs: Tensor, ours: Tensor, layer: Layer) -> Tensor:
    """Truncate training's tensor to our width, since a model may truncate its own output."""
    is_truncated = layer.is_own_output and theirs.ndim == ours.ndim == 2 and not theirs.is_sparse
    return theirs[:, : ours.shape[1]] if is_truncated else theirs


def _can_be_reordered(route: TracedRoute, view: Any) -> bool:
    """Return whether each input of the route has one row for each sample."""
    rows, parts = count_rows(view), []
    for entry in route.inputs.values():
        with suppress(KeyError):
            parts.append(part_at(view, entry.key))
    if rows < 2 or texts_per_sample(view) or take_rows(view, slice(1)) is view:
        return False
    sized = [part for part in parts if getattr(part, "ndim", not is_number(part))]
    return not is_graph(view) and all(not is_graph(p) and count_rows(p) == rows for p in sized)
