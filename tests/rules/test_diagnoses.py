"""What the default rules, and the one-matrix verdict, make of known inputs."""

from dataclasses import replace

import pytest
import torch

from tests.rules.scripted import Script, history, ramp, report, stamped
from uniformity_monitor import analyze
from uniformity_monitor.rules import DimensionalCollapse, replay
from uniformity_monitor.rules._snapshot import diagnose


def gaussian(rows, dim, rank=None):
    generator = torch.Generator().manual_seed(0)
    z = torch.randn(rows, rank or dim, generator=generator)
    return z @ torch.randn(rank, dim, generator=generator) if rank else z


def events(reports):
    return [(alert.rule, alert.severity, alert.epoch) for alert in replay(reports)]


def stops(reports):
    return [(rule, epoch) for rule, severity, epoch in events(reports) if severity == "critical"]


def paired(reports, distances):
    return [
        replace(r, metrics={**r.metrics, "alignment": 2 * r.metrics["spread"] * distance})
        for r, distance in zip(reports, distances, strict=True)
    ]


@pytest.mark.parametrize("checks_an_epoch", [1, 1000])
@pytest.mark.parametrize(
    ("z", "rule", "check"),
    [
        (torch.ones(64, 8), "complete_collapse", 2),
        (torch.zeros(64, 8), "complete_collapse", 2),
        (torch.zeros(4, 8), "complete_collapse", 2),
        (torch.full((64, 8), torch.nan), "non_finite", 1),
        (torch.full((4, 8), torch.inf), "non_finite", 1),
    ],
)
def test_degenerate_output_is_stopped_at_once_under_one_name(z, rule, check, checks_an_epoch):
    alerts = replay(stamped([analyze(z)] * 12, steps=1, checks_an_epoch=checks_an_epoch))
    assert [(a.rule, a.severity, a.step) for a in alerts] == [
        (rule, "warning", 1),
        (rule, "critical", check + 1),
    ]


def test_a_few_non_finite_rows_only_warn():
    z = gaussian(64, 8)
    z[:3] = torch.nan
    (alert,) = replay(stamped([analyze(z)] * 10))
    assert alert.severity == "warning"
    assert "3 of 64 embeddings" in alert.message


@pytest.mark.parametrize("z", [torch.ones(8, 16), gaussian(31, 16, rank=1), gaussian(2, 16)])
def test_too_few_samples_is_said_once_and_never_stops(z):
    assert events(stamped([analyze(z)] * 30)) == [("too_few_samples", "warning", 0)]


@pytest.mark.parametrize(("rows", "dim"), [(256, 1), (256, 2), (256, 3), (256, 8), (32, 8192)])
def test_isotropic_rows_raise_nothing(rows, dim):
    healthy = analyze(gaussian(rows, dim))
    assert events(stamped([healthy] * 30)) == []
    assert diagnose(healthy) == []


def test_a_collapse_alert_gives_numbers_start_causes_and_remedy():
    warning, critical = replay(stamped([report(r, n_samples=10**9) for r in [300] * 10 + [30] * 5]))
    assert (warning.epoch, critical.epoch, critical.since_epoch) == (10, 12, 10)
    for words in ("Since epoch 10", "about 30 of 512 directions", "down from 300", "stop-gradient"):
        assert words in critical.message


def test_output_that_grows_out_of_a_point_is_not_stopped():
    assert stops(history(Script("lag", [20], ramp(1e-12, 1, 30)))) == []


def test_a_lasting_fall_is_stopped_within_one_long_epoch():
    reports = stamped([report(300)] * 20 + [report(30)] * 10, steps=10, checks_an_epoch=1000)
    (step,) = [a.step for a in replay(reports) if a.severity == "critical"]
    assert 200 < step <= 250


@pytest.mark.parametrize(
    ("distances", "expected"),
    [
        ([0.2] * 10 + [1.0] * 10, [("warning", 10), ("critical", 12)]),
        ([0.2] * 10 + [1.0] + [0.2] * 9, [("warning", 10), ("recovered", 11)]),
        ([1.0] * 20, []),
        ([0.0] * 20, []),
        ([0.75] * 10 + [0.2] * 10, []),
        (ramp(0.1, 0.4, 20), []),
    ],
)
def test_misalignment(distances, expected):
    reports = paired(stamped([report(30)] * 20), distances)
    assert events(reports) == [("misalignment", *event) for event in expected]


@pytest.mark.parametrize(("dim", "warned"), [(128, True), (6, False)])
def test_a_rank_that_stalls_just_above_the_floor_warns_unless_the_layer_is_narrow(dim, warned):
    reports = history(Script("stall", ramp(3.8, 2.6, 5)), 1024, dim, length=30)
    assert [event[:2] for event in events(reports)] == [
        ("dimensional_collapse", "warning")
    ] * warned
    assert all(epoch <= 2 * DimensionalCollapse.warmup for *_, epoch in events(reports))


def test_a_slow_fall_with_close_views_warns_although_the_views_get_closer():
    reports = history(Script("slide", [13] * 10 + ramp(13, 4.5, 20)), 1024, 128, length=30)
    ((rule, severity, epoch),) = events(paired(reports, [0.25] * 10 + ramp(0.25, 0.1, 20)))
    assert (rule, severity) == ("dimensional_collapse", "warning")
    assert 0.4 < reports[epoch].metrics["centred_effective_rank"] / 13 < 0.6


@pytest.mark.parametrize(("spread", "warned"), [(0.55, True), (0.75, False)])
def test_a_mean_that_appears_in_a_healthy_run_warns(spread, warned):
    reports = history(Script("mean", [8], [1.0] * 10 + [spread]), 1024, 128, length=30)
    assert events(reports) == [("complete_collapse", "warning", 10)] * warned


@pytest.mark.slow
def test_an_early_level_is_remembered_through_a_long_run():
    reports = history(Script("long", [300] * 12 + [30]), length=600)
    assert [severity for _, severity, _ in events(reports)] == ["warning", "critical"]


def test_a_level_is_remembered_however_briefly_it_was_held():
    reports = stamped([report(rank, n_samples=10**9) for rank in ramp(5, 300, 100) + [80] * 60])
    assert events(reports)[-1][1] == "critical"


def test_one_check_sets_no_level():
    assert stops(history(Script("once", [20], [0.9, 0.05]))) == []


def test_a_missing_epoch_changes_no_verdict():
    reports = stamped([report(30)] * 8 + [report(1.5)] * 30, steps=20, checks_an_epoch=1000)
    verdicts = [
        [(a.severity, a.step) for a in replay([replace(r, epoch=e) for r in reports])]
        for e in (0, None)
    ]
    assert verdicts[0] == verdicts[1] != []


def test_an_evaluation_after_the_fit_ends_no_episode():
    reports = stamped([report(30)] * 8 + [report(1.5)] * 4)
    assert replay([*reports, report(30)]) == replay(reports)


def repeating(count, value):
    z = gaussian(1000, 64)
    z[:count] = value
    return z


def quantised(codes):
    z = gaussian(1024, 32)
    chosen = z[:codes].repeat(1024 // codes, 1)
    return z + (chosen - z)


@pytest.mark.parametrize(
    ("z", "expected"),
    [
        (torch.zeros(64, 8), [("complete_collapse", "critical")]),
        (1 + 0.05 * gaussian(256, 128), [("complete_collapse", "critical")]),
        (gaussian(256, 128, rank=1), [("dimensional_collapse", "critical")]),
        (gaussian(256, 512, rank=4), [("dimensional_collapse", "critical")]),
        (gaussian(256, 128) * (torch.arange(128) < 40), [("dimensional_collapse", "warning")]),
        (torch.full((64, 8), torch.nan), [("non_finite", "critical")]),
        (gaussian(8, 128, rank=1), [("too_few_samples", "warning")]),
        (gaussian(256, 128).relu(), []),
        (3.7 + gaussian(600, 192), [("complete_collapse", "warning")]),
        (repeating(600, gaussian(1, 64)), [("repeated_rows", "warning")]),
        (repeating(700, 0), [("repeated_rows", "warning")]),
        (repeating(50, 0), []),
        (quantised(8), [("repeated_rows", "warning")]),
        (quantised(256), []),
    ],
)
def test_the_verdict_on_one_matrix(z, expected):
    assert [(name, finding.severity) for name, finding in diagnose(analyze(z))] == expected


def test_the_verdict_on_wrongly_paired_views():
    z = gaussian(256, 16)
    assert [name for name, _ in diagnose(analyze(z, z.roll(1, 0)))] == ["misalignment"]
    assert diagnose(analyze(z, z + 0.1)) == []


def test_labels_in_another_order_than_the_rows_are_warned_of():
    labels = torch.arange(512) % 8
    z = gaussian(512, 16) + 2 * gaussian(8, 16)[labels]
    assert diagnose(analyze(z, labels=labels)) == []
    ((rule, finding),) = diagnose(analyze(z, labels=labels.sort().values))
    assert (rule, finding.severity) == ("degraded", "warning")
    assert "where chance gives 0.12" in finding.message


def test_a_verdict_that_rankme_gives_quotes_rankme():
    collapsed = analyze(gaussian(256, 512, rank=4))
    assert f"RankMe is {collapsed.metrics['rankme']:.3g}" in diagnose(collapsed)[0][1].message


def test_a_smaller_sample_after_a_resume_is_no_fall_in_rank():
    z = gaussian(512, 512)
    reports = [analyze(z)] * 25 + [analyze(z[:48])] * 10
    assert replay(reports) == []
