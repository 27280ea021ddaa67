"""Hold a route to a training step, module by module.

In eval mode, dropout and BatchNorm make every output differ from training's. So a module that is
given training's input is made to return training's output, and any other returns nonsense. The
layer then gets training's input only if each link on the way to it is training's.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._capture import roles
from uniformity_monitor._capture.containers import map_tensors, named_tensors, root_of
from uniformity_monitor._capture.step import likeness
from uniformity_monitor._capture.step.observer import named_arguments, sites
from uniformity_monitor._capture.step.trace import Call, has_weights, main_name
from uniformity_monitor._capture.step.wiring import Wiring
from uniformity_monitor._capture.taps import replaced_method
from uniformity_monitor._capture.views import mask_of

_NONSENSE = 100.0
_PADDING_WORDS = {"attention", "padding", "lengths"}


@dataclass
class Outcome:
    matches: bool | None = None
    """None until the route has reached the layer."""
    parting: str = ""
    """Where the route first left training's way, in words."""
    entry: Call | None = None
    """The first call with weights that the route shares with training."""


class Replay:
    """One run of a route on the step's first rows."""

    def __init__(self, wiring: Wiring) -> None:
        self.outcome = Outcome()
        self._wiring, self._trace, self._anchor = wiring, wiring.trace, wiring.anchor
        self._callers: list[tuple[str, str]] = []
        self._ran: set[str] | None = None
        """Inside a module that is compared as a whole, the parts that have run."""
        self._exact = True
        """Whether every output so far could be replaced with training's."""

    @contextmanager
    def taps(self) -> Iterator[None]:
        with ExitStack() as stack:
            for site in sites(self._trace.modules, self._trace.opened):
                module = self._trace.modules[site[0]]
                original = getattr(module, site[1])
                tap = partial(self._around, site, original)
                update_wrapper(tap, original, updated=())
                stack.enter_context(replaced_method(module, site[1], tap))
            yield

    def _around(
        self, site: tuple[str, str], original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._ran is not None or self.outcome.matches is not None:
            if self._ran is not None:
                self._ran.add(site[0])
            return original(*args, **kwargs)
        recorded = [call for call in self._trace.calls if call.site == site and call.detailed]
        if self._is_transparent(site, recorded):
            self._callers.append(site)
            try:
                return original(*args, **kwargs)
            finally:
                self._callers.pop()
        module = self._trace.modules[site[0]]
        given = {name: value for name, value, *_ in named_arguments(module, site[1], args, kwargs)}
        weighty = self._trace.has_weights(recorded[0]) if recorded else has_weights(module)
        twin = self._twin(site, recorded, given, weighty=weighty)
        self._ran = set()
        try:
            output = original(*args, **kwargs)
        finally:
            ran, self._ran = self._ran, None
        if twin and not self._runs_the_same_parts(twin, ran):
            self._part(f"{_name(site)} runs other modules in eval mode than in training")
            twin = None
        if twin and weighty:
            self.outcome.entry = self.outcome.entry or twin
        if site == self._anchor.site:
            self.outcome.matches = twin is not None
        return self._forced(output, twin) if twin else _spoilt(output) if weighty else output

    def _is_transparent(self, site: tuple[str, str], recorded: list[Call]) -> bool:
        """Whether to follow the calls inside it, and not compare it as a whole."""
        path = site[0]
        if site == self._anchor.site:
            return False
        if recorded:
            holds_the_layer = roles.is_within(self._anchor.path, path)
            return holds_the_layer and any(call.children for call in recorded)
        return any(roles.is_within(call.path, path) for call in self._trace.calls if call.detailed)

    def _twin(
        self,
        site: tuple[str, str],
        recorded: list[Call],
        given: dict[str, Any],
        *,
        weighty: bool,
    ) -> Call | None:
        """Training's call of the same method on the same input."""
        wiring, anchor = self._wiring, self._anchor
        inputs = {k: t for n, v in given.items() for k, t in named_tensors(v, n, depth=2).items()}
        calls = [call for call in recorded if call.main_input and not wiring.is_shadow(call)]
        if site == anchor.site:
            calls = [call for call in calls if call.trains == anchor.trains]
        ours = inputs.get(main_name(list(inputs)) or "")
        if ours is None or not calls:
            self._part(f"training does not run {_name(site)} on the way" if weighty else "")
            return None
        calls.sort(key=lambda call: call.trains != anchor.trains)
        twin = next((call for call in calls if self._is_equal(ours, call)), None)
        difference = "" if twin else self._difference(ours, calls[0])
        twin = twin or calls[0]
        missing = self._missing_mask(twin, inputs) or _missing_learnt(twin, given)
        if difference:
            self._part(f"the input of {_name(site)} {difference}" if weighty else "")
        elif missing:
            self._part(f"training gives {_name(site)} `{missing}`, and the monitor does not")
        return None if difference or missing else twin

    def _is_equal(self, ours: Tensor, call: Call) -> bool:
        # Training may have interleaved its views, which leaves only the first row in place.
        first_only = self._wiring.is_entry(call) and not ours.is_nested
        probe = call.main_input
        return (
            probe is not None
            and likeness.distance(ours[:1] if first_only else ours, probe.rows) <= 1
        )

    def _difference(self, ours: Tensor, call: Call) -> str:
        """How an input that is not training's differs, unless chance could explain it."""
        probe = call.main_input
        assert probe is not None
        if gap := likeness.gap(ours, probe):
            return gap
        at_entry = self._wiring.is_entry(call) and self.outcome.entry is None
        same_code = call.parent is not None and [call.parent.site] == self._callers[-1:]
        own = likeness.moments_of(ours)
        if own is None or probe.moments is None:
            return ""
        if at_entry and ours.ndim > 3 and ours.shape[1:] != probe.shape[1:]:
            return f"has size {list(probe.shape[1:])} in training and {list(ours.shape[1:])} here"
        if at_entry and likeness.is_function_of(ours, probe.rows):
            return likeness.describe(probe.moments[:, : len(ours)], own)
        if at_entry or same_code or not self._exact:
            return ""
        error = likeness.distance(ours, probe.rows) == torch.inf
        shapes = f"has shape {list(probe.shape)} in training and {list(ours.shape)} here"
        return shapes if error else f"has other values; it {likeness.describe(probe.moments, own)}"

    def _missing_mask(self, call: Call, inputs: dict[str, Tensor]) -> str:
        mask = mask_of(self._wiring.view)
        for name, probe in call.inputs.items():
            is_ours = mask is not None and likeness.distance(mask, probe.rows) <= 1
            # A decorator may know the same dict of features by another name.
            given = name in inputs or ("[" in name and _inner(name) in map(_inner, inputs))
            if not given and (is_ours or roles.words(name) & _PADDING_WORDS):
                return name
        return ""

    def _runs_the_same_parts(self, call: Call, ran: set[str]) -> bool:
        """Most, and not all: training may drop layers, or run a teacher beside the student."""
        leaves = [c for c in call.descendants() if not c.children and self._trace.has_weights(c)]
        trained = {c.path for c in leaves if c.trains or not call.trains}
        # In eval mode a fused kernel may stand in for all the parts of a module.
        ends = {p for p in ran if not any(o.startswith(f"{p}.") for o in ran)} or {call.path}
        shared = [path for path in trained if any(roles.is_within(path, end) for end in ends)]
        return 2 * len(shared) >= len(trained)

    def _forced(self, output: Any, call: Call) -> Any:
        replacements = {}
        for name, tensor in named_tensors(output, depth=1).items():
            rows = call.outputs[name].rows if name in call.outputs else None
            if rows is None or tensor.is_nested or rows.shape[1:] != tensor.shape[1:]:
                self._exact = self._exact and not (name in call.outputs and tensor.ndim > 1)
            elif tensor.is_floating_point():
                rows = rows[: len(tensor)].to(tensor)
                self._exact = self._exact and len(rows) == len(tensor)
                replacements[id(tensor)] = torch.cat([rows, tensor[len(rows) :]])
        return map_tensors(lambda tensor: replacements.get(id(tensor), tensor), output)

    def _part(self, where: str) -> None:
        self.outcome.parting = self.outcome.parting or where


def _missing_learnt(call: Call, given: dict[str, Any]) -> str:
    """A learnt argument beside the samples, without which the module computes something else."""
    main = root_of(call.main_name or "")
    wanted = (a.name for a in call.arguments if a.learnt and a.optional and a.name != main)
    return next((name for name in wanted if given.get(name) is None), "")


def _inner(name: str) -> str:
    return name.partition("[")[2]


def _spoilt(output: Any) -> Any:
    return map_tensors(
        lambda t: torch.full_like(t, _NONSENSE) if t.is_floating_point() else t, output
    )


def _name(site: tuple[str, str]) -> str:
    path, method = site
    return (
        f"`{path or 'the model'}`"
        if method == "forward"
        else f"`{path}.{method}`".replace("`.", "`")
    )
