"""What a call is for, as its shapes, its place in the step and its gradient tell."""

import math

import torch
from torch import Tensor, nn

from uniformity_monitor._capture import roles
from uniformity_monitor._capture.step.trace import Call, Probe, Trace

PAST_THE_ENCODER = roles.AFTER_PROJECTOR | {"decoder", "dec", "reconstruction", "recon", "lm"}
_NOT_A_NETWORK = {"loss", "criterion", "discriminator"}
_NOT_IN_A_HEAD = (nn.Conv2d, nn.Conv3d, nn.MultiheadAttention, nn.RNNBase, nn.Embedding)
_DEEPEST_HEAD = 4
_MOST_COLOURS = 4
_WIDEST_TOKEN = 16_384


def pooling_of(probe: Probe) -> str | None:
    """Only the tokens that a pooling takes get a gradient."""
    if probe.gradient is None or probe.gradient.ndim != 3 or probe.shape[1] < 2:
        return None
    reached = probe.gradient != 0
    tokens = reached.any(2)
    if tokens.sum(1).max() == 1:
        return "last" if tokens[:, 1:].any() else "cls"
    return "max" if reached.sum(1).max() == 1 else None


def stages_in(calls: list[Call], scope: str, trace: Trace) -> list[Call]:
    """The first call of each outermost module inside `scope` that the loss depends on.

    A frozen module counts only at the start, as a backbone. Elsewhere it would be a teacher.
    """
    outermost = [
        call
        for call in calls
        if call.path != scope and roles.is_within(call.path, scope) and scope_of(call) == scope
        if trace.has_weights(call) and not words_of(call) & _NOT_A_NETWORK and call.main_output
    ]
    outermost = [c for c in outermost if not roles.words(c.path) & roles.PROMPT] or outermost
    trained = list({c.path: c for c in reversed(outermost) if c.trains}.values())
    trained.sort(key=lambda call: call.start)
    if trained and not was_fed(trained[0]):
        first = trained[0]
        frozen = [c for c in outermost if c.end < first.start and not words_of(c) & roles.TEACHER]
        return [c for c in frozen[-1:] if _input_shape(c) != _input_shape(first)] + trained
    return trained


def scope_of(call: Call) -> str:
    """The nearest other module that made the call."""
    return next((outer.path for outer in call.ancestors() if outer.path != call.path), "")


def predicts(call: Call, trace: Trace) -> bool:
    """Whether its output is a guess at labels or at the input, and not an embedding."""
    output = call.main_output
    if output is None or output.gradient is None:
        return False
    scores = len(output.shape) == 2 and output.shape[1] < 3
    vocabulary = len(output.shape) == 3 and output.shape[2] > _WIDEST_TOKEN
    if scores or vocabulary or is_classifier(call):
        return True
    if reconstructs(call, trace):
        return _is_last(call, trace)
    if len(output.shape) > 2 and is_head_like(call, trace) and _is_last(call, trace):
        return was_fed(call) and not _is_pooled(output)
    return is_head_like(call, trace) and was_fed(call) and not is_by_sample(call, trace)


def reconstructs(call: Call, trace: Trace) -> bool:
    """Whether it gives as many values for a sample as went into the network."""
    entry = _first_input(trace)
    return entry is not None and width_of(call) == math.prod(entry.shape[1:]) and was_fed(call)


def feature_axis(call: Call, probe: Probe, trace: Trace) -> int | None:
    """The axis of the features that its last layer made, if that is not the usual one."""
    parts = [c for c in (call, *call.descendants()) if not c.children and trace.has_weights(c)]
    made = max(parts, key=lambda part: part.end, default=None)
    if made is None or made.main_output is None or len(probe.shape) < 3:
        return None
    module = trace.modules[made.path]
    features = getattr(module, "out_channels", None) or getattr(module, "num_features", None)
    if isinstance(module, nn.Linear | nn.LayerNorm):
        features = made.main_output.shape[-1]
    usual, other = (-1, 1) if len(probe.shape) == 3 else (1, -1)
    return other if probe.shape[other] == features != probe.shape[usual] else None


def _is_pooled(probe: Probe) -> bool:
    """Whether the loss sees the tokens only through a pooling, which moves them all one way."""
    if len(probe.shape) > 3:
        return probe.shape[1] > _MOST_COLOURS
    if probe.gradient is None or probe.gradient.ndim != 3 or pooling_of(probe):
        return True
    return bool(torch.linalg.matrix_rank(probe.gradient[0].float().cpu(), rtol=0.02) <= 1)


def _logit_gradients(call: Call) -> Tensor | None:
    """The gradient of each row or token, if they sum to zero, as they do under a softmax."""
    gradient = call.main_output.gradient if call.main_output else None
    if gradient is None or gradient.ndim < 2 or not gradient.any():
        return None
    rows = gradient.flatten(0, -2).float()
    return rows if (rows.sum(1).abs() <= 0.01 * rows.abs().sum(1)).all() else None


def feeds_a_softmax(call: Call) -> bool:
    return _logit_gradients(call) is not None


def is_classifier(call: Call) -> bool:
    """Under cross-entropy, one class takes most of a row's negative gradient, or two with mixup.

    A sharp teacher comes near to that, so a head that widens into prototypes must show all of it.
    """
    if (gradients := _logit_gradients(call)) is None:
        return _feeds_a_sigmoid(call)
    pulls = (-gradients).clamp_min(0)
    layered = sum(not part.children and part.trains for part in call.descendants()) > 1
    widens = depth_of(call.main_input) == 2 and pulls.shape[1] > 2 * _input_shape(call)[0]
    classes, share = (1, 0.999) if layered and widens else (min(2, pulls.shape[1]), 0.8)
    return bool((pulls.topk(classes).values.sum(1) >= share * pulls.sum(1)).all())


def _feeds_a_sigmoid(call: Call) -> bool:
    """Whether the gradient is a multiple of σ(z) − y, as under binary cross-entropy."""
    probe = call.main_output
    if probe is None or probe.rows is None or probe.gradient is None or probe.gradient.ndim != 2:
        return False
    gradient = probe.gradient.float()
    ratios = gradient / (probe.rows.float().sigmoid() - (gradient < 0).float())
    return bool(ratios.min() > 0.97 * ratios.max())


def is_predictor(stages: list[Call], trace: Trace) -> bool:
    """Whether the last stage follows a projector, and keeps its width or scores prototypes."""
    *_, before, last = stages
    follows = len(stages) > 2 and all(is_head_like(call, trace) for call in (before, last))
    return follows and (width_of(before) == width_of(last) or feeds_a_softmax(last))


def is_autoencoder(call: Call, stages: list[Call]) -> bool:
    """Whether it gives as much as it takes, through something narrower."""
    keeps_size = (
        width_of(call) == math.prod(_input_shape(call)) and not words_of(call) & roles.ENCODER
    )
    return keeps_size and any(2 * width_of(stage) <= width_of(call) for stage in stages)


def has_a_decoder(stages: list[Call]) -> bool:
    return any(words_of(call) & (PAST_THE_ENCODER | roles.SUPERVISED) for call in stages[1:])


def is_network_proper(call: Call, trace: Trace) -> bool:
    """Whether it is an encoder, so that what fed it only projected the input."""
    named = bool(words_of(call) & (roles.BACKBONE | roles.INSIDE_A_BACKBONE))
    past = words_of(call) & (PAST_THE_ENCODER | roles.SUPERVISED) or roles.head_likeness(call.path)
    normalises = "Norm" in type(trace.modules[call.path]).__name__
    return not (past or normalises) and (named or not is_head_like(call, trace))


def is_head_like(call: Call, trace: Trace) -> bool:
    """Whether it is a few dense layers."""
    parts = [part for part in (call, *call.descendants()) if part.method == "forward"]
    modules = [trace.modules[part.path] for part in parts]
    mixing = [m for m in modules if isinstance(m, _NOT_IN_A_HEAD)]
    pointwise = all(getattr(m, "kernel_size", None) == (1, 1) for m in mixing)
    linears = {id(m) for m in [*mixing, *(m for m in modules if isinstance(m, nn.Linear))]}
    return pointwise and 0 < len(linears) <= _DEEPEST_HEAD


def is_by_sample(call: Call, trace: Trace) -> bool:
    """Whether it gives a vector for each sample that went into the network, in any view."""
    output = call.main_output
    earlier = [c.main_input for c in trace.calls if c.start <= call.start and c.main_input]
    entered = sum(probe.shape[0] for probe in earlier if probe.shape and not probe.computed)
    return output is not None and width_of(call) in output.shape[1:] and output.shape[0] <= entered


def _is_last(call: Call, trace: Trace) -> bool:
    return not any(s.start > call.end for s in stages_in(trace.calls, scope_of(call), trace))


def is_linear(call: Call, trace: Trace) -> bool:
    return isinstance(trace.modules[call.path], nn.Linear)


def _first_input(trace: Trace) -> Probe | None:
    return next((c.main_input for c in trace.calls if c.path and trace.has_weights(c)), None)


def was_fed(call: Call) -> bool:
    return not call.detailed or (call.main_input is not None and call.main_input.computed)


def _input_shape(call: Call) -> tuple[int, ...]:
    return tuple(call.main_input.shape[1:]) if call.main_input else ()


def depth_of(probe: Probe | None) -> int:
    return len(probe.shape) if probe else 0


def width_of(call: Call) -> int:
    return math.prod(call.main_output.shape[1:]) if call.main_output else 0


def words_of(call: Call) -> frozenset[str]:
    return roles.words(call.path.removeprefix(scope_of(call)))
