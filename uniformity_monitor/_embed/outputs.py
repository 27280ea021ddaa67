"""Convert whatever a layer returns to rows of embeddings."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor._core.errors import NeedsTraceError, SetupError, blamed_on
from uniformity_monitor._data.views import (
    MASK_KEY,
    count_kept,
    count_rows,
    mask_of,
    node_to_graph,
    packed_starts,
    texts_per_sample,
)
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._settings import Pool
from uniformity_monitor._torch.containers import map_tensors, named_as_dict, outline

_EMBEDDING_KEYS = (
    *("z", "projection", "projections", "proj", "embedding", "embeddings", "emb"),
    *("sentence_embedding", "pooler_output", "last_hidden_state", "features", "feats"),
    *("encoded", "out", "output"),
)
_TOKEN_KEYS = ("last_hidden_state", "token_embeddings")


class Rows(NamedTuple):
    tensor: Tensor
    note: str
    """A description of how the rows were taken from the layer's output."""
    is_by_sample: bool = True
    """Whether each sample has one row. Otherwise each token or node has one."""


def to_rows(
    output: Any, layer: Layer, pool: Pool | None, view: Any = None, keep: Any = slice(None)
) -> Rows:
    """Return the embeddings of the samples in `keep`.

    Without a `pool`, use the pooling that training was seen to use, or else the default.
    """
    if callable(pool):
        given = output if layer.item is None else pick(output, layer)[0]
        with blamed_on("pool"):
            rows, notes = pool(given), ["pool="]
    else:
        tensor, picked = pick(output, layer, pool)
        if texts_per_sample(view) and is_float(tensor):
            tensor, view = _of_first_texts(tensor, view)
        tensor = with_features_last(tensor, layer)
        if (packed := packed_tokens(tensor, view)) is not None:
            tensor, view = _padded_texts(*packed)
        if layer.arrangement and is_float(tensor) and view is not None:
            tensor = layer.arrangement.by_sample(tensor, count_rows(view))
        how = pool or layer.pool or ("each" if is_by_node(tensor, view) else "mean")
        if how == "each" and is_float(tensor) and tensor.ndim > 1:
            rows, what = _each(tensor, view, keep)
            note = ", ".join(filter(None, [picked, f"a row for each {what}"]))
            return Rows(rows, note, is_by_sample=False)
        rows, pooled = pool_rows(tensor, how, view)
        notes = [picked, pooled]
    if not (is_float(rows) and rows.ndim == 2):
        raise SetupError(
            f"{layer} gives {outline(rows)}, not floating-point embeddings. Set layers= to "
            "another module, or pool= to a function from its output to an N×d tensor.",
            about=["layers", "pool", "forward"],
        )
    if view is not None and len(rows) != count_rows(view):
        raise RowCountError(f"gave {len(rows)} rows for {count_rows(view)} samples")
    return Rows(kept_rows(rows, keep), ", ".join(filter(None, notes)))


def with_features_last(tensor: Any, layer: Layer) -> Any:
    """Return the tensor as tokens, if the layer has an unusual feature axis."""
    if layer.feature_axis and is_float(tensor) and tensor.ndim > 2:
        return tensor.movedim(layer.feature_axis, -1).flatten(1, -2)
    return tensor


def to_tokens(output: Any, layer: Layer, view: Any, keep: Any) -> Tensor | None:
    """Return the N×T×d tokens of the samples in `keep` with zeros as padding, if there are any."""
    tokens = pick(output, layer, "each")[0]
    if (packed := packed_tokens(tokens, view)) is not None:
        return kept_rows(_padded_texts(*packed)[0], keep)
    if not is_float(tokens) or tokens.ndim != 3 or tokens.is_nested:
        return None
    # A model may narrow the mask to the tokens that it scores.
    real = real_tokens(tokens, view if mask_of(output) is None else output)
    unpadded: Tensor = tokens if real is None else tokens.masked_fill(~real.unsqueeze(2), 0)
    return kept_rows(unpadded, keep)


def packed_tokens(tensor: Any, view: Any) -> tuple[Tensor, Tensor] | None:
    """Return the T×d tokens and the N+1 bounds of their texts, if these lie end to end."""
    if (starts := packed_starts(view)) is None or not is_float(tensor) or tensor.is_nested:
        return None
    total = view["input_ids"].numel()
    # If each text is one token, a matrix may as well be the pooled rows.
    is_flat = tensor.shape[:-1] == (total,) and total > len(starts)
    if not (is_flat or tensor.shape[:-1] == (1, total)):
        return None
    bounds = torch.nn.functional.pad(devices.moved(starts, tensor.device), (0, 1), value=total)
    return tensor.flatten(0, -2), bounds.long()


def tokens_at(tokens: Tensor, bounds: Tensor, ranks: Tensor) -> Tensor:
    """Return each packed text's tokens at these ranks, with zeros where the text is too short."""
    places = bounds[:-1, None] + ranks
    beyond = places >= bounds[1:, None]
    return tokens[places.clamp_max(len(tokens) - 1)].masked_fill(beyond.unsqueeze(2), 0)


def _padded_texts(tokens: Tensor, bounds: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Return packed texts as padded ones, and a view that holds their mask."""
    lengths = bounds.diff()
    ranks = torch.arange(int(lengths.max()), device=tokens.device)
    return tokens_at(tokens, bounds, ranks), {MASK_KEY: ranks < lengths[:, None]}


def kept_rows(rows: Tensor, keep: slice | list[int]) -> Tensor:
    total = rows.size(0)
    if count_kept(keep, total) < total:
        places = torch.from_numpy(np.arange(total)[keep])
        return rows.index_select(0, devices.moved(places, rows.device))
    # A view, such as that of the first tokens, would keep all of the output in memory.
    return rows.clone() if rows.untyped_storage().nbytes() > rows.nbytes else rows


def _of_first_texts(tensor: Tensor, view: Any) -> tuple[Tensor, Any]:
    samples, texts = count_rows(view), texts_per_sample(view)
    first = map_tensors(lambda part: part[:, 0] if part.ndim == 3 else part, view)
    if len(tensor) == samples * texts:
        return tensor[::texts], first
    return (tensor[:, 0], first) if tensor.ndim > 2 and tensor.shape[1] == texts else (tensor, view)


class RowCountError(RuntimeError):
    """The number of a layer's rows does not match the number of samples."""


def items_of(output: Any) -> dict[str, Any]:
    """Return the entries of a tuple, dict or dataclass, by their keys in `layers=` brackets."""
    by_index = dict(enumerate(output)) if isinstance(output, list | tuple) else {}
    named = named_as_dict(output) if isinstance(named_as_dict(output), dict) else {}
    return {str(key): value for key, value in (by_index | named).items()}


def pick(output: Any, layer: Layer, pool: str | None = None) -> tuple[Any, str]:
    """Return the requested entry of a tuple or dict, or else its embeddings, with a note."""
    if layer.is_picked:
        return output, ""
    items = items_of(output)
    if layer.item is not None:
        if layer.item not in items:
            raise SetupError(
                f"`{layer.path}` returns {outline(output)}, which has no item {layer.item}. "
                "Correct the brackets in layers=."
            )
        return items[layer.item], ""
    keys = [key for key, value in items.items() if is_float(value) and value.ndim > 1]
    if not isinstance(output, list | tuple) and len(keys) > 1:
        # A user who names a pooling means the tokens, not the model's own pooled output.
        wanted = (*_TOKEN_KEYS, *_EMBEDDING_KEYS) if pool else _EMBEDDING_KEYS
        known = [key for key in wanted if key in keys]
        if not known:
            raise NeedsTraceError(
                f"`{layer.path}` returns several tensors: {outline(output)}. "
                "Choose one with brackets in layers=.",
                [f"{layer.path or 'output'}[{key}]" for key in keys],
            )
        keys = known
    return (items[keys[0]], f"item {keys[0]}") if keys else (output, "")


def pool_rows(tensor: Any, pool: str, view: Any = None) -> tuple[Any, str]:
    """Pool tokens (N, T, d), maps (N, d, H, W, ...) or graph nodes to N×d, and describe how."""
    if is_by_node(tensor, view):
        counts = torch.bincount(view.batch, minlength=count_rows(view))
        return _pool_ragged(tensor.split(counts.tolist()), pool, "nodes")
    if not is_float(tensor) or tensor.ndim < 3:
        return tensor, ""
    if tensor.is_nested:
        return _pool_ragged(tensor.unbind(), pool, "tokens")
    tokens, what = as_tokens(tensor)
    if pool == "flatten" or tokens.shape[1] == 1:
        return tensor.flatten(1), "flattened"
    real = real_tokens(tokens, view) if what == "token" else None
    count = f"{tokens.shape[1]} {what}s" if real is None else "the unpadded tokens"
    return _pool_tokens(tokens, pool, real), _WORDS[pool].format(count)


_WORDS = {"cls": "first of {}", "last": "last of {}", "max": "max over {}", "mean": "mean over {}"}


def _pool_tokens(tokens: Tensor, pool: str, real: Tensor | None) -> Tensor:
    precise = torch.promote_types(tokens.dtype, torch.float32)
    if real is None:
        if pool in ("cls", "last"):
            return tokens[:, 0 if pool == "cls" else -1]
        return tokens.amax(1) if pool == "max" else tokens.mean(1, dtype=precise)
    if pool in ("cls", "last"):
        # The padding may be on either side.
        places = real.int().argmax(1) if pool == "cls" else real.cumsum(1).argmax(1)
        return tokens[torch.arange(len(tokens), device=tokens.device), places]
    padding = ~real.unsqueeze(2)
    if pool == "max":
        return tokens.masked_fill(padding, -torch.inf).amax(1)
    total = tokens.masked_fill(padding, 0).sum(1, dtype=precise)
    return total / real.sum(1, keepdim=True).clamp_min(1)


def _pool_ragged(samples: Any, pool: str, what: str) -> tuple[Tensor, str]:
    if pool not in _WORDS:
        raise SetupError(
            f"Samples differ in their number of {what}. Choose another pool=.", about=["pool"]
        )
    rows = [_pool_tokens(sample.unsqueeze(0), pool, None) for sample in samples]
    return torch.cat(rows), _WORDS[pool].format(f"each sample's {what}")


def _each(tensor: Tensor, view: Any, keep: Any) -> tuple[Tensor, str]:
    samples = tensor.size(0) if view is None else count_rows(view)
    kept = torch.zeros(samples, dtype=torch.bool, device=tensor.device)
    kept[keep] = True
    if is_by_node(tensor, view):
        return tensor[kept[view.batch]], "node"
    if tensor.is_nested:
        parts = tensor.unbind()
        return torch.cat([p if k else p[:0] for p, k in zip(parts, kept, strict=True)]), "token"
    if tensor.size(0) % samples:
        raise RowCountError(f"gave {len(tensor)} rows for {samples} samples")
    if tensor.ndim == 2:
        tensor = tensor.unflatten(0, (samples, -1))
    tokens, what = as_tokens(tensor)
    real = real_tokens(tokens, view) if what == "token" else None
    return tokens[kept].flatten(0, 1) if real is None else tokens[real & kept[:, None]], what


def as_tokens(tensor: Tensor) -> tuple[Tensor, str]:
    # A last axis of length 1 is a pooled one-dimensional map, not tokens of width 1.
    if tensor.ndim == 3 and tensor.shape[2] > 1:
        return tensor, "token"
    return tensor.flatten(2).transpose(1, 2), "position"


def real_tokens(tokens: Tensor, view: Any) -> Tensor | None:
    mask = mask_of(view)
    if mask is None or len(mask) != len(tokens):
        return None
    real, length = devices.moved(mask, tokens.device) != 0, tokens.shape[1]
    if length == real.shape[1]:
        return real
    if length > real.shape[1]:
        # Prompts and class tokens come first, and are never padding.
        return torch.nn.functional.pad(real, (length - real.shape[1], 0), value=True)
    # An audio encoder has fewer frames than samples. A frame counts if its last sample is real.
    ends = torch.arange(1, length + 1, device=real.device) * real.shape[1] // length - 1
    return real[:, ends]


def is_by_node(tensor: Any, view: Any) -> bool:
    owners = node_to_graph(view)
    is_matrix = owners is not None and is_float(tensor) and tensor.ndim == 2
    return is_matrix and len(tensor) == len(view.batch) != count_rows(view)


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
