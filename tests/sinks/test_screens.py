"""Screens that must not mislead: after a test, after a resume, and for runs with similar names."""

from pathlib import Path

import pytest
from click.testing import CliRunner
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger

from tests.diagnose.faults import Faulty, fit
from tests.models import Collapsing, Model, Validated, held_out, train_loader, trainer_with
from tests.sinks.test_logging import events_in
from uniformity_monitor import UniformityMonitor
from uniformity_monitor.cli import main
from uniformity_monitor.cli._names import labels_of

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")


def tracker(**options):
    return MLFlowLogger(tracking_uri="sqlite:///mlflow.db", **options)


@pytest.mark.slow
def test_a_test_with_a_new_monitor_leaves_the_fits_pictures_and_logs_after_it():
    first = TensorBoardLogger("logs", version=0), tracker()
    monitor = UniformityMonitor(held_out=held_out(), stop_on_collapse=True)
    trainer_with(monitor, logger=first, max_epochs=12).fit(Collapsing(), train_loader())
    before = events_in(first[0].log_dir)
    second = TensorBoardLogger("logs", version=0), tracker(run_id=first[1].run_id)
    tester = trainer_with(UniformityMonitor(held_out=held_out()), logger=second)
    tester.test(Validated(), held_out(), verbose=False)
    after = events_in(first[0].log_dir)
    for tag in before.Tags()["images"]:
        assert after.Images(tag) == before.Images(tag)
    assert len(after.Images("projector/evaluation")) == 1
    points = first[1].experiment.get_metric_history(first[1].run_id, "projector/vne")
    *fitted, tested = sorted(points, key=lambda point: point.timestamp)
    assert tested.step > max(point.step for point in fitted)


@pytest.mark.slow
def test_a_resume_replaces_the_diagnosis_and_the_page_gives_the_new_learning_rate():
    def attempt(fault, **settings):
        logger = TensorBoardLogger("logs", version=0)
        options = {"logger": logger, "max_epochs": 10}
        return fit(Faulty(fault), keep_healthy_checkpoint=True, trainer=options, **settings)[0]

    stopped = attempt("rate")
    old = events_in("logs/lightning_logs/version_0").Images("projector/diagnosis")[-1]
    attempt("", path=stopped.healthy_checkpoint, resume_lr=1e-3)
    new = events_in("logs/lightning_logs/version_0").Images("projector/diagnosis")[-1]
    assert (new.wall_time > old.wall_time, new.height < old.height) == (True, True)
    CliRunner().invoke(main, ["report", "logs/lightning_logs/version_0/uniformity_monitor.jsonl"])
    assert "learning rate replaced by at most 0.001" in Path("report.html").read_text("utf-8")


@pytest.mark.slow
def test_mlflows_logs_are_named_by_their_runs_and_a_missing_metric_is_an_error():
    for name in ("wide", "narrow"):
        monitor = UniformityMonitor(held_out=held_out())
        trainer_with(monitor, logger=tracker(run_name=name)).fit(Model(), train_loader())
    logs = [str(path) for path in Path("uniformity_monitor_logs").iterdir()]
    rows = CliRunner().invoke(main, ["report", *logs]).stdout.splitlines()[1:3]
    assert {row.split()[1] for row in rows} == {"wide", "narrow"}
    refused = CliRunner().invoke(main, ["report", *logs, "--by", "knn_accuracy"])
    assert (refused.exit_code, "needs labels" in refused.stderr) == (2, True)


def test_long_names_keep_the_words_in_which_they_differ():
    names = [
        f"simclr_resnet50_imagenet100_lr{rate}_batch256_temperature0.2_cosine" for rate in "13"
    ]
    assert labels_of(names) == ["…lr1_…", "…lr3_…"]
    assert labels_of(["short_a", "short_b"]) == ["short_a", "short_b"]
