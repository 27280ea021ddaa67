"""The models and their faults. The `tune` half is for development, and `test` gives figures."""

from dataclasses import dataclass
from functools import partial

from benchmarks.detection.run import Run

FAULTS = {
    "spike": "The scheduler multiplies the learning rate from 40% of the run on.",
    "peak": "The peak of a scheduler's warm-up and cosine decay is too high.",
    "warm-up": "A hand-written warm-up goes too high.",
    "nan": "Two batches hold a NaN.",
    "overflow": "Training is in float16, and one batch is 100,000 times too large.",
}
_WITHOUT_FLOAT16 = tuple(fault for fault in FAULTS if fault != "overflow")
"""A CPU is too slow in float16 for the larger networks."""

_fine_tune = partial(Run, steps=80, check_every=5)
MODELS = {
    "tune": [
        Run("simclr"),
        Run("classifier", "conv", batchnorm=False, optimiser="sgd", labels=True),
        Run("simclr", batchnorm=False),
        Run("classifier", "vit", labels=True),
        Run("multilabel", batchnorm=False),
        Run("simclr", "conv", batchnorm=False, seed=1),
        Run("byol", seed=1),
        Run("vicreg", "deep", optimiser="sgd", rate=0.02, seed=1),
        Run("barlow", "vit", seed=1),
        Run("supcon", "deep", batchnorm=False, labels=True, seed=1),
        _fine_tune("contrastive", "minilm", rate=5e-5, temperature=0.05),
    ],
    "test": [
        Run("align_uniform", "conv", seed=2),
        Run("simsiam", optimiser="sgd", seed=2),
        Run("vicreg", batchnorm=False, seed=2),
        Run("simclr", "vit", seed=2),
        Run("triplet", "deep", labels=True, seed=2),
        Run("supcon", "conv", batchnorm=False, labels=True, seed=2),
        Run("classifier", batchnorm=False, optimiser="sgd", classes=5, seed=2),
        Run("regression", "conv", classes=4, seed=2),
        _fine_tune("triplet", "minilm", rate=5e-5, seed=2),
        _fine_tune("classifier", "minilm", rate=1e-4, classes=8, labels=True, seed=2),
        _fine_tune("classifier", "resnet", rate=5e-4, classes=10, labels=True, seed=2),
    ],
}


@dataclass(frozen=True)
class Case:
    run: Run
    fault: str
    is_twin: bool = False
    """A twin has the same schedule and precision, without the fault."""

    @property
    def factor(self) -> float:
        """How many times too high the faulty learning rate is."""
        return 1 if self.is_twin else 100 if self.run.is_finetune else 300

    def __str__(self) -> str:
        plain = "" if self.run.batchnorm else " without BatchNorm"
        return f"{self.run.method} {self.run.encoder}{plain}, {self.fault}"


def cases_of(half: str) -> list[Case]:
    return [
        Case(run, fault)
        for run in MODELS[half]
        for fault in (FAULTS if run.encoder in ("mlp", "deep") else _WITHOUT_FLOAT16)
    ]
