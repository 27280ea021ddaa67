"""Choose the embedding among a training step's tensors, from what the loss does with each.

Module names break ties, and tell a projector from the predictor or decoder that follows it.
"""

from dataclasses import dataclass, replace
from enum import Enum

from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._locate import layers, operations
from uniformity_monitor._locate.bottleneck import bottleneck
from uniformity_monitor._locate.features import (
    embedding_on,
    feature_path,
    has_row_per_token,
    head_input,
    is_neutral,
    output_feature_axis,
    without_positions,
)
from uniformity_monitor._locate.loss_uses import Use, UseKind, uses_in
from uniformity_monitor._locate.predictors import (
    features_into,
    is_in_named_predictor,
    named_predictor_input,
    predictor_input,
)
from uniformity_monitor._locate.targets import Target, named_target, target_at
from uniformity_monitor._locate.trace import (
    Call,
    Node,
    Trace,
    Value,
    ancestors,
    depth_of,
    trained_by,
    weighted_nodes,
)
from uniformity_monitor._torch import roles


class Reason(Enum):
    """Why a tensor was chosen. Each value is the text that is printed with the route."""

    COMPARED = "which the loss compares between samples"
    PROTOTYPES = "which the loss scores against prototypes"
    BOTTLENECK = "the bottleneck of a reconstruction"
    CLASSIFIED = "which the classifier is given"
    REGRESSED = "which the head that predicts the targets is given"
    MATCHED = "which the loss holds to target vectors"
    LOSS_WEIGHTS = "which the loss's own weights are given"
    GUESS = "a guess, as the loss neither compares, classifies nor reconstructs it"


_PRIORITY = {
    Reason.COMPARED: 4,
    Reason.PROTOTYPES: 4,
    Reason.MATCHED: 3,
    Reason.BOTTLENECK: 3,
    Reason.CLASSIFIED: 2,
    Reason.LOSS_WEIGHTS: 2,
    Reason.REGRESSED: 1,
    Reason.GUESS: 0,
}
_REASON_OF_A_USE = {
    UseKind.SIMILARITY: Reason.COMPARED,
    UseKind.OTHER_WEIGHTS: Reason.LOSS_WEIGHTS,
    UseKind.RECONSTRUCTION: Reason.MATCHED,
    UseKind.PREDICTION: Reason.MATCHED,
    UseKind.SOFTMAX: Reason.GUESS,
    UseKind.UNKNOWN: Reason.GUESS,
}
_EMBEDDING_REASONS = Reason.COMPARED, Reason.PROTOTYPES, Reason.MATCHED, Reason.BOTTLENECK
_COMPILED = "a guess from names, as the inside of a compiled module is not seen"

_NOT_THE_STUDENT = roles.TEACHER | {"discriminator", "loss", "criterion"}
_MAX_HEAD_LAYERS = 4
_MIN_TARGET_EMBEDDING_WIDTH = 32
"""Narrower targets are quantities to predict, and wider ones another model's embeddings."""
_MIN_POOLED_CHANNELS = 8
"""A feature map with fewer channels is flattened, since its mean would say little."""
_MAX_FLATTENED_WIDTH = 16_384


@dataclass(frozen=True, eq=False)
class Choice:
    value: Value
    reason: Reason
    use: Use
    head: Node | None = None
    """The node of the head that takes the value, if that is why the value was chosen."""


def choices_in(trace: Trace) -> list[Choice]:
    """Return the tensor that each term of the loss points to, the likeliest embedding first."""
    found = [_chosen_by(use, trace) for use in uses_in(trace)]
    distinct = {_identity(choice): choice for choice in found}
    ranks = {key: _sort_key(choice) for key, choice in distinct.items()}
    return sorted(found, key=lambda choice: ranks[_identity(choice)], reverse=True)


def _identity(choice: Choice) -> tuple[Value, Reason, Node]:
    """Return everything that the choice's ranking depends on."""
    return choice.value, choice.reason, choice.use.last_layer


def is_an_embedding(choice: Choice) -> bool:
    """Return whether the loss trains the value as an embedding, and not only as a head's input."""
    return choice.value.has_gradient and choice.reason in _EMBEDDING_REASONS


def target_of(choice: Choice, name: str, trace: Trace) -> Target:
    if (layer := _inside_a_compiled_head(choice, name, trace)) and (
        target := named_target(layer, trace)
    ):
        return target
    value, reason = choice.value, choice.reason
    note = reason.value
    has_a_head = reason is Reason.PROTOTYPES or (
        reason is not Reason.BOTTLENECK and _is_a_heads_output(value, trace)
    )
    if not has_a_head:
        note += f", {'and' if reason is Reason.GUESS else 'as'} {layers.NO_PROJECTOR_FOUND}"
    target = target_at(value, name, note, trace, choice.head)
    target = replace(target, lacks_a_projector=not has_a_head)
    is_thin = (
        value.ndim > 3 and value.shape[1] < _MIN_POOLED_CHANNELS and not target.layer.feature_axis
    )
    if is_thin and value.size <= _MAX_FLATTENED_WIDTH * value.shape[0]:
        return replace(target, layer=replace(target.layer, pool="flatten"))
    return target


def embedding_behind(value: Value, trace: Trace) -> Value:
    """Return the embedding behind an operand of the loss, preferring a projector's own output."""
    chain = feature_path(value)
    best = embedding_on(chain, trace)
    named = [v for v in chain[: chain.index(best) + 1] if v.ndim == 2 and _projector_of(v, trace)]
    return named[-1] if named and named[-1].shape == best.shape else best


def _chosen_by(use: Use, trace: Trace) -> Choice:
    output, last_layer = use.chain[0], use.last_layer
    given = features_into(last_layer)
    is_projected = output.ndim == 2 and _projector_of(
        embedding_behind(use.operand, trace), trace, least=3
    )
    if given is not None and use.kind is UseKind.RECONSTRUCTION:
        if not is_projected or named_predictor_input(output):
            code = without_positions(head_input(bottleneck(given)), trace)
            return Choice(code, Reason.BOTTLENECK, use)
    elif given is not None and _predicts(use, is_projected=bool(is_projected)):
        return _choose_head_input(use, given, trace)
    operand = _last_module_output(use.chain, trace) if use.kind is UseKind.UNKNOWN else use.operand
    value = embedding_behind(operand, trace)
    earlier = predictor_input(value, use)
    return Choice(
        _projector_output(earlier, trace) if earlier else value, _REASON_OF_A_USE[use.kind], use
    )


def _last_module_output(chain: list[Value], trace: Trace) -> Value:
    """Return the last module output before an unknown loss, or else the first value. Prefer 2D."""
    flat = [each for each in chain if each.ndim == 2]
    returned = [each for each in flat or chain if each in trace.returned_by]
    return returned[-1] if returned else (flat or chain)[0]


def _predicts(use: Use, *, is_projected: bool) -> bool:
    """Return whether the last weight matrix gives scores or quantities, and not an embedding."""
    output = use.chain[0]
    if use.kind is UseKind.PREDICTION:
        is_wide = output.ndim == 2 and output.shape[1] >= _MIN_TARGET_EMBEDDING_WIDTH
        is_a_distance = use.node.name in ("sub", "mse_loss", "l1_loss", "smooth_l1_loss")
        return not (is_a_distance and (is_wide or is_projected))
    is_a_score = output.shape[output_feature_axis(output)] == 1
    return use.kind is UseKind.SOFTMAX or (use.kind is UseKind.UNKNOWN and is_a_score)


def _choose_head_input(use: Use, given: Value, trace: Trace) -> Choice:
    head, logits = use.last_layer, use.chain[0]
    has_classes = use.other is not None and not use.other.is_float
    if use.kind is UseKind.SOFTMAX and not has_classes and _has_teacher_targets(use, trace):
        scored = head_input(given, head)
        # The head itself may be named like a predictor.
        earlier = None if is_in_named_predictor(head) else named_predictor_input(scored)
        return Choice(_projector_output(earlier or scored, trace), Reason.PROTOTYPES, use, head)
    if has_classes or logits.shape[-1] <= given.shape[-1]:
        head = _first_layer_of_head(head) or head
    value = head_input(features_into(head) or given, head)
    if earlier := named_predictor_input(value):
        value = _projector_output(earlier, trace)
    elif _projector_of(projected := _projector_output(value, trace), trace, least=3):
        value = projected
    is_classifier = use.kind is UseKind.SOFTMAX or use.node.name not in (
        "sub",
        "mse_loss",
        "l1_loss",
    )
    return Choice(value, Reason.CLASSIFIED if is_classifier else Reason.REGRESSED, use, head)


def _has_teacher_targets(use: Use, trace: Trace) -> bool:
    """Return whether the softmax is compared with a network's output, and not with labels."""
    if use.other is not None:
        return use.other.is_encoded or use.other.is_noise
    later = trace.descendants(use.node.outputs)
    others = {p for value in later if value in trace.trained for p in value.parents} - set(later)
    others -= set(use.node.inputs)
    has_labels = any(each.from_samples and not each.is_encoded for each in others)
    # A scalar is only another term of the loss.
    return not has_labels and any(each.is_encoded and each.ndim for each in others)


def _first_layer_of_head(last: Node) -> Node | None:
    """Return the first layer of the small MLP that `last` ends, if a network feeds that MLP."""
    for call in last.calls():
        given = next(iter(call.inputs.values()), None)
        if not call.path or given is None or not given.is_encoded or call.site[1] != "forward":
            continue
        inner = ancestors(last.outputs, lambda v, call=call: filter(call.made, v.parents))  # type: ignore[misc]
        weighted = list(weighted_nodes(inner))
        is_dense = len(weighted) <= _MAX_HEAD_LAYERS and all(
            node.name == "linear" for node in weighted
        )
        follows_a_network = any(
            "embedding" not in node.name for node in weighted_nodes(ancestors([given]))
        )
        if is_dense and follows_a_network and given.ndim == last.outputs[0].ndim:
            return weighted[0]
    return None


def _projector_output(value: Value, trace: Trace) -> Value:
    """Return the projector's own output, if the value only rescales that output."""
    chain = feature_path(value)
    while (
        len(chain) > 1 and not _projector_of(chain[-1], trace) and is_neutral(chain[-1], chain[-2])
    ):
        chain.pop()
    return (
        chain[-1] if _projector_of(chain[-1], trace) and chain[-1].shape == value.shape else value
    )


def _projector_of(value: Value, trace: Trace, least: int = 1) -> Call | None:
    """Return the call that gave the value, if its module or parent is named like a projector."""
    for call in reversed(trace.returned_by.get(value, ())):
        paths = [path for path in (call.path, roles.parent(call.path)) if layers.is_a_head(path)]
        own = [
            path for path in paths if call.path in (path, layers.online_part(trace.modules, path))
        ]
        if any(roles.head_name_score(path) >= least for path in own):
            return call
    return None


def _is_a_heads_output(value: Value, trace: Trace) -> bool:
    for each in feature_path(value):
        for call in trace.returned_by.get(each, ()):
            is_fed = any(given.is_encoded for given in call.inputs.values())
            is_outermost = call.parent is None or not call.parent.path
            is_network = roles.own_words(call.path) & roles.BACKBONE or not call.made(
                feature_path(value)[0]
            )
            if _projector_of(each, trace) or (is_fed and is_outermost and not is_network):
                return True
    return False


def _sort_key(choice: Choice) -> tuple[object, ...]:
    value, last_layer = choice.value, choice.use.last_layer
    words = frozenset[str]().union(*(call.words for call in last_layer.calls()))
    # The loss may reach the value through a predictor, or through frozen prototypes.
    weighted = [last_layer, *weighted_nodes(feature_path(value)[:1])]
    heads = [call.path for node in weighted for call in node.calls() if layers.is_a_head(call.path)]
    return (
        not words & _NOT_THE_STUDENT,
        any(node.is_trained for node in weighted),
        # A probe on detached features does not train them.
        value.has_gradient,
        _PRIORITY[choice.reason],
        value.ndim == 2,
        max(map(layers.head_score, heads), default=()),
        # One head may serve both the class token and the patches.
        not has_row_per_token(value),
        # A network on a teacher's outputs is deep, but few of its layers are trained.
        sum(node.is_trained for node in weighted_nodes(trained_by([value]))),
        depth_of(value),
        -value.number,
    )


def _inside_a_compiled_head(choice: Choice, name: str, trace: Trace) -> Layer | None:
    """Choose a layer by name, if the last weight matrices ran inside a compiled module."""
    last_layer, modules = choice.use.last_layer, trace.modules
    call = last_layer.scope
    if last_layer.name != operations.UNTRACED or call is None:
        return None
    if any(inner.parent is call for inner in trace.calls) or layers.is_a_head(call.path):
        return None
    inside = {path: module for path, module in modules.items() if roles.is_within(path, call.path)}
    kind = choice.use.kind
    named = [path for path in layers.projector_candidates(modules) if path in inside]
    if named and (kind is not UseKind.SOFTMAX or roles.head_name_score(named[0]) == 3):
        return replace(layers.bottleneck_or_whole(name, named[0], modules), note=_COMPILED)
    dense = [path for path, module in inside.items() if hasattr(module, "out_features")]
    is_a_lone_head = len(dense) == 1 and features_into(last_layer) is not None
    if kind in (UseKind.SOFTMAX, UseKind.PREDICTION) and dense and not is_a_lone_head:
        return Layer(name, dense[-1], read_input=True, note=_COMPILED)
    encoders = [path for path in layers.encoder_candidates(modules) if path in inside]
    is_compared = choice.use.kind is UseKind.SIMILARITY
    return Layer(name, encoders[0], note=_COMPILED) if encoders and not is_compared else None
