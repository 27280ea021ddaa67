"""The linear probe that scores a network trained from scratch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_FOLDS, _LABELLED_ROWS, _RIDGE = 8, 256, 0.1


def accuracy(features: Tensor, labels: Tensor) -> float:
    def correct(predicted: Tensor, true: Tensor) -> Tensor:
        return (predicted.argmax(1) == true.argmax(1)).double().mean()

    return _probe(features, F.one_hot(labels), correct)


def explained_variance(features: Tensor, targets: Tensor) -> float:
    def explained(predicted: Tensor, true: Tensor) -> Tensor:
        return (1 - F.mse_loss(predicted, true) / true.var(0).mean()).clamp_min(0)

    return _probe(features, targets, explained)


def _probe(features: Tensor, targets: Tensor, grade: Callable[[Tensor, Tensor], Tensor]) -> float:
    """Fit a ridge regression to each fold of a few rows, and grade it on all the other rows."""
    z, y = features.double().nan_to_num(0, 0, 0), targets.double()
    # Standardised features lose nothing to a small scale or a large mean.
    z = (z - z.mean(0)) / z.std(0).clamp_min(1e-30)
    penalty, grades = _RIDGE * _LABELLED_ROWS * torch.eye(z.shape[1]), []
    for fold in range(_FOLDS):
        known = torch.arange(len(z)) // _LABELLED_ROWS == fold
        mean = y[known].mean(0)
        weights = torch.linalg.solve(
            z[known].T @ z[known] + penalty, z[known].T @ (y[known] - mean)
        )
        grades.append(grade(z[~known] @ weights + mean, y[~known]))
    return float(torch.stack(grades).mean())
