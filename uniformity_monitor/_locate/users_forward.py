"""Verify the user's `forward=` against the traced step. Alerts use its output in any case."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from uniformity_monitor._embed.capture import Address, capturing
from uniformity_monitor._embed.route import FunctionRoute, group_by_route
from uniformity_monitor._embed.traced import TracedLayer
from uniformity_monitor._locate.feeds import Batches, Feed, Feeds
from uniformity_monitor._locate.other_passes import other_calls, step_inputs_of
from uniformity_monitor._locate.reference import Reference, reference_for
from uniformity_monitor._locate.search import OUTPUTS_DIFFER, STILL_RANDOM, in_training_chunks
from uniformity_monitor._locate.slicing import SliceError, TraceSlice
from uniformity_monitor._locate.targets import Target, whole_output
from uniformity_monitor._locate.trials import Trials
from uniformity_monitor._locate.verifier import RouteVerifier
from uniformity_monitor._torch import comparison
from uniformity_monitor._torch.containers import leaves

_MAX_CALLS = 3


def by_users_forward(
    trials: Trials, options: Mapping[str, Sequence[Target]], batches: Batches
) -> dict[str, TracedLayer]:
    """Return, for each name, the first of its targets that the function runs."""
    views, forward = batches.held_out.views, trials.runner.users_route
    assert forward is not None
    chosen = (_first_runnable(trials, targets, views) for targets in options.values())
    targets = [target for target in chosen if target]
    located = {target.layer.name: TracedLayer(target.layer.untraced()) for target in targets}
    reference = reference_for(trials, _with_other_calls(trials, targets)) if targets else None
    if reference is None:
        return located
    feed = next(iter(Feeds(trials, targets, reference, batches, has_towers=False)), None)
    if feed is None:
        return located
    given = batches.step.views if batches.step else []
    steps = in_training_chunks(given or feed.views, reference)
    outputs = reference.run.outputs
    by_layer = {
        name: [v for k, v in outputs.items() if k.split("\0")[0] == name] for name in located
    }
    verifier = RouteVerifier(trials, by_layer)
    located |= _with_trainings_pooling(trials, targets, reference, feed)
    for route, layers in group_by_route((e.route or forward, e.layer) for e in located.values()):
        matched = verifier.matching(route, layers, steps)
        for name in (layer.name for layer in layers):
            if name in reference.random:
                located[name] = replace(located[name], doubt=STILL_RANDOM, is_random=True)
            elif name in matched:
                located[name] = verifier.unless_constant(replace(located[name], verified=True))
            elif given:
                outcome = trials.run(route, layers, steps[0])
                if not isinstance(outcome, Exception):
                    doubt = _describe_difference(trials, reference, forward, steps[0])
                    located[name] = replace(located[name], verified=False, doubt=doubt)
    return located


def _first_runnable(
    trials: Trials, targets: Sequence[Target], views: Sequence[Any]
) -> Target | None:
    for target in targets if views else ():
        if len(targets) == 1 or trials.can_run_by_function(target.layer, views[0]):
            is_returned = target.layer.untraced().is_own_output
            return whole_output(target, item=target.layer.item) if is_returned else target
    return None


def _with_other_calls(trials: Trials, targets: list[Target]) -> list[Target]:
    """Add the model's other calls, such as another column's, as the function may match any one."""
    others = []
    for target in (each for each in targets if each.layer.is_own_output):
        calls = {
            frozenset(step_inputs_of(c)): c for c in reversed(other_calls(target, trials.trace))
        }
        calls.pop(frozenset(step_inputs_of(target.call)), None)
        for call in sorted(calls.values(), key=lambda each: each.start)[: _MAX_CALLS - 1]:
            layer = replace(target.layer, name=f"{target.layer.name}\0{call.start}")
            others.append(whole_output(replace(target, layer=layer, call=call)))
    return [*targets, *others]


def _with_trainings_pooling(
    trials: Trials, targets: list[Target], reference: Reference, feed: Feed
) -> dict[str, TracedLayer]:
    """Return routes that run the function and then the operations that follow it in training."""
    inner = [target for target in targets if not target.layer.is_own_output]
    if not any(target.layer.is_derived for target in inner):
        return {}
    options = replace(reference.run.options, given=feed.binding.entries, keeps_rows=False)
    try:
        route = TraceSlice(trials.trace, inner, replace(options, omits_missing=True)).route(
            by_users_forward=True
        )
    except SliceError:
        return {}
    layers = [target.layer for target in inner]
    if not trials.can_run_by_trace(layers, route, feed.binding.held_out):
        return {}
    return {layer.name: TracedLayer(layer, route) for layer in layers}


def _describe_difference(
    trials: Trials, reference: Reference, forward: FunctionRoute, view: Any
) -> str:
    """Describe how the two routes differ, with numbers if their first network's inputs do."""
    calls = (
        c for value in reference.run.trace_slice.needed if value.node for c in value.node.calls()
    )
    first = min((call for call in calls if call.path), key=lambda call: call.start, default=None)
    if first is None:
        return OUTPUTS_DIFFER
    address, moments = {first.path: Address(*first.site, "input")}, []
    for route, given in ((reference.run.route, None), (forward, view)):
        with capturing(address, trials.runner.modules) as found:
            trials.run(route, [], given)
        moments.append(next(map(comparison.row_moments, leaves(found)), None))
    gap = comparison.describe_mismatch(*moments)
    return f"the input of `{first.path}` {gap}" if gap else OUTPUTS_DIFFER
