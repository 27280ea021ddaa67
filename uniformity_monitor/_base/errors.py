"""The errors for a monitor that is set up wrongly."""

from collections.abc import Sequence


class SetupError(ValueError):
    """The arguments do not fit the model or the data. The message names the remedy."""


class LayerError(SetupError):
    """Another `layers=` may be the remedy. Those in `likely` are the first to try."""

    def __init__(self, message: str, likely: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.likely = list(likely)


class UnsettledError(LayerError):
    """Names alone do not tell what to run. A training step may."""
