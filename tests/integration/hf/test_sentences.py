"""TransformersMonitor under sentence-transformers' Trainer, held to `model.encode`."""

import pytest
import torch
import transformers as hf
from datasets import ClassLabel, Dataset, DatasetDict
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
    losses,
    models,
)

from tests.console import printed
from tests.integration.hf import tiny
from tests.naive import assert_matches, assert_matches_one_view, naive_metrics
from uniformity_monitor import TransformersMonitor

A, B = tiny.texts(80, 1), tiny.reworded(tiny.texts(80, 1))
TRAIN = tiny.texts(64, 2)


def pairs(first=A, second=B, **more):
    return Dataset.from_dict({"anchor": first, "positive": second, **more})


def trainer_of(monitor, model=None, loss=None, train=None, test=None, before=(), **options):
    model = model or tiny.sentence_model()
    return SentenceTransformerTrainer(
        model,
        tiny.arguments(SentenceTransformerTrainingArguments, **options),
        train_dataset=pairs(TRAIN, tiny.reworded(TRAIN)) if train is None else train,
        eval_dataset=test,
        loss=(loss or losses.MultipleNegativesRankingLoss)(model),
        callbacks=[*before, *filter(None, [monitor])],
    )


def fit(*given, held_out=None, **options):
    monitor = TransformersMonitor(held_out=held_out, every_n_steps=2, strict=True)
    trainer = trainer_of(monitor, *given, **options)
    trainer.train()
    return trainer.model, monitor


def assert_encodes(
    report, model, first=A, second=B, keep=slice(None), prompts=(None, None), negatives=()
):
    z = model.encode(first, convert_to_tensor=True, prompt=prompts[0])
    z2 = second and model.encode(second, convert_to_tensor=True, prompt=prompts[1])
    pair = None if z2 is None else (z[keep], z2[keep])
    assert_matches(report.metrics, z, pair, tolerance=1e-5, relative=1e-5)
    assert ("alignment" in report.metrics) == bool(second)
    if pair:
        rivals = [model.encode(negatives, convert_to_tensor=True)] if negatives else []
        cosines = model.similarity(pair[0], torch.cat([pair[1], *rivals]))
        expected = (1 / (cosines >= cosines.diag()[:, None]).sum(1)).mean()
        assert report.metrics["view_retrieval"] == pytest.approx(float(expected), abs=1e-5)


def test_the_real_minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    animals, places = (
        ["cat", "dog", "horse", "sparrow", "salmon", "bee", "goat", "owl"],
        ["barn", "city", "river", "forest", "kitchen", "desert"],
    )
    first = [f"A {animal} was seen in the {place} today." for animal in animals for place in places]
    second = [f"{place} {animal}" for animal in animals for place in places]
    model = SentenceTransformer(name, device="cpu")
    model.max_seq_length = 9
    monitor = TransformersMonitor(stop_on_collapse=True, strict=True)
    data = pairs(first, second)
    trainer_of(monitor, model, train=data, test=data, learning_rate=2e-5).train()
    assert set(monitor.verified.values()) == {True}
    assert not monitor.alerts
    assert_encodes(monitor.history["projector"][-1], model, first, second)
    untrained = SentenceTransformer(name, device="cpu")
    untrained.max_seq_length = 9
    assert_encodes(monitor.baseline["projector"], untrained, first, second)


LOSSES = {
    "in-batch": losses.MultipleNegativesRankingLoss,
    "cached": lambda m: losses.CachedMultipleNegativesRankingLoss(m, mini_batch_size=4),
    "matryoshka": lambda m: losses.MatryoshkaLoss(
        m, losses.MultipleNegativesRankingLoss(m), [32, 8]
    ),
    "adaptive": lambda m: losses.AdaptiveLayerLoss(m, losses.MultipleNegativesRankingLoss(m)),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_losses_are_measured_and_left_alone(loss):
    options = {"loss": LOSSES[loss], "gradient_accumulation_steps": 2, "test": pairs()}
    alone = trainer_of(None, **options)
    alone.train()
    monitor = TransformersMonitor(strict=True, keep_healthy_checkpoint=True)
    trainer = trainer_of(monitor, **options)
    trainer.train()
    assert all(map(torch.equal, alone.model.parameters(), trainer.model.parameters()))
    assert [report.step for report in monitor.history["projector"]] == [1, 2, 3, 4]
    assert set(monitor.verified.values()) == {True}
    assert_encodes(monitor.history["projector"][-1], trainer.model)
    replaced = {name for name in vars(trainer) if callable(getattr(type(trainer), name, None))}
    assert replaced == {"train"}


@pytest.mark.parametrize(
    ("held_out", "second"),
    [
        (DatasetDict(one=pairs(), two=pairs(B, A)), B),
        ({"one": pairs()}, B),
        (Dataset.from_dict({"question": A, "answer": B}), B),
        (pairs().to_iterable_dataset(), B),
        (list(zip(A, B, strict=True)), B),
        (A, None),
    ],
    ids=["several", "a dict", "other names", "stream", "pairs", "strings"],
)
def test_forms_of_held_out_with_prompts(held_out, second):
    model, monitor = fit(held_out=held_out, prompts={"anchor": "w1 w2 ", "positive": "w3 "})
    assert_encodes(monitor.history["projector"][-1], model, A, second, prompts=("w1 w2 ", "w3 "))


def test_a_third_column_holds_rivals_of_the_second():
    negatives, prompts = tiny.texts(80, 9), {"anchor": "w1 w2 ", "positive": "w3 "}
    model, monitor = fit(held_out=pairs(negative=negatives), prompts=prompts)
    report = monitor.history["projector"][-1]
    assert_encodes(report, model, prompts=tuple(prompts.values()), negatives=negatives)


def test_several_datasets_with_their_own_prompts():
    data = {"one": pairs(), "two": pairs(B, A)}
    model, monitor = fit(
        train=DatasetDict(data), test=DatasetDict(data), prompts={"one": "w1 ", "two": "w2 "}
    )
    assert_encodes(monitor.history["projector"][-1], model, prompts=("w1 ", "w1 "))


def test_without_held_out_data_it_takes_the_training_set():
    model, monitor = fit(train=pairs())
    assert monitor.history.keys() == monitor.baseline.keys() == {"projector_train"}
    assert_encodes(monitor.history["projector_train"][-1], model)


@pytest.mark.parametrize(
    ("scores", "loss"),
    [
        ([0.1, 0.9, 0.5, 1.0], losses.CosineSimilarityLoss),
        ([0.0, 4.2, 2.5, 5.0], losses.CoSENTLoss),
        ([0, 1, 0, 1], losses.ContrastiveLoss),
    ],
)
def test_pairs_count_where_their_score_says_so(scores, loss):
    data = pairs(score=scores * 20)
    model, monitor = fit(loss=loss, train=data, test=data)
    report = monitor.history["projector"][-1]
    assert_encodes(report, model, keep=slice(1, None, 2))
    assert "knn_accuracy" not in report.metrics
    assert report.reference["pairs"] == 40


@pytest.mark.parametrize("named", [True, False])
def test_classes_of_pairs(named):
    data = pairs(label=[0, 1, 2, 1] * 20)
    if named:
        data = data.cast_column(
            "label", ClassLabel(names=["neutral", "entailment", "contradiction"])
        )
    model, monitor = fit(loss=lambda m: losses.SoftmaxLoss(m, 32, 3), train=data, test=data)
    report = monitor.history["projector"][-1]
    assert_encodes(report, model, A, B if named else None, keep=slice(1, None, 2))


def test_class_labels():
    from sklearn.neighbors import NearestNeighbors

    labels = torch.arange(80) % 2
    data = Dataset.from_dict({"text": A, "label": labels.tolist()})
    model, monitor = fit(loss=losses.BatchAllTripletLoss, train=data, test=data)
    nearest = NearestNeighbors(n_neighbors=5, metric="cosine").fit(model.encode(A)).kneighbors()[1]
    expected = ((labels[nearest].sum(1) > 2) == labels).double().mean()
    assert monitor.history["projector"][-1].metrics["knn_accuracy"] == pytest.approx(expected)


def test_simcse():
    model, monitor = fit(train=pairs(TRAIN, TRAIN), test=pairs(A, A))
    metrics = monitor.history["projector"][-1].metrics
    assert_matches_one_view(metrics, model.encode(A, convert_to_tensor=True))
    with torch.no_grad():
        a, b = (model.train()(model.tokenize(A * 8))["sentence_embedding"] for _ in range(2))
    expected = (2 - 2 * torch.cosine_similarity(a, b)).mean()
    assert metrics["alignment"] == pytest.approx(float(expected), rel=0.2)


def test_a_static_model_cut_to_fewer_dimensions():
    static = models.StaticEmbedding(tiny.tokenizer(), embedding_dim=32)
    model, monitor = fit(SentenceTransformer(modules=[static], truncate_dim=12), test=pairs())
    assert monitor.history["projector"][-1].dim == 12
    assert_encodes(monitor.history["projector"][-1], model)


def test_the_best_model_is_chosen_by_a_value_of_the_monitor():
    monitor = TransformersMonitor(every_n_steps=100, strict=True)
    trainer = trainer_of(
        monitor,
        test=pairs(),
        before=[hf.EarlyStoppingCallback(2)],
        metric_for_best_model="projector/uniformity",
        load_best_model_at_end=True,
        eval_strategy="steps",
        save_strategy="steps",
        eval_steps=2,
        save_steps=2,
        max_steps=20,
    )
    trainer.train()
    # Training lowers uniformity, so by default the first check is the best.
    first = monitor.history["projector"][0]
    assert (trainer.state.global_step, trainer.state.best_metric) == (
        6,
        first.metrics["uniformity"],
    )
    after = trainer.evaluate()
    assert after["eval_projector/uniformity"] == pytest.approx(first.metrics["uniformity"])
    assert monitor.history["projector"][-1].step is None


def test_a_best_metric_that_is_not_measured_fails_at_the_start():
    with pytest.raises(ValueError, match="knn_accuracy, which is not measured"):
        fit(test=pairs(), metric_for_best_model="projector/knn_accuracy")
    with pytest.raises(ValueError, match="Choose from: projector_train/"):
        fit(metric_for_best_model="projector/uniformity", eval_strategy="no")


def routed():
    towers = [list(tiny.sentence_model()) for _ in range(2)]
    towers[1].append(models.Dense(32, 32))
    return SentenceTransformer(modules=[models.Router.for_query_document(*towers)], device="cpu")


@pytest.mark.parametrize("pair", [None, ("question", "answer")])
def test_both_towers_of_a_router_are_watched(pair):
    monitor = TransformersMonitor(pair=pair, strict=True)
    mapping = {"anchor": "query", "positive": "document"}
    trainer = trainer_of(monitor, routed(), test=pairs(), router_mapping=mapping)
    trainer.train()
    a = trainer.model.encode_query(A, convert_to_tensor=True)
    b = trainer.model.encode_document(B, convert_to_tensor=True)
    names = pair or ("query", "document")
    for name, z in zip(names, (a, b), strict=True):
        assert_matches(monitor.history[name][-1].metrics, z, relative=1e-5)
    expected = float((2 - 2 * torch.cosine_similarity(a, b)).mean())
    assert monitor.history["_".join(names)][-1].metrics["alignment"] == pytest.approx(expected)
    assert False not in monitor.verified.values()


def test_classes_of_pairs_among_several_losses():
    data = DatasetDict(nli=pairs(label=[0, 1, 2, 1] * 20), plain=pairs())

    def both(model):
        return {"nli": losses.SoftmaxLoss(model, 32, 3), "plain": LOSSES["in-batch"](model)}

    model, monitor = fit(loss=both, train=data, test=data)
    assert_encodes(monitor.history["projector"][-1], model, A, None)


def test_an_evaluation_keeps_its_prefix_and_its_dataset():
    trainer = trainer_of(TransformersMonitor(strict=True), test=pairs())
    values = trainer.evaluate({"one": pairs(), "two": pairs(B, A)}, metric_key_prefix="test")
    for name, texts in (("one", A), ("two", B)):
        z = trainer.model.encode(texts, convert_to_tensor=True)
        expected = naive_metrics(z)["uniformity"]
        assert values[f"test_{name}_projector/uniformity"] == pytest.approx(expected, abs=1e-5)


def test_a_short_run_takes_few_samples_and_says_what_they_cost(capsys):
    many = tiny.texts(600, 5)
    monitor = TransformersMonitor(strict=True)
    trainer_of(monitor, test=pairs(many, tiny.reworded(many)), max_steps=2).train()
    assert monitor.history["projector"][-1].n_samples == 512
    # 512 pairs forward at each step, against 16 pairs forward and backward.
    assert "add about 1100% to training" in printed(capsys)
