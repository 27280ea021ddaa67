"""What was seen of one training step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from uniformity_monitor._capture import roles
from uniformity_monitor._capture.layers import Modules
from uniformity_monitor._capture.views import INPUT_KEYS


@dataclass(eq=False)
class Probe:
    """The little that is kept of one tensor."""

    shape: torch.Size
    dtype: torch.dtype
    computed: bool
    """Whether it depends on something trainable."""
    rows: Tensor | None = None
    """Its first rows."""
    moments: Tensor | None = None
    """The means and the standard deviations of some more rows, 2×n."""
    gradient: Tensor | None = None
    """That of its first rows, once the backward pass has reached it."""


@dataclass(frozen=True)
class Argument:
    name: str
    by_keyword: bool
    optional: bool
    constant: str | None
    """Its value as Python, if it is a flag, a word or one of the model's modules."""
    learnt: bool = False
    """Whether it holds something that training has computed, as a tuned prefix's cache does."""


@dataclass(eq=False)
class Call:
    """One call of a module's method. Tensors are named by the Python that reads them."""

    path: str
    method: str
    parent: Call | None
    start: int
    end: int = 0
    detailed: bool = False
    """Whether its arguments and values were kept. Inside a backbone, only shapes are."""
    arguments: list[Argument] = field(default_factory=list)
    inputs: dict[str, Probe] = field(default_factory=dict)
    outputs: dict[str, Probe] = field(default_factory=dict)
    children: list[Call] = field(default_factory=list)

    @property
    def site(self) -> tuple[str, str]:
        return self.path, self.method

    @property
    def trains(self) -> bool:
        """Whether gradients flowed through what it returned."""
        if self.detailed:
            return any(probe.gradient is not None for probe in self.outputs.values())
        computed = any(probe.computed for probe in self.outputs.values())
        return computed and any(call.trains for call in self.ancestors() if call.detailed)

    @property
    def main_name(self) -> str | None:
        return main_name(list(self.inputs))

    @property
    def main_input(self) -> Probe | None:
        return self.inputs.get(self.main_name or "")

    @property
    def main_output(self) -> Probe | None:
        """What training goes on with. Tokens get a gradient through their own pooled output too."""
        wide = [p for p in self.outputs.values() if len(p.shape) > 1 and p.dtype.is_floating_point]
        return min(wide, key=lambda p: (p.gradient is None, len(p.shape)), default=None)

    def ancestors(self) -> Iterator[Call]:
        call = self.parent
        while call:
            yield call
            call = call.parent

    def descendants(self) -> Iterator[Call]:
        for child in self.children:
            yield child
            yield from child.descendants()


@dataclass(frozen=True)
class Trace:
    modules: Modules
    calls: list[Call]
    """In the order in which they began."""
    opened: set[str]
    """The modules whose parts were followed in detail."""

    def has_weights(self, call: Call) -> bool:
        """Whether the call runs parameters. A method of the model may only prepare the input."""
        if call.method != "forward" and not call.path:
            return any(map(self.has_weights, call.children))
        return has_weights(self.modules[call.path])

    def within(self, path: str) -> list[Call]:
        """The outermost calls of a module, or else of its parts. Those that train come first."""

        def inside(call: Call) -> bool:
            return roles.is_within(call.path, path)

        calls = [c for c in self.calls if inside(c) and not any(map(inside, c.ancestors()))]
        weighty = [call for call in calls if self.has_weights(call)] or calls
        return sorted(weighty, key=lambda call: not call.trains)


def has_weights(module: torch.nn.Module) -> bool:
    # Under FSDP, a module's parameters may be plain attributes.
    return roles.has_parameters(module) or any(
        vars(m).get("weight") is not None for m in module.modules()
    )


def main_name(names: list[str]) -> str | None:
    """Of a call's tensors, the one that holds the samples."""
    endings = (*INPUT_KEYS, *(f"[{key!r}]" for key in INPUT_KEYS), ".x")
    return next((name for name in names if name.endswith(endings)), next(iter(names), None))
