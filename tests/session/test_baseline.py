"""The report from before the first step, labels, and the stop of a fine-tune within one epoch."""

from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn

from tests.console import printed
from tests.forms import Lambda, as_tokens, build
from tests.models import (
    X2,
    Model,
    Stream,
    Validated,
    X,
    assert_measured,
    backbone,
    held_out,
    loader_of,
    rows,
    train_loader,
    trainer_with,
)
from uniformity_monitor import RepresentationMonitor, UniformityMonitor, analyze
from uniformity_monitor._record.log import read_log
from uniformity_monitor.cli import main
from uniformity_monitor.rules._readings import is_pretrained

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:.*exists")

Y = X[:, :3].argmax(1)


def misleading():
    """Names suggest the mean of its tokens, and training takes the first."""
    return build(
        lambda: {"backbone": Lambda(as_tokens, backbone()), "projector": nn.Linear(8, 6)},
        lambda m, x: m.projector(m.backbone(x)[:, 0]),
    )


@pytest.mark.parametrize("make", [Model, misleading])
@pytest.mark.parametrize("source", ["held out", "training", "plain loop"])
def test_it_is_of_the_first_weights_on_trainings_route(make, source):
    model = make()
    if source == "plain loop":
        monitor = RepresentationMonitor(model, held_out=held_out(), strict=True, jsonl="log.jsonl")
        model.loss([X, X2]).backward()
        model.configure_optimizers().step()
        monitor.check(0, 1)
    else:
        given = held_out() if source == "held out" else None
        monitor = UniformityMonitor(held_out=given, strict=True, jsonl="log.jsonl")
        trainer_with(monitor).fit(model, held_out())
    (key, baseline), (other, _) = monitor.baseline.items()
    assert other == key.replace("projector", "backbone")
    assert baseline.step == 0
    assert_measured(baseline.metrics, make())
    assert all(report.step for report in monitor.history[key])
    assert read_log(Path("log.jsonl")).baseline == monitor.baseline


@pytest.mark.parametrize("sanity", [0, 2])
def test_from_the_validation_loader(sanity):
    monitor = UniformityMonitor(strict=True)
    trainer_with(monitor, num_sanity_val_steps=sanity).fit(
        Validated(), train_loader(), loader_of(X)
    )
    assert_measured(monitor.baseline["projector"].metrics, Model(), x2=None)


def test_it_is_kept_through_a_resume_and_a_run_without_one_goes_on():
    first = UniformityMonitor(held_out=X)
    trainer = trainer_with(first)
    trainer.fit(Model(), train_loader())
    trainer.save_checkpoint("new.ckpt")
    old = torch.load("new.ckpt")
    state = old["callbacks"][first.state_key]
    del state["baseline"]
    state["format_version"] = 1
    torch.save(old, "old.ckpt")
    for path, expected in [("new.ckpt", first.baseline), ("old.ckpt", {})]:
        monitor = UniformityMonitor(held_out=X, strict=True, jsonl=f"{path}.jsonl")
        trainer_with(monitor, max_epochs=3).fit(Model(), train_loader(), ckpt_path=path)
        assert monitor.baseline == read_log(Path(f"{path}.jsonl")).baseline == expected
        assert len(monitor.history["projector"]) == 3


@pytest.mark.parametrize(
    ("batch", "labels", "found"),
    [
        ((X, Y), None, True),
        ((X, Y, torch.arange(len(X))), None, True),
        ({"views": [{"image": X, "label": Y}]}, None, True),
        ({"image": X, "kind": list(map(str, Y))}, lambda batch: batch["kind"], True),
        ((X, Y.float()), None, True),
        ((X, X[:, 0]), None, False),
        ((X, Y), False, False),
        ((X, torch.arange(len(X))), None, False),
    ],
)
def test_labels_are_found_given_or_ignored(batch, labels, found):
    model = Model().eval()
    monitor = RepresentationMonitor(model, held_out=[batch], labels=labels, max_samples=70)
    expected = analyze(model.embed(X[:70]).detach(), labels=Y[:70]).metrics["knn_accuracy"]
    assert monitor.check()["projector"].metrics.get("knn_accuracy") == (expected if found else None)


def test_labels_in_a_validation_loop():
    model, monitor = Validated(), UniformityMonitor(strict=True)
    trainer_with(monitor).fit(model, train_loader(), loader_of(X, Y))
    expected = analyze(model.eval().embed(X).detach(), labels=Y).metrics["knn_accuracy"]
    assert monitor.history["projector"][-1].metrics["knn_accuracy"] == expected


def test_labels_that_cannot_be_read_fail_at_the_start():
    with pytest.raises(ValueError, match="labels= failed"):
        RepresentationMonitor(Model(), held_out=X, labels=lambda batch: batch["y"])


def ruined(from_step):
    """A good encoder, which loses all but three of its directions."""
    model = build(lambda: {"encoder": nn.Linear(16, 16, bias=False)}, lambda m, x: m.encoder(x))
    nn.init.eye_(model.encoder.weight)
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 1e-4)

    def spoil(*_):
        if model.global_step >= from_step:
            model.encoder.weight.data[3:] = 0

    model.on_before_optimizer_step = spoil
    return model


@pytest.mark.parametrize(("from_step", "kept_step"), [(0, 0), (22, 20)])
def test_a_fine_tune_of_one_epoch_is_stopped_and_its_good_weights_are_kept(
    from_step, kept_step, capsys
):
    options = {"stop_on_collapse": True, "keep_healthy_checkpoint": True, "jsonl": "log.jsonl"}
    monitor = UniformityMonitor(held_out=held_out(), every_n_steps="auto", strict=True, **options)
    trainer = trainer_with(monitor, max_epochs=1)
    trainer.fit(ruined(from_step), loader_of(rows(1600), rows(1600) + 0.01 * rows(1600, seed=1)))
    assert [report.step for report in monitor.history["projector"]] == list(
        range(5, kept_step + 16, 5)
    )
    assert "View retrieval has fallen from 1.00 at the start" in monitor.stop_reason
    assert printed(capsys).count("STOPPED") == 1
    assert "for degraded in projector" in CliRunner().invoke(main, ["replay", "log.jsonl"]).output

    kept = torch.load("healthy.ckpt")
    assert kept["global_step"] == kept_step
    assert torch.linalg.matrix_rank(kept["state_dict"]["encoder.weight"]) == 16
    resumed = UniformityMonitor(held_out=held_out(), every_n_steps="auto", strict=True)
    trainer = trainer_with(resumed, max_epochs=1)
    trainer.fit(
        ruined(999),
        loader_of(rows(1600), rows(1600) + 0.01 * rows(1600, seed=1)),
        ckpt_path="healthy.ckpt",
    )
    assert (trainer.global_step, resumed.alerts, resumed.baseline) == (100, [], monitor.baseline)


@pytest.mark.parametrize(
    ("epochs", "cadence", "said"),
    [(3, None, True), (4, None, False), (3, "auto", False), (3, 5, True)],
)
def test_a_cadence_that_could_never_stop_the_run_is_said_at_the_start(
    epochs, cadence, said, capsys
):
    monitor = UniformityMonitor(held_out=X, every_n_steps=cadence, stop_on_collapse=True)
    trainer_with(monitor, max_epochs=epochs).fit(Model(), train_loader())
    assert ("too few checks" in printed(capsys)) == said


def test_a_random_network_on_standardised_features_is_no_trained_start():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(30, 256), nn.ReLU(), nn.Linear(256, 64))
    x = rows(256, width=30)

    def is_pretrained_now():
        with RepresentationMonitor(
            model, "output", held_out=[(x, x + 0.3 * x.roll(1, 0))]
        ) as monitor:
            baseline = monitor.baseline["output"]
        assert 0.5 < baseline.metrics["spread"] < 0.85
        return is_pretrained(baseline)

    assert not is_pretrained_now()
    model[0].weight.data += 0.04 * rows(256, 1, width=1) @ rows(1, 2, width=30)
    assert is_pretrained_now()


def test_a_resume_from_step_0_has_the_baseline_of_trainings_route():
    first, resumed = (
        UniformityMonitor(held_out=X, keep_healthy_checkpoint=True, every_n_epochs=9) for _ in "ab"
    )
    trainer_with(first).fit(misleading(), train_loader())
    trainer_with(resumed).fit(misleading(), train_loader(), ckpt_path="healthy.ckpt")
    assert resumed.baseline == first.baseline


@pytest.mark.slow
def test_auto_makes_checks_in_a_short_run_of_unknown_length():
    monitor = UniformityMonitor(held_out=X, every_n_steps="auto", strict=True)
    stream = torch.utils.data.DataLoader(Stream(rows(640), rows(640)), batch_size=4)
    trainer_with(monitor, max_epochs=1).fit(Model(), stream)
    assert [report.step for report in monitor.history["projector"]] == [*range(8, 129, 8), 144, 160]
