"""A view in, each layer's embeddings out."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from uniformity_monitor._core.errors import is_out_of_memory
from uniformity_monitor._data.batch import Batch
from uniformity_monitor._data.views import MASK_KEY, count_rows, take_rows
from uniformity_monitor._embed.bounds import BoundsGuard
from uniformity_monitor._embed.dropout import dropping
from uniformity_monitor._embed.grabs import grabbed, hearing, noting_masks
from uniformity_monitor._embed.outputs import Pool, Rows, to_rows, to_tokens
from uniformity_monitor._embed.route import USERS_FORWARD, CutRoute, PlainRoute, Route
from uniformity_monitor._embed.some_tokens import some_tokens
from uniformity_monitor._embed.wording import route_text
from uniformity_monitor._isolation.isolated import isolated, unfused
from uniformity_monitor._isolation.randomness import seed
from uniformity_monitor._locate.layers import Layer
from uniformity_monitor._measure.samples import padded
from uniformity_monitor._measure.similarity import ByTokens, Similarity
from uniformity_monitor._torch import roles
from uniformity_monitor._torch._compat import is_compiled
from uniformity_monitor._torch.containers import cloned
from uniformity_monitor._torch.runtime import Runtime
from uniformity_monitor._torch.taps import call_within

_MODEL_SEED = 0x0DE1_0000

_T = TypeVar("_T")

SecondView = Literal["given", "dropout", "none"]

Embedded = dict[str, Tensor]
"""Each layer's rows."""
Unpooled = list[tuple[str, Tensor]]
"""Layers' names, each with a few tokens of some samples."""


@dataclass(frozen=True)
class Reached:
    """A layer, the route that runs it, and what it gave."""

    layer: Layer
    route: Route
    width: int
    note: str
    is_by_sample: bool


def by_route(reached: Iterable[Reached]) -> list[tuple[Route, list[Layer]]]:
    """Each route once, with the layers that it runs."""
    routes: dict[int, tuple[Route, list[Layer]]] = {}
    for each in reached:
        routes.setdefault(id(each.route), (each.route, []))[1].append(each.layer)
    return list(routes.values())


class Embedder:
    """Runs the layers that have been reached, in as few calls as it can."""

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
        self.second_view: SecondView = "given"
        self.modules = roles.named_modules(model)
        self.reached: dict[str, Reached] = {}
        self.spare = Batch([])
        """With several ranks, a batch to run for show when this rank has none left."""
        self.similarities: dict[str, Similarity] = {}
        """What each reached layer's quality is measured by."""
        self.tower_parts: dict[str, tuple[str, ...]] = {}
        """The entries of a view that each tower reads."""
        self.narrowest: int | None = None
        """The first columns that are an embedding of their own, as under a Matryoshka loss."""
        self.autocast: torch.dtype | None = None
        """The precision that the model is run at, if it does not run without autocast."""
        self.users_route: PlainRoute | None = None
        if forward is not None:
            text = getattr(forward, "route_text", USERS_FORWARD)
            self.users_route = PlainRoute(text, partial(forward, model))
        self.most_rows: int | None = None
        """Larger batches are run in parts."""
        self.rows_that_failed = 0
        """Those of the latest run that had no memory."""
        self.tried_routes: set[Route] = set()
        """Those that have run a whole pass, so that even a guess has its indices in range."""
        self._augment = augment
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
        with isolated(self.model, self.runtime.device, self.runtime.sharded_root):
            self.refresh()
            yield

    def seed(self, number: int) -> None:
        """Fix whatever the model draws for the batch of this number."""
        seed(_MODEL_SEED + number, self.runtime.device)

    def embed(
        self, batch: Batch, *, tokens: bool = False, unpooled: Unpooled | None = None
    ) -> tuple[Embedded, list[Embedded]]:
        """The kept samples' rows in the first view, and in a pair of views if there is one.

        With `tokens`, a layer that is scored by its tokens gives those. `unpooled` is filled from
        the first view.
        """
        self.seed(batch.number)
        clean, *others = batch.views
        embed = partial(self._embed, keep=batch.keep, tokens=tokens)
        if self._augment is None:
            first = embed(clean, unpooled=unpooled)
            if self.second_view == "dropout":
                with dropping(self.model):
                    return first, [embed(clean) for _ in range(2)]
            paired = others and self.second_view == "given"
            return first, [first, embed(others[0])] if paired else []
        copies = [self._augment(cloned(clean)) for _ in range(2)]
        return embed(clean, unpooled=unpooled), list(map(embed, copies))

    def embed_rivals(self, batch: Batch) -> list[Embedded]:
        return [self._embed(rival, batch.keep, tokens=True) for rival in batch.rivals]

    @property
    def compares_given_views(self) -> bool:
        """Whether a pair is a batch's own two views, and not two copies of the first."""
        return self._augment is None and self.second_view == "given"

    def narrowed(self) -> dict[str, str]:
        """For each layer that is wider than the narrowest, the name of its first columns."""
        width = self.narrowest
        wider = [name for name, each in self.reached.items() if width and each.width > width]
        return {name: f"{name}_{width}" for name in wider}

    def has_a_row_a_sample(self, name: str) -> bool:
        """Whether two views' rows correspond. Their tokens or nodes need not."""
        return self.reached[name].is_by_sample

    def rows(self, layer: Layer, output: Any, view: Any, keep: Any) -> Rows:
        return to_rows(output, layer, self.pools.get(layer.name), self._own(layer, view), keep)

    def unpooled(self, layer: Layer, output: Any, view: Any, keep: Any) -> Unpooled:
        """Nothing, if the layer gives flat rows."""
        tokens = some_tokens(
            output, layer, self.pools.get(layer.name), self._own(layer, view), keep
        )
        return [] if tokens is None else [(layer.name, tokens)]

    def text_of(self, route: Route, name: str) -> str:
        return route_text(route, name, self.users_route.text if self.users_route else "")

    def run(
        self, route: Route, layers: Sequence[Layer], view: Any, *, is_a_trial: bool = False
    ) -> dict[str, Any]:
        """What each layer gives on the route, if that runs it."""
        root = self.runtime.sharded_root
        with self._noting_no_memory(view), self.runtime.context(), ExitStack() as stack:
            if self.autocast:
                stack.enter_context(torch.autocast(self.runtime.device.type, self.autocast))
            # A copy, since the model may write to its input and the user may keep the batch.
            own = cloned(view)
            # The fused path runs none of a block's parts, and heeds only CUDA's autocast.
            if torch.is_autocast_enabled("cpu") or any(map(self._is_in_a_fused_block, layers)):
                stack.enter_context(unfused())
            if is_a_trial or (route.is_doubtful and route not in self.tried_routes):
                stack.enter_context(BoundsGuard())
            for layer in layers if self.pair else ():
                owners = roles.owners(layer.path) if layer.path else []
                self._masks[layer.name] = stack.enter_context(noting_masks(self.modules, owners))
            if isinstance(route, CutRoute):
                forward = self.users_route.run if self.users_route else None
                # A sharded model must finish each forward pass.
                work = partial(
                    route.run,
                    self.modules,
                    forward=forward,
                    device=self.runtime.device,
                    may_stop=root is None,
                )
                return self._call(work, own)
            return self._run_plainly(route, layers, own)

    @contextmanager
    def _noting_no_memory(self, view: Any) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.rows_that_failed = (
                count_rows(view) if is_out_of_memory(error) and view is not None else 0
            )
            raise

    def _is_in_a_fused_block(self, layer: Layer) -> bool:
        return isinstance(self.modules.get(roles.parent(layer.path)), nn.TransformerEncoderLayer)

    def _run_plainly(self, route: PlainRoute, layers: Sequence[Layer], view: Any) -> dict[str, Any]:
        # The user's function says what the model's own output is.
        returning = {
            each.name for each in layers if each.is_own_output and route is self.users_route
        }
        addresses = {each.name: each.address for each in layers if each.name not in returning}
        work = partial(self._call, route.run, view)
        found, returned = grabbed(work, addresses, self.modules, may_stop=False)
        return found | dict.fromkeys(returning, returned)

    def _call(self, function: Callable[[Any], _T], view: Any) -> _T:
        root = self.runtime.sharded_root
        return function(view) if root is None else call_within(root, self.model, function, view)

    def _own(self, layer: Layer, view: Any) -> Any:
        """The view as far as pooling needs it: for a tower, its own mask."""
        masks = [m for m in self._masks.get(layer.name, ()) if len(m) == count_rows(view)]
        return {MASK_KEY: masks[-1]} if masks else view

    def _scored(self, layer: Layer, output: Any, view: Any, keep: Any) -> Tensor | None:
        """The layer's tokens, if it is scored by those and the user has named no pooling."""
        by_tokens = isinstance(self.similarities.get(layer.name), ByTokens)
        if not by_tokens or self.pools.get(layer.name):
            return None
        return to_tokens(output, layer, self._own(layer, view), keep)

    def _embed(
        self, view: Any, keep: slice | list[int], *, tokens: bool, unpooled: Unpooled | None = None
    ) -> Embedded:
        total = count_rows(view)
        rows = _in_parts(total, self.most_rows)
        parts = [take_rows(view, slice(own[0], own[-1] + 1)) for own in rows if len(rows) > 1]
        if not parts or count_rows(parts[0]) == total:
            return self._embed_whole(view, keep, tokens, unpooled)
        kept = np.arange(total)[keep]
        embedded = [
            self._embed_whole(part, np.flatnonzero(np.isin(own, kept)).tolist(), tokens, unpooled)
            for part, own in zip(parts, rows, strict=True)
        ]
        return {name: padded([each[name] for each in embedded]) for name in embedded[0]}

    @contextmanager
    def _hearing_tokens(
        self, layers: Sequence[Layer], view: Any, keep: Any, unpooled: Unpooled | None
    ) -> Iterator[None]:
        """Where the model does the pooling, its tokens pass by on the way to the layer."""

        def hear(layer: Layer, output: Any) -> None:
            assert unpooled is not None
            unpooled.extend(
                (name, z.clone()) for name, z in self.unpooled(layer, output, view, keep)
            )

        earlier = [e.pooled_from for e in layers if e.pooled_from and not self.reached[e.name].note]
        # A tap would make a compiled model recompile.
        is_heard = earlier and unpooled is not None and not self.is_compiled()
        with ExitStack() as stack:
            for layer in earlier if is_heard else ():
                stack.enter_context(hearing(self.modules, layer.address, partial(hear, layer)))
            yield

    def _embed_whole(
        self, view: Any, keep: Any, tokens: bool, unpooled: Unpooled | None
    ) -> Embedded:
        embeddings = {}
        for route, layers in by_route(self.reached.values()):
            with self._hearing_tokens(layers, view, keep, unpooled):
                outputs = self.run(route, layers, view)
            for layer in layers:
                if layer.name not in outputs:
                    raise RuntimeError(f"{self.text_of(route, layer.name)} no longer runs {layer}.")
                given = layer, outputs[layer.name], view, keep
                with self._noting_no_memory(view):
                    scored = self._scored(*given) if tokens else None
                    embeddings[layer.name] = self.rows(*given)[0] if scored is None else scored
                    if unpooled is not None:
                        unpooled += self.unpooled(*given)
        return embeddings


def _in_parts(total: int, most: int | None) -> list[np.ndarray]:
    """Of about one size, and with no single row left over, which many models cannot take."""
    parts = math.ceil(total / most) if most else 1
    return np.array_split(np.arange(total), max(parts if most == 1 else min(parts, total // 2), 1))
