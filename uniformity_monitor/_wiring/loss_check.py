"""Judge a loss by what it prefers, and by the guards against collapse that its step shows."""

import weakref
from dataclasses import dataclass, replace

from torch import Tensor

from uniformity_monitor._locate import operations
from uniformity_monitor._locate.trace import Value, ancestors
from uniformity_monitor._wiring import views
from uniformity_monitor._wiring.comparison import Comparison
from uniformity_monitor._wiring.fault import Fault
from uniformity_monitor._wiring.made_up import MadeUp, Shape
from uniformity_monitor._wiring.pairings import RowTable
from uniformity_monitor._wiring.preferences import Scores, likeliest_scores
from uniformity_monitor._wiring.teachers import Buffer

_FLAT_LOGITS, _SOFT_LOGITS = 0.75, 1.25
"""A temperature of 1 gives a range of 1. Runs from scratch survive it, but fine-tunes do not."""
_LITTLE_GAIN = 0.35
_SMALL_WEIGHT = 0.02
_GOOD = "well-spread, paired embeddings"
_UNKNOWN_PAIRS = "the monitor cannot tell which embeddings it pairs"
_ONE_BATCH = "one batch is too little to tell"
_SPREAD_PAIRS = "the loss rewards matched pairs, not collapse"
_OR_VNE = " The regulariser VNELoss can also prevent collapse."


@dataclass(frozen=True, kw_only=True)
class LossReading:
    """What the replay of one step's loss has shown. It holds no tensor."""

    unchecked: str = ""
    """Why the loss could not be judged, if it could not."""
    sound: str = ""
    """A few words on what was found sound."""
    fault: Fault | None = None
    """A fault of the loss itself, which a later step's replay may lift."""
    batch_fault: Fault | None = None
    """A fault that the step's own embeddings show."""
    doubt: Fault | None = None
    """A weakness that raises no alert, but explains a collapse that nothing else does."""
    unpaired: Fault | None = None
    """No pairing was found. That is a fault if another rank has found one in the same loss."""
    is_contrastive: bool = False
    small_weights: tuple[float, ...] = ()
    """The factors of terms that may be warming up from zero."""
    towers: tuple[frozenset[int], ...] = ()
    """The fault holds only if an optimiser has some of each of these sets of weights."""
    needed_buffers: tuple[Buffer, ...] = ()
    """The queue or centre that keeps the loss from collapsing, if training updates it."""
    chance: float | None = None
    """The loss of a softmax that tells nothing apart."""


def read_loss(
    comparison: Comparison, *, has_fixed_target: bool, is_pretrained: bool
) -> LossReading:
    """Replay the loss. A fixed target, such as a trained teacher, rules out a collapse."""
    if not comparison.embeddings or min(comparison.widths) < 2:
        return LossReading(unchecked="it does not compare embeddings with each other")
    made_up = MadeUp(comparison, RowTable(comparison))
    if made_up.replay.is_too_large or comparison.looks_up_neighbours:
        return LossReading(unchecked="it cannot be replayed")
    is_alone = not (comparison.has_another_task or has_fixed_target)
    reading, best = _by_preferences(made_up, is_alone=is_alone, is_pretrained=is_pretrained)
    if best is None:
        return reading
    if best.clearly_attracts and not comparison.has_another_task:
        is_of_views = is_alone and best.pairing.is_of_views
        same = views.same_view(best) if is_of_views else None
        reading = replace(reading, batch_fault=same or views.wrong_partners(best))
        if same:
            reading = replace(reading, towers=comparison.towers)
    if (reading.fault or reading.batch_fault) and not made_up.reproduces_the_step():
        return LossReading(unchecked="its replay differs from training")
    return replace(reading, small_weights=_small_weights(best)) if reading.fault else reading


def _by_preferences(
    made_up: MadeUp, *, is_alone: bool, is_pretrained: bool
) -> tuple[LossReading, Scores | None]:
    comparison, tried = made_up.comparison, list[Scores]()
    # A fixed target or another task is guard enough, whatever else the loss may hold.
    guard = _guard_of(comparison) if is_alone else ""
    has_attracted = False
    for scores in likeliest_scores(made_up):
        tried.append(scores)
        # Once pairs are known to matter, a small gain at another scale needs no further draws.
        attracts = scores.gains_anything if has_attracted else scores.clearly_attracts
        has_attracted |= attracts
        if not (has_attracted or made_up.table.is_certain or _may_be_flat(scores)):
            # No other scale could prove a fault, since the true pairs may have been missed.
            return _without_attraction(scores, is_alone=is_alone), None
        if not attracts or _is_flat(scores, _SOFT_LOGITS):
            continue
        if not (scores.accepts_a_point or scores.accepts_two_directions):
            return _sound(scores, _SPREAD_PAIRS, is_contrastive=True), scores
        if guard or not is_alone:
            return _guarded(scores, guard), scores
    if not tried:
        return LossReading(unchecked="it cannot be replayed"), None
    if all(each.is_constant for each in tried):
        return LossReading(unchecked="it is constant on this batch"), None
    attracted = [each for each in tried if each.clearly_attracts or each.steadily_attracts]
    if not attracted and any(each.may_attract for each in tried):
        return LossReading(unchecked=_ONE_BATCH), None
    if not attracted:
        return _without_attraction(tried[0], is_alone=is_alone), tried[0]
    best = attracted[0]
    if all(_is_flat(each, _SOFT_LOGITS) for each in attracted):
        is_harmful = is_pretrained or all(_is_flat(each, _FLAT_LOGITS) for each in attracted)
        is_harmful |= best.takes_a_softmax_twice
        is_shown = is_harmful and not comparison.has_another_task
        return _reading(_flat_logits(best), is_shown=is_shown, is_contrastive=True), best
    for each in attracted:
        if not (each.accepts_a_point or each.accepts_two_directions):
            return _sound(each, _SPREAD_PAIRS, is_contrastive=True), each
    if guard or not is_alone:
        return _guarded(best, guard), best
    if made_up.table.has_one_label and best.pairing.rows and best.accepts_a_point:
        return _reading(_unguarded(best), is_shown=True), best
    if not all(map(_has_one_value, comparison.labels)):
        return LossReading(unchecked=_UNKNOWN_PAIRS), best
    # It may be only this batch whose labels hold no negatives.
    reading = _reading(_unguarded(best), is_shown=not comparison.labels)
    return replace(reading, towers=comparison.towers), best


def _has_one_value(labels: Value) -> bool:
    return isinstance(labels.contents, Tensor) and len(labels.contents.unique()) == 1


def _reading(fault: Fault, *, is_shown: bool, is_contrastive: bool = False) -> LossReading:
    if is_shown:
        return LossReading(fault=fault, is_contrastive=is_contrastive)
    return LossReading(doubt=fault, unchecked=_ONE_BATCH, is_contrastive=is_contrastive)


def _sound(scores: Scores, words: str, *, is_contrastive: bool) -> LossReading:
    comparison, chance = scores.made_up.comparison, None
    if is_contrastive and scores.logit_range and not (comparison.other_terms or comparison.labels):
        # Only rows of zeros are as near to a queue as to each other.
        groups = scores.pairing.groups
        chance = scores.made_up.loss(groups, 0, Shape.POINT) if comparison.memory else scores.point
    return LossReading(sound=words, is_contrastive=is_contrastive, chance=chance)


def _guard_of(comparison: Comparison) -> str:
    if comparison.memory:
        return "a queue of negatives"
    if comparison.has_sampled_negatives:
        return "sampled negatives"
    if comparison.has_stop_gradient and comparison.has_predictor:
        return "a stop-gradient and a predictor"
    is_centred = comparison.has_stop_gradient and comparison.centres
    return "a stop-gradient and centring" if is_centred else ""


def _guarded(scores: Scores, guard: str) -> LossReading:
    comparison = scores.made_up.comparison
    words = f"the loss prefers pairs and has {guard}" if guard else "the loss prefers pairs"
    reading = _sound(scores, words, is_contrastive=bool(comparison.memory))
    if comparison.has_predictor or not guard:
        return reading
    state = ancestors([*comparison.memory, *comparison.centres])
    held = (
        v for v in state if v.node is None and not (v.from_weights or v.is_input) and v.size > 1
    )
    buffers = tuple((v.weight_name, weakref.ref(v.contents)) for v in held if v.is_float)
    return replace(reading, needed_buffers=buffers)


def _without_attraction(scores: Scores, *, is_alone: bool) -> LossReading:
    comparison = scores.made_up.comparison
    is_plain = is_alone and not (comparison.labels or comparison.has_hidden_targets)
    if is_plain and (fault := views.never_compared(comparison)):
        return LossReading(fault=fault)
    # A loss may be meant to mix classes, or to match a fixed network's distribution.
    repels = scores.paired > max(scores.shuffled, scores.point) and not scores.ignores_pairs
    is_harmful = repels if comparison.labels else is_alone or not scores.ignores_pairs
    is_reordered = scores.made_up.table.is_reordered
    fault = Fault(
        "pairs" if is_reordered else "loss",
        f"the loss does not draw a sample to its partner. It is {scores.paired:.3g} for {_GOOD}, "
        f"{scores.shuffled:.3g} with the partners shuffled, and {scores.point:.3g} for one point",
        "The step reorders one view's samples, and the loss's targets do not follow them."
        if is_reordered
        else "Check the loss's sign, and the order of its targets and masks.",
    )
    if comparison.has_another_task or not is_harmful:
        return LossReading(unchecked=_UNKNOWN_PAIRS)
    if scores.made_up.table.is_certain:
        return LossReading(fault=fault)
    is_gathered = comparison.graph.trace.exchanges and not comparison.labels
    return LossReading(unchecked=_UNKNOWN_PAIRS, unpaired=fault if is_gathered else None)


def _may_be_flat(scores: Scores) -> bool:
    return not scores.made_up.comparison.labels and scores.steadily_attracts


def _is_flat(scores: Scores, limit: float) -> bool:
    if not 0 < scores.gain < _LITTLE_GAIN * scores.shuffled:
        return False
    return scores.logit_range is not None and scores.logit_range < limit


def _flat_logits(scores: Scores) -> Fault:
    return Fault(
        "loss",
        f"the loss's logits are nearly flat. A perfect match leads by {scores.logit_range:.2g}, so "
        f"the loss is {scores.paired:.3g} for {_GOOD}, against {scores.shuffled:.3g} by chance",
        "Normalise each embedding by itself, divide the similarities by a temperature of 0.05 to "
        "0.5, and take the softmax only once.",
    )


def _unguarded(scores: Scores) -> Fault:
    comparison = scores.made_up.comparison
    if scores.accepts_a_point:
        kind, loss, term = "constant embeddings", scores.point, "negatives or a variance term"
    else:
        kind, loss = "embeddings in two directions", scores.two_directions
        term = "negatives or a covariance term"
    numbers = f"the loss is as low for {kind} ({loss:.3g}) as for good ones ({scores.paired:.3g})"
    has_a_predictor = any(
        len(each.student.weights) != len(each.target.weights) for each in comparison.meetings
    )
    if scores.accepts_a_point and (comparison.labels or comparison.compares_all_rows):
        remedy = "Check the loss's targets, that its labels include negatives, and any temperature."
        return Fault("loss", f"{numbers}, so nothing keeps the samples apart", remedy)
    if comparison.has_stop_gradient:
        lack = "its stop-gradient comes with neither a predictor nor centring"
        remedy = "Compare a predictor's output with the detached target, or centre the target."
    elif has_a_predictor:
        lack = "both branches get gradients"
        remedy = "Is a stop-gradient (.detach()) missing from the target?"
    else:
        lack = "both branches get gradients"
        remedy = f"Add {term}, or else a stop-gradient (.detach()) and a predictor."
    return Fault("loss", f"{numbers}, and {lack}", remedy + _OR_VNE * comparison.is_on_unit_rows)


def _small_weights(scores: Scores) -> tuple[float, ...]:
    graph = scores.made_up.comparison.graph
    made = scores.made_up.run(scores.pairing.groups, scores.scale)
    factors = [
        float(made[each]) if isinstance(each, Value) else each
        for node in scores.made_up.comparison.nodes
        if node.name == "mul" and node.outputs[0] in graph.scalars
        for each in (operations.argument(node, "input", 0), operations.argument(node, "other", 1))
        if not isinstance(each, Value) or (each.size == 1 and not graph.sources.get(each))
    ]
    return tuple(each for each in factors if abs(each) < _SMALL_WEIGHT)
