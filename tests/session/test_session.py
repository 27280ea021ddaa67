"""When the routes are settled and the baseline is taken, in loops that are out of the ordinary."""

from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter

from tests.models import (
    X2,
    Model,
    Validated,
    X,
    assert_measured,
    held_out,
    loader_of,
    train_loader,
    trainer_with,
)
from uniformity_monitor import RepresentationMonitor, UniformityMonitor


class Adversarial(Model):
    """Its first backward pass trains only a critic of the embeddings."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.critic = False, nn.Linear(12, 1)

    def training_step(self, batch, batch_idx):
        own, critics = self.optimizers()
        scores = self.critic(self.embed(batch[0]).detach())
        self.manual_backward(F.binary_cross_entropy_with_logits(scores, torch.ones_like(scores)))
        critics.step()
        self.manual_backward(self.loss(batch))
        own.step()
        self.zero_grad()

    def configure_optimizers(self):
        own = [*self.backbone.parameters(), *self.projector.parameters()]
        return [torch.optim.SGD(part, 0.1) for part in (own, self.critic.parameters())]


class Iterating(Model):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class WithProxies(Model):
    def __init__(self):
        super().__init__()
        self.proxies = nn.ParameterList(torch.randn(4) for _ in range(1100))
        self.register_buffer("ballast", torch.empty(2**30 + 1, dtype=torch.uint8), persistent=False)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + self.proxies[500].square().sum()


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
@pytest.mark.parametrize("kind", [Adversarial, Iterating, WithProxies])
def test_the_baseline_is_of_the_first_weights_and_training_is_unchanged(kind):
    monitor, weights = UniformityMonitor(held_out=held_out(), strict=True), []
    for monitors in ([], [monitor]):
        model = kind()
        trainer_with(*monitors).fit(model, train_loader())
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert set(monitor.verified.values()) == {True}
    assert_measured(monitor.baseline["projector"].metrics, kind())
    assert_measured(monitor.history["projector"][-1].metrics, model)


def test_a_validation_loader_that_lightning_has_not_built_yet_gives_the_baseline():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return train_loader()

        def val_dataloader(self):
            return loader_of(X)

    monitor = UniformityMonitor(strict=True)
    trainer = trainer_with(monitor, num_sanity_val_steps=0, check_val_every_n_epoch=2)
    trainer.fit(Validated(), datamodule=Data())
    assert_measured(monitor.baseline["projector"].metrics, Validated(), x2=None)


def test_first_weights_that_turn_out_to_be_dead_are_not_kept_as_healthy():
    model = Model()
    model.projector[2].requires_grad_(False).weight.zero_()
    monitor = UniformityMonitor(held_out=held_out(), keep_healthy_checkpoint=True, strict=True)
    trainer_with(monitor, max_epochs=1).fit(model, train_loader())
    assert monitor.baseline["projector"].metrics["spread"] == pytest.approx(0, abs=1e-6)
    assert not list(Path().glob("**/healthy.ckpt"))


def sequential():
    model = Model()
    return nn.Sequential(model.backbone, model.projector)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_a_model_can_be_traced_while_the_monitor_waits_for_a_step():
    model = sequential()
    with SummaryWriter("board") as writer, RepresentationMonitor(model, held_out=X) as monitor:
        writer.add_graph(model, X)
        torch.pdist(model(X2)).mean().backward()
        monitor.check(0)
    assert set(monitor.verified.values()) == {True}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_copy_that_was_made_while_it_waited_can_be_scripted():
    model = sequential().eval()
    with RepresentationMonitor(model, held_out=X):
        average = torch.optim.swa_utils.AveragedModel(model).module
    assert torch.equal(torch.jit.script(average)(X), model(X))


def test_a_users_hook_keeps_no_held_out_rows():
    class Keeper:
        def __init__(self):
            self.features = []

        def keep(self, module, inputs, output):
            self.features.append(output)

    model, keeper = sequential(), Keeper()
    model[0].register_forward_hook(keeper.keep)
    with RepresentationMonitor(model, held_out=X, strict=True) as monitor:
        torch.pdist(model(X2[:7])).mean().backward()
        monitor.check(0)
    assert [len(each) for each in keeper.features] == [7]


def test_a_model_that_keeps_one_strided_value_is_checked():
    model = sequential()
    with RepresentationMonitor(model, held_out=X, strict=True) as monitor:
        model.last_target = X2[:1, 0]
        assert monitor.check(0)["projector"].n_samples == len(X)
