"""Guess routes to a layer from the names of the modules, when no training step has been traced."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

from torch import Tensor, nn

from uniformity_monitor._core.metric_table import BACKBONE
from uniformity_monitor._data.views import main_tensor
from uniformity_monitor._embed.capture import Address, call_hooks, capturing
from uniformity_monitor._embed.layer import Layer, Modules
from uniformity_monitor._embed.outputs import pick, pool_rows
from uniformity_monitor._embed.route import FunctionRoute
from uniformity_monitor._locate.layers import (
    FEEDS_THE_PROJECTOR,
    is_a_head,
    online_part,
    projector_candidates,
)
from uniformity_monitor._settings import Pool
from uniformity_monitor._torch import roles
from uniformity_monitor._torch._compat import unwrapped
from uniformity_monitor._torch.containers import is_graph
from uniformity_monitor._torch.hooks import Hooks


def candidate_routes(
    modules: Modules, path: str, view: Any, pool: Pool | None
) -> Iterator[FunctionRoute]:
    """Yield every route that is worth trying to the module at `path`."""
    starts = [FunctionRoute("x", lambda x: x)]
    if isinstance(view, Tensor) and view.ndim > 2:
        starts.append(FunctionRoute("x.flatten(1)", lambda x: x.flatten(1)))
    for start in starts:
        yield from routes_from(modules, path, start, pool)
    yield FunctionRoute("model(x, x)", lambda x: modules[""](x, x))


def backbone_by_names(layer: Layer, modules: Modules) -> list[Layer]:
    """Return the input of the projector that holds the layer, if a trained network may feed it."""
    head = next(filter(is_a_head, roles.ancestor_paths(layer.path)), None)
    if head is None or not any(roles.is_trained(modules, p) for p in _backbones(modules, head)):
        return []
    path = online_part(modules, head)
    return [Layer(BACKBONE, path, read_input=True, note=FEEDS_THE_PROJECTOR)]


def routes_from(
    modules: Modules, path: str, start: FunctionRoute, pool: Pool | None
) -> Iterator[FunctionRoute]:
    parts = path.split(".")
    for depth in range(len(parts) + 1):
        owner = ".".join(parts[:depth])
        if _takes_input(modules, owner, path):
            yield call(modules, owner, start)
        for features in _feature_routes(modules, owner, start, pool) if owner else ():
            for shaped in _reshapings(features, pool):
                yield call(modules, _runnable(modules, owner, path), shaped)


def _runnable(modules: Modules, owner: str, target: str) -> str:
    """Return the outermost module from `owner` down to `target` that is not only a container."""
    parts = target.split(".")
    for depth in range(owner.count(".") + 1, len(parts)):
        path = ".".join(parts[:depth])
        if roles.has_forward(modules[path]) and online_part(modules, path) == path:
            return path
    return target


def _takes_input(modules: Modules, owner: str, target: str) -> bool:
    """Return whether the module may be given the raw view. A head might accept it by chance."""
    if not owner or (roles.own_words(owner) & roles.BACKBONE and not roles.head_name_score(owner)):
        return True
    if owner != target and roles.head_name_score(target) and not roles.head_name_score(owner):
        return True
    if roles.own_words(owner) & roles.TOWER or online_part(modules, roles.parent(owner)) == owner:
        return not roles.head_name_score(roles.parent(owner))
    at_the_top = "." not in owner and not roles.own_words(owner) & roles.AFTER_PROJECTOR
    if at_the_top and roles.own_words(owner) <= roles.TEACHER | roles.ONLINE:
        return True
    return at_the_top and not _backbones(modules, owner)


def _feature_routes(
    modules: Modules, head: str, start: FunctionRoute, pool: Pool | None
) -> Iterator[FunctionRoute]:
    """Yield routes that may compute what `head` is given in training."""
    projectors = projector_candidates(modules)
    if roles.own_words(head) & roles.AFTER_PROJECTOR:
        for projector in projectors:
            for route in routes_from(modules, projector, start, pool):
                yield replace(route, function=partial(_output_of, modules, projector, route))
        return
    if roles.own_words(head) & roles.TOWER or (projectors and not roles.head_name_score(head)):
        return
    if roles.head_name_score(roles.parent(head)):
        return
    siblings = roles.children(modules, roles.parent(head))
    past_the_features = roles.children(modules, head) + [
        path
        for path in siblings
        if roles.head_name_score(path) or roles.own_words(path) & roles.SUPERVISED
    ]
    whole = call(modules, roles.parent(head), start)
    for backbone in _backbones(modules, head):
        # `forward` may add preprocessing or pooling, but it may also be the teacher's.
        yield FunctionRoute(
            whole.text, partial(_features_of, modules, [backbone, *past_the_features], whole)
        )
        route = call(modules, online_part(modules, backbone), start)
        route = replace(route, is_doubtful=not roles.own_words(backbone) & roles.BACKBONE)
        for between in siblings[siblings.index(backbone) + 1 : siblings.index(head)]:
            own = roles.own_words(between)
            if own & roles.BRIDGE and _same_side(between, head):
                route = call(modules, between, route)
            elif roles.has_parameters(modules[between]) and not own & roles.KNOWN:
                route = replace(route, is_doubtful=True)
        yield route


def _backbones(modules: Modules, head: str) -> list[str]:
    """Return the siblings that could feed `head`, on its side of a student and teacher pair."""
    siblings = roles.children(modules, roles.parent(head))
    others = roles.AFTER_PROJECTOR | roles.SUPERVISED | roles.BRIDGE
    possible = [
        path
        for path in siblings
        if path != head and not roles.head_name_score(path) and not roles.own_words(path) & others
    ]
    named = [path for path in possible if roles.own_words(path) & roles.BACKBONE]
    earlier = siblings[: siblings.index(head)]
    found = named or [p for p in possible if p in earlier and roles.has_parameters(modules[p])]

    def match(path: str) -> tuple[bool, int, bool, bool]:
        # `text_projector` goes with `text_encoder`.
        shared = roles.own_words(path) & roles.own_words(head)
        online = (bool(roles.own_words(p) & roles.ONLINE) for p in (path, head))
        both_frozen_or_neither = roles.is_frozen(modules[path]) == roles.is_frozen(modules[head])
        return _same_side(path, head), len(shared), both_frozen_or_neither, len(set(online)) == 1

    return [path for path in found if match(path) == max(map(match, found))]


def _same_side(a: str, b: str) -> bool:
    return bool(roles.own_words(a) & roles.TEACHER) == bool(roles.own_words(b) & roles.TEACHER)


def _reshapings(features: FunctionRoute, pool: Pool | None) -> Iterator[FunctionRoute]:
    named = pool if isinstance(pool, str) and pool != "each" else None
    how, backbone = named or "mean", Layer("", "the backbone")
    tensor = features.then("…", lambda output, _: pick(output, backbone, named)[0])
    yield tensor.then("….flatten(1)", lambda h, _: h.flatten(1))
    yield tensor
    pooled = tensor.then(f"{how}_pool(…)", lambda h, view: pool_rows(h, how, view)[0])
    yield replace(pooled, is_doubtful=True)


def call(modules: Modules, path: str, argument: FunctionRoute) -> FunctionRoute:
    return argument.then(f"{path or 'model'}(…)", lambda value, _: _apply(modules[path], value))


def _apply(module: nn.Module, value: Any) -> Any:
    """Call the module on a value, which is spread over its arguments if they ask for that."""
    if not isinstance(value, Mapping) and not is_graph(value):
        return module(value)
    parts = dict(value.to_dict() if is_graph(value) else value)
    parts.pop("labels", None)
    asked = signature(unwrapped(module).forward).parameters.values()
    names = [each.name for each in asked if each.kind is not each.VAR_KEYWORD]
    required = [each for each in asked if each.default is each.empty and each.name in names]
    if names and not parts.keys() & set(names):
        spread = len(required) > 1 and not is_graph(value)
        return module(*parts.values()) if spread else module(value)
    takes_any = len(names) < len(asked) and not is_graph(value)
    given = {key: part for key, part in parts.items() if takes_any or key in names}
    if required and required[0].name not in given:
        return module(main_tensor(value), **{k: v for k, v in given.items() if k in names})
    return module(**given)


def _features_of(modules: Modules, paths: list[str], route: FunctionRoute, view: Any) -> Any:
    """Run `route`, and raise unless it ran the first of `paths` and none of the others."""
    ran: set[str] = set()
    with Hooks(call_hooks(modules, paths, ran)):
        output = route.function(view)
    if ran != {paths[0]}:
        raise LookupError("the inner call does not return this head's input")
    return output


def _output_of(modules: Modules, path: str, route: FunctionRoute, view: Any) -> Any:
    with capturing({path: Address(path)}, modules) as found:
        route.function(view)
    return found[path]
