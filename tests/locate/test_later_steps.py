"""Later steps are traced too, so that the route follows training as it changes."""

import copy
from functools import partial

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.console import messages_in, printed
from tests.locate.steps import contrast, mlp, repel
from tests.models import X2, X, held_out, loader_of, rows, train_loader, trainer_with
from tests.naive import assert_matches_one_view
from uniformity_monitor import RepresentationMonitor, TransformersMonitor, UniformityMonitor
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
    assert printed(capsys).count("Training has changed") == 1


def head_after_a_warm_up(model, batch, step):
    if step < 8:
        return F.mse_loss(model.decoder(model.backbone(batch[0])), batch[0])
    return contrast(*(model.projector(model.backbone(view)) for view in batch))


@FRONT_ENDS
def test_a_head_that_joins_later_is_watched_and_is_not_compared_with_the_first(train, tmp_path):
    model, log = Changing(head_after_a_warm_up), tmp_path / "log.jsonl"
    monitor = train(model, train_loader(), held_out(), 8, jsonl=log, stop_on_collapse=True)
    widths = [report.dim for report in monitor.history["projector"]]
    assert (widths[:4], widths[5:]) == ([20] * 4, [8] * 3)
    assert_latest(monitor, model.projector(model.backbone(X)))
    assert_latest(monitor, model.backbone(X), "backbone")
    assert monitor.stop_reason is None
    assert monitor.baseline == read_log(log).baseline == {}


def test_a_head_of_the_same_width_starts_a_history_of_its_own():
    def loss(model, batch, step):
        z = [model.backbone(view) for view in batch]
        return contrast(*(z if step < 16 else map(model.projector, z)))

    model = Changing(loss)
    model.projector = nn.Sequential(nn.Linear(20, 5), nn.Linear(5, 20))
    monitor = under_lightning(model, train_loader(), held_out(), 11, stop_on_collapse=True)
    history = monitor.history["projector"]
    ranks = [report.metrics["centred_effective_rank"] for report in history]
    assert ranks[5] > 2.5 * ranks[6]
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

    data, held = sequences(range(2, 14)), sequences([8, 8], 9)
    monitor = under_lightning(Changing(loss, 4), data, held, 1, every_n_steps=3)
    assert monitor.verified["projector"] is None
    assert "differently from step to step" in printed(capsys)


@FRONT_ENDS
def test_a_short_last_batch_changes_nothing_and_says_nothing(train, capsys):
    def loss(model, batch, _):
        return repel(model.projector(model.backbone(batch[0]).view(len(batch[0]), -1)))

    model = Changing(loss)
    monitor = train(model, loader_of(X2[:35]), [X], 3)
    assert_latest(monitor, model.projector(model.backbone(X)))
    assert monitor.verified == {"projector": True, "backbone": True}
    assert [each.split()[0] for each in messages_in(capsys)] == ["Watching", "Verdict:"]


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


def test_a_schedule_is_followed_for_pairs_that_the_step_augments():
    def loss(model, batch, step):
        return contrast(*(faded(model, batch[0] + torch.randn_like(batch[0]), step) for _ in "ab"))

    model = Changing(loss)
    monitor = under_lightning(model, loader_of(X, batch_size=32), loader_of(X), 4)
    assert_latest(monitor, faded(model, X, 11))
    assert "view_retrieval" in monitor.history["projector"][-1].metrics


def test_a_transformers_trainer_follows_a_schedule_under_accumulation():
    transformers = pytest.importorskip("transformers")

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.projector, self.adapter = mlp(16, 20), mlp(20, 8), nn.Linear(8, 8)

        def embed(self, x, step):
            return faded(self, x, step)

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return repel(model.embed(inputs["x"], self.state.global_step))

    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        "out", max_steps=9, gradient_accumulation_steps=2, remove_unused_columns=False, **quiet
    )
    model, data = Model(), [{"x": x} for x in X]
    monitor = TransformersMonitor(held_out=DataLoader(data, 30), every_n_steps=3, strict=True)
    Trainer(model, arguments, train_dataset=data, callbacks=[monitor]).train()
    assert_latest(monitor, model.embed(X, 8))


def sometimes_mixed(model, batch, step, generator):
    h = model.backbone(batch[0])
    if step and generator.random() < 0.5:
        h = 0.6 * h + 0.4 * h.roll(1, 0)
    return repel(model.projector(h))


def with_a_drawn_gain(model, batch, step, generator):
    gain = generator.uniform(0.5, 2) if step else 1.0
    return repel(model.projector(model.backbone(batch[0] * gain)))


@FRONT_ENDS
@pytest.mark.parametrize("loss", [sometimes_mixed, with_a_drawn_gain])
def test_what_a_private_generator_decides_does_not_enter_the_route(loss, train, capsys):
    model = Changing(partial(loss, generator=np.random.default_rng(0)))
    assert_latest(train(model, train_loader(), [X], 8), model.projector(model.backbone(X)))
    assert "Training has changed" not in printed(capsys)


def test_a_number_on_the_inputs_is_followed_once_it_has_moved_steadily():
    model = Changing(lambda m, b, step: repel(m.projector(m.backbone(b[0] * (1 + step / 100)))))
    monitor = under_lightning(model, train_loader(), [X], 5)
    assert_latest(monitor, model.projector(model.backbone(X * 1.19)))


def test_heads_in_a_list_are_told_apart():
    model = Changing(lambda m, b, step: repel(m.heads[step % 2](m.backbone(b[0]))))
    model.heads = nn.ModuleList([mlp(20, 8), mlp(20, 8)])
    monitor = under_lightning(model, train_loader(), [X], 6)
    assert_latest(monitor, model.heads[0](model.backbone(X)))


def test_a_head_after_the_projector_leaves_the_backbone_and_its_baseline():
    def loss(model, batch, step):
        z = model.projector(model.backbone(batch[0]))
        return repel(z if step < 4 else model.head(z))

    model = Changing(loss)
    model.head = mlp(8, 5)
    monitor = under_lightning(model, train_loader(), [X], 6)
    assert_latest(monitor, model.head(model.projector(model.backbone(X))))
    assert_latest(monitor, model.backbone(X), "backbone")
    assert list(monitor.baseline) == ["backbone"]


def test_pairs_keep_the_first_steps_augmentation_while_the_network_follows_a_schedule():
    def loss(model, batch, step):
        views = (batch[0] + (0.01 + step) * torch.randn_like(batch[0]) for _ in range(2))
        return contrast(*(faded(model, view, step + 8) for view in views))

    model = Changing(loss)
    monitor = under_lightning(model, loader_of(X, batch_size=32), loader_of(X), 3)
    assert_latest(monitor, faded(model, X, 16))
    assert monitor.history["projector"][-1].metrics["view_retrieval"] == 1


def test_two_optimisers_that_follow_one_backward_pass():
    model = Changing(fading_in)
    parts = model.backbone, nn.ModuleList([model.projector, model.adapter])
    optimisers = [torch.optim.SGD(part.parameters(), 1e-3) for part in parts]
    with RepresentationMonitor(model, held_out=[X], strict=True) as monitor:
        for step in range(12):
            fading_in(model, (X, X2), step).backward()
            for optimiser in optimisers:
                optimiser.step()
            if step % 4 == 3:
                monitor.check(step=step)
    assert_latest(monitor, faded(model, X, 11))


def test_two_monitors_of_a_plain_loop_leave_no_hook():
    model = Changing(fading_in)
    optimiser, attributes = model.configure_optimizers(), set(vars(model.backbone))
    monitors = [RepresentationMonitor(model, held_out=[X], strict=True) for _ in range(2)]
    for step in range(12):
        fading_in(model, (X, X2), step).backward()
        optimiser.step()
        for monitor in monitors if step % 3 == 2 else ():
            monitor.check(step=step)
    for monitor in monitors:
        monitor.close()
    assert set(vars(model.backbone)) == attributes


def test_the_last_step_before_a_check_by_steps_is_the_one_that_is_traced():
    model = Changing(fading_in)
    monitor = under_lightning(model, train_loader(), [X], 3, every_n_steps=6)
    assert_latest(monitor, faded(model, X, 11))
