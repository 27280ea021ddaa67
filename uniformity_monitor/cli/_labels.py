"""Normalises labels and groups from any source, so that equal ones form one class."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

from uniformity_monitor.cli._console import BadInput, listing

# `surrogateescape` keeps each byte that is not UTF-8 as a code point that cannot be printed.
_ESCAPES = {0xDC00 + byte: f"\\x{byte:02x}" for byte in range(0x80, 0x100)}
_ESCAPED = re.compile(r"\\x[89a-f][0-9a-f]")
# Fixed-width exports pad with NUL.
_INVISIBLE = "\0\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"


def require_label_key(key: str, names: Sequence[str]) -> None:
    if key not in names:
        known = f" It holds {listing([repr(name) for name in names], most=40)}." if names else ""
        raise BadInput(
            f"{key!r} does not exist as a file, nor as a column or key of this one. Correct "
            f"--labels or --groups.{known}"
        )


def as_label_list(key: str, values: Sequence[object]) -> list[object]:
    """Return the values as labels. Raise at a missing one, which would pass for a class."""
    labels = normalised(values)
    for row, value in enumerate(labels, 1):
        if value is None or value == "" or value != value:
            raise BadInput(f"{key!r} has no label in row {row:,}. Fill it in, or remove the row.")
        if isinstance(value, list | tuple | dict):
            raise BadInput(
                f"{key!r} holds more than a number or a word in row {row:,}. Give one label a "
                "row; for one-hot labels, their argmax."
            )
    return labels


def normalised(values: Iterable[object]) -> list[object]:
    """Convert strings and bytes to NFC text without surrounding spaces."""
    text = cache(_as_text)
    return [text(value) if isinstance(value, str | bytes) else value for value in values]


def spelling_notes(labels: Iterable[object]) -> list[str]:
    """Return notes on normalised labels that stay separate but may mean the same class."""
    words = dict.fromkeys(label for label in labels if isinstance(label, str))
    alike = defaultdict(list)
    for word in words:
        alike[" ".join(unicodedata.normalize("NFKC", word).casefold().split())].append(word)
    notes = []
    if clashes := [" and ".join(map(repr, each)) for each in alike.values() if len(each) > 1]:
        notes.append(
            "Some values differ only in case, spacing or character width, and are counted "
            f"separately: {listing(clashes, most=3)}. If they mean the same, spell them the same."
        )
    if escaped := next(filter(_ESCAPED.search, words), None):
        notes.append(
            f"Some values are not UTF-8, such as {escaped[:40]}, and are compared byte by byte. "
            "Save them as UTF-8 to see their letters."
        )
    return notes


def _as_text(label: str | bytes) -> str:
    text = label.decode(errors="surrogateescape") if isinstance(label, bytes) else label
    return unicodedata.normalize("NFC", text.translate(_ESCAPES)).strip().strip(_INVISIBLE).strip()
