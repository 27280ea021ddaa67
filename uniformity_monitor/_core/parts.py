"""A report's measurements of each group and each class of samples."""

from dataclasses import dataclass

FEWEST_IN_A_GROUP = 8
"""Fewer distinct samples than this have no meaningful spread or rank."""


@dataclass(frozen=True)
class Group:
    """One group of a check's samples, such as a language.

    Attributes:
        name: The value that `groups=` gave, as text.
        n_samples: Its usable rows. Equal inputs count once.
        spread: 1 minus the mean cosine between its rows.
        rank: How many directions it varies in, as the participation ratio of its covariance.
        quality: Its rows' kNN accuracy, or else their view retrieval, among all the rows.

    A value is None where it was not measured, as for a group of under 8 samples.
    """

    name: str
    n_samples: int
    spread: float | None = None
    rank: float | None = None
    quality: float | None = None


@dataclass(frozen=True)
class Recall:
    """The share of one class's rows whose neighbours vote for it."""

    label: int
    n_samples: int
    value: float
