"""Take a tensor from inside a running module, by the place in the code where it appears."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uniformity_monitor._core.devices import detached
from uniformity_monitor._data.views import mask_of
from uniformity_monitor._torch._compat import unwrapped
from uniformity_monitor._torch.containers import map_tensors, named_tensors, part_at
from uniformity_monitor._torch.roles import words
from uniformity_monitor._torch.sharding import whole
from uniformity_monitor._torch.taps import Taps

Line = tuple[str, int]
_NOT_THE_MODEL = ("torch", "uniformity_monitor", "contextlib")


@dataclass(frozen=True)
class Address:
    path: str
    method: str = "forward"
    side: Literal["output", "input", "inside"] = "output"
    key: str = ""
    """The Python that reads the tensor. For an input, nothing means the first argument."""
    turn: int = 0
    """How many calls of that method come before."""
    operation: tuple[str, Line, int] | None = None
    """Inside the call: the function's name, its line, and how often that has run it before."""


class _Enough(BaseException):
    """Ends a pass that has given all that is wanted of it. The model's own code cannot catch it."""


def calling_line() -> Line:
    """Where the model's own code asked for the torch function that is being handled."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_MODEL:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def grabbed(
    work: Callable[[], Any],
    addresses: Mapping[Any, Address],
    modules: Mapping[str, nn.Module],
    *,
    may_stop: bool,
) -> tuple[dict[Any, Any], Any]:
    """Copies of what `work` puts at the addresses, and its result unless it was stopped early."""
    found: dict[Hashable, Any] = {}
    sites: dict[tuple[str, str], dict[Hashable, Address]] = {}
    for name, address in addresses.items():
        sites.setdefault((address.path, address.method), {})[name] = address

    def keep(name: Hashable, value: Any) -> None:
        if may_stop and len(found) + 1 == len(addresses):
            found[name] = value
            raise _Enough
        # A copy, since an activation in place may overwrite it.
        found[name] = map_tensors(_copy, value)

    with Taps() as taps, suppress(_Enough):
        for (path, method), wanted in sites.items():
            taps.add(modules[path], method, _Site(wanted, keep).around)
        return found, work()
    return found, None


@contextmanager
def hearing(
    modules: Mapping[str, nn.Module], address: Address, hear: Callable[[Any], None]
) -> Iterator[None]:
    """Pass on what appears at the address while the context lasts, with no copy."""
    site = _Site({"": address}, lambda _, value: hear(value))
    with Taps() as taps:
        taps.add(modules[address.path], address.method, site.around)
        yield


@contextmanager
def noting_calls(modules: Mapping[str, nn.Module], paths: list[str]) -> Iterator[set[str]]:
    """Which of these modules run while the context lasts."""
    ran: set[str] = set()

    def around(path: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        ran.add(path)
        return method(*args, **kwargs)

    with Taps() as taps:
        for path in paths:
            taps.add(modules[path], "forward", partial(around, path))
        yield ran


@contextmanager
def noting_masks(modules: Mapping[str, nn.Module], paths: list[str]) -> Iterator[list[Tensor]]:
    """The masks that these modules are given while the context lasts, the latest last."""
    masks: list[Tensor] = []

    def around(module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        named = by_name(parameters_of(module, "forward"), args, kwargs)
        for name, tensor in named_tensors(named, depth=2).items():
            if "mask" in words(name) and tensor.ndim == 2:
                masks.append(tensor.logical_not() if "key_padding_mask" in name else tensor)
        return method(*args, **kwargs)

    with Taps() as taps:
        for path in paths:
            taps.add(modules[path], "forward", partial(around, modules[path]))
        yield masks


def parameters_of(module: nn.Module, method: str) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(getattr(unwrapped(module), method)).parameters)
    except (AttributeError, TypeError, ValueError):
        return {}


def by_name(declared: dict[str, inspect.Parameter], args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by the names of its parameters."""
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [name for name, each in declared.items() if each.kind in kinds]
    names += [f"argument{place}" for place in range(len(names), len(args))]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def first_argument(args: Any, kwargs: Any) -> Any:
    return next(iter((*args, *kwargs.values())), None)


def masked_argument(args: Any, kwargs: Any) -> Any:
    """The named arguments, or else the first one, if a mask of real tokens is among them."""
    options = kwargs, first_argument(args, kwargs)
    return next((each for each in options if mask_of(each) is not None), None)


class _Site:
    def __init__(self, wanted: dict[Hashable, Address], keep: Callable[[Any, Any], None]) -> None:
        self._wanted, self._keep, self._turn = wanted, keep, 0

    def around(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        now = {name: each for name, each in self._wanted.items() if each.turn == self._turn}
        self._turn += 1
        inside = {name: each for name, each in now.items() if each.side == "inside"}
        for name, address in now.items():
            if address.side == "input":
                self._offer(name, (args, kwargs) if address.key else first_argument(args, kwargs))
        with _Operations(inside, self._offer) if inside else nullcontext():
            output = method(*args, **kwargs)
        for name, address in now.items():
            if address.side == "output":
                self._offer(name, output)
        return output

    def _offer(self, name: Hashable, holder: Any) -> None:
        with suppress(KeyError):
            self._keep(name, part_at(holder, self._wanted[name].key))


class _Operations(TorchFunctionMode):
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


def _copy(tensor: Tensor) -> Tensor:
    return whole(detached(tensor)).clone()
