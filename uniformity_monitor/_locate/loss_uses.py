"""Classify what the loss does with the outputs of the model's last weight matrices."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from uniformity_monitor._locate import operations
from uniformity_monitor._locate.features import (
    axis_after,
    feature_path,
    output_feature_axis,
    picks_frames,
    with_all_frames,
)
from uniformity_monitor._locate.trace import (
    Node,
    Trace,
    Value,
    ancestors,
    inputs_of,
    weighted_nodes,
)

_COMPARISONS = frozenset({"sub", "rsub", "subtract", "mul", "multiply", "kl_div"})
_NO_TARGETS = ("add", "cat", "stack", "setitem", "broadcast", *operations.SCATTERS)


class UseKind(Enum):
    SIMILARITY = "compares it with other rows"
    SOFTMAX = "takes a softmax over it"
    RECONSTRUCTION = "compares it with the input"
    PREDICTION = "compares it with labels"
    OTHER_WEIGHTS = "gives it to weights outside the model"
    UNKNOWN = "does something else with it"


@dataclass(frozen=True, eq=False)
class Use:
    kind: UseKind
    node: Node
    operand: Value
    other: Value | None = None
    """The value that the operand is compared with."""

    @property
    def chain(self) -> list[Value]:
        """The values from the output of the last weight matrix to the operand."""
        return feature_path(self.operand)

    @property
    def last_layer(self) -> Node:
        node = self.chain[0].node
        assert node is not None
        return node


def uses_in(trace: Trace) -> list[Use]:
    """Return the last use on each path to the loss. Earlier ones, like gates, are the network's."""
    axes: dict[Value, int] = {}
    behind: dict[Value, frozenset[Use]] = {}
    uses: dict[Node, list[Use]] = {}
    superseded: set[Use] = set()
    for value in ancestors(trace.losses, _parents_up_to_weights):
        if (node := value.node) is None:
            continue
        if _applies_model_weights(node):
            if value.is_float and value.ndim > 1:
                axes[value] = output_feature_axis(value)
            continue
        earlier = frozenset[Use]().union(*(behind.get(each, ()) for each in node.inputs))
        featured = [each for each in node.inputs if each in axes]
        axis = axis_after(value, featured[0], axes[featured[0]]) if featured else None
        if featured and node not in uses:
            uses[node] = _uses_of(node, featured, axes, earlier, keeps_features=axis is not None)
            superseded.update(_superseded_by(uses[node], featured, behind))
        ends_them = any(
            use.kind in (UseKind.SOFTMAX, UseKind.OTHER_WEIGHTS) for use in uses.get(node, ())
        )
        if axis is not None and not ends_them:
            axes[value] = axis
        behind[value] = earlier.union(uses.get(node, ()))
    last = [use for found in uses.values() for use in found if use not in superseded]
    scales = _noise_scales(trace)
    return [use for use in last if scales.isdisjoint(_both_paths(use))] or last


def _noise_scales(trace: Trace) -> set[Value]:
    """Return the values that only set the size of Gaussian noise, such as a VAE's log-variances."""
    scales: set[Value] = set()
    for drawn in (value for node in trace.nodes for value in node.outputs):
        if mean := operations.gaussian_mean(drawn):
            others = (each for each in drawn.parents if each.is_encoded and each is not mean)
            scales |= {v for each in others for v in feature_path(each)} - set(ancestors([mean]))
    return scales


def _both_paths(use: Use) -> Iterable[Value]:
    return (v for end in (use.operand, use.other) if end for v in feature_path(end))


def _applies_model_weights(node: Node) -> bool:
    return node.weight_shape is not None and node.is_in_model


def _parents_up_to_weights(value: Value) -> Iterable[Value]:
    if value.node and _applies_model_weights(value.node):
        return ()
    return (each for each in value.parents if each.has_gradient and each.from_samples)


def _superseded_by(
    uses: list[Use], operands: list[Value], behind: dict[Value, frozenset[Use]]
) -> Iterable[Use]:
    return [use for each in operands for use in behind.get(each, ())] if uses else []


def _uses_of(
    node: Node,
    featured: list[Value],
    axes: dict[Value, int],
    earlier: frozenset[Use],
    *,
    keeps_features: bool,
) -> list[Use]:
    operand = featured[0]
    others = [each for each in node.inputs if each is not operand]
    if node.weight_shape is not None:
        return [Use(UseKind.OTHER_WEIGHTS, node, operand)]
    if node.name in operations.SOFTMAXES and _is_over_features(node, operand, axes[operand]):
        return [Use(UseKind.SOFTMAX, node, operand, next(iter(others), None))]
    if _compares(node, operand, axes[operand], keeps_features=keeps_features):
        return [Use(UseKind.SIMILARITY, node, each, _partner(node, each)) for each in featured]
    if any(use.kind is not UseKind.UNKNOWN and _comes_from_use(use, featured) for use in earlier):
        return []
    if target := _target_among(others, node, operand):
        kind = UseKind.RECONSTRUCTION if _is_the_input(target, operand) else UseKind.PREDICTION
        return [Use(kind, node, operand, target)]
    return [] if keeps_features else [Use(UseKind.UNKNOWN, node, operand)]


def _comes_from_use(use: Use, values: list[Value]) -> bool:
    """Return whether the values come from the use's result and still carry its features."""
    return any(each.node is use.node for value in values for each in feature_path(value))


def _is_over_features(node: Node, operand: Value, axis: int) -> bool:
    dim = (
        operations.argument(node, "dim", 1)
        if "softmax" in node.name or node.name == "logsumexp"
        else None
    )
    is_wide = operand.shape[axis] > 1
    return is_wide and (not isinstance(dim, int) or dim % operand.ndim == axis)


def _compares(node: Node, operand: Value, axis: int, *, keeps_features: bool) -> bool:
    width = operand.shape[axis]
    if width < 2:
        return False
    alike = [each for each in node.inputs if each.is_encoded and width in each.shape[-2:]]
    if node.name in operations.DISTANCES or node.name in operations.PRODUCTS:
        return (
            node.name in operations.DISTANCES or not keeps_features or _is_gram_matrix(node, alike)
        )
    if node.name == operations.UNTRACED:
        # This may be a scripted or compiled loss of several embeddings.
        return not keeps_features and len(alike) > 1 and alike[0].shape == alike[1].shape
    if node.name not in _COMPARISONS and not node.name.endswith("_loss"):
        return False
    pair = [each for each in node.inputs if each.is_encoded and each.ndim == operand.ndim]
    if len(pair) != 2 or any(each.shape[axis] != width for each in pair):
        return False
    return (is_a_distance(node) and _predicts_other_frames(*pair)) or not _describe_same_rows(*pair)


def is_a_distance(node: Node) -> bool:
    return node.name == "sub" or node.name.endswith("_loss")


def _predicts_other_frames(first: Value, second: Value) -> bool:
    """Return whether one value is a slice of the frames that further weights made the other of."""
    for target, prediction in ((first, second), (second, first)):
        frames, before = feature_path(target), set(ancestors([prediction]))
        is_sliced = any(each not in before and picks_frames(each) for each in frames)
        if is_sliced and frames[0] in before and frames[0] is not feature_path(prediction)[0]:
            return True
    return False


def _is_gram_matrix(node: Node, alike: list[Value]) -> bool:
    """Return whether both factors are features. Attention weights come from a softmax instead."""
    is_softened = (
        v.node and v.node.name in operations.SOFTMAXES for e in alike for v in feature_path(e)
    )
    return len(alike) > 1 and not any(is_softened) and node.outputs[0].shape != alike[-1].shape


def _describe_same_rows(first: Value, second: Value) -> bool:
    """Return whether both values describe the same rows, as a gate and its input do."""
    shared = set(weighted_nodes(ancestors([first]))) & set(weighted_nodes(ancestors([second])))
    if not shared or any(map(_picks_stacked_frames, (first, second))):
        return False
    rows = max(shared, key=lambda node: node.time).outputs[0].shape[0]
    is_picked = operations.looks_up_rows(second)
    return not is_picked and (rows in (first.shape[0], second.shape[0]) or first.shape[0] > rows)


def _picks_stacked_frames(value: Value) -> bool:
    frames = with_all_frames(value)
    return frames is not value and frames.node is not None and frames.node.name == "stack"


def _partner(node: Node, operand: Value) -> Value | None:
    return next((each for each in node.inputs if each is not operand and each.is_encoded), None)


def _target_among(others: list[Value], node: Node, operand: Value) -> Value | None:
    """Return the labels or data that the operand is compared with. A padding mask is neither."""
    if node.name.startswith(_NO_TARGETS):
        return None
    is_a_loss = "loss" in node.name or "entropy" in node.name
    for each in others:
        is_data = (each.from_samples or each.is_noise) and not each.is_encoded
        picks_a_class = (
            node.name in ("gather", "getitem") and node.outputs[0].size == operand.shape[0]
        )
        if not is_data or not (is_a_loss or picks_a_class or each.size == operand.size):
            continue
        sources = inputs_of(each)
        is_a_mask = not any(source.is_float for source in sources) and node.name != "sub"
        if is_a_loss or not (is_a_mask and set(sources) <= set(inputs_of(operand))):
            return each
    return None


def _is_the_input(target: Value, operand: Value) -> bool:
    """Return whether the target is the network's input, or a cleaner copy of that input."""
    given = inputs_of(operand)
    if not target.is_float or not target.from_samples or not given:
        return False
    return bool(set(given) & set(inputs_of(target))) or target.size == max(v.size for v in given)
