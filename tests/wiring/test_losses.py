"""A miswired loss is named in the first step, with the comparison that it fails."""

import math
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.console import messages_in
from tests.models import loader_of
from tests.wiring.runs import in_a_loop, in_lightning, miswired, model_of
from tests.wiring.sound_parts import (
    cosine_loss,
    off_diagonal,
    unit,
    variance_and_covariance,
    without_self,
)
from tests.wiring.sound_runs import (
    Module,
    Network,
    columns,
    cosines,
    descend,
    diagonal_loss,
    info_nce,
)

FAULTS = {}
POINT, DIRECTIONS = "as low for constant embeddings", "as low for embeddings in two directions"
NO_PARTNER, FLAT, SAME = "does not draw a sample to its partner", "nearly flat", "same view"
ITSELF = "only with one of the same view"


def fault(words, *parts, cause="loss"):
    def register(loss):
        FAULTS[loss.__name__] = loss, parts, words, cause
        return loss

    return register


@fault(f"{POINT}.*both branches get gradients.*Add negatives.*VNELoss")
def positives_only(m, a, b):
    return cosine_loss(m.encoder(a), m.encoder(b))


@fault(f"{POINT}.*Is a stop-gradient", "predictor")
def no_stop_gradient(m, a, b):
    p, q = m.encoder(a), m.encoder(b)
    return cosine_loss(m.predictor(p), q) + cosine_loss(m.predictor(q), p)


@fault(f"{DIRECTIONS}.*Is a stop-gradient", "standardised", "predictor")
def no_stop_gradient_after_batch_norm(m, a, b):
    return cosine_loss(m.predictor(m.encoder(a)), m.encoder(b))


@fault("Is a stop-gradient", "predictor")
def one_stop_gradient_of_two(m, a, b):
    p, q = m.encoder(a), m.encoder(b)
    return cosine_loss(m.predictor(p), q.detach()) + cosine_loss(m.predictor(q), p)


@fault("Is a stop-gradient", "predictor")
def no_stop_gradient_on_stacked_views(m, a, b):
    z = torch.stack([m.encoder(a), m.encoder(b)])
    return cosine_loss(m.predictor(z.flatten(0, 1)).view_as(z), z.flip(0))


@fault(f"{DIRECTIONS}.*Is a stop-gradient", "standardised", "predictor")
def no_stop_gradient_on_rows_that_cannot_be_followed(m, a, b):
    z = torch.stack([m.encoder(a), m.encoder(b)])
    return cosine_loss(torch.stack([m.predictor(view) for view in z]), z.flip(0))


@fault("neither a predictor nor centring", "predictor")
def the_predictor_is_detached(m, a, b):
    return cosine_loss(m.predictor(m.encoder(a)).detach(), m.encoder(b))


@fault("neither a predictor nor centring", "teacher")
def no_predictor(m, a, b):
    return cosine_loss(m.encoder(a), m.teacher(b))


@fault("both branches get gradients", "twin", "predictor")
def the_teacher_is_in_the_optimiser(m, a, b):
    return cosine_loss(m.predictor(m.encoder(a)), m.twin(b))


@fault("neither a predictor nor centring", "logits", "teacher")
def no_centring(m, a, b):
    return F.cross_entropy(m.encoder(a) / 0.1, (m.teacher(b) / 0.04).softmax(1))


@fault(POINT)
def no_variance_term(m, a, b):
    p, q = m.encoder(a), m.encoder(b)
    return 25 * F.mse_loss(p, q) + off_diagonal(p.T.cov()).square().sum() / p.shape[1]


@fault(POINT)
def variance_over_the_features(m, a, b):
    p, q = m.encoder(a), m.encoder(b)
    return F.mse_loss(p, q) + F.relu(1 - p.std(1)).mean() + F.relu(1 - q.std(1)).mean()


@fault(f"{DIRECTIONS}.*a covariance term.*and a predictor.$")
def no_covariance_term(m, a, b):
    p, q = m.encoder(a), m.encoder(b)
    return F.mse_loss(p, q) + F.relu(1 - p.std(0)).mean() + F.relu(1 - q.std(0)).mean()


@fault(DIRECTIONS)
def no_redundancy_term(m, a, b):
    p, q = ((z - z.mean(0)) / z.std(0) for z in (m.encoder(a), m.encoder(b)))
    return (p.T @ q / len(p)).diagonal().add_(-1).pow_(2).sum()


@fault(ITSELF)
def no_invariance_term(m, a, b):
    p, q = m.encoder(a), m.encoder(b)
    return F.mse_loss(p, p) + variance_and_covariance(p) + variance_and_covariance(q)


@fault(NO_PARTNER)
def targets_for_interleaved_views(m, a, b):
    z = m.encoder(torch.cat([a, b]))
    return F.cross_entropy(without_self(5 * cosines(z, z)), torch.arange(len(z)) ^ 1)


@fault(NO_PARTNER)
def targets_for_stacked_views(m, views):
    z = m.encoder(views.flatten(0, 1))
    return F.cross_entropy(without_self(5 * cosines(z, z)), torch.arange(len(z)).roll(len(z) // 2))


@fault(NO_PARTNER)
def each_row_is_its_own_target(m, a, b):
    z = torch.cat([m.encoder(a), m.encoder(b)])
    return info_nce(z, z)


@fault(NO_PARTNER)
def every_target_is_the_first(m, a, b):
    return F.cross_entropy(5 * cosines(m.encoder(a), m.encoder(b)), torch.zeros(len(a)).long())


@fault(NO_PARTNER, "teacher", "queue")
def diagonal_targets_with_a_queue(m, a, b):
    q, k = F.normalize(m.encoder(a)), F.normalize(m.teacher(b))
    return diagonal_loss(torch.cat([(q * k).sum(1, keepdim=True), q @ m.queue.T], 1) / 0.1)


@fault(NO_PARTNER, "predictor")
def the_wrong_sign(m, a, b):
    return F.cosine_similarity(m.predictor(m.encoder(a)), m.encoder(b).detach()).mean()


@fault(NO_PARTNER)
def distances_as_logits(m, a, b):
    return diagonal_loss(5 * torch.cdist(*unit(m, a, b)))


@fault(NO_PARTNER)
def mined_triplets_the_wrong_way_round(m, a, y):
    (z,), same = unit(m, a), y[:, None] == y
    distances = 2 - 2 * z @ z.T
    positive, negative = ((distances * mask).sum(1) / mask.sum(1) for mask in (same, ~same))
    return F.relu(negative - positive + 0.2).mean()


@fault("draws inputs 1 and 3 together.*For inputs 1 and 2")
def the_negative_for_the_positive(m, a, b, shifted):
    anchor, positive, negative = unit(m, a, b, shifted)
    return F.triplet_margin_loss(anchor, negative, positive)


@fault(FLAT)
def multiplied_by_the_temperature(m, a, b):
    return diagonal_loss(0.07 * cosines(m.encoder(a), m.encoder(b)))


@fault(FLAT)
def normalised_as_a_whole(m, a, b):
    p, q = m.encoder(a), m.encoder(b)
    return diagonal_loss((p / p.norm()) @ (q / q.norm()).T / 0.1)


@fault(FLAT)
def two_softmaxes(m, a, b):
    return diagonal_loss((10 * cosines(m.encoder(a), m.encoder(b))).softmax(1))


@fault(POINT)
def a_detached_variance_term(m, a, b):
    p, q = m.encoder(a), m.encoder(b)
    return F.mse_loss(p, q) + variance_and_covariance(p).detach()


@fault(f"{POINT}.*its labels include negatives")
def zero_where_minus_one_is_expected(m, a, other, same):
    return F.cosine_embedding_loss(m.encoder(a), m.encoder(other), same)


@fault(NO_PARTNER)
def an_inverted_mask_of_classes(m, a, y):
    z, positives = m.encoder(a), (y[:, None] != y).float()
    scores = (10 * cosines(z, z) - 1e4 * torch.eye(len(z))).log_softmax(1)
    return -((positives * scores).sum(1) / positives.sum(1)).mean()


@fault(NO_PARTNER, "scale")
def a_temperature_from_before_the_first_call(m, a, b):
    return diagonal_loss(m.scale.exp() * torch.cdist(*unit(m, a, b)))


@fault(SAME, cause="pairs")
def one_view_twice(m, a, b):
    return info_nce(m.encoder(a), m.encoder(a))


@fault(ITSELF)
def one_embedding_twice(m, a, b):
    p, _ = m.encoder(a), m.encoder(b)
    return info_nce(p, p)


@fault(ITSELF, "predictor")
def each_view_predicts_itself(m, a, b):
    return sum(cosine_loss(m.predictor(z), z.detach()) for z in (m.encoder(a), m.encoder(b)))


@fault(SAME, "teacher", "predictor", cause="pairs")
def a_teacher_in_eval_mode_gets_the_same_view(m, a, b):
    return cosine_loss(m.predictor(m.encoder(a)), m.teacher.eval()(a))


@fault(SAME, "dropout", cause="pairs")
def dropout_is_off(m, a):
    m.encoder.eval()
    return info_nce(*m.encoder(torch.cat([a, a])).chunk(2))


@fault("`exp` at test_losses.py:\\d+ gives NaN or infinity")
def an_exponential_overflows(m, a, b):
    scores = (m.encoder(a) @ m.encoder(b).T / 0.001).exp()
    return -(scores.diagonal() / scores.sum(1)).log().mean()


@fault("`log` at test_losses.py:\\d+ gives NaN")
def the_logarithm_of_a_cosine(m, a, b):
    return F.cross_entropy(
        without_self(cosines(m.encoder(a), m.encoder(b)).log()), torch.arange(len(a)).roll(1)
    )


@fault("`sqrt` at test_losses.py:\\d+ has no finite gradient")
def the_root_of_a_zero_distance(m, a, y):
    z, same = m.encoder(a), (y[:, None] == y).float()
    distances = (z[:, None] - z).square().sum(2).sqrt()
    return (same * distances + (1 - same) * F.relu(1 - distances)).mean()


def assert_named(monitor, words, cause):
    alert = miswired(monitor)[0]
    assert (alert.step, alert.severity, alert.layer) == (1, "warning", "projector")
    assert re.search(words, alert.diagnosis), alert.message
    assert monitor.diagnosis.causes[0] == cause
    assert monitor.status in ("warning", "collapsed")


@pytest.mark.parametrize("name", FAULTS)
def test_in_a_plain_loop(name):
    loss, parts, words, cause = FAULTS[name]
    assert_named(in_a_loop(model_of(loss, *parts)), words, cause)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_in_lightning(name):
    loss, parts, words, cause = FAULTS[name]
    assert_named(in_lightning(model_of(loss, *parts, kind=Module))[0], words, cause)


def test_views_that_were_joined_before_the_model_got_them():
    def loss(m, a):
        z = m.encoder(a)
        targets = torch.arange(len(z)).roll(len(z) // 2)
        return F.cross_entropy(without_self(5 * cosines(z, z)), targets)

    class Interleaved(Network):
        def loader(self, batches, size=16, seed=0):
            views = columns(batches * size, seed)["views"]
            return loader_of(views.flatten(0, 1), batch_size=2 * size)

    words = "draws rows i and i \\+ 32 together.*For neighbouring rows"
    assert_named(in_a_loop(model_of(loss, kind=Interleaved)), words, "loss")


def test_pooled_feature_maps_that_are_stacked():
    def loss(m, a, b):
        return cosine_loss(*torch.stack([m.encoder(a), m.encoder(b)]))

    def encoder(_):
        pooling = nn.AdaptiveAvgPool1d(1), nn.Flatten()
        return nn.Sequential(nn.Unflatten(1, (2, 8)), nn.Conv1d(2, 16, 3), nn.Tanh(), *pooling)

    assert_named(in_a_loop(model_of(loss, encoder=encoder)), POINT, "loss")


def test_inverted_labels_of_pairs():
    def loss(m, a, other, same):
        distances = F.pairwise_distance(m.encoder(a), m.encoder(other))
        return ((1 - same) * distances**2 + same * F.relu(1 - distances) ** 2).mean()

    monitor, _ = in_lightning(model_of(loss, kind=Module), size=64)
    assert_named(monitor, "draws the pairs with label 0 together.*with label 1", "loss")


def test_a_temperature_of_one_is_a_fault_only_in_a_fine_tune():
    model = model_of(lambda m, a, b: info_nce(m.encoder(a), m.encoder(b), temperature=1))
    assert not miswired(in_a_loop(model))
    optimizer = torch.optim.Adam(model.parameters(), 3e-2)
    for a, b in model.loader(100, size=32):
        descend(info_nce(model.encoder(a), model.encoder(b)), optimizer)
    assert_named(in_a_loop(model), FLAT, "loss")


def test_the_numbers_are_the_users_own_loss_under_accumulation():
    model = model_of(targets_for_interleaved_views, kind=Module)
    monitor, _ = in_lightning(model, batches=4, accumulate_grad_batches=4)
    # One point makes the softmax uniform over the 63 other rows.
    assert f"{math.log(63):.3g} for one point" in miswired(monitor)[0].message


def test_the_numbers_are_the_users_own_loss_under_a_gradient_scaler():
    scaler = torch.amp.GradScaler("cpu")

    def step(loss, optimizer):
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    monitor = in_a_loop(model_of(targets_for_interleaved_views), step)
    assert f"{math.log(63):.3g} for one point" in miswired(monitor)[0].message


def test_accumulation_in_a_plain_loop_is_not_taken_for_a_second_loss():
    passes = []

    def step(loss, optimizer):
        passes.append(loss.backward())
        if len(passes) % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()

    assert_named(in_a_loop(model_of(positives_only), step, batches=3), POINT, "loss")


def test_a_probe_on_detached_features_does_not_hide_the_fault():
    def loss(m, a, b, y):
        probed = F.cross_entropy(m.probe(m.encoder.backbone(a).detach()), y)
        return positives_only(m, a, b) + probed

    assert_named(in_a_loop(model_of(loss, "probe")), POINT, "loss")


def test_an_overflow_in_float16_is_told_from_one_in_any_type():
    def loss(m, a, b):
        scores = (cosines(m.encoder(a), m.encoder(b)).half() / 0.05).exp()
        return -(scores.diagonal() / scores.sum(1)).log().mean()

    assert_named(in_a_loop(model_of(loss)), "`exp`.*leaves the range of float16", "overflow")


def test_a_term_whose_weight_stays_at_zero_is_named_at_a_check():
    def loss(m, a, b):
        p, q = m.encoder(a), m.encoder(b)
        return F.mse_loss(p, q) + 0.0 * variance_and_covariance(p)

    monitor, _ = in_lightning(model_of(loss, kind=Module), batches=4)
    assert [(each.step, POINT in each.message) for each in miswired(monitor)] == [(4, True)]


def test_the_alert_ends_when_the_loss_is_put_right():
    def loss(m, a, b):
        return positives_only(m, a, b) if m.steps < 4 else info_nce(m.encoder(a), m.encoder(b))

    monitor, _ = in_lightning(model_of(loss, kind=Module), epochs=3, batches=4)
    assert [(a.step, a.severity) for a in miswired(monitor)] == [(1, "warning"), (8, "recovered")]


def test_a_loss_that_stays_at_zero_is_named():
    def loss(m, a, b, negative):
        anchor, positive, negative = unit(m, a, b, negative)
        return F.relu((anchor - positive).norm(dim=1) - (anchor - negative).norm(dim=1) - 5).mean()

    (alert,) = miswired(in_a_loop(model_of(loss), batches=32))
    assert "the loss stays at zero" in alert.message


def test_a_loss_that_stays_at_chance_is_named():
    def loss(m, a, b):
        return info_nce(m.encoder(a), m.encoder(b), temperature=0.5)

    class Mispaired(Module):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            is_training = self.trainer.training and self.training
            return [batch[0], torch.randn_like(batch[1])] if is_training else batch

    monitor, _ = in_lightning(model_of(loss, kind=Mispaired), batches=140, settings={"rules": []})
    (alert,) = miswired(monitor)
    assert (
        f"has stayed at chance. It is 3.47, and {math.log(32):.3g} for one point" in alert.message
    )
    assert "loss" not in monitor.diagnosis.causes


@pytest.mark.parametrize(
    ("loss", "parts", "words"),
    [
        (
            lambda m, a, b: info_nce(m.encoder(a), m.encoder(b)),
            (),
            "the loss rewards matched pairs, not collapse; all trained weights are in an",
        ),
        (
            lambda m, a, b: cosine_loss(m.predictor(m.encoder(a)), m.encoder(b).detach()),
            ("predictor",),
            "the loss prefers pairs and has a stop-gradient and a predictor",
        ),
        (
            lambda m, a, y: F.cross_entropy(m.classifier(m.encoder(a)), y),
            ("classifier",),
            "The loss was not checked, as it does not compare embeddings with each other.",
        ),
        (
            lambda m, a, b: torch.jit.script(scripted)(m.encoder(a), m.encoder(b)),
            (),
            "The loss was not checked, as it cannot be replayed.",
        ),
    ],
)
def test_the_start_up_line_says_what_was_checked(loss, parts, words, capsys):
    monitor, _ = in_lightning(model_of(loss, *parts, kind=Module))
    assert words.lower() in messages_in(capsys)[0].partition("Wiring: ")[2].lower()
    assert not miswired(monitor)


def scripted(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    return (p - q).square().mean()
