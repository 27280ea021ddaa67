"""Writes a Tape: knows which Value each live tensor is, and what each operation makes of them."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._locate import operations
from uniformity_monitor._locate.operations import SAME, UNSEEN
from uniformity_monitor._locate.tape import Call, Op, Tape, Value, lineage, values_in
from uniformity_monitor._torch import roles
from uniformity_monitor._torch._compat import base_of, is_ordinary, version_of
from uniformity_monitor._torch.containers import (
    is_graph,
    is_input,
    is_tensor,
    map_parts,
    map_tensors,
    named_inputs,
    named_parts,
    named_tensors,
)

_FARTHEST_UNSEEN = 4096
_LONGEST_MARKED_CHAIN = 4096
"""Autograd frees nodes that Python has touched by recursion, and 40,000 overflow the C stack."""


@dataclass
class _Entry:
    thing: Callable[[], Any]
    value: Value
    version: int | None
    """None for a weight, whose writes are no part of the samples' way."""


class Ledger:
    """It changes no tensor, draws no random number and waits for no device."""

    def __init__(self, model: nn.Module) -> None:
        self.tape = Tape(roles.named_modules(model))
        self.scope: Call | None = None
        self.copied_bytes = 0
        self.clock = count()
        self._entries: dict[int, _Entry] = {}
        self._writers: dict[int, Value] = {}
        self._rows: set[int] = set()
        self._mark = object()
        self._depths: dict[Value, int] = {}
        self._is_too_deep = False
        tensors = chain(model.named_parameters(), model.named_buffers())
        self._weights = {id(tensor): (name, tensor) for name, tensor in tensors}

    def enter_batch(self, batch: Any) -> None:
        if batch is not None:
            self.tape.batch = map_tensors(self._copy, batch)
            self._enter_inputs(batch, self.tape.batch, in_batch=True)

    def is_known(self, part: Any) -> bool:
        return self._entry(part) is not None or id(part) in self._weights or _is_weight(part)

    def frozen(self, arguments: Any, *, from_outside: bool = False) -> Any:
        """The arguments with a Value for each tensor. Those `from_outside` the model are inputs."""
        for part in named_parts(arguments, is_input).values() if from_outside else ():
            is_scalar = is_tensor(part) and not part.ndim
            if not (self.is_known(part) or is_scalar or not getattr(part, "is_leaf", True)):
                self._enter_inputs(part, map_tensors(self._copy, part), in_batch=False)
        return map_parts(self._value_or_itself, arguments, is_input)

    def value_of(self, tensor: Tensor) -> Value:
        entry = self._entry(tensor)
        if entry is None:
            return self._first_seen(tensor)
        value = entry.value
        if entry.version is None:
            return value
        if version_of(tensor) != entry.version:
            writer = self._writers.get(id(base_of(tensor)))
            is_seen = writer is not None and writer.number > value.number
            return self._same(tensor, value, [writer] if writer and is_seen else [])
        node = self._node_of(tensor)
        if node is not None and self._mark not in node.metadata:
            # An autograd Function has returned it, whose forward pass ran without gradients.
            _give_gradients(value)
            return self._same(tensor, value, self._autograd_parents(tensor))
        return value

    def note(self, function: Any, arguments: Any, written: Any, line: tuple[str, int]) -> None:
        """Record an operation. `written` is its result, or the tensor that it wrote to."""
        name, operands = operations.name_of(function), values_in(arguments)
        inputs = operations.data_operands(name, operands) or self._texts()
        op = Op(next(self.clock), name, self.scope, inputs, function, arguments, line)
        if operations.mixes_features(name) and any(each.of_samples for each in inputs):
            self._note_matrix(op)
        for index, (key, tensor) in enumerate(named_tensors(written).items()):
            entry = self._entry(tensor)
            if entry and entry.version is None:
                continue
            if name == "broadcast_tensors":
                op = Op(op.time, name, op.scope, [operands[index]], function, arguments, line)
            if entry and entry.version != version_of(tensor):
                self._writers[id(base_of(tensor))] = self._made(op, key, tensor)
            else:
                self._made(op, key, tensor)
            if name == "requires_grad":
                # Gradients that are gathered here reach the model in a second pass.
                _give_gradients(op.outputs[-1])

    def note_sealed(self, call: Call, output: Any) -> None:
        """Record what a call returned as one operation, since its own went unseen."""
        weights = list(self.tape.modules[call.path].parameters())
        op = Op(next(self.clock), UNSEEN, call, self._seen_in(call))
        if matrices := [each for each in weights if each.ndim > 1]:
            op.matrix, op.owner = tuple(matrices[-1].shape), id(matrices[-1])
            op.is_trained = any(each.requires_grad for each in weights)
        for key, tensor in named_tensors(output).items():
            entry = self._entry(tensor)
            is_a_parts = entry is not None and call.start < entry.value.number
            if entry is None or (is_a_parts and op.matrix is not None):
                self._made(op, key, tensor)

    def _note_matrix(self, op: Op) -> None:
        for each in op.inputs:
            if each.of_weights and not each.of_samples and each.ndim > 1:
                origins = [v for v in lineage([each]) if v.op is None and v.of_weights]
                if not origins:
                    continue
                weight = max(origins, key=lambda origin: origin.size)
                op.is_own = op.scope is not None or weight.weight_name is not None
                op.matrix, op.owner = each.shape, id(weight.held)
                op.is_trained = any(origin.has_gradient for origin in origins)
                return

    def _made(self, op: Op, key: str, tensor: Tensor) -> Value:
        value, inputs = self._new(tensor), op.inputs
        value.op, value.key = op, key
        if not tensor.is_leaf:
            self._depths[value] = 1 + max((self._depths.get(each, 0) for each in inputs), default=0)
            self._is_too_deep |= self._depths[value] > _LONGEST_MARKED_CHAIN
        value.of_samples = any(each.of_samples for each in inputs)
        value.of_weights = op.matrix is not None or any(each.of_weights for each in inputs)
        value.is_encoded = op.matrix is not None or any(each.is_encoded for each in inputs)
        is_drawn = not value.of_samples and op.function is not None and operations.draws(op.name)
        value.is_random = is_drawn or any(each.is_random for each in inputs)
        if not op.outputs:
            self.tape.ops.append(op)
        op.outputs.append(value)
        return value

    def _same(self, tensor: Tensor, value: Value, others: list[Value]) -> Value:
        inputs = [value, *others]
        op = Op(next(self.clock), SAME, self.scope, inputs, first_of, (tuple(inputs), {}))
        return self._made(op, "", tensor)

    def _first_seen(self, tensor: Tensor) -> Value:
        if id(tensor) in self._weights or _is_weight(tensor):
            value = self._new(tensor, is_weight=True)
            value.weight_name = self._weights.get(id(tensor), (None,))[0]
            value.held, value.of_weights = tensor, _is_weight(tensor)
            return value
        if self.scope and self.scope.is_sealed:
            return self._made(
                Op(next(self.clock), UNSEEN, self.scope, self._seen_in(self.scope)), "", tensor
            )
        if not tensor.is_leaf or self._texts():
            parents = self._autograd_parents(tensor) or self._texts()
            return self._made(Op(next(self.clock), UNSEEN, self.scope, parents), "", tensor)
        value = self._new(tensor)
        value.held = tensor
        # Labels, in a loop whose batch is not known.
        is_by_sample = value.ndim > 0 and value.shape[0] in self._rows
        value.is_input = value.of_samples = (
            is_by_sample and self.scope is None and self.tape.batch is None
        )
        return value

    def _enter_inputs(self, data: Any, copies: Any, *, in_batch: bool) -> None:
        copied = named_inputs(copies)
        for key, part in named_inputs(data).items():
            if self._entry(part) is None:
                value = self._new(part)
                value.key, value.held, value.in_batch = key, copied[key], in_batch
                value.is_input = value.of_samples = True
                self._rows.update(value.shape[:1])

    def _new(self, part: Any, *, is_weight: bool = False) -> Value:
        value = Value(next(self.clock))
        if not is_tensor(part):
            self._entries[id(part)] = _Entry(lambda: part, value, None)
            return value
        value.shape = (
            (part.size(0),) + (-1,) * (part.ndim - 1) if part.is_nested else tuple(part.shape)
        )
        value.dtype, value.has_gradient = part.dtype, part.requires_grad
        if is_weight:
            self._entries[id(part)] = _Entry(lambda: part, value, None)
            return value
        self._entries[id(part)] = _Entry(weakref.ref(part), value, version_of(part))
        if (node := self._node_of(part)) is not None:
            node.metadata[self._mark] = weakref.ref(value)
        return value

    def _node_of(self, tensor: Tensor) -> Any:
        return None if self._is_too_deep else tensor.grad_fn

    def _entry(self, part: Any) -> _Entry | None:
        entry = self._entries.get(id(part))
        return entry if entry and entry.thing() is part else None

    def _value_or_itself(self, part: Any) -> Any:
        if is_tensor(part):
            return self.value_of(part)
        entry = self._entry(part)
        return entry.value if entry else part

    def _autograd_parents(self, tensor: Tensor) -> list[Value]:
        """The nearest recorded values, through work that autograd saw and the mode did not."""
        found, seen = [], set[Any]()
        waiting: list[Any] = list(filter(None, [self._node_of(tensor)]))
        while waiting and len(seen) < _FARTHEST_UNSEEN:
            node = waiting.pop()
            if self._mark in node.metadata:
                found.append(node.metadata[self._mark]())
            elif hasattr(node, "variable"):
                found.append(self.value_of(node.variable))
            else:
                after = [each for each, _ in node.next_functions if each and each not in seen]
                seen.update(after)
                waiting += after
        return [value for value in found if value]

    def _seen_in(self, call: Call) -> list[Value]:
        """What went into a sealed call, and what its parts have returned so far."""
        parts = (each for each in reversed(self.tape.calls[-64:]) if each.parent is call)
        return [*call.inputs.values(), *(v for part in parts for v in part.outputs.values())]

    def _texts(self) -> list[Value]:
        """The texts that the running calls were given, from which tensors come out of nowhere."""
        calls = [*self.scope.enclosing(), self.scope] if self.scope else []
        given = (value for call in calls for value in call.inputs.values())
        return [v for v in given if v.dtype is None and v.is_input and not is_graph(v.held)][:1]

    def _copy(self, tensor: Tensor) -> Tensor:
        """The step may write to its inputs."""
        if not is_ordinary(tensor):
            return tensor
        self.copied_bytes += tensor.nbytes
        with torch.no_grad():
            return tensor.detach().clone()


def first_of(*tensors: Tensor) -> Tensor:
    return tensors[0]


def _is_weight(part: Any) -> bool:
    return isinstance(part, nn.Parameter)


def _give_gradients(value: Value) -> None:
    def without_gradients(each: Value) -> Iterable[Value]:
        return (p for p in each.parents if p.is_encoded and p.is_float and not p.has_gradient)

    for each in lineage([value], without_gradients):
        each.has_gradient = True
