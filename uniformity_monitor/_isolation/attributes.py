"""Find the Python state that a model holds, and restore it."""

import threading
import types
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from operator import is_
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from uniformity_monitor._isolation.iterators import has_iterator_state
from uniformity_monitor._isolation.randomness import is_generator
from uniformity_monitor._isolation.reach import (
    CONTAINERS,
    Namespace,
    attributes_of,
    class_attributes,
    closure_of,
    globals_of,
    is_from_a_framework,
    is_infrastructure_class,
    is_large,
    is_users_function,
    own_classes,
    reachable,
    slots_of,
    unwrapped_functions,
    users_methods,
)

MOST_LARGE_ENTRIES = 2**21
"""How many entries of large containers are remembered, over all of them."""
_MOST_FUNCTIONS = 2_000


@dataclass(frozen=True)
class State:
    """What a forward pass may change, without the objects that another thread may write to."""

    objects: list[Any]
    """Modules, tensors, containers and other objects, and a Namespace for classes and globals."""
    tensors: list[Tensor]
    arrays: list[np.ndarray]
    generators: list[Any]
    closures: list[Namespace]
    """The closures of the model's methods and hooks. Only their iterators are protected."""
    iterators: list[Any]
    """The iterators and loaders that the model holds."""


def state_of(modules: list[nn.Module]) -> State:
    """Return the modules' state. Each is searched apart, so that a size limit skips none."""
    found: dict[int, Any] = {id(module): module for module in modules}

    def add(roots: Iterable[Any]) -> None:
        held = reachable(roots, lambda thing: id(thing) not in found and _leads_to_state(thing))
        found.update({id(thing): thing for thing in held})

    for module in modules:
        add([*vars(module).values(), *filter(None, [slots_of(module)])])
    if any(map(is_large, found.values())):
        # The search passes over most of a long ParameterList.
        for module in modules:
            found.update({id(p): p for p in module.parameters(recurse=False)})
    kinds = {type(thing) for thing in found.values()}
    definitions, methods = _definitions(filter(_is_state_type, kinds))
    add(definitions)
    things, busy = list(found.values()), _shared_with_threads()
    own = [thing for thing in things if id(thing) not in busy]
    hooks = list(filter(is_users_function, own))
    closures = [closure_of(function) for function in [*methods, *hooks]]
    closures += [globals_of([hook.__code__], hook.__globals__) for hook in hooks]
    enclosed = [value for closure in closures for value in closure.read().values()]
    return State(
        objects=[t for t in own if isinstance(t, Tensor | Namespace) or is_state(t)],
        tensors=[thing for thing in things if isinstance(thing, Tensor)],
        arrays=[thing for thing in own if issubclass(type(thing), np.ndarray)],
        generators=list(filter(is_generator, things)),
        closures=closures,
        iterators=list(filter(has_iterator_state, [*own, *enclosed])),
    )


def _definitions(kinds: Iterable[type]) -> tuple[list[Namespace], list[types.FunctionType]]:
    """Return the classes' attributes and the globals that their code names, and that code."""
    namespaces: list[Namespace] = []
    seen: dict[int, Any] = {}
    queue: deque[Any] = deque(sorted(kinds, key=lambda kind: kind.__qualname__))
    while queue and len(seen) < _MOST_FUNCTIONS:
        if id(each := queue.popleft()) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, type):
            bases = own_classes(each)
            queue.extend(bases)
            if each in bases:
                namespaces.append(class_attributes(each))
                queue.extend(users_methods(each))
            continue
        namespaces.append(globals_of([each.__code__], each.__globals__))
        for value in namespaces[-1].read().values():
            if issubclass(type(value), type):
                queue.extend([value] if any(users_methods(value)) or _is_plain(value) else [])
            else:
                queue.extend(filter(is_users_function, unwrapped_functions(value)))
    return namespaces, [each for each in seen.values() if not isinstance(each, type)]


def _is_plain(kind: type) -> bool:
    """Return whether the class has no base, like one that only holds settings or counters."""
    return kind.__bases__ == (object,)


def restorer(objects: list[Any]) -> Callable[[], None]:
    """Return a function that undoes whatever is added to, removed from or rebound in `objects`."""
    large = sorted(filter(is_large, objects), key=len)
    totals = zip(large, accumulate(map(len, large)), strict=True)
    too_large = {id(thing) for thing, total in totals if total > MOST_LARGE_ENTRIES}
    # Most are a module's empty tables of hooks.
    empty = [thing for thing in objects if isinstance(thing, dict) and not thing]
    steps = [
        _truncator(thing) if id(thing) in too_large else _restorer(thing)
        for thing in objects
        if not isinstance(thing, dict) or thing
    ]

    def restore() -> None:
        for table in filter(None, empty):
            table.clear()
        for step in steps:
            step()

    return restore


def _leads_to_state(thing: Any) -> bool:
    """Return whether to search inside it. A hook that is a method may write to its object."""
    return isinstance(thing, types.MethodType | partial) or is_state(thing)


def is_state(thing: Any) -> bool:
    """Return whether it is a module, a container or an object of the user's own."""
    kind: type = type(thing)
    return _is_state_type(kind)


@lru_cache(maxsize=1024)
def _is_state_type(kind: type) -> bool:
    """Return whether its instances are model state. A Trainer, logger or optimiser is not."""
    if issubclass(kind, (*CONTAINERS, nn.Module)):
        return True
    return not any(
        is_infrastructure_class(base) or is_from_a_framework(base) for base in kind.__mro__[:-1]
    )


def _shared_with_threads() -> set[int]:
    """Return the ids of what other threads were given, with a module's plain attributes only."""
    others = [t for t in threading.enumerate() if t is not threading.current_thread()]
    roots = [part for thread in others for part in vars(thread).values()]

    def is_a_modules_table(thing: Any) -> bool:
        entries = thing.values() if isinstance(thing, dict) and not is_large(thing) else ()
        return any(isinstance(entry, nn.Module | Tensor) for entry in list(entries))

    def enters(thing: Any) -> bool:
        is_code = isinstance(thing, types.FunctionType | types.MethodType | partial)
        return is_code or (is_state(thing) and not is_a_modules_table(thing))

    return {id(thing) for thing in reachable(roots, enters) if not is_a_modules_table(thing)}


def _restorer(thing: Any) -> Callable[[], None]:
    """Return a function that restores one container's entries or one object's attributes."""
    if type(thing) is Namespace:
        return partial(_rebind, thing, thing.read())
    kind, attributes, slots = type(thing), attributes_of(thing), slots_of(thing)
    before, in_slots = dict(attributes), slots.read() if slots else {}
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
        if slots:
            _rebind(slots, in_slots)
        if entries is not None:
            _refill(thing, entries)

    return restore


def _truncator(container: Any) -> Callable[[], None]:
    """Return a function that removes what is appended to a container too large to remember."""
    length = len(container)

    def truncate() -> None:
        while isinstance(container, dict | list | deque) and len(container) > length:
            container.popitem() if isinstance(container, dict) else container.pop()

    return truncate


def _rebind(namespace: Namespace, before: dict[Any, Any]) -> None:
    now = namespace.read()
    keys = now.keys() | before.keys()
    # Another thread may rebind a global that the model only reads.
    for key in keys if namespace.assigned is None else keys & namespace.assigned:
        if key not in before:
            namespace.delete(key)
        elif key not in now or now[key] is not before[key]:
            namespace.write(key, before[key])


def _refill(container: Any, entries: Any) -> None:
    """Restore the entries, but only if they changed, since a compiled graph may guard them."""
    is_same = len(container) == len(entries) and all(map(is_, container, entries))
    if is_same and isinstance(container, dict):
        is_same = all(map(is_, container.values(), entries.values()))
    if not is_same:
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(entries)
