"""Keeps uploads off the random stream that the user's training draws from.

MLflow jitters its retries with the global `random` module, and some releases name images with it.
Saving and restoring the state is no remedy on a background thread, since training draws meanwhile.
So MLflow's and urllib3's modules get a stand-in for `random`, which is the real module everywhere
but inside `private_random`.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_PACKAGES = ("mlflow.", "urllib3.")
_source: ContextVar[Any] = ContextVar("random_source", default=random)


class _StandIn:
    def __getattr__(self, name: str) -> Any:
        return getattr(_source.get(), name)


@contextmanager
def private_random() -> Iterator[None]:
    """Let this thread's uploads draw from the operating system."""
    for name, module in sys.modules.copy().items():
        # Not getattr, which would make a lazy module load.
        if name.startswith(_PACKAGES) and getattr(module, "__dict__", {}).get("random") is random:
            module.__dict__["random"] = _StandIn()
    token = _source.set(random.SystemRandom())
    try:
        yield
    finally:
        _source.reset(token)
