"""The version that every stored format carries."""

from collections.abc import Mapping


def require_version(data: object, newest: int, what: str) -> None:
    """Raise if the data is not in a format that this release can read."""
    version = data.get("format_version") if isinstance(data, Mapping) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"This is not a uniformity_monitor {what}: it has no format_version.")
    if version > newest:
        raise ValueError(
            f"This {what} has format version {version}, and this release reads up to {newest}. "
            "Upgrade uniformity_monitor."
        )
