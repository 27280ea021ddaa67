"""The table of metrics says what reports really hold."""

from tests.models import rows
from uniformity_monitor import analyze, functional
from uniformity_monitor._core.metric_table import EXACT_ROWS, METRICS, ON_REQUEST


def needing(*needs):
    return {name for name, info in METRICS.items() if info.needs in needs and not info.on_request}


def test_a_report_holds_the_metrics_whose_needs_are_met():
    assert analyze(rows()).metrics.keys() == needing("rows")
    assert analyze(rows(), rows(seed=1)).metrics.keys() == needing("rows", "two views")
    assert analyze(rows(), labels=[0, 1] * 48).metrics.keys() == needing("rows", "labels")
    assert analyze(rows(EXACT_ROWS + 1, width=2)).metrics.keys() == needing("rows", "a sample")


def test_metrics_on_request_are_public_functions():
    assert set(ON_REQUEST) <= set(functional.__all__)


def test_the_better_direction_is_away_from_a_collapse():
    z = rows(200)
    good, bad = analyze(z, z), analyze(1 + z * (z[0] > 1), 1 + z.flip(0) * (z[0] > 1))
    for name, value in good.metrics.items():
        gain = value - bad.metrics[name]
        assert gain * {"higher": 1, "lower": -1, None: 0}[METRICS[name].better] >= 0, name
