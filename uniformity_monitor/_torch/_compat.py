"""Every use of torch's private names. tests/embed/test_compat.py has a test for each.

Each has a fallback, so that a release of torch without the name does not end a training run.
"""

import inspect
import sys
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, IterableDataset

from uniformity_monitor._core.private_names import attribute, imported, missing

_MODE_STACK = (
    "overrides._get_current_function_mode_stack",
    "overrides._pop_mode",
    "overrides._push_mode",
)
_DISPATCH = "utils._python_dispatch.TorchDispatchMode", "_ops.OpOverload"
_SUSPENSION = (
    "utils._python_dispatch._get_current_dispatch_mode",
    "utils._python_dispatch._pop_mode_temporarily",
)
_PRESERVE_VERSION = "autograd.grad_mode._unsafe_preserve_version_counter"
_LOADER_ITERATOR = "utils.data.dataloader._BaseDataLoaderIter"
_TRACING_CONTEXT = "_guards.TracingContext.try_get"
_WORKER_SIGNALS = (
    "utils.data._utils.signal_handling._set_worker_pids",
    "utils.data._utils.signal_handling._remove_worker_pids",
)
_UNWRAPPING = (
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._functorch.get_unwrapped",
    "_C._functorch.maybe_get_bdim",
)
_TRANSFORMS = "_C._functorch.get_interpreter_stack"
_CLEAR_TRANSFORMS = "_functorch.pyfunctorch.temporarily_clear_interpreter_stack"
PRIVATE_NAMES = (
    *_MODE_STACK,
    *_DISPATCH,
    *_SUSPENSION,
    "_foreach_copy_",
    _PRESERVE_VERSION,
    *_WORKER_SIGNALS,
    "_C._current_graph_task_id",
    *_UNWRAPPING,
    _TRANSFORMS,
    _CLEAR_TRANSFORMS,
    "_C._is_tracing",
    "_foreach_mul",
    "_foreach_norm",
    _TRACING_CONTEXT,
    "Tensor._base",
    "Tensor._version",
    "nn.Module._call_impl",
    "nn.Module._compiled_call_impl",
    "nn.Module._replicate_for_data_parallel",
    "utils._pytree.SUPPORTED_NODES",
    _LOADER_ITERATOR,
)
"""The private names that are used, as dotted paths from `torch`."""

WRAPPED_NAMES = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
"""The names that wrappers add to a module's path."""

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


def missing_names() -> list[str]:
    return missing(torch, PRIVATE_NAMES)


def wrappers(model: nn.Module) -> list[nn.Module]:
    """Return the wrappers, outermost first, and then the model. Class names avoid imports."""
    name = _WRAPPERS.get(type(model).__name__)
    inner = getattr(model, name, None) if name else None
    return [model, *([] if inner is None else wrappers(inner))]


def unwrapped(model: nn.Module) -> nn.Module:
    return wrappers(model)[-1]


def is_compiled(module: nn.Module) -> bool:
    """Return whether this module itself, or one of its methods, is compiled."""
    functions = filter(inspect.isfunction, [*vars(module).values(), *vars(type(module)).values()])
    return (
        "_orig_mod" in getattr(module, "_modules", ())
        or entry_point(module) != "_call_impl"
        or any(
            hasattr(value, "_torchdynamo_orig_callable") for value in [module.forward, *functions]
        )
    )


def entry_point(module: nn.Module) -> str:
    """Return the attribute that a call goes through, outside any hooks and compiled graph."""
    compiled = getattr(module, "_compiled_call_impl", None)
    return "_call_impl" if compiled is None else "_compiled_call_impl"


def is_tracing() -> bool:
    """Return whether TorchScript is tracing the model, as in TensorBoard's `add_graph`."""
    return hasattr(torch._C, "_is_tracing") and bool(torch._C._is_tracing())


def is_called_by_dynamo() -> bool:
    """Return whether `torch.compile` is analysing a frame and runs this code as plain Python."""
    context = attribute(torch, _TRACING_CONTEXT)
    return context is not None and context() is not None


def in_backward_pass() -> bool:
    """Return whether a module that runs now is being recomputed for activation checkpointing."""
    task_id = getattr(torch._C, "_current_graph_task_id", None)
    return task_id is not None and bool(task_id() != -1)


def is_ordinary(tensor: Tensor) -> bool:
    """Return whether the rows can be copied: they are not sharded, nested, sparse or under vmap."""
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    is_wrapped = getattr(getattr(torch._C, "_functorch", None), "is_functorch_wrapped_tensor", None)
    wrapped = is_wrapped is not None and is_wrapped(tensor)
    return dense and not wrapped and not hasattr(tensor, "__tensor_flatten__")


def active_transforms() -> list[str]:
    """Return the kinds of `torch.func` transform that are running, such as "Jvp" or "Vmap"."""
    stack = getattr(getattr(torch._C, "_functorch", None), "get_interpreter_stack", None)
    return [each.key().name for each in (stack and stack()) or ()]


def without_transforms() -> AbstractContextManager[Any]:
    """Suspend the transforms of `torch.func`, which would wrap the result of any operation."""
    clear = attribute(torch, _CLEAR_TRANSFORMS) if active_transforms() else None
    return clear() if clear else nullcontext()


def inside_wrapper(tensor: Tensor) -> tuple[Tensor, int | None]:
    """Return what a transform has wrapped, or else the tensor, and the axis that `vmap` hides."""
    if missing(torch, _UNWRAPPING) or not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return tensor, None
    axis = torch._C._functorch.maybe_get_bdim(tensor)
    return torch._C._functorch.get_unwrapped(tensor), None if axis < 0 else axis


def is_pytree(data: Any) -> bool:
    """Return whether the object's class is registered with torch's pytree."""
    return type(data) in (attribute(torch, "utils._pytree.SUPPORTED_NODES") or ())


def version_of(tensor: Tensor) -> int:
    """Return a counter that rises with each write to the tensor or to any view of its memory."""
    return 0 if tensor.is_inference() else int(getattr(tensor, "_version", 0))


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """Clone the tensors in one operation."""
    if not hasattr(torch, "_foreach_mul"):
        return [tensor.clone() for tensor in tensors]
    return list(torch._foreach_mul(tensors, 1)) if tensors else []


def max_abs_of_each(tensors: list[Tensor]) -> list[Tensor]:
    """Return each tensor's largest absolute value, or NaN if it holds one, in one operation."""
    if not hasattr(torch, "_foreach_norm"):
        return [torch.linalg.vector_norm(tensor, torch.inf) for tensor in tensors]
    return list(torch._foreach_norm(tensors, torch.inf)) if tensors else []


def overwrite(tensors: list[Tensor], values: list[Tensor]) -> None:
    """Copy the values into the tensors in one operation."""
    if not hasattr(torch, "_foreach_copy_"):
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data.copy_(value)
    elif tensors:
        torch._foreach_copy_(tensors, values)


def preserved_version(tensor: Tensor) -> AbstractContextManager[Any]:
    """Hide writes from any autograd graph that saved the tensor. The caller must undo them."""
    if attribute(torch, _PRESERVE_VERSION) is None:
        return nullcontext()
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def coo_components(tensor: Tensor) -> list[Tensor]:
    """Return the indices and values of a sparse tensor, which need not be coalesced."""
    return [tensor._indices(), tensor._values()]


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else the tensor itself."""
    base = getattr(tensor, "_base", None)
    return tensor if base is None else base


def switch_mode(mode: TorchFunctionMode, *, on: bool) -> None:
    """Turn a mode on or off. It goes below the user's modes, so each `with` block pops its own."""
    if missing(torch, _MODE_STACK):
        return
    modes = torch.overrides
    stack = [modes._pop_mode() for _ in modes._get_current_function_mode_stack()][::-1]
    others = [each for each in stack if each is not mode]
    # The mode of `set_default_device` must stay at the bottom, unlike that of `with torch.device`.
    place = sum(
        type(each).__name__ == "DeviceContext" and hasattr(each, "old_device") for each in others
    )
    for each in [*others[:place], *[mode] * on, *others[place:]]:
        modes._push_mode(each)


def sees_kernels() -> bool:
    """Return whether a DispatchMode sees each kernel and can tell what the kernel writes to."""
    return not missing(torch, _DISPATCH) and hasattr(torch.ops.aten.add_.Tensor, "_schema")


if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = imported("torch.utils._python_dispatch", "TorchDispatchMode") or nullcontext


class DispatchMode(TorchDispatchMode):
    """A TorchDispatchMode that does not import the compiler."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def without_mode(kind: type[DispatchMode]) -> AbstractContextManager[Any]:
    """Suspend the innermost dispatch mode, if it is of this kind."""
    if missing(torch, _SUSPENSION):
        return nullcontext()
    modes = torch.utils._python_dispatch
    is_innermost = isinstance(modes._get_current_dispatch_mode(), kind)
    return modes._pop_mode_temporarily() if is_innermost else nullcontext()


@cache
def argument_names(kernel: Any) -> list[str]:
    return [argument.name for argument in _arguments(kernel)]


def named_arguments(kernel: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(argument_names(kernel), args, strict=False)) | kwargs


@cache
def written_arguments(kernel: Any) -> list[str]:
    """Return the arguments that the kernel writes to. Collectives do not say, so all count."""
    if getattr(kernel, "namespace", "") == "c10d":
        return argument_names(kernel)
    aliased = (each for each in _arguments(kernel) if each.alias_info)
    return [argument.name for argument in aliased if argument.alias_info.is_write]


def _arguments(kernel: Any) -> list[Any]:
    """Return the declared arguments. A higher-order operator like `flex_attention` has none."""
    is_declared = sees_kernels() and isinstance(kernel, torch._ops.OpOverload)
    return kernel._schema.arguments if is_declared else []


def can_free_gathered(module: object) -> bool:
    """Return whether `free_gathered`, which has no fallback, works on this FSDP wrapper."""
    reshard = imported("torch.distributed.fsdp._runtime_utils", "_reshard")
    return reshard is not None and not missing(module, ("_is_root", "_handle"))


def free_gathered(module: nn.Module) -> None:
    """Free the weights that FSDP may keep after a forward pass, as they miss the next update."""
    from torch.distributed.fsdp._runtime_utils import _reshard

    state: Any = module
    if state._is_root is not None and state._handle and not state._handle.needs_unshard():
        _reshard(state, state._handle, True)


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def detach_workers(loader: DataLoader[Any]) -> None:
    """Give a loader's shallow copy its own workers, since persistent ones would not be seeded."""
    vars(loader).update(persistent_workers=False, _iterator=None)


def is_loader_iterator(thing: Any) -> bool:
    return issubclass(type(thing), attribute(torch, _LOADER_ITERATOR) or ())


def loader_of_iterator(iterator: Any) -> DataLoader[Any]:
    """Rebuild the loader that this iterator came from. The two share a dataset and a sampler."""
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
    """Return whether all workers are alive. If that is unknown, return False to start new ones."""
    if missing(iterator, ("_shutdown", "_workers")):
        return False
    return not iterator._shutdown and all(worker.is_alive() for worker in iterator._workers)


def watch_workers(iterator: Any, *, on: bool) -> None:
    """Set whether a worker's death raises an error, wherever the main thread happens to be."""
    if missing(torch, _WORKER_SIGNALS) or missing(iterator, ("_worker_pids_set", "_workers")):
        return
    signal_handling: Any = torch.utils.data._utils.signal_handling
    if on and not iterator._worker_pids_set:
        signal_handling._set_worker_pids(id(iterator), tuple(w.pid for w in iterator._workers))
    elif not on and iterator._worker_pids_set:
        signal_handling._remove_worker_pids(id(iterator))
    iterator._worker_pids_set = on


def stop_workers(iterator: Any) -> None:
    """Stop the workers before garbage collection, since a later death would raise in training."""
    if isinstance(iterator, Generator):
        iterator.close()
    elif hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def takes_step_hooks(optimiser: torch.optim.Optimizer) -> bool:
    """Return whether step hooks work. A wrapper may inherit from Optimizer but skip its set-up."""
    return "_optimizer_step_pre_hooks" in vars(optimiser)


def mark_initial_step(scheduler: Any, *, is_initial: bool) -> None:
    """Mark a scheduler's initial step, in which it takes the groups' learning rates as they are."""
    scheduler._is_initial = is_initial
