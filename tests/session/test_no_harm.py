"""The run is the same with the monitor as without it, whatever goes wrong in monitoring."""

import pickle
import random

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.console import printed
from tests.forms import build, chain, is_unhooked
from tests.models import (
    Collapsing,
    Model,
    Validated,
    X,
    backbone,
    head,
    held_out,
    loader_of,
    train_loader,
    trainer_with,
)
from uniformity_monitor import UniformityMonitor


class Augmented(Dataset):
    """Draws on all three random streams."""

    def __len__(self):
        return 48

    def __getitem__(self, index):
        noise = random.random() + np.random.rand()
        return tuple(X[index] + 0.2 * noise * torch.randn(16) for _ in range(2))


class Stateful(Validated):
    """Its forward pass writes to buffers and to a teacher, in eval mode too."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(2, 2).requires_grad_(False)
        self.register_buffer("queue", torch.zeros(12))
        self.register_buffer("calls", torch.tensor(0))
        self.backbone[1].eval()

    def forward(self, x):
        z = self.projector(self.backbone(x + 0.01 * torch.randn_like(x)))
        self.queue += z.detach().mean(0)
        self.calls = self.calls + 1
        self.teacher.weight.data = self.teacher.weight * 0.9
        self.teacher.bias.data.add_(1)
        return z

    def embed(self, x):
        return self(x)


def outcome(make_monitor, loader_options, validation):
    random.seed(0)
    np.random.seed(0)
    model = Stateful()
    generator = torch.Generator().manual_seed(5)
    data = DataLoader(Augmented(), 16, shuffle=True, generator=generator, **loader_options)
    monitors = [make_monitor(data)] if make_monitor else []
    trainer_with(*monitors, logger=TensorBoardLogger(".")).fit(model, data, validation)
    assert all(monitor.history for monitor in monitors)
    return {
        "tensors": {key: value.tolist() for key, value in model.state_dict().items()},
        "flags": [module.training for module in model.modules()],
        "attributes": [sorted(vars(module)) for module in model.modules()],
        "hooks": [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()],
        "random": (random.random(), np.random.rand(), torch.rand(1).item()),
        "generator": generator.get_state().tolist(),
    }


def on_the_training_loader(data):
    return UniformityMonitor(held_out=data, every_n_steps=2, strict=True)


@pytest.mark.filterwarnings(
    "ignore:Found .* in eval mode", "ignore:You defined a `validation_step`"
)
@pytest.mark.parametrize(
    ("make_monitor", "loader_options", "validation"),
    [
        (on_the_training_loader, {}, None),
        (on_the_training_loader, {"num_workers": 2, "persistent_workers": True}, None),
        (lambda _: UniformityMonitor(held_out=Augmented(), strict=True), {}, loader_of(X)),
        (lambda _: UniformityMonitor(strict=True), {}, DataLoader(Augmented(), 16)),
        (lambda _: UniformityMonitor(strict=True), {}, loader_of(X)),
        (lambda _: UniformityMonitor(augment=lambda x: x.normal_(), strict=True), {}, None),
    ],
    ids=["shared", "workers", "held-out", "validation", "listening", "training"],
)
def test_the_run_is_bit_identical(make_monitor, loader_options, validation):
    expected = outcome(None, loader_options, validation)
    assert outcome(make_monitor, loader_options, validation) == expected


def test_only_the_first_step_and_those_just_before_a_check_are_tapped():
    tapped = []

    class Looking(UniformityMonitor):
        def on_train_batch_start(self, trainer, model, *args):
            super().on_train_batch_start(trainer, model, *args)
            tapped.extend([] if is_unhooked(model) else [trainer.global_step])

        def on_train_batch_end(self, trainer, model, *args):
            super().on_train_batch_end(trainer, model, *args)
            assert is_unhooked(model)

    data = DataLoader([(x, x) for x in torch.randn(640, 16)], 64)
    trainer_with(Looking(held_out=held_out())).fit(Model(), data)
    assert tapped == [0, 8, 9, 18, 19]


def test_a_compiled_model_is_not_compiled_again():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    counts = []
    for monitors in ([], [UniformityMonitor(held_out=held_out(), strict=True)]):
        torch.compiler.reset()
        model = Model()
        model.projector = torch.compile(model.projector, backend=backend)
        trainer_with(*monitors).fit(model, train_loader())
        counts.append(len(graphs))
    assert counts == [1, 2]


def test_a_dataset_with_workers_is_never_opened_in_the_main_process():
    class OpensOnFirstUse(Augmented):
        opened = False

        def __getitem__(self, index):
            self.opened = True
            return super().__getitem__(index)

    dataset = OpensOnFirstUse()
    loader = DataLoader(dataset, 64, num_workers=1, multiprocessing_context="fork")
    monitor = UniformityMonitor(held_out=loader, strict=True)
    trainer_with(monitor, max_epochs=1).fit(Model(), train_loader())
    assert monitor.history["projector"][0].n_samples == 48
    assert not dataset.opened


def test_the_monitor_and_the_model_pickle_in_mid_run():
    class Pickler(L.Callback):
        def on_train_epoch_end(self, trainer, model):
            self.copy = pickle.loads(pickle.dumps(monitor))
            pickle.dumps(model)

    monitor, pickler = UniformityMonitor(held_out=held_out()), Pickler()
    trainer_with(monitor, pickler, logger=TensorBoardLogger(".")).fit(Model(), train_loader())
    assert pickler.copy.history == monitor.history


def fail(error):
    def raiser(*args, **kwargs):
        raise error

    return raiser


def break_eigensolver(monkeypatch):
    monkeypatch.setattr(torch.linalg, "eigvalsh", fail(torch.linalg.LinAlgError("no convergence")))
    return {}


def exhaust_memory(monkeypatch):
    def forward(module, x):
        if module.global_step:
            raise torch.OutOfMemoryError("out of memory")
        return module.embed(x)

    return {"forward": forward}


class BrokenRule:
    name = "broken"
    __call__ = fail(ZeroDivisionError("a mistake"))


FAULTS = {
    "no convergence": break_eigensolver,
    "out of memory": exhaust_memory,
    "No space left": lambda _: {"jsonl": "/dev/full"},
    "a mistake": lambda _: {"rules": [BrokenRule()]},
    "no network": lambda _: {"on_alert": fail(ConnectionError("no network"))},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_warns_once_and_training_goes_on(fault, monkeypatch):
    model = Collapsing(bad=range(1, 9))
    monitor = UniformityMonitor(held_out=held_out(), **FAULTS[fault](monkeypatch))
    trainer = trainer_with(monitor, max_epochs=4, limit_val_batches=0)
    with pytest.warns(RuntimeWarning, match=fault) as caught:
        trainer.fit(model, train_loader())
    assert sum(fault in str(warning.message) for warning in caught) == 1
    assert trainer.global_step == 16
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


@pytest.mark.parametrize("fault", FAULTS)
def test_strict_raises(fault, monkeypatch):
    monitor = UniformityMonitor(held_out=held_out(), strict=True, **FAULTS[fault](monkeypatch))
    trainer = trainer_with(monitor, max_epochs=4, limit_val_batches=0)
    with pytest.raises(Exception, match=fault):
        trainer.fit(Collapsing(bad=range(1, 9)), train_loader())


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_fault_ends_nothing_through_warnings_or_early_stopping(monkeypatch, capsys):
    monitor = UniformityMonitor(held_out=held_out(), **break_eigensolver(monkeypatch))
    trainer = trainer_with(monitor, EarlyStopping("projector/vne", mode="max"))
    trainer.fit(Model(), train_loader())
    assert trainer.global_step == 8
    assert "no convergence" in printed(capsys)


def test_what_forward_logs_is_not_fed_by_the_monitor():
    def forward(m, x):
        m.log("input", x.mean(), on_step=True, on_epoch=True, batch_size=len(x))
        return chain(m, x)

    logged = []
    for monitors in ([], [UniformityMonitor(held_out=X + 5, strict=True)]):
        trainer = trainer_with(*monitors)
        model = build(lambda: {"backbone": backbone(), "projector": head()}, forward, forward)
        trainer.fit(model, train_loader())
        logged.append({k: v for k, v in trainer.callback_metrics.items() if "input" in k})
    assert logged[0] == logged[1] != {}
