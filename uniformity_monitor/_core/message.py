"""A message as a title and a few labelled lines, and its layout on a console."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace

_WIDTH = 100
_LABEL = re.compile(r"  \w+: +")


@dataclass(frozen=True)
class Message:
    title: str
    lines: Sequence[tuple[str, str]] = ()
    """Each line's label and text. A line without text is left out."""
    code: str = ""
    """What to run next."""

    def __str__(self) -> str:
        lines = [(f"{label}:", text) for label, text in self.lines if text]
        width = max((len(label) for label, _ in lines), default=0)
        lines += [("", each) for each in self.code.splitlines()]
        return "\n".join([self.title, *(f"  {label:{width}} {text}" for label, text in lines)])

    def text_of(self, label: str) -> str:
        return dict(self.lines).get(label, "")

    def with_line(self, label: str, text: str) -> "Message":
        return replace(self, lines=[(k, text if k == label else own) for k, own in self.lines])


def sentence(clause: str) -> str:
    """Add a capital letter and a full stop. A name such as kNN keeps its case."""
    first, *_ = clause.split() or [""]
    text = clause[:1].upper() + clause[1:] if first.islower() and "_" not in first else clause
    return text if not text or text.endswith((".", "?", ":")) else f"{text}."


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def wrapped(text: str) -> str:
    """Break long lines, and indent what follows under its label. Code stays as it is."""

    def fill(line: str) -> str:
        if line.startswith("   "):
            return line
        label = _LABEL.match(line)
        indent = " " * (label.end() if label else 2)
        return textwrap.fill(
            line, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )

    return "\n".join(map(fill, text.splitlines()))
