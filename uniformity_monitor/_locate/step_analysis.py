"""Turn a trace into a TracedStep: each layer's tensor, its route, and whether that is verified."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from uniformity_monitor._core.metric_table import BACKBONE
from uniformity_monitor._data.columns import find_scores
from uniformity_monitor._data.layout import ViewPath
from uniformity_monitor._data.views import count_rows
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._embed.traced import TracedLayer, TracedStep
from uniformity_monitor._locate.feeds import Batches, Feeds
from uniformity_monitor._locate.further import allowed_dims, identity_of, source_of
from uniformity_monitor._locate.layer_targets import LayerTargets, resolve_layers
from uniformity_monitor._locate.masks import mark_python_masks
from uniformity_monitor._locate.other_passes import runs_twice
from uniformity_monitor._locate.pairs import with_pairs
from uniformity_monitor._locate.reference import Reference, reference_for
from uniformity_monitor._locate.search import Search, SearchResult
from uniformity_monitor._locate.targets import Target
from uniformity_monitor._locate.trace import Trace, inputs_of
from uniformity_monitor._locate.trials import Trials
from uniformity_monitor._locate.users_forward import by_users_forward

_NO_ROUTE = "no way was found to run it as training does"
_UNTRACED = "part of training's work on the way to it cannot be seen"
_BEST_RANK, _LEAST_USABLE_RANK = (3, True), (1, False)


@dataclass(frozen=True)
class StepAnalysis:
    """Analyses a trace while the model is isolated. Call each method on every rank."""

    trials: Trials
    batches: Batches

    def traced_step(self, layers: Mapping[str, str | None], source: str | None) -> TracedStep:
        trace, runner = self.trials.trace, self.trials.runner
        mark_python_masks(trace, runner.device)
        resolved = resolve_layers(trace, layers, runner.settings, source)
        self.trials.barrier(tuple(resolved.targets))
        if not resolved.targets:
            return TracedStep()
        targets = [options[0] for options in resolved.targets.values()]
        found = self._with_further_layers(resolved)
        found, pairing = with_pairs(self.trials, self.batches, [*targets, *resolved.further], found)
        located = {
            target.layer.name: self._described(found.located[target.layer.name], target, resolved)
            for target in (*targets, *resolved.further)
            if target.layer.name in found.located
        }
        equal_views = self.trials.agree(not runner.settings.pair and runs_twice(targets[0], trace))
        step = TracedStep(located, found.layout, equal_views, pairing=pairing)
        if resolved.towers is None or None not in layers.values():
            return step
        others = (t.layer.name for t in resolved.further if not _shares_inputs(t, targets[0]))
        if (other := next((name for name in others if name in located), None)) is None:
            return replace(step, unwatched_towers=resolved.towers)
        layout = self._with_scores(found.layout)
        return replace(step, layout=layout, towers=(targets[0].layer.name, other))

    def _with_scores(self, layout: list[ViewPath] | None) -> list[ViewPath] | None:
        """Add the column that says which rows of two towers match. Call on every rank."""
        if layout is None or len(layout) > 1:
            return layout
        raw = self.batches.held_out.raw
        own = find_scores(raw, count_rows(layout[0].read(raw)))
        return [replace(layout[0], scores=self.trials.gather("scores", own)[0])]

    def _with_further_layers(self, resolved: LayerTargets) -> SearchResult:
        """Search for all layers at once, and leave out further ones that harm the first's route."""
        first = next(iter(resolved.targets.values()))[0]
        nearby = [target for target in resolved.further if _shares_inputs(target, first)]
        names = tuple(tuple(t.layer.name for t in group) for group in (resolved.further, nearby))
        is_agreed = len(set(self.trials.gather("further layers", names))) == 1
        groups = {len(group): group for group in (resolved.further, nearby) if group and is_agreed}
        name, alone = first.layer.name, None
        for group in groups.values():
            found = SearchResult({})
            with suppress(Exception), self.trials.together():
                found = self._search(resolved, group)
            if _rank(found, name) < _BEST_RANK:
                alone = alone or self._search(resolved, [])
                if _rank(found, name) < max(_rank(alone, name), _LEAST_USABLE_RANK):
                    continue
            return self._without_unproven(found, name)
        return alone or self._search(resolved, [])

    def _search(self, resolved: LayerTargets, further: list[Target]) -> SearchResult:
        options = {**resolved.targets, **{target.layer.name: [target] for target in further}}
        if self.trials.runner.users_route:
            return SearchResult(by_users_forward(self.trials, options, self.batches))
        targets = [each[0] for each in options.values()]
        return self._search_routes(targets, has_towers=resolved.towers is not None)

    def _without_unproven(self, found: SearchResult, first: str) -> SearchResult:
        """Keep the further layers that have a sound route, or that the user's `forward=` runs."""
        located, has_forward = found.located, self.trials.runner.users_route is not None

        def is_kept(name: str, each: TracedLayer) -> bool:
            # A backbone is not worth a pass of its own.
            is_free = name != BACKBONE or each.route is located[first].route
            return has_forward or (bool(each.route) and each.verified is not False and is_free)

        kept = {
            name: each for name, each in located.items() if name == first or is_kept(name, each)
        }
        return replace(found, located=kept)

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
            if found and (found.verified or found.awaits_varied_rows):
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

    def _described(
        self, located: TracedLayer, target: Target, resolved: LayerTargets
    ) -> TracedLayer:
        """Add what the trace itself shows of the layer."""
        trace = self.trials.trace
        return replace(
            located,
            trains=trace.trains(target.call),
            can_be_hooked=target.call in trace.calls,
            source=source_of(target.value),
            identity=identity_of(target),
            allowed_dims=allowed_dims(target, resolved.choices),
        )


def analyse_step(
    trace: Trace,
    batches: Batches,
    runner: Runner,
    layers: Mapping[str, str | None],
    source: str | None = None,
) -> TracedStep:
    """Return what the traced step shows of these layers. Call on every rank.

    `source` is that of the layer that has been watched so far, if there is one.
    """
    trials = Trials(runner, trace)
    with runner.isolated(), trials.together():
        return StepAnalysis(trials, batches).traced_step(layers, source)


def _shares_inputs(target: Target, first: Target) -> bool:
    return set(inputs_of(target.value)) <= set(inputs_of(first.value))


def _rank(found: SearchResult, name: str) -> tuple[int, bool]:
    """Return a key that sorts searches by how good the layer's route is."""
    own = found.located.get(name)
    if own is None or own.verified is False:
        return 0, False
    is_proven = own.verified or own.awaits_varied_rows
    return 3 if is_proven else 2 if own.route else 1, found.takes_second_view
