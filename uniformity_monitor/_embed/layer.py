"""A place in the model whose embeddings are measured."""

from dataclasses import dataclass, replace

from torch import nn

from uniformity_monitor._embed.arrangement import Arrangement
from uniformity_monitor._embed.capture import Address

OWN_OUTPUT = "output"
"""In `layers=`, what the model itself returns, unless it has a module of that name."""

Modules = dict[str, nn.Module]
"""A model's modules by their dotted paths."""


@dataclass(frozen=True)
class Layer:
    """A place in the model, and the name that it is logged under."""

    name: str
    path: str
    item: str | None = None
    """The index or key that picks one tensor from a tuple or dict."""
    is_picked: bool = False
    """Whether the route gives that one tensor, and not the module's whole output."""
    read_input: bool = False
    """Whether to measure what goes into the module instead of what comes out."""
    method: str = "forward"
    note: str = ""
    """Why the layer was chosen."""
    is_derived: bool = False
    """Whether the measured tensor is computed from there by the training step's own operations."""
    pool: str | None = None
    """The pooling that training uses, if it is not the mean."""
    feature_axis: int | None = None
    """The traced feature axis, if it is not the last in tokens or the first in feature maps."""
    arrangement: Arrangement | None = None
    """The traced arrangement of the samples, if there is not one row for each."""
    pooled_from: "Layer | None" = None
    """The tokens, maps or nodes that the model pools into this layer without any weights."""

    @property
    def address(self) -> Address:
        return Address(self.path, self.method, "input" if self.read_input else "output")

    @property
    def is_own_output(self) -> bool:
        return not (self.path or self.read_input or self.is_derived) and self.method == "forward"

    def untraced(self) -> "Layer":
        """Return the layer as its module gives it, without the steps that a traced route adds."""
        axis = None if self.is_derived else self.feature_axis
        return replace(self, is_derived=False, is_picked=False, arrangement=None, feature_axis=axis)

    def __str__(self) -> str:
        place = self.path if self.method == "forward" else f"{self.path}.{self.method}".lstrip(".")
        place = (place or OWN_OUTPUT) + ("" if self.item is None else f"[{self.item}]")
        place = f"the input of `{place}`" if self.read_input else f"`{place}`"
        return f"what training makes of {place}" if self.is_derived else place
