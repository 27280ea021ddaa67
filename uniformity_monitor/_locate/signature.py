"""Summarise how a traced step computes the watched tensors, without running the model.

Two steps with the same signature have the same routes, whatever the shapes of their batches.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from torch import Tensor

from uniformity_monitor._embed.traced import TracedStep
from uniformity_monitor._locate.further import identity_of, trained_sources
from uniformity_monitor._locate.layer_targets import resolve_layers
from uniformity_monitor._locate.slicing import calls_to_inline
from uniformity_monitor._locate.trace import Call, Node, Trace, Value, ancestors
from uniformity_monitor._settings import Settings
from uniformity_monitor._torch._compat import is_ordinary
from uniformity_monitor._torch.containers import named_parts

_MAX_READ_CONSTANT = 64
_PLAIN = (int, float, str, slice, range)


@dataclass(frozen=True)
class Signature:
    structure: tuple[object, ...]
    """The tensors that would be watched, and the calls and operations on the way to them."""
    arguments: tuple[object, ...]
    floats: tuple[float, ...]
    input_floats: tuple[float, ...]
    """Those of the `floats` that are applied to the inputs, as an augmentation's would be."""
    draws_in_python: bool = field(compare=False)
    trains_every_layer: bool = field(compare=False)
    """Whether the step trains all the tensors that are watched now."""

    def could_be_chance(self, earlier: "Signature") -> bool:
        """Return whether a random draw, or another task, could explain a difference."""
        if self.structure != earlier.structure or not self.trains_every_layer:
            return True
        is_drawn = self.draws_in_python and self.floats != earlier.floats
        return is_drawn or self.input_floats != earlier.input_floats


def are_steady(steps: Sequence[Signature]) -> bool:
    """Return whether the steps have one structure, and numbers that a schedule could give."""
    if len({(each.structure, len(each.floats)) for each in steps}) > 1:
        return False
    for numbers in zip(*(each.floats for each in steps), strict=True):
        rises = [after > before for before, after in pairwise(numbers) if after != before]
        if sum(a != b for a, b in pairwise(rises)) > 1:
            return False
    return True


def signature_of(trace: Trace, settings: Settings, traced: TracedStep) -> Signature:
    """Return the step's calls and operations up to the layers, inlined as in `traced`."""
    resolved = resolve_layers(trace, settings.layers, settings, traced.first_source)
    targets = [*(options[0] for options in resolved.targets.values()), *resolved.further]
    values = ancestors(target.value for target in targets)
    inlined, sites = calls_to_inline(values), traced.inlined_sites
    steps: dict[Node | Call, Value] = {}
    for value in values:
        if (node := value.node) is None:
            continue
        whole = (call for call in node.calls() if call not in inlined and call.site not in sites)
        if (call := next(whole, None)) or not _is_augmentation(value, trace):
            steps[call or node] = value
    constants = {step: _constants(step) for step in steps}
    floats = {s: [c for c in own if isinstance(c, float)] for s, own in constants.items()}
    names = (step.site if isinstance(step, Call) else step.name for step in steps)
    watched = {each.source for each in traced.located.values() if each.trains and each.source}
    return Signature(
        structure=(*((t.layer.name, identity_of(t)) for t in targets), *names),
        arguments=tuple(map(repr, constants.values())),
        floats=tuple(number for own in floats.values() for number in own),
        input_floats=tuple(n for s, own in floats.items() if _is_an_input(steps[s]) for n in own),
        draws_in_python=trace.first_python_draw < math.inf,
        trains_every_layer=watched <= trained_sources(trace),
    )


def _is_an_input(value: Value) -> bool:
    return value.from_samples and not value.is_encoded


def _is_augmentation(value: Value, trace: Trace) -> bool:
    """Return whether the value may depend on a random draw, and is left out of a route."""
    is_drawn = value.is_random or trace.first_python_draw < math.inf
    return value.is_noise or (_is_an_input(value) and is_drawn)


def _constants(step: Node | Call) -> list[Any]:
    """Return the arguments that a route keeps as they were traced."""
    parts = named_parts(step.arguments, lambda part: isinstance(part, (Value, *_PLAIN)))
    return [each for part in parts.values() for each in _contents(part)]


def _contents(part: Any) -> list[Any]:
    if isinstance(part, slice):
        return [end for end in (part.start, part.stop, part.step) if isinstance(end, int)]
    if not isinstance(part, Value):
        return [part]
    held = part.contents
    if part.is_input or part.weight_name or part.from_weights or not isinstance(held, Tensor):
        return [None]
    is_small = is_ordinary(held) and held.numel() <= _MAX_READ_CONSTANT
    return held.flatten().tolist() if is_small else [f"the tensor {id(held)}"]
