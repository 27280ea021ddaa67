"""Ranks that each work from their own data, and must still run the model equally often."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

from uniformity_monitor._core.peers import Peers

_T = TypeVar("_T")


class PartedError(Exception):
    """The ranks were about to do different things. All learn of it in the same exchange."""


@dataclass(frozen=True)
class Meeting:
    peers: Peers

    def at(self, place: Hashable) -> None:
        """A collective: go on only if every rank has come to the same place."""
        self.gather(place, None)

    def gather(self, place: Hashable, value: _T) -> list[_T]:
        """A collective: the same, with each rank's value."""
        answers = self.peers.everyone(lambda: (place, value))
        if any(other != place for other, _ in answers):
            raise PartedError("the ranks' first steps differ in what they run")
        return [each for _, each in answers]


def in_step(peers: Peers, work: Callable[[Meeting], _T]) -> _T:
    """What `work` returns. If it fails on one rank or takes another turn, it raises on all."""
    meeting = Meeting(peers)
    try:
        result = work(meeting)
    except PartedError:
        raise
    except Exception as error:
        meeting.at(type(error).__name__)
        raise
    meeting.at("the end")
    return result
