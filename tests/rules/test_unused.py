"""The warning `unused_directions`, on saved rows and on a monitor's layers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner

from tests.rules.backbones import (
    BACKBONE,
    PRETRAINED,
    WIDTH,
    judge,
    of_a_layer,
    rows,
    status_alone,
)
from uniformity_monitor import Report, RepresentationMonitor, analyze
from uniformity_monitor._core.metric_table import ALLOWED_DIMS, DIFFERENT_INPUTS
from uniformity_monitor.cli import main
from uniformity_monitor.rules._against import alerts_against
from uniformity_monitor.rules._snapshot import diagnose

RULE = "unused_directions"
QUIET = [], "healthy"


def found(z, **options):
    return {name: finding.severity for name, finding in diagnose(analyze(z, **options))}


@pytest.mark.parametrize(("directions", "is_warned"), [(64, 0), (58, 0), (57, 1), (12, 1)])
def test_saved_rows_are_warned_from_a_tenth(directions, is_warned):
    assert found(rows(directions)) == ({RULE: "warning"} if is_warned else {})
    text = " ".join(str(Report.from_json(analyze(rows(directions)).to_json())).split())
    assert text.count(f"uses {directions} of 64 directions") == 1
    assert ("healthy" in text) != is_warned


@pytest.mark.parametrize("n", [64, 128, 129, 150])
def test_a_steep_spectrum_of_full_rank_is_not_warned_when_n_is_near_d(n):
    sizes = torch.arange(1, 129.0) ** -1.3  # The smallest is 1.8% of the root mean square.
    report = analyze(rows(128, n, 128) * sizes)
    assert RULE not in dict(diagnose(report))
    assert n != 128 or report.metrics["active_dims"] < 0.9 * 128


def test_few_samples_still_show_a_deep_loss():
    assert found(rows(20, n=48)) == {RULE: "warning"}


def test_repeated_rows_do_not_count_as_samples_unless_their_inputs_differ():
    z = rows(n=40).repeat(8, 1)
    assert RULE not in found(z)
    known = of_a_layer(z, BACKBONE | {DIFFERENT_INPUTS: len(z)})
    assert RULE in dict(diagnose(known))


def test_layer_norm_explains_a_direction_of_a_narrow_layer():
    z = F.layer_norm(rows(8, width=8), (8,))
    assert (analyze(z).metrics["active_dims"], found(z)) == (7, {})


def test_a_few_classes_explain_it_only_if_they_are_most_of_the_variance():
    labels = torch.arange(256) % 8
    centres = rows(30)[:8][labels]
    assert found(centres + 0.1 * rows(30), labels=labels) == {}
    assert found(centres + 0.1 * rows(30), labels=labels.sort().values)[RULE] == "warning"
    mixed = 0.7 * centres + rows(30)
    assert analyze(mixed, labels=labels).metrics["knn_accuracy"] > 0.8
    assert found(mixed, labels=labels) == {RULE: "warning"}


def test_beside_a_baseline_only_directions_that_it_had_are_missed():
    new = analyze(rows(45))
    assert [alert.rule for alert in alerts_against("", new, analyze(rows()))] == [RULE]
    assert alerts_against("", new, analyze(rows(46))) == []


def test_inspect_states_the_count_and_a_warning_exits_with_zero(tmp_path):
    for directions, verdict in [(64, "healthy"), (30, "warning")]:
        np.save(path := tmp_path / "z.npy", rows(directions).numpy())
        result = CliRunner().invoke(main, ["inspect", str(path)])
        assert result.exit_code == 0
        assert f"Verdict: {verdict}" in result.stdout
        assert f"uses {directions} of 64 directions" in result.stdout


def test_inspect_does_not_count_the_rounding_of_a_bfloat16_file(tmp_path):
    z = rows(8)
    torch.save((z + 10 * z[0]).bfloat16(), path := tmp_path / "z.pt")
    result = CliRunner().invoke(main, ["inspect", str(path), "--json"])
    assert Report.from_json(result.stdout).metrics["active_dims"] <= 12


def test_a_monitors_projector_has_its_tail_stated_and_is_not_warned():
    monitor = RepresentationMonitor(torch.nn.Identity(), "output", held_out=[rows(30)])
    (report,) = monitor.check().values()
    assert status_alone(report) == "healthy"
    assert str(report).endswith("no collapse detected\n  It uses 30 of 64 directions.")
    assert judge(of_a_layer(rows(), {}), [of_a_layer(rows(40), {})] * 6) == QUIET


@pytest.mark.parametrize("keys", [BACKBONE, {ALLOWED_DIMS: WIDTH}], ids=["further", "stopping"])
def test_a_trained_backbone_is_warned_after_three_checks_and_never_stopped(keys):
    full, lost, nearly = (of_a_layer(rows(n), keys) for n in (64, 50, 59))
    warned = (4, RULE, "warning")
    assert judge(full, [full] * 2 + [lost] * 20) == ([warned], "warning")
    assert judge(full, [full, lost, lost, full]) == QUIET
    back = [full] * 2 + [lost] * 3 + [nearly, full]
    assert judge(full, back) == ([warned, (6, RULE, "recovered")], "healthy")
    assert status_alone(lost) == "warning"


def test_a_narrower_layer_that_feeds_the_backbone_explains_it():
    narrow = of_a_layer(rows(32), BACKBONE | {ALLOWED_DIMS: 32})
    assert judge(None, [narrow] * 5) == QUIET


def test_an_untrained_networks_own_tail_explains_it_until_training_fills_it():
    full, tail = of_a_layer(rows()), of_a_layer(rows(45))
    assert judge(tail, [tail] * 5) == QUIET
    assert judge(tail, [tail] * 5, PRETRAINED)[0] == [(2, RULE, "warning")]
    assert judge(tail, [full] * 4 + [tail] * 3)[0] == [(6, RULE, "warning")]


def test_dead_units_explain_it_only_in_a_network_without_batchnorm():
    few, many, most = (of_a_layer(rows() * (torch.arange(WIDTH) >= dead)) for dead in (2, 20, 48))
    normalised = of_a_layer(rows() * (torch.arange(WIDTH) >= 20), {**BACKBONE, "batchnorm": 1})
    assert judge(few, [many] * 4) == QUIET
    assert judge(few, [normalised] * 4)[0] == [(2, RULE, "warning")]
    assert (2, RULE, "warning") in judge(few, [most] * 4)[0]
