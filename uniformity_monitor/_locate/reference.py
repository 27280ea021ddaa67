"""Repeat training's own call in eval mode, as the reference that routes are verified against.

A call that takes another branch in eval mode, or draws random numbers there, is inlined until it
runs the same modules as in training and draws nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from uniformity_monitor._embed.capture import call_hooks
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._locate.masks import calls_requiring_a_mask
from uniformity_monitor._locate.slicing import SliceOptions, TraceSlice, calls_to_inline
from uniformity_monitor._locate.targets import Target
from uniformity_monitor._locate.trace import Call, Node, Value, ancestors, weighted_nodes
from uniformity_monitor._locate.trials import Site, SliceRun, Trials
from uniformity_monitor._torch import roles
from uniformity_monitor._torch.comparison import are_close
from uniformity_monitor._torch.containers import leaves

_MAX_ROUNDS = 8
_MAX_SKIPPED = 0.1
"""The share of matrices that may go unused, as an expert does that only noise had routed to."""


@dataclass(frozen=True)
class Reference:
    run: SliceRun
    random: frozenset[str] = frozenset()
    """The layers whose output differs from one run to the next."""


def reference_for(trials: Trials, targets: Sequence[Target]) -> Reference | None:
    """Return the reference, or None if the step's work up to the targets cannot be repeated."""
    values = ancestors(target.value for target in targets)
    inlined = calls_to_inline(values)
    unmasked = inlined | calls_requiring_a_mask(set(values))
    found = _reference_with(trials, targets, SliceOptions(unmasked))
    if found is None and unmasked != inlined:
        return _reference_with(trials, targets, SliceOptions(inlined))
    return found


def _reference_with(
    trials: Trials, targets: Sequence[Target], options: SliceOptions
) -> Reference | None:
    random_so_far = None
    for _ in range(_MAX_ROUNDS):
        run = trials.run_slice(targets, options, None)
        if run is None:
            break
        weighted = _weighted_modules(run.trace_slice)
        ran: set[str] = set()
        hooks = call_hooks(trials.runner.modules, weighted, ran)
        again = trials.run(run.route, [each.layer for each in targets], None, hooks, draw=1)
        if isinstance(again, Exception):
            break
        skipped = [node for path, node in weighted.items() if path not in ran]
        takes_trainings_way = trials.agree(len(skipped) <= _MAX_SKIPPED * len(weighted))
        random = _random_layers(trials, run.outputs, again) if takes_trainings_way else None
        if random is None:
            options = _with_inlined(
                run, {run.trace_slice.enclosing_call(node.outputs[0]) for node in skipped}
            )
        elif random:
            random_so_far = random_so_far or Reference(run, random)
            options = _without_draws(trials, run)
        else:
            return Reference(run)
        if options == run.options:
            break
    return random_so_far


def entry_values(trials: Trials, reference: Reference) -> dict[Value, Any]:
    """Return the first networks' inputs, where the step's own preprocessing computes them."""
    trace_slice = reference.run.trace_slice
    given: list[Value] = []
    for node in weighted_nodes(sorted(trace_slice.needed, key=lambda value: value.number)):
        call = trace_slice.enclosing_call(node.outputs[0])
        given += call.inputs.values() if call else node.inputs
    prepared = [v for v in dict.fromkeys(given) if v.node and v.is_float and v.from_samples]
    entries = [value for value in prepared if value in trace_slice.needed and not value.is_encoded]
    nowhere = Call("", "forward", None, 0)
    targets = [Target(Layer(str(v.number), ""), v, v, nowhere) for v in entries]
    run = trials.run_slice(targets, reference.run.options, None) if targets else None
    return {value: run.outputs[str(value.number)] for value in entries} if run else {}


def _weighted_modules(trace_slice: TraceSlice) -> dict[str, Node]:
    """Return the modules whose weight matrices made the targets, inside calls that stay whole."""
    found = {}
    for node in weighted_nodes(trace_slice.needed):
        call, whole = node.scope, trace_slice.enclosing_call(node.outputs[0])
        is_seen = call is not None and not (call.parent and call.parent.is_leaf_module)
        if call and whole and is_seen and call.site[1] == "forward":
            found[call.path] = node
    return found


def _random_layers(
    trials: Trials, first: Mapping[str, Any], second: Mapping[str, Any]
) -> frozenset[str]:
    """Return the layers whose two outputs differ on any rank. Call on every rank."""

    def is_steady(name: str) -> bool:
        pairs = zip(leaves(first[name]), leaves(second[name]), strict=False)
        return all(are_close(a, b) for a, b in pairs if a.ndim and not (a.is_nested or a.is_sparse))

    own = [name for name in first if not is_steady(name)]
    return frozenset().union(*trials.gather("random", own))


def _without_draws(trials: Trials, run: SliceRun) -> SliceOptions:
    """Bypass an augmentation whose output looks like its input, and inline other random calls."""
    on_the_way = [
        call for value in run.trace_slice.needed if value.node for call in value.node.calls()
    ]
    calls = [call for call in dict.fromkeys(on_the_way) if call not in run.options.inlined]
    drawing = trials.random_sites(run, calls)
    random_calls = sorted((c for c in calls if c.site in drawing), key=lambda call: call.start)
    bypassed = dict(run.options.bypassed)
    inlined: set[Call | None] = set()
    for call in random_calls:
        if call.parent in random_calls and call.parent not in inlined:
            continue
        if bypass := _bypass(call, drawing, trials):
            bypassed |= bypass
        else:
            inlined.add(call)
    return replace(_with_inlined(run, inlined), bypassed=bypassed)


def _bypass(call: Call, drawing: Mapping[Site, bool], trials: Trials) -> dict[Value, Value]:
    """Map the call's output to its input, if the call is only an augmentation."""
    given, made = (next(iter(each.values()), None) for each in (call.inputs, call.outputs))
    if given is None or made is None or not drawing[call.site] or not call.made(made):
        return {}
    has_weights = made.is_encoded and roles.has_parameters(trials.trace.modules[call.path])
    return {} if has_weights else {made: given}


def _with_inlined(run: SliceRun, calls: set[Call | None]) -> SliceOptions:
    inlinable = {call for call in calls if call and not call.is_leaf_module}
    return replace(run.options, inlined=run.options.inlined | inlinable)
