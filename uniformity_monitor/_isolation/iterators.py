"""Keep code from advancing the iterators that it holds, by swapping in copies while it runs."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch.utils.data import DataLoader

from uniformity_monitor._isolation.copies import Copier, RestartedLoader, is_running_iterator
from uniformity_monitor._isolation.reach import (
    BOUND_METHODS,
    Namespace,
    attributes_of,
    is_infrastructure,
    is_large,
    reachable,
    slots_of,
)
from uniformity_monitor._torch._compat import is_loader_iterator
from uniformity_monitor._torch.sharding import is_a


def reachable_from_data(roots: Iterable[Any]) -> list[Any]:
    """Return the objects that reading a loader, a dataset or an iterator may use."""

    def enters(thing: Any) -> bool:
        # This package's own collate functions wrap the user's.
        if callable(thing) or type(thing) is RestartedLoader:
            return True
        is_foreign = is_infrastructure(thing) or is_loader_iterator(thing)
        return not (is_foreign or is_a(thing, "Trainer"))

    return list(reachable(roots, enters, code=True))


def has_iterator_state(thing: Any) -> bool:
    """Return whether it is an iterator or a loader, or an immutable object around one."""
    kind = type(thing)
    if kind in BOUND_METHODS:
        return has_iterator_state(thing.__self__)
    if kind is functools.partial:
        return has_iterator_state((thing.func, *thing.args))
    if issubclass(kind, tuple):
        return not is_large(thing) and any(map(has_iterator_state, thing))
    # A loader's persistent workers have one iterator, which each new pass resets.
    return is_running_iterator(thing) or issubclass(kind, DataLoader)


class Substitutes:
    """A copy for each iterator and loader that `holders` refer to."""

    def __init__(self, holders: Iterable[Any], copier: Copier) -> None:
        originals = {
            (namespace, key): value
            for holder in holders
            for namespace in _namespaces(holder)
            for key, value in namespace.read().items()
            if has_iterator_state(value)
        }
        copies = {place: copier(value) for place, value in originals.items()}
        self._copies = {
            place: copy for place, copy in copies.items() if copy is not originals[place]
        }

    def in_place(self) -> AbstractContextManager[None]:
        """Swap the copies in for the context. They keep their positions for the next time."""
        return self._swapped() if self._copies else nullcontext()

    @contextmanager
    def _swapped(self) -> Iterator[None]:
        with ExitStack() as stack:
            for (namespace, key), copy in self._copies.items():
                if key in (current := namespace.read()):
                    stack.callback(self._swap_back, namespace, key, current[key])
                    namespace.write(key, copy)
            yield

    def _swap_back(self, namespace: Namespace, key: Any, original: Any) -> None:
        # The code may have replaced an exhausted copy.
        self._copies[namespace, key] = namespace.read().get(key, self._copies[namespace, key])
        namespace.write(key, original)


def _namespaces(holder: Any) -> list[Namespace]:
    if type(holder) is Namespace:
        return [holder]
    if is_infrastructure(holder) or is_running_iterator(holder) or is_a(holder, "Trainer"):
        return []
    tables = [attributes_of(holder)]
    if issubclass(type(holder), dict | list | deque) and not is_large(holder):
        tables.append(holder)
    return [*map(_entries, filter(None, tables)), *filter(None, [slots_of(holder)])]


def _entries(table: Any) -> Namespace:
    if isinstance(table, dict):
        write, delete = (functools.partial(f, table) for f in (dict.__setitem__, dict.__delitem__))
        return Namespace(lambda: dict(dict.items(table)), write, delete)

    def write_item(index: int, value: Any) -> None:
        if index < len(table):
            table[index] = value

    return Namespace(lambda: dict(enumerate(table)), write_item, table.__delitem__)
