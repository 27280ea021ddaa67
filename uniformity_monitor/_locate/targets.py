"""A target is a traced tensor to measure, with the module that it is named after."""

from dataclasses import dataclass, replace
from itertools import count

from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._locate import operations
from uniformity_monitor._locate.features import embedding_on, feature_axis, feature_path
from uniformity_monitor._locate.trace import Call, Node, Trace, Value
from uniformity_monitor._torch import roles
from uniformity_monitor._torch.containers import last_key

_UNRECORDED = count(2**40)
"""Numbers for values that are not in the trace. They sort after all that are."""


@dataclass(frozen=True, eq=False)
class Target:
    layer: Layer
    value: Value
    anchor: Value
    """The output or input of the layer's own module, from which the value is computed."""
    call: Call
    """The call of the layer's own module."""
    lacks_a_projector: bool = False
    """Whether the value was chosen in a model that has no head to measure."""


def target_at(value: Value, name: str, note: str, trace: Trace, head: Node | None = None) -> Target:
    """Return the target for a value. `head` is the node that the value was chosen for feeding."""
    layer = Layer(name, "", note=note, feature_axis=feature_axis(value))
    layer = replace(layer, pooled_from=_pooled_from(value, name, trace))
    taking = [c for c in (head.calls() if head else ()) if _first_input(c) is value and c.path]
    if taking:
        path, method = taking[0].site
        layer = replace(layer, path=path, method=method, read_input=True)
        return Target(layer, value, value, taking[0])
    for anchor in reversed(feature_path(value)):
        if calls := trace.returned_by.get(anchor):
            call = max(calls, key=_naming_preference)
            (path, method), item = call.site, _item_of(anchor, call)
            layer = replace(layer, path=path, method=method, item=item, is_picked=True)
            return Target(replace(layer, is_derived=anchor is not value), value, anchor, call)
    return _named_after_earlier_module(value, layer, trace)


def named_target(layer: Layer, trace: Trace) -> Target | None:
    """Return the target for a named layer, with the entry and the pooling that training uses."""
    call = _call_of(layer, trace)
    if call is None:
        return _inside_compiled_module(layer, trace)
    path = layer.path if trace.modules[call.path] is trace.modules[layer.path] else call.path
    layer = replace(layer, path=path, method=call.site[1])
    if layer.read_input:
        given = _first_input(call)
        return Target(layer, given, given, call) if given else None
    rows = {key: v for key, v in call.outputs.items() if v.is_float and v.ndim > 1}
    if layer.item is not None:
        rows = {key: value for key, value in rows.items() if key and last_key(key) == layer.item}
    used = {key: value for key, value in rows.items() if value in trace.trained}
    if not used and len(rows) != 1:
        return _whole_output_of(call, layer)
    # Tokens get a gradient through their own pooled output too.
    key, anchor = min((used or rows).items(), key=lambda item: item[1].ndim)
    value = _pooled(anchor, trace)
    item = last_key(key) if key else None
    layer = replace(
        layer,
        item=item,
        is_picked=True,
        is_derived=value is not anchor,
        pooled_from=_pooled_from(value, layer.name, trace),
        feature_axis=feature_axis(value),
    )
    return Target(layer, value, anchor, call)


def whole_output(target: Target, *, item: str | None = None) -> Target:
    """Return the target for the module's whole output, which is what `pool=` receives."""
    if target.layer.read_input:
        return replace(target, value=target.anchor)
    return _whole_output_of(target.call, replace(target.layer, item=item))


def _whole_output_of(call: Call, layer: Layer) -> Target:
    if "" not in call.outputs:
        call.outputs[""] = _unrecorded(call, list(call.outputs.values()))
    whole = call.outputs[""]
    return Target(replace(layer, is_derived=False, is_picked=False), whole, whole, call)


def _call_of(layer: Layer, trace: Trace) -> Call | None:
    """Return the module's first call that trains, or its last submodule's if it is never called."""
    calls = [call for call in trace.calls_of(layer.path) if call.outputs]
    outer = [call for call in calls if not set(call.enclosing()) & set(calls)]
    own = [call for call in calls if call.site[1] == layer.method]
    if not own and layer.path:
        own = [call for call in outer if any(v.is_encoded for v in call.outputs.values())]
    if not own and layer.path:
        parts = [c for c in trace.calls if roles.is_within(c.path, layer.path) and c.outputs]
        trained = [call for call in parts if trace.trains(call)] or parts
        own = [call for call in trained if call.path == trained[-1].path]
    return min(own, key=lambda call: (not trace.trains(call), call.start), default=None)


def _inside_compiled_module(layer: Layer, trace: Trace) -> Target | None:
    """Return a target inside a compiled module, which is not traced but runs eagerly in a check."""
    around = [c for c in trace.calls if c.is_leaf_module and roles.is_within(layer.path, c.path)]
    is_empty = [c for c in around if not any(inner.parent is c for inner in trace.calls)]
    outer = min(is_empty, key=lambda call: (not trace.trains(call), call.start), default=None)
    if outer is None or outer.path == layer.path:
        return None
    call = Call(layer.path, layer.method, outer, outer.start, end=outer.end, is_leaf_module=True)
    value = _unrecorded(call, list(outer.inputs.values()))
    (call.inputs if layer.read_input else call.outputs)[""] = value
    return Target(layer, value, value, call)


def _unrecorded(call: Call, inputs: list[Value]) -> Value:
    node = Node(call.end, operations.UNTRACED, call, inputs)
    node.outputs.append(Value(next(_UNRECORDED), node=node, from_samples=True, is_encoded=True))
    return node.outputs[0]


def _pooled(anchor: Value, trace: Trace) -> Value:
    """Return the vector that training pools from the tokens without weights, or else the tokens."""
    made, waiting = {anchor}, [anchor]
    while waiting and anchor.ndim > 2:
        for node in trace.readers.get(waiting.pop(0), ()):
            if not all(each in made or not each.from_weights for each in node.inputs):
                continue
            new = [each for each in node.outputs if each not in made and each.is_float]
            made.update(new)
            waiting += new
    flat = sorted((v for v in made if v.ndim == 2), key=lambda value: value.number)
    used = [each for each in flat if each in trace.trained] or flat
    chains = [chain[chain.index(anchor) :] for chain in map(feature_path, used) if anchor in chain]
    pooled = [embedding_on(chain, trace) for chain in chains]
    widths = (*anchor.shape[1:], anchor.size // max(anchor.shape[0], 1))
    fitting = [
        v for v in pooled if v.ndim == 2 and any(v.shape[1] % w == 0 for w in widths if w > 1)
    ]
    return max(fitting, key=lambda value: value.number, default=anchor)


def _named_after_earlier_module(value: Value, layer: Layer, trace: Trace) -> Target:
    """Name a value that no module returns after the last module before it."""
    first, node = feature_path(value)[0], feature_path(value)[0].node
    earlier = [each for each in first.parents if each.is_encoded and each.is_float]
    if earlier:
        upstream = target_at(earlier[0], layer.name, layer.note, trace)
        place = replace(upstream.layer, is_derived=True, feature_axis=layer.feature_axis)
        return replace(upstream, layer=place, value=value)
    call = (node and node.scope) or Call("", "forward", None, 0)
    return Target(replace(layer, path=call.path, is_derived=True), value, value, call)


def _item_of(value: Value, call: Call) -> str | None:
    key = call.output_key(value)
    return last_key(key) if key and key.count("[") + key.count(".") == 1 else None


def _pooled_from(value: Value, name: str, trace: Trace) -> Layer | None:
    """Return the last module whose larger output, of the same width, was pooled into these rows."""
    for earlier in reversed(feature_path(value)) if value.ndim == 2 else ():
        is_larger = earlier.size > value.size and value.shape[1] in earlier.shape[1:]
        # A route ends at the value, before a module around it has returned.
        calls = [call for call in trace.returned_by.get(earlier, ()) if not call.made(value)]
        if is_larger and calls:
            call = max(calls, key=_naming_preference)
            (path, method), item = call.site, _item_of(earlier, call)
            return Layer(name, path, item, method=method, feature_axis=feature_axis(earlier))
    return None


def _first_input(call: Call) -> Value | None:
    return next(iter(call.inputs.values()), None)


def _naming_preference(call: Call) -> tuple[int, bool, bool, int]:
    """Return a sort key that prefers a projector, then the outermost module below the model."""
    is_module = call.site[1] == "forward"
    is_named = roles.head_name_score(call.path) > 1
    return is_named, bool(call.path), is_module or bool(call.path), call.end
