"""Have the CPU stand for an accelerator. Tensors are on it unless they are marked as the host's."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import uniformity_monitor.monitor  # noqa: F401 (its modules must be loaded to be patched)
from uniformity_monitor._core import devices

PACKAGE = "uniformity_monitor"
PASSING_ON = "__torch_dispatch__", "__torch_function__", "_operation", "_backward"
"""The monitor's functions that only hand another's work on."""
REPLAYING = "_call_function"
"""The one that runs the step's own arithmetic again."""

_FACTORIES = ("arange", "empty", "eye", "from_numpy", "full", "ones", "randint", "tensor", "zeros")


class _Device(property):
    """Unlike a plain property, it can be given the name that modes know it by."""


class _Torch:
    """torch as the monitor's modules see it."""

    def __init__(self, own: dict[str, Any]) -> None:
        vars(self).update(own)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


class Pretence:
    """The host and the device are equal as values, so the host is told by being `devices.HOST`."""

    def __init__(self, note_copy: Callable[[Tensor, bool, bool, str], None]) -> None:
        """`note_copy` takes a tensor, whether it goes to the host and waits, and who asked."""
        self._note_copy = note_copy
        self._on_host: weakref.WeakSet[Any] = weakref.WeakSet()

    def is_on_host(self, tensor: Tensor) -> bool:
        memory = memory_of(tensor)
        return memory is not None and memory in self._on_host

    def put_on_host(self, tensor: Tensor) -> Tensor:
        if (memory := memory_of(tensor)) is not None:
            self._on_host.add(memory)
        return tensor

    @contextmanager
    def kept_up(self) -> Iterator[None]:
        device, to = Tensor.device, Tensor.to

        def device_of(tensor: Tensor) -> Any:
            return devices.HOST if self.is_on_host(tensor) else device.__get__(tensor)

        def moved(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            places = [p for p in (*args, kwargs.get("device")) if isinstance(p, torch.device | str)]
            result = to(tensor, *args, **kwargs)
            if not places:
                return result
            is_to_host = places[0] is devices.HOST or places[0] == "cpu"
            return self._placed(tensor, result, is_to_host, not kwargs.get("non_blocking"))

        def read(method: Any) -> Any:
            return lambda tensor, **kwargs: method(
                self._placed(tensor, tensor, True, True), **kwargs
            )

        stand_ins = {"device": _Device(device_of), "to": moved, "cpu": read(lambda t: t)}
        stand_ins |= {"tolist": read(Tensor.tolist), "numpy": read(Tensor.numpy)}
        with ExitStack() as stack:
            stack.enter_context(patch.object(devices, "is_host", lambda d: d is devices.HOST))
            for name, stand_in in stand_ins.items():
                stand_in.__name__ = name
                stack.enter_context(patch.object(Tensor, name, stand_in))
            own = _Torch({name: self._factory(getattr(torch, name)) for name in _FACTORIES})
            for name, module in list(sys.modules.items()):
                if name.startswith(PACKAGE) and vars(module).get("torch") is torch:
                    stack.enter_context(patch.object(module, "torch", own))
            yield

    def _placed(self, tensor: Tensor, result: Tensor, is_to_host: bool, waits: bool) -> Tensor:
        caller: Any = sys._getframe(1).f_back
        is_ours = caller is not None and _is_the_monitors(caller)
        if is_to_host == self.is_on_host(tensor) or (is_to_host and not is_ours):
            return result
        if is_ours:
            self._note_copy(tensor, is_to_host, waits, caller.f_code.co_name)
        return self.copy(result, is_to_host)

    def copy(self, tensor: Tensor, is_to_host: bool) -> Tensor:
        twin = tensor.clone()
        self._on_host.discard(memory_of(twin))
        return self.put_on_host(twin) if is_to_host else twin

    def _factory(self, make: Any) -> Any:
        def made(*args: Any, **kwargs: Any) -> Any:
            tensor, place = make(*args, **kwargs), kwargs.get("device")
            is_on_host = place is None or place is devices.HOST or place == "cpu"
            return self.put_on_host(tensor) if is_on_host else tensor

        return made


def _is_the_monitors(frame: Any) -> bool:
    is_for_the_model = frame.f_code.co_name in (*PASSING_ON, REPLAYING)
    return frame.f_globals["__name__"].startswith(PACKAGE) and not is_for_the_model


def memory_of(tensor: Tensor) -> Any:
    """Its storage, or None if it is not one dense block."""
    with torch._C.DisableTorchFunction():
        is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        return tensor.untyped_storage() if is_dense else None
