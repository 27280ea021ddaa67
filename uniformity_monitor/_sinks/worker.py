"""A queue of jobs that run off the training thread."""

import threading
from collections import deque
from collections.abc import Callable


class Worker:
    """Runs jobs in order on a daemon thread, which exists only while there is work."""

    def __init__(self, name: str, failures: deque[tuple[str, Exception]], patience: float) -> None:
        """A job that is waited on for `patience` seconds counts as stalled."""
        self.name = name
        self._patience = patience
        self._failures = failures
        self._jobs: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._finished = 0
        self._stalled_at: int | None = None

    @property
    def backlog(self) -> int:
        """The number of jobs that are waiting or running."""
        return len(self._jobs)

    def submit(self, job: Callable[[], None]) -> None:
        with self._changed:
            self._jobs.append(job)
            if len(self._jobs) == 1:
                threading.Thread(target=self._run, name="uniformity_monitor", daemon=True).start()

    def wait(self, backlog: int = 0) -> bool:
        """Wait until at most `backlog` jobs are left. Return False if a job has stalled."""
        with self._changed:
            while len(self._jobs) > backlog:
                if self._stalled_at == self._finished or not self._changed.wait(self._patience):
                    self._stalled_at = self._finished
                    return False
        return True

    def join(self, seconds: float) -> None:
        """Wait for all the jobs, but no longer than `seconds`."""
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs, seconds)

    def skip_to_last(self, count: int) -> None:
        """Drop the waiting jobs, except for the last `count`."""
        with self._changed:
            while len(self._jobs) > count + 1:
                del self._jobs[1]

    def _run(self) -> None:
        while True:
            try:
                self._jobs[0]()
            except Exception as error:
                self._failures.append((self.name, error))
            with self._changed:
                self._jobs.popleft()
                self._finished += 1
                self._changed.notify_all()
                if not self._jobs:
                    return
