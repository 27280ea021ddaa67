"""Classify what the loss does with the outputs of the model's last weight matrices."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from uniformity_monitor._locate import operations
from uniformity_monitor._locate.features import (
    axis_after,
    feature_path,
    output_feature_axis,
    with_all_frames,
)
from uniformity_monitor._locate.tape import Op, Tape, Value, inputs_of, lineage, maps_in

_COMPARISONS = frozenset({"sub", "rsub", "subtract", "mul", "multiply", "kl_div"})
_NO_TARGETS = ("add", "cat", "stack", "setitem", "broadcast", *operations.SCATTERS)


class Kind(Enum):
    SIMILARITY = "compares it with other rows"
    SOFTMAX = "takes a softmax over it"
    RECONSTRUCTION = "compares it with the input"
    PREDICTION = "compares it with labels"
    OTHER_WEIGHTS = "gives it to weights outside the model"
    UNKNOWN = "does something else with it"


@dataclass(frozen=True, eq=False)
class Use:
    kind: Kind
    op: Op
    operand: Value
    other: Value | None = None
    """The value that the operand is compared with."""

    @property
    def chain(self) -> list[Value]:
        """The values from the output of the last weight matrix to the operand."""
        return feature_path(self.operand)

    @property
    def last_layer(self) -> Op:
        op = self.chain[0].op
        assert op is not None
        return op


def uses_in(tape: Tape) -> list[Use]:
    """Return the last use on each path to the loss. Earlier ones, like gates, are the network's."""
    axes: dict[Value, int] = {}
    behind: dict[Value, frozenset[Use]] = {}
    uses: dict[Op, list[Use]] = {}
    superseded: set[Use] = set()
    for value in lineage(tape.losses, _parents_up_to_weights):
        if (op := value.op) is None:
            continue
        if _applies_model_weights(op):
            if value.is_float and value.ndim > 1:
                axes[value] = output_feature_axis(value)
            continue
        earlier = frozenset[Use]().union(*(behind.get(each, ()) for each in op.inputs))
        featured = [each for each in op.inputs if each in axes]
        axis = axis_after(value, featured[0], axes[featured[0]]) if featured else None
        if featured and op not in uses:
            uses[op] = _uses_of(op, featured, axes, earlier, keeps_features=axis is not None)
            superseded.update(_superseded_by(uses[op], featured, behind))
        ends_them = any(use.kind in (Kind.SOFTMAX, Kind.OTHER_WEIGHTS) for use in uses.get(op, ()))
        if axis is not None and not ends_them:
            axes[value] = axis
        behind[value] = earlier.union(uses.get(op, ()))
    return [use for found in uses.values() for use in found if use not in superseded]


def _applies_model_weights(op: Op) -> bool:
    return op.matrix is not None and op.is_own


def _parents_up_to_weights(value: Value) -> Iterable[Value]:
    if value.op and _applies_model_weights(value.op):
        return ()
    return (each for each in value.parents if each.has_gradient and each.of_samples)


def _superseded_by(
    uses: list[Use], operands: list[Value], behind: dict[Value, frozenset[Use]]
) -> Iterable[Use]:
    return [use for each in operands for use in behind.get(each, ())] if uses else []


def _uses_of(
    op: Op,
    featured: list[Value],
    axes: dict[Value, int],
    earlier: frozenset[Use],
    *,
    keeps_features: bool,
) -> list[Use]:
    operand = featured[0]
    others = [each for each in op.inputs if each is not operand]
    if op.matrix is not None:
        return [Use(Kind.OTHER_WEIGHTS, op, operand)]
    if op.name in operations.SOFTMAXES and _is_over_features(op, operand, axes[operand]):
        return [Use(Kind.SOFTMAX, op, operand, next(iter(others), None))]
    if _compares(op, operand, axes[operand], keeps_features=keeps_features):
        return [Use(Kind.SIMILARITY, op, each, _partner(op, each)) for each in featured]
    if any(use.kind is not Kind.UNKNOWN and _comes_from_use(use, featured) for use in earlier):
        return []
    if target := _target_among(others, op, operand):
        kind = Kind.RECONSTRUCTION if _is_the_input(target, operand) else Kind.PREDICTION
        return [Use(kind, op, operand, target)]
    return [] if keeps_features else [Use(Kind.UNKNOWN, op, operand)]


def _comes_from_use(use: Use, values: list[Value]) -> bool:
    """Return whether the values come from the use's result and still carry its features."""
    return any(each.op is use.op for value in values for each in feature_path(value))


def _is_over_features(op: Op, operand: Value, axis: int) -> bool:
    dim = (
        operations.argument(op, "dim", 1)
        if "softmax" in op.name or op.name == "logsumexp"
        else None
    )
    is_wide = operand.shape[axis] > 1
    return is_wide and (not isinstance(dim, int) or dim % operand.ndim == axis)


def _compares(op: Op, operand: Value, axis: int, *, keeps_features: bool) -> bool:
    width = operand.shape[axis]
    if width < 2:
        return False
    alike = [each for each in op.inputs if each.is_encoded and width in each.shape[-2:]]
    if op.name in operations.DISTANCES or op.name in operations.PRODUCTS:
        return op.name in operations.DISTANCES or not keeps_features or _is_gram_matrix(op, alike)
    if op.name == operations.UNTRACED:
        # This may be a scripted or compiled loss of several embeddings.
        return not keeps_features and len(alike) > 1 and alike[0].shape == alike[1].shape
    if op.name not in _COMPARISONS and not op.name.endswith("_loss"):
        return False
    pair = [each for each in op.inputs if each.is_encoded and each.ndim == operand.ndim]
    if len(pair) != 2 or any(each.shape[axis] != width for each in pair):
        return False
    return not _describe_same_rows(*pair)


def _is_gram_matrix(op: Op, alike: list[Value]) -> bool:
    """Return whether both factors are features. Attention weights come from a softmax instead."""
    is_softened = (
        v.op and v.op.name in operations.SOFTMAXES for e in alike for v in feature_path(e)
    )
    return len(alike) > 1 and not any(is_softened) and op.outputs[0].shape != alike[-1].shape


def _describe_same_rows(first: Value, second: Value) -> bool:
    """Return whether both values describe the same rows, as a gate and its input do."""
    shared = set(maps_in(lineage([first]))) & set(maps_in(lineage([second])))
    if not shared or any(map(_picks_stacked_frames, (first, second))):
        return False
    rows = max(shared, key=lambda op: op.time).outputs[0].shape[0]
    chains = [*feature_path(first), *feature_path(second)]
    is_picked = any(v.op and v.op.name == "getitem" and len(v.op.inputs) > 1 for v in chains[-1:])
    return not is_picked and (rows in (first.shape[0], second.shape[0]) or first.shape[0] > rows)


def _picks_stacked_frames(value: Value) -> bool:
    frames = with_all_frames(value)
    return frames is not value and frames.op is not None and frames.op.name == "stack"


def _partner(op: Op, operand: Value) -> Value | None:
    return next((each for each in op.inputs if each is not operand and each.is_encoded), None)


def _target_among(others: list[Value], op: Op, operand: Value) -> Value | None:
    """Return the labels or data that the operand is compared with. A padding mask is neither."""
    if op.name.startswith(_NO_TARGETS):
        return None
    is_a_loss = "loss" in op.name or "entropy" in op.name
    for each in others:
        is_data = (each.of_samples or each.is_noise) and not each.is_encoded
        picks_a_class = op.name in ("gather", "getitem") and op.outputs[0].size == operand.shape[0]
        if not is_data or not (is_a_loss or picks_a_class or each.size == operand.size):
            continue
        sources = inputs_of(each)
        is_a_mask = not any(source.is_float for source in sources) and op.name != "sub"
        if is_a_loss or not (is_a_mask and set(sources) <= set(inputs_of(operand))):
            return each
    return None


def _is_the_input(target: Value, operand: Value) -> bool:
    """Return whether the target is the network's input, or a cleaner copy of that input."""
    given = inputs_of(operand)
    if not target.is_float or not target.of_samples or not given:
        return False
    return bool(set(given) & set(inputs_of(target))) or target.size == max(v.size for v in given)
