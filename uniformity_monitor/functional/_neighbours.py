"""Retrieval ranks and nearest neighbours.

On the CPU, a float32 pass screens the rows first. Rows whose result could depend on its rounding
are computed again in float64.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor.functional._pairs import (
    GROUPS,
    CentredRows,
    Tile,
    centre_of,
    lower_tiles,
    product_dtype,
    tile_side,
)
from uniformity_monitor.functional._repeats import group_sizes
from uniformity_monitor.functional._stack import Stack, lines_in_a_block

NEIGHBOURS = 5

_STRIP_VALUES = 2**21
_STRIP_VALUES_ON_A_DEVICE = 2**23
_FEWEST_SCREENED = 256

TIE = 2.0**-44
"""Cosines this close count as equal, since a float64 product rounds by about as much."""

_NEGLIGIBLE = 1e-6
"""A rank is not computed again in float64 if its reciprocal is certain to within this."""


class Votes(NamedTuple):
    counts: Tensor
    """The numbers of correct rows, of usable rows and of rows in the largest class. Then, for the
    classes with several rows: their number, the sum of their recalls, and the sum of 1/size. Last,
    the number of such classes if the unusable rows count too."""
    right: Tensor
    """For each row, whether its class wins its neighbours' vote."""


def reciprocal_ranks(first: Stack, second: Stack) -> tuple[Tensor, Tensor]:
    """Return 1/rank of each sample's second view, or else 0, and which samples have both views."""
    paired, found = first.usable & second.usable, torch.zeros_like(first.lengths)
    places = torch.arange(len(first), device=paired.device)
    if can_screen(first) and can_screen(second):
        ranks, sure = screened_ranks(first, second, paired)
        found, doubtful = 1 / ranks, paired & ~sure
        first, places = first.where(doubtful), places[doubtful]
    for own, cosines in with_positions(cosine_strips(first, second), places):
        ranks = (cosines >= cosines.gather(1, own) - TIE).logical_and_(paired).sum(1).clamp_min(1)
        found.scatter_(0, own.squeeze(1), 1 / ranks.double())
    return found * paired, paired


def knn_votes(stack: Stack, labels: Tensor, screen: Screen | None = None) -> Votes:
    """Return the kNN votes by cosine. A `screen` whose tiles have been read saves a pass."""
    if screen is None and can_screen(stack):
        screen = Screen(stack)
        for _ in screen.tiles():
            pass
    if screen is None:
        return votes_in(cosine_strips(stack, stack), stack.usable, labels)
    nearest, sure = screen.nearest(NEIGHBOURS)
    usable, doubtful = stack.usable, stack.usable & ~sure
    right = _wins(labels[nearest], labels.unsqueeze(1), usable[nearest]) & sure
    strips = with_positions(
        cosine_strips(stack.where(doubtful), stack), doubtful.nonzero().squeeze(1)
    )
    return _with_classes(right | _correct_in_strips(strips, usable, labels), usable, labels)


def votes_in(strips: Iterable[Tensor], usable: Tensor, labels: Tensor) -> Votes:
    """Return the kNN votes from strips of the whole score matrix, which are overwritten."""
    places = torch.arange(len(labels), device=labels.device)
    return _with_classes(
        _correct_in_strips(with_positions(strips, places), usable, labels), usable, labels
    )


def can_screen(stack: Stack) -> bool:
    return len(stack) >= _FEWEST_SCREENED and product_dtype(stack) == torch.float32


def _correct_in_strips(
    strips: Iterable[tuple[Tensor, Tensor]], usable: Tensor, labels: Tensor
) -> Tensor:
    """Return whether each row is in one of the strips and its class wins its neighbours' vote."""
    right = torch.zeros_like(usable)
    classes = torch.searchsorted(labels.sort().values, labels)
    for places, cosines in strips:
        cosines.masked_fill_(usable.logical_not(), -torch.inf).scatter_(1, places, -torch.inf)
        wins = _wins_despite_ties(cosines, classes, classes.take(places))
        right.scatter_(0, places.squeeze(1), wins)
    return right


def _wins_despite_ties(cosines: Tensor, classes: Tensor, own: Tensor) -> Tensor:
    """Return whether each row's class wins however the ties for the last places are broken."""
    # Of equally near rows, those of another class come first.
    values, nearest = cosines.add_(classes == own, alpha=-TIE).topk(
        min(NEIGHBOURS, len(classes) - 1)
    )
    theirs, last = classes.take(nearest), values.amin(1, keepdim=True)
    ours, nearer = values.isfinite() & (theirs == own), values > last + TIE / 2
    shared = (values.isfinite() & (theirs != own) & nearer.logical_not()).sum(1, keepdim=True)
    tied = cosines.sub_(last).abs_().le_(TIE / 2)
    votes = torch.zeros_like(tied).scatter_add_(1, classes.expand_as(tied), tied).clamp_max_(shared)
    other_classes = votes.scatter_add_(1, theirs, nearer.double()).scatter_(1, own, 0)
    return ours.sum(1) > other_classes.amax(1)


def _wins(theirs: Tensor, own: Tensor, counted: Tensor) -> Tensor:
    votes = ((theirs.unsqueeze(2) == theirs.unsqueeze(1)) & counted.unsqueeze(1)).sum(2)
    return (votes * (theirs == own)).amax(1) > (votes * (theirs != own)).amax(1)


def _with_classes(right: Tensor, usable: Tensor, labels: Tensor) -> Votes:
    sizes = group_sizes(labels, usable)
    weights = (sizes > 1) / sizes.clamp_min(1)
    plain = (right & usable).sum().double(), usable.sum().double(), sizes.amax()
    by_class = weights.sum().round(), (weights * right).sum(), weights.square().sum()
    given = group_sizes(labels, torch.ones_like(usable))
    in_the_sample = ((given > 1) / given).sum().round()
    return Votes(torch.stack([*plain, *by_class, in_the_sample]), right)


def with_positions(strips: Iterable[Tensor], places: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each strip after a column that gives its rows' positions among all rows."""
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
    """Return how many queries to score at once against `others` rows on `beside`'s device."""
    values = _STRIP_VALUES if devices.is_host(beside.device) else _STRIP_VALUES_ON_A_DEVICE
    return max(values // others, 128)


class Screen:
    """Finds each row's nearest neighbours from the tiles that uniformity computes anyway.

    Only the best value in each group of a tile's columns is kept. A row's k nearest lie in its k
    best groups, so those alone are computed again.
    """

    def __init__(self, stack: Stack) -> None:
        self._points, self._size = CentredRows.around_their_mean(stack), len(stack)
        x, self._scale = self._points.values, 1.0
        self._side = tile_side(x)
        self._best = x.new_full((len(x), math.ceil(len(x) / self._side), GROUPS), -torch.inf)

    def tiles(self, scale: float = 1.0) -> Iterator[Tile]:
        """Yield the tiles of all pairs. Read them all before calling `nearest`."""
        self._scale = scale
        for tile in lower_tiles(self._points, scale):
            across = tile.values.unflatten(1, (-1, GROUPS)).amax(1)
            self._keep_best(tile.top, tile.left, across)
            self._keep_best(tile.left, tile.top, tile.below.unflatten(0, (-1, GROUPS)).amax(0).T)
            yield tile

    def nearest(self, k: int) -> tuple[Tensor, Tensor]:
        """Return each row's k nearest rows, and whether rounding could not have changed them."""
        points, size = self._points, self._size
        best, groups = self._best[:size].flatten(1).topk(k + 1)
        members = torch.arange(self._best.shape[1] * self._side).view(
            -1, self._side // GROUPS, GROUPS
        )
        members, groups = members.transpose(1, 2).flatten(0, 1), groups[:, :k]
        values, places = self._within(groups, members).topk(k + 1)
        values += points.bias[:size, None]
        found = members[groups.gather(1, places // members.shape[1]), places % members.shape[1]]
        lead = values[:, k - 1] - torch.maximum(values[:, k], best[:, k] / self._scale)
        return found[:, :k].clamp_max(size - 1), lead > _rounding_bound(points, points)[:size]

    def _keep_best(self, row: int, column: int, values: Tensor) -> None:
        kept = self._best[row : row + len(values), column // self._side]
        torch.maximum(kept, values, out=kept)

    def _within(self, groups: Tensor, members: Tensor) -> Tensor:
        """Return cᵢ·cⱼ + bⱼ for each row i and the members j of its groups."""
        x, (size, k), width = self._points.values, groups.shape, members.shape[1]
        bias = x.new_full((members.numel(),), -torch.inf)
        bias[: len(x)] = self._points.bias
        ordered, order = groups.flatten().sort()
        values, asking = bias[members].index_select(0, ordered), order // k
        counts = ordered.bincount(minlength=len(members)).tolist()
        each = members[:, 0].tolist(), asking.split(counts), values.split(counts)
        for first, rows, out in zip(*each, strict=True):
            group = x[first : first + width * GROUPS : GROUPS]
            out[:, : len(group)].addmm_(x.index_select(0, rows), group.T)
        place = asking % self._side // GROUPS
        own = (members[ordered, place] == asking).nonzero().squeeze(1)
        values[own, place[own]] = -torch.inf
        return torch.empty_like(values).index_copy_(0, order, values).view(size, -1)


def screened_ranks(first: Stack, second: Stack, paired: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rank of each row's partner among the `paired`, and whether it is certain."""
    centre = centre_of(second)
    others, side, start = CentredRows.of(second, centre, torch.float32), tile_side(centre), 0
    bias = others.bias[: len(second)].masked_fill(~paired, -torch.inf)
    counts, scratch = bias.new_zeros(2, len(first)), bias.new_empty(2, side * side)
    for part in first.runs(side):
        queries = CentredRows.of(part, centre, torch.float32)
        x, doubt = queries.values[: len(part)], _rounding_bound(queries, others)[: len(part)]
        rows, start = slice(start, start + len(x)), start + len(x)
        own = _row_products(x, others.values[rows]) + bias[rows]
        bounds = torch.stack([own + doubt, own - doubt]).unsqueeze(2)
        for y, b in zip(others.values[: len(bias)].split(side), bias.split(side), strict=True):
            tile, flags = scratch[:, : len(x) * len(y)].unflatten(1, (len(x), len(y)))
            tile.copy_(b).addmm_(x, y.T)
            for count, bound in zip(counts, bounds, strict=True):
                # The flags are floats, since booleans are several times as slow to make and add.
                count[rows] += torch.ge(tile, bound, out=flags).sum(1)
    best, worst = counts[0].double() + 1, counts[1].double().clamp_min(1)
    return worst, (1 / best - 1 / worst).abs() <= _NEGLIGIBLE


def _row_products(x: Tensor, y: Tensor) -> Tensor:
    height = lines_in_a_block(x, x.shape[1])
    blocks = zip(x.split(height), y.split(height), strict=True)
    return torch.cat([(a * b).sum(1, dtype=torch.float64) for a, b in blocks]).float()


def _rounding_bound(queries: CentredRows, others: CentredRows) -> Tensor:
    """Return each query's largest gap between two products that rounding could explain."""
    # Repeated columns round alike, so errors add up along each run that the BLAS sums in turn.
    dim = queries.values.shape[1]
    rounding = (16 + min(dim, 512) / 2 + dim / 128) * torch.finfo(torch.float32).eps / 2
    return rounding * (queries.half_squares + others.half_squares.max()) + 2 * TIE
