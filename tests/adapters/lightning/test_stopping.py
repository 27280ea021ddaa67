"""Alerts, stops, checkpoints and resumes, in a real Trainer."""

import io
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.console import printed
from tests.models import Collapsing, X, held_out, loader_of, rows, train_loader, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor, analyze, rules
from uniformity_monitor._record.log import read_log
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.state import from_state, to_state

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:.*exists")


def monitor_with(**options):
    """Critical at the second check in a row that sees a single point."""
    point = rules.Threshold(metric="spread", below=1e-6, patience=2)
    defaults = {"held_out": held_out(), "rules": [point], "stop_on_collapse": True, "strict": True}
    return UniformityMonitor(**(defaults | options))


def fit(monitor, *callbacks, model=None, validation=None, resume=None, **options):
    options = {"max_epochs": 12, "enable_checkpointing": bool(callbacks)} | options
    trainer = trainer_with(monitor, *callbacks, **options)
    trainer.fit(model or Collapsing(), train_loader(), validation, ckpt_path=resume)
    return trainer


def epochs(monitor):
    return [report.epoch for report in next(iter(monitor.history.values()), [])]


def events(monitor):
    return [(alert.severity, alert.epoch) for alert in monitor.alerts]


def test_the_default_rules_stop_a_collapsed_run_and_say_why(capsys):
    monitor = UniformityMonitor(held_out=held_out(), stop_on_collapse=True)
    trainer = fit(monitor, max_epochs=30)
    assert trainer.current_epoch < 10
    assert "complete collapse" in monitor.stop_reason
    assert "last healthy check was at epoch 2 (step 12)" in monitor.stop_reason
    assert " ".join(monitor.stop_reason.split()).replace("Stopped", "STOPPED") in printed(capsys)
    assert trainer.callback_metrics["projector/collapsed"] == 1


def test_the_default_rules_stop_a_diverged_run():
    model = Collapsing(bad=())
    model.on_train_epoch_start = lambda: model.backbone[0].weight.data.fill_(torch.nan)
    monitor = UniformityMonitor(held_out=held_out(), stop_on_collapse=True)
    trainer = fit(monitor, model=model)
    assert "NaN or infinity in `projector`" in monitor.stop_reason
    assert all(value.isfinite() for value in trainer.callback_metrics.values())


def test_alerts_are_on_without_stopping_and_fire_once_an_episode(capsys):
    forwarded = []
    monitor = monitor_with(stop_on_collapse=False, on_alert=forwarded.append)
    trainer = fit(monitor, model=Collapsing(bad=range(3, 8)))
    assert events(monitor) == [("warning", 3), ("critical", 4), ("recovered", 8)]
    assert forwarded == monitor.alerts
    assert (monitor.stop_reason, trainer.current_epoch) == (None, 12)
    console = printed(capsys)
    assert re.findall(r"([A-Z]+) at epoch (\d)", console) == [
        ("WARNING", "3"),
        ("COLLAPSED", "4"),
        ("RECOVERED", "8"),
    ]


@pytest.mark.parametrize(("may_stop", "last_epoch"), [(["projector"], 4), (["backbone"], 11)])
def test_only_the_chosen_layers_stop_a_run(may_stop, last_epoch):
    monitor = monitor_with(layers=["backbone", "projector"], stop_on_collapse=may_stop)
    fit(monitor)
    assert epochs(monitor)[-1] == last_epoch


def test_a_check_by_step_stops_in_mid_epoch():
    assert fit(monitor_with(every_n_steps=1)).global_step == 14


@pytest.mark.parametrize(
    ("bad", "options", "steps"),
    [
        (range(3, 99), {"min_epochs": 8}, 32),
        (range(3, 99), {"min_steps": 26}, 26),
        (range(3, 6), {"min_epochs": 8}, 48),
    ],
)
def test_a_deferred_stop_happens_unless_the_run_recovers(bad, options, steps):
    monitor = monitor_with()
    assert fit(monitor, model=Collapsing(bad), **options).global_step == steps
    assert (monitor.stop_reason is None) == (steps == 48)


def deterministic():
    model = Collapsing()
    model.backbone[3].p = 0
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cadence", "options", "saving", "step"),
    [
        ({}, {}, {}, 16),
        ({}, {"validation": loader_of(X)}, {}, 16),
        ({}, {"validation": loader_of(X)}, {"save_on_train_epoch_end": False}, 16),
        ({}, {}, {"every_n_train_steps": 4}, 16),
        ({}, {"min_epochs": 8}, {}, 24),
        ({"held_out": None}, {"validation": loader_of(X)}, {}, 16),
        ({"held_out": None}, {}, {}, 16),
        ({"every_n_steps": 3}, {}, {}, 16),
        ({"every_n_epochs": 2}, {}, {"monitor": "projector/vne"}, 16),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(cadence, options, saving, step):
    runs, diagnoses = [], []
    for resume in (None, f"step={step}.ckpt"):
        monitor = monitor_with(jsonl="log.jsonl", **cadence)
        saver = ModelCheckpoint(".", "{step}", save_top_k=-1, **saving)
        trainer = fit(monitor, saver, model=deterministic(), resume=resume, **options)
        log = read_log(Path("log.jsonl"))
        assert (log.history, log.alerts) == (monitor.history, monitor.alerts)
        assert log.stop_reason == monitor.stop_reason
        stop = re.sub(r"  (Why|Next):.*", "", monitor.stop_reason)
        # No checkpoint holds the losses since its last check.
        history = [
            replace(r, reference={**r.reference, "training_loss": 0})
            for own in monitor.history.values()
            for r in own
        ]
        runs.append((history, monitor.alerts, stop, trainer.global_step))
        diagnoses.append(str(monitor.diagnosis))
    assert runs[1] == runs[0]
    # This checkpoint comes just before a check, and holds none of that epoch's losses.
    if "every_n_train_steps" not in saving:
        assert diagnoses[1] == diagnoses[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bad", "options", "last_epoch", "stops"),
    [
        (range(3, 99), {}, 5, True),
        (range(3, 99), {"every_n_epochs": 4}, 7, True),
        (range(3, 5), {}, 11, False),
        (range(3, 99), {"stop_on_collapse": False}, 11, False),
        (range(3, 99), {"rules": []}, 11, False),
    ],
)
def test_a_resume_after_a_stop_trains_until_the_next_check(bad, options, last_epoch, stops):
    fit(monitor_with()).save_checkpoint("stopped.ckpt")
    monitor = monitor_with(**options)
    fit(monitor, model=Collapsing(bad), resume="stopped.ckpt")
    assert epochs(monitor)[:5] == [0, 1, 2, 3, 4]
    assert epochs(monitor)[-1] == last_epoch
    assert (monitor.stop_reason is not None) == stops


def test_a_resume_after_a_stop_is_judged_with_the_patience_given_now():
    fit(monitor_with()).save_checkpoint("stopped.ckpt")
    monitor = monitor_with(rules=[rules.Threshold("spread", below=1e-6, patience=6)])
    fit(monitor, resume="stopped.ckpt")
    assert monitor.stop_reason.startswith("Stopped at epoch 8")
    assert "It began at epoch 3" in monitor.stop_reason


class LateToNotice:
    name = "late"

    def __call__(self, history):
        if len(history) >= 4:
            return rules.Finding("critical", f"Check {len(history)}.", checks=len(history) - 1)
        return None


def test_a_deferred_stop_quotes_the_latest_check():
    monitor = monitor_with(rules=[LateToNotice()])
    fit(monitor, min_epochs=7)
    assert "Check 7. It began at epoch 1 (step 8)." in monitor.stop_reason


def test_a_checkpoint_from_after_the_onset_is_called_so():
    monitor = monitor_with(rules=[LateToNotice()], keep_healthy_checkpoint=True)
    fit(monitor)
    assert "checkpoint of epoch 2" in monitor.stop_reason
    assert "may show the first signs" in monitor.stop_reason


def test_the_default_log_folder_cannot_be_imported_in_place_of_the_package():
    fit(monitor_with(), max_epochs=1, logger=False)
    assert [log.parent.name for log in Path().glob("*/*.jsonl")] == ["uniformity_monitor_logs"]


@pytest.mark.parametrize("validation", [None, loader_of(X)])
def test_the_last_healthy_checkpoint_is_kept_and_resumes(validation):
    monitor = monitor_with(keep_healthy_checkpoint=True)
    fit(monitor, validation=validation)
    path = Path("healthy.ckpt").absolute()
    assert f"epoch 2 (step 12) is kept at {path}" in monitor.stop_reason
    assert "first signs" not in monitor.stop_reason
    mended = monitor_with()
    fit(mended, model=Collapsing(bad=()), validation=validation, resume=path, max_epochs=5)
    assert (epochs(mended), mended.alerts) == ([0, 1, 2, 3, 4], [])


@pytest.mark.filterwarnings("ignore:Be aware that when using")
def test_a_checkpoint_loads_safely_and_without_the_callback():
    fit(monitor_with()).save_checkpoint("stopped.ckpt")
    assert torch.load("stopped.ckpt", weights_only=True)["callbacks"]
    trainer = trainer_with(max_epochs=7)
    trainer.fit(Collapsing(), train_loader(), ckpt_path="stopped.ckpt")
    assert trainer.current_epoch == 7


def test_the_log_keeps_a_stop_that_another_monitor_writes_after():
    stopping, other = (monitor_with(layers=n, jsonl="log.jsonl") for n in ("projector", "backbone"))
    fit(stopping, other, enable_checkpointing=False)
    assert read_log(Path("log.jsonl")).stop_reason == stopping.stop_reason
    assert stopping.stop_reason.startswith("Stopped at epoch 4")


def test_a_monitor_starts_afresh_in_a_new_fit():
    monitor = monitor_with()
    fit(monitor)
    fit(monitor, max_epochs=2)
    assert (epochs(monitor), monitor.alerts, monitor.stop_reason) == ([0, 1], [], None)


def test_the_state_of_1000_wide_checks_is_small_and_whole():
    spectrum = tuple(torch.linspace(1, 0, 2048, dtype=torch.float64).tolist())
    wide = replace(
        analyze(rows(), rows(seed=1)),
        dim=8192,
        spectrum=spectrum,
        centred_spectrum=spectrum,
        spectrum_ranks=(),
    )
    record, file = Record(), io.BytesIO()
    for epoch in range(1000):
        record.add({"projector": replace(wide, epoch=epoch)})
    torch.save(to_state(record), file)
    assert file.tell() < 2e6
    loaded = from_state(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert loaded == record
    assert record.history["projector"][-1].spectrum == spectrum
    oldest = record.history["projector"][0]
    assert oldest.spectrum == tuple(spectrum[rank - 1] for rank in oldest.spectrum_ranks)


def test_the_last_healthy_check_is_before_the_first_open_warning():
    class Early:
        name = "early"

        def __call__(self, history):
            return rules.Finding("warning", "Hm.") if len(history) > 1 else None

    monitor = monitor_with(rules=[Early(), rules.Threshold("spread", below=1e-6, patience=2)])
    fit(monitor)
    assert "last healthy check was at epoch 0" in monitor.stop_reason


def test_a_plain_loop_that_goes_on_is_stopped_once(capsys):
    model = Collapsing()
    model.projector[1].collapsed.fill_(True)
    monitor = RepresentationMonitor(model, held_out=X, stop_on_collapse=(n for n in ["projector"]))
    for epoch in range(6):
        monitor.check(epoch)
    assert monitor.stop_reason.startswith("Stopped at epoch 2")
    assert printed(capsys).count("STOPPED at") == 1
