"""Hugging Face Trainers under FSDP and ZeRO-3, against their gathered weights."""

import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer

from tests.integration.hf.sharded_ranks import IDS, SHARDINGS, TEXTS
from tests.launch import on_two_ranks
from tests.naive import assert_matches_one_view


@pytest.fixture(scope="module", params=SHARDINGS)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    options = {"SHARDING": request.param, "DS_ACCELERATOR": "cpu"}
    if request.param == "ZeRO-3":
        options["ACCELERATE_USE_DEEPSPEED"] = "true"
    on_two_ranks("tests.integration.hf.sharded_ranks", folder, timeout=600, **options)
    return folder


def results_of(folder, kind):
    first, second = (torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in (0, 1))
    assert first[kind] == second[kind]
    assert first[kind]["is_sharded"]
    return first[kind]


@pytest.mark.parametrize("kind", ["classifier", "embedder"])
def test_training_is_unchanged_and_the_route_is_verified(folder, kind):
    alone, watched = (torch.load(folder / f"{kind}-{run}.pt") for run in ("alone", "watched"))
    torch.testing.assert_close(watched, alone, rtol=0, atol=0)
    assert set(results_of(folder, kind)["verified"].values()) == {True}


def assert_measured(folder, kind, model, embed):
    results = results_of(folder, kind)
    with torch.no_grad():
        assert_matches_one_view(results["baseline"].metrics, embed(model.eval()), relative=1e-4)
        model.load_state_dict(torch.load(folder / f"{kind}-watched.pt"))
        assert_matches_one_view(results["history"][-1].metrics, embed(model), relative=1e-4)


def test_a_classifiers_features(folder):
    model = hf.BertForSequenceClassification.from_pretrained(folder / "classifier")
    assert_measured(folder, "classifier", model, lambda m: m.bert(IDS).pooler_output)


def test_an_embedders_sentences(folder):
    model = SentenceTransformer(str(folder / "bert"), device="cpu")
    assert_measured(folder, "embedder", model, lambda m: m.encode(TEXTS, convert_to_tensor=True))


def test_the_healthy_checkpoint_holds_whole_weights(folder):
    healthy = hf.BertForSequenceClassification.from_pretrained(
        folder / "classifier-watched/healthy"
    )
    torch.testing.assert_close(healthy.state_dict(), torch.load(folder / "classifier-watched.pt"))
