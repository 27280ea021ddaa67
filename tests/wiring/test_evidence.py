"""The evidence in each report, against what follows from the loss's formula or the schedule."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from uniformity_monitor import RepresentationMonitor

X = torch.randn(256, 16, generator=torch.Generator().manual_seed(0))
Y = torch.arange(256) % 4


class Network(nn.Module):
    def __init__(self, outputs=24, norm=nn.Identity):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), norm(32), nn.Tanh(), nn.Linear(32, 32))
        self.head = nn.Linear(32, outputs)

    def forward(self, x):
        return self.head(self.encoder(x))


def views(model, x):
    return model(x + 0.1 * torch.randn_like(x)), model(x + 0.1 * torch.randn_like(x))


def info_nce(model, x, y):
    a, b = map(F.normalize, views(model, x))
    return F.cross_entropy(a @ b.T / 0.2, torch.arange(len(x)))


def dot_product(model, x, y):
    a, b = views(model, x)
    return F.cross_entropy(a @ b.T, torch.arange(len(x)))


def barlow(model, x, y):
    a, b = (F.batch_norm(z, None, None, training=True) for z in views(model, x))
    return (a.T @ b / len(x) - torch.eye(a.shape[1])).square().sum()


def vicreg(model, x, y):
    a, b = views(model, x)
    return F.mse_loss(a, b) + sum((z.T.cov() - torch.eye(24)).square().mean() for z in (a, b))


def batch_hard(model, x, y):
    z = model(x)
    distances, same = torch.cdist(z, z), y[:, None] == y
    return F.relu((distances * same).amax(1) - distances.masked_fill(same, 1e9).amin(1) + 1).mean()


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def cosine_head(model, x, y):
    z = model.encoder(x)
    unit = z / z.norm(dim=1, keepdim=True).clamp_min(1e-6)
    return F.cross_entropy(10 * F.linear(unit, F.normalize(model.head.weight)), y)


def regress(model, x, y):
    return F.mse_loss(model(x)[:, 0], y.float())


def reconstruct(model, x, y):
    return F.mse_loss(model(x), x)


def references(model, loss, *, checks=1, steps=1, schedule=None, held_out=(X, Y), epoch=None):
    torch.manual_seed(0)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    scheduler = schedule and torch.optim.lr_scheduler.LambdaLR(optimiser, schedule)
    with RepresentationMonitor(model, "encoder", held_out=[held_out], strict=True) as monitor:
        for check in range(checks):
            for _ in range(steps):
                optimiser.zero_grad()
                loss(model, X[:64].clone(), Y[:64].clone()).backward()
                optimiser.step()
                if scheduler:
                    scheduler.step()
            monitor.check(epoch(check) if epoch else check, steps * (check + 1))
    return [report.reference for report in monitor.history["encoder"]]


@pytest.mark.parametrize(
    ("loss", "outputs", "directions", "supervised", "ignores_mean", "ignores_scale"),
    [
        (info_nce, 24, 24, False, False, True),
        (dot_product, 24, 24, False, False, False),
        (barlow, 24, 24, False, True, True),
        (vicreg, 24, 24, False, True, False),
        (batch_hard, 24, 3, True, True, False),
        # A softmax ignores the sum of its logits.
        (classify, 4, 3, True, False, False),
        (classify, 200, 200, True, False, False),
        (cosine_head, 4, 3, True, False, True),
        (regress, 24, 1, True, False, False),
        (reconstruct, 16, 16, False, False, False),
    ],
)
def test_what_a_loss_needs(loss, outputs, directions, supervised, ignores_mean, ignores_scale):
    (reference,) = references(Network(outputs), loss)
    names = "needed_dims", "supervised", "ignores_mean", "ignores_scale"
    assert [reference[n] for n in names] == [directions, supervised, ignores_mean, ignores_scale]


def test_a_last_batchnorm_with_weights_frees_no_mean():
    model = Network()
    model.head = nn.Sequential(model.head, nn.BatchNorm1d(24))
    assert not references(model, info_nce)[0]["ignores_mean"]


@pytest.mark.parametrize(
    ("schedule", "rising"),
    [
        (lambda step: 1, [0, 0, 0, 0, 0, 0]),
        (lambda step: min(step / 10, 1), [1, 1, 1, 0, 0, 0]),
        (lambda step: 0.9**step, [0, 0, 0, 0, 0, 0]),
        # An epoch has two checks, and this warm-up steps once an epoch.
        (lambda step: min((1 + step // 8) / 3, 1), [1, 1, 1, 1, 1, 0]),
        (lambda step: 0.1, [1, 1, 0, 0, 0, 0]),
    ],
)
def test_the_warm_up_is_seen_without_being_given_the_optimiser(schedule, rising):
    found = references(
        Network(4), classify, checks=6, steps=4, schedule=schedule, epoch=lambda check: check // 2
    )
    assert [each["lr_rising"] for each in found] == rising


def lagging():
    """Its running variance is far too large, so that in eval mode only the bias is left."""
    torch.manual_seed(0)
    model = Network(norm=lambda width: nn.BatchNorm1d(width, momentum=1e-3))
    model.encoder[1].running_var.fill_(1e10)
    return model


def test_the_spread_in_train_mode_is_that_of_the_batch_statistics():
    model = lagging()
    reference = references(model, info_nce, checks=5, epoch=lambda check: check)[-1]
    with torch.no_grad():
        rows = F.normalize(model.train().encoder(X[:128]))
    spread = 1 - rows.mean(0).square().sum().item()
    assert reference["train_mode_spread"] == pytest.approx(spread, rel=1e-3)


def test_an_instance_norm_with_running_statistics_has_a_train_mode_too():
    model = lagging()
    norm = nn.InstanceNorm1d(2, momentum=1e-3, track_running_stats=True)
    norm.running_var.fill_(1e10)
    model.encoder[1] = nn.Sequential(nn.Unflatten(1, (2, 16)), norm, nn.Flatten())
    reference = references(model, info_nce, checks=5)[-1]
    with torch.no_grad():
        rows = F.normalize(model.train().encoder(X[:128]))
    spread = 1 - rows.mean(0).square().sum().item()
    assert reference["train_mode_spread"] == pytest.approx(spread, rel=1e-3)


def test_a_frozen_batchnorm_has_no_train_mode():
    model = lagging()
    model.encoder[1].eval()
    assert {"batchnorm", "train_mode_spread"}.isdisjoint(references(model, info_nce)[0])


def test_a_sound_layer_gets_no_pass_in_train_mode():
    (reference,) = references(Network(norm=nn.BatchNorm1d), info_nce)
    assert reference["batchnorm"]
    assert "train_mode_spread" not in reference


@pytest.mark.parametrize(("is_learnt", "width"), [(True, 12), (False, None)])
def test_only_a_code_with_learnt_noise_is_a_vaes(is_learnt, width):
    def loss(model, x, y):
        mean, scale = model(x).chunk(2, 1)
        code = mean + (scale.exp() if is_learnt else 0.1) * torch.randn_like(mean)
        return F.mse_loss(model.decoder(code), x)

    model = Network()
    model.decoder = nn.Linear(12, 16)
    assert references(model, loss)[0].get("latent_dims") == width


@pytest.mark.parametrize("classes", [1, 4])
def test_the_classes_in_the_sample_are_counted(classes):
    (reference,) = references(Network(4), classify, held_out=(X, Y % classes))
    assert reference["classes"] == classes


def test_a_class_whose_embeddings_are_zero_is_still_in_the_sample():
    model = Network(4)
    model.encoder = nn.Linear(16, 32, bias=False)
    (reference,) = references(model, classify, held_out=(X * (Y == 0)[:, None], Y))
    assert reference["classes"] == 4


def test_two_stacked_views_before_prototypes_are_not_tokens():
    model = Network()
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    with RepresentationMonitor(model, held_out=[(X, X + 0.1)], strict=True) as monitor:
        z = torch.stack([model.encoder(X[:64] + shift) for shift in (0, 0.1)])
        scores = F.normalize(z, dim=2) @ F.normalize(model.head.weight).T
        codes = (20 * scores.detach()).softmax(2).flip(0)
        (-codes * (10 * scores).log_softmax(2)).sum(2).mean().backward()
        optimiser.step()
        report = monitor.check(0, 1)["projector"]
    assert "token_spread" not in report.metrics
    assert (report.dim, report.reference["ignores_scale"]) == (32, 1)
