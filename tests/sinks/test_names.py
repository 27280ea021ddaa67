"""Names of layers and held-out sets that MLflow or Lightning's logger for it would not take."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger
from mlflow import MlflowClient
from mlflow.utils.validation import _validate_metric_name

from tests.models import Model, Validated, X, held_out, loader_of, rows, train_loader, trainer_with
from tests.sinks.test_logging import events_in, store  # noqa: F401 (a fixture)
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._sinks.names import safe_key, survives_mlflow_logger

SETS = ["en", "中文", "日本語", "中文/新闻", "a:b", "ab", "é" * 200]
NAMES = st.text(max_size=300) | st.text("./ aé", max_size=6)


def sets():
    return {name: loader_of(rows(40, seed)) for seed, name in enumerate(SETS)}


def curves(client, run_id, metric="vne"):
    """The steps and values of each layer's curve, by its key in MLflow."""
    keys = [key for key in client.get_run(run_id).data.metrics if key.endswith(f"/{metric}")]
    return {
        key: sorted((point.step, point.value) for point in client.get_metric_history(run_id, key))
        for key in keys
    }


@given(NAMES, NAMES)
def test_any_two_names_get_distinct_keys_that_mlflow_takes(first, second):
    key, other = safe_key(f"{first}/vne"), safe_key(f"{second}/vne")
    _validate_metric_name(key)
    assert survives_mlflow_logger(key, "")
    assert (key == other) == (first == second)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cadence", "validation", "prefix"),
    [({}, None, ""), ({}, held_out(), "ssl"), ({"every_n_steps": 4}, None, "")],
    ids=["epoch's end", "validation, with a prefix", "steps"],
)
def test_under_lightning_each_set_has_its_own_curve(store, cadence, validation, prefix):  # noqa: F811
    flow = MLFlowLogger("tests", tracking_uri=store, prefix=prefix)
    board, stopper = TensorBoardLogger("logs"), EarlyStopping("projector_中文/vne", mode="max")
    monitor = UniformityMonitor(held_out=sets(), strict=True, **cadence)
    model = Model() if validation is None else Validated()
    trainer_with(monitor, stopper, logger=[flow, board]).fit(model, train_loader(), validation)
    logged, events = curves(flow.experiment, flow.run_id), events_in(board.log_dir)
    assert len(logged) == len(monitor.history) == 2 * len(SETS)
    steps = [point.step for point in events.Scalars("projector/vne")]
    for layer, reports in monitor.history.items():
        values = [report.metrics["vne"] for report in [monitor.baseline[layer], *reports]]
        points = logged[(prefix and f"{prefix}-") + safe_key(f"{layer}/vne")]
        assert [step for step, _ in points] == steps
        assert [value for _, value in points] == pytest.approx(values)
        # Other loggers keep the user's own names.
        assert [point.step for point in events.Scalars(f"{layer}/vne")] == steps


@pytest.mark.slow
def test_an_evaluation_logs_a_layer_whose_name_has_no_ascii_letter(store):  # noqa: F811
    flow = MLFlowLogger("tests", tracking_uri=store)
    monitor = UniformityMonitor({"投影": "projector"}, held_out=X, strict=True)
    trainer = trainer_with(monitor, logger=flow)
    trainer.validate(Validated(), held_out(), verbose=False)
    value = pytest.approx(monitor.history["投影"][-1].metrics["vne"])
    assert curves(flow.experiment, flow.run_id) == {safe_key("投影/vne"): [(0, value)]}
    assert trainer.callback_metrics["投影/vne"].item() == value


@pytest.mark.slow
def test_in_a_plain_loop_each_attempt_of_such_a_layer_has_its_own_curve(store, monkeypatch):  # noqa: F811
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    client, state = MlflowClient(store), None
    run = client.create_run(client.get_experiment_by_name("tests").experiment_id)
    options = {"held_out": X, "mlflow": run, "strict": True}
    for _ in range(3):
        with RepresentationMonitor(Model(), {"投影 (1)": "projector"}, **options) as monitor:
            if state:
                monitor.load_state_dict(state)
            else:
                monitor.check(1)
                state = monitor.state_dict()
            monitor.check(2)
            monitor.check(3)
    keys = [safe_key(f"{attempt}投影 (1)/vne") for attempt in ("", "attempt_2/", "attempt_3/")]
    assert curves(client, run.info.run_id).keys() == set(keys)
