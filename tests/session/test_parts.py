"""When a part of the rows raises partial_collapse, and when it does not."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.detection import score, store
from benchmarks.gpu import counts
from benchmarks.gpu.strict import StrictDevice
from tests.console import printed
from tests.models import loader_of, rows
from uniformity_monitor import RepresentationMonitor
from uniformity_monitor.rules import replay

N, WIDTH = 1000, 48
PLACES = torch.arange(N)


class Scripted(nn.Module):
    """Gives each sample its row of a table, which a test replaces."""

    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, x):
        return self.table[x[:, 0].long()]


def watch(before, after, *columns, onset=4, until=99, checks=12, **settings):
    model, x = Scripted(before), torch.arange(len(before)).float()[:, None].repeat(1, 2)
    settings = {"held_out": loader_of(x, *columns, batch_size=500)} | settings
    monitor = RepresentationMonitor(model, "output", stop_on_collapse=True, strict=True, **settings)
    for epoch in range(checks):
        table = after if onset <= epoch < until else before
        model.table = table(epoch - onset) if callable(table) else table
        if monitor.check(epoch) and monitor.stop_reason:
            break
    return monitor


def story(monitor):
    return [(alert.rule, alert.severity, alert.epoch) for alert in monitor.alerts]


def healthy():
    return rows(N, width=WIDTH)


def drawn_in(z, chosen, jitter):
    return torch.where(chosen[:, None], rows(1, 7, WIDTH) + jitter * rows(len(z), 8, WIDTH), z)


def last_column(batch):
    return batch[-1]


WARNED = [("partial_collapse", "warning", 4)]


def test_a_group_that_stays_collapsed_is_named_and_stops_the_run():
    names = [["en", "de", "fr", "sw"][place % 4] for place in range(N)]
    data = [{"x": torch.tensor([float(p), 0]), "language": names[p]} for p in range(N)]
    after = drawn_in(healthy(), PLACES % 4 == 3, 0.2)
    monitor = watch(healthy(), after, held_out=DataLoader(data, 250), groups="language")
    assert story(monitor) == [*WARNED, ("partial_collapse", "critical", 6)]
    assert "Group 'sw', of 250 samples" in monitor.stop_reason
    history, baseline = monitor.history["output"], monitor.baseline["output"]
    assert replay(history, layer="output", baseline=baseline) == monitor.alerts
    assert [line.split()[0] for line in str(history[-1]).split("\n\n")[2].splitlines()][:2] == [
        "group",
        "sw",
    ]
    assert not any("sw" in key for key in history[-1].metrics)


def test_a_group_that_comes_back_is_not_stopped():
    after = drawn_in(healthy(), PLACES % 8 == 0, 0.01)
    monitor = watch(healthy(), after, PLACES % 8, groups=last_column, until=6)
    assert story(monitor) == [*WARNED, ("partial_collapse", "recovered", 6)]
    assert "knn_accuracy" not in monitor.history["output"][-1].metrics


@pytest.mark.parametrize(("jitter", "growth"), [(0.1, 1), (0.1, 1.1), (1e-3, 1.1)])
def test_a_group_is_stopped_at_its_third_bad_check(jitter, growth):
    def after(checks):
        return drawn_in(healthy(), PLACES % 8 == 0, jitter * growth**checks)

    monitor = watch(healthy(), after, PLACES % 8, groups=last_column)
    assert story(monitor) == [*WARNED, ("partial_collapse", "critical", 6)]


def test_a_list_that_is_sorted_by_group_is_sampled_all_over():
    groups, x = PLACES // 250, PLACES.float()[:, None].repeat(1, 2)
    batches = list(loader_of(x, groups, batch_size=50))
    after = drawn_in(healthy(), groups == 3, 0.1)
    monitor = watch(healthy(), after, held_out=batches, groups=last_column, max_samples=400)
    assert "Group '3'" in monitor.stop_reason


@pytest.mark.parametrize(
    ("groups", "words"), [((PLACES < 5).long(), "1 of the 2 groups"), (PLACES, "1000 of the 1000")]
)
def test_groups_that_are_too_small_to_judge_are_pointed_out_once(groups, words, capsys):
    watch(healthy(), healthy(), groups, groups=last_column, checks=2)
    assert printed(capsys).count(words) == 1


def test_a_group_that_keeps_its_spread_in_two_directions():
    after = healthy()
    after[PLACES % 8 == 5, 2:] = 0
    monitor = watch(healthy(), after, PLACES % 8, groups=last_column)
    assert "Group '5', of 125 samples, varies in 2" in monitor.stop_reason


def test_a_group_that_loses_its_quality_alone():
    labels, groups = PLACES % 5, PLACES // 125
    before = healthy() + rows(5, 1, WIDTH)[labels]
    after = torch.where(groups[:, None] == 2, rows(N, 2, WIDTH), before)
    monitor = watch(before, after, labels, groups, groups=last_column)
    assert "Group '2', of 125 samples, has fallen in quality from 1.00" in monitor.stop_reason


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("classes", [0, 2, 10])
def test_200_healthy_groups_raise_nothing(classes, seed):
    draw = torch.Generator().manual_seed(seed)
    labels, groups = (torch.randint(k or 1, (2048,), generator=draw) for k in (classes, 200))
    centres = rows(classes or 1, 9, WIDTH)[labels] * bool(classes)
    before, after = (centres + 0.1 * rows(2048, seed + s, WIDTH) for s in (10, 20))
    monitor = watch(before, after, groups, groups=last_column, onset=1, checks=2, max_samples=2048)
    assert len(monitor.history["output"][-1].groups) == 200
    assert "partial_collapse" not in [alert.rule for alert in monitor.alerts]


@pytest.mark.parametrize("jitter", [0, 0.05])
def test_a_new_clump_is_warned_and_never_stopped(jitter):
    monitor = watch(healthy(), drawn_in(healthy(), PLACES % 10 == 0, jitter))
    assert story(monitor) == WARNED
    assert monitor.status == "warning"


def test_a_clump_that_the_baseline_had_is_warned_only_if_it_is_one_vector():
    loose, point = (drawn_in(healthy(), PLACES % 8 == 0, jitter) for jitter in (0.05, 0))
    assert story(watch(loose, loose)) == []
    (alert,) = watch(point, point).alerts
    assert "125 of 1000 different inputs are one and the same vector" in alert.message


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("labels", [PLACES % 2, PLACES % 10, (PLACES % 10).clamp_max(2)])
def test_classes_that_grow_tight_are_success(labels, has_labels):
    before, after = (rows(10, 1, WIDTH)[labels] + noise * healthy() for noise in (1, 0.01))
    monitor = watch(before, after, *[labels] * has_labels)
    assert "partial_collapse" not in [alert.rule for alert in monitor.alerts]


def test_two_classes_that_merge_without_a_clump():
    labels, centres = PLACES % 20, rows(20, 1, WIDTH)
    before, after = (healthy() + centres[each] for each in (labels, labels.clamp_min(1)))
    monitor = watch(before, after, labels)
    assert story(monitor) == WARNED
    assert "class 0 from 1.00" in monitor.alerts[0].message


@pytest.mark.parametrize("pool", ["mean", "each"])
@pytest.mark.parametrize(
    ("axis", "words"), [(1, "have become alike"), (0, "hardly depend on the sample")]
)
def test_tokens_that_lose_either_kind_of_difference(pool, axis, words):
    before = rows(64 * 16, width=WIDTH).view(64, 16, WIDTH)
    monitor = watch(before, before.narrow(axis, 0, 1) + 0.1 * before, pool=pool, checks=5)
    (alert,) = [alert for alert in monitor.alerts if alert.rule == "partial_collapse"]
    assert (alert.severity, alert.epoch) == ("warning", 4)
    assert words in alert.message


def test_old_checks_lose_their_table_of_groups_and_resume_alike():
    z = rows(64)
    monitor = watch(z, z, torch.arange(64) % 4, groups=last_column, checks=103)
    history = monitor.history["output"]
    assert [bool(report.groups) for report in history] == [False] * 3 + [True] * 100
    resumed = watch(z, z, torch.arange(64) % 4, groups=last_column, checks=0)
    resumed.load_state_dict(monitor.state_dict())
    assert resumed.history == monitor.history


@pytest.mark.parametrize(
    ("settings", "quoted"),
    [
        ({"groups": 3}, "groups= must be a function"),
        ({"groups": "site"}, "no column 'site'"),
        ({"groups": lambda batch: batch[1][:3]}, "groups= failed"),
        ({"groups": last_column, "pool": "each"}, "one row a sample"),
    ],
)
def test_mistakes_show_at_the_start(settings, quoted):
    tokens = rows(64 * 4).view(64, 4, -1)
    with pytest.raises(ValueError, match=quoted):
        watch(tokens, tokens, torch.arange(64) % 2, checks=0, **settings)


@pytest.mark.slow
def test_groups_and_tokens_stay_within_a_devices_counts():
    checks, model = [], nn.Sequential(nn.Linear(32, counts.WIDTH))
    x, places = rows(counts.ROWS * 7, width=32).view(-1, 7, 32), torch.arange(counts.ROWS)
    for size in (256, 8):
        loader = loader_of(x, x + 1, places % 10, places % 200, batch_size=size)
        with StrictDevice().enforced() as strict:
            monitor = RepresentationMonitor(
                model, "0", held_out=loader, groups=last_column, strict=True
            )
            torch.pdist(model(x[:size]).mean(1)).mean().backward()
            checks.append((len(loader), strict.count(model)))
            (report,) = monitor.check().values()
    assert {"worst_group_quality", "token_spread", "view_retrieval"} <= report.metrics.keys()
    cost = counts.Cost.between(*checks, counts.size_of(model))
    assert cost.is_within_limits(), cost


@pytest.mark.slow
def test_few_recorded_healthy_runs_get_the_alert():
    judged = score.judge_all(store.read("tuning"))
    healthy = [each for each in judged if each.label == "good" and not each.run.fault]
    alerts = [[a for a in each.alerts if a.rule == "partial_collapse"] for each in healthy]
    assert any(each.run.groups for each in healthy)
    assert sum(map(bool, alerts)) <= 0.05 * len(healthy)
    assert not any(alert.severity == "critical" for each in alerts for alert in each)


@pytest.mark.parametrize("ids", [PLACES % 4, PLACES // 250], ids=["mixed", "sorted"])
def test_the_ids_behind_named_groups_are_no_labels(ids):
    x = PLACES.float()[:, None].repeat(1, 2)
    monitor = watch(
        healthy(),
        drawn_in(healthy(), ids == 3, 0.01),
        held_out=loader_of(x, ids, batch_size=100),
        groups=lambda batch: [("site", int(each)) for each in batch[1]],
    )
    assert "('site', 3)" in monitor.stop_reason


def test_the_labels_of_a_sorted_set_are_kept():
    data = loader_of(PLACES.float()[:, None], PLACES // 200, PLACES // 500, batch_size=100)
    monitor = watch(healthy(), healthy(), held_out=data, groups=last_column, checks=1)
    assert len(monitor.history["output"][-1].classes) == 5


def test_rows_that_fall_to_zero():
    after = healthy() * (PLACES[:, None] % 10 != 3)
    assert (
        "Group '3', of 100" in watch(healthy(), after, PLACES % 10, groups=last_column).stop_reason
    )
    assert "100 of 1000 embeddings are zero" in watch(healthy(), after).alerts[0].message


def test_a_common_class_does_not_explain_any_clump():
    after = drawn_in(healthy(), PLACES % 7 == 3, 0)
    at_chance = "degraded", "warning", 9
    assert story(watch(healthy(), after, (PLACES % 10 == 0).long())) == [*WARNED, at_chance]


def test_a_group_of_one_class_with_noisy_labels_is_healthy():
    classes = PLACES % 5
    labels = torch.where(rows(N)[:, 0] > 0.7, PLACES // 5 % 5, classes)
    before, after = (rows(5, 1, WIDTH)[classes] + noise * healthy() for noise in (1, 0.1))
    monitor = watch(before, after, labels, classes.clamp_max(1), groups=last_column)
    assert "partial_collapse" not in [alert.rule for alert in monitor.alerts]


def test_groups_may_share_their_inputs():
    data = loader_of((PLACES % 500).float()[:, None], PLACES // 500, batch_size=100)
    monitor = watch(healthy(), healthy(), held_out=data, groups=last_column, checks=1)
    assert [group.n_samples for group in monitor.history["output"][-1].groups] == [500, 500]
