"""A mistake in the set-up fails before the first step, and the message names the remedy."""

import itertools

import pytest
import torch
from torch import nn

from tests.console import printed
from tests.models import Model, Validated, X, head, held_out, loader_of, train_loader, trainer_with
from uniformity_monitor import UniformityMonitor, rules


def with_modules(**modules):
    model = Validated()
    for name, module in modules.items():
        setattr(model, name, module)
    return model


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Validated, {"layers": "projecter"}, 'layers=.*Did you mean "projector"'),
        (Validated, {"layers": "xyz"}, "layers=.*Candidates: backbone, projector.$"),
        (Validated, {"layers": "projector[z]"}, "has no item z.*layers="),
        (
            lambda: with_modules(unused=nn.Linear(24, 4)),
            {"layers": "unused"},
            "Nothing was captured from `unused`.*forward=.*Candidates: backbone",
        ),
        (Validated, {"forward": lambda m, x: m.backbone(x)}, "forward= did not run it"),
        (Validated, {"forward": lambda m, x: m.embed(x[:3])}, "gave 3 rows for 16 samples"),
        (Validated, {"held_out": []}, "held_out= is empty"),
        (Validated, {"held_out": loader_of(X[:0])}, "held_out= is empty"),
        (Validated, {"held_out": loader_of(X[:9], drop_last=True)}, "drop_last"),
        (Validated, {"held_out": loader_of(X[:, :5])}, r"float32\[16, 5\].*views="),
        (Validated, {"held_out": [("a", "b")]}, r"\(str, str\).*views="),
        (Validated, {"held_out": [{"a": X[:, :4], "b": X[:, :3]}]}, "input: a, b.*views="),
        (Validated, {"views": lambda batch: [batch[0], batch[1][:5]]}, "differ in length"),
        (Validated, {"views": lambda batch: batch["image"]}, "views= raised TypeError"),
        (Validated, {"augment": lambda x: x.flip(5)}, "augment= raised IndexError"),
        (Validated, {"pool": lambda z: z["tokens"]}, "pool= raised (Index|Type)Error"),
        (Validated, {"pool": lambda z: z.sum()}, "pool="),
        (Validated, {"held_out": X, "extra_metrics": ["lidar"]}, "lidar needs two views"),
        (Validated, {"rules": [rules.Threshold("rank", below=2)]}, "Choose from: uniformity"),
        (Validated, {"rules": [rules.Threshold("lidar", below=2)]}, "Add it to extra_metrics="),
        (Validated, {"held_out": X, "rules": [rules.Threshold("alignment", above=1)]}, "augment="),
    ],
)
def test_before_the_first_step(model, options, message):
    trainer = trainer_with(UniformityMonitor(**{"held_out": held_out(), **options}))
    with pytest.raises(ValueError, match=f"(?s){message}"):
        trainer.fit(model(), train_loader(), loader_of(X))
    assert trainer.global_step == 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_sanity_val_steps": 0},
        {"num_sanity_val_steps": 0, "check_val_every_n_epoch": 2},
        {"limit_val_batches": 0},
    ],
)
def test_an_unreachable_layer_fails_at_once_without_held_out_too(options):
    trainer = trainer_with(UniformityMonitor("unused"), **options)
    with pytest.raises(ValueError, match="Nothing was captured"):
        trainer.fit(with_modules(unused=nn.Linear(3, 4)), train_loader(), loader_of(X))
    assert trainer.global_step == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": nn.Identity()}, "layers= must be a dotted module path"),
        ({"layers": {"../up": "projector"}}, "cannot begin a logged key"),
        ({"held_out": itertools.tee([X])[0]}, "read only once"),
        ({"held_out": 3}, "got int"),
        ({"max_samples": 1}, "max_samples=.*got 1"),
        ({"every_n_epochs": 0}, "every_n_epochs=.*got 0"),
        ({"every_n_steps": 2.5}, "every_n_steps=.*got 2.5"),
        ({"pool": "median"}, "pool=.*'median'"),
        ({"views": 2}, "views= must be a function"),
        ({"stop_on_collapse": ["head"]}, r"'head'.*\['projector', 'backbone', "),
        ({"extra_metrics": ["vendi"]}, "'vendi'.*lidar"),
        ({"rules": [rules.NonFinite]}, r"Pass NonFinite\(\)"),
        ({"rules": [rules.NonFinite(), rules.NonFinite()]}, "Two rules are named"),
    ],
)
def test_on_construction(options, message):
    with pytest.raises(ValueError, match=message):
        UniformityMonitor(**options)


def test_rival_projectors_are_in_the_way_only_where_no_step_tells_them_apart():
    model, monitor = with_modules(text_projector=head()), UniformityMonitor(held_out=X)
    with pytest.warns(RuntimeWarning, match=r'text_projector. Choose with layers=.*"projector"'):
        trainer_with(monitor).validate(model, loader_of(X))
    trainer_with(monitor).fit(model, train_loader(), loader_of(X))
    assert set(monitor.verified.values()) == {True}


def test_a_fit_without_a_check_says_so(capsys):
    trainer_with(UniformityMonitor(held_out=X, every_n_steps=99)).fit(Model(), train_loader())
    assert "ended before any check" in printed(capsys)


def test_a_frozen_model_can_be_validated():
    model, monitor = Validated(), UniformityMonitor()
    model.freeze()
    trainer_with(monitor).validate(model, loader_of(torch.cat([X, X])), verbose=False)
    assert monitor.history["projector"][0].n_samples == 180
