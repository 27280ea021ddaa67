"""Name, replace and remove checkpoints in a folder that other runs may be writing to.

A checkpoint is a file or a folder, on a local disk or at an fsspec URL.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from fsspec.core import url_to_fs

_STAMP_FIELDS = ("size", "mtime", "created", "ino", "ETag", "etag", "generation")


def versions_of(default: str) -> Iterator[str]:
    """Yield `healthy.ckpt`, `healthy-v1.ckpt` and so on, as Lightning names versions."""
    stem, extension = os.path.splitext(default)
    yield default
    yield from (f"{stem}-v{number}{extension}" for number in count(1))


def is_version_of(default: str, path: str) -> bool:
    stem, extension = map(re.escape, os.path.splitext(os.path.basename(default)))
    is_named_so = re.fullmatch(rf"_?{stem}(-v\d+)?{extension}", os.path.basename(path))
    return bool(is_named_so) and os.path.dirname(path) == os.path.dirname(default)


def existing_versions(default: str) -> list[str]:
    """Return the versions that exist. A link comes before the folder that it points to."""
    folder = os.path.dirname(default)
    files, place = url_to_fs(folder)
    listed = files.ls(place, detail=False) if files.isdir(place) else []
    paths = (os.path.join(folder, os.path.basename(entry.rstrip("/"))) for entry in listed)
    found = [path for path in paths if is_version_of(default, path)]
    return sorted(found, key=lambda path: (not os.path.islink(path), path))


def beside(path: str, ending: str = "") -> str:
    """Return a path in the same folder, with an underscore that keeps it off the Hub."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f"_{name.removeprefix('_')}{ending}")


def exists(path: str) -> bool:
    files, place = url_to_fs(path)
    return os.path.lexists(path) or bool(files.exists(place))


def stamp_of(path: str) -> tuple[Any, ...]:
    """Return file details that change when the checkpoint is replaced."""
    files, place = url_to_fs(_target_of(path))
    files.invalidate_cache(place)
    details = files.info(place)
    return tuple(details.get(field) for field in _STAMP_FIELDS)


def move_to_new_name(draft: str, default: str) -> str:
    """Move the draft to the first version of the default name that is free, and return that."""
    return next(path for path in versions_of(default) if _move_if_free(draft, path))


def move_behind_new_link(draft: str, default: str) -> str:
    """Move a folder to a free name such as `_healthy`, off the Hub, and link `healthy` to it."""
    free = (path for path in versions_of(default) if not exists(path))
    link = next(path for path in free if _move_if_free(draft, beside(path)))
    try:
        os.symlink(os.path.basename(beside(link)), link, target_is_directory=True)
    except OSError:
        # A mounted bucket has no links, and Windows may allow none.
        return beside(link)
    return link


def replace(draft: str, path: str) -> None:
    """Replace a file atomically. A folder cannot be, so the old folder is removed last."""
    path, old = _target_of(path), f"{draft}.old"
    files, place = url_to_fs(path)
    if not files.isdir(place):
        _move(draft, path)
        return
    _move(path, old)
    try:
        _move(draft, path)
    except BaseException:
        _move(old, path)
        raise
    remove(old)


def remove(path: str) -> None:
    files, place = url_to_fs(_target_of(path))
    if os.path.islink(path):
        os.unlink(path)
    if files.exists(place):
        files.rm(place, recursive=True)


def _move_if_free(draft: str, path: str) -> bool:
    """Move the draft and return True if the name is free. On a local disk, one run alone wins."""
    if exists(path):
        return False
    try:
        # Renaming a folder fails if the name is taken, whereas renaming a file overwrites.
        if os.path.isfile(draft):
            open(path, "xb").close()
    except FileExistsError:
        return False
    try:
        _move(draft, path)
    except OSError:
        if os.path.isdir(draft) and exists(path):
            return False
        with suppress(OSError):
            os.unlink(path)
        raise
    return True


def _move(source: str, destination: str) -> None:
    if "://" in destination:
        files, place = url_to_fs(destination)
        files.mv(url_to_fs(source)[1], place, recursive=True)
    else:
        os.replace(source, destination)


def _target_of(path: str) -> str:
    """Follow a link only within its own folder, so that it cannot redirect writes elsewhere."""
    if not os.path.islink(path) or os.path.dirname(name := os.readlink(path)):
        return path
    return os.path.join(os.path.dirname(path), name)
