"""The CIFAR presets for a few steps, on random images in CIFAR's file format."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.datasets import CIFAR10, CIFAR100, cifar

from examples.recipes.presets import PRESETS
from examples.recipes.train import RECIPES, train

SOURCES = {"cifar10": (CIFAR10, 10), "cifar100": (CIFAR100, 100)}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")
    # The files below fail CIFAR's checksums, and torchvision would then fetch the real ones.
    monkeypatch.setattr(cifar, "check_integrity", lambda *arguments: True)


def write_cifar(folder, source, classes):
    folder = folder / source.base_folder
    folder.mkdir()
    random = np.random.default_rng(0)
    for files, total in ((source.train_list, 20), (source.test_list, 8)):
        rows = total // len(files)
        for name, _ in files:
            pixels = random.integers(256, size=(rows, 3 * 32 * 32), dtype=np.uint8)
            batch = {"data": pixels, "labels": [0, classes - 1] * (rows // 2)}
            (folder / name).write_bytes(pickle.dumps(batch))
    names = {source.meta["key"]: list(map(str, range(classes)))}
    (folder / source.meta["filename"]).write_bytes(pickle.dumps(names))


def load(preset, folder):
    write_cifar(folder, *SOURCES[preset])
    return PRESETS[preset].load(folder)


@pytest.mark.parametrize(("preset", "recipe"), [("cifar10", "byol+w2"), ("cifar100", "moco+w2")])
def test_a_short_run(preset, recipe, tmp_path):
    data = load(preset, tmp_path)
    assert data.train.images.shape == (20, 3, 32, 32)
    assert (data.train.images.max(), data.classes) == (1, SOURCES[preset][1])
    short = replace(PRESETS[preset], epochs=1, batch_size=10)
    (scores,) = train(recipe, short, data, seed=0, out=tmp_path)
    assert all(map(math.isfinite, scores.values()))


def test_the_setting_is_that_of_the_paper(tmp_path):
    recipe = RECIPES["barlow-twins"](PRESETS["cifar10"], load("cifar10", tmp_path))
    recipe.preset = replace(recipe.preset, batch_size=20)  # One step an epoch.
    # ResNet-18's 11,689,512 parameters, less its classifier, with a 3×3 stem for the 7×7 one.
    expected = 11_689_512 - 513_000 - 64 * 3 * (49 - 9)
    assert sum(parameter.numel() for parameter in recipe.backbone.parameters()) == expected
    assert sum(isinstance(layer, torch.nn.Linear) for layer in recipe.projector) == 3
    (optimizer,), (schedule,) = recipe.configure_optimizers()
    assert type(optimizer).__name__ == "LARS"
    rates = []
    for _ in range(501):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule["scheduler"].step()
    assert [rates[epoch] for epoch in (0, 10, 255, 500)] == pytest.approx([0.02, 0.2, 0.1, 0])
