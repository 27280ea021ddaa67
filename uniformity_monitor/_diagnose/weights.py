"""Measure the size of the trainable weights, and describe the loss object."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from uniformity_monitor._record.start import Weights
from uniformity_monitor._torch._compat import is_ordinary

_MOST_SETTINGS, _MOST_LOSSES = 6, 3
_ADAPTERS = 0.1


def weights_of(model: nn.Module) -> Weights | None:
    """Measure the trainable matrices only, since biases and scales start at 0 and 1 anyway."""
    trained = (w.detach() for w in model.parameters() if w.requires_grad and w.ndim > 1)
    matrices = [w for w in trained if w.is_floating_point() and is_ordinary(w) and w.numel()]
    if not matrices:
        return None
    with torch.autocast(matrices[0].device.type, enabled=False):
        norms = [
            torch.linalg.vector_norm(w, dtype=torch.promote_types(w.dtype, torch.float32))
            for w in matrices
        ]
        norm = math.hypot(
            *torch.stack([each.float().to(norms[0].device) for each in norms]).tolist()
        )
    count = sum(w.numel() for w in matrices)
    frozen = sum(w.numel() for w in model.parameters() if not w.requires_grad)
    return Weights(norm if math.isfinite(norm) else None, count, count < _ADAPTERS * frozen)


def describe_loss(stated: Any, model: nn.Module) -> str:
    """Return each loss's class and settings. `stated` is the adapter's loss or dict of losses."""
    holders = list(stated.values()) if isinstance(stated, Mapping) else [stated or model]
    parts = (
        m for each in holders for m in (each.modules() if isinstance(each, nn.Module) else [each])
    )
    losses = [m for m in parts if m is not model and "loss" in type(m).__name__.lower()]
    return " and ".join(list(dict.fromkeys(map(_as_written, losses)))[:_MOST_LOSSES])


def _as_written(loss: object) -> str:
    settings = [f"{name}={value}" for name, value in _settings(getattr(loss, "__dict__", {}))]
    return f"{type(loss).__name__}({', '.join(settings[:_MOST_SETTINGS])})"


def _settings(attributes: Mapping[str, Any]) -> Iterable[tuple[str, str]]:
    for name, value in attributes.items():
        if name.startswith("_") or name == "training":
            continue
        if isinstance(value, int | float):
            yield name, f"{value:.4g}" if isinstance(value, float) else str(value)
        elif isinstance(value, str) or hasattr(value, "__name__"):
            yield name, str(getattr(value, "__name__", value))[:40]
