"""Names of evaluation sets that MLflow would not take, under a Hugging Face Trainer."""

import mlflow
import pytest
import torch
import transformers as hf

from tests.integration.hf import tiny
from tests.integration.test_transformers import bert
from tests.sinks.test_names import curves
from uniformity_monitor import TransformersMonitor
from uniformity_monitor._sinks.names import safe_key


def data(seed):
    ids = torch.randint(5, 99, (32, 8), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": index % 2} for index, row in enumerate(ids)]


@pytest.fixture
def trainer_for(tmp_path, monkeypatch):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    # An earlier MLFlowLogger has set the global address, which comes before the variable.
    mlflow.set_tracking_uri(uri)

    def make(monitor, names, best):
        best = {"metric_for_best_model": f"projector_{best}/vne", "greater_is_better": True}
        arguments = tiny.arguments(report_to="mlflow", eval_strategy="steps", eval_steps=2, **best)
        sets = {name: data(seed) for seed, name in enumerate(names)}
        model = bert(hf.BertForSequenceClassification)
        return hf.Trainer(model, arguments, None, data(9), sets, callbacks=[monitor])

    yield make
    mlflow.end_run()
    mlflow.set_tracking_uri(None)


def test_each_set_has_its_own_curve(trainer_for):
    monitor = TransformersMonitor(every_n_steps=2, strict=True)
    trainer_for(monitor, ["en", "中文", "日本", "news (2024)", "x/"], "中文").train()
    logged = curves(mlflow.MlflowClient(), mlflow.last_active_run().info.run_id)
    assert len(monitor.history) == 5
    for layer, reports in monitor.history.items():
        expected = [(report.step, report.metrics["vne"]) for report in reports]
        assert logged[safe_key(f"{layer}/vne")][1:] == expected


def test_a_best_metric_that_the_trainer_could_not_log_is_refused_at_the_start(trainer_for):
    trainer = trainer_for(TransformersMonitor(), ["en", "x/"], "x/")
    with pytest.raises(ValueError, match=r"metric_for_best_model .* MLflow cannot log"):
        trainer.train()
    assert trainer.state.global_step == 0
