"""Turn a trace into a TracedStep: each layer's tensor, its route, and whether that is verified."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._embed.traced import TracedLayer, TracedStep
from uniformity_monitor._locate.feeds import Batches, Feeds
from uniformity_monitor._locate.layer_targets import resolve_layers
from uniformity_monitor._locate.masks import mark_python_masks
from uniformity_monitor._locate.other_passes import runs_twice
from uniformity_monitor._locate.pairs import with_pairs
from uniformity_monitor._locate.reference import Reference, reference_for
from uniformity_monitor._locate.search import Search, SearchResult
from uniformity_monitor._locate.targets import Target
from uniformity_monitor._locate.trace import Trace
from uniformity_monitor._locate.trials import Trials
from uniformity_monitor._locate.users_forward import by_users_forward

_NO_ROUTE = "no way was found to run it as training does"
_UNTRACED = "part of training's work on the way to it cannot be seen"


@dataclass(frozen=True)
class StepAnalysis:
    """Analyses a trace while the model is isolated. Call each method on every rank."""

    trials: Trials
    batches: Batches

    def traced_step(self, layers: Mapping[str, str | None]) -> TracedStep:
        trace, runner = self.trials.trace, self.trials.runner
        mark_python_masks(trace, runner.device)
        resolved = resolve_layers(trace, layers, runner.settings.pair, runner.settings.pool)
        self.trials.barrier(tuple(resolved.targets))
        if not resolved.targets:
            return TracedStep()
        targets = [options[0] for options in resolved.targets.values()]
        if runner.users_route:
            found = SearchResult(by_users_forward(self.trials, resolved.targets, self.batches))
        else:
            found = self._search_routes(targets, has_towers=resolved.towers is not None)
        found, pairing = with_pairs(self.trials, self.batches, targets, found)
        located = {
            target.layer.name: self._with_training_flags(found.located[target.layer.name], target)
            for target in targets
            if target.layer.name in found.located
        }
        equal_views = self.trials.agree(not runner.settings.pair and runs_twice(targets[0], trace))
        towers = resolved.towers if None in layers.values() else None
        return TracedStep(located, found.layout, equal_views, towers, pairing)

    def _search_routes(self, targets: list[Target], *, has_towers: bool) -> SearchResult:
        reference, seen = self._reference(targets)
        found, feeds = SearchResult({}), None
        if reference:
            feeds = Feeds(self.trials, seen, reference, self.batches, has_towers)
            found = Search(self.trials, seen, reference).best(iter(feeds))
        layout = found.layout
        views = (
            [found.binding.held_out] if found.binding and layout else self.batches.held_out.views
        )
        located = dict(found.located)
        for target in targets:
            so_far = located.get(target.layer.name)
            if so_far is None or so_far.verified is False:
                usable = feeds if target in seen and not layout else None
                pooled = self._by_a_usual_pooling(target, usable) if usable else None
                fallback = pooled or self._without_a_route(
                    target.layer, so_far, bool(usable), views
                )
                located[target.layer.name] = fallback
        return replace(found, located=located)

    def _by_a_usual_pooling(self, target: Target, feeds: Feeds) -> TracedLayer | None:
        """Try the usual poolings, as training may use what the view lacks, such as text lengths."""
        has_tokens = target.anchor.ndim > 2 and target.value.ndim == 2
        for pool in ("mean", "last", "cls", "max") if has_tokens else ():
            layer = replace(target.layer, is_derived=False, pool=pool)
            tokens = [replace(target, layer=layer, value=target.anchor)]
            ways = (feed for feed in replace(feeds, targets=tokens) if not feed.binding.layout)
            found = Search(self.trials, tokens, feeds.reference).best(ways).located.get(layer.name)
            if found and found.verified:
                return found
        return None

    def _reference(self, targets: list[Target]) -> tuple[Reference | None, list[Target]]:
        """Return a reference for all targets, or else for those that have one, and its targets."""
        reference = reference_for(self.trials, targets)
        if reference or len(targets) == 1:
            return reference, targets if reference else []
        seen = [target for target in targets if reference_for(self.trials, [target])]
        return reference_for(self.trials, seen) if seen else None, seen

    def _without_a_route(
        self, layer: Layer, so_far: TracedLayer | None, was_replayed: bool, views: Sequence[Any]
    ) -> TracedLayer:
        """Say why the layer has no verified route. A route from names may still measure it."""
        if so_far and so_far.route:
            return so_far
        step, can_run = self.batches.step, self._can_run_by_names(layer, views)
        if not can_run and (step is None or self._can_run_by_names(layer, step.views)):
            # Only the held-out batches fail, which is a mistake in the set-up.
            return TracedLayer(layer.untraced())
        if can_run and not (was_replayed or so_far):
            return TracedLayer(layer.untraced(), doubt=_UNTRACED)
        return TracedLayer(
            layer.untraced(), verified=False, doubt=so_far.doubt if so_far else _NO_ROUTE
        )

    def _can_run_by_names(self, layer: Layer, views: Sequence[Any]) -> bool:
        return bool(views) and self.trials.can_run_by_function(layer, views[0])

    def _with_training_flags(self, located: TracedLayer, target: Target) -> TracedLayer:
        trace = self.trials.trace
        return replace(
            located, trains=trace.trains(target.call), can_be_hooked=target.call in trace.calls
        )


def analyse_step(
    trace: Trace, batches: Batches, runner: Runner, layers: Mapping[str, str | None]
) -> TracedStep:
    """Return what the traced step shows of these layers. Call on every rank."""
    trials = Trials(runner, trace)
    with runner.isolated(), trials.together():
        return StepAnalysis(trials, batches).traced_step(layers)
