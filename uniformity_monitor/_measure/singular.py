"""The raw rows' singular values for RankMe, computed from Gram matrices instead of an SVD."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from uniformity_monitor.functional import _spectra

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
