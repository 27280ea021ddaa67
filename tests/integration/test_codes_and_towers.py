"""open_clip, and autoencoders of three libraries, against their own modules' values."""

import diffusers
import open_clip
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from vector_quantize_pytorch import VectorQuantize

from tests.integration.libraries import Stepping, assert_verified, fitted, looped
from tests.naive import assert_matches_one_view

IMAGES = [(torch.randn(16, 3, 16, 16),) for _ in range(3)]


def captioned(images):
    ids = torch.randint(1, 99, (len(images), 8))
    ids[torch.arange(len(ids)), torch.randint(2, 8, (len(ids),))] = 99
    return images, ids


def clip():
    sizes = {"layers": 1, "width": 32}
    vision = open_clip.CLIPVisionCfg(head_width=16, patch_size=4, image_size=16, **sizes)
    text = open_clip.CLIPTextCfg(context_length=8, vocab_size=100, heads=2, **sizes)
    return open_clip.CLIP(24, vision, text)


def clip_loss(model, batch):
    return open_clip.ClipLoss()(*model(*batch))


@pytest.mark.parametrize("in_lightning", [False, True])
def test_open_clip(in_lightning):
    batches, pair = [captioned(images) for (images,) in IMAGES], ("image", "text")
    if in_lightning:
        module, monitor = fitted(
            lambda: Stepping(lambda m, batch: clip_loss(m.clip, batch), clip=clip()),
            batches,
            pair=pair,
        )
        model = module.clip
    else:
        model, monitor = looped(clip, clip_loss, batches, pair=pair)
    assert monitor.verified == {"image": True, "text": True}
    for place, (name, encode) in enumerate(
        {"image": model.encode_image, "text": model.encode_text}.items()
    ):
        rows = torch.cat([encode(batch[place], normalize=True) for batch in batches]).detach()
        assert_matches_one_view(
            monitor.history[name][-1].metrics, rows, tolerance=1e-4, relative=1e-4
        )


def test_diffusers_vae_is_measured_by_its_means():
    def make():
        blocks = {
            "down_block_types": ["DownEncoderBlock2D"] * 2,
            "up_block_types": ["UpDecoderBlock2D"] * 2,
        }
        return diffusers.AutoencoderKL(block_out_channels=(8, 16), norm_num_groups=4, **blocks)

    def loss(model, batch):
        posterior = model.encode(batch[0]).latent_dist
        decoded = model.decode(posterior.sample()).sample
        return F.mse_loss(decoded, batch[0]) + 1e-4 * posterior.kl().mean()

    model, monitor = looped(make, loss, IMAGES)
    assert_verified(
        monitor, lambda batch: model.encode(batch[0]).latent_dist.mean.flatten(1), IMAGES
    )


def test_a_vq_vae_is_measured_by_its_codes():
    def make():
        return Stepping(
            step,
            encoder=nn.Sequential(nn.Conv2d(3, 16, 4, 2, 1), nn.GELU(), nn.Conv2d(16, 8, 4, 2, 1)),
            vq=VectorQuantize(8, 64, accept_image_fmap=True),
            decoder=nn.Sequential(nn.ConvTranspose2d(8, 16, 2, 2), nn.ConvTranspose2d(16, 3, 2, 2)),
        )

    def step(m, batch):
        codes, _, commitment = m.vq(m.encoder(batch[0]))
        return F.mse_loss(m.decoder(codes), batch[0]) + commitment.sum()

    model, monitor = fitted(make, IMAGES)
    assert_verified(
        monitor, lambda batch: model.vq(model.encoder(batch[0]))[0].mean((2, 3)), IMAGES
    )


def test_vit_mae_is_measured_on_whole_images():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32}
    sizes |= {f"decoder_{name}": size for name, size in sizes.items()}
    config = transformers.ViTMAEConfig(image_size=16, patch_size=4, **sizes)
    model, monitor = looped(
        lambda: transformers.ViTMAEForPreTraining(config), lambda m, batch: m(batch[0]).loss, IMAGES
    )
    model.config.mask_ratio = 0.0
    assert_verified(monitor, lambda batch: model.vit(batch[0]).last_hidden_state.mean(1), IMAGES)
