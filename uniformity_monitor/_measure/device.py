"""The heavy computations of a report, on the rows' device."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor._measure import tridiagonal
from uniformity_monitor._measure.quality import measure_quality
from uniformity_monitor._measure.similarity import COSINE, Similarity, for_rows
from uniformity_monitor._measure.statistics import RowCounts, Statistics, Summary
from uniformity_monitor.functional import _neighbours, _pairs, _spectra
from uniformity_monitor.functional._neighbours import Screen
from uniformity_monitor.functional._pairs import product_dtype
from uniformity_monitor.functional._stack import Stack, lines_in_a_block

_RANKME_TOLERANCE = 2e-6
_RESOLVED = 1e-12
"""Eigenvalues above this share of the largest have accurate square roots."""


@dataclass(frozen=True)
class RawRows:
    """The raw rows as a matrix x that is no taller than wide."""

    gram: Callable[[], Tensor]
    """Returns x·xᵀ. It may be called only once."""
    blocks: Callable[[], Iterable[Tensor]]
    """Yields blocks of the columns of x."""
    dtype: torch.dtype
    """A dtype in which products have a small relative error."""

    def singular_values(self, spectrum: Tensor) -> Tensor:
        """Return them on the host. `spectrum` is the unit rows', which have the same rank."""
        gram = self.gram()
        if not _is_uncertain(spectrum.sqrt()):
            values = _spectra.eigenvalues(gram).sqrt().cpu()
            if not _is_uncertain(values[: len(spectrum)]):
                return values
        on_device, vectors = torch.linalg.eigh(gram.T)
        del gram
        values = on_device.cpu()
        unresolved = int((values <= _RESOLVED * values[-1]).sum())
        large: Tensor = values[unresolved:].sqrt()
        if not 0 < unresolved < len(values):
            return large
        return torch.cat([large, self._small(vectors, unresolved, float(large[-1])).cpu()])

    def _small(self, vectors: Tensor, count: int, largest: float) -> Tensor:
        """Return the `count` smallest singular values, from x without its large directions."""
        small, large = vectors[:, :count], vectors[:, count:]
        # Scale the rest to about 1, so that the squares of rounding errors do not underflow.
        scale = 1 / (_RESOLVED * largest)

        def rest(x: Tensor) -> Tensor:
            by_basis = count < 2 * large.shape[1]
            left = small.T @ x if by_basis else x.addmm_(large, large.T @ x, alpha=-1)
            return left.mul_(scale).to(self.dtype)

        gram = _spectra.gram_of_blocks(map(rest, self.blocks()))
        squares = torch.linalg.eigvalsh(gram.T).double()
        noise = torch.finfo(self.dtype).eps * squares[-1]
        return torch.where(squares > noise, squares, 0.0).sqrt() / scale


def _is_uncertain(singular_values: Tensor) -> bool:
    """Return whether a Gram matrix's rounding, which hides σ below 1e-8·σ₁, could move RankMe."""
    if not len(singular_values):
        return False
    squares = singular_values.square()
    raised = (squares + _spectra.NOISE * squares[0]).sqrt()
    return bool(
        _spectra.perplexity(raised) - _spectra.perplexity(singular_values) > _RANKME_TOLERANCE
    )


_T = 2.0
_ROWS_FOR_KERNEL_VARIANCE = 2048
_FAST_PRODUCT = 512
"""The fewest rows or columns in a block that is added to a Gram matrix."""

Values = dict[str, Tensor]


@dataclass(frozen=True)
class DeviceResults:
    """Results that are still on the device."""

    values: Values
    raw: RawRows | None = None
    """Set if the singular values are still to be computed, by a method that depends on the rank."""


def measure(statistics: Statistics, similarity: Similarity = COSINE) -> DeviceResults:
    held = statistics.contents()
    if isinstance(held, Stack):
        labels = statistics.labels_of_all() if for_rows(similarity) == COSINE else None
        values = _counts(held) | measure_quality(statistics, similarity, knn=labels is None)
        rest = (_measure_wide if len(held) <= held.dim else _measure_tall)(held, labels)
        return DeviceResults(values | rest.values, rest.raw)
    return DeviceResults(_measure_summary(held) | measure_quality(statistics, similarity, knn=True))


def _measure_tall(stack: Stack, labels: Tensor | None) -> DeviceResults:
    """Measure more rows than columns, by d×d matrices and one pass over the pairs."""
    values, mean = _over_pairs(stack, labels), stack.mean()

    def centred(part: Stack) -> Tensor:
        return part.unit().addr_(part.usable.double(), mean, alpha=-1).T

    def raw() -> Iterator[Tensor]:
        longest = stack.longest
        for part in stack.parts(_FAST_PRODUCT):
            yield part.unit().mul_(part.norms.unsqueeze(1) / longest).T

    covariance = _spectra.gram_of_blocks(map(centred, stack.parts(_FAST_PRODUCT)))
    values |= _spectra_of(covariance.div_(stack.count), mean)
    rows = RawRows(lambda: _spectra.gram_of_blocks(raw()), raw, product_dtype(stack))
    return DeviceResults(values, rows)


def _over_pairs(stack: Stack, labels: Tensor | None) -> Values:
    screen = Screen(stack) if labels is not None and _neighbours.can_screen(stack) else None
    tiles = screen.tiles(_pairs.exponent_scale(_T)) if screen else None
    sums = _pairs.kernel_sums(stack, _T, tiles)
    values = {"uniformity": _pairs.log_mean(sums, stack.count)}
    if labels is not None:
        values["knn"], values["right"] = _neighbours.knn_votes(stack, labels, screen)
    return values


def _measure_wide(stack: Stack, labels: Tensor | None) -> DeviceResults:
    """Measure wide rows by one N×N product, since uᵢ·uⱼ = cᵢ·cⱼ + cᵢ·μ + μ·cⱼ + μ·μ."""
    mask, count = stack.usable.double(), stack.count
    width = max(lines_in_a_block(mask, len(stack)), _FAST_PRODUCT)
    scales = stack.norms / stack.longest
    means, along_the_mean = [], torch.zeros_like(mask)

    def centred(columns: Tensor) -> Tensor:
        unit = stack.unit(columns)
        means.append(unit.sum(0) / count)
        along_the_mean.addmv_(unit.addr_(mask, means[-1], alpha=-1), means[-1])
        return unit

    def raw() -> Iterator[Tensor]:
        return (stack.unit(columns).mul_(scales.unsqueeze(1)) for columns in stack.columns(width))

    gram, mean = _spectra.gram_of_blocks(map(centred, stack.columns(width))), torch.cat(means)
    sums = torch.cat([strip.mul_(2 * _T).exp_().sum(1) for strip in _cosines_less_one(gram, mask)])
    values = {"uniformity": _pairs.log_mean(sums, count), "mean_square": mean.square().sum()}
    if labels is not None:
        strips = _cosines_less_one(gram, mask)
        values["knn"], values["right"] = _neighbours.votes_in(strips, stack.usable, labels)
    values["centred"] = _spectra.covariance_eigenvalues(gram.div_(count), mean)
    offsets = (along_the_mean + mask * values["mean_square"] / 2) / count
    values["spectrum"] = _spectra.eigenvalues(gram.addr_(offsets, mask).addr_(mask, offsets))
    held = [gram.mul_(scales.unsqueeze(1) * count).mul_(scales)]
    return DeviceResults(values, RawRows(held.pop, raw, product_dtype(stack)))


def _cosines_less_one(centred_gram: Tensor, mask: Tensor) -> Iterator[Tensor]:
    """Yield strips of uᵢ·uⱼ − 1, with −inf on the diagonal and for unusable rows."""
    bias = (centred_gram.diagonal() / -2).masked_fill(mask == 0, -torch.inf)
    height = lines_in_a_block(mask, len(mask))
    for index, rows in enumerate(centred_gram.split(height)):
        strip = (rows + bias).add_(bias.narrow(0, index * height, len(rows)).unsqueeze(1))
        strip.diagonal(index * height).fill_(-torch.inf)
        yield strip


def _measure_summary(summary: Summary) -> Values:
    tally, moments = summary.tally, summary.moments
    values = _spectra_of(moments.scatter / moments.count.clamp_min(1), moments.mean)
    values |= {name: getattr(tally, name) for name in ("usable", "non_finite", "norms", "dead")}
    values["singular_values"] = torch.linalg.svdvals(moments.raw_factor)

    stack = Stack.of(summary.sample.rows)
    sums, count = _pairs.kernel_sums(stack, _T), stack.count
    values["uniformity"] = _pairs.log_mean(sums, count)
    row_variance = ((_spectra.shares(sums) * count - 1).square() * stack.usable).sum() / count
    # The squared kernel is the kernel at 2t, and a few rows give its variance well enough.
    few = next(stack.runs(_ROWS_FOR_KERNEL_VARIANCE))
    first, second = (_pairs.log_mean(_pairs.kernel_sums(few, t), few.count) for t in (_T, 2 * _T))
    values["kernel_moments"] = torch.stack([row_variance, (second - 2 * first).expm1(), count])
    return values


def _counts(stack: Stack) -> Values:
    width = max(lines_in_a_block(stack.lengths, len(stack)), 128)
    return {
        "usable": stack.usable.sum(),
        "non_finite": stack.finite.logical_not().sum(),
        "norms": stack.norms.sum(),
        "dead": torch.stack([RowCounts.of(z, stack).dead for z in stack.columns(width)]).sum(),
    }


def _spectra_of(covariance: Tensor, mean: Tensor) -> Values:
    """Return ‖μ‖² and the centred and uncentred spectra. `covariance` is overwritten."""
    mean_square = mean.square().sum()
    if devices.is_host(mean.device) and len(mean) >= tridiagonal.SMALLEST_SIDE:
        centred, spectrum = tridiagonal.both_spectra(covariance, mean)
        centred = _spectra.denoised(centred, _spectra.POINT_VARIANCE * mean_square)
        spectrum = _spectra.denoised(spectrum)
    else:
        centred = _spectra.covariance_eigenvalues(covariance, mean)
        spectrum = _spectra.eigenvalues(covariance.addr_(mean, mean))
    return {"mean_square": mean_square, "centred": centred, "spectrum": spectrum}
