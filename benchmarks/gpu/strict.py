"""A GPU's rules, enforced on any device, and exact counts of what the monitor asks of it."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.pretence import PACKAGE, PASSING_ON, REPLAYING, Pretence, memory_of
from uniformity_monitor._torch._compat import DispatchMode

_WAITING = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount", "unique")
_WAITING += ("_unique", "_linalg_eigh", "_linalg_svd")
_TAKING_HOST_TENSORS = ("copy_", "set_", "index", "index_put_", "_pack_padded_sequence")
_OUT_OF_RANGE = ("out of bounds", "out of range", "invalid index", "valid range")


@dataclass
class Counts:
    """Of the monitor's own work. What the model and the user's loader do is not in it."""

    operations: Counter[str] = field(default_factory=Counter)
    """By the function of the monitor that asked for each."""
    waits: Counter[str] = field(default_factory=Counter)
    bytes_to_host: int = 0
    bytes_of_weights: int = 0
    """Those that were read or copied."""
    peak_bytes: int = 0


class StrictDevice(DispatchMode):
    """On the CPU it pretends to be an accelerator, so that the monitor takes those branches.

    On leaving, it raises if any kernel was given an index out of range, or if the monitor ran
    one on tensors of both the host and the device, whether or not that error was caught.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        super().__init__()
        self.faults: list[str] = []
        self._is_real = device is not None and device.type != "cpu"
        self._pretence = Pretence(self._note_copy)
        self._counts, self._live_bytes = Counts(), 0
        self._weights: set[int] = set()

    @contextmanager
    def enforced(self) -> Iterator["StrictDevice"]:
        with ExitStack() as stack:
            if not self._is_real:
                stack.enter_context(self._pretence.kept_up())
            yield stack.enter_context(self)
        if self.faults:
            raise AssertionError(f"A GPU would not survive: {self.faults[:3]}")

    def on_host(self, data: Any) -> Any:
        """Say that these tensors are on the host, as a loader's are."""
        for tensor in _tensors(data):
            self._pretence.put_on_host(tensor)
        return data

    def count(self, model: nn.Module | None = None) -> Counts:
        """New counts, which grow until the next call."""
        tensors = [*model.parameters(), *model.buffers()] if model else []
        self._weights = {id(memory_of(tensor)) for tensor in tensors}
        self._counts, self._live_bytes = Counts(), 0
        return self._counts

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        try:
            result = func(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            if any(words in str(error) for words in _OUT_OF_RANGE) and _has_indices((args, kwargs)):
                self.faults.append(f"{name}: {error}")
            raise
        caller, given, made = _caller(), _tensors((args, kwargs)), _tensors(result)
        on_device = [tensor for tensor in given if not self._is_on_host(tensor)]
        on_host = [tensor for tensor in given if tensor.ndim and self._is_on_host(tensor)]
        if on_device and on_host and caller and name not in _TAKING_HOST_TENSORS:
            self.faults.append(f"{name} in {caller} mixes the host's tensors with the device's")
        known = {id(memory_of(tensor)) for tensor in given}
        new = [tensor for tensor in made if id(memory_of(tensor)) not in known and name != "set_"]
        is_the_hosts = caller == _LOADER or name == "scalar_tensor" or (given and not on_device)
        if is_the_hosts and not self._is_real:
            self.on_host(new)
        if caller not in (_LOADER, _MODEL, ""):
            self._note(name, caller, args, kwargs, on_device, new)
        return result

    def _note(
        self, name: str, caller: str, args: Any, kwargs: Any, used: list[Tensor], new: list[Tensor]
    ) -> None:
        counts, made = self._counts, [each for each in new if not self._is_on_host(each)]
        if name == "_to_copy" and args[0].device != new[0].device:
            self._note_copy(args[0], not made, not kwargs.get("non_blocking"), caller)
        elif used or made:
            counts.operations[caller] += 1
        by_a_mask = name == "index" and any(t.dtype == torch.bool for t in _tensors(args[1]))
        by_host_indices = name == "index" and any(map(self._is_on_host, _tensors(args[1])))
        if used and (name.startswith(_WAITING) or by_a_mask or by_host_indices):
            counts.waits[caller] += 1
        counts.bytes_of_weights += sum(t.nbytes for t in used if id(memory_of(t)) in self._weights)
        for memory in {id(each): each for each in map(memory_of, made) if each}.values():
            self._live_bytes += memory.nbytes()
            weakref.finalize(memory, self._free, counts, memory.nbytes())
        counts.peak_bytes = max(counts.peak_bytes, self._live_bytes)

    def _note_copy(self, tensor: Tensor, is_to_host: bool, waits: bool, caller: str) -> None:
        self._counts.operations[caller] += 1
        self._counts.waits.update([caller] * waits)
        self._counts.bytes_to_host += tensor.nbytes * is_to_host
        self._counts.bytes_of_weights += tensor.nbytes * (id(memory_of(tensor)) in self._weights)

    def _free(self, counts: Counts, size: int) -> None:
        self._live_bytes -= size * (counts is self._counts)

    def _is_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu if self._is_real else self._pretence.is_on_host(tensor)


_LOADER, _MODEL = "the loader", "the model"


def _caller() -> str:
    """A function of the monitor, the model as the monitor runs it, a loader, or nothing."""
    # On a GPU, autograd's own thread calls `__torch_dispatch__`, and no frame lies above that.
    frame: Any = sys._getframe(1).f_back
    own, is_theirs = "", False
    while frame:
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.startswith("torch.utils.data") and not own:
            return _LOADER
        if module == Pretence.__module__ and name == "copy":
            return ""
        if module.startswith(PACKAGE) and name not in PASSING_ON:
            is_recorded = module.endswith(("hooks", "tracer")) and is_theirs
            if name == "__getitem__":
                return _LOADER
            if not is_recorded:
                return _MODEL if is_theirs or name == REPLAYING else name
        elif not module.startswith(("torch", "benchmarks.gpu.pre", "contextlib", PACKAGE)):
            is_theirs = True
        is_theirs |= module.startswith("torch.nn.modules")
        frame = frame.f_back
    return ""


def _tensors(data: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(data) if isinstance(leaf, Tensor)]


def _has_indices(arguments: Any) -> bool:
    """A wrong axis or a plain number is found on the host, and only raises."""
    return any(each.dtype in (torch.int32, torch.int64) for each in _tensors(arguments))
