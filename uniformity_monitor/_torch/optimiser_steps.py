"""Hear of every optimiser step, whichever loop or framework takes it."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

_LISTENERS: WeakSet["StepListener"] = WeakSet()
_HOOKS: list[RemovableHandle] = []
"""Two hooks serve all listeners. A finaliser could not remove its own while an optimiser steps."""


class StepListener:
    """Calls `on_step` with the optimiser after each step that this thread takes, or `before`."""

    def __init__(self, on_step: Callable[[Any], None], *, before: bool = False) -> None:
        self._on_step, self._thread, self._before = on_step, threading.get_ident(), before
        _LISTENERS.add(self)
        if not _HOOKS:
            _HOOKS.append(register_optimizer_step_pre_hook(partial(_tell_all, True)))
            _HOOKS.append(register_optimizer_step_post_hook(partial(_tell_all, False)))

    def tell(self, optimiser: Any, *, before: bool) -> None:
        if before == self._before and threading.get_ident() == self._thread:
            self._on_step(optimiser)

    def stop(self) -> None:
        """Stop listening. Unlike `close`, this may be called during a step."""
        _LISTENERS.discard(self)

    def close(self) -> None:
        self.stop()
        while _HOOKS and not _LISTENERS:
            _HOOKS.pop().remove()


def _tell_all(before: bool, optimiser: Any, *_: Any) -> None:
    # A count inside a compiled step would make it compile again at every step.
    if not torch.compiler.is_compiling():
        for listener in list(_LISTENERS):
            listener.tell(optimiser, before=before)
