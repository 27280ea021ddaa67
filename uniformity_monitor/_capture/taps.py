"""Scoped taps on modules. They wrap `forward`, because a hook misses a direct call to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._capture.containers import map_tensors


@contextmanager
def replaced_method(module: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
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
def tapped(module: nn.Module, *, read_input: bool = False) -> Iterator[list[Any]]:
    """A list with an entry for each call: a copy of the first call's tensors, then Nones."""
    original = module.forward
    calls: list[Any] = []

    def note(value: Any) -> None:
        # A copy, since an in-place activation may overwrite the output.
        calls.append(None if calls else map_tensors(_copy, value))

    def forward(*args: Any, **kwargs: Any) -> Any:
        if read_input:
            note(next(iter((*args, *kwargs.values())), None))
        output = original(*args, **kwargs)
        if not read_input:
            note(output)
        return output

    with replaced_method(module, "forward", forward):
        yield calls


def call_within(root: nn.Module, model: nn.Module, function: Callable[[], None]) -> None:
    """Run `function` as if it were the model's forward pass, where FSDP has gathered weights."""
    original = model.forward
    errors: list[Exception] = []

    def forward() -> Tensor:
        with replaced_method(model, "forward", original):
            try:
                function()
            except Exception as error:
                # FSDP must finish its forward pass, or it refuses the next one.
                errors.append(error)
        return torch.empty(0)

    with replaced_method(model, "forward", lambda *_: forward()):
        root(torch.empty(0))
    if errors:
        raise errors[0]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
