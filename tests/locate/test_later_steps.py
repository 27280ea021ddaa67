"""Later steps are traced too, so that the route follows training as it changes."""

import copy

import lightning.pytorch as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.locate.steps import contrast, mlp, repel
from tests.models import X2, X, held_out, loader_of, rows, train_loader, trainer_with
from tests.naive import assert_matches_one_view
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._record.log import read_log
from uniformity_monitor._session import retracer
from uniformity_monitor.rules import replay


@pytest.fixture(autouse=True)
def _a_busy_machine_traces_as_often(monkeypatch):
    monkeypatch.setattr(retracer, "_FREE_SECONDS", 1e9)


class Changing(L.LightningModule):
    """`loss_at(model, batch, step)` is its training step."""

    def __init__(self, loss_at, width=16):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.projector = mlp(width, 20), mlp(20, 8)
        self.adapter, self.decoder = nn.Linear(8, 8), nn.Linear(20, 16)
        self.other_head, self.loss_at = mlp(20, 6), loss_at

    def training_step(self, batch):
        return self.loss_at(self, batch, self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def under_lightning(model, data, held, epochs, watched=True, **options):
    monitors = [UniformityMonitor(held_out=held, strict=True, **options)] * watched
    trainer_with(*monitors, max_epochs=epochs).fit(
        model, data if isinstance(data, DataLoader) else DataLoader(data, None)
    )
    return monitors and monitors[0]


def in_a_loop(model, data, held, epochs, watched=True, **options):
    optimiser, step = model.configure_optimizers(), 0
    monitor = watched and RepresentationMonitor(model, held_out=held, strict=True, **options)
    for epoch in range(epochs):
        for batch in data:
            optimiser.zero_grad()
            model.loss_at(model, batch, step).backward()
            optimiser.step()
            step += 1
        if monitor:
            monitor.check(epoch, step)
    if monitor:
        monitor.close()
    return monitor


FRONT_ENDS = pytest.mark.parametrize("train", [under_lightning, in_a_loop])


def assert_latest(monitor, expected, key="projector"):
    assert_matches_one_view(monitor.history[key][-1].metrics, expected.detach())


def faded(model, x, step):
    z, alpha = model.projector(model.backbone(x)), step / 20
    return (1 - alpha) * z + alpha * model.adapter(z)


def fading_in(model, batch, step):
    return contrast(*(faded(model, view, step) for view in batch))


@FRONT_ENDS
def test_a_scheduled_number_has_its_latest_value_at_each_check(train, capsys):
    model = Changing(fading_in)
    monitor = train(model, train_loader(), [X], 4)
    assert_latest(monitor, faded(model, X, 15))
    assert monitor.verified["projector"] is True
    assert "projector" in monitor.baseline
    assert capsys.readouterr().out.count("Training has changed") == 1


def head_after_a_warm_up(model, batch, step):
    if step < 8:
        return F.mse_loss(model.decoder(model.backbone(batch[0])), batch[0])
    return contrast(*(model.projector(model.backbone(view)) for view in batch))


@FRONT_ENDS
def test_a_head_that_joins_later_is_watched_and_is_not_compared_with_the_first(train, tmp_path):
    model, log = Changing(head_after_a_warm_up), tmp_path / "log.jsonl"
    monitor = train(model, train_loader(), held_out(), 8, jsonl=log, stop_on_collapse=True)
    assert [report.dim for report in monitor.history["projector"]][:3] == [20, 20, 8]
    assert_latest(monitor, model.projector(model.backbone(X)))
    assert_latest(monitor, model.backbone(X), "backbone")
    assert monitor.stop_reason is None
    assert monitor.baseline == read_log(log).baseline == {}


def test_a_head_of_the_same_width_starts_a_history_of_its_own():
    def loss(model, batch, step):
        z = [model.backbone(view) for view in batch]
        return contrast(*(z if step < 16 else map(model.projector, z)))

    model = Changing(loss)
    model.projector = nn.Sequential(nn.Linear(20, 4), nn.Linear(4, 20))
    monitor = under_lightning(model, train_loader(), held_out(), 9, stop_on_collapse=True)
    history = monitor.history["projector"]
    ranks = [report.metrics["centred_effective_rank"] for report in history]
    assert ranks[3] > 2.5 * ranks[4]
    assert (
        [alert for alert in monitor.alerts if alert.layer == "projector"] == replay(history) == []
    )


def in_turns(model, batch, step):
    head = model.other_head if step % 2 else model.projector
    return contrast(*(head(model.backbone(view)) for view in batch))


@FRONT_ENDS
def test_tasks_that_take_turns_do_not_move_the_layer(train):
    monitor = train(Changing(in_turns), train_loader(), held_out(), 6)
    assert {report.dim for report in monitor.history["projector"]} == {8}
    assert "projector" in monitor.baseline


@FRONT_ENDS
def test_a_head_that_is_retired_gives_way_to_its_successor(train):
    model = Changing(lambda model, batch, step: in_turns(model, batch, step > 4))
    assert_latest(train(model, train_loader(), [X], 6), model.other_head(model.backbone(X)))


def sequences(lengths, seed=0):
    return [{"x": rows(12 * n, seed + n, 4).view(12, n, 4)} for n in lengths]


BY_LENGTH = {
    "a mean": lambda h: h.sum(1) / h.size(1),
    "a root": lambda h: h.sum(1) * h.size(1) ** -0.5,
    "the last token": lambda h: h[:, h.size(1) - 1],
    "the first half": lambda h: h[:, : h.size(1) // 2].mean(1),
}


@FRONT_ENDS
@pytest.mark.parametrize("name", BY_LENGTH)
def test_a_length_that_the_step_computes_with_is_each_held_out_batchs_own(name, train):
    def embed(model, x):
        return model.projector(BY_LENGTH[name](model.backbone(x)))

    model, held = Changing(lambda m, b, _: repel(embed(m, b["x"])), 4), sequences([12, 16, 22], 9)
    monitor = train(model, sequences([6, 8, 10]), held, 3)
    assert_latest(monitor, torch.cat([embed(model, each["x"]) for each in held]))
    assert monitor.verified["projector"] is True
    # The first step's route gave the baseline the wrong length.
    assert "projector" not in monitor.baseline


def test_a_route_that_depends_on_the_length_in_no_known_way_is_not_verified(capsys):
    def loss(model, batch, _):
        return repel(model.projector(sum(model.backbone(token) for token in batch["x"].unbind(1))))

    monitor = under_lightning(Changing(loss, 4), sequences([3, 5]), sequences([8, 8], 9), 1)
    assert monitor.verified["projector"] is None
    assert "steps of different shapes give different routes" in capsys.readouterr().out


@FRONT_ENDS
def test_a_short_last_batch_changes_nothing_and_says_nothing(train, capsys):
    def loss(model, batch, _):
        return repel(model.projector(model.backbone(batch[0]).view(len(batch[0]), -1)))

    model = Changing(loss)
    monitor = train(model, loader_of(X2[:35]), [X], 3)
    assert_latest(monitor, model.projector(model.backbone(X)))
    assert monitor.verified == {"projector": True, "backbone": True}
    assert (
        "step" not in capsys.readouterr().out.rpartition("is not verified")[2].split("Verdict")[0]
    )


@pytest.mark.parametrize(("scale", "verdict"), [(1, True), (3, False)])
def test_a_proof_on_equal_embeddings_waits_until_they_differ(scale, verdict):
    model = Changing(lambda m, b, _: F.mse_loss(m.projector(m.backbone(b[0])), b[0][:, :8] * 9))
    nn.init.zeros_(model.projector[2].weight)
    seen = []

    class AfterTheFirstStep(L.Callback):
        def on_train_batch_end(self, *_):
            seen.append(monitor.verified["projector"])

    monitor = UniformityMonitor(
        "projector", held_out=[X], forward=lambda m, x: m.projector(m.backbone(x * scale))
    )
    trainer_with(monitor, AfterTheFirstStep()).fit(model, train_loader())
    assert (seen[0], monitor.verified["projector"]) == (None, verdict)


@FRONT_ENDS
@pytest.mark.parametrize("loss", [fading_in, head_after_a_warm_up, in_turns])
def test_training_stays_bit_identical(loss, train):
    first = Changing(loss)
    first.backbone.extend([nn.BatchNorm1d(20), nn.Dropout(0.2)])
    second = copy.deepcopy(first)
    for model, watched in ((first, True), (second, False)):
        torch.manual_seed(1)
        train(model, train_loader(shuffle=True), held_out(), 5, watched)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@FRONT_ENDS
def test_a_step_that_has_not_changed_costs_no_pass(train):
    model, calls = Changing(lambda m, b, _: in_turns(m, b, 0)), []
    model.backbone.register_forward_hook(lambda m, *_: calls.append(m.training))
    train(model, train_loader(), [X], 3)
    assert calls[-9:] == [True] * 8 + [False]


def test_nothing_is_traced_once_the_time_for_it_is_spent(monkeypatch):
    monkeypatch.setattr(retracer, "_FREE_SECONDS", 0)
    monkeypatch.setattr(retracer, "_SHARE_OF_THE_RUN", 0)
    traced = []

    def loss(model, batch, step):
        traced.extend([step] * torch.overrides.has_torch_function([batch[0]]))
        return in_turns(model, batch, 0)

    under_lightning(Changing(loss), train_loader(), held_out(), 4)
    assert traced == [0, 3]


def test_a_loop_that_ends_with_a_check_leaves_nothing_on_the_model():
    model = Changing(fading_in)
    optimiser, monitor = model.configure_optimizers(), RepresentationMonitor(model, held_out=[X])
    for step in range(12):
        fading_in(model, (X, X2), 0).backward()
        optimiser.step()
        if step % 4 == 3:
            monitor.check(step=step)
    model.backbone(X)
    assert not torch.overrides.has_torch_function([X])
    assert "forward" not in vars(model.projector)
    monitor.close()


@FRONT_ENDS
def test_a_schedule_is_followed_for_two_towers_with_inputs_of_their_own(train):
    def loss(model, batch, step):
        return contrast(faded(model, batch[0], step), model.text(batch[1]))

    model, texts = Changing(loss), rows(90, seed=5, width=6)
    model.text = mlp(6, 8)
    monitor = train(model, loader_of(X, texts, batch_size=32), loader_of(X, texts), 4)
    assert_latest(monitor, faded(model, X, 11))
    assert_latest(monitor, model.text(texts), "embedding_2")


@FRONT_ENDS
def test_a_schedule_is_followed_for_pairs_that_the_step_augments(train):
    def loss(model, batch, step):
        return contrast(*(faded(model, batch[0] + torch.randn_like(batch[0]), step) for _ in "ab"))

    model = Changing(loss)
    monitor = train(model, loader_of(X, batch_size=32), loader_of(X), 4)
    assert_latest(monitor, faded(model, X, 11))
    assert "view_retrieval" in monitor.history["projector"][-1].metrics
