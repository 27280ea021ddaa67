"""The fine-tunes, and the cut-offs that label each by its task score, never by its recipe."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.detection.store import run_name

TEXT = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "e5": "intfloat/e5-small-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
}
IMAGES = {"resnet": "timm/resnet18.a1_in1k", "dinov2": "facebook/dinov2-small"}
TUNING_ENCODERS = ("minilm", "resnet")

STEPS, CHECK_EVERY = 96, 8
GOOD, LOST = 0.95, 0.75
"""The share of the pretrained encoder's task score, above chance, that a run ends with."""


@dataclass(frozen=True)
class Run:
    """One fine-tune. `fault` is applied from step `fault_step`."""

    encoder: str
    loss: str
    rate: float
    classes: int = 0
    """If set, the task is to tell so many classes apart, and the monitor gets labels."""
    narrow: bool = False
    temperature: float = 0.05
    warmup_steps: int = 0
    fault: str = ""
    fault_step: int = 0

    @property
    def name(self) -> str:
        return run_name(self)

    @property
    def split(self) -> str:
        return "tune" if self.encoder in TUNING_ENCODERS else "test"


def label(task_scores: Sequence[float]) -> str:
    """Return "good", "lost" or "between". The first score is the pretrained encoder's."""
    kept = task_scores[-1] / task_scores[0]
    return "good" if kept >= GOOD else "lost" if kept <= LOST else "between"


def onset(task_scores: Sequence[float]) -> int:
    """Return the check, counted from 0, from which a lost run's task score stayed lost."""
    baseline, *scores = task_scores
    fine = [check for check, score in enumerate(scores) if score > LOST * baseline]
    return fine[-1] + 1 if fine else 0


def _text_runs(encoder: str) -> list[Run]:
    return [
        Run(encoder, "contrastive", 2e-5),
        Run(encoder, "contrastive", 2e-3),
        Run(encoder, "classify", 1e-4, classes=3, warmup_steps=24),
        Run(encoder, "contrastive", 3e-4, temperature=1.0),
        Run(encoder, "contrastive", 5e-5, narrow=True),
        Run(encoder, "positives", 2e-4),
        Run(encoder, "contrastive", 1e-4, warmup_steps=32),
        Run(encoder, "contrastive", 2e-4, fault="mispaired", fault_step=32),
        Run(encoder, "classify", 1e-4, classes=2),
        Run(encoder, "classify", 4e-3, classes=8),
        Run(encoder, "triplet", 2e-5),
        Run(encoder, "hard_triplet", 1e-3),
        Run(encoder, "classify", 5e-5, classes=8),
        Run(encoder, "contrastive", 3e-5, fault="rate_spike", fault_step=40),
    ]


def _image_runs(encoder: str, rate: float) -> list[Run]:
    """`rate` is a usual one for the encoder."""
    return [
        Run(encoder, "contrastive", rate, temperature=0.2),
        Run(encoder, "positives", 5 * rate),
        Run(encoder, "classify", rate, classes=3, warmup_steps=24),
        Run(encoder, "classify", 300 * rate, classes=10),
        Run(encoder, "classify", rate, classes=10),
        Run(encoder, "contrastive", 5 * rate, temperature=0.2, fault="mispaired", fault_step=32),
        Run(encoder, "classify", rate, classes=2),
        Run(encoder, "hard_triplet", 30 * rate),
        Run(encoder, "contrastive", 2 * rate, classes=10, temperature=0.2, warmup_steps=32),
        Run(encoder, "classify", rate, classes=10, fault="rate_spike", fault_step=40),
        Run(encoder, "contrastive", rate, temperature=0.2, narrow=True),
        Run(encoder, "contrastive", 300 * rate, temperature=0.2),
    ]


RUNS = [
    *_text_runs("minilm"),
    *_image_runs("resnet", 3e-4),
    *_image_runs("dinov2", 1e-5),
    *_text_runs("e5"),
    *_text_runs("distilbert"),
]
