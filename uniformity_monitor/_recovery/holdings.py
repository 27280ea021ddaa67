"""Find the tensors that training writes to, and the places that hold them."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from uniformity_monitor._isolation.attributes import is_state
from uniformity_monitor._isolation.reach import attributes_of, is_large
from uniformity_monitor._torch.sharding import is_a, is_sharded

_SEQUENCES = (list, tuple, deque)


@dataclass(frozen=True)
class Place:
    """An entry of a dict or a sequence. An object's attributes are a dict too."""

    holder: Any
    key: Any

    def read(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.key)
        return self.holder[self.key] if self.key < len(self.holder) else None

    def write(self, tensor: Tensor) -> None:
        """Replace the tensor that is here. An entry that has been removed stays removed."""
        now = self.read()
        if isinstance(now, Tensor) and now is not tensor and not isinstance(self.holder, tuple):
            self.holder[self.key] = tensor


def holdings_of(root: Any) -> Iterator[tuple[Tensor, Place]]:
    """Yield the weights and buffers of `root`, and any other tensor that it keeps between steps."""
    is_module = isinstance(root, nn.Module)
    # A TorchScript module keeps these outside its attributes.
    registered = (*root.parameters(), *root.buffers()) if is_module else ()
    # A sharded module's other tensors are views of gathered weights, whose memory is freed.
    wanted = set(map(id, registered)) if is_module and is_sharded(root) else None
    found: dict[int, Any] = {}
    queue = deque([(root,), registered] if isinstance(root, Tensor) else [root, registered])
    while queue:
        holder = queue.popleft()
        holder = holder if isinstance(holder, (dict, *_SEQUENCES)) else attributes_of(holder)
        for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if issubclass(type(value), Tensor):
                if _lasts(value) and (wanted is None or id(value) in wanted):
                    yield value, Place(holder, key)
            elif id(value) not in found and _may_hold_state(value):
                found[id(value)] = value
                queue.append(value)


def _lasts(tensor: Tensor) -> bool:
    """A tensor with a history is computed afresh in each step."""
    return tensor.grad_fn is None and not (is_lazy(tensor) or tensor.is_meta)


def _may_hold_state(thing: Any) -> bool:
    if not is_state(thing) or is_a(thing, "Metric"):
        return False
    if not is_large(thing):
        return True
    first = next(iter(thing.values() if isinstance(thing, dict) else thing))
    return isinstance(first, Tensor | nn.Module)
