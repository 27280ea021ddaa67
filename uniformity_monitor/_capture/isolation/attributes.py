"""The Python state that a model holds, and a way to put it back."""

import sys
import threading
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from uniformity_monitor._capture.isolation.randomness import is_generator
from uniformity_monitor._capture.isolation.reach import (
    CONTAINERS,
    attributes_of,
    is_large,
    reachable,
)

_NOT_STATE = {
    *(
        "lightning",
        "pytorch_lightning",
        "lightning_fabric",
        "torch",
        "uniformity_monitor",
        "deepspeed",
    ),
    *sys.stdlib_module_names - {"types", "argparse", "abc", "typing"},
    *("tqdm", "rich", "loguru", "wandb", "mlflow", "tensorboard", "tensorboardX", "accelerate"),
}


def state_of(modules: list[nn.Module]) -> list[Any]:
    """The modules and what they hold, module by module so that no search limit leaves one out."""
    state: dict[int, Any] = {id(module): module for module in modules}
    for module in modules:
        held = reachable(vars(module).values(), lambda t: id(t) not in state and _leads_to_state(t))
        state.update({id(thing): thing for thing in held})
    return [t for t in state.values() if isinstance(t, Tensor) or _is_state(t) or is_generator(t)]


def restorer(state: list[Any]) -> Callable[[], None]:
    """Undo what is added, removed or rebound, except where another thread may be the writer."""
    busy = _within_reach_of_threads()
    own = [thing for thing in state if id(thing) not in busy and not is_large(thing)]
    # Most are a module's empty tables of hooks.
    empty = [thing for thing in own if isinstance(thing, dict) and not thing]
    steps = [_restorer(thing) for thing in own if not isinstance(thing, dict) or thing]

    def restore() -> None:
        for table in filter(None, empty):
            table.clear()
        for step in steps:
            step()

    return restore


def _leads_to_state(thing: Any) -> bool:
    """A hook that is a method writes to its object."""
    return isinstance(thing, types.MethodType | partial) or _is_state(thing)


def _is_state(thing: Any) -> bool:
    kind: type = type(thing)
    return _is_a_kind_of_state(kind)


@lru_cache(maxsize=1024)
def _is_a_kind_of_state(kind: type) -> bool:
    """A Trainer, a logger or an optimiser that a model refers to is not part of it."""
    if issubclass(kind, (*CONTAINERS, UserDict, UserList, nn.Module)):
        return True
    return not {base.__module__.partition(".")[0] for base in kind.__mro__[:-1]} & _NOT_STATE


def _within_reach_of_threads() -> set[int]:
    """What other threads were started with. Through a module, that is its plain attributes."""
    others = [t for t in threading.enumerate() if t is not threading.current_thread()]
    roots = [part for thread in others for part in vars(thread).values()]

    def is_a_modules_table(thing: Any) -> bool:
        entries = thing.values() if isinstance(thing, dict) and not is_large(thing) else ()
        return any(isinstance(entry, nn.Module | Tensor) for entry in list(entries))

    def enters(thing: Any) -> bool:
        is_code = isinstance(thing, types.FunctionType | types.MethodType | partial)
        return is_code or (_is_state(thing) and not is_a_modules_table(thing))

    return {id(thing) for thing in reachable(roots, enters) if not is_a_modules_table(thing)}


def _restorer(thing: Any) -> Callable[[], None]:
    """Undo what is added to, taken from or rebound in a container or an object's attributes."""
    kind, attributes = type(thing), attributes_of(thing)
    before = dict(attributes)
    entries: Any = None
    if isinstance(thing, dict):
        entries = dict(thing)
    elif isinstance(thing, list | set | deque):
        entries = list(thing)
    empty = thing.data if isinstance(thing, Tensor) and is_lazy(thing) else None

    def restore() -> None:
        if empty is not None:
            thing.data = empty
        if type(thing) is not kind:
            # A lazy module or parameter changes its class when it first runs.
            thing.__class__ = kind
        _refill(attributes, before)
        if entries is not None:
            _refill(thing, entries)

    return restore


def _refill(container: Any, entries: Any) -> None:
    """It is left alone if nothing has changed, since a compiled graph may be guarding it."""

    def identities(of: Any) -> list[int]:
        return list(map(id, [*of, *of.values()] if isinstance(of, dict) else of))

    if identities(container) != identities(entries):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(entries)
