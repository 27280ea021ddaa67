"""The embedding is the tensor that the loss treats as one, whatever the modules are called."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.console import printed
from tests.locate.steps import IMAGES, LABELS, TOKENS, Net, contrast, mlp, repel, watched
from tests.models import X2, X
from tests.naive import assert_matches_one_view
from uniformity_monitor import RepresentationMonitor


class Margin(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5, 10))

    def forward(self, z, y):
        return 16 * (F.normalize(z) @ F.normalize(self.weight).T - 0.2 * F.one_hot(y, 5))


def margin_head():
    m = Net(trunk=mlp(16, 10), metric_fc=Margin())
    return m, (X, LABELS), lambda x, y: F.cross_entropy(m.metric_fc(m.trunk(x), y), y), m.trunk


def head_in_an_earlier_name():
    m = Net(stem=nn.Conv2d(1, 6, 3), conv_head=nn.Conv2d(6, 14, 1), fc=nn.Linear(14, 5))

    def embed(x):
        return m.conv_head(m.stem(x).tanh().mean((2, 3), keepdim=True)).sigmoid().flatten(1)

    return m, (IMAGES, LABELS), lambda x, y: F.cross_entropy(m.fc(embed(x)), y), embed


def dropout_named_like_a_head():
    m = Net(layers=mlp(16, 10), head_drop=nn.Dropout(0.1), head=nn.Linear(10, 5))
    return (
        m,
        (X, LABELS),
        lambda x, y: F.cross_entropy(m.head(m.head_drop(m.layers(x))), y),
        m.layers,
    )


def pseudo_labels():
    m = Net(encoder=mlp(16, 3), classifier=nn.Linear(3, 10))

    def loss(x):
        with torch.no_grad():
            guesses = m.classifier(m.encoder(x)).argmax(1)
        return F.cross_entropy(m.classifier(m.encoder(x + 0.1 * torch.randn_like(x))), guesses)

    return m, (X,), loss, m.encoder


def means_that_are_a_slice():
    m = Net(encoder=nn.Linear(16, 12), decoder=nn.Linear(6, 16))

    def loss(x):
        mean, log_variance = m.encoder(x).chunk(2, 1)
        return F.mse_loss(m.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp()), x)

    return m, (X,), loss, lambda x: m.encoder(x)[:, :6]


def unnamed_convolutional_autoencoder():
    m = Net(
        down=nn.Sequential(nn.Conv2d(1, 16, 3, 2, 1), nn.GELU(), nn.Conv2d(16, 9, 3, 2, 1)),
        up=nn.Sequential(nn.ConvTranspose2d(9, 16, 2, 2), nn.ConvTranspose2d(16, 1, 2, 2)),
    )
    return m, (IMAGES,), lambda x: F.mse_loss(m.up(m.down(x)), x), lambda x: m.down(x).flatten(1)


def quantised_codes():
    m = Net(
        encoder=mlp(4, 3), decoder=nn.Linear(3, 4), codebook=nn.Parameter(torch.randn(32, 3) / 4)
    )

    def codes(z):
        return m.codebook[torch.cdist(z.flatten(0, 1), m.codebook).argmin(1)].view_as(z)

    def loss(x):
        z = m.encoder(x)
        q = codes(z)
        return F.mse_loss(m.decoder(z + (q - z).detach()), x) + F.mse_loss(q, z.detach())

    return m, (TOKENS,), loss, lambda x: codes(m.encoder(x)).mean(1)


def teacher_with_a_loss_of_its_own():
    trunk, head = mlp(16, 10), mlp(10, 7)
    m = Net(teacher=copy.deepcopy(trunk), teacher_head=mlp(10, 7), student=trunk, student_head=head)

    def loss(a, b):
        taught, learnt = m.teacher_head(m.teacher(b).detach()), m.student_head(m.student(a))
        return contrast(learnt, taught.detach()) + repel(taught)

    return m, (X, X2), loss, lambda x: head(trunk(x))


def a_softmax_written_out():
    m = Net(trunk=mlp(16, 10), last=nn.Linear(10, 5))

    def loss(x, y):
        logits = m.last(m.trunk(x))
        return (logits - logits.gather(1, y[:, None])).logsumexp(1).mean()

    return m, (X, LABELS), loss, m.trunk


def attention_by_einsum():
    m = Net(tokens=mlp(4, 10), score=nn.Linear(10, 1), last=nn.Linear(10, 5))

    def embed(x):
        h = m.tokens(x)
        return torch.einsum("bt,btd->bd", m.score(h)[..., 0].softmax(1), h)

    return m, (TOKENS, LABELS), lambda x, y: F.cross_entropy(m.last(embed(x)), y), embed


def a_scripted_loss():
    m = Net(body=nn.Sequential(nn.Unflatten(1, (4, 4)), nn.Conv1d(4, 9, 2), nn.Conv1d(9, 7, 3)))
    scripted = torch.jit.trace(lambda a, b: (a @ b.T).logsumexp(1).mean(), (X, X2))

    def embed(x):
        return m.body(x).squeeze(2)

    return m, (X, X2), lambda a, b: scripted(embed(a), embed(b)), embed


def a_decoder_with_skips():
    class Decoder(nn.Linear):
        def forward(self, wide, deep):
            return super().forward(torch.cat([wide, deep], 1))

    m = Net(first=mlp(16, 20), second=mlp(20, 6), decoder=Decoder(26, 12), last=nn.Linear(12, 5))

    def loss(x, y):
        wide = m.first(x)
        return F.cross_entropy(m.last(m.decoder(wide, m.second(wide))), y)

    return m, (X, LABELS), loss, lambda x: m.second(m.first(x))


def a_masked_trunk_with_a_narrow_decoder():
    m = Net(
        patches=nn.Linear(4, 12), block=mlp(12, 12), narrow=nn.Linear(12, 3), out=nn.Linear(3, 16)
    )

    def loss(x):
        h = m.patches(x)
        h = h.gather(1, torch.rand(x.shape[:2]).argsort(1)[:, :2, None].expand(-1, -1, 12))
        return F.mse_loss(m.out(m.narrow(h + m.block(h)).mean(1)), x.flatten(1))

    return m, (TOKENS,), loss, lambda x: ((h := m.patches(x)) + m.block(h)).mean(1)


def dense_layers_on_looked_up_fields():
    m = Net(fields=nn.Embedding(20, 4), mlp=mlp(12, 5))
    ids = torch.randint(20, (len(X), 3))

    def loss(ids, y):
        return F.cross_entropy(m.mlp(m.fields(ids).flatten(1)), y)

    return m, (ids, LABELS), loss, lambda ids: m.mlp[:2](m.fields(ids).flatten(1))


def three_in_a_row():
    m = Net(input_projection=mlp(16, 14), middle=mlp(14, 12), last=mlp(12, 10))

    def embed(x):
        return m.last(m.middle(m.input_projection(x)))

    return m, (X, X2), lambda a, b: contrast(embed(a), embed(b)), embed


def positions_added_for_the_decoder():
    m = Net(trunk=mlp(4, 3), positions=nn.Parameter(torch.randn(4, 3)), pixels=mlp(3, 4))

    def loss(x):
        return F.mse_loss(m.pixels(F.dropout(m.trunk(x) + m.positions, 0.1)), x)

    return m, (TOKENS,), loss, lambda x: m.trunk(x).mean(1)


def frozen_centroids_beside_a_probe():
    centroids = nn.Linear(7, 5, bias=False).requires_grad_(False)
    m = Net(trunk=mlp(16, 10), projector=mlp(10, 7), centroids=centroids, probe=nn.Linear(10, 5))

    def loss(x, y):
        h = m.trunk(x)
        scores = m.centroids(F.normalize(m.projector(h)))
        return F.cross_entropy(scores, y.flip(0)) + F.cross_entropy(m.probe(h.detach()), y)

    return m, (X, LABELS), loss, lambda x: m.projector(m.trunk(x))


def a_deep_network_on_the_teachers_rows():
    m = Net(f=mlp(16, 10), projector=mlp(10, 7), predictor=mlp(7, 7), mixer=mlp(7, 7))
    m.slow = copy.deepcopy(nn.Sequential(m.f, m.projector)).requires_grad_(False)

    def loss(a, b):
        z, taught = m.projector(m.f(a)), m.slow(b)
        return contrast(z, taught) + contrast(m.mixer(taught), m.mixer(m.predictor(z)))

    return m, (X, X2), loss, lambda x: m.projector(m.f(x))


def prototypes_after_a_predictor_of_tokens():
    m = Net(student=mlp(4, 10), predictor=mlp(10, 10), clusters=nn.Linear(10, 30))
    m.teacher = mlp(4, 30).requires_grad_(False)

    def loss(x):
        scores = m.clusters(m.predictor(m.student(x)[:, 1:]))
        return -(m.teacher(x)[:, 1:].softmax(-1) * scores.log_softmax(-1)).sum(-1).mean()

    return m, (TOKENS,), loss, lambda x: m.student(x).mean(1)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (margin_head, "which the classifier is given"),
        (head_in_an_earlier_name, "which the classifier is given"),
        (dropout_named_like_a_head, "which the classifier is given"),
        (pseudo_labels, "which the classifier is given"),
        (means_that_are_a_slice, "the bottleneck of a reconstruction"),
        (unnamed_convolutional_autoencoder, "the bottleneck of a reconstruction"),
        (quantised_codes, "the bottleneck of a reconstruction"),
        (teacher_with_a_loss_of_its_own, "which the loss compares between samples"),
        (a_softmax_written_out, "which the classifier is given"),
        (attention_by_einsum, "which the classifier is given"),
        (a_scripted_loss, "which the loss compares between samples"),
        (a_decoder_with_skips, "which the classifier is given"),
        (a_masked_trunk_with_a_narrow_decoder, "the bottleneck of a reconstruction"),
        (dense_layers_on_looked_up_fields, "which the classifier is given"),
        (three_in_a_row, "which the loss compares between samples"),
        (positions_added_for_the_decoder, "the bottleneck of a reconstruction"),
        (frozen_centroids_beside_a_probe, "which the classifier is given"),
        (a_deep_network_on_the_teachers_rows, "which the loss compares between samples"),
        (prototypes_after_a_predictor_of_tokens, "which the loss scores against prototypes"),
    ],
)
def test_the_tensor_and_the_reason_for_it(make, why, capsys):
    torch.manual_seed(0)
    model, batch, loss, embed = make()
    monitor, reports = watched(model, batch, loss)
    assert set(monitor.verified.values()) == {True}
    assert why in printed(capsys)
    assert_matches_one_view(reports["projector"].metrics, embed(batch[0]).detach())


def test_a_loss_that_shows_nothing_makes_it_a_guess(capsys):
    m = Net(trunk=mlp(16, 10))
    _, reports = watched(m, (X,), lambda x: (m.trunk(x) - torch.ones(10)).square().mean())
    assert_matches_one_view(reports["projector"].metrics, m.trunk(X).detach())
    assert "a guess, as the loss neither" in printed(capsys)


def two_towers():
    torch.manual_seed(0)
    m = Net(visual=mlp(16, 8), table=nn.Embedding(50, 12), matrix=nn.Parameter(torch.randn(12, 8)))

    def text(ids):
        return m.table(ids).mean(1) @ m.matrix

    batch = X, torch.randint(50, (len(X), 6))
    return m, batch, lambda x, ids: contrast(m.visual(x), text(ids)), text


def test_the_pair_that_a_warning_names_watches_both_towers():
    model, batch, loss, text = two_towers()
    one_tower = RepresentationMonitor(model, held_out=[X], strict=True)
    with one_tower, pytest.warns(RuntimeWarning, match=r'pair=\("image", "table"\)'):
        loss(*batch).backward()
    monitor, reports = watched(model, batch, loss, pair=("image", "table"))
    assert monitor.verified == {"image": True, "table": True}
    assert_matches_one_view(reports["image"].metrics, model.visual(X).detach())
    assert_matches_one_view(reports["table"].metrics, text(batch[1]).detach())
