"""What holds under Lightning, the Hugging Face Trainer and a plain loop alike."""

import json
from pathlib import Path

import mlflow
import pytest
import torch
import wandb
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.integration import front_ends
from tests.integration.front_ends import FRONT_ENDS, HELD_OUT, Network
from tests.integration.offline_wandb import finished_run
from tests.launch import on_two_ranks
from tests.models import assert_measured
from uniformity_monitor import RepresentationMonitor

STRICT = {"strict": True}
STOPS = {"strict": True, "stop_on_collapse": True}


@pytest.fixture(params=FRONT_ENDS)
def run(request, tmp_path, monkeypatch):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    mlflow.set_tracking_uri(uri)
    yield FRONT_ENDS[request.param]
    mlflow.set_tracking_uri(None)


def steps_of(monitor):
    return [report.step for report in monitor.history["projector"]]


def test_values_baseline_and_proof(run):
    model, monitor = run(8, STRICT)
    assert steps_of(monitor) == [4, 8]
    assert set(monitor.verified.values()) == {True}
    assert_measured(monitor.history["projector"][-1].metrics, model)
    assert_measured(monitor.baseline["projector"].metrics, Network())


def test_training_is_bit_identical(run):
    def outcome(options):
        model, _ = run(20, options, dashboards=["tensorboard", "wandb"])
        wandb.finish()
        return [*model.state_dict().values(), torch.get_rng_state()]

    assert all(map(torch.equal, outcome(None), outcome(STRICT)))


def test_a_fault_costs_a_check_and_says_so(run):
    calls = []

    def views(batch):
        calls.append(1)
        if len(calls) > 16:
            raise OSError("the disk has gone")
        return list(batch.values())

    with pytest.warns(RuntimeWarning, match="the disk has gone"):
        model, monitor = run(16, {"views": views})
    assert model.steps == 16
    assert [alert.rule for alert in monitor.alerts] == ["blind"]


def test_a_mistake_fails_at_the_start(run):
    with pytest.raises(ValueError, match='no module "projecter"'):
        run(8, {"layers": "projecter"})


def test_a_resumed_run_keeps_its_record(run):
    _, first = run(8, STRICT)
    _, second = run(16, STRICT, resume=True)
    assert steps_of(second) == [4, 8, 12, 16]
    assert second.history["projector"][:2] == first.history["projector"]
    assert second.baseline == first.baseline


def test_a_stop_reaches_every_dashboard(run):
    model, monitor = run(80, STOPS, ruin=26, dashboards=["tensorboard", "mlflow", "wandb"])
    assert 28 <= model.steps == steps_of(monitor)[-1] <= 40
    assert "The last healthy check was at" in monitor.stop_reason
    spreads = [
        r.metrics["spread"] for r in [monitor.baseline["projector"], *monitor.history["projector"]]
    ]
    spreads = pytest.approx(spreads, abs=1e-6)

    (events,) = Path().rglob("events.out.tfevents.*")
    board = EventAccumulator(str(events), {"images": 0, "scalars": 0}).Reload()
    steps = [event.step for event in board.Scalars("projector/spread")]
    assert [event.value for event in board.Scalars("projector/spread")] == spreads
    assert [event.step for event in board.Images("projector/spectrum")] == steps[1:]
    assert "uniformity_monitor/stop_reason/text_summary" in board.Tags()["tensors"]

    client = mlflow.MlflowClient()
    (tracked,) = client.search_runs(["0"])
    history = client.get_metric_history(tracked.info.run_id, "projector/spread")
    assert [point.value for point in sorted(history, key=lambda point: point.step)] == spreads
    tags = {k: v for k, v in tracked.data.tags.items() if k.startswith("uniformity_monitor")}
    assert tags["uniformity_monitor.status"] == "collapsed"
    assert tags["uniformity_monitor.stop_reason"] == monitor.stop_reason

    stored = finished_run()
    assert tags.items() <= stored.summary.items()
    assert [row["projector/spread"] for row in stored.rows if "projector/spread" in row] == spreads
    assert [alert.text for alert in stored.alerts] == list(map(str, monitor.alerts))
    axis = next(key for key in stored.rows[0] if key.endswith(("/step", "/global_step")))
    assert [row[axis] for row in stored.rows if "projector/spectrum:path" in row] == steps[1:]
    last = [
        row["projector/summary:path"] for row in stored.rows if "projector/summary:path" in row
    ][-1]
    assert Image.open(stored.folder / last).width == 630


@pytest.mark.parametrize("front_end", ["lightning", "transformers"])
def test_the_healthy_checkpoint_is_from_before_the_damage(front_end):
    _, monitor = FRONT_ENDS[front_end](80, STOPS | {"keep_healthy_checkpoint": True}, ruin=26)
    (path,) = Path().absolute().rglob("healthy*")
    assert path.name in monitor.stop_reason
    weights = (
        load_file(path / "model.safetensors") if path.is_dir() else torch.load(path)["state_dict"]
    )
    assert 0 < weights["steps"] <= 24
    if path.is_dir():
        model, resumed = front_ends.transformers(32, STOPS, resume=str(path))
        whole, _ = front_ends.transformers(32, None)
        assert all(map(torch.equal, model.parameters(), whole.parameters()))
        assert steps_of(resumed) == list(range(4, 33, 4))
        assert not resumed.alerts


@pytest.mark.parametrize("front_end", ["lightning", "transformers"])
def test_two_processes(front_end, tmp_path):
    on_two_ranks("tests.integration.front_ends", tmp_path, 240, FRONT_END=front_end)
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert (first[0] <= 40, first[1][:10], first[2]) == (True, "Stopped at", 90)


@pytest.mark.parametrize("explicit", [True, False], ids=["log(step=)", "log()"])
@pytest.mark.parametrize("checks_for_a_row", [1, 3])
def test_a_plain_loop_keeps_its_own_steps_in_wandb(explicit, checks_for_a_row):
    tracked = wandb.init(mode="offline")
    with RepresentationMonitor(Network(), held_out=HELD_OUT, wandb=tracked, strict=True) as monitor:
        for epoch in range(4):
            for index in range(checks_for_a_row):
                monitor.check(step=100 * epoch + index + 1)
            tracked.log({"loss": -epoch}, step=epoch if explicit else None)
    stored = finished_run()
    assert [(r["_step"], r["loss"]) for r in stored.rows if "loss" in r] == [
        (e, -e) for e in range(4)
    ]
    assert stored.axes["projector/vne"] == "uniformity_monitor/step"
    logged = [r["uniformity_monitor/step"] for r in stored.rows if "projector/vne" in r]
    assert logged == [0, *steps_of(monitor)]
