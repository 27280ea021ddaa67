"""See that a teacher follows its student, and that a loss's queue or centre is updated."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor, nn

from uniformity_monitor._wiring.fault import Fault, listed
from uniformity_monitor._wiring.updates import Updates
from uniformity_monitor._wiring.weights import (
    checksums_of,
    described,
    distance,
    is_readable,
    samples_of,
)

Buffer = tuple[str | None, Callable[[], Tensor | None]]
"""A tensor's name in the model, if it has one, and a weak reference to it."""

_VISIBLE = 1e-3
"""Below this distance from the student, a teacher's update could be lost to rounding."""
_ASTRAY, _FAR = 3, 0.1
_AVERAGE = "t.data.lerp_(s.data, 1 - momentum) for each teacher weight t and its student weight s"


class TeacherWatch:
    def __init__(
        self, model: nn.Module, copies: Mapping[int, int], weights: Mapping[int, Tensor]
    ) -> None:
        """`copies` leads from each of the teacher's matrices to the student's, in `weights`."""
        self._model, self._copies, self._weights = model, copies, weights
        self._first = dict(zip(copies, samples_of(weights[key] for key in copies), strict=True))

    def fault(self, updates: Updates, *, is_late: bool) -> tuple[Fault | None, list[int]]:
        """Return a fault if the teacher is still or has gone its own way, and its still weights."""
        weights = dict(self._weights)
        keys = [key for key, twin in self._copies.items() if key in weights and twin in weights]
        if not keys:
            return None, []
        teacher = samples_of(weights[key] for key in keys)
        student = samples_of(weights[self._copies[key]] for key in keys)
        ours, theirs, first = map(
            np.concatenate, (teacher, student, [self._first[k] for k in keys])
        )
        gap, moved, led = distance(ours, theirs), distance(ours, first), distance(theirs, first)
        if gap > _FAR and moved > _ASTRAY * led and updates.optimised.isdisjoint(keys):
            names = listed(described({key: weights[key] for key in keys}, self._model))
            text = (
                f"the teacher, {names}, began as a copy of the student and does not follow it. Its "
                f"weights have moved by {moved:.0%} of their size, and the student's by {led:.0%}"
            )
            remedy = f"To update it, call {_AVERAGE}."
            return Fault("teacher", text, remedy), []
        behind = (
            k for k, a, b in zip(keys, teacher, student, strict=True) if distance(a, b) > _VISIBLE
        )
        still = {key: weights[key] for key in behind if key in updates.still}
        if not (is_late and still):
            return None, []
        text = (
            f"the teacher, {listed(described(still, self._model))}, began as a copy of the "
            f"untrained student, and has not moved in {updates.steps} steps"
        )
        remedy = f"After each step, call {_AVERAGE}."
        return Fault("teacher", text, remedy), list(still)


class BufferWatch:
    def __init__(self, model: nn.Module, buffers: Sequence[Buffer]) -> None:
        self._model, self._buffers = model, buffers
        self._checksums = self._read()

    def fault(self, steps: int) -> Fault | None:
        """Return a fault if none of the buffers has been changed or replaced."""
        if self._read() != self._checksums:
            self._buffers, self._checksums = (), []
        if not self._checksums:
            return None
        names = [f"`{name}`" if name else "a queue or centre" for name, _ in self._buffers]
        return Fault(
            "loss",
            f"only {listed(list(dict.fromkeys(names)))} keeps the loss from being lowest for "
            f"constant embeddings, and it has not changed in {steps} steps",
            "Update the queue or the centre from each batch.",
        )

    def _read(self) -> list[int]:
        own = dict(self._model.named_buffers()) if self._buffers else {}
        tensors = [own.get(name) if name else reference() for name, reference in self._buffers]
        readable = [each for each in tensors if each is not None and is_readable(each)]
        return checksums_of(readable) if len(readable) == len(tensors) else []
