"""Replay the loss of the first step, and of a later one, and keep what that has shown."""

from functools import partial

from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._locate.loss_probe import or_none
from uniformity_monitor._locate.trace import Trace
from uniformity_monitor._wiring import non_finite
from uniformity_monitor._wiring.comparison import Comparison
from uniformity_monitor._wiring.fault import Fault
from uniformity_monitor._wiring.gradients import FurtherLosses
from uniformity_monitor._wiring.loss_check import LossReading, read_loss
from uniformity_monitor._wiring.loss_graph import LossGraph
from uniformity_monitor._wiring.needs import Needs, measure_needs
from uniformity_monitor._wiring.traced_weights import has_fixed_target

_NO_TRACE = LossReading(unchecked="no training step could be recorded")
_NOT_REPLAYED = LossReading(unchecked="it cannot be replayed")


class LossInspector:
    def __init__(self, runner: Runner) -> None:
        self.reading = _NO_TRACE
        self.hazard: Fault | None = None
        """An operation of the loss that is not finite for good embeddings, if one was found."""
        self.needs: Needs | None = None
        self._runner = runner
        self._followers: set[int] = set()
        self._is_pretrained = self._is_warming_up = self._is_excused = False
        self._batch_fault: Fault | None = None
        self._towers: tuple[frozenset[int], ...] = ()
        self._further: FurtherLosses | None = None

    @property
    def suspicion(self) -> Fault | None:
        """The loss's fault, even if it is not certain yet, unless the run has made up for it."""
        return None if self._is_excused else self.reading.fault

    def read_first(
        self, comparison: Comparison, followers: set[int], *, is_pretrained: bool
    ) -> None:
        """`followers` are the weights that are trained, or that should follow trained ones."""
        self._followers, self._is_pretrained = followers, is_pretrained
        self.reading = self._read(comparison)
        self._batch_fault, self._towers = self.reading.batch_fault, self.reading.towers
        self._is_warming_up = bool(self.reading.small_weights)
        if self.reading.fault or self._batch_fault:
            self._further = FurtherLosses(comparison)

    def read_again(self, trace: Trace) -> None:
        """Replace the reading, unless the later step is inconclusive, as it is with NaN weights."""
        comparison = Comparison(LossGraph(self._runner, trace))
        self.hazard = or_none(partial(non_finite.for_good_embeddings, comparison))
        later = self._read(comparison)
        if later.sound or later.fault or later.doubt:
            self._is_warming_up = later.small_weights not in ((), self.reading.small_weights)
            self.reading, self._towers = later, later.towers or self._towers

    def faults(self, optimised: frozenset[int]) -> dict[str, Fault | None]:
        """Return the faults that are certain. Call it once an optimiser has stepped."""
        self.remove_hooks()
        has_a_second_loss = self._further is not None and self._further.are_present
        self._is_excused = has_a_second_loss or any(map(optimised.isdisjoint, self._towers))
        if self._is_excused:
            return {}
        fault = None if self._is_warming_up else self.reading.fault
        return {"batch": self._batch_fault, "loss": fault}

    def remove_hooks(self) -> None:
        if self._further:
            self._further.remove()

    def _read(self, comparison: Comparison) -> LossReading:
        self.needs = or_none(partial(measure_needs, comparison)) or self.needs
        is_fixed = has_fixed_target(comparison, self._followers)
        read = partial(read_loss, has_fixed_target=is_fixed, is_pretrained=self._is_pretrained)
        # Other embeddings may break an assumption of the recorded step, such as a shape.
        return or_none(partial(read, comparison)) or _NOT_REPLAYED
