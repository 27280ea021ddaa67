"""Scoped taps on modules. They wrap `forward`, because a hook misses a direct call to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._capture._compat import REPLICATE, entry_point
from uniformity_monitor._capture.containers import map_tensors
from uniformity_monitor._capture.sharding import whole


@contextmanager
def replaced_method(module: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Give this one instance another method, and leave nothing on it afterwards."""
    attributes = vars(module)
    own = attributes.get(name)
    attributes[name] = method
    try:
        yield
    finally:
        if own is None:
            del attributes[name]
        else:
            attributes[name] = own


@contextmanager
def tapped(
    module: nn.Module, method: str = "forward", *, read_input: bool = False
) -> Iterator[list[Any]]:
    """A list with an entry for each call: a copy of the first call's tensors, then Nones."""
    original = getattr(module, method)
    calls: list[Any] = []

    def note(value: Any) -> None:
        # A copy, since an in-place activation may overwrite the output.
        calls.append(None if calls else map_tensors(_copy, value))

    @wraps(original, updated=())
    def forward(*args: Any, **kwargs: Any) -> Any:
        if read_input:
            note(next(iter((*args, *kwargs.values())), None))
        output = original(*args, **kwargs)
        if not read_input:
            note(output)
        return output

    with replaced_method(module, method, forward):
        yield calls


Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes a method and its arguments, and must call it and return its result."""


class LastingTaps:
    """Taps that stay on while the user's own code runs, which may copy or compile the model."""

    def __init__(self) -> None:
        self._taps: list[_Tap] = []
        self._guarded: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._taps)

    def add(self, module: nn.Module, method: str, around: Around) -> None:
        if id(module) not in self._guarded:
            self._guarded.add(id(module))
            self._taps.append(_Tap(module, REPLICATE, self._withdraw))
        self._taps.append(_Tap(module, entry_point(module, method), around))

    def remove(self) -> None:
        while self._taps:
            self._taps.pop().remove()
        self._guarded.clear()

    def _withdraw(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # DataParallel's replicas would share these taps, and so run on the original's weights.
        self.remove()
        return method(*args, **kwargs)


class _Tap:
    def __init__(self, module: nn.Module, name: str, around: Around) -> None:
        self.__wrapped__ = getattr(module, name)
        self._attributes, self._name = vars(module), name
        self._own = self._attributes.get(name)
        self._around: Around | None = around
        self._attributes[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._around is None:
            return self.__wrapped__(*args, **kwargs)
        return self._around(self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__func__", "__self__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        """A copy of the model gets its own method, and needs nothing of this package."""
        return partial, (self.__wrapped__,)

    def remove(self) -> None:
        """Under another monitor's tap, this one falls silent and leaves when that one does."""
        self._around = None
        while isinstance(top := self._attributes.get(self._name), _Tap) and top._around is None:
            if top._own is None:
                del self._attributes[self._name]
            else:
                self._attributes[self._name] = top._own


def call_within(
    root: nn.Module, model: nn.Module, function: Callable[[Any], None], view: Any
) -> None:
    """Run `function` as the model's forward pass, once FSDP has gathered and cast for it."""
    original = model.forward
    errors: list[Exception] = []

    def forward(given: Any) -> Tensor:
        with replaced_method(model, "forward", original):
            try:
                function(given)
            except Exception as error:
                # FSDP must finish its forward pass, or it refuses the next one.
                errors.append(error)
        return torch.empty(0)

    with replaced_method(model, "forward", forward):
        root(view)
    if errors:
        raise errors[0]


def _copy(tensor: Tensor) -> Tensor:
    return whole(tensor.detach()).clone()
