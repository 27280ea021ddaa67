"""Which errors may reach the user's loop: mistakes in the arguments, until the first step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from uniformity_monitor._core.console import Faults
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._locate.tape import Tape
from uniformity_monitor._session.blame import is_users_mistake
from uniformity_monitor._session.collector import Collector


class Containment:
    def __init__(self, collector: Collector, faults: Faults, *, has_trained: bool) -> None:
        self._collector, self._faults, self._has_trained = collector, faults, has_trained

    def note_optimiser_step(self) -> None:
        """Nothing is raised from now on, since that would cost the user some training."""
        self._has_trained = True

    def hook(self) -> AbstractContextManager[None]:
        """Wraps each hook of a front end."""
        faults = self._faults
        contain = faults.contained if self._has_trained else faults.contained_unless_a_mistake
        return contain("Monitoring")

    @contextmanager
    def setting_up(self, tape: Tape | None = None) -> Iterator[None]:
        """Wraps the choice of batches and routes. If that fails, checks are lost and say why."""
        collector = self._collector
        try:
            yield
        except Exception as error:
            if collector.settings.strict or self._is_to_be_raised(error, tape):
                raise
            # A layer without a route may still be overheard, and each check tells if it is not.
            if not (collector.unreached and isinstance(error, type(collector.unreached))):
                collector.give_up(error)
            self._faults.warn(
                "Setting up",
                f"Nothing can be measured, and training goes on. {type(error).__name__}: {error}\n"
                "Set strict=True to raise instead.",
            )

    def _is_to_be_raised(self, error: Exception, tape: Tape | None) -> bool:
        """A SetupError is raised on every rank, so the ranks can agree on whose mistake it is."""
        if self._has_trained or not isinstance(error, SetupError):
            return False
        peers = self._collector.runtime.peers
        return any(peers.everyone(lambda: is_users_mistake(error, self._collector, tape)))
