"""Every use of torch's private names. tests/capture/test_compat.py has a test for each."""

import copy
import inspect
import sys
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _BaseDataLoaderIter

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


def entry_point(module: nn.Module) -> str:
    """The attribute that a call goes through, outside the module's hooks and its compiled graph."""
    return "_call_impl" if module._compiled_call_impl is None else "_compiled_call_impl"


def is_tracing() -> bool:
    """Whether TorchScript is tracing the model, as TensorBoard's `add_graph` has it do."""
    return bool(torch._C._is_tracing())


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


def version_of(tensor: Tensor) -> int:
    """It rises with each write to the tensor, or to one that shares its memory."""
    return 0 if tensor.is_inference() else int(tensor._version)


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """In one operation."""
    return list(torch._foreach_mul(tensors, 1)) if tensors else []


def largest_of_each(tensors: list[Tensor]) -> list[Tensor]:
    """In size, by one operation. It is NaN for a tensor that holds one."""
    return list(torch._foreach_norm(tensors, torch.inf)) if tensors else []


def overwrite(tensors: list[Tensor], values: list[Tensor]) -> None:
    """In one operation."""
    if tensors:
        torch._foreach_copy_(tensors, values)


def preserved_version(tensor: Tensor) -> AbstractContextManager[Any]:
    """A graph that has saved the tensor does not learn of writes, so they must be undone."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def coo_components(tensor: Tensor) -> list[Tensor]:
    """The indices and values of a sparse tensor, which need not be coalesced."""
    return [tensor._indices(), tensor._values()]


def base_of(tensor: Tensor) -> Tensor:
    """The tensor whose memory it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def switch_mode(mode: TorchFunctionMode, *, on: bool) -> None:
    """Outside any `with`. It goes under the user's modes, so that each block ends its own."""
    stack = [_pop_mode() for _ in _get_current_function_mode_stack()][::-1]
    others = [each for each in stack if each is not mode]
    # That of `set_default_device` insists on the bottom. A `with torch.device` is like any other.
    place = sum(isinstance(each, DeviceContext) and hasattr(each, "old_device") for each in others)
    for each in [*others[:place], *[mode] * on, *others[place:]]:
        _push_mode(each)


class DispatchMode(TorchDispatchMode):
    """Sees each kernel, and does not load the compiler for that."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def without_mode(kind: type[DispatchMode]) -> AbstractContextManager[Any]:
    """Suspend the innermost dispatch mode, if it is of this kind."""
    is_innermost = isinstance(_get_current_dispatch_mode(), kind)
    return _pop_mode_temporarily() if is_innermost else nullcontext()


@cache
def argument_names(kernel: Any) -> list[str]:
    return [argument.name for argument in _arguments(kernel)]


def named_arguments(kernel: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(argument_names(kernel), args, strict=False)) | kwargs


@cache
def written_arguments(kernel: Any) -> list[str]:
    """Those that the kernel says that it writes to. A collective does not say, so all count."""
    if getattr(kernel, "namespace", "") == "c10d":
        return argument_names(kernel)
    aliased = (each for each in _arguments(kernel) if each.alias_info)
    return [argument.name for argument in aliased if argument.alias_info.is_write]


def _arguments(kernel: Any) -> list[Any]:
    """An operator that takes functions, as `flex_attention` does, declares none."""
    return kernel._schema.arguments if isinstance(kernel, torch._ops.OpOverload) else []


def free_gathered(module: nn.Module) -> None:
    """After a forward pass alone, FSDP may keep its gathered weights, and miss the next update."""
    from torch.distributed.fsdp._runtime_utils import _reshard

    state: Any = module
    if state._is_root is not None and state._handle and not state._handle.needs_unshard():
        _reshard(state, state._handle, True)


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def detach_workers(loader: DataLoader[Any]) -> None:
    """Give a shallow copy workers of its own: persistent ones would not be seeded."""
    vars(loader).update(persistent_workers=False, _iterator=None)


def is_loader_iterator(thing: Any) -> bool:
    return issubclass(type(thing), _BaseDataLoaderIter)


def loader_of_iterator(iterator: Any) -> DataLoader[Any]:
    """One like the loader that this iterator came from. The two share a dataset and a sampler."""
    sampler, workers = iterator._index_sampler, getattr(iterator, "_workers", ())
    options: dict[str, Any]
    if isinstance(iterator._dataset, IterableDataset):
        size = sampler.batch_size if iterator._auto_collation else None
        options = {"batch_size": size, "drop_last": iterator._drop_last}
    elif iterator._auto_collation:
        options = {"batch_sampler": sampler}
    else:
        options = {"batch_size": None, "sampler": sampler}
    return DataLoader(
        iterator._dataset,
        collate_fn=iterator._collate_fn,
        num_workers=iterator._num_workers,
        pin_memory=iterator._pin_memory,
        timeout=iterator._timeout,
        worker_init_fn=getattr(iterator, "_worker_init_fn", None),
        multiprocessing_context=workers[0]._start_method if workers else None,
        **options,
    )


def workers_are_alive(iterator: Any) -> bool:
    return not iterator._shutdown and all(worker.is_alive() for worker in iterator._workers)


def watch_workers(iterator: Any, *, on: bool) -> None:
    """While they are watched, a worker's death raises wherever the main thread happens to be."""
    if on and not iterator._worker_pids_set:
        signal_handling._set_worker_pids(id(iterator), tuple(w.pid for w in iterator._workers))  # type: ignore[attr-defined]
    elif not on and iterator._worker_pids_set:
        signal_handling._remove_worker_pids(id(iterator))  # type: ignore[attr-defined]
    iterator._worker_pids_set = on


def stop_workers(iterator: Any) -> None:
    """Now, and not when it is collected: a worker that died later would raise in training."""
    if isinstance(iterator, Generator):
        iterator.close()
    elif hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def rate_at(scheduler: Any, step: int) -> float:
    """The highest that it gives any group at that step, or 0 if it has no formula for that."""
    if not hasattr(scheduler, "_get_closed_form_lr"):
        return 0
    ahead = copy.copy(scheduler)
    ahead.last_epoch = step
    return float(max(ahead._get_closed_form_lr()))
