"""sentence-transformers with its texts packed end to end, as under flash attention."""

import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformerTrainer, losses
from sentence_transformers import SentenceTransformerTrainingArguments as Arguments

from tests.integration.hf import tiny
from tests.integration.hf.test_sentences import A, pairs
from tests.measure.test_parts import naive_token_metrics
from tests.naive import assert_matches_one_view
from uniformity_monitor import TransformersMonitor


def packing_model():
    """The library packs as it does on a GPU, and transformers masks by `position_ids`."""
    model = tiny.sentence_model()
    model[0].can_flatten_inputs = True
    model[0]._flatten_position_offset = 0
    model[0].data_collator = hf.DataCollatorWithFlattening(
        return_seq_idx=True, return_flash_attn_kwargs=True, return_position_ids=True
    )
    return model


def cached(model):
    return losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=8)


POOLS = {
    "mean": lambda tokens: tokens.mean(0),
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.amax(0),
    "lasttoken": lambda tokens: tokens[-1],
}


@pytest.mark.parametrize(
    ("pool", "layers", "loss"),
    [(pool, None, losses.MultipleNegativesRankingLoss) for pool in POOLS]
    + [
        ("mean", "0[token_embeddings]", losses.MultipleNegativesRankingLoss),
        ("mean", None, cached),
    ],
)
def test_the_tokens_of_packed_texts_are_measured(pool, layers, loss):
    model = packing_model()
    model[1] = type(model[1])(model.get_embedding_dimension(), pool)
    monitor = TransformersMonitor(held_out=pairs(), layers=layers, strict=True)
    SentenceTransformerTrainer(
        model,
        tiny.arguments(Arguments, max_steps=2, per_device_eval_batch_size=16),
        pairs(),
        loss=loss(model),
        callbacks=[monitor],
    ).train()
    texts = []
    for start in range(0, len(A), 16):
        features = model.preprocess(A[start : start + 16])
        with torch.no_grad():
            tokens = model.eval()(dict(features))["token_embeddings"][0]
        texts += tokens.split(features["cu_seq_lens_q"].diff().tolist())
    name = next(iter(monitor.history))
    metrics = monitor.history[name][-1].metrics
    assert monitor.verified[name] is True
    assert_matches_one_view(metrics, torch.stack([*map(POOLS[pool], texts)]), tolerance=1e-4)
    expected = naive_token_metrics([each[1::3][:6] for each in texts])
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-5)
