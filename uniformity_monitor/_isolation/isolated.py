"""Run a model without changing its tensors, its modes or any random number generator."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from uniformity_monitor._core.devices import on_device
from uniformity_monitor._isolation.attributes import State, restorer, state_of
from uniformity_monitor._isolation.copies import Copier
from uniformity_monitor._isolation.iterators import Substitutes, reachable_from_data
from uniformity_monitor._isolation.randomness import (
    preserved_rng,
    seeded_for_now,
)
from uniformity_monitor._isolation.writes import (
    restored_small_buffers,
    undone_array_writes,
    undone_writes,
)
from uniformity_monitor._torch._compat import compiler_is_loaded, is_ordinary, without_transforms
from uniformity_monitor._torch.sharding import reshard


@contextmanager
def without_autograd() -> Iterator[None]:
    """Turn gradients off, but also inference mode, whose cached tensors would break training."""
    with without_transforms(), torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def isolated(
    model: nn.Module, device: torch.device, sharded_root: nn.Module | None = None
) -> Iterator[None]:
    """Run in eval mode, eagerly and without gradients, and undo what the model changes.

    A sharded model moves and frees its parameters itself, so its attributes are not restored.
    """
    modules, sharded = list(model.modules()), sharded_root is not None
    state = state_of([] if sharded else modules)
    with ExitStack() as stack:
        for context in (without_autograd(), on_device(device), preserved_rng(device), _eager()):
            stack.enter_context(context)
        stack.enter_context(seeded_for_now(state.generators))
        stack.callback(reshard, modules if sharded_root is None else list(sharded_root.modules()))
        # Training must not find a weight in autocast's cache that was cast without a gradient.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.callback(restorer(state.objects))
        stack.enter_context(undone_array_writes(state.arrays))
        if state.iterators:
            stack.enter_context(_with_copies_of_iterators(state))
        # A frozen TorchScript module has no flag.
        for module in (each for each in modules if hasattr(each, "training")):
            # Avoid eval(), as an overridden train() may merge weights or unfreeze a BatchNorm.
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        tensors = list(model.buffers()) if sharded else state.tensors
        # A sharded model may cast its buffers for good on its first forward pass.
        stack.enter_context(undone_writes(tensors, may_be_rebound=sharded))
        yield


@contextmanager
def repeatable(model: nn.Module) -> Iterator[None]:
    """Inside `isolated`, undo what a pass learns in eval mode, as a quantiser's observers do."""
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    with restored_small_buffers([buffer for _, _, buffer in buffers]):
        try:
            yield
        finally:
            for module, name, buffer in buffers:
                now = getattr(module, name, None)
                # A cache that has grown stays, since other attributes may record its size.
                if now is not buffer and _form(now) == _form(buffer):
                    setattr(module, name, buffer)


def _form(buffer: Any) -> object:
    is_plain = type(buffer) is Tensor and is_ordinary(buffer)
    return (buffer.shape, buffer.dtype, buffer.device) if is_plain else id(buffer)


@contextmanager
def _with_copies_of_iterators(state: State) -> Iterator[None]:
    """Give the model copies of its iterators, since an iterator cannot be rewound."""
    with closing(Copier()) as copier:
        behind = reachable_from_data(map(copier, state.iterators))
        substitutes = Substitutes([*state.objects, *state.closures, *behind], copier)
        with seeded_for_now(behind), substitutes.in_place():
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
    """Return the running means and variances of the model's normalisation layers."""
    return {
        name: tensor
        for name, tensor in model.named_buffers()
        if name.endswith(("running_mean", "running_var"))
        and not is_lazy(tensor)
        and is_ordinary(tensor)
    }


@contextmanager
def with_statistics(model: nn.Module, statistics: Mapping[str, Tensor]) -> Iterator[None]:
    """Use these running statistics in place of the model's own. They may be written to."""
    with ExitStack() as stack:
        for name, own in running_statistics(model).items():
            if name in statistics and statistics[name].shape == own.shape:
                path, _, attribute = name.rpartition(".")
                module = model.get_submodule(path)
                stack.callback(setattr, module, attribute, own)
                setattr(module, attribute, statistics[name].to(own))
        yield


def _eager() -> Any:
    # A compiled graph skips hooks that were added later. Without Dynamo nothing is compiled.
    return torch.compiler.set_stance("force_eager") if compiler_is_loaded() else nullcontext()
