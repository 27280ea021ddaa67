"""From whatever a layer returns to one row a sample."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._base.errors import SetupError
from uniformity_monitor._capture.containers import outline
from uniformity_monitor._capture.layers import Layer

Pool = str | Callable[[Any], Tensor]

POOLS = ("mean", "max", "cls", "flatten")

_EMBEDDING_KEYS = (
    *("z", "projection", "projections", "proj", "embedding", "embeddings", "emb"),
    *("pooler_output", "last_hidden_state", "features", "feats", "out", "output"),
)


def to_rows(output: Any, layer: Layer, pool: Pool) -> tuple[Tensor, str]:
    """The N×d embeddings in a layer's output, and in words how they were taken from it."""
    if callable(pool):
        rows, notes = pool(output if layer.item is None else pick(output, layer)[0]), ["pool="]
    else:
        tensor, picked = pick(output, layer, pool)
        rows, pooled = pool_rows(tensor, pool)
        notes = [picked, pooled]
    if not (isinstance(rows, Tensor) and rows.ndim == 2 and rows.is_floating_point()):
        raise SetupError(
            f"{layer} gives {outline(rows)}, not floating-point embeddings. Set layers= to "
            "another module, or pool= to a function from its output to an N×d tensor."
        )
    return rows, ", ".join(filter(None, notes))


def pick(output: Any, layer: Layer, pool: str = "mean") -> tuple[Any, str]:
    """One entry of a tuple or dict: the one asked for, or the one that holds embeddings."""
    if isinstance(output, Mapping):
        entries = {str(key): value for key, value in output.items()}
    elif isinstance(output, list | tuple):
        entries = {str(index): value for index, value in enumerate(output)}
    else:
        entries = {}
    if layer.item is not None:
        if layer.item not in entries:
            raise SetupError(
                f"`{layer.path}` returns {outline(output)}, which has no item {layer.item}. "
                "Correct the brackets in layers=."
            )
        return entries[layer.item], ""
    keys = [key for key, value in entries.items() if isinstance(value, Tensor) and value.ndim > 1]
    if isinstance(output, Mapping) and len(keys) > 1:
        # Whoever names a pooling means the tokens, not the model's own pooled output.
        wanted = _EMBEDDING_KEYS if pool == "mean" else ("last_hidden_state", *_EMBEDDING_KEYS)
        known = [key for key in wanted if key in keys]
        if not known:
            raise SetupError(
                f"`{layer.path}` returns several tensors: {outline(output)}. "
                f'Choose with layers="{layer.path}[{keys[0]}]".'
            )
        keys = known
    return (entries[keys[0]], f"item {keys[0]}") if keys else (output, "")


def pool_rows(tensor: Any, pool: str) -> tuple[Any, str]:
    """Tokens (N, T, d) or maps (N, d, H, W, ...) as N×d."""
    if not isinstance(tensor, Tensor) or tensor.ndim < 3 or not tensor.is_floating_point():
        return tensor, ""
    # A last axis of length 1 is a pooled one-dimensional map, not tokens of width 1.
    are_tokens = tensor.ndim == 3 and tensor.shape[2] > 1
    tokens = tensor if are_tokens else tensor.flatten(2).transpose(1, 2)
    if pool == "flatten" or tokens.shape[1] == 1:
        return tensor.flatten(1), "flattened"
    what = f"{tokens.shape[1]} {'tokens' if are_tokens else 'positions'}"
    if pool == "cls":
        return tokens[:, 0], f"first of {what}"
    if pool == "max":
        return tokens.amax(1), f"max over {what}"
    precise = torch.promote_types(tensor.dtype, torch.float32)
    return tokens.mean(1, dtype=precise), f"mean over {what}"
