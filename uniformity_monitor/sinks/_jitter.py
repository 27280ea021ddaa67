"""Keeps an upload's retries off the random stream that the user's training draws from.

MLflow's HTTP client jitters its back-off with the global `random` module, and has only a
process-wide switch for that. Saving and restoring the state is no remedy on a background thread,
since training draws meanwhile. So the modules that retry get a stand-in for `random`, which is
the real module everywhere but inside `private_jitter`.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_RETRYING_MODULES = ("urllib3.util.retry", "mlflow.utils.request_utils")
_source: ContextVar[Any] = ContextVar("jitter_source", default=random)


class _StandIn:
    def __getattr__(self, name: str) -> Any:
        return getattr(_source.get(), name)


@contextmanager
def private_jitter() -> Iterator[None]:
    """Let this thread's HTTP retries draw from the operating system."""
    for name in _RETRYING_MODULES:
        module: Any = sys.modules.get(name)
        if getattr(module, "random", None) is random:
            module.random = _StandIn()
    token = _source.set(random.SystemRandom())
    try:
        yield
    finally:
        _source.reset(token)
