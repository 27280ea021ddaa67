"""Checked input for whatever takes several views of the same samples."""

from collections.abc import Sequence

from torch import Tensor

from uniformity_monitor.functional._rows import require_matrix

Views = Sequence[Tensor] | Tensor
"""V views of N samples: a sequence of N×d tensors, or one V×N×d tensor."""


def require_view_list(views: object, *, min_rows: int = 2) -> list[Tensor]:
    """The views as a list of at least two N×d tensors of one shape."""
    expected = "`views` must be a sequence of N×d tensors or one V×N×d tensor, with V ≥ 2"
    if not isinstance(views, Tensor | Sequence):
        raise TypeError(f"{expected}, got {type(views).__name__}.")
    if isinstance(views, Tensor) and (views.ndim != 3 or len(views) < 2):
        raise ValueError(f"{expected}, got shape {tuple(views.shape)}.")
    if len(views) < 2:
        raise ValueError(f"{expected}, got a {type(views).__name__} of length {len(views)}.")
    checked = [require_matrix(v, f"views[{i}]", min_rows=min_rows) for i, v in enumerate(views)]
    shapes = [tuple(view.shape) for view in checked]
    if len(set(shapes)) > 1:
        raise ValueError(f"`views` must show the same samples, row for row, got shapes {shapes}.")
    return checked
