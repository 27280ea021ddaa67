"""Thin the spectra of older reports, so that a long run's checkpoints stay small."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace

from uniformity_monitor.report import Report

_WHOLE_EIGENVALUES = 16_384
"""A layer's latest reports keep their whole spectra, up to this many eigenvalues."""
_THIN_ABOVE = 128
_THIN_TO = 64
_RECENT_CHECKS = 500
"""Before these, all spectra are thinned further, so that a long run's checkpoints stay small."""
_OLD_THIN_TO = 24
_CHECKS_WITH_GROUPS = 100
"""Older ones lose their table of groups, which the log keeps."""


def reports_to_thin(reports: Sequence[Report]) -> Iterator[tuple[int, Report]]:
    """Yield the index of each older report that is now to be thinned, with its new form."""
    room = _WHOLE_EIGENVALUES - len(reports[-1].spectrum)
    for index in range(len(reports) - 2, max(len(reports) - _RECENT_CHECKS, 0) - 1, -1):
        room -= len(reports[index].spectrum)
        if room < 0:
            yield index, thinned(reports[index])
        if room < -_WHOLE_EIGENVALUES:
            break
    if len(reports) > _CHECKS_WITH_GROUPS and reports[-_CHECKS_WITH_GROUPS - 1].groups:
        index = len(reports) - _CHECKS_WITH_GROUPS - 1
        yield index, replace(reports[index], groups=())
    for index in range(len(reports) - _RECENT_CHECKS - 1, -1, -1):
        if len(reports[index].spectrum) <= _OLD_THIN_TO:
            break
        yield index, thinned(reports[index], _OLD_THIN_TO, above=_OLD_THIN_TO)


def thinned(report: Report, points: int = _THIN_TO, *, above: int = _THIN_ABOVE) -> Report:
    """Return the report with long spectra cut to log-spaced ranks, as a log plot shows them."""
    ranks = report.spectrum_ranks
    if len(ranks) <= above:
        return report
    wanted = (round(ranks[-1] ** (i / (points - 1))) for i in range(points))
    kept = sorted({bisect_left(ranks, rank) for rank in wanted})
    return replace(
        report,
        spectrum=tuple(report.spectrum[i] for i in kept),
        centred_spectrum=tuple(report.centred_spectrum[i] for i in kept),
        spectrum_ranks=tuple(report.spectrum_ranks[i] for i in kept),
    )
