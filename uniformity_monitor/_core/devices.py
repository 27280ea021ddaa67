"""The host, an accelerator, and the copies between them. A plain copy waits for the device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

HOST = torch.device("cpu")


def is_host(device: torch.device) -> bool:
    """Every branch between the two asks this, as `devices.is_host`, so that tests can take both."""
    return device.type == "cpu"


def is_away(tensor: Tensor, device: torch.device) -> bool:
    """Whether it is on the host, and the model is not."""
    return is_host(tensor.device) and not is_host(device)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Make it the current device, which object collectives use."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """On `device`, without a wait unless that is the host."""
    return tensor.to(device, non_blocking=has_a_queue(device))


def host_copy(tensor: Tensor) -> Tensor:
    return detached(tensor).to(HOST, copy=True)


def parked(tensor: Tensor) -> Tensor:
    """A pinned host copy that takes no wait. It may only be moved back, since it arrives later."""
    return detached(tensor).to(HOST, copy=True, non_blocking=has_a_queue(tensor.device))


def has_a_queue(device: torch.device) -> bool:
    """Whether copies keep their order with its other work. On MPS they have not always."""
    return not is_host(device) and device.type != "mps"


def detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor
