"""From a recorded step to its StepRoutes: each layer's tensor, its route and the proof."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from uniformity_monitor._embed.embedder import Reached
from uniformity_monitor._locate.aims import aims_in
from uniformity_monitor._locate.feeds import Batches, Feeds
from uniformity_monitor._locate.layers import Layer
from uniformity_monitor._locate.masks import mark_python_masks
from uniformity_monitor._locate.other_passes import runs_twice
from uniformity_monitor._locate.proof import RouteProof
from uniformity_monitor._locate.reaching import plainly, reach_plainly
from uniformity_monitor._locate.reference import Reference, reference_for
from uniformity_monitor._locate.search import Found, Search, at_trainings_size
from uniformity_monitor._locate.step_routes import Located, StepRoutes
from uniformity_monitor._locate.targets import Target
from uniformity_monitor._locate.trials import Trials
from uniformity_monitor._locate.users_route import by_users_forward

_NO_WAY = "no way was found to run it as training does"
_UNSEEN = "part of training's work on the way to it cannot be seen"


@dataclass(frozen=True)
class Study:
    """All ranks make the same calls, with the model isolated."""

    trials: Trials
    batches: Batches

    def step_routes(self, layers: Mapping[str, str | None]) -> StepRoutes:
        tape, embedder = self.trials.tape, self.trials.embedder
        mark_python_masks(tape, embedder.runtime.device)
        aims = aims_in(tape, layers, embedder.pair, embedder.pools)
        self.trials.meeting.at(tuple(aims.targets))
        if not aims.targets:
            return StepRoutes()
        targets = [options[0] for options in aims.targets.values()]
        if embedder.users_route:
            found = Found(by_users_forward(self.trials, aims.targets, self.batches))
        else:
            found = self._by_the_step(targets, has_towers=aims.towers is not None)
        located = {
            target.layer.name: self._as_trained(found.located[target.layer.name], target)
            for target in targets
            if target.layer.name in found.located
        }
        has_twins = self.trials.agree(not embedder.pair and runs_twice(targets[0], tape))
        towers = aims.towers if None in layers.values() else None
        return StepRoutes(located, found.layout, has_twins, towers)

    def _by_the_step(self, targets: list[Target], *, has_towers: bool) -> Found:
        reference, seen = self._reference(targets)
        found, feeds = Found({}), None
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
                fallback = pooled or self._by_names(target.layer, so_far, usable, views)
                located[target.layer.name] = fallback
        return replace(found, located=located)

    def _by_a_usual_pooling(self, target: Target, feeds: Feeds) -> Located | None:
        """Where training pools by something that the view lacks, such as each text's length."""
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
        """Of all the targets, or else of those that have one."""
        reference = reference_for(self.trials, targets)
        if reference or len(targets) == 1:
            return reference, targets if reference else []
        seen = [target for target in targets if reference_for(self.trials, [target])]
        return reference_for(self.trials, seen) if seen else None, seen

    def _by_names(
        self, layer: Layer, so_far: Located | None, feeds: Feeds | None, views: Sequence[Any]
    ) -> Located:
        """Where no cut route is proven, a guess may pass the same proof."""
        reached = self._guess(layer, views)
        proven = self._prove(reached, feeds) if reached and feeds else set()
        if proven:
            return Located(plainly(layer), verified=True)
        if so_far and so_far.route:
            return so_far
        step = self.batches.step
        on_the_step = self._guess(layer, step.views) if step and not reached else None
        if reached is None and (step is None or on_the_step):
            # The fault lies with the held-out batches, which is a mistake in the set-up.
            return Located(plainly(layer))
        if reached and not (feeds or so_far):
            return Located(plainly(layer), doubt=_UNSEEN)
        return Located(plainly(layer), verified=False, doubt=so_far.doubt if so_far else _NO_WAY)

    def _guess(self, layer: Layer, views: Sequence[Any]) -> Reached | None:
        found: list[Reached] = []
        reach = partial(reach_plainly, self.trials.embedder, [layer])
        if not views:
            return None
        reaches = self.trials.reaches(lambda: found.append(reach(views[0])))
        return found[0] if reaches else None

    def _prove(self, reached: Reached, feeds: Feeds) -> set[str]:
        """The layer's name, if the guessed route gives what training's own call does."""
        name, feed = reached.layer.name, next(iter(feeds), None)
        if feed is None or feed.verified is not True or feed.binding.layout:
            return set()
        proof = RouteProof(self.trials, {name: [feeds.reference.run.outputs[name]]})
        return proof.matching(
            reached.route, [reached.layer], at_trainings_size(feed.views, feeds.reference)
        )

    def _as_trained(self, located: Located, target: Target) -> Located:
        tape = self.trials.tape
        return replace(
            located, trains=tape.trains(target.call), can_be_tapped=target.call in tape.calls
        )
