"""The Plan: what is measured, on which sets, by which routes and under which keys."""

import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from uniformity_monitor._core.errors import SetupError, is_out_of_memory
from uniformity_monitor._core.metric_table import ALLOWED_DIMS, BACKBONE, LAYER_ID, WARNS_ONLY
from uniformity_monitor._data.batch import Batch
from uniformity_monitor._embed.embedder import (
    Embedder,
    RoutedLayer,
    SecondView,
    by_route,
    truncated_names,
)
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._embed.traced import TracedStep
from uniformity_monitor._settings import Settings, joint_name

FIRST = ""
"""In a dict of sets, the key of the first one, whose logged keys do not carry its name."""
TRAINING_SUFFIX = "_train"


@dataclass(frozen=True)
class Keys:
    settings: Settings
    suffix: str
    set_suffixes: Mapping[str, str]
    first_set_name: str
    truncated: Mapping[str, str]
    """For each layer with a Matryoshka width, the name that its leading columns are logged as."""
    unverified: Sequence[str]
    further: Sequence[str]
    """The layers that were found beside the projector, unless their values are not training's."""
    found_towers: tuple[str, str] | None

    def of(self, name: str, set_key: str = FIRST) -> str:
        """Return the key for a layer's embeddings of one set."""
        return name + self.suffix + self.set_suffixes[set_key]

    def of_training(self, name: str) -> str:
        """Return the key for the outputs that training itself gives an unverified layer."""
        return name + self.suffix + TRAINING_SUFFIX

    def of_layer(self, name: str) -> list[str]:
        """Return a layer's keys for every set and width."""
        widths = [name, *([self.truncated[name]] if name in self.truncated else [])]
        return [self.of(each, set_key) for set_key in self.set_suffixes for each in widths]

    def origin(self, key: str) -> tuple[list[str], str]:
        """Return the layers and the set that a key's embeddings come from."""
        layers = {name: [name] for name in (*self.settings.layers, *self.further)}
        layers |= {truncated: [name] for name, truncated in self.truncated.items()}
        if pair := self.settings.pair:
            layers[joint_name(pair)] = list(pair)
        for set_key in self.set_suffixes:
            for name, names in layers.items():
                if self.of(name, set_key) == key:
                    return names, set_key
        return [], FIRST

    @cached_property
    def logged(self) -> list[str]:
        return list(dict.fromkeys([*self._of_sets, *map(self.of_training, self.unverified)]))

    @cached_property
    def optional(self) -> set[str]:
        """The keys of further layers that `stop_on_collapse` does not name, which only warn."""
        unnamed = (name for name in self.further if name not in self.settings.stop_on_collapse)
        return {key for name in unnamed for key in self.of_layer(name)}

    def required(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if key not in self.optional]

    @property
    def judged_by_layer(self) -> list[list[str]]:
        return [
            [self.of_training(name)] if name in self.unverified else self.of_layer(name)
            for name in self._judged_names
        ]

    @cached_property
    def judged(self) -> list[str]:
        return [key for keys in self.judged_by_layer for key in keys]

    @cached_property
    def stopping(self) -> list[str]:
        """The keys whose alerts may stop the run: those of the named layers, in the named sets."""
        named = self.settings.stop_on_collapse
        sets = [key for key in self.set_suffixes if (key or self.first_set_name) in named]
        layers = [name for name in self._judged_names if name in named]
        if sets and not self.settings.names_a_layer_to_stop:
            layers = [name for name in self._judged_names if name not in self.further]
        elif BACKBONE in named and not (layers or sets):
            # In a model without a projector, the one layer that is found is the backbone.
            layers = self._judged_names[:1]
        keys = [self.of_training(name) for name in layers if name in self.unverified]
        trusted = [name for name in layers if name not in self.unverified]
        trusted += [self.truncated[name] for name in trusted if name in self.truncated]
        return keys + [self.of(name, key) for key in sets or self.set_suffixes for name in trusted]

    @property
    def towers(self) -> dict[str, tuple[str, str]]:
        """For each set, the key of the pair of towers, with the keys of the two towers."""
        if not (pair := self.settings.pair or self.found_towers):
            return {}
        return {
            self.of(joint_name(pair), key): (self.of(pair[0], key), self.of(pair[1], key))
            for key in self.set_suffixes
        }

    def require_distinct(self) -> None:
        keys = self._of_sets
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            raise SetupError(f"Two things would be logged as {twice}. Rename a layer or a set.")

    @property
    def _of_sets(self) -> list[str]:
        names = *self.settings.logged_names, *self.further
        return [key for name in names for key in self.of_layer(name)]

    @property
    def _judged_names(self) -> list[str]:
        """The names that alerts apply to. The pair of towers is one only if both towers are."""
        has_both = set(self.settings.pair or ()).isdisjoint(self.unverified)
        names = self.settings.logged_names if has_both else self.settings.layers
        return [*names, *self.further]


@dataclass(frozen=True)
class SetPlan:
    """How one evaluation set is embedded and logged."""

    key_suffix: str
    """The suffix that the set's logged keys add to a layer's name."""
    is_measured: bool = False
    """Whether the routes have been tried on the set."""
    second_view: SecondView = "given"
    spare: Batch | None = None
    contents: str = ""
    """A description of the set's views, labels and groups."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a check measures and how. The first plan has only settings; `make_plan` adds routes."""

    settings: Settings
    suffix: str = ""
    """The suffix for the layers' names, if another monitor of the run already uses them."""
    matryoshka_width: int | None = None
    sets: Mapping[str, SetPlan] = field(default_factory=lambda: {FIRST: SetPlan("")})
    first_set_name: str = ""
    """The name that the user gave the first set, if any."""
    layers: Mapping[str, Layer] = field(default_factory=dict)
    """The likeliest layer for each name, whether or not it has a route."""
    routed: Mapping[str, RoutedLayer] = field(default_factory=dict)
    autocast: torch.dtype | None = None
    sample: Batch | None = None
    """A few samples of the first set, on the host."""

    traced: TracedStep = field(default_factory=TracedStep)
    """What the traced training step has shown."""
    batch_size: int = 0
    """The number of samples in a training batch, if one has been traced."""
    rows_per_batch: int = 0
    """The number of samples in a training batch, counting each view separately."""
    mismatches: Mapping[str, str] = field(default_factory=dict)
    """For each layer, how the held-out inputs differ from those that its route was verified on."""
    agreement: Mapping[str, bool | None] = field(default_factory=dict)
    """For each layer that the user's own loop supplies, whether its route gives the same values."""

    unrouted: SetupError | None = None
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
            [name for name in self.further if self._is_trusted(name)],
            self.found_towers,
        )

    @property
    def found_towers(self) -> tuple[str, str] | None:
        """Two found layers whose retrieval of each other is measured. They have no joint key."""
        towers = [self.routed.get(name) for name in self.traced.towers or ()]
        widths = {each.width if each and each.is_by_sample else None for each in towers}
        has_one_view = self.sample is not None and len(self.sample.views) == 1
        return (
            self.traced.towers if has_one_view and len(widths) == 1 and None not in widths else None
        )

    @property
    def further(self) -> list[str]:
        """The layers that were found beside the projector. Their failure never costs a check."""
        return [name for name in self.routed if name not in self.settings.layers]

    @property
    def unverified(self) -> list[str]:
        """The layers whose own pass raises no alerts. With `forward=`, there are none."""
        names = [] if self.settings.forward else self.settings.layers
        return [name for name in names if self.verified(name) is False]

    @property
    def passes(self) -> int:
        """How often a check runs the model on each sample of the first set."""
        second_view = self.sets[FIRST].second_view
        if callable(self.settings.augment) or second_view in ("dropout", "augmented"):
            return 3
        if self.sample is None or second_view != "given":
            return 1
        return len(self.sample.views) + len(self.sample.hard_negatives)

    @property
    def missing_route(self) -> SetupError | None:
        """Why a layer has no route, unless training's own outputs can be judged in its place."""
        rest = self.settings.layers.keys() - self.routed.keys()
        located = [self.traced.located.get(name) for name in rest]
        is_covered = all(each and each.verified is not None for each in located)
        return None if is_covered and not self.settings.forward else self.unrouted

    @property
    def fatal_error(self) -> Exception | None:
        """The `error`, unless memory ran out, which is worth another try at each check."""
        # A SetupError loses its cause on the way to other ranks, which must all decide alike.
        if self.error and not isinstance(self.error, SetupError) and is_out_of_memory(self.error):
            return None
        return self.error

    def verified(self, name: str) -> bool | None:
        """Return whether the layer's values are training's, or None if that is not known."""
        located, agrees = self.traced.located.get(name), self.agreement.get(name, True)
        own = located.verified if located else None
        if self.mismatches.get(name):
            own = False
        if agrees:
            return own
        # A loop that disagrees with a wrong route may well be right.
        return False if own and agrees is False else None

    def reference_of(self, key: str) -> dict[str, float]:
        """Return what the reports of a key say of their layer, for the rules to read."""
        reference = {WARNS_ONLY: 1.0} if key in self.keys.optional else {}
        names = self.keys.origin(key)[0]
        if len(names) != 1 or names[0] not in self.routed.keys() & self.traced.located.keys():
            return reference
        located, width = self.traced.located[names[0]], self.routed[names[0]].width
        if located.allowed_dims:
            reference[ALLOWED_DIMS] = min(located.allowed_dims, width)
        is_found = self.settings.layers.get(names[0]) is None
        if is_found or located.was_corrected:
            identity = located.identity, width, located.was_corrected
            reference[LAYER_ID] = zlib.crc32(repr(identity).encode())
        return reference

    def without_further_layers(self) -> "Plan":
        names = self.settings.layers
        return replace(
            self,
            layers={name: each for name, each in self.layers.items() if name in names},
            routed=restricted_to(self.routed, names),
        )

    def failed(self, error: Exception) -> "Plan":
        """Return a plan with no routes, on which every check fails with this error."""
        return replace(self, routed={}, error=error)

    def embedder(self, runner: Runner, set_key: str = FIRST) -> Embedder:
        """Return the Embedder for one of the sets."""
        own = self.sets[set_key]
        runner = replace(runner, autocast=self.autocast)
        return Embedder(
            runner, self.routed, own.second_view, own.spare, self.traced.pairing, self.found_towers
        )

    def _is_trusted(self, name: str) -> bool:
        return bool(self.settings.forward) or self.verified(name) is not False


def restricted_to(
    routed: Mapping[str, RoutedLayer], names: Collection[str]
) -> dict[str, RoutedLayer]:
    """Return these layers, with routes that no longer run what only the others need."""
    kept = {name: each for name, each in routed.items() if name in names}
    routes = {id(route): route.restricted_to(names) for route, _ in by_route(kept.values())}
    return {name: replace(each, route=routes[id(each.route)]) for name, each in kept.items()}
