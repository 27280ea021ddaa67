"""Every use of torch's private names. tests/capture/test_compat.py has a test for each."""

import copy
import sys
from collections.abc import MutableMapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

WRAPPED_NAMES = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
"""What wrappers add to a module's path."""

_WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "module",
}


def unwrapped(model: nn.Module) -> nn.Module:
    """The user's own model. Wrappers are told by class name, which saves importing them."""
    while type(model).__name__ in _WRAPPERS:
        model = getattr(model, _WRAPPERS[type(model).__name__])
    return model


def is_compiled(module: nn.Module) -> bool:
    """Whether this module itself is compiled, in any of the three ways."""
    return (
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def own_buffers(module: nn.Module) -> MutableMapping[str, Tensor | None]:
    """The module's table of buffers, which can be written to without running its hooks."""
    return module._buffers


def without_shared_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A copy that starts workers of its own. The user's persistent ones would not be seeded."""
    loader = copy.copy(loader)
    vars(loader).update(persistent_workers=False, _iterator=None)
    return loader
