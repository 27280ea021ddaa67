"""The pretrained encoders, each from a batch of texts or images to one row a sample."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from benchmarks.finetune.runs import IMAGES, TEXT


class TextEncoder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name)
        # Updating the whole vocabulary would take a third of each step.
        self.model.get_input_embeddings().requires_grad_(False)

    def forward(self, texts: Sequence[str]) -> Tensor:
        states, tokens = self.unpooled(texts)
        mask = tokens["attention_mask"].unsqueeze(2)
        return (states * mask).sum(1) / mask.sum(1)

    def unpooled(self, texts: Sequence[str]) -> tuple[Tensor, Any]:
        """The last tokens, and the model's input."""
        tokens = self.tokenizer(
            list(texts), padding=True, truncation=True, max_length=16, return_tensors="pt"
        )
        return self.model(**tokens).last_hidden_state, dict(tokens)


class ImageEncoder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.is_convnet = name.startswith("timm/")
        if self.is_convnet:
            self.model = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0)
        else:
            self.model = AutoModel.from_pretrained(name)

    def forward(self, images: Tensor) -> Tensor:
        pixels = _pixels(images)
        return self.model(pixels) if self.is_convnet else self.model(pixels).pooler_output

    def unpooled(self, images: Tensor) -> tuple[Tensor, Any]:
        """The last maps or tokens, and the model's input."""
        pixels = _pixels(images)
        if self.is_convnet:
            return self.model.forward_features(pixels), pixels
        return self.model(pixels).last_hidden_state, pixels


def _pixels(images: Tensor) -> Tensor:
    return F.interpolate((images - 0.45) / 0.225, 56, mode="bilinear").expand(-1, 3, -1, -1)


def load(encoder: str) -> nn.Module:
    return TextEncoder(TEXT[encoder]) if encoder in TEXT else ImageEncoder(IMAGES[encoder])


def encode(encoder: nn.Module, inputs: Tensor | Sequence[str]) -> Tensor:
    """In bf16-mixed precision, as most fine-tunes run."""
    with torch.autocast("cpu", torch.bfloat16):
        return torch.cat([encoder(inputs[i : i + 64]) for i in range(0, len(inputs), 64)]).float()
