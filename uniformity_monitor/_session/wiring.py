"""Run the checks of the wiring at the right moments, and share their faults between ranks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.console import Console
from uniformity_monitor._core.diagnosis import Diagnosis
from uniformity_monitor._core.message import sentences
from uniformity_monitor._core.position import Position
from uniformity_monitor._diagnose.evidence import Wiring
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._locate.trace import Trace
from uniformity_monitor._record.fingerprints import Fingerprints
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.training import Training
from uniformity_monitor._session import miswired
from uniformity_monitor._torch.optimiser_steps import StepListener
from uniformity_monitor._wiring import fingerprints
from uniformity_monitor._wiring.fault import Fault
from uniformity_monitor._wiring.inspector import Inspector
from uniformity_monitor._wiring.needs import Needs
from uniformity_monitor._wiring.updates import Updates
from uniformity_monitor.report import Report
from uniformity_monitor.rules._readings import is_pretrained

_CHECKING = "Checking the wiring"
_NEAR_CHANCE = 0.02
_STEPS_AT_CHANCE = 128


class WiringChecks:
    """Between checks, each rank works alone and calls `on_news` if its faults may have changed."""

    def __init__(self, runner: Runner, console: Console, on_news: Callable[[], None]) -> None:
        self.evidence = Wiring()
        """What all ranks had found by the latest check."""
        self._runner, self._console, self._on_news = runner, console, on_news
        self._inspector = Inspector(runner)
        self._listener: StepListener | None = None
        self._optimisers: Sequence[Any] = ()
        self._of_other_ranks: dict[str, Fault] = {}
        self._of_the_first_step: dict[str, Fault] = {}
        self._checked_steps = 0
        self._told: set[str] = set()
        self._held: list[tuple[Alert, Diagnosis]] = []
        self._epochs: set[int | None] = set()
        self._loaded: tuple[Fingerprints, set[str]] | None = None
        self._lost_weights: Fault | None = None
        self._were_weights_compared = False

    @property
    def faults(self) -> dict[str, Fault]:
        resume = {"resume": self._lost_weights} if self._lost_weights else {}
        return {
            **self._of_other_ranks,
            **self._of_the_first_step,
            **resume,
            **self._inspector.faults,
        }

    @property
    def steps_since_the_check(self) -> int:
        return self._inspector.steps - self._checked_steps

    @property
    def needs(self) -> Needs | None:
        return self._inspector.loss.needs

    @property
    def updates(self) -> Updates:
        return self._inspector.updates

    def on_train_start(self) -> None:
        self._listener = self._listener or StepListener(self._on_step)

    def first_fingerprints(self) -> Fingerprints:
        with self._contained():
            return fingerprints.at_the_start(self._runner.model)
        return Fingerprints()

    def on_resume(self, stored: Fingerprints, step: int | None) -> None:
        self._loaded = None
        with self._contained():
            if stored.saved and stored.step in (None, step):
                now = fingerprints.sample_modules(self._runner.model)
                self._loaded = stored, fingerprints.unrelated_modules(stored, now)

    def compare_weights(self) -> None:
        """Call before the first update, since a plain loop may load its model after its monitor."""
        loaded, self._loaded = self._loaded, None
        with self._contained():
            if loaded:
                now = fingerprints.sample_modules(self._runner.model)
                self._lost_weights = fingerprints.lost_weights(loaded[0], now, loaded[1])
                self._were_weights_compared = bool(now)

    def note_optimisers(self, optimisers: Sequence[Any], *, are_all: bool) -> None:
        if are_all and not self._optimisers:
            self._inspector.review((), knows_all_optimisers=True)
        self._optimisers = optimisers

    def on_first_trace(self, trace: Trace | None, baseline: Report | None) -> str:
        """Read the first step, and return words for the start-up line. Call on every rank."""
        inspector, runner = self._inspector, self._runner
        with self._contained():
            if trace:
                inspector.on_trace(trace, is_pretrained=bool(baseline and is_pretrained(baseline)))
        reading = inspector.loss.reading
        # Targets that ignore the rank are wrong on all ranks but the first.
        is_certain = not (reading.towers or reading.small_weights)
        own = {"loss": reading.fault} if reading.fault and is_certain else {}
        if runner.peers.any_of(bool(reading.sound)) and reading.unpaired:
            own = {"loss": reading.unpaired}
        by_rank = runner.peers.all_gather(lambda: self.faults | own)
        self._of_the_first_step = own if reading.unpaired else {}
        self._of_other_ranks = _of_other_ranks(by_rank, runner.peers.rank)
        is_faulty = reading.fault or reading.batch_fault or any(by_rank)
        sound = [reading.sound] * bool(reading.sound and not is_faulty)
        if not is_faulty and inspector.are_all_optimised(self._optimisers):
            sound.append("all trained weights are in an optimiser")
        if self._were_weights_compared and not self._lost_weights:
            sound.append("the weights are the saved ones")
        checked = f"OK: {'; '.join(sound)}." if sound else ""
        unchecked = f"The loss was not checked, as {reading.unchecked}." * bool(reading.unchecked)
        return sentences(checked, unchecked)

    def news(self, record: Record, key: str, at: Position) -> tuple[Record, list[Alert]]:
        """Return the record, and on rank 0 an alert for any new fault.

        With several ranks, the record gets the alert only at the next check, so that all agree.
        """
        if self._runner.peers.rank or self.faults.keys() <= self._told:
            return record, []
        self._told, earlier = set(self.faults), [*record.alerts, *(each for each, _ in self._held)]
        found = miswired.alert_for(self.faults, key, earlier, at)
        if self._runner.peers.size > 1:
            self._held.append(found)
            return record, [found[0]]
        return _with_alerts(record, [found]), [found[0]]

    def on_check(
        self, record: Record, key: str, at: Position, later: Trace | None, *, has_a_problem: bool
    ) -> tuple[Record, list[Alert]]:
        """Return the record with any held alerts, and this check's alerts. Call on every rank.

        `later` is a recent step's trace, whose loss is replayed if a rule `has_a_problem`.
        """
        inspector, peers = self._inspector, self._runner.peers
        if inspector.has_begun:
            self._epochs.add(at.epoch)
        self._checked_steps = inspector.steps
        with self._contained():
            if later and (has_a_problem or inspector.loss.suspicion):
                inspector.on_later_trace(later)
            inspector.review(self._optimisers, epochs=len(self._epochs))
        self._of_other_ranks, loss = {}, inspector.loss
        at_chance = _at_chance(record.training, loss.reading.chance, self.updates.steady_steps)
        own = Wiring(self.faults, at_chance, loss.suspicion or loss.reading.doubt, loss.hazard)
        by_rank = peers.all_gather(lambda: (own, self._told, self._held))
        faults = [each[0].faults for each in by_rank]
        first, told, held = by_rank[0]
        self._of_other_ranks = _of_other_ranks(faults, peers.rank)
        found = self.evidence = replace(first, faults={**_of_other_ranks(faults, 0), **faults[0]})
        self._told, self._held = set(found.faults), []
        record = _with_alerts(record, held)
        if found.faults.keys() - told:
            alert, diagnosis = miswired.alert_for(found.faults, key, record.alerts, at)
            return replace(record, diagnosis=diagnosis), [alert]
        if found.faults:
            return record, []
        # A collapse leaves the loss at chance too, and has an alert of its own.
        chance = found.at_chance if not has_a_problem or miswired.episode(record.alerts) else ""
        return record, miswired.without_faults(chance, key, record.alerts, at)

    def on_train_end(self) -> None:
        with self._contained():
            self._inspector.review(self._optimisers, has_ended=True)

    def stop_tracing(self) -> None:
        self._inspector.second_step.give_up()

    def stop(self) -> None:
        if self._listener:
            self._listener.stop()
        self._inspector.remove_hooks()

    def close(self) -> None:
        self.stop()
        if self._listener:
            self._listener.close()
        # These two lead back to the Session, and would keep the model alive until a collection.
        self._listener, self._on_news = None, lambda: None

    def _on_step(self, optimiser: Any) -> None:
        self._loaded = None
        with self._contained():
            if self._inspector.on_step(optimiser, self._optimisers):
                self._on_news()

    def _contained(self) -> AbstractContextManager[None]:
        return self._console.contained(_CHECKING)


def _with_alerts(record: Record, found: Sequence[tuple[Alert, Diagnosis]]) -> Record:
    record.add(alerts=[alert for alert, _ in found])
    return replace(record, diagnosis=found[-1][1]) if found else record


def _of_other_ranks(by_rank: Sequence[Mapping[str, Fault]], own: int) -> dict[str, Fault]:
    """Return the faults that this rank lacks, each as the lowest rank has it."""
    return {
        name: replace(fault, evidence=f"on rank {rank}, {fault.evidence}")
        for rank, faults in reversed(list(enumerate(by_rank)))
        for name, fault in faults.items()
        if name not in by_rank[own]
    }


def _at_chance(training: Training, chance: float | None, steady_steps: int) -> str:
    """Return a sentence if the loss has stayed at chance for long after the warm-up, or else ""."""
    best, now = training.best_loss, training.loss
    if not (chance and best and now) or steady_steps < _STEPS_AT_CHANCE:
        return ""
    if max(abs(best / chance - 1), abs(now / chance - 1)) > _NEAR_CHANCE:
        return ""
    return f"The loss has stayed at chance. It is {now:.3g}, and {chance:.3g} for one point."
