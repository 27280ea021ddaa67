"""Pictures are drawn in another process, since matplotlib would hold the training thread's GIL."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

Job = tuple[str, tuple[Any, ...], dict[str, Any]]
"""The name of a function of `_plots`, and its arguments."""

_JOBS_FOR_A_PROCESS = 12
_MOST_PROCESSES = 4


class Painter:
    """The drawing processes, which all monitors share. They run while any `session` is open."""

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._users = 0
        self._busy = threading.Lock()

    @contextmanager
    def session(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._stop_processes()

    def expect(self, jobs: int) -> None:
        """Start enough processes. Call on the training thread, so no loader forks meanwhile."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        wanted = min(1 + jobs // _JOBS_FOR_A_PROCESS, cores or 1, _MOST_PROCESSES)
        # In a frozen program, sys.executable is that program.
        while len(self._processes) < wanted and not getattr(sys, "frozen", False):
            try:
                self._processes.append(_start())
            except OSError:
                return

    def draw(self, jobs: Mapping[str, Job]) -> dict[str, Any]:
        """Return each job's pixels, or the error that it raised."""
        with self._busy:
            processes, items = list(self._processes), list(jobs.items())
            if processes and jobs:
                with suppress(OSError, EOFError, ValueError, pickle.PickleError):
                    return _exchange(processes, items)
                self._stop_processes()
        with _no_fork():
            return _draw(items)

    def _stop_processes(self) -> None:
        while self._processes:
            # Closing its input is not enough, since a forked loader worker may hold that open.
            process = self._processes.pop()
            process.kill()
            with suppress(OSError), process:
                pass


@cache
def painter_of(process_id: int) -> Painter:
    """Return this process's painter. A forked rank must not write to its parent's pipes."""
    return Painter()


def _start() -> "subprocess.Popen[bytes]":
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    return subprocess.Popen(
        # The working folder comes first with -c, and may hold a file named like a library.
        [sys.executable, "-c", f"import sys; del sys.path[0]; import {__name__} as m; m.serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "MPLBACKEND": "agg"},
        # Ctrl-C must not reach the process, since the last pictures are drawn after it.
        start_new_session=True,
    )


def _exchange(processes: list[Any], items: list[tuple[str, Job]]) -> dict[str, Any]:
    for index, process in enumerate(processes):
        # Each gets a contiguous slice, since a layer's pictures differ in cost and share reports.
        start, stop = (len(items) * end // len(processes) for end in (index, index + 1))
        pickle.dump(items[start:stop], process.stdin)
        process.stdin.flush()
    return {key: drawn for each in processes for key, drawn in pickle.load(each.stdout).items()}


def serve() -> None:
    """Run in a drawing process: draw the jobs from standard input until it ends."""
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    # Import now, while the first check is still being measured.
    import uniformity_monitor._plots  # noqa: F401

    with suppress(EOFError):
        while True:
            pickle.dump(_draw(pickle.load(sys.stdin.buffer)), answers)
            answers.flush()


def _draw(items: list[tuple[str, Job]]) -> dict[str, Any]:
    pictures: dict[str, Any] = {}
    for key, (name, arguments, keywords) in items:
        try:
            from uniformity_monitor import _plots as plots

            pictures[key] = plots.to_array(getattr(plots, name)(*arguments, **keywords))
        except Exception as error:
            pictures[key] = RuntimeError(f"{key}: {error!r}")
    return pictures


@cache
def _no_fork() -> threading.Lock:
    """Return the lock to hold while drawing, so that no fork inherits matplotlib's own lock."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
