"""Inputs that break other implementations, and the metrics as functions."""

from contextlib import contextmanager

import torch

from tests.models import rows
from uniformity_monitor import functional as F

FUNCTIONS = {
    "uniformity": F.uniformity,
    "wasserstein": F.wasserstein_uniformity,
    "vne": F.von_neumann_entropy,
    "effective_rank": F.effective_rank,
    "rankme": F.rankme,
    "spread": F.spread,
    "isoscore": F.isoscore,
    "dims_95": F.dims_95,
    "active_dims": F.active_dims,
}


def by_function(z):
    return {name: function(z).item() for name, function in FUNCTIONS.items()}


def zeroed(n, d, share):
    z = rows(n, width=d)
    z[:, d - round(d * share) :] = 0
    return z


def falling(n, d, dtype=torch.float32):
    side = min(n, d)
    sizes = torch.logspace(0, -12, side, dtype=dtype)
    return (rows(n, width=side).to(dtype) * sizes) @ rows(side, 1, width=d).to(dtype)


INPUTS = {
    "tall": lambda: rows(1700, width=24) + 0.3,
    "wide": lambda: rows(300, width=700) + 0.1,
    "square": lambda: rows(64, width=64),
    "two rows": lambda: rows(2),
    "rows of unequal length": lambda: rows(200) * rows(200, 1, width=1).mul(4).exp(),
    "90% dead columns": lambda: zeroed(1000, 512, 0.9),
    "rank 4 in 512": lambda: rows(1000, width=4) @ rows(4, 1, width=512),
    "rank 4, wide": lambda: rows(200, width=4) @ rows(4, 1, width=512),
    "a few dead columns": lambda: zeroed(700, 200, 0.1),
    "a smooth fall to nothing": lambda: falling(900, 256),
    "a smooth fall, wide": lambda: falling(256, 900),
    "a smooth fall in float64": lambda: falling(600, 128, torch.float64),
    "one point and noise": lambda: rows(1, width=128) + 1e-4 * rows(1000, 1, width=128),
    "two tight clusters": lambda: rows(2, width=600).repeat(450, 1) + 1e-3 * rows(900, 1, 600),
    "fp16": lambda: (300 * rows(900, width=32)).half(),
    "bf16": lambda: rows(900, width=32).bfloat16(),
    "65,536 columns": lambda: rows(24, width=65_536),
}


@contextmanager
def cuda_matmul_precision(precision):
    backend = torch.backends.cuda.matmul
    before, backend.fp32_precision = backend.fp32_precision, precision
    try:
        yield
    finally:
        backend.fp32_precision = before
