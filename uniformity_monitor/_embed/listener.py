"""Capture layers' outputs from the passes that the user's own loop makes, at no extra cost."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from uniformity_monitor._core.errors import without_frames
from uniformity_monitor._embed.capture import first_argument, masked_argument
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._isolation.isolated import without_autograd
from uniformity_monitor._torch._compat import in_backward_pass
from uniformity_monitor._torch.containers import map_tensors
from uniformity_monitor._torch.hooks import Hook, Hooks
from uniformity_monitor._torch.sharding import full_tensor

OnOutput = Callable[[Layer, Any, Any], None]
"""Takes a layer, its output and the arguments that hold a mask. It must copy what it keeps."""
CallFilter = Callable[[Layer, nn.Module], bool]
"""Returns whether the current call of a layer should be captured."""


class LayerListener:
    """Passes layers' outputs to a function. Its errors are stored, and never reach the loop."""

    def __init__(self, on_output: OnOutput, is_selected: CallFilter = lambda *_: True) -> None:
        self.calls: Counter[str] = Counter()
        """How often each layer has run since the last call of `listen`."""
        self._on_output, self._is_selected = on_output, is_selected
        self._max_calls = 0.0
        self._error: Exception | None = None
        self._hooks = Hooks()

    def listen(
        self, modules: Mapping[str, nn.Module], layers: Sequence[Layer], calls: float
    ) -> None:
        """Capture the next `calls` calls of each layer."""
        self.pause()
        self.calls, self._max_calls = Counter(), calls
        located = [(layer, modules[layer.path]) for layer in layers]
        self._hooks = Hooks(
            Hook(module, layer.method, partial(self._around, layer, module))
            for layer, module in located
        )

    def pause(self) -> None:
        self._hooks.remove()

    def raise_any_error(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error

    def _around(
        self, layer: Layer, module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if in_backward_pass() or not self._is_selected(layer, module):
            return method(*args, **kwargs)
        self.calls[layer.name] += 1
        is_wanted = self.calls[layer.name] <= self._max_calls
        masked = masked_argument(args, kwargs)
        if is_wanted and layer.read_input:
            self._offer(layer, first_argument(args, kwargs), masked)
        output = method(*args, **kwargs)
        if is_wanted and not layer.read_input:
            self._offer(layer, output, masked)
        return output

    def _offer(self, layer: Layer, value: Any, masked: Any) -> None:
        try:
            with without_autograd():
                self._on_output(layer, map_tensors(_readable, value), masked)
        except Exception as error:
            self._error = self._error or without_frames(error)


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    return full_tensor(tensor.detach())
