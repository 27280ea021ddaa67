"""Hugging Face's text, audio and vision models, built small and given only `held_out`."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from tests.integration.libraries import Stepping, assert_verified, contrast, fitted
from uniformity_monitor import RepresentationMonitor

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def texts(seed, prefix=""):
    torch.manual_seed(seed)
    mask = (torch.arange(12 + seed) < torch.randint(3, 11, (16, 1))).long()
    ids = torch.randint(5, 200, mask.shape) * mask
    return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": mask}


TEXTS = [hf.BatchEncoding(texts(seed)) for seed in range(3)]


def bert(kind=hf.BertModel, **options):
    return kind(hf.BertConfig(vocab_size=200, initializer_range=0.2, **SMALL, **options))


def llama():
    return hf.LlamaModel(hf.LlamaConfig(vocab_size=200, **SMALL))


def masked_mean(output, mask):
    return (output.last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


POOLINGS = {
    "masked mean": (bert, masked_mean),
    "first token": (bert, lambda output, mask: output.last_hidden_state[:, 0]),
    "pooler": (bert, lambda output, mask: output.pooler_output),
    "last token": (llama, lambda output, mask: output[0][range(len(mask)), mask.sum(1) - 1]),
}


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("form", ["projector", "no projector", "named", "plain loop"])
def test_a_text_model(pooling, form):
    network, pool = POOLINGS[pooling]

    def embed(m, batch):
        return m.projector(pool(m.text(**batch), batch["attention_mask"]))

    def make():
        projector = nn.Linear(32, 12) if form in ("projector", "plain loop") else nn.Identity()
        return Stepping(
            lambda m, b: contrast(embed(m, b), embed(m, b)), text=network(), projector=projector
        )

    if form == "plain loop":
        model = make()
        monitor = RepresentationMonitor(model, held_out=TEXTS, strict=True)
        model.step(model, texts(7)).backward()
        monitor.check()
    else:
        model, monitor = fitted(make, TEXTS, layers="text" if form == "named" else None)
    assert_verified(monitor, lambda batch: embed(model.eval(), batch), TEXTS)


def test_prefixed_keys():
    def embed(m, batch, side="anchor"):
        mask = batch[f"{side}_attention_mask"]
        return m.head(masked_mean(m.bert(batch[f"{side}_input_ids"], mask), mask))

    def step(m, batch):
        return contrast(embed(m, batch), embed(m, batch, "positive"))

    batches = [texts(seed, "anchor_") | texts(seed + 3, "positive_") for seed in range(3)]
    model, monitor = fitted(lambda: Stepping(step, bert=bert(), head=nn.Linear(32, 8)), batches)
    assert_verified(monitor, lambda batch: embed(model, batch), batches)
    assert "alignment" in monitor.history["projector"][-1].metrics


def test_a_classifier_is_watched_at_its_input():
    def make():
        network = bert(hf.BertForSequenceClassification, num_labels=4)
        return Stepping(lambda m, batch: m.model(**batch).loss, model=network)

    batches = [{**batch, "labels": torch.arange(16) % 4} for batch in TEXTS]
    model, monitor = fitted(make, batches)
    assert_verified(monitor, lambda batch: model.model.bert(**batch).pooler_output, TEXTS)


def test_a_language_model_is_watched_before_its_logits():
    def make():
        return Stepping(lambda m, batch: m.model(**batch).loss, model=bert(hf.BertForMaskedLM))

    model, monitor = fitted(make, [{**batch, "labels": batch["input_ids"]} for batch in TEXTS])
    assert_verified(
        monitor, lambda b: masked_mean(model.model.bert(**b), b["attention_mask"]), TEXTS
    )


def test_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    bert().save_pretrained(tmp_path)
    hf.BertTokenizer(
        {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])}
    ).save_pretrained(tmp_path)

    def embed(m, features):
        return m.model(dict(features))["sentence_embedding"]

    def make():
        network = SentenceTransformer(str(tmp_path), device="cpu")
        return Stepping(lambda m, batch: contrast(*(embed(m, f) for f in batch[0])), model=network)

    batches = [([texts(seed), texts(seed + 3)], torch.zeros(16)) for seed in range(3)]
    model, monitor = fitted(make, batches)
    assert_verified(monitor, lambda batch: embed(model, batch[0][0]), batches)


def test_an_audio_model_is_not_watched_at_its_feature_projection():
    def embed(m, batch):
        return m.speech(**batch).last_hidden_state.mean(1)

    def make():
        convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 4)}
        config = hf.Wav2Vec2Config(
            num_conv_pos_embeddings=16, num_conv_pos_embedding_groups=2, **convolutions, **SMALL
        )
        return Stepping(
            lambda m, b: contrast(embed(m, b), embed(m, b)), speech=hf.Wav2Vec2Model(config)
        )

    mask = torch.ones(16, 800, dtype=torch.long)
    batches = [{"input_values": torch.randn(16, 800), "attention_mask": mask} for _ in range(3)]
    model, monitor = fitted(make, batches)
    assert_verified(monitor, lambda batch: embed(model, batch), batches)


def test_a_vision_model():
    def embed(m, pixels):
        return m.mlp(m.vit(pixel_values=pixels).last_hidden_state[:, 0])

    def step(m, batch):
        return contrast(embed(m, batch["pixel_values"]), embed(m, batch["pixel_values"].flip(3)))

    def make():
        vit = hf.ViTModel(hf.ViTConfig(image_size=16, patch_size=4, initializer_range=0.2, **SMALL))
        return Stepping(
            step, vit=vit, mlp=nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 9))
        )

    batches = [{"pixel_values": F.avg_pool2d(torch.randn(16, 3, 32, 32), 2)} for _ in range(3)]
    model, monitor = fitted(make, batches)
    assert_verified(monitor, lambda batch: embed(model, batch["pixel_values"]), batches)
