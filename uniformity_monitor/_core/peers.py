"""Communication between ranks. Errors are exchanged too, so that no rank is left waiting.

Write each exchange as a statement of its own, so that no short-circuiting `and` can skip it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from uniformity_monitor._core.devices import HOST, on_device
from uniformity_monitor._core.errors import SetupError, is_out_of_memory, without_frames

_T = TypeVar("_T")
_U = TypeVar("_U")


@dataclass(frozen=True)
class _Failure:
    """Holds a rank's exception in a form that always pickles."""

    error: Exception


@dataclass(frozen=True)
class Peers:
    rank: int = 0
    size: int = 1
    groups: tuple[int, ...] = ()
    """Under tensor parallelism, each rank's group. A group's ranks work on the same samples."""
    device: torch.device = HOST
    """This rank's device. NCCL sends objects through the current device, which may differ."""

    @staticmethod
    def of_this_process(device: torch.device = HOST) -> Peers:
        if dist.is_available() and dist.is_initialized():
            return Peers(dist.get_rank(), dist.get_world_size(), device=device)
        return Peers()

    def grouped(self, group: int) -> Peers:
        """Return these peers with this rank in `group`. Call on every rank."""
        return replace(self, groups=tuple(self.all_gather(lambda: group)))

    @property
    def shard(self) -> int:
        """Which part of the samples this rank works on."""
        return self.groups[self.rank] if self.groups else self.rank

    @property
    def shards(self) -> int:
        return len(set(self.groups)) or self.size

    def one_for_each_shard(self, by_rank: Sequence[_T]) -> list[_T]:
        return list(dict(zip(self.groups or range(self.size), by_rank, strict=True)).values())

    def share(self, total: int) -> int:
        """Return how many of `total` items this rank works on."""
        return len(range(self.shard, total, self.shards))

    def all_gather(self, work: Callable[[], _T]) -> list[_T]:
        """Return each rank's result of `work`, or raise on all ranks. Call on every rank."""
        if self.size == 1:
            return [work()]
        mine, error = self._attempt(work)
        results: list[Any] = [None] * self.size
        with torch.inference_mode(False), on_device(self.device):
            dist.all_gather_object(results, mine)
        _raise_any(error, results)
        return results

    def all_of(self, own: bool) -> bool:
        """Return whether `own` is true on all ranks. Call on every rank."""
        return all(self.all_gather(lambda: own))

    def any_of(self, own: bool) -> bool:
        """Return whether `own` is true on any rank. Call on every rank."""
        return any(self.all_gather(lambda: own))

    def run_on_all(self, work: Callable[[], _T]) -> _T:
        """Return this rank's result of `work`, or raise if any rank fails. Call on every rank."""
        own: list[_T] = []
        self.all_gather(lambda: own.append(work()))
        return own[0]

    def combined(self, work: Callable[[], _T], combine: Callable[[list[_T]], _U]) -> _U:
        """Combine the ranks' results on rank 0, and return that on all. Call on every rank."""
        if self.size == 1:
            return combine([work()])
        mine, error = self._attempt(work)
        parts: list[Any] = [None] * self.size
        answer: list[Any] = [None]
        with torch.inference_mode(False), on_device(self.device):
            dist.gather_object(mine, parts if self.rank == 0 else None, dst=0)
            if self.rank == 0:
                answer[0] = next((part for part in parts if isinstance(part, _Failure)), None)
                if answer[0] is None:
                    answer[0], error = self._attempt(lambda: combine(parts))
            dist.broadcast_object_list(answer, src=0)
        _raise_any(error, answer)
        return cast("_U", answer[0])

    def from_rank_zero(self, work: Callable[[], _T]) -> _T:
        """Run `work` on rank 0 alone, and return its result on all. Call on every rank."""
        return self.combined(lambda: None, lambda _: work())

    def _attempt(self, work: Callable[[], Any]) -> tuple[Any, Exception | None]:
        try:
            return work(), None
        except Exception as error:
            return _failure(self.rank, error), without_frames(error)


def _failure(rank: int, error: Exception) -> _Failure:
    if isinstance(error, SetupError):
        return _Failure(error.with_message(f"On rank {rank}: {error}"))
    kind = torch.OutOfMemoryError if is_out_of_memory(error) else RuntimeError
    return _Failure(kind(f"On rank {rank}: {type(error).__name__}: {error}"))


def _raise_any(own: Exception | None, results: list[Any]) -> None:
    if own is not None:
        raise own
    for result in results:
        if isinstance(result, _Failure):
            raise result.error
