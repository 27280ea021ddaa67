"""Summarise how a traced step computes the watched tensors, without running the model.

Two steps with the same signature have the same routes, whatever the shapes of their batches.
"""

import math
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from uniformity_monitor._embed.traced import TracedStep
from uniformity_monitor._locate.layer_targets import resolve_layers
from uniformity_monitor._locate.slicing import calls_to_inline
from uniformity_monitor._locate.trace import Call, Node, Trace, Value, ancestors
from uniformity_monitor._settings import Settings
from uniformity_monitor._torch._compat import is_ordinary
from uniformity_monitor._torch.containers import named_parts

_MAX_READ_CONSTANT = 64
_PLAIN = (int, float, str, slice, range)


def signature_of(trace: Trace, settings: Settings, traced: TracedStep) -> Hashable:
    """Return the step's calls and operations up to the layers, inlined as in `traced`."""
    resolved = resolve_layers(trace, settings.layers, settings, traced.first_source)
    targets = [*(options[0] for options in resolved.targets.values()), *resolved.further]
    values = ancestors(target.value for target in targets)
    inlined, sites = calls_to_inline(values), traced.inlined_sites
    steps: dict[Node | Call, None] = {}
    for value in values:
        if (node := value.node) is None:
            continue
        whole = (call for call in node.calls() if call not in inlined and call.site not in sites)
        if (call := next(whole, None)) or not _is_augmentation(value, trace):
            steps[call or node] = None
    return tuple(target.layer for target in targets), tuple(map(_summary, steps))


def _is_augmentation(value: Value, trace: Trace) -> bool:
    """Return whether the value may depend on a random draw, and is left out of a route."""
    is_an_input = value.from_samples and not value.is_encoded
    is_drawn = value.is_random or trace.first_python_draw < math.inf
    return value.is_noise or (is_an_input and is_drawn)


def _summary(step: Node | Call) -> Hashable:
    parts = named_parts(step.arguments, lambda part: isinstance(part, (Value, *_PLAIN)))
    name = step.site if isinstance(step, Call) else step.name
    return name, tuple((key, _contents(part)) for key, part in parts.items())


def _contents(part: Any) -> str:
    """Return the argument as text if a route keeps it as a constant, and otherwise ""."""
    if not isinstance(part, Value):
        return repr(part) if not isinstance(part, slice) else repr(_ends(part))
    held = part.contents
    if part.is_input or part.weight_name or part.from_weights or not isinstance(held, Tensor):
        return ""
    is_small = is_ordinary(held) and held.numel() <= _MAX_READ_CONSTANT
    return repr(held.tolist()) if is_small else f"the tensor {id(held)}"


def _ends(part: slice) -> list[object]:
    return [end if isinstance(end, int) else None for end in (part.start, part.stop, part.step)]
