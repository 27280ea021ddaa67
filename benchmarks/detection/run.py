"""The settings of one training run."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

GUARDS = {
    "simclr": ("no_negatives",),
    "byol": ("no_predictor",),
    "simsiam": ("no_stop_gradient", "no_predictor"),
    "vicreg": ("no_variance", "no_covariance"),
    "barlow": ("no_redundancy",),
    "align_uniform": ("no_uniformity",),
    "wmse": ("no_whitening",),
    "swav": ("no_sinkhorn",),
    "dino": ("no_centring",),
}
"""Each self-supervised method, and the faults that remove one of its guards against collapse."""

TEXT = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "e5": "intfloat/e5-small-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
}
IMAGES = {"resnet": "timm/resnet18.a1_in1k", "dinov2": "facebook/dinov2-small"}

KINDS = {
    "self-supervised": tuple(GUARDS),
    "high rank": (),
    "classifier": ("classifier", "multilabel"),
    "regression": ("regression",),
    "metric learning": ("triplet", "batch_hard", "supcon", "margin_softmax"),
    "VAE": ("vae", "conv_vae"),
    "recommender": ("bpr", "in_batch_softmax"),
    "fine-tune": (),
}
"""Each kind of run, and the methods that belong to it whatever their other settings."""


@dataclass(frozen=True)
class Run:
    """One training run. `fault` applies to every step after `fault_step`."""

    method: str
    encoder: str = "mlp"
    """A network from scratch, or a key of `TEXT` or `IMAGES`."""
    batchnorm: bool = True
    batchnorm_momentum: float = 0.1
    dim: int = 128
    high_rank: bool = False
    """A wider network, larger batches and a loss that keeps many directions apart."""

    steps: int = 300
    check_every: int = 15
    optimiser: str = "adam"
    rate: float = 0.0
    """The peak learning rate. 0 takes the task's own."""
    warmup_steps: int = 0
    warmup_power: int = 1
    schedule: str = "constant"
    """After the warm-up: "constant", "cosine", "restarts" or "drop"."""
    weight_decay: float = 1e-4
    temperature: float = 0.2
    harder_views: bool = False
    """Whether the training views get harder in the second half of the run."""

    classes: int = 0
    """The number of classes or of regression targets. 0 takes the task's own."""
    skewed: bool = False
    """Whether a few classes or items are far more common than the rest."""
    narrow: bool = False
    """Whether a fine-tune's data come from one topic."""

    views: int = 2
    """The views in a held-out batch, for the methods that train on two."""
    labels: bool = False
    """Whether the held-out batches have labels."""
    groups: bool = False

    fault: str = ""
    fault_step: int = 0
    seed: int = 0

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}

    @property
    def name(self) -> str:
        rest = (f"{k}={v}" for k, v in self.settings.items() if k not in ("method", "encoder"))
        return " ".join([self.method, self.encoder, *rest])

    @property
    def is_finetune(self) -> bool:
        return self.encoder in TEXT or self.encoder in IMAGES

    @property
    def kind(self) -> str:
        if self.is_finetune:
            return "fine-tune"
        if self.high_rank:
            return "high rank"
        return next(kind for kind, methods in KINDS.items() if self.method in methods)

    @property
    def twin(self) -> Run:
        """The same run without its fault."""
        return replace(self, fault="", fault_step=0)

    def fault_at(self, step: int) -> str:
        """Return the fault that applies to a step, counted from 1, or ""."""
        return self.fault if step > self.fault_step else ""
