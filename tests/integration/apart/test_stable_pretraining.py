"""stable-pretraining's own Module and forward functions, given only `held_out`.

Once it is installed, the library adds its callbacks to every Trainer. So it has a folder and a test
run of its own.
"""

import lightning.pytorch as L
import pytest
import stable_pretraining as spt
import torch
import transformers as hf
from stable_pretraining import forward
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.integration.libraries import assert_verified
from uniformity_monitor import UniformityMonitor

IMAGES = torch.randn(2, 48, 3, 16, 16, generator=torch.Generator().manual_seed(0))
OPTIMISER = {"optimizer": {"type": "AdamW", "lr": 1e-2}, "scheduler": "CosineAnnealingLR"}


class Views(Dataset):
    def __init__(self, named=False, images=IMAGES):
        self.named, self.images = named, images

    def __len__(self):
        return self.images.shape[1]

    def __getitem__(self, index):
        views = [{"image": view[index], "label": index % 3} for view in self.images]
        return {"global_1": views[0], "global_2": views[1]} if self.named else {"views": views}


@pytest.fixture(autouse=True)
def _cache_in_the_tests_folder(tmp_path):
    spt.set(cache_dir=str(tmp_path))


def convnet():
    return nn.Sequential(
        nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten()
    )


def mlp(before, after):
    return nn.Sequential(nn.Linear(before, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, after))


def simclr():
    loss = spt.losses.NTXEntLoss(temperature=0.5)
    return spt.Module(
        forward=forward.simclr,
        backbone=convnet(),
        projector=mlp(24, 12),
        simclr_loss=loss,
        optim=OPTIMISER,
    )


def fit(model, data):
    monitor = UniformityMonitor(held_out=DataLoader(data, 16), strict=True, jsonl=False)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(callbacks=[monitor], max_epochs=2, accelerator="cpu", **options)
    trainer.fit(model, DataLoader(data, 16))
    model.eval()
    return monitor


def test_simclr():
    monitor = fit(model := simclr(), Views())
    assert_verified(monitor, lambda x: model.projector(model.backbone(x)), IMAGES[:1])


def test_byol_is_measured_at_its_student():
    model = spt.Module(
        forward=forward.byol,
        backbone=spt.TeacherStudentWrapper(convnet()),
        projector=spt.TeacherStudentWrapper(mlp(24, 12)),
        predictor=mlp(12, 12),
        byol_loss=spt.losses.BYOLLoss(),
        optim=OPTIMISER,
    )
    monitor = fit(model, Views())
    assert_verified(
        monitor, lambda x: model.projector.student(model.backbone.student(x)), IMAGES[:1]
    )


def test_dino_is_measured_at_its_students_bottleneck():
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    vit = hf.ViTModel(hf.ViTConfig(image_size=16, patch_size=4, initializer_range=0.2, **sizes))
    head = nn.Sequential(*mlp(32, 16), spt.backbone.L2Norm(), nn.Linear(16, 256, bias=False))
    model = spt.Module(
        forward=forward.dino,
        backbone=spt.TeacherStudentWrapper(vit),
        projector=spt.TeacherStudentWrapper(head),
        dino_loss=spt.losses.DINOv1Loss(),
        optim=OPTIMISER,
    )
    monitor = fit(model, Views(named=True))
    assert_verified(monitor, lambda x: head[:-1](vit(x).last_hidden_state[:, 0]), IMAGES[:1])


def test_normalisation_in_the_datasets_gpu_transform_is_noticed():
    data = Views(images=120 + 10 * IMAGES)
    data.gpu_transform = lambda batch: {
        "views": [v | {"image": (v["image"] - 120) / 10} for v in batch["views"]]
    }
    monitor = fit(simclr(), data)
    assert monitor.verified == {"projector": False, "backbone": False}
    assert [alert.rule for alert in monitor.alerts] == ["unverified"]
    assert [report.n_samples for report in monitor.history["projector_train"]] == [32, 64]
