"""Packages that only some features need."""

from importlib.util import find_spec

from uniformity_monitor._core.errors import SetupError


class MissingExtraError(SetupError, ImportError):
    """A feature was asked for whose package is not installed."""


def require_extra(package: str, extra: str, feature: str) -> None:
    if find_spec(package) is None:
        raise MissingExtraError(
            f'{feature} needs {package}. Install it with: pip install "uniformity-monitor[{extra}]"'
        )
