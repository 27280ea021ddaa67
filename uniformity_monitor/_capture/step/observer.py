"""Taps that only read, for the length of one training step."""

import inspect
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._capture import layers, roles
from uniformity_monitor._capture._compat import (
    in_backward_pass,
    is_compiled,
    is_ordinary,
    unwrapped,
)
from uniformity_monitor._capture.containers import named_tensors
from uniformity_monitor._capture.layers import Modules
from uniformity_monitor._capture.step.likeness import moments_of
from uniformity_monitor._capture.step.trace import Argument, Call, Probe, Trace
from uniformity_monitor._capture.taps import LastingTaps

ROWS = 2
"""The samples of the batch that are followed through the step."""

_MOST_VALUES = 2**22
_SMALL = 2**14
_GRAPH_VALUES = 2**18
_MOST_PARTS = 8
_OUTERMOST_CALLS = 128
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "torchmetrics", "builtins")


class Observer:
    """Keeps a few rows of what passes between the outer modules, and the order of all calls.

    Nothing here draws a random number, waits for the device or changes a tensor.
    """

    def __init__(
        self, model: nn.Module, named: Iterable[str], *, graphs: bool, until_backward: bool
    ) -> None:
        """`named` are the paths that the user chose. With `graphs`, rows are nodes."""
        self.reached_backward = False
        self.fault: Exception | None = None
        self._modules = modules = roles.named_modules(model)
        self._paths = {id(module): path for path, module in reversed(modules.items())}
        self.opened = _opened(modules, list(named))
        self._graphs, self._until_backward = graphs, until_backward
        self._outermost: deque[Call] = deque(maxlen=_OUTERMOST_CALLS)
        self._current: Call | None = None
        self._clock = count()
        self._thread = threading.get_ident()
        self._hooks: deque[Any] = deque(maxlen=16 * _OUTERMOST_CALLS)
        self._taps = LastingTaps()
        for path, method in sites(modules, self.opened):
            self._taps.add(modules[path], method, partial(self._around, path, method))

    def stop(self) -> Trace:
        self._taps.remove()
        while self._hooks:
            self._hooks.pop().remove()
        calls = [c for outer in self._outermost for c in (outer, *outer.descendants())]
        return Trace(self._modules, calls, self.opened)

    def _around(
        self, path: str, method: str, original: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        parent = self._current
        evaluating = not (parent or torch.is_grad_enabled() or self._is_training(path))
        if evaluating or self.fault or threading.get_ident() != self._thread or in_backward_pass():
            return original(*args, **kwargs)
        call = Call(path, method, parent, next(self._clock))
        call.detailed = parent is None or (parent.detailed and parent.path in self.opened)
        self._safely(self._note_inputs, call, args, kwargs)
        self._current = call
        try:
            output = original(*args, **kwargs)
        finally:
            self._current = parent
        call.end = next(self._clock)
        self._safely(self._note_outputs, call, output)
        siblings = self._outermost if parent is None else parent.children
        if method == "forward" or (call.inputs and call.outputs):
            siblings.append(call)
        else:
            for child in call.children:
                child.parent = parent
            siblings.extend(call.children)
        return output

    def _is_training(self, path: str) -> bool:
        return self._modules[path].training or self._modules[""].training

    def _safely(self, note: Callable[..., None], *arguments: Any) -> None:
        try:
            with torch.no_grad():
                note(*arguments)
        except Exception as error:
            self.fault = error.with_traceback(None)

    def _note_inputs(self, call: Call, args: Any, kwargs: Any) -> None:
        if not call.detailed:
            return
        module = self._modules[call.path]
        for name, value, optional, by_keyword in named_arguments(module, call.method, args, kwargs):
            constant, learnt = self._constant(value), _is_learnt(value, depth=4)
            call.arguments.append(Argument(name, by_keyword, optional, constant, learnt))
            for key, tensor in named_tensors(value, name, depth=2).items():
                call.inputs[key] = probe = self._probe(tensor, with_rows=True)
                probe.moments = moments_of(tensor) if is_ordinary(tensor) else None

    def _note_outputs(self, call: Call, output: Any) -> None:
        for key, tensor in named_tensors(output, depth=1).items():
            call.outputs[key] = probe = self._probe(tensor, with_rows=call.detailed)
            if call.detailed and probe.computed:
                self._hooks.append(tensor.register_hook(partial(self._on_gradient, probe)))

    def _on_gradient(self, probe: Probe, gradient: Tensor | None) -> None:
        if gradient is not None and probe.gradient is None:
            self._safely(self._note_gradient, probe, gradient)
        self.reached_backward = True
        if self._until_backward:
            self._taps.remove()

    def _note_gradient(self, probe: Probe, gradient: Tensor) -> None:
        rows = self._first_rows(gradient) if gradient.ndim in (2, 3) else None
        probe.gradient = torch.empty(0) if rows is None else rows

    def _probe(self, tensor: Tensor, *, with_rows: bool) -> Probe:
        ragged = torch.Size([tensor.size(0)] + [-1] * (tensor.ndim - 1)) if tensor.is_nested else ()
        probe = Probe(ragged or tensor.shape, tensor.dtype, tensor.grad_fn is not None)
        probe.rows = self._first_rows(tensor) if with_rows else None
        return probe

    def _first_rows(self, tensor: Tensor) -> Tensor | None:
        if not is_ordinary(tensor) or not tensor.ndim or not tensor.numel():
            return None
        width = tensor.numel() // len(tensor)
        rows = _GRAPH_VALUES // width if self._graphs else min(_SMALL // width, len(tensor) // 64)
        return tensor.detach()[: max(rows, ROWS)].clone() if ROWS * width <= _MOST_VALUES else None

    def _constant(self, value: Any) -> str | None:
        if isinstance(value, nn.Module) and id(value) in self._paths:
            return module_source(self._paths[id(value)])
        return repr(value) if value is None or type(value) in (bool, int, float, str) else None


def module_source(path: str) -> str:
    """Python for a module of the model `m`."""
    simple = all(part.isidentifier() for part in path.split("."))
    return "m" if not path else f"m.{path}" if simple else f"m.get_submodule({path!r})"


def named_arguments(
    module: nn.Module, method: str, args: Any, kwargs: Any
) -> Iterator[tuple[str, Any, bool, bool]]:
    """Each argument's name and value, whether it has a default, and whether it was a keyword."""
    try:
        declared = dict(inspect.signature(getattr(unwrapped(module), method)).parameters)
    except (AttributeError, TypeError, ValueError):
        declared = {}
    places = [
        n for n, p in declared.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    named = {places[i] if i < len(places) else f"argument{i}": a for i, a in enumerate(args)}
    order = [*named, *(name for name in declared if name in kwargs), *kwargs]
    for name in dict.fromkeys(order):
        optional = declared[name].default is not declared[name].empty if name in declared else True
        yield name, (named | kwargs)[name], optional, name in kwargs


def sites(modules: Modules, opened: set[str]) -> Iterator[tuple[str, str]]:
    """The methods to tap. A tap inside a compiled module would have it compiled again."""
    sealed = [
        p for p, m in modules.items() if is_compiled(m) or isinstance(m, torch.jit.ScriptModule)
    ]
    seen: set[int] = set()
    for path, module in modules.items():
        if id(module) in seen or any(roles.is_within(path, s) and path != s for s in sealed):
            continue
        seen.add(id(module))
        yield path, "forward"
        if path not in sealed and roles.parent(path) in opened:
            yield from ((path, method) for method in _own_methods(type(module)))


def _own_methods(kind: type) -> list[str]:
    """The methods that the model's author wrote, apart from a framework's hooks."""
    theirs = [base for base in kind.__mro__ if base.__module__.partition(".")[0] in _FRAMEWORKS]
    hooks = {name for base in theirs for name in vars(base)}
    names = dict.fromkeys(name for base in kind.__mro__ for name in vars(base))
    return [
        name
        for name in names
        if name not in hooks
        and not name.startswith("__")
        and inspect.isfunction(inspect.getattr_static(kind, name))
    ]


def _opened(modules: Modules, named: list[str]) -> set[str]:
    """The modules whose parts are followed in detail: those that may hold the layers."""
    likely = [*layers.heads(modules), *layers.encoder_candidates(modules)]
    paths = [layers.online_part(modules, path) for path in named or likely if path in modules]
    only = ""
    while not named and 0 < len(parts := _weighty_parts(modules, only)) <= _MOST_PARTS:
        paths.append(only := parts[0])
        if len(parts) > 1:
            break
    return {".".join(p.split(".")[:depth]) for p in paths for depth in range(p.count(".") + 1)} | {
        ""
    }


def _weighty_parts(modules: Modules, path: str) -> list[str]:
    parts = roles.children(modules, path)
    return [p for p in parts if roles.has_parameters(modules[p]) and roles.is_trained(modules, p)]


def _is_learnt(value: Any, depth: int) -> bool:
    if isinstance(value, Tensor):
        return value.grad_fn is not None
    if not depth or callable(value):
        return False
    own = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    parts = value if isinstance(value, list | tuple) else own.values()
    return any(_is_learnt(part, depth - 1) for part in islice(parts, 8))
