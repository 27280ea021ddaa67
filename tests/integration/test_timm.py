"""timm's classifiers in a plain loop: the embedding is what the last layer is given."""

import pytest
import timm
import torch
import torchvision
from torch.nn import functional as F

from tests.integration.libraries import assert_verified, looped

TRANSFORMER = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 2, "num_heads": 2}
FAMILIES = {
    "vit_tiny_patch16_224": TRANSFORMER,
    "deit_tiny_patch16_224": TRANSFORMER,
    "beit_base_patch16_224": TRANSFORMER,
    "eva02_tiny_patch14_224": TRANSFORMER,
    "mixer_s16_224": {"img_size": 32},
    "mobilenetv2_035": {},
    "mobilenetv3_small_050": {},
    "nf_regnet_b0": {},
    "convnext_atto": {},
    "resnet10t": {},
}
BATCHES = [(torch.randn(12, 3, 32, 32), torch.arange(12) % 5) for _ in range(3)]


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def assert_the_features_are_watched(make, last_layer):
    model, monitor = looped(make, classify, BATCHES)
    given = []
    last_layer(model).register_forward_pre_hook(lambda _, args: given.append(args[0].flatten(1)))

    def features(batch):
        model(batch[0])
        return given.pop()

    assert_verified(monitor, features, BATCHES)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family(name):
    assert_the_features_are_watched(
        lambda: timm.create_model(name, num_classes=5, **FAMILIES[name]),
        lambda model: model.get_classifier(),
    )


def test_torchvisions_shufflenet():
    assert_the_features_are_watched(
        lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=5), lambda model: model.fc
    )
