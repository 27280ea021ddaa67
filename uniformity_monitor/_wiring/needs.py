"""Measure what a loss asks of the embeddings, so that the rules expect no more than that."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from uniformity_monitor._core.devices import host_copy
from uniformity_monitor._locate import operations
from uniformity_monitor._locate.loss_probe import or_none
from uniformity_monitor._locate.replay import Replay, Tensors
from uniformity_monitor._locate.trace import Value, ancestors, inputs_of
from uniformity_monitor._wiring.comparison import Comparison, feature_axis_of

_MANY = 128
"""A loss that reads this many columns is taken to need them all, which saves a backward pass."""
_MOST_LOGITS = 2**22
"""More cost too much memory to replay, as a language model's would."""
_NEGLIGIBLE = _ROUNDING = 1e-3
_SHIFT, _SCALE = 5.0, 4.0
_KEEP_LENGTHS = operations.COPIES | operations.ROW_SELECTIONS | operations.JOINS | {"stack"}
_EQUALITIES = frozenset({"eq", "ne", "not_equal"})


@dataclass(frozen=True)
class Needs:
    directions: int
    """How many directions the embeddings need for the loss to be at its lowest."""
    is_supervised: bool = False
    """Whether the loss reads labels or targets that the model does not get."""
    compares: bool = False
    """Whether it compares embeddings with each other, and does not only score a head's output."""
    ignores_mean: bool = False
    ignores_scale: bool = False
    latent_dims: int = 0
    """The width of the code that the step draws from a learnt Gaussian, if it draws one."""


def measure_needs(comparison: Comparison) -> Needs | None:
    """Replay the loss on Gaussian inputs, which show the same whatever state the model is in."""
    graph = comparison.graph
    inputs = sorted(graph.embeddings, key=lambda value: value.number)
    trained = [each for each in inputs if each.has_gradient]
    if not trained:
        return None
    replay = Replay(graph.runner, graph.flow, inputs, graph.losses)
    widths = {each: _width(each) for each in trained}
    compares = bool(comparison.embeddings)
    known = Needs(
        _total(widths),
        is_supervised=not compares and _has_targets(replay),
        compares=compares,
        ignores_scale=not compares and all(map(_is_of_unit_rows, trained)),
        latent_dims=_latent_dims(graph.losses),
    )
    if replay.is_too_large or (not compares and sum(v.size for v in inputs) > _MOST_LOGITS):
        return known
    graph.runner.seed(0)
    rows = {each: _gaussian(each, graph.runner.device) for each in inputs}
    narrow = [each for each in trained if widths[each] < _MANY]
    ranks = or_none(partial(_gradient_ranks, replay, rows, narrow)) if narrow else None
    known = replace(known, directions=_total(widths | (ranks or {})))
    return or_none(partial(_with_invariances, known, comparison, replay, rows)) or known


def _with_invariances(known: Needs, comparison: Comparison, replay: Replay, rows: Tensors) -> Needs:
    # A probe's logits do not take part.
    own = comparison.embeddings or [each for each in rows if each.ndim > 1]
    rows = {**rows, **{each: _stretched(rows[each], each) for each in own}}
    made = replay.run(rows)
    is_unchanged = partial(_is_unchanged, replay, rows, replay.total(made))
    # A normalisation layer with weights sets the mean and the scale that the monitor sees.
    norms = (node for node in comparison.graph.nodes if node.name.endswith("_norm"))
    is_free = not any(v.has_gradient and not v.is_encoded for node in norms for v in node.inputs)
    if is_free and is_unchanged({each: _SCALE * rows[each] for each in own}):
        known = replace(known, ignores_scale=True)
    if not known.compares:
        return known
    if classes := _classes_compared(made):
        known = replace(known, directions=min(known.directions, classes - 1), is_supervised=True)
    shifted = {each: _shifted(rows[each], each) for each in own}
    return replace(known, ignores_mean=is_free and is_unchanged(shifted))


def _gaussian(value: Value, device: torch.device) -> Tensor:
    return torch.randn(value.shape, dtype=torch.float32, device=device)


def _width(value: Value) -> int:
    """Return the numbers that the loss reads of a sample or a token. A map counts as a whole."""
    if value.ndim < 2:
        return 1
    is_a_map = feature_axis_of(value) < value.ndim - 1
    return value.size // value.shape[0] if is_a_map else value.shape[-1]


def _total(directions: dict[Value, int]) -> int:
    """Add up the heads. The views that pass through one head share its directions."""
    by_head: dict[int, int] = {}
    for value, count in directions.items():
        head = value.node.weight_id if value.node else 0
        by_head[head] = max(by_head.get(head, 0), count)
    return sum(by_head.values())


def _gradient_ranks(replay: Replay, rows: Tensors, wanted: list[Value]) -> dict[Value, int]:
    """Return the rank of the loss's gradient at each value, where the batch can show it."""
    leaves = {each: rows[each].clone().requires_grad_() for each in wanted}
    with torch.enable_grad():
        made = replay.run({**rows, **leaves})
        loss = torch.stack([made[each].sum() for each in replay.outputs]).sum()
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    ranks = {}
    for value, gradient in zip(wanted, gradients, strict=True):
        matrix = host_copy(gradient.reshape(-1, _width(value))[: 4 * _MANY]).numpy()
        matrix = matrix[matrix.any(1)]
        values = np.linalg.svd(matrix, compute_uv=False)
        rank = int((values > _NEGLIGIBLE * values.max(initial=0)).sum())
        if 0 < 2 * rank <= len(matrix):
            ranks[value] = rank
    return ranks


def _is_of_unit_rows(output: Value) -> bool:
    """Return whether a head's operand is normalised, as that of prototypes or ArcFace is."""
    operand = next((each for each in output.parents if each.is_encoded), None)
    while operand and operand.node and operand.node.name in _KEEP_LENGTHS:
        operand = next((each for each in operand.parents if each.is_encoded), None)
    if operand is None or operand.node is None:
        return False
    return operand.node.name == "normalize" or (
        operand.node.name in ("div", "truediv")
        and any(v.node and "norm" in v.node.name for v in ancestors(operand.parents[1:], _of_one))
    )


def _of_one(value: Value) -> list[Value]:
    """Follow a divisor back through its clamp or epsilon, while it has one number for each row."""
    return [each for each in value.parents if each.shape == value.shape]


def _latent_dims(losses: list[Value]) -> int:
    for value in ancestors(losses):
        mean = operations.gaussian_mean(value)
        # Noise of a fixed size is an augmentation, and has no prior that sets the code's scale.
        if mean and mean.ndim == 2 and all(each.is_encoded for each in value.parents[:2]):
            return mean.shape[1]
    return 0


def _has_targets(replay: Replay) -> bool:
    given = {each for value in replay.given for each in inputs_of(value)}
    return any(value.is_input and value not in given for value in replay.values)


def _classes_compared(made: Tensors) -> int:
    """Return how many classes the batch has, if the loss pairs the samples of equal labels."""
    nodes = (value.node for value in made if value.node and value.node.name in _EQUALITIES)
    counts = [0]
    for node in (each for each in nodes if len(each.inputs) == 2):
        if all(each.from_samples and not each.is_encoded for each in node.inputs):
            labels = made[node.inputs[0]]
            classes = len(labels.unique())
            is_pairwise = node.outputs[0].size > labels.numel() == max(labels.shape, default=0)
            counts.append(classes if is_pairwise and 2 <= classes <= labels.numel() / 2 else 0)
    return max(counts)


def _stretched(rows: Tensor, value: Value) -> Tensor:
    """Give one direction half the variance. Wide Gaussian rows are all about equally similar."""
    axis, stretched = feature_axis_of(value), rows.clone()
    stretched.select(axis, 0).mul_(math.sqrt(rows.shape[axis]))
    return stretched


def _shifted(rows: Tensor, value: Value) -> Tensor:
    axis = feature_axis_of(value)
    # Normalising each row's entries would remove a shift that is the same in all of them.
    shift = _SHIFT * torch.arange(rows.shape[axis], dtype=rows.dtype, device=rows.device).cos()
    return (rows.movedim(axis, -1) + shift).movedim(-1, axis).contiguous()


def _is_unchanged(replay: Replay, rows: Tensors, loss: float, changed: Tensors) -> bool:
    other = or_none(lambda: replay.total(replay.run({**rows, **changed})))
    return other is not None and loss != 0 and math.isclose(other, loss, rel_tol=_ROUNDING)
