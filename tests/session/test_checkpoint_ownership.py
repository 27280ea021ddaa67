"""A healthy checkpoint belongs to one run, and `restore` loads the weights that were checked."""

import argparse
import collections
import copy
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO

from tests.models import (
    Collapsing,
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
from uniformity_monitor._checkpoints import files as checkpoint_files

FIXTURES = Path(__file__).parents[1] / "fixtures" / "formats"
KEEP = {"keep_healthy_checkpoint": True, "strict": True}
pytestmark = pytest.mark.filterwarnings("ignore:.*exists", "ignore:You defined a `validation_step`")


def assert_same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def restored(monitor, model=None):
    monitor.restore(model := model or Model())
    return model


def fit(model=None, *callbacks, epochs=2, path=None, keep=KEEP, **options):
    monitor, model = UniformityMonitor(held_out=X, jsonl=False, **keep), model or Model()
    trainer = trainer_with(monitor, *callbacks, max_epochs=epochs, **options)
    trainer.fit(model, train_loader(), ckpt_path=path)
    return monitor, model, trainer


def train(model, monitor, epochs):
    optimiser = model.configure_optimizers()
    for epoch in epochs:
        for batch in train_loader():
            optimiser.zero_grad()
            model.loss(batch).backward()
            optimiser.step()
        monitor.check(epoch)


def names():
    return sorted(path.name for path in Path().glob("*healthy*"))


@pytest.mark.parametrize("root", [".", "memory://shared"])
def test_runs_that_share_a_folder_each_keep_their_own(root):
    runs = [fit(epochs=epochs, default_root_dir=root) for epochs in (1, 2, 3)]
    paths = [os.path.basename(monitor.healthy_checkpoint) for monitor, *_ in runs]
    assert paths == ["healthy.ckpt", "healthy-v1.ckpt", "healthy-v2.ckpt"]
    for monitor, model, _ in runs:
        assert_same_weights(restored(monitor), model)


@pytest.mark.parametrize("is_a_folder", [False, True])
def test_runs_that_save_at_once_get_different_names(is_a_folder):
    def save(number):
        draft = Path(f"draft-{number}")
        file = draft / "weights" if is_a_folder else draft
        file.parent.mkdir(exist_ok=True)
        file.write_text(str(number))
        return checkpoint_files.move_to_new_name(str(draft), os.path.abspath("healthy"))

    with ThreadPoolExecutor(8) as pool:
        paths = [Path(path, "weights" * is_a_folder) for path in pool.map(save, range(64))]
    assert [path.read_text() for path in paths] == list(map(str, range(64)))


def test_the_path_is_given_only_while_the_file_is_this_runs():
    assert UniformityMonitor(**KEEP).healthy_checkpoint is None
    first, *_ = fit()
    assert first.healthy_checkpoint == os.path.abspath("healthy.ckpt")
    os.chmod("healthy.ckpt", 0o444)
    assert first.healthy_checkpoint
    os.remove("healthy.ckpt")
    assert first.healthy_checkpoint is None
    second, *_ = fit()
    assert (first.healthy_checkpoint, names()) == (None, ["healthy.ckpt"])
    with pytest.raises(ValueError, match="removed, or replaced"):
        first.restore(Model())
    assert second.healthy_checkpoint == os.path.abspath("healthy.ckpt")


@pytest.mark.parametrize("source", ["healthy-v1.ckpt", "last.ckpt"])
def test_a_resumed_run_continues_its_own_and_a_second_branch_does_not(source):
    fit(epochs=1)
    others = Path("healthy.ckpt").read_bytes()
    fit()[2].save_checkpoint("last.ckpt")
    resumed, model, _ = fit(epochs=3, path=source)
    assert names() == ["healthy-v1.ckpt", "healthy.ckpt"]
    branch, *_ = fit(epochs=4, path="last.ckpt")
    assert branch.healthy_checkpoint == os.path.abspath("healthy-v2.ckpt")
    assert_same_weights(restored(resumed), model)
    assert Path("healthy.ckpt").read_bytes() == others


def test_a_run_that_is_resumed_into_another_folder_can_restore_from_the_old_one():
    first, model, _ = fit(logger=CSVLogger("logs"))
    path = first.healthy_checkpoint
    monitor, *_ = fit(epochs=3, path=path, keep={}, logger=CSVLogger("logs"))
    assert monitor.healthy_checkpoint == path
    assert_same_weights(restored(monitor), model)


class Payload:
    def __reduce__(self):
        return open, (os.path.abspath("code-has-run"), "w")


def test_a_checkpoint_chooses_no_file_to_read_or_write():
    Path("elsewhere").mkdir()
    torch.save({"state_dict": Payload()}, "elsewhere/healthy.ckpt")
    fit(Collapsing(bad=()), keep={})[2].save_checkpoint("given.ckpt")
    checkpoint = torch.load("given.ckpt")
    (state,) = checkpoint["callbacks"].values()
    state |= {"format_version": 3, "healthy_checkpoint": (0, 4, "elsewhere/healthy.ckpt")}
    torch.save(checkpoint, "given.ckpt")
    keep = KEEP | {"stop_on_collapse": True}
    monitor, model, _ = fit(Collapsing(bad=range(99)), epochs=9, path="given.ckpt", keep=keep)
    assert "elsewhere" not in monitor.stop_reason
    with pytest.raises(ValueError, match="not in this run's folder"):
        monitor.restore(model)
    assert os.listdir("elsewhere") == ["healthy.ckpt"]
    assert not Path("code-has-run").exists()


class Config(dict):
    pass


def test_objects_in_a_checkpoint_are_neither_run_nor_in_the_way():
    class WithExtras(Model):
        def on_save_checkpoint(self, checkpoint):
            queue, table = collections.deque([1]), collections.defaultdict(list, a=[1])
            config = argparse.Namespace(path=Path("data"), nested=Config(width=np.int64(3)))
            checkpoint["extras"] = [Payload(), config, queue, table, np.ones(3)]

    monitor, model, _ = fit(WithExtras())
    assert_same_weights(restored(monitor), model)
    assert not Path("code-has-run").exists()


@pytest.mark.skipif(not hasattr(L.callbacks, "EMAWeightAveraging"), reason="needs Lightning 2.6")
@pytest.mark.parametrize("source", [X, None], ids=["held out", "validation"])
@pytest.mark.parametrize("order", [1, -1])
def test_under_weight_averaging_restore_gives_what_was_measured(source, order):
    monitor = UniformityMonitor(held_out=source, **KEEP)
    callbacks = [monitor, L.callbacks.EMAWeightAveraging(decay=0.9)][::order]
    trainer_with(*callbacks).fit(Validated(), train_loader(), loader_of(X))
    assert_measured(monitor.history["projector"][-1].metrics, restored(monitor), x2=None)


def test_what_the_model_does_after_the_check_or_as_it_is_saved_is_not_restored():
    class Editing(Model):
        def __init__(self):
            super().__init__()
            self.backbone[0].requires_grad_(False)

        def on_train_epoch_end(self):
            self.projector[0].weight.data[:12] = 0

        def on_save_checkpoint(self, checkpoint):
            weights = checkpoint["state_dict"].items()
            checkpoint["state_dict"] = {f"net.{k}": v for k, v in weights if ".0." not in k}

    monitor, *_ = fit(Editing(), epochs=1)
    assert_measured(monitor.history["projector"][-1].metrics, restored(monitor), x2=None)


def test_pruning_that_is_made_permanent_at_the_end():
    model = Model()
    pruning = L.callbacks.ModelPruning(
        "l1_unstructured", [(model.projector[0], "weight")], amount=0.3
    )
    monitor, *_ = fit(model, pruning)
    metrics = monitor.history["projector"][-1].metrics
    assert_measured(metrics, restored(monitor, model), x2=None)


def test_a_model_that_builds_and_resizes_itself_as_it_is_loaded():
    class Growing(Model):
        def configure_model(self):
            if not hasattr(self, "seen"):
                self.register_buffer("seen", torch.zeros(0))

        def on_train_batch_end(self, *_):
            self.seen = torch.arange(float(self.global_step))

        def on_load_checkpoint(self, checkpoint):
            self.seen = torch.empty_like(checkpoint["state_dict"]["seen"])

    monitor, model, _ = fit(Growing())
    assert_same_weights(restored(monitor, Growing()), model)


def test_a_teacher_that_moves_after_the_check_is_restored_as_it_was():
    class Teaching(Model):
        def __init__(self):
            super().__init__()
            self.teacher = torch.nn.Parameter(torch.zeros(()), requires_grad=False)

        def on_train_epoch_end(self):
            self.teacher += 1

    assert restored(fit(Teaching())[0], Teaching()).teacher == 1


def test_extra_state_that_needs_code_is_refused_until_it_is_allowed():
    class Counting(Model):
        def get_extra_state(self):
            return {"config": [argparse.Namespace(width=3)]}

        def set_extra_state(self, state):
            self.width = state["config"][0].width

    monitor, *_ = fit(Counting())
    with pytest.raises(ValueError, match="add_safe_globals"):
        monitor.restore(Counting())
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert restored(monitor, Counting()).width == 3


def test_a_save_draws_no_random_number_of_trainings():
    class Drawing(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["id"] = torch.rand(1)

    assert_same_weights(fit(Drawing())[1], fit(Drawing(), keep={})[1])


def test_an_ordinary_checkpoint_holds_its_weights_once():
    _, _, trainer = fit()
    trainer.save_checkpoint("own.ckpt")
    assert torch.load("healthy.ckpt").keys() == torch.load("own.ckpt").keys()


def test_a_save_that_writes_nothing_is_not_called_kept():
    class Silent(TorchCheckpointIO):
        def save_checkpoint(self, *_, **__):
            pass

    keep = {"keep_healthy_checkpoint": True, "stop_on_collapse": True}
    with pytest.warns(match="No file was written"):
        monitor, *_ = fit(Collapsing(), epochs=9, keep=keep, plugins=[Silent()])
    assert "is kept at" not in monitor.stop_reason
    assert monitor.healthy_checkpoint is None


def test_a_plugin_that_shows_no_files_gets_a_name_for_each_run():
    stored = {}

    class InMemory(CheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            stored[os.path.basename(path)] = checkpoint["global_step"]

        def load_checkpoint(self, path, *_, **__):
            return stored[os.path.basename(path)]

        def remove_checkpoint(self, path):
            del stored[os.path.basename(path)]

    for epochs in (1, 2):
        fit(epochs=epochs, plugins=[InMemory()])
    assert stored == {"healthy.ckpt": 4, "healthy-v1.ckpt": 8}


def test_a_file_that_another_run_takes_over_in_between_is_left_to_it():
    def take_over(trainer, _):
        if trainer.current_epoch == 1:
            Path("healthy.ckpt").write_text("another run's")

    monitor, model, _ = fit(None, LambdaCallback(on_train_epoch_start=take_over))
    assert Path("healthy.ckpt").read_text() == "another run's"
    assert_same_weights(restored(monitor), model)


def test_a_plain_loop_that_is_started_again_goes_on_from_its_file():
    with RepresentationMonitor(first := Model(), held_out=X, **KEEP) as monitor:
        train(first, monitor, range(2))
    with RepresentationMonitor(model := Model(), held_out=X, **KEEP) as monitor:
        assert names() == ["healthy-v1.pt", "healthy.pt"]
        with pytest.raises(ValueError, match=r"first call monitor\.load_state_dict"):
            monitor.restore(model)
        monitor.load_state_dict(torch.load("healthy.pt")["monitor"])
        assert_same_weights(restored(monitor, model), first)
        train(model, monitor, [2])
    assert names() == ["healthy.pt"]
    assert_same_weights(restored(monitor), model)


def test_a_plain_loop_that_starts_afresh_leaves_the_earlier_file():
    Path("healthy.pt").write_text("yesterday's")
    collapsed = Collapsing()
    collapsed.projector[1].collapsed.fill_(True)
    assert RepresentationMonitor(collapsed, held_out=X, **KEEP).healthy_checkpoint is None
    with RepresentationMonitor(model := Model(), held_out=X, **KEEP) as monitor:
        train(model, monitor, [0])
    assert Path("healthy.pt").read_text() == "yesterday's"
    assert monitor.healthy_checkpoint == os.path.abspath("healthy-v1.pt")


@pytest.mark.parametrize("version", [3, 4])
def test_the_file_of_each_state_version_is_restored_and_continued(version):
    shutil.copy(FIXTURES / f"healthy-v{version}.pt", "healthy.pt")
    saved = torch.load("healthy.pt")
    with RepresentationMonitor(model := Model(), held_out=held_out(), **KEEP) as monitor:
        other = copy.deepcopy(saved["monitor"])
        other["baseline"]["projector"]["metrics"]["vne"] += 1
        monitor.load_state_dict(other)
        assert monitor.healthy_checkpoint is None
        monitor.load_state_dict(saved["monitor"])
        monitor.restore(model)
        torch.testing.assert_close(dict(model.state_dict()), dict(saved["state_dict"]))
        train(model, monitor, [2])
    assert [report.epoch for report in monitor.history["projector"]] == [0, 1, 2]
    assert monitor.healthy_checkpoint == os.path.abspath("healthy.pt")
