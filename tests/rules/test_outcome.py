"""Which layer a verdict describes, and whether it calls a change in quality real."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency

from uniformity_monitor import Alert, analyze
from uniformity_monitor._core.metric_table import WARNS_ONLY
from uniformity_monitor.rules._history import Track
from uniformity_monitor.rules._outcome import Quality, backbone_key
from uniformity_monitor.rules._verdict import verdict_inputs

SHAPE = analyze(torch.randn(2048, 16, generator=torch.Generator().manual_seed(0)))
BETTER = "scores better than at the start (kNN accuracy 0.290 to 0.560)"
FLAT = "scores within noise of its start (kNN accuracy 0.752 to 0.757)"
USES = "uses 16 of 16 directions"


def report(accuracy, step=10, n=2048, without=(), reference=(), **more):
    metrics = {**SHAPE.metrics, **({} if accuracy is None else {"knn_accuracy": accuracy}), **more}
    return replace(
        SHAPE,
        metrics={name: value for name, value in metrics.items() if name not in without},
        reference={**SHAPE.reference, **dict(reference)},
        n_samples=n,
        epoch=0,
        step=step,
    )


def track(start, now, **more):
    return Track([report(now, **more)], report(start, 0, **more))


def verdict(tracks, *alerts):
    return verdict_inputs(alerts, {key: each.history() for key, each in tracks.items()}).verdict()


def alert(layer, rule="a_rule"):
    return Alert(layer=layer, rule=rule, severity="warning", message="", epoch=0, step=10)


@pytest.mark.parametrize(("n", "start"), [(100, 50), (100, 97), (400, 400), (2048, 1540)])
def test_a_change_counts_where_a_two_sample_test_finds_two_standard_errors(n, start):
    trends = set()
    for now in set(np.clip(range(start - 90, start + 90, 3), 0, n)) - {start}:
        table = [[start, n - start], [now, n - now]]
        is_real = chi2_contingency(table, correction=False).statistic > 2**2
        trends.add(trend := Quality.of(report(now / n, n=n), report(start / n, n=n)).trend)
        assert trend == (("better" if now > start else "worse") if is_real else "within_noise")
    assert {"worse", "within_noise"} <= trends


def test_the_backbone_leads_although_the_projector_has_gained():
    tracks = {"projector": track(0.29, 0.56), "backbone": track(0.752, 0.757)}
    assert str(verdict(tracks)) == f"No collapse detected. backbone {FLAT} and {USES}."


@pytest.mark.parametrize(
    ("keys", "leader"),
    [
        (["projector", "text_tower", "heads.lexical"], "projector"),
        (["projector_train", "backbone_train", "head_train"], "backbone_train"),
        (["projector_2", "backbone_2"], "backbone_2"),
        (["projector", "backbone_text", "backbone.layer4"], "projector"),
        (["stem", "block", "last"], "last"),
    ],
)
def test_the_layer_that_leads(keys, leader):
    tracks = {key: track(0.29, 0.56) for key in keys}
    assert verdict(tracks).summary == f"{leader} {BETTER} and {USES}."


def test_the_backbones_first_set_is_found_among_its_keys():
    assert backbone_key(["backbone_train", "backbone_64", "backbone", "backbone_x"]) == "backbone"
    assert backbone_key(["backbone_2_train", "backbone_train"]) == "backbone_train"


def test_every_set_of_the_leading_layer_is_scored():
    tracks = {"backbone": track(0.29, 0.56), "backbone_general": track(0.9, 0.8)}
    worse = "scores worse than at the start (kNN accuracy 0.900 to 0.800)"
    assert verdict(tracks).summary == f"backbone {BETTER} and {USES}; backbone_general {worse}."


def test_a_backbone_without_quality_is_followed_by_a_layer_with_one():
    tracks = {"projector": track(0.29, 0.56), "backbone": track(None, None)}
    assert verdict(tracks).summary == f"backbone {USES}; projector {BETTER} and {USES}."


def test_a_pair_gives_the_quality_and_its_towers_the_directions():
    joint = track(0.29, 0.56, modality_gap=0.1, without=["active_dims"])
    tracks = {"image": track(0.1, 0.1), "text": track(0.1, 0.1), "image_text": joint}
    assert verdict(tracks).summary == f"image_text {BETTER}; image {USES}; text {USES}."


@pytest.mark.parametrize("baseline", [None, report(0.3, 0, n=64), report(None, 0)])
def test_without_a_comparable_baseline_only_the_value_is_given(baseline):
    summary = verdict({"backbone": Track([report(0.757)], baseline)}).summary
    assert summary == f"backbone has kNN accuracy 0.757 and {USES}."


def test_an_older_report_has_no_count_of_directions():
    old = {"without": ["active_dims"]}
    assert verdict({"projector": track(0.29, 0.56, **old)}).summary == f"projector {BETTER}."
    assert str(verdict({"projector": track(None, None, **old)})) == "No collapse detected."


def test_the_layer_at_fault_leads_only_where_there_is_no_backbone():
    tracks = {"projector": track(0.29, 0.56), "head": track(0.752, 0.757)}
    assert verdict(tracks, alert("head")).scored.key == "head"
    assert verdict(tracks, alert("head", "too_few_samples")).scored.key == "projector"
    assert verdict(tracks | {"backbone": track(0.5, 0.5)}, alert("head")).scored.key == "backbone"


def test_an_unverified_backbone_is_not_scored_on_any_set():
    tracks = {key: track(0.29, 0.56) for key in ("projector", "backbone", "backbone_general")}
    summary = verdict(tracks, alert("backbone", "unverified")).summary
    assert summary == f"projector {BETTER} and {USES}."


def test_of_equal_alerts_the_projectors_decides_before_a_further_layers():
    tracks = {"projector": track(0.5, 0.5), "backbone": track(0.5, 0.5, reference={WARNS_ONLY: 1})}
    assert verdict(tracks, alert("backbone"), alert("projector")).alert.layer == "projector"


@pytest.mark.parametrize(
    ("second", "words"), [(0.74, "slightly worse than"), (0.76, "within noise")]
)
def test_a_run_under_its_start_at_every_check_is_said_to_be_worse(second, words):
    checks = [report(accuracy, step) for step, accuracy in enumerate([0.74, second, 0.745], 1)]
    assert f"scores {words}" in verdict({"projector": Track(checks, report(0.75, 0))}).summary


def test_a_quality_at_chance_is_said_to_be():
    chance = {"reference": {"knn_accuracy": 0.1}}
    assert "scores at chance" in verdict({"projector": track(0.1, 0.105, **chance)}).summary
