"""Try the ways to slice the trace and to feed the route, until one route is verified."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from uniformity_monitor._data.layout import ViewPath
from uniformity_monitor._data.views import count_rows, main_tensor, take_rows
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.traced import TracedLayer, by_traced_route
from uniformity_monitor._locate import operations
from uniformity_monitor._locate.binding import Binding
from uniformity_monitor._locate.feeds import Feed, expected_moments
from uniformity_monitor._locate.masks import PADDING_WORDS
from uniformity_monitor._locate.reference import Reference
from uniformity_monitor._locate.slicing import SliceOptions, TraceSlice
from uniformity_monitor._locate.targets import Target
from uniformity_monitor._locate.trace import Value, inputs_of
from uniformity_monitor._locate.trials import SliceRun, Trials
from uniformity_monitor._locate.verifier import RouteVerifier
from uniformity_monitor._torch import roles
from uniformity_monitor._torch.containers import is_graph, outline

OUTPUTS_DIFFER = "it gives other embeddings than training's own call does"
STILL_RANDOM = "it draws random numbers in eval mode too"
_AMBIGUOUS_INPUT = "another entry of the batch could be its input"
_FROZEN_NUMBER = (
    "the step computes with a number from its batch, which the route may keep as it first was: "
    "set forward= if that matters"
)


@dataclass(frozen=True)
class SearchResult:
    located: dict[str, TracedLayer]
    binding: Binding | None = None
    is_final: bool = False
    """Whether no other way to feed the routes could do better."""
    takes_second_view: bool = True
    """Whether the routes also run on the held-out batch's second view, if it has one."""

    @property
    def layout(self) -> list[ViewPath] | None:
        return self.binding.layout if self.binding else None

    @property
    def score(self) -> tuple[int, int, int, bool]:
        verdicts = [each.awaits_varied_rows or each.verified for each in self.located.values()]
        accepted = len(verdicts) - verdicts.count(False)
        return accepted, verdicts.count(True), len(verdicts), self.takes_second_view


@dataclass(frozen=True)
class Search:
    trials: Trials
    targets: Sequence[Target]
    reference: Reference

    def best(self, feeds: Iterator[Feed]) -> SearchResult:
        best = SearchResult({})
        for feed in feeds:
            found = self._search_with(feed)
            if found.is_final:
                return found
            best = max(best, found, key=lambda each: each.score)
        return best

    def _search_with(self, feed: Feed) -> SearchResult:
        """Search with one feed. Prefer one route for all layers, since each route costs a pass."""
        located: dict[str, TracedLayer] = {}
        accepted: set[str] = set()
        singles = [[target] for target in self.targets] if len(self.targets) > 1 else []
        for group in [self.targets, *singles]:
            for options in self._slice_options(feed.binding):
                waiting = [target for target in group if target.layer.name not in accepted]
                if not waiting:
                    break
                for name, each in self._try_slice(waiting, options, feed).items():
                    if each.verified is not False:
                        located[name] = each
                        accepted.add(name)
                    located.setdefault(name, each)
        is_final = len(accepted) == len(self.targets) and feed.verified is True
        if feed.verified is not True:
            for name in accepted:
                located[name] = replace(
                    located[name],
                    verified=feed.verified,
                    doubt=feed.doubt,
                    awaits_varied_rows=False,
                )
        takes_second_view = self._takes_second_view(located, feed.binding)
        return SearchResult(
            located, feed.binding, is_final and takes_second_view, takes_second_view
        )

    def _takes_second_view(self, located: Mapping[str, TracedLayer], binding: Binding) -> bool:
        """Return whether the routes run on the second view, which may be a crop or actions."""
        second = binding.second_view
        is_unlike = second is not None and outline(second) != outline(binding.held_out)
        if not self.trials.agree(is_unlike):
            return True
        return all(
            self.trials.can_run_by_trace(layers, route, second)
            for route, layers in by_traced_route(located.values())
        )

    def _slice_options(self, binding: Binding) -> Iterator[SliceOptions]:
        """Yield slice options, first those that run each sample once, without joining views."""
        base = replace(self.reference.run.options, given=binding.entries, omits_missing=True)
        values = self.reference.run.trace_slice.needed
        moves_rows = [value for value in values if operations.with_all_rows(value)]
        joining = {
            c for v in moves_rows if v.node and _joins_views(v, binding) for c in v.node.calls()
        }
        if joining - base.inlined and not any(call.is_leaf_module for call in joining):
            yield replace(base, inlined=base.inlined | joining, keeps_rows=False)
        yield replace(base, keeps_rows=False)
        if moves_rows:
            yield base

    def _try_slice(
        self, targets: list[Target], options: SliceOptions, feed: Feed
    ) -> dict[str, TracedLayer]:
        trials, views = self.trials, in_training_chunks(feed.views, self.reference)
        run = trials.run_slice(targets, options, views[0])
        if run is None or not run.route.inputs:
            return {}
        layers = [target.layer for target in targets]
        references = {name: [output] for name, output in self.reference.run.outputs.items()}
        verifier = RouteVerifier(trials, references)
        matched = verifier.matching(run.route, layers, views, run.outputs)
        arrangements = verifier.arrangements(run.route, layers, views[0], run.outputs)
        located = {}
        for target in targets:
            name = target.layer.name
            layer = replace(target.layer, arrangement=arrangements.get(name))
            matches = name in matched and name in arrangements
            verdict = self._verdict(layer, run, feed, matches=matches)
            keys = (feed.binding.entries.get(value) for value in inputs_of(target.value))
            located[name] = replace(
                verifier.unless_constant(verdict),
                inlined_sites=frozenset(call.site for call in run.options.inlined),
                entries=tuple(dict.fromkeys(entry.key for entry in keys if entry)),
            )
        return self._on_held_out(located, targets, run, feed)

    def _verdict(self, layer: Layer, run: SliceRun, feed: Feed, *, matches: bool) -> TracedLayer:
        if layer.name in self.reference.random:
            return TracedLayer(layer, doubt=STILL_RANDOM, is_random=True)
        if matches:
            doubt = _FROZEN_NUMBER if run.trace_slice.freezes_a_number() else ""
            doubt = _AMBIGUOUS_INPUT if feed.binding.is_doubtful else doubt
            expected = expected_moments(feed, run.trace_slice, self.trials.trace)
            return TracedLayer(layer, None, None if doubt else True, doubt, expected=expected)
        if not run.trace_slice.left_out:
            return TracedLayer(layer, verified=False, doubt=OUTPUTS_DIFFER)
        call, name, _ = run.trace_slice.left_out[0]
        module = f"`{call.path}`" if call.path else "the model"
        if all(_hides_patches(each, value, feed) for _, each, value in run.trace_slice.left_out):
            return TracedLayer(layer, doubt=f"it gives {module} whole images, without its `{name}`")
        doubt = f"training gives {module} its `{name}`, which the view lacks"
        return TracedLayer(layer, verified=False, doubt=doubt)

    def _on_held_out(
        self, located: dict[str, TracedLayer], targets: list[Target], run: SliceRun, feed: Feed
    ) -> dict[str, TracedLayer]:
        """Give the layers that were not rejected a route, which must run on the held-out view."""
        accepted = [t for t in targets if located[t.layer.name].verified is not False] or targets
        route = TraceSlice(self.trials.trace, accepted, run.options).route()
        binding, graphs = feed.binding, count_rows(feed.views[0]) * is_graph(feed.views[0])
        route = replace(route, graphs=graphs, is_doubtful=binding.is_doubtful)
        kept = [located[target.layer.name] for target in accepted]
        layers = [each.layer for each in kept]
        if self.trials.can_run_by_trace(layers, route, binding.held_out):
            return {each.layer.name: replace(each, route=route) for each in kept}
        doubt = f"training's route cannot take the held-out view, {outline(binding.held_out)}"
        return {layer.name: TracedLayer(layer, verified=False, doubt=doubt) for layer in layers}


def in_training_chunks(views: Sequence[Any], reference: Reference) -> list[Any]:
    """Return each view's first and last chunks, if training used chunks, as cached losses do."""
    given = (
        v
        for call in reference.run.trace_slice.calls
        for v in call.inputs.values()
        if v.from_samples
    )
    most = max((value.shape[0] for value in given if value.ndim > 1), default=0)
    pieces = slice(most), slice(-most, None)
    return [
        piece
        for view in views
        for piece in (
            [take_rows(view, p) for p in pieces] if 1 < most < count_rows(view) else [view]
        )
    ]


def _joins_views(value: Value, binding: Binding) -> bool:
    """Return whether the value concatenates tensors that all come from the same view."""
    entries = [binding.entries.get(each) for each in inputs_of(value)]
    is_a_join = value.node is not None and value.node.name in operations.JOINS
    return is_a_join and len(entries) > len({entry and entry.key for entry in entries})


def _hides_patches(name: str, value: Value, feed: Feed) -> bool:
    """Return whether the argument says which parts of an image to hide, and is no padding mask."""
    main = main_tensor(feed.views[0])
    is_an_image = main is not None and main.is_floating_point() and main.ndim > 3
    return (
        is_an_image
        and value.ndim > 1
        and not value.is_float
        and not roles.words(name) & PADDING_WORDS
    )
