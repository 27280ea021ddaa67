"""Follow a network's features from its last weight matrix through the operations after it."""

from itertools import pairwise

from uniformity_monitor._locate import operations
from uniformity_monitor._locate.trace import Call, Node, Trace, Value, ancestors

_SLICES = frozenset({"getitem", "narrow", "chunk", "split"})
_REARRANGEMENTS = (
    _SLICES | operations.COPIES | operations.RESHAPES | operations.TRANSPOSES | {"select", "unbind"}
)


def feature_path(value: Value) -> list[Value]:
    """Return the values from the last weight matrix to this one, by the widest, latest operand."""
    chain = [value]
    while (node := chain[-1].node) and (node.weight_shape is None or not node.is_in_model):
        encoded = [each for each in node.inputs if each.is_encoded and each.is_float]
        if not encoded:
            break
        encoded = encoded[:1] if node.name == operations.SAME else encoded
        if (mean := operations.gaussian_mean(chain[-1])) in encoded:
            encoded = [mean]
        # Of views that are joined, the first is the one that a check measures.
        order = -1 if node.name in operations.JOINS or node.name == "stack" else 1
        if node.name in operations.JOINS and all(
            v.shape[1:] == chain[-1].shape[1:] for v in encoded
        ):
            # Many small crops together have more rows than the large ones.
            chain.append(max(encoded, key=lambda v: (v.has_gradient, -v.number)))
        else:
            chain.append(
                max(
                    encoded,
                    key=lambda v: (v.has_gradient, _size_before_broadcast(v), order * v.number),
                )
            )
    return chain[::-1]


def output_feature_axis(output: Value) -> int:
    """Return the feature axis of a weighted node's output: 1 for convolutions, else the last."""
    node = output.node
    is_untraced_map = node is not None and node.name == operations.UNTRACED and output.ndim > 3
    return 1 if is_untraced_map or (node and node.name.startswith("conv")) else output.ndim - 1


def axis_after(value: Value, operand: Value, axis: int) -> int | None:
    """Return the axis of the value that holds the operand's features, or None if it is reduced."""
    node, width = value.node, operand.shape[axis]
    if node is None or value.ndim < 2 or not value.is_float or node.name in operations.DISTANCES:
        return None
    if node.name in operations.REDUCTIONS and len(node.inputs) == 1:
        return _after_a_reduction(node, value, operand, axis)
    if node.name in operations.MATRIX_PRODUCTS:
        is_right = operand is node.inputs[-1] and operand is not node.inputs[-2]
        return value.ndim - 1 if is_right and axis == operand.ndim - 1 else None
    if node.name in operations.TRANSPOSES and (order := _axis_order(node, operand.ndim)):
        return order.index(axis)
    same_place = axis if axis < operand.ndim - 1 else value.ndim - 1
    places = [place for place in range(1, value.ndim) if value.shape[place] == width]
    if node.name in operations.PRODUCTS:
        return same_place if same_place in places and value.shape[0] != width else None
    if value.shape == operand.shape or (node.name in _SLICES and value.ndim == operand.ndim):
        return axis
    # Unflattened rows become a feature map, or else tokens.
    usual = 1 if operand.ndim == 2 and value.ndim > 3 else value.ndim - 1
    return same_place if same_place in places else max(places, default=usual)


def feature_axis(value: Value) -> int | None:
    """Return the feature axis of tokens or of a feature map, or None if it is the usual axis."""
    chain = feature_path(value)
    axis: int | None = output_feature_axis(chain[0])
    for before, after in pairwise(chain):
        axis = None if axis is None or axis >= before.ndim else axis_after(after, before, axis)
    if value.ndim == 3 and axis == 1:
        return 1
    return -1 if value.ndim > 3 and axis == value.ndim - 1 else None


def embedding_on(chain: list[Value], trace: Trace) -> Value:
    """Return the last value on the path that does more to a sample's features than rescale them."""
    start = _after_message_passing(chain)
    best, unsplit = chain[start], None
    for before, value in pairwise(chain[start:]):
        node = value.node
        assert node is not None
        if node.name == operations.UNTRACED or node.weight_shape is not None:
            break
        if operations.gaussian_mean(value):
            continue
        if node.name.startswith(operations.SCATTERS):
            best = value
        elif best.ndim == 2 and _splits_the_features(value, best):
            best, unsplit = value, best
        elif best.ndim == 2:
            if (
                value.ndim != 2
                or value.shape[0] != best.shape[0]
                or node.name in operations.TRANSPOSES
            ):
                break
            is_returned = any(
                _is_a_module_with(c, chain[0]) for c in trace.returned_by.get(value, ())
            )
            best = value if is_returned or not is_neutral(value, before) else best
        elif picks_tokens(value, before):
            break
        elif before is not chain[0] and _undoes_a_stack(value, before):
            best = embedding_on(chain[: chain.index(before)], trace)
        elif value.ndim == 2 or not (
            is_neutral(value, before) or node.name in operations.TRANSPOSES
        ):
            best = value
    return unsplit if unsplit and best.ndim > 2 else best


def _after_message_passing(chain: list[Value]) -> int:
    """Return the last place on the path where rows that were looked up are combined per node."""
    last, nodes = 0, None
    for place, (before, value) in enumerate(pairwise(chain), 1):
        node = value.node
        if node is None or node.name == operations.UNTRACED or node.weight_shape is not None:
            break
        if operations.looks_up_rows(value):
            nodes = before if before.shape[0] == chain[0].shape[0] else None
        elif node.name.startswith(operations.SCATTERS) or node.name in operations.REDUCTIONS:
            last, nodes = place if nodes and value.shape == nodes.shape else last, None
    return last


def _undoes_a_stack(value: Value, before: Value) -> bool:
    """Return whether the value is one of the tensors that were stacked, such as one column's."""
    is_stacked = before.node is not None and before.node.name == "stack"
    is_taken = value.node is not None and value.node.name in ("getitem", "select", "unbind")
    return is_stacked and is_taken and value.shape == before.parents[0].shape


def _splits_the_features(value: Value, flat: Value) -> bool:
    """Return whether the value reshapes flat rows into tokens or a map, perhaps for pooling."""
    is_reshaped = value.node is not None and value.node.name in operations.RESHAPES
    is_split = value.ndim > 2 and flat.shape[1] not in value.shape[1:]
    return is_reshaped and is_split and value.shape[0] == flat.shape[0]


def head_input(value: Value, head: Node | None = None) -> Value:
    """Return a head's input before any noise, selection of rows or tokens, or rescaling inside."""
    while len(chain := feature_path(value)) > 1:
        before = chain[-2]
        is_argument = head is not None and any(value in c.inputs.values() for c in head.calls())
        earlier = operations.without_noise(value) or operations.with_all_rows(value)
        rescales = value.shape == before.shape and is_neutral(value, before)
        is_the_same = _stacks_two_views(value) or (rescales and not is_argument)
        if earlier is None and (picks_tokens(value, before) or is_the_same):
            earlier = before
        if earlier is None:
            break
        value, head = earlier, None
    return value


def _stacks_two_views(value: Value) -> bool:
    """Return whether the first axis holds the rows of two separate passes, and not tokens."""
    if value.node is None or value.node.name != "stack" or len(value.parents) != 2:
        return False
    first, second = ({v for v in ancestors([each]) if v.is_encoded} for each in value.parents)
    is_in_front = value.ndim == 3 and value.shape[1:] == value.parents[0].shape
    return is_in_front and bool(first and second) and first.isdisjoint(second)


def with_all_frames(value: Value) -> Value:
    """Return the rows of all frames, if the value selects among frames encoded one by one."""
    for before, after in reversed(list(pairwise(feature_path(value)))):
        assert after.node is not None
        if after.node.name == "stack" and after.shape[-1:] == before.shape[-1:]:
            return after if after.shape[0] == before.shape[0] else value
        if after.node.name not in _REARRANGEMENTS or after.shape[-1:] != before.shape[-1:]:
            break
        if after.node.name in operations.RESHAPES and after.shape[2:] == before.shape[1:]:
            return before if 1 not in after.shape[:2] else value
    return value


def picks_frames(value: Value) -> bool:
    """Return whether the value's node takes some of each sample's frames, with all features."""
    if value.node is None or value.node.name not in _SLICES | {"select", "unbind"}:
        return False
    before = value.parents[0]
    keeps_the_ends = (before.shape[:1], before.shape[-1:]) == (value.shape[:1], value.shape[-1:])
    return before.ndim == 3 and keeps_the_ends and value.size < before.size


def with_all_tokens(value: Value) -> Value:
    """Return the operand, if the value is only a slice of the operand's tokens."""
    if (
        value.ndim != 3
        or value.node is None
        or value.node.name not in _SLICES
        or feature_axis(value)
    ):
        return value
    before = value.parents[0]
    return before if before.ndim == 3 and before.shape[::2] == value.shape[::2] else value


def without_positions(value: Value, trace: Trace) -> Value:
    """Return the encoder's tokens, if the value only adds a position embedding to them."""
    has_positions = False
    for before, after in reversed(list(pairwise(feature_path(value)))):
        assert after.node is not None
        others = [each for each in after.node.inputs if each is not before]
        is_an_offset = after.node.name in operations.SUMS and not any(
            v.from_samples for v in others
        )
        if after.shape != before.shape or not (is_an_offset or is_neutral(after, before)):
            break
        # A bias is the same for all tokens.
        has_positions |= is_an_offset and any(sum(n > 1 for n in v.shape) > 1 for v in others)
        if has_positions and before in trace.returned_by:
            return before
    return value


def picks_tokens(value: Value, before: Value) -> bool:
    """Return whether the value's rows are some or all of the tokens, and no longer the samples."""
    is_flattened = before.ndim > 2 and value.ndim == 2 and value.shape[0] not in before.shape[:2]
    return is_flattened or (value.size != before.size and bool(operations.without_noise(value)))


def has_row_per_token(value: Value) -> bool:
    """Return whether the rows come from tokens that were flattened, or selected by a mask."""
    while value.ndim == 2 and (encoded := [v for v in value.parents if v.is_encoded]):
        before = max(encoded, key=_size_before_broadcast)
        if before.ndim > 2:
            return picks_tokens(value, before)
        value = before
    return False


def is_neutral(value: Value, before: Value) -> bool:
    """Return whether the value's node only copies, rescales, centres or truncates."""
    node = value.node
    if node is None:
        return False
    if (
        node.name in operations.COPIES
        or node.name in operations.RESHAPES
        or node.name == "normalize"
    ):
        return True
    if node.name in operations.SUMS or node.name in operations.SCALINGS:
        others = [each for each in node.inputs if each is not before]
        return all(
            v.size == 1 or (v.is_encoded and _size_before_broadcast(v) < before.size)
            for v in others
        )
    return "dropout" in node.name or (node.name in _SLICES and value.ndim == before.ndim)


def _is_a_module_with(call: Call, value: Value) -> bool:
    return call.site[1] == "forward" and call.made(value)


def _size_before_broadcast(value: Value) -> int:
    """Return the value's number of elements before broadcasting."""
    is_broadcast = value.node is not None and value.node.name.startswith(("expand", "broadcast"))
    return value.parents[0].size if is_broadcast and value.parents else value.size


def _after_a_reduction(node: Node, value: Value, operand: Value, axis: int) -> int | None:
    place = 2 if "norm" in node.name else 1
    dims = operations.argument(node, "dim", place, node.arguments[1].get("axis"))
    dims = [dims] if isinstance(dims, int) else dims
    if not isinstance(dims, list | tuple) or axis in [dim % operand.ndim for dim in dims]:
        return None
    if value.ndim == operand.ndim:
        return axis
    return axis - sum(dim % operand.ndim < axis for dim in dims)


def _axis_order(node: Node, ndim: int) -> list[int]:
    """Return the operand's axes in their new order, or [] if the arguments do not tell."""
    given = list(node.arguments[0][1:])
    given = list(given[0]) if given and isinstance(given[0], list | tuple) else given
    if node.name in ("T", "t", "mT"):
        given = [-2, -1]
    if not given or not all(isinstance(each, int) for each in given):
        return []
    axes, order = [each % ndim for each in given], list(range(ndim))
    if node.name == "permute":
        return axes if len(axes) == ndim else []
    if len(axes) != 2:
        return []
    if node.name == "movedim":
        order.insert(axes[1], order.pop(axes[0]))
    else:
        order[axes[0]], order[axes[1]] = order[axes[1]], order[axes[0]]
    return order
