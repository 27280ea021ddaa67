"""Find how a traced step augments a view into a pair, and try that on held-out data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from uniformity_monitor._data.views import are_equal, count_rows, take_rows
from uniformity_monitor._embed.augmentation import Augmentation, Pairing
from uniformity_monitor._embed.traced import TracedLayer
from uniformity_monitor._locate.augmentations import Cut, Cutter
from uniformity_monitor._locate.binding import Binding, input_entries
from uniformity_monitor._locate.loss_probe import or_none
from uniformity_monitor._locate.reference import reference_for
from uniformity_monitor._locate.row_origins import PASS
from uniformity_monitor._locate.targets import Target
from uniformity_monitor._locate.trained_pairs import Copy, PairFinder
from uniformity_monitor._locate.trials import Trials
from uniformity_monitor._torch.comparison import look_alike
from uniformity_monitor._torch.containers import is_graph, leaves

Inputs = list[dict[int, Any]]

_DRAWS = 16
"""How often to try, since an augmentation may usually leave a whole batch unchanged."""
_AUGMENTED = "augmented as in training"
_REPEATED_DRAWS = f"{_AUGMENTED}, with what plain Python drew in the traced step"
_NOT_REPEATED = "training's augmentation cannot be repeated on these samples: set augment="


@dataclass(frozen=True, eq=False)
class AugmentationSearch:
    """Call `best` on every rank."""

    trials: Trials
    targets: Sequence[Target]
    located: Mapping[str, TracedLayer]
    binding: Binding
    finder: PairFinder

    def best(self) -> Pairing:
        trials, copies = self.trials, or_none(self.finder.copies)
        if not trials.agree(copies is not None):
            return Pairing()
        assert copies is not None
        values = [target.value for target in self.targets]
        cutter = Cutter(self.finder.origins, copies, input_entries(self.binding), values)
        cuts = or_none(lambda: list(cutter.cuts())) or []
        if trials.agree(bool(cuts) and all(cut.changes_nothing for cut in cuts)):
            return Pairing()
        for cut in cuts[: min(trials.gather("cuts", len(cuts)))]:
            if found := self._tried(cut, copies[0]):
                repeats_draws = any(trials.gather("draws", cut.may_repeat_draws))
                return Pairing(_REPEATED_DRAWS if repeats_draws else _AUGMENTED, True, found)
        return Pairing(_NOT_REPEATED) if any(trials.gather("drawn", cutter.draws)) else Pairing()

    def _tried(self, cut: Cut, own: Copy) -> Augmentation | None:
        """Return the augmentation, if it gives two copies that differ and the network runs them."""
        trials, view = self.trials, self.binding.held_out
        targets = [target for target in self.targets if self._comes_from(own, target)]
        copies = [{value.number: made for value, made in each.items()} for each in cut.copies]
        drawn = or_none(lambda: self._drawn(Augmentation(cut.route, copies, cut.route)))
        if not trials.agree(drawn is not None and self.targets[0] in targets):
            return None
        assert drawn is not None
        augmentation, inputs = drawn
        if (reference := reference_for(trials, targets)) is None:
            return None
        options = replace(
            reference.run.options,
            inlined=reference.run.options.inlined | cut.inlined,
            given=input_entries(self.binding) | {v: inputs[0][v.number] for v in cut.copies[0]},
            keeps_rows=False,
            omits_missing=True,
        )
        if (run := trials.run_slice(targets, options, view)) is None:
            return None
        constants = {n: each for n, each in run.route.constants.items() if n not in copies[0]}
        clean = self.located[targets[0].layer.name].route
        network = replace(run.route, constants=constants, graphs=clean.graphs if clean else 0)
        augmentation = replace(augmentation, network=network)
        layers = [self.located[target.layer.name].layer for target in targets]
        routes = map(augmentation.route_from, inputs)
        runs = trials.agree(len(constants) < len(run.route.constants)) and all(
            trials.can_run_by_trace(layers, route, view) for route in routes
        )
        return augmentation if runs else None

    def _comes_from(self, copy: Copy, target: Target) -> bool:
        grid = self.finder.origins.grids.get(target.value)
        is_routed = self.located[target.layer.name].route is not None
        return is_routed and grid is not None and copy.first.number in grid[..., PASS]

    def _drawn(self, augmentation: Augmentation) -> tuple[Augmentation, Inputs] | None:
        """Return the augmentation with the batch size that it needs, and two copies that differ."""
        runner, view = self.trials.runner, self.binding.held_out
        entries = input_entries(self.binding).items()
        used = [
            (value, entry) for value, entry in entries if value.number in augmentation.route.inputs
        ]
        if not all(look_alike(v.contents, entry.read(view)) for v, entry in used if v.is_float):
            return None
        runner.seed(0)
        fewer = take_rows(view, slice(max(count_rows(view) - 1, 1)))
        if not or_none(lambda: all(self._fits(augmentation, each) for each in (view, fewer))):
            if is_graph(view):
                return None
            augmentation = replace(augmentation, rows=used[0][0].shape[0])
        for _ in range(_DRAWS):
            inputs = augmentation.inputs(runner, view)
            if not are_equal(*inputs):
                return augmentation, inputs
        return None

    def _fits(self, augmentation: Augmentation, view: Any) -> bool:
        """Return whether both copies have the view's number of samples."""
        copies = augmentation.inputs(self.trials.runner, view)
        sizes = ({len(tensor) for tensor in leaves(each) if tensor.ndim} for each in copies)
        return is_graph(view) or all(count_rows(view) in each for each in sizes)
