"""Find the tensors that are watched beside the chosen one: its backbone, and other embeddings."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from uniformity_monitor._core.metric_table import BACKBONE
from uniformity_monitor._locate import operations
from uniformity_monitor._locate.choice import Choice, Reason, is_an_embedding, target_of
from uniformity_monitor._locate.features import feature_path, head_input, is_neutral
from uniformity_monitor._locate.layers import FEEDS_THE_PROJECTOR, is_a_head
from uniformity_monitor._locate.predictors import features_into
from uniformity_monitor._locate.targets import Target, target_at
from uniformity_monitor._locate.towers import Towers
from uniformity_monitor._locate.trace import (
    Node,
    Trace,
    Value,
    ancestors,
    inputs_of,
    weighted_nodes,
)
from uniformity_monitor._torch import roles

_ALSO_COMPARED = "which the loss also compares"
_BY_COMPARING = Reason.COMPARED, Reason.PROTOTYPES
_MAX_PROJECTOR_LAYERS = 4
_PROJECTOR = 3
"""The `head_name_score` of a projector. A backbone may itself end in a `head`."""
_DENSE = operations.MATRIX_PRODUCTS | {"linear"}
_KEEPS_A_SUBSPACE = operations.TRANSPOSES | {"mean", "sum", "getitem", "select", "batch_norm"}
_KEEPS_A_SUBSPACE |= {"layer_norm", "rms_norm", "adaptive_avg_pool1d", "adaptive_avg_pool2d"}


def further_targets(
    choices: Sequence[Choice], towers: Towers | None, names: Sequence[str], trace: Trace
) -> list[Target]:
    """Return targets for as many of the `names` as the step has. The first choice is watched."""
    first = choices[0]
    backbone = backbone_of(first.value, first.reason, trace) if BACKBONE in names else None
    others = list(_other_embeddings(choices, trace))
    own = map(_weights_of, towers.embeddings) if towers and towers.are_peers else ()
    if _weights_of(first.value) not in own:
        # Only two towers are given their inputs together. Any other layer would lose its views.
        others = [c for c in others if set(inputs_of(c.value)) <= set(inputs_of(first.value))]
    if backbone:
        others = [each for each in others if _weights_of(each.value) != _weights_of(backbone.value)]
    targets = [backbone] if backbone else []
    for name, choice in zip((name for name in names if name != BACKBONE), others, strict=False):
        target = target_of(choice, name, trace)
        targets.append(replace(target, layer=replace(target.layer, note=_ALSO_COMPARED)))
    return targets


def backbone_of(value: Value, reason: Reason, trace: Trace) -> Target | None:
    """Return the trained features that feed the projector of a value chosen for this reason."""
    features, head = _projector_input(value, reason) or (None, None)
    if features is None or not features.has_gradient:
        return None
    return target_at(features, BACKBONE, FEEDS_THE_PROJECTOR, trace, head)


def source_of(value: Value) -> str:
    """Return the path of the module that holds the last weight matrix before the value."""
    return _source_of_node(_last_matrix(value))


def identity_of(target: Target) -> str:
    """Return a name for the tensor that is the same in every step that computes it."""
    # Which block of a stack, or which expert, runs last may differ from step to step.
    stack = re.split(r"(?:^|\.)\d", source_of(target.value))[0]
    return stack if target.layer.read_input else f"{stack} {target.layer.path}"


def trained_sources(trace: Trace) -> set[str]:
    """Return the `source_of` every tensor that the step's gradients flow through."""
    return set(map(_source_of_node, weighted_nodes(trace.trained)))


def allowed_dims(target: Target, choices: Sequence[Choice]) -> float | None:
    """Return how many directions the architecture allows the target, which may be infinite.

    It is None unless the target is a backbone that is trained by comparing samples. A projector, a
    classifier's input and an autoencoder's code have no need of all their directions.
    """
    if not choices or choices[0].reason not in _BY_COMPARING:
        return None
    backbone = (_projector_input(choices[0].value, choices[0].reason) or [choices[0].value])[0]
    last, own = _last_matrix(backbone), _last_matrix(target.value)
    is_the_backbone = last is not None and own is not None and last.weight_id == own.weight_id
    return _narrowest_before(backbone) if is_the_backbone and backbone.has_gradient else None


def _source_of_node(node: Node | None) -> str:
    return node.scope.path if node and node.scope else ""


def _last_matrix(value: Value) -> Node | None:
    """Return the node of the last weight matrix before the value, or before a whole output."""
    while (node := feature_path(value)[0].node) and node.weight_shape is None:
        if (earlier := features_into(node)) is None:
            return None
        value = earlier
    return node


def _projector_input(value: Value, reason: Reason) -> tuple[Value, Node] | None:
    """Return the features that feed the value's projector, and that projector's first matrix."""
    node = _last_matrix(value)
    for _ in range(_MAX_PROJECTOR_LAYERS) if reason is not Reason.BOTTLENECK else ():
        if node is None or (given := features_into(node)) is None:
            break
        if head := _named_head(node):
            found = _input_of_head(head, node)
            # One projector may follow another.
            earlier = _last_matrix(found[0]) if found else None
            if earlier is None or roles.head_name_score(_named_head(earlier) or "") < _PROJECTOR:
                return found
            node = earlier
            continue
        is_dense = node.name in _DENSE and given.ndim == 2
        if not is_dense or reason not in (*_BY_COMPARING, Reason.MATCHED):
            break
        if _ends_a_network(given, node):
            return _input_of_head(_outermost_module_taking(given, node), node)
        node = _last_matrix(given)
    return None


def _named_head(node: Node) -> str | None:
    """Return the path of the outermost module around the node that is named like a projector."""
    paths = roles.ancestor_paths(node.scope.path) if node.scope else []
    return next(filter(is_a_head, paths), None)


def _outermost_module_taking(given: Value, node: Node) -> str | None:
    return next((c.path for c in node.calls() if c.path and not c.made(given)), None)


def _input_of_head(path: str | None, node: Node) -> tuple[Value, Node] | None:
    """Return what enters the module at `path`, or else the node, and the first matrix inside."""

    def is_inside(each: Node | None) -> bool:
        return bool(path and each and each.scope and roles.is_within(each.scope.path, path))

    while (given := features_into(node)) and (earlier := _last_matrix(given)):
        if not is_inside(earlier):
            inner = (call for call in node.calls() if path and roles.is_within(call.path, path))
            taken = (v for call in inner for v in call.inputs.values() if v in feature_path(given))
            return head_input(next(taken, given), node), node
        node = earlier
    return None


def _ends_a_network(features: Value, reader: Node) -> bool:
    """Return whether the features are pooled from maps or tokens, or leave a module of layers."""
    matrices = list(weighted_nodes(ancestors([features])))
    if all("embedding" in each.name for each in matrices):
        return False
    path = feature_path(features)
    is_pooled = any(each.ndim > 2 and features.shape[1] in each.shape[1:] for each in path)
    last = _last_matrix(features)
    if is_pooled or last is None or _named_head(last):
        return is_pooled
    return len([call for call in last.calls() if call not in reader.calls() and call.path]) > 1


def _other_embeddings(choices: Sequence[Choice], trace: Trace) -> Iterator[Choice]:
    """Yield each further embedding once, from the pass that has most in common with the first's."""
    first = choices[0].value
    shared, inputs = set(ancestors([first])), set(inputs_of(first))
    alike: dict[object, list[Choice]] = {}
    for choice in choices[1:]:
        if choice.reason in _BY_COMPARING and is_an_embedding(choice) and _is_trained(choice.value):
            own = replace(choice, value=_before_other_passes(choice.value, trace))
            alike.setdefault(_weights_of(own.value), []).append(own)
    alike.pop(_weights_of(first), None)

    def likeness(choice: Choice) -> tuple[bool, int]:
        own = ancestors([choice.value])
        return inputs.issuperset(v for v in own if v.is_input), len(shared.intersection(own))

    for options in alike.values():
        yield max(options, key=likeness)


def _before_other_passes(value: Value, trace: Trace) -> Value:
    """Return the network's own output, if the loss then matches its rows with another view's."""
    path = feature_path(value)
    inputs = set(inputs_of(path[0]))
    operands = (parent for each in path[1:] for parent in each.parents if parent.is_encoded)
    if all(inputs.issuperset(inputs_of(operand)) for operand in operands):
        return value
    outputs = (v for v in path if any(call.made(path[0]) for call in trace.returned_by.get(v, ())))
    return next((v for v in reversed(list(outputs)) if inputs.issuperset(inputs_of(v))), path[0])


def _is_trained(value: Value) -> bool:
    return any(node.is_trained for node in weighted_nodes(ancestors([value])))


def _weights_of(value: Value) -> object:
    """Return a key that is equal for one network's embeddings of different views."""
    first, last = next(weighted_nodes(ancestors([value])), None), _last_matrix(value)
    return first and first.weight_id, last and last.weight_id


def _narrowest_before(value: Value) -> float:
    """Return the width of the narrowest tensor that reaches the value through linear maps alone."""
    narrowest = math.inf
    features: Value | None = value
    while features and _is_linear(path := feature_path(features)):
        node = path[0].node
        if node is None or node.weight_shape is None or node.name == operations.UNTRACED:
            break
        sizes = node.weight_shape[0], math.prod(node.weight_shape[1:])
        is_grouped = node.name.startswith("conv") and node.weight_shape[1] == 1
        narrowest = narrowest if is_grouped else min(narrowest, *sizes)
        features = features_into(node) if node.name in _DENSE else None
    return narrowest


def _is_linear(path: Sequence[Value]) -> bool:
    """Return whether rows that span few directions still do so after these operations."""
    return all(
        after.node is not None
        and (after.node.name in _KEEPS_A_SUBSPACE or is_neutral(after, before))
        and (after.node.name not in operations.RESHAPES or before.shape[0] == after.shape[0])
        and not (before.ndim > 2 == after.ndim and after.shape[1] not in before.shape[1:])
        for before, after in pairwise(path)
    )
