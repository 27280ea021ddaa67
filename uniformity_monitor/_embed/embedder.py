"""Turn one batch into the embeddings of each layer."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from uniformity_monitor._core.errors import is_out_of_memory
from uniformity_monitor._data.batch import Batch
from uniformity_monitor._data.views import count_rows, take_rows
from uniformity_monitor._embed.augmentation import Augmentation, Pairing
from uniformity_monitor._embed.capture import hooks_at
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.outputs import to_tokens
from uniformity_monitor._embed.route import Route, group_by_route
from uniformity_monitor._embed.runner import LayerOutputs, Runner
from uniformity_monitor._embed.token_sample import sample_tokens
from uniformity_monitor._isolation.isolated import unfused
from uniformity_monitor._measure.samples import padded
from uniformity_monitor._measure.similarity import ByTokens, Similarity
from uniformity_monitor._settings import Settings
from uniformity_monitor._torch.containers import cloned
from uniformity_monitor._torch.hooks import Hook
from uniformity_monitor._torch.roles import words

SecondView = Literal["given", "dropout", "augmented", "none"]
Embedded = dict[str, Tensor]
"""The embeddings of each layer, by the layer's name."""
Unpooled = list[tuple[str, Tensor]]
"""Pairs of a layer's name and a few tokens of some samples."""

_Routes = Sequence[tuple[Route, list[Layer]]]

# Attention applies dropout inside a fused kernel, according to its own `training` flag.
_DROPOUT_WORDS = {"dropout", "drop", "attention"}


@dataclass(frozen=True)
class RoutedLayer:
    """A layer with the route that runs it, and what a trial run has shown of its output."""

    layer: Layer
    route: Route
    width: int
    note: str
    """A description of how the embeddings are taken from the output."""
    is_by_sample: bool
    """Whether each sample has one row. Otherwise each token or node has one."""
    similarity: Similarity | None = None
    """The similarity that the layer's quality is measured by."""
    inputs: tuple[str, ...] = ()
    """For one of two towers, the entries of the view that it reads."""


def by_route(routed: Iterable[RoutedLayer]) -> list[tuple[Route, list[Layer]]]:
    return group_by_route((each.route, each.layer) for each in routed)


def truncated_names(routed: Mapping[str, RoutedLayer], width: int | None) -> dict[str, str]:
    """Return, for each layer that is wider than `width`, the name of its first `width` columns."""
    wider = [name for name, each in routed.items() if width and each.width > width]
    return {name: f"{name}_{width}" for name in wider}


@dataclass(frozen=True)
class Embedder:
    """Embeds the batches of one set. Call it inside `runner.isolated()`."""

    runner: Runner
    routed: Mapping[str, RoutedLayer]
    second_view: SecondView = "given"
    spare: Batch | None = None
    """With several ranks, a batch that this rank runs and discards once its own are used up."""
    pairing: Pairing = field(default_factory=Pairing)
    pair: tuple[str, str] | None = None
    """Two layers whose rows are searched for each other. By default, those of `pair=`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "pair", self.pair or self.runner.settings.pair)

    @property
    def compares_given_views(self) -> bool:
        """Whether a pair is a batch's own two views, and not two copies of the first."""
        return not callable(self.runner.settings.augment) and self.second_view == "given"

    @property
    def augments_by_a_module(self) -> bool:
        """Whether training's augmentation calls a module that is not a kind of dropout."""
        augmentation, modules = self.pairing.augmentation, self.runner.modules
        paths = augmentation.route.called_paths if augmentation else ()
        return not all(_is_dropout(modules[path]) for path in paths)

    def embed(
        self, batch: Batch, *, tokens: bool = False, unpooled: Unpooled | None = None
    ) -> tuple[Embedded, list[Embedded]]:
        """Return the embeddings of the first view, and those of a pair of views if there is one.

        With `tokens`, a layer that is scored by its tokens gives those. Some tokens of the first
        view are appended to `unpooled`.
        """
        self.runner.seed(batch.number)
        clean, *others = batch.views
        embed = partial(self._embed_view, keep=batch.keep, tokens=tokens)
        if callable(augment := self.runner.settings.augment):
            copies = [augment(cloned(clean)) for _ in range(2)]
            return embed(clean, unpooled=unpooled), list(map(embed, copies))
        first = embed(clean, unpooled=unpooled)
        if self.second_view == "dropout":
            with _with_dropout(self.runner.model):
                return first, [embed(clean), embed(clean)]
        if self.second_view == "augmented" and (augmentation := self.pairing.augmentation):
            return first, self._embed_copies(augmentation, clean, batch.keep, tokens=tokens)
        is_paired = others and self.second_view == "given"
        return first, [first, embed(others[0])] if is_paired else []

    def embed_hard_negatives(self, batch: Batch) -> list[Embedded]:
        return [
            self._embed_view(negative, batch.keep, tokens=True) for negative in batch.hard_negatives
        ]

    def _embed_copies(
        self, augmentation: Augmentation, view: Any, keep: slice | list[int], *, tokens: bool
    ) -> list[Embedded]:
        """Return the embeddings of two augmented copies, or none if this batch cannot have them."""
        runner, reached = self.runner, augmentation.network.targets
        layers = [each.layer for name, each in self.routed.items() if name in reached]
        embed = partial(self._embed_view, view, keep, tokens=tokens)
        drawn = None
        with _unless_it_fails():
            parts = _split(view, keep, runner.limit.rows)
            drawn = [augmentation.inputs(runner, part) for part, _ in parts]
        if drawn is None:
            # The model may exchange data with the other ranks, which run it twice more.
            for _ in range(2 * (runner.peers.size > 1)):
                embed()
            return []
        with _unless_it_fails():
            return [
                embed(by_part=[[(augmentation.route_from(inputs), layers)] for inputs in copy])
                for copy in zip(*drawn, strict=True)
            ]
        return []

    def _embed_view(
        self,
        view: Any,
        keep: slice | list[int],
        *,
        tokens: bool,
        unpooled: Unpooled | None = None,
        by_part: Sequence[_Routes] = (),
    ) -> Embedded:
        """`by_part` has, for each part that the view is split into, routes to run instead."""
        runner = self.runner
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for index, (part, kept) in enumerate(_split(view, keep, runner.limit.rows)):
            routes = by_part[index] if by_part else by_route(self.routed.values())
            for route, layers in routes:
                hooks = [] if unpooled is None else self._token_hooks(layers, part, kept, unpooled)
                outputs = runner.run_with_hooks(route, layers, part, hooks)
                for layer in layers:
                    if layer.name not in outputs:
                        text = route.describe(layer.name, runner.users_route)
                        raise RuntimeError(f"{text} no longer runs {layer}.")
                    with runner.limit.running(part):
                        parts[layer.name].append(self._rows(layer, outputs, part, kept, tokens))
                        if unpooled is not None:
                            output, own = outputs[layer.name], outputs.view_for(layer, part)
                            unpooled += tokens_of(layer, output, runner.settings, own, kept)
        return {name: own[0] if len(own) == 1 else padded(own) for name, own in parts.items()}

    def _rows(
        self, layer: Layer, outputs: LayerOutputs, view: Any, keep: Any, tokens: bool
    ) -> Tensor:
        by_tokens = tokens and isinstance(self.routed[layer.name].similarity, ByTokens)
        if by_tokens and not self.runner.settings.pool.get(layer.name):
            scored = to_tokens(outputs[layer.name], layer, outputs.view_for(layer, view), keep)
            if scored is not None:
                return scored
        return self.runner.pooled(layer, outputs, view, keep).tensor

    def _token_hooks(
        self, layers: Sequence[Layer], view: Any, keep: Any, unpooled: Unpooled
    ) -> list[Hook]:
        """Return hooks that capture the tokens which the model itself pools into these layers."""
        runner = self.runner

        def receive(layer: Layer, output: Any) -> None:
            some = tokens_of(layer, output, runner.settings, view, keep)
            unpooled.extend((name, tokens.clone()) for name, tokens in some)

        earlier = [e.pooled_from for e in layers if e.pooled_from and not self.routed[e.name].note]
        # A hook would make a compiled model compile again.
        if not earlier or runner.is_compiled:
            return []
        return hooks_at({layer: layer.address for layer in earlier}, runner.modules, receive)


def tokens_of(layer: Layer, output: Any, settings: Settings, view: Any, keep: Any) -> Unpooled:
    """Return a few tokens of each sample, or nothing if the layer's output is flat."""
    tokens = sample_tokens(output, layer, settings.pool.get(layer.name), view, keep)
    return [] if tokens is None else [(layer.name, tokens)]


def _split(view: Any, keep: Any, most: int | None) -> list[tuple[Any, Any]]:
    """Split a view into parts of about one size, each with the rows to keep of it."""
    total = count_rows(view)
    if not most or total <= most:
        return [(view, keep)]
    # No single row is left over, since many models cannot take one.
    count = math.ceil(total / most) if most == 1 else min(math.ceil(total / most), total // 2)
    rows = np.array_split(np.arange(total), max(count, 1))
    parts = [take_rows(view, slice(own[0], own[-1] + 1)) for own in rows]
    if count_rows(parts[0]) == total:
        # Packed texts cannot be split.
        return [(view, keep)]
    kept = np.arange(total)[keep]
    return [
        (part, np.flatnonzero(np.isin(own, kept)).tolist())
        for part, own in zip(parts, rows, strict=True)
    ]


@contextmanager
def _unless_it_fails() -> Iterator[None]:
    """Suppress an error, unless memory ran out, which smaller batches may fix."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


def _is_dropout(module: nn.Module) -> bool:
    return bool(words(type(module).__name__) & _DROPOUT_WORDS)


@contextmanager
def _with_dropout(model: nn.Module) -> Iterator[None]:
    """Turn on dropout alone, so that BatchNorm and the model's own branches stay in eval mode."""
    # The fused path of a transformer block in eval mode would skip its dropout.
    with unfused(), ExitStack() as stack:
        for module in model.modules():
            if _is_dropout(module) and module is not model:
                stack.callback(setattr, module, "training", module.training)
                module.training = True
        yield
