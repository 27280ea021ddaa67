"""The CPU, standing in for a Mac's MPS device, which lacks float64 and some operators."""

import traceback
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from uniformity_monitor._torch._compat import switch_mode

MPS, CPU = torch.device("mps", 0), torch.device("cpu")
MISSING = {"take", "linalg_eigh", "linalg_eigvalsh"}


class SimulatedMps(TorchFunctionMode):
    """Memory that was sent to the device says so. Each fault is noted, since it may be caught."""

    def __init__(self):
        super().__init__()
        self.storages, self.faults = {}, []

    @contextmanager
    def holding(self, model):
        for tensor in (*model.parameters(), *model.buffers()):
            self._add(tensor)
        state = torch.zeros(1, dtype=torch.uint8)
        streams = {"get_rng_state": lambda *_: state, "set_rng_state": lambda *_: None}
        with mock.patch.multiple(torch.mps, **streams), self:
            yield

    def backward(self, loss):
        """The monitor studies a step inside this call, where only the modes under its own run."""
        switch_mode(self, on=True)
        loss.backward()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func == torch.Tensor.device.__get__:
            return MPS if self._holds(args[0]) else func(*args)
        name, given = getattr(func, "__name__", ""), tree_leaves((args, kwargs))
        asked = [each.type for each in given if isinstance(each, torch.device)]
        asked += ["cpu"] * (name == "cpu")
        is_there = asked[0] == "mps" if asked else any(map(self._holds, given))
        if is_there and name in MISSING:
            self._fail(f"MPS has no {name}")
        on_the_cpu = (args, kwargs or {})
        args, kwargs = tree_map(lambda x: CPU if isinstance(x, torch.device) else x, on_the_cpu)
        result = func(*args, **kwargs)
        if name in ("to", "cpu") and is_there != self._holds(args[0]):
            result = result.clone()
        for tensor in tree_leaves(result) if is_there else ():
            if isinstance(tensor, torch.Tensor):
                if tensor.dtype == torch.float64:
                    self._fail(f"MPS has no float64, which {name} gave")
                self._add(tensor)
        return result

    def _holds(self, tensor):
        return isinstance(tensor, torch.Tensor) and id(tensor.untyped_storage()) in self.storages

    def _add(self, tensor):
        self.storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

    def _fail(self, message):
        self.faults.append(f"{message}: {traceback.format_stack(limit=3)[0]}")
        raise TypeError(message)
