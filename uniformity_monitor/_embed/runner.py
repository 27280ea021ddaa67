"""Run the user's model along a route, as its framework would and in batches that fit."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._core.errors import is_out_of_memory, without_frames
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._data.views import MASK_KEY, count_rows
from uniformity_monitor._embed.bounds import BoundsGuard
from uniformity_monitor._embed.capture import mask_hooks
from uniformity_monitor._embed.layer import Layer, Modules
from uniformity_monitor._embed.outputs import Rows, to_rows
from uniformity_monitor._embed.route import FunctionRoute, Route, RouteContext
from uniformity_monitor._embed.route_steps import USERS_FORWARD
from uniformity_monitor._isolation.isolated import isolated, unfused
from uniformity_monitor._isolation.randomness import seed
from uniformity_monitor._settings import Settings
from uniformity_monitor._torch import roles
from uniformity_monitor._torch._compat import is_compiled
from uniformity_monitor._torch.containers import cloned
from uniformity_monitor._torch.hooks import Hook, Hooks, call_within
from uniformity_monitor._torch.runtime import Runtime

_MODEL_SEED = 0x0DE1_0000


class BatchLimit:
    def __init__(self) -> None:
        self.rows: int | None = None
        """Larger batches are made smaller, or else run in parts. None means no limit."""
        self._trained_rows = self._failed_rows = 0

    def reset(self, evaluated_rows: float, trained_rows: int | None = None) -> None:
        """Allow as many samples as training, or the user's own evaluation, runs at once."""
        self._trained_rows = self._trained_rows if trained_rows is None else trained_rows
        rows = max(self._trained_rows, evaluated_rows, 2)
        self.rows = int(rows) if self._trained_rows and rows < math.inf else None

    @contextmanager
    def running(self, view: Any) -> Iterator[None]:
        """Remember the size of the view if the block runs out of memory on it."""
        try:
            yield
        except RuntimeError as error:
            is_too_large = is_out_of_memory(error) and view is not None
            self._failed_rows = count_rows(view) if is_too_large else 0
            raise

    def attempts(self, peers: Peers) -> Iterator[AbstractContextManager[None]]:
        """Yield a context for each attempt at some work, until one does not run out of memory.

        The work must fail on all ranks if it fails on one. Call on every rank in `peers`.
        """
        before, is_done = self.rows, False

        @contextmanager
        def attempt() -> Iterator[None]:
            nonlocal is_done
            self._failed_rows = 0
            try:
                yield
                is_done = True
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                without_frames(error)
                failed = max(peers.all_gather(lambda: self._failed_rows))
                # An odd batch in parts of two has one part of three.
                was_not_split = failed > max(self.rows or failed, 3)
                if failed < 2 or was_not_split or self.rows == 1:
                    self.rows = before
                    raise
                self.rows = failed // 2

        while not is_done:
            yield attempt()


class LayerOutputs(dict[str, Any]):
    """The output of each layer in one run of a route, by the layer's name."""

    def __init__(self, outputs: Mapping[str, Any], masks: Mapping[str, list[Tensor]]) -> None:
        """`masks` are those that each tower was given, since the view holds both towers' inputs."""
        super().__init__(outputs)
        self._masks = masks

    def view_for(self, layer: Layer, view: Any) -> Any:
        """Return the part of the view that pooling needs, which for a tower is its own mask."""
        masks = [m for m in self._masks.get(layer.name, ()) if len(m) == count_rows(view)]
        return {MASK_KEY: masks[-1]} if masks else view


@dataclass(frozen=True)
class Runner:
    """The only object that calls the model. Call it inside `isolated()`."""

    model: nn.Module
    settings: Settings
    runtime: Runtime
    modules: Modules
    users_route: FunctionRoute | None
    autocast: torch.dtype | None = None
    """The precision to run at, for a model that does not run without autocast."""
    limit: BatchLimit = field(default_factory=BatchLimit)
    _routes_in_range: set[Route] = field(default_factory=set)

    @staticmethod
    def of(model: nn.Module, settings: Settings, runtime: Runtime) -> "Runner":
        users_route = None
        if forward := settings.forward:
            text = getattr(forward, "route_text", USERS_FORWARD)
            users_route = FunctionRoute(text, partial(forward, model))
        return Runner(model, settings, runtime, roles.named_modules(model), users_route)

    @property
    def peers(self) -> Peers:
        return self.runtime.peers

    @property
    def device(self) -> torch.device:
        return self.runtime.device

    @property
    def is_compiled(self) -> bool:
        return any(map(is_compiled, self.model.modules()))

    def refresh_modules(self) -> None:
        """Follow modules that the user has replaced. Routes look them up in this same dict."""
        self.modules.update(roles.named_modules(self.model))

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Put the model in eval mode, and undo whatever the block changes in it."""
        with isolated(self.model, self.device, self.runtime.sharded_root):
            self.refresh_modules()
            yield

    def seed(self, number: int) -> None:
        """Fix the random numbers that the model draws for the batch of this number."""
        seed(_MODEL_SEED + number, self.device)

    def skip_bounds_checks(self, routes: Iterable[Route]) -> None:
        """Stop checking the indices of these routes, which have run a whole pass."""
        self._routes_in_range.update(routes)

    def run_with_hooks(
        self,
        route: Route,
        layers: Sequence[Layer],
        view: Any,
        hooks: Sequence[Hook] = (),
        *,
        check_bounds: bool = False,
    ) -> LayerOutputs:
        """Run the route on the view with the hooks attached, and return the layers' outputs."""
        root, modules = self.runtime.sharded_root, self.modules
        # A sharded model must finish each forward pass.
        context = RouteContext(modules, self.device, self.users_route, may_stop=root is None)
        masks: dict[str, list[Tensor]] = {}
        for layer in layers if self.settings.pair else ():
            owners = [modules[path] for path in roles.ancestor_paths(layer.path) if layer.path]
            hooks = [*hooks, *mask_hooks(owners, masks.setdefault(layer.name, []))]
        with (
            self.limit.running(view),
            self.runtime.forward_context(),
            Hooks(hooks),
            ExitStack() as stack,
        ):
            if self.autocast:
                stack.enter_context(torch.autocast(self.device.type, self.autocast))
            # The model may write to its input, and the user may keep the batch.
            own = cloned(view)
            # The fused path runs none of a block's parts, and heeds only CUDA's autocast.
            if torch.is_autocast_enabled("cpu") or any(map(self._is_in_a_fused_block, layers)):
                stack.enter_context(unfused())
            if check_bounds or (route.is_doubtful and route not in self._routes_in_range):
                stack.enter_context(BoundsGuard())
            run = partial(route.run, context, layers)
            outputs = run(own) if root is None else call_within(root, self.model, run, own)
        return LayerOutputs(outputs, masks)

    def pooled(
        self, layer: Layer, outputs: LayerOutputs, view: Any, keep: Any = slice(None)
    ) -> Rows:
        """Return the layer's embeddings of the samples in `keep`, pooled as `pool=` says."""
        pool = self.settings.pool.get(layer.name)
        return to_rows(outputs[layer.name], layer, pool, outputs.view_for(layer, view), keep)

    def _is_in_a_fused_block(self, layer: Layer) -> bool:
        return isinstance(self.modules.get(roles.parent(layer.path)), nn.TransformerEncoderLayer)
