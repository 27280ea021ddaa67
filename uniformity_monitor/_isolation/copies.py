"""Copies of loaders, streams and iterators that can be read without advancing the originals.

`copy.deepcopy` does not serve: it copies the data too, and fails on a generator, an open file or a
DataLoader's iterator. Here each of those is started again, or is replaced by a placeholder that
raises when it is used. No copy shares an iterator with its original.
"""

import copy
import functools
import gc
import inspect
import io
import itertools
import multiprocessing.queues
import queue
import random
import threading
import types
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import numpy as np
from torch import Tensor, nn
from torch.utils import data

from uniformity_monitor._isolation.reach import (
    ATOMS,
    BOUND_METHODS,
    MOST_OBJECTS,
    attributes_of,
    is_builtin_iterator,
    is_infrastructure,
    is_large,
    slots_of,
)
from uniformity_monitor._isolation.shallow import shallow_copy
from uniformity_monitor._torch._compat import (
    detach_workers,
    is_loader_iterator,
    loader_of_iterator,
    stop_workers,
)
from uniformity_monitor._torch.sharding import is_a

_MOST_ARRAY_BYTES = 2**26
"""A stream may shuffle an array in place, so arrays are copied up to this total."""

_RANDOM = (random.Random, np.random.Generator, np.random.RandomState)
_CHANNELS = (
    threading.Thread,
    queue.Queue,
    queue.SimpleQueue,
    multiprocessing.queues.Queue,
    multiprocessing.queues.SimpleQueue,
)


class SharedIteratorError(RuntimeError):
    """The monitor would have drawn from an iterator or a queue that training may be using."""


class Unavailable:
    """A placeholder for what can be neither copied nor shared. It raises only if it is used."""

    def __init__(self, original: Any) -> None:
        self._name = type(original).__name__

    def __iter__(self) -> "Unavailable":
        return self

    def __next__(self) -> NoReturn:
        raise SharedIteratorError(
            f"It draws from a {self._name}, which training may be using and which cannot be copied."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return next(self)


class RestartedLoader:
    """A new pass over a DataLoader, whose workers are started only if it is read."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self.loader = loader
        self._iterator: Iterator[Any] | None = None

    def __iter__(self) -> "RestartedLoader":
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        if self._iterator is None:
            self._iterator = iter(self.loader)
        return next(self._iterator)

    def close(self) -> None:
        stop_workers(self._iterator)


def is_running_iterator(thing: Any) -> bool:
    """Return whether it is an iterator whose position is not among its attributes."""
    return is_builtin_iterator(thing) or is_loader_iterator(thing) or type(thing) is RestartedLoader


def is_map_style_dataset(thing: Any) -> bool:
    """Return whether it is a dataset that is read by index, and so has no position."""
    kind = type(thing)
    if issubclass(kind, data.Dataset):
        return not issubclass(kind, data.IterableDataset)
    return hasattr(kind, "__getitem__") and not hasattr(kind, "__iter__")


class Copier:
    """Copies the objects around the data, and shares the data, tensors and modules themselves.

    With `copies_tables`, datasets that are read by index are copied too. They may use files and
    queues as they please, so those are shared, and the copy must not be read as a stream.
    `timeout` is for the workers of each loader that has none of its own.
    """

    def __init__(self, *, copies_tables: bool = False, timeout: float = 0) -> None:
        self._copies_tables, self._timeout = copies_tables, timeout
        self._copies: dict[int, tuple[Any, Any]] = {}
        """Each original is kept beside its copy, so that its id is not used again."""
        self._unfinished: deque[Any] = deque()
        self._objects: list[Any] = []
        self._array_bytes = 0
        self._opened = ExitStack()
        self.has_placeholders = False

    def __call__(self, thing: Any) -> Any:
        result = self._copy(thing)
        while self._unfinished:
            self._copy_parts(self._unfinished.popleft())
        return result

    def close(self) -> None:
        """Stop the workers that the copies have started, and close the files opened for them."""
        with self._opened:
            for each in self._objects:
                for part in filter(is_loader_iterator, list(attributes_of(each).values())):
                    stop_workers(part)

    def _copy(self, thing: Any) -> Any:
        if issubclass(type(thing), (*ATOMS, Tensor, nn.Module)):
            return thing
        if id(thing) not in self._copies:
            result = self._new(thing)
            self._copies[id(thing)], self._copies[id(result)] = (thing, result), (result, result)
        return self._copies[id(thing)][1]

    def _new(self, thing: Any) -> Any:
        kind = type(thing)
        if is_running_iterator(thing):
            return self._iterator(thing)
        if kind in BOUND_METHODS:
            owner = self._copy(thing.__self__)
            if owner is thing.__self__:
                return thing
            is_python = kind is types.MethodType
            return kind(thing.__func__, owner) if is_python else getattr(owner, thing.__name__)
        if kind is functools.partial:
            keywords = {name: self._copy(part) for name, part in thing.keywords.items()}
            return kind(self._copy(thing.func), *map(self._copy, thing.args), **keywords)
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            return thing if is_large(thing) else tuple.__new__(kind, map(self._copy, thing))
        if issubclass(kind, _RANDOM):
            with suppress(NotImplementedError):
                return copy.deepcopy(thing)
        if kind is np.ndarray:
            return self._array(thing)
        if is_infrastructure(thing) and not is_a(thing, "tqdm"):
            return self._infrastructure(thing)
        return self._object(thing)

    def _array(self, array: np.ndarray) -> np.ndarray:
        if self._copies_tables or self._array_bytes + array.nbytes > _MOST_ARRAY_BYTES:
            return array
        self._array_bytes += array.nbytes
        return array.copy()

    def _infrastructure(self, thing: Any) -> Any:
        kind = type(thing)
        if self._copies_tables:
            return thing
        if kind is threading.Event:
            # A stream may set it to stop the thread of its previous pass.
            return threading.Event()
        if kind in (io.StringIO, io.BytesIO) and not thing.closed:
            return copy.copy(thing)
        if issubclass(kind, io.IOBase):
            return self._file(thing)
        has_iterator_state = issubclass(kind, _CHANNELS) or hasattr(kind, "__next__")
        return self._unavailable(thing) if has_iterator_state else thing

    def _file(self, file: Any) -> Any:
        if file.closed or not file.readable():
            return file
        if type(file) in (io.TextIOWrapper, io.BufferedReader, io.FileIO) and file.seekable():
            is_plain = type(getattr(file, "buffer", file)) in (io.BufferedReader, io.FileIO)
            if is_plain and isinstance(getattr(file, "name", None), str):
                is_text = type(file) is io.TextIOWrapper
                options = {"encoding": file.encoding, "errors": file.errors} if is_text else {}
                with suppress(OSError):
                    again = open(file.name, "r" if is_text else "rb", **options)  # noqa: SIM115
                    return self._opened.enter_context(again)
        return self._unavailable(file)

    def _object(self, thing: Any) -> Any:
        kind = type(thing)
        is_container = issubclass(kind, dict | list | set | deque)
        is_iterable = hasattr(kind, "__iter__")
        is_shared = (
            kind is types.FunctionType
            or is_a(thing, "Trainer")
            or (not (is_container or self._copies_tables) and is_map_style_dataset(thing))
            # Its finaliser releases something that a copy could not own.
            or (hasattr(kind, "__del__") and not is_iterable)
        )
        if is_shared:
            return thing
        result = None
        if len(self._objects) < MOST_OBJECTS or (is_iterable and not is_container):
            result = shallow_copy(thing)
        if result is None:
            has_iterator_state = hasattr(kind, "__next__") and not self._copies_tables
            return self._unavailable(thing) if has_iterator_state else thing
        if issubclass(kind, data.DataLoader):
            detach_workers(result)
            vars(result)["timeout"] = (result.timeout or self._timeout) if result.num_workers else 0
        self._objects.append(result)
        self._unfinished.append(result)
        return result

    def _copy_parts(self, result: Any) -> None:
        attributes = attributes_of(result)
        attributes.update({name: self._copy(part) for name, part in attributes.items()})
        if slots := slots_of(result):
            for slot, part in slots.read().items():
                slots.write(slot, self._copy(part))
        if is_large(result):
            return
        for base in (dict, list, deque):
            if issubclass(type(result), base):
                entries = dict.items(result) if base is dict else enumerate(result)
                for key, part in list(entries):
                    base.__setitem__(result, key, self._copy(part))

    def _iterator(self, iterator: Any) -> Any:
        result: Any
        if is_builtin_iterator(iterator) and type(iterator) is not types.GeneratorType:
            return self._rebuilt(iterator)
        if type(iterator) is types.GeneratorType:
            result = self._restarted(iterator) if iterator.gi_frame else iterator
        elif type(iterator) is RestartedLoader:
            result = RestartedLoader(self._copy(iterator.loader))
        else:
            result = RestartedLoader(self._copy(loader_of_iterator(iterator)))
        if type(result) is not Unavailable:
            self._opened.callback(result.close)
        return result

    def _restarted(self, generator: Any) -> Any:
        """Call the generator's function again, with copies of its arguments' current values."""
        code, frame = generator.gi_code, generator.gi_frame
        values, arguments = dict(frame.f_locals), inspect.getargs(code)
        names = [*arguments.args, *filter(None, [arguments.varargs, arguments.varkw])]
        if not values.keys() >= {*names, *code.co_freevars}:
            return self._unavailable(generator)
        # Its own variables may lead back to it.
        self._copies[id(generator)] = generator, Unavailable(generator)
        own = {name: self._argument(values[name], name) for name in [*names, *code.co_freevars]}
        cells = tuple(types.CellType(own[name]) for name in code.co_freevars)
        function = types.FunctionType(code, frame.f_globals, closure=cells)
        keywords = {name: own[name] for name in arguments.args[code.co_argcount :]}
        if arguments.varkw:
            keywords |= {name: self._copy(v) for name, v in values[arguments.varkw].items()}
        positional = [own[name] for name in arguments.args[: code.co_argcount]]
        return function(*positional, *own.get(arguments.varargs or "", ()), **keywords)

    def _argument(self, value: Any, name: str) -> Any:
        # A generator expression takes its iterator as ".0", and does not check its type.
        return self._source(value) if name == ".0" else self._copy(value)

    def _rebuilt(self, iterator: Any) -> Any:
        """Return a copy at the same position, built from what the iterator would pickle."""
        recipe = _recipe(iterator)
        if recipe is None:
            return self._unavailable(iterator)
        make, arguments, *states = recipe
        result = make(*map(self._source, arguments))
        for state in states[:1]:
            if state is not None:
                result.__setstate__(self._source(state))
        return result

    def _source(self, part: Any) -> Any:
        """Return a copy for a built-in iterator to read, without calling its `__iter__` again."""
        if type(part) is tuple and not is_large(part):
            return tuple(map(self._source, part))
        result = self._copy(part)
        is_python = hasattr(type(result), "__next__") and not is_builtin_iterator(result)
        return map(next, itertools.repeat(result)) if is_python else result

    def _unavailable(self, thing: Any) -> Unavailable:
        self.has_placeholders = True
        return Unavailable(thing)


def _recipe(iterator: Any) -> Any:
    """Return a function, its arguments and maybe a state, as `__reduce__` does, or else None."""
    if type(iterator).__name__ == "_tee":
        # Its copies draw from the same source.
        return None
    with warnings.catch_warnings(), suppress(TypeError, RuntimeError):
        warnings.simplefilter("ignore", DeprecationWarning)
        return iterator.__reduce__()
    return recipe_without_pickling(iterator)


def recipe_without_pickling(iterator: Any) -> Any:
    """Return `_recipe` for `count` and `cycle`, which cannot be pickled from Python 3.14 on."""
    if type(iterator) is itertools.count:
        with suppress(ValueError):
            words = repr(iterator).removeprefix("count(").removesuffix(")").split(", ")
            return itertools.count, [int(w) if w.lstrip("-").isdigit() else float(w) for w in words]
    if type(iterator) is itertools.cycle:
        # These are the rest of its first round, if there is any, and the items that it has seen.
        parts = [part for part in gc.get_referents(iterator) if not isinstance(part, type)]
        parts.sort(key=lambda part: type(part) is list)
        return lambda *each: itertools.cycle(itertools.chain(*each)), parts
    return None
