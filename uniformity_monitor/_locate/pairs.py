"""Make a check's pairs as a traced step makes its own: from columns, or by augmenting.

Each rank studies its own step alone. The ranks then agree, and try the result on held-out data.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from uniformity_monitor._data.layout import ViewPath, find_layout
from uniformity_monitor._data.views import are_equal, count_rows, main_tensor
from uniformity_monitor._embed.augmentation import Pairing
from uniformity_monitor._embed.traced import by_traced_route
from uniformity_monitor._locate.augmented_pairs import AugmentationSearch
from uniformity_monitor._locate.binding import input_entries
from uniformity_monitor._locate.feeds import Batches, Feeds
from uniformity_monitor._locate.held_out_columns import HeldOutColumns, are_related
from uniformity_monitor._locate.loss_probe import or_none
from uniformity_monitor._locate.reference import Reference, reference_for
from uniformity_monitor._locate.row_origins import SOURCE, RowOrigins
from uniformity_monitor._locate.search import Search, SearchResult
from uniformity_monitor._locate.targets import Target
from uniformity_monitor._locate.trace import Call, ancestors, inputs_of
from uniformity_monitor._locate.trained_pairs import PairFinder
from uniformity_monitor._locate.trials import Trials

Layout = list[ViewPath]

_UNPAIRED = "training does not pair the rows of its columns"


def with_pairs(
    trials: Trials, batches: Batches, targets: Sequence[Target], found: SearchResult
) -> tuple[SearchResult, Pairing]:
    """Return the routes with a layout that holds the first target's pairs. Call on every rank."""
    settings = trials.runner.settings
    targets = [target for target in targets if target.layer.name in found.located]
    if not targets or settings.pair or settings.forward or settings.augment is not None:
        return found, Pairing()
    # Pairs are never worth a route. An error on one rank is raised on all, so all go on alike.
    with suppress(Exception), trials.together():
        return _with_pairs(trials, batches, targets, found)
    return found, Pairing()


def _with_pairs(
    trials: Trials, batches: Batches, targets: Sequence[Target], found: SearchResult
) -> tuple[SearchResult, Pairing]:
    finder = PairFinder(RowOrigins(trials.trace), trials.runner, targets[0].value)
    search = _ColumnSearch(trials, batches, targets, finder)
    if batches.may_gather and (paired := search.best(found)):
        return paired
    has_one_view = trials.agree(len(found.layout or batches.held_out.views) == 1)
    if not (has_one_view and _is_routed(found, targets[0])):
        return found, Pairing()
    assert found.binding is not None
    return found, AugmentationSearch(trials, targets, found.located, found.binding, finder).best()


@dataclass(frozen=True, eq=False)
class _ColumnSearch:
    trials: Trials
    batches: Batches
    targets: Sequence[Target]
    finder: PairFinder

    def best(self, found: SearchResult) -> tuple[SearchResult, Pairing] | None:
        """Return None if the usual layout stands, as it is right or no other can be run."""
        shared = or_none(self._calls_with_several_columns) or set()
        grid = or_none(lambda: self.finder.origins.grids[self.targets[0].value])
        is_joined = bool(shared) and grid is not None and len(set(grid[..., SOURCE].flat)) > 1
        # A call that is given several columns is kept whole if it also runs on one of them.
        layout = None if self.trials.agree(is_joined) else self._layout_for(found)
        is_new = layout is None and self.trials.agree(bool(shared and or_none(self._has_pairs)))
        if is_new:
            found = self._inside(shared, found)
            layout = self._layout_for(found)
        if layout is None or found.binding is None:
            return None
        is_usual = self.trials.agree(bool(or_none(lambda: self._is_usual(layout, found))))
        is_in_use = self._layout_in_use(found) == or_none(lambda: self._usual_layout(found))
        if is_usual and self.trials.agree(is_in_use):
            return (found, Pairing()) if is_new else None
        found = replace(found, binding=replace(found.binding, layout=layout))
        if len(layout) == 1:
            return found, Pairing(_UNPAIRED)
        return found, Pairing(f"{layout[0]} and {layout[1]}, which training pairs", is_paired=True)

    def _layout_for(self, found: SearchResult) -> Layout | None:
        """Return a layout that the routes run on. Call on every rank."""
        if not _is_routed(found, self.targets[0]):
            return None
        proposals = self.trials.gather("columns", or_none(lambda: self._own_layout(found)))
        paired = [each for each in proposals if each and len(each) > 1]
        layout = paired[0] if paired else proposals[0] if all(proposals) else None
        if layout is None:
            return None
        if self.trials.agree(layout == self._layout_in_use(found)):
            return layout
        views = or_none(lambda: self._views(layout)) or []
        if not self.trials.agree(len(set(map(count_rows, views))) == 1):
            return None
        # Further negatives are in the form of the first.
        runs = (
            self.trials.can_run_by_trace(layers, route, view)
            for route, layers in by_traced_route(found.located.values())
            for view in views[:3]
        )
        return layout if all(runs) else None

    def _own_layout(self, found: SearchResult) -> Layout | None:
        assert found.binding is not None
        target, origins, first = self.targets[0], self.finder.origins, self._layout_in_use(found)[0]
        entries = input_entries(found.binding)
        source = origins.values[origins.grids[target.value][0, 0, SOURCE]]
        needed = [entries[value].key for value in inputs_of(target.value) if value in entries]
        others = {c.source for c in self.finder.inputs if c.source is not source}
        if others & set(inputs_of(target.value)):
            # The columns are joined, and the route starts from the first alone.
            route = found.located[target.layer.name].route
            needed = [entry.key for entry in route.inputs.values()] if route else []
        raw = self.batches.held_out.raw
        columns = HeldOutColumns(self.trials.trace, raw, first, entries[source].key, needed)
        pairs = self.finder.columns(columns.folds(source))
        if pairs is None or pairs.positive:
            return columns.layout(pairs) if pairs else None
        usual = self._usual_layout(found)
        mains = list(map(main_tensor, self._views(usual)))
        # Two views of a sample stay a pair, since a loss that does not align them may be at fault.
        return usual if len(mains) < 2 or are_related(*mains) else usual[:1]

    def _has_pairs(self) -> bool:
        pairs = self.finder.columns(())
        return pairs is not None and pairs.positive is not None

    def _calls_with_several_columns(self) -> set[Call]:
        """Return the calls on the way to the targets whose arguments are different columns."""
        grids = self.finder.origins.grids
        sources = {column.source.number for column in self.finder.inputs}

        def has_several(call: Call) -> bool:
            given = (grids[v] for v in call.inputs.values() if v in grids and not v.is_encoded)
            return len({grid[0, 0, SOURCE] for grid in given} & sources) > 1

        values = ancestors(target.value for target in self.targets)
        calls = {call for value in values if value.node for call in value.node.calls()}
        return {call for call in calls if not call.is_leaf_module and has_several(call)}

    def _inside(self, calls: set[Call], found: SearchResult) -> SearchResult:
        """Search again for routes that start inside these calls, and keep them if as sound."""
        if (reference := reference_for(self.trials, self.targets)) is None:
            return SearchResult({})
        options = replace(reference.run.options, inlined=reference.run.options.inlined | calls)
        if (run := self.trials.run_slice(self.targets, options, None)) is None:
            return SearchResult({})
        reference = Reference(run, reference.random)
        feeds = Feeds(self.trials, self.targets, reference, self.batches, has_towers=False)
        inner = Search(self.trials, self.targets, reference).best(iter(feeds))
        is_as_good = all(
            _is_routed(inner, target)
            and (inner.located[name].verified or not found.located[name].verified)
            for target in self.targets
            if (name := target.layer.name)
        )
        return inner if is_as_good else SearchResult({})

    def _layout_in_use(self, found: SearchResult) -> Layout:
        return found.layout or self.batches.layout or []

    def _usual_layout(self, found: SearchResult) -> Layout:
        """Return the layout that batches would be read by if the loss were not studied."""
        return found.layout or find_layout(self.batches.held_out.raw, gathers=True)

    def _is_usual(self, layout: Layout, found: SearchResult) -> bool:
        usual = self._usual_layout(found)
        if any(path.scores for path in layout) or len(usual) != len(layout):
            return False
        return layout == usual or all(map(are_equal, self._views(usual), self._views(layout)))

    def _views(self, layout: Layout) -> list[Any]:
        return [path.read(self.batches.held_out.raw) for path in layout]


def _is_routed(found: SearchResult, target: Target) -> bool:
    own = found.located.get(target.layer.name)
    return bool(found.binding and own and own.route and own.verified is not False)
