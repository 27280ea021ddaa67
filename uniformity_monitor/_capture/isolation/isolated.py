"""Run a model and leave no trace: not on its tensors, its modes or any random stream."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from uniformity_monitor._capture._compat import compiler_is_loaded
from uniformity_monitor._capture.isolation.attributes import restorer, state_of
from uniformity_monitor._capture.isolation.randomness import (
    on_device,
    preserved_rng,
    seeded_for_now,
)
from uniformity_monitor._capture.sharding import reshard

_COPY_BUDGET_BYTES = 2**30


@contextmanager
def without_autograd() -> Iterator[None]:
    """No gradients, but no inference mode either: a model could not train on what it cached."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def isolated(model: nn.Module, device: torch.device, *, sharded: bool) -> Iterator[None]:
    """Eval mode, eager, without gradients. Whatever the forward pass changes is put back.

    A sharded model moves and frees its parameters itself, so its attributes are left to it.
    """
    modules = list(model.modules())
    state = [] if sharded else state_of(modules)
    with ExitStack() as stack:
        for context in (without_autograd(), on_device(device), preserved_rng(device), _eager()):
            stack.enter_context(context)
        stack.enter_context(seeded_for_now(state))
        stack.callback(reshard, modules)
        # A weight that is cast without a gradient must not wait in the cache for training.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.callback(restorer(state))
        # A frozen TorchScript module has no flag.
        for module in (each for each in modules if hasattr(each, "training")):
            # Flag by flag: an overridden train() may merge weights or unfreeze a BatchNorm.
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        tensors = list(model.buffers()) if sharded else [t for t in state if isinstance(t, Tensor)]
        stack.callback(_value_restorer(tensors, sharded))
        yield


@contextmanager
def unfused() -> Iterator[None]:
    """Keep nn.Transformer from the fused path that it takes in eval mode."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def has_lazy_tensors(model: nn.Module) -> bool:
    return any(map(is_lazy, [*model.parameters(), *model.buffers()]))


def running_statistics(model: nn.Module) -> dict[str, Tensor]:
    """The buffers of the model's normalisation layers, which each training pass moves."""
    return {
        name: tensor
        for name, tensor in model.named_buffers()
        if name.endswith(("running_mean", "running_var")) and _is_plain(tensor)
    }


@contextmanager
def with_statistics(model: nn.Module, statistics: Mapping[str, Tensor]) -> Iterator[None]:
    """Normalise by these. The model's own are set aside, and never written to."""
    with ExitStack() as stack:
        for name, own in running_statistics(model).items():
            if name in statistics and statistics[name].shape == own.shape:
                path, _, attribute = name.rpartition(".")
                module = model.get_submodule(path)
                stack.callback(setattr, module, attribute, own)
                setattr(module, attribute, statistics[name].to(own, copy=True))
        yield


def _eager() -> Any:
    # A compiled graph skips taps that were added later. Without Dynamo nothing is compiled.
    return torch.compiler.set_stance("force_eager") if compiler_is_loaded() else nullcontext()


def _value_restorer(tensors: list[Tensor], sharded: bool) -> Callable[[], None]:
    """Undo writes to queues, centres and teachers, which some forward passes make in eval mode.

    Copies go to the host and have a budget, spent first on what is most often written.
    """
    ranked = sorted(filter(_is_plain, tensors), key=lambda t: (t.requires_grad, t.numel()))
    saved: list[tuple[Tensor, Tensor, Tensor | None]] = []
    budget = _COPY_BUDGET_BYTES
    for tensor in ranked:
        fits = tensor.nbytes <= budget
        budget -= tensor.nbytes if fits else 0
        saved.append((tensor, tensor.data, tensor.data.to("cpu", copy=True) if fits else None))

    def restore() -> None:
        for tensor, data, values in saved:
            # A sharded model may have cast its buffers for good on its first forward pass.
            if not sharded and not tensor.is_set_to(data):
                tensor.data = data
            if values is not None:
                _overwrite(data, values)

    return restore


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    """Only if it has changed, since it may be a file that is mapped read-only."""
    if not torch.equal(_bytes_of(tensor), _bytes_of(values)):
        tensor.copy_(values)


def _bytes_of(tensor: Tensor) -> Tensor:
    # A single value counts as contiguous whatever its stride, which a view of bytes refuses.
    flat = tensor.cpu().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_inference() or tensor.is_quantized)
        and 0 not in tensor.stride()
    )
