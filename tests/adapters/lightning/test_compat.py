"""Each private name of Lightning that the monitor uses, and both of its packages."""

import subprocess
import sys

import lightning.pytorch as L
import pytest
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import SubsetRandomSampler

from tests.models import Model, TwoOptimisers, Validated, train_loader, trainer_with
from uniformity_monitor._adapters.lightning import _compat

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:.*exists")


def test_the_loggers_step_counts_batches_and_not_optimisers():
    trainer = trainer_with(max_epochs=1)
    trainer.fit(TwoOptimisers(), train_loader())
    assert (_compat.logger_step(trainer), trainer.global_step) == (4, 8)


@pytest.mark.parametrize("prefix", ["", "run"])
def test_the_prefix_is_the_one_that_the_logger_writes(prefix):
    logger = CSVLogger(".", prefix=prefix)
    logger.log_metrics({"key": 1.0})
    assert _compat.logger_prefix(logger) + "key" in logger.experiment.metrics[0]


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.parametrize(("step", "skipped"), [(3, False), (4, True)])
def test_a_resume_from_an_epochs_last_batch_is_recognised(step, skipped):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer_with(saver, enable_checkpointing=True).fit(Model(), train_loader())
    seen = []
    look = LambdaCallback(on_train_start=lambda t, _: seen.append(_compat.skipped_epoch_end(t)))
    trainer_with(look).fit(Model(), train_loader(), ckpt_path=f"step={step}.ckpt")
    assert seen == [skipped]


def test_the_data_modules_transfer_hook_is_found():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return train_loader()

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [2 * part for part in batch]

    model = Model()
    trainer_with(max_epochs=1).fit(model, datamodule=Data())
    assert _compat.before_batch_transfer(model, [1, 2]) == [2, 4]


def test_the_validation_loader_is_found_before_lightning_sets_it_up():
    seen, loader = [], train_loader()
    look = LambdaCallback(on_fit_start=lambda t, _: seen.append(_compat.validation_loaders(t)))
    trainer_with(look, max_epochs=1).fit(Validated(), train_loader(), loader)
    assert seen == [loader]


def test_the_users_sampler_is_found_inside_lightnings():
    sampler = SubsetRandomSampler([1, 5, 7])
    assert _compat.own_sampler(DistributedSamplerWrapper(sampler, 2, 0)) is sampler
    assert _compat.own_sampler(sampler) is sampler


@pytest.mark.slow
def test_a_package_that_is_imported_after_the_monitor_takes_it_too():
    program = (
        "import lightning; from uniformity_monitor import UniformityMonitor;"
        "import pytorch_lightning as pl; monitor = UniformityMonitor();"
        "assert isinstance(monitor, pl.Callback) and isinstance(monitor, lightning.Callback)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.slow
def test_importing_the_callback_keeps_the_users_log_settings():
    program = (
        "import lightning; from lightning_utilities.core import rank_zero; before = rank_zero.log;"
        "from uniformity_monitor import UniformityMonitor; assert rank_zero.log is before"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_a_checkpoint_by_step_is_foreseen():
    by_step, by_epoch = ModelCheckpoint(every_n_train_steps=5), ModelCheckpoint()
    assert [step for step in range(1, 12) if _compat.saves_at_this_step(by_step, step)] == [5, 10]
    assert not _compat.saves_at_this_step(by_epoch, 5)
