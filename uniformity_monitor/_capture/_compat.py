"""Every use of torch's private names. tests/capture/test_compat.py has a test for each."""

import copy
import inspect
import sys
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils.data import DataLoader

WRAPPED_NAMES = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
"""What wrappers add to a module's path."""

REPLICATE = "_replicate_for_data_parallel"
"""The method that DataParallel calls to copy a module."""

_WRAPPERS = {
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "module",
}


def wrappers(model: nn.Module) -> list[nn.Module]:
    """From the outermost wrapper to the user's own model. By class name, which saves imports."""
    inner = _WRAPPERS.get(type(model).__name__)
    return [model, *(wrappers(getattr(model, inner)) if inner else [])]


def unwrapped(model: nn.Module) -> nn.Module:
    return wrappers(model)[-1]


def is_compiled(module: nn.Module) -> bool:
    """Whether this module itself is compiled, or one of its methods."""
    functions = filter(inspect.isfunction, [*vars(module).values(), *vars(type(module)).values()])
    return (
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or any(
            hasattr(value, "_torchdynamo_orig_callable") for value in [module.forward, *functions]
        )
    )


def entry_point(module: nn.Module, method: str) -> str:
    """The attribute to tap for a method. After `module.compile()`, it lies outside the graph."""
    compiled = method == "forward" and module._compiled_call_impl is not None
    return "_compiled_call_impl" if compiled else method


def in_backward_pass() -> bool:
    """Whether a module that runs now is being recomputed for activation checkpointing."""
    return bool(torch._C._current_graph_task_id() != -1)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its rows can be copied and kept: it is not sharded, ragged, sparse or under vmap."""
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return dense and not wrapped and not hasattr(tensor, "__tensor_flatten__")


def is_pytree(data: Any) -> bool:
    """Whether its class has told torch how to take it apart."""
    return type(data) in _pytree.SUPPORTED_NODES


def map_pytree(function: Callable[[Tensor], Tensor], data: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, data)


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def without_shared_workers(loader: DataLoader[Any], **parts: Any) -> DataLoader[Any]:
    """A copy with these parts, and workers of its own: persistent ones would not be seeded."""
    loader = copy.copy(loader)
    vars(loader).update(persistent_workers=False, _iterator=None, **parts)
    return loader


def stop_workers(iterator: Any) -> None:
    """Now, and not when it is collected: a worker that died later would raise in training."""
    if isinstance(iterator, Generator):
        iterator.close()
    elif hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()
