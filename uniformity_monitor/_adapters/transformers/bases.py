"""The Trainer's callback class, where transformers is installed."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING or find_spec("transformers") is None:

    class TrainerCallback:
        """A placeholder, so that the error comes when the monitor is built and not on import."""

else:
    from transformers import TrainerCallback  # noqa: F401
