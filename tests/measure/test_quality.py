"""Quality and the user's own units, against scikit-learn and closed forms."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.stats import entropy
from sklearn.metrics import label_ranking_average_precision_score
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import KNeighborsClassifier

from tests.models import rows
from tests.naive import unit
from uniformity_monitor import RepresentationMetric, analyze
from uniformity_monitor import functional as F


def clustered(n, classes):
    labels = torch.arange(n) % classes
    return rows(classes, 1)[labels] + 1.5 * rows(n), labels


@pytest.mark.parametrize(("n", "classes"), [(200, 2), (1500, 7)])
def test_knn_accuracy_is_scikit_learns_but_for_tied_votes(n, classes):
    z, labels = clustered(n, classes)
    # Without an argument, each row is predicted from the others.
    shares = KNeighborsClassifier(5, metric="cosine").fit(z.double(), labels).predict_proba(None)
    alone_on_top = (shares == shares.max(1, keepdims=True)).sum(1) == 1
    expected = ((shares.argmax(1) == labels.numpy()) & alone_on_top).mean()
    report = analyze(z, labels=labels)
    assert report.metrics["knn_accuracy"] == pytest.approx(expected)
    assert F.knn_accuracy(z, labels).item() == pytest.approx(expected)
    assert report.reference["knn_accuracy"] == labels.bincount().max().item() / n


@pytest.mark.parametrize("n", [50, 1500])
def test_view_retrieval_is_scikit_learns_mean_reciprocal_rank(n):
    z, z2 = rows(n), rows(n) + rows(n, 1)
    expected = label_ranking_average_precision_score(
        np.eye(n), cosine_similarity(z.double(), z2.double())
    )
    report = analyze(z, z2)
    assert report.metrics["view_retrieval"] == pytest.approx(expected)
    assert F.view_retrieval(z, z2).item() == pytest.approx(expected)
    assert report.reference["view_retrieval"] == pytest.approx((1 / np.arange(1, n + 1)).mean())


@pytest.mark.parametrize("scale", [torch.ones(90, 1), 2.0 ** torch.arange(-45, 45)[:, None]])
def test_a_single_point_scores_no_better_than_chance(scale):
    z = rows(1) * scale
    report = analyze(z, z, labels=torch.arange(90) // 30)
    assert (report.metrics["view_retrieval"], report.metrics["knn_accuracy"]) == pytest.approx(
        (1 / 90, 0)
    )


def test_bad_rows_are_left_out():
    z, labels = clustered(120, 3)
    z2 = z + rows(120, 2)
    spoilt = torch.cat([z, 0 * z[:9], z[:5] * torch.nan]), torch.cat([z2, z2[:14]])
    metrics = analyze(*spoilt, labels=torch.cat([labels, labels[:14]])).metrics
    expected = analyze(z, z2, labels=labels).metrics
    for name in ("view_retrieval", "knn_accuracy", "mean_cosine", "mean_norm", "distinct_rows"):
        assert metrics[name] == pytest.approx(expected[name]), name
    assert F.knn_accuracy(spoilt[0], torch.arange(134) % 3).isnan()


def test_the_users_own_units():
    z, other = rows(12)[torch.arange(100) ** 2 % 12] + 0.5, rows(100, 3)
    counts = np.unique(z, axis=0, return_counts=True)[1]
    expected = {
        "mean_cosine": (cosine_similarity(z.double()).sum() - 100) / (100 * 99),
        "mean_norm": np.linalg.norm(z.double(), axis=1).mean(),
        "distinct_rows": len(counts),
        "row_perplexity": np.exp(entropy(counts)),
    }
    assert {name: analyze(z).metrics[name] for name in expected} == pytest.approx(expected)
    assert {name: getattr(F, name)(z).item() for name in expected} == pytest.approx(expected)
    gap = np.linalg.norm(unit(z).mean(0) - unit(other).mean(0))
    assert F.modality_gap(z, other).item() == pytest.approx(gap)


def test_rows_that_differ_at_all_are_distinct_and_rounding_is_not_a_difference():
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 10)
    assert F.distinct_rows(torch.cat([signs, 2 * signs])) == 2048
    assert F.distinct_rows(rows(1, width=128) + 1e-4 * rows(1000, 1, width=128)) == 1000
    z = rows(1024, width=10)
    assert F.distinct_rows(z + (signs[:4].repeat(256, 1) - z)) == 4


@pytest.mark.parametrize("labels", [range(60), [7] * 60, [0] * 59 + [1]])
def test_indices_and_constants_are_not_labels(labels):
    assert "knn_accuracy" not in analyze(rows(60), labels=labels).metrics


def test_labels_of_any_kind_and_in_any_batches():
    z, labels = clustered(90, 3)
    expected = analyze(z, z.tanh(), labels=labels).metrics
    words = [["ant", "bee", "cat"][label] for label in labels]
    for given in (words, np.array(words), labels.numpy(), labels[:, None] / 2):
        assert analyze(z, z.tanh(), labels=given).metrics == expected
    metric = RepresentationMetric()
    for start in range(0, 90, 7):
        part = z[start : start + 7]
        metric.update(part, part.tanh(), labels=words[start : start + 7])
    assert {k: v.item() for k, v in metric.compute().items()} == pytest.approx(
        dict(expected), abs=1e-5
    )


@pytest.mark.parametrize("labels", [torch.zeros(9), torch.eye(10), [[0, 1]] * 10, 3])
def test_labels_that_do_not_fit_are_refused(labels):
    with pytest.raises((ValueError, TypeError), match="one label"):
        analyze(rows(10), labels=labels)


def _with_bad_rows(z):
    z[::7], z[3::50] = 0, torch.nan
    return z


HARD = {
    "Gaussian": lambda: rows(2100, width=40),
    "wide": lambda: rows(600, width=700),
    "a narrow cone": lambda: rows(1, width=64) + 1e-3 * rows(1100, 1, width=64),
    "a circle": lambda: rows(1100, width=2) @ rows(2, 1, width=32),
    "tight clusters": lambda: rows(3, width=32).repeat(400, 1) + 1e-4 * rows(1200, 1, width=32),
    "repeated columns": lambda: rows(600, width=2).repeat_interleave(512, 1),
    "repeats": lambda: rows(150, width=16).repeat(8, 1),
    "bad rows": lambda: _with_bad_rows(rows(1100, width=16)),
    "four usable rows": lambda: rows(600, width=16) * (torch.arange(600) < 4)[:, None],
}


@pytest.mark.parametrize("kind", HARD)
def test_float32_products_change_no_neighbour_and_no_rank(kind):
    z = HARD[kind]()
    z2, labels = z + z.nan_to_num().std(0) * rows(len(z), 5, z.shape[1]), torch.arange(len(z)) % 2
    kept = z.isfinite().all(1) & z.any(1)
    a, b, y = unit(z[kept]), unit(z2[kept]), labels[kept].numpy()
    cosines = a @ b.T
    retrieval = (1 / (cosines >= cosines.diagonal()[:, None] - 1e-14).sum(1)).mean()
    same = y == y[:, None]
    nearness = a @ a.T - 2.0**-44 * same - 9 * np.eye(len(a))
    nearest = np.argsort(-nearness, 1)[:, : min(5, len(a) - 1)]
    knn = (np.take_along_axis(same, nearest, 1).mean(1) > 0.5).mean()

    metric = RepresentationMetric()
    for batch in zip(z.split(100), z2.split(100), labels.split(100), strict=True):
        metric.update(*batch[:2], labels=batch[2])
    with torch.autocast("cpu"):
        found = analyze(z, z2, labels=labels).metrics, metric.compute()
    for metrics in found:
        assert float(metrics["knn_accuracy"]) == pytest.approx(knn, abs=1e-7)
        assert float(metrics["view_retrieval"]) == pytest.approx(retrieval, abs=1e-6)


def test_near_views_of_repeated_columns_keep_their_ranks():
    z = HARD["repeated columns"]()
    z2 = z + 1e-3 * z.roll(1, 0)
    cosines = unit(z) @ unit(z2).T
    expected = (1 / (cosines >= cosines.diagonal()[:, None] - 2.0**-44).sum(1)).mean()
    assert analyze(z, z2).metrics["view_retrieval"] == pytest.approx(expected, abs=1e-6)


def wins_under_every_tie_break(nearness, labels, row):
    others = np.delete(np.arange(len(labels)), row)
    last = np.sort(nearness[others])[-5]
    nearer, tied = (labels[others[side(nearness[others], last)]] for side in (np.greater, np.equal))
    votes = [Counter([*nearer, *chosen]) for chosen in combinations(tied, 5 - len(nearer))]
    return all(each.pop(labels[row], 0) > max(each.values(), default=0) for each in votes)


@pytest.mark.parametrize(("n", "points"), [(60, 25), (600, 240)])
def test_a_row_is_right_only_if_no_tie_could_outvote_it(n, points):
    random = np.random.default_rng(0)
    which, labels = random.integers(points, size=n), random.integers(4, size=n)
    z = rows(points, width=8)
    nearness = (unit(z) @ unit(z).T)[which][:, which]
    expected = np.mean([wins_under_every_tie_break(nearness[i], labels, i) for i in range(n)])
    for order in (random.permutation(n) for _ in range(4)):
        found = analyze(z[which[order]], labels=labels[order]).metrics["knn_accuracy"]
        assert found == pytest.approx(expected)
