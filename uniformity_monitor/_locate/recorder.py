"""Trace one training step. Taps see the module calls, and a function mode sees the operations."""

import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from uniformity_monitor._embed.capture import calling_line
from uniformity_monitor._isolation.randomness import python_streams
from uniformity_monitor._locate import operations
from uniformity_monitor._locate.dropped import with_dropped_arguments
from uniformity_monitor._locate.fused import FUSED, around_outside_fused
from uniformity_monitor._locate.ledger import Ledger
from uniformity_monitor._locate.tape import Tape, trained_by
from uniformity_monitor._torch import roles
from uniformity_monitor._torch._compat import (
    in_backward_pass,
    is_tracing,
    switch_mode,
)
from uniformity_monitor._torch.containers import is_input, leaves, named_parts
from uniformity_monitor._torch.taps import CALL, Taps, is_compiled_or_scripted, tappable

_MAX_OPERATIONS = 200_000
_MAX_COPIED_BYTES = 2**30
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "torchmetrics", "builtins")
_BACKWARD = (Tensor.backward, torch.autograd.backward)


@dataclass(frozen=True)
class Recording:
    tape: Tape | None
    """The trace, or None if it does not reach from the inputs to a backward pass."""
    batch: Any
    """A copy of the batch from before the step could write to it, if the batch is known."""
    fault: Exception | None


class Recorder(TorchFunctionMode):
    """Traces the model from construction until `stop`, without changing what the model computes."""

    def __init__(
        self, model: nn.Module, batch: Any = None, after_backward: Callable[[], None] | None = None
    ) -> None:
        """Start tracing now if the step's `batch` is given, or else at the first training call.

        `after_backward` is called once a backward pass has reached the model.
        """
        super().__init__()
        self._fault: Exception | None = None
        self._model, self._after_backward = model, after_backward
        self._ledger: Ledger | None = None
        self._thread = threading.get_ident()
        self._streams: Any = None
        self._is_on = self._is_busy = self._is_stopped = False
        self._muted = 0
        self._taps, self._outside_hooks = Taps(), ExitStack()
        with self._contained():
            for path, module in tappable(roles.named_modules(model)):
                around = partial(self._around, path, module)
                self._taps.add_forward(module, partial(around, CALL), partial(around, "forward"))
                for method in () if is_compiled_or_scripted(module) else _own_methods(type(module)):
                    self._taps.add(module, method, partial(around, method))
            if batch is not None:
                self._begin(batch)

    def so_far(self) -> Tape | None:
        """Return the trace up to now, and go on tracing."""
        return replace(self._ledger.tape) if self._ledger else None

    def stop(self) -> Recording:
        """Stop tracing and return the result.

        A mode cannot exit inside its own handler. In that case the model's next call removes it.
        """
        tape = self._ledger.tape if self._ledger else None
        is_whole = tape is not None and bool(tape.losses) and self._fault is None
        recording = Recording(tape if is_whole else None, tape.batch if tape else None, self._fault)
        self._is_stopped, self._ledger, self._after_backward, self._fault = True, None, None, None
        if not self._is_busy and threading.get_ident() == self._thread:
            self._switch(on=False)
            self._taps.remove()
            self._outside_hooks.close()
        return recording

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        kwargs = with_dropped_arguments(func, args, kwargs, sys._getframe().f_back)
        if self._ledger is None or not self._is_listening():
            return func(*args, **kwargs)
        self._is_busy = True
        try:
            if func in _BACKWARD:
                return self._backward(func, args, kwargs)
            if self._fault:
                return func(*args, **kwargs)
            return self._operation(self._ledger, func, args, kwargs)
        finally:
            self._is_busy = False

    def _is_listening(self) -> bool:
        is_ours = threading.get_ident() == self._thread and not self._is_busy
        return is_ours and not (is_tracing() or in_backward_pass())

    def _operation(self, ledger: Ledger, func: Any, args: Any, kwargs: Any) -> Any:
        name, arguments = operations.name_of(func), None
        with self._contained():
            tensors = leaves((args, kwargs))
            is_ours = ledger.scope or not tensors or any(map(ledger.is_known, tensors))
            if is_ours and not any(map(is_lazy, tensors)):
                arguments = ledger.to_values((args, kwargs))
        result = func(*args, **kwargs)
        if arguments is None:
            return result
        with self._contained():
            written = args[0] if name == "setitem" else result
            if leaves(written):
                ledger.note(func, arguments, written, calling_line())
            elif name in operations.READS:
                ledger.add_reads(name, arguments, result)
        if len(ledger.tape.ops) > _MAX_OPERATIONS:
            self._fault = RuntimeError(f"The step has over {_MAX_OPERATIONS:,} operations.")
        return result

    def _backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        ledger, reaches_the_model = self._ledger, False
        assert ledger is not None
        with self._contained():
            losses = [ledger.value_of(tensor) for tensor in leaves(args[:1] or kwargs["tensors"])]
            ledger.tape.losses.extend(losses)
            reaches_the_model = any(value.op and value.op.scope for value in trained_by(losses))
        result = func(*args, **kwargs)
        if self._after_backward and (reaches_the_model or self._fault):
            self._after_backward()
        elif self._after_backward:
            ledger.tape.losses.clear()
        return result

    def _around(
        self, path: str, module: nn.Module, method: str, original: Any, args: Any, kwargs: Any
    ) -> Any:
        if self._is_stopped:
            self.stop()
        if self._is_stopped or self._fault or self._muted or not self._is_listening():
            return original(*args, **kwargs)
        is_outermost = self._ledger is None or self._ledger.scope is None
        if is_outermost and not (
            torch.is_grad_enabled() or module.training or self._model.training
        ):
            with self._mode(on=False, muted=True):
                return original(*args, **kwargs)
        is_sealed = True
        with self._contained():
            is_first = self._ledger is None and named_parts((args, kwargs), is_input)
            if is_first or (is_outermost and self._has_run_long()):
                self._begin(None)
            is_sealed = _is_sealed(module)
        ledger = self._ledger
        if ledger is None:
            return original(*args, **kwargs)
        is_sealed = is_sealed or (ledger.scope is not None and ledger.scope.is_sealed)
        call = None
        with self._mode(on=False), self._contained():
            if ledger.tape.first_draw == math.inf and self._streams != python_streams():
                ledger.add_python_draw()
            call = ledger.new_call(path, module, method, (args, kwargs), is_sealed=is_sealed)
        if call is None:
            with self._mode(on=not is_sealed):
                return original(*args, **kwargs)
        with ledger.inside(call):
            with self._mode(on=not is_sealed):
                output = original(*args, **kwargs)
            with self._mode(on=False), self._contained():
                ledger.add_outputs(call, output)
        return output

    def _begin(self, batch: Any) -> None:
        self._switch(on=False)
        self._ledger, self._streams = Ledger(self._model), python_streams()
        with self._contained():
            self._outside_hooks.close()
            self._outside_hooks.enter_context(around_outside_fused(self._model, self._unrecorded))
            self._ledger.enter_batch(batch)
            self._ledger.save_statistics()
        self._switch(on=True)

    @contextmanager
    def _unrecorded(self, module: nn.Module, args: Any, outputs: list[Any]) -> Iterator[None]:
        """Run a fused module that is outside the model without the mode, as a single node."""
        if self._muted or not self._is_listening():
            yield
            return
        with self._mode(on=False, muted=True):
            yield
            with self._contained():
                if self._ledger and leaves(outputs):
                    arguments = self._ledger.to_values((args, {}))
                    self._ledger.note(module.forward, arguments, outputs[0], calling_line())

    def _has_run_long(self) -> bool:
        """Return whether to start again, as a plain loop may run the model often untrained."""
        ledger = self._ledger
        if ledger is None or ledger.tape.batch is not None:
            return False
        return ledger.copied_bytes > _MAX_COPIED_BYTES or len(ledger.tape.ops) > _MAX_OPERATIONS / 2

    @contextmanager
    def _mode(self, *, on: bool, muted: bool = False) -> Iterator[None]:
        was_on = self._is_on
        self._muted += muted
        self._switch(on=on)
        try:
            yield
        finally:
            self._muted -= muted
            self._switch(on=was_on)

    def _switch(self, *, on: bool) -> None:
        on = on and not self._is_stopped
        if on != self._is_on:
            switch_mode(self, on=on)
            self._is_on = on

    @contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fault = self._fault or error


def _is_sealed(module: nn.Module) -> bool:
    return isinstance(module, FUSED) or is_compiled_or_scripted(module)


def _own_methods(kind: type) -> list[str]:
    """Return the methods that the model's author wrote, apart from a framework's hooks."""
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
