"""Revise a Plan from a later training step, since training may change as it goes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from uniformity_monitor._core.console import Console
from uniformity_monitor._embed.plan import FIRST, Plan
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._embed.traced import TracedLayer, TracedStep
from uniformity_monitor._locate.description import describe_layers
from uniformity_monitor._locate.planning import (
    batches_for,
    differing_layers,
    sample_embeddings,
    with_routes,
)
from uniformity_monitor._locate.route_changes import RouteChange, compare_routes
from uniformity_monitor._locate.step_analysis import analyse_step
from uniformity_monitor._locate.trace import Trace
from uniformity_monitor._locate.trials import RanksDifferError
from uniformity_monitor._sets.eval_set import Sets
from uniformity_monitor._torch.comparison import is_constant

_UNSTEADY = "training computes it differently from step to step: set forward= for one way"
_RUN_ANOTHER_WAY = "a later step ran it in a way that the route does not repeat"
_FOLLOWS_THE_BATCH = (
    "steps of different shapes give different routes, which forward= would make one"
)


@dataclass(frozen=True)
class Revision:
    plan: Plan
    topic: str = ""
    """What kind of change was found, if any. The user is told of each kind once."""
    message: str = ""
    may_change_again: bool = False


def revise_plan(
    plan: Plan, runner: Runner, sets: Sets, console: Console, trace: Trace, *, is_alike: bool
) -> Revision:
    """Return the plan that follows the traced step. Call on every rank.

    `is_alike` says that the step has the same calls and operations as the plan's.
    """
    runner, peers, old = replace(runner, autocast=plan.autocast), runner.peers, plan.traced
    batches = batches_for(trace, sets[FIRST], runner)
    try:
        new = analyse_step(trace, batches, runner, plan.settings.layers, old.first_source)
    except RanksDifferError:
        # Each rank may draw its own task or branch for a step.
        return Revision(plan)
    requested = [name for name in plan.settings.layers if name in old.located]
    kept = [name for name, each in new.located.items() if _is_same(old.located.get(name), each)]
    lost = [n for n in requested if n in kept and _is_lost(old.located[n], new.located[n])]

    # In these two cases the step may be another task's, so the proven routes stay.
    is_lost = peers.any_of(bool(lost) and not plan.settings.forward)
    if is_lost:
        # In a step of the same operations, sizes that coincide may have misled the search.
        doubted = _doubted(plan, lost, _RUN_ANOTHER_WAY)
        return Revision(plan) if is_alike else _announced(plan, doubted, runner)
    has_same_layers = peers.all_of(kept == list(old.located) == list(new.located))
    first_views = {tuple((each or batches.layout or [])[:1]) for each in (new.layout, old.layout)}
    has_other_inputs = has_same_layers and len(first_views) > 1
    is_unusable = peers.any_of(has_other_inputs or not new.located.keys() >= set(requested))
    if is_unusable:
        return Revision(plan)

    if has_same_layers:
        # The pairs stay as they are, so that quality can be compared from check to check.
        new = replace(
            new, layout=old.layout, pairing=new.pairing if new.pairing.augmentation else old.pairing
        )
    if (first := old.pairing.augmentation) and (later := new.pairing.augmentation):
        new = replace(new, pairing=replace(old.pairing, augmentation=first.before(later)))
    new = replace(new, layout=new.layout or old.layout)
    changes = _route_changes(old, new, kept)
    revised = _routed(
        replace(plan, traced=_continued(old, new, changes)), plan, runner, sets, console
    )
    if revised is plan:
        return Revision(plan)
    before, now = sample_embeddings(plan, runner), sample_embeddings(revised, runner)
    # Blank or NaN inputs are a fault to diagnose, which must not be repeated on held-out samples.
    prepared = [name for name, change in changes.items() if change.prepares_otherwise]
    spoilt = [n for n in prepared if _are_usable(before.get(n)) and not _are_usable(now.get(n))]
    has_bad_inputs = peers.any_of(bool(spoilt))
    if has_bad_inputs:
        return Revision(plan)
    differing = differing_layers(now, before, peers)
    moved = [name for name in kept if name in differing]
    corrected = [name for name in moved if name in changes and changes[name].reads_new_sizes]
    unclear = [name for name in moved if name in changes and changes[name].may_follow_the_batch]
    revised = _with_verdicts(revised, old, set(kept) - differing, corrected)
    revised = _doubted(revised, set(unclear) - set(corrected), _FOLLOWS_THE_BATCH)

    # The first step's batch is seldom a short one, so its route is the safer of two equal ones.
    is_resized = bool(changes) and all(map(_differs_only_in_sizes, changes.values()))
    is_resized &= new.pairing.is_paired == old.pairing.is_paired
    is_unchanged = peers.all_of(
        is_resized and not differing and _verdicts(revised) == _verdicts(plan)
    )
    return Revision(plan) if is_unchanged else _announced(plan, revised, runner, moved, corrected)


def with_unsteady_steps(plan: Plan, runner: Runner) -> Revision:
    """Return the plan for steps that keep differing from each other. Call on every rank."""
    names = [name for name, each in plan.traced.located.items() if each.verified]
    is_news = runner.peers.any_of(bool(names) and not plan.settings.forward)
    return _announced(plan, _doubted(plan, names, _UNSTEADY), runner) if is_news else Revision(plan)


def _is_same(old: TracedLayer | None, new: TracedLayer) -> bool:
    return old is not None and (old.source == new.source or old.identity == new.identity)


def _is_lost(old: TracedLayer, new: TracedLayer) -> bool:
    return old.verified is not False and (
        new.verified is False or bool(old.route and not new.route)
    )


def _are_usable(rows: Tensor | None) -> bool:
    return rows is not None and bool(rows.isfinite().all()) and not is_constant(rows)


def _differs_only_in_sizes(change: RouteChange) -> bool:
    return not (change.reads_new_sizes or change.has_other_steps or change.has_other_values)


def _verdicts(plan: Plan) -> dict[str, tuple[str, bool | None]]:
    return {name: (each.identity, each.verified) for name, each in plan.traced.located.items()}


def _route_changes(old: TracedStep, new: TracedStep, names: list[str]) -> dict[str, RouteChange]:
    """Return how each layer's route has changed. Layers that share a route share the result."""
    by_route, changes = {}, {}
    for name in names:
        if (earlier := old.located[name].route) and (later := new.located[name].route):
            if later not in by_route:
                by_route[later] = compare_routes(earlier, later)
            changes[name] = by_route[later]
    return changes


def _continued(old: TracedStep, new: TracedStep, changes: Mapping[str, RouteChange]) -> TracedStep:
    """Return the new step with what the old one has shown of the same routes."""
    routes = {new.located[name].route: change.route for name, change in changes.items()}
    located = {n: replace(e, route=routes.get(e.route, e.route)) for n, e in new.located.items()}
    for name in (name for name, each in located.items() if _is_same(old.located.get(name), each)):
        located[name] = replace(located[name], identity=old.located[name].identity)
    for name in changes:
        # One later batch, which may be short, says less of training's inputs than the first did.
        expected = old.located[name].expected or located[name].expected
        was_corrected = old.located[name].was_corrected
        located[name] = replace(located[name], expected=expected, was_corrected=was_corrected)
    return replace(new, located=located)


def _with_verdicts(plan: Plan, old: TracedStep, unmoved: set[str], corrected: list[str]) -> Plan:
    located = dict(plan.traced.located)
    for name in corrected:
        located[name] = replace(located[name], was_corrected=True)
    for name in unmoved:
        # A collapse does not undo a proof that was made before it.
        if located[name].awaits_varied_rows and old.located[name].verified:
            located[name] = replace(
                located[name], verified=True, doubt="", awaits_varied_rows=False
            )
    return replace(plan, traced=replace(plan.traced, located=located))


def _routed(candidate: Plan, plan: Plan, runner: Runner, sets: Sets, console: Console) -> Plan:
    """Try the candidate's routes on every set, and return `plan` if it then measures less."""
    layouts = {key: each.reader.layout for key, each in sets.items()}
    revised = plan
    try:
        tried = with_routes(replace(candidate, error=None), runner, sets, console)
        routed = (name in tried.routed for name in plan.settings.layers if name in plan.routed)
        measures_all = runner.peers.all_of(all(routed) and tried.sets.keys() == plan.sets.keys())
        revised = tried if measures_all and not tried.error else plan
    finally:
        for key, each in sets.items() if revised is plan else ():
            each.reader.use_layout(layouts[key])
    return revised


def _doubted(plan: Plan, names: Collection[str], doubt: str) -> Plan:
    located = {
        name: replace(each, verified=None, doubt=doubt) if name in names and each.verified else each
        for name, each in plan.traced.located.items()
    }
    return replace(plan, traced=replace(plan.traced, located=located))


def _announced(
    before: Plan,
    plan: Plan,
    runner: Runner,
    moved: Collection[str] = (),
    corrected: Collection[str] = (),
) -> Revision:
    """Return the plan with a message about the layers that have changed, if any have."""
    old, new = _verdicts(before), _verdicts(plan)
    identities = {name: identity for name, (identity, _) in old.items()}
    replaced = [
        name for name in plan.routed if name in new and new[name][0] != identities.get(name)
    ]
    gone = [name for name in before.routed if name not in plan.routed]
    judged_anew = [name for name in plan.routed if new.get(name) != old.get(name)]
    names = list(dict.fromkeys([*replaced, *moved, *judged_anew]))
    if not (names or gone):
        return Revision(plan)
    parts = [describe_layers(plan, names, runner.users_route)] if names else []
    parts += [f"`{name}` is no longer watched." for name in gone]
    lead = "Training has changed" if replaced or gone or moved else "A later step was compared"
    if corrected:
        lead = "A step of another shape has shown that training computes with a size of its batch"
    afresh = [name for name in [*replaced, *corrected] if name in before.routed]
    topic = repr((lead, [(name, new[name]) for name in names if name in new], gone))
    message = f"{lead}. {' '.join(parts)}"
    if afresh:
        message += f" Earlier values of {' and '.join(afresh)} are not compared with later ones."
    return Revision(plan, topic, message, may_change_again=bool(moved or replaced))
