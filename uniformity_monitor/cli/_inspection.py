"""The `inspect` command, which prints a report and a verdict for saved embeddings."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from uniformity_monitor._core.parts import FEWEST_IN_A_GROUP
from uniformity_monitor._measure.limits import most_rows, why_too_large
from uniformity_monitor._text.tables import snapshot_status
from uniformity_monitor.cli._console import BadInput, note, require_writable
from uniformity_monitor.cli._files import has_keys, is_table, read_matrix
from uniformity_monitor.cli._label_files import read_labels
from uniformity_monitor.cli._labels import spelling_notes
from uniformity_monitor.cli._matrix import Matrix, Request, require_same_order
from uniformity_monitor.cli._verdicts import show, show_against_baseline
from uniformity_monitor.report import Report
from uniformity_monitor.rules._status import Status

Views = list[tuple[Path, str | None]]

_BLOCK_VALUES = 2**22
_PLOT_SUFFIXES = (".png", ".pdf", ".svg")


def inspect_files(
    files: Sequence[Path],
    *,
    second_view: Path | None,
    baseline: Path | None,
    baseline_second_view: Path | None,
    labels: str | None,
    groups: str | None,
    as_json: bool,
    plot: Path | None,
    key: str | None,
    second_key: str | None,
    header: bool | None,
    keep: Sequence[str],
    drop: Sequence[str],
) -> list[Status]:
    """Print the report on each file, and return their statuses."""
    if second_view and len(files) > 1:
        raise BadInput(
            "--second-view pairs with one FILE. Inspect each pair on its own, or keep both views "
            "in each file and pass --second-key."
        )
    if bool(baseline_second_view) != bool(baseline and second_view):
        raise BadInput(
            "To compare view retrieval, give --second-view for FILE, and --baseline with "
            "--baseline-second-view. Give all three, or leave out the second views."
        )
    earlier = [baseline] if baseline else []
    names = _names([*files, *earlier])
    files = [*files, *earlier]
    seconds = [*[second_view] * (len(files) - len(earlier)), *[baseline_second_view] * len(earlier)]
    # In a mixed list, the key is for the files that have keys.
    keyed = [file for file in files if key is not None and has_keys(file)] or files
    views = [
        _views(file, key if file in keyed else None, second, second_key)
        for file, second in zip(files, seconds, strict=True)
    ]
    paths = [*files, *filter(None, seconds)]
    request = Request(None, None, header, keep, drop)
    if request.has_table_options and not any(map(is_table, paths)):
        raise BadInput(f"--header, --keep and --drop are for tables, and {files[0]} is not one.")
    paths += [Path(name) for name in (labels, groups) if name and _is_file(name)]
    pictures = _plot_paths(plot, len(files), paths) if plot else []

    reports, comparisons = {}, {}
    start = _read(views[-1], request, labels, groups, is_baseline=True) if baseline else None
    for name, own in zip(names[: len(files) - len(earlier)], views, strict=False):
        samples = _read(own, request, labels, groups)
        start = start and _match_baseline(start, samples)
        reports[name] = _report(samples, labels, groups)
        if start:
            from uniformity_monitor.cli._neighbours import neighbours_kept

            comparisons[name] = neighbours_kept(samples.matrices[0], start.matrices[0])
    if start:
        reports[names[-1]] = _report(start, None, None)
    for picture, (name, report) in zip(pictures, reports.items(), strict=False):
        from uniformity_monitor._plots import spectrum_figure

        spectrum_figure(name, [report]).savefig(picture)
        if picture != plot:
            note(f"Saved the spectrum of {name} as {picture}.")
    if start:
        return show_against_baseline(reports, comparisons, as_json)
    show(reports, as_json)
    return [snapshot_status(report) for report in reports.values()]


@dataclass(frozen=True)
class _Samples:
    path: Path
    matrices: list[Matrix]
    labels: Sequence[object] | None
    groups: Sequence[object] | None


def _read(
    views: Views,
    request: Request,
    labels: str | None,
    groups: str | None,
    *,
    is_baseline: bool = False,
) -> _Samples:
    """Read the views, labels and groups. A baseline can fall back on the new file's labels."""
    (path, key), *others = views
    own = [name for name in dict.fromkeys([labels, groups]) if name and not _is_file(name)]
    try:
        # A reader takes one such column at a time, and must take neither for a dimension.
        reads = {
            name: read_matrix(path, _request_for_label(name, own, replace(request, key=key), path))
            for name in own or [""]
        }
    except BadInput:
        if not (is_baseline and own):
            raise
        return _read(views, request, None, None)
    first = next(iter(reads.values()))
    matrices = [first, *(read_matrix(path, replace(request, key=key)) for path, key in others)]
    for (where, _), matrix in zip(views, matrices, strict=True):
        require_same_order(f"{where} and {path}", matrix.dimensions, first.dimensions)
        for text in matrix.notes:
            note(f"{where}: {text}")

    @cache
    def values_of(name: str | None) -> Sequence[object] | None:
        if name is None:
            return None
        is_own = name in own
        values = reads[name].labels if is_own else read_labels(Path(name), first.shape[0], path)
        # A baseline is measured with the new file's values, which have had their notes.
        for text in () if is_baseline else spelling_notes(values or ()):
            note(f"{path}: {name!r}: {text}" if is_own else f"{name}: {text}")
        return values

    return _Samples(path, matrices, values_of(labels or None), values_of(groups or None))


def _match_baseline(baseline: _Samples, new: _Samples) -> _Samples:
    """Give the baseline the new file's labels and groups, and raise if their samples differ."""
    rows, own_rows = (each.matrices[0].shape[0] for each in (new, baseline))
    remedy = "A baseline must hold the same samples, row for row."
    if rows != own_rows:
        raise BadInput(
            f"{new.path} has {rows:,} rows, and {baseline.path} has {own_rows:,}. {remedy}"
        )
    for row, pair in enumerate(zip(new.labels or (), baseline.labels or (), strict=False), 1):
        if pair[0] != pair[1] and str(pair[0]) != str(pair[1]):
            raise BadInput(
                f"{new.path} and {baseline.path} differ in row {row:,}'s label. {remedy}"
            )
    return replace(baseline, labels=new.labels, groups=new.groups)


def _report(samples: _Samples, labels: str | None, groups: str | None) -> Report:
    """Measure the samples, and print a note if the --labels or --groups were of no use."""
    report = measure(*samples.matrices, labels=samples.labels, groups=samples.groups)
    if labels and "knn_accuracy" not in report.metrics:
        where_from = labels if _is_file(labels) else f"{samples.path}: {labels!r}"
        note(f"{where_from} has fewer than two classes that repeat, so there is no kNN accuracy.")
    if groups and "worst_group_spread" not in report.metrics:
        note(f"No group of {groups!r} has {FEWEST_IN_A_GROUP} rows, so none is judged.")
    return report


def _request_for_label(name: str, among: Sequence[str], request: Request, path: Path) -> Request:
    others = [other for other in among if other != name and is_table(path)]
    return replace(request, labels=name or None, drop=(*request.drop, *others))


def _names(files: Sequence[Path]) -> list[str]:
    """Return the shortest ends of the paths that tell the files apart."""
    parts = [file.absolute().parts for file in files]
    for depth in range(1, max(map(len, parts)) + 1):
        names = [str(Path(*each[-depth:])) for each in parts]
        if len(set(names)) == len(files):
            return names
    raise BadInput(f"{max(names, key=names.count)} is given twice. Name each file once.")


def _is_file(name: str) -> bool:
    """Return True for a file or a pipe, but not for a folder that shares a column's name."""
    return os.path.exists(name) and not os.path.isdir(name)


def _plot_paths(plot: Path, count: int, inputs: Sequence[Path]) -> list[Path]:
    if plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise BadInput(f"--plot needs a name that ends in {' or '.join(_PLOT_SUFFIXES)}: {plot}.")
    numbered = [plot.with_stem(f"{plot.stem}-{place + 1}") for place in range(count)]
    pictures = numbered if count > 1 else [plot]
    for picture in pictures:
        require_writable(picture, inputs)
    return pictures


def measure(
    first: Matrix,
    second: Matrix | None = None,
    *,
    labels: Sequence[object] | None = None,
    groups: Sequence[object] | None = None,
) -> Report:
    """Return the report of `analyze`, with one block of each matrix in memory at a time."""
    if second and second.shape != first.shape:
        raise BadInput(
            "The two views must hold the same samples, row for row, but their shapes are "
            f"{first.shape} and {second.shape}."
        )
    if why := why_too_large(*first.shape, views := 1 + bool(second)):
        raise BadInput(f"{why} Save a sample of {most_rows(first.shape[1], views):,} rows instead.")
    # Imported late, so that bad input is refused without waiting for torch.
    from tqdm import tqdm

    from uniformity_monitor._measure.analysis import as_saved_rows, summarise, unpaired_rows
    from uniformity_monitor._measure.statistics import Statistics
    from uniformity_monitor.functional._labels import as_groups, as_labels

    statistics = Statistics()
    rows, width = first.shape
    size = max(_BLOCK_VALUES // width, 1)
    for start in tqdm(range(0, rows, size), unit="block", delay=2, disable=None, leave=False):
        block = slice(start, start + size)
        z = first.floats(block)
        owners, names = (None, {}) if groups is None else as_groups(groups[block], len(z))
        statistics.add_group_names(names)
        classes = None if labels is None else as_labels(labels[block], len(z))
        statistics.add(z, classes, groups=owners)
        if second:
            statistics.add_pairs(z, second.floats(block), groups=owners)
    report = as_saved_rows(summarise(statistics))
    if lost := unpaired_rows(statistics, report):
        what = f"The second view is zero or not finite in {lost:,} of {report.n_samples:,} samples"
        if lost == report.n_samples:
            raise BadInput(f"{what}. Save it again, or leave it out.")
        note(f"{what}, which alignment leaves out.")
    return report


def _views(file: Path, key: str | None, second_view: Path | None, second_key: str | None) -> Views:
    views = [(file, key)]
    if second_key is not None:
        views.append((second_view or file, second_key))
    elif second_view:
        if second_view.samefile(file) and has_keys(file):
            raise BadInput("Both views are in one file. Name them with --key and --second-key.")
        views.append((second_view, key if has_keys(second_view) else None))
    for path, name in views:
        if name is not None and not has_keys(path):
            raise BadInput(f"{path} holds one matrix and no keys. Leave out the key {name!r}.")
    return views
