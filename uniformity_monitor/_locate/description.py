"""A plan in words: the start-up message, and the reasons why a route is not verified."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from uniformity_monitor._embed.embedder import RoutedLayer
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.plan import FIRST, Plan
from uniformity_monitor._embed.route import FunctionRoute
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._embed.traced import TracedLayer, TracedStep
from uniformity_monitor._locate.layers import FEEDS_THE_PROJECTOR
from uniformity_monitor._sets.eval_set import Sets
from uniformity_monitor._torch import comparison
from uniformity_monitor._torch.containers import outline

_OTHER_LOOP = "the validation step gives it other rows than training's route does"
_CHOICE_IS_NOT_VERIFIED = " The choice of tensor is not verified: set layers= if you meant another."
_FORWARDS_IN_A_STEP = 3
"""A backward pass costs about two forward passes."""


def describe_plan(plan: Plan, runner: Runner, sets: Sets, batches_per_check: float) -> str:
    """Return the line that says what is measured, how, on which samples and at what cost."""
    samples = str(sets[FIRST])
    if plan.error:
        samples += "; the model ran out of memory on them, so there is no baseline"
    parts = [describe_layer(plan, layer, runner.users_route) for layer in plan.layers.values()]
    if towers := plan.found_towers:
        parts.append(f"retrieval between {towers[0]} and {towers[1]}")
    parts += [plan.sets[FIRST].contents, samples]
    parts += [
        f"also {sets[key]} ({each.contents})"
        for key, each in plan.sets.items()
        if key != FIRST and each.is_measured
    ]
    parts += [
        f"{name} is its first {plan.matryoshka_width} columns"
        for name in plan.keys.truncated.values()
    ]
    line = "; ".join(filter(None, [*parts, _expected_cost(plan, sets, batches_per_check)])) + "."
    is_chosen = any(not path and plan.verified(name) for name, path in plan.settings.layers.items())
    return line + _CHOICE_IS_NOT_VERIFIED * is_chosen


def why_unverified(plan: Plan, name: str) -> str:
    """Return the message of a layer's `unverified` alert."""
    key, training_key = plan.keys.of(name), plan.keys.of_training(name)
    sentences = [f"The monitor's pass differs from training: {_doubt(plan, name)}."]
    if key != training_key and name in plan.routed:
        sentences.append(f"Its values are logged under {key}, but are not judged.")
    if plan.traced.located[name].can_be_hooked:
        sentences.append(
            f"Training's own outputs are logged under {training_key}, and are judged, with no "
            "baseline."
        )
    else:
        sentences.append("It cannot be read inside a compiled module, so nothing is judged.")
    sentences.append(
        "Give held_out= batches like training's, or set forward= to a function that runs the "
        "layer on them as training would."
    )
    return " ".join(sentences)


def cautions(plan: Plan) -> dict[str, str]:
    """Return the warnings that the traced step calls for, by topic."""
    warnings = {
        f"{name} is random": (
            f"{each.layer} draws random numbers in eval mode too, so {name} is measured with "
            "that noise, with the same draws at every check. Set forward= to a function that "
            "runs it without them."
        )
        for name, each in plan.traced.located.items()
        if each.is_random and name in plan.settings.layers
    }
    named = [name for name in plan.settings.further_names if name in plan.settings.stop_on_collapse]
    if missing := [name for name in named if name not in plan.routed]:
        stopping = " and ".join(plan.keys.stopping) or "no layer"
        warnings["stoppers"] = (
            f"stop_on_collapse= names {' and '.join(missing)}, which was not found in the first "
            f"step. For now, {stopping} can stop the run."
        )
    if towers := plan.traced.unwatched_towers:
        warnings["towers"] = (
            "The loss compares two towers, and only one is watched. Either can collapse "
            f'alone, so set pair=("{towers[0]}", "{towers[1]}") to watch both.'
        )
    return warnings


def mismatches(traced: TracedStep, routed: Mapping[str, RoutedLayer], view: Any) -> dict[str, str]:
    """Return, for each verified layer, how a held-out view differs from training's inputs."""

    def mismatch(located: TracedLayer) -> str:
        own = routed.get(located.layer.name)
        if own is None or (located.route and own.route is not located.route):
            return f"training's route cannot take the held-out view, {outline(view)}"
        for expected in located.expected:
            with suppress(KeyError):
                moments = comparison.row_moments(expected.entry.read(view))
                if gap := comparison.describe_mismatch(expected.moments, moments):
                    return f"{expected.place} {gap}"
        return ""

    return {name: mismatch(each) for name, each in traced.located.items() if each.verified}


def describe_layer(plan: Plan, layer: Layer, users_route: FunctionRoute | None) -> str:
    is_evident = layer.read_input and layer.note == FEEDS_THE_PROJECTOR
    what = f"{layer.name} is {layer}" + (f", {layer.note}" if layer.note and not is_evident else "")
    if (routed := plan.routed.get(layer.name)) is None:
        return what
    route = routed.route.describe(layer.name, users_route)
    how = f"d={routed.width}", routed.note, f"by {route}", _verification(plan, layer.name)
    first, own = next(iter(plan.routed)), plan.verified(layer.name)
    is_beside = routed.route is plan.routed[first].route and own == plan.verified(first)
    if layer.name in plan.further and is_beside:
        how = f"d={routed.width}", routed.note, "in the same pass", ""
    return f"{what} ({', '.join(filter(None, how))})"


def _verification(plan: Plan, name: str) -> str:
    located, verified = plan.traced.located.get(name), plan.verified(name)
    if verified:
        return "a route that is verified against a training step"
    if verified is False and plan.settings.forward:
        return f"taken at your word, although {_doubt(plan, name)}"
    if verified is False:
        return "unverified"
    if located and located.doubt:
        return f"not verified, since {located.doubt}"
    is_doubtful = plan.routed[name].route.is_doubtful
    advice = ", a guess: set forward= if training differs" if is_doubtful else ""
    return f"not compared with a training step{advice}"


def _doubt(plan: Plan, name: str) -> str:
    return plan.traced.located[name].doubt or plan.mismatches.get(name) or _OTHER_LOOP


def _expected_cost(plan: Plan, sets: Sets, batches_per_check: float) -> str:
    trained = plan.rows_per_batch * batches_per_check
    if sets[FIRST].is_passive or not 0 < trained < math.inf:
        return ""
    samples = sum(each.samples or plan.settings.max_samples for each in sets.values())
    share = 100 * samples * plan.passes / (_FORWARDS_IN_A_STEP * trained)
    return f"its forward passes add about {float(f'{share:.2g}'):g}% to training"
