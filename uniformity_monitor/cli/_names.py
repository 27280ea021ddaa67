"""Short names that tell runs apart."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

LONGEST_NAME = 36


def from_paths(paths: Sequence[str]) -> list[str]:
    """Return the parts in which the paths differ, since every log has the same file name."""
    parts = [list(Path(os.path.abspath(path)).with_suffix("").parts) for path in paths]
    parts = [p[:-1] if p[-1] == "uniformity_monitor" and len(p) > 2 else p for p in parts]
    for end in (0, -1):
        while all(len(p) > 1 for p in parts) and len({p[end] for p in parts}) == 1:
            parts = [p[1:] if end == 0 else p[:-1] for p in parts]
    return ["/".join(p) for p in parts]


def labels_of(names: Sequence[str]) -> list[str]:
    """Shorten long names by leaving out the words that all of them share."""
    if len(names) < 2 or max(map(len, names)) <= LONGEST_NAME:
        return [shortened(name) for name in names]
    words = [re.split(r"(?<=[-_/, ])(?<!\de-)", name) for name in names]
    shared = set.intersection(*map(set, words))
    kept = ["".join("…" if word in shared else word for word in own) for own in words]
    labels = [shortened(re.sub("…+", "…", each)) for each in kept]
    is_telling = len(set(labels)) == len(set(names)) and "…" not in labels
    return labels if is_telling else list(names)


def shortened(text: str, limit: int = LONGEST_NAME) -> str:
    """Shorten `text` in the middle, since names tend to differ at the end."""
    return text if len(text) <= limit else f"{text[: limit // 3]}…{text[-2 * limit // 3 :]}"
