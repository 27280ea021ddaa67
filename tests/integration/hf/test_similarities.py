"""Sentence models that are not searched by cosine, and hard negatives, held to their own scores."""

import pytest
import sentence_transformers as st
import torch
import transformers as hf
from sentence_transformers.multi_vector_encoder.losses import (
    MultiVectorMultipleNegativesRankingLoss,
)
from sentence_transformers.sparse_encoder.losses import (
    SparseMultipleNegativesRankingLoss,
    SpladeLoss,
)

from tests.integration.hf import tiny
from tests.integration.hf.test_sentences import A, B, fit, pairs
from tests.integration.test_transformers import bert
from tests.naive import naive_retrieval
from uniformity_monitor import TransformersMonitor


def assert_retrieves(monitor, model, documents=B, answers=None, queries=A):
    scores = model.similarity(model.encode_query(queries), model.encode_document(documents))
    found = monitor.history["projector"][-1].metrics["view_retrieval"]
    assert found == pytest.approx(naive_retrieval(scores, answers), abs=1e-4)


def train(kind, model, loss, **options):
    monitor = TransformersMonitor(strict=True, stop_on_collapse=True)
    arguments = tiny.arguments(getattr(st, f"{kind}TrainingArguments"), **options)
    trainer = getattr(st, f"{kind}Trainer")
    trainer(model, arguments, pairs(), pairs(), loss, callbacks=[monitor]).train()
    return monitor


def splade(weight):
    tiny.tokenizer().save_pretrained("masked")
    hf.set_seed(0)
    hf.BertForMaskedLM(bert().config).save_pretrained("masked")
    model = st.SparseEncoder("masked", device="cpu")
    return model, SpladeLoss(model, SparseMultipleNegativesRankingLoss(model), weight, weight)


@pytest.mark.parametrize("name", ["dot", "euclidean", "manhattan"])
def test_a_dense_model_is_scored_as_it_says(name):
    model = tiny.sentence_model()
    model.similarity_fn_name = name
    assert_retrieves(fit(model, test=pairs())[1], model)


def test_a_sparse_model_is_scored_by_dot_products():
    model, loss = splade(1e-4)
    assert_retrieves(train("SparseEncoder", model, loss), model)


def test_a_sparse_model_whose_rows_go_to_zero_is_stopped():
    monitor = train("SparseEncoder", *splade(30.0), max_steps=100, learning_rate=5e-3)
    assert monitor.stop_reason


def test_a_multi_vector_model_is_scored_by_maxsim():
    tiny.sentence_model()
    model = st.MultiVectorEncoder("bert", device="cpu")
    monitor = train("MultiVectorEncoder", model, MultiVectorMultipleNegativesRankingLoss(model))
    assert_retrieves(monitor, model)


def test_hard_negatives_are_candidates():
    negatives = [f"{text} w7" for text in A]
    model, monitor = fit(test=pairs(negative=negatives))
    assert_retrieves(monitor, model, B + negatives)


def test_a_text_that_answers_several_queries_is_one_document():
    answers = torch.arange(len(A)) % 10
    model, monitor = fit(test=pairs(A, [B[answer] for answer in answers]))
    assert_retrieves(monitor, model, B[:10], answers.numpy())
