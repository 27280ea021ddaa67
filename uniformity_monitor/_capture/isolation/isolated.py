"""Run a model and leave no trace: not on its tensors, its modes or any random stream."""

import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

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


def running_statistics(model: nn.Module) -> list[Tensor]:
    """The buffers of the model's normalisation layers, which `isolated` restores."""
    named = model.named_buffers()
    return [
        t for name, t in named if name.endswith(("running_mean", "running_var")) and _is_plain(t)
    ]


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
    ours, theirs = (t.cpu().contiguous().flatten().view(torch.uint8) for t in (tensor, values))
    if not torch.equal(ours, theirs):
        tensor.copy_(values)


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_inference() or tensor.is_quantized)
        and 0 not in tensor.stride()
    )


class SavedWeights:
    """The model's tensors in a temporary file, so that they take no memory while it trains."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        torch.save({name: tensor.data for name, tensor in _tensors(model).items()}, self._file)

    @staticmethod
    def can_hold(model: nn.Module) -> bool:
        """Whether `isolated` would put back all that `load` overwrites."""
        tensors = _tensors(model).values()
        held = [
            t for t in state_of(list(model.modules())) if isinstance(t, Tensor) and _is_plain(t)
        ]
        return all(map(_is_plain, tensors)) and sum(t.nbytes for t in held) <= _COPY_BUDGET_BYTES

    def load(self) -> None:
        """Write them into the model, which must be isolated."""
        self._file.seek(0)
        saved = torch.load(self._file, map_location="cpu", weights_only=True)
        for name, tensor in _tensors(self._model).items():
            if name in saved and saved[name].shape == tensor.shape:
                _overwrite(tensor.data, saved[name])


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])
