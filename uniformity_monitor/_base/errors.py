"""The error for a monitor that is set up wrongly."""


class SetupError(ValueError):
    """The arguments do not fit the model or the data. The message names the remedy."""
