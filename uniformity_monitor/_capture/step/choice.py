"""Which layer a training step shows to be the projector, or else the encoder."""

from dataclasses import replace

from uniformity_monitor._capture import layers, roles
from uniformity_monitor._capture.containers import key_of
from uniformity_monitor._capture.layers import NO_PROJECTOR, Layer
from uniformity_monitor._capture.step import signs
from uniformity_monitor._capture.step.trace import Call, Trace

_BY_POSITION = "the last network before the loss, as none is named like a projector"


def choose_layer(name: str, trace: Trace) -> Layer | None:
    """The trained projector, or else the encoder; or nothing, if no gradient was seen."""
    heads = _projectors(trace)
    layers.refuse_rival_projectors([call.path for call in heads])
    if heads:
        return _projection(name, heads[0], trace)
    layer = _beside_a_decoder(name, trace)
    return layer or _last_network(name, signs.stages_in(trace.calls, "", trace), trace)


def locate(layer: Layer, trace: Trace) -> tuple[Layer, Call] | None:
    """The layer as training runs it, and the call by which to know that it was reached."""
    calls = trace.within(layer.path)
    if not calls:
        # Nothing is seen inside a compiled module, so its own call stands in.
        outer = [c for c in trace.calls if c.path and roles.is_within(layer.path, c.path)]
        sealed = [call for call in outer if call.detailed and not call.children]
        return (layer, min(sealed, key=lambda call: not call.trains)) if sealed else None
    own = [call for call in calls if call.path == layer.path and call.trains == calls[0].trains]
    if not layer.path:
        every = (call for call in trace.calls if call.site == ("", layer.method))
        own = sorted(every, key=lambda call: not call.trains)
    if not own:
        if roles.has_forward(trace.modules[layer.path]) and not roles.head_likeness(layer.path):
            # Training runs its parts one by one, as masked models do. It must begin as they do.
            return (layer, calls[0]) if layer.path else None
        last = max((c for c in calls if c.trains == calls[0].trains), key=lambda call: call.end)
        own = [call for call in calls if call.path == last.path]
    call = next((call for call in own if call.method == "forward"), own[0])
    anchor = next(each for each in (call, *call.ancestors()) if each.detailed)
    return replace(layer, path=call.path, method=call.method), anchor


def as_trained(layer: Layer, call: Call, trace: Trace) -> Layer:
    """The layer with the item and the pooling that training's gradients point to."""
    if call.site != (layer.path, layer.method) or layer.read_input:
        return layer
    items = {key_of(name): probe for name, probe in call.outputs.items()}
    probe = call.main_output if layer.item is None else items.get(layer.item)
    if probe is None or probe.gradient is None:
        return layer
    item = next(key for key, each in items.items() if each is probe)
    axis = signs.feature_axis(call, probe, trace)
    if axis and probe.gradient.ndim == 3:
        probe = replace(probe, gradient=probe.gradient.movedim(axis, -1))
    return replace(layer, item=item or None, pool=signs.pooling_of(probe), feature_axis=axis)


def _projectors(trace: Trace) -> list[Call]:
    """The best of the trained modules that are named like a projector and are used like one."""
    found: dict[str, Call] = {}
    for path in layers.heads(trace.modules):
        call = next((c for c in trace.within(path) if c.trains), None)
        online = layers.online_part(trace.modules, path)
        if call and call.path in (path, online) and _is_projection(path, call, trace):
            found[path] = call
    outer = [p for p in found if not any(roles.is_within(p, o) and p != o for o in found)]
    scores = {
        path: (signs.is_by_sample(found[path], trace), layers.head_score(path)) for path in outer
    }
    return [found[path] for path, score in scores.items() if score == max(scores.values())]


def _is_projection(path: str, call: Call, trace: Trace) -> bool:
    stages = signs.stages_in(trace.calls, signs.scope_of(call), trace)
    before = [stage for stage in stages if stage.end < call.start]
    after = [stage for stage in stages if stage.start > call.end and signs.was_fed(stage)]
    if not trace.has_weights(call) or (
        before and signs.words_of(before[-1]) & signs.PAST_THE_ENCODER
    ):
        return False
    if after and signs.is_network_proper(after[0], trace):
        return False
    if roles.head_likeness(path) == 3:
        return signs.depth_of(call.main_output) == 2 or not signs.reconstructs(call, trace)
    return not signs.predicts(call, trace)


def _beside_a_decoder(name: str, trace: Trace) -> Layer | None:
    """The encoder of a model that names both."""
    trained = [call.path for call in trace.calls if call.trains]
    if any("decoder" in roles.words(path) for path in trained):
        for path in layers.encoder_candidates(trace.modules):
            if any(roles.is_within(other, path) for other in trained):
                return Layer(name, layers.online_part(trace.modules, path), note=NO_PROJECTOR)
    return None


def _projection(name: str, call: Call, trace: Trace) -> Layer:
    """The head, or its bottleneck if it ends in a softmax over prototypes."""
    layer = layers.bottleneck_or_whole(
        name, layers.online_part(trace.modules, call.path), trace.modules
    )
    linears = [c for c in call.descendants() if c.trains and signs.is_linear(c, trace)]
    if len(linears) > 1 and signs.feeds_a_softmax(call):
        last = trace.modules[linears[-1].path]
        if last.out_features > last.in_features:  # type: ignore[operator]
            return Layer(name, linears[-1].path, read_input=True)
    return layer


def _last_network(name: str, stages: list[Call], trace: Trace) -> Layer | None:
    """What is left at the end of the stages, without decoders, classifiers and predictors."""
    cut = signs.PAST_THE_ENCODER | roles.SUPERVISED
    end = next(
        (i for i, call in enumerate(stages) if i and signs.words_of(call) & cut), len(stages)
    )
    while end > 1 and (
        signs.predicts(stages[end - 1], trace) or signs.is_predictor(stages[:end], trace)
    ):
        end -= 1
    if not stages:
        return None
    flat = all(signs.is_head_like(stage, trace) for stage in stages)
    if flat and end > 1 and signs.reconstructs(stages[-1], trace):
        return Layer(name, min(stages[:end], key=signs.width_of).path, note=NO_PROJECTOR)
    last = stages[end - 1]
    inner = signs.stages_in(list(last.descendants()), last.path, trace)
    if (
        end == len(stages) == 1
        and signs.is_autoencoder(last, inner)
        and not signs.has_a_decoder(inner)
    ):
        return _last_network(name, [min(inner, key=signs.width_of)], trace)
    if inner and end == len(stages) and (signs.predicts(last, trace) or signs.has_a_decoder(inner)):
        if signs.is_classifier(last) and len(inner) > 1:
            return _features_of(name, inner[-1], trace)
        named = len(inner) == 1 or signs.has_a_decoder(inner) or inner[-1].detailed
        return _last_network(name, inner if named else [min(inner, key=signs.width_of)], trace)
    if (
        end < len(stages)
        and signs.is_classifier(stages[end])
        and signs.depth_of(stages[end].main_input) == 2
    ):
        return _features_of(name, stages[end], trace)
    if end > 1 and signs.is_head_like(last, trace) and not signs.words_of(last) & roles.BACKBONE:
        return replace(_projection(name, last, trace), note=_BY_POSITION)
    if end == len(stages) and (outer := _pooler_of(last)):
        return Layer(name, outer.path, method=outer.method, note=NO_PROJECTOR)
    whole = [p for p in layers.encoder_candidates(trace.modules) if roles.is_within(last.path, p)]
    path = layers.online_part(trace.modules, whole[0] if whole else last.path)
    return Layer(name, path, note=NO_PROJECTOR)


def _pooler_of(call: Call) -> Call | None:
    """The enclosing call that makes one vector of the tokens or the map, in a way of its own."""
    if call.main_output is None or len(call.main_output.shape) < 3:
        return None
    for outer in call.ancestors():
        pooled = outer.main_output
        if pooled and pooled.gradient is not None and len(pooled.shape) == 2:
            rows, width = pooled.shape
            return (
                outer
                if rows == call.main_output.shape[0] and width in call.main_output.shape[1:]
                else None
            )
    return None


def _features_of(name: str, classifier: Call, trace: Trace) -> Layer:
    """What a classifier is given, after any pooling or normalisation that it does itself."""
    linears = [call for call in classifier.descendants() if signs.is_linear(call, trace)]
    path = linears[0].path if len(linears) == 1 else classifier.path
    return Layer(name, path, read_input=True, note=NO_PROJECTOR)
