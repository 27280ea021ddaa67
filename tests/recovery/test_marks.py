"""Each rollback is in the log and on the dashboards."""

from pathlib import Path

import pytest
from click.testing import CliRunner
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.diagnose.faults import Faulty
from tests.recovery.runs import recovered
from uniformity_monitor._record.log import read_log
from uniformity_monitor.cli import main
from uniformity_monitor.rules import replay


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recovered")
    board = TensorBoardLogger(folder)
    tracker = MLFlowLogger(
        tracking_uri=f"sqlite:///{folder}/mlflow.db", artifact_location=str(folder / "files")
    )
    options = {"logger": [board, tracker], "default_root_dir": folder}
    monitor, _ = recovered(Faulty("rate"), trainer=options)
    return monitor, board, tracker


def test_the_log_reads_back_as_the_monitor(run):
    monitor, board, _ = run
    log = read_log(Path(board.log_dir, "uniformity_monitor.jsonl"))
    assert (list(log.recoveries), log.alerts) == (monitor.recoveries, monitor.alerts)
    assert (log.history, log.stop_reason) == (monitor.history, None)


def test_the_commands_tell_of_the_rollback(run):
    monitor, board, _ = run
    log, (recovery,) = f"{board.log_dir}/uniformity_monitor.jsonl", monitor.recoveries
    replayed = CliRunner().invoke(main, ["replay", log])
    assert (replayed.exit_code, recovery.headline in replayed.output) == (0, True)
    assert CliRunner().invoke(main, ["report", log, "-o", "page.html"]).exit_code == 0
    assert recovery.headline in Path("page.html").read_text(encoding="utf-8")


def test_a_replay_raises_the_alerts_of_the_live_run(run):
    monitor = run[0]
    replayed = replay(monitor.history["projector"], baseline=monitor.baseline["projector"])
    live = [a for a in monitor.alerts if a.layer == "projector" and a.severity != "recovered"]
    raised = [(a.rule, a.severity, a.step) for a in replayed if a.severity != "recovered"]
    assert raised == [(a.rule, a.severity, a.step) for a in live]


def assert_marked(points, recovery):
    """The curve `rollbacks` rises at the rollback. Lightning logs one step before its count."""
    first = min(step for step, value in points if value == 1)
    assert first in (recovery.step - 1, recovery.step)
    assert (points[0][1], points[-1][1]) == (0, 1)


def test_tensorboard_marks_it(run):
    monitor, board, _ = run
    events, (recovery,) = EventAccumulator(board.log_dir).Reload(), monitor.recoveries
    assert_marked([(e.step, e.value) for e in events.Scalars("projector/rollbacks")], recovery)
    texts = (e.tensor_proto for tag in events.Tags()["tensors"] for e in events.Tensors(tag))
    assert any(b"Rolled back" in each for text in texts for each in text.string_val)


def test_mlflow_marks_it(run):
    monitor, _, tracker = run
    client, (recovery,) = tracker.experiment, monitor.recoveries
    points = client.get_metric_history(tracker.run_id, "projector/rollbacks")
    assert_marked(sorted((each.step, each.value) for each in points), recovery)
    tags = client.get_run(tracker.run_id).data.tags
    assert any("Rolled back" in text for text in tags.values())
