"""A view in, each layer's embeddings out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from uniformity_monitor._base.errors import SetupError
from uniformity_monitor._capture import roles
from uniformity_monitor._capture._compat import is_compiled
from uniformity_monitor._capture.batch import Batch, count_rows
from uniformity_monitor._capture.containers import map_tensors, outline
from uniformity_monitor._capture.isolation import isolated, seed
from uniformity_monitor._capture.layers import Layer, list_candidates
from uniformity_monitor._capture.outputs import Pool, to_rows
from uniformity_monitor._capture.routes import Route, candidate_routes
from uniformity_monitor._capture.runtime import Runtime
from uniformity_monitor._capture.taps import call_within, tapped

_ATTEMPTS_LISTED = 4
_MODEL_SEED = 0x0DE1_0000


@dataclass(frozen=True)
class Leg:
    """One call of the model, and the layers that it runs."""

    route: Route
    layers: tuple[Layer, ...]


class Embedder:
    """Finds once how to run each layer, then runs them all in as few calls as it can."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        pools: Mapping[str, Pool],
        forward: Callable[[Any, Any], Any] | None,
        augment: Callable[[Any], Any] | None,
        runtime: Runtime,
    ) -> None:
        self.layers = tuple(layers)
        self.legs: list[Leg] = []
        self.spare = Batch([])
        """With several ranks, a batch to run for show when this rank has none left."""
        self.model = model
        self._modules = roles.named_modules(model)
        self._pools = pools
        self._augment = augment
        self._forward = forward
        self.runtime = runtime

    def refresh(self) -> None:
        """Follow modules that were replaced. Routes look them up in this same dict."""
        self._modules.update(roles.named_modules(self.model))

    def is_compiled(self) -> bool:
        return any(map(is_compiled, self.model.modules()))

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """The model may be run inside this, and nowhere else."""
        sharded = self.runtime.sharded_root is not None
        with isolated(self.model, self.runtime.device, sharded=sharded):
            self.refresh()
            yield

    def plan(self, batch: Batch) -> dict[str, tuple[int, str]]:
        """Find the routes. Returns each layer's width, and in words how it is reached."""
        view = batch.views[0]
        if self.runtime.peers.size > 1:
            self.spare = batch.on_host()
        legs: list[Leg] = []
        found: dict[str, tuple[int, str]] = {}
        for layer in self.layers:
            if layer.name in found:
                continue
            later = [o for o in self.layers if o.name not in found and o.name != layer.name]
            leg, embeddings = self._find_leg(layer, later, view)
            legs.append(leg)
            doubt = "a guess: set forward= if training differs" if leg.route.guessed else ""
            for reached in leg.layers:
                rows, note = embeddings[reached.name]
                how = filter(None, [f"d={rows.shape[1]}", note, f"by {leg.route.text}", doubt])
                found[reached.name] = rows.shape[1], f"{reached} ({', '.join(how)})"
        self.legs = legs
        return found

    def embed(self, batch: Batch) -> tuple[dict[str, Tensor], list[dict[str, Tensor]]]:
        """The first view's embeddings, and those of a pair of views if there is one."""
        seed(_MODEL_SEED + batch.number, self.runtime.device)
        clean, *others = batch.views
        if self._augment is None:
            first = self._embed(clean)
            return first, [first, self._embed(others[0])] if others else []
        copies = [self._augment(map_tensors(Tensor.clone, clean)) for _ in range(2)]
        return self._embed(clean), [self._embed(copy) for copy in copies]

    def _embed(self, view: Any) -> dict[str, Tensor]:
        embeddings = {}
        for leg in self.legs:
            calls = self._run(leg.route, leg.layers, view)
            for layer in leg.layers:
                if not calls[layer.name]:
                    raise RuntimeError(f"{leg.route.text} no longer runs {layer}.")
                embeddings[layer.name] = self.rows(layer, calls[layer.name][0])[0]
        return embeddings

    def rows(self, layer: Layer, output: Any) -> tuple[Tensor, str]:
        return to_rows(output, layer, self._pools[layer.name])

    @contextmanager
    def listening(self, layers: Sequence[Layer]) -> Iterator[dict[str, list[Any]]]:
        """The calls that each layer gets while the context lasts."""
        with ExitStack() as stack:
            yield {
                layer.name: stack.enter_context(
                    tapped(self._modules[layer.path], read_input=layer.read_input)
                )
                for layer in layers
            }

    def _run(self, route: Route, layers: Sequence[Layer], view: Any) -> dict[str, list[Any]]:
        # A copy, since the model may write to its input and the user may keep the batch.
        run = partial(route.run, map_tensors(Tensor.clone, view))
        with self.listening(layers) as calls, self.runtime.context():
            if self.runtime.sharded_root is None:
                run()
            else:
                call_within(self.runtime.sharded_root, self.model, run)
        return calls

    def _find_leg(
        self, layer: Layer, others: list[Layer], view: Any
    ) -> tuple[Leg, dict[str, tuple[Tensor, str]]]:
        attempts: dict[str, str] = {}
        cause: Exception | None = None
        for target in self._with_last_part(layer):
            for route in self._routes(layer, view):
                try:
                    calls = self._run(route, [target, *others], view)
                except Exception as error:
                    if cause is None or isinstance(cause, NotImplementedError):
                        cause = error
                    reason = str(error).strip().partition("\n")[0][:160]
                    attempts.setdefault(route.text, f"raised {type(error).__name__}: {reason}")
                    continue
                heard = [each for each in (target, *others) if calls[each.name]]
                embeddings = {each.name: self.rows(each, calls[each.name][0]) for each in heard}
                whole = [e for e in heard if len(embeddings[e.name][0]) == count_rows(view)]
                if target in whole:
                    return Leg(route, tuple(whole)), embeddings
                attempts.setdefault(
                    route.text,
                    f"gave {len(embeddings[target.name][0])} rows for {count_rows(view)} samples"
                    if target in heard
                    else "did not run it",
                )
        # A missing `forward` is usual, and must not crowd out what went wrong elsewhere.
        by_use = sorted(attempts.items(), key=lambda item: "NotImplementedError" in item[1])
        tried = [f"  {text} {result}" for text, result in by_use[:_ATTEMPTS_LISTED]]
        raise SetupError(
            f"Nothing was captured from {layer} on the view x = {outline(view)}:\n"
            + "\n".join(tried)
            + "\nSet forward= to a function that runs the layer, such as `lambda module, x: "
            "module.projector(module.backbone(x))`, or views= if x is not the model's input, "
            f"or layers= to another module. {list_candidates(self._modules)}"
        ) from cause

    def _routes(self, layer: Layer, view: Any) -> Iterator[Route]:
        if self._forward is not None:
            return iter([Route("forward=", partial(self._forward, self.model))])
        return candidate_routes(self._modules, layer.path, view, self._pools[layer.name])

    def _with_last_part(self, layer: Layer) -> Iterator[Layer]:
        """The layer, then its last part, for a head that is used through another method."""
        yield layer
        parts = roles.children(self._modules, layer.path)
        if parts and not layer.read_input:
            yield replace(layer, path=parts[-1])
