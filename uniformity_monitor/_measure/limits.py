"""How much memory a report takes, and the size past which one is refused."""

import os
from contextlib import suppress
from pathlib import Path

from uniformity_monitor._core.metric_table import EXACT_ROWS

LARGEST_SIDE = 16_384
"""The eigenvalues of a larger matrix take too long to wait for."""
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_OWN_PAGES = Path("/proc/self/statm")
_GIB = 2**30
_VALUES_IN_A_BLOCK = 2**23


def working_bytes(rows: int, dim: int, views: int = 1, *, on_host: bool = True) -> int:
    """Estimate the peak memory of a report on such float32 rows, the rows included."""
    held, folds = min(rows, max(EXACT_ROWS, dim)), rows > max(EXACT_ROWS, dim)
    # Beside a Gram matrix, the solver has a copy, and on collapsed rows twice as much to work in.
    solving = 8 * (4 + 6 * folds) * min(rows, dim) ** 2
    # An accelerator works in large float64 blocks: two of scores, or two of each view's rows.
    scores, values = (min(held * side, _VALUES_IN_A_BLOCK) for side in (held, dim))
    in_blocks = 0 if on_host else 2 * 8 * max(scores, min(views, 2) * values)
    return 4 * (views + 1 + 3 * folds) * held * dim + max(solving, in_blocks)


def why_too_large(rows: int, dim: int, views: int = 1, memory: int | None = None) -> str:
    """Return why such a report cannot be made, or "". `memory` defaults to the host's."""
    size, memory = f"{rows:,} rows of width {dim:,}", memory or host_bytes()
    needed = working_bytes(rows, dim, views)
    if min(rows, dim) > LARGEST_SIDE:
        return f"{size} are too many: one of the two must be at most {LARGEST_SIDE:,}."
    if memory is not None and needed > memory:
        return f"{size} need about {needed / _GIB:.3g} GiB, and there are {memory / _GIB:.3g} GiB."
    return ""


def most_rows(dim: int, views: int = 1) -> int:
    """Return the largest power of two of rows whose report fits in half the host's memory."""
    memory = (host_bytes() or 64 * _GIB) // 2
    fitting = (2**n for n in range(14, 1, -1) if not why_too_large(2**n, dim, views, memory))
    return next(fitting, 2)


def host_bytes() -> int | None:
    """Return the host's memory limit. Free memory is no guide, as the file cache can shrink."""
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        limits.append(int(_CONTAINER_LIMIT.read_text()))
    with suppress(ImportError, ValueError, OSError):
        import resource

        if (space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limits.append(space)
            mapped = int(_OWN_PAGES.read_text().split()[0]) * resource.getpagesize()
            limits.append(max(space - mapped, 1))
    return min(limits, default=None)
