"""Guess which part of a batch each of two towers takes, when no training step has been traced."""

from collections.abc import Iterator, Mapping
from inspect import signature
from itertools import islice
from typing import Any

from torch import nn

from uniformity_monitor._embed.layer import Layer, Modules
from uniformity_monitor._embed.route import FunctionRoute
from uniformity_monitor._locate.guesses import call, routes_from
from uniformity_monitor._locate.layers import tower_words
from uniformity_monitor._settings import Pool
from uniformity_monitor._torch import roles
from uniformity_monitor._torch._compat import unwrapped
from uniformity_monitor._torch.containers import entries, last_key, leaves


def tower_routes(
    modules: Modules, layer: Layer, position: int, view: Any, pool: Pool | None
) -> Iterator[FunctionRoute]:
    """Yield routes through the whole model, which runs both towers at once, then the tower alone.

    `position` is the tower's index in the pair, which picks its input if names do not.
    """
    model, whole = modules[""], FunctionRoute("x", lambda x: x)
    if isinstance(view, list | tuple):
        count = len(_required(model))
        spread = ", ".join(f"x[{index}]" for index in range(count))
        if 1 < count <= len(view):
            yield FunctionRoute(f"model({spread})", lambda x: model(*x[:count]))
    yield call(modules, "", whole)
    own = tower_words(layer.name) | tower_words(layer.path)
    parts = [step for step, part in entries(view).items() if _is_input(part)]
    named = [step for step in parts if tower_words(step) & own]
    if isinstance(view, Mapping):
        for owner in roles.ancestor_paths(layer.path):
            if (needs := _required(modules[owner])) and set(needs) <= view.keys():
                yield call(modules, owner, whole)
    groups = [named] if len(named) > 1 else []
    groups += [[step] for step in named or [*parts[position:], *parts[:position]]]
    for steps in groups:
        start = _part(steps, is_doubtful=not named)
        if not roles.head_name_score(top := roles.ancestor_paths(layer.path)[0]):
            yield call(modules, top, start)
        yield from islice(routes_from(modules, layer.path, start, pool), 1, None)
        if len(steps) > 1 or isinstance(entries(view)[steps[0]], list | tuple):
            yield from (
                _spread(modules, owner, steps) for owner in roles.ancestor_paths(layer.path)
            )


def _is_input(part: Any) -> bool:
    texts = isinstance(part, list | tuple) and bool(part) and isinstance(part[0], str)
    return texts or any(leaf.ndim for leaf in leaves(part))


def _required(module: nn.Module) -> list[str]:
    asked = signature(unwrapped(module).forward).parameters.values()
    plain = [p for p in asked if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty]
    return [each.name for each in plain] if roles.has_forward(unwrapped(module)) else []


def _part(steps: list[str], *, is_doubtful: bool) -> FunctionRoute:
    if len(steps) == 1:
        return FunctionRoute(f"x{steps[0]}", lambda x: entries(x)[steps[0]], is_doubtful)
    keys = {last_key(step): step for step in steps}
    text = "{" + ", ".join(f"{key!r}: x{step}" for key, step in keys.items()) + "}"
    return FunctionRoute(text, lambda x: {key: entries(x)[step] for key, step in keys.items()})


def _spread(modules: Modules, owner: str, steps: list[str]) -> FunctionRoute:
    """Return a route that passes these entries, or the items of a single one, as arguments."""

    def run(view: Any) -> Any:
        given = [entries(view)[step] for step in steps]
        return modules[owner](*(given if len(given) > 1 else given[0]))

    arguments = ", ".join(f"x{step}" for step in steps) if len(steps) > 1 else f"*x{steps[0]}"
    return FunctionRoute(f"{owner}({arguments})", run, is_doubtful=True)
