"""What a training framework tells the monitor about running the model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from uniformity_monitor._core.peers import Peers


@dataclass(frozen=True, kw_only=True)
class Runtime:
    device: torch.device
    peers: Peers
    transfer: Callable[[Any], Any]
    """Moves a batch to the device, as training would."""
    forward_context: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Wraps each call of the model, as the framework's autocast does."""
    sharded_root: nn.Module | None = None
    """Under FSDP, the module that every call must go through, on all ranks together."""
    own_sampler: Callable[[Any], Any] = lambda sampler: sampler
    """Returns the user's sampler, given one that the framework may have wrapped."""
    progress_bar: bool = False
    loss: Any = None
    """The framework's loss object, if it has one. A diagnosis quotes its settings."""
    matryoshka_width: int | None = None
    """The fewest leading columns that the loss trains as an embedding of their own."""
    other_state: Callable[[], Sequence[Any]] = tuple
    """Returns what trains with the model but lies outside it: callbacks, teachers and scalers."""
    spared_state: Callable[[], Sequence[nn.Module]] = tuple
    """Returns the modules among those that a rollback must leave as they are."""
    is_traceable: bool = True
    """False if the whole training step is compiled, so that hooks would see nothing."""

    @property
    def is_sharded(self) -> bool:
        return self.sharded_root is not None
