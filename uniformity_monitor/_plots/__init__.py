"""Draw reports as matplotlib Figures. They use no global state, so any thread may draw."""

from uniformity_monitor._plots.canvas import to_array
from uniformity_monitor._plots.charts import history_figure, note_figure, spectrum_figure
from uniformity_monitor._plots.comparison import (
    comparison_charts,
    comparison_figure,
    from_the_start,
    style_of,
)
from uniformity_monitor._plots.diagnosis import diagnosis_figure
from uniformity_monitor._plots.summary import path_figure, summary_figure

__all__ = [
    "comparison_charts",
    "comparison_figure",
    "diagnosis_figure",
    "from_the_start",
    "history_figure",
    "note_figure",
    "path_figure",
    "spectrum_figure",
    "style_of",
    "summary_figure",
    "to_array",
]
