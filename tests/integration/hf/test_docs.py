"""The manual's snippets that need sentence-transformers."""

import pytest
from sentence_transformers import SentenceTransformerTrainingArguments, losses

from examples.finetune import NOUNS, definitions
from tests.console import printed
from tests.integration.hf import tiny
from tests.integration.hf.test_sentences import pairs
from tests.test_docs import PAGES, snippets, without_extras

SNIPPETS = [s for p in PAGES for s in snippets(p) if s not in without_extras(p)]
FINE_TUNING, SWEEP, ENCODERS = SNIPPETS

pytestmark = pytest.mark.usefixtures("no_fault_is_contained")


def test_the_sweep_is_the_one_that_the_quick_tests_run():
    assert "hyperparameter_search" in SWEEP


def test_fine_tuning(capsys):
    model = tiny.sentence_model()
    names = {"model": model, "loss": losses.MultipleNegativesRankingLoss(model)}
    names |= {"args": tiny.arguments(SentenceTransformerTrainingArguments)}
    exec(FINE_TUNING, names | {"train_data": pairs(), "eval_data": pairs()})
    assert "80 samples, 32 dimensions, at epoch 0 (step 4)" in printed(capsys)


def test_the_recipe_prefers_the_encoder_that_was_trained_for_retrieval(capsys):
    data = definitions(NOUNS, 128)
    texts = {"queries": list(data["anchor"]), "answers": list(data["positive"])}
    exec(ENCODERS, texts)
    minilm, distilbert = (float(line.split()[1]) for line in capsys.readouterr().out.splitlines())
    assert minilm == pytest.approx(0.65, abs=0.15)
    assert distilbert < minilm - 0.2
