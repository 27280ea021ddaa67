"""Ways to make a layer run on a view, most faithful first. `training_step` is never one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from uniformity_monitor._capture import roles
from uniformity_monitor._capture.layers import Layer, projector_candidates
from uniformity_monitor._capture.outputs import Pool, pick, pool_rows
from uniformity_monitor._capture.taps import tapped

Modules = dict[str, nn.Module]


@dataclass(frozen=True)
class Route:
    """A call that takes a view, and how it would be written with the view as `x`."""

    text: str
    run: Callable[[Any], Any]
    guessed: bool = False
    """Whether it chose a pooling, or passed over a module, where training may do otherwise."""

    def then(self, text: str, function: Callable[[Any], Any]) -> Route:
        text = text.replace("…", self.text)
        return replace(self, text=text, run=lambda view: function(self.run(view)))


def candidate_routes(modules: Modules, path: str, view: Any, pool: Pool) -> Iterator[Route]:
    """Every route worth trying to the module at `path`."""
    starts = [Route("x", lambda x: x)]
    if getattr(view, "ndim", 0) > 2:
        starts.append(Route("x.flatten(1)", lambda x: x.flatten(1)))
    for start in starts:
        yield from _routes(modules, path, start, pool)
    yield Route("model(x, x)", lambda x: modules[""](x, x))


def _routes(modules: Modules, path: str, start: Route, pool: Pool) -> Iterator[Route]:
    parts = path.split(".")
    for depth in range(len(parts) + 1):
        owner = ".".join(parts[:depth])
        if _takes_input(modules, owner, path):
            yield _call(modules, owner, start)
        for features in _feeds(modules, owner, start, pool) if owner else ():
            for shaped in _reshapings(features, pool):
                yield _call(modules, owner, shaped)


def _takes_input(modules: Modules, owner: str, target: str) -> bool:
    """Whether the module may be given the raw view. A head might accept it by coincidence."""
    if not owner or (roles.own_words(owner) & roles.BACKBONE and not roles.head_likeness(owner)):
        return True
    if owner != target and roles.head_likeness(target) and not roles.head_likeness(owner):
        return True
    at_the_top = "." not in owner and not roles.own_words(owner) & roles.AFTER_PROJECTOR
    if at_the_top and roles.own_words(owner) <= roles.TEACHER | roles.ONLINE | {"tower", "branch"}:
        return True
    return at_the_top and not _backbones(modules, owner)


def _feeds(modules: Modules, head: str, start: Route, pool: Pool) -> Iterator[Route]:
    """Routes that end in what `head` is given in training."""
    projectors = projector_candidates(modules)
    if roles.own_words(head) & roles.AFTER_PROJECTOR:
        for projector in projectors:
            for route in _routes(modules, projector, start, pool):
                yield replace(route, run=partial(_output_of, modules, projector, route))
        return
    if projectors and not roles.head_likeness(head):
        return
    if roles.head_likeness(roles.parent(head)):
        return
    siblings = roles.children(modules, roles.parent(head))
    past_the_features = roles.children(modules, head) + [
        path
        for path in siblings
        if roles.head_likeness(path) or roles.own_words(path) & roles.SUPERVISED
    ]
    whole = _call(modules, roles.parent(head), start)
    for backbone in _backbones(modules, head):
        # `forward` may add preprocessing or pooling, but it may also be the teacher's.
        yield Route(
            whole.text, partial(_features_of, modules, [backbone, *past_the_features], whole)
        )
        route = _call(modules, backbone, start)
        for between in siblings[siblings.index(backbone) + 1 : siblings.index(head)]:
            own = roles.own_words(between)
            if own & roles.BRIDGE and _same_side(between, head):
                route = _call(modules, between, route)
            elif roles.has_parameters(modules[between]) and not own & roles.KNOWN:
                route = replace(route, guessed=True)
        yield route


def _backbones(modules: Modules, head: str) -> list[str]:
    """The siblings that could feed `head`: on its side of a student and teacher pair."""
    siblings = roles.children(modules, roles.parent(head))
    others = roles.AFTER_PROJECTOR | roles.SUPERVISED | roles.BRIDGE
    possible = [
        path
        for path in siblings
        if path != head and not roles.head_likeness(path) and not roles.own_words(path) & others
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


def _reshapings(features: Route, pool: Pool) -> Iterator[Route]:
    how = pool if isinstance(pool, str) else "mean"
    backbone = Layer("", "the backbone")
    tensor = features.then("…", lambda output: pick(output, backbone, how)[0])
    yield tensor.then("….flatten(1)", lambda h: h.flatten(1))
    yield tensor
    yield replace(tensor.then(f"{how}_pool(…)", lambda h: pool_rows(h, how)[0]), guessed=True)


def _call(modules: Modules, path: str, argument: Route) -> Route:
    return argument.then(f"{path or 'model'}(…)", lambda value: _apply(modules[path], value))


def _apply(module: nn.Module, value: Any) -> Any:
    if isinstance(value, Mapping):
        try:
            return module(**{key: entry for key, entry in value.items() if key != "labels"})
        except TypeError:
            pass
    return module(value)


def _features_of(modules: Modules, paths: list[str], route: Route, view: Any) -> Any:
    """What `route` returns, provided that it ran the first of `paths` and none of the others."""
    with ExitStack() as stack:
        calls = [stack.enter_context(tapped(modules[path])) for path in paths]
        output = route.run(view)
    if not calls[0] or any(calls[1:]):
        raise LookupError("the inner call does not return this head's input")
    return output


def _output_of(modules: Modules, path: str, route: Route, view: Any) -> Any:
    with tapped(modules[path]) as calls:
        route.run(view)
    return calls[0]
