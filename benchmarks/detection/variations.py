"""The sound settings and the faults that a run from scratch can have."""

from collections.abc import Mapping
from typing import Any

from benchmarks.detection.run import GUARDS, Run

Settings = Mapping[str, Any]
Fault = tuple[str, float]
"""A fault, and the share of the run that passes before it begins."""

_OPTIMISATION: tuple[Settings, ...] = (
    {"warmup_steps": 150},
    {"warmup_steps": 200, "warmup_power": 3},
    {"optimiser": "sgd"},
    {"warmup_steps": 30, "schedule": "cosine"},
    {"schedule": "restarts"},
    {"schedule": "drop"},
    {"steps": 100, "check_every": 4},
)
_NETWORKS: tuple[Settings, ...] = (
    {"batchnorm": False},
    {"batchnorm_momentum": 0.01},
    {"encoder": "conv"},
    {"encoder": "deep", "batchnorm": False, "warmup_steps": 100},
    {"encoder": "vit", "warmup_steps": 30},
    {"encoder": "vit_layerscale", "warmup_steps": 100},
)
_ANY_NETWORK = (*_OPTIMISATION, *_NETWORKS)
_CLASSES: tuple[Settings, ...] = ({"classes": 2}, {"classes": 3}, {"skewed": True})
_VIEWS: tuple[Settings, ...] = ({"views": 1}, {"harder_views": True}, {"groups": True})
_WIDTHS: tuple[Settings, ...] = ({"dim": 8}, {"dim": 256})

_SOUND: Mapping[str, tuple[Settings, ...]] = {
    "self-supervised": (*_ANY_NETWORK, *_VIEWS, *_WIDTHS, {"views": 1, "warmup_steps": 150}),
    "high rank": ({"views": 1}, {"warmup_steps": 100}, {"schedule": "cosine"}),
    "classifier": (*_ANY_NETWORK, *_CLASSES, {"groups": True}, {"weight_decay": 0.5}),
    "multilabel": (*_ANY_NETWORK, {"skewed": True}, {"groups": True}),
    "regression": (*_ANY_NETWORK, {"classes": 3}, {"classes": 8}, {"weight_decay": 0.5}),
    "metric learning": (*_ANY_NETWORK, *_CLASSES, *_WIDTHS, {"groups": True}),
    "VAE": (*_OPTIMISATION, *_NETWORKS[:2], {"dim": 4}, {"dim": 64}),
    "recommender": (*_OPTIMISATION, {"dim": 8}, {"dim": 128}, {"skewed": True}),
}

_OF_THE_OPTIMISER: tuple[Fault, ...] = (
    ("high_rate", 0),
    ("high_rate", 0.4),
    ("raised_rate", 0),
    ("high_decay", 0),
    ("high_decay", 0.4),
    ("raised_decay", 0),
    ("divergence", 0.5),
)


def sound_settings(run: Run) -> tuple[Settings, ...]:
    """Return the ways in which users vary a run like this one, none of them a mistake."""
    return _SOUND.get(run.method) or _SOUND[run.kind]


def own_faults(run: Run) -> list[Fault]:
    """Return the faults that remove what keeps this method from collapsing."""
    if run.kind == "VAE":
        return [("high_kl_weight", 0), ("very_high_kl_weight", 0), ("very_high_kl_weight", 0.3)]
    has_negatives = run.kind in ("metric learning", "recommender")
    guards = GUARDS.get(run.method, ("no_negatives",) * has_negatives)
    return [(guard, start) for guard in guards for start in (0, 0.3)]


def common_faults(run: Run) -> list[Fault]:
    """Return the faults of the optimiser and of the data."""
    return [*_OF_THE_OPTIMISER, *[("mispaired", 0), ("mispaired", 0.3)] * (run.kind != "VAE")]
