"""Helpers for the host and an accelerator, and for copies between them that avoid a sync."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

HOST = torch.device("cpu")


def is_host(device: torch.device) -> bool:
    """Return whether this is the CPU. Call it as `devices.is_host`, so that tests can patch it."""
    return device.type == "cpu"


def is_on_host_only(tensor: Tensor, device: torch.device) -> bool:
    """Return whether the tensor is on the host while `device` is an accelerator."""
    return is_host(tensor.device) and not is_host(device)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context that makes `device` the current one, which object collectives use."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on `device`, without a sync unless that is the host."""
    return tensor.to(device, non_blocking=supports_async_copy(device))


def host_copy(tensor: Tensor) -> Tensor:
    return detached(tensor).to(HOST, copy=True)


def pinned_copy(tensor: Tensor) -> Tensor:
    """Return a pinned host copy without a sync. It is filled later, so only copy it back."""
    return detached(tensor).to(HOST, copy=True, non_blocking=supports_async_copy(tensor.device))


def supports_async_copy(device: torch.device) -> bool:
    """Return whether async copies stay in order with other work. On MPS they have not always."""
    return not is_host(device) and device.type != "mps"


def detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor
