"""A route computes the outputs of some layers from a view, which is one batch of inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from uniformity_monitor._embed.capture import capturing
from uniformity_monitor._embed.layer import Layer, Modules

_R = TypeVar("_R", bound="Route")


@dataclass(frozen=True)
class RouteContext:
    """What a route needs in order to run."""

    modules: Modules
    device: torch.device
    users_route: "FunctionRoute | None"
    """The user's `forward=`, which a traced route may have as one of its steps."""
    may_stop: bool
    """Whether a module's call may end early once it has produced the wanted tensors."""


class Route(ABC):
    """A route is traced from a training step, guessed from names, or given as `forward=`."""

    is_traced = False
    is_doubtful: bool
    """Whether the route guessed an input or a pooling, or skipped a module that training uses."""

    @abstractmethod
    def run(self, context: RouteContext, layers: Sequence[Layer], view: Any) -> dict[str, Any]:
        """Return the output of each layer that ran, by the layer's name."""

    @abstractmethod
    def describe(self, name: str, users_route: "FunctionRoute | None") -> str:
        """Return the route to the layer `name` as a line of Python, with the view as `x`."""

    def restricted_to(self, names: Collection[str]) -> "Route":
        """Return a route that does no more than these layers need, as far as that is known."""
        return self

    @property
    def called_paths(self) -> tuple[str, ...]:
        """The paths of the modules that the route calls, if they are known in advance."""
        return ()


@dataclass(frozen=True)
class FunctionRoute(Route):
    """A function of the view. The layers' outputs are captured as it runs."""

    text: str
    function: Callable[[Any], Any]
    is_doubtful: bool = False

    def run(self, context: RouteContext, layers: Sequence[Layer], view: Any) -> dict[str, Any]:
        # What the user's function returns stands for the model's own output.
        is_users = self is context.users_route
        returned = {layer.name for layer in layers if is_users and layer.is_own_output}
        addresses = {layer.name: layer.address for layer in layers if layer.name not in returned}
        with capturing(addresses, context.modules) as found:
            result = self.function(view)
        return found | dict.fromkeys(returned, result)

    def describe(self, name: str, users_route: "FunctionRoute | None") -> str:
        return self.text

    def then(self, template: str, function: Callable[[Any, Any], Any]) -> "FunctionRoute":
        """Append `function(result, view)`. In its `template`, … stands for this route's text."""
        text = template.replace("…", self.text)
        return replace(self, text=text, function=lambda view: function(self.function(view), view))


def group_by_route(pairs: Iterable[tuple[_R, Layer]]) -> list[tuple[_R, list[Layer]]]:
    """Return each route once, with the layers that it runs."""
    routes: dict[int, tuple[_R, list[Layer]]] = {}
    for route, layer in pairs:
        routes.setdefault(id(route), (route, []))[1].append(layer)
    return list(routes.values())
