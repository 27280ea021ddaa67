"""Two towers, which take different parts of one batch."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from inspect import signature
from itertools import islice
from typing import Any

from torch import Tensor, nn

from uniformity_monitor._capture import roles
from uniformity_monitor._capture._compat import unwrapped
from uniformity_monitor._capture.containers import entries, key_of, leaves, named_tensors
from uniformity_monitor._capture.locate.layers import Layer, Modules, tower_words
from uniformity_monitor._capture.run.outputs import Pool
from uniformity_monitor._capture.routes import Route, call, routes_from
from uniformity_monitor._capture.taps import replaced_method


def joint_name(pair: tuple[str, str] | None) -> str | None:
    return pair and "_".join(pair)


def tower_routes(
    modules: Modules, layer: Layer, position: int, view: Any, pool: Pool | None
) -> Iterator[Route]:
    """The whole model first, which gives both towers in one call, and then the tower alone.

    `position` is its place in the pair, which picks its input where names do not.
    """
    model, whole = modules[""], Route("x", lambda x: x)
    if isinstance(view, list | tuple):
        count = len(_required(model))
        spread = ", ".join(f"x[{index}]" for index in range(count))
        if 1 < count <= len(view):
            yield Route(f"model({spread})", lambda x: model(*x[:count]))
    yield call(modules, "", whole)
    own = tower_words(layer.name) | tower_words(layer.path)
    parts = [step for step, part in entries(view).items() if _is_input(part)]
    named = [step for step in parts if tower_words(step) & own]
    if isinstance(view, Mapping):
        for owner in _owners(layer.path):
            if (needs := _required(modules[owner])) and set(needs) <= view.keys():
                yield call(modules, owner, whole)
    groups = [named] if len(named) > 1 else []
    groups += [[step] for step in named or [*parts[position:], *parts[:position]]]
    for steps in groups:
        start = _part(steps, guessed=not named)
        if not roles.head_likeness(top := _owners(layer.path)[0]):
            yield call(modules, top, start)
        yield from islice(routes_from(modules, layer.path, start, pool), 1, None)
        if len(steps) > 1 or isinstance(entries(view)[steps[0]], list | tuple):
            yield from (_spread(modules, owner, steps) for owner in _owners(layer.path))


@contextmanager
def own_masks(modules: Modules, path: str) -> Iterator[list[Tensor]]:
    """The masks that a tower's modules are given on the way to `path`, the innermost last."""
    masks: list[Tensor] = []

    def forward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(signature(original).parameters, args, strict=False)) | kwargs
        for name, tensor in named_tensors(named, depth=2).items():
            if "mask" in roles.words(name) and tensor.ndim == 2:
                masks.append(tensor.logical_not() if "key_padding_mask" in name else tensor)
        return original(*args, **kwargs)

    with ExitStack() as stack:
        for module in (modules[owner] for owner in _owners(path) if path):
            tap = update_wrapper(partial(forward, module.forward), module.forward, updated=())
            stack.enter_context(replaced_method(module, "forward", tap))
        yield masks


def _is_input(part: Any) -> bool:
    texts = isinstance(part, list | tuple) and bool(part) and isinstance(part[0], str)
    return texts or any(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves(part))


def _owners(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def _required(module: nn.Module) -> list[str]:
    asked = signature(unwrapped(module).forward).parameters.values()
    plain = [p for p in asked if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty]
    return [each.name for each in plain] if roles.has_forward(unwrapped(module)) else []


def _part(steps: list[str], *, guessed: bool) -> Route:
    if len(steps) == 1:
        return Route(f"x{steps[0]}", lambda x: entries(x)[steps[0]], guessed)
    keys = {key_of(step): step for step in steps}
    text = "{" + ", ".join(f"{key!r}: x{step}" for key, step in keys.items()) + "}"
    return Route(text, lambda x: {key: entries(x)[step] for key, step in keys.items()})


def _spread(modules: Modules, owner: str, steps: list[str]) -> Route:
    """The tower with these entries as its arguments, or with those of the one entry."""

    def run(view: Any) -> Any:
        given = [entries(view)[step] for step in steps]
        return modules[owner](*(given if len(given) > 1 else given[0]))

    arguments = ", ".join(f"x{step}" for step in steps) if len(steps) > 1 else f"*x{steps[0]}"
    return Route(f"{owner}({arguments})", run, guessed=True)
