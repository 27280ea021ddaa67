"""A small Hugging Face Trainer is as it would be without the monitor."""

import copy
import os
import shutil
from pathlib import Path

import optuna
import pytest
import torch
import transformers as hf
import yaml

from tests.console import printed
from tests.naive import assert_matches
from tests.test_docs import ROOT, snippets
from uniformity_monitor import TransformersMonitor
from uniformity_monitor._record.log import read_log
from uniformity_monitor._sinks.painter import Painter

IDS = torch.randint(1, 50, (96, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "labels": int(ids[0] % 3)} for ids in IDS]
KEY = "eval_projector/vne"


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = hf.BertConfig(vocab_size=50, num_hidden_layers=1, num_labels=3, **sizes)
    return hf.BertForSequenceClassification(config)


def arguments(**options):
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    steps = {"max_steps": 4, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
    return hf.TrainingArguments("out", **quiet | steps | options)


def trainer_with(*callbacks, **options):
    data = {"train_dataset": ROWS, "eval_dataset": ROWS}
    return hf.Trainer(args=arguments(**options), model_init=bert, callbacks=[*callbacks], **data)


class Listening(hf.TrainerCallback):
    def __init__(self):
        self.logs, self.results = [], []

    def on_log(self, args, state, control, logs=None, **_):
        self.logs.append((state.global_step, dict(logs)))

    def on_evaluate(self, args, state, control, metrics=None, **_):
        self.results.append(metrics)


def untimed(values):
    return {k: v for k, v in values.items() if not k.endswith(("runtime", "per_second"))}


def test_its_weights_history_and_results_are_its_own():
    monitor, listener = TransformersMonitor(every_n_steps=2, strict=True), Listening()
    alone, watched = trainer_with(), trainer_with(monitor, listener)
    alone.train(), watched.train()
    torch.testing.assert_close(watched.model.state_dict(), alone.model.state_dict(), rtol=0, atol=0)
    histories = [list(map(untimed, each.state.log_history)) for each in (watched, alone)]
    assert histories[0] == histories[1]
    assert not any("projector" in key for each in listener.results for key in each)
    results = watched.evaluate()
    own = {key: value for key, value in results.items() if "projector" not in key}
    assert untimed(own) == untimed(alone.evaluate())
    assert type(results) is dict
    assert yaml.safe_load(yaml.safe_dump(copy.deepcopy(results))) == results
    assert not any("uniformity" in str(kind) for kind in yaml.SafeDumper.yaml_representers)
    assert not {"evaluate", "evaluation_loop", "training_step"} & vars(watched).keys()

    report = monitor.history["projector"][1]
    assert_matches(report.metrics, watched.model.eval().bert(IDS).pooler_output, tolerance=1e-4)
    assert results[KEY] == pytest.approx(report.metrics["vne"], abs=1e-5)


@pytest.mark.slow
def test_a_searchs_default_objective_is_the_trainers_own():
    def best(*callbacks):
        trainer = trainer_with(*callbacks, eval_strategy="no")
        return trainer.hyperparameter_search(lambda _: {"learning_rate": 1e-4}, n_trials=1)

    assert best(TransformersMonitor(every_n_steps=2, strict=True)).objective == best().objective


def test_a_fit_that_breaks_in_its_last_step_has_collapsed():
    class Breaking(hf.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model=None, **_):
            if state.global_step == 3:
                model.bert.pooler.dense.weight.data.fill_(torch.nan)

    trainer_with(monitor := TransformersMonitor(strict=True), Breaking()).train()
    assert monitor.status == "collapsed"
    assert "bert.pooler.dense.weight" in monitor.stop_reason


def test_lost_checks_do_not_cut_the_learning_rate():
    def failing(batch):
        if trainer.state.global_step:
            raise KeyError("injected")
        return [{"input_ids": batch["input_ids"]}]

    options = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_steps": 1}
    options |= {"lr_scheduler_kwargs": {"patience": 0, "mode": "max"}}
    trainer = trainer_with(TransformersMonitor(views=failing), metric_for_best_model=KEY, **options)
    with pytest.warns(match="injected"):
        trainer.train()
    assert trainer.optimizer.param_groups[0]["lr"] == trainer.args.learning_rate


def test_every_integration_gets_the_values_at_their_steps(capsys):
    monitor, listener = TransformersMonitor(every_n_steps=2, strict=True), Listening()
    trainer_with(listener, monitor).train()
    ours = {step: logs["projector/vne"] for step, logs in listener.logs if "projector/vne" in logs}
    reports = [monitor.baseline["projector"], *monitor.history["projector"]]
    assert ours == {report.step: report.metrics["vne"] for report in reports}
    assert [step for step, logs in listener.logs if "loss" in logs] == [1, 2, 3, 4]
    assert "projector/vne" not in printed(capsys)


@pytest.mark.parametrize(
    ("metric", "greater", "is_told"),
    [("uniformity", None, True), ("uniformity", False, False), ("vne", False, True)],
)
def test_a_best_model_that_would_be_the_worst_is_pointed_out(metric, greater, is_told, capsys):
    best = {"metric_for_best_model": f"projector/{metric}", "greater_is_better": greater}
    trainer_with(TransformersMonitor(every_n_steps=2, strict=True), **best).train()
    assert printed(capsys).count(f"Set greater_is_better={metric == 'vne'}") == is_told


@pytest.mark.slow
def test_each_trial_of_a_search_has_its_own_files_and_may_ask_for_a_value():
    monitor = TransformersMonitor(every_n_steps=2, keep_healthy_checkpoint=True, strict=True)
    best = trainer_with(monitor, metric_for_best_model=KEY).hyperparameter_search(
        lambda trial: {"learning_rate": [1e-5, 1e-3][trial.number]},
        lambda metrics: metrics[KEY],
        n_trials=2,
        direction="maximize",
    )
    # Transformers 4 does not announce a push to the Hub, so its log always has the hidden name.
    name = ("_" if hf.__version__.startswith("4.") else "") + "uniformity_monitor.jsonl"
    logs = [read_log(Path(f"out/run-{trial}", name)) for trial in range(2)]
    assert [log.hyperparameters["learning_rate"] for log in logs] == ["1e-05", "0.001"]
    assert best.objective == max(log.history["projector"][-1].metrics["vne"] for log in logs)
    assert all(Path(f"out/run-{trial}/healthy/optimizer.pt").exists() for trial in range(2))


@pytest.mark.slow
def test_the_manuals_recipe_prunes_a_collapsed_trial():
    (recipe,) = (s for s in snippets(ROOT / "docs/recipes.md") if "hyperparameter_search" in s)
    study = {"storage": "sqlite:///study.db", "study_name": "rates"}
    first = optuna.create_study(**study)
    first.enqueue_trial({"rate": 1e-4}), first.enqueue_trial({"rate": 1.0})
    names = {"build_model": bert, "args": arguments(max_steps=60, eval_strategy="no")}
    names |= {"train_data": ROWS, "eval_data": ROWS}
    options = f"n_trials=2, load_if_exists=True, **{study!r}"
    exec(recipe.replace("n_trials=20", options), names)
    assert [trial.state.name for trial in first.trials] == ["COMPLETE", "PRUNED"]
    assert names["best"].hyperparameters == {"rate": 1e-4}


def test_a_trainer_state_of_version_2_resumes():
    trainer_with(save_strategy="steps", save_steps=2).train()
    stored = ROOT / "tests/fixtures/formats/trainer_state-v2.json"
    shutil.copy(stored, "out/checkpoint-2/trainer_state.json")
    monitor = TransformersMonitor(every_n_steps=2, strict=True)
    trainer_with(monitor).train("out/checkpoint-2")
    assert [report.step for report in monitor.history["projector"]] == [2, 4]
    assert repr(monitor.baseline["projector"].metrics["vne"]) in stored.read_text()


def test_ctrl_c_ends_the_drawing_process(monkeypatch):
    class Interrupting(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                started.extend(painter._processes)
                raise KeyboardInterrupt

    painter, started = Painter(), []
    monkeypatch.setattr("uniformity_monitor._sinks.publisher.painter_of", lambda _: painter)
    trainer = trainer_with(
        TransformersMonitor(every_n_steps=2), Interrupting(), report_to="tensorboard"
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    with pytest.raises(ProcessLookupError):
        os.kill(started[0].pid, 0)
