"""Turn a user's layer names into keys and file names that every store accepts."""

import posixpath
import re
import zlib

# MLflow adds about 100 characters to an image's key, and a file name may have 255.
_LONGEST = 100
_LONGEST_IN_MLFLOW = 250


def safe_name(text: str) -> str:
    """Return `text` as one plain path component. A checksum keeps changed names distinct."""
    name = re.sub(r"[^A-Za-z0-9_.-]|^\.|\.$|\.(?=\.)", "_", text)[:_LONGEST]
    if name and name == text:
        return name
    return f"{name}-{zlib.crc32(text.encode(errors='backslashreplace')):08x}"


def safe_key(key: str) -> str:
    """Return the key `{layer}/{name}`, changed only if the layer is no short, plain path."""
    layer, _, name = key.rpartition("/")
    plain = all(safe_name(part) == part for part in layer.replace(" ", "_").split("/"))
    return f"{layer if plain and len(layer) <= _LONGEST else safe_name(layer)}/{safe_name(name)}"


def is_mlflow_key(key: str) -> bool:
    """Return whether MLflow, which reads a metric's name as a relative path, accepts `key`."""
    is_a_path = posixpath.normpath(key) == key and not key.startswith(("..", "/"))
    return is_a_path and len(key) <= _LONGEST_IN_MLFLOW


def survives_mlflow_logger(key: str, prefix: str) -> bool:
    """Return whether Lightning's MLFlowLogger, which removes most characters, keeps `key`."""
    return not re.search(r"[^A-Za-z0-9_/. -]", key) and is_mlflow_key(prefix + key)
