"""Several sets, groups and Matryoshka widths under Hugging Face Trainers."""

import pytest
import transformers as hf
from datasets import Dataset, DatasetDict
from sentence_transformers import losses

from tests.integration.hf import tiny
from tests.integration.hf.test_sentences import A, B, assert_encodes, fit, pairs, trainer_of
from tests.integration.test_transformers import bert
from tests.naive import assert_matches
from uniformity_monitor import TransformersMonitor

GENERAL = tiny.texts(48, 7)
LANGUAGES = ["en", "sw"] * 40


@pytest.mark.parametrize("argument", ["held_out", "test"])
def test_a_dict_of_sets(argument):
    sets = DatasetDict(domain=pairs(), general=pairs(GENERAL, tiny.reworded(GENERAL)))
    model, monitor = fit(**{argument: sets})
    assert list(monitor.history) == list(monitor.baseline) == ["projector", "projector_general"]
    assert_encodes(monitor.history["projector"][-1], model)
    assert_encodes(monitor.history["projector_general"][-1], model, GENERAL, tiny.reworded(GENERAL))


def test_a_further_set_may_be_bare_texts():
    model, monitor = fit(held_out={"domain": pairs(), "general": GENERAL})
    assert_encodes(monitor.history["projector_general"][-1], model, GENERAL, None)


def test_an_eval_dataset_that_cannot_be_measured_is_left_out_with_a_note(capsys):
    _, monitor = fit(test={"domain": pairs(), "none": pairs().select([])})
    assert list(monitor.history) == ["projector"]
    assert "eval_dataset['none'] is empty" in "".join(capsys.readouterr())


def test_the_sets_that_may_stop_are_checked_against_eval_dataset():
    sets = {"domain": pairs(), "general": pairs()}
    trainer_of(TransformersMonitor(stop_on_collapse="general"), test=sets).train()
    with pytest.raises(ValueError, match="'generic', which is not one of"):
        trainer_of(TransformersMonitor(stop_on_collapse="generic"), test=sets).train()


def test_the_narrowest_matryoshka_width_is_watched():
    def loss(model):
        inner = losses.MultipleNegativesRankingLoss(model)
        return losses.MatryoshkaLoss(model, inner, [model.get_sentence_embedding_dimension(), 8])

    model, monitor = fit(None, loss, held_out={"domain": pairs(), "general": GENERAL})
    assert set(monitor.history) == {
        "projector",
        "projector_8",
        "projector_general",
        "projector_8_general",
    }
    z, z2 = (model.encode(texts, convert_to_tensor=True)[:, :8] for texts in (A, B))
    assert_matches(
        monitor.history["projector_8"][-1].metrics, z, (z, z2), tolerance=1e-5, relative=1e-5
    )


def test_a_column_of_groups_is_not_embedded():
    data = Dataset.from_dict({"language": LANGUAGES, "anchor": A, "positive": B})
    monitor = TransformersMonitor(held_out=data, groups="language", strict=True)
    trainer = trainer_of(monitor)
    trainer.train()
    report = monitor.history["projector"][-1]
    assert_encodes(report, trainer.model)
    z, z2 = (trainer.model.encode(texts) for texts in (A, B))
    scores = trainer.model.similarity(z, z2)
    found = 1 / (scores >= scores.diag()[:, None]).sum(1)
    expected = {"en": float(found[::2].mean()), "sw": float(found[1::2].mean())}
    assert {group.name: group.quality for group in report.groups} == pytest.approx(expected)


@pytest.mark.parametrize("is_tokenised", [False, True])
def test_groups_and_sets_in_a_plain_trainer(is_tokenised):
    tokenizer, config = tiny.tokenizer(), bert().config
    raw = Dataset.from_dict({"text": A, "label": [0, 0, 1, 1] * 20, "language": LANGUAGES})
    data = raw.map(lambda row: tokenizer(row["text"]))
    own = data if is_tokenised else raw
    sets = {"domain": own, "general": own.select(range(40)).remove_columns("language")}
    monitor = TransformersMonitor(held_out=sets, groups="language", strict=True)
    model = hf.BertForSequenceClassification(config)
    hf.Trainer(
        model, tiny.arguments(), train_dataset=data, processing_class=tokenizer, callbacks=[monitor]
    ).train()
    domain, general = (reports[-1] for reports in monitor.history.values())
    assert [(group.name, group.n_samples) for group in domain.groups] == [("en", 40), ("sw", 40)]
    assert (general.n_samples, general.groups) == (40, ())
    assert "knn_accuracy" in domain.metrics
    assert set(monitor.verified.values()) == {True}


def test_an_evaluation_of_sets_of_which_one_has_no_groups():
    tokenizer = tiny.tokenizer()
    raw = Dataset.from_dict({"text": A, "label": [0, 0, 1, 1] * 20, "language": LANGUAGES})
    data = raw.map(lambda row: tokenizer(row["text"]))
    monitor = TransformersMonitor("bert.encoder", groups="language", strict=True)
    trainer = hf.Trainer(
        hf.BertForSequenceClassification(bert().config),
        tiny.arguments(),
        train_dataset=data,
        eval_dataset={"a": data, "b": data.remove_columns("language")},
        processing_class=tokenizer,
        callbacks=[monitor],
    )
    trainer.train()
    assert "token_spread" in monitor.history["bert.encoder"][-1].metrics
    results = trainer.evaluate()
    assert all(f"eval_{name}_bert.encoder/vne" in results for name in "ab")
