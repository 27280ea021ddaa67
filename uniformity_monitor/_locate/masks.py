"""Find random masks, which a check leaves out so that it measures whole inputs.

The trace shows torch's own random draws. A mask that is drawn with `random` or NumPy looks like a
constant, so it is recognised by how it is built and by what it contains. One that the loader has
drawn is recognised by the learnt token that it puts in.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uniformity_monitor._locate.trace import (
    Call,
    Node,
    Trace,
    Value,
    ancestors,
    inputs_of,
    is_value,
)
from uniformity_monitor._torch import roles
from uniformity_monitor._torch._compat import is_ordinary
from uniformity_monitor._torch.containers import is_texts, map_parts, named_parts, part_at

PADDING_WORDS = frozenset({"pad", "padding", "attention", "attn", "pixel", "valid"})

_GAP_WORDS = frozenset({"missing", "observed", "present", "available", "nan"})
"""A mask of gaps in the data is a part of the sample, whatever fills the gaps."""
_FROM_PYTHON = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "setitem", "fill"})


def mark_python_masks(trace: Trace, device: torch.device) -> None:
    """Mark as random the masks that Python code or the loader drew, and all that they lead to."""
    attributes = {id(part) for module in trace.modules.values() for part in vars(module).values()}
    drawn: list[Value] = []
    for value, time in _per_sample_constants(trace).items():
        written = [each for each in ancestors([value]) if _is_from_python(each, attributes)]
        if written and _is_drawn(value, time, trace, device):
            drawn += written
    for value in trace.descendants([*drawn, *_loaded_masks(trace)]):
        value.mark_as_random()


def calls_requiring_a_mask(values: Collection[Value]) -> frozenset[Call]:
    """Return the calls whose random mask has no default. Only inlining them leaves it out."""
    on_the_way = {call for value in values if value.node for call in value.node.calls()}
    return frozenset(
        call
        for call in on_the_way
        for name, value in call.inputs.items()
        if not call.is_leaf_module and name not in call.optional
        if value in values and _is_a_random_mask(value)
    )


def _loaded_masks(trace: Trace) -> list[Value]:
    """Return the optional inputs that say which tokens a learnt one replaces."""
    masks = set()
    for node in filter(_places_a_learnt_token, trace.nodes):
        deciding = [v for v in node.inputs if v.from_samples and not v.is_encoded and v.ndim > 1]
        masks |= {each for value in deciding for each in inputs_of(value)}
    encoded = {v for n in trace.nodes if n.weight_shape for v in n.inputs if not v.is_encoded}
    return [v for v in masks - set(ancestors(encoded)) if _is_an_optional_mask(v, trace)]


def _places_a_learnt_token(node: Node) -> bool:
    if node.name not in ("setitem", "where", "mul"):
        return False
    weights = (v for v in node.inputs if v.from_weights and not v.from_samples)
    origins = [each for each in ancestors(weights) if each.node is None and each.from_weights]
    return len(origins) == 1 and origins[0].size == max(origins[0].shape, default=0) > 1


def _is_an_optional_mask(value: Value, trace: Trace) -> bool:
    taken = [(c, n) for c in trace.calls_taking(value) for n, v in c.inputs.items() if v is value]
    words = roles.words(" ".join([value.key, *(name for _, name in taken)]))
    is_optional = any(name in call.optional for call, name in taken)
    is_binary = value.dtype == torch.bool or (not value.is_float and "mask" in words)
    return is_optional and is_binary and not words & (PADDING_WORDS | _GAP_WORDS)


def _is_a_random_mask(value: Value) -> bool:
    """Return whether the value hides tokens, unlike Gaussian noise or diffusion time steps."""
    if not value.is_noise or value.from_weights or value.ndim < 2:
        return False
    by_token = (v for v in ancestors([value]) if v.is_random and v.ndim and v.size > v.shape[0])
    return any(
        not v.is_float or v.node is None or v.node.name in _FROM_PYTHON | {"bernoulli"}
        for v in by_token
    )


def _per_sample_constants(trace: Trace) -> dict[Value, int]:
    """Return the constants that enter a network with a row per sample, and when they enter."""
    before_a_matrix = set(
        ancestors(node.outputs[0] for node in trace.nodes if node.weight_shape is not None)
    )
    uses = [(call.start, list(call.inputs.values())) for call in trace.calls]
    uses += [(node.time, node.inputs) for node in trace.nodes]
    found: dict[Value, int] = {}
    for time, operands in sorted(uses, key=lambda use: use[0]):
        samples = (
            each for each in operands if each.from_samples and not _has_untraced_origin(each, trace)
        )
        rows = {each.shape[0] for each in samples if each.ndim > 1}
        for each in (each for each in operands if each in before_a_matrix and each.ndim > 1):
            is_constant = not (each.from_samples or each.from_weights or each.is_random)
            has_rows = each.shape[0] in rows and each.size > each.shape[0]
            if has_rows and (is_constant or _has_untraced_origin(each, trace)):
                found.setdefault(each, time)
    return found


def _has_untraced_origin(value: Value, trace: Trace) -> bool:
    """Return whether the value counts as an input only because no traced node produced it."""
    return value.is_input and not value.in_batch and trace.batch is not None


def _is_from_python(value: Value, attributes: Collection[int]) -> bool:
    """Return whether Python code filled the tensor in this step, as `torch.from_numpy` does."""
    if value.node:
        return value.ndim > 0 and value.node.name in _FROM_PYTHON
    return value.ndim > 0 and value.weight_name is None and id(value.contents) not in attributes


def _is_drawn(value: Value, time: int, trace: Trace, device: torch.device) -> bool:
    names = [n for c in trace.calls_taking(value) for n, each in c.inputs.items() if each is value]
    words = roles.words(" ".join(names))
    if words & PADDING_WORDS or _may_know_lengths(time, trace):
        return False
    mask = _recomputed(value, device)
    may_be_indices = not (value.is_float or value.is_input)
    if mask is None or not (may_be_indices or ((mask == 0) | (mask == 1)).all()):
        return False
    has_drawn = trace.first_python_draw <= time
    if (mask == mask[:1]).all():
        return has_drawn and "mask" in words
    if mask.ndim == 2 and mask.shape[0] == mask.shape[1]:
        # This may be an adjacency matrix, or a causal mask, which is constant along its diagonals.
        return has_drawn and not torch.equal(mask[1:, 1:], mask[:-1, :-1])
    # Only a random draw can treat samples differently without seeing them. This also finds the
    # draws of a private generator. Texts, however, may have been tokenised untraced.
    return has_drawn or not named_parts(trace.batch, is_texts)


def _may_know_lengths(time: int, trace: Trace) -> bool:
    """Return whether Python code had read the samples, and so could have built a padding mask."""

    def is_numbers(part: Any) -> bool:
        is_a_list = isinstance(part, list | tuple) and bool(part) and isinstance(part[0], int)
        return is_a_list or isinstance(part, np.ndarray)

    return (
        any(each.time < time for each in trace.numbers)
        or any(when < time and read.ndim for when, read in trace.reads)
        or bool(named_parts(trace.batch, is_numbers))
    )


def _recomputed(value: Value, device: torch.device) -> Tensor | None:
    """Recompute a constant from its nodes, since the trace does not hold its contents."""
    made: dict[Value, Tensor] = {}

    def operand(each: Value) -> Tensor:
        if each in made:
            return made[each]
        # This operand only supplies a shape and a dtype, as in `x.new_zeros(size)`.
        return torch.zeros((), dtype=each.dtype, device=device).expand(each.shape)

    for each in ancestors([value]):
        if each.node is None:
            made[each] = each.contents.detach().clone()
            continue
        if each.node.function is None:
            return None
        try:
            args, kwargs = map_parts(operand, each.node.arguments, is_value)
            result = each.node.function(*args, **kwargs)
        except RuntimeError:
            # Such an operand was a nested tensor, or was on another device.
            return None
        made[each] = part_at(args[0] if each.node.name == "setitem" else result, each.key)
    return made[value] if is_ordinary(made[value]) else None
