"""Both spectra of a report from one reduction to tridiagonal form, on the host.

Reflect the mean onto the first axis, which the reduction leaves in place. Σ and ρ = Σ + μμᵀ then
differ in their first entry alone. torch does not offer the reduction, so SciPy makes it.
"""

import math

import torch
from torch import Tensor

SMALLEST_SIDE = 1024
"""Below this width, SciPy's idle threads slow torch's by more than the reduction saves."""


def both_spectra(covariance: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ascending eigenvalues of Σ and of ρ. `covariance` is overwritten."""
    from scipy.linalg import lapack

    length = float(torch.linalg.vector_norm(mean))
    if length:
        normal = mean / length
        normal[0] += math.copysign(1, normal[0])
        normal /= torch.linalg.vector_norm(normal)
        image = covariance @ normal
        image -= (normal @ image) * normal
        covariance.addr_(normal, image, alpha=-2).addr_(image, normal, alpha=-2)
    work = int(lapack.dsytrd_lwork(len(mean), lower=True)[0])
    reduced = lapack.dsytrd(covariance.numpy().T, lower=True, lwork=work, overwrite_a=True)
    diagonal, beside = reduced[1:3]
    centred, failed = lapack.dsterf(diagonal, beside)
    diagonal[0] += length**2
    spectrum, failed_too = lapack.dsterf(diagonal, beside)
    if failed or failed_too:
        raise RuntimeError("The eigensolver did not converge.")
    return torch.from_numpy(centred), torch.from_numpy(spectrum)
