"""Hooks on modules. They wrap methods, since torch's own hooks miss a direct call to `forward`."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from uniformity_monitor._torch import roles
from uniformity_monitor._torch._compat import (
    REPLICATE,
    entry_point,
    is_called_by_dynamo,
    is_compiled,
    is_tracing,
)

_T = TypeVar("_T")

CALL = "__call__"
"""The method name for an ordinary `module(x)` call, which runs the module's own hooks."""

_PREPARE_SCRIPT = "__prepare_scriptable__"
"""`torch.jit.script` compiles what this method returns, if a module has it."""

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes a method and its arguments, and must call it and return its result."""


@contextmanager
def replaced_method(module: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Replace a method on this one instance, and restore the instance afterwards."""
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


def is_compiled_or_scripted(module: nn.Module) -> bool:
    return is_compiled(module) or isinstance(module, torch.jit.ScriptModule)


def hookable(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module once, except inside a compiled one, which a hook would recompile."""
    graphs = [path for path, module in modules.items() if is_compiled_or_scripted(module)]
    seen: set[int] = set()
    for path, module in modules.items():
        is_inside = any(roles.is_within(path, outer) and path != outer for outer in graphs)
        if id(module) not in seen and not is_inside:
            seen.add(id(module))
            yield path, module


class Hook(NamedTuple):
    """A function that runs around each call of a module's method."""

    module: nn.Module
    method: str
    around: Around


class Hooks:
    """Attaches hooks until `remove` is called, or until the end of a `with` block.

    They may stay on while the user's own code runs, which may copy or compile the model.
    """

    def __init__(self, hooks: Iterable[Hook] = ()) -> None:
        self._hooks: list[_HookedMethod] = []
        self._guarded: set[int] = set()
        self._forwards: dict[int, tuple[Around, Around]] = {}
        try:
            for hook in hooks:
                self.add(*hook)
        except BaseException:
            self.remove()
            raise

    def __enter__(self) -> "Hooks":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def add(self, module: nn.Module, method: str, around: Around) -> None:
        if method == "forward":
            self.add_forward(module, around, around)
        else:
            self._add(module, method, around)

    def add_forward(self, module: nn.Module, on_call: Around, on_forward: Around) -> None:
        """Hook `module(x)` with `on_call`, and a direct `module.forward(x)` with `on_forward`."""
        depth = 0

        def call(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            nonlocal depth
            # Under DDP, Lightning puts `training_step` in the place of `forward`.
            if not (is_leaf_module or isinstance(vars(module).get("forward"), _HookedMethod)):
                return method(*args, **kwargs)
            depth += 1
            try:
                return on_call(method, args, kwargs)
            finally:
                depth -= 1

        def forward(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            return method(*args, **kwargs) if depth else on_forward(method, args, kwargs)

        self._forwards[id(module)] = on_call, on_forward
        is_leaf_module = entry_point(module) != "_call_impl" and is_compiled(module)
        if hasattr(module, entry_point(module)):
            self._add(module, entry_point(module), call)
        if not is_leaf_module:
            self._add(module, "forward", forward)

    def remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._guarded.clear()
        self._forwards.clear()

    def _add(self, module: nn.Module, name: str, around: Around) -> None:
        if id(module) not in self._guarded:
            self._guarded.add(id(module))
            if hasattr(module, REPLICATE):
                self._hooks.append(_HookedMethod(module, REPLICATE, self._replicate))
            self._hooks.append(_HookedMethod(module, "__getstate__", _unhooked_state))
            self._hooks.append(_HookedMethod(module, "compile", partial(self._compile, module)))
            if not isinstance(module, torch.jit.ScriptModule):
                self._hooks.append(
                    _HookedMethod(module, _PREPARE_SCRIPT, _unhooked_copy, partial(_itself, module))
                )
        self._hooks.append(_HookedMethod(module, name, around))

    def _compile(self, module: nn.Module, method: Any, args: Any, kwargs: Any) -> Any:
        """Unhook the module's methods for `Module.compile`, then hook only its outer call."""
        inside = set(map(id, module.modules()))
        for hook in [hook for hook in reversed(self._hooks) if hook.module_id in inside]:
            hook.remove()
        self._guarded -= inside
        result = method(*args, **kwargs)
        if forwards := self._forwards.get(id(module)):
            self.add_forward(module, *forwards)
        return result

    def _replicate(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # DataParallel's replicas would share these hooks, and so run on the original's weights.
        self.remove()
        return method(*args, **kwargs)


class _HookedMethod:
    def __init__(self, module: nn.Module, name: str, around: Around, default: Any = None) -> None:
        """`default` is wrapped if the module has no such method."""
        self.__wrapped__ = getattr(module, name, default) if default else getattr(module, name)
        self._attributes, self._name, self.module_id = vars(module), name, id(module)
        self.own = self._attributes.get(name)
        self._around: Around | None = around
        self._attributes[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._around is None or is_tracing():
            return self.__wrapped__(*args, **kwargs)
        return self._around(self.__wrapped__, args, kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pose as a bound method, since `torch.compile` treats any other `forward` differently."""
        # While it traces, torch 2.6 cannot read the attributes of what it takes for a method.
        is_method = isinstance(self.__wrapped__, MethodType) and not is_called_by_dynamo()
        return MethodType if is_method else _HookedMethod

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__func__", "__self__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        """Give a copy the unhooked method, for a module that copies its attributes itself."""
        return partial, (self.__wrapped__,)

    def remove(self) -> None:
        """Remove the hook. Under another monitor's hook, it stays inactive until that one goes."""
        self._around = None
        while (
            isinstance(top := self._attributes.get(self._name), _HookedMethod)
            and top._around is None
        ):
            if top.own is None:
                del self._attributes[self._name]
            else:
                self._attributes[self._name] = top.own


def _unhooked_state(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return the module's state without the hooks, for a copy or a pickle."""
    state = method(*args, **kwargs)
    return _without_hooks(state) if isinstance(state, dict) else state


def _itself(module: nn.Module) -> nn.Module:
    return module


def _unhooked_copy(method: Callable[..., Any], args: Any, kwargs: Any) -> nn.Module:
    """Return an unhooked copy for TorchScript to compile, which shares the module's weights."""
    module = method(*args, **kwargs)
    copied: nn.Module = object.__new__(type(module))
    # TorchScript puts the children's copies in their places.
    vars(copied).update(_without_hooks(vars(module)), _modules=copy.copy(module._modules))
    return copied


def _without_hooks(state: dict[str, Any]) -> dict[str, Any]:
    unhooked = {}
    for name, value in state.items():
        own = value
        while isinstance(own, _HookedMethod):
            own = own.own
        if own is not None or value is None:
            unhooked[name] = own
    return unhooked


def call_within(root: nn.Module, model: nn.Module, function: Callable[[Any], _T], view: Any) -> _T:
    """Run `function` as the model's forward pass, once FSDP has gathered and cast for it."""
    original = model.forward
    results: list[_T] = []
    errors: list[Exception] = []

    def forward(given: Any) -> Tensor:
        with replaced_method(model, "forward", original):
            try:
                results.append(function(given))
            except Exception as error:
                # FSDP must finish its forward pass, or it refuses the next one.
                errors.append(error)
        return torch.empty(0)

    with replaced_method(model, "forward", forward):
        root(view)
    if errors:
        raise errors[0]
    return results[0]
