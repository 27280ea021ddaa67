"""Each form of model, against values computed directly from the model."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.console import messages_in, printed
from tests.forms import Lambda, as_map, as_tokens, build, chain, fit, frozen, standard
from tests.models import (
    X2,
    Model,
    X,
    assert_measured,
    backbone,
    head,
    held_out,
    rows,
    train_loader,
    trainer_with,
)
from tests.naive import assert_matches
from uniformity_monitor import RepresentationMonitor, UniformityMonitor, functional


class MethodHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = head(24)

    def project(self, h):
        return self.layers(h)


class DinoHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.logits = head(8), nn.Linear(8, 65_536, bias=False)

    def forward(self, h):
        return self.logits(self.mlp(h))


def named(name):
    return lambda: build(
        lambda: {"encoder": backbone(), name: head(), "predictor": nn.Linear(12, 12)},
        lambda m, x: getattr(m, name)(m.encoder(x)),
    )


MODELS = {
    "no forward": Model,
    "forward returns the projection": lambda: build(standard(), chain, chain),
    "forward returns a tuple": lambda: build(standard(), chain, lambda m, x: (x, chain(m, x))),
    "forward returns a dict": lambda: build(standard(), chain, lambda m, x: {"z": chain(m, x)}),
    "forward takes two views": lambda: build(standard(), chain, lambda m, a, b: chain(m, a)),
    "forward skips the projector": lambda: build(standard(), chain, lambda m, x: m.backbone(x)),
    "forward preprocesses and skips the projector": lambda: build(
        standard(), lambda m, x: m.projector(m(x)), lambda m, x: m.backbone(x * 2 + 1)
    ),
    "forward calls .forward": lambda: build(
        standard(), lambda m, x: m(x), lambda m, x: m.projector.forward(m.backbone(x.tanh()))
    ),
    "forward calls another method": lambda: build(
        standard(MethodHead), lambda m, x: m(x), lambda m, x: m.projector.project(m.backbone(x))
    ),
    "forward classifies": lambda: build(
        lambda: standard()() | {"classifier": nn.Linear(24, 24)},
        chain,
        lambda m, x: m.classifier(m.backbone(x)),
    ),
    "an in-place activation follows": lambda: build(
        standard(), chain, lambda m, x: chain(m, x).relu_()
    ),
    "a neck": lambda: build(
        lambda: {"backbone": backbone(), "neck": nn.Linear(24, 24), "head": head()},
        lambda m, x: m.head(m.neck(m.backbone(x))),
    ),
    "nested": lambda: build(
        lambda: {"net": nn.ModuleDict(standard()())}, lambda m, x: chain(m.net, x)
    ),
    "a backbone of maps": lambda: build(
        lambda: {"backbone": Lambda(lambda h: h[..., None, None], backbone()), "projector": head()},
        lambda m, x: m.projector(m.backbone(x).flatten(1)),
    ),
    "a frozen teacher": lambda: build(
        lambda: (
            {"backbone_momentum": frozen(backbone()), "projector_momentum": frozen(head())}
            | standard()()
        ),
        chain,
    ),
    "a teacher that is not frozen": lambda: build(
        lambda: {"target_encoder": backbone(), "target_projector": head()} | standard()(), chain
    ),
    "the teacher has the plain name": lambda: build(
        lambda: {
            "backbone": frozen(backbone()),
            "projection_head": frozen(head()),
            "anchor_backbone": backbone(),
            "anchor_projection_head": head(),
        },
        lambda m, x: m.anchor_projection_head(m.anchor_backbone(x)),
        lambda m, x: m.backbone(x),
    ),
    "a tuple output": lambda: build(
        standard(lambda: Lambda(lambda z: (z, z[:, :3]), head())), lambda m, x: chain(m, x)[0]
    ),
    "a dict output": lambda: build(
        standard(lambda: Lambda(lambda z: {"hidden": z.relu(), "z": z}, head())),
        lambda m, x: chain(m, x)["z"],
    ),
    "tokens": lambda: build(
        standard(lambda: Lambda(as_tokens, head())), lambda m, x: chain(m, x).mean(1)
    ),
    "feature maps": lambda: build(
        standard(lambda: Lambda(as_map, head())), lambda m, x: chain(m, x).mean((2, 3))
    ),
    "a DINO head": lambda: build(
        lambda: {"student_backbone": backbone(), "student_head": DinoHead()},
        lambda m, x: m.student_head.mlp(m.student_backbone(x)),
    ),
    "activation checkpointing": lambda: build(
        standard(),
        lambda m, x: m(x),
        lambda m, x: checkpoint(m.projector, m.backbone(x), use_reentrant=False),
    ),
    "a compiled parent": lambda: build(
        lambda: {"net": torch.compile(Lambda(torch.relu, _sequential()), backend="eager")},
        lambda m, x: m.net.inner(x) if not m.training else m.net(x),
    ),
    "a compiled projector": lambda: build(
        standard(lambda: torch.compile(head(), backend="eager")), chain
    ),
    "lazy parameters": lambda: build(standard(lambda: nn.LazyLinear(12)), chain),
    **{
        f"named {name}": named(name)
        for name in ("projection_head", "student_head", "head", "cls_head", "proj")
    },
}


def _sequential():
    model = nn.Sequential()
    model.backbone, model.projector = backbone(), head()
    return model


@pytest.mark.parametrize("form", MODELS)
def test_model(form):
    model = MODELS[form]()
    metrics, monitor = fit(model)
    assert_measured(metrics, model, prefix="projector/")
    assert set(monitor.verified.values()) == {True}


def test_several_layers_share_one_pass():
    calls = []
    model = build(
        lambda: standard()() | {"teacher_backbone": backbone(), "teacher_head": head()}, chain
    )
    layers = {"backbone": "backbone", "projector": "projector", "teacher": "teacher_head"}
    monitor = RepresentationMonitor(model, layers, held_out=[(X,)], strict=True)
    model.loss([X, X2]).backward()
    monitor.check()
    model.backbone.register_forward_hook(lambda *_: calls.append(1))
    reports = monitor.check()
    assert len(calls) == 1, "the backbone costs no pass of its own"
    for name, embed in {
        "projector": model.embed,
        "backbone": model.backbone,
        "teacher": lambda x: model.teacher_head(model.teacher_backbone(x)),
    }.items():
        assert_measured(reports[name].metrics, model, embed, x2=None)


def test_a_predictor_is_fed_by_the_projector():
    model = build(lambda: standard(lambda: head(24))() | {"predictor": nn.Linear(24, 9)}, chain)
    metrics, _ = fit(model, layers="predictor")
    assert_measured(metrics, model, lambda x: model.predictor(model.embed(x)), prefix="predictor/")


@pytest.mark.parametrize(
    ("options", "take"),
    [
        ({"pool": "cls"}, lambda out: out[0][:, 0]),
        ({"pool": "max"}, lambda out: out[0].amax(1)),
        ({"pool": {"projector": "flatten"}}, lambda out: out[0].flatten(1)),
        ({"pool": lambda out: out[0][:, -1]}, lambda out: out[0][:, -1]),
        ({"layers": {"projector": "projector[1]"}}, lambda out: out[1]),
    ],
)
def test_choosing_and_pooling_the_output(options, take):
    model = build(
        standard(lambda: Lambda(lambda z: (as_tokens(z), z.tanh()), head())),
        lambda m, x: chain(m, x)[1],
    )
    metrics, _ = fit(model, **options)
    assert_measured(metrics, model, lambda x: take(chain(model, x)), prefix="projector/")


def test_views_forward_and_augment():
    model = Model()
    metrics, _ = fit(
        model,
        views=lambda batch: [batch[1]],
        forward=lambda module, x: module.embed(-x),
        augment=lambda x: x.add_(1),
    )
    model.eval()
    shifted = model.embed(-(X2 + 1))
    assert_matches(metrics, model.embed(-X2), (shifted, shifted), prefix="projector/")


def test_every_check_sees_the_same_augmentations():
    model = Model()
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0)
    model.backbone[1].momentum = 0
    monitor = UniformityMonitor(held_out=held_out(shuffle=True), augment=lambda x: x + x.normal_())
    trainer_with(monitor, max_epochs=3).fit(model, train_loader())
    first, *others = (report.metrics for report in monitor.history["projector"])
    assert others == [first, first]
    assert first["alignment"] > 0


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_text_model_gets_the_whole_dict():
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(50, 24)

        def forward(self, input_ids, attention_mask):
            return (self.table(input_ids) * attention_mask[..., None]).sum(1)

    ids = (rows(40).abs() * 10).long()
    batch = {"input_ids": ids, "attention_mask": ids % 3 > 0, "labels": ids[:, 0]}
    model = build(lambda: {"encoder": Text(), "projector": head()}, None)
    model.training_step = lambda batch, batch_idx: None
    metrics, _ = fit(model, [batch])
    z = model.projector(model.encoder(ids, batch["attention_mask"]))
    assert_matches(metrics, z, prefix="projector/")


def test_metrics_on_request():
    model = Model()
    names = ["gaussian_kl", "bhattacharyya", "total_correlation", "stable_rank", "lidar"]
    metrics, _ = fit(model, extra_metrics=names)
    z, z2 = (model.eval().embed(x).detach() for x in (X, X2))
    for name in names:
        expected = getattr(functional, name)([z, z2] if name == "lidar" else z)
        assert metrics[f"projector/{name}"].item() == pytest.approx(expected.item(), rel=1e-4)


def test_the_first_message_says_what_was_chosen(capsys):
    fit(MODELS["tokens"]())
    assert messages_in(capsys)[0] == (
        "Watching `projector` (width 4) and `backbone` (width 24). What: `projector` is what "
        "training makes of `projector`, which the loss compares between samples. `backbone` is its "
        "input. layers= chooses another. How: projector(backbone(x)).mean(1), verified against a "
        "training step. Data: 90 samples of held_out; 2 views. Cost: Its forward passes "
        "add about 47% to "
        "training. Wiring: OK: the loss rewards matched pairs, not collapse; all trained "
        "weights are in an "
        "optimiser."
    )


def test_each_tower_feeds_its_own_head():
    names = {"rna_encoder": backbone, "atac_encoder": backbone, "rna_head": head, "atac_head": head}
    model = build(
        lambda: {name: part() for name, part in names.items()},
        lambda m, x: m.atac_head(m.atac_encoder(x)),
    )
    assert_measured(fit(model, layers="atac_head")[0], model, prefix="atac_head/")


def test_a_backbones_own_head_is_not_the_projector():
    def parts():
        encoder = nn.Sequential()
        encoder.body, encoder.head = backbone(), nn.Linear(24, 24)
        return {"encoder": encoder, "proj": head()}

    model = build(parts, lambda m, x: m.proj(m.encoder(x)))
    assert_measured(fit(model)[0], model, prefix="projector/")


def test_a_named_pooling_takes_the_tokens_and_is_called_a_guess_until_it_is_seen(capsys):
    def outputs(h):
        return {"last_hidden_state": as_tokens(h), "pooler_output": as_tokens(h)[:, 1]}

    projector = nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5))
    model = build(
        lambda: {"encoder": Lambda(outputs, backbone()), "projector": projector},
        lambda m, x: m.projector(m.encoder(x)["last_hidden_state"][:, 0]),
    )
    assert_measured(fit(model, pool="cls")[0], model, prefix="projector/")
    assert "a guess" not in printed(capsys)
    RepresentationMonitor(model, held_out=X, pool="cls").close()
    assert "a guess: set forward=" in printed(capsys)


def test_modules_that_are_added_or_replaced_later():
    class Changing(Model):
        def on_fit_start(self):
            self.teacher_backbone, self.teacher_head = backbone(), head()

        def on_train_epoch_start(self):
            self.projector = head()

    model = Changing()
    trainer = trainer_with(UniformityMonitor(["projector", "teacher_head"], held_out=held_out()))
    trainer.fit(model, train_loader())
    assert_measured(trainer.callback_metrics, model, prefix="projector/")
