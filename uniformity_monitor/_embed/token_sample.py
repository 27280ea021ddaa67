"""Take a few tokens, patches or nodes of each sample, before they are pooled."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._data.views import count_rows, texts_per_sample
from uniformity_monitor._embed import outputs
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._measure.parts.tokens import PLACES
from uniformity_monitor._settings import Pool

_TEXT_STRIDE = 3
"""Texts differ in length, so the positions are fixed: the 2nd real token, the 5th, and so on."""


def sample_tokens(
    output: Any, layer: Layer, pool: Pool | None, view: Any, keep: Any
) -> Tensor | None:
    """Return N×T×d zero-padded tokens of the samples in `keep`, or None if the output is flat."""
    tensor = None
    # The user's `pool=` function may take an output from which no entry could be chosen.
    with suppress(SetupError):
        tensor = outputs.pick(output, layer, None if callable(pool) else pool)[0]
    if not outputs.is_float(tensor) or texts_per_sample(view):
        return None
    tokens = _sampled(outputs.with_features_last(tensor, layer), layer, view, pool == "each")
    return None if tokens is None else outputs.kept_rows(tokens, keep)


def _sampled(tensor: Tensor, layer: Layer, view: Any, is_by_row: bool) -> Tensor | None:
    samples = count_rows(view)
    if outputs.is_by_node(tensor, view):
        return _of_graphs(tensor, view.batch, samples)
    if (packed := outputs.packed_tokens(tensor, view)) is not None:
        ranks = 1 + _TEXT_STRIDE * torch.arange(PLACES, device=tensor.device)
        return outputs.tokens_at(*packed, ranks)
    if tensor.is_nested:
        padded: Tensor = torch.nested.to_padded_tensor(tensor, 0)
        return padded[:, 1::_TEXT_STRIDE][:, :PLACES]
    if layer.arrangement:
        tensor = layer.arrangement.by_sample(tensor, samples)
    if is_by_row and tensor.ndim == 2 and not len(tensor) % samples:
        tensor = torch.unflatten(tensor, 0, (samples, -1))
    if tensor.ndim < 3 or len(tensor) != samples:
        return None
    tokens, what = outputs.as_tokens(tensor)
    if tokens.shape[1] < 2:
        return None
    real = outputs.real_tokens(tokens, view) if what == "token" else None
    return _spread_over(tokens) if real is None else _of_texts(tokens, real)


def _spread_over(tokens: Tensor) -> Tensor:
    """Take central tokens, as the first is often special. An odd stride varies a grid's column."""
    length = tokens.shape[1]
    stride = max((length - 1) // PLACES - 1, 0) | 1
    start = max((length - stride * (PLACES - 1)) // 2, 0)
    return tokens[:, start : start + stride * PLACES : stride]


def _of_texts(tokens: Tensor, real: Tensor) -> Tensor:
    """Take tokens at fixed positions among the real ones. The padding may be on either side."""
    samples, ranks = _text_indices(len(tokens), tokens.device)
    # A text that is too short gets the position after its end, which holds zeros.
    places = torch.searchsorted(real.cumsum(1), ranks)
    return torch.nn.functional.pad(tokens, (0, 0, 0, 1))[samples, places]


@lru_cache(4)
def _text_indices(samples: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the sample indices and token ranks, which are cached to save kernel launches."""
    ranks = 2 + _TEXT_STRIDE * torch.arange(PLACES, device=device)
    return torch.arange(samples, device=device).unsqueeze(1), ranks.repeat(samples, 1)


def _of_graphs(nodes: Tensor, owners: Tensor, graphs: int) -> Tensor:
    """Take evenly spaced nodes of each graph. A graph's nodes must be contiguous."""
    bounds = torch.searchsorted(owners.contiguous(), torch.arange(graphs + 1, device=owners.device))
    starts, sizes = bounds[:-1, None], bounds.diff()[:, None]
    steps = torch.arange(PLACES, device=owners.device)
    places = starts + steps * sizes.clamp_min(PLACES) // PLACES
    return nodes[places.clamp_max(len(nodes) - 1)] * (steps < sizes).unsqueeze(2)
