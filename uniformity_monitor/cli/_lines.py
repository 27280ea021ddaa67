"""Reads the lines of a text file."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from uniformity_monitor.cli._console import BadInput

LINE_LIMIT = 2**24

_NOT_TEXT = (
    "holds binary data, so the file is damaged or not a text table. If it is compressed or a "
    "workbook, save it as plain CSV."
)


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a file or a pipe, decoded by the rule that `json.loads` uses."""
    with path.open("rb") as file:
        # Numbers are the same in every 8-bit encoding, and escaped bytes keep its labels distinct.
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek()), "surrogateescape")
        try:
            for number, line in enumerate(iter(lambda: text.readline(LINE_LIMIT), ""), 1):
                if "\0" in line:
                    raise BadInput(f"Line {number} {_NOT_TEXT}")
                if len(line) == LINE_LIMIT:
                    raise BadInput(
                        f"Line {number} is past the limit of {LINE_LIMIT:,} characters. "
                        "Save one sample on each line."
                    )
                # Files that were concatenated keep their byte-order marks.
                yield line.lstrip("\ufeff")
        except UnicodeError as error:
            raise BadInput(f"The text is truncated or {_NOT_TEXT}") from error


def ends_with_newline(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 4, 0))
        return file.read().rstrip(b"\0").endswith((b"\n", b"\r"))
