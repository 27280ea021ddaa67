"""The things that an alert tells the user to check. Measuring the cause is a diagnosis's job."""

from collections.abc import Mapping, Sequence
from typing import Literal

from uniformity_monitor.rules._episodes import Finding

SUBTRACT_MEAN = (
    "The embeddings still differ, so subtract their mean before you compare them by cosine"
)

CHECK_THE_KL_TERM = ("the KL term's weight, and that both terms are summed over the same axes",)
CHECK_THE_MEAN = ("that you subtract their mean before you compare the embeddings by cosine",)
CHECK_FOR_DEAD_UNITS = ("a last ReLU whose units have died", "empty inputs")
CHECK_THE_ORDER = ("that the labels or second views are in the order of their samples",)

USUAL_ADVICE: Mapping[str, tuple[str, ...]] = {
    "complete_collapse": ("that the part of the loss that keeps samples apart gets a gradient",),
    "dimensional_collapse": (
        "the learning rate, and any stop-gradient, predictor or covariance term",
    ),
    "unused_directions": (
        "whether a narrower layer, few classes or simple inputs explain it, as in many projectors",
        "the weight decay, dead units, and the loss's term against collapse",
    ),
    "degraded": ("whether the held-out samples are of the task that you train for",),
    "misalignment": (
        "that both views are of one sample, and that augmentation leaves its content",
    ),
    "non_finite": ("where the NaN first appears: in an input, the loss or a weight",),
}


def with_advice(
    severity: Literal["warning", "critical"], facts: str, to_check: Sequence[str], checks: int = 1
) -> Finding:
    """Return a finding whose message is the facts, followed by the things to check."""
    if not to_check:
        return Finding(severity, facts, checks)
    advice = f"To check: {'; '.join(to_check)}."
    return Finding(severity, f"{facts} {advice}", checks, advice=advice)


def facts_of(finding: Finding) -> str:
    """Return the finding's message without its advice."""
    return finding.message.removesuffix(f" {finding.advice}")
