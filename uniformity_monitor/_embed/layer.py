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
    """A place in the model, and the name it is logged under."""

    name: str
    path: str
    item: str | None = None
    """The index or key that picks one tensor from a tuple or dict."""
    is_picked: bool = False
    """Whether its route gives that one tensor, and not all that the module returns."""
    read_input: bool = False
    """Whether to measure what goes into the module instead of what comes out."""
    method: str = "forward"
    note: str = ""
    """Why it was chosen."""
    is_derived: bool = False
    """Whether training goes on from there, by arithmetic of its own, to what is measured."""
    pool: str | None = None
    """How to make rows of it, if not by the mean."""
    feature_axis: int | None = None
    """Where its features were seen to lie, if not last in tokens and first in maps."""
    arrangement: Arrangement | None = None
    """Where its samples were seen to lie, if not one to a row."""
    pooled_from: "Layer | None" = None
    """The tokens, maps or nodes that the model pools into it, with no weights in between."""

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
