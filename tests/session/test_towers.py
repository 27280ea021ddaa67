"""`pair=`: two towers in one monitor, on recommenders whose towers take different inputs."""

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.models import Model, held_out, rows, train_loader, trainer_with
from tests.naive import assert_matches, assert_matches_one_view, unit
from uniformity_monitor import RepresentationMonitor, UniformityMonitor, rules

USERS = 128
TASTE = rows(USERS, 5, 8)
ITEMS = TASTE @ rows(8, 6, 20) + 0.1 * rows(USERS, 7, 20)
IDS = torch.arange(USERS)
SHUFFLED = torch.randperm(USERS, generator=torch.Generator().manual_seed(0))


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.ids, self.dense = nn.Embedding(USERS, 16), nn.Linear(8, 16)

    def forward(self, given):
        return self.ids(given["id"]) + self.dense(given["dense"])


class Recommender(L.LightningModule):
    def __init__(self, inputs, user=None, item=None):
        super().__init__()
        self.inputs = inputs
        self.user_tower = user or nn.Embedding(USERS, 16)
        self.item_tower = item or nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 16))

    def towers(self, batch):
        users, items = self.inputs(batch)
        return self.user_tower(users), self.item_tower(items)

    def training_step(self, batch, index=0):
        users, items = map(F.normalize, self.towers(batch))
        return F.cross_entropy(users @ items.T / 0.1, torch.arange(len(users)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


FORMS = {
    "tuple": (lambda r: (IDS[r], ITEMS[r]), lambda: Recommender(lambda b: b)),
    "item first": (lambda r: (ITEMS[r], IDS[r]), lambda: Recommender(lambda b: b[::-1])),
    "dict": (
        lambda r: {"item_features": ITEMS[r], "user_id": IDS[r]},
        lambda: Recommender(lambda b: (b["user_id"], b["item_features"])),
    ),
    "two kinds of id": (
        lambda r: (IDS[r], SHUFFLED[r]),
        lambda: Recommender(lambda b: b, item=nn.Embedding(USERS, 16)),
    ),
    "nested": (
        lambda r: {"item": ITEMS[r], "user": {"id": IDS[r], "dense": TASTE[r]}},
        lambda: Recommender(lambda b: (b["user"], b["item"]), user=Features()),
    ),
}
PAIR = {"pair": ("user", "item"), "strict": True}


def batches_of(make):
    return [make(slice(start, start + 32)) for start in range(0, USERS, 32)]


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


@torch.no_grad()
def assert_right(monitor, model, batch, matching=slice(None)):
    users, items = model.towers(batch)
    assert_matches(monitor.history["user"][-1].metrics, users)
    assert_matches(monitor.history["item"][-1].metrics, items)
    a, b = unit(users)[matching], unit(items)[matching]
    cosines = a @ b.T
    joint = monitor.history["user_item"][-1].metrics
    assert joint["alignment"] == pytest.approx(((a - b) ** 2).sum(1).mean(), abs=1e-5)
    assert joint["modality_gap"] == pytest.approx(np.linalg.norm(a.mean(0) - b.mean(0)), abs=1e-5)
    forth, back = (1 / (c >= c.diagonal()[:, None]).sum(1) for c in (cosines, cosines.T))
    assert joint["view_retrieval"] == pytest.approx(forth.mean(), abs=1e-5)
    assert monitor.history["item"][-1].metrics["pair_retrieval"] == pytest.approx(back.mean())


@pytest.mark.parametrize("form", FORMS)
def test_under_lightning(form):
    make, build = FORMS[form]
    model, monitor = build(), UniformityMonitor(held_out=batches_of(make), **PAIR)
    trainer = trainer_with(monitor)
    trainer.fit(model, loader(batches_of(make)))
    assert monitor.verified == {"user": True, "item": True}
    assert_right(monitor, model, make(slice(None)))
    assert monitor.baseline.keys() == {"user", "item", "user_item"}
    assert "user_item/modality_gap" in trainer.callback_metrics
    assert "knn_accuracy" not in monitor.history["item"][-1].metrics
    drawn = {text.get_text().split()[-1] for text in monitor.plot().texts}
    assert drawn & monitor.history.keys() == {"user", "item"}


@pytest.mark.parametrize("form", FORMS)
def test_in_a_plain_loop(form):
    make, build = FORMS[form]
    model = build()
    monitor = RepresentationMonitor(model, held_out=batches_of(make), **PAIR)
    model.training_step(make(slice(40, 100))).backward()
    monitor.check()
    assert False not in monitor.verified.values()
    assert_right(monitor, model, make(slice(None)))


def test_the_step_corrects_an_order_that_nothing_else_shows():
    model = Recommender(lambda b: b[::-1], item=nn.Embedding(USERS, 16))
    make = FORMS["two kinds of id"][0]
    monitor = UniformityMonitor(**PAIR)
    trainer_with(monitor).fit(model, loader(batches_of(make)))
    monitor.history.update({k.removesuffix("_train"): v for k, v in monitor.history.items()})
    assert_right(monitor, model, make(slice(None)))


def test_only_clicked_pairs_count():
    def make(r):
        return IDS[r], ITEMS[r], (IDS[r] % 2).float()

    model, monitor = (
        Recommender(lambda b: b[:2]),
        UniformityMonitor(held_out=batches_of(make), **PAIR),
    )
    trainer_with(monitor).fit(model, loader(batches_of(make)))
    assert_right(monitor, model, make(slice(None)), matching=slice(1, None, 2))


class Ruined(Recommender):
    def __init__(self, ruin):
        super().__init__(lambda b: b)
        self.ruin = ruin

    def on_train_epoch_start(self):
        if self.current_epoch == 10 and self.ruin:
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0
            with torch.no_grad():
                self.ruin(self)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ruin", "critical"),
    [
        (None, set()),
        (lambda m: m.item_tower[2].weight.zero_(), {"item", "user_item"}),
        (lambda m: m.user_tower.weight.copy_(m.user_tower.weight[SHUFFLED]), {"user_item"}),
    ],
    ids=["healthy", "one tower", "their matching"],
)
def test_what_stops_a_run(ruin, critical):
    torch.manual_seed(0)
    batches = batches_of(FORMS["tuple"][0])
    monitor = UniformityMonitor(held_out=batches, stop_on_collapse=True, **PAIR)
    trainer = trainer_with(monitor, max_epochs=18, logger=L.loggers.TensorBoardLogger("."))
    trainer.fit(Ruined(ruin), loader(batches))
    found = {alert.layer for alert in monitor.alerts if alert.severity == "critical"}
    assert found <= critical
    # At this rate the item tower's spread dips from 0.6 to 0.07 in the warm-up, and comes back.
    assert [alert for alert in monitor.alerts if alert.epoch < 10] == []
    assert {alert.layer for alert in monitor.alerts if alert.epoch >= 10} == critical
    assert (monitor.stop_reason is not None) == (trainer.current_epoch < 18) == bool(ruin)
    for layer, history in monitor.history.items():
        replayed = rules.replay(history, layer=layer, baseline=monitor.baseline[layer])
        assert replayed == [alert for alert in monitor.alerts if alert.layer == layer]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pair": "user"}, "must be two names"),
        ({"pair": ("a", "b"), "layers": {"a": "user_tower"}}, "names 'b'"),
        ({"pair": ("a", "b"), "layers": {"a": "user_tower", "b": "user_tower"}}, "two different"),
        ({"pair": ("a", "b"), "layers": {"a": "user_tower", "b": "item_tower.0"}}, "shared space"),
    ],
)
def test_mistakes(arguments, message):
    make, build = FORMS["tuple"]
    with pytest.raises(ValueError, match=message):
        RepresentationMonitor(build(), held_out=batches_of(make), **arguments)


def test_a_tower_that_no_name_fits_waits_for_the_step():
    make, build = FORMS["tuple"]
    model = build()
    monitor = RepresentationMonitor(model, held_out=batches_of(make), pair=("shop", "user"))
    model.training_step(make(slice(40))).backward()
    items = model.towers(make(slice(None)))[1].detach()
    assert_matches_one_view(monitor.check()["shop"].metrics, items)
    with pytest.raises(ValueError, match='which module is the tower "shop"'):
        RepresentationMonitor(
            model.requires_grad_(False), held_out=batches_of(make), pair=("shop", "user")
        )


def test_an_augment_that_changes_nothing_is_refused():
    with pytest.raises(ValueError, match="augment= changes nothing"):
        RepresentationMonitor(Model(), held_out=held_out(), augment=lambda x: x.clone())


def test_one_that_seldom_changes_anything_is_not():
    def seldom(x):
        return -x if torch.rand(()) < 0.2 else x

    monitor = RepresentationMonitor(Model(), held_out=held_out(), augment=seldom)
    assert monitor.check()["projector"].metrics["alignment"] > 0


class Twice(Model):
    def loss(self, batch):
        return super().loss([batch[0], batch[0]])


@pytest.mark.parametrize("how", ["seen in the step", "equal views", "asked for"])
def test_views_that_differ_by_dropout(how):
    x = rows(2000, 1)
    model = Twice() if how == "seen in the step" else Model()
    monitor = UniformityMonitor(
        held_out=[(x, x) if how == "equal views" else (x,)],
        augment="dropout" if how == "asked for" else None,
        strict=True,
    )
    trainer_with(monitor).fit(model, train_loader())
    metrics = monitor.history["projector"][-1].metrics
    with torch.no_grad():
        assert_matches_one_view(metrics, model.eval().embed(x))
        model.backbone[3].train()
        a, b = (F.normalize(model.embed(x)) for _ in range(2))
    assert metrics["alignment"] == pytest.approx(float((a - b).square().sum(1).mean()), rel=0.15)
    assert "alignment" in monitor.baseline["projector"].metrics


def test_equal_views_without_dropout_are_one_view():
    model, x = Model(), rows(64)
    model.backbone[3].p = 0
    assert (
        "alignment"
        not in RepresentationMonitor(model, held_out=[(x, x)]).check()["projector"].metrics
    )
    with pytest.raises(ValueError, match="no dropout comes before"):
        RepresentationMonitor(model, held_out=[(x,)], augment="dropout")


def test_a_fall_in_the_pairs_spread_that_no_alert_names_still_has_a_status():
    model = Recommender(lambda b: b)
    monitor = RepresentationMonitor(model, held_out=batches_of(FORMS["tuple"][0]), **PAIR)
    model.user_tower.weight.data += 9
    model.item_tower[2].bias.data += 9
    monitor.check()
    assert monitor.status == "warning"


def test_dropout_inside_a_transformer_block_makes_two_views():
    model, tokens = (
        nn.TransformerEncoderLayer(4, 2, 16, batch_first=True),
        rows(2000, 1).view(-1, 4, 4),
    )
    with RepresentationMonitor(model, "output", held_out=[tokens], augment="dropout") as monitor:
        alignment = monitor.check()["output"].metrics["alignment"]
    with torch.no_grad():
        a, b = (F.normalize(model.train()(tokens).mean(1)) for _ in range(2))
    assert alignment == pytest.approx(float((a - b).square().sum(1).mean()), rel=0.15)
