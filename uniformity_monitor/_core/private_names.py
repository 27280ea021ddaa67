"""Look up the private names of other packages, which a new release may no longer have."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from operator import attrgetter
from typing import Any

from uniformity_monitor._core.console import Console


def attribute(owner: object, path: str) -> Any:
    """Return the value at a dotted path, or None if a part of the path is missing."""
    with suppress(AttributeError):
        return attrgetter(path)(owner)
    return None


def imported(module: str, name: str) -> Any:
    """Return the result of `from module import name`, or None if either is missing."""
    with suppress(ImportError):
        return getattr(import_module(module), name, None)
    return None


def missing(owner: object, paths: Iterable[str]) -> list[str]:
    """Return the dotted paths that `owner` lacks. An attribute set to None is not missing."""
    absent = []
    for path in paths:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            absent.append(path)
    return absent


def warn_of_missing(package: str, names: Sequence[str]) -> None:
    if names:
        Console(strict=False).warn(
            package,
            f"This version of {package} lacks private names that the monitor uses: "
            f"{', '.join(names)}. Training goes on, but monitoring may be slower or incomplete. "
            "Upgrade uniformity-monitor.",
        )
