"""Masked-image models and DINOv2's heads from lightly's parts, given only `held_out`."""

import copy

import torch
from lightly.models import modules, utils
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn import functional as F

from tests.integration.libraries import Stepping, assert_verified, fitted

BATCHES = [([torch.randn(16, 3, 16, 16)], torch.zeros(16)) for _ in range(3)]
TOKENS = 17


def backbone():
    vit = VisionTransformer(16, 4, embed_dim=32, depth=2, num_heads=2, num_classes=0)
    return modules.MaskedVisionTransformerTIMM(vit=vit)


def mask_of(images):
    return utils.random_token_mask((len(images), TOKENS), 0.75)


def pixels_at(images, hidden):
    return utils.get_at_index(utils.patchify(images, 4), hidden - 1)


def assert_the_encoder_is_watched(make):
    model, monitor = fitted(make, BATCHES)
    assert_verified(monitor, lambda batch: model.backbone.encode(batch[0][0]).mean(1), BATCHES)


def test_mae():
    def step(m, batch):
        kept, hidden = mask_of(images := batch[0][0])
        embedded = m.decoder.embed(m.backbone.encode(images=images, idx_keep=kept))
        tokens = utils.repeat_token(m.decoder.mask_token, (len(images), TOKENS))
        decoded = m.decoder.decode(utils.set_at_index(tokens, kept, embedded))
        return F.mse_loss(
            m.decoder.predict(utils.get_at_index(decoded, hidden)), pixels_at(images, hidden)
        )

    def make():
        decoder = modules.MAEDecoderTIMM(
            16, 4, embed_dim=32, decoder_embed_dim=16, decoder_depth=1, decoder_num_heads=2
        )
        return Stepping(step, backbone=backbone(), decoder=decoder)

    assert_the_encoder_is_watched(make)


def test_simmim():
    def step(m, batch):
        _, hidden = mask_of(images := batch[0][0])
        tokens = utils.get_at_index(m.backbone.encode(images, idx_mask=hidden), hidden)
        return F.l1_loss(m.head(tokens), pixels_at(images, hidden))

    assert_the_encoder_is_watched(
        lambda: Stepping(step, backbone=backbone(), head=nn.Linear(32, 48))
    )


def test_a_predictor_of_a_teachers_tokens():
    def step(m, batch):
        kept, hidden = mask_of(images := batch[0][0])
        target = utils.get_at_index(m.target_backbone.encode(images), hidden)
        context = m.predictor(m.backbone.encode(images, idx_keep=kept))
        return F.smooth_l1_loss(
            m.projection(context).mean(1, keepdim=True).expand_as(target), target
        )

    def make():
        online = backbone()
        teacher = copy.deepcopy(online).requires_grad_(False)
        predictor = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
        return Stepping(
            step,
            backbone=online,
            target_backbone=teacher,
            predictor=predictor,
            projection=nn.Linear(32, 32),
        )

    assert_the_encoder_is_watched(make)


def test_dinov2s_nested_heads():
    def step(m, batch):
        hidden = torch.rand(16, TOKENS) < 0.4
        hidden[:, 0] = False
        tokens = m.student_backbone.encode(batch[0][0], mask=hidden)
        logits = m.student_head.dino_head(tokens[:, 0]), m.student_head.ibot_head(tokens[hidden])
        return sum(F.cross_entropy(z / 0.1, torch.randn_like(z).softmax(1)) for z in logits)

    def make():
        heads = {
            name: modules.DINOv2ProjectionHead(32, 32, 16, 512)
            for name in ("ibot_head", "dino_head")
        }
        return Stepping(step, student_backbone=backbone(), student_head=nn.ModuleDict(heads))

    model, monitor = fitted(make, BATCHES)

    def bottleneck(batch):
        first_token = model.student_backbone.encode(batch[0][0])[:, 0]
        return F.normalize(model.student_head.dino_head.layers(first_token))

    assert_verified(monitor, bottleneck, BATCHES)
