"""The look that all figures share.

rcParams belong to the user and to every thread, so they are neither changed nor relied on: each
colour, size and font is given here. Margins are fixed, since a layout engine draws twice.
"""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import get_data_path
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font
from matplotlib.ticker import NullLocator
from numpy.typing import NDArray

from uniformity_monitor.rules._status import Status

# Okabe and Ito's palette, which stays distinct under colour blindness.
BLUE, VERMILION, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
PALETTE = (BLUE, VERMILION, GREEN, ORANGE, "#CC79A7", "#56B4E9", "#000000")
PURPLE = "#A0287D"
"""For the directions in use. It is dark enough for text."""
INK, GREY, FAINT = "#1A1A1A", "#666666", "#E4E4E4"
STATUS_COLOURS: Mapping[Status, str] = {
    "healthy": GREEN,
    "cannot_judge": GREY,
    "warning": ORANGE,
    "collapsed": VERMILION,
}

_DPI = 100
_FONT: dict[str, Any] = {"family": "DejaVu Sans", "usetex": False, "parse_math": False}


class _NotebookFigure(Figure):
    """A Figure that displays in a notebook, which one that pyplot did not make may not."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=self.dpi)
        return buffer.getvalue()


def new_figure(width: int, height: int, zoom: float = 1) -> Figure:
    """Return a white figure. Lengths are in pixels before `zoom`, which enlarges the text too."""
    figure = _NotebookFigure(
        (width / _DPI, height / _DPI), _DPI * zoom, facecolor="white", frameon=True
    )
    figure.set_layout_engine("none")
    return figure


def new_axes(figure: Figure, left: int, top: int, width: int, height: int) -> Axes:
    """Add axes at these pixels from the figure's top left corner."""
    full_width, full_height = figure.get_size_inches() * _DPI
    box = left / full_width, 1 - (top + height) / full_height
    axes = figure.add_axes((*box, width / full_width, height / full_height), facecolor="white")
    axes.set_axisbelow(True)
    for side, spine in axes.spines.items():
        spine.set(visible=side in ("left", "bottom"), color=GREY, linewidth=0.8)
    axes.tick_params(length=0, pad=4, labelsize=10, labelcolor=GREY)
    axes.grid(True, color=FAINT, linewidth=0.8, linestyle="-", alpha=1)
    return axes


def label_axis(axis: Axis, label: str, ticks: Mapping[float, str]) -> None:
    """Give `axis` its label and exactly these ticks. Set its limits afterwards."""
    axis.set_minor_locator(NullLocator())
    axis.set_ticks(list(ticks), list(ticks.values()), **_FONT)
    axis.offsetText.set_visible(False)
    axis.set_label_text(label, size=10.5, color=INK, **_FONT)
    # A label that places itself measures every tick label again.
    width, height = np.array(axis.axes.bbox.size) / axis.axes.figure.dpi * _DPI
    if axis is axis.axes.xaxis:
        axis.set_label_coords(0.5, -26 / height)
    else:
        axis.set_label_coords(-46 / width, 0.5)


def add_text(figure: Figure, left: float, top: float, text: str, **style: Any) -> None:
    """Put `text` at these pixels from the figure's top left corner."""
    width, height = figure.get_size_inches() * _DPI
    style = {"size": 10.5, "color": INK, "va": "top", **_FONT, **style}
    figure.text(left / width, 1 - top / height, text, **style)


def annotate(axes: Axes, x: float, y: float, text: str, **style: Any) -> None:
    """Put `text` at these shares of the axes' width and height."""
    style = {"size": 10, "color": GREY, "transform": axes.transAxes, **_FONT, **style}
    axes.text(x, y, text, **style)


def printable(text: str, limit: int) -> str:
    """Return `text` on one line of at most `limit` characters, all of which the font has."""
    font = get_font(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    line = "".join(
        character if font.get_char_index(ord(character)) else ascii(character)[1:-1]
        for character in " ".join(text.split())
    )
    if len(line) <= limit:
        return line
    # Module paths and run names tend to differ at the end.
    return f"{line[: limit // 2]}…{line[-((limit - 1) // 2) :]}"


def to_array(figure: Figure) -> NDArray[np.uint8]:
    """Return the figure's pixels, as height × width × RGB."""
    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(np.asarray(canvas.buffer_rgba())[..., :3], dtype=np.uint8, order="C")
