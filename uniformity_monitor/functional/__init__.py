"""The metrics as differentiable functions: an N×d tensor in, a 0-d tensor out.

Results are float64 for float64 input and float32 otherwise, and autocast does not change them.
On the sphere, zero rows are left out. A non-finite input gives NaN, in value and gradient.
"""

from uniformity_monitor.functional._core import (
    alignment,
    dims_95,
    effective_rank,
    isoscore,
    rankme,
    spread,
    uniformity,
    von_neumann_entropy,
    wasserstein_uniformity,
)

__all__ = [
    "alignment",
    "dims_95",
    "effective_rank",
    "isoscore",
    "rankme",
    "spread",
    "uniformity",
    "von_neumann_entropy",
    "wasserstein_uniformity",
]
