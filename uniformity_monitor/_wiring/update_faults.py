"""Name the weights that should have moved by now, and say why they have not."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._core.param_groups import groups_of
from uniformity_monitor._torch.roles import is_within
from uniformity_monitor._wiring.fault import Fault, listed
from uniformity_monitor._wiring.traced_weights import TracedWeights
from uniformity_monitor._wiring.untrained import looks_trained
from uniformity_monitor._wiring.updates import LAST_STEP, Updates
from uniformity_monitor._wiring.weights import described, names_of, outermost_paths

EPOCHS_WITHOUT_A_STEP = 2
_FEW_STEPS, _SOME_STEPS, _MANY_STEPS = 4, 16, 64
_STEPS_FOR_UNSEEN_OPTIMISERS = 32
"""A plain loop's optimiser is known only once it steps, and one may step less often."""


@dataclass(frozen=True, kw_only=True)
class Progress:
    epochs: int = 0
    """The number of different epochs that have had a check."""
    has_ended: bool = False
    knows_all_optimisers: bool = False
    first_gradient: float | None = None
    """The largest gradient after the first backward pass, if that was seen."""
    is_loss_zero: bool = False
    """Whether the first step's loss was zero."""


@dataclass(frozen=True)
class UpdateEvidence:
    model: nn.Module
    updates: Updates
    traced: TracedWeights
    progress: Progress
    is_contrastive: bool

    @property
    def is_late(self) -> bool:
        """Whether even an update that comes once an epoch, or every few steps, is overdue."""
        steps, progress = self.updates.steps, self.progress
        has_waited = progress.epochs > 1 and steps >= _MANY_STEPS
        return steps >= LAST_STEP or has_waited or (progress.has_ended and steps >= _SOME_STEPS)

    @cached_property
    def own(self) -> Mapping[int, str]:
        return names_of(self.model)

    @property
    def is_optimised(self) -> bool:
        return not self.updates.optimised.isdisjoint(self.own)


def nothing_trains(e: UpdateEvidence) -> Fault | None:
    """Return a fault if no step has changed any weight, or has had a gradient to go by."""
    updates, first = e.updates, e.progress.first_gradient
    steps = f"{updates.steps} steps"
    is_zero = first == 0 and not updates.with_gradient and e.is_optimised
    if is_zero and (updates.steps >= 2 * _SOME_STEPS or e.is_late):
        what = "stays at zero, and has" if e.progress.is_loss_zero else "has"
        return Fault(
            "loss",
            f"the loss {what} given no gradient in any of the first {steps}",
            "Check its margins, its masks and the axis of its softmax, and that a batch has "
            "both positives and negatives.",
        )
    if updates.has_moved or updates.has_overflowed or not updates.still or is_zero:
        return None
    if not updates.steps:
        return _without_steps(e)
    if updates.steps < 2 * _FEW_STEPS:
        return None
    still = f"no weight has moved in {steps}"
    if not e.is_optimised and (first or updates.with_gradient):
        remedy = "Build the optimiser from the parameters of the model that is trained."
        text = f"{still}, and the optimiser holds none of the model's parameters"
        return Fault("optimizer", text, remedy)
    if not e.is_optimised or updates.with_gradient:
        return None
    if first:
        text = f"{still}. The backward pass gives gradients, but they are gone by optimizer.step()"
        return Fault("optimizer", text, "Call zero_grad() before backward(), or after step().")
    return Fault(
        "optimizer",
        f"{still}, and none has had a gradient",
        "Call backward() on the loss itself, with no detach(), torch.tensor() or no_grad() between "
        "it and the model.",
    )


def _without_steps(e: UpdateEvidence) -> Fault | None:
    idle, progress = e.updates.idle_steps, e.progress
    # A warm-up by epochs spends its first at zero.
    if idle >= _SOME_STEPS and e.is_optimised and progress.epochs > 1:
        text = f"the learning rate has been zero for all of the first {idle} steps"
        return Fault("learning_rate", text, "Step the scheduler, and check its length.")
    if not idle and progress.first_gradient and progress.epochs > EPOCHS_WITHOUT_A_STEP:
        text = f"no optimiser has stepped in {progress.epochs} epochs, and no weight has moved"
        return Fault("optimizer", text, "Call optimizer.step() after the backward pass.")
    return None


def stuck_weights(e: UpdateEvidence) -> tuple[Fault | None, list[int]]:
    """Return a fault for the matrices that stand still while others train, and those matrices."""
    updates, traced = e.updates, e.traced
    is_known = e.progress.knows_all_optimisers and updates.still.keys() <= e.own.keys()
    wait = _FEW_STEPS if is_known else _STEPS_FOR_UNSEEN_OPTIMISERS
    still = {k: w for k, w in updates.still.items() if w.ndim > 1 and w.requires_grad}
    if updates.has_overflowed or (updates.steps < wait and not e.is_late):
        return None, []
    if e.is_late and updates.steady_steps >= _SOME_STEPS:
        rounded = {key: own for key, own in still.items() if key in updates.stepped}
        if rounded:
            return _rounded_away(e, rounded), list(rounded)
    if not (updates.has_moved and e.is_optimised):
        return None, []
    learning = [key for key in traced.trained if key in updates.optimised and key not in still]
    still = {key: own for key, own in still.items() if key not in traced.copies}
    left_out = {
        key: own
        for key, own in still.items()
        if key in updates.with_gradient
        and key not in updates.optimised
        and _should_learn(key, learning, e)
    }
    if left_out := _untrained(left_out, e):
        names = described(left_out, e.model)
        text = f"no optimiser holds the weights of {listed(names)}, which are untrained, get "
        text += f"gradients and have not moved in {updates.steps} steps"
        remedy = "Add them to the optimiser, or set requires_grad=False if they should stay fixed."
        return Fault("optimizer", text, remedy), list(left_out)
    cut_off = {
        key: own
        for key, own in still.items()
        if key in updates.optimised
        and key in traced.places
        and not (key in traced.trained or key in updates.with_gradient)
        and (traced.feeds(key, learning) or not learning)
    }
    is_due = traced.compares_embeddings and updates.steps >= _SOME_STEPS
    if is_due and (cut_off := _untrained(cut_off, e)):
        text = f"no gradient reaches {listed(described(cut_off, e.model))}, whose weights are "
        text += f"untrained, are in the optimiser and have not moved in {updates.steps} steps"
        remedy = "Look for a detach(), torch.tensor() or no_grad() between them and the loss."
        return Fault("optimizer", text, remedy), list(cut_off)
    return None, []


def _should_learn(key: int, learning: list[int], e: UpdateEvidence) -> bool:
    """A probe's features, and the target of a distillation, may be left out on purpose."""
    traced = e.traced
    if not traced.places:
        # Without a trace, a module is taken to come after those that were registered before it.
        order = list(e.own)
        return key in e.own and not e.updates.optimised.isdisjoint(order[: order.index(key)])
    is_compared = traced.compares_embeddings and key in traced.places
    is_on_the_route = is_compared and (e.is_contrastive or traced.feeds(key, learning))
    return is_on_the_route or traced.follows(key, learning)


def _untrained(weights: Mapping[int, Tensor], e: UpdateEvidence) -> dict[int, Tensor]:
    """Leave out the modules that have been trained, and so may be kept as they are."""
    others = (e.own[id(w)] for w in e.model.parameters() if w.ndim > 1 and id(w) not in weights)
    paths = dict(
        zip(weights, outermost_paths([e.own.get(k, "") for k in weights], others), strict=True)
    )
    trained = set()
    for path in set(paths.values()):
        inside = [(e.own[id(w)], w) for w in e.model.parameters() if is_within(e.own[id(w)], path)]
        outside = [("", own) for key, own in weights.items() if paths[key] == path]
        trained |= {path} if looks_trained(inside if path else outside) else set()
    return {key: own for key, own in weights.items() if paths[key] not in trained}


def _rounded_away(e: UpdateEvidence, weights: Mapping[int, Tensor]) -> Fault:
    dtype = str(next(iter(weights.values())).dtype).removeprefix("torch.")
    return Fault(
        "optimizer",
        f"the {dtype} weights of {listed(described(weights, e.model))} have not moved in "
        f"{e.updates.steps} steps, though they had gradients and a learning rate",
        "Keep the weights in float32, raise the learning rate, and see that nothing resets them.",
    )


def zero_epsilon(optimiser: Any, weights: Mapping[int, Tensor]) -> Fault | None:
    """Return a fault if the epsilon that guards a division is zero in the optimiser's own state."""
    for group in groups_of([optimiser]):
        if not isinstance(epsilon := group.get("eps"), float):
            continue
        own = (each for each in group["params"] if id(each) in weights)
        for weight in (each for each in own if each.dtype == torch.float16):
            state = getattr(optimiser, "state", {}).get(weight, {}).values()
            types = {each.dtype for each in state if isinstance(each, Tensor) and each.ndim}
            if types == {torch.float16} and not torch.tensor(epsilon, device="cpu").half():
                return Fault(
                    "optimizer",
                    f"{type(optimiser).__name__}'s eps of {epsilon:g} is zero in float16, the type "
                    "of the weights, so nothing bounds a step once a squared gradient underflows",
                    "Keep the weights in float32 and use mixed precision, or train in bfloat16.",
                )
    return None
