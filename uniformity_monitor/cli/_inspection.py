"""The `inspect` command: saved embeddings in, a report and a verdict out."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
import numpy as np

from uniformity_monitor._text.tables import metrics_text, status_alone, verdict_text
from uniformity_monitor.cli._console import BadInput, note, require_writable
from uniformity_monitor.cli._files import is_container, is_table, read_matrix
from uniformity_monitor.cli._labels import read_labels
from uniformity_monitor.cli._matrix import Matrix
from uniformity_monitor.report import Report
from uniformity_monitor.rules._status import Status

if TYPE_CHECKING:
    from torch import Tensor

_BLOCK_VALUES = 2**22
_PICTURES = (".png", ".pdf", ".svg")


def inspect_file(
    file: Path,
    *,
    second_view: Path | None,
    labels: Path | None,
    as_json: bool,
    plot: Path | None,
    key: str | None,
    second_key: str | None,
    header: bool | None,
    keep: Sequence[str],
    drop: Sequence[str],
) -> Status:
    """Print the report on `file`, and return its status."""
    views = _views(file, key, second_view, second_key)
    paths = [path for path, _ in views]
    if (header is not None or keep or drop) and not any(map(is_table, paths)):
        raise BadInput(f"--header, --keep and --drop are for tables, and {file} is not one.")
    if plot:
        require_writable(plot, [*paths, *filter(None, [labels])])
        if plot.suffix.lower() not in _PICTURES:
            raise BadInput(f"--plot needs a name that ends in {' or '.join(_PICTURES)}: {plot}.")
    matrices = []
    for path, name in views:
        matrices.append(read_matrix(path, name, header=header, keep=keep, drop=drop))
        for text in matrices[-1].notes:
            note(f"{path}: {text}")

    report = measure(
        *matrices, labels=read_labels(labels, matrices[0].shape[0]) if labels else None
    )
    if labels and "knn_accuracy" not in report.metrics:
        note(f"{labels} has fewer than two classes that repeat, so there is no kNN accuracy.")
    if plot:
        from uniformity_monitor._plots import spectrum_figure

        spectrum_figure(file.name, [report]).savefig(plot)
    click.echo(report.to_json() if as_json else metrics_text(report))
    click.echo(verdict_text(report), err=as_json)
    return status_alone(report)


def measure(
    first: Matrix, second: Matrix | None = None, *, labels: Sequence[object] | None = None
) -> Report:
    """What `analyze` gives for the matrices, with only a block of each in memory at a time."""
    if second and second.shape != first.shape:
        raise BadInput(
            "The two views must hold the same samples, row for row, but their shapes are "
            f"{first.shape} and {second.shape}."
        )
    # Only now, so that bad input is refused without the wait for torch.
    from tqdm import tqdm

    from uniformity_monitor._measure.analysis import summarise, unpaired_rows
    from uniformity_monitor._measure.statistics import Statistics
    from uniformity_monitor.functional._labels import as_labels

    statistics = Statistics()
    rows, width = first.shape
    size = max(_BLOCK_VALUES // width, 1)
    for start in tqdm(range(0, rows, size), unit="block", delay=2, disable=None, leave=False):
        block = slice(start, start + size)
        z = _floats(first, block)
        statistics.add(z, None if labels is None else as_labels(labels[block], len(z)))
        if second:
            statistics.add_pairs(z, _floats(second, block))
    report = summarise(statistics)
    if lost := unpaired_rows(statistics, report):
        what = f"The second view is zero or not finite in {lost:,} of {report.n_samples:,} samples"
        if lost == report.n_samples:
            raise BadInput(f"{what}. Save it again, or leave it out.")
        note(f"{what}, which alignment leaves out.")
    return report


def _views(
    file: Path, key: str | None, second_view: Path | None, second_key: str | None
) -> list[tuple[Path, str | None]]:
    views = [(file, key)]
    if second_key is not None:
        views.append((second_view or file, second_key))
    elif second_view:
        if is_container(file) and second_view.samefile(file):
            raise BadInput("Both views are in one file. Name them with --key and --second-key.")
        views.append((second_view, key if is_container(second_view) else None))
    for path, name in views:
        if name is not None and not is_container(path):
            raise BadInput(f"{path} holds one matrix and no keys. Leave out the key {name!r}.")
    return views


def _floats(matrix: Matrix, block: slice) -> Tensor:
    """A block of rows in float32 or float64, whichever holds its values exactly."""
    import torch

    values = matrix.source(block)
    if isinstance(values, np.ndarray):
        narrow = np.can_cast(values.dtype, np.float32)
        return torch.from_numpy(np.array(values, np.float32 if narrow else np.float64, order="C"))
    narrow = values.element_size() < 4 or values.dtype == torch.float32
    z: Tensor = values.to(torch.float32 if narrow else torch.float64)
    return z
