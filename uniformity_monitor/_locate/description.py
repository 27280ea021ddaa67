"""A plan in words: the start-up message, and the reasons why a route is not verified."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from uniformity_monitor._core.digits import rounded
from uniformity_monitor._core.message import Message, sentence, sentences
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

_OTHER_LOOP = "the validation step gives it other embeddings than training does"
_FORWARDS_IN_A_STEP = 3
"""A backward pass costs about two forward passes."""


def describe_plan(plan: Plan, runner: Runner, sets: Sets, batches_per_check: float) -> Message:
    """Return the message that says what is measured, how, on which samples and at what cost."""
    layers = [_what(layer) for layer in plan.layers.values()]
    layers += [
        f"`{name}` is its first {plan.matryoshka_width} columns."
        for name in plan.keys.truncated.values()
    ]
    is_chosen = any(not path for path in plan.settings.layers.values())
    samples = str(sets[FIRST])
    if plan.error:
        samples += "; the model ran out of memory on them, so there is no baseline"
    data = [samples, plan.sets[FIRST].contents]
    if towers := plan.found_towers:
        data.append(f"retrieval between {towers[0]} and {towers[1]}")
    data += [
        f"also {sets[key]} ({each.contents})"
        for key, each in plan.sets.items()
        if key != FIRST and each.is_measured
    ]
    lines = [
        ("What", sentences(*layers, "layers= chooses another." * is_chosen)),
        ("How", _how(plan, runner.users_route)),
        ("Data", sentence("; ".join(filter(None, data)))),
        ("Cost", _expected_cost(plan, sets, batches_per_check)),
    ]
    return Message(
        f"Watching {' and '.join(_with_width(plan, name) for name in plan.layers)}.", lines
    )


def why_unverified(plan: Plan, name: str) -> str:
    """Return the message of a layer's `unverified` alert."""
    key, training_key = plan.keys.of(name), plan.keys.of_training(name)
    sentences = [f"In a check, the layer differs from training: {_doubt(plan, name)}."]
    if key != training_key and name in plan.routed:
        sentences.append(f"So `{key}` is logged, but no alert is based on it.")
    if plan.traced.located[name].can_be_hooked:
        sentences.append(
            f"Alerts use the embeddings of the training batches, logged as `{training_key}`."
        )
    else:
        sentences.append("It cannot be read inside a compiled module, so nothing is judged.")
    sentences.append(
        "To check: that the held-out batches are preprocessed as the training batches are. If they "
        "are, set forward= to a function that runs the layer on them as training does."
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


def describe_layers(plan: Plan, names: Sequence[str], users_route: FunctionRoute | None) -> str:
    """Say what these layers now are, and how they are reached."""
    layers = (_what(plan.layers[name]) for name in names)
    return sentences(*layers, _how(plan, users_route, only=names))


def _with_width(plan: Plan, name: str) -> str:
    routed = plan.routed.get(name)
    return f"`{name}` (width {routed.width})" if routed else f"`{name}`"


def _what(layer: Layer) -> str:
    is_evident = layer.read_input and layer.note == FEEDS_THE_PROJECTOR
    note = "" if is_evident else layer.note
    if is_evident and layer.path == "projector":
        return f"`{layer.name}` is its input."
    if str(layer) != f"`{layer.name}`":
        is_an_output = str(layer).startswith("`output[")
        kind = "the model's " if is_an_output else "the module " * str(layer).startswith("`")
        return f"`{layer.name}` is {kind}{layer}{', ' * bool(note)}{note}."
    return f"The module {layer}, {note}." if note else ""


def _how(plan: Plan, users_route: FunctionRoute | None, only: Sequence[str] = ()) -> str:
    """Describe each layer's pass, unless it is the first layer's."""
    passes, first = {}, next(iter(plan.routed), "")
    for name, routed in plan.routed.items():
        is_alike = plan.verified(name) == plan.verified(first)
        is_beside = name in plan.further and routed.route is plan.routed[first].route and is_alike
        call = () if is_beside else (routed.route.describe(name, users_route),)
        proof = () if is_beside else (_verification(plan, name),)
        passes[name] = ", ".join(filter(None, [*call, routed.note, *proof]))
    described = {name: text for name, text in passes.items() if text and (name in only or not only)}
    if list(described) == [first] and not only:
        return f"{described[first]}."
    return " ".join(f"`{name}`: {text}." for name, text in described.items())


def _verification(plan: Plan, name: str) -> str:
    located, verified = plan.traced.located.get(name), plan.verified(name)
    if verified:
        return "verified against a training step"
    if verified is False and plan.settings.forward:
        return f"which alerts use since you passed forward=, although {_doubt(plan, name)}"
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
    return f"Its forward passes add about {rounded(share):g}% to training."
