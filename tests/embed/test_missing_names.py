"""A release of torch or Lightning that lacks a private name: one warning, and the same fit."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch import nn

from tests.models import Model, X, assert_measured, held_out, train_loader, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._adapters.lightning import _compat as lightning_compat
from uniformity_monitor._isolation import writes
from uniformity_monitor._torch import _compat
from uniformity_monitor._torch.sharding import why_unsupported


class Without:
    """An object without the attribute at a dotted path. The library itself still needs it."""

    def __init__(self, owner, path):
        self.owner, (self.name, _, self.rest) = owner, path.partition(".")

    def __getattr__(self, name):
        if name != self.name:
            return getattr(self.owner, name)
        if not self.rest:
            raise AttributeError(name)
        return Without(getattr(self.owner, name), self.rest)


class Counting(Model):
    """Its forward pass writes to a buffer that is too large to be copied as a matter of course."""

    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(2**16))
        self.backbone.register_forward_hook(lambda *_: (self.queue.add_(1), None)[1])


@pytest.fixture(autouse=True)
def _forget_the_kernels():
    yield
    _compat.argument_names.cache_clear()
    _compat.written_arguments.cache_clear()
    writes._may_write.cache_clear()


def in_lightning(is_watched):
    model, monitor = Counting(), UniformityMonitor(held_out=held_out(), strict=True, jsonl=False)
    trainer_with(*[monitor] * is_watched).fit(model, train_loader())
    return model, monitor


def in_a_plain_loop(is_watched):
    model = Counting()
    monitor = is_watched and RepresentationMonitor(model, held_out=held_out(), strict=True)
    optimiser = model.configure_optimizers()
    for epoch in range(2):
        for batch in train_loader():
            optimiser.zero_grad()
            model.loss(batch).backward()
            optimiser.step()
        if monitor:
            monitor.check(epoch)
    return model, monitor


def assert_one_warning_and_the_same_run(train, name, remove):
    unwatched, _ = train(False)
    remove()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, monitor = train(True)
    (message,) = (
        str(each.message) for each in caught if "uniformity_monitor:" in str(each.message)
    )
    assert name in message
    torch.testing.assert_close(model.state_dict(), unwatched.state_dict(), rtol=0, atol=0)
    assert len(monitor.history["projector"]) == 2
    assert_measured(monitor.history["projector"][-1].metrics, model)


@pytest.mark.parametrize("train", [in_lightning, in_a_plain_loop])
@pytest.mark.parametrize("name", _compat.PRIVATE_NAMES)
def test_each_name_of_torch(train, name, monkeypatch):
    def remove():
        monkeypatch.setattr(_compat, "torch", Without(torch, name))

    assert_one_warning_and_the_same_run(train, name, remove)


@pytest.mark.parametrize("name", ["_call_impl", "_replicate_for_data_parallel"])
def test_a_renamed_method_of_modules(name, monkeypatch):
    def rename():
        monkeypatch.setattr(nn.Module, "__call__", nn.Module._call_impl)
        monkeypatch.delattr(nn.Module, name)

    assert_one_warning_and_the_same_run(in_lightning, name, rename)


@pytest.mark.parametrize(
    "name",
    [
        "fit_loop.epoch_loop._batches_that_stepped",
        "fit_loop.restarted_mid_epoch",
        "fit_loop.epoch_loop.restarted_on_train_batch_end",
        "fit_loop.epoch_loop.val_loop._data_source",
    ],
)
def test_each_name_of_lightnings_loops(name, monkeypatch):
    def remove():
        for function in ("attribute", "missing"):
            real = getattr(lightning_compat, function)
            monkeypatch.setattr(
                lightning_compat, function, lambda t, paths, f=real: f(Without(t, name), paths)
            )

    assert_one_warning_and_the_same_run(in_lightning, name, remove)


def test_the_transfer_hook_is_still_the_one_that_lightning_would_choose():
    class Data(LightningDataModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return "the data module's"

    def chosen(data):
        trainer = SimpleNamespace(datamodule=data)
        module = SimpleNamespace(trainer=trainer, on_before_batch_transfer=lambda *_: "the model's")
        return lightning_compat.before_batch_transfer(module, X)

    assert chosen(Data()) == "the data module's"
    assert chosen(LightningDataModule()) == chosen(None) == "the model's"


def test_attributes_of_tensors_and_of_a_loaders_iterator():
    tensor, iterator = SimpleNamespace(is_inference=lambda: False), SimpleNamespace()
    assert (_compat.version_of(tensor), _compat.base_of(tensor)) == (0, tensor)
    _compat.watch_workers(iterator, on=True)
    assert (_compat.workers_are_alive(iterator), vars(iterator)) == (False, {})


def test_the_monitor_stays_out_of_an_fsdp_whose_weights_it_could_not_free():
    class FullyShardedDataParallel(nn.Module):
        pass

    assert "cannot free the gathered weights" in why_unsupported(FullyShardedDataParallel())


def test_no_name_is_missing_from_the_installed_versions():
    trainer = trainer_with(max_epochs=1)
    trainer.fit(Model(), train_loader())
    assert _compat.missing_names() == lightning_compat.missing_names(trainer) == []
