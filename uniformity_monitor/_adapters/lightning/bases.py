"""A Callback for both of Lightning's packages, since each Trainer accepts only its own.

Importing either package redirects the Python logger that they share, which overrides the user's log
settings. So a package becomes a base class only once the user has imported it.
"""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

_PACKAGES = ("pytorch_lightning", "lightning.pytorch")


def _callback_classes() -> tuple[type, ...]:
    in_use = [name for name in _PACKAGES if name in sys.modules] or _PACKAGES
    return tuple([import_module(name).Callback for name in in_use][::-1])


if TYPE_CHECKING:
    from lightning.pytorch.callbacks import Callback as Callback
else:

    class Callback(*_callback_classes()):
        def __new__(cls, *_: Any, **__: Any) -> Any:
            Callback.__bases__ = _callback_classes()
            return super().__new__(cls)
