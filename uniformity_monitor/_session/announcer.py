"""Decide what the console hears of alerts, so that one event is one message."""

import re
from collections.abc import Sequence
from dataclasses import replace

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.console import Console
from uniformity_monitor._core.diagnosis import Diagnosis
from uniformity_monitor._core.message import Message, sentence
from uniformity_monitor._core.position import moment
from uniformity_monitor._record.record import Record
from uniformity_monitor._session import messages
from uniformity_monitor._settings import Settings
from uniformity_monitor.rules._status import MISWIRED, status_of


class Announcer:
    """Alerts wait until it is known whether a stop or a rollback follows, which tells of them."""

    def __init__(self, console: Console, settings: Settings) -> None:
        self._console, self._settings = console, settings
        self._waiting: list[Alert] = []
        self._warned: dict[str, Alert] = {}
        """For each layer, the printed alert about its embeddings, while one is open."""
        self._explained: dict[str, str] = {}
        """For each cause that has been printed, when that was."""

    def add(self, alerts: Sequence[Alert]) -> None:
        self._waiting += alerts

    def flush(self, record: Record) -> None:
        waiting = self._take()
        ongoing = {a.layer for a in record.open_alerts(self._settings.rules) if _is_damage(a)}
        ended = [a for a in waiting if a.severity == "recovered"]
        over = [a for a in ended if not _is_damage(a)]
        over += [self._warned.pop(layer) for layer in self._warned.keys() - ongoing]
        if ended and over:
            self._console.say(messages.for_ended(over, ended[0]))
            self._explained = self._explained if ongoing else {}
        further = messages.further_layers(record)
        raised = [a for a in waiting if a.severity != "recovered"]
        if not any(self._is_news(alert, further) for alert in raised):
            return
        ordered = messages.worst_first(raised, further)
        diagnosis = messages.diagnosis_of(ordered, record)
        message = messages.for_alerts(ordered, diagnosis, further, self._settings)
        self._say(message, diagnosis, ordered[0].epoch, ordered[0].step, repeats_remedy=False)
        self._warned |= {a.layer: a for a in reversed(ordered) if _is_damage(a)}

    def say_stop(self, message: Message, record: Record) -> None:
        self._take()
        self._say(message, record.diagnosis, None, None)

    def say_rollback(self, record: Record) -> None:
        waiting, recovery = self._take(), record.recoveries[-1]
        raised = messages.worst_first(waiting, messages.further_layers(record))
        message = messages.for_rollback(record, [*raised, *self._warned.values()], self._settings)
        self._say(message, record.diagnosis if recovery.cause else None, None, None)
        self._warned, self._explained = {}, {}

    def _take(self) -> list[Alert]:
        taken, self._waiting = self._waiting, []
        return taken

    def _is_news(self, alert: Alert, further: set[str]) -> bool:
        """Damage shows in several measures and layers. Once it is known, more of it is no news."""
        if not _is_damage(alert):
            return True
        if alert.layer in further:
            return not self._warned
        earlier = self._warned.get(alert.layer)
        return earlier is None or (earlier.severity, alert.severity) == ("warning", "critical")

    def _say(
        self,
        message: Message,
        diagnosis: Diagnosis | None,
        epoch: int | None,
        step: int | None,
        *,
        repeats_remedy: bool = True,
    ) -> None:
        if diagnosis and diagnosis.causes and message.text_of("Why"):
            # The numbers differ from check to check.
            cause = re.sub(r"[-+\d.e]*\d", "", diagnosis.evidence[diagnosis.causes[0]])[:40]
            if when := self._explained.get(cause):
                # A further fault in the wiring has a cause of its own.
                is_apart = "miswired" in message.title
                again = "" if is_apart else messages.why_again(diagnosis, when)
                message = message.with_line("Why", again)
                if not repeats_remedy:
                    to_do = message.text_of("Next").removeprefix(diagnosis.remedy).strip()
                    message = _in_brief(message.with_line("Next", to_do))
            self._explained.setdefault(cause, moment(epoch, step))
        first, separator, rest = re.split(r"( at | from | with |:)", message.title, maxsplit=1)
        self._console.say(str(replace(message, title=first.upper() + separator + rest)))


def _in_brief(message: Message) -> Message:
    """Shorten a warning whose cause is known. A stop gives all the measurements again."""
    if not message.title.startswith("Warning") or not message.text_of("Why"):
        return message
    first_finding = sentence(message.text_of("What").partition("; ")[0])
    return message.with_line("What", first_finding).with_line("Why", "See above.")


def _is_damage(alert: Alert) -> bool:
    """Return whether the alert is about the embeddings, and not the wiring or the monitor."""
    is_judged = status_of(replace(alert, severity="warning")) != "cannot_judge"
    return is_judged and alert.rule != MISWIRED
