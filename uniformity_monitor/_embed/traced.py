"""What a traced training step showed. It is kept after the trace, and serves a later test too."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from uniformity_monitor._data.layout import ViewPath
from uniformity_monitor._embed.augmentation import Pairing
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.pickling import can_be_pickled
from uniformity_monitor._embed.route import group_by_route
from uniformity_monitor._embed.route_steps import Entry
from uniformity_monitor._embed.traced_route import TracedRoute


@dataclass(frozen=True)
class ExpectedInput:
    """The statistics of the input that training gave the route in one entry of the view."""

    entry: Entry
    place: str
    """A description of where the input enters the model."""
    moments: Tensor


@dataclass(frozen=True)
class TracedLayer:
    layer: Layer
    route: TracedRoute | None = None
    """The traced route. Without one, the route comes from `forward=` or from module names."""
    verified: bool | None = None
    doubt: str = ""
    """Why the layer is not verified."""
    is_random: bool = False
    """Whether the route draws random numbers in eval mode too."""
    expected: tuple[ExpectedInput, ...] = ()
    trains: bool = True
    """Whether gradients flow through the layer. They do not flow through a teacher."""
    can_be_hooked: bool = True
    source: str = ""
    """The module that holds the last weight matrix before the tensor."""
    identity: str = ""
    """A name for the tensor that is the same in every step that computes it."""
    allowed_dims: float | None = None
    """For a backbone, the most directions that the layers before it can give."""
    inlined_sites: frozenset[tuple[str, str]] = frozenset()
    """The modules' methods whose operations the route repeats, instead of calling them."""
    entries: tuple[str, ...] = ()
    """The entries of the view that the tensor is computed from."""
    awaits_varied_rows: bool = False
    """Whether the proof must be repeated, since the embeddings were all the same."""
    was_corrected: bool = False
    """Whether a step of another shape has shown that the first step's route was wrong."""

    def __getstate__(self) -> dict[str, object]:
        """Leave out the route if it cannot be pickled, as when it holds a lambda."""
        if not can_be_pickled(self.route):
            return {**vars(self), "route": None, "verified": None}
        return vars(self)


@dataclass(frozen=True)
class TracedStep:
    located: Mapping[str, TracedLayer] = field(default_factory=dict)
    """Each layer that the step ran, by name."""
    layout: list[ViewPath] | None = None
    """Where a batch keeps the routes' inputs, if they are not in its usual views."""
    has_equal_views: bool = False
    """Whether training ran each sample twice unchanged, so that only dropout makes its views."""
    unwatched_towers: tuple[str, str] | None = None
    """Names for `pair=`, if the loss compares two towers and only one was chosen."""
    pairing: Pairing = field(default_factory=Pairing)
    towers: tuple[str, str] | None = None
    """The names of the two layers that are towers, if both were found without `pair=`."""

    @property
    def first_source(self) -> str | None:
        return next((each.source for each in self.located.values()), None)

    @property
    def inlined_sites(self) -> set[tuple[str, str]]:
        return {site for each in self.located.values() for site in each.inlined_sites}

    def stays_on_host(self, tensor: Tensor) -> bool:
        """Return whether training gave the model such a tensor without moving it to the device."""
        routes = (each.route for each in self.located.values() if each.route)
        forms = {entry.host_form for route in routes for entry in route.inputs.values()}
        return (tensor.dtype, tensor.ndim) in forms


def by_traced_route(located: Iterable[TracedLayer]) -> list[tuple[TracedRoute, list[Layer]]]:
    return group_by_route((each.route, each.layer) for each in located if each.route)
