"""Eight methods built from lightly's own heads, losses and transforms, given only `held_out`."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from lightly import loss, transforms
from lightly.data import LightlyDataset
from lightly.models import modules
from lightly.models.utils import deactivate_requires_grad, update_momentum
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import FakeData

from tests.models import assert_measured, trainer_with
from uniformity_monitor import UniformityMonitor

FEATURES = 32


def convnet():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, 2),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, FEATURES, 3, 2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
    )


def teacher_of(module):
    twin = copy.deepcopy(module)
    deactivate_requires_grad(twin)
    return twin


class Method(pl.LightningModule):
    def __init__(self, head, criterion):
        super().__init__()
        self.backbone, self.projection_head, self.criterion = convnet(), head, criterion

    def embed(self, x):
        return self.projection_head(self.backbone(x).flatten(1))

    def training_step(self, batch, batch_idx):
        return self.criterion(*map(self.embed, batch[0]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


class SimCLR(Method):
    transform = transforms.SimCLRTransform(input_size=32)
    forward = Method.embed

    def __init__(self):
        super().__init__(modules.SimCLRProjectionHead(FEATURES, 64, 24), loss.NTXentLoss())


class BarlowTwins(Method):
    transform = transforms.BYOLTransform(
        transforms.BYOLView1Transform(input_size=32), transforms.BYOLView2Transform(input_size=32)
    )

    def __init__(self):
        super().__init__(
            modules.BarlowTwinsProjectionHead(FEATURES, 64, 64), loss.BarlowTwinsLoss()
        )

    def forward(self, x):
        return self.backbone(x)


class VICReg(Method):
    transform = transforms.VICRegTransform(input_size=32)

    def __init__(self):
        super().__init__(modules.heads.VICRegProjectionHead(FEATURES, 64, 128), loss.VICRegLoss())


class SimSiam(Method):
    transform = transforms.SimSiamTransform(input_size=32)

    def __init__(self):
        head = modules.SimSiamProjectionHead(FEATURES, 64, 32)
        super().__init__(head, loss.NegativeCosineSimilarity())
        self.prediction_head = modules.SimSiamPredictionHead(32, 16, 32)

    def forward(self, x):
        z = self.embed(x)
        return z.detach(), self.prediction_head(z)

    def training_step(self, batch, batch_idx):
        (z0, p0), (z1, p1) = map(self, batch[0])
        return self.criterion(z0, p1) + self.criterion(z1, p0)


class WithMomentum(Method):
    def __init__(self, head, criterion):
        super().__init__(head, criterion)
        self.backbone_momentum = teacher_of(self.backbone)
        self.projection_head_momentum = teacher_of(head)

    def training_step(self, batch, batch_idx):
        update_momentum(self.backbone, self.backbone_momentum, 0.9)
        update_momentum(self.projection_head, self.projection_head_momentum, 0.9)
        key = self.projection_head_momentum(self.backbone_momentum(batch[0][1]).flatten(1))
        return self.criterion(self(batch[0][0]), key.detach())


class MoCo(WithMomentum):
    transform = transforms.MoCoV2Transform(input_size=32)
    forward = Method.embed

    def __init__(self):
        criterion = loss.NTXentLoss(memory_bank_size=(64, 24))
        super().__init__(modules.MoCoProjectionHead(FEATURES, 64, 24), criterion)


class BYOL(WithMomentum):
    transform = BarlowTwins.transform

    def __init__(self):
        super().__init__(
            modules.BYOLProjectionHead(FEATURES, 64, 24), loss.NegativeCosineSimilarity()
        )
        self.prediction_head = modules.BYOLPredictionHead(24, 64, 24)

    def forward(self, x):
        return self.prediction_head(self.embed(x))


class SwAV(Method):
    transform = transforms.SwaVTransform(crop_sizes=(32, 16), crop_counts=(2, 2))

    def __init__(self):
        super().__init__(modules.SwaVProjectionHead(FEATURES, 64, 24), loss.SwaVLoss())
        self.prototypes = modules.SwaVPrototypes(24, n_prototypes=50)

    def forward(self, x):
        return self.prototypes(nn.functional.normalize(self.embed(x)))

    def training_step(self, batch, batch_idx):
        self.prototypes.normalize()
        scores = list(map(self, batch[0]))
        return self.criterion(scores[:2], scores[2:])


class DINO(pl.LightningModule):
    transform = transforms.DINOTransform(global_crop_size=32, local_crop_size=16, n_local_views=2)
    configure_optimizers = Method.configure_optimizers

    def __init__(self):
        super().__init__()
        self.student_backbone = convnet()
        self.student_head = modules.DINOProjectionHead(FEATURES, 64, 24, 65_536)
        self.teacher_backbone = teacher_of(self.student_backbone)
        self.teacher_head = modules.DINOProjectionHead(FEATURES, 64, 24, 65_536)
        deactivate_requires_grad(self.teacher_head)
        self.criterion = loss.DINOLoss(output_dim=65_536, warmup_teacher_temp_epochs=1)

    def forward(self, x):
        return self.student_head(self.student_backbone(x).flatten(1))

    def embed(self, x):
        return nn.functional.normalize(
            self.student_head.layers(self.student_backbone(x).flatten(1))
        )

    def training_step(self, batch, batch_idx):
        update_momentum(self.student_backbone, self.teacher_backbone, 0.9)
        update_momentum(self.student_head, self.teacher_head, 0.9)
        targets = [self.teacher_head(self.teacher_backbone(v).flatten(1)) for v in batch[0][:2]]
        return self.criterion(targets, list(map(self, batch[0])), epoch=self.current_epoch)


def images(method, offset):
    data = FakeData(48, (3, 40, 40), random_offset=offset)
    return DataLoader(LightlyDataset.from_torch_dataset(data, method.transform), batch_size=16)


@pytest.mark.parametrize("method", [SimCLR, SimSiam, BYOL, MoCo, BarlowTwins, VICReg, SwAV, DINO])
def test_a_method_is_measured_and_unharmed(method):
    live = images(method, offset=100)
    fixed = list(live)
    weights = []
    for held_out in (None, live, fixed):
        pl.seed_everything(0, verbose=False)
        model = method()
        monitors = [] if held_out is None else [UniformityMonitor(held_out=held_out)]
        trainer = trainer_with(*monitors, package=pl)
        trainer.fit(model, images(method, offset=0))
        weights.append(model.state_dict())
        assert all(len(monitor.history["projector"]) == 2 for monitor in monitors)
    torch.testing.assert_close(weights[1:], weights[:1] * 2, rtol=0, atol=0)
    x, x2 = (torch.cat([batch[0][view] for batch in fixed]) for view in range(2))
    assert_measured(trainer.callback_metrics, model, None, x, x2, "projector/", tolerance=1e-4)
