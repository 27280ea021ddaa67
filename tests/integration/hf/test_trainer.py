"""TransformersMonitor under a plain transformers.Trainer: text, images, audio, LoRA and CLIP."""

from functools import partial

import peft
import pytest
import torch
import transformers as hf
from datasets import Dataset
from torch import nn
from torch.nn import functional as F

from tests.integration.hf import tiny
from tests.integration.libraries import contrast
from tests.integration.test_transformers import SMALL, bert
from tests.naive import assert_matches, assert_matches_one_view
from uniformity_monitor import RepresentationMonitor, TransformersMonitor

TEXTS = tiny.texts(80)
LABELS = [index % 3 for index in range(80)]


def fit(model, data, monitor=None, trainer=hf.Trainer, arguments=None, **parts):
    monitor = monitor or TransformersMonitor(strict=True)
    args = tiny.arguments(**(arguments or {}))
    trainer(
        model, args, train_dataset=data, eval_dataset=data, callbacks=[monitor], **parts
    ).train()
    model.eval()
    return monitor


def tokenised(tokenizer):
    return Dataset.from_dict({"text": TEXTS, "label": LABELS, **tokenizer(TEXTS)})


def tokens(tokenizer, texts=TEXTS):
    return tokenizer(texts, padding=True, return_tensors="pt")


def assert_watches(monitor, z, layer="projector"):
    assert monitor.verified[layer] is True
    assert_matches_one_view(
        monitor.history[layer][-1].metrics, z.detach(), tolerance=2e-5, relative=2e-5
    )
    assert layer in monitor.baseline


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("held_out", ["eval_dataset", "strings", "raw dataset", "batches"])
def test_a_text_classifier(lora, held_out):
    tokenizer, inner = tiny.tokenizer(), bert(hf.BertForSequenceClassification, num_labels=3)
    model = peft.get_peft_model(inner, peft.LoraConfig(task_type="SEQ_CLS")) if lora else inner
    given = {
        "strings": TEXTS,
        "raw dataset": Dataset.from_dict({"text": TEXTS, "label": LABELS}),
        "batches": [tokens(tokenizer, TEXTS[:50]), tokens(tokenizer, TEXTS[50:])],
    }
    monitor = TransformersMonitor(held_out=given.get(held_out), strict=True)
    fit(model, tokenised(tokenizer), monitor, processing_class=tokenizer)
    assert_watches(monitor, inner.bert(**tokens(tokenizer)).pooler_output)
    labelled = "knn_accuracy" in monitor.history["projector"][-1].metrics
    assert labelled == (held_out in ("eval_dataset", "raw dataset"))


def test_a_collator_that_draws_from_its_own_generator_is_left_alone():
    def train(*callbacks):
        hf.set_seed(0)
        model, tokenizer = bert(hf.BertForMaskedLM), tiny.tokenizer()
        collator = hf.DataCollatorForLanguageModeling(tokenizer, seed=3)
        data = tokenised(tokenizer).remove_columns("label")
        hf.Trainer(model, tiny.arguments(), collator, data, callbacks=list(callbacks)).train()
        return model.parameters()

    monitor = TransformersMonitor(strict=True)
    assert all(map(torch.equal, train(), train(monitor)))
    assert len(monitor.history["projector_train"]) == 4


def test_an_image_classifier():
    config = hf.ViTConfig(image_size=16, patch_size=4, initializer_range=0.2, num_labels=3, **SMALL)
    model, images = hf.ViTForImageClassification(config), torch.randn(80, 3, 16, 16)
    data = [{"pixel_values": x, "label": y} for x, y in zip(images, LABELS, strict=True)]
    assert_watches(fit(model, data), model.vit(images).last_hidden_state[:, 0])


def test_an_audio_classifier():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 4)}
    config = hf.Wav2Vec2Config(
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2,
        num_labels=3,
        classifier_proj_size=24,
        **convolutions,
        **SMALL,
    )
    model, sounds = hf.Wav2Vec2ForSequenceClassification(config), torch.randn(80, 800)
    data = [{"input_values": x, "label": y} for x, y in zip(sounds, LABELS, strict=True)]
    monitor = fit(model, data)
    assert_watches(monitor, model.projector(model.wav2vec2(sounds).last_hidden_state).mean(1))


class SimCSE(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.bert = form, bert()
        self.mlp = nn.Sequential(nn.Linear(32, 32), nn.Tanh())

    def embed(self, input_ids, attention_mask):
        return self.mlp(self.bert(input_ids, attention_mask).last_hidden_state[:, 0])

    def forward(self, input_ids, attention_mask):
        if self.form == "twice":
            a, b = (self.embed(input_ids, attention_mask) for _ in range(2))
        elif self.form == "joined":
            a, b = self.embed(input_ids.repeat(2, 1), attention_mask.repeat(2, 1)).chunk(2)
        else:
            first = self.bert(input_ids.flatten(0, 1), attention_mask.flatten(0, 1))[0][:, 0]
            a, b = self.mlp(first.view(len(input_ids), 2, -1)).unbind(1)
        return {"loss": contrast(a, b)}


@pytest.mark.parametrize("form", ["twice", "joined", "stacked"])
def test_simcse(form):
    model, given = SimCSE(form), tokens(tiny.tokenizer())
    given = {key: given[key] for key in ("input_ids", "attention_mask")}
    data = {k: torch.stack([v, v], 1) if form == "stacked" else v for k, v in given.items()}
    monitor = fit(model, Dataset.from_dict(data), TransformersMonitor("mlp", strict=True))
    assert_watches(monitor, model.embed(**given), "mlp")
    with torch.no_grad():
        many = {key: value.repeat(8, 1) for key, value in given.items()}
        a, b = (model.train().embed(**many) for _ in range(2))
    expected = float((2 - 2 * torch.cosine_similarity(a, b)).mean())
    assert monitor.history["mlp"][-1].metrics["alignment"] == pytest.approx(expected, rel=0.25)


def test_a_loss_in_the_trainer_on_pairs_of_strings():
    tokenizer, model = tiny.tokenizer(), bert()

    def embed(batch):
        mask = batch["attention_mask"][..., None]
        return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)

    class Contrasting(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return contrast(embed(inputs["query"]), embed(inputs["passage"]))

    def collate(rows):
        return {side: tokens(tokenizer, [row[side] for row in rows]) for side in rows[0]}

    both = list(zip(TEXTS, tiny.reworded(TEXTS), strict=True))
    data = [{"query": a, "passage": b} for a, b in both]
    for held_out in (None, both):
        monitor = TransformersMonitor(held_out=held_out, strict=True)
        options = {"data_collator": collate, "processing_class": tokenizer}
        fit(model, data, monitor, Contrasting, {"remove_unused_columns": False}, **options)
        a, b = (embed(side).detach() for side in collate(data).values())
        assert_matches(monitor.history["projector"][-1].metrics, a, (a, b))
        assert monitor.verified["projector"] is True


def clip_and_data():
    text = {"vocab_size": 200, "eos_token_id": 3, "bos_token_id": 2, **SMALL}
    vision = {"image_size": 16, "patch_size": 4, **SMALL}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=24))
    given = tokens(tiny.tokenizer())
    data = {key: given[key] for key in ("input_ids", "attention_mask")}
    return model, data | {"pixel_values": torch.randn(80, 3, 16, 16)}


@pytest.mark.parametrize(
    "layers", [None, {"image": "visual_projection", "text": "text_projection"}]
)
@pytest.mark.parametrize("front_end", ["trainer", "plain loop"])
def test_clip(layers, front_end):
    model, data = clip_and_data()
    passes = []
    model.vision_model.register_forward_hook(lambda *_: passes.append(1))
    options = {"layers": layers, "pair": ("image", "text"), "strict": True}
    if front_end == "trainer":
        monitor = fit(
            model,
            Dataset.from_dict(data),
            TransformersMonitor(**options),
            data_collator=lambda rows: hf.default_data_collator(rows) | {"return_loss": True},
        )
    else:
        monitor = RepresentationMonitor(model, held_out=[hf.BatchEncoding(data)], **options)
        model(**{key: value[:32] for key, value in data.items()}, return_loss=True).loss.backward()
        monitor.check()
        passes.clear()
        monitor.check()
        assert passes == [1]
    images = model.visual_projection(model.vision_model(data["pixel_values"]).pooler_output)
    assert_watches(monitor, images, "image")
    assert monitor.verified["text"] is True
    output = model(**data)
    joint, cosines = monitor.history["image_text"][-1].metrics, output.logits_per_image.detach()
    expected = {
        "alignment": F.mse_loss(output.image_embeds, output.text_embeds) * 24,
        "modality_gap": (output.image_embeds - output.text_embeds).mean(0).norm(),
        "view_retrieval": (1 / (cosines >= cosines.diag()[:, None]).sum(1)).mean(),
    }
    assert {k: joint[k] for k in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, abs=2e-5
    )


def test_an_error_in_the_first_step_leaves_no_tap():
    class Failing(hf.Trainer):
        def compute_loss(self, *args, **kwargs):
            raise ZeroDivisionError

    tokenizer, model = tiny.tokenizer(), bert(hf.BertForSequenceClassification, num_labels=3)
    with pytest.raises(ZeroDivisionError):
        fit(model, tokenised(tokenizer), trainer=Failing, processing_class=tokenizer)
    assert not any("forward" in vars(module) for module in model.modules())


PROMPTS = {
    "prefix": peft.PrefixTuningConfig,
    "prompt": peft.PromptTuningConfig,
    "encoder": partial(peft.PromptEncoderConfig, encoder_hidden_size=16),
}


@pytest.mark.parametrize("kind", PROMPTS)
@pytest.mark.parametrize("task", ["SEQ_CLS", "CAUSAL_LM"])
def test_a_tuned_prompt_is_part_of_what_is_measured(kind, task):
    tokenizer, parts = tiny.tokenizer(), {}
    data, given = tokenised(tokenizer), tokens(tokenizer)
    if task == "SEQ_CLS":
        inner = bert(hf.BertForSequenceClassification, num_labels=3)
        body = inner.bert
    else:
        inner = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=200, pad_token_id=0, **SMALL))
        body, data = inner.model, data.remove_columns(["label", "token_type_ids"])
        parts = {"data_collator": hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)}
        del given["token_type_ids"]
    model = peft.get_peft_model(inner, PROMPTS[kind](task_type=task, num_virtual_tokens=4))
    monitor = fit(model, data, processing_class=tokenizer, **parts)
    outputs = []
    body.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    model(**given)
    if task == "SEQ_CLS":
        z = outputs[0].pooler_output
    else:
        h = outputs[0].last_hidden_state
        real = F.pad(given["attention_mask"], (h.shape[1] - 12 - 2, 0), value=1)[..., None]
        z = (h * real).sum(1) / real.sum(1)
    assert_watches(monitor, z)


class Dual(nn.Module):
    """Two encoders whose tokens are pooled outside them."""

    def __init__(self, tied=False):
        super().__init__()
        self.query_encoder = bert()
        self.passage_encoder = self.query_encoder if tied else bert(hidden_act="relu")

    def embed(self, query, passage):
        for encoder, given in ((self.query_encoder, query), (self.passage_encoder, passage)):
            mask = given["attention_mask"][..., None]
            yield (encoder(**given).last_hidden_state * mask).sum(1) / mask.sum(1)

    def forward(self, query, passage):
        a, b = self.embed(query, passage)
        return {"loss": F.cross_entropy(a @ b.T, torch.arange(len(a)))}


class FlatDual(Dual):
    def forward(self, query_ids, query_mask, passage_ids, passage_mask):
        both = (query_ids, query_mask), (passage_ids, passage_mask)
        return super().forward(*({"input_ids": i, "attention_mask": m} for i, m in both))


def fit_dual(model, negatives=0):
    tokenizer = tiny.tokenizer()

    def nested(rows):
        passages = [row[1] for row in rows] + [row[0] for row in rows] * negatives
        queries = [row[0] for row in rows]
        return {"query": {**tokens(tokenizer, queries)}, "passage": {**tokens(tokenizer, passages)}}

    def flat(rows):
        keys = {"ids": "input_ids", "mask": "attention_mask"}
        return {f"{side}_{k}": v[keys[k]] for side, v in nested(rows).items() for k in keys}

    data = list(zip(TEXTS, tiny.texts(80, 4), strict=True))
    monitor = TransformersMonitor(pair=("query", "passage"), strict=True)
    collator = flat if isinstance(model, FlatDual) else nested
    fit(model, data, monitor, arguments={"remove_unused_columns": False}, data_collator=collator)
    return monitor, nested(data)


@pytest.mark.parametrize("kind", [Dual, FlatDual])
def test_each_tower_is_pooled_under_its_own_mask(kind):
    monitor, batch = fit_dual(model := kind())
    for name, z in zip(("query", "passage"), model.embed(**batch), strict=True):
        assert_watches(monitor, z, name)


def test_towers_that_cannot_be_paired_fail_at_the_start():
    with pytest.raises(ValueError, match="are one module"):
        fit_dual(Dual(tied=True))
    with pytest.raises(ValueError, match="holds negatives"):
        fit_dual(Dual(), negatives=1)
