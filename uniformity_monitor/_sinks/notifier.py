"""Send the run's owner a few short messages. A URL holds a secret, so none is ever shown."""

import atexit
import inspect
import json
import logging
import subprocess
import sys
import textwrap
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from uniformity_monitor._core.console import Console
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._core.extras import require_extra
from uniformity_monitor._settings import Recipients
from uniformity_monitor._sinks import apprise_sender
from uniformity_monitor._sinks.worker import Worker

Kind = Literal["warning", "failure", "success"]

_LONGEST = 600
_SECONDS_TO_SEND = 30
_SECONDS_AT_THE_END = 3.0
"""How long the end of a fit waits for a message that is under way."""
_SECONDS_AT_EXIT = 10.0
_SENDING = "Sending a message to notify="


@dataclass(frozen=True)
class _Message:
    title: str
    body: str
    kind: Kind


def recipients_of(notify: object) -> Recipients | None:
    """Check the argument `notify=`. The errors say which URL is wrong, and do not quote it."""
    if notify is None or callable(notify):
        return None if notify is None else Recipients(function=notify)
    urls = [notify] if isinstance(notify, str) else notify
    if not (isinstance(urls, Sequence) and all(isinstance(url, str) for url in urls)):
        raise SetupError(
            "notify= must be an Apprise URL, a list of them, or a function of one string. Got "
            f"a value of type {type(notify).__name__}."
        )
    require_extra("apprise", "notify", "notify=")
    import apprise

    logger, refuse = logging.getLogger("apprise"), lambda _: False
    logger.addFilter(refuse)
    try:
        wrong = [number for number, url in enumerate(urls, 1) if not apprise.Apprise().add(url)]
    finally:
        logger.removeFilter(refuse)
    if wrong:
        raise SetupError(
            f"URL {wrong[0]} of notify= is not one that Apprise knows. For a webhook of your own, "
            "write json://host/path, or jsons://host/path for HTTPS."
        )
    return Recipients(urls=tuple(urls)) if urls else None


class Notifier:
    def __init__(self, to: Recipients, run_name: Callable[[], str], console: Console) -> None:
        """`run_name` may ask a server, so it is called off the training thread."""
        self._to, self._run_name, self._console = to, run_name, console
        self._failures: deque[tuple[str, Exception]] = deque(maxlen=1)
        self._worker = Worker(_SENDING, self._failures, _SECONDS_AT_THE_END)
        self._unsent: deque[tuple[str, Kind]] = deque()
        self._is_dead = False

    def send(self, text: str, kind: Kind) -> None:
        self._unsent.append((textwrap.shorten(text, _LONGEST, placeholder=" …"), kind))
        self._worker.submit(self._send_all)
        self._report_failures()

    def close(self) -> None:
        """Wait a moment for the last messages, unless earlier ones have got nowhere."""
        if not self._is_dead and not self._worker.wait():
            atexit.register(self._worker.join, _SECONDS_AT_EXIT)
        self._report_failures()

    def _report_failures(self) -> None:
        while self._failures:
            # Only the kind of error is shown, since its text may quote the URL.
            kind = type(self._failures.popleft()[1]).__name__
            self._console.warn(_SENDING, f"{_SENDING} failed with {kind}. Training goes on.")

    def _send_all(self) -> None:
        if not self._unsent:
            return
        title = f"uniformity_monitor: {self._run_name()}"
        try:
            if self._to.function:
                self._to.function(f"{title}: {self._unsent.popleft()[0]}")
            else:
                messages = [_Message(title, *self._unsent.popleft()) for _ in list(self._unsent)]
                _send_by_apprise(self._to.urls, messages)
        except Exception:
            self._is_dead = True
            raise
        self._is_dead = False


def _send_by_apprise(urls: Sequence[str], messages: Sequence[_Message]) -> None:
    job = json.dumps({"urls": urls, "messages": list(map(asdict, messages))})
    # The URLs go through the pipe, since other users can read a command line.
    done = subprocess.run(
        [sys.executable, "-c", inspect.getsource(apprise_sender)],
        input=f"{job}\n".encode(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        timeout=_SECONDS_TO_SEND,
    )
    if done.returncode:
        raise ConnectionError
