"""Wide reports on the host take both spectra from one reduction."""

import pytest
import torch

from tests.models import rows
from tests.naive import assert_matches
from uniformity_monitor import analyze
from uniformity_monitor._measure import tridiagonal

Z = rows(300, width=60)
KINDS = {
    "isotropic": Z,
    "a shared mean": Z + 5,
    "a mean along the first axis": Z - 9 * torch.eye(60)[0],
    "no mean": torch.cat([Z, -Z]),
    "rank 4": Z[:, :4] @ Z[:4],
    "dead columns": Z * (torch.arange(60) % 3 == 1),
    "nearly one point": Z[:1] + 1e-4 * Z,
}


@pytest.fixture(autouse=True)
def _at_any_width(monkeypatch):
    monkeypatch.setattr(tridiagonal, "SMALLEST_SIDE", 2)


@pytest.mark.parametrize("kind", KINDS)
def test_against_the_definitions(kind):
    assert_matches(analyze(KINDS[kind]).metrics, KINDS[kind])


def test_one_point_and_no_usable_row():
    point, nothing = (analyze(z).metrics for z in (Z[:1].repeat(300, 1), torch.zeros(300, 60)))
    assert (point["spread"], point["effective_rank"]) == (0, pytest.approx(1))
    assert (nothing["spread"], nothing["zero_rows"]) == (0, 300)
