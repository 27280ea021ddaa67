"""The training recipes, on scikit-learn's digits."""

import gzip
import math
from dataclasses import replace
from functools import partial

import pytest
import scipy.linalg
import torch
from click.testing import CliRunner
from sklearn.datasets import load_digits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F

from examples.recipes.__main__ import COLUMNS, main, table
from examples.recipes.augment import augment, rotate
from examples.recipes.data import Data, Split, fashion_mnist
from examples.recipes.presets import SMALL
from examples.recipes.self_supervised import BYOL, BarlowTwins, MoCoV2, ZeroCL
from examples.recipes.supervised import shannon_entropy
from examples.recipes.train import RECIPES, train
from examples.recipes.whitening import SHRINKAGE, zca_whiten
from uniformity_monitor.functional import wasserstein_uniformity

TINY = replace(SMALL, hidden=32, dim=16, batch_size=32, epochs=2)
IMAGES = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 16
LABELS = torch.tensor(load_digits().target)
DIGITS = Data(Split(IMAGES[:128], LABELS[:128]), Split(IMAGES[128:192], LABELS[128:192]))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def views(seed):
    return [augment(IMAGES[:32]), augment(IMAGES[:32])]


@pytest.fixture
def fashion_folder(tmp_path):
    """Digits at 28×28, in Fashion-MNIST's file format."""
    pixels = (255 * F.interpolate(IMAGES, 28)).byte()
    for prefix, rows in {"train": slice(128), "t10k": slice(128, 192)}.items():
        files = {"images-idx3": (16, pixels[rows]), "labels-idx1": (8, LABELS[rows].byte())}
        for name, (header_bytes, values) in files.items():
            content = gzip.compress(bytes(header_bytes) + values.numpy().tobytes())
            (tmp_path / f"{prefix}-{name}-ubyte.gz").write_bytes(content)
    return tmp_path


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "untrained"])
def test_every_recipe_lowers_its_loss_and_reaches_the_backbone(name):
    recipe = RECIPES[name](TINY, DIGITS)
    views = [augment(IMAGES[:32]) for _ in range(recipe.n_views)]
    queue = getattr(recipe, "queue", None)
    optimizer, values = torch.optim.Adam(recipe.parameters()), []
    for _ in range(3):
        recipe.queue = queue  # MoCo would otherwise meet these same images as negatives.
        optimizer.zero_grad()
        values.append(recipe.objective(views, LABELS[:32]))
        values[-1].backward()
        optimizer.step()
    assert values[-1] < values[0]
    assert all(parameter.grad.any() for parameter in recipe.backbone.parameters())


@pytest.mark.parametrize(
    ("method", "weights"),
    [(MoCoV2, [1, 1]), (BYOL, [0.2, 0.2]), (BarlowTwins, [30, 7.5]), (ZeroCL, [30, 30])],
)
def test_w2_is_added_at_the_papers_weight(method, weights, views, monkeypatch):
    def objective(w2):
        torch.manual_seed(0)
        recipe = method(replace(TINY, epochs=4), DIGITS, w2=w2)
        return recipe.objective(views, None), torch.cat([recipe(view) for view in views])

    for epoch, weight in zip((0, 3), weights, strict=True):
        monkeypatch.setattr(method, "global_step", 4 * epoch)
        (plain, z), (regularised, _) = objective(False), objective(True)
        torch.testing.assert_close(regularised, plain + weight * wasserstein_uniformity(z))


def test_moco_contrasts_with_a_queue_of_earlier_keys(views):
    moco = MoCoV2(TINY, DIGITS)
    queue, (q1, q2) = moco.queue, [F.normalize(moco(view)) for view in views]

    def info_nce(query, key):
        logits = torch.cat([(query * key).sum(1, keepdim=True), query @ queue.T], 1)
        return F.cross_entropy(logits / 0.2, torch.zeros(32, dtype=torch.long))

    # The teacher starts as a copy, so the keys equal the queries.
    torch.testing.assert_close(moco.objective(views, None), info_nce(q1, q2) + info_nce(q2, q1))
    torch.testing.assert_close(moco.queue, torch.cat([q1, q2, queue[: 4096 - 64]]))


def test_the_teacher_trails_the_student_and_gets_no_gradient(views):
    byol = BYOL(TINY, DIGITS)
    student, teacher = byol.projector[-1].bias, byol.teacher[1][-1].bias
    before = teacher.clone()
    student.data += 1
    byol.objective(views, None).backward()
    torch.testing.assert_close(teacher, before + 0.01)
    assert teacher.grad is None


def test_barlow_twins_matches_the_correlation_matrix():
    z = torch.randn(2, 64, 16) + torch.randn(64, 16)
    correlation = torch.corrcoef(torch.cat(list(z), 1).T)[:16, 16:]
    weights = torch.full((16, 16), 0.005).fill_diagonal_(1)
    expected = (weights * (correlation - torch.eye(16)) ** 2).sum()
    loss = BarlowTwins(TINY, DIGITS).own_loss([], *z)
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("shape", [(12, 4), (4, 8)], ids=["regular", "repeated eigenvalues"])
def test_zca_whitening_matches_scipy_and_passes_gradcheck(shape):
    x = 100 * torch.randn(shape, dtype=torch.float64)
    shrunk = (1 - SHRINKAGE) * x.T.corrcoef() + SHRINKAGE * torch.eye(shape[1]).double()
    whitener = torch.tensor(scipy.linalg.fractional_matrix_power(shrunk.numpy(), -0.5).real)
    torch.testing.assert_close(zca_whiten(x), (x - x.mean(0)) / x.std(0, correction=0) @ whitener)
    assert torch.autograd.gradcheck(zca_whiten, x.requires_grad_())


def test_shannon_entropy_runs_from_zero_at_a_point_to_log_n():
    assert shannon_entropy(torch.ones(8, 4)) == pytest.approx(0, abs=1e-6)
    assert shannon_entropy(torch.eye(8), temperature=0.01) == pytest.approx(math.log(8))


def test_a_quarter_turn_is_exact():
    torch.testing.assert_close(rotate(IMAGES[:4], 90), IMAGES[:4].rot90(1, (2, 3)))


@pytest.mark.parametrize("channels", [1, 3])
def test_each_image_gets_its_own_augmentation(channels):
    augmented = augment(IMAGES[:1].expand(16, channels, 8, 8))
    assert augmented.shape == (16, channels, 8, 8)
    assert len(augmented.unique(dim=0)) == 16
    assert 0 <= augmented.min() <= augmented.max() <= 1


def test_the_untrained_baseline_keeps_its_weights(views):
    recipe = RECIPES["untrained"](TINY, DIGITS)
    recipe.objective(views, None).backward()
    assert all(parameter.grad is None for parameter in recipe.parameters())


def test_a_run_reports_and_logs_every_epoch(tmp_path):
    lines = []
    scores = train("barlow-twins+w2", TINY, DIGITS, seed=0, out=tmp_path, show=lines.append)
    events = EventAccumulator(str(tmp_path / "barlow-twins+w2" / "version_0")).Reload()
    assert len(scores) == len(lines) == 2
    assert scores[-1]["top1"] > 50
    for tag in ("top1", "projector/uniformity", "projector/alignment"):
        reported = [epoch[tag.removeprefix("projector/")] for epoch in scores]
        # The monitor's curves begin with the baseline.
        assert [event.value for event in events.Scalars(tag)][tag != "top1" :] == pytest.approx(
            reported
        )


def test_the_command_prints_a_row_for_each_recipe(fashion_folder):
    assert torch.equal(fashion_mnist(fashion_folder).test.labels, DIGITS.test.labels)
    options = ["--epochs", "1", "--data-dir", fashion_folder, "--out", fashion_folder]
    result = CliRunner().invoke(main, ["supervised+vne-minus", *options], catch_exceptions=False)
    assert result.stdout.splitlines()[-1].startswith("| `supervised+vne-minus` | ")


def test_missing_data_is_explained(tmp_path):
    result = CliRunner().invoke(main, ["byol", "--data-dir", tmp_path])
    assert result.exit_code == 1
    assert "dataset-fashion-mnist" in result.stderr


def test_the_table_gives_mean_and_standard_deviation():
    run = partial(dict.fromkeys, COLUMNS)
    assert "| `byol` | 2.0 ± 1.0 | " in table({"byol": [run(1), run(2), run(3)]})
