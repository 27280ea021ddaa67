"""The Plan: what is measured, on which sets, and by which routes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from uniformity_monitor._core.errors import SetupError, is_out_of_memory
from uniformity_monitor._data.batch import Batch
from uniformity_monitor._embed.embedder import Embedder, RoutedLayer, SecondView, truncated_names
from uniformity_monitor._embed.keys import FIRST, Keys
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._embed.step_routes import StepRoutes
from uniformity_monitor._settings import Settings


@dataclass(frozen=True)
class SetPlan:
    """How one evaluation set is embedded and logged."""

    key_suffix: str
    """What its logged keys add to a layer's name."""
    is_measured: bool = False
    """Whether the routes have been tried on it."""
    second_view: SecondView = "given"
    spare: Batch | None = None
    contents: str = ""
    """In words, its views, labels and groups."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`make_plan` makes one from the previous one. The first has only settings, and no routes."""

    settings: Settings
    suffix: str = ""
    """What is added to the layers' names if another monitor of the run has taken them."""
    matryoshka_width: int | None = None
    sets: Mapping[str, SetPlan] = field(default_factory=lambda: {FIRST: SetPlan("")})
    first_set_name: str = ""
    """The name that the user gave the first set, if any."""
    layers: Mapping[str, Layer] = field(default_factory=dict)
    """The likeliest place for each name, whether or not a route reaches it."""
    routed: Mapping[str, RoutedLayer] = field(default_factory=dict)
    autocast: torch.dtype | None = None
    sample: Batch | None = None
    """A few samples of the first set, on the host."""

    traced: StepRoutes = field(default_factory=StepRoutes)
    """What the traced training step has shown."""
    batch_size: int = 0
    """The samples in a training batch, if one has been traced."""
    rows_per_batch: int = 0
    """The same, counting each view."""
    mismatches: Mapping[str, str] = field(default_factory=dict)
    """For each layer, how the held-out inputs differ from those that its route was verified on."""
    agreement: Mapping[str, bool | None] = field(default_factory=dict)
    """For each layer that the user's own loop supplies, whether its route gives the same values."""

    unreached: SetupError | None = None
    """Why a layer has no route. Its output may still be read from the user's own loops."""
    error: Exception | None = None
    """Why nothing at all can be measured."""

    @cached_property
    def keys(self) -> Keys:
        return Keys(
            self.settings,
            self.suffix,
            {key: each.key_suffix for key, each in self.sets.items()},
            self.first_set_name,
            truncated_names(self.routed, self.matryoshka_width),
            self.unverified,
        )

    @property
    def unverified(self) -> list[str]:
        """The layers whose own pass is not judged. With `forward=`, every layer is judged."""
        names = [] if self.settings.forward else self.settings.layers
        return [name for name in names if self.verified(name) is False]

    @property
    def passes(self) -> int:
        """How often a check runs the model on each sample of the first set."""
        second_view = self.sets[FIRST].second_view
        if callable(self.settings.augment) or second_view == "dropout":
            return 3
        if self.sample is None or second_view != "given":
            return 1
        return len(self.sample.views) + len(self.sample.rivals)

    @property
    def missing_route(self) -> SetupError | None:
        """Why a layer has no route, unless training's own outputs can be judged in its place."""
        rest = self.settings.layers.keys() - self.routed.keys()
        located = [self.traced.located.get(name) for name in rest]
        is_covered = all(each and each.verified is not None for each in located)
        return None if is_covered and not self.settings.forward else self.unreached

    @property
    def fatal_error(self) -> Exception | None:
        """The `error`, unless memory ran out, which is worth another try at each check."""
        return None if self.error and is_out_of_memory(self.error) else self.error

    def verified(self, name: str) -> bool | None:
        """Return whether the layer's values are training's, or None if that is not known."""
        located, agrees = self.traced.located.get(name), self.agreement.get(name, True)
        own = located.verified if located else None
        if self.mismatches.get(name):
            own = False
        if agrees:
            return own
        # A loop that departs from a wrong route may well be right.
        return False if own and agrees is False else None

    def failed(self, error: Exception) -> "Plan":
        """Return a plan with no routes, whose every check is lost to this error."""
        return replace(self, routed={}, error=error)

    def embedder(self, runner: Runner, set_key: str = FIRST) -> Embedder:
        """Return the Embedder for one of the sets."""
        own = self.sets[set_key]
        runner = replace(runner, autocast=self.autocast)
        return Embedder(runner, self.routed, own.second_view, own.spare)
