"""A user's layer names as keys and file names that every store takes."""

import posixpath
import re
import zlib

# MLflow adds about 100 characters to an image's key, and a file name may have 255.
_LONGEST = 100
_LONGEST_IN_MLFLOW = 250


def safe_name(text: str) -> str:
    """`text` as one plain path component. A checksum keeps names that had to change distinct."""
    name = re.sub(r"[^A-Za-z0-9_.-]|^\.|\.$|\.(?=\.)", "_", text)[:_LONGEST]
    if name and name == text:
        return name
    return f"{name}-{zlib.crc32(text.encode(errors='backslashreplace')):08x}"


def safe_key(key: str) -> str:
    """The key `{layer}/{name}`, changed only if its layer is not a short, plain relative path."""
    layer, _, name = key.rpartition("/")
    plain = all(safe_name(part) == part for part in layer.replace(" ", "_").split("/"))
    return f"{layer if plain and len(layer) <= _LONGEST else safe_name(layer)}/{safe_name(name)}"


def is_mlflow_key(key: str) -> bool:
    """Whether MLflow accepts `key` as a metric's name. It reads one as a relative path."""
    is_a_path = posixpath.normpath(key) == key and not key.startswith(("..", "/"))
    return is_a_path and len(key) <= _LONGEST_IN_MLFLOW


def survives_mlflow_logger(key: str, prefix: str) -> bool:
    """Whether Lightning's MLFlowLogger, which removes most characters, logs `key` unchanged."""
    return not re.search(r"[^A-Za-z0-9_/. -]", key) and is_mlflow_key(prefix + key)
