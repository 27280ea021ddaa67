"""The pretrained encoders, each from a tensor of tokens or pixels to one row a sample."""

from collections.abc import Sequence

import timm
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from benchmarks.detection.run import IMAGES, TEXT

_TOKENS = 12


class TextEncoder(nn.Module):
    def __init__(self, encoder: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(TEXT[encoder])
        self.model.pooler = None
        # Updating the whole vocabulary would take a third of each step.
        self.model.get_input_embeddings().requires_grad_(False)
        self.width = self.model.config.hidden_size

    def forward(self, tokens: Tensor) -> Tensor:
        # Words are far shorter than definitions, so columns of padding alone are cut off.
        tokens = tokens[:, : int((tokens != 0).sum(1).max())]
        mask = tokens != 0
        states = self.model(input_ids=tokens, attention_mask=mask.long()).last_hidden_state
        return (states * mask.unsqueeze(2)).sum(1) / mask.sum(1, keepdim=True)


class ImageEncoder(nn.Module):
    def __init__(self, encoder: str) -> None:
        super().__init__()
        name = IMAGES[encoder]
        self.is_convnet = name.startswith("timm/")
        if self.is_convnet:
            self.model = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0)
            self.width = self.model.num_features
        else:
            self.model = AutoModel.from_pretrained(name)
            self.model.embeddings.mask_token.requires_grad_(False)
            self.width = self.model.config.hidden_size

    def forward(self, images: Tensor) -> Tensor:
        pixels = F.interpolate((images - 0.45) / 0.225, 42, mode="bilinear").expand(-1, 3, -1, -1)
        return self.model(pixels) if self.is_convnet else self.model(pixels).pooler_output


def tokenise(encoder: str, texts: Sequence[str], longest: int = _TOKENS) -> Tensor:
    """Return rows of equal length, padded with 0."""
    tokens = AutoTokenizer.from_pretrained(TEXT[encoder])(
        list(texts), padding="max_length", truncation=True, max_length=longest, return_tensors="pt"
    )
    return F.pad(tokens["input_ids"], (0, _TOKENS - longest))
