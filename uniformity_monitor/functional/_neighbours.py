"""Retrieval and nearest neighbours. Whatever float32 leaves in doubt, float64 decides."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor.functional._points import product_dtype, tile_side
from uniformity_monitor.functional._repeats import group_sizes
from uniformity_monitor.functional._screening import TIE, Screen, screened_ranks
from uniformity_monitor.functional._stack import Stack

NEIGHBOURS = 5

_STRIP_VALUES = 2**21
_STRIP_VALUES_ON_A_DEVICE = 2**23
_FEWEST_SCREENED = 256


class Votes(NamedTuple):
    counts: Tensor
    """The rows that win their vote, all usable rows, and the largest class's size. Then, of the
    classes that repeat: their number, the sum of their recalls, and the sum of 1/size."""
    right: Tensor
    """For each row, whether it wins."""


def reciprocal_ranks(first: Stack, second: Stack) -> tuple[Tensor, Tensor]:
    """For each sample, 1/rank of its own second view or else 0, and whether it has both views."""
    paired, found = first.usable & second.usable, torch.zeros_like(first.lengths)
    places = torch.arange(len(first), device=paired.device)
    if can_screen(first) and can_screen(second):
        ranks, sure = screened_ranks(first, second, paired)
        found, doubtful = 1 / ranks, paired & ~sure
        first, places = first.where(doubtful), places[doubtful]
    for own, cosines in placed(cosine_strips(first, second), places):
        ranks = (cosines >= cosines.gather(1, own) - TIE).logical_and_(paired).sum(1).clamp_min(1)
        found.scatter_(0, own.squeeze(1), 1 / ranks.double())
    return found * paired, paired


def knn_votes(stack: Stack, labels: Tensor, screen: Screen | None = None) -> Votes:
    """As `votes_in`. A `screen` whose pass has been made saves making another."""
    if screen is None and can_screen(stack):
        screen = Screen(stack)
        for _ in screen.tiles():
            pass
    if screen is None:
        return votes_in(cosine_strips(stack, stack), stack.usable, labels)
    nearest, sure = screen.nearest(NEIGHBOURS)
    usable, doubtful = stack.usable, stack.usable & ~sure
    right = _wins(labels[nearest], labels.unsqueeze(1), usable[nearest]) & sure
    strips = placed(cosine_strips(stack.where(doubtful), stack), doubtful.nonzero().squeeze(1))
    return _with_classes(right | _right_in(strips, usable, labels), usable, labels)


def votes_in(strips: Iterable[Tensor], usable: Tensor, labels: Tensor) -> Votes:
    """From strips of all the scores, which it overwrites."""
    places = torch.arange(len(labels), device=labels.device)
    return _with_classes(_right_in(placed(strips, places), usable, labels), usable, labels)


def can_screen(stack: Stack) -> bool:
    return len(stack) >= _FEWEST_SCREENED and product_dtype(stack) == torch.float32


def _right_in(strips: Iterable[tuple[Tensor, Tensor]], usable: Tensor, labels: Tensor) -> Tensor:
    """For each row, whether it is in one of the strips and wins its vote."""
    right = torch.zeros_like(usable)
    classes = torch.searchsorted(labels.sort().values, labels)
    for places, cosines in strips:
        cosines.masked_fill_(usable.logical_not(), -torch.inf).scatter_(1, places, -torch.inf)
        wins = _wins_despite_ties(cosines, classes, classes.take(places))
        right.scatter_(0, places.squeeze(1), wins)
    return right


def _wins_despite_ties(cosines: Tensor, classes: Tensor, own: Tensor) -> Tensor:
    """Whether a row's class wins, however the last places are shared among equally near rows."""
    # Of equally near rows, those of another class come first.
    values, nearest = cosines.add_(classes == own, alpha=-TIE).topk(
        min(NEIGHBOURS, len(classes) - 1)
    )
    theirs, last = classes.take(nearest), values.amin(1, keepdim=True)
    ours, nearer = values.isfinite() & (theirs == own), values > last + TIE / 2
    shared = (values.isfinite() & (theirs != own) & nearer.logical_not()).sum(1, keepdim=True)
    tied = cosines.sub_(last).abs_().le_(TIE / 2)
    votes = torch.zeros_like(tied).scatter_add_(1, classes.expand_as(tied), tied).clamp_max_(shared)
    rivals = votes.scatter_add_(1, theirs, nearer.double()).scatter_(1, own, 0)
    return ours.sum(1) > rivals.amax(1)


def _wins(theirs: Tensor, own: Tensor, counted: Tensor) -> Tensor:
    votes = ((theirs.unsqueeze(2) == theirs.unsqueeze(1)) & counted.unsqueeze(1)).sum(2)
    return (votes * (theirs == own)).amax(1) > (votes * (theirs != own)).amax(1)


def _with_classes(right: Tensor, usable: Tensor, labels: Tensor) -> Votes:
    sizes = group_sizes(labels, usable)
    weights = (sizes > 1) / sizes.clamp_min(1)
    plain = (right & usable).sum().double(), usable.sum().double(), sizes.amax()
    by_class = weights.sum().round(), (weights * right).sum(), weights.square().sum()
    return Votes(torch.stack([*plain, *by_class]), right)


def placed(strips: Iterable[Tensor], places: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each strip after a column of its rows' own places among the others."""
    start = 0
    for strip in strips:
        yield places.narrow(0, start, len(strip)).unsqueeze(1), strip
        start += len(strip)


def cosine_strips(queries: Stack, others: Stack) -> Iterator[Tensor]:
    side = tile_side(others.lengths)
    for strip in queries.runs(strip_height(others.lengths, len(others))):
        cosines, start = others.lengths.new_zeros(len(strip), len(others)), 0
        for part in others.runs(side):
            for a, b in zip(strip.columns(side), part.columns(side), strict=True):
                cosines.narrow(1, start, len(part)).addmm_(strip.unit(a), part.unit(b).T)
            start += len(part)
        yield cosines


def strip_height(beside: Tensor, others: int) -> int:
    """How many queries to score at once against so many others, on the device of `beside`."""
    values = _STRIP_VALUES if devices.is_host(beside.device) else _STRIP_VALUES_ON_A_DEVICE
    return max(values // others, 128)
