"""Each cause is a function that returns a sentence with its evidence, or None if it has none."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from uniformity_monitor._core.digits import rounded
from uniformity_monitor._diagnose.evidence import Evidence
from uniformity_monitor._wiring.fault import Fault, by_cause
from uniformity_monitor.rules._thresholds import POINT_SPREAD

_OTHER_SCALE = 10
"""Augmentations change the inputs' deviation by less than this factor."""
_STANDARD_ERRORS = 3
_GROWN, _BLOWN_UP, _SHRUNK, _SLIGHTLY_SHRUNK = 1.5, 5, 0.3, 0.7
"""Ratios of the weights' norm to its first value. The milder ones count only with other signs."""
_STEP_FROM_SCRATCH, _STEP_OF_ADAPTERS, _STEP_IN_A_FINE_TUNE = 0.5, 0.05, 0.004
"""A step is too large if it moves a weight by more than this share of its size."""
_SAFETY = 8
_HEAVY_DECAY = 0.005
"""The share of each weight that a step removes. Usual recipes stay below a tenth of it."""
_DIVERGED = 10
_DEAD, _ONCE_ALIVE = 0.9, 0.7
_TRAIN_MODE_GAIN = 4
"""Eval mode is the cause if spread times rank is this many times higher in train mode."""


def inputs(e: Evidence) -> str | None:
    trained, held_out = e.trained_inputs, e.held_out_inputs
    if e.training.broke_on_an_input:
        return (
            f"a training input held NaN or infinity at step {e.training.broke_at}, and the loss "
            "has not been finite since"
        )
    is_non_finite = e.layer is not None and e.layer.spread is None
    for kind, given in (("training", trained), ("held-out", held_out)):
        if is_non_finite and given and not given.are_finite:
            return f"the {kind} inputs hold NaN or infinity"
    if _are_inputs_identical(e):
        return "every held-out sample reaches the model as the same input"
    if not (trained and held_out and trained.are_finite and held_out.deviation > 0):
        return None
    if 1 / _OTHER_SCALE < trained.deviation / held_out.deviation < _OTHER_SCALE:
        return None
    return (
        f"training's inputs deviate by {trained.deviation:.2g} across a batch, and held-out ones "
        f"by {held_out.deviation:.2g}"
    )


def _are_inputs_identical(e: Evidence) -> bool:
    """A constant input alone is no evidence, since the first module may read positions."""
    first = e.first_profile.points[-1].spread if e.first_profile.points else None
    was_a_point = first is not None and first < POINT_SPREAD
    return was_a_point and e.held_out_inputs is not None and e.held_out_inputs.deviation == 0


def pairs(e: Evidence) -> str | None:
    trained, held_out = e.trained_pairs, e.held_out_pairs
    if not (trained and held_out):
        return None
    lead, own_lead = held_out.share - 1 / 2, trained.share - 1 / 2
    noise = (trained.noise**2 + held_out.noise**2) ** 0.5
    if lead - own_lead < _STANDARD_ERRORS * noise or own_lead > max(lead / 3, 2 * trained.noise):
        return None
    return (
        f"the training pairs do not match. A sample's partner is nearer than {trained.share:.0%} "
        f"of the other samples, where chance gives 50% and the held-out pairs {held_out.share:.0%}"
    )


def learning_rate(e: Evidence) -> str | None:
    rate = e.training.rate
    is_harmful = e.growth > _GROWN or not e.is_loss_improving
    is_long = e.step_ratio > _max_relative_step(e)
    if rate and e.has_just_jumped(rate) and (is_harmful or is_long):
        rise = f"the learning rate rose from {_short(rate.jumped_from)} to {_short(rate.jumped_to)}"
        return f"{rise} at {rate.jumped_at}{_damage_clause(e)}"
    if e.growth < _SLIGHTLY_SHRUNK:
        return None
    if rate and is_long and (e.growth > _BLOWN_UP or not e.was_stable_at_peak_rate):
        share = f"{e.step_ratio:.1%} of" if e.step_ratio < 1 else f"{e.step_ratio:.3g} times"
        step = f"each step moves a weight by up to {share} its size{_damage_clause(e)}"
        explains_a_nan = e.are_weights_non_finite and e.step_ratio > _STEP_FROM_SCRATCH
        if e.growth > _GROWN or e.may_loss_be_worse or explains_a_nan:
            return f"at a learning rate of {_short(rate.peak)} {step}{_earlier_failure(e)}"
    first, highest = e.training.first_loss, e.training.highest_loss
    has_diverged = (
        first and highest and e.are_weights_non_finite and highest > _DIVERGED * abs(first)
    )
    at_the_rate = f" at a learning rate of {_short(e.failed_rate)}" if e.failed_rate else ""
    if has_diverged:
        return f"the loss rose from {first:.3g} to {highest:.3g}{at_the_rate}, and then to NaN"
    # Adam's short steps add up to much in a long run.
    if e.growth > _BLOWN_UP and not e.training.is_adaptive:
        return f"the weights' norm grew {e.growth:.3g}-fold{at_the_rate}"
    return None


def weight_decay(e: Evidence) -> str | None:
    decay, rate = e.training.decay, e.training.rate
    is_heavy = decay and rate and decay.peak * rate.peak > _HEAVY_DECAY
    is_suspect = e.is_pretrained or e.has_just_jumped(decay)
    if e.growth >= (1 if is_heavy else _SLIGHTLY_SHRUNK if is_suspect else _SHRUNK):
        return None
    shrunk = f"the weights' norm has fallen to {e.growth:.2g} of its start"
    if decay and e.has_just_jumped(decay):
        rise = f"the weight decay rose from {decay.jumped_from:g} to {decay.jumped_to:g}"
        return f"{rise} at {decay.jumped_at}, and {shrunk}"
    if decay and rate and decay.peak:
        settings = f"a weight decay of {decay.peak:g} at a learning rate of {_short(rate.peak)}"
        return f"{shrunk}, under {settings}"
    return f"{shrunk}, though the optimiser has no decay" if decay else shrunk


def overflow(e: Evidence) -> str | None:
    if e.are_weights_non_finite or (e.held_out_inputs and not e.held_out_inputs.are_finite):
        return None
    stays_non_finite = e.with_batch_statistics is None or e.with_batch_statistics.spread is None
    broken = next((each for each in e.profile.points if each.spread is None), None)
    if broken and broken.is_half and stays_non_finite:
        return f"`{broken.module}` passes float16's limit of 65,504, though all weights are finite"
    is_in_half = any(each.is_half for each in e.profile.points)
    if is_in_half and not broken and e.training.broke_at is not None:
        return (
            f"in float16, whose limit is 65,504, the loss has not been finite since step "
            f"{e.training.broke_at}, though the weights and the embeddings are"
        )
    return None


def batch_norm(e: Evidence) -> str | None:
    stored, fresh = e.layer, e.with_batch_statistics
    if not (stored and fresh and fresh.spread):
        return None
    sound = f"with each batch's own they are {fresh.spread:.2g} and {fresh.rank:.3g}"
    if stored.spread is None:
        return f"with BatchNorm's running statistics its spread and rank are NaN, and {sound}"
    if fresh.spread * fresh.rank < _TRAIN_MODE_GAIN * stored.spread * stored.rank:
        return None
    return (
        f"with BatchNorm's running statistics the layer's spread is {stored.spread:.2g} and its "
        f"rank {stored.rank:.3g}, and {sound}"
    )


def dead_units(e: Evidence) -> str | None:
    before = {each.call: each.dead for each in e.first_profile.points}
    is_constant = e.layer is not None and (e.layer.spread or 0) < POINT_SPREAD
    for point in e.profile.points:
        was = before.get(point.call)
        # A residual branch may be made to start at zero.
        if point.dead >= _DEAD and (is_constant or (was is not None and was < _ONCE_ALIVE)):
            earlier = "" if was is None else f", against {was:.0%} at the start"
            units = f"{point.dead:.0%} of the units at `{point.module}`"
            return f"{units} are zero for every sample{earlier}"
    return None


def loss(e: Evidence) -> str | None:
    training, named = e.training, f", {e.loss_object}," if e.loss_object else ""
    are_rows_finite = e.layer is not None and e.layer.spread is not None
    if training.broke_at is not None and are_rows_finite and not e.are_weights_non_finite:
        return (
            f"the loss{named} has not been finite since step {training.broke_at}, though the "
            "weights and the embeddings are"
        )
    if weakness := _weakness_of_the_loss(e):
        return _with_the_loss_object(weakness.evidence, e)
    return None


def _with_the_loss_object(text: str, e: Evidence) -> str:
    return f"{text}. The loss is {e.loss_object}" if e.loss_object else text


def _weakness_of_the_loss(e: Evidence) -> Fault | None:
    """A falling loss is no evidence, since a sound one falls under other causes too."""
    return e.wiring.hazard if e.are_weights_non_finite else e.wiring.doubt


def _max_relative_step(e: Evidence) -> float:
    if not e.is_pretrained:
        return _STEP_FROM_SCRATCH
    trains_adapters = e.first_weights is not None and e.first_weights.are_adapters
    return _STEP_OF_ADAPTERS if trains_adapters else _STEP_IN_A_FINE_TUNE


def _short(rate: float) -> str:
    """Format a number with two significant digits, as 100 rather than 1e+02."""
    return f"{rounded(rate):g}"


def _earlier_failure(e: Evidence) -> str:
    failed, rate = e.failed_rate, e.training.rate
    is_earlier = failed and rate and _short(failed) != _short(rate.peak)
    return f". Training broke at {_short(failed)}" if failed and is_earlier else ""


def _damage_clause(e: Evidence) -> str:
    training = e.training
    if e.are_weights_non_finite:
        return ", and the weights are no longer finite"
    if e.growth > _GROWN:
        return f", and the weights' norm grew {e.growth:.3g}-fold"
    if training.loss is None or training.best_loss is None or e.is_loss_improving:
        return ""
    best, now = f"{training.best_loss:.3g}", f"{training.loss:.3g}"
    if best == now:
        return f", and the loss is still {now}"
    return f", and the loss has gone from {best} to {now}"


@dataclass(frozen=True)
class Cause:
    find: Callable[[Evidence], str | None]
    remedy: str


CAUSES = {
    "inputs": Cause(inputs, "Look at a training batch as the model gets it."),
    "pairs": Cause(pairs, "Look for a shuffle or an offset that moves one view and not the other."),
    "learning_rate": Cause(learning_rate, "Lower the learning rate."),
    "weight_decay": Cause(
        weight_decay, "Lower the weight decay, or the loss's penalty on weights."
    ),
    "overflow": Cause(overflow, "Train in bfloat16 or float32."),
    "dead_units": Cause(dead_units, "Put a norm before those units, or use a leaky activation."),
    "batch_norm": Cause(batch_norm, "Let BatchNorm's running statistics follow training."),
    "loss": Cause(
        loss, "Check the loss's settings and labels, and what in it keeps samples apart."
    ),
}
"""An earlier cause can bring about a later one, so it is the likelier if both have evidence."""


def causes_in(evidence: Evidence, earlier: Mapping[str, str]) -> dict[str, str]:
    """Return the sentence of each cause that has evidence, the likeliest first.

    A cause found `earlier` in the episode still counts, since a damaged model hides evidence.
    """
    texts = {name: cause.find(evidence) or earlier.get(name) for name, cause in CAUSES.items()}
    found = {name: text for name, text in texts.items() if text}
    # A weakness of the loss has been there all along, so it is blamed only if nothing else is.
    found = {name: text for name, text in found.items() if name != "loss" or len(found) == 1}
    wiring = {name: each.evidence for name, each in by_cause(evidence.wiring.faults).items()}
    if "loss" in wiring:
        wiring["loss"] = _with_the_loss_object(wiring["loss"], evidence)
    # A fault in the wiring leads, unless something has just happened to the run.
    events = {
        "inputs": evidence.training.broke_on_an_input,
        "learning_rate": evidence.has_just_jumped(evidence.training.rate),
    }
    first = {name: text for name, text in found.items() if events.get(name)}
    return first | wiring | found | wiring


def remedy_for(cause: str, e: Evidence) -> str:
    if fault := by_cause(e.wiring.faults).get(cause):
        return fault.remedy
    if cause == "loss" and (weakness := _weakness_of_the_loss(e)):
        return weakness.remedy
    if cause == "inputs" and _are_inputs_identical(e):
        return "Check the tokenizer or the preprocessing."
    if cause == "learning_rate" and e.has_just_jumped(e.training.rate):
        return "Fix the code that raises the learning rate there."
    return CAUSES[cause].remedy


def safe_rate(e: Evidence) -> float | None:
    """Return the learning rate from before a jump, or a tenth of the one that broke the run."""
    rate, failed = e.training.rate, e.failed_rate
    if rate is None or not failed:
        return None
    safe = rate.jumped_from if e.has_just_jumped(rate) and rate.jumped_from else failed / 10
    if e.step_ratio:
        safe = min(safe, rate.peak * _max_relative_step(e) / _SAFETY / e.step_ratio)
    return float(f"{safe:.1g}")
