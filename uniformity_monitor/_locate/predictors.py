"""Find the embedding that a predictor or a decoder takes, by module name or by structure."""

from uniformity_monitor._locate import operations
from uniformity_monitor._locate.features import head_input, with_all_frames, with_all_tokens
from uniformity_monitor._locate.loss_uses import Use, is_a_distance
from uniformity_monitor._locate.trace import (
    Node,
    Value,
    ancestors,
    depth_of,
    inputs_of,
    weighted_nodes,
)

_PREDICTOR_WORDS = frozenset({"predictor", "prediction", "pred", "decoder", "dec"})


def features_into(head: Node) -> Value | None:
    return next((each for each in head.inputs if each.is_encoded and each.is_float), None)


def is_in_named_predictor(node: Node) -> bool:
    return any(call.words & _PREDICTOR_WORDS for call in node.calls())


def named_predictor_input(value: Value) -> Value | None:
    """Return the features taken by a module before the value named as a predictor or decoder."""
    values = ancestors([value], lambda v: (p for p in v.parents if p.is_encoded))
    for node in weighted_nodes(values):
        predictor = next((call for call in node.calls() if call.words & _PREDICTOR_WORDS), None)
        given = (
            [v for v in predictor.inputs.values() if v.is_encoded and v.is_float]
            if predictor
            else []
        )
        if given:
            deepest = max(given, key=lambda each: (depth_of(each), each.size))
            return _all_frames_or_tokens(deepest)
    return None


def predictor_input(value: Value, use: Use) -> Value | None:
    """Return the embedding that the value is predicted from, if a predictor made the value."""
    named = named_predictor_input(value)
    if named is None:
        return _inferred_predictor_input(value, use)
    # The step may join the action to the embedding before it calls the predictor.
    state = use.other and _conditioned_predictor_input(value, use.other, use)
    if state and set(inputs_of(state)) < set(inputs_of(named)):
        return _all_frames_or_tokens(state)
    return named


def _inferred_predictor_input(value: Value, use: Use) -> Value | None:
    """Return the input of the layers that the value has passed and its target has not."""
    if use.other is None:
        return None
    given = _plain_predictor_input(value, use.other) or _conditioned_predictor_input(
        value, use.other, use
    )
    return _all_frames_or_tokens(given) if given else None


def _all_frames_or_tokens(given: Value) -> Value:
    """Return all of the encoder's frames or tokens, of which a predictor may get only the past."""
    return with_all_tokens(with_all_frames(head_input(given)))


def _plain_predictor_input(value: Value, target: Value) -> Value | None:
    if target.has_gradient:
        return None
    ours, theirs = (list(weighted_nodes(ancestors([each]))) for each in (value, target))
    shapes = [node.weight_shape for node in theirs]
    if len(ours) <= len(theirs) or [node.weight_shape for node in ours[: len(theirs)]] != shapes:
        return None
    given = features_into(ours[len(theirs)])
    return given if given and given.shape[-1] == value.shape[-1] else None


def _conditioned_predictor_input(value: Value, target: Value, use: Use) -> Value | None:
    """Return the input of a world model's predictor, which also takes an action.

    Unlike the target of a plain predictor, this target may have a gradient.
    """
    theirs = _matrices(target)
    if all("embedding" in node.name for node in theirs) or (
        target.has_gradient and not is_a_distance(use.node)
    ):
        # A recommender scores its users against the same items that their histories are made of.
        return None
    values = ancestors([value])
    ends = [node for node in weighted_nodes(values) if _ends_the_encoder(node, theirs, target)]
    encoder = set(ancestors(output for node in ends for output in node.outputs))
    given, later = {output for node in ends for output in node.outputs}, set[Value]()
    is_conditioned = False
    for each in (each for each in values if each not in encoder):
        operands = [parent for parent in each.parents if parent.from_samples]
        others = [v for v in operands if v not in encoder and v not in given and v not in later]
        if each.node is None or len(others) == len(operands):
            continue
        is_a_join = each.node.name in operations.JOINS
        # A recurrent cell or a bilinear layer takes the action as it is. A mask is not an action.
        is_mixed = each.node.weight_shape is not None
        is_conditioned |= any(
            v.is_encoded or is_a_join or (is_mixed and v.is_float) for v in others
        )
        is_predicted = (
            others or each.node.weight_shape is not None or not later.isdisjoint(operands)
        )
        (later if is_predicted else given).add(each)
    entering = [p for v in values if v in later for p in v.parents if p in given]
    alike = (each for each in entering if each.shape[-1:] == value.shape[-1:])
    return next(alike, None) if is_conditioned else None


def _ends_the_encoder(node: Node, theirs: list[Node], target: Value) -> bool:
    """Return whether the weights up to the node are the target's, or have a teacher's shapes."""
    if node.weight_shape != theirs[-1].weight_shape:
        return False
    ours = _matrices(node.outputs[0])
    if target.has_gradient:
        return [each.weight_id for each in ours] == [each.weight_id for each in theirs]
    return [each.weight_shape for each in ours] == [each.weight_shape for each in theirs]


def _matrices(value: Value) -> list[Node]:
    """Return one node for each weight matrix, since an encoder may run once for every frame."""
    return list({node.weight_id: node for node in weighted_nodes(ancestors([value]))}.values())
