"""Models that names mislead about, against values computed through their own modules."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.console import printed
from tests.forms import Lambda, as_map, as_tokens, build, chain, fit, frozen, standard
from tests.models import X2, X, assert_measured, backbone, head, loader_of, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor


class Pair(nn.Module):
    """Calling it runs the teacher."""

    def __init__(self, student):
        super().__init__()
        self.student, self.teacher = student, frozen(copy.deepcopy(student))

    def forward(self, x):
        return self.teacher(x)


class Switching(Pair):
    def forward(self, x):
        return (self.student if self.training else self.teacher)(x)


def smooth():
    """Without dropout or BatchNorm, so that a fresh teacher equals its student."""
    return nn.Sequential(nn.Linear(16, 24), nn.Tanh())


def contrast(a, b):
    return F.cross_entropy(F.normalize(a) @ F.normalize(b).T / 0.2, torch.arange(len(a)))


def with_loss(parts, embed, loss, forward=None):
    model = build(parts, embed, forward)
    model.loss = lambda batch: loss(model, *batch)
    return model


def of(**parts):
    return lambda: {name: part() for name, part in parts.items()}


def linear(before, after):
    return lambda: nn.Linear(before, after)


def classes(x):
    return x[:, :5].argmax(1)


def tokens():
    return Lambda(as_tokens, backbone())


def deep():
    return nn.Sequential(backbone(), *(nn.Linear(24, 24) for _ in range(4)))


def with_method():
    model = build(standard(), lambda m, x: chain(m, m.prepare(x)))
    type(model).prepare = lambda self, x: 5 * x + 3
    return model


PROJECTORS = {
    "views in one pass": lambda: with_loss(
        standard(), chain, lambda m, a, b: contrast(*chain(m, torch.cat([a, b])).chunk(2))
    ),
    "the second view first": lambda: with_loss(
        standard(), chain, lambda m, a, b: contrast(*chain(m, torch.cat([b, a])).chunk(2))
    ),
    "interleaved views": lambda: with_loss(
        standard(),
        chain,
        lambda m, a, b: contrast(
            *chain(m, torch.stack([a, b], 1).flatten(0, 1)).view(-1, 2, 12).unbind(1)
        ),
    ),
    "augmented in the step": lambda: with_loss(
        standard(),
        chain,
        lambda m, a, b: contrast(*(chain(m, a + 0.3 * torch.randn_like(a)) for _ in "ab")),
    ),
    "dropout between the modules": lambda: build(
        standard(), lambda m, x: m.projector(F.dropout(m.backbone(x), 0.3, m.training))
    ),
    "normalised between the modules": lambda: build(
        standard(), lambda m, x: m.projector(F.normalize(m.backbone(x)))
    ),
    "letters for names, in any order": lambda: with_loss(
        of(h=linear(12, 12), g=head, f=backbone),
        lambda m, x: m.g(m.f(x)),
        lambda m, a, b: contrast(m.h(m.embed(a)), m.embed(b).detach()),
    ),
    "an unnamed part between": lambda: build(
        of(projector=head, adapter=linear(24, 24), backbone=backbone),
        lambda m, x: m.projector(m.adapter(m.backbone(x)).relu()),
    ),
    "a forward that training does not use": lambda: build(
        standard(), chain, lambda m, x: chain(m, x.flip(1))
    ),
    "a forward that runs the teacher in eval mode": lambda: with_loss(
        of(backbone=lambda: Switching(smooth()), projector=head),
        lambda m, x: m.projector(m.backbone.student(x)),
        lambda m, a, b: contrast(m(a), m(b)),
        chain,
    ),
    "a teacher that equals its student": lambda: with_loss(
        of(backbone=lambda: Pair(smooth()), projector=lambda: Pair(head())),
        lambda m, x: m.projector.student(m.backbone.student(x)),
        lambda m, a, b: contrast(m(a) + m(b), m.embed(a)),
        chain,
    ),
    "the first token": lambda: build(
        of(backbone=tokens, projector=linear(8, 6)), lambda m, x: m.projector(m.backbone(x)[:, 0])
    ),
    "the largest of a map": lambda: build(
        of(backbone=lambda: Lambda(as_map, backbone()), projector=linear(6, 6)),
        lambda m, x: m.projector(m.backbone(x).amax((2, 3))),
    ),
    "a pooling that only the model knows": lambda: build(
        of(backbone=tokens, projector=linear(8, 6)),
        lambda m, x: m.projector(m.backbone(x).logsumexp(1)),
    ),
    "a frozen backbone": lambda: build(
        of(backbone=lambda: frozen(smooth()), projector=head), chain
    ),
    "a method that prepares the input": with_method,
    "a module that prepares the input": lambda: build(
        lambda: standard()() | {"scale": Lambda(lambda x: 1.2 * x)},
        lambda m, x: chain(m, m.scale(x)),
    ),
    "a global and a local head": lambda: with_loss(
        of(backbone=tokens, head_a=linear(8, 7), head_b=linear(8, 6)),
        lambda m, x: m.head_b(m.backbone(x).mean(1)),
        lambda m, a, b: m.head_a(m.backbone(a)).square().mean() + contrast(m.embed(a), m.embed(b)),
    ),
    "an input projection too": lambda: build(
        of(projection=linear(16, 16), encoder=backbone, head=head),
        lambda m, x: m.head(m.encoder(m.projection(x))),
    ),
    "a head that training never runs": lambda: build(
        lambda: standard()() | {"text_projector": head()}, chain
    ),
    "a normalisation follows": lambda: with_loss(
        lambda: standard()() | {"bn": nn.BatchNorm1d(12)},
        chain,
        lambda m, a, b: contrast(m.bn(chain(m, a)), m.bn(chain(m, b))),
    ),
    "compiled in place": lambda: compiled_in_place(build(standard(), chain)),
}


def compiled_in_place(model):
    for part in (model.backbone, model.projector):
        part.compile(backend="eager")
    return model


def encoded(m, x):
    return m.encoder(x)


ENCODERS = {
    "nothing else": lambda: build(of(stem=backbone), lambda m, x: m.stem(x)),
    "an input projection": lambda: build(
        of(proj=linear(16, 16), encoder=backbone), lambda m, x: m.encoder(m.proj(x))
    ),
    "a head that predicts the input": lambda: with_loss(
        of(encoder=backbone, head=linear(24, 16)),
        encoded,
        lambda m, a, b: F.mse_loss(m.head(m.encoder(a)), b),
    ),
    "a head that a decoder feeds": lambda: with_loss(
        of(encoder=backbone, decoder=linear(24, 24), projection=head),
        encoded,
        lambda m, a, b: F.mse_loss(m.projection(m.decoder(m.encoder(a))), b[:, :12]),
    ),
    "a head that predicts each token": lambda: with_loss(
        of(encoder=tokens, head=linear(8, 4)),
        lambda m, x: m.encoder(x).mean(1),
        lambda m, a, b: F.mse_loss(m.head(m.encoder(a)).flatten(1), b[:, :12]),
    ),
    "a classifier named head": lambda: with_loss(
        of(encoder=backbone, head=lambda: head(5)),
        encoded,
        lambda m, a, b: F.cross_entropy(m.head(m.encoder(a)), classes(a), label_smoothing=0.1),
    ),
    "a classifier with mixup": lambda: with_loss(
        of(encoder=backbone, head=linear(24, 5)),
        encoded,
        lambda m, a, b: sum(
            F.cross_entropy(z, classes(x)) for z in [m.head(m.encoder(a))] for x in (a, -a)
        ),
    ),
    "a classifier of several labels": lambda: with_loss(
        of(encoder=backbone, head=linear(24, 5)),
        encoded,
        lambda m, a, b: F.binary_cross_entropy_with_logits(
            m.head(m.encoder(a)), (a[:, :5] > 0).float()
        ),
    ),
    "a flat autoencoder": lambda: with_loss(
        of(fc1=linear(16, 24), fc2=linear(24, 6), fc3=linear(6, 24), fc4=linear(24, 16)),
        lambda m, x: m.fc2(m.fc1(x).relu()),
        lambda m, a, b: F.mse_loss(m.fc4(m.fc3(m.embed(a))), b),
    ),
    "channels before time": lambda: build(
        of(encoder=lambda: nn.Sequential(nn.Unflatten(1, (1, 16)), nn.Conv1d(1, 9, 3))),
        lambda m, x: m.encoder(x).amax(2),
    ),
    "a pooling of its own": lambda: build(
        of(encoder=tokens), lambda m, x: m.encoder(x).logsumexp(1)
    ),
    "a classifier inside": lambda: with_loss(
        of(net=lambda: nn.Sequential(deep(), nn.Linear(24, 5))),
        lambda m, x: m.net[0](x),
        lambda m, a, b: F.cross_entropy(m.net(a), classes(a)),
    ),
    "an autoencoder inside": lambda: with_loss(
        of(net=lambda: nn.Sequential(nn.Linear(16, 24), nn.Linear(24, 6), nn.Linear(6, 16))),
        lambda m, x: m.net[:2](x),
        lambda m, a, b: F.mse_loss(m.net(a), b),
    ),
}


@pytest.mark.parametrize("form", [*PROJECTORS, *ENCODERS])
def test_the_route_is_trainings(form, capsys):
    model = (PROJECTORS | ENCODERS)[form]()
    metrics, monitor = fit(model)
    line = printed(capsys)
    assert set(monitor.verified.values()) == {True}, line
    assert ("no projector was found" in line) == (form in ENCODERS), line
    assert_measured(metrics, model, prefix="projector/")


@pytest.mark.parametrize(
    "form",
    [
        "the first token",
        "a forward that training does not use",
        "a teacher that equals its student",
    ],
)
def test_a_plain_loop_learns_the_route_from_its_first_step(form):
    model = PROJECTORS[form]()
    monitor = RepresentationMonitor(model, held_out=loader_of(X, X2), strict=True)
    monitor.check(0)
    assert set(monitor.verified.values()) == {None}
    model.loss([X2[:32], X[:32]]).backward()
    report = monitor.check(1)["projector"]
    assert set(monitor.verified.values()) == {True}
    assert_measured(report.metrics, model)


def test_a_teacher_is_verified_as_the_teacher():
    model = PROJECTORS["a teacher that equals its student"]()
    metrics, monitor = fit(model, layers={"teacher": "projector.teacher"})
    assert monitor.verified == {"teacher": True}
    assert_measured(metrics, model, model, prefix="teacher/")


@pytest.mark.parametrize("trained", [True, False])
def test_a_tower_gets_its_own_input(trained):
    model = with_loss(
        of(item_tower=linear(16, 16), user_tower=linear(16, 16)),
        lambda m, x: m.user_tower(x),
        lambda m, a, b: contrast(m.item_tower(a), m.user_tower(b)),
    )
    if trained:
        metrics = fit(model, layers="user_tower")[1].history["user_tower"][-1].metrics
    else:
        options = {"held_out": loader_of(X, X2), "views": lambda batch: [batch[1]]}
        metrics = (
            RepresentationMonitor(model, "user_tower", **options).check()["user_tower"].metrics
        )
    assert_measured(metrics, model, x=X2, x2=None)


@pytest.mark.parametrize(
    ("take", "words"),
    [
        (lambda out: out["tokens"][:, 0], "['tokens'][:, 0]"),
        (lambda out: out["tokens"][:, -1], "['tokens'][:, -1]"),
        (lambda out: out["tokens"].amax(1), "['tokens'].amax(1)"),
        (lambda out: out["pooled"], "[pooled]"),
    ],
)
def test_a_named_layer_is_pooled_as_training_pools_it(take, words, capsys):
    def outputs(h):
        parts = as_tokens(h)
        return {"tokens": parts, "pooled": parts[:, 1].tanh()}

    model = build(of(text=lambda: Lambda(outputs, smooth())), lambda m, x: take(m.text(x)))
    assert_measured(fit(model, layers="text")[0], model, prefix="text/")
    assert words in printed(capsys)


@pytest.mark.parametrize("options", [{}, {"forward": lambda m, x: m(x)}])
def test_the_models_own_output(options):
    model = build(standard(), lambda m, x: m(x), lambda m, x: chain(m, x).tanh())
    metrics, monitor = fit(model, layers="output", **options)
    assert monitor.verified == {"output": True}
    assert_measured(metrics, model, prefix="output/")


def test_a_test_after_the_fit_keeps_the_route():
    model, monitor = PROJECTORS["letters for names, in any order"](), UniformityMonitor(held_out=X)
    model.test_step = lambda batch, batch_idx: None
    trainer = trainer_with(monitor)
    trainer.fit(model, loader_of(X, X2))
    (results,) = trainer.test(model, loader_of(X), verbose=False)
    assert_measured(results, model, x2=None, prefix="projector/")
