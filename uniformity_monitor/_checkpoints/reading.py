"""Read a file of `torch.save` without running any code that it names."""

import pickle
import sys
from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import fsspec
import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals


class _Placeholder:
    """Takes the place of an object that is not loaded, such as a config or a NumPy array."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _MappingPlaceholder:
    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


class _ListPlaceholder:
    def __new__(cls, *_: Any) -> Any:
        return []


def read_checkpoint(path: str) -> Any:
    """Load tensors and plain data. Any other object becomes a placeholder.

    Raises:
        ValueError: The file cannot be read in that way.
    """
    try:
        with fsspec.open(path, "rb") as file:
            unsafe = get_unsafe_globals_in_checkpoint(file)
            file.seek(0)
            with safe_globals([(_placeholder_for(name), name) for name in unsafe]):
                is_local = "://" not in path
                return torch.load(
                    path if is_local else file, "cpu", weights_only=True, mmap=is_local
                )
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, or cannot be read without running code.") from error


def require_plain_weights(weights: Mapping[str, Any], path: str) -> None:
    """Raise if a module's own state was an object that has not been loaded."""
    for name, value in weights.items():
        if _holds_a_placeholder(value):
            raise ValueError(
                f"{name} in {path} cannot be read without running code. If you trust the file, "
                "allow its class with torch.serialization.add_safe_globals."
            )


def _holds_a_placeholder(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_a_placeholder, [*value, *value.values()]))
    if isinstance(value, list | tuple | set):
        return any(map(_holds_a_placeholder, value))
    return isinstance(value, _Placeholder) or value is _Placeholder


def _placeholder_for(name: str) -> type:
    """Return a placeholder class. A container needs its own kind, for the unpickler to fill."""
    module, _, attribute = name.rpartition(".")
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    if not isinstance(kind, type) or not issubclass(kind, dict | list | deque):
        return _Placeholder
    return _MappingPlaceholder if issubclass(kind, dict) else _ListPlaceholder
