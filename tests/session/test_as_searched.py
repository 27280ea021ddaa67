"""Quality as the user's own search would score it: by its similarity, each document once."""

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

from tests.console import printed
from tests.models import loader_of, rows, trainer_with
from tests.naive import naive_retrieval
from uniformity_monitor import RepresentationMonitor, UniformityMonitor, analyze

LENGTHS = rows(200, 3, 1).exp()
QUERIES, DOCUMENTS = rows(200), LENGTHS * (rows(200) + rows(200, 1))
LABELS = (QUERIES[:, 0] > 1).long()

SCORES = {
    "cosine": lambda a, b: -cdist(a, b, "cosine"),
    "dot": lambda a, b: a.double().numpy() @ b.double().numpy().T,
    "euclidean": lambda a, b: -cdist(a, b),
    lambda a, b: -torch.cdist(a, b, p=1): lambda a, b: -cdist(a, b, "cityblock"),
}


def projector(**stated):
    model = nn.Sequential()
    model.add_module("projector", nn.Identity())
    vars(model).update(stated)
    return model


def first_check(batches, model=None, **options):
    monitor = RepresentationMonitor(model or projector(), held_out=batches, strict=True, **options)
    return monitor, monitor.check(0)["projector"]


def in_batches(*columns, size=48):
    return list(zip(*(column.split(size) for column in columns), strict=True))


def votes(scores, labels):
    distances = (1 + scores.max() - scores) * (1 - np.eye(len(scores)))
    return KNeighborsClassifier(5, metric="precomputed").fit(distances, labels).predict(None)


@pytest.mark.parametrize("similarity", SCORES, ids=["cosine", "dot", "euclidean", "a function"])
def test_retrieval_and_neighbours_follow_the_similarity(similarity):
    score = SCORES[similarity]
    voted = votes(score(DOCUMENTS, DOCUMENTS), LABELS)
    expected = {
        "view_retrieval": naive_retrieval(score(DOCUMENTS, QUERIES)),
        "knn_accuracy": (voted == LABELS.numpy()).mean(),
        "knn_balanced_accuracy": balanced_accuracy_score(LABELS, voted),
    }
    _, checked = first_check(in_batches(DOCUMENTS, QUERIES, LABELS), similarity=similarity)
    for report in (checked, analyze(DOCUMENTS, QUERIES, labels=LABELS, similarity=similarity)):
        assert {name: report.metrics[name] for name in expected} == pytest.approx(expected)
    assert checked.reference["knn_balanced_accuracy"] == 1 / 2


@pytest.mark.parametrize(("given", "used"), [(None, "dot"), ("euclidean", "euclidean")])
def test_the_models_own_similarity_is_the_default(given, used):
    model = projector(similarity_fn_name="dot")
    _, report = first_check(in_batches(QUERIES, DOCUMENTS), model, similarity=given)
    expected = naive_retrieval(SCORES[used](QUERIES, DOCUMENTS))
    assert report.metrics["view_retrieval"] == pytest.approx(expected)


@pytest.mark.parametrize("similarity", ["manhattan", 3, torch.cosine_similarity, lambda a, b: a])
def test_a_similarity_that_cannot_score_is_refused_at_the_start(similarity):
    with pytest.raises(ValueError, match=r"similarity= must.*N×M"):
        RepresentationMonitor(projector(), held_out=[(QUERIES, DOCUMENTS)], similarity=similarity)


def test_equal_inputs_are_one_document_and_no_repeated_rows():
    which, pool = torch.arange(200) ** 2 % 20, rows(20, 5)
    queries, asked = pool[which] + rows(200, 6), which.unique()
    monitor, report = first_check(in_batches(queries, pool[which]))
    answers = torch.searchsorted(asked, which).numpy()
    expected = naive_retrieval(SCORES["cosine"](queries, pool[asked]), answers)
    assert report.metrics["view_retrieval"] == pytest.approx(expected)
    chance = np.mean(1 / np.arange(1, len(asked) + 1))
    assert report.reference["view_retrieval"] == pytest.approx(chance)
    backwards, _ = first_check(in_batches(pool[which], queries))
    assert "repeated_rows" not in [alert.rule for alert in monitor.alerts + backwards.alerts]


def test_equal_rows_of_different_inputs_still_tie_and_are_warned():
    model = projector()
    model.projector = nn.Threshold(2.2, 0.1)
    monitor, report = first_check(in_batches(QUERIES, QUERIES + 1e-3), model)
    assert report.metrics["view_retrieval"] < 0.3
    for epoch in range(1, 3):
        monitor.check(epoch)
    assert "repeated_rows" in [alert.rule for alert in monitor.alerts]


class Recommender(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.user_embedding, self.item_embedding = nn.Embedding(60, 16), nn.Embedding(40, 16)

    def training_step(self, batch, index):
        scores = self.user_embedding(batch[0]) @ self.item_embedding(batch[1]).T
        return nn.functional.cross_entropy(scores, torch.arange(len(scores)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def test_a_users_other_clicks_are_no_rivals():
    draw = torch.Generator().manual_seed(0)
    users = torch.randint(60, (256,), generator=draw)
    items = (users + torch.randint(3, (256,), generator=draw)) % 40
    model, clicks = Recommender(), loader_of(users, items, batch_size=64)
    monitor = UniformityMonitor(pair=("user", "item"), held_out=clicks, strict=True)
    trainer_with(monitor).fit(model, clicks)

    scores = SCORES["cosine"](model.user_embedding.weight.data, model.item_embedding.weight.data)
    places = []
    for user, item in zip(users.tolist(), items.tolist(), strict=True):
        rivals = set(items.tolist()) - set(items[users == user].tolist())
        places.append(1 + sum(scores[user, rival] >= scores[user, item] for rival in rivals))
    found = monitor.history["user_item"][-1].metrics["view_retrieval"]
    assert found == pytest.approx(np.mean(1 / np.array(places)))
    assert "repeated_rows" not in [alert.rule for alert in monitor.alerts]


def test_a_list_that_is_sorted_by_class_is_sampled_all_over(capsys):
    labels = torch.arange(4000) // 1000
    samples = 3 * rows(4, 7)[labels] + rows(4000, 8)
    monitor, report = first_check(in_batches(samples, labels, size=100), max_samples=400)
    assert (report.n_samples, report.reference["knn_balanced_accuracy"]) == (400, 1 / 4)
    assert (monitor.status, monitor.check(1)["projector"].metrics) == ("healthy", report.metrics)
    assert "from all over it" in printed(capsys)


def test_learning_a_rare_class_is_not_stopped_while_the_rest_draw_together():
    torch.manual_seed(0)
    x = rows(3072, width=32)
    y = (x[:, 0] > 1.9).long()
    model = nn.Sequential()
    model.add_module("encoder", nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64)))
    model.add_module("classifier", nn.Linear(64, 2))
    optimiser = torch.optim.Adam(model.parameters(), 1e-3)
    monitor = RepresentationMonitor(model, held_out=[(x[:1024], y[:1024])], stop_on_collapse=True)
    for step in range(1, 601):
        batch = torch.randint(1024, 3072, (32,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimiser.step()
        if step % 30 == 0:
            monitor.check(step // 100, step)
    before, after = monitor.baseline["projector"].metrics, monitor.history["projector"][-1].metrics
    assert after["spread"] < before["spread"] / 2
    assert after["knn_balanced_accuracy"] > before["knn_balanced_accuracy"] + 0.2
    assert (monitor.stop_reason, monitor.status) == (None, "healthy")
