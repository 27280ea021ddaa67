"""A view in, each layer's embeddings out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from uniformity_monitor._base.errors import (
    LayerError,
    UnsettledError,
    is_out_of_memory,
    without_frames,
)
from uniformity_monitor._capture import roles
from uniformity_monitor._capture._compat import is_compiled
from uniformity_monitor._capture.data.batch import Batch
from uniformity_monitor._capture.containers import map_tensors, outline
from uniformity_monitor._capture.run.dropout import dropping
from uniformity_monitor._capture.isolation.isolated import isolated
from uniformity_monitor._capture.locate.layers import Layer
from uniformity_monitor._capture.run.outputs import EACH, Pool, RowCountError, to_rows, to_tokens
from uniformity_monitor._capture.isolation.randomness import seed
from uniformity_monitor._capture.routes import Route, candidate_routes, written_route
from uniformity_monitor._capture.runtime import Runtime
from uniformity_monitor._capture.taps import call_within, tapped
from uniformity_monitor._capture.towers import own_masks, tower_routes
from uniformity_monitor._capture.data.views import MASK_KEY, count_rows, take_rows
from uniformity_monitor._measure.similarity import ByTokens, Similarity

_ATTEMPTS_LISTED = 4
_MODEL_SEED = 0x0DE1_0000

_T = TypeVar("_T")

Embedded = dict[str, Tensor]
"""Each layer's rows."""


@dataclass(frozen=True)
class Reached:
    """A layer, the route that runs it, and what it gave."""

    layer: Layer
    route: Route
    width: int
    note: str


class Embedder:
    """Finds once how to run each layer, then runs them all in as few calls as it can."""

    def __init__(
        self,
        model: nn.Module,
        pools: Mapping[str, Pool | None],
        forward: Callable[[Any, Any], Any] | None,
        augment: Callable[[Any], Any] | None,
        runtime: Runtime,
        pair: tuple[str, str] | None = None,
    ) -> None:
        self.model, self.runtime, self.pools, self.pair = model, runtime, pools, pair
        self.second_view: Literal["given", "dropout", "none"] = "given"
        self.modules = roles.named_modules(model)
        self.reached: dict[str, Reached] = {}
        self.spare = Batch([])
        """With several ranks, a batch to run for show when this rank has none left."""
        self.similarities: dict[str, Similarity] = {}
        """What each reached layer's quality is measured by."""
        self.tower_parts: dict[str, tuple[str, ...]] = {}
        """The entries of a view that each tower reads."""
        self._augment = augment
        self._forward = forward and Route(
            getattr(forward, "route_text", "forward="), partial(forward, model)
        )
        self.has_forward = forward is not None
        self._most_rows: int | None = None
        self._masks: dict[str, list[Tensor]] = {}
        """Each tower's own, in its latest run. The view holds both towers' inputs."""

    def refresh(self) -> None:
        """Follow modules that were replaced. Routes look them up in this same dict."""
        self.modules.update(roles.named_modules(self.model))

    def is_compiled(self) -> bool:
        return any(map(is_compiled, self.model.modules()))

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """The model may be run inside this, and nowhere else."""
        sharded = self.runtime.sharded_root is not None
        with isolated(self.model, self.runtime.device, sharded=sharded):
            self.refresh()
            yield

    def reach(self, layer: Layer, view: Any, shared: Sequence[Route] = ()) -> Reached:
        """The first route that gives the layer's rows. Those in `shared` cost no further pass."""
        attempts: dict[str, str] = {}
        cause: Exception | None = None
        uneven: RowCountError | None = None
        for target in self._with_last_part(layer):
            for route in self.routes(layer, view, shared):
                try:
                    heard = self._within_memory(
                        partial(self._first_rows, route, target, view), count_rows(view)
                    )
                except _RouteError as failure:
                    error = failure.error
                    if cause is None or isinstance(cause, NotImplementedError):
                        cause = error
                    reason = str(error).strip().partition("\n")[0][:160]
                    attempts.setdefault(route.text, f"raised {type(error).__name__}: {reason}")
                except RowCountError as error:
                    uneven = uneven or error
                    attempts.setdefault(route.text, str(error))
                else:
                    if heard:
                        return Reached(target, route, heard[0].shape[1], heard[1])
                    attempts.setdefault(route.text, "did not run it")
        if uneven and self.pair:
            raise LayerError(
                f"pair= needs one row a sample from each tower, but {layer} {uneven}. If the batch "
                "holds negatives, set views= to a function that returns it without them."
            )
        # A missing `forward` is usual, and must not crowd out what went wrong elsewhere.
        by_use = sorted(attempts.items(), key=lambda item: "NotImplementedError" in item[1])
        tried = [f"  {text} {result}" for text, result in by_use[:_ATTEMPTS_LISTED]]
        raise (LayerError if self._forward else UnsettledError)(
            f"Nothing was captured from {layer} on the view x = {outline(view)}:\n"
            + "\n".join(tried)
            + "\nSet forward= to a function of the model and x that runs the layer, or views= if x "
            "is not the model's input, or layers= to another module."
        ) from cause

    def routes(self, layer: Layer, view: Any, shared: Sequence[Route] = ()) -> Iterator[Route]:
        if self._forward:
            yield self._forward
        elif layer.route:
            route = written_route(self.model, layer.route)
            yield next((other for other in shared if other.text == route.text), route)
        else:
            pool = self.pools.get(layer.name)
            guesses = candidate_routes(self.modules, layer.path, view, pool)
            if self.pair:
                position = int(layer.name == self.pair[1])
                guesses = tower_routes(self.modules, layer, position, view, pool)
            yield from (each for each in chain(shared, guesses) if layer.guess in (None, each.text))

    def embed(self, batch: Batch, *, tokens: bool = False) -> tuple[Embedded, list[Embedded]]:
        """The kept samples' rows in the first view, and in a pair of views if there is one.

        With `tokens`, a layer that is scored by its tokens gives those.
        """
        seed(_MODEL_SEED + batch.number, self.runtime.device)
        clean, *others = batch.views
        embed = partial(self._embed, keep=batch.keep, tokens=tokens)
        if self._augment is None:
            first = embed(clean)
            if self.second_view == "dropout":
                with dropping(self.model):
                    return first, [embed(clean) for _ in range(2)]
            paired = others and self.second_view == "given"
            return first, [first, embed(others[0])] if paired else []
        copies = [self._augment(map_tensors(Tensor.clone, clean)) for _ in range(2)]
        return embed(clean), list(map(embed, copies))

    def embed_rivals(self, batch: Batch) -> list[Embedded]:
        return [self._embed(rival, batch.keep, tokens=True) for rival in batch.rivals]

    @property
    def compares_given_views(self) -> bool:
        """Whether a pair is a batch's own two views, and not two copies of the first."""
        return self._augment is None and self.second_view == "given"

    def has_a_row_a_sample(self, name: str) -> bool:
        """Whether two views' rows correspond. Their tokens or nodes need not."""
        return EACH not in self.reached[name].note

    def rows(self, layer: Layer, output: Any, view: Any, keep: Any) -> tuple[Tensor, str]:
        return to_rows(output, layer, self.pools.get(layer.name), self._own(layer, view), keep)

    @contextmanager
    def listening(self, layers: Sequence[Layer]) -> Iterator[dict[str, list[Any]]]:
        """The calls that each layer gets while the context lasts."""
        with ExitStack() as stack:
            yield {
                layer.name: stack.enter_context(
                    tapped(self.modules[layer.path], layer.method, read_input=layer.read_input)
                )
                for layer in layers
            }

    def run(self, route: Route, layers: Sequence[Layer], view: Any) -> dict[str, list[Any]]:
        """The calls that each layer gets on the route."""
        # A copy, since the model may write to its input and the user may keep the batch.
        own, returned = map_tensors(Tensor.clone, view), []
        with self.listening(layers) as calls, self.runtime.context(), ExitStack() as stack:
            for layer in layers if self.pair else ():
                self._masks[layer.name] = stack.enter_context(own_masks(self.modules, layer.path))
            if self.runtime.sharded_root is None:
                returned.append(route.run(own))
            else:
                root = self.runtime.sharded_root
                call_within(root, self.model, lambda x: returned.append(route.run(x)), own)
        if route is self._forward:
            # The user's function says what the model's own output is.
            calls |= {
                layer.name: returned for layer in layers if not (layer.path or layer.read_input)
            }
        return calls

    def _own(self, layer: Layer, view: Any) -> Any:
        """The view as far as pooling needs it: for a tower, its own mask."""
        masks = [m for m in self._masks.get(layer.name, ()) if len(m) == count_rows(view)]
        return {MASK_KEY: masks[-1]} if masks else view

    def _scored(self, layer: Layer, output: Any, view: Any, keep: slice) -> Tensor | None:
        """The layer's tokens, if it is scored by those and the user has named no pooling."""
        by_tokens = isinstance(self.similarities.get(layer.name), ByTokens)
        if not by_tokens or self.pools.get(layer.name):
            return None
        return to_tokens(output, layer, self._own(layer, view), keep)

    def _embed(self, view: Any, keep: slice, *, tokens: bool) -> Embedded:
        def in_parts() -> Embedded:
            total = count_rows(view)
            size, kept = min(self._most_rows or total, total), range(total)[keep]
            if size == total:
                return self._embed_whole(view, keep, tokens)
            parts = [
                self._embed_whole(
                    take_rows(view, slice(start, start + size)),
                    slice(max(kept.start - start, 0), max(kept.stop - start, 0)),
                    tokens,
                )
                for start in range(0, total, size)
            ]
            return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

        return self._within_memory(lambda _: in_parts(), count_rows(view))

    def _embed_whole(self, view: Any, keep: slice, tokens: bool) -> Embedded:
        embeddings = {}
        for route in {id(each.route): each.route for each in self.reached.values()}.values():
            layers = [each.layer for each in self.reached.values() if each.route is route]
            calls = self.run(route, layers, view)
            for layer in layers:
                if not calls[layer.name]:
                    raise RuntimeError(f"{route.text} no longer runs {layer}.")
                given = layer, calls[layer.name][0], view, keep
                scored = self._scored(*given) if tokens else None
                embeddings[layer.name] = self.rows(*given)[0] if scored is None else scored
        return embeddings

    def _first_rows(
        self, route: Route, layer: Layer, view: Any, most: int | None
    ) -> tuple[Tensor, str] | None:
        view = view if most is None else take_rows(view, slice(most))
        try:
            calls = self.run(route, [layer], view)[layer.name]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise _RouteError(without_frames(error)) from error
        return self.rows(layer, calls[0], view, slice(None)) if calls else None

    def _within_memory(self, work: Callable[[int | None], _T], rows: int) -> _T:
        """Halve the batch until the work fits, unless other ranks would fall out of step."""
        before = self._most_rows
        while True:
            try:
                return work(self._most_rows)
            except RuntimeError as error:
                half = min(self._most_rows or rows, rows) // 2
                if not (half and is_out_of_memory(error)) or self.runtime.peers.size > 1:
                    self._most_rows = before
                    raise
                self._most_rows = half

    def _with_last_part(self, layer: Layer) -> Iterator[Layer]:
        """The layer, then its last part, for a head that is used through another method."""
        yield layer
        parts = roles.children(self.modules, layer.path)
        if parts and layer.path and not layer.read_input and not layer.route:
            yield replace(layer, path=parts[-1])


class _RouteError(Exception):
    """The route itself raised, as a wrong guess does."""

    def __init__(self, error: Exception) -> None:
        self.error = error
