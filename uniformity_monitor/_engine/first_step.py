"""One observed training step, from its batch to what it shows of each layer."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from uniformity_monitor._base.errors import UnsettledError
from uniformity_monitor._capture.data.batch import Reader
from uniformity_monitor._capture.containers import map_tensors
from uniformity_monitor._capture.run.embedder import Embedder
from uniformity_monitor._capture.locate.layers import Layer, named_layer
from uniformity_monitor._capture.data.layout import Place, possible_inputs
from uniformity_monitor._capture.isolation.randomness import preserved_rng
from uniformity_monitor._capture.step.choice import choose_layer, locate
from uniformity_monitor._capture.step.likeness import distance
from uniformity_monitor._capture.step.observer import ROWS, Observer
from uniformity_monitor._capture.step.trace import Call, Trace
from uniformity_monitor._capture.step.wiring import Wiring
from uniformity_monitor._capture.data.views import are_equal, main_tensor, take_rows
from uniformity_monitor._engine.settings import Settings
from uniformity_monitor._engine.verification import Verdict, rebuilt_view, verify

_MOST_PARTS = 16


@dataclass(frozen=True)
class Lesson:
    verdicts: dict[str, Verdict]
    layout: list[Place] | None = None
    """Where training took the first layer's input from, if that is not the first view."""
    twice: bool = False
    """Whether training ran each sample twice as it was, so that only dropout makes its views."""
    rows: int = 0
    """The samples of the step's batch times their views, if it was seen."""


class FirstStep:
    """Its taps are on from its construction."""

    def __init__(self, embedder: Embedder, settings: Settings, raw: Any, *, graphs: bool) -> None:
        """`raw` is the step's batch. Without it, the taps wait for a backward pass."""
        self._embedder, self._settings = embedder, settings
        self._views: list[Any] = []
        self._parts: dict[Place, Any] = {}
        self._samples = 0
        if raw is not None:
            with preserved_rng(embedder.runtime.device):
                self._keep_rows(raw, replace(settings.reader(), labels=False))
        embedder.refresh()
        self._named = {
            name: named_layer(name, path, embedder.modules)
            for name, path in settings.layers.items()
            if path is not None
        }
        paths = [layer.path for layer in self._named.values()]
        self.observer = Observer(embedder.model, paths, graphs=graphs, until_backward=raw is None)

    def find_layers(self, trace: Trace, guessed: dict[str, Layer]) -> dict[str, Layer]:
        """The layers that the step ran. `guessed` serves where it showed nothing."""
        found = {}
        for name in self._settings.layers:
            layer = self._named.get(name) or self._chosen(name, trace, guessed.get(name))
            if layer and locate(layer, trace):
                found[name] = layer
        return found

    def conclude(self, guessed: dict[str, Layer], held_out_view: Any) -> Lesson:
        """All ranks call this together."""
        trace, embedder = self.observer.stop(), self._embedder
        peers = embedder.runtime.peers

        def own_layers() -> dict[str, Layer]:
            if self.observer.fault:
                raise self.observer.fault
            return self.find_layers(trace, guessed)

        layers = peers.everyone(own_layers)[0]
        anchors = {
            name: found[1] for name, each in layers.items() if (found := locate(each, trace))
        }
        place = peers.from_rank_zero(lambda: self._true_input(trace, list(anchors.values())))
        views = [self._parts[place]] if place in self._parts else self._views
        usable = peers.everyone(lambda: len(views) * self._is_like(held_out_view))
        if not min(usable) or len(set(usable)) > 1:
            view = _first_rows(held_out_view)
            views = [view if embedder.pair else rebuilt_view(view, trace)]
        verdicts: dict[str, Verdict] = {}
        # The last layer first, since its route may serve the others.
        order = peers.from_rank_zero(lambda: sorted(anchors, key=lambda name: -anchors[name].end))
        for name in order:
            shared = [v.layer.route for v in verdicts.values() if v.verified and v.layer.route]
            with embedder.isolated():
                own = verify(embedder, trace, layers[name], views, shared)
            verdicts[name] = peers.from_rank_zero(partial(_on_host, own))
        twice = peers.from_rank_zero(
            lambda: any(self._runs_twice(trace, call, views[0]) for call in anchors.values())
        )
        twice = twice and not embedder.pair
        rows = self._samples * max(len(self._views), 1 + twice)
        return Lesson(verdicts, [place] if place else None, twice, rows)

    def _runs_twice(self, trace: Trace, anchor: Call, view: Any) -> bool:
        entry = Wiring(trace, anchor, view).first_of_chain()
        inputs = [c.main_input for c in trace.calls if c.site == entry.site and c.trains]
        first, *others = inputs or [None]
        if first is None or first.rows is None or first.computed:
            return False
        if others:
            return others[0] is not None and are_equal(first.rows, others[0].rows)
        # Tokens that were stacked for one pass have seldom been augmented on the way.
        return not first.dtype.is_floating_point and first.shape[0] == 2 * self._samples

    def _is_like(self, held_out_view: Any) -> bool:
        """Whether a route that takes the step's view would take the held-out one."""
        return bool(self._views) and _form(self._views[0]) == _form(held_out_view)

    def _chosen(self, name: str, trace: Trace, guess: Layer | None) -> Layer | None:
        try:
            chosen = choose_layer(name, trace)
        except UnsettledError:
            if guess is None:
                raise
            return guess
        if guess is None or chosen is None:
            return chosen or guess
        # Names may know of a projector inside a compiled module, where the trace cannot see.
        located = locate(guess, trace)
        unseen = located and not trace.within(guess.path) and not guess.note
        return guess if unseen else chosen

    def _keep_rows(self, raw: Any, reader: Reader) -> None:
        try:
            batch = reader(raw)
            self._views, self._samples = [_first_rows(view) for view in batch.views], batch.rows
        except Exception:
            # views= was written for the held-out batches, and training's may have another form.
            return
        if reader.layout and reader.gathers:
            places = list(possible_inputs(raw))[:_MOST_PARTS]
            self._parts = dict(zip(reader.layout, self._views, strict=True))
            self._parts |= {p: _first_rows(p.read(raw)) for p in places if p not in self._parts}

    def _true_input(self, trace: Trace, anchors: list[Call]) -> Place | None:
        """The part of the batch that feeds the layer, if the first view feeds another network."""
        if not self._parts or not anchors or not anchors[0].trains:
            return None
        entry = Wiring(trace, anchors[0], self._views[0]).first_of_chain()
        own = [call for call in trace.calls if call.site == entry.site]
        first, *others = self._parts
        if any(self._feeds(first, call) for call in own):
            return None
        elsewhere = [c for c in trace.calls if c.trains and c.path and trace.has_weights(c)]
        is_a_view = len(self._views) > 1 and not any(self._feeds(first, c) for c in elsewhere)
        fed = [place for place in others if self._feeds(place, entry)]
        return None if not fed or (is_a_view and fed[0] == others[0]) else fed[0]

    def _feeds(self, place: Place, call: Call) -> bool:
        ours, theirs = main_tensor(self._parts[place]), call.main_input
        if ours is None or ours.is_nested or theirs is None or theirs.rows is None:
            return False
        return distance(ours[:1].flatten()[None], theirs.rows[:1].flatten()[None]) <= 1


def _first_rows(view: Any) -> Any:
    """A copy, since the step may write to its batch."""
    return map_tensors(Tensor.clone, take_rows(view, slice(ROWS)))


def _form(view: Any) -> tuple[bool, int]:
    main = main_tensor(view)
    return isinstance(view, Tensor), 0 if main is None else main.ndim


def _on_host(verdict: Verdict) -> Verdict:
    """The verdict in a form that other ranks can take."""
    if verdict.entry is None:
        return verdict
    place, probe = verdict.entry
    moments = None if probe.moments is None else probe.moments.cpu()
    return replace(verdict, entry=(place, replace(probe, moments=moments)))
