"""`active_dims` on rows whose number of directions is known by construction."""

from dataclasses import replace

import pytest
import torch

from uniformity_monitor import analyze
from uniformity_monitor import functional as F
from uniformity_monitor._core.metric_table import directions_used
from uniformity_monitor._measure.analysis import summarise
from uniformity_monitor._measure.statistics import Statistics

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def rows(n, dim, rank, offset=0.0):
    """Rows that vary in `rank` directions, around a mean of length `offset` in one of them."""
    generator = torch.Generator().manual_seed(0)
    basis = torch.linalg.qr(torch.randn(dim, dim, generator=generator).double()).Q[:rank]
    z = torch.randn(n, rank, generator=generator).double() / rank**0.5
    return z @ basis + offset * basis[0]


def counts(z):
    streamed = Statistics(capacity=16)
    for batch in z.split(50):
        streamed.add(batch)
    reports = analyze(z), summarise(streamed)
    return {int(F.active_dims(z)), *(report.metrics["active_dims"] for report in reports)}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("n", "dim", "rank", "expected"),
    [(400, 64, 64, 64), (400, 64, 12, 12), (30, 128, 128, 29), (30, 128, 5, 5)],
)
def test_the_count_is_the_rank(n, dim, rank, expected, dtype):
    assert counts(rows(n, dim, rank).to(dtype)) == {expected}


@pytest.mark.parametrize(("size", "expected"), [(0.012, 17), (0.008, 16)])
def test_a_direction_counts_from_one_percent_of_the_root_mean_square(size, expected):
    sizes = torch.tensor([2.0] * 16 + [size] + [0.0] * 47)  # The root mean square is 1.
    z = torch.cat([sizes.diag(), -sizes.diag()]) + 5
    assert F.active_dims(z, normalize=False) == expected


def test_rounding_around_a_large_mean_adds_few_directions():
    z = rows(400, 64, 8, offset=20).bfloat16()
    assert max(counts(z)) <= 12
    assert min(counts(z.float())) > 40  # The dtype no longer says that this is rounding.


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_point_has_no_direction_whatever_the_lengths_of_its_rows(dtype):
    lengths = torch.linspace(1, 3, 200).double().unsqueeze(1)
    assert counts((lengths * rows(1, 32, 32)).to(dtype)) == {0}


def test_rows_that_are_zero_or_not_finite_are_left_out():
    z = rows(20, 64, 64)
    z[:3] = 0
    assert counts(z) == {16}
    z[3] = torch.nan
    assert analyze(z).metrics["active_dims"] == 15
    assert F.active_dims(z).isnan()
    nothing = analyze(z[:4])
    assert (nothing.metrics["active_dims"], directions_used(nothing)) == (0, "")


def test_the_wording_says_when_the_samples_limit_the_count():
    report = analyze(rows(400, 64, 12))
    assert directions_used(report) == "uses 12 of 64 directions"
    limited = "uses 12 of the 29 directions that 30 samples can show (the width is 64)"
    assert directions_used(analyze(rows(30, 64, 12))) == limited
    repeated = analyze(rows(30, 64, 12).repeat(9, 1))
    assert directions_used(repeated) == limited.replace("samples", "different samples")
    assert directions_used(analyze(torch.ones(400, 64))) == "uses 0 of 64 directions"
    assert directions_used(replace(report, metrics={"spread": 1})) == ""
