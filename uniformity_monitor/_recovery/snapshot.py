"""This rank's part of the training state, in host memory, so that ranks need share no disk."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._recovery.copies import Copy
from uniformity_monitor._recovery.holdings import Place, holdings_of
from uniformity_monitor._recovery.optimisers import OptimiserCopy, clear_state, weights_of
from uniformity_monitor._torch._compat import is_ordinary, version_of
from uniformity_monitor._torch.sharding import is_a, local_shard, partition, reshard

_MOST_FROZEN_BYTES = 2**30
"""Beyond this, the largest frozen tensors are not copied, since they are mostly a frozen base."""
_SAMPLED = 4096


class Snapshot:
    """The weights, buffers and other tensors of some objects, with optimisers and scalers."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._copies: dict[int, tuple[Copy, list[Place]]] = {}
        self._uncopied: dict[int, tuple[Tensor, Tensor]] = {}
        """Each large frozen tensor, with a sample that shows whether it has stayed the same."""
        self._writes: dict[int, tuple[Any, int]] = {}
        self._optimisers: dict[int, tuple[Any, OptimiserCopy]] = {}
        self._scalers: dict[int, tuple[Any, dict[str, Any]]] = {}

    def add(self, others: Iterable[Any], optimisers: Iterable[Any]) -> None:
        """Copy what is new, and what has been loaded into since its copy, if no step has come."""
        reshard(self._model.modules())
        for each in [self._model, *others]:
            if is_a(each, "GradScaler"):
                self._scalers.setdefault(id(each), (each, each.state_dict()))
            elif id(each) not in self._writes or self._was_reloaded(each):
                self._copy(each, anew=id(each) in self._writes)
                self._writes[id(each)] = each, _count_writes(each)
        for each in optimisers:
            if id(each) not in self._optimisers:
                self._copy(weights_of(each), is_trained=True)
                self._optimisers[id(each)] = each, OptimiserCopy(each)

    def why_it_does_not_fit(self) -> str:
        """Return why the copy can no longer be put back, or "" if it can."""
        reshard(self._model.modules())
        places = ((copy, place) for copy, own in self._copies.values() for place in own)
        if not all(copy.fits(place.read()) for copy, place in places):
            return "a weight has changed its shape or type since the healthy check"
        if not all(torch.equal(_sample(each), was) for each, was in self._uncopied.values()):
            return "a large weight that was frozen at the healthy check has changed since"
        return ""

    def put_back(self, optimisers: Sequence[Any], spared: Sequence[nn.Module]) -> None:
        """Restore all but `spared`. An optimiser that is newer than the copy starts afresh."""
        partition(self._model.parameters())
        trained = [self._model, *map(weights_of, optimisers)]
        left = _tensor_ids(spared) - _tensor_ids(trained) if spared else set()
        for copy, places in (each for key, each in self._copies.items() if key not in left):
            # Places that held one tensor, as tied weights do, share one again.
            restored: dict[int, Tensor] = {}
            for place in places:
                now = place.read()
                key = id(now) if isinstance(now, nn.Parameter) else 0
                if key not in restored:
                    restored[key] = copy.put_back(now)
                place.write(restored[key])
        for each in optimisers:
            if id(each) not in self._optimisers:
                clear_state(each)
        for _, saved in self._optimisers.values():
            saved.put_back()
        for scaler, state in self._scalers.values():
            scaler.load_state_dict(state)

    def _was_reloaded(self, thing: Any) -> bool:
        """A loop may load its weights after it has built the monitor."""
        if self._optimisers or self._writes[id(thing)][1] == _count_writes(thing):
            return False
        return all(bool(local_shard(each).isfinite().all()) for each in thing.state_dict().values())

    def _copy(self, root: Any, *, anew: bool = False, is_trained: bool = False) -> None:
        found = [(tensor, place) for tensor, place in holdings_of(root) if _is_writable(tensor)]
        too_large = set() if is_trained else self._large_and_frozen(each for each, _ in found)
        copied = set()
        for tensor, place in found:
            key, held = id(tensor), self._copies.get(id(tensor))
            if key in too_large:
                self._uncopied[key] = tensor, _sample(tensor)
            elif held and held[0].is_of(tensor) and (key in copied or not anew):
                held[1].append(place)
            elif key not in self._uncopied:
                self._copies[key] = Copy(tensor), [place]
                copied.add(key)

    def _large_and_frozen(self, tensors: Iterable[Tensor]) -> set[int]:
        """A teacher or an average is frozen too, but has the shapes of the trained weights."""
        trained = {local_shard(w).shape for w in self._model.parameters() if w.requires_grad}
        shards = {id(each): local_shard(each) for each in tensors if not each.requires_grad}
        frozen = sorted((_bytes(t), key) for key, t in shards.items() if t.shape not in trained)
        totals = accumulate(size for size, _ in frozen)
        return {k for (_, k), n in zip(frozen, totals, strict=True) if n > _MOST_FROZEN_BYTES}


def _tensor_ids(roots: Iterable[Any]) -> set[int]:
    return {id(tensor) for root in roots for tensor, _ in holdings_of(root)}


def _is_writable(tensor: Tensor) -> bool:
    """Leave out frozen tensors of a special kind, such as quantised weights or a sparse graph."""
    return tensor.requires_grad or is_ordinary(local_shard(tensor))


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _sample(tensor: Tensor) -> Tensor:
    flat = local_shard(tensor).flatten()
    return (
        flat[:: max(len(flat) // _SAMPLED, 1)].contiguous().view(torch.uint8).to("cpu", copy=True)
    )


def _count_writes(thing: Any) -> int:
    return sum(map(version_of, thing.parameters())) if isinstance(thing, nn.Module) else 0
