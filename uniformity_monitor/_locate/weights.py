"""Recognise the weights among a trace's values, and the values that gradients pass through."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from uniformity_monitor._locate.trace import Node, Value, ancestors


def is_parameter(part: Any) -> bool:
    return isinstance(part, nn.Parameter)


def weight_updated_to(value: Value, name: str) -> Value | None:
    """Return the weight or buffer `name`, if the value is an update of it from the samples.

    MAML puts such a value in the module by `functional_call`, and a running average by assignment.
    A hypernetwork's output is no update of the weight that it replaces.
    """
    if not value.from_samples:
        return None
    earlier = ancestors([value], lambda v: (p for p in v.parents if p.shape == v.shape))
    return next((each for each in earlier if each.weight_name == name), None)


def with_weight_matrix(node: Node) -> Node:
    """Return the node with a description of its weight matrix, if an operand is one."""
    for each in node.inputs:
        if not each.from_weights or each.from_samples or each.ndim < 2:
            continue
        if origins := [v for v in ancestors([each]) if v.node is None and v.from_weights]:
            weight = max(origins, key=lambda origin: origin.size)
            return replace(
                node,
                weight_shape=each.shape,
                weight_id=id(weight.contents),
                is_in_model=node.scope is not None or weight.weight_name is not None,
                is_trained=any(origin.has_gradient for origin in origins),
            )
    return node


def propagate_gradient(value: Value) -> None:
    def without_gradients(each: Value) -> Iterable[Value]:
        return (p for p in each.parents if p.is_encoded and p.is_float and not p.has_gradient)

    for each in ancestors([value], without_gradients):
        each.mark_as_having_a_gradient()
