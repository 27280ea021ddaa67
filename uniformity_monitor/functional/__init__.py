"""The metrics as differentiable functions: an N×d tensor in, a 0-d tensor out.

Results are float64 for float64 input and float32 otherwise, and autocast does not change them.
On the sphere, zero rows are left out. A non-finite input gives NaN, in value and gradient.
"""

from uniformity_monitor.functional._core import (
    active_dims,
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
from uniformity_monitor.functional._gaussian import bhattacharyya, gaussian_kl, total_correlation
from uniformity_monitor.functional._quality import (
    distinct_rows,
    knn_accuracy,
    mean_cosine,
    mean_norm,
    modality_gap,
    row_perplexity,
    view_retrieval,
)
from uniformity_monitor.functional._ranks import alpha_req, lidar, stable_rank

__all__ = [
    "active_dims",
    "alignment",
    "alpha_req",
    "bhattacharyya",
    "dims_95",
    "distinct_rows",
    "effective_rank",
    "gaussian_kl",
    "isoscore",
    "knn_accuracy",
    "lidar",
    "mean_cosine",
    "mean_norm",
    "modality_gap",
    "rankme",
    "row_perplexity",
    "spread",
    "stable_rank",
    "total_correlation",
    "uniformity",
    "view_retrieval",
    "von_neumann_entropy",
    "wasserstein_uniformity",
]
