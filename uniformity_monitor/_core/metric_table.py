"""Every metric of a report: what it needs, which direction is better, and how it is worded."""

from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from uniformity_monitor._core.measurement import Measurement


@dataclass(frozen=True)
class MetricInfo:
    label: str
    better: Literal["higher", "lower"] | None
    needs: Literal[
        "rows",
        "two views",
        "labels",
        "a pair",
        "groups",
        "tokens",
        "a sample",
        "odd batches",
        "training",
    ] = "rows"
    """What the metric needs. "a sample" applies only if there are too many rows to keep."""
    on_request: bool = False
    """Whether `extra_metrics=` must ask for it. If so, `functional` has a function of its name."""
    headline: int = 0
    """Its position, from 1, among the metrics that a table of runs shows, or 0 if not shown."""
    reading: str = ""
    """How to read its curve, if `better` says too little. A headline metric then gets a chart."""
    ranks_runs: bool = False

    @property
    def title(self) -> str:
        return self.label[0].upper() + self.label[1:]

    @property
    def chart_title(self) -> str:
        reading = self.reading or (self.better and f"{self.better} is better")
        return f"{self.title} ({reading})" if reading else self.title


BALANCED = "knn_balanced_accuracy"
LOST_STEPS = "lost_steps"
"""The share of the training batches since the last check whose loss was not finite."""

TRAINING_LOSS = "training_loss"
"""In `reference`: the median loss of the last training batches before a check."""

_SPREAD_OUT = "lower is more spread out"

METRICS = {
    "uniformity": MetricInfo(
        "uniformity", "lower", headline=3, reading=_SPREAD_OUT, ranks_runs=True
    ),
    "uniformity_stderr": MetricInfo("standard error of uniformity", None, "a sample"),
    "alignment": MetricInfo(
        "alignment", "lower", "two views", headline=5, reading="lower is closer views"
    ),
    "wasserstein": MetricInfo("W₂", "lower", headline=4, reading=_SPREAD_OUT, ranks_runs=True),
    "vne": MetricInfo("von Neumann entropy", "higher"),
    "effective_rank": MetricInfo(
        "effective rank", "higher", headline=1, reading="1 is collapsed", ranks_runs=True
    ),
    "centred_effective_rank": MetricInfo("centred effective rank", "higher"),
    "rankme": MetricInfo("RankMe", "higher", headline=2, ranks_runs=True),
    "spread": MetricInfo("spread", "higher", headline=6, reading="0 is one point"),
    "isoscore": MetricInfo("IsoScore", "higher"),
    "dims_95": MetricInfo("dimensions for 95% of the variance", "higher"),
    "active_dims": MetricInfo("active dimensions", "higher"),
    "dead_dims": MetricInfo("dead dimensions", "lower"),
    "zero_rows": MetricInfo("zero rows", "lower"),
    "non_finite_rows": MetricInfo("non-finite rows", "lower"),
    "view_retrieval": MetricInfo("view retrieval", "higher", "two views", ranks_runs=True),
    "knn_accuracy": MetricInfo("kNN accuracy", "higher", "labels", ranks_runs=True),
    BALANCED: MetricInfo("balanced kNN accuracy", "higher", "labels", ranks_runs=True),
    "pair_retrieval": MetricInfo("pair retrieval", "higher", "a pair"),
    "modality_gap": MetricInfo("modality gap", None, "a pair"),
    "mean_cosine": MetricInfo("mean cosine", "lower"),
    "mean_norm": MetricInfo("mean norm", None),
    "distinct_rows": MetricInfo("distinct rows", "higher"),
    "row_perplexity": MetricInfo("row perplexity", "higher"),
    "clump_share": MetricInfo("share of the largest clump", "lower"),
    "point_share": MetricInfo("share of the commonest vector", "lower"),
    "worst_group_spread": MetricInfo("worst group's spread", "higher", "groups"),
    "worst_group_rank": MetricInfo("worst group's rank", "higher", "groups"),
    "worst_group_quality": MetricInfo("worst group's quality", "higher", "groups"),
    "token_spread": MetricInfo("spread of a sample's tokens", "higher", "tokens"),
    "token_dependence": MetricInfo("tokens' dependence on the sample", "higher", "tokens"),
    "skipped_batches": MetricInfo("skipped batches", "lower", "odd batches"),
    LOST_STEPS: MetricInfo("share of steps without a finite loss", "lower", "odd batches"),
    TRAINING_LOSS: MetricInfo(
        "training loss", "lower", "training", reading="it can fall in a collapse"
    ),
    "alpha_req": MetricInfo("α-ReQ", None, on_request=True),
    "bhattacharyya": MetricInfo("Bhattacharyya distance", "lower", on_request=True),
    "gaussian_kl": MetricInfo("KL divergence", "lower", on_request=True),
    "lidar": MetricInfo("LiDAR", "higher", "two views", on_request=True),
    "stable_rank": MetricInfo("stable rank", "higher", on_request=True),
    "total_correlation": MetricInfo("total correlation", "lower", on_request=True),
}

EXACT_ROWS = 16_384
"""Up to this many rows are all kept, and uniformity is exact."""

WEIGHT_SPIKE = "weight_spike"
"""In a baseline's `reference`: about 1 if the weights are still randomly initialised."""

PAIRS = "pairs"
"""In `reference`: how many samples retrieval was measured on, if only some had a partner."""

BALANCED_ROWS = "balanced_rows"
"""In `reference`: how many rows in equal classes would make balanced accuracy as precise."""

REST_CLUMPED = "clump_share_elsewhere"
"""In `reference`: the share of the rows outside the largest clump that are near a typical row."""

TIGHT_CLUMP = "tight_clump_share"
"""In `reference`: as `clump_share`, within a radius that is a third as large."""

DIFFERENT_INPUTS = "different_inputs"
"""In `reference`: the number of different inputs, if the rows' inputs are known."""

WARNS_ONLY = "warns_only"
"""In `reference`: 1 for a further layer that `stop_on_collapse` does not name."""
ALLOWED_DIMS = "allowed_dims"
"""In `reference`: the most directions that the architecture allows, if the task needs them all."""
LAYER_ID = "layer_id"
"""In `reference`: a hash of the tensor that was found. It changes if training moves to another."""
SAVED_ROWS = "saved_rows"
"""In `reference`: 1 if the rows were given to `analyze` or `inspect`, so their layer is unknown."""
ROLLED_BACK = "rolled_back"
"""In `reference`: 1 if a rollback has undone the weights of this check, so that rules skip it."""
RESTORED = "restored"
"""In `reference`: 1 in the report that a rollback repeats, for the weights that it put back."""

# The evidence about training, which a monitor adds to `reference` where it could measure it.
NEEDED_DIMS = "needed_dims"
"""How many directions the loss needs."""
SUPERVISED = "supervised"
"""1 if the loss reads labels or targets that the model does not get."""
COMPARES = "compares_embeddings"
"""1 if the loss compares embeddings with each other, and 0 if it only scores a head's output."""
IGNORES_MEAN, IGNORES_SCALE = "ignores_mean", "ignores_scale"
"""1 if the loss stays the same when all embeddings are shifted, or when they are scaled."""
LATENT_DIMS = "latent_dims"
"""The width of the code that the step draws from a learnt Gaussian, as a VAE does."""
OF_THE_LOSS = (NEEDED_DIMS, SUPERVISED, COMPARES, IGNORES_MEAN, IGNORES_SCALE, LATENT_DIMS)
BATCHNORM = "batchnorm"
"""1 if training has updated a BatchNorm's running statistics since the check before."""
LR_RISING = "lr_rising"
"""1 if the learning rate is still warming up."""
TRAIN_MODE_SPREAD, TRAIN_MODE_RANK = "train_mode_spread", "train_mode_rank"
"""The spread and the centred effective rank when BatchNorm uses each batch's own statistics."""
CLASSES = "classes"
"""How many different labels the sample holds."""

BACKBONE = "backbone"
"""The name of the layer that feeds the projector."""
ON_REQUEST = tuple(name for name, info in METRICS.items() if info.on_request)
HEADLINES = {
    name: info
    for name, info in sorted(METRICS.items(), key=lambda item: item[1].headline)
    if info.headline
}
CHARTED = {name: info for name, info in HEADLINES.items() if info.reading}


_Report = TypeVar("_Report", bound=Measurement)


def with_loss_as_a_metric(report: _Report) -> _Report:
    """Return the report as curves and tables show it, with the training loss among its metrics."""
    if TRAINING_LOSS not in report.reference:
        return report
    return replace(
        report, metrics={**report.metrics, TRAINING_LOSS: report.reference[TRAINING_LOSS]}
    )


def is_joint(report: Measurement) -> bool:
    """Return whether the report is of a pair of towers, and so has no spectrum and few metrics."""
    return "modality_gap" in report.metrics


def warns_only(report: Measurement) -> bool:
    """Return whether the report is of a further layer, whose alerts are never critical."""
    return bool(report.reference.get(WARNS_ONLY))


def different_rows(report: Measurement) -> int:
    """Return how many different samples a report rests on. Repeats add no direction."""
    # Equal embeddings of different inputs are the model's doing, so known inputs come first.
    if DIFFERENT_INPUTS in report.reference:
        return int(report.reference.get("distinct_rows", report.n_samples))
    return int(report.metrics.get("distinct_rows", report.n_samples))


def directions_used(report: Measurement) -> str:
    """Return "uses 405 of 512 directions", or "" if the report has no such count."""
    if "active_dims" not in report.metrics or not report.n_samples:
        return ""
    used, different = int(report.metrics["active_dims"]), different_rows(report)
    # Dropout can make equal inputs differ, and one point is a collapse rather than a small sample.
    samples = different if 0 < used < different else report.n_samples
    if samples > report.dim:
        return f"uses {used:,} of {report.dim:,} direction{'s' * (report.dim != 1)}"
    kind = "different " * (samples < report.n_samples) + "sample" + "s" * (samples != 1)
    return (
        f"uses {used:,} of the {samples - 1:,} direction{'s' * (samples != 2)} that {samples:,} "
        f"{kind} can show (the width is {report.dim:,})"
    )
