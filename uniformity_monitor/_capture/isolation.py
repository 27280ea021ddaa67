"""Run a model and leave no trace: not on its tensors, its modes or any random stream."""

import random
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from uniformity_monitor._capture._compat import compiler_is_loaded, own_buffers

_COPY_BUDGET_BYTES = 2**30


def seed(value: int, device: torch.device) -> None:
    """Seed Python, NumPy, torch's CPU stream and that of `device`, but no other device's."""
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)
    if device.type != "cpu":
        torch.get_device_module(device.type).manual_seed(value)


@contextmanager
def preserved_rng(device: torch.device) -> Iterator[None]:
    """Put back every stream that `seed` touches."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    backend = None if device.type == "cpu" else torch.get_device_module(device.type)
    accelerator = backend.get_rng_state(device) if backend else None
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if backend:
            backend.set_rng_state(accelerator, device)


@contextmanager
def own_generators_restored(loader: Any) -> Iterator[None]:
    """Put back the generators that a loader, its samplers and its dataset hold for themselves."""
    with ExitStack() as stack:
        for generator in {id(g): g for g in _generators(loader, depth=4)}.values():
            if isinstance(generator, torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(0)
            elif isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                stack.callback(setattr, bits, "state", bits.state)
            elif isinstance(generator, np.random.RandomState):
                stack.callback(generator.set_state, generator.get_state())
            else:
                stack.callback(generator.setstate, generator.getstate())
        yield


def _generators(owner: Any, depth: int) -> Iterator[Any]:
    for name, value in getattr(owner, "__dict__", {}).items():
        if type(value) in (
            torch.Generator,
            np.random.Generator,
            np.random.RandomState,
            random.Random,
        ):
            yield value
        elif depth and name in ("dataset", "sampler", "batch_sampler", "transform", "collate_fn"):
            yield from _generators(value, depth - 1)


@contextmanager
def without_autograd() -> Iterator[None]:
    """No gradients, but no inference mode either: a model could not train on what it cached."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def isolated(model: nn.Module, device: torch.device, *, sharded: bool) -> Iterator[None]:
    """Eval mode, eager, without gradients. Whatever the forward pass changes is put back."""
    with ExitStack() as stack:
        stack.enter_context(without_autograd())
        stack.enter_context(preserved_rng(device))
        stack.enter_context(_eager())
        for module in model.modules():
            if not sharded:
                stack.callback(_attribute_restorer(module))
            # Flag by flag: an overridden train() may merge weights or unfreeze a BatchNorm.
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        stack.callback(_value_restorer(model, sharded))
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


def _attribute_restorer(module: nn.Module) -> Callable[[], None]:
    """Undo `self.buffer = new`, together with plain attributes that may describe the buffer."""
    buffers, attributes = dict(own_buffers(module).items()), dict(vars(module))

    def restore() -> None:
        replaced = [name for name, old in buffers.items() if getattr(module, name, None) is not old]
        for name in replaced:
            own_buffers(module)[name] = buffers[name]
        if replaced:
            vars(module).update(attributes)

    return restore


def _value_restorer(model: nn.Module, sharded: bool) -> Callable[[], None]:
    """Undo writes to queues, centres and teachers, which some forward passes make in eval mode.

    Copies go to the host and have a budget, spent first on what is most often written.
    FSDP moves and frees its parameters itself, so they are left to it.
    """
    parameters = filter(_is_plain, [] if sharded else model.parameters())
    ranked = sorted(filter(_is_plain, model.buffers()), key=Tensor.numel)
    ranked += sorted(parameters, key=lambda p: (p.requires_grad, p.numel()))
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
                data.copy_(values)

    return restore


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_inference() or tensor.is_quantized)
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
        return all(map(_is_plain, tensors)) and sum(t.nbytes for t in tensors) <= _COPY_BUDGET_BYTES

    def load(self) -> None:
        """Write them into the model, which must be isolated."""
        self._file.seek(0)
        saved = torch.load(self._file, map_location="cpu", weights_only=True)
        for name, tensor in _tensors(self._model).items():
            if name in saved and saved[name].shape == tensor.shape:
                tensor.data.copy_(saved[name])


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])
