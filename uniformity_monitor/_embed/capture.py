"""Capture tensors inside a running model, whether the monitor or the user's loop runs it."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uniformity_monitor._core.devices import detached
from uniformity_monitor._data.views import mask_of, packed_starts
from uniformity_monitor._torch._compat import unwrapped, without_transforms
from uniformity_monitor._torch.containers import map_tensors, named_tensors, part_at
from uniformity_monitor._torch.hooks import Hook, Hooks
from uniformity_monitor._torch.roles import words
from uniformity_monitor._torch.sharding import full_tensor
from uniformity_monitor._torch.transforms import plain_tensor

Line = tuple[str, int]
_NOT_THE_MODEL = ("torch", "uniformity_monitor", "contextlib")


@dataclass(frozen=True)
class Address:
    path: str
    method: str = "forward"
    side: Literal["output", "input", "inside"] = "output"
    key: str = ""
    """The tensor's accessor, such as `[0].x`. For an input, "" means the first argument."""
    turn: int = 0
    """The number of earlier calls of that method."""
    operation: tuple[str, Line, int] | None = None
    """For a tensor inside the call: the function's name, its line, and its earlier runs there."""


class _AllCaptured(BaseException):
    """Ends a pass once everything is captured. The model's `except Exception` cannot catch it."""


def calling_line() -> Line:
    """Return the line of the model's own code that called the current torch function."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_MODEL:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


@contextmanager
def capturing(
    addresses: Mapping[Any, Address], modules: Mapping[str, nn.Module], *, may_stop: bool = False
) -> Iterator[dict[Any, Any]]:
    """Fill the yielded dict with copies of what appears at the addresses while the block runs.

    With `may_stop`, the block is left as soon as all of them have appeared.
    """
    found: dict[Hashable, Any] = {}

    def keep(name: Hashable, value: Any) -> None:
        if may_stop and len(found) + 1 == len(addresses):
            found[name] = map_tensors(plain_tensor, value)
            raise _AllCaptured
        found[name] = snapshot(value)

    # A block that may not stop lets the signal of a block around it pass.
    stopping = suppress(_AllCaptured) if may_stop else nullcontext()
    with Hooks(hooks_at(addresses, modules, keep)), stopping:
        yield found


def hooks_at(
    addresses: Mapping[Any, Address],
    modules: Mapping[str, nn.Module],
    receive: Callable[[Any, Any], None],
) -> list[Hook]:
    """Return hooks that call `receive(name, value)` for each address, with no copy."""
    sites: dict[tuple[str, str], dict[Hashable, Address]] = {}
    for name, address in addresses.items():
        sites.setdefault((address.path, address.method), {})[name] = address
    return [
        Hook(modules[path], method, _MethodCapture(wanted, receive).around)
        for (path, method), wanted in sites.items()
    ]


def call_hooks(modules: Mapping[str, nn.Module], paths: Iterable[str], ran: set[str]) -> list[Hook]:
    """Return hooks that add to `ran` the path of each of these modules that runs."""

    def around(path: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        ran.add(path)
        return method(*args, **kwargs)

    return [Hook(modules[path], "forward", partial(around, path)) for path in paths]


def mask_hooks(modules: Iterable[nn.Module], masks: list[Tensor]) -> list[Hook]:
    """Return hooks that append to `masks` each mask of real tokens that these modules are given."""

    def around(module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        named = by_name(parameters_of(module, "forward"), args, kwargs)
        for name, tensor in named_tensors(named, depth=2).items():
            if "mask" in words(name) and tensor.ndim == 2:
                masks.append(tensor.logical_not() if "key_padding_mask" in name else tensor)
        return method(*args, **kwargs)

    return [Hook(module, "forward", partial(around, module)) for module in modules]


def parameters_of(module: nn.Module, method: str) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(getattr(unwrapped(module), method)).parameters)
    except (AttributeError, TypeError, ValueError):
        return {}


def by_name(declared: dict[str, inspect.Parameter], args: Any, kwargs: Any) -> dict[str, Any]:
    """Return a call's arguments by the names of their parameters."""
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [name for name, each in declared.items() if each.kind in kinds]
    names += [f"argument{place}" for place in range(len(names), len(args))]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def first_argument(args: Any, kwargs: Any) -> Any:
    return next(iter((*args, *kwargs.values())), None)


def masked_argument(args: Any, kwargs: Any) -> Any:
    """Return the keyword arguments or the first argument, whichever says where texts end."""
    options = kwargs, first_argument(args, kwargs)
    return next(
        (e for e in options if mask_of(e) is not None or packed_starts(e) is not None), None
    )


class _MethodCapture:
    def __init__(self, wanted: dict[Hashable, Address], keep: Callable[[Any, Any], None]) -> None:
        self._wanted, self._keep, self._turn = wanted, keep, 0

    def around(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        now = {name: each for name, each in self._wanted.items() if each.turn == self._turn}
        self._turn += 1
        inside = {name: each for name, each in now.items() if each.side == "inside"}
        for name, address in now.items():
            if address.side == "input":
                self._offer(name, (args, kwargs) if address.key else first_argument(args, kwargs))
        with _OperationCapture(inside, self._offer) if inside else nullcontext():
            output = method(*args, **kwargs)
        for name, address in now.items():
            if address.side == "output":
                self._offer(name, output)
        return output

    def _offer(self, name: Hashable, holder: Any) -> None:
        with suppress(KeyError):
            self._keep(name, part_at(holder, self._wanted[name].key))


class _OperationCapture(TorchFunctionMode):
    def __init__(self, wanted: dict[Hashable, Address], offer: Callable[[Any, Any], None]) -> None:
        super().__init__()
        self._wanted, self._offer = wanted, offer
        self._names = {each.operation[0] for each in wanted.values() if each.operation}
        self._counts: Counter[tuple[str, Line]] = Counter()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        written = args[0] if name == "__setitem__" else result
        if name in self._names and named_tensors(written):
            line = calling_line()
            here = name, line, self._counts[name, line]
            self._counts[name, line] += 1
            for key in [key for key, each in self._wanted.items() if each.operation == here]:
                self._offer(key, written)
        return result


def snapshot(value: Any) -> Any:
    """Copy the tensors in a module's output, since an in-place activation may overwrite them."""
    with without_transforms():
        return map_tensors(lambda tensor: detached(full_tensor(tensor)).clone(), value)
