"""A check runs no more at once than the user does, and running out of memory ends no fit."""

import multiprocessing
import os
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.console import printed
from tests.locate.steps import repel
from tests.models import X2, Model, X, assert_measured, held_out, loader_of, rows, trainer_with
from tests.naive import assert_matches
from uniformity_monitor import RepresentationMonitor, UniformityMonitor


class InPieces(Model):
    """Like a loss that caches gradients, it runs a large batch a few rows at a time."""

    def __init__(self):
        super().__init__()
        self.backbone.register_forward_hook(lambda _, __, h: SIZES.append(len(h)))

    def training_step(self, batch, batch_idx):
        return repel(torch.cat([self.embed(part) for part in batch[0].split(6)]))


SIZES = []


@pytest.mark.parametrize("data", [None, X, TensorDataset(X)], ids=["training", "rows", "dataset"])
def test_no_pass_is_larger_than_trainings(data):
    SIZES.clear()
    model, monitor = InPieces(), UniformityMonitor(held_out=data, strict=True)
    trainer_with(monitor, max_epochs=1).fit(model, loader_of(X, batch_size=30))
    assert max(SIZES) == 6
    assert_measured(next(iter(monitor.history.values()))[-1].metrics, model, x2=None)


class OfPackedTexts(nn.Module):
    def __init__(self, most):
        super().__init__()
        self.encoder, self.most = nn.EmbeddingBag(50, 12), most

    def forward(self, input_ids, offsets):
        if len(offsets) > self.most and not self.training:
            raise torch.OutOfMemoryError("no room")
        return self.encoder(input_ids, offsets)


def pack(texts):
    lengths = torch.tensor([0, *map(len, texts[:-1])])
    return {"input_ids": torch.cat(texts), "offsets": lengths.cumsum(0)}


TEXTS = [torch.randint(50, (2 + index % 5,)) for index in range(70)]


def test_packed_texts_are_loaded_again_in_smaller_batches():
    model = OfPackedTexts(most=9)
    monitor = RepresentationMonitor(model, held_out=DataLoader(TEXTS, 32, collate_fn=pack))
    repel(model(**pack(TEXTS[:8]))).backward()
    assert_matches(monitor.check()["projector"].metrics, model(**pack(TEXTS)))
    assert set(monitor.verified.values()) == {True}


@pytest.mark.filterwarnings("ignore:.*failed with OutOfMemoryError")
def test_packed_batches_that_never_fit_cost_checks_until_there_is_room():
    model = OfPackedTexts(most=9)
    monitor = RepresentationMonitor(model, held_out=[pack(TEXTS[:35]), pack(TEXTS[35:])])
    repel(model(**pack(TEXTS[:8]))).backward()
    assert monitor.check() == {}
    assert (monitor.status, monitor.alerts[-1].rule) == ("cannot_judge", "blind")
    model.most = 35
    assert_matches(monitor.check()["projector"].metrics, model(**pack(TEXTS)))


def test_a_model_that_never_fits_in_eval_mode_still_trains():
    class Greedy(Model):
        def embed(self, x):
            if not self.training:
                raise torch.OutOfMemoryError("no room")
            return super().embed(x)

    monitor = UniformityMonitor(held_out=held_out(), forward=lambda m, x: m.embed(x))
    trainer = trainer_with(monitor)
    with pytest.warns(RuntimeWarning, match="OutOfMemoryError"):
        trainer.fit(Greedy(), loader_of(X, X2))
    assert (trainer.global_step, monitor.status) == (12, "cannot_judge")


@pytest.mark.filterwarnings("ignore:.*OutOfMemoryError")
def test_trainings_batches_are_measured_once_there_is_room():
    def forward(m, x):
        if m.global_step < 8:
            raise torch.OutOfMemoryError("no room")
        return m.embed(x)

    model, monitor = Model(), UniformityMonitor(forward=forward)
    trainer_with(monitor, max_epochs=3).fit(model, loader_of(X, X2))
    assert [report.step for report in monitor.history["projector_train"]] == [12, 18]
    assert_measured(monitor.history["projector_train"][-1].metrics, model)


def test_a_collate_function_may_fill_the_same_memory_each_time():
    buffer = torch.empty(2, 15, 16)

    def collate(samples):
        return list(buffer.copy_(torch.stack([torch.stack(each) for each in samples], 1)))

    model = Model().eval()
    reused, fresh = (
        RepresentationMonitor(model, held_out=loader_of(X, X2, batch_size=15, collate_fn=each))
        for each in (collate, None)
    )
    assert reused.check()["projector"].metrics == fresh.check()["projector"].metrics


class Jittered(TensorDataset):
    def __init__(self):
        super().__init__(X)
        self.draw = torch.Generator().manual_seed(3)

    def __getitem__(self, index):
        return X[index] + torch.randn(16, generator=self.draw)


def test_persistent_workers_serve_every_check_alike_and_may_die_between_them():
    before = set(multiprocessing.active_children())
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    model = Model().eval()
    with RepresentationMonitor(model, held_out=DataLoader(Jittered(), 16, **options)) as monitor:
        workers = set(multiprocessing.active_children()) - before
        first, second = (monitor.check()["projector"].metrics for _ in range(2))
        assert len(workers) == 2
        assert set(multiprocessing.active_children()) - before == workers
        for worker in workers:
            os.kill(worker.pid, signal.SIGKILL)
            worker.join()
        assert first == second == monitor.check()["projector"].metrics
    assert set(multiprocessing.active_children()) == before


def test_the_printed_cost_is_that_of_the_samples_in_a_list(capsys):
    monitor = UniformityMonitor(held_out=[(part,) for part in rows(116).split(32)])
    trainer_with(monitor, max_epochs=1).fit(Model(), loader_of(X[:58], X2[:58], batch_size=29))
    assert "add about 33% to training" in printed(capsys)
